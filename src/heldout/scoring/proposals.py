"""Student-t approximations to a cloud of draws."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import gammaln

from heldout.scoring.laws import Array


def log_student(squared: Array, k: int, nu: float) -> Array:
    """The log density of a standard k-variate t at a squared distance from its centre."""
    constant = gammaln((nu + k) / 2) - gammaln(nu / 2) - k / 2 * np.log(nu * np.pi)
    return constant - (nu + k) / 2 * np.log1p(squared / nu)


def draw_student(rng: np.random.Generator, n: int, k: int, nu: float) -> Array:
    return rng.standard_normal((n, k)) * np.sqrt(nu / rng.chisquare(nu, (n, 1)))


@dataclass(frozen=True)
class Ellipse:
    """A multivariate t: ``centre + scale @ t``."""

    centre: Array
    scale: Array

    @property
    def nu(self) -> float:
        # Heavy tails guard against a poor fit, but in many dimensions they miss the bulk.
        return 5.0 + 2 * len(self.centre)

    @cached_property
    def inverse(self) -> Array:
        return np.linalg.inv(self.scale)

    @cached_property
    def _log_volume(self) -> float:
        return float(np.linalg.slogdet(self.scale)[1])

    def squared_distance(self, x: Array) -> Array:
        white = (x - self.centre) @ self.inverse.T
        return np.einsum("ij,ij->i", white, white)

    def log_density(self, x: Array) -> Array:
        return log_student(self.squared_distance(x), len(self.centre), self.nu) - self._log_volume

    def sample(self, rng: np.random.Generator, n: int) -> Array:
        return self.centre + draw_student(rng, n, len(self.centre), self.nu) @ self.scale.T

    @classmethod
    def from_draws(cls, x: Array, weights: Array | None = None) -> "Ellipse":
        weights = np.full(len(x), 1 / len(x)) if weights is None else weights / weights.sum()
        centre = weights @ x
        spread = (x - centre) * np.sqrt(weights)[:, None]
        covariance = spread.T @ spread
        covariance[np.diag_indices_from(covariance)] *= 1 + 1e-9
        return cls(centre, np.linalg.cholesky(covariance + 1e-300 * np.eye(len(centre))))

    def refit(self, x: Array, gradient: Array) -> "Ellipse":
        """Fit to draws and their log-density gradients, keeping this shape where they are silent.

        The covariance is the geometric mean of Cov(x) and the inverse of Cov(gradient), which
        minimises the Fisher divergence. It is exact for a Gaussian from one more draw than
        dimensions, where a sample covariance would need thousands.
        """
        mean, slope = x.mean(axis=0), gradient.mean(axis=0)
        white_x, white_g = (x - mean) @ self.inverse.T, (gradient - slope) @ self.scale
        prior = np.eye(len(mean)) * (1 + 0.05 * len(mean))
        a, b = white_x.T @ white_x + prior, white_g.T @ white_g + prior
        root = np.linalg.cholesky(b)
        sizes, directions = np.linalg.eigh(root.T @ a @ root)
        scale = self.scale @ np.linalg.solve(root.T, directions * np.maximum(sizes, 1e-12) ** 0.25)
        return Ellipse(mean, scale)
