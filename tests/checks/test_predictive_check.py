"""The prediction-corrected VPC, chosen bins, time after dose, and wild values."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.report_studies import RIVALS, decay, decay_study, decay_table

import heldout as ho
from heldout.checks.levels import after_dose
from heldout.checks.wild import apart, wild_rows
from heldout.scoring.statistics.variability import prediction_corrected


def test_the_correction_by_hand():
    values, predicted = np.array([[2.0, 1], [3, 2], [12, 8]]), np.array([1.0, 2, 8])
    by_ratio = prediction_corrected(values, predicted, np.zeros(3))
    np.testing.assert_allclose(by_ratio, [[4, 2], [3, 2], [3, 2]])
    by_difference = prediction_corrected(values, predicted, np.full(3, 1.5))
    np.testing.assert_allclose(by_difference, [[3, 2], [3, 2], [6, 2]])


@pytest.fixture(scope="module")
def two_doses():
    return ho.assess(decay_study(decay_table(30)), {"right": decay(0.3)}, store=None, draws=250)


def test_correction_leaves_only_the_noise(two_doses):
    table = two_doses.vpc("time", corrected=True)
    held = decay_table(30).query("dose > 2")
    # Half the rows have a dose of 4 and half of 8, so each bin's median prediction is that for 6.
    moved = (held["conc"] * 6 / held["dose"]).groupby(held["time"]).quantile([0.1, 0.5, 0.9])
    np.testing.assert_allclose(table["observed"], moved, rtol=0.025)
    noise = np.exp(0.2 * np.tile([-1.2816, 0, 1.2816], 5))
    np.testing.assert_allclose(table["median"], 6 * np.exp(-0.3 * table["x"]) * noise, rtol=0.025)
    plain = two_doses.vpc("time").query("percentile == 90")["median"]
    assert (plain > 1.15 * table.query("percentile == 90")["median"]).all()


def test_chosen_bins_hold_their_upper_edge(two_doses):
    table = two_doses.vpc("time", bins=[0.5, 2, 3, np.inf]).query("percentile == 50")
    assert table[["x", "n_rows"]].values.tolist() == [[1, 180], [6, 120]]
    assert list(two_doses.breakdown("time", [0, 1, 8])["level"]) == ["0.5 to 1", "2 to 8"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bins": [0, 4]}, "would leave out 8"),
        ({"bins": [4, 0]}, "rising numbers"),
        ({"bins": "many"}, "rising numbers"),
        ({"bins": 0}, "1 or more"),
        ({"along": "time after dose"}, "no dose rows"),
    ],
)
def test_bins_and_axes_that_cannot_be_used(two_doses, options, message):
    with pytest.raises(ho.DataError, match=message):
        two_doses.vpc(**{"along": "time"} | options)


def test_time_after_dose_by_hand():
    nan = np.nan
    rows = [  # id, time, evid, amt, addl, ii, and the time after dose
        (1, 0, 0, 0, 0, 0, nan),
        (1, 0, 1, 9, 2, 12, 0),
        (1, 5, 0, 0, 0, 0, 5),
        (1, 12, 0, 0, 0, 0, 0),  # an additional dose comes before a sample at its time
        (1, 15, 1, 9, 0, 0, 0),
        (1, 20, 0, 0, 0, 0, 5),
        (1, 26, 0, 0, 0, 0, 2),
        (1, 50, 0, 0, 0, 0, 26),
        (2, 1, 1, 9, 0, 0, 0),
        (2, 7, 0, 0, 0, 0, 6),  # a trough
        (2, 7, 1, 9, 5, 1, 0),
        (2, 0, 3, 0, 0, 0, nan),
        (2, 9, 0, 0, 0, 0, nan),
        (3, 0, 1, 0, 0, 0, nan),  # a placebo
        (3, 4, 0, 0, 0, 0, nan),
    ]
    table = pd.DataFrame(rows, columns=["id", "time", "evid", "amt", "addl", "ii", "y"])
    expected = table.pop("y")
    table["y"] = np.where(table["evid"] == 0, np.random.default_rng(0).random(len(table)), nan)
    study = ho.Study(
        table, "y", "id", ho.Normal(1), ho.Holdout("new", "id == 2", "new_individuals")
    )
    np.testing.assert_array_equal(after_dose(study), expected)


@given(st.lists(st.floats(-1e6, 1e6), max_size=40))
def test_few_values_are_ever_apart_and_only_the_outermost(values):
    x = np.array(values)
    far = apart(x)
    assert far.sum() <= min(3, len(x) // 5)
    assert all(v < x[~far].min() or v > x[~far].max() for v in x[far])


def test_a_peak_that_a_mechanism_foresaw_is_not_wild():
    table = decay_table()
    table.loc[70, "conc"] = 1e4
    study = decay_study(table)
    usual = decay(0.3)(table)
    assert list(np.flatnonzero(wild_rows(study, usual[None]))) == [70]
    assert not wild_rows(study, np.vstack([usual, table["conc"] * 1.5])).any()
    assert not wild_rows(decay_study(), usual[None]).any()


def test_a_wild_value_is_named_and_flattens_no_figure():
    table = decay_table()
    table.loc[70, "conc"] = 5e-5
    study = decay_study(table, context="dose", measured_in={"conc": "mg/L", "time": "h"})
    result = ho.assess(study, RIVALS, store=None, draws=100)
    words = " ".join(repr(result).split())
    assert "conc 5.00e−5 mg/L (animal 14, time 0.5, row 70, held out)" in words
    for name in ("held_out", "forecasts", "individuals", "observed_predicted"):
        figure = getattr(ho.plots, name)(result)
        assert min(ax.get_ylim()[0] for ax in figure.axes) > 0.01
        marked = [ax for ax in figure.axes for line in ax.lines if line.get_marker() == "X"]
        assert {text.get_text() for ax in marked for text in ax.texts} == {"5.0e−5"}
        assert name == "observed_predicted" or figure.get_supxlabel() == "time (h)"
    assert ho.plots.unit_differences(result).axes[0].get_xlim()[0] > -30
