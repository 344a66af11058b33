"""Estimators of ``ln p(y | calibration)`` for what the plain average cannot be trusted with.

Each rung is tried in order of cost and accepted only on its own diagnostics.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import sparse

from heldout.arrays import Array
from heldout.scoring.integrals import probes
from heldout.scoring.integrals.adaptive import adapt
from heldout.scoring.integrals.control_variates import tilt_of
from heldout.scoring.integrals.effects import MAX_EFFECTS, integrate_effects
from heldout.scoring.integrals.integral import (
    BudgetError,
    Likelihood,
    Unit,
    UnresolvedError,
)
from heldout.scoring.integrals.proposals import FEW_PARAMETERS
from heldout.scoring.integrals.tempering import WORST_MCSE, population_size, temper
from heldout.scoring.integrals.tilted import Path, Tilted
from heldout.scoring.integrals.weights import BATCHES, MAX_PARETO_K, Estimate, average
from heldout.scoring.laws import Law
from heldout.scoring.observed import Observed

UNIT_TOLERANCE = 0.06
ROW_TOLERANCE = 0.15
TAIL_TOLERANCE = 0.3
"""The largest Monte Carlo errors, in nats, at which a rung is accepted at once."""
TAIL_MIN_ESS = 25
DEFAULT_BUDGET = 1_000_000
MAX_PARAMETERS = 2000
_ROWS_AT_ONCE = 500
_WORK_PER_EVALUATION = 50_000
_BRIDGES_FOR_A_ROW = 4
# Evaluations; with fewer they would not finish.
_LEAST_TO_ADAPT, _LEAST_FOR_EACH_POINT, LEAST_TO_TEMPER = 8000, 60, 25_000

type LazyPath = Callable[[], Path] | None


@dataclass(frozen=True)
class Outcomes:
    """A unit's scored rows. ``u`` and ``upper`` define each row's tail, as in `Law.log_tail`."""

    observed: Observed
    u: Array
    upper: Array

    @classmethod
    def round_median(cls, observed: Observed, u: Array, median: Array) -> "Outcomes":
        """With each row's tail taken on its own side of the forecast's median."""
        closed = (observed.censored == 0) | ~np.isnan(observed.far_limit)
        return cls(observed, u, np.where(closed, observed.y > median, observed.censored < 0))

    def take(self, rows: Array) -> "Outcomes":
        return Outcomes(self.observed[rows], self.u[rows], self.upper[rows])

    def rows(self, law: Law, tail: bool) -> Array:
        if tail:
            return law.log_tail(self.observed, self.u, self.upper)
        return law.log_likelihood(self.observed)

    @cached_property
    def _one_unit(self) -> sparse.csr_array:
        return sparse.csr_array(np.ones((1, len(self.u))))

    def joint(self, law: Law) -> Array:
        return law.log_joint(self.observed, self._one_unit)[:, 0]

    def of(self, rows: Array | int, tail: bool) -> Likelihood:
        return lambda law: self.rows(law, tail)[:, rows]

    def of_each(self, keys: list[tuple[int, bool]]) -> Likelihood:
        """A column for each ``(row, tail)``."""
        rows, tails = map(np.array, zip(*keys, strict=True))

        def columns(law: Law) -> Array:
            found = np.empty((len(law.location), len(keys)), order="F")
            for tail in np.unique(tails):
                found[:, tails == tail] = self.rows(law, tail)[:, rows[tails == tail]]
            return found

        return columns


def refine(unit: Unit, likelihood: Likelihood, tolerance: float) -> tuple[Estimate, LazyPath]:
    """Climb the rungs above the plain average."""
    before = unit.budget.spent
    estimate, path = _by_effects(unit, likelihood, tolerance), None
    if estimate is None:
        estimate, path = _tempered(unit, likelihood, tolerance)
    return replace(estimate, evaluations=unit.budget.spent - before), path


def _by_effects(unit: Unit, likelihood: Likelihood, tolerance: float) -> Estimate | None:
    if not 0 < unit.n_own <= MAX_EFFECTS:
        return None
    try:
        estimate, typical = integrate_effects(unit, likelihood, tolerance)
        steps = probes.rays(unit.draws, unit.exchangeable, unit.rng)
        points, cost = probes.outer_points(typical, steps)
        like = unit.terms(np.vstack([typical, points]), likelihood)[1]
    except (UnresolvedError, np.linalg.LinAlgError):
        return None
    return None if probes.hidden_gain(like[1:, None], cost, like[0])[0] else estimate


def _tempered(unit: Unit, likelihood: Likelihood, tolerance: float) -> tuple[Estimate, LazyPath]:
    try:
        return _by_tempering(unit, likelihood, tolerance)
    except UnresolvedError as reason:
        return Estimate.unresolved(str(reason)), None
    except np.linalg.LinAlgError:
        return Estimate.unresolved("the tempered draws collapsed onto too few points"), None


def _by_tempering(
    unit: Unit, likelihood: Likelihood, tolerance: float
) -> tuple[Estimate, LazyPath]:
    """The log ratio of two normalising constants: the tilted posterior's and the posterior's."""
    if unit.fitted + unit.n_own > MAX_PARAMETERS:
        raise UnresolvedError(f"tempering takes at most {MAX_PARAMETERS:,} parameters")
    target = Tilted(unit, likelihood)
    constant, error = target.calibration.log_normaliser
    if not error <= WORST_MCSE:
        raise UnresolvedError("the posterior is too irregular to normalise; fit with more draws=")
    found, method = None, "tempered"
    if _suits_adapting(target, tolerance):
        unit.budget.require(_LEAST_TO_ADAPT, target.calibration.work)
        try:
            found = adapt(target, tolerance)
        except BudgetError:
            raise
        except (UnresolvedError, np.linalg.LinAlgError):
            pass
    if found is None:
        least = _LEAST_FOR_EACH_POINT * population_size(target.calibration)
        unit.budget.require(least, target.calibration.work)
        found, method = temper(target, tolerance), "bridge"
    if probes.has_other_mode(target, found):
        raise UnresolvedError("the unit favours a second mode, outside the tempered draws")
    correction, doubt = target.calibration.correction(found.cloud.z[:, : target.fitted])
    if not doubt <= WORST_MCSE:
        raise UnresolvedError("the tempered draws lie where the ODE solver's tolerance matters")
    if unit.on_tilt:
        unit.on_tilt(tilt_of(target, found))
    shared = np.append(np.zeros(BATCHES), error)
    mcse = float(np.linalg.norm([found.error, error, doubt]))
    return Estimate(found.log_z - constant + correction, mcse, method, shared=shared), found.path


def _suits_adapting(target: Tilted, tolerance: float) -> bool:
    """Near its limit it often fails, and takes several times as long as a bridge.

    With a costly model, only one unit's own score is worth that.
    """
    one_unit = tolerance <= UNIT_TOLERANCE and target.unit.budget.cost == 1
    worth = one_unit or not target.calibration.is_costly
    return target.start.shape[1] <= (FEW_PARAMETERS if worth else FEW_PARAMETERS // 2)


def refine_rows(
    unit: Unit, outcomes: Outcomes, wanted: list[tuple[int, bool]], path: LazyPath
) -> dict[tuple[int, bool], Estimate]:
    """Rows' own densities and tails, keyed ``(row, tail)``, from what the budget has left.

    Any tempered path serves every row that it covers well; a row it does not cover gets its own.
    The farthest rows should come first in ``wanted``, as their paths pass the nearer ones.
    """
    # One row's answer costs an evaluation of its whole unit.
    unit.budget.cost = max(1.0, unit.rows / 100)
    # Rows are diagnostics, and not worth hours of a slow model's calibration.
    unit.budget.work_each = _WORK_PER_EVALUATION
    # Nor may one that never settles leave nothing for the others.
    unit.budget.bridges = _BRIDGES_FOR_A_ROW
    found: dict[tuple[int, bool], Estimate] = {}
    # A tail's draws cover its row's density, which does not reach far enough to return that.
    left = sorted(wanted, key=lambda key: not key[1])

    def take_up(path: LazyPath) -> None:
        if path and (pending := [key for key in left if key not in found]):
            found.update(_reuse(unit, outcomes, pending, path()))

    take_up(path)
    # The cheap rung goes first for every row, so that a few hard ones cannot spend the budget.
    for key in left:
        if key not in found and (own := _by_effects(unit, outcomes.of(*key), _tolerance(key))):
            found[key] = own
    for key in left:
        if key not in found:
            found[key], path = _tempered(unit, outcomes.of(*key), _tolerance(key))
            take_up(path)
    return found


def _tolerance(key: tuple[int, bool]) -> float:
    return TAIL_TOLERANCE if key[1] else ROW_TOLERANCE


def _reuse(
    unit: Unit, outcomes: Outcomes, pending: list[tuple[int, bool]], path: Path
) -> Iterator[tuple[tuple[int, bool], Estimate]]:
    steps = probes.rays(unit.draws, unit.exchangeable, unit.rng)
    points, _ = probes.outer_points(np.nanmedian(unit.draws[::8], axis=0), steps)
    both = np.vstack([points, path.x])
    for i in range(0, len(pending), _ROWS_AT_ONCE):
        some = pending[i : i + _ROWS_AT_ONCE]
        try:
            outer, like = np.split(unit.terms(both, outcomes.of_each(some))[1], [len(points)])
        except UnresolvedError:
            return
        weights = like + path.log_weight[:, None]
        found = average(weights + np.log(len(weights)))
        with np.errstate(all="ignore"):
            shares = np.exp(weights - found.value)
            mcse = np.sqrt(2 / found.ess + (path.error @ shares) ** 2)
            typical = np.nansum(shares * like, axis=0)
        mcse[probes.hidden_beyond(outer, typical, found.value)] = np.inf
        for j, key in enumerate(some):
            even = found.ess[j] >= 2 * TAIL_MIN_ESS and found.pareto_k[j] <= MAX_PARETO_K
            if even and mcse[j] <= _tolerance(key) + 0.05:
                yield key, Estimate(found.value[j], mcse[j], "reused")
