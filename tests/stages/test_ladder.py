"""Log scores far from the forecast, against quadrature."""

import numpy as np
import nutpie
import pandas as pd
import pymc as pm
import pytest
from scipy import stats
from scipy.special import logsumexp
from support.fits import exact_fit
from support.oracles import CURVES, POPULATIONS, Curve, LinearKill, vismodegib

import heldout as ho

GRID = np.linspace(-14, 14, 56_001)
FAR = ho.Holdout("far", where="x > 0", challenge="dose_extrapolation")


def one_parameter(curve, noise, y, log_likelihood, side=0, **options):
    """theta ~ N(0, 1) and one held-out unit. Returns its row of `units`, and the exact score."""
    table = pd.DataFrame({"x": [0] + [1] * len(y), "y": [1, *y], "side": [0] + [side] * len(y)})
    study = ho.Study(table.assign(id=table.x), "y", "id", noise, FAR, censoring="side")

    def mechanism(design):
        return pm.math.switch(design.x.to_numpy() > 0, curve(pm.Normal("theta"), pm.math), 0.5)

    draws = {"m": {"theta": np.random.default_rng(0).standard_normal(4000).clip(-3.7, 3.7)}}
    result = exact_fit(study, {"m": mechanism}, draws).predict().score(**options)
    like = log_likelihood(np.array(y), curve(GRID, np)[:, None]).sum(axis=1)
    return result, logsumexp(stats.norm.logpdf(GRID) + like) + np.log(GRID[1] - GRID[0])


def normal(sigma):
    return lambda y, f: stats.norm.logpdf(y, f, sigma)


@pytest.mark.parametrize(
    ("curve", "noise", "y", "like", "side"),
    [
        (lambda t, m: t, ho.Normal(0.3), [8.0], normal(0.3), 0),
        (lambda t, m: t, ho.Normal(0.3), [-7.0], lambda y, f: stats.norm.logcdf(y, f, 0.3), 1),
        (
            lambda t, m: m.exp(t),
            ho.LogNormal(0.2),
            [900.0],
            lambda y, f: stats.lognorm.logpdf(y, 0.2, scale=f),
            0,
        ),
        (
            lambda t, m: t,
            ho.StudentT(0.2, 5),
            [6.0, 6.1, 6.3, 5.8],
            lambda y, f: stats.t.logpdf(y, 5, f, 0.2),
            0,
        ),
        (
            lambda t, m: m.exp(t),
            ho.NegativeBinomial(20),
            [500],
            lambda y, f: stats.nbinom.logpmf(y, 20, 20 / (20 + f)),
            0,
        ),
        (
            lambda t, m: 1 / (1 + m.exp(18 - 3 * t)),
            ho.Bernoulli(),
            [1] * 6,
            stats.bernoulli.logpmf,
            0,
        ),
    ],
    ids=["normal", "censored", "lognormal", "studentt", "counts", "binary"],
)
def test_every_family_far_out(curve, noise, y, like, side):
    result, exact = one_parameter(curve, noise, y, like, side)
    unit = result.units.iloc[0]
    assert unit.method == "tempered"
    assert unit.log_score == pytest.approx(exact, abs=4 * unit.mcse)


def test_pit_reads_eight_sds_as_eight():
    result, _ = one_parameter(lambda t, m: t, ho.Normal(0.3), [8 * np.hypot(1, 0.3)], normal(0.3))
    assert result.points.quantile_residual[0] == pytest.approx(8, abs=0.04)


HIDDEN = {
    "switch": (lambda t, m: 14.0 * (t > 4.2), 14.0),
    "switch on a slope": (lambda t, m: 0.03 * t + 14.0 * (t > 4.2), 14.0),
    "two modes": (lambda t, m: t**2 + 0.2 * t, 36.0),
}
OUT_OF_REACH = {
    "far switch": (lambda t, m: 14.0 * (t < -8), 14.0),
    "a mode across a valley": (lambda t, m: 0.8 * t + 14 * m.exp(-2 * (t + 5.5) ** 2), 9.0),
}


@pytest.mark.parametrize("name", HIDDEN)
def test_mass_that_no_draw_shows_is_found(name):
    curve, y = HIDDEN[name]
    result, exact = one_parameter(curve, ho.Normal(1), [y], normal(1))
    for found in (result.units.iloc[0], result.points.iloc[0]):
        assert found.method in ("tempered", "bridge")
        assert found.log_score == pytest.approx(exact, abs=0.25)


@pytest.mark.parametrize("name", OUT_OF_REACH)
def test_mass_that_tempering_cannot_reach_leaves_the_score_unresolved(name):
    curve, y = OUT_OF_REACH[name]
    result, _ = one_parameter(curve, ho.Normal(1), [y], normal(1))
    for found in (result.units.iloc[0], result.points.iloc[0]):
        assert found.method == "unresolved"
        assert np.isnan(found.log_score)
        assert "second mode" in found.note


def test_a_row_behind_a_switch_does_not_borrow_another_rows_draws():
    table = pd.DataFrame({"id": [1, 2, 2], "x": [0, 1, 2], "y": [0, 16, 10.0]})

    def mechanism(design):
        switched = 0.1 * pm.Normal("c") + 10 * (pm.Normal("b") > 7)
        return pm.math.switch(design.x.to_numpy() == 2, switched, pm.Normal("a"))

    a, b, c = np.random.default_rng(0).standard_normal((3, 4000))
    study = ho.Study(table, "y", "id", ho.Normal(1), FAR)
    fit = exact_fit(study, {"m": mechanism}, {"m": {"a": a / np.sqrt(2), "b": b, "c": c}})
    points = fit.predict().score().points
    assert points.method.tolist() == ["reused", "unresolved"]
    assert points.log_score[0] == pytest.approx(stats.norm.logpdf(16, 0, np.sqrt(1.5)), abs=0.25)
    assert "second mode" in points.note[1]


def test_what_the_budget_cannot_resolve_is_nan_and_unranked():
    result, _ = one_parameter(lambda t, m: t, ho.Normal(0.3), [8.0], normal(0.3), budget=100)
    unit, summary = result.units.iloc[0], result.summary.iloc[0]
    assert unit.method == "unresolved"
    assert "raise budget=" in unit.note
    assert np.isnan([unit.log_score, summary.log_score, result.points.pit[0]]).all()
    assert pd.isna(summary["rank"])


@pytest.mark.parametrize("cheap_work", [0, pytest.param(10**9, marks=pytest.mark.slow)])
def test_a_score_far_along_a_thin_curved_ridge(cheap_work, monkeypatch):
    """Eleven ridges b = -a^2 / 4, too many for any ellipse. The holdout measures one a."""
    monkeypatch.setattr("heldout.scoring.integrals.integral.CHEAP_WORK", cheap_work)
    count, width, rng = 11, 0.03, np.random.default_rng(0)
    log_posterior = stats.norm.logpdf(GRID) + stats.norm.logpdf(GRID**2 / 4, 0, np.hypot(1, width))
    log_posterior -= logsumexp(log_posterior)
    a = rng.choice(GRID, (4000, count), p=np.exp(log_posterior))
    b = rng.normal(-(a**2) / 4 / (1 + width**2), width / np.hypot(1, width))
    table = pd.DataFrame({"id": range(count + 1), "x": [0] * count + [1], "y": [0] * count + [4.0]})
    table = table.assign(ridge=table.id % count, sd=np.where(table.x, 0.3, width))

    def mechanism(design):
        a, b = (pm.Normal(name, shape=count)[design.ridge.to_numpy()] for name in "ab")
        return pm.math.switch(design.x.to_numpy() > 0, a, b + a**2 / 4)

    study = ho.Study(table, "y", "id", ho.Normal("sd"), FAR, allow_duplicates=True)
    unit = exact_fit(study, {"m": mechanism}, {"m": {"a": a, "b": b}}).predict().score().units
    exact = logsumexp(log_posterior + stats.norm.logpdf(4, GRID, 0.3))
    assert unit.method[0] == "bridge"
    assert unit.log_score[0] == pytest.approx(exact, abs=3.5 * unit.mcse[0])


@pytest.fixture(scope="module")
def emax():
    curve = Curve("emax", known_noise=False)
    table = curve.table(0, 0)
    return curve, table, ho.fit(curve.study(table), {"m": curve.mechanism}, seed=1, store=None)


def test_refinement_compiles_nothing_and_leaves_the_fit_and_forecast_as_they_were(
    emax, monkeypatch
):
    curve, table, fit = emax
    forecast = fit.predict()
    before, draws = forecast.data.copy(deep=True), fit.posterior("m")
    monkeypatch.setattr(nutpie, "compile_pymc_model", lambda *a, **k: pytest.fail("compiled"))
    result = forecast.score()
    units, points = curve.errors(table, result)
    assert (units.method == "tempered").sum() == 6
    assert (units.evaluations[units.method == "average"] == 0).all()
    assert (units.error.abs() < 0.25).all()
    assert (points.error.abs() < 0.5).all()
    assert forecast.data.identical(before)
    assert fit.predict().data.identical(before)
    assert fit.posterior("m").identical(draws)
    pd.testing.assert_frame_equal(forecast.score().units, result.units, check_exact=True)


@pytest.mark.slow
def test_accuracy_and_honest_errors_over_seeded_cases():
    units, points = [], []
    for curve in CURVES:
        for seed in range(4):
            table = curve.table(0, seed)
            result = ho.assess(curve.study(table), {"m": curve.mechanism}, seed=seed, store=None)
            for found, into in zip(curve.errors(table, result), (units, points), strict=True):
                into.append(found)
    units, points = pd.concat(units), pd.concat(points)
    assert len(units) == 128
    assert (units.error.abs() < 0.25).all()
    assert (units.error.abs() < 3 * units.mcse).mean() >= 0.95
    assert (points.error.abs() < 0.5).all()
    assert (points.tail_error.abs() < 1).all()


@pytest.mark.slow
@pytest.mark.parametrize("population", POPULATIONS, ids=repr)
def test_new_individuals_with_precise_measurements(population):
    study = population.study(fitted=12, new=4)
    fit = ho.fit(study, {"m": population.mechanism}, seed=1, store=None)
    result = fit.predict().score()
    for unit in result.units.itertuples():
        exact = population.log_score(fit.posterior("m"), study.y[study.design.id == unit.unit])
        assert unit.log_score == pytest.approx(exact, abs=0.25)
    assert result.points[["log_score", "pit"]].notna().all(axis=None)


@pytest.mark.slow
def test_a_real_dose_extrapolation(shared_data):
    table, study, mechanisms = vismodegib(shared_data)
    result = ho.assess(study, mechanisms, seed=1, store=None)
    scores = result.units.set_index(["mechanism", "unit"]).log_score
    animals = [3810623, 3810607, 3810625, 3810608]
    assert scores["linear"][animals].tolist() == pytest.approx(
        [-38.3, -43.4, -43.9, -51.4], abs=0.5
    )
    assert scores["emax"][animals].tolist() == pytest.approx([-33.7, -32.4, -30.7, -36.1], abs=0.5)
    exact = LinearKill(table)
    for animal, found in scores["linear"].items():
        assert found == pytest.approx(exact.log_score(table[table.animal == animal]), abs=0.25)
    joint = exact.log_score(table[table.dose > 10])
    assert result.summary.joint_log_score[0] == pytest.approx(joint, abs=0.25)
    assert result.points[["log_score", "pit"]].notna().all(axis=None)
