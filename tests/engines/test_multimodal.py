"""Default fits and scores of posteriors with several modes, against quadrature."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from scipy.special import logsumexp, softmax
from support.several_modes import CASES, HOLDOUT

import heldout as ho
from heldout.engines import masses, multimodal
from heldout.stages import sample_all
from heldout.stages.tilted_peaks import peak_bounds

SLOW = ("unequal, 100 parameters", "light, 30 parameters", "flip-flop ODE")


def fitted(name, **options):
    case = CASES[name]
    return ho.fit(case.study(), {"m": case.mechanism}, store=None, **options)


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=pytest.mark.slow) if n in SLOW else n for n in CASES]
)
def test_weights_and_scores_are_those_of_quadrature(name):
    result = fitted(name, seed=11).predict().score()
    weight, score, row = CASES[name].errors(result)
    assert abs(weight) < 0.05
    assert abs(score) < 4 * result.units.mcse.item() + 0.01 < 0.5
    assert row < 0.4
    assert result.points.pit.notna().all()


def test_diagnostics_and_the_report_list_modes(tmp_path):
    fit = fitted("unequal")
    (row,) = fit.diagnostics.itertuples()
    assert row.modes == 2
    exact = CASES["unequal"].exact[0]
    assert np.array(row.weights.split(","), float) == pytest.approx([1 - exact, exact], abs=0.01)
    fit.predict().score().report(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "mixes 2 modes of its posterior, with weights of 0.69" in page
    assert "Climbs that reached it" in page


def test_peaks_on_one_ridge_are_one_mode():
    assert fitted("two peaks on a ring").diagnostics.modes.item() == 1


@pytest.mark.parametrize("name", ["flip-flop", "very light"])
def test_a_saved_forecast_scores_the_same(name, tmp_path):
    case, forecast = CASES[name], fitted(name).predict()
    forecast.save(tmp_path / "forecast.nc")
    later = ho.load(tmp_path / "forecast.nc").score(case.table, {"m": case.mechanism})
    pd.testing.assert_frame_equal(later.units, forecast.score().units)
    assert later.units.log_score.item() == pytest.approx(case.exact[1], abs=0.2)


def test_a_score_that_needs_a_light_mode_is_unresolved_without_a_budget_to_sample_it():
    (unit,) = fitted("light").predict().score(budget=20_000).units.itertuples()
    assert np.isnan(unit.log_score)
    assert "light mode" in unit.note


def test_a_light_mode_that_cannot_matter_is_not_sampled(monkeypatch):
    case = replace(CASES["very light"], truth=(2.0,))
    monkeypatch.setattr("heldout.stages.mode_scores.with_sampled", None)
    result = ho.assess(case.study(), {"m": case.mechanism}, store=None)
    assert result.forecast.fit.diagnostics.modes.item() == 2
    assert abs(case.errors(result)[1]) < 0.05


def test_tails_are_mixed_by_weight():
    """The held-out outcome lies between two narrow modes, so its PIT is the lower one's weight."""
    case = CASES["unequal"]
    table = case.table.assign(y=case.table.y.where(case.table.held == 0, 0.0))
    result = ho.assess(case.study(table), {"m": case.mechanism}, store=None)
    assert result.points.pit.to_numpy() == pytest.approx(case.exact[0], abs=0.01)


def test_modes_that_are_left_unsampled_fail_the_fit(monkeypatch):
    monkeypatch.setattr(multimodal, "MOST_MODES", 2)
    with pytest.raises(ho.ConvergenceError, match=r"4 of its 6 modes, with about 6\d%"):
        fitted("six copies")


def test_uncertain_weights_fail_the_fit(monkeypatch):
    monkeypatch.setattr(masses, "normaliser", lambda *_: (0.0, 0.2))
    with pytest.raises(ho.ConvergenceError, match=r"weights of its modes are uncertain by 0\.071"):
        fitted("unequal")


def test_a_quick_fit_has_both_modes():
    below = (fitted("unequal", quick=True).posterior("m")["t"] < 0).mean()
    assert below == pytest.approx(CASES["unequal"].exact[0], abs=0.02)


def test_an_executor_gives_the_same_draws(monkeypatch):
    here = fitted("shallow valley").posteriors["m"].position
    monkeypatch.setattr(sample_all, "uses_solver", lambda _: True)
    monkeypatch.setattr(sample_all, "_WORTH_A_THREAD", 0)
    monkeypatch.setattr(sample_all, "_WORTH_SENDING", 0)
    with ThreadPoolExecutor(2) as executor:
        there = fitted("shallow valley", executor=executor).posteriors["m"].position
    assert np.array_equal(here, there)


def schools(curve, y):
    """A centred hierarchy, whose density rises without end as its spread shrinks."""
    table = pd.DataFrame({"id": range(11), "y": [28, 8, -3, 7, -1, 1, 18, 12, y, y, 0.0]})
    table = table.assign(held=table.id // 10, sd=np.where(table.id < 8, 12, 0.2))

    def centred(design):
        means = pm.Normal("means", pm.Normal("mu", 0, 5), pm.HalfCauchy("tau", 5), shape=8)
        row = design["id"].to_numpy(int)
        return pm.math.switch(row < 8, means[row % 8], curve(pm.Normal("t", 0.2, 1)))

    return ho.Study(table, "y", "id", ho.Normal("sd"), HOLDOUT), {"m": centred}


def test_the_neck_of_a_funnel_is_no_mode():
    fit = ho.fit(*schools(lambda t: t, 1.0), store=None, quick=True)
    assert fit.diagnostics.modes.item() == 1
    assert fit.posterior("m")["tau"].median() > 0.5


@pytest.mark.slow
def test_modes_are_found_where_a_funnel_leaves_them_no_peak():
    fit = ho.fit(*schools(lambda t: t**2, 4.0), store=None, allow_unconverged=True, attempts=1)
    assert (fit.posterior("m")["t"].values > 0).mean() == pytest.approx(
        1 / (1 + np.exp(-0.8)), abs=0.05
    )


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(100, 1000), st.floats(1e-6, 1)), min_size=2, max_size=6))
def test_mixed_draws_are_distinct_and_in_proportion(modes):
    lengths, weights = np.array(modes).T
    sizes, weights = 4 * lengths.astype(int), weights / weights.sum()
    places = masses.mixed(sizes.tolist(), weights, np.random.default_rng(0))
    assert len(np.unique(places)) == places.size >= 4 * (lengths.min() - 1)
    counts = np.bincount(np.searchsorted(sizes.cumsum(), places.ravel(), "right"), None, len(sizes))
    assert counts == pytest.approx(weights * places.size, abs=1.01)


@pytest.mark.slow
def test_true_values_have_uniform_ranks_among_the_draws():
    """Simulation-based calibration. A fit of one mode would put many at an extreme."""
    case, rng, ranks = CASES["unequal"], np.random.default_rng(0), []
    table, slopes = case.table, case.slopes(len(case.table))[:, 0]
    for seed in range(80):
        t, b = rng.normal(case.mean, case.sd), rng.normal()
        mean = case.curve(t, table.x, table.held == 1, np) + slopes * b
        study = case.study(table.assign(y=rng.normal(mean, case.noise)))
        draws = ho.fit(study, {"m": case.mechanism}, seed=seed, store=None).posterior("m")
        ranks.append([(draws["t"] < t[0]).mean().item(), (draws["b"] < b).mean().item()])
    for own in np.transpose(ranks):
        assert stats.kstest(own, "uniform").pvalue > 0.01
    assert (np.abs(np.array(ranks)[:, 0] - 0.5) > 0.49).sum() <= 6


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prior_mean", "sampled", "power"), [(0.2, 2, 1), (3.0, 1, 1), (3.0, 1, 2)]
)
def test_a_population_is_weighed_and_scored_by_its_shared_modes(
    prior_mean, sampled, power, monkeypatch
):
    """Individuals have effects, and the two modes differ only in the prior of their sign.

    With a power of 2 they miss the held-out one alike, so the light mode needs no sampling.
    """
    if power == 2:
        monkeypatch.setattr("heldout.stages.mode_scores.with_sampled", None)
    rng, ids = np.random.default_rng(0), np.repeat(np.arange(13), 3)
    y = np.where(ids == 12, -2, 4) + rng.normal(0, 0.3, 13)[ids] + rng.normal(0, 0.2, 39)
    table = pd.DataFrame({"id": ids, "held": ids // 12, "y": y})

    def population(design):
        t, own = pm.Normal("t", prior_mean, 1), pm.Normal("own", 0, 0.3, dims="id")
        return (
            pm.math.switch(design["held"].to_numpy() == 1, t**power, t**2)
            + own[design.id.cat.codes.to_numpy()]
        )

    t = np.linspace(-4, 4, 8001)[:, None]
    individual = stats.multivariate_normal(cov=0.3**2 + 0.2**2 * np.eye(3)).logpdf
    base = stats.norm(prior_mean).logpdf(t[:, 0])
    base += sum(individual(own - t**2) for own in y.reshape(13, 3)[:12])
    exact = logsumexp(base + individual(y[-3:] - t**power)) - logsumexp(base)
    study = ho.Study(table, "y", "id", ho.Normal(0.2), HOLDOUT)
    result = ho.assess(study, {"m": population}, store=None)
    assert len(result.forecast.fit.posteriors["m"].diagnostics.weights) == sampled
    assert result.units.log_score.item() == pytest.approx(exact, abs=0.2)


def test_a_light_mode_within_reach_of_a_heavy_one_still_decides_a_tail():
    """The modes are 12 SDs and 9 nats apart, and the outcome lies at the light one."""
    table = pd.DataFrame({"id": [0, 1], "held": [0, 1], "y": [0.0, -3], "sd": [100, 1.2]})
    weights, centres = softmax([0, -9]), np.array([3, -3])

    def level(design):
        return pm.NormalMixture("t", weights, centres, 0.5) * np.ones(len(design))

    study = ho.Study(table, "y", "id", ho.Normal("sd"), HOLDOUT)
    (point,) = ho.assess(study, {"m": level}, store=None).points.itertuples()
    each = stats.norm(centres, np.hypot(0.5, 1.2))
    assert point.log_score == pytest.approx(np.log(weights @ each.pdf(-3)), abs=0.2)
    assert point.pit == pytest.approx(weights @ each.cdf(-3), rel=0.2)


@pytest.mark.parametrize(("y", "decides"), [(3.5, False), (-3, True)])
def test_a_light_mode_is_not_credited_with_the_heavy_peak_that_a_tilt_leads_to(
    y, decides, monkeypatch
):
    table = pd.DataFrame({"id": [0, 1], "held": [0, 1], "y": [0.0, y], "sd": [100, 0.3]})
    weights, centres, sds = softmax([0, -12]), np.array([3, -3]), np.array([0.5, 1.0])
    found = []

    def level(design):
        return pm.NormalMixture("t", weights, centres, sds) * np.ones(len(design))

    def of_every_answer(frozen, questions, modes, asked):
        found.append(peak_bounds(frozen, questions, modes, np.ones_like(asked)))
        return found[-1]

    monkeypatch.setattr("heldout.stages.mode_scores.peak_bounds", of_every_answer)
    study = ho.Study(table, "y", "id", ho.Normal("sd"), HOLDOUT)
    result = ho.assess(study, {"m": level}, store=None)
    exact = np.log(weights @ stats.norm(centres, np.hypot(sds, 0.3)).pdf(y))
    assert result.units.log_score.item() == pytest.approx(exact, abs=0.2)
    light = found[0][1, 0]
    assert light > exact if decides else light < exact - 5
