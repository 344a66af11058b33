"""A definition's simulations, likelihood and gradient as plain numbers."""

import numpy as np

from heldout.errors import DataError
from heldout.noise.laplace import LaplaceLaw
from heldout.noise.normal_laws import NormalLaw
from heldout.petab.definition import Definition
from heldout.petab.scheduling import Planner


class Likelihood:
    """Functions of ``x``: the unscaled values of the parameters `names`."""

    def __init__(
        self, definition: Definition, measured: np.ndarray, rtol: float, atol: float
    ) -> None:
        self.rows = list(definition.rows)
        self.solver, self.names = Planner(definition).plan(self.rows, rtol, atol)
        observables = [definition.observables[row.observable] for row in self.rows]
        self.log = np.array([observable.log for observable in observables])
        self.laplace = np.array([o.distribution == "laplace" for o in observables])
        self.y = np.log(measured, out=measured.copy(), where=self.log)
        self._log_jacobian = self.y[self.log].sum()
        kinds = (LaplaceLaw, self.laplace), (NormalLaw, ~self.laplace)
        self._laws = [(law(np.zeros(1), np.ones(1)), rows) for law, rows in kinds if rows.any()]

    def simulate(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row's simulation and noise scale."""
        solution = self.solver.solve(x)
        solution.raise_failure()
        f, sigma = solution.values.reshape(2, -1)
        return f, sigma

    def residuals(self, f: np.ndarray, sigma: np.ndarray) -> np.ndarray:
        """``(y - f) / sigma``, with y and f on the scale of the noise."""
        defined = np.minimum(sigma, f, out=sigma.copy(), where=self.log) > 0
        if np.count_nonzero(defined) < len(f):
            i = int(defined.argmin())
            raise DataError(
                f"The likelihood of {self.rows[i].describe()} is "
                f"undefined: the simulation is {f[i]:g} and the noise scale {sigma[i]:g}.\n"
                "The scale must be positive, and so must an observable with log-scale noise."
            )
        return (self.y - np.log(f, out=f.copy(), where=self.log)) / sigma

    def value(self, z: np.ndarray, sigma: np.ndarray) -> float:
        density = sum(law.log_density(z[rows]).sum() for law, rows in self._laws)
        return float(density - np.log(sigma).sum() - self._log_jacobian)

    def value_and_gradient(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        strategy = self.solver.strategy
        solution = self.solver.solve_for(strategy, x)
        solution.raise_failure()
        f, sigma = solution.values.reshape(2, -1)
        z = self.residuals(f, sigma)
        pull = np.where(self.laplace, np.sign(z), z)
        weights = np.concatenate(
            [pull / (sigma * np.where(self.log, f, 1)), (pull * z - 1) / sigma]
        )
        return self.value(z, sigma), self.solver.pull_back(strategy, x, solution.record, weights)
