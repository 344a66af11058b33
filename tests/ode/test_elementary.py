"""The steps' own exp, log and pow, against the C library's."""

import ctypes
import itertools

import numpy as np
import pytest

from heldout.ode.codegen import machine
from heldout.ode.codegen.elementary import with_definitions
from heldout.ode.codegen.ir import SCALAR, VECTOR, Module, pointers
from heldout.ode.layout import LANES

ODD = [0.0, -0.0, 1.0, -1.0, 2.0, -2.5, 5e-324, 1e-310, 1e308, 709.5, -745.0, 1e19, -1e19]
ODD += [np.inf, -np.inf, np.nan]


def own(name, kind, *arguments):
    module, count = Module(), len(arguments[0]) // (LANES if kind == VECTOR else 1)
    with module.function("each", pointers("out", "a0", "a1")) as code, code.loop(0, count) as i:
        loads = [f"{kind} {code.load(f'%a{k}', i, kind)}" for k in range(len(arguments))]
        code.store(code.emit(f"call {kind} @own.{name}({', '.join(loads)})"), "%out", i, kind)
    engine, out = machine.load(with_definitions(module.text(), kind)), np.empty(len(arguments[0]))
    each = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3)(engine.get_function_address("each"))
    each(out.ctypes.data, arguments[0].ctypes.data, arguments[-1].ctypes.data)
    return out


@pytest.mark.parametrize(("name", "exact"), [("exp", np.exp), ("log", np.log), ("pow", np.power)])
def test_accurate_everywhere_and_the_same_in_lanes(name, exact):
    rng, n = np.random.default_rng(1), 40_000
    odd_x, odd_y = np.array([*itertools.product(ODD, ODD)]).T
    logs = rng.uniform(-750, 709, n) * rng.choice([1, 0.03, 1e-3, 1e-9], n)
    order = rng.permutation(n + len(odd_x))  # so that odd arguments share vectors with usual ones
    x = np.append(logs if name == "exp" else np.exp(logs), odd_x)[order]
    y = np.append(rng.normal(size=n) * rng.choice([1, 10], n), odd_y)[order]
    arguments = (x, y) if name == "pow" else (x,)
    found = own(name, SCALAR, *arguments)
    np.testing.assert_array_equal(own(name, VECTOR, *arguments), found)
    with np.errstate(all="ignore"):
        expected = exact(*arguments)
    usual = np.isfinite(expected) & (abs(expected) > 1e-300) & np.isfinite(y)
    np.testing.assert_allclose(found[~usual], expected[~usual], rtol=1e-15, atol=1e-323)
    roundings = abs(found[usual] / expected[usual] - 1) / 2.0**-52
    assert (roundings <= 3 + (abs(y[usual]) if name == "pow" else 0)).all()
