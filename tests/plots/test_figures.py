import io

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from scipy import optimize, stats
from support.report_studies import LABELS, RIVALS, decay, decay_study, decay_table

import heldout as ho
from heldout import plots
from heldout.display import PALETTE
from heldout.plots import arrangement, bands, style
from heldout.scoring.statistics.moments import QUANTILES, pooled_quantiles

OF_OTHER_RESULTS = "fold_differences", "scenario", "sensitivity"


def drawn(ax, marker):
    """The points that an axes shows with one marker."""
    lines = [line.get_xydata() for line in ax.lines if line.get_marker() == marker]
    return np.vstack([np.empty((0, 2)), *lines])


def test_forecasts_show_every_outcome_and_mark_the_censored(plain):
    figure, study = plots.forecasts(plain), plain.study
    first_row = figure.axes[:4]
    for marker, flag in (("o", 0), ("v", 1)):
        shown = np.vstack([drawn(ax, marker) for ax in first_row])
        own = study.censored == flag
        expected = np.column_stack([study.inputs["time"][own], study.y[own]])
        assert sorted(map(tuple, shown)) == sorted(map(tuple, expected))
    assert {ax.get_yscale() for ax in figure.axes} == {"log"}
    assert [ax.get_title() for ax in first_row][1:3] == ["dose 2\ncalibration", "dose 4\nheld out"]


def test_no_panel_pools_calibration_with_a_holdout_that_another_input_defines():
    conditions = [("step", 9, 0), ("pulse", 1, 0), ("ramp", 9, 1)]
    rows = [(*condition, time) for condition in conditions for time in (1, 2, 3)]
    table = pd.DataFrame(rows, columns=["condition", "end", "slope", "time"])
    new = [ho.Holdout(n, f"condition == '{n}'", "new_perturbation") for n in ("pulse", "ramp")]
    study = ho.Study(table.assign(y=np.sqrt(table.index)), "y", "condition", ho.Normal(1), new)
    assert bands.panel_column(study, np.ones(9, bool), "time") == "condition"


def test_the_band_is_the_forecasts(plain):
    ax = plots.forecasts(plain).axes[-1]  # "right" at dose 8, where the forecast is known exactly
    time, median = ax.lines[0].get_data()
    np.testing.assert_allclose(median, 8 * np.exp(-0.3 * time), rtol=0.03)
    outline = ax.collections[0].get_paths()[0].vertices
    spread = np.log(outline[:, 1] / (8 * np.exp(-0.3 * outline[:, 0])))
    np.testing.assert_allclose(np.abs(spread), 1.96 * 0.2, atol=0.05)


def test_a_pooled_band_is_that_of_the_mixture():
    means = np.array([0.0, 1.0, 5.0])
    found = pooled_quantiles(stats.norm.ppf(QUANTILES[:, None], means), log=False)
    for level, value in zip((0.025, 0.25, 0.5, 0.75, 0.975), found, strict=True):
        exact = optimize.brentq(lambda x, p=level: stats.norm.cdf(x, means).mean() - p, -9, 19)
        assert value == pytest.approx(exact, abs=0.02)


def test_a_forecast_is_drawn_without_its_held_out_outcomes(plain):
    figure = plots.forecasts(plain.forecast)
    assert [len(drawn(ax, "o")) > 0 for ax in figure.axes[:4]] == [True, True, False, False]


def test_residuals_and_differences_are_the_tables(plain):
    points = plain.points.query("mechanism == 'right' and censored == 0")
    shown = drawn(plots.residuals(plain, by="time", kind="z").axes[1], "o")
    np.testing.assert_allclose(shown[:, 1], points["z"])
    np.testing.assert_allclose(shown[:, 0], plain.study.inputs["time"].iloc[points["row"]])
    shown = drawn(plots.observed_predicted(plain).axes[1], "o")
    np.testing.assert_allclose(shown, points[["predicted", "observed"]])

    scores = plain.units.pivot(index="unit", columns="mechanism", values="log_score")
    ax = plots.unit_differences(plain, reference="right").axes[0]
    units = [int(label.get_text()) for label in ax.get_yticklabels()]
    for gap, position in drawn(ax, "o"):
        own = scores.loc[units[int(position)]]
        assert gap == pytest.approx(own["slow"] - own["right"])


def test_a_mechanism_keeps_its_colour_whatever_its_rank(plain):
    ax = plots.ranking(plain).axes[0]
    names = [label.get_text() for label in ax.get_yticklabels()]
    dots = [to_hex(line.get_color()).upper() for line in ax.lines if line.get_marker() == "o"]
    assert dict(zip(names, dots, strict=True)) == {"right": PALETTE[1], "slow": PALETTE[0]}
    assert names[0] == "right"
    assert [ax.lines[1].get_color() for ax in plots.pit_ecdf(plain).axes] == list(PALETTE[:2])


def test_a_steady_state_and_an_infinite_score_are_drawn(awkward):
    ax = plots.forecasts(awkward, LABELS[2], holdout=LABELS[0]).axes[0]
    assert ax.get_yscale() == "linear"
    assert ax.xaxis.get_major_formatter()(ax.get_xticks()[-1]) == "steady\nstate"
    assert len(drawn(ax, "o")) == 4
    assert drawn(ax, "o")[:, 0].max() == ax.get_xticks()[-1]
    assert len(drawn(plots.ranking(awkward, LABELS[1]).axes[0], "<")) == 1
    assert len(drawn(plots.unit_differences(awkward, LABELS[1]).axes[-1], "<")) == 1


def test_without_a_time_or_a_dose_each_condition_has_its_own_band():
    table = decay_table(3, times=[1]).assign(drug=lambda t: t["dose"].map("drug {}".format))
    level = dict(zip(table["drug"], decay(0.3)(table), strict=True))
    holdout = ho.Holdout("new", "drug == 'drug 2'", "new_perturbation")
    study = decay_study(table.drop(columns=["dose", "time"]), holdout=holdout, context="drug")
    rivals = {"known": lambda design: design["drug"].map(level).to_numpy(float)}
    (ax,) = plots.forecasts(ho.fit(study, rivals, store=None, draws=100).predict()).axes
    names = [label.get_text() for label in ax.get_xticklabels()]
    assert names == ["drug 1", "drug 4", "drug 8", "drug 2"]
    assert list(drawn(ax, "_")[:, 1]) == pytest.approx([level[name] for name in names], rel=0.05)


def test_two_hundred_units_take_no_more_room_than_a_few(cohort):
    figure = plots.unit_differences(cohort)
    assert len(drawn(figure.axes[0], "o")) == 200
    assert figure.get_figheight() < 4


def test_candidate_doses_are_drawn_before_unblinding():
    forecast = ho.fit(decay_study(decay_table(1)), RIVALS, store=None, draws=100).predict()
    table = forecast.power(by="dose")
    shown = drawn(plots.power(table).axes[0], "o")
    assert sorted(shown[:, 0]) == pytest.approx(sorted(100 * table["chance"]))
    assert len(drawn(plots.power(forecast).axes[0], "o")) == 2


@pytest.mark.parametrize(
    "name", sorted({*plots.__all__} - {"reliability", "effects", "forest", *OF_OTHER_RESULTS})
)
def test_each_figure_is_a_matplotlib_figure(name, troubled):
    figure = getattr(plots, name)(troubled)
    assert isinstance(figure, Figure)
    assert all(ax.has_data() for ax in figure.axes)


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (plots.scenario, "fit.scenario"),
        (plots.sensitivity, "explore"),
        (lambda r: plots.forest(r), "no endpoint to draw"),
        (lambda r: plots.ranking(r), "There are 2 scored holdouts"),
        (lambda r: plots.forecasts(r, "CL/G"), "did you mean 'CL/F'"),
        (lambda r: plots.residuals(r, LABELS[1], by="tim"), "did you mean 'time'"),
        (lambda r: plots.reliability(r, LABELS[1]), "nothing to draw"),
        (lambda r: plots.parameters(r), "no mechanism has a free one"),
    ],
)
def test_a_figure_that_cannot_be_drawn_says_why(awkward, draw, message):
    with pytest.raises(ho.DataError, match=message):
        draw(awkward)


@pytest.mark.filterwarnings("ignore:Glyph")
@given(st.text("$\\^_{}x \n\x00<", max_size=12))
def test_any_label_can_be_drawn(label):
    figure = Figure(figsize=(1, 1))
    shown = figure.text(0, 0, style.text(label))
    figure.savefig(io.BytesIO(), format="svg")
    assert shown._preprocess_math(shown.get_text()) == (style.printable(label), False) or (
        not label.strip()
    )


@given(st.lists(st.integers(0, 30), max_size=80), st.integers(1, 12))
def test_bins_hold_every_row_once_and_never_split_a_value(values, most):
    x = np.array(values, float)
    groups = arrangement.bins(x, most)
    assert sorted(i for group in groups for i in group) == list(range(len(x)))
    assert len(groups) <= most
    assert sum(len(set(x[group])) for group in groups) == len(set(values))
