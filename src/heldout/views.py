"""An assessment's tables, selected and joined as figures and reports both want them."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from heldout.checks import failures, sentences
from heldout.checks.wild import wild_rows
from heldout.display import colours
from heldout.study import Study, query
from heldout.study.facts import Change
from heldout.tables.columns import in_natural_order, is_numeric, numbers, plain

if TYPE_CHECKING:
    from heldout.stages import Assessment, Forecast
    from heldout.stages.exploration import Exploration

    type Drawn = Assessment | Forecast | Exploration

MOST_DRAWN = 6
"""A report's figures show this many mechanisms. Its tables have them all."""


def rows_for(result: "Assessment", table: str, holdout: str) -> pd.DataFrame:
    whole = result.tables[table]
    return whole[whole["holdout"] == holdout]


def scored_holdouts(result: "Assessment") -> list[str]:
    return list(result.tables["units"]["holdout"].unique())


def by_context(rows: pd.DataFrame, *outer: str) -> pd.DataFrame:
    """The rows in the natural order of their contexts, within groups of the ``outer`` columns."""
    keys = [pd.factorize(rows[name])[0] for name in outer]
    if "context" in rows:
        keys.append(
            pd.Index(in_natural_order(rows["context"].unique())).get_indexer(rows["context"])
        )
    return rows.iloc[np.lexsort(keys[::-1])]


def main_change(study: Study, holdout: str) -> Change | None:
    """The change that defines a holdout: the one that it names, else the one that goes furthest."""
    changed = study.challenges[holdout]["changed"]
    declared = next(h for h in study.holdouts if h.name == holdout)
    numeric = [
        c
        for c in changed
        if c["column"] in study.inputs and is_numeric(plain(study.inputs[c["column"]]))
    ]
    first = next(iter(changed), None)
    if not first or first not in numeric or first["column"] in query.every_column(declared):
        return first

    def share_of_range_that_is_new(change: Change) -> float:
        values = pd.Series(numbers(study.inputs[change["column"]]))
        values = values.where(np.isfinite(values))
        seen, both = values[study.calibration], values[study.calibration | study.held_out[holdout]]
        whole = both.max() - both.min()
        return float(np.nan_to_num(1 - (seen.max() - seen.min()) / whole)) if whole > 0 else 0.0

    return max(numeric, key=share_of_range_that_is_new)


def failing(result: "Assessment", holdout: str) -> dict[str, str]:
    """Each mechanism with too many failed draws on this holdout, and its share in words."""
    found = failures.failing(rows_for(result, "units", holdout))
    return {name: sentences.failed_draws(own) for name, own in found.items()}


def standings(result: "Assessment", holdout: str) -> pd.DataFrame:
    """The summary in order of rank, with each mechanism's difference from the first.

    The difference is in the primary score. An unranked mechanism has none.
    """
    summary, pairs = (rows_for(result, name, holdout) for name in ("summary", "comparison"))
    return in_rank_order(summary, pairs, result.study.primary)


def in_rank_order(summary: pd.DataFrame, pairs: pd.DataFrame, primary: str) -> pd.DataFrame:
    """`standings`, from the tables of one holdout or of a cross-validation."""
    summary = summary.sort_values("rank", kind="stable")
    wanted = (pairs["metric"] == primary) & pairs["ranked"]
    pairs = pairs[wanted & (pairs["rival"] == summary["mechanism"].iloc[0])]
    pairs = pairs.assign(lower=pairs["cautious_lower"], upper=pairs["cautious_upper"])
    gaps = pairs[["mechanism", "difference", "lower", "upper", "units_better"]]
    return summary.join(gaps.set_index("mechanism"), on="mechanism")


def best_first(result: "Assessment") -> list[str]:
    """The mechanisms, by their best rank in any holdout and then by their mean rank."""
    ranks = result.tables["summary"].groupby("mechanism", sort=False)["rank"].agg(["min", "mean"])
    return list(ranks.sort_values(["min", "mean"], kind="stable").index)


def leading(result: "Assessment") -> "Assessment":
    """The result with only as many mechanisms as a page's figures have room for. It is to draw."""
    names = best_first(result)
    if len(names) <= MOST_DRAWN:
        return result
    kept, forecast = set(names[:MOST_DRAWN]), result.forecast
    forecast = replace(
        forecast,
        fit=forecast.fit.only([name for name in forecast.fit.posteriors if name in kept]),
        parts={key: part for key, part in forecast.parts.items() if key[0] in kept},
    )
    tables = {
        name: rows[rows.filter(["mechanism", "rival"]).isin(kept).all(axis=1)]
        for name, rows in result.tables.items()
    }
    outside = {key: part for key, part in result.outside.items() if key[0] in kept}
    return replace(result, forecast=forecast, tables=tables, outside=outside)


def by_row(result: "Drawn", name: str, variable: str) -> np.ndarray:
    """A variable of one mechanism's forecasts at every row of the table; NaN where it has none."""
    parts = [part for (own, _), part in result.parts.items() if own == name]
    # There may be no calibration rows, and an exploration's one part has them already.
    fitted = getattr(getattr(result, "forecast", result), "fitted", {})
    if variable in fitted.get(name, ()):
        parts.append(fitted[name])
    parts = [part for part in parts if variable in part]
    if not parts:
        return np.full((1, len(result.study.y)), np.nan)
    values = np.full((*parts[0][variable].shape[:-1], len(result.study.y)), np.nan)
    for part in parts:
        values[..., part["row"].values] = part[variable].values
    return values


def wild(result: "Drawn") -> np.ndarray:
    """Marks the outcomes that figures leave out of their scale, and draw at the edge."""
    predicted = [by_row(result, name, "predicted") for name in colours(result)]
    return wild_rows(result.study, np.vstack(predicted))
