"""Temper a population to the tilted posterior by Hamiltonian moves, then bridge sample."""

from collections import deque
from dataclasses import dataclass
from functools import partial

import numpy as np

from heldout.arrays import Array
from heldout.scoring.integrals.bridge import best_proposals, bridge, by_halves
from heldout.scoring.integrals.integral import Calibration, UnresolvedError
from heldout.scoring.integrals.proposals import Proposal
from heldout.scoring.integrals.tilted import Evidence, Path, Points, Tilted, next_beta
from heldout.scoring.integrals.weights import log_sum_exp

WORST_MCSE = 0.2
_COSTLY_TOLERANCE = 0.12
_POPULATION, _COSTLY_POPULATION = 160, 40
_KEPT_SHARE, _LEAST_KEPT_SHARE = 0.45, 0.08
_MAX_LEAPFROG_STEPS = 24


@dataclass
class _Stage:
    beta: float
    log_z: float
    variance: float
    x: Array
    like: Array


def population_size(calibration: Calibration) -> int:
    return _COSTLY_POPULATION if calibration.is_costly else _POPULATION


class _Population:
    def __init__(self, target: Tilted) -> None:
        self.target, self.rng = target, target.unit.rng
        start, like = target.start, target.start_terms[1]
        n, d = start.shape
        self.beta, self.step = 0.0, d**-0.25
        self.size = population_size(target.calibration)
        self.stages = [_Stage(0.0, 0.0, 0.0, target.unit.draws, like)]
        # The posterior's many draws give the first shape; a small population only adjusts it.
        self.shape = target.start_shape
        self.points = Points(start, np.zeros(n), like, np.empty((n, 0)), np.empty((n, 0)))
        self._recent: deque[Points] = deque(maxlen=-(-_POPULATION // self.size))

    def advance(self) -> None:
        """Raise beta as far as the population can follow, then resample and move it."""
        like, last = self.points.like, self.stages[-1]
        n = len(like)
        kept = max(_LEAST_KEPT_SHARE, _KEPT_SHARE * self.size / n)
        self.beta = next_beta(like, last.beta, np.zeros(n), kept)
        log_weights = (self.beta - last.beta) * like
        weights = np.exp(log_weights - log_weights.max())
        log_z = last.log_z + float(log_sum_exp(log_weights)) - np.log(n)
        # Doubled, as moved points keep some memory of their ancestors.
        variance = last.variance + 2 * ((weights**2).sum() / weights.sum() ** 2 - 1 / n)
        marks = (self.rng.random() + np.arange(self.size)) / self.size * weights.sum()
        ancestors = np.minimum(np.searchsorted(np.cumsum(weights), marks), n - 1)
        self.points = self.points.take(ancestors)
        if last.beta == 0:
            self.points = self.target.with_slopes(self.points.z, self.shape)
        still = np.ones(self.size, bool)
        for _ in range(6):
            still &= ~self.move(adapt=True)
            if still.mean() < 1 / 3:
                break
        x = self.target.for_unit(self.points.z)
        self.stages.append(_Stage(self.beta, log_z, variance, x, self.points.like))

    def move(self, adapt: bool) -> Array:
        """One Hamiltonian trajectory from every point. Returns which of them moved."""
        points, beta, rng = self.points, self.beta, self.rng
        if adapt:
            self._recent.append(points)
            recent = Points.joined(list(self._recent))
            self.shape = self.shape.refit(recent.z, recent.slope(beta))
        scale = self.shape.scale
        # Varied steps let points pass through both the wide and the narrow parts of a funnel.
        step = self.step * rng.uniform(0.5, 1.5, (self.size, 1))
        momentum = rng.standard_normal(points.z.shape)
        before = points.value(beta) - 0.5 * (momentum**2).sum(axis=1)
        new, lost = points, np.zeros(self.size, bool)
        with np.errstate(all="ignore"):
            force = new.slope(beta) @ scale
            for _ in range(int(np.clip(round(1.6 / self.step), 2, _MAX_LEAPFROG_STEPS))):
                momentum += 0.5 * step * force
                z = new.z + (step * momentum) @ scale.T
                # A diverged point would only feed absurd values to the model.
                lost |= ~(np.abs(momentum).max(axis=1) < 1e3)
                new = self.target.with_slopes(np.where(lost[:, None], points.z, z), self.shape)
                force = new.slope(beta) @ scale
                momentum += 0.5 * step * force
            gain = new.value(beta) - 0.5 * (momentum**2).sum(axis=1) - before
        accepted = ~lost & (np.log(rng.random(self.size)) < gain)
        self.step = float(np.clip(self.step * np.exp(accepted.mean() - 0.8), 1e-3, 1.2))
        self.points = points.accept(new, accepted)
        return accepted


def temper(target: Tilted, tolerance: float) -> Evidence:
    """The tilted density's log integral, or `UnresolvedError`."""
    population = _Population(target)
    while population.beta < 1:
        population.advance()
    constant, constant_error = target.calibration.log_normaliser
    if target.calibration.is_costly:
        tolerance = max(tolerance, _COSTLY_TOLERANCE)
    log_z, error, history = _bridge_when_stationary(population, tolerance)
    # Tempering's own estimate is unbiased for the density, so it is rarely much too high.
    last = population.stages[-1]
    if last.log_z > log_z - constant + 3 + 3 * np.sqrt(last.variance):
        raise UnresolvedError("tempering found mass that bridge sampling missed")
    cloud = Points.joined(history)
    last.x, last.like = target.for_unit(cloud.z), cloud.like
    path = _path(population.stages, log_z - constant, float(np.hypot(error, constant_error)))
    return Evidence(log_z, error, cloud, population.shape, lambda: path)


def _bridge_when_stationary(
    population: _Population, tolerance: float
) -> tuple[float, float, list[Points]]:
    """Run the points as parallel chains until they stop drifting and the bridge is precise."""
    target = population.target
    constant_error = target.calibration.log_normaliser[1]
    history: list[Points] = []
    population.move(adapt=True)
    steps, bridges = 6, 0
    for _ in range(20):
        for _ in range(steps):
            population.move(adapt=False)
            history.append(population.points)
        values = np.stack([p.value(1) for p in history], axis=1)
        like = np.stack([p.like for p in history], axis=1)
        if _drifts(values) or _drifts(like):
            history = []
            population.move(adapt=True)
            continue
        z = np.stack([p.z for p in history], axis=1)
        slopes = np.stack([p.slope(1) for p in history], axis=1)
        ellipses = by_halves(partial(Proposal.from_chains, start=population.shape), z, slopes)
        proposals = best_proposals(z, ellipses, curved=bridges > 1)
        log_z, error = bridge(
            lambda x: target.at(x).value(1), z, values, proposals, population.rng, 3 * values.size
        )
        bridges += 1
        usable = np.hypot(error, constant_error) <= max(WORST_MCSE, tolerance)
        if usable and (error <= tolerance or bridges >= 3):
            return log_z, error, history
        if bridges == target.unit.budget.bridges:
            break
        steps = min(len(history), 48)
    raise UnresolvedError("the tempered draws did not settle")


def _drifts(values: Array) -> bool:
    change = values[:, -1] - values[:, 0]
    return bool(abs(change.mean()) > 3 * change.std() / np.sqrt(len(change)))


def _path(stages: list[_Stage], value: float, mcse: float) -> Path:
    """Pool the stages by the balance heuristic, with their constants pinned at both ends."""
    last = stages[-1]
    share = np.array([s.variance for s in stages]) / max(last.variance, 1e-12)
    share[-1] = 1
    gap = value - last.log_z
    log_z = np.array([s.log_z for s in stages]) + share * gap
    # A gap wider than chance means that the population lagged, at a stage we cannot name.
    error = np.sqrt(max(last.variance, gap**2) * share * (1 - share) + (share * mcse) ** 2)
    like, counts = np.concatenate([s.like for s in stages]), [len(s.like) for s in stages]
    mixture = np.full(len(like), np.log(counts[0]))
    for stage, count, constant in zip(stages[1:], counts[1:], log_z[1:], strict=True):
        mixture = np.logaddexp(mixture, np.log(count) + stage.beta * like - constant)
    return Path(np.vstack([s.x for s in stages]), -mixture, np.repeat(error, counts))
