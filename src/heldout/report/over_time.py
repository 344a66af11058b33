"""Each held-out unit's own course, and visual predictive checks."""

import numpy as np
import pandas as pd

from heldout import views
from heldout.checks.accuracy import is_binary
from heldout.checks.levels import AFTER_DOSE, Bins, after_dose
from heldout.errors import DataError
from heldout.plots import arrangement
from heldout.plots.overlay import MOST_UNITS
from heldout.report.blocks import Block, Picture
from heldout.report.evidence import drawn
from heldout.stages import Assessment
from heldout.study import Study
from heldout.tables.columns import numbers

_FEWEST_FOR_PERCENTILES = 5


def individuals(result: Assessment, holdout: str) -> list[Block]:
    """A figure for each observable that units have several rows of, along a time or a dose."""
    study, found = result.study, list[Block]()
    scored = study.held_out[holdout] & ~np.isnan(study.y)
    observables = views.rows_for(result, "points", holdout)["observable"].unique()
    names, note = drawn(observables, "observable", "individuals")
    for name in names:
        rows = scored & (study.observables == name)
        if (x := arrangement.course_column(study, rows)) is None:
            continue
        each = study.inputs[x][rows].groupby(study.unit_codes[rows]).nunique()
        if each.max() > 1:
            words = f"The course of {name} in each held-out {study.unit}."
            if len(each) > MOST_UNITS:
                words += f" These {MOST_UNITS} run evenly from the worst forecast to the best."
            words += " Lines join the forecasts for its samples."
            found.append(Picture("individuals", words, {"holdout": holdout, "observable": name}))
    return found + note if found else []


def _dosed_repeatedly(study: Study, rows: np.ndarray) -> bool:
    """Whether the time after dose says more of these rows than the time does."""
    try:
        since = after_dose(study)[rows]
    except DataError:  # no doses, or no table of events
        return False
    last_dose = pd.Series(numbers(study.inputs[study.columns["time"]])[rows] - since).round(6)
    return last_dose.nunique() > 1 and len(np.unique(since[~np.isnan(since)])) > 1


def predictive_checks(result: Assessment, holdout: str, bins: Bins) -> list[Block]:
    """Percentiles need several units, and an outcome that is not binary."""
    study = result.study
    rows = study.held_out[holdout] & ~np.isnan(study.y)
    binary = all(is_binary(study, name) for name in np.unique(study.observables[rows]))
    if binary or study.inputs[study.unit][rows].nunique() < _FEWEST_FOR_PERCENTILES:
        return []
    along = arrangement.holdout_course(study, rows, holdout)
    # Along the prediction itself, correcting for it would leave nothing to see.
    which = {"holdout": holdout, "corrected": along is not None}
    words = "Each observed percentile should stay in its band."
    if along is not None:
        words += (
            " Outcomes and replicates are moved to their bin's median prediction, so that doses "
            "and covariates do not widen the bands."
        )
    start = "Prediction-corrected VPC" if along else "Visual predictive check"
    found: list[Block] = [
        Picture("vpc", f"{start}. {words}", which | {"along": along, "bins": bins})
    ]
    if along is not None and _dosed_repeatedly(study, rows):
        found.append(Picture("vpc", f"The same by {AFTER_DOSE}.", which | {"along": AFTER_DOSE}))
    return found
