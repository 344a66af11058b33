"""The law of a mechanism that returns its own PyMC distribution."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.tensor.random.op import RandomVariable

from heldout.model.batched import GRAPH_LOCK, Batched, Tensor
from heldout.model.graph import Graph
from heldout.model.random import Sampler, sampler
from heldout.model.rewrites import at_rows, row_by_row, validity
from heldout.scoring.laws import Array, Law, law_of

_MOMENT_REPLICATES = 32


class RowDistribution:
    """The returned distribution at some of the graph's rows, in terms of unconstrained values."""

    def __init__(self, graph: Graph, columns: Array) -> None:
        self.graph = graph
        # Parents are replaced first: done after pm.logp, it would break pm.Censored.
        (rv,) = row_by_row(graph.in_values([graph.prediction]))
        op, n = rv.owner.op, len(graph.rows)
        self.parameters: list[Tensor] = []
        if isinstance(op, RandomVariable) and not any(op.ndims_params):
            self.parameters = at_rows(op.dist_params(rv.owner), columns)
            rv = op.make_node(op.rng_param(rv.owner), None, *self.parameters).outputs[rv.index]
            columns, n = np.arange(len(columns)), len(columns)
        self.rv, self.columns, self.n = rv, columns, n
        self.discrete = not rv.dtype.startswith("float")
        self.inputs = [p.value for p in graph.parameters]
        self._functions: dict[str, Batched] = {}

    @property
    def family(self) -> str | None:
        """The noise family that is the same distribution, whose moments and tails are exact."""
        name = getattr(self.rv.owner.op, "name", None) if self.parameters else None
        return {"t": "studentt"}.get(name, name) if name in ("normal", "lognormal", "t") else None

    def padded(self, y: Array) -> Array:
        out = np.full(self.n, y[0])
        out[self.columns] = y
        return out

    def term(self, kind: str, y: Tensor) -> Tensor:
        """``logp``, or the log probability of being strictly ``below`` or ``above`` y.

        ``valid`` ignores y, and is -inf where the parameters are invalid.
        """
        try:
            if kind == "valid":
                term = validity(self.rv)
            elif kind == "logp":
                term = pm.logp(self.rv, y, warn_rvs=False)
            elif kind == "below":
                term = pm.logcdf(self.rv, pt.ceil(y) - 1 if self.discrete else y, warn_rvs=False)
            else:
                term = pm.logccdf(self.rv, pt.floor(y) if self.discrete else y, warn_rvs=False)
        except NotImplementedError as error:
            raise self.graph.error(
                f"returns a distribution that lacks a function needed here ({error})",
                "Return one with a log density and a log CDF.",
            ) from error
        (term,) = row_by_row([term])
        return term if self.parameters else at_rows([term], self.columns)[0]

    def compute(self, kind: str, values: Sequence[Array], y: Array, n: int) -> Array:
        with GRAPH_LOCK:
            if kind not in self._functions:
                outcome = pt.tensor(shape=(self.n,))
                term = self.term(kind, outcome)
                self._functions[kind] = Batched([outcome, *self.inputs], [term], self.n)
        return self._functions[kind](np.broadcast_to(self.padded(y), (n, self.n)), *values)[0]

    @cached_property
    def _parameters(self) -> Batched:
        return Batched(self.inputs, self.parameters, self.n)

    @cached_property
    def _sampler(self) -> Sampler:
        with GRAPH_LOCK:
            return sampler(self.rv, self.inputs)

    def sample(self, values: Sequence[Array], n: int, rng: np.random.Generator) -> Array:
        return self._sampler(values, n, rng)[:, self.columns].astype(float)

    def law(self, values: Sequence[Array], n: int) -> Law:
        if self.family is None:
            return _GraphLaw(self, values, n)
        *nu, centre, sigma = (np.broadcast_to(a, (n, self.n)) for a in self._parameters(*values))
        with np.errstate(over="ignore"):
            centre = np.exp(centre) if self.family == "lognormal" else centre
        return law_of(self.family, centre, sigma=sigma, **({"nu": nu[0]} if nu else {}))


class _GraphLaw(Law):
    """Densities come from PyMC. It has no variances, so moments come from replicates."""

    def __init__(self, distribution: RowDistribution, values: Sequence[Array], n: int) -> None:
        self._distribution, self._values, self._n = distribution, values, n
        self.discrete = distribution.discrete

    @cached_property
    def _moments(self) -> tuple[Array, Array]:
        rng = np.random.default_rng(0)
        count = _MOMENT_REPLICATES * max(1, 4000 // self._n)
        mean, spread = self.sample(rng), np.zeros(1)
        for i in range(2, min(count, 256) + 1):
            draw = self.sample(rng)
            spread, mean = spread + (draw - mean) ** 2 * (i - 1) / i, mean + (draw - mean) / i
        # The means' own scatter, variance / i, shows up again as variance between draws.
        return mean, spread / i

    @property
    def location(self) -> Array:  # type: ignore[override]
        return self._moments[0]

    @cached_property
    def failed(self) -> Array:
        return np.isnan(self.sample(np.random.default_rng(0)))

    def variance(self) -> Array:
        return self._moments[1]

    def log_density(self, y: Array) -> Array:
        return self._distribution.compute("logp", self._values, y, self._n)

    def log_below(self, y: Array) -> Array:
        return self._distribution.compute("below", self._values, y, self._n)

    def log_above(self, y: Array) -> Array:
        return self._distribution.compute("above", self._values, y, self._n)

    @cached_property
    def _valid(self) -> Array:
        """Drawing need not notice an invalid parameter."""
        return self._distribution.compute("valid", self._values, np.zeros(1), self._n) > -np.inf

    def sample(self, rng: np.random.Generator) -> Array:
        return np.where(self._valid, self._distribution.sample(self._values, self._n, rng), np.nan)
