"""Compare rival mechanisms by how well they forecast held-out data."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# Names load on first use, so that `heldout --help` does not wait for PyMC.
_EXPORTS = {
    "Study": "heldout.study",
    "Holdout": "heldout.study",
    "Standardize": "heldout.study",
    "read_table": "heldout.study",
    "Normal": "heldout.study",
    "LogNormal": "heldout.study",
    "StudentT": "heldout.study",
    "Bernoulli": "heldout.study",
    "NegativeBinomial": "heldout.study",
    "Mechanism": "heldout.model.mechanism",
    "assess": "heldout.stages",
    "fit": "heldout.stages",
    "load": "heldout.stages",
    "plan": "heldout.stages",
    "cross_validate": "heldout.stages",
    "history": "heldout.store",
    "simulation_check": "heldout.stages.simulation",
    "OutsideForecast": "heldout.checks.outside",
    "Fit": "heldout.stages",
    "Forecast": "heldout.stages",
    "Assessment": "heldout.stages",
    "ODEModel": "heldout.ode",
    "Route": "heldout.ode",
    "regimen": "heldout.ode",
    "HeldoutError": "heldout.errors",
    "DataError": "heldout.errors",
    "LeakageError": "heldout.errors",
    "ConvergenceError": "heldout.errors",
    "SolveError": "heldout.errors",
}
_SUBMODULES = ("metrics", "petab", "plots")

__all__ = [*_EXPORTS, *_SUBMODULES]


def __getattr__(name: str) -> Any:
    if name in _EXPORTS:
        return getattr(import_module(_EXPORTS[name]), name)
    if name in _SUBMODULES:
        return import_module(f"heldout.{name}")
    raise AttributeError(f"module 'heldout' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
