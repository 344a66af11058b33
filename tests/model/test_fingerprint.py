"""Models that differ must never share a fingerprint: that would return a stale fit."""

import functools
import types

import numba
import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pymc.distributions.transforms import Interval, log, logodds
from pytensor.compile.ops import wrap_py
from pytensor.graph import Apply, Op
from scipy import interpolate, sparse

import heldout as ho
from heldout.model.bound import BoundMechanism
from heldout.model.fingerprint import graph_fingerprint, record_fingerprint

TABLE = pd.DataFrame({"id": [1, 2, 3, 4], "x": [1.0, 2, 3, 4], "y": [0.3, 2.9, 1.7, 5.2]})
STUDY = ho.Study(TABLE, "y", "id", ho.Normal(1.0), ho.Holdout("far", "x > 3", "new_individuals"))


def graph(function):
    mechanism = ho.Mechanism(function, reason="a test")
    return BoundMechanism("m", mechanism, STUDY).build(np.arange(4))


def wrapped(function):
    return wrap_py([pt.dscalar], [pt.dscalar])(function)(pm.Normal("k"))


class Times(Op):
    def __init__(self, settings):
        self.settings = settings

    def make_node(self, x):
        return Apply(self, [x], [x.type()])

    def perform(self, node, inputs, outputs):
        outputs[0][0] = inputs[0] * self.settings.factor


def calling(helper):
    return wrapped(lambda k: helper(k))


def through_global(c):
    space = {"RATE": c, "__name__": "notebook"}
    exec(
        "def inner(k): return [RATE * v for v in (lambda: [k])()][0]\nf = lambda k: inner(k)", space
    )
    return wrapped(space["f"])


def through_module(c):
    module = types.ModuleType("my_constants")
    module.RATE = c
    return wrapped(lambda k: module.RATE * k)


def through_method(c):
    class Model:
        rate = c

        def step(self, k):
            return self.rate * k

    return calling(Model().step)


def deeply(c):
    nested = {"a": [{"b": [({"c": [c]},)]}]}
    return wrapped(lambda k: nested["a"][0]["b"][0][0]["c"][0] * k)


def scanned(step, taps=(-1,)):
    k = pm.Normal("k")
    start = {"initial": pt.zeros(2), "taps": list(taps)} if taps != (-1,) else pt.zeros(())
    path = pytensor.scan(
        step, outputs_info=[start], non_sequences=k, n_steps=4, return_updates=False
    )
    return path


def potential(c):
    k = pm.Normal("k")
    pm.Potential("soft", -c * k**2)
    return k


def custom(c, **more):
    return pm.CustomDist("k", logp=lambda v: -c * v**2, **more)


VARIANTS = {
    "prior": lambda c: pm.Normal("k", 0, c),
    "last digit": lambda c: pm.Normal("k", 0, 1 + c * 2.0**-52),
    "family": lambda c: (pm.Normal if c == 1 else pm.Cauchy)("k", 0, 1),
    "symbolic family": lambda c: (pm.Kumaraswamy if c == 1 else pm.HalfStudentT)("k", 1, 1),
    "which parameter": lambda c: [pm.Normal("a"), pm.Normal("b")][c - 1],
    "truncation": lambda c: pm.Truncated("k", pm.Gamma.dist(2, 1), upper=c),
    "truncated family": lambda c: pm.Truncated("k", (pm.Cauchy, pm.Laplace)[c - 1].dist(0, 1), 0),
    "mixture": lambda c: pm.Mixture("k", [0.5, 0.5], [pm.Normal.dist(), pm.Normal.dist(c)]),
    "custom density": custom,
    "custom density with draws": lambda c: custom(c, dist=lambda size: pm.Normal.dist(size=size)),
    "interpolated": lambda c: pm.Interpolated("k", np.arange(3.0), np.array([1.0, c, 1])),
    "transform's argument": lambda c: pm.Normal("k", default_transform=Interval(-5, c)),
    "further transform": lambda c: pm.HalfNormal("k", transform=[logodds, log][c - 1]),
    "initval": lambda c: pm.Normal("k", initval=c),
    "initval by name": lambda c: pm.Normal("k", initval=["prior", "support_point"][c - 1]),
    "potential": potential,
    "data": lambda c: pm.Data("d", np.array([1.0, 2, 3, c])) * pm.Normal("k"),
    "middle of a long array": lambda c: pt.as_tensor(np.insert(np.ones(5000), 2500, c)).sum(),
    "mask or index": lambda c: pt.arange(2.0)[np.array([1, 1], [bool, int][c - 1])].sum() + 0,
    "slice": lambda c: pt.arange(9.0)[::c].sum(),
    "axis": lambda c: pt.cumsum(pt.arange(4.0).reshape((2, 2)), axis=c - 1).ravel(),
    "cast": lambda c: pm.Normal("k").astype(["int8", "int64"][c - 1]),
    "set or add": lambda c: (pt.set_subtensor, pt.inc_subtensor)[c - 1](pt.ones(4)[0], 2.0),
    "sparse": lambda c: calling(sparse.csr_array(np.eye(2) * c).dot),
    "scan's constant": lambda c: scanned(lambda last, k: c * last + k),
    "scan's operation": lambda c: scanned(lambda last, k: last + k if c == 1 else last - k),
    "scan's taps": lambda c: scanned(lambda a, b, k: a - b + k, [(-2, -1), (-1, -2)][c - 1]),
    "closure": lambda c: wrapped(lambda k: c * k),
    "code": lambda c: wrapped([lambda k: k + 3, lambda k: k - 3][c - 1]),
    "library function": lambda c: calling([np.sin, np.cos][c - 1]),
    "keyword default": lambda c: wrapped(lambda k, *, rate=c: rate * k),
    "global of a helper": through_global,
    "module's attribute": through_module,
    "class's attribute": through_method,
    "nested containers": deeply,
    "partial": lambda c: calling(functools.partial(np.multiply, c)),
    "cached helper": lambda c: calling(functools.cache(lambda k: c * k)),
    "vectorized helper": lambda c: calling(np.vectorize(lambda k: c * k)),
    "jitted helper": lambda c: calling(numba.njit(lambda k: c * k)),
    "spline": lambda c: calling(interpolate.CubicSpline([0, 1, 2], [0, c, 1])),
    "table": lambda c: calling(pd.DataFrame({"a": [1, c]}).mul),
    "own operation": lambda c: Times(types.SimpleNamespace(factor=c))(pm.Normal("k")),
    "returned distribution": lambda c: pm.StudentT.dist(nu=c + 2, mu=pm.Normal("k")),
    "returned custom distribution": lambda c: pm.CustomDist.dist(logp=lambda v: -c * v**2),
}


@pytest.mark.parametrize("variant", VARIANTS.values(), ids=VARIANTS)
def test_a_change_moves_the_fingerprint_and_a_rebuild_does_not(variant):
    first, again, other = (graph_fingerprint(graph(lambda _, c=c: variant(c))) for c in (1, 1, 2))
    assert first == again
    assert first != other


def test_docstrings_and_local_names_of_wrapped_code_do_not_count():
    def plain(k):
        twice = 2 * k
        return twice

    def explained(value):
        """Doubles it."""
        # with a comment
        result = 2 * value

        return result

    found = {graph_fingerprint(graph(lambda _, f=f: wrapped(f))) for f in (plain, explained)}
    assert len(found) == 1


def test_a_named_quantity_changes_what_a_fit_keeps_and_not_the_model():
    def reporting(factor):
        def mechanism(_):
            pm.Deterministic("half_life", factor / (k := pm.HalfNormal("k")))
            return k

        return graph(mechanism)

    a, b = reporting(0.69), reporting(0.7)
    assert graph_fingerprint(a) == graph_fingerprint(b)
    assert record_fingerprint(a) != record_fingerprint(b)


def test_using_an_operation_leaves_its_fingerprint_alone():
    unused = pt.elemwise.Elemwise(pytensor.scalar.neq)
    built = graph(lambda _: pm.Normal("k") * unused(pm.Normal("a"), 0))
    unused.inplace_pattern._hash = None  # as in a process that has compiled nothing yet
    before = graph_fingerprint(built)
    pytensor.function([x := pt.dscalar()], unused(x, 0), mode="FAST_COMPILE")
    assert graph_fingerprint(built) == before
