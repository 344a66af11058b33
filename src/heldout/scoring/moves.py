"""Markov moves for a population of points on the posterior tilted by a unit's likelihood."""

from dataclasses import dataclass, fields

import numpy as np

from heldout.scoring.integral import Likelihood, Unit
from heldout.scoring.laws import Array
from heldout.scoring.proposals import Ellipse

_MAX_LEAPS = 24


@dataclass
class Points:
    """Positions with the two terms of the tilted log density, and their gradients if known."""

    z: Array
    base: Array
    like: Array
    base_slope: Array
    like_slope: Array

    def value(self, beta: float) -> Array:
        with np.errstate(invalid="ignore"):
            return np.fmax(self.base + beta * self.like, -np.inf)

    def slope(self, beta: float) -> Array:
        return self.base_slope + beta * self.like_slope

    def take(self, which: Array) -> "Points":
        return Points(*(getattr(self, f.name)[which] for f in fields(self)))

    def accept(self, new: "Points", accepted: Array) -> "Points":
        out = self.take(np.arange(len(self.z)))
        for f in fields(self):
            getattr(out, f.name)[accepted] = getattr(new, f.name)[accepted]
        return out


class Tilted:
    """``posterior x prior of own effects x likelihood ^ beta``, over posterior and own columns."""

    def __init__(self, unit: Unit, likelihood: Likelihood) -> None:
        self.unit, self.likelihood = unit, likelihood
        self.calibration = unit.calibration()
        self.fitted = self.calibration.draws.shape[1]
        self.local = np.concatenate([unit.source, self.fitted + np.arange(unit.n_own)]).astype(int)
        self.start = np.hstack([self.calibration.draws, unit.draws[:, len(unit.source) :]])

    def at(self, z: Array) -> Points:
        prior, like = self.unit.terms(z[:, self.local], self.likelihood)
        none = np.empty((len(z), 0))
        return Points(z, self.calibration.density(z[:, : self.fitted]) + prior, like, none, none)

    def with_slopes(self, z: Array, delta: Array) -> Points:
        """The unit's terms are differenced: it reads few columns, and the Metropolis test keeps
        a move exact whatever the gradient's error.
        """
        n, m = len(z), len(self.local)
        self.unit.budget.spend(n)
        offsets = np.vstack([np.zeros(m), np.diag(delta)])
        stencil = (z[:, self.local] + offsets[:, None]).reshape(-1, m)
        terms = np.reshape(self.unit.terms(stencil, self.likelihood, charge=False), (2, m + 1, n))
        slopes = np.zeros((2, *z.shape))
        base, slopes[0, :, : self.fitted] = self.calibration.density_and_gradient(
            z[:, : self.fitted]
        )
        with np.errstate(all="ignore"):
            change = (terms[:, 1:] - terms[:, :1]).transpose(0, 2, 1) / delta
            slopes[:, :, self.local] += np.where(np.isfinite(change), change, 0)
        return Points(z, base + terms[0, 0], terms[1, 0], *slopes)


def independence_move(
    target: Tilted, points: Points, beta: float, shape: Ellipse
) -> tuple[Points, Array]:
    """Offer every point a fresh draw from ``shape``. Returns the points, and which moved."""
    rng = target.unit.rng
    new = target.at(shape.sample(rng, len(points.z)))
    with np.errstate(invalid="ignore"):
        gain = new.value(beta) - points.value(beta)
        gain += shape.log_density(points.z) - shape.log_density(new.z)
    accepted = np.log(rng.random(len(gain))) < gain
    return points.accept(new, accepted), accepted


class Hamiltonian:
    """Hamiltonian moves whose step size follows the population's acceptance rate."""

    def __init__(self, target: Tilted) -> None:
        self.target = target
        self.step = target.start.shape[1] ** -0.25

    def delta(self, shape: Ellipse) -> Array:
        return 1e-3 / np.linalg.norm(shape.inverse[:, self.target.local], axis=0)

    def move(self, points: Points, beta: float, shape: Ellipse) -> tuple[Points, Array]:
        rng, delta = self.target.unit.rng, self.delta(shape)
        # Varied steps let points pass through both the wide and the narrow parts of a funnel.
        step = self.step * rng.uniform(0.5, 1.5, (len(points.z), 1))
        momentum = rng.standard_normal(points.z.shape)
        before = points.value(beta) - 0.5 * (momentum**2).sum(axis=1)
        new, lost = points, np.zeros(len(step), bool)
        with np.errstate(all="ignore"):
            force = new.slope(beta) @ shape.scale
            for _ in range(int(np.clip(round(1.6 / self.step), 2, _MAX_LEAPS))):
                momentum += 0.5 * step * force
                z = new.z + (step * momentum) @ shape.scale.T
                # A diverged point would only feed absurd values to the model.
                lost |= ~(np.abs(momentum).max(axis=1) < 1e3)
                new = self.target.with_slopes(np.where(lost[:, None], points.z, z), delta)
                force = new.slope(beta) @ shape.scale
                momentum += 0.5 * step * force
            gain = new.value(beta) - 0.5 * (momentum**2).sum(axis=1) - before
        accepted = ~lost & (np.log(rng.random(len(gain))) < gain)
        self.step = float(np.clip(self.step * np.exp(accepted.mean() - 0.72), 1e-3, 1.2))
        return points.accept(new, accepted), accepted
