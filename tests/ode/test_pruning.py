"""States that no output feels are left out, and nothing else changes."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.ode_models import dose, events, jacobian, problem, simulate

import heldout as ho

PARENT = "parent' = -k * parent^2; parent = 0; k = 0.5"
WHOLE = f"""
    urine' = m * metabolite; urine = 0; {PARENT}
    metabolite' = k * parent^2 - m * metabolite; metabolite = 0; m = 2
"""
TIMES = np.array([1.0, 4.0])


def test_a_metabolite_costs_its_parent_nothing():
    rows = [dose(0, 2, "parent"), *TIMES]
    whole, alone = (problem(text, rows, "parent", ["k"]).solve([0.5]) for text in (WHOLE, PARENT))
    assert_array_equal(whole.values, alone.values)
    assert_array_equal(whole.steps, alone.steps)
    assert_allclose(whole.values[1:], 2 / (1 + TIMES), rtol=1e-5)
    for adjoint in (False, True):
        slopes = jacobian(WHOLE, rows, "parent", {"k": 0.5, "m": 2}, adjoint)[1:]
        assert_allclose(slopes.k, -4 * TIMES / (1 + TIMES) ** 2, rtol=1e-4)
        assert_array_equal(slopes.m, 0)


@pytest.mark.parametrize(
    "row",
    [
        dose(0, 1e6, "metabolite"),
        dose(0, 5, "metabolite", rate=1),
        dose(0, 5, "metabolite", ss=1, ii=12),
        {"time": 0, "evid": 2, "cmt": "-metabolite"},
        {"time": 0, "evid": 2, "cmt": "metabolite"},
    ],
)
def test_rows_for_an_unfelt_state_change_nothing_for_anyone(row):
    own = [dose(0, 2, "parent"), *TIMES]
    first, second = events(*own).assign(id=1), events(row, *own).assign(id=2)
    table = pd.concat([first, second], ignore_index=True)
    if "evid" in table:
        table["evid"] = table.evid.fillna(table.amt.notna().astype(int))
    found = simulate(WHOLE, table, "auc(parent)")
    assert_array_equal(found[:3], simulate(WHOLE, first, "auc(parent)"))
    assert_allclose(found[-2:], 2 * np.log1p(TIMES), rtol=1e-5)


def test_a_state_is_kept_if_only_an_event_or_a_route_reads_it():
    text = "clock' = 1; clock = 0; x' = 0; x = 0"
    assert_allclose(simulate(f"{text}; at clock > 2: x = 1", TIMES, "x"), [0, 1])
    routes = {"x": ho.Route("x", bioavailability="clock")}
    found = simulate(text, [0, dose(3, 2, "x"), 4], "x", routes=routes)
    assert_allclose(found[-1], 6)
