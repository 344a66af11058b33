"""A solve that fails says so, and never gives a number."""

import signal
import threading

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ode_models
from support.ode_models import ORAL, dose, model, problem, simulate

import heldout as ho

BLOW_UP = "x' = a * x^2; x = 1; a = 1"


def test_the_error_names_the_individual_time_and_cause():
    table = pd.DataFrame({"ID": ["p", "q"], "time": 2.0})
    with pytest.raises(ho.SolveError, match=r"ID q failed at time 1: .*blows up"):
        simulate(BLOW_UP, table, "x", {"a": [0.1, 1]})


@pytest.mark.parametrize("rtol", [0.1, 1e-3, 1e-6])
def test_no_step_jumps_over_a_pole(rtol):
    rates = np.geomspace(0.6, 1e6, 200)[:, None]
    assert np.isnan(problem(BLOW_UP, [2], "x", ["a"], rtol=rtol).solve(rates).values).all()


@pytest.mark.parametrize("gradient", [False, True])
def test_only_the_failed_individual_is_nan(gradient):
    table = pd.DataFrame({"id": [1, 1, 2, 2], "time": [0.1, 2, 0.1, 0.2]})
    values = problem(BLOW_UP, table, "x", ["a"]).solve([[1.0], [0.1]], gradient).values
    np.testing.assert_allclose(values[0], [np.nan, np.nan, 1 / 0.9, 1 / 0.8], rtol=1e-5)
    assert np.isfinite(values[1]).all()


@pytest.mark.parametrize(
    ("text", "table", "options", "cause"),
    [
        ("x' = x; x = 1", [1000], {}, "not finite"),
        ("y' = -1; x' = sqrt(y); y = 1; x = 0", [2], {}, "time 1: .*not finite"),
        ("x' = -x; x = ln(a); a = -1", [0], {}, "not finite"),
        ("x' = y; y' = -x^3; x = 1; y = 0", [1e4], {"max_steps": 500}, "step limit"),
        ("x' = piecewise(-1, x > 0, 1); x = 1", [2], {"max_steps": 500}, "step limit"),
        ("x' = 1 / (1 + x); x = 0", [0], {"equilibrate": True}, "no steady state"),
        ("x' = 2*pi*y; y' = -2*pi*x; x = 1; y = 0", [0], {"equilibrate": True}, "no steady state"),
        ("x' = 0 * x; x = 0", [dose(0, 1, "x", ss=1, ii=1)], {}, "no steady state"),
        ("x' = 0 * x; x = 0", [dose(0, 0, "x", ss=1, rate=1)], {}, "no steady state"),
        ("x = 0; at time > 1: x = 1; at x > 0: x = -1; at x < 0: x = 1", [2], {}, "each other"),
        ("x' = -x; x = 0", [dose(0, 1, "x")], {"routes": {"x": ho.Route("x", lag=-1)}}, "lag"),
        ("x' = -x; x = 0", [dose(0, 1, "x")], {"routes": {"x": ho.Route("x", rate=0)}}, "rate"),
        ("x' = -x; x = 0", [dose(0, 1, "x")], {"routes": {"x": ho.Route("x", duration=0)}}, "dur"),
        (
            "x' = a*(y - x); y' = a*(x - y) - y^2; x=1; y=1; a=1e40",
            [1e3, 1e3 + 1],
            {"start": 1e3},
            "pivot",
        ),
    ],
)
def test_causes(text, table, options, cause):
    with pytest.raises(ho.SolveError, match=cause):
        simulate(text, table, "x", **options)


def test_a_nan_that_only_a_condition_reads_still_fails():
    text = "x' = piecewise(1, time > a, 0); x = 0; a = 1"
    assert np.isnan(problem(text, [2], "x", ["a"]).solve([np.nan]).values[0])


def test_a_failure_leaves_nothing_behind_for_the_next_individual():
    table = [dose(0, 100, ss=1, ii=12), dose(1, 5, ss=2, ii=6, rate=1), 5]
    solver = problem(ORAL, table, "central", ["CL"])
    batch = solver.solve([[0.0], [1.0], [np.inf], [1.0]], gradient=True)
    alone = solver.solve([1.0], gradient=True)
    assert np.isnan(batch.values[::2]).all()
    assert (batch.values[1::2] == alone.values).all()
    assert (batch.slopes[1::2] == alone.slopes).all()


@given(st.lists(st.floats() | st.floats(0, 10), min_size=5, max_size=5))
def test_any_parameters_give_numbers_or_nan(values):
    table = [dose(0, 100, "depot", ss=1, ii=12, addl=2, rate=-2), 5, 40]
    routes = {"depot": ho.Route("depot", lag="lag", duration="D")}
    for text in (ORAL, ode_models.SATURABLE):
        names = ["CL", "D", "KA", "V", "lag"]
        solver = problem(text, table, "central", names, routes=routes, max_steps=500)
        solution = solver.solve(values, gradient=True)
        assert (np.isnan if solution.reports["status"][0] else np.isfinite)(solution.values).all()


def test_an_emptied_compartment_is_never_negative():
    text = "D' = -3*D; A' = 3*D - vm*A/(5 + A); D = 100; A = 0; vm = 20"
    vm = np.random.default_rng(0).lognormal(3, 0.1, (200, 1))
    for gradient in (False, True):
        values = problem(text, [1, 24, 48], "A", ["vm"]).solve(vm, gradient).values
        assert (values[:, 0] > 50).all()
        assert (values[:, 1:] >= 0).all()
        assert values[:, 1:].max() < 1e-9


@pytest.mark.parametrize("people", [1, 400])
def test_an_interrupt_ends_a_solve_that_would_take_days(people):
    text, table = "x' = y; y' = -x^3; x = 1; y = 0", ho.regimen([1e11], 1, "x", ids=range(people))
    model(text).simulate(table.assign(time=0), "x")  # compiles
    threading.Timer(1, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        model(text).simulate(table, "x", max_steps=10**14)
    assert simulate(text, [0], "x") == [1]
