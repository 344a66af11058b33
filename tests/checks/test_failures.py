"""A forecast with many failed draws is never cleared, however they fail."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import stats
from support.fits import exact_fit

import heldout as ho
from heldout.checks import failures
from heldout.noise import Supplied
from heldout.report.headline import headline
from heldout.stages.crossvalidation import CrossValidation

DRAWS = 1000
CRITERIA = ["coverage_95 >= 0.5", "log_score > -1e6", "aafe < 100"]
HIGH = ho.Holdout("high", "dose > 1", "dose_extrapolation")


def simulated(top=6, middle=0):
    doses = np.repeat([0, 1, 2, 3], [3, 3, middle, top])
    y = 0.5 + 0.05 * stats.norm.ppf((np.arange(len(doses)) * 0.618 + 0.3) % 1)
    return pd.DataFrame({"animal": np.arange(len(doses)), "dose": doses, "y": y})


def sign(design):
    """-1 at the top dose in a share of the draws, and otherwise 1. Calibration cannot tell."""
    fails = pm.Normal("b") < design["cut"].to_numpy()
    return pm.math.switch(fails & (design["dose"].to_numpy() == 3), -1.0, 1.0)


def supplied(design):
    pm.Deterministic("spread", 0.05 * sign(design))
    return 0.5


def unsolvable(design):
    """x' = x² grows without bound in a finite time."""
    model = ho.ODEModel.from_antimony("x' = k * x^2; x = 0.5; k = 0")
    rate = 5 * (1 - sign(design))
    return model.predict(design.assign(time=1.0, id=design["animal"]), "x", parameters={"k": rate})


def returned(distribution):
    return ho.Mechanism(lambda design: distribution(sign(design)), reason="a test")


WAYS = {
    "a negative median": (lambda d: 0.5 * sign(d), ho.LogNormal(0.1)),
    "no number": (lambda d: 0.5 * pm.math.sqrt(sign(d)), ho.Normal(0.05)),
    "an overflow": (lambda d: 0.5 * pm.math.exp(500 * (1 - sign(d))), ho.Normal(0.05)),
    "a failed solve": (unsolvable, ho.Normal(0.05)),
    "a negative SD": (supplied, ho.Normal(Supplied("spread"))),
    "a returned normal": (returned(lambda s: pm.Normal.dist(0.5, 0.05 * s)), ho.Normal(1)),
    "a returned gamma": (returned(lambda s: pm.Gamma.dist(100, 200 * s)), ho.Normal(1)),
}


def assessed(share, way="a negative median", table=None, rivals=None, **options):
    mechanism, noise = WAYS[way]
    table = (simulated() if table is None else table).assign(cut=stats.norm.ppf(share))
    study = ho.Study(table, "y", "animal", noise, HIGH, criteria=CRITERIA, **options)
    b = np.random.default_rng(0).permutation(stats.norm.ppf((np.arange(DRAWS) + 0.5) / DRAWS))
    mechanisms = {"m": mechanism} | (rivals or {})
    return exact_fit(study, mechanisms, {"m": {"b": b}}).predict().score()


@pytest.mark.parametrize("way", WAYS)
def test_no_criterion_is_met_and_the_claim_gives_the_share(way):
    result = assessed(0.93, way)
    assert result.summary["failed"][0] == pytest.approx(0.93)
    assert result.summary["uncertainty"][0] == "cannot tell"
    assert set(result.criteria["result"]) == {"cannot tell"}
    assert not result.accepted
    assert '"m", 93% of draws gave no prediction' in result.claims["text"][0]
    found = result.findings.query("found").set_index("check")
    assert found["statistic"]["failed_draws"] == pytest.approx(0.93)


def test_the_report_never_reads_as_clean(tmp_path):
    result = assessed(0.2)
    assert "but 20% of draws gave no prediction" in headline(result, "high")
    assert "(cannot tell)" in " ".join(repr(result).split())
    page = result.report(tmp_path / "report.html").read_text()
    assert "What follows rests on the others" in page
    assert "checks found a fault" not in page
    texts = [text.get_text() for ax in ho.plots.forecasts(result).axes for text in ax.texts]
    assert texts == ["up to 20% of draws failed"]


def test_a_small_share_changes_no_verdict():
    result = assessed(failures.MOST_FAILED / 2)
    assert result.summary["uncertainty"][0] == "no evidence of a fault"
    assert result.accepted


def test_one_failing_unit_does_not_hide_among_many():
    result = assessed(0.5, table=simulated(top=1, middle=99))
    assert result.summary["failed"][0] == pytest.approx(0.005)
    assert set(result.criteria["result"]) == {"cannot tell"}
    assert "up to 50% of draws gave no prediction, in 1 of 100 units" in result.claims["text"][0]


def test_only_the_log_score_which_counts_failures_ranks_such_a_forecast():
    rivals = {"off": lambda design: 0.6}
    by_error = assessed(0.2, rivals=rivals, primary="squared_error")
    assert by_error.summary["rank"].isna().tolist() == [True, False]
    by_density = assessed(0.2, rivals=rivals)
    pairs = by_density.comparison.query("mechanism == 'm'")
    assert pairs["ranked"].tolist() == (pairs["metric"] == "log_score").tolist()
    y = simulated().query("dose > 1")["y"]
    exact = np.sum(stats.lognorm.logpdf(y, 0.1, scale=0.5) + np.log(0.8))
    own = by_density.summary.iloc[0]
    assert own["log_score"] == pytest.approx(exact, abs=4 * own["mcse"] + 1e-9)


def test_an_outside_forecast_is_held_to_the_same_rule():
    table = simulated()
    draws = np.where(np.arange(DRAWS)[:, None] % 4, np.full(len(table), 0.5), np.nan)
    theirs = ho.OutsideForecast(table.drop(columns="y"), draws=draws)
    result = assessed(1e-4).with_outside({"theirs": theirs})
    assert result.summary["uncertainty"].tolist() == ["no evidence of a fault", "cannot tell"]
    assert set(result.criteria.query("mechanism == 'theirs'")["result"]) == {"cannot tell"}
    assert '"theirs", 25% of draws' in result.claims["text"][0]
    assert result.accepted


def test_cross_validation_reports_a_failing_fold():
    folds = {"high": assessed(0.2, rivals={"off": lambda design: 0.6})}
    pooled = CrossValidation("leave one dose out", folds)
    assert pooled.summary["failed"].tolist() == pytest.approx([0.2, 0])
    assert "In “m”, 20% of draws gave no prediction" in repr(pooled)
    assert set(pooled.comparison.query("ranked")["metric"]) == {"log_score"}
