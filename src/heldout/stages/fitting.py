"""The first stage: each mechanism's posterior, from calibration outcomes alone."""

import os
from dataclasses import dataclass, field
from functools import partial
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr

from heldout.errors import ConvergenceError, DataError
from heldout.model.bound import BoundMechanism
from heldout.model.density import LogPosterior
from heldout.model.mechanism import Mechanisms, as_mechanisms
from heldout.model.posterior import Posterior
from heldout.model.sampling import Sampler, sample_posterior
from heldout.model.starts import starting_points
from heldout.stages.frozen import Frozen
from heldout.stages.tasks import local_cores, run, single_threaded_blas, subseed, wants_progress
from heldout.study import Study
from heldout.study.columns import suggest

if TYPE_CHECKING:
    from heldout.stages.forecast import Forecast

type StorePath = str | os.PathLike[str] | None


@dataclass(frozen=True, repr=False)
class Fit:
    """Frozen posteriors, one per mechanism."""

    study: Study
    posteriors: dict[str, Posterior]
    mechanisms: dict[str, dict[str, Any]]
    """For each mechanism, as JSON data: its ``fingerprint``, ``noise``, ``reason`` and ``notes``."""
    seed: int
    store: StorePath = None
    frozen: dict[str, Frozen] = field(default_factory=dict)
    """The posteriors paired with the user's code. Empty in a loaded result."""

    def posterior(self, name: str) -> xr.Dataset:
        """A copy of one mechanism's draws, by chain and draw."""
        if name not in self.posteriors:
            raise DataError(
                f"There is no mechanism {name!r}{suggest(name, self.posteriors)}.\n"
                f"Choose from {list(self.posteriors)}."
            )
        return self.posteriors[name].draws.copy(deep=True)

    @property
    def diagnostics(self) -> pd.DataFrame:
        """One row per mechanism: whether it converged, and the figures behind that."""
        shown = ("max_rhat", "min_bulk_ess", "min_tail_ess", "divergences", "attempts", "seconds")
        return pd.DataFrame(
            {
                "mechanism": name,
                "converged": p.converged,
                "parameters": p.position.shape[2],
                **{key: p.diagnostics.get(key, np.nan) for key in shown},
                "problems": "; ".join(p.diagnostics["problems"]),
            }
            for name, p in self.posteriors.items()
        )

    def predict(self) -> "Forecast":
        """The posterior predictive for every held-out row. It reads their inputs only."""
        from heldout.stages.forecast import Forecast

        return Forecast.of(self)

    def __repr__(self) -> str:
        return f"Fit on calibration rows\n{self.diagnostics.to_string(index=False)}"


def fit(
    study: Study,
    mechanisms: Mechanisms,
    seed: int | None = 0,
    store: StorePath = ".heldout",
    *,
    draws: int = Sampler.draws,
    tune: int = Sampler.tune,
    attempts: int = Sampler.attempts,
    target_accept: float = Sampler.target_accept,
    allow_unconverged: bool = False,
    executor: Any = None,
    progress: bool | None = None,
) -> Fit:
    """Sample each mechanism's posterior on the calibration rows: NUTS, four chains.

    Every mechanism is checked before any is sampled. A fit must reach R-hat <= 1.01, bulk and tail
    ESS >= 400 and at most 0.1% divergences. One that does not is run again, three times as long
    and with smaller steps if it diverged, up to ``attempts`` runs in all.

    Parameters
    ----------
    seed
        Fixes every random number here and in later stages. None picks one and records it.
    store
        The folder for fits and for the record of what has been scored; None for none.
    draws, tune
        Per chain.
    allow_unconverged
        Go on with a mechanism that misses the test. It is then marked and never ranked.
    executor
        A `concurrent.futures.Executor` or a Dask client, in place of the local cores.
    progress
        By default, shown on a terminal or in a notebook.

    Raises
    ------
    ConvergenceError
        Its ``fit`` keeps the draws of every mechanism.
    """
    if not isinstance(study, Study):
        raise DataError(f"study is a {type(study).__name__}.\nPass a heldout.Study first.")
    seed = _checked_seed(seed)
    sampler = Sampler(draws, tune, attempts, target_accept)
    bound = bind(study, mechanisms)
    for mechanism in bound.values():
        mechanism.check()
        if mechanism.calibration.graph.size:
            starting_points(LogPosterior(mechanism), np.random.default_rng(0))

    frozen = {}
    if executor is None:
        for name, mechanism in bound.items():
            posterior, density = _sample(sampler, seed, mechanism, local_cores(), progress)
            frozen[name] = Frozen(mechanism, posterior, seed, density)
    else:
        found = run(partial(_sample_remotely, sampler, seed), list(bound.values()), executor)
        frozen = {n: Frozen(bound[n], p, seed) for n, p in zip(bound, found, strict=True)}
    posteriors = {name: f.posterior for name, f in frozen.items()}
    described = {name: _describe(mechanism) for name, mechanism in bound.items()}
    result = Fit(study, posteriors, described, seed, store, frozen)
    if not allow_unconverged:
        _require_convergence(result)
    return result


def bind(study: Study, mechanisms: Mechanisms) -> dict[str, BoundMechanism]:
    return {name: BoundMechanism(name, m, study) for name, m in as_mechanisms(mechanisms).items()}


def _checked_seed(seed: int | None) -> int:
    if seed is None:
        return int(np.random.default_rng().integers(2**31))
    if not isinstance(seed, Integral) or not 0 <= seed < 2**63:
        raise DataError(f"seed is {seed!r}.\nGive a whole number that is not negative.")
    return int(seed)


def _sample(
    sampler: Sampler, seed: int, bound: BoundMechanism, cores: int, progress: bool | None
) -> tuple[Posterior, LogPosterior]:
    with single_threaded_blas():
        own_seed = subseed(seed, bound.name)
        return sample_posterior(bound, sampler, own_seed, cores, wants_progress(progress))


def _sample_remotely(sampler: Sampler, seed: int, bound: BoundMechanism) -> Posterior:
    return _sample(sampler, seed, bound, 1, False)[0]


def _describe(bound: BoundMechanism) -> dict[str, Any]:
    noise = {label: noise.describe() for label, noise in bound.noise.items()}
    if bound.calibration.graph.is_distribution:
        own = type(bound.calibration.graph.prediction.owner.op).__name__.removesuffix("RV")
        noise = dict.fromkeys(noise, f"{own}, returned by the mechanism")
    return {
        "fingerprint": bound.forecast_fingerprint,
        "witness": bound.witness(),
        "noise": noise,
        "reason": bound.mechanism.reason,
        "notes": list(bound.mechanism.notes),
    }


def _require_convergence(result: Fit) -> None:
    lines = [
        f'Mechanism "{name}" did not converge in {p.diagnostics["attempts"]} attempts: '
        f"{'; '.join(p.diagnostics['problems'])}."
        for name, p in result.posteriors.items()
        if not p.converged
    ]
    if lines:
        raise ConvergenceError(
            "\n".join(lines) + "\nNo held-out outcome was read. Look at the draws in this error's "
            ".fit, then narrow or reparameterise those priors, or raise attempts=. With "
            "allow_unconverged=True it is scored, marked and never ranked.",
            result,
        )
