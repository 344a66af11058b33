"""Forecasts made elsewhere are aligned by label, scored alike, or refused."""

import numpy as np
import pandas as pd
import pytest
from checks.simulated import LINE, SIGMA, assess, line_table
from scipy import special, stats

import heldout as ho

TABLE = line_table()
HELD = TABLE.query("dose > 1")
THEIRS = TABLE.drop(columns="y").assign(f=lambda d: 3 + 1.5 * d.dose + d.time, s=0.6)


@pytest.fixture(scope="module")
def result():
    return assess(TABLE, {"line": LINE}, measured_in="mg/L")


def joined(result, table=THEIRS, **options):
    options = {"mean": "f", "sd": "s", "measured_in": "mg/L"} | options
    return result.with_outside({"theirs": ho.OutsideForecast(table, **options)})


def test_a_mean_and_sd_put_every_rival_on_row_scores(result, tmp_path):
    shuffled = THEIRS.sample(frac=1, random_state=0).rename(
        columns={"animal": "ID", "time": "TIME"}
    )
    shuffled.to_csv(tmp_path / "theirs.csv", index=False)
    found = joined(result, tmp_path / "theirs.csv", columns={"ID": "animal"})
    ours, theirs = (row for _, row in found.summary.iterrows())
    assert theirs.log_score == pytest.approx(
        stats.norm.logpdf(HELD.y, THEIRS.f[HELD.index], 0.6).sum()
    )
    assert ours.log_score == pytest.approx(result.points.log_score.sum())
    assert ours.log_score != pytest.approx(result.summary.log_score[0])
    assert ours.p_value == result.summary.p_value[0]
    assert np.isnan(theirs.p_value)
    assert list(found.summary.fitted_here) == [True, False]
    assert set(found.summary.scored_by) == {"rows"}
    assert "sum over rows" in found.claims.text[0]
    assert "Not fitted here" in found.claims.text[0]
    found.save(tmp_path / "r.nc")
    pd.testing.assert_frame_equal(ho.load(tmp_path / "r.nc").vpc(), found.vpc())


def test_the_same_draws_from_outside_get_the_same_scores(result):
    draws = result.forecast.parts["line", "high"]["prediction"].values
    found = joined(result, THEIRS.loc[HELD.index][::-1], mean=None, sd=None, draws=draws[:, ::-1])
    ours, theirs = (own for _, own in found.units.groupby("mechanism"))
    np.testing.assert_allclose(theirs.log_score, ours.log_score, atol=0.05)
    np.testing.assert_allclose(theirs.sum_z2, ours.sum_z2)
    assert set(found.summary.scored_by) == {"units"}
    assert found.claims.verdict[0] == "not separated"


def long_table(shift=0.0, n=400):
    rng = np.random.default_rng(0)
    draws = pd.DataFrame(
        {"i": range(n), "e": 0.1 * rng.normal(size=n), "sigma": rng.uniform(0.5, 0.6, n)}
    )
    return THEIRS.merge(draws, how="cross").assign(f=lambda d: d.f + d.e + shift), draws


def test_a_long_table_with_its_own_noise_draws_and_units(result):
    table, draws = long_table()
    table = table.assign(f=1000 * table.f, sigma=1000 * table.sigma).sample(frac=1, random_state=0)
    options = {
        "prediction": "f",
        "draw": "i",
        "noise": ho.Normal("sigma"),
        "mean": None,
        "sd": None,
    }
    found = joined(result, table, measured_in="ng/mL", mapping={"ng/mL": "mg/L"}, **options)
    error = (HELD.y - THEIRS.f[HELD.index]).to_numpy().reshape(6, 5, 1)
    like = stats.norm.logpdf(error, draws.e, draws.sigma).sum(axis=1)
    expected = special.logsumexp(like, axis=1) - np.log(400)
    np.testing.assert_allclose(found.units.log_score[6:], expected)


def test_draws_that_miss_the_outcomes_are_unresolved_and_not_ranked(result):
    found = joined(result, long_table(4.0)[0], mean=None, sd=None, prediction="f", draw="i")
    assert found.summary.n_unresolved[1] == 6
    assert np.isnan(found.summary["rank"][1])


def test_log_scale_must_be_stated_and_brings_its_jacobian():
    result = assess(TABLE, {"m": lambda d: 4 + d["dose"].to_numpy()}, ho.LogNormal(SIGMA))
    table = THEIRS.assign(f=np.log(THEIRS.f))
    with pytest.raises(ho.DataError, match="logarithm"):
        joined(result, table, measured_in=None)
    found = joined(result, table, measured_in=None, scale="log")
    expected = stats.lognorm.logpdf(HELD.y, 0.6, scale=THEIRS.f[HELD.index]).sum()
    assert found.summary.log_score[1] == pytest.approx(expected)


def test_other_times_need_a_mapping(result):
    late = THEIRS.replace({"time": {1.0: 1.1}})
    for options in ({}, {"on": "animal"}):
        with pytest.raises(ho.DataError, match=r"nothing for .* time 1"):
            joined(result, late, **options)
    found = joined(result, late, mapping={"time": {1.1: 1.0}})
    assert found.summary.log_score[1] == joined(result).summary.log_score[1]


POINT = {"mean": None, "sd": None, "prediction": "f"}


@pytest.mark.parametrize(
    ("table", "options", "words"),
    [
        (THEIRS, {"measured_in": "ng/mL"}, "mapping={'ng/mL': 'mg/L'}"),
        (THEIRS, {"measured_in": None}, "no stated unit"),
        (THEIRS, {"measured_in": "nM", "mapping": {"nM": "mg/L"}}, "cannot be converted"),
        (THEIRS.assign(u=["mg/L", "g/L"] * 30), {"measured_in": "u"}, "mixes"),
        (THEIRS.iloc[:-1], {}, "has nothing for the study's row 59"),
        (THEIRS.iloc[:5], {}, "has nothing for"),
        (THEIRS.drop(columns="time"), {}, "does not say which time"),
        (THEIRS.drop(columns="animal"), {}, "no column 'animal'"),
        (pd.concat([THEIRS, THEIRS]), {}, "exactly one row"),
        (THEIRS.assign(s=0), {}, "no positive 's'"),
        (THEIRS.assign(f="."), {}, "no finite 'f'"),
        (THEIRS, {"sd": None}, "Give mean= and sd="),
        (THEIRS, POINT | {"noise": ho.StudentT(1, 4)}, "State why"),
        (THEIRS, POINT | {"prediction": None, "draws": np.ones((300, 7))}, "last axis"),
        (long_table(n=20)[0], POINT | {"draw": "i"}, "20 draws"),
    ],
)
def test_refusals(result, table, options, words):
    with pytest.raises(ho.DataError) as error:
        joined(result, table, **options)
    assert words in str(error.value)
    assert "\n" in str(error.value)
