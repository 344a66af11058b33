"""The unnormalised log posterior on calibration data: batched in NumPy, or with its gradient."""

import threading
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pytensor.tensor as pt

from heldout.arrays import Array, Tensor
from heldout.model.batched import GRAPH_LOCK, plain
from heldout.model.bound import BoundMechanism
from heldout.model.compiled import compile_posterior
from heldout.model.graph import solvers
from heldout.model.likelihood import information, log_likelihood
from heldout.model.predictor import Predictor
from heldout.model.taping import record
from heldout.scoring.statistics.replicates import membership
from heldout.tape.interpreter import Operation
from heldout.tape.program import PerThread, Program
from heldout.tape.traced import Tape, Traced, UnrecordableError

_CHUNK_VALUES = 500_000
_WORTH_COMPILING = 10_000
"""Rows past which compiled code saves a fit more time than it takes to make."""


@dataclass(frozen=True)
class Recorded:
    """The posterior on a tape. One that had to be compiled has only its total."""

    total: Traced
    prior: Traced | None = None
    """With any potentials."""
    features: Traced | None = None
    weights: Traced | None = None
    """The Fisher information is ``J' diag(weights) J``, where J is the features' Jacobian."""
    rows: Array | None = None
    """The table's row of each feature."""


class LogPosterior:
    """Prior times calibration likelihood, over the calibration graph's unconstrained vector."""

    def __init__(self, bound: BoundMechanism, predictor: Predictor | None = None) -> None:
        self.bound, self.predictor = bound, predictor or bound.calibration
        graph, rows = self.predictor.graph, self.predictor.rows
        self.size, self._observed = graph.size, bound.study.observed[rows]
        self._units = membership(np.unique(bound.units[rows], return_inverse=True)[1])
        self._lock = threading.Lock()
        self._recorded: tuple[Recorded, Program] | None = None
        self._chunk = max(32, _CHUNK_VALUES // max(len(graph.rows), graph.size, 1))

    @cached_property
    def log_prior(self) -> Tensor:
        return self.predictor.log_prior(np.ones(self.size, bool), potentials=True)

    def rows(self, x: Array) -> Array:
        """The log likelihood of each scored calibration row."""
        return self.predictor.law(x).log_likelihood(self._observed)

    def log_likelihood(self, x: Array) -> Array:
        law = self.predictor.law(x)
        total = law.log_joint(self._observed, self._units).sum(axis=1)
        if self.bound.study.fitted_spreads.any():
            total += law.log_spreads(self._observed).sum(axis=1)
        return total

    def __call__(self, x: Array) -> Array:
        chunks = [x[i : i + self._chunk] for i in range(0, len(x), self._chunk)]
        with np.errstate(invalid="ignore"):
            values = [self.log_prior(part) + self.log_likelihood(part) for part in chunks]
        return np.fmax(np.concatenate(values), -np.inf)

    @cached_property
    def _tensors(self) -> tuple[list[Tensor], Array | None]:
        graph = self.predictor.graph
        with GRAPH_LOCK:
            features, rows = information(graph) or ([], None)
            prior = pt.add(0.0, *(term.sum() for term in graph.model.logp(sum=False)))
            return plain([prior, *graph.in_values([log_likelihood(graph), *features])]), rows

    def at(self, x: Traced) -> Recorded:
        """The posterior at a vector on any tape, or `UnrecordableError`."""
        parameters, (tensors, rows) = self.predictor.graph.parameters, self._tensors
        inputs = {p.value: x[p.columns].rearranged(np.reshape, p.shape) for p in parameters}
        with GRAPH_LOCK:
            prior, likelihood, *pieces = record(tensors, inputs, x.tape)
        features, weights = pieces or (None, None)
        return Recorded(prior + likelihood, prior, features, weights, rows)

    def _record(self) -> tuple[Recorded, Program]:
        with self._lock:
            if self._recorded is None:
                found = self._on_tape() or self._compiled()
                self._recorded = found, Program(found.total)
        return self._recorded

    def _on_tape(self) -> Recorded | None:
        graph = self.predictor.graph
        # Only a tape can standardise effects, or change a solver's tolerance.
        needs_tape = any(p.levels for p in graph.parameters) or solvers(graph.outputs)
        if self.size and len(graph.rows) > _WORTH_COMPILING and not needs_tape:
            return None
        try:
            return self.at(Tape(self.size).inputs)
        except UnrecordableError:
            return None

    def _compiled(self) -> Recorded:
        compiled = compile_posterior(self.bound.build(self.predictor.graph.rows))
        x = Tape(self.size).inputs
        return Recorded(x.tape.external(Operation.COMPILED, compiled, x, x.ids[None])[0])

    @property
    def recorded(self) -> Recorded:
        """The posterior on a tape whose inputs are its own coordinates."""
        return self._record()[0]

    @property
    def program(self) -> Program:
        return self._record()[1]

    @cached_property
    def _machines(self) -> PerThread:
        return PerThread(self.program)

    def with_gradient(self, x: Array) -> tuple[Array, Array]:
        """Value and gradient as the sampler has them; -inf and 0 unless both are finite."""
        if not self.size:
            return self(x), np.zeros_like(x)
        return self._machines.with_gradient(x)
