"""Observed endpoints against their forecasts."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from heldout.checks.endpoint_tables import TABLES
from heldout.display import colours
from heldout.errors import DataError
from heldout.plots import arrangement, style
from heldout.plots.style import FAINT, GREY, INK, text
from heldout.stages import Assessment, Forecast
from heldout.study.endpoints import STATISTICS, declared
from heldout.tables.columns import natural_order

_MOST_LINES = 40


@style.styled
def forest(
    result: Assessment | Forecast,
    endpoint: str | None = None,
    holdout: str | None = None,
    observable: str | None = None,
) -> Figure:
    """Each forecast's median and 95% interval, beside the observed value and its twofold range.

    ``endpoint`` is a name such as ``"auc"``, ``"auc mean"`` or ``"auc ratio"``. Ratios also show
    Guest's limits. A `Forecast` has no observed values yet.
    """
    named = {
        f"{name}{statistic}": (statistic, own)
        for table, statistic in zip(TABLES, STATISTICS, strict=True)
        for name, own in getattr(result, table).groupby("endpoint", sort=False)
    }
    if not named:
        raise DataError('There is no endpoint to draw.\nDeclare some: Study(endpoints=["auc"]).')
    statistic, rows = named[endpoint := arrangement.choose("endpoint", endpoint, named)]
    for column, given in (("holdout", holdout), ("observable", observable)):
        rows = rows[rows[column] == arrangement.choose(column, given, rows[column].unique())]
    name, observable = rows[["endpoint", "observable"]].iloc[0]
    key = "context" if statistic else "row"
    every = rows.drop_duplicates(key)
    every = every.iloc[natural_order(_labels(every, result))]
    lines = every.iloc[arrangement.evenly(list(range(len(every))), _MOST_LINES)]
    rows = rows[rows[key].isin(lines[key])]

    rivals = rows.groupby("mechanism", sort=False)
    figure, ax = style.single(0.9 + len(lines) * min(0.12 + 0.06 * len(rivals), 0.4))
    values = rows[["observed", "predicted"]].to_numpy(float).ravel()
    log = next(e.geometric for e in declared(result.study) if e.name == name)
    log = log and not (values <= 0).any()
    observed = lines["observed"].to_numpy(float)
    around = np.concatenate([values, *([observed / 2, observed * 2] if log else [])])
    ends = rows[["lower", "upper"]].to_numpy(float).ravel()
    limits = style.data_range(np.append(around, [1] if "reference" in rows else []), ends, log)
    style.set_range(ax, "x", limits, log)
    keys = _draw_observed(ax, lines, log)
    for place, (rival, own) in enumerate(rivals):
        colour = colours(result)[str(rival)]
        y = pd.Index(lines[key]).get_indexer(own[key]) + 0.6 * ((place + 0.5) / len(rivals) - 0.5)
        ax.hlines(y, own["lower"].clip(lower=limits[0]), own["upper"], colour, lw=1.5, zorder=3)
        ax.plot(own["predicted"], y, "o", color=colour, ms=4, zorder=3)
        keys.append(style.key(text(rival, 30), colour, "o", linestyle="-"))
    style.category_axis(ax, "y", _labels(lines, result), 40)
    words = f"{endpoint} of {observable}: median and 95% interval"
    if len(lines) < len(every):
        words += f" ({len(lines)} of {len(every):,} shown)"
    ax.set_xlabel(text(words, 100))
    style.legend(figure, keys)
    return figure


def _draw_observed(ax: Axes, lines: pd.DataFrame, exposure: bool) -> list[object]:
    """Returns the legend's entries."""
    x, y = lines["observed"].to_numpy(float), np.arange(len(lines))
    if "reference" in lines:
        ax.axvline(1, color=GREY, linewidth=0.6, zorder=2)
    if np.isnan(x).all():
        return []
    ax.vlines(x, y - 0.42, y + 0.42, INK, linewidth=1.4, zorder=4)
    keys: list[object] = [style.key("observed", INK, "|", mew=1.4)]
    ranges = {"twofold": (2, style.SHADE)} if exposure else {}
    if "reference" in lines:
        ranges["Guest's limits"] = lines["guest_limit"].to_numpy(float), FAINT
    for words, (fold, shade) in ranges.items():
        ax.barh(y, x * fold - x / fold, 0.84, x / fold, color=shade, zorder=1)
        keys.append(style.key(words, shade, linewidth=7))
    return keys


def _labels(lines: pd.DataFrame, result: Assessment | Forecast) -> list[str]:
    if "reference" in lines:
        return [f"{a} / {b}" for a, b in lines[["context", "reference"]].values]
    if "unit" not in lines:
        return lines["context"].tolist()
    words = f"{result.study.unit} " + lines["unit"].astype(str)
    if lines["context"].nunique() > 1:
        words += ", " + lines["context"]
    occasions = ", from row " + lines["row"].astype(str)
    return (words + occasions.where(words.duplicated(keep=False), "")).tolist()
