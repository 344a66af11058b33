"""What the estimators need to know about a fit and about one held-out unit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from heldout.arrays import Array
from heldout.scoring.integrals.bridge import PRECISE, normaliser
from heldout.scoring.integrals.proposals import FEW_PARAMETERS, Proposal
from heldout.scoring.integrals.weights import average
from heldout.scoring.laws import Law

type Likelihood = Callable[[Law], Array]
"""The log of what is averaged, for each draw: a unit's joint density, a row's, or a row's tail."""

CHEAP_WORK = 20_000
"""A gradient of up to this many operands, some 50 microseconds, is not worth saving."""
_CHUNK_VALUES = 2_000_000
_FEWEST_GRADIENTS, _CORRECTED_DRAWS = 1000, 48


class UnresolvedError(Exception):
    """An estimator cannot stand behind a number. The message is the reason users see."""


class BudgetError(UnresolvedError):
    """No further estimator is worth trying."""


@dataclass
class Budget:
    """Model evaluations left for one unit and its rows."""

    limit: int
    spent: int = 0
    cost: float = 1.0
    work_each: float = np.inf
    """An evaluation of the calibration counts once for each so much work, if that is more."""
    bridges: int = 20
    """The most tries of one integral's bridge. Each has up to twice the draws of the last."""

    def _count(self, evaluations: int, work: int) -> int:
        return int(evaluations * max(self.cost, work / self.work_each))

    def allows(self, evaluations: int, work: int = 0) -> bool:
        return self.spent + self._count(evaluations, work) <= self.limit

    def require(self, evaluations: int, work: int = 0) -> None:
        if not self.allows(evaluations, work):
            raise BudgetError(f"the budget of {self.limit:,} evaluations ran out; raise budget=")

    def spend(self, evaluations: int, work: int = 0) -> None:
        self.require(evaluations, work)
        self.spent += self._count(evaluations, work)


class Lookup(NamedTuple):
    """Some of the model's coordinates, from rows of a `Calibration`'s."""

    columns: Array
    """Those that they depend on."""
    values: Callable[[Array], Array]


@dataclass
class Calibration:
    """The frozen posterior, in unconstrained coordinates that need not be the model's own."""

    draws: Array
    density: Callable[[Array], Array]
    """Unnormalised log posterior."""
    density_and_gradient: Callable[[Array], tuple[Array, Array]]
    excess: Callable[[Array], Array] | None
    """What the exact log density adds, if these solve the ODEs more loosely."""
    reading: Callable[[Array], Lookup]
    """For some of the model's coordinates."""
    wide_starts: Array
    """Points spread over the prior, from which to look for other modes."""
    exchangeable: Array
    """For each column, which parameter it is, counting all levels of an effect as one."""
    seed: int
    work: int
    """The cost of a gradient; see `Machine.work`."""

    @property
    def is_costly(self) -> bool:
        return self.work > CHEAP_WORK

    @cached_property
    def values(self) -> Array:
        return self.density(self.draws)

    @cached_property
    def _gradients(self) -> tuple[Array, Array]:
        """The draws that have been given gradients, and those. Few dimensions need none."""
        size = self.draws.shape[1]
        if size <= FEW_PARAMETERS:
            return self.draws, self.draws[:, :0]
        some = self.draws[:: max(1, len(self.draws) // max(_FEWEST_GRADIENTS, 4 * size))]
        return some, self.density_and_gradient(some)[1]

    @cached_property
    def shape(self) -> Proposal:
        return Proposal.from_chains(*self._gradients)

    @cached_property
    def log_normaliser(self) -> tuple[float, float]:
        """``ln p(y_calibration)`` and its error. Found once, so all units share that error."""
        if not self.draws.shape[1]:
            return float(self.values[0]), 0.0
        rng, tolerance = np.random.default_rng(self.seed), PRECISE * (2 if self.is_costly else 1)
        return normaliser(self.density, self.draws, self.values, self._gradients, rng, tolerance)

    @cached_property
    def _own_correction(self) -> tuple[float, float]:
        return self._correction(self.draws)

    def _correction(self, draws: Array) -> tuple[float, float]:
        assert self.excess is not None
        found = average(self.excess(draws[:: max(1, len(draws) // _CORRECTED_DRAWS)])[:, None])
        return float(found.value[0]), float(found.mcse[0])

    def correction(self, tilted: Array) -> tuple[float, float]:
        """What the exact density adds to a score, from its tilted draws; and the error of that."""
        if self.excess is None:
            return 0.0, 0.0
        (there, error), (here, own_error) = self._correction(tilted), self._own_correction
        return there - here, float(np.hypot(error, own_error))


class Tilt(NamedTuple):
    """Draws of a unit's coordinates ``x``, given its outcomes too."""

    x: Array
    log_weights: Array | None = None
    """If they are the posterior's draws, reweighted. NaN for one that was not used."""
    fitted: Array | None = None
    """Otherwise, every coordinate of the model that the posterior has."""
    controls: Array | None = None


@dataclass
class Unit:
    """One held-out unit. Its coordinates are the fitted parameters it reads, then its own.

    Its own are the effects of levels, and any parameters, that calibration never saw.
    """

    draws: Array
    """Posterior draws, each with one draw of the unit's own coordinates from their prior."""
    source: Array
    """The posterior's column for each of the leading coordinates."""
    evaluate: Callable[[Array], tuple[Law, Array]]
    """The rows' law, and the log prior of the unit's own coordinates given the others."""
    exchangeable: Array
    rows: int
    fitted: int
    """How many coordinates the posterior has."""
    calibration: Callable[[], Calibration]
    rng: np.random.Generator
    budget: Budget = field(default_factory=lambda: Budget(10**9))
    keys: Sequence[tuple[Any, ...]] = ()
    on_tilt: Callable[[Tilt], None] | None = None
    """Is given the draws behind each estimate that a rung reaches."""
    fewest_draws: int = 0
    """Of the posterior's, that those must use."""

    @property
    def n_own(self) -> int:
        return self.draws.shape[1] - len(self.source)

    def terms(self, x: Array, likelihood: Likelihood, charge: bool = True) -> tuple[Array, Array]:
        """The log prior of the own coordinates and the log likelihood; -inf for a failed draw."""
        if charge:
            self.budget.spend(len(x))
        chunk = max(1, _CHUNK_VALUES // self.rows)
        priors, likes = [], []
        for i in range(0, len(x), chunk):
            law, prior = self.evaluate(x[i : i + chunk])
            priors.append(prior)
            likes.append(likelihood(law))
        return np.fmax(np.concatenate(priors), -np.inf), np.concatenate(likes)
