"""One mechanism against another."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from heldout import views
from heldout.checks.wild import apart
from heldout.display import METRICS, colours, number, palette, printable
from heldout.errors import DataError
from heldout.plots import arrangement, style
from heldout.plots.style import GREY, INK, text
from heldout.stages import Assessment, Forecast
from heldout.stages.crossvalidation import CrossValidation
from heldout.tables.columns import in_natural_order

_NAMED_UNITS = 30
_WILD = 30
"""A rival this many times further behind than is usual is drawn at the edge."""


def _draw_gaps(ax: Axes, gaps: pd.DataFrame, colour: dict[str, str]) -> None:
    """A row for each mechanism: its ``difference`` from ``lower`` to ``upper``, or its ``word``."""
    ends = gaps[["difference", "lower", "upper"]].to_numpy(float)
    sizes = np.abs(np.nan_to_num(ends[:, 0], posinf=0, neginf=0))
    ordinary = np.median(sizes[sizes > 0]) if sizes.any() else 0
    nearest = sizes[sizes > 0].min(initial=np.inf)
    wild = sizes > _WILD * (ordinary if np.count_nonzero(sizes) > 2 else nearest)
    finite = np.append(ends[np.isfinite(ends) & ~wild[:, None]], 0.0)
    low, high = finite.min(), finite.max()
    pad = 0.08 * ((high - low) or 1)
    ax.set_xlim(low - pad, high + pad)
    ax.axvline(0, color=INK, linewidth=0.7, zorder=1)
    for y, (name, word) in enumerate(gaps[["mechanism", "word"]].values):
        gap, lower, upper = ends[y]
        ax.axhline(y, color=style.SHADE, linewidth=0.8, zorder=0)
        if np.isfinite(gap) and not wild[y]:
            ax.plot([lower, upper], [y, y], color=colour[name], lw=2.6, solid_capstyle="butt")
            ax.plot(gap, y, "o", color=colour[name], markersize=7, markeredgecolor="white")
        elif not np.isnan(gap):
            edge = ax.get_xlim()[int(gap > 0)]
            style.edge_marks(ax, edge, y, ">" if gap > 0 else "<", colour[name], "off the axis")
        where = ax.get_yaxis_transform()
        ax.text(1.02, y, word or number(gap), transform=where, va="center", size=8)
    style.category_axis(ax, "y", gaps["mechanism"])
    ax.spines["left"].set_visible(False)
    ax.tick_params(axis="y", length=0, labelsize=8.5, pad=6)


def _held_out_gaps(result: Assessment, holdout: str | None) -> pd.DataFrame:
    gaps = views.standings(result, arrangement.holdout(result, holdout))
    unranked = gaps["rank"].isna().to_numpy()
    first = (np.arange(len(gaps)) == 0) & ~unranked
    words = np.select([unranked, first], ["not ranked", "first"], "")
    return gaps.assign(difference=gaps["difference"].mask(first, 0.0), word=words)


@style.styled
def ranking(result: Assessment, holdout: str | None = None) -> Figure:
    """Each mechanism's primary score minus the first one's, with the 95% interval over units."""
    gaps = _held_out_gaps(result, holdout)
    figure, ax = style.single(0.5 + 0.23 * len(gaps))
    _draw_gaps(ax, gaps, colours(result))
    metric = METRICS[result.study.primary]
    way = "← forecast worse" if result.study.primary == "log_score" else "forecast worse →"
    ax.set_xlabel(f"{metric} minus that of the first, with its 95% interval ({way})", size=8)
    style.legend(figure, [])
    return figure


@style.styled
def calibration_fit(result: Assessment, holdout: str | None = None) -> Figure:
    """Differences on the calibration rows (PSIS-LOO), beside those on a holdout."""
    arrangement.require_rows(result.study.fitted, "an empty calibration")
    held = _held_out_gaps(result, holdout)
    fitted = result.tables["calibration_fit"].set_index("mechanism").reindex(held["mechanism"])
    absent, first = fitted["n_rows"].isna(), fitted["difference"] == 0
    words = np.select([absent, first], ["not fitted", "first"], "")
    figure, axes = style.panels(1, 2, 0.23 * len(held) + 0.1)
    left, right = axes[0]
    _draw_gaps(left, fitted.reset_index().assign(word=words), colours(result))
    _draw_gaps(right, held, colours(result))
    if result.study.primary == "log_score":
        limits = [*left.get_xlim(), *right.get_xlim()]
        for ax in (left, right):
            ax.set_xlim(min(limits), max(limits))
    left.set(title="Fit to calibration data (not validation)", facecolor=style.SHADE)
    left.set_xlabel("PSIS-LOO minus that of the first")
    right.set_title(f"Forecast of {text(held['holdout'].iloc[0], 30)}", weight="bold")
    right.set_xlabel(f"{METRICS[result.study.primary]} minus that of the first")
    right.tick_params(labelleft=False)
    style.legend(figure, [])
    return figure


def _draw_differences(ax: Axes, d: np.ndarray, y: np.ndarray, colour: str) -> None:
    ax.axvline(0, color=INK, linewidth=0.7)
    limits = style.data_range(np.append(d[~apart(d, fewest=6)], 0), d[:0], log=False)
    ax.set_xlim(limits)
    keep = style.sample(ax, len(d))
    shown = keep[np.isfinite(d[keep]) & style.at_the_edge(ax, d, y, "x")[keep]]
    few = len(d) <= _NAMED_UNITS
    if len(d) <= 300:
        ax.hlines(y[shown], 0, d[shown], colour, linewidth=1.2 if few else 0.5, alpha=0.6)
    ax.plot(d[shown], y[shown], "o", color=colour, ms=4 if few else 2, rasterized=len(d) > 600)
    for edge, sign, marker in zip(limits, (-1, 1), "<>", strict=True):
        if at := arrangement.evenly(y[d == sign * np.inf].tolist(), 300):
            words = f"infinitely {'worse' if sign < 0 else 'better'}"
            style.edge_marks(ax, [edge] * len(at), at, marker, colour, words)
    odd = {"infinite": np.isinf(d).sum(), "without a value": np.isnan(d).sum()}
    if words := ", ".join(f"{n:,} {word}" for word, n in odd.items() if n):
        style.corner(ax, words)


@style.styled
def unit_differences(
    result: Assessment, holdout: str | None = None, reference: str | None = None
) -> Figure:
    """Each unit's log score minus that under ``reference``, by default the first in the ranking.

    Units are sorted within their contexts. Below 0, the reference forecast that unit better.
    """
    units, colour = arrangement.of_holdout(result, "units", holdout), colours(result)
    order = list(views.standings(result, units["holdout"].iloc[0])["mechanism"])
    reference = arrangement.choose("mechanism", reference or order[0], order)
    rivals = [name for name in order if name != reference]
    arrangement.require_rows(len(rivals), "differences, with one mechanism")
    scores = {name: own.set_index("unit") for name, own in units.groupby("mechanism")}
    base = scores[reference]
    gaps = {n: scores[n]["log_score"].reindex(base.index) - base["log_score"] for n in rivals}
    contexts = pd.Index(in_natural_order(base["context"].unique()))
    codes = contexts.get_indexer(base["context"])
    if len(contexts) > _NAMED_UNITS:
        codes, contexts = np.zeros(len(base), int), contexts[:1]
    y = np.argsort(np.lexsort((gaps[rivals[0]].to_numpy(), codes)))
    names = base.index[np.argsort(y)]

    height = max(0.14 * len(y) + 0.3, 0.9) if len(y) <= _NAMED_UNITS else 2.4
    figure, axes = style.wrapped(len(rivals), height, sharey=True)
    figure.set_figwidth(style.WIDTH)
    sizes = np.bincount(codes)
    grouped = 1 < len(contexts) < len(y)
    for ax, name in zip(axes, rivals, strict=True):
        _draw_differences(ax, gaps[name].to_numpy(float), y, colour[name])
        ax.set_title(text(name, 26), weight="bold")
        for stop in np.cumsum(sizes)[:-1] if grouped else ():
            ax.axhline(stop - 0.5, color=style.FAINT, linewidth=0.7)
    for middle, context in zip(np.cumsum(sizes) - (sizes + 1) / 2, contexts, strict=True):
        if grouped:
            where, label = axes[-1].get_yaxis_transform(), f"{result.study.context} {context}"
            label = label if str(context)[:1].isdigit() else context
            axes[-1].text(1.02, middle, text(label, 22), transform=where, va="center", size=7.5)
    if len(y) <= _NAMED_UNITS:
        style.category_axis(axes[0], "y", names)
        figure.supylabel(text(result.study.unit))
    else:
        axes[0].set(yticks=[], ylim=(1.01 * len(y), -0.01 * len(y) - 1))
        figure.supylabel(f"{len(y):,} units ({text(result.study.unit, 20)}), sorted")
    figure.supxlabel(f"log score minus that of {text(reference, 30)}, in nats (← forecast worse)")
    style.legend(figure, [])
    return figure


@style.styled
def fold_differences(folds: CrossValidation) -> Figure:
    """Each fold's log score minus that under the first in the ranking over all folds.

    Below 0, the first forecast that fold better.
    """
    first, *rivals = folds.summary.sort_values("rank", kind="stable")["mechanism"]
    arrangement.require_rows(len(rivals), "differences, with one mechanism")
    scores = folds.by_fold.pivot(index="holdout", columns="mechanism", values="log_score")
    scores, colour = scores.loc[list(folds.folds)], colours(next(iter(folds.folds.values())))
    y, rivals = np.arange(len(scores)), rivals[: views.MOST_DRAWN]
    named = len(y) <= _NAMED_UNITS
    figure, axes = style.wrapped(
        len(rivals), max(0.17 * len(y), 1.2) if named else 2.4, sharey=True
    )
    figure.set_figwidth(min(style.WIDTH, 1.4 + 1.4 * max(len(rivals), 2)))
    for ax, name in zip(axes, rivals, strict=True):
        _draw_differences(ax, (scores[name] - scores[first]).to_numpy(float), y, colour[name])
        ax.set_title(text(name, 22), weight="bold")
    if named:
        style.category_axis(axes[0], "y", [name.split(" = ", 1)[-1] for name in scores.index])
    else:
        axes[0].set(yticks=[], ylim=(1.01 * len(y), -0.01 * len(y) - 1), ylabel=f"{len(y):,} folds")
    figure.supxlabel(f"log score minus that of {text(first, 22)} (← forecast worse)")
    style.legend(figure, [])
    return figure


@style.styled
def power(source: Assessment | Forecast | pd.DataFrame, holdout: str | None = None) -> Figure:
    """The chance that the generating mechanism is claimed better, with each rival as the truth.

    ``source`` is a forecast, an assessment, or a table from ``forecast.power(by=...)``, which
    gives a row to each candidate dose or condition.
    """
    found: Any = source if isinstance(source, pd.DataFrame) else source.power
    table = (found() if callable(found) else found).dropna(subset="chance")
    if table.empty:
        raise DataError(
            "There are no chances to draw.\nThey need two rivals with finite variances."
        )
    if holdout is not None:
        holdout = arrangement.choose("holdout", holdout, table["holdout"].unique())
        table = table[table["holdout"] == holdout]
    keys = [k for k in ("holdout", "level") if k in table and table[k].nunique() > 1] or ["holdout"]
    codes, rows = pd.factorize(table[keys].map(printable).agg(", ".join, axis=1))
    truths = list(table["truth"].unique())
    colour = palette(truths) if source is found else colours(source)
    figure, ax = style.single(0.9 + min(len(rows) * (0.14 + 0.06 * len(truths)), 8))
    for i, truth in enumerate(truths):
        own = (table["truth"] == truth).to_numpy()
        worst = table["chance"][own].groupby(codes[own]).min()
        y = worst.index + 0.6 * ((i + 0.5) / len(truths) - 0.5)
        ax.hlines(y, 0, 100 * worst, colour[truth], linewidth=1, alpha=0.5)
        ax.plot(100 * worst, y, "o", color=colour[truth], markersize=4.5, clip_on=False)
    ax.axvline(50, color=GREY, linewidth=0.7, linestyle=":")
    style.category_axis(ax, "y", rows, 34)
    ax.set(xlim=(0, 100), xlabel="chance that the true mechanism is claimed to be better (%)")
    style.legend(figure, [style.key(f"truth: {text(n, 24)}", colour[n], "o") for n in truths])
    return figure
