"""Draw a random variable once for each draw of its parents."""

from collections.abc import Callable, Sequence

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.shape_utils import change_dist_size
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
    if not set(inputs).intersection(ancestors([rv])):

        def unconditional(_: Sequence[Array], n: int, rng: np.random.Generator) -> Array:
            with GRAPH_LOCK:
                many = change_dist_size(rv, (n,), expand=True)
                return pm.draw(many, random_seed=rng, mode="FAST_COMPILE")

        return unconditional

    def one_by_one(values: Sequence[Array], n: int, rng: np.random.Generator) -> Array:
        with GRAPH_LOCK:
            draw = pm.compile(
                inputs, rv, random_seed=rng, mode="FAST_COMPILE", on_unused_input="ignore"
            )
            return _each(lambda i: draw(*[v[i] for v in values]), n)

    return one_by_one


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
        with np.errstate(all="ignore"):
            try:
                return np.asarray(op.rng_fn(rng, *aligned, (n, *shape)))
            except (ValueError, np.linalg.LinAlgError):
                return _each(lambda i: op.rng_fn(rng, *[a[i % len(a)] for a in aligned], shape), n)

    return draw


def _each(draw: Callable[[int], Array], n: int) -> Array:
    """A draw whose parameters are invalid becomes NaN, and so counts as failed."""
    found = {}
    for i in range(n):
        try:
            found[i] = np.asarray(draw(i), dtype=float)
        except (ValueError, np.linalg.LinAlgError):
            if i == n - 1 and not found:
                raise
    out = np.full((n, *next(iter(found.values())).shape), np.nan)
    out[list(found)] = list(found.values())
    return out
