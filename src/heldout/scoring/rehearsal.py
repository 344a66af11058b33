"""Quick log scores of many simulated data sets, from a forecast's stored draws alone.

They plan experiments and never score real outcomes. A unit's score is the average over draws
where enough of them reach the data, and otherwise that of a normal fitted to the draws.
"""

from dataclasses import dataclass

import numpy as np
from scipy import special

from heldout.scoring.laws import Array
from heldout.scoring.replicates import chunks

_MIN_ESS = 30
_MOST_DRAWS, _FEWEST_DRAWS = 2000, 200
_AVERAGED_VALUES = 20_000_000
_FACTORS = 8
_LOG_2PI = np.log(2 * np.pi)


@dataclass(frozen=True)
class Rehearsal:
    """A forecast, row by row. ``location`` has draws of the prediction on the noise's scale."""

    location: Array
    variance: Array
    """Of the noise, for each row and draw."""
    log: Array
    family: Array
    low: Array
    high: Array

    def total_scores(self, y: Array, rows: Array, units: Array) -> Array:
        """The sum over ``units`` of their joint log scores, for each column of ``y[rows]``."""
        codes = np.unique(units, return_inverse=True)[1]
        sizes, sets = np.bincount(codes), y.shape[1]
        order, starts = rows[np.argsort(codes, kind="stable")], np.cumsum(sizes) - sizes
        affordable = min(_AVERAGED_VALUES // (len(sizes) * sets), _MOST_DRAWS)
        draws = min(max(affordable, _FEWEST_DRAWS), self.location.shape[1])
        discrete = np.bincount(codes, self.family[rows] != "normal") > 0
        total = np.zeros(sets)
        for size, counted in set(zip(sizes.tolist(), discrete.tolist(), strict=True)):
            alike = np.flatnonzero((sizes == size) & (discrete == counted))
            for some in chunks(len(alike), max(sets * size, self.location.shape[1] * size)):
                at = order[starts[alike[some], None] + np.arange(size)]
                with np.errstate(all="ignore"):
                    total += self._scores(y[at], at, draws, counted, affordable).sum(axis=0)
        return total

    def _scores(self, y: Array, at: Array, draws: int, counted: bool, affordable: int) -> Array:
        if at.shape[1] == 1 and (self.family[at] == "bernoulli").all():
            p = self.location[at].mean(axis=2)
            return np.log(np.where(y[:, 0] == 1, p, 1 - p))
        side = (y < self.low[at, None]).astype(int) - (y > self.high[at, None])
        y, log = np.clip(y, self.low[at, None], self.high[at, None]), self.log[at, None]
        impossible = (log & (y <= 0)).any(axis=1)
        y = np.where(log, np.log(np.where(y > 0, y, 1)), y)
        scores = np.zeros(impossible.shape) if counted else self._normal(y, side, at)
        if counted or affordable >= _FEWEST_DRAWS:
            for i, rows in enumerate(at):
                value, ess = self._averaged(y[i], side[i], rows, draws)
                scores[i] = np.where(counted | (ess >= _MIN_ESS), value, scores[i])
        return np.where(impossible, -np.inf, scores - (y * (log & (side == 0))).sum(axis=1))

    def _averaged(self, y: Array, side: Array, rows: Array, draws: int) -> tuple[Array, Array]:
        """Each log density is linear in functions of y, so one product gives every pair."""
        some = np.arange(draws) * self.location.shape[1] // draws
        f, v = (each[np.ix_(rows, some)] for each in (self.location, self.variance))
        terms: list[tuple[Array, Array]] = []
        constant = np.zeros(y.shape[1])
        for family in np.unique(self.family[rows]):
            own = self.family[rows] == family
            x, mu, var, seen = y[own], f[own], v[own], side[own] == 0
            if family == "bernoulli":
                terms += [(x, np.log(mu)), (1 - x, np.log1p(-mu))]
                continue
            for sign in (1, -1):
                if (hidden := side[own] == sign).any():
                    limit = np.where(hidden, x, -np.inf).max(axis=1, keepdims=True)
                    terms.append((hidden, special.log_ndtr(sign * (limit - mu) / np.sqrt(var))))
            if family == "normal":
                centre = mu.mean(axis=1, keepdims=True)
                x, mu = (x - centre) * seen, mu - centre
                rest = -0.5 * (mu * mu / var + np.log(var) + _LOG_2PI)
                terms += [(x * x, -0.5 / var), (x, mu / var), (seen, rest)]
            else:
                excess = np.maximum((var - mu).mean(axis=1, keepdims=True), 1e-9)
                alpha = (mu * mu).mean(axis=1, keepdims=True) / excess + 1e-12
                terms += [
                    (x * seen, np.log(mu / (mu + alpha))),
                    (seen, -alpha * np.log1p(mu / alpha)),
                ]
                constant -= (seen * (special.betaln(alpha, x + 1) + np.log(alpha + x))).sum(axis=0)
        left, right = (np.vstack(each) for each in zip(*terms, strict=True))
        like = left.T @ np.clip(right, -1e30, 1e30)
        top = like.max(axis=1)
        like -= top[:, None]
        weights = np.exp(np.maximum(like, -40, out=like).astype(np.float32))
        total = weights.sum(axis=1)
        value = np.where(top < -1e29, -np.inf, top + np.log(total / draws) + constant)
        return value, total**2 / np.einsum("ij,ij->i", weights, weights)

    def _normal(self, y: Array, side: Array, at: Array) -> Array:
        """A Kalman filter over the rows, whose state is the draws' leading factors.

        A censored row updates it by matching moments.
        """
        f, noise = self.location[at], self.variance[at].mean(axis=2, keepdims=True)
        centre = f.mean(axis=2, keepdims=True)
        scaled = (f - centre) / np.sqrt(noise * f.shape[2])
        spread = (scaled**2).sum(axis=2, keepdims=True)
        loadings = np.sqrt(spread)
        if at.shape[1] > 1:
            vectors, values, _ = np.linalg.svd(scaled, full_matrices=False)
            loadings = (vectors * values[:, None, :])[:, :, :_FACTORS]
        rest = 1 + np.maximum(spread - (loadings**2).sum(axis=2, keepdims=True), 0)
        x, size = (y - centre) / np.sqrt(noise), loadings.shape[2]
        state, covariance = np.zeros((len(at), 1, size)), np.eye(size)[None, None]
        total = -0.5 * ((side == 0) * (np.log(noise) + _LOG_2PI)).sum(axis=1)
        for i in range(at.shape[1]):
            h = loadings[:, None, i]
            gain = (covariance @ h[..., None])[..., 0]
            sd = np.sqrt((gain * h).sum(axis=2) + rest[:, i])
            z = (x[:, i] - (state * h).sum(axis=2)) / sd
            score, pull, shrink = -0.5 * z * z - np.log(sd), z, np.ones_like(sd)
            if (sign := side[:, i]).any():
                mass = special.log_ndtr(sign * z)
                mills = np.exp(-0.5 * (z * z + _LOG_2PI) - mass)
                score, pull = np.where(sign, mass, score), np.where(sign, -sign * mills, z)
                shrink = np.where(sign, np.clip(mills * (mills + sign * z), 0, 1), 1)
            total += score
            gain = gain / sd[..., None]
            state = state + gain * pull[..., None]
            covariance = covariance - shrink[..., None, None] * gain[..., None] * gain[..., None, :]
        return total
