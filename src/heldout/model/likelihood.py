"""The calibration likelihood as a differentiable graph. It mirrors `heldout.scoring.laws`."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from heldout.model.batched import Tensor
from heldout.model.distribution import RowDistribution
from heldout.model.graph import Graph
from heldout.scoring.laws import Array

_SIDES = {0: "logp", 1: "below", -1: "above"}


def log_likelihood(graph: Graph) -> Tensor:
    """The sum over those of the graph's rows that are scored calibration rows."""
    study = graph.study
    y = np.where(study.calibration, study.y, np.nan)[graph.rows]
    censored = study.censored[graph.rows]
    total = pt.constant(0.0, dtype="float64")
    for side, kind in _SIDES.items():
        chosen = ~np.isnan(y) & (censored == side)
        if graph.is_distribution and chosen.any():
            rows = RowDistribution(graph, np.flatnonzero(chosen))
            total += rows.term(kind, pt.constant(rows.padded(y[chosen]))).sum()
        for noise, own, arguments in graph.noise:
            if (at := chosen & own).any():
                given = {name: _at(value, at) for name, value in arguments.items()}
                total += _term(noise.family, side, y[at], _at(graph.prediction, at), given).sum()
    return total


def _at(value: Tensor, rows: Array) -> Tensor:
    return value if not value.ndim or rows.all() else value[np.flatnonzero(rows)]


def _term(family: str, side: int, y: Array, f: Tensor, given: dict[str, Tensor]) -> Tensor:
    if family in ("bernoulli", "negativebinomial"):
        law = pm.NegativeBinomial.dist(mu=f, **given) if given else pm.Bernoulli.dist(f)
        if not side:
            return pm.logp(law, y, warn_rvs=False)
        if side > 0:
            return pm.logcdf(law, np.ceil(y) - 1, warn_rvs=False)
        if not given:
            return pt.log(f)
        return pt.log(pt.betainc(np.floor(y) + 1, given["alpha"], f / (f + given["alpha"])))

    sigma, jacobian = given["sigma"], np.zeros(len(y))
    proportional = given.get("proportional")
    if proportional is not None and np.any(getattr(proportional, "data", 1)):
        sigma = pt.sqrt(sigma**2 + (proportional * f) ** 2)
    if family.startswith("log"):
        # A prediction of 0 (before a dose) is surely below a limit; keep its gradient finite.
        f = pt.log(pt.switch(pt.eq(f, 0), 1e-300, f) if side > 0 else f)
        y = jacobian = np.log(y)
    z = (y - f) / sigma
    if family == "studentt":
        standard = pm.StudentT.dist(nu=given["nu"], mu=0, sigma=1)
    else:
        standard = pm.Laplace.dist(0, 1) if family.endswith("laplace") else pm.Normal.dist(0, 1)
    if side:
        # By symmetry, since PyMC's logccdf underflows.
        return pm.logcdf(standard, side * z, warn_rvs=False)
    return pm.logp(standard, z, warn_rvs=False) - pt.log(sigma) - jacobian
