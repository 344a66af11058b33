"""Files that an earlier heldout wrote must go on opening."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from scipy import stats
from store.format_1.make import TABLE, linear, study

import heldout as ho
from heldout.stages.cache import read_fit

FOLDER = Path(__file__).parent / "format_1"
# The conjugate posterior of the slope, and each held-out animal's exact score under it.
VARIANCE = 1 / (1 + 10 / 0.25)
SLOPE = VARIANCE * (TABLE["dose"] * TABLE["effect"])[:4].sum() / 0.25
SCORES = stats.norm.logpdf(TABLE["effect"][4:], 4 * SLOPE, np.sqrt(0.25 + 16 * VARIANCE))


def test_a_result_opens_with_its_tables_plan_and_status():
    result = ho.load(FOLDER / "result.nc")
    assert result.units["unit"].tolist() == list("efg")
    assert (np.abs(result.units["log_score"] - SCORES) < 5 * result.units["mcse"]).all()
    assert result.summary["status"].tolist() == ["independent"]
    assert result.forecast.plan.priors == {"linear": {"slope": "Normal(0, 1)"}}
    assert result.forecast.plan.fingerprint == ho.history(FOLDER / "store")["plan"][0]
    assert result.forecast.plan.fingerprint in result.report().read_text("utf-8")


def test_a_forecast_is_scored_against_its_record():
    shutil.copytree(FOLDER / "store", ".heldout")
    result = ho.load(FOLDER / "forecast.nc").score(TABLE, {"linear": linear})
    assert (np.abs(result.units["log_score"] - SCORES) < 5 * result.units["mcse"]).all()
    ho.assess(study(), {"flat": lambda _: 2.0}, draws=100)
    assert ho.history()["status"].tolist() == ["independent", "independent", "development"]


def test_a_fit_opens():
    posterior, _ = read_fit(next((FOLDER / "store" / "fits").iterdir()))
    assert float(posterior.draws["slope"].mean()) == pytest.approx(SLOPE, abs=0.03)
