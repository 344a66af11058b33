"""Derived outputs against closed forms, whose gradients are central differences of those forms."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.linalg import expm
from scipy.optimize import brentq
from support.ode_models import (
    ORAL,
    ORAL_STEPPED,
    SATURABLE,
    adjoint_jacobian,
    check_gradient,
    dose,
    events,
    model,
    problem,
    simulate,
)

import heldout as ho
from heldout.errors import DataError, SolveError
from heldout.ode import linking
from heldout.ode.layout import Strategy

EXTRA = "; C := central / V; level = 4; lag = 0.4; span = 2.5"
PATHS = pytest.mark.parametrize(
    "text", [ORAL + EXTRA, ORAL_STEPPED + EXTRA], ids=["exact", "stepped"]
)
FIVE = ["auc(C)", "peak(C)", "trough(C)", "change(C)", "time_above(C, level)"]
VALUES = {"CL": 2.0, "KA": 1.1, "V": 12.0, "lag": 0.4, "level": 4.0, "span": 2.5}
ROUTES = {1: ho.Route("depot", lag="lag"), 2: ho.Route("central", lag="lag", duration="span")}
ROUTES[3] = ho.Route("central", lag="lag")
TURNOVER = ORAL + "; C := central / V; E' = kin * (1 - C / (2 + C)) - 0.3 * E; kin = 6; E = 10"


class Course:
    """C as a sum of terms ``size * exp(-rate * (t - start))``, each from its start until an end."""

    def __init__(self, p):
        self.p, self.k, self.terms = p, p["CL"] / p["V"], []

    def give(self, time, amount, route, repeats=lambda rate: 1):
        p, k, start = self.p, self.k, time + self.p["lag"]
        size = amount / p["V"]
        if route == 1:
            size *= p["KA"] / (p["KA"] - k)
            new = [(size, k, start), (-size, p["KA"], start)]
        elif route == 2:
            size, end = size / p["span"] / k, start + p["span"]
            new = [(size, 0, start), (-size, k, start), (-size, 0, end), (size, k, end)]
        else:
            new = [(size, k, start)]
        self.terms += [(*term, np.inf) for term in new]

    def reset(self, time):
        self.terms = [(*term[:3], min(term[3], time)) for term in self.terms]

    def pieces(self, low, high):
        """Intervals on which C is smooth and monotone, with C and its integral there."""
        edges = {low, high, *(t for term in self.terms for t in term[2:] if low < t < high)}
        for a, b in zip(sorted(edges), sorted(edges)[1:], strict=False):
            live = [term[:3] for term in self.terms if term[2] <= a < term[3]] or [(0, 0, 0)]
            size, rate, start = np.array(live, float).T

            def value(t, order=0, size=size, rate=rate, start=start):
                return size * (-rate) ** order @ np.exp(-rate * (t - start))

            def area(a, b, size=size, rate=rate, start=start):
                each = -np.expm1(-rate * (b - a)) / np.where(rate, rate, 1) + (rate == 0) * (b - a)
                return size * np.exp(-rate * (a - start)) @ each

            turn = [brentq(value, a, b, (1,), 1e-14)] if value(a, 1) * value(b, 1) < 0 else []
            for c, d in zip([a, *turn], [*turn, b], strict=True):
                yield c, d, value, area

    def five(self, low, high):
        level, total, above, ends = self.p["level"], 0, 0, []
        for a, b, value, area in self.pieces(low, high):
            total += area(a, b)
            ends += [value(a), value(b)]
            if (value(a) > level) == (value(b) > level):
                above += (b - a) * (value(a) > level)
            else:
                root = brentq(lambda t, f=value: f(t) - level, a, b, xtol=1e-14)
                above += root - a if value(a) > level else b - root
        return [total, max(ends), min(ends), ends[-1] - ends[0], above]


def assert_matches(text, rows, history, windows):
    """Values, tangents and adjoints of all five at default tolerances. `rows` lack the samples."""
    samples = [{"time": t, "from": s, "observable": x} for s, t in windows for x in FIVE]
    table = events(*rows, *samples).sort_values("time", kind="stable", ignore_index=True)
    table = table.assign(evid=table.get("evid", table.amt.notna() * 1))
    taken = table.observable.notna().to_numpy()

    def exact(p):
        history(course := Course(p))
        found = {window: course.five(*window) for window in windows}
        cells = table.loc[taken, ["from", "time", "observable"]].to_numpy()
        return np.array([found[s, t][FIVE.index(x)] for s, t, x in cells])

    solver = problem(
        text, table, dict(zip(FIVE, FIVE, strict=True)), VALUES, routes=ROUTES, since="from"
    )
    x, expected = np.array([*VALUES.values()]), exact(VALUES)
    assert_allclose(solver.solve(x).values[taken], expected, rtol=1e-5, atol=1e-6)
    slopes = [
        (exact(VALUES | {n: v * (1 + 1e-5)}) - exact(VALUES | {n: v * (1 - 1e-5)})) / 2e-5
        for n, v in VALUES.items()
    ]
    size = np.abs(slopes).max(axis=0)[:, None].clip(0.01)  # a steady state does not change
    for found in (solver.jacobian(x), adjoint_jacobian(solver, x)):
        assert_allclose(found[taken] * x / size, np.transpose(slopes) / size, atol=1e-4)


@PATHS
@pytest.mark.parametrize("route", [1, 2, 3], ids=["oral", "infusion", "bolus"])
def test_repeated_doses_over_overlapping_windows(text, route):
    def history(course):
        for time in (0, 12, 24):
            course.give(time, 100, route)

    windows = [(0, 1), (0, 11), (0, 40), (1.5, 14), (5, 30), (12, 23), (13.5, 23), (30, 70)]
    assert_matches(text, [dose(0, 100, route, ii=12, addl=2)], history, windows)


@PATHS
def test_windows_across_a_reset_between_rows(text):
    def history(course):
        course.give(0, 100, 1)
        course.give(6, 100, 1)
        course.reset(10)
        course.give(10, 80, 2)

    rows = [dose(0, 100, 1, ii=6, addl=3, evid=1), dose(10, 80, 2, evid=4)]
    assert_matches(text, rows, history, [(0, 3), (1, 15), (7, 20), (10, 20), (11, 30)])


@PATHS
@pytest.mark.parametrize("route", [1, 2, 3], ids=["oral", "infusion", "bolus"])
def test_a_steady_state(text, route):
    def history(course):
        for n in range(20):
            course.give(48 - 12 * n, 100, route)

    rows = [dose(48, 100, route, ii=12, ss=1)]
    assert_matches(text, rows, history, [(48, 60), (49, 55), (48, 70)])


@PATHS
def test_a_superposed_steady_state_interrupts_no_window(text):
    table = [dose(0, 100), dose(5, 50, ii=12, ss=2), 9]
    found = model(text).simulate(events(*table), ["auc(central)", "peak(central)"]).iloc[-1]
    steady = 50 / -np.expm1(-1.2)
    area = 1000 * -np.expm1(-0.9) + 10 * steady * -np.expm1(-0.4)
    assert_allclose(found, [area, 100 * np.exp(-0.5) + steady], rtol=1e-5)


DECAY = "A' = -k * A{}; A = 0; k = 0.05; size = 1; lag = 0; V = 1"
DECAYS = pytest.mark.parametrize(
    "text", [DECAY.format(""), DECAY.format(" - c * A^2") + "; c = 0"], ids=["exact", "stepped"]
)
OF_A = ["auc(A)", "peak(A)", "trough(A)", "change(A)", "time_above(A, 60)"]
SIZED = {"A": ho.Route("A", bioavailability="size")}
DAILY = [dose(0, 100, "A", ii=24, addl=3)]
EACH_DAY = [dose(24 * day, 100, "A") for day in range(4)]
# Each gives 100 at 0, 24, 48 and 72: by these rows and routes, and with this added to the model.
WAYS = {
    "additional": (DAILY, SIZED, ""),
    "written out": (DAILY, {"A": ho.Route("A", bioavailability="size + 1e-30 * time")}, ""),
    "rows": (EACH_DAY, SIZED, ""),
    "rounded": ([dose(24 * day * (1 - 2e-16), 100, "A") for day in range(4)], SIZED, ""),
    "lagged": (
        [dose(0, 100, "A"), dose(22, 100, 2, ii=24, addl=2)],
        SIZED | {2: ho.Route("A", lag="2 + 0 * lag", bioavailability="size")},
        "",
    ),
    "events": (EACH_DAY[:1], SIZED, "; n = 24; at (time >= n): A = A + 100 * size, n = n + 24"),
    "just after": (EACH_DAY[:1], SIZED, "; n = 24; at (time > n): A = A + 100 * size, n = n + 24"),
    "delayed": (
        EACH_DAY[:1],
        SIZED,
        "; n = 20; at 4 after (time >= n), fromTrigger=false: A = A + 100 * size, n = n + 24",
    ),
}


def days(first, last, k, size):
    """The five of A, from the dose of one day until just before that of another."""
    left, doses = np.exp(-24 * k), np.arange(1, last + 1)
    tops = 100 * size * (1 - left**doses) / (1 - left)
    before, tops = np.r_[0, tops * left][first], tops[first:]
    above = np.minimum(np.log(tops / 60) / k, 24).sum()
    return [tops.sum() * (1 - left) / k, tops[-1], tops[0] * left, tops[-1] * left - before, above]


def assert_five(text, table, exact, values, **options):
    """Of each sample, by both gradients. `exact` takes the `values`."""
    names, x = sorted(values), np.array([values[name] for name in sorted(values)])
    taken = table.amt.isna().to_numpy()
    copies = table.loc[table.index.repeat(np.where(taken, len(OF_A), 1))].reset_index(drop=True)
    taken = copies.amt.isna().to_numpy()
    copies.loc[taken, "observable"] = OF_A * (taken.sum() // len(OF_A))
    solver = problem(text, copies, dict(zip(OF_A, OF_A, strict=True)), names, **options)
    assert_allclose(solver.solve(x).values[taken], np.ravel(exact(**values)), 1e-5, 1e-5)
    slopes = [
        np.ravel(exact(**values | {n: values[n] + 1e-7})) - np.ravel(exact(**values)) for n in names
    ]
    for found in (solver.jacobian(x), adjoint_jacobian(solver, x)):
        assert_allclose(found[taken], np.transpose(slopes) / 1e-7, rtol=1e-4, atol=1e-3)


@DECAYS
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("samples_first", [False, True])
def test_a_window_has_the_dose_at_its_beginning_and_not_that_at_its_end(text, way, samples_first):
    rows, routes, more = WAYS[way]
    windows = [(0, 1), (0, 2), (1, 2), (1, 3), (2, 3)]
    samples = [{"time": 24 * last, "from": 24 * first} for first, last in windows]
    table = events(*([*samples, *rows] if samples_first else [*rows, *samples]))
    assert_five(
        text + more,
        table.sort_values("time", kind="stable"),
        lambda k, size: [days(*window, k, size) for window in windows],
        {"k": 0.05, "size": 1.0},
        routes=routes,
        since="from",
    )


@DECAYS
@pytest.mark.parametrize(
    "end",
    [{"evid": 1}, {"evid": 4}, {"evid": 3, "amt": 0}, {"ss": 1, "ii": 6}, {"ss": 2, "ii": 6}],
    ids=["dose", "reset and dose", "reset", "steady state", "superposed"],
)
def test_a_steady_interval_ends_before_whatever_follows_it(text, end):
    rows = [dose(0, 100, "A", ii=24, ss=1, evid=1), dose(24, 500, "A", evid=1) | end]
    table = events(*rows, {"time": 24, "evid": 0})
    values = {"k": 0.05, "size": 1.0}
    assert_five(text, table, lambda k, size: days(40, 41, k, size), values, routes=SIZED, since=0)


def test_a_step_in_the_expression_itself_is_like_a_dose():
    outputs = [f"{name}(piecewise(5, time >= 24, 1))" for name in ("peak", "trough", "change")]
    table = events({"time": 24, "from": 0}, {"time": 48, "from": 24})
    assert_allclose(model(ORAL).simulate(table, outputs, since="from"), [[1, 1, 0], [5, 5, 4]])


@DECAYS
def test_a_window_without_length(text):
    table = events(*EACH_DAY[:2], 24)
    found = model(text).simulate(table.assign(opened=table.time), ["A", *OF_A], since="opened")
    assert_allclose(found, np.outer(found.A, [1, 0, 1, 1, 0, 0]))
    assert_allclose(found.A, [100, *[days(0, 2, 0.05, 1)[1]] * 2], rtol=1e-5)


@DECAYS
@pytest.mark.parametrize("rows", [DAILY, EACH_DAY], ids=["additional", "rows"])
@pytest.mark.parametrize("volume", [0.8, 2])
def test_no_value_between_two_jumps_at_one_time_counts(text, rows, volume):
    table = events(*rows, 24, 30).sort_values("time", kind="stable").query("time <= 30")
    table["V"] = np.where(table.time < 24, 1, volume)
    found = model(text).simulate(
        table, ["peak(A / V)", "trough(A / V)"], covariates="V", carry="forward"
    )
    low = 100 * np.exp(-1.2)
    assert_allclose(found.iloc[-2], [100, low], rtol=1e-5)
    assert_allclose(found.iloc[-1], [max(100, (100 + low) / volume), low], rtol=1e-5)


@DECAYS
def test_an_end_stays_put_when_a_lagged_dose_lands_on_it(text):
    """Each of these is smooth in the lag, although the solver follows the dose's own time."""
    samples = {"time": 26, "from": 2}, {"time": 30, "from": 26}
    table = events(dose(0, 100, "A", ii=24, addl=1), *samples)
    options = {"routes": {"A": ho.Route("A", lag="lag")}, "since": "from"}
    for output in ("peak(E)", "change(E) + trough(E)"):
        more = "; E' = F; F' = A; E = 0; F = 0"
        check_gradient(text + more, table, output, {"lag": 2.0}, within=1e-4, **options)


@DECAYS
def test_an_infusion_that_ends_on_a_row(text):
    routes = {"A": ho.Route("A", duration="lag")}
    table = events(dose(0, 100, "A"), {"time": 2, "from": 0}, {"time": 9, "from": 0})
    table = pd.concat([table, events({"time": 9, "from": 2})], ignore_index=True)
    solver = problem(text, table, "peak(A) + change(A) - A", ["lag"], routes=routes, since="from")
    top = 1000 * -np.expm1(-0.1)
    assert_allclose(solver.solve(np.array([2.0])).values, [0, top, top, 0], 1e-5, 1e-5)
    for found in (solver.jacobian(np.array([2.0])), adjoint_jacobian(solver, [2.0])):
        assert found[2, 0] == pytest.approx(50 * np.exp(-0.1) - top / 2, rel=1e-4)


@pytest.mark.parametrize("restart", [{"evid": 4}, {"evid": 1, "occ": 2}], ids=["reset", "occasion"])
def test_a_restarted_clock_starts_windows_and_baselines_again(restart):
    text = "central' = -0.1 * central; central = 2 * WT; WT = 1"
    second = {"WT": 5, "occ": restart.get("occ", 1)}
    table = events(dose(0, 100, evid=1, WT=1, occ=1), {"time": 30, "occ": 1, "evid": 0})
    table = pd.concat(
        [table, events(dose(0, 50) | second | restart, {"time": 10, "evid": 0} | second)]
    )
    outputs, options = ["auc(central)", "peak(central)", "baseline(central)"], {"carry": "forward"}
    for since in (None, 0):
        found = model(text).simulate(table, outputs, covariates="WT", since=since, **options)
        assert_allclose(found.iloc[1], [1020 * -np.expm1(-3), 102, 2])
        assert_allclose(found.iloc[3], [600 * -np.expm1(-1), 60, 10])


def test_the_models_own_events_and_corners():
    text = "A' = -k * A; A = 10; k = 0.2; low = 4; top = 9; at (A < low): A = top"
    values = {"k": 0.2, "low": 4.0, "top": 9.0}
    period, first = np.log(9 / 4) / 0.2, np.log(10 / 4) / 0.2
    expected = {
        "trough(A)": 4,
        "peak(A)": 9,
        "auc(A)": (10 * np.exp(-0.2) - 4 + 9 - 9 * np.exp(-0.2 * (8 - first))) / 0.2,
        "time_above(A, 6)": np.log(10 / 6 * 9 / 6) / 0.2 - 1,
        "peak(min(A, 20 - 2 * A))": 20 / 3,
    }
    assert first < 8 < first + period
    found = model(text).simulate(events(8), list(expected), since=1)
    assert_allclose(found.iloc[0], list(expected.values()), rtol=1e-5)
    output = " + ".join(expected) + " + trough(abs(A - 6) + 0.1 * time)"
    check_gradient(text, [3, 8, 15], output, values, within=1e-4, since=1)


def test_a_peak_where_an_input_switches_off():
    text = "A' = piecewise(r, time < stop, 0) - 0.3 * A; A = 0; r = 2; stop = 3"
    assert simulate(text, [10], "peak(A)") == pytest.approx(2 / 0.3 * -np.expm1(-0.9), rel=1e-5)
    output = "peak(A) + peak(piecewise(A, time < stop, 0) + piecewise(2 * A, time >= stop, 0))"
    check_gradient(text, [10], output, {"r": 2.0, "stop": 3.0})


@pytest.mark.parametrize("more", ["", " - 0 * x^3 - c * x^3; c = 0"], ids=["exact", "stepped"])
def test_every_cycle_of_an_oscillator_is_seen(more):
    text = f"x = 0; y = 1; x' = 3 * y; y' = -3 * x{more}"
    end = 200 * np.pi / 3
    found = model(text).simulate(events(end), ["time_above(x, 0.99)", "trough(x + y)"])
    assert_allclose(found.iloc[0], [200 * np.arccos(0.99) / 3, -np.sqrt(2)], rtol=1e-4)


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        ("peak(exp(-10 * (time - 70)^2))", 1),
        ("time_above(sin(time), 0.5)", 16 * 2 * np.pi / 3),
        ("time_above(sin(A), 0.5)", 16 * 2 * np.pi / 3),
        ("peak(A * exp(-A))", np.exp(-1)),
        ("peak(ln(A) - A)", -1),
        ("auc(1)", 100),
        ("auc(A > 30)", 70),
        ("peak(2)", 2),
    ],
)
def test_an_expression_that_moves_faster_than_the_states(output, expected):
    assert simulate("A' = 1; A = 0", [100], output) == pytest.approx(expected, rel=1e-5)


def test_an_integrand_is_read_only_within_its_windows():
    found = simulate(ORAL, [dose(1, 100), 6], "auc(ln(central))", since=2)
    assert found[1] == pytest.approx(4 * np.log(100) - 0.05 * (25 - 1), rel=1e-5)


@pytest.mark.parametrize("text", [ORAL, ORAL_STEPPED], ids=["exact", "stepped"])
def test_a_logarithm_from_before_the_dose_until_nothing_is_left(text):
    outputs = ["peak(log10(central))", "trough(3 - ln(central))", "time_above(ln(central), 0)"]
    found = model(text).simulate(events(dose(1, 100), 2000), outputs, rtol=1e-9).iloc[-1]
    assert_allclose(found, [2, 3 - np.log(100), 10 * np.log(100)], rtol=1e-6)


@pytest.mark.parametrize("loss", ["0.3 * E", "0.3 * E^2"], ids=["exact", "stepped"])
def test_what_rests_at_its_level_is_not_above_it(loss):
    text = f"E' = kin - {loss}; E = 1; kin = 1"
    table, rates = pd.DataFrame({"id": range(20), "time": 50}), np.linspace(1, 7, 20)
    start = (rates / 0.3) ** (0.5 if "^" in loss else 1)
    found = simulate(text, table, "time_above(E, baseline(E))", {"kin": rates, "E": start})
    assert_array_equal(found, 0)


def test_linear_models_over_four_decades_of_rates_against_scipy():
    """Two absorptions give two humps, and the rows cut the search into uneven pieces."""
    text = """depot' = -a * depot; slow' = -b * slow; gut' = b * slow - b * gut; depot = 0; slow = 0
    gut = 0; central' = a * depot + b * gut - (k + p) * central + q * tissue; central = 0
    tissue' = p * central - q * tissue; tissue = 0; a = 1; b = 1; k = 1; p = 1; q = 1; level = 1"""
    rng, times = np.random.default_rng(0), [0.3, 2, 2.01, 7, 7.5, 30, 31, 100]
    values = dict(zip("abkpq", 10 ** rng.uniform(-2, 2, (5, 40)), strict=True))
    expected, levels = [], []
    for a, b, k, p, q in zip(*values.values(), strict=True):
        matrix = np.diag([-a, -b, -b, -k - p, -q])
        matrix[[2, 3, 3, 3, 4], [1, 0, 2, 4, 3]] = b, a, b, q, p

        def course(t, order=0, level=0, matrix=matrix):
            row = np.linalg.matrix_power(matrix, order)[3]
            return expm(np.multiply.outer(t, matrix)) @ [30, 70, 0, 0, 0] @ row - level

        def roots(grid, *args, course=course):
            turns = np.flatnonzero(np.diff(course(grid, *args) > 0))
            return [brentq(course, grid[i], grid[i + 1], args, 1e-13) for i in turns]

        knots = np.sort([0.1, *times, *roots(np.geomspace(0.1, 100, 150), 1)])
        levels.append(level := 0.7 * course(knots).max())
        knots = np.sort([*knots, *roots(knots, 0, level)])
        above = np.cumsum([0, *np.diff(knots) * (course((knots[1:] + knots[:-1]) / 2) > level)])
        found = np.maximum.accumulate(course(knots)), np.minimum.accumulate(course(knots)), above
        expected.append(np.transpose(found)[np.isin(knots, times)])
    rows = events(dose(0, 30, "depot"), dose(0, 70, "slow"), *times)
    table = pd.concat([rows.assign(id=i) for i in range(40)], ignore_index=True)
    outputs = ["peak(central)", "trough(central)", "time_above(central, level)"]
    found = model(text).simulate(table, outputs, values | {"level": levels}, since=0.1)
    assert_allclose(found[table.amt.isna()], np.concatenate(expected), rtol=1e-6, atol=1e-8)


def test_a_search_over_the_longest_span_that_exponentials_cover():
    table = ho.regimen([100, 220, 320, 420], 100, "depot", every=400, doses=2)
    found = problem(ORAL, table, "peak(central)", ["CL", "KA"]).solve(np.array([0.01, 1e4]))
    assert found.values[-1] == pytest.approx(100 + 100 * np.exp(-0.4), rel=1e-5)


def test_a_late_window_keeps_its_own_precision():
    table = events(dose(0, 100), {"time": 1, "from": 0}, {"time": 401, "from": 400})
    found = simulate(ORAL, table, "auc(central)", since="from")
    assert found[2] / found[1] == pytest.approx(np.exp(-40), rel=1e-6, abs=0)


def test_undosed_and_baseline_against_a_solve_without_doses():
    text = TURNOVER + "; at (E > 15): E = 11"
    table = ho.regimen([3, 10, 30], 100, "depot", every=8, doses=2)
    outputs = ["undosed(E)", "undosed(auc(E))", "undosed(peak(E - baseline(E)))", "undosed(C)"]
    found = model(text).simulate(table, outputs).to_numpy()
    plain = model(text).simulate(table[["time"]], ["E", "auc(E)", "peak(E) - 10", "C"])
    assert_allclose(found, plain, rtol=1e-5, atol=1e-9)
    outputs = ["auc(E - undosed(E))", "auc(E) - auc(undosed(E))", "change(E)", "E - baseline(E)"]
    found = model(text).simulate(table, outputs).to_numpy()
    assert_allclose(found[:, ::2], found[:, 1::2], rtol=1e-5)
    output = "trough(E / undosed(E)) + auc(E / baseline(E)) + change(E) / baseline(E)"
    check_gradient(TURNOVER, table, output, {"kin": 6.0, "E": 10.0, "CL": 1.0}, within=1e-4)


def test_a_baseline_follows_equilibration_and_precedes_the_dose():
    table = ho.regimen([12], 100, "depot", every=12, steady_state=True, ids=[1, 2])
    output = "baseline(E) + auc(undosed(E))"
    assert simulate(TURNOVER, table, output, equilibrate=True)[-1] == pytest.approx(20 + 240)
    check_gradient(TURNOVER, table, output, {"kin": 6.0}, equilibrate=True)


def test_an_undosed_compartment_is_emptied_too():
    text = "A' = -A; U' = 2 + A; A = 0; U = 0"
    rows = [dose(0, 5, "A", evid=1), *({"time": 3, "cmt": c, "evid": 2} for c in ("-U", "U")), 7]
    assert simulate(text, events(*rows).fillna({"evid": 0}), "undosed(U)")[-1] == pytest.approx(8)


@pytest.mark.parametrize("text", [ORAL, ORAL_STEPPED], ids=["exact", "stepped"])
def test_urine_does_not_block_a_steady_state(text):
    text += "; urine' = fe * CL / V * central + made; urine = 3; fe = 0.4; made = 0.5"
    table = ho.regimen([12], 100, "depot", every=12, steady_state=True)
    for equilibrate in (False, True):
        found = simulate(text, table, "urine", equilibrate=equilibrate)
        assert_allclose(found, [3, 3 + 40 + 6], rtol=1e-5)
    check_gradient(text, table, "change(urine) + urine", {"fe": 0.4, "urine": 3.0, "made": 0.5})
    infusion = [dose(0, 0, rate=2, ss=1), 0]
    assert simulate(text, infusion, "urine + central")[-1] == pytest.approx(23, rel=1e-5)


def test_a_total_that_settles_keeps_its_steady_value_and_one_that_acts_must_settle():
    text = "A' = -0.01 * A; B' = 0.01 * A; U' = 1; F' = U - F; A = 5; B = 0; U = 0; F = 0"
    assert simulate(text, [0], "B + U", equilibrate=True) == pytest.approx(5)
    with pytest.raises(SolveError, match="no steady state"):
        simulate(text, [0], "F", equilibrate=True)


@PATHS
@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.lists(st.floats(0.01, 39), min_size=1, max_size=6), st.floats(0, 39))
def test_other_rows_change_nothing_and_windows_add_up(text, times, cut):
    def at_the_end(since, end, others=()):
        rows = [dose(0, 100, 1, ii=9, addl=3), *({"time": t, "from": t / 2} for t in others)]
        table = events(*rows, {"time": end, "from": since}).sort_values("time", kind="stable")
        found = model(text).simulate(table, FIVE, routes=ROUTES, since="from", atol=1e-9)
        return found.loc[len(rows)].to_numpy()

    whole, early, late = at_the_end(0, 40), at_the_end(0, cut), at_the_end(cut, 40)
    assert_allclose(at_the_end(cut, 40, times), late, rtol=1e-5, atol=1e-5)
    joined = early + late
    joined[1:3] = max(early[1], late[1]), min(early[2], late[2])
    assert_allclose(joined, whole, rtol=1e-5, atol=1e-5)


def test_steps_abreast_give_the_same_bits(monkeypatch):
    table = ho.regimen([5, 16, 30], 100, "central", every=8, doses=3)
    table = pd.concat([events(dose(0, 100, "depot", id=1, evid=1)), table]).fillna(0)
    solver = problem(SATURABLE + EXTRA, table, " + ".join(FIVE), ["CL", "KA"], since=1)
    x, weights = np.random.default_rng(0).uniform(0.5, 2, (11, 2)), np.ones((11, len(table)))
    found = []
    for worth in (np.inf, 0):
        monkeypatch.setattr(linking, "SOLVES_WORTH_COMPILING", worth)
        assert solver.linked.goes_abreast(Strategy.ADJOINT, 11) == (worth == 0)
        solution = solver.solve_for(Strategy.ADJOINT, x)
        gradient = solver.pull_back(Strategy.ADJOINT, x, solution.record, weights)
        found.append(np.c_[solution.values, gradient])
    assert np.isfinite(found).all()
    assert_array_equal(*found)


def test_a_models_own_names_keep_their_meaning():
    text = """function peak(x) 2 * x end; A' = -0.1 * A; A = baseline; baseline = 4; auc := peak(A)
    A is "drug in plasma" """
    outputs = ["auc", "baseline(auc) / baseline", "peak(auc)", "auc([drug in plasma])"]
    found = model(text.replace("end;", "end\n")).simulate(events(10), outputs)
    assert_allclose(found.iloc[0], [8 / np.e, 2, 8, 40 * -np.expm1(-1)])


@pytest.mark.parametrize(
    ("output", "since", "message"),
    [
        ("auc(central)", 6, "ends before it starts in row 1"),
        ("auc(central)", "from", "has no time in row 2"),
        ("auc(central)", "absent", "absent"),
        ("auc(central)", -1, "before the start"),
        ("auc(central)", np.nan, "since is nan"),
        ("auc(central)", [1, 2, 3], "Give a time"),
        ("auc(central, 24)", None, r"given 2 arguments.\nWrite auc\(x\)"),
        ("peak()", None, "given 0 arguments"),
        ("time_above(central)", None, r"time_above\(x, level\)"),
        ("peak(undosed(change(central)))", None, "change cannot be used inside peak"),
        ("baseline(auc(central))", None, "auc cannot be used inside baseline"),
        ("cmax(central)", None, "not defined.\n.*peak, trough"),
    ],
)
def test_bad_input(output, since, message):
    table = events(dose(0, 100), {"time": 5, "from": 1}, 8)
    with pytest.raises(DataError, match=message):
        simulate(ORAL, table, output, since=since)


def test_since_is_needed_only_where_there_is_a_window():
    rows = [dose(0, 100), {"time": 5, "from": 1, "observable": "area"}]
    table = events(*rows, {"time": 8, "observable": "level"})
    found = model(ORAL).predict(table, {"area": "auc(1)", "level": "time"}, since="from").eval()
    assert_allclose(found, [0, 4, 8])
    plain, other = (problem(ORAL, table, "central", [], since=since) for since in (None, "from"))
    assert plain.fingerprint == other.fingerprint
    outputs = [("peak(V)", 1), ("peak(V)", 2), ("time_above(V, 0)", 1), ("auc(V)", 1)]
    assert len({problem(ORAL, table, x, [], since=s).fingerprint for x, s in outputs}) == 4
