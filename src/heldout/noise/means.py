"""Rows that are the mean of n individuals, and the SD that is reported beside such a mean.

The arithmetic is the same for arrays and tensors. Rows are along the last axis.
"""

from dataclasses import dataclass
from functools import lru_cache
from types import ModuleType
from typing import Protocol

import numpy as np
from scipy import special

from heldout.arrays import Array, Tensor
from heldout.noise.serial import Correlation, Courses

_SCALES = np.geomspace(0.01, 8, 256)
"""The SDs of logs at which a sample's CV is tabulated."""
_MOST_SCORES = 100_000


def maths_of(*values: Tensor) -> ModuleType:
    """NumPy for arrays and numbers, and ``pytensor.tensor`` if any is a tensor."""
    if not any(hasattr(value, "owner") for value in values):
        return np
    import pytensor.tensor as pt

    return pt


def gammaln(x: Tensor) -> Tensor:
    return special.gammaln(x) if (maths := maths_of(x)) is np else maths.gammaln(x)


def mean_of(f: Tensor, sigma: Tensor, arguments: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    """The centre and scale of a row, from those of one individual.

    An arithmetic mean of log-normal values is taken to be log-normal, with its exact mean and
    variance (Fenton 1960). A row with no n, which is never scored, is one individual.
    """
    if (n := arguments.get("n", arguments.get("n_arithmetic"))) is None:
        return f, sigma
    maths = maths_of(f, sigma, n)
    n = maths.where(n >= 1, n, 1.0)
    if "n" in arguments:
        return f, sigma / maths.sqrt(n)
    variance = maths.log1p(maths.expm1(sigma**2) / n)
    return f * maths.exp((sigma**2 - variance) / 2), maths.sqrt(variance)


class Scatter(Protocol):
    """A family as a mixture of normals, whose variance the individuals of one row share.

    u is a sum of k squared deviations, and z is the mean's residual, both in the family's scale.
    """

    @property
    def scale(self) -> str: ...

    def log_squares(self, u: Tensor, k: Tensor, z: Tensor, **arguments: Tensor) -> Tensor:
        """The log density of ln u given z, less ``k ln(u) / 2 - ln Gamma(k / 2)``."""

    def variance_given(self, z: Array, rng: np.random.Generator, **arguments: Array) -> Array:
        """Draws of the shared variance."""


@dataclass(frozen=True)
class Arms:
    """The individuals behind some rows. ``sigma`` is the scale of one, and ``n`` an array."""

    family: Scatter
    n: Array
    sigma: Tensor
    arguments: dict[str, Tensor]
    courses: Courses | None = None
    """If the same individuals are measured again along these."""

    def at(self, columns: Array) -> "Arms":
        """Some of the rows, for arrays."""
        sigma, *values = (
            v[..., columns] if np.shape(v)[-1] > 1 else v
            for v in (self.sigma, *self.arguments.values())
        )
        arguments = dict(zip(self.arguments, values, strict=True))
        courses = self.courses and self.courses[columns]
        return Arms(self.family, self.n[columns], sigma, arguments, courses)

    @property
    def arithmetic(self) -> bool:
        """Whether the noise is on the log scale, and the summaries are not."""
        return "n_arithmetic" in self.arguments

    @property
    def freedom(self) -> Tensor:
        """The degrees of freedom of the SD, on the scale of the noise."""
        n, variance = self.n, self.sigma**2
        if not self.arithmetic:
            return n - 1
        # A CV also varies with the skewness of the sample's logs, whose variance is known. The
        # next term in sigma acts only in samples so large that they reach the tail.
        skewness = 6 * (n - 2) / ((n + 1) * (n + 3))
        added = variance * skewness / 2 * (1 + variance * (49 / 36 * n / (n + 50)))
        # Below 1 the copula's normal scores fail, and the density would grow without bound.
        return maths_of(variance).maximum(1 / (1 / (n - 1) + added), 1)

    @property
    def _correlation(self) -> Correlation:
        """Of sample variances, which is the square of that of the residuals."""
        share = self.arguments.get("independent_share")
        share = share if share is None else 1 - (1 - share) ** 2
        return Correlation(self.arguments["correlation_time"] / 2, share)

    def log_density(self, y: Array, sd: Array, z: Tensor) -> Tensor:
        """Of the log of each variance, given its mean y whose residual is z, and earlier rows."""
        if self.arithmetic:
            sd = _by_size(self.n, sd / y, to_cv=False)
        elif self.family.scale == "log":
            sd = np.log(sd)
        k, ratio, maths = self.freedom, (sd / self.sigma) ** 2, maths_of(self.sigma)
        term = k / 2 * maths.log(k * ratio) - gammaln(k / 2)
        term = term + self.family.log_squares(k * ratio, k, z, **self.arguments)
        if self.courses is None:
            return term
        # A normal copula, on Wilson and Hilferty's normal scores.
        score = (ratio ** (1 / 3) - 1 + 2 / (9 * k)) * (9 * k / 2) ** 0.5
        mean, variance = self._correlation.given_earlier(
            score, self.courses, np.ones(len(y), bool), maths
        )
        return term + (score**2 - (score - mean) ** 2 / variance - maths.log(variance)) / 2

    def sample(self, y: Array, z: Array, rng: np.random.Generator) -> Array:
        """An SD as it would be reported beside each mean y, whose residual is z."""
        k = np.broadcast_to(np.nan_to_num(self.freedom, nan=1), y.shape)
        if self.courses is None:
            squares = 2 * rng.standard_gamma(k / 2)
        else:
            scores = self._correlation.draw(self.courses, rng.standard_normal((2, *y.shape)))
            squares = 2 * special.gammaincinv(k / 2, special.ndtr(scores))
        variance = self.family.variance_given(np.nan_to_num(z), rng, **self.arguments)
        sd = np.where(np.isnan(z), np.nan, self.sigma * np.sqrt(variance * squares / k))
        if self.arithmetic:
            return y * _by_size(self.n, sd, to_cv=True)
        return np.exp(sd) if self.family.scale == "log" else sd


@lru_cache(maxsize=1024)
def _typical_cvs(n: int) -> Array:
    """The CV of n values whose logs are the expected normal order statistics, at `_SCALES`."""
    scores = special.ndtri((np.arange(1, n + 1) - 0.375) / (n + 0.25))
    scores /= scores.std(ddof=1)
    samples = (np.exp(scale * scores) for scale in _SCALES)
    return np.array([values.std(ddof=1) / values.mean() for values in samples])


def _by_size(n: Array, values: Array, to_cv: bool) -> Array:
    """From the SD of a typical sample's logs to its CV, or back.

    The usual ``ln(1 + CV^2)`` holds for a population, and is too small for a few skewed values.
    """
    out = np.empty(np.shape(values))
    for size in np.unique(n):
        own, cvs = n == size, _typical_cvs(min(int(size), _MOST_SCORES))
        known, wanted = (_SCALES, cvs) if to_cv else (cvs, _SCALES)
        given = np.minimum(values[..., own], known[-1])
        out[..., own] = given * np.interp(given, known, wanted / known)
    return out
