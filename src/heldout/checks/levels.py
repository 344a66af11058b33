"""The input columns that results are broken down by."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from heldout.arrays import Array
from heldout.errors import DataError
from heldout.study import Study
from heldout.study.axes import on_every_row
from heldout.study.deferred import require_cells
from heldout.tables.columns import (
    is_numeric,
    label,
    listing,
    matches,
    natural_order,
    numbers,
    suggest,
)
from heldout.tables.event_table import EventTable, Reading
from heldout.tables.since_dose import time_after_dose

type Bins = int | Sequence[float] | None

AFTER_DOSE = "time after dose"
_MOST_AXES = 4
_MOST_DISTINCT, _BINS = 24, 8


def axes(study: Study, holdout: str) -> list[str]:
    """What the holdout runs along, the study's time and dose, then any other times and doses."""
    names = [study.challenges[holdout]["along"], study.time, study.dose, *study.roles.by_column]
    return list(dict.fromkeys(filter(None, names)))[:_MOST_AXES]


def identifying_axes(study: Study) -> list[str]:
    """The times and doses that tell measurements apart, which those on dose rows do not."""
    names = [*(about["along"] for about in study.challenges.values()), *study.roles.by_column]
    return [
        name
        for name in dict.fromkeys(filter(None, names))
        if np.nan_to_num(numbers(study.inputs[name]))[study.measurement].any()
    ]


def values_of(study: Study, name: str) -> pd.Series:
    """An input for every row. One that only dose rows have, such as AMT, is its unit's largest."""
    derived = {"unit": study.inputs[study.unit], "observable": study.observables}
    derived["context"] = study.contexts
    if len(found := matches(study.inputs, str(name))) != 1:
        if name == AFTER_DOSE:
            return pd.Series(after_dose(study))
        if name in list(derived):
            return pd.Series(derived[name])
        known = [*derived, AFTER_DOSE, *study.inputs]
        raise DataError(
            f"There is no input column {name!r}{suggest(name, known)}.\n"
            f"Choose from {listing(dict.fromkeys(known), 40)}."
        )
    require_cells(study, found[0])
    return on_every_row(study, found[0])


def after_dose(study: Study) -> Array:
    """Each row's time since its individual's last dose; NaN where there has been none."""
    found = np.full(len(study.y), np.nan)
    if "time" in study.columns and study.columns.keys() & {"evid", "amt"}:
        rows = np.flatnonzero(np.any([study.calibration, *study.with_given.values()], axis=0))
        with study.solver_context(rows).active():
            found[rows] = time_after_dose(EventTable(study.design.iloc[rows], Reading("first")))
    if np.isnan(found).all():
        raise DataError(
            f"The table has no dose rows with times, so there is no {AFTER_DOSE}.\n"
            "Give it TIME and AMT columns, or name a column of your own."
        )
    return found


def _between(values: pd.Series, edges: Array) -> Array:
    """Codes of bins that hold their upper edge, and the first its lower one too. Blanks go last."""
    if edges.ndim != 1 or len(edges) < 2 or not (np.diff(edges) > 0).all():
        raise DataError(
            "bins is neither a count nor a list of edges.\n"
            "Give a whole number, 1 or more, or rising numbers such as [0, 2, 8, 24]."
        )
    if not is_numeric(values):
        raise DataError("bins has edges, but these values are not numbers.\nLeave bins out.")
    x = numbers(values)
    if (outside := (x < edges[0]) | (x > edges[-1])).any():
        raise DataError(
            f"The bins run from {edges[0]:g} to {edges[-1]:g}, and would leave out "
            f"{listing(np.unique(x[outside]))}.\nAdd an edge beyond those; it may be inf."
        )
    return np.where(np.isnan(x), len(edges), np.searchsorted(edges[1:], x))


def binned(values: pd.Series, bins: Bins) -> tuple[Array, list[object]]:
    """A code for each value, and each code's level.

    ``bins`` has the edges, or else the number of bins of equal count that many numbers go in.
    """
    if bins is not None and not (isinstance(bins, int | np.integer) and bins >= 1):
        edges = pd.to_numeric(np.ravel(np.array(bins, object)), errors="coerce").astype(float)
        return _spans(_between(values, edges), numbers(values))
    codes, distinct = pd.factorize(values, sort=True, use_na_sentinel=False)
    if not is_numeric(values):
        order = natural_order(distinct)
        return np.argsort(order)[codes], [distinct[i] for i in order]
    if len(distinct) <= (bins or _MOST_DISTINCT):
        return codes, list(distinct)
    x, count = numbers(values), min(bins or _BINS, len(values))
    edges = np.nanquantile(x, np.arange(1, count) / count, method="lower")
    return _spans(np.where(np.isnan(x), count, np.searchsorted(edges, x)), x)


def _spans(places: Array, x: Array) -> tuple[Array, list[object]]:
    codes = np.unique(places, return_inverse=True)[1]
    spans = pd.Series(x).groupby(codes).agg(["min", "max"]).to_numpy()
    return codes, [f"{a:.6g} to {b:.6g}" if a < b else label(a) for a, b in spans]
