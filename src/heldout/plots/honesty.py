"""Whether a forecast's stated uncertainty matches the outcomes, and where it comes from."""

from dataclasses import replace
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from heldout import views
from heldout.checks.accuracy import is_binary
from heldout.checks.levels import Bins
from heldout.checks.sample import is_joint
from heldout.checks.wild import apart
from heldout.display import colours, printable
from heldout.plots import arrangement, style
from heldout.plots.style import FAINT, GREY, INK, text
from heldout.stages import Assessment

_MOST_STRIPS = 8


@style.styled
def pit_ecdf(result: Assessment, holdout: str | None = None) -> Figure:
    """The distribution of the PIT values, inside an envelope made from joint replicates.

    Honest forecasts follow the diagonal. A curve flatter in the middle means intervals that are
    too narrow, a steeper one too wide, and one wholly above or below means bias.
    """
    table, colour = arrangement.of_holdout(result, "pit_ecdf", holdout), colours(result)
    summary = arrangement.of_holdout(result, "summary", holdout).set_index("mechanism")
    verdicts = summary["uncertainty"]
    groups = table.groupby("mechanism", sort=False)
    figure, axes = style.squares(len(groups))
    for ax, (name, own) in zip(axes, groups, strict=True):
        ax.fill_between(own["pit"], own["lower"], own["upper"], color=FAINT, alpha=0.7, lw=0)
        ax.plot([0, 1], [0, 1], color=INK, linewidth=0.7)
        ax.plot(own["pit"], own["ecdf"], color=colour[name], linewidth=1.8)
        ax.set(xlim=(0, 1), ylim=(-0.02, 1.02), title=f"{text(name, 26)}\n{verdicts[name]}")
    figure.supxlabel("PIT: the forecast's chance of a lower outcome")
    figure.supylabel("share of rows at or below")
    style.legend(figure, [style.key("ideal", lw=0.7), Patch(color=FAINT, label="95% envelope")])
    return figure


@style.styled
def coverage(result: Assessment, holdout: str | None = None) -> Figure:
    """The share of outcomes in the 50, 80 and 95% intervals, against what chance allows."""
    table, colour = arrangement.of_holdout(result, "coverage", holdout), colours(result)
    names = list(table["mechanism"].unique())
    groups = table.groupby("observable", sort=False)
    figure, axes = style.wrapped(len(groups), 1.7, sharey=True)
    levels = sorted(table["level"].unique())
    for ax, (observable, rows) in zip(axes, groups, strict=True):
        for name, own in rows.groupby("mechanism", sort=False):
            x = np.searchsorted(levels, own["level"]) + 0.7 * (names.index(name) + 0.5) / len(names)
            low, high = 100 * own["expected_lower"], 100 * own["expected_upper"]
            ax.bar(x - 0.35, high - low, 0.55 / len(names), low, color=FAINT)
            ax.plot(x - 0.35, 100 * own["coverage"], "o", color=colour[name], ms=5, zorder=3)
        middle = np.arange(len(levels))
        ax.hlines(levels, middle - 0.42, middle + 0.42, INK, linewidth=0.8)
        style.category_axis(ax, "x", [f"{level:g}%" for level in levels])
        ax.set(ylim=(-4, 104), title=text(observable, 28))
    figure.supxlabel("predictive interval")
    figure.supylabel("outcomes inside (%)")
    keys: list[Any] = [style.key(text(name, 24), colour[name], "o") for name in names]
    style.legend(figure, [*keys, Patch(color=FAINT, label="expected by chance")])
    return figure


@style.styled
def variance(result: Assessment, holdout: str | None = None) -> Figure:
    """The shares of forecast variance due to noise, individuals and parameters."""
    table = arrangement.of_holdout(result, "variance", holdout)
    # A bare mean and SD do not say where their spread comes from.
    split = [is_joint(result.parts[n, h]) for n, h in table[["mechanism", "holdout"]].values]
    names = table["mechanism"]
    if table["observable"].nunique() > 1:
        names = names + ", " + table["observable"]
    figure, ax = style.single(0.8 + min(0.22 * len(table), 8))
    start = np.zeros(len(table))
    sources = {"noise": (FAINT, INK), "individuals": ("#9aa2ac", INK), "parameters": (INK, "white")}
    for source, (fill, ink) in sources.items():
        share = 100 * table[source].fillna(0).to_numpy(float) * split
        bars = ax.barh(range(len(table)), share, 0.75, start, color=fill)
        words = [f"{value:.0f}%" if value >= 6 else "" for value in share]
        ax.bar_label(bars, words, label_type="center", color=ink, size=7.5)
        start = start + share
    for y in np.flatnonzero(start == 0):
        ax.text(1, float(y), "not available", va="center", color=GREY, size=7.5)
    style.category_axis(ax, "y", names, 40)
    ax.set(xlim=(0, 100), xlabel="share of the forecast's variance (%)")
    style.legend(figure, [Patch(color=fill, label=name) for name, (fill, _) in sources.items()])
    return figure


@style.styled
def reliability(result: Assessment, holdout: str | None = None, observable: Any = None) -> Figure:
    """For a binary outcome: the observed frequency against the forecast probability, in bins."""
    table, colour = arrangement.of_holdout(result, "reliability", holdout), colours(result)
    observable = arrangement.choose("observable", observable, table["observable"].unique())
    groups = table[table["observable"] == observable].groupby("mechanism", sort=False)
    figure, axes = style.squares(len(groups))
    for ax, (name, own) in zip(axes, groups, strict=True):
        ax.plot([0, 1], [0, 1], color=INK, linewidth=0.7)
        ax.axvline(result.study.threshold, color=GREY, linewidth=0.7, linestyle=":")
        ax.vlines(own["predicted"], own["lower"], own["upper"], colour[name], alpha=0.6)
        ax.plot(own["predicted"], own["observed"], "o-", color=colour[name], ms=4, lw=0.8)
        ax.set(xlim=(-0.03, 1.03), ylim=(-0.03, 1.03))
        ax.set_title(text(name, 28), weight="bold")
    figure.supxlabel(f"forecast probability of {text(observable, 30)}")
    figure.supylabel("observed frequency")
    style.legend(figure, [style.key("ideal", lw=0.7), style.key("threshold", GREY, linestyle=":")])
    return figure


@style.styled
def vpc(
    result: Assessment,
    holdout: str | None = None,
    observable: Any = None,
    *,
    along: str | None = None,
    by: str | None = None,
    bins: Bins = 8,
    corrected: bool = False,
) -> Figure:
    """A visual predictive check: observed percentiles against their range over joint replicates.

    There is a row of panels for each observable and value of ``by``, up to eight. The keyword
    arguments are those of `Assessment.vpc`.
    """
    study, holdout, colour = result.study, arrangement.holdout(result, holdout), colours(result)
    points = {"points": views.rows_for(result, "points", holdout)}
    table = replace(result, tables=result.tables | points).vpc(along, by, bins, corrected=corrected)
    known = list(table["observable"].unique())
    wanted = [name for name in known if not is_binary(study, name)]
    wanted = wanted if observable is None else [arrangement.choose("observable", observable, known)]
    arrangement.require_rows(len(wanted), "a visual predictive check of binary outcomes")
    table = table[table["observable"].isin(wanted)].reset_index(drop=True)
    names, along = list(table["mechanism"].unique()), str(table["along"].iloc[0])
    every = list(table.groupby(["observable", "group"], sort=False, dropna=False))
    strips = arrangement.evenly(every, _MOST_STRIPS)
    figure, axes = style.panels(len(strips), len(names), min(1.9, 8.5 / len(strips)))
    is_time = arrangement.is_time(study, along, study.measurement)
    for strip, ((measured, group), rows) in zip(axes, strips, strict=True):
        log, rows = arrangement.is_multiplicative(study, str(measured)), rows.reset_index(drop=True)
        ends = rows[["lower", "upper"]].to_numpy(float).ravel()
        scaled = np.log(rows["observed"]) if log else rows["observed"]
        wild = scaled.groupby(rows["mechanism"]).transform(lambda own: apart(own.to_numpy()))
        wild = wild.astype(bool) & ~rows["observed"].between(
            rows["lower"].min(), rows["upper"].max()
        )
        limits = style.data_range(rows["observed"][~wild].to_numpy(float), ends, log)
        axis = arrangement.Axis.of(rows["x"], np.ones(len(rows), bool), not is_time)
        for ax, name in zip(strip, names, strict=True):
            style.set_range(ax, "y", limits, log)
            for percentile, own in rows[rows["mechanism"] == name].groupby("percentile"):
                x, middle = axis.positions[own.index], percentile == 50
                fill = {"color": colour[name], "alpha": 0.35 if middle else 0.16}
                low, high = (own[end].clip(*limits) for end in ("lower", "upper"))
                alone = (x == axis.steady) | (np.sum(x != axis.steady) == 1)
                ax.vlines(x[alone], low[alone], high[alone], linewidth=9, **fill)
                ax.fill_between(x[~alone], low[~alone], high[~alone], linewidth=0, **fill)
                ax.plot(x[~alone], own["median"][~alone], color=colour[name], linewidth=0.7)
                ax.plot(x, own["observed"], "o-" if middle else ".--", color=INK, ms=3, lw=0.9)
                style.at_the_edge(ax, x, own["observed"].to_numpy())
            medians = rows["median"][rows["mechanism"] == name]
            style.say_if_off_axis(ax, medians.to_numpy(float))
            if rows["x"].isna().any() and ax is strip[0]:
                style.corner(
                    ax, f"{rows['n_rows'][rows['x'].isna()].max():,} rows have no {text(along, 20)}"
                )
            axis.apply(ax)
            ax.tick_params(labelleft=ax is strip[0])
        label = text(arrangement.outcome_label(study, str(measured), result.forecast.plan), 22)
        strip[0].set_ylabel(f"{label}\n{text(f'{by} {printable(group)}', 22)}" if by else label)
    for ax, name in zip(axes[0], names, strict=True):
        ax.set_title(text(name, 24), weight="bold")
    left_out = "" if strips is every else f" ({len(strips)} of {len(every)} rows)"
    figure.supxlabel(text(arrangement.column_label(along, result.forecast.plan)) + left_out)
    if corrected:
        figure.supylabel("prediction-corrected")
    outer = " and ".join(f"{p:g}th" for p in sorted(table["percentile"].unique()) if p != 50)
    keys: list[Any] = [style.key("observed median"), style.key(outer, linestyle="--")]
    style.legend(figure, [*keys, Patch(color=FAINT, label="95% of replicates")])
    return figure
