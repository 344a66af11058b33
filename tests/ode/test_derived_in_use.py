"""Derived outputs with the rest of heldout: fits, virtual patients, and a published model."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from support.fits import exact_fit
from support.ode_models import ORAL, SATURABLE, dose, events, model

import heldout as ho

BOLUS = "central' = -k * central; central = 0; k = 0.1"
STEPPED = "central' = -k * central - c * central^2; central = 0; k = 0.1; c = 0"


def area(amount, k, low, high):
    return amount / k * (np.exp(-k * low) - np.exp(-k * high))


def study_of_areas():
    arms = [ho.regimen([4, 12, 24], 50 * i, "central", ids=[i]) for i in (1, 2, 3)]
    table = pd.concat(arms, ignore_index=True)
    table["opened"] = table.time.map({4: 0, 12: 4, 24: 2})
    table["y"] = area(50 * table.id, 0.2, table.opened, table.time)
    return ho.Study(table, "y", "id", ho.LogNormal(0.1), ho.Holdout.of_units("high", [3]))


def areas(design):
    parameters = {"k": pm.LogNormal("k", np.log(0.1), 1)}
    return model(STEPPED).predict(design, "auc(central)", parameters, since="opened")


@pytest.mark.slow
def test_a_fit_to_areas_against_quadrature():
    study = study_of_areas()
    fit = ho.fit(study, {"areas": areas}, store=None)
    grid = np.linspace(-2.2, -1, 2001)
    low, high = np.array([[0], [4], [2]]), np.array([[4], [12], [24]])
    misses = np.log(area(1, np.exp(grid), low, high) / area(1, 0.2, low, high)) / 0.1
    weights = np.exp(-(misses**2).sum(0) - (grid - np.log(0.1)) ** 2 / 2)
    mean = np.average(grid, weights=weights)
    sd = np.sqrt(np.average((grid - mean) ** 2, weights=weights))
    draws = -np.log(fit.simulate(study.design.iloc[:2], output="trough(central) / 50", since=1))
    assert np.log(draws[:, 1] / 4).mean() == pytest.approx(mean, abs=0.2 * sd)
    assert np.isfinite(fit.predict().score().summary.log_score).all()


@pytest.mark.filterwarnings("ignore:Outside")
def test_a_fit_simulates_other_windows():
    rates = np.array([0.15, 0.2, 0.25, 0.3])
    fit = exact_fit(study_of_areas(), {"areas": areas}, {"areas": {"k_log__": np.log(rates)}})
    table = ho.regimen([10], 80, "central").assign(opened=1, later=6)
    for since, begin in ((None, 1), (3, 3), ("later", 6)):
        found = fit.simulate(table, output="peak(central) + auc(central)", since=since)
        expected = 80 * np.exp(-rates * begin) + area(80, rates, begin, 10)
        assert_allclose(found[:, 1], expected, rtol=1e-5)
    with pytest.raises(ho.DataError, match="none is asked for"):
        fit.simulate(table, since=3)


@pytest.mark.filterwarnings("ignore:Outside")
@pytest.mark.parametrize(("hour", "shift"), [(1, 0), (60, 0), (1, 2)])
def test_a_fit_simulates_the_last_interval_on_the_tables_own_clock(hour, shift):
    def levels(design):
        table = design.drop(columns="from", errors="ignore").eval(f"time = {hour} * time + {shift}")
        k = pm.LogNormal("k", np.log(0.1), 1) / hour
        return model(BOLUS).predict(table.assign(ii=hour * table.ii), "central", {"k": k})

    rates = np.array([0.01, 0.02, 0.03, 0.04])
    fit = exact_fit(study_of_areas(), {"levels": levels}, {"levels": {"k_log__": np.log(rates)}})
    table = ho.regimen([168], 100, "central", every=24, doses=8).assign(**{"from": 144})
    top = 100 * np.expm1(-168 * rates) / np.expm1(-24 * rates)
    for since in (144, "from"):
        if shift:
            with pytest.raises(ho.DataError, match="changes the times"):
                fit.simulate(table, output="peak(central)", since=since)
        else:
            found = fit.simulate(table, output=f"peak(central) + auc(central)/{hour}", since=since)
            assert_allclose(found[:, 1], top + area(top, rates, 0, 24), rtol=1e-5)


@pytest.mark.parametrize("text", [BOLUS, STEPPED], ids=["exact", "stepped"])
def test_the_mean_over_virtual_patients(text):
    patients, weights = pd.DataFrame({"k": np.linspace(0.1, 0.5, 9)}), np.arange(1.0, 10)
    k, start = patients.k.to_numpy(), pt.dscalar()
    output = "auc(central) + peak(central) + time_above(central, 40) + auc(undosed(central))"
    found = model(text).predict(
        events(dose(0, 100), 20),
        output,
        {"central": start},
        population=patients,
        weights=weights,
        since=1,
    )[1]
    value, slope = pytensor.function([start], [found, pt.grad(found, start)], mode="FAST_COMPILE")(
        5
    )
    each = area(110, k, 1, 20) + 105 * np.exp(-k) + np.log(105 / 40) / k - 1
    assert value == pytest.approx(np.average(each, weights=weights), rel=1e-5)
    each = area(2, k, 1, 20) + np.exp(-k) + 1 / (105 * k)
    assert slope == pytest.approx(np.average(each, weights=weights), rel=1e-5)


@pytest.mark.parametrize("carry", ["forward", "backward"])
def test_a_window_across_occasions_with_effects_of_their_own(carry):
    table, volumes = events(dose(0, 100), 6, 10, 15), pt.dvector(shape=(2,))
    options = {"by_row": {"V": volumes[np.array([0, 0, 1, 1])]}, "since": 2}
    text, output = BOLUS + "; V = 1", "auc(central / V) + peak(central / V)"
    found = model(text).predict(table, output, carry=carry, **options)[-1]
    results = pytensor.function([volumes], [found, pt.grad(found, volumes)], mode="FAST_COMPILE")
    turn, sizes = (10 if carry == "forward" else 6), np.array([4.0, 1.0])
    parts = np.array(
        [area(100, 0.1, 2, turn), area(100, 0.1, turn, 15) + 100 * np.exp(-0.1 * turn)]
    )
    value, slopes = results(sizes)
    assert value == pytest.approx((parts / sizes).sum())
    assert_allclose(slopes, -parts / sizes**2)
    with pytest.raises(ho.DataError, match="carry="):
        model(text).predict(table, "peak(central / V)", **options)


@pytest.mark.slow
def test_dapagliflozins_endpoints_against_dense_samples(shared_data):
    body = ho.ODEModel.from_sbml(shared_data / "dapagliflozin/models/dapagliflozin_body_flat.xml")
    day, outputs = np.linspace(0, 1440, 5761), ["auc(Cve_dap)", "peak(Cve_dap)", "change(KI__UGE)"]
    outputs.append("change(KI__UGE - undosed(KI__UGE))")
    leaky = {"KI__RTG_base": 4}  # a threshold so low that glucose is excreted without the drug
    table = ho.regimen(1440 * 199 + day, 10, "PODOSE_dap", every=1440, doses=200)
    dense = body.simulate(table, ["Cve_dap", "KI__UGE"], leaky)[table.evid == 0]
    placebo = body.simulate(events(1440), "KI__UGE", leaky).KI__UGE[0]
    excreted = dense.KI__UGE.iloc[-1] - dense.KI__UGE.iloc[0]
    expected = [np.trapezoid(dense.Cve_dap, day), dense.Cve_dap.max(), excreted]
    expected.append(excreted - placebo)
    assert placebo > 1
    last_day = body.simulate(table.iloc[[0, -1]], outputs, leaky, since=1440 * 199)
    steady = ho.regimen([1440], 10, "PODOSE_dap", every=1440, steady_state=True)
    assert_allclose(last_day.iloc[-1], expected, rtol=1e-4)
    assert_allclose(body.simulate(steady, outputs, leaky).iloc[-1], expected, rtol=1e-4)


@pytest.mark.parametrize("text", [ORAL, SATURABLE], ids=["exact", "stepped"])
def test_every_nonmem_scenario_against_a_hand_written_integral(text, shared_data):
    table = pd.read_csv(shared_data / "nonmem-dosing/1001.csv")
    factors = {"lag": "LAGT", "bioavailability": "BIOAV", "rate": "RAT2", "duration": "DUR2"}
    routes = {1: ho.Route("depot"), 2: ho.Route("central", **factors)}
    outputs = ["auc(central)", "change(total)", "peak(total) - trough(total)", "peak(central)"]
    found = model(text).simulate(table, [outputs[0], outputs[3], "central"], routes=routes)
    by_hand = model(f"{text}; total' = central; total = 0")
    total = by_hand.simulate(table, "total", routes=routes).total
    assert table.ID.nunique() == 29
    assert_allclose(found["auc(central)"], total, rtol=2e-5, atol=1e-6)
    periods = [table.ID, ((table.evid > 2) | (table.ss == 1)).cumsum()]
    earlier = found.central.groupby(periods).shift()[table.time.diff() > 0].dropna()
    assert (found["peak(central)"][earlier.index] >= earlier).all()
    again = by_hand.simulate(table, outputs[1:3], routes=routes)
    assert_allclose(again, np.c_[total, total], rtol=2e-5, atol=1e-6)
