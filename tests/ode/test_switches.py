"""Piecewise inputs, events and steady states, with their gradients."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.ode_models import (
    adjoint_jacobian,
    check_gradient,
    dose,
    jacobian,
    model,
    problem,
    simulate,
)

import heldout as ho
from heldout.ode.experiments import Experiment, Input, Measurement, Period, plan_experiments
from heldout.ode.sbml.mathml import parse_formula
from heldout.ode.solving import ODEProblem


@pytest.mark.parametrize(
    ("pulse", "area"),
    [
        ("piecewise(1, time > 500 && time < 500.001, 0)", 0.001),
        ("piecewise(1, abs(time - 500) < 0.001, 0)", 0.002),
        ("piecewise(1, (time - 500)^2 < 1e-6, 0)", 0.002),
        ("piecewise(1, time - 24 * floor(time / 24) < 0.001, 0)", 0.042),
        ("piecewise(1, rem(time, 100) >= 99.999, 0)", 0.01),
        ("piecewise(1, sin(time / 100) > 0.999999, 0)", 400 * math.acos(0.999999)),
        ("exp(-((time - 500) / 0.01)^2)", 0.01 * math.sqrt(math.pi)),
        ("exp(-(time - 500)^2 / 1e-4)", 0.01 * math.sqrt(math.pi)),
        ("max(0, 1 - 100 * abs(time - 500))", 0.01),
        ("tanh(1e4 * (time - 500)) - tanh(1e4 * (time - 500.01))", 0.02),
        ("piecewise(sqrt(4 - time), time <= 4, 0)", 16 / 3),
        ("piecewise(1, clock > 500 && clock < 500.001, 0)", 0.001),
    ],
)
def test_a_short_pulse_is_not_stepped_over(pulse, area):
    found = simulate(f"x' = {pulse}; x = 0; clock' = 1; clock = 0", [1000], "x")
    assert found[0] == pytest.approx(area, rel=2e-5)


def test_a_fast_sine_costs_nothing_while_it_is_switched_off():
    text = "x' = k * piecewise(1, time < 0.01, 0) * sin(100 * pi * time); x = 0; k = 1"
    solution = problem(text, [1e4], "x", ["k"]).solve([1.0])
    assert solution.values[0] == pytest.approx(0.02 / math.pi, rel=1e-5)
    assert solution.steps[0] < 100


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("x' = piecewise(2, time >= a && time < a + b, 0) - x^2", {"a": 1.3, "b": 0.9}),
        ("x' = piecewise(2, time - a * floor(time / a) < b, 0) - x^2", {"a": 1.3, "b": 0.45}),
        ("x' = piecewise(a, x < b, 0.1)", {"a": 1.3, "b": 2.2, "x": 1.0}),
        ("x' = a * ceil(x)", {"a": 0.37, "x": 0.9}),
        ("x' = -a * x; at x < b: x = x + 1 + time / 9", {"a": 0.9, "b": 0.4, "x": 1.0}),
        ("x' = -x^2; at time >= a: x = b * x + time", {"a": 1.3, "b": 2.0}),
        ("x' = -k * x; k = 1; at x < a: k = b * x", {"a": 0.6, "b": 0.3, "k": 1.0}),
        ("x' = -x; n = 1; at time >= n: x = x + b, n = n + a", {"a": 0.83, "b": 1.0, "n": 0.7}),
        ("x' = -x; y = 0; at x < a: y = x; at y > 0: x = b + y", {"a": 0.6, "b": 2.0}),
        ("x' = v; v' = -a; v = 0; at x < 0: v = -b * v", {"a": 1.7, "b": 0.8, "x": 1.0}),
        # Two switches at one time, each of which moves with its own parameter.
        ("x' = piecewise(1, time > a, 0) + piecewise(3, time > b, 0) - x^2", {"a": 1.0, "b": 1.0}),
    ],
)
def test_gradients_across_switches_and_events(text, values):
    text += "; x = 1; a = 1; b = 1"
    check_gradient(text, [0.5, 1.5, 2.7, 4.1], "x", values, within=1e-4)


def test_event_times_match_the_closed_form():
    text = "x' = -k * x; x = 1; k = 1; last = 0; at x < 0.5: x = 1, last = time"
    assert simulate(text, [10], "last")[0] == pytest.approx(14 * math.log(2), rel=1e-6)
    assert jacobian(text, [10], "last", {"k": 1.0}).k[0] == pytest.approx(-14 * math.log(2), 1e-6)


def test_an_event_in_a_stiff_model():
    text = "x' = -a * x; y' = 1e7 * (x^2 - y); at y < b: x = 1; x = 1; y = 1; a = 1; b = 0.25"
    assert simulate(text, [1], "x")[0] == pytest.approx(2 * math.exp(-1), rel=1e-5)
    check_gradient(text, [1, 2], "x", {"a": 1.0, "b": 0.25}, within=1e-4)


@pytest.mark.parametrize(("trigger", "at_five"), [(">=", 1), (">", 0), ("==", 1)])
def test_a_sample_at_the_time_of_an_event(trigger, at_five):
    found = simulate(f"x = 0; at time {trigger} 5: x = x + 1", [4, 5, 6], "x")
    assert list(found) == [0, at_five, 1]


def test_a_lagged_dose_that_triggers_an_event():
    text = "c' = -k * c; c = 0; k = 1; n' = -0.3 * n; n = 0; at c > 2: n = n + c"
    table, routes = [dose(0, 5, "c", ii=3, addl=2), 2, 5, 9], {"c": ho.Route("c", lag="lag")}
    check_gradient(text, table, "n", {"k": 1.0, "lag": 0.6}, routes=routes)


def solve_periods(text, periods, times, output, inputs):
    system = model(text).system
    measurements = [Measurement(time, 0, row) for row, time in enumerate(times)]
    experiments = [Experiment("the experiment", periods, measurements)]
    solver = ODEProblem(
        plan_experiments(system, [parse_formula(output, system)], experiments, len(inputs))
    )
    solution = solver.solve(inputs)
    solution.raise_failure()
    slopes = solver.jacobian(inputs)
    assert_allclose(adjoint_jacobian(solver, inputs), slopes, rtol=1e-4, atol=1e-6)
    return solution.values, slopes


def test_pre_equilibration_and_a_steady_state_measurement_with_a_conserved_total():
    text = "a -> b; f * a; b -> a; r * b; a = total; b = 0; total = 3; f = 1; r = 1"
    periods = [
        Period(-math.inf, {"f": Input(0), "r": Input(1), "total": Input(2)}),
        Period(0, {"f": Input(3)}),
    ]

    def exact(x):
        before, after = (x[2] * x[1] / (f + x[1]) for f in (x[0], x[3]))
        return np.array([before, after + (before - after) * np.exp(-(x[3] + x[1]) / 2), after])

    x = np.array([2.0, 1.0, 3.0, 0.5])
    values, slopes = solve_periods(text, periods, [0, 0.5, math.inf], "a", x)
    assert_allclose(values, exact(x), rtol=1e-6)
    expected = np.transpose([exact(x + 1e-20j * step).imag * 1e20 for step in np.eye(4)])
    assert_allclose(slopes, expected, atol=1e-6)


def test_a_stiff_conserved_network_settles_despite_rounding():
    text = "a + b -> c; f*a*b - r*c; c -> d; 0.01*c - 0.02*d; a = 2; b = 1; c = 0; d = 0; f=1; r=1"
    f, r = np.random.default_rng(1).lognormal(11, 1, (2, 200))
    found = problem(text, [0], "c", ["f", "r"], equilibrate=True).solve(np.c_[f, r], gradient=True)
    half = (4.5 + r / f) / 4.5  # (2 - 1.5 c)(1 - 1.5 c) = c r / f
    assert_allclose(found.values[:, 0], half - np.sqrt(half**2 - 8 / 9), rtol=2e-6)


def test_a_steady_state_lies_beyond_the_last_switch():
    text = "x' = piecewise(1, time < 1e4, k) - x; x = 1; k = 2"
    values, slopes = solve_periods(text, [Period(0, {"k": Input(0)})], [math.inf], "x", [2.0])
    assert_allclose([values[0], slopes[0, 0]], [2, 1], rtol=1e-6)


def test_a_period_reassigns_states_from_their_values():
    text = "x' = -k * x; x = 1; k = 1"
    system = model(text).system
    change = {system.states[0]: parse_formula("2 * x + k", system)}
    periods = [Period(0, {"k": Input(0)}), Period(1, assignments=change)]
    values, slopes = solve_periods(text, periods, [1], "x", [1.0])
    assert_allclose([values[0], slopes[0, 0]], [2 / math.e + 1, 1 - 2 / math.e])


def test_a_measurement_before_its_experiment_is_refused():
    with pytest.raises(ho.DataError, match="before its start"):
        solve_periods("x' = -x; x = 1", [Period(1)], [0], "x", [])


@pytest.mark.parametrize("condition", ["abs(x - 0.5) < 1e-6", "(x - 0.5)^2 < 1e-12"])
def test_a_narrow_band_in_a_state_is_met(condition):
    text = f"x' = -x; x = 1; inside' = piecewise(1, {condition}, 0); inside = 0"
    assert simulate(text, [9], "inside")[0] == pytest.approx(4e-6, rel=1e-3)


@pytest.mark.parametrize("k", [0.3, 0.7, 1.0, 1.9])
def test_a_peak_that_barely_passes_a_threshold_fires_its_event(k):
    text = "a' = -k*a; c' = k*(a - c); a = 1; c = 0; k = 1; n = 0; top = 1; at c > top: n = n + 1"
    for share, fired in ((1 - 1e-5, 1), (1 + 1e-5, 0)):
        assert simulate(text, [30], "n", {"k": k, "top": share / math.e})[0] == fired


def test_a_state_that_creeps_off_its_threshold_triggers_once():
    """The step to the root moves the state by less than its rounding."""
    text = "P' = (1 + 10 * P^2) / (100 + P^2) - 0.49 * P; P = 12.03; n = 0; at P > 12.03: n = n + 1"
    for rate in np.linspace(0.4915, 0.49191, 12):
        assert simulate(text.replace("0.49", "k") + "; k = 0", [1], "n", {"k": rate}) == 1


@pytest.mark.parametrize(
    ("condition", "share"),
    [
        ("x > 0.999", np.arccos(0.999) / np.pi),
        ("x * y > 0.499", np.arccos(0.998) / np.pi),
        (
            "(x + 2)^1.5 / (1 + (x + 2)^1.5) < 0.5001",
            np.arccos(2 - (5001 / 4999) ** (2 / 3)) / np.pi,
        ),
        ("floor(x + 1.001) > 1", np.arccos(0.999) / np.pi),
        ("x + sin(time) > 1.998", np.arccos(0.999) / np.pi),
    ],
)
def test_bounds_on_a_step_never_hide_a_brief_crossing(condition, share):
    text = f"x' = y; y' = -x; x = 0; y = 1; spent' = piecewise(1, {condition}, 0); spent = 0"
    found = problem(text, [20 * np.pi], "spent", [], rtol=1e-6).solve().values
    np.testing.assert_allclose(found, 20 * np.pi * share, rtol=0.02)
