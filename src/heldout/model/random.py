"""Draw a random variable once for each draw of its parents."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.shape_utils import change_dist_size
from pymc.pytensorf import find_rng_nodes, reseed_rngs
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.op import RandomVariable

from heldout.model.batched import GRAPH_LOCK, Batched, Tensor
from heldout.model.graph import is_random
from heldout.scoring.laws import Array

type Sampler = Callable[[Sequence[Array], int, np.random.Generator], Array]
"""``sampler(values, n, rng)``: n draws, the i-th given the i-th value of each input."""


def sampler(rv: Tensor, inputs: list[Tensor]) -> Sampler:
    """``rv`` is a distribution whose parameters are functions of ``inputs``."""
    op = rv.owner.op
    if isinstance(op, RandomVariable):
        parameters = list(op.dist_params(rv.owner))
        if not any(is_random(v) for v in ancestors(parameters)):
            return _direct(rv, parameters, inputs)
    has_parents = bool(set(inputs).intersection(ancestors([rv])))
    failed = np.full([length or 1 for length in rv.type.shape], np.nan)

    @cache
    def function(n: int | None) -> tuple[Any, list[Tensor]]:
        output = rv if n is None else change_dist_size(rv, (n,), expand=True)
        given = inputs if n is None else []
        draw = pm.compile(given, output, mode="FAST_COMPILE", on_unused_input="ignore")
        return draw, find_rng_nodes([output])

    def through_pymc(values: Sequence[Array], n: int, rng: np.random.Generator) -> Array:
        with GRAPH_LOCK:
            draw, generators = function(None if has_parents else n)
            reseed_rngs(generators, int(rng.integers(2**63)))
            return (
                _each(lambda i: draw(*[v[i] for v in values]), n, failed) if has_parents else draw()
            )

    return through_pymc


def _direct(rv: Tensor, parameters: list[Tensor], inputs: list[Tensor]) -> Sampler:
    op = rv.owner.op
    size = op.size_param(rv.owner)
    explicit = [size] if isinstance(size, pt.TensorVariable) else []
    compute = Batched(inputs, [*parameters, *explicit])
    batch = rv.ndim - op.ndim_supp

    def draw(values: Sequence[Array], n: int, rng: np.random.Generator) -> Array:
        found = compute(*values)
        shapes = [tuple(found.pop()[0])] if explicit else []
        aligned = []
        for value, core in zip(found, op.ndims_params, strict=True):
            value = np.expand_dims(value, tuple(range(1, 2 + batch + core - value.ndim)))
            shapes.append(value.shape[1 : 1 + batch])
            aligned.append(value)
        shape = np.broadcast_shapes(*shapes)
        failed = np.full((*shape, *(length or 1 for length in rv.type.shape[batch:])), np.nan)
        with np.errstate(all="ignore"):
            try:
                return np.asarray(op.rng_fn(rng, *aligned, (n, *shape)))
            except (ValueError, np.linalg.LinAlgError):
                each = [np.broadcast_to(a, (n, *a.shape[1:])) for a in aligned]
                return _each(lambda i: op.rng_fn(rng, *[a[i] for a in each], shape), n, failed)

    return draw


def _each(draw: Callable[[int], Array], n: int, failed: Array) -> Array:
    """A draw whose parameters are invalid becomes NaN, and so counts as failed."""
    found = []
    for i in range(n):
        try:
            found.append(draw(i))
        except (ValueError, np.linalg.LinAlgError):
            found.append(failed)
    return np.array(np.broadcast_arrays(*found), dtype=float)
