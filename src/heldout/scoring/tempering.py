"""Temper from the posterior to the posterior tilted by a unit, then bridge sample.

The log score is the log ratio of the two normalising constants. The tilted draws exist only to
evaluate that integral.
"""

from dataclasses import dataclass

import numpy as np

from heldout.scoring.bridge import bridge
from heldout.scoring.integral import FEW_PARAMETERS, Likelihood, Unit, UnresolvedError
from heldout.scoring.laws import Array
from heldout.scoring.moves import Hamiltonian, Points, Tilted, independence_move
from heldout.scoring.probes import has_other_mode
from heldout.scoring.proposals import Ellipse
from heldout.scoring.weights import BATCHES, Estimate, log_sum_exp

MAX_PARAMETERS = 2000
WORST_MCSE = 0.2
_POPULATION = 1000
_HAMILTONIAN_POPULATION = 160
_KEPT_SHARE = 0.4


@dataclass(frozen=True)
class Path:
    """Every tempered draw, weighted back to the posterior, so that rows can reuse them."""

    x: Array
    log_weight: Array
    error: Array
    """The error in the normalising constant of each draw's stage."""


@dataclass
class _Stage:
    beta: float
    log_z: float
    variance: float
    visited: list[tuple[Array, Array]]


class _Population:
    def __init__(self, target: Tilted) -> None:
        self.target, self.rng = target, target.unit.rng
        self.beta = 0.0
        start = target.start
        like = target.unit.terms(start[:, target.local], target.likelihood)[1]
        if np.isfinite(like).sum() < 20:
            raise UnresolvedError("almost every draw gives the unit a density of zero")
        none = np.empty((len(start), 0))
        self.points = Points(start, np.zeros(len(start)), like, none, none)
        self.stages = [_Stage(0.0, 0.0, 0.0, [(start[:, target.local], like)])]
        self.hamiltonian: Hamiltonian | None = None
        self.shape = Ellipse(start.mean(axis=0), np.diag(start.std(axis=0)))

    def advance(self) -> None:
        """Raise beta as far as the population can follow, then resample and move it."""
        like, first = self.points.like, self.beta == 0
        beta = _next_beta(like, self.beta)
        log_weights = (beta - self.beta) * like
        weights = np.exp(log_weights - log_weights.max())
        last, n = self.stages[-1], len(weights)
        log_z = last.log_z + float(log_sum_exp(log_weights)) - np.log(n)
        # Doubled, as moved points keep some memory of their ancestors.
        variance = last.variance + 2 * ((weights**2).sum() / weights.sum() ** 2 - 1 / n)
        self.stages.append(_Stage(beta, log_z, variance, []))
        self.beta = beta

        many = self.points.z.shape[1] > FEW_PARAMETERS
        if not (many or self.hamiltonian):
            self.shape = Ellipse.from_draws(self.points.z, weights)
        size = _HAMILTONIAN_POPULATION if many or self.hamiltonian else _POPULATION
        marks = (self.rng.random() + np.arange(size)) / size * weights.sum()
        chosen = np.minimum(np.searchsorted(np.cumsum(weights), marks), n - 1)
        self.points = self.points.take(chosen)
        if first and many:
            self._follow_gradients()
        elif first:
            self.points = self.target.at(self.points.z)
        still = np.ones(size, bool)
        for _ in range(6):
            moved = self.move(adapt=True)
            still = (
                still & ~moved if len(moved) == len(still) else np.ones(len(self.points.z), bool)
            )
            if still.mean() < 0.3:
                break
        self.stages[-1].visited.append((self.points.z[:, self.target.local], self.points.like))

    def _follow_gradients(self) -> None:
        self.hamiltonian = Hamiltonian(self.target)
        n = len(self.points.z)
        z = self.points.z[np.linspace(0, n - 1, _HAMILTONIAN_POPULATION).astype(int)]
        if z.shape[1] > FEW_PARAMETERS:
            # The posterior's many draws give the first shape; a small population only mends it.
            some = self.target.start[:: max(1, len(self.target.start) // max(500, 2 * z.shape[1]))]
            slopes = self.target.with_slopes(some, self.hamiltonian.delta(self.shape)).base_slope
            self.shape = self.shape.refit(some, slopes).refit(some, slopes)
        self.points = self.target.with_slopes(z, self.hamiltonian.delta(self.shape))

    def move(self, adapt: bool) -> Array:
        if self.hamiltonian:
            if adapt:
                self.shape = self.shape.refit(self.points.z, self.points.slope(self.beta))
            self.points, moved = self.hamiltonian.move(self.points, self.beta, self.shape)
            return moved
        self.points, moved = independence_move(self.target, self.points, self.beta, self.shape)
        if adapt and moved.mean() < 0.35:
            self._follow_gradients()
            return np.zeros(len(self.points.z), bool)
        if adapt:
            self.shape = Ellipse.from_draws(self.points.z)
        return moved


def _next_beta(like: Array, beta: float) -> float:
    alive = like[np.isfinite(like)]
    alive = alive - alive.max()

    def kept(step: float) -> float:
        weights = np.exp(step * alive)
        return float(weights.sum() ** 2 / (weights @ weights) / len(alive))

    if kept(1 - beta) >= _KEPT_SHARE:
        return 1.0
    low, high = -700.0, np.log(1 - beta)
    for _ in range(14):
        middle = (low + high) / 2
        low, high = (middle, high) if kept(np.exp(middle)) >= _KEPT_SHARE else (low, middle)
    return beta + float(np.exp(low))


def temper(unit: Unit, likelihood: Likelihood, tolerance: float) -> tuple[Estimate, Path]:
    """The estimate and the draws that led to it, or `UnresolvedError`."""
    target = Tilted(unit, likelihood)
    if target.start.shape[1] > MAX_PARAMETERS:
        raise UnresolvedError(f"tempering takes at most {MAX_PARAMETERS:,} parameters")
    base, base_error = target.calibration.log_normaliser
    if not base_error <= WORST_MCSE:
        raise UnresolvedError("the posterior is too irregular to normalise; fit with more draws=")
    population = _Population(target)
    while population.beta < 1:
        population.advance()
    log_z, error, history = _settle(population, tolerance, base_error)
    value, mcse = log_z - base, float(np.hypot(error, base_error))

    # Tempering's own estimate is unbiased for the density, so it is rarely much too high.
    last = population.stages[-1]
    if last.log_z > value + 3 + 3 * np.sqrt(last.variance):
        raise UnresolvedError("tempering found mass that bridge sampling missed")
    cloud = np.vstack([p.z for p in history])
    own = unit.draws[: len(target.calibration.scouts), len(unit.source) :]
    if has_other_mode(
        lambda z: target.at(z).value(1),
        cloud,
        np.concatenate([p.value(1) for p in history]),
        population.shape,
        np.concatenate([target.calibration.slots, -1 - unit.slots[len(unit.source) :]]),
        np.hstack([target.calibration.scouts[: len(own)], own]),
        unit.rng,
    ):
        raise UnresolvedError("the unit favours a second mode, outside the tempered draws")
    last.visited = [(p.z[:, target.local], p.like) for p in history]
    shared = np.append(np.zeros(BATCHES), base_error)
    return Estimate(value, mcse, "tempered", shared=shared), _path(population.stages, value, mcse)


def _settle(
    population: _Population, tolerance: float, base_error: float
) -> tuple[float, float, list[Points]]:
    """Run the points as parallel chains until they stop drifting and the bridge is precise."""
    target = population.target
    history: list[Points] = []
    for _ in range(2):
        population.move(adapt=True)
    steps = 6 if population.hamiltonian else 3
    for attempt in range(20):
        for _ in range(steps):
            population.move(adapt=False)
            history.append(population.points)
        values = np.stack([p.value(1) for p in history], axis=1)
        if _drifts(values) or _drifts(np.stack([p.like for p in history], axis=1)):
            history = []
            population.move(adapt=True)
            continue
        z = np.stack([p.z for p in history], axis=1)
        slopes = np.stack([p.slope(1) for p in history], axis=1)

        def fit(part: slice, z: Array = z, slopes: Array = slopes) -> Ellipse:
            x = z[part].reshape(-1, z.shape[2])
            if z.shape[2] <= FEW_PARAMETERS:
                return Ellipse.from_draws(x)
            g = slopes[part].reshape(x.shape)
            # Not from the population's own shape, which has seen the other half's points.
            return Ellipse(x.mean(axis=0), np.diag(x.std(axis=0))).refit(x, g).refit(x, g)

        log_z, error = bridge(
            lambda x: target.at(x).value(1), z, values, fit, population.rng, max(2000, values.size)
        )
        good = np.hypot(error, base_error) <= WORST_MCSE
        if good and (error <= tolerance or attempt >= 2):
            return log_z, error, history
        steps = min(len(history), 48)
    raise UnresolvedError("the tempered draws did not settle")


def _drifts(values: Array) -> bool:
    change = values[:, -1] - values[:, 0]
    return bool(abs(change.mean()) > 3 * change.std() / np.sqrt(len(change)))


def _path(stages: list[_Stage], value: float, mcse: float) -> Path:
    """Pool the stages by the balance heuristic, with their constants pinned at both ends."""
    last = stages[-1]
    total = max(last.variance, 1e-12)
    share = np.array([s.variance for s in stages]) / total
    share[-1] = 1
    log_z = np.array([s.log_z for s in stages]) + share * (value - last.log_z)
    error = np.sqrt(total * share * (1 - share) + (share * mcse) ** 2)
    x, like = (np.concatenate([v[i] for s in stages for v in s.visited]) for i in (0, 1))
    counts = np.array([sum(len(v[1]) for v in s.visited) for s in stages])
    mixture = np.full(len(like), np.log(counts[0]))
    for stage, count, constant in zip(stages[1:], counts[1:], log_z[1:], strict=True):
        mixture = np.logaddexp(mixture, np.log(count) + stage.beta * like - constant)
    return Path(x, -mixture, np.repeat(error, counts))
