"""What the estimators need to know about a fit and about one held-out unit."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from heldout.scoring.bridge import bridge
from heldout.scoring.laws import Array, Law
from heldout.scoring.proposals import Ellipse
from heldout.scoring.weights import BATCHES

FEW_PARAMETERS = 20
"""Up to here a fitted Student-t is a good proposal by itself; past it, moves follow gradients."""

type Likelihood = Callable[[Law], Array]
"""The log of what is averaged, for each draw: a unit's joint density, a row's, or a row's tail."""

_CHUNK_VALUES = 2_000_000


class UnresolvedError(Exception):
    """An estimator cannot stand behind a number. The message is the reason users see."""


@dataclass
class Budget:
    """Model evaluations left for one unit and its rows."""

    limit: int
    spent: int = 0
    cost: float = 1.0

    def spend(self, evaluations: int) -> None:
        if self.spent + self.cost * evaluations > self.limit:
            raise UnresolvedError(
                f"the budget of {self.limit:,} evaluations ran out; raise budget="
            )
        self.spent += int(self.cost * evaluations)


@dataclass
class Calibration:
    """The frozen posterior, in unconstrained coordinates."""

    draws: Array
    density: Callable[[Array], Array]
    """Unnormalised log posterior."""
    density_and_gradient: Callable[[Array], tuple[Array, Array]]
    scouts: Array
    """Points spread over the prior, from which to look for other modes."""
    slots: Array
    """For each column, which parameter it is, counting all levels of an effect as one."""
    seed: int

    @cached_property
    def log_normaliser(self) -> tuple[float, float]:
        """``ln p(y_calibration)`` and its error. Found once, so all units share that error."""
        n, d = self.draws.shape
        if not d:
            return float(self.density(self.draws[:1])[0]), 0.0
        kept = self.draws[: n - n % BATCHES]
        chains = kept.reshape(BATCHES, -1, d)
        if d > FEW_PARAMETERS:
            values, gradient = self.density_and_gradient(kept)
            start = Ellipse(kept.mean(axis=0), np.diag(kept.std(axis=0)))
            slopes = gradient.reshape(chains.shape)

            def fit(part: slice) -> Ellipse:
                x, g = chains[part].reshape(-1, d), slopes[part].reshape(-1, d)
                return start.refit(x, g).refit(x, g)
        else:
            values = self.density(kept)

            def fit(part: slice) -> Ellipse:
                return Ellipse.from_draws(chains[part].reshape(-1, d))

        rng = np.random.default_rng(self.seed)
        for proposals in (n, 10 * n):
            found = bridge(self.density, chains, values.reshape(BATCHES, -1), fit, rng, proposals)
            if found[1] < 0.02:
                break
        return found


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
    slots: Array
    rows: int
    calibration: Callable[[], Calibration]
    rng: np.random.Generator
    budget: Budget = field(default_factory=lambda: Budget(10**9))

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
