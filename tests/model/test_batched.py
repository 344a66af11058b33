"""The uncompiled evaluator against PyTensor's own, one draw at a time."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest

from heldout.model.batched import Batched

T = np.array([0.0, 0.5, 1, 2, 4])
INDEX = np.array([0, 2, 2, 1, 0])


def euler(a, v):
    return pytensor.scan(
        lambda x, k: x - 0.1 * k * x,
        outputs_info=v,
        non_sequences=a,
        n_steps=4,
        return_updates=False,
    )[-1]


GRAPHS = {
    "arithmetic": lambda a, v: pt.exp(a + v[INDEX] * T) / (1 + a**2) + pt.add(a, 1, T),
    "small integers": lambda a, v: a * pt.exp(np.int8(11)) + pt.sqrt(INDEX.astype("int8")),
    "switch": lambda a, v: pt.switch(a > 0, pt.sigmoid(v[INDEX]), pt.clip(T, 0.6, a**2)),
    "matrices": lambda a, v: np.ones((5, 3)) @ v + pt.linalg.solve(pt.eye(3) * 3 + a, v)[INDEX],
    "scatter": lambda a, v: pt.zeros(3)[INDEX].inc(a * T)[1:].set(v[:2]),
    "shapes": lambda a, v: pt.concatenate([v, [a]]).reshape((2, 2)).T.cumsum(0).ravel(),
    "reductions": lambda a, v: pt.logsumexp(v[:, None] * T, axis=0) + v.max() * v.shape[0],
    "special": lambda a, v: pt.erf(v) + pt.gammaln(a**2) + pt.softplus(v) + pt.log1p(a**2),
    "choice": lambda a, v: pt.stack([a * T, v[INDEX]])[INDEX % 2, np.arange(5)],
    "part constant": lambda a, v: pt.concatenate([T, v, pt.stack([a, 1.0])]),
    "constant": lambda a, v: pt.as_tensor(T) * 2,
    "scan": euler,
}


@pytest.mark.parametrize("name", GRAPHS)
def test_matches_pytensor(name):
    a, v = pt.scalar(), pt.tensor(shape=(3,))
    output = GRAPHS[name](a, v)
    rng = np.random.default_rng(0)
    values = rng.standard_normal(70), rng.standard_normal((70, 3))
    with pytensor.config.change_flags(cxx=""):
        one = pytensor.function([a, v], output, mode="FAST_COMPILE", on_unused_input="ignore")
        expected = np.array([one(*point) for point in zip(*values, strict=True)])
    (found,) = Batched([a, v], [output], width=10**6)(*values)
    np.testing.assert_allclose(np.broadcast_to(found, expected.shape), expected, rtol=1e-6)


def test_an_invalid_parameter_spoils_only_its_own_draw():
    sigma = pt.scalar()
    (found,) = Batched([sigma], [pm.logp(pm.Normal.dist(0, sigma), 0.0)])(np.array([1.0, -1.0]))
    assert found == pytest.approx([-0.9189385, -np.inf])
