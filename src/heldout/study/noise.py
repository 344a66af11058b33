"""Noise declarations: how an outcome scatters round a mechanism's prediction f."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

from heldout.errors import DataError
from heldout.study.priors import check_prior, describe_prior, prior_from_data, prior_to_data


@dataclass(frozen=True)
class Supplied:
    """A noise argument that the mechanism computes per row, as ``pm.Deterministic(name, ...)``."""

    name: str


@dataclass(frozen=True, eq=False)
class _Prior:
    """A prior as data where it has that form, else the live object, else only its description."""

    description: str
    data: dict[str, Any] | None = None
    live: Any = None

    def build(self) -> Any:
        # A new study and a loaded one both build from the data, so their graphs are the same.
        if self.data is not None:
            return prior_from_data(self.data)
        if self.live is None:
            raise DataError(
                f"The noise prior {self.description} could not be saved with this study.\n"
                "Pass the original Study, which still has it."
            )
        return self.live


def _argument(family: str, name: str, value: Any) -> float | str | Supplied | _Prior:
    what = f"{name} of {family}"
    if isinstance(value, str | Supplied | _Prior):
        return value
    if isinstance(value, Real) and not isinstance(value, bool):
        number = float(value)
        may_be_zero = family == "Normal"
        if not math.isfinite(number) or number < 0 or (number == 0 and not may_be_zero):
            raise DataError(f"{what} is {value}.\nGive a finite, positive number.")
        return number
    check_prior(value, what)
    data = prior_to_data(value)
    if data is None:
        return _Prior(type(value.owner.op).__name__.removesuffix("RV") + "(...)", live=value)
    return _Prior(describe_prior(data), data)


class Noise:
    """Base of the noise families. Observables share parameters only through the same object.

    An argument is a number, the name of a column, or a prior such as ``pm.HalfNormal.dist(0.5)``.
    """

    family: str
    _declared: dict[str, Any]
    _built: dict[str, Any]

    def __init__(self, family: str, **arguments: Any) -> None:
        declared = {k: _argument(type(self).__name__, k, v) for k, v in arguments.items()}
        self.__dict__.update(family=family, _declared=declared, _built={})

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError("A noise declaration cannot be changed; make a new one.")

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_built": {}}

    @property
    def arguments(self) -> dict[str, Any]:
        """Each argument as a float, a column name, a `Supplied` or an unnamed PyMC prior."""
        if not self._built:
            declared = self._declared.items()
            self._built.update({k: v.build() if isinstance(v, _Prior) else v for k, v in declared})
        return dict(self._built)

    @property
    def columns(self) -> dict[str, str]:
        """The arguments that are read from the table, with the column of each."""
        return {name: value for name, value in self._declared.items() if isinstance(value, str)}

    @property
    def scale(self) -> str:
        """Where the noise is additive: "linear" or "log"."""
        return "log" if self.family in ("lognormal", "loglaplace") else "linear"

    @property
    def discrete(self) -> bool:
        """Whether outcomes are whole numbers."""
        return self.family in ("bernoulli", "negativebinomial")

    def describe(self) -> str:
        """The declaration as text, such as ``LogNormal(sigma ~ HalfNormal(0.5))``."""
        words = []
        for name, value in self._declared.items():
            if isinstance(value, _Prior):
                words.append(f"{name} ~ {value.description}")
            elif isinstance(value, Supplied):
                words.append(f"{name} = the mechanism's {value.name!r}")
            elif isinstance(value, str):
                words.append(f"{name} = column {value!r}")
            elif value or name != "proportional":
                words.append(f"{name} = {value:.10g}")
        if self.family == "loglaplace":
            words.append("on the log scale")
        return f"{type(self).__name__}({', '.join(words)})"

    __repr__ = describe

    def to_data(self) -> dict[str, Any]:
        """The declaration as JSON data."""

        def store(value: Any) -> Any:
            if isinstance(value, _Prior):
                return {"description": value.description, "prior": value.data}
            return {"supplied": value.name} if isinstance(value, Supplied) else value

        return {
            "family": self.family,
            "arguments": {k: store(v) for k, v in self._declared.items()},
        }

    @staticmethod
    def from_data(data: Mapping[str, Any]) -> "Noise":
        """The inverse of `to_data`. It does not import PyMC."""

        def restore(value: Any) -> Any:
            if not isinstance(value, dict):
                return value
            if "supplied" in value:
                return Supplied(value["supplied"])
            return _Prior(value["description"], value["prior"])

        arguments = {name: restore(value) for name, value in data["arguments"].items()}
        if data["family"] == "loglaplace":
            return Laplace(**arguments, log=True)
        families = (Normal, LogNormal, StudentT, Bernoulli, NegativeBinomial, Laplace)
        return {cls.__name__.lower(): cls for cls in families}[data["family"]](**arguments)


class Normal(Noise):
    """Normal noise with mean f and variance ``sigma^2 + (proportional f)^2``."""

    def __init__(self, sigma: Any, proportional: Any = 0) -> None:
        super().__init__("normal", sigma=sigma, proportional=proportional)
        if all(value == 0 for value in self._declared.values()):
            raise DataError(
                "Normal noise has sigma and proportional both 0.\nMake one of them positive."
            )


class LogNormal(Noise):
    """``ln y ~ Normal(ln f, sigma)``: f is the median, in the outcome's own units."""

    def __init__(self, sigma: Any) -> None:
        super().__init__("lognormal", sigma=sigma)


class StudentT(Noise):
    """``y = f + sigma t``, where t has ``nu`` degrees of freedom; its variance needs nu > 2."""

    def __init__(self, sigma: Any, nu: Any) -> None:
        super().__init__("studentt", sigma=sigma, nu=nu)


class Bernoulli(Noise):
    """An outcome of 0 or 1, with f the probability of 1."""

    def __init__(self) -> None:
        super().__init__("bernoulli")


class NegativeBinomial(Noise):
    """A count with mean f and variance ``f + f^2 / alpha``."""

    def __init__(self, alpha: Any) -> None:
        super().__init__("negativebinomial", alpha=alpha)


class Laplace(Noise):
    """Density ``exp(-|y - f| / sigma) / (2 sigma)``; with ``log=True``, that of ln y round ln f."""

    def __init__(self, sigma: Any, log: bool = False) -> None:
        super().__init__("loglaplace" if log else "laplace", sigma=sigma)
