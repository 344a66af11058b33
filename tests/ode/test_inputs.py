"""Inputs that depend on time deliver their integral, however narrow or singular they are."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import integrate, special, stats
from support.ode_models import TMDD, dose, problem, simulate

from heldout.errors import SolveError
from heldout.ode.layout import Strategy

# Each has area 1, its centre near c and a width of about w. The time is T.
PULSES = {
    "gaussian": "exp(-(T - c)^2 / (2*w^2)) / (w * sqrt(2*pi))",
    "log-normal": "piecewise(exp(-(ln(T/c) * c/w)^2 / 2) * c / (T*w * sqrt(2*pi)), T > 0, 0)",
    "in squared time": "2*T * exp(-((T^2 - c^2) / (c*w))^2) / (c*w * sqrt(pi))",
    "tanh gates": "(tanh(ln((T + 1)/(c + 1)) * c/w) - tanh(ln((T + 1)/(c + w + 1)) * c/w))"
    " / (2 * (T + 1) * ln((c + w + 1)/(c + 1)))",
    "logistic gates": "(1/(1 + exp((c - T)/w)) - 1/(1 + exp((c + w - T)/w))) / w",
    "gumbel": "exp(-(T - c)/w - exp(-(T - c)/w)) / w",
    "sech": "1 / (2*w * cosh((T - c)/w)^2)",
    "parabola": "1.5*T / (c*w) * max(0, 1 - ((T^2 - c^2) / (c*w))^2)",
    "triangle": "max(0, 1 - abs(ln((T + 1)/(c + 1))) * c/w) * c / (w * (T + 1))",
    "curved condition": "piecewise(1, exp(-((sqrt(T) - sqrt(c)) * c/w)^2) > exp(-1), 0)"
    " * sqrt(c) / (4*w)",
}
CLOCKS = {"time": "", "clock": "; clock' = 1; clock = 0"}


def delivered(rate, times, values, extra="", start=0, **options):
    """x at `times` and its derivatives by the sorted `values`, where x' = rate."""
    text = f"x' = {rate}; x = {start}{extra}; " + "; ".join(f"{name} = 1" for name in values)
    solver = problem(text, times, "x", values, **options)
    inputs = [values[name] for name in sorted(values)]
    solution = solver.solve(inputs)
    solution.raise_failure()
    return solution.values, solver.jacobian(inputs)


@pytest.mark.parametrize("clock", CLOCKS)
@pytest.mark.parametrize("pulse", PULSES)
@settings(max_examples=10, deadline=None, derandomize=True)
@given(c=st.floats(1, 500), narrowness=st.floats(1.5, 4), later=st.floats(2, 100))
def test_the_amount_delivered_is_the_integral(pulse, clock, c, narrowness, later):
    rate = "a * " + PULSES[pulse].replace("T", clock)
    values = {"a": 7.0, "c": c, "w": c * 10**-narrowness}
    # In about 1 pulse in 400, a step's error estimate nearly vanishes by chance at the default.
    found, slopes = delivered(rate, [c * later], values, CLOCKS[clock])
    assert [found[0], slopes[0, 0]] == pytest.approx([7, 1], rel=1e-2)
    found, _ = delivered(rate, [c * later], values, CLOCKS[clock], rtol=1e-8)
    assert found[0] == pytest.approx(7, rel=5e-5)


@pytest.mark.parametrize(
    ("rate", "area"),
    [
        ("sin(time + 0.001*time^2)^100 * (1 + 0.002*time)", None),
        ("(2 + sin(time/40)) * (1 + 0.1*exp(-(ln((time + 1)/38)/0.002)^2))", None),
        ("1 / (1 + 1e6*(sqrt(time) - 7)^2)", None),
        ("atan(1e3*(time^2 - 900)) - atan(1e3*(time^2 - 901))", math.pi * (901**0.5 - 30)),
        ("exp(-exp(-50*(time - 40)))", 60 - np.euler_gamma / 50),
        ("a * exp(-(time^2 - 100*time + 2500) / 0.01)", 0.1 * math.sqrt(math.pi)),
        ("piecewise(a * exp((time - 50.5)/0.05) / 0.05, time < 50.5, 0)", 1),
        ("piecewise(30^31 * time^-32 * exp(-30/time) / factorial(30), time > 0, 0)", 1),
        ("a / (1 + 2*exp(-20.5*(time - 50)))", 50 - math.log(2) / 20.5),
        ("max(0, sin(time))^1.5", None),
        ("max(a*exp(-time/9), exp(-time/9))", 9 * (1 - math.exp(-100 / 9))),
        ("(1 + time)^(-time/9)", None),
    ],
)
def test_other_formulas_against_a_fine_grid(rate, area):
    if area is None:
        time = np.linspace(0, 100, 2_000_001)
        names = {name: getattr(np, name) for name in ("sin", "exp", "sqrt")}
        names |= {"ln": np.log, "max": np.maximum, "time": time}
        area = integrate.simpson(eval(rate.replace("^", "**"), names), x=time)
    assert delivered(rate, [100], {"a": 1.0})[0][0] == pytest.approx(area, rel=2e-5)


def test_a_transit_input_into_a_state_at_rest():
    rate = "100 * k^31 * time^30 * exp(-k*time) / factorial(30) - (x - 5)/6"
    found, slopes = delivered(rate, [12], {"k": 31.0}, start=5)
    left = 100 * math.exp(-2) * (31 / (31 - 1 / 6)) ** 31
    assert found[0] == pytest.approx(5 + left, rel=1e-5)
    assert slopes[0, 0] == pytest.approx(left * (1 - 31 / (31 - 1 / 6)), rel=1e-4)


def test_a_pulse_acts_on_a_state_that_starts_empty():
    rate = "y * exp(-(ln((time + 1)/51)/w)^2) / (time + 1)"
    found, _ = delivered(rate, [1000], {"w": 1e-3}, "; y' = z; z' = 2; y = 0; z = 0")
    assert found[0] == pytest.approx(2500 * 1e-3 * math.sqrt(math.pi), rel=2e-5)


@pytest.mark.parametrize("since", ["time - 24*floor(time/24)", "time - last", "clock"])
@pytest.mark.parametrize(
    "density", ["31^31 * s^30 * exp(-31*s) / factorial(30)", "0.6 * s^-0.4 * exp(-s^0.6)"]
)
def test_an_input_in_the_time_since_each_dose(since, density):
    text = f"x' = piecewise({density}, s > 0, 0); x = 0; s := {since}; last = 0"
    text += "; clock' = 1; clock = 0; at time >= last + 24: last = last + 24, clock = 0"
    each = 1 if "31" in density else 1 - math.exp(-(24**0.6))
    assert simulate(text, [96], "x")[0] == pytest.approx(4 * each, rel=2e-5)


WEIBULL = "n/b * (s/b)^(n - 1) * exp(-(s/b)^n)"
INVERSE_GAUSSIAN = "sqrt(n / (2*pi*s^3)) * exp(-n * (s - b)^2 / (2 * b^2 * s))"
GAMMA = "exp((n - 1)*ln(s) - s/b) / b^n"
CUMULATIVE = {
    WEIBULL: lambda s, b, n: stats.weibull_min.cdf(s, n, scale=b),
    INVERSE_GAUSSIAN: lambda s, b, n: stats.invgauss.cdf(s, b / n, scale=n),
    GAMMA: lambda s, b, n: special.gammainc(n, s / b) * special.gamma(n),
}


@pytest.mark.parametrize("density", CUMULATIVE, ids=["weibull", "inverse gaussian", "gamma"])
@pytest.mark.parametrize("guard", ["time > lag", "time >= lag", "clock > lag"])
@pytest.mark.parametrize(("n", "lag"), [(0.7, 0), (0.7, 0.8), (0.3, 0.8), (1.2, 30), (4, 0.8)])
def test_an_input_that_is_singular_where_it_starts(density, guard, n, lag):
    """With elimination, so that x is the integral of the input's cumulative, by parts."""
    clock, times = guard.split()[0], lag + np.array([0.1, 1, 12])
    values = {"b": 2.0, "k": 0.3, "lag": lag, "n": n}

    def exact(b, k, lag, n):
        def gone(u, s):
            return k * CUMULATIVE[density](u, b, n) * math.exp(-k * (s - u))

        lost = [
            integrate.quad(gone, 0, s, (s,), epsabs=1e-12, epsrel=1e-12)[0] for s in times - lag
        ]
        return 100 * (CUMULATIVE[density](times - lag, b, n) - lost)

    rate, extra = f"piecewise(100 * {density}, {guard}, 0) - k*x", f"; s := {clock} - lag"
    found, slopes = delivered(rate, times, values, extra + CLOCKS[clock])
    assert_allclose(found, exact(**values), rtol=1e-5, atol=1e-6)
    for slope, (name, value) in zip(slopes.T, values.items(), strict=True):
        if value == 0 and ">=" in guard:
            continue  # the input is on from the start, and an earlier lag would cut its peak off
        up, down = (exact(**values | {name: value + step}) for step in (1e-5, -1e-5))
        expected = (up - down) / 2e-5
        assert_allclose(slope, expected, atol=1e-4 * np.abs(expected).max(), err_msg=name)


@pytest.mark.parametrize("hazard", ["piecewise(h, time > 0, 0)", "h"])
def test_weibull_absorption_from_a_depot(hazard):
    text = f"h := 0.35*(time/2)^-0.3; depot' = -{hazard}*depot; depot = 0"
    text += f"; x' = {hazard}*depot - piecewise(0*x, x > 0, 0); x = 0"
    found = simulate(text, [dose(0, 100, "depot"), 0.5, 8], "x")[1:]
    assert_allclose(found, 100 * stats.weibull_min.cdf([0.5, 8], 0.7, scale=2), rtol=1e-5)


def test_an_onset_with_no_guard_moves_with_its_lag():
    found, slopes = delivered("max(0, time - lag)^0.2", [3], {"lag": 1.0})
    assert_allclose([found[0], slopes[0, 0]], [2**1.2 / 1.2, -(2**0.2)], rtol=1e-5)


def test_two_onsets_at_one_time_keep_their_own_derivatives():
    rate = "piecewise((time - a)^-0.3, time > a, 0) + piecewise((time - b)^-0.5, time > b, 0)"
    _, slopes = delivered(rate, [3], {"a": 1.0, "b": 1.0})
    assert_allclose(slopes[0], [-(2**-0.3), -(2**-0.5)], rtol=1e-4)


def test_an_input_of_infinite_area_fails():
    with pytest.raises(SolveError, match="singularity"):
        simulate("x' = piecewise(1 / time, time > 0, 0); x = 0", [1], "x")


def test_a_model_without_time_gets_no_such_checks():
    solver = problem(TMDD, [1], "L", ["kel"]).linked.template(Strategy.VALUES).solver
    assert (solver["has_inputs"][0], solver["n_onsets"][0]) == (0, 0)
