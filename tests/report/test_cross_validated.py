import numpy as np
import pymc as pm
import pytest
from scipy import stats
from support.report_page import read
from support.report_studies import LABELS
from support.studies import line, study, table

import heldout as ho

RIVALS = {"poor": line(0.9), "good": line(0.5)}


def validated(rivals=RIVALS, frame=None, leave_out="dose", **options):
    own = study(frame, None, **options)
    folds = {"leave_out": leave_out} if leave_out else {"folds": 8}
    return ho.cross_validate(own, rivals, draws=100, store=None, **folds)


def words(folds):
    return " ".join(repr(folds).split())


def test_the_first_screen_pools_the_folds(no_figures):
    frame = table().assign(dose=lambda t: t["dose"] / 4 + 3)
    frame["y"] += 0.5 * (frame["dose"] - table()["dose"])
    folds = validated(frame=frame, leave_out=None, measured_in="mg", question="Which slope?")
    assert folds.claim[["best", "runner_up", "verdict"]].tolist() == ["good", "poor", "separated"]
    assert folds.summary["rank"].tolist() == [2, 1]
    error = frame["y"] - RIVALS["good"](frame)
    score, rmse = stats.norm.logpdf(error, 0, 0.5).sum(), np.sqrt(np.mean(error**2))
    inside = np.mean(np.abs(error) < 1.96 * 0.5)
    row = f"1 good {score:.1f} {score:.1f} first {rmse:.3f} {inside:.0%}".replace("-", "−")
    page = read(folds.report())
    for shown in (page.words["result"], words(folds)):
        assert "“good” forecast these 8 folds best" in shown
        assert "Which slope?" in shown
        assert "Not known to be an independent test" in shown
        assert row in shown
    assert all(name in page.words["folds"] for name in folds.folds)
    assert "slope = 0.9" in page.words["compared"]


def test_a_lead_that_one_fold_carries_is_no_claim():
    folds = validated()
    assert folds.claim[["best", "verdict"]].tolist() == ["good", "not separated"]
    assert "These 4 folds do not single out one mechanism" in words(folds)
    assert "no general claim" in words(validated(frame=table().query("dose > 2")))


def test_the_first_over_all_folds_is_judged_where_it_lost():
    def bent(design):
        return line(0.5)(design) + 1.5 * (design["dose"].to_numpy() == 1)

    folds = validated({"bent": bent, "poor": line(0.9)}, criteria=["rmse < 1"])
    shown = words(folds)
    assert "“bent” was not first in 1 of 4 folds: dose = 1." in shown
    assert "misses the data in 1 of 4 folds: dose = 1." in shown
    assert "Acceptance criteria not met in 1 of 4 folds: dose = 1." in shown
    assert "Acceptance criteria met in 4 of 4 folds" in words(validated(criteria=["rmse < 1"]))


def test_the_planned_score_sets_the_rank():
    rivals = {
        "sure": lambda design: pm.Normal.dist(line(0.5)(design), 0.1),
        "off": lambda design: pm.Normal.dist(line(0.6)(design), 0.6),
    }
    assert validated(rivals, noise=None).claim["best"] == "off"
    assert validated(rivals, noise=None, primary="squared_error").claim["best"] == "sure"


def test_one_mechanism_and_a_binary_outcome():
    frame = table().assign(y=lambda t: (t["y"] > 3).astype(int))
    folds = validated({"even": lambda design: 0.5}, frame, None, noise=ho.Bernoulli())
    assert "“even” is the only mechanism ranked" in words(folds)
    assert "0.250" in words(folds)
    assert f"{frame['y'].mean():.1%} of these outcomes" in words(folds)


@pytest.mark.slow
def test_labels_stay_text():
    frame = table().assign(site=lambda t: [LABELS[i % 3] for i in t["animal"]])
    folds = validated(dict(zip(LABELS[1::-1], RIVALS.values(), strict=True)), frame, "site")
    page = read(folds.report())
    assert "script" not in page.tags
    assert "<script>" not in folds._repr_html_()
    assert {LABELS[1], LABELS[2]} <= page.figure_words()
