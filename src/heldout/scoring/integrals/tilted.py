"""The posterior tilted by a unit's likelihood. Its draws exist only to evaluate that integral."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np
from scipy.linalg import block_diag

from heldout.arrays import Array
from heldout.scoring.integrals.integral import Calibration, Likelihood, Unit, UnresolvedError
from heldout.scoring.integrals.proposals import Proposal
from heldout.scoring.integrals.weights import weights_and_ess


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

    @classmethod
    def joined(cls, many: list["Points"]) -> "Points":
        return cls(*(np.concatenate([getattr(p, f.name) for p in many]) for f in fields(cls)))

    def accept(self, new: "Points", accepted: Array) -> "Points":
        out = self.take(np.arange(len(self.z)))
        for f in fields(self):
            getattr(out, f.name)[accepted] = getattr(new, f.name)[accepted]
        return out


class Tilted:
    """``posterior x prior of own effects x likelihood ^ beta``.

    Its coordinates z are the `Calibration`'s, which may not be the model's, then the unit's own.
    """

    def __init__(
        self, unit: Unit, likelihood: Likelihood, calibration: Calibration | None = None
    ) -> None:
        self.unit, self.likelihood = unit, likelihood
        self.calibration = calibration or unit.calibration()
        self.fitted = self.calibration.draws.shape[1]
        columns, self._read = self.calibration.reading(unit.source)
        self._local = np.concatenate([columns, self.fitted + np.arange(unit.n_own)]).astype(int)
        self.start = np.hstack([self.calibration.draws, unit.draws[:, len(unit.source) :]])

    def for_unit(self, z: Array) -> Array:
        """The unit's coordinates."""
        return np.hstack([self._read(z[:, : self.fitted]), z[:, self.fitted :]])

    @cached_property
    def start_shape(self) -> Proposal:
        own = np.diag(self.start[:, self.fitted :].std(axis=0))
        fitted = self.calibration.shape.scale if self.fitted else np.zeros((0, 0))
        return Proposal(self.start.mean(axis=0), block_diag(fitted, own))

    @cached_property
    def exchangeable(self) -> Array:
        own = self.unit.exchangeable[len(self.unit.source) :]
        return np.concatenate([self.calibration.exchangeable, -1 - own])

    @cached_property
    def start_terms(self) -> tuple[Array, Array]:
        prior, like = self.unit.terms(self.unit.draws, self.likelihood)
        if np.isfinite(like).sum() < 20:
            raise UnresolvedError("almost every draw gives the unit a density of zero")
        return prior, like

    def at(self, z: Array) -> Points:
        self.unit.budget.spend(len(z), self.calibration.work)
        prior, like = self.unit.terms(self.for_unit(z), self.likelihood, charge=False)
        none = np.empty((len(z), 0))
        return Points(z, self.calibration.density(z[:, : self.fitted]) + prior, like, none, none)

    def with_slopes(self, z: Array, shape: Proposal, columns: Array | None = None) -> Points:
        """The unit's terms are differenced: it reads few columns, and the Metropolis test keeps
        a move exact whatever the gradient's error.

        If the likelihood has several columns, ``columns`` picks one for each point.
        """
        n, m = len(z), len(self._local)
        self.unit.budget.spend(n, self.calibration.work)
        delta = 1e-3 / np.linalg.norm(shape.inverse[:, self._local], axis=0)
        offsets = np.zeros((m + 1, z.shape[1]))
        offsets[1 + np.arange(m), self._local] = delta
        stencil = self.for_unit(np.concatenate(z + offsets[:, None]))
        prior, like = self.unit.terms(stencil, self.likelihood, charge=False)
        if columns is not None:
            like = like[np.arange(len(like)), np.tile(columns, m + 1)]
        terms = np.reshape([prior, like], (2, m + 1, n))
        slopes = np.zeros((2, *z.shape))
        fitted = slice(self.fitted)
        base, slopes[0, :, fitted] = self.calibration.density_and_gradient(z[:, fitted])
        with np.errstate(all="ignore"):
            change = (terms[:, 1:] - terms[:, :1]).transpose(0, 2, 1) / delta
            slopes[:, :, self._local] += np.where(np.isfinite(change), change, 0)
        return Points(z, base + terms[0, 0], terms[1, 0], *slopes)


@dataclass(frozen=True)
class Path:
    """Every tempered draw, weighted back to the posterior, so that rows can reuse them."""

    x: Array
    log_weight: Array
    error: Array
    """The error in each weight's normalising constant."""


@dataclass(frozen=True)
class Evidence:
    """The log integral of the tilted density, with draws from it."""

    log_z: float
    error: float
    cloud: Points
    shape: Proposal
    path: Callable[[], Path]


def next_beta(like: Array, beta: float, log_weights: Array, kept: float) -> float:
    """The largest power of the likelihood, up to 1, that keeps this share of the weights' ESS."""
    alive = np.isfinite(like) & np.isfinite(log_weights)
    like, log_weights = like[alive] - like[alive].max(), log_weights[alive]

    def ess(step: float) -> float:
        return weights_and_ess(log_weights + step * like)[1]

    wanted = kept * ess(0)
    if ess(1 - beta) >= wanted:
        return 1.0
    low, high = -np.log1p(-like.min()) - 5, np.log(1 - beta)
    while high - low > 0.05:
        middle = (low + high) / 2
        low, high = (middle, high) if ess(np.exp(middle)) >= wanted else (low, middle)
    return beta + float(np.exp(low))
