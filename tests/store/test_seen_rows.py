"""Which outcomes the record recognises, and which it must not."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from heldout.store.rows import Rows, seen_before

KINDS = {
    "continuous": lambda rng, f: f + rng.normal(0, 0.3, len(f)),
    "one decimal": lambda rng, f: np.round(f + rng.normal(0, 0.3, len(f)), 1),
    "count": lambda rng, f: rng.poisson(f).astype(float),
    "binary": lambda rng, f: (rng.random(len(f)) < f / 5).astype(float),
    "mostly at the limit": lambda rng, f: np.maximum(f + rng.normal(0, 0.5, len(f)), 3.5),
}


def table(kind, seed=0, units=30, times=3):
    rng = np.random.default_rng(seed)
    unit = np.repeat(np.arange(units), times)
    frame = pd.DataFrame({"id": unit + 1, "dose": unit % 3 * 5, "time": list(range(times)) * units})
    frame["y"] = KINDS[kind](rng, 1.5 + 0.15 * frame["dose"] + 0.3 * frame["time"])
    return frame.assign(held=frame["dose"] == 10)


def rows(frame):
    inputs = frame.drop(columns=["y", "held"])
    made = Rows.of(inputs, frame["y"].to_numpy(float), frame["held"].to_numpy())
    return Rows.from_bytes(made.to_bytes())


def seen(new, old):
    return int(seen_before(rows(new), rows(old))[0].sum())


DISGUISES = {
    "shuffled": lambda t: t.sample(frac=1, random_state=1),
    "columns renamed and moved": lambda t: t.rename(
        columns={"id": "mouse", "dose": "mg", "time": "day"}
    )[["mouse", "day", "mg", "y", "held"]],
    "column added": lambda t: t.assign(weight=np.arange(len(t)) * 0.37),
    "column dropped": lambda t: t.drop(columns="dose"),
    "one added and one dropped": lambda t: t.drop(columns="dose").assign(sex=t["id"] % 2),
    "dose in other units": lambda t: t.assign(dose=t["dose"] * 1000 + 1),
    "time in other units": lambda t: t.assign(time=t["time"] * 24),
    "labels as text": lambda t: t.assign(id=t["id"].map("{:03}".format), dose=t["dose"] * 1.0),
    "through a spreadsheet": lambda t: t.assign(y=t["y"].map(lambda v: float(f"{v:.15g}"))),
    "calibration dropped": lambda t: t[t["held"] | (t["id"] == 1)],
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("disguise", DISGUISES.values(), ids=DISGUISES)
def test_the_same_outcomes_are_recognised(kind, disguise):
    old = table(kind)
    assert seen(disguise(old), old) == seen(old, disguise(old)) == 30


@pytest.mark.parametrize("kind", KINDS)
def test_a_row_counter_made_again_after_sorting_hides_nothing(kind):
    old = table(kind).assign(line=np.arange(90))
    assert seen(old.sample(frac=1, random_state=2).assign(line=np.arange(90)), old) == 30


@given(st.sampled_from(list(KINDS)), st.sets(st.integers(0, 89), min_size=1, max_size=80))
def test_any_other_split_has_seen_exactly_the_shared_rows(kind, chosen):
    old = table(kind)
    new = old.assign(held=old.index.isin(chosen))
    found, calibrated = seen_before(rows(new), rows(old))
    assert found.sum() == (new["held"] & old["held"]).sum()
    assert calibrated == (new["held"] & ~old["held"]).sum()


@pytest.mark.parametrize("kind", KINDS)
def test_one_corrected_outcome_hides_no_other(kind):
    old = table(kind)
    new = old.copy()
    new.loc[6, "y"] = 1 - new.loc[6, "y"]
    assert seen(new, old) == 29


@pytest.mark.parametrize("change", [lambda y: 1000 * y, np.log, lambda y: y.astype("float32")])
def test_outcomes_in_other_units_or_logged_are_the_same_outcomes(change):
    old = table("continuous")
    assert seen(old.assign(y=change(old["y"])), old) == 30


@pytest.mark.parametrize("kind", ["continuous", "one decimal", "count"])
def test_relabelled_units_are_recognised(kind):
    old = table(kind, times=5)
    assert seen(old.assign(id="mouse " + old["id"].astype(str)), old) == 50


def test_continuous_outcomes_are_recognised_with_no_input_in_common():
    old = table("continuous")
    new = pd.DataFrame({"who": "m" + old["id"].astype(str), "y": old["y"], "held": old["held"]})
    assert seen(new, old) == 30


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("units", "times"), [(30, 3), (36, 1), (600, 1)])
@pytest.mark.parametrize("offset", [0, 1000], ids=["same labels", "other labels"])
def test_another_experiment_of_the_same_design_is_not_tainted(kind, units, times, offset):
    old = table(kind, 0, units, times)
    others = [table(kind, seed, units, times) for seed in range(1, 5)]
    assert [seen(t.assign(id=t["id"] + offset), old) for t in others] == [0] * 4


@pytest.mark.parametrize("kind", ["continuous", "one decimal", "binary"])
def test_a_repeated_experiment_beside_the_same_calibration_is_new(kind):
    old, again = table(kind), table(kind, seed=1)
    assert seen(old.assign(y=old["y"].where(~old["held"], again["y"])), old) == 0


def test_later_times_of_units_that_never_change_are_new():
    frame = table("binary", times=6)
    frame["y"] = frame["id"] % 2.0
    first = frame[frame["time"] < 4].assign(held=lambda t: t["time"] >= 2)
    second = frame[~frame["time"].isin([2, 3])].assign(held=lambda t: t["time"] >= 4)
    assert seen(second, first) == 0
