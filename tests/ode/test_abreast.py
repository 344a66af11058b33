"""Solves that take their steps together get the very numbers that they get alone."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.ode_models import SATURABLE, TMDD, dose, events, network, problem

import heldout as ho
from heldout.ode import linking
from heldout.ode.layout import Strategy

LAGGED = {"routes": {"depot": ho.Route("depot", lag="KA / 3", duration="CL")}}
CURVED = "x' = k * exp(-time) + sqrt(x) - x^n * max(1, sin(time) + ln(1 + x)); x = 1; k = 1; n = 2"
TIMED = "x' = piecewise(k, time > start, 0) - x^2; x = 1; k = 1; start = 1; at time > 3: x = x + k"
SPILLING = """
    x' = y - piecewise(k * (x - level), x > level, 0) - x / 9; y' = z - y; z' = -z
    x = 0; y = 0; z = 3; k = 1; level = 0.8; at x > 1.2 * level: z = z / 2
"""
CASES = {
    "doses": (SATURABLE, [dose(0, 100, "depot", ii=12, addl=3), 5, 50], ["CL", "KA"], LAGGED),
    "steady dose": (SATURABLE, [dose(0, 9, "depot", ii=12, ss=1), 5], ["CL", "KA"], {}),
    "stiff": (TMDD, [dose(0, 10, "L"), 1, 20], ["kel", "kon"], {"equilibrate": True}),
    "functions": (CURVED, [1, 10], ["k", "n"], {}),
    "switches": (TIMED, [2, 4], ["k", "start"], {}),
    "thresholds": (SPILLING, [2, 6, 30], ["k", "level"], {}),
    "blowing up": ("x' = a * x^2 - b * x; x = 1; a = 1; b = 1", [1, 5], ["a", "b"], {}),
    "network": (network(2, 9)[0], [0.1, 5], ["k0", "k1"], {}),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("tape_budget", [10**6, 1], ids=["tape kept", "solved again"])
def test_values_steps_and_gradients_are_the_same_to_the_last_bit(case, tape_budget, monkeypatch):
    text, rows, names, options = CASES[case]
    output = " + ".join(ho.ODEModel.from_antimony(text).states)
    solver = problem(text, events(*rows), output, names, **options)
    solver.tape_budget = tape_budget
    x = np.random.default_rng(1).lognormal(0, 0.5, (21, 2))

    def results(threshold):
        monkeypatch.setattr(linking, "SOLVES_WORTH_COMPILING", threshold)
        plain, taped = solver.solve(x), solver.solve_for(Strategy.ADJOINT, x)
        gradient = solver.pull_back(Strategy.ADJOINT, x, taped.record, np.ones_like(taped.values))
        return plain.values, plain.reports, taped.values, gradient

    alone, abreast = results(np.inf), results(0)
    assert solver.linked.goes_abreast(Strategy.VALUES, len(x))
    assert np.isfinite(alone[-1]).any()
    for expected, found in zip(alone, abreast, strict=True):
        assert_array_equal(found, expected)
