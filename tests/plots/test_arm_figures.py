"""Simulated arm summaries: a curve and an AUC, and holdouts that different inputs define."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.markers import CARETUP
from support.report_studies import RIVALS, decay_study, decay_table

import heldout as ho
from heldout import plots
from heldout.plots import bands
from heldout.tables.columns import in_natural_order

ARMS = {  # dose, weight, renal, liver, and the end of sampling
    "low": (1, 78, 1.0, 0, 48),
    "middle": (2, 80, 1.0, 0, 48),
    "high": (4, 80, 1.2, 0, 48),
    "control": (2, 78, 1.2, 0, 24),
    "top": (8, 78, 1.0, 0, 48),
    "kidney a": (2, 77, 1.1, 0, 36),
    "kidney b": (2, 79, 0.6, 0, 36),
    "kidney c": (2, 77.5, 0.3, 0, 36),
    **{f"liver {i}": (2, 80, 1.0, i / 10, 24) for i in range(1, 7)},
}


def exposure(design, gain=1.0):
    auc = (design["measure"] == "AUC").to_numpy()
    dose, renal, time = (design[name].to_numpy(float) for name in ("dose", "renal", "time"))
    return gain * dose * np.where(auc, 10 / renal**0.1, np.exp(-0.3 * time))


@pytest.fixture(scope="module")
def arms():
    rows = [
        (arm, *inputs, measure, time)
        for arm, (*inputs, end) in ARMS.items()
        for measure, time in [("conc", 1), ("conc", 2), ("conc", 4), ("AUC", end)]
        if measure == "AUC" or arm in ("low", "control") or "liver" in arm
    ]
    columns = ["arm", "dose", "weight", "renal", "liver", "measure", "time"]
    table = pd.DataFrame(rows, columns=columns).assign(count=6)
    table["y"] = exposure(table) * np.random.default_rng(0).lognormal(0, 0.02, len(table))
    holdouts = [
        ho.Holdout("liver", "liver > 0", "new_context"),
        ho.Holdout("kidney", "arm in ['kidney a', 'kidney b', 'kidney c']", "new_context"),
        ho.Holdout("top", "dose == 8", "dose_extrapolation"),
    ]
    options = {"context": "arm", "observable": "measure", "n": "count", "means": "geometric"}
    study = ho.Study(table, "y", "arm", ho.LogNormal(0.5), holdouts, **options)
    rivals = {
        "right": exposure,
        "high": lambda design: exposure(design, 2.5),
        "absurd": lambda design: exposure(design, 1e4),
    }
    return ho.assess(study, rivals, store=None, draws=200, seed=1)


def dots(ax):
    return np.vstack([line.get_xydata() for line in ax.lines if line.get_marker() == "o"])


def section(result, holdout):
    return " ".join(repr(result).split(f"Holdout: {holdout}")[1].split("Holdout:")[0].split())


def test_one_value_an_arm_goes_against_what_defines_its_holdout(arms):
    kidney, top = plots.held_out(arms, "kidney"), plots.held_out(arms, "top")
    assert (kidney.get_supxlabel(), top.get_supxlabel()) == ("renal", "dose")
    assert [ax.get_title() for ax in (*kidney.axes, *top.axes)] == ["", ""]
    assert sorted(dots(kidney.axes[0])[:, 0]) == [0.3, 0.6, 1.1]
    assert [label.get_text() for label in top.axes[0].get_xticklabels()] == ["8"]
    assert plots.residuals(arms, "kidney").axes[-2].get_xlabel() == "renal"
    assert plots.forecasts(arms, "AUC").get_supxlabel() == "arm"
    assert plots.forecasts(arms, "conc").get_supxlabel() == "time"


def test_animals_with_one_sample_each_still_make_a_time_course():
    study = decay_study(decay_table().assign(animal=lambda table: table.index))
    assert bands.layout(study, next(iter(study.noise)), None, None, None).x == "time"


def test_curves_are_split_by_their_own_holdouts_input():
    table = decay_table(12, doses=(1, 2, 4))
    table["renal"] = np.where(table["dose"] == 2, np.array([1, 0.5, 0.2])[table["animal"] % 3], 1)
    holdouts = [
        ho.Holdout("top", "dose == 4", "dose_extrapolation"),
        ho.Holdout("kidney", "renal < 1", "new_context"),
    ]
    result = ho.assess(decay_study(table, holdout=holdouts), RIVALS, store=None, draws=100)
    titles = {
        h: [ax.get_title() for ax in plots.held_out(result, h).axes] for h in ("top", "kidney")
    }
    assert titles == {"top": ["dose 4"], "kidney": ["renal 0.2", "renal 0.5"]}


def test_the_axis_holds_the_band_and_a_near_rival_and_points_to_a_far_one(arms):
    (ax,) = plots.held_out(arms, "kidney").axes
    low, high = ax.get_ylim()
    band = ax.collections[0].get_paths()[0].vertices[:, 1]
    assert low < band.min() < band.max() < 2.5 * dots(ax)[:, 1].max() * 0.95 < high < 1000
    (arrows,) = (line for line in ax.lines if line.get_marker() == CARETUP)
    assert set(arrows.get_ydata()) == {high}
    (legend,) = ax.figure.legends
    keys = dict(zip((t.get_text() for t in legend.texts), legend.legend_handles, strict=True))
    assert keys["median above the axis"].get_marker() == CARETUP
    assert "median below the axis" not in keys
    assert [t.get_text() for t in plots.ranking(arms, "kidney").legends[0].texts] == [
        "off the axis"
    ]


def test_a_panel_with_no_room_is_named(arms):
    figure = plots.held_out(arms, "liver")
    (missing,) = {f"liver {i}" for i in range(1, 7)} - {ax.get_title() for ax in figure.axes}
    assert figure.get_supxlabel() == f"Not drawn: {missing} (conc)"


@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        ("10 mg,100 mg,2.5 mg,placebo", "2.5 mg,10 mg,100 mg,placebo"),
        ("none,mild,moderate,MAD 10,MAD 2,SAD 1", "none,mild,moderate,MAD 2,MAD 10,SAD 1"),
        ("-1,-2,0.5,1e-05", "-2,-1,1e-05,0.5"),
        ("A-10,A-9", "A-9,A-10"),
    ],
)
def test_labels_that_differ_only_in_numbers_are_in_their_order(given, wanted):
    assert in_natural_order(given.split(",")) == wanted.split(",")


@pytest.mark.parametrize(
    "name", ["{:g} mg", "{:g} mg twice daily with food, in week one of dosing"]
)
def test_arms_are_in_natural_order_and_those_left_out_fit_under_the_figure(name):
    doses = (1, 2.5, 5, 10, 20, 50, 100, 250, 500)
    table = decay_table(2, doses).assign(arm=lambda t: t["dose"].map(name.format))
    study = decay_study(table.sort_values(["arm", "animal", "time"]), context="arm")
    result = ho.assess(study, RIVALS, store=None, draws=100)
    held = [name.format(dose) for dose in doses[1:]]
    panels = bands.layout(study, "conc", None, None, None).panels
    assert [panel.title for panel in panels[1:]] == held
    assert bands.layout(study, "conc", "arm", None, None).axis.levels[1:] == held
    by_arm = result.breakdown("arm").query("mechanism == 'right'")
    assert list(by_arm["level"]) == held
    points = result.points.query("mechanism == 'right'")
    scores = points.groupby("context")["z"].mean()
    np.testing.assert_allclose(by_arm["mean_z"], scores[held])
    figure = plots.held_out(result)
    left_out = "5 mg, 20 mg, 50 mg, 250 mg" if len(name) < 10 else "4 more panels"
    assert figure.get_supxlabel() == f"time\nNot drawn: {left_out}"


def test_what_is_not_shown_starts_with_the_holdouts_own_limits(arms):
    limits = section(arms, "kidney").split("Not shown ")[1]
    assert limits.startswith("Several things changed at once (renal, weight")
    assert limits.index("transfer") < limits.index("No forecast proves")


def test_a_bias_across_observables_is_worded_as_one(arms):
    texts = arms.findings.query("found and subject == '' and check == 'spread'")["text"]
    assert set(texts.str.split(" by |:").str[0]) == {
        "Averaged over observables, outcomes are over-predicted",
        "Across observables, intervals are too wide",
    }


def test_the_change_that_goes_furthest_is_named(arms):
    assert arms.study.challenges["kidney"]["changed"][0]["column"] == "weight"
    assert "(renal 0.3 to 1.1; calibration 1 to 1.2)" in section(arms, "kidney")


def test_streaks_are_mentioned_only_where_their_observable_is_scored(arms, monkeypatch):
    streaks = pd.DataFrame({"mechanism": list(arms.forecast.fit.posteriors), "found": True})
    monkeypatch.setattr(type(arms), "serial_correlation", streaks.assign(observable="conc"))
    assert "residuals of conc run in streaks" in section(arms, "liver")
    assert "streaks" not in section(arms, "kidney")


def test_a_bias_in_few_rows_is_counted(arms):
    bias = arms.findings.query("found and check == 'bias' and holdout == 'kidney'")
    assert set(bias["text"].str.split(": ").str[1]) == {"3 of 3 rows lie below the median."}
