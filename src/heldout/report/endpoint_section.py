"""The endpoints of a holdout: a table for the first screen, and a section with forest plots."""

from typing import TYPE_CHECKING

import pandas as pd

from heldout import views
from heldout.report.blocks import Block, Facts, Fold, Picture, Text, table, with_interval
from heldout.study.endpoints import declared

if TYPE_CHECKING:
    from heldout.stages import Assessment

_MOST_PICTURES = 12
_FIGURES = ["n", "afe", "aafe", "within_twofold", "within_guest", "coverage_95", "note"]
_RULES = (
    "Outcomes and joint replicates go through the same calculation, on the same samples. A value "
    "below its limit counts as half of it, one above as the limit, and a missing sample is left "
    "out of both. Calibration and given rows enter both as measured."
)


def _names(result: "Assessment") -> list[str]:
    return ["endpoint", *(["observable"] if result.study.observable else [])]


def _in_order(result: "Assessment", name: str, holdout: str) -> pd.DataFrame:
    """Rivals side by side."""
    return views.by_context(views.rows_for(result, name, holdout), "endpoint", "observable")


def summary(result: "Assessment", holdout: str, every: bool = False) -> list[Block]:
    """Fold errors and coverage of each endpoint: for ``every`` rival, or else for the first."""
    if not result.study.endpoints:
        return []
    rows = views.rows_for(result, "endpoint_summary", holdout)
    if not every:
        rows = rows[rows["mechanism"] == views.standings(result, holdout)["mechanism"].iloc[0]]
    return summary_table(result, rows, 200 if every else 8)


def summary_table(result: "Assessment", rows: pd.DataFrame, most: int) -> list[Block]:
    rows = views.by_context(rows, "endpoint", "observable")
    rows = rows.sort_values("endpoint", key=lambda n: ~n.str.endswith(" ratio"), kind="stable")
    caption = "Endpoints, over held-out profiles. A mean or a ratio has one value for each context."
    return table(rows, [*_names(result), "mechanism", *_FIGURES], caption, most=most)


def blocks(result: "Assessment", holdout: str) -> list[Block]:
    if not (found := summary(result, holdout, every=True)):
        return []
    meanings = [(own.name, own.describe()) for own in declared(result.study)]
    found = [Facts(meanings), Text(_RULES, "note"), *found]
    ratios = _in_order(result, "endpoint_ratios", holdout)
    caption = "Ratios of geometric means."
    if ratios["reference_known"].any():
        caption += (
            " A reference that was not held out divides the forecast as observed, so only the "
            "other context is on trial."
        )
    found += _by_context(result, ratios, caption)
    caption = "Means over each context's units: geometric for AUC, Cmax and trough."
    detail = _by_context(result, _in_order(result, "endpoint_means", holdout), caption)

    drawn = _in_order(result, "endpoint_summary", holdout).query("n > 0")
    drawn = drawn[["endpoint", "observable"]].drop_duplicates()
    drawn = drawn[~drawn["endpoint"].isin([f"{name} mean" for name in result.study.endpoints])]
    drawn = drawn.sort_values(
        "endpoint", key=lambda n: n.isin(result.study.endpoints), kind="stable"
    )
    for endpoint, observable in drawn.values[:_MOST_PICTURES]:
        arguments = {"endpoint": endpoint, "holdout": holdout, "observable": observable}
        words = f"Observed {endpoint} of {observable}, against each forecast of it."
        by_profile = endpoint in result.study.endpoints and len(ratios)
        (detail if by_profile else found).append(Picture("forest", words, arguments))
    if len(drawn) > _MOST_PICTURES:
        words = f"{_MOST_PICTURES} of {len(drawn)} plots; heldout.plots.forest draws the others."
        found.append(Text(words, "note"))
    return [*found, Fold("By context and by profile", detail)] if detail else found


def _by_context(result: "Assessment", rows: pd.DataFrame, caption: str) -> list[Block]:
    ends = rows[["predicted", "lower", "upper"]].values
    rows = rows.assign(forecast=[with_interval("forecast", *each) for each in ends])
    columns = ["context", "reference", "mechanism", "n_units", "observed_endpoint", "forecast"]
    rows = rows.rename(columns={"observed": "observed_endpoint"})
    return table(rows, [*_names(result), *columns, "fold", "pit", "note"], caption)
