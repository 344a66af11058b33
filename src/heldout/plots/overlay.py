"""Rivals' forecasts on one set of axes, over the held-out data."""

from collections.abc import Iterable
from itertools import zip_longest
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from heldout import views
from heldout.checks.accuracy import is_binary
from heldout.display import colours, count, printable
from heldout.plots import arrangement, bands, error_bars, style
from heldout.plots.style import GREY, INK, text
from heldout.stages import Assessment
from heldout.study import arms
from heldout.tables.columns import label, listing

MOST_UNITS = 24
_MOST_RIVALS, _MOST_OBSERVABLES, _FEW_UNITS = 4, 3, 4
_TITLE_WIDTH = 26  # characters, over one of four panels
_LEFT_OUT_WIDTH = 42  # characters, for one line under the key figure


class _Overlay:
    """The band of the first in a holdout's ranking, and the medians of those that follow."""

    def __init__(self, result: Assessment, holdout: str) -> None:
        self.study, self.colour, self.wild = result.study, colours(result), views.wild(result)
        self.every = list(views.standings(result, holdout)["mechanism"])
        self.names = self.every[:_MOST_RIVALS]
        self.curves = {
            name: (views.by_row(result, name, "band"), views.by_row(result, name, "predicted"))
            for name in self.names
        }
        self._error_bars = arms.error_bars(self.study)
        self._drawn = np.zeros(len(self.study.y), bool)
        self._overlaid = False

    def limits(self, rows: np.ndarray, observable: str) -> tuple[float, float]:
        if is_binary(self.study, observable):
            return -0.1, 1.1
        first, *others = (band[:, rows] for band, _ in self.curves.values())
        ends = np.vstack([first, *(band[len(band) // 2] for band in others)])
        log = arrangement.is_multiplicative(self.study, observable)
        tame = rows[~self.wild[rows]]
        data = self.study.y[tame]
        ends = np.append(ends, self._error_bars[:, tame])
        # Around a flat course, as under placebo, there must be room for a median that is right.
        covered = (first[0] <= self.study.y[rows]) & (self.study.y[rows] <= first[-1])
        data = np.append(data, first[len(first) // 2, covered])
        return style.data_range(data, ends, log, style.band_room(first, log))

    def draw(
        self, ax: Axes, rows: np.ndarray, axis: arrangement.Axis | None, limits: tuple[float, float]
    ) -> None:
        log = arrangement.is_multiplicative(self.study, self.study.observables[rows[0]])
        style.set_range(ax, "y", limits, log)
        first, *others = self.names
        band, predicted = self.curves[first]
        # With no axis, rows go in the order of one rival's prediction, which suits no other.
        medians = [(*self.curves[name], self.colour[name]) for name in others if axis]
        curves = [band, predicted, np.full((1, len(predicted)), np.nan)]
        bands.draw_panel(ax, self.study, rows, axis, curves, self.colour[first], log, medians)
        self._drawn[rows] = True
        self._overlaid |= bool(medians)

    def legend(self, figure: Figure) -> None:
        study, rows, first = self.study, self._drawn, self.names[0]
        names = self.names if self._overlaid else [first]
        keys: list[Any] = [style.key(text(n, 22), self.colour[n]) for n in names]
        if not all(is_binary(study, name) for name in set(study.observables[rows])):
            keys.append(Patch(color=self.colour[first], alpha=0.25, lw=0, label="50%, 95% bands"))
        keys.append(style.key("held out", INK, "o"))
        if study.calibration[rows].any():
            keys.append(style.key("calibration", GREY, "o"))
        if study.is_given[rows].any():
            keys.append(style.key("given", INK, "o", mfc="none"))
        keys += error_bars.keys(study, rows)
        style.legend(figure, keys + style.censoring_keys(study.censored[rows]))


def _conditions(result: Assessment, holdout: str, observable: str) -> bands.Layout:
    """The holdout's own rows. Units are pooled, unless they are few or are the conditions."""
    study = result.study
    rows, x, axis, by, _ = bands.layout(study, observable, None, None, None)
    rows = rows & study.with_given[holdout]
    defining = arrangement.defining_columns(study, [holdout])

    def says_nothing(name: str) -> bool:
        """Of a column that suits the whole study, but perhaps only for another holdout's sake."""
        return name not in defining and arrangement.column(study, name)[rows].nunique() < 2

    is_curve = axis is not None and axis.levels is None
    if x and (not is_curve or says_nothing(x)):
        covariate = arrangement.covariate_column(study, rows, [holdout])
        own = covariate or arrangement.condition_column(study, rows)
        same = [name for name in defining if study.inputs[name][rows].nunique(dropna=False) == 1]
        same = [name for name in same if study.inputs[name][rows].notna().all()]
        if (own := own or next(iter(same), None)) and (covariate or not by or says_nothing(by)):
            x, is_curve = own, covariate is not None
            by = bands.panel_column(study, rows, covariate)
    if by and by not in (study.context, study.unit) and says_nothing(by):
        by = bands.panel_column(study, rows, x if is_curve else None)
        by = by or next((n for n in defining if study.inputs[n][rows].nunique() == 1), None)
    if by == study.unit != study.context and study.inputs[by][rows].nunique() > _FEW_UNITS:
        by = None
    if by is None and x and arrangement.is_time(study, x, rows):
        few = (n for n in defining if 1 < study.inputs[n][rows].nunique() <= _FEW_UNITS)
        by = next((n for n in few if n != x), None)
    if x and x in defining and x != study.time:
        is_curve &= study.inputs[x][rows].nunique() > 1  # one value needs no scale
    axis = bands.axis_for(study, x, rows, is_curve) if x else None
    return bands.Layout(rows, x, axis, by, bands.split(study, rows, by, joined=True))


def _cells(every: dict[str, bands.Layout]) -> list[tuple[str, bands.Panel]]:
    """The panels that there is room for. Observables take turns, so no room is wasted."""
    names = list(every)[:_MOST_OBSERVABLES]
    turns = zip_longest(*([name] * len(every[name].panels) for name in names))
    taken = [name for turn in turns for name in turn if name is not None]
    taken = taken[: 4 if len(names) == 1 else 6]
    return [(n, p) for n in names for p in arrangement.evenly(every[n].panels, taken.count(n))]


def _left_out(every: dict[str, bands.Layout], cells: list[tuple[str, bands.Panel]]) -> str:
    missing = []
    for name, own in every.items():
        shown = [panel.rows[0] for each, panel in cells if each == name]
        titles = [panel.title for panel in own.panels if panel.rows[0] not in shown]
        of = f" ({name})" if len(every) > 1 else ""
        missing += [title + of for title in titles] if shown else [name]
    n_left = sum(len(own.panels) for own in every.values()) - len(cells)
    ways = [*(listing(missing, most) for most in (4, 3, 2, 1)), count(n_left, "more panel")]
    fitting = next(words for words in ways if len(words) <= _LEFT_OUT_WIDTH)
    return text(f"Not drawn: {fitting}") if missing else ""


@style.styled
def held_out(result: Assessment, holdout: str | None = None) -> Figure:
    """The key figure: a holdout's data, under the best forecast's bands and its rivals' medians.

    It has room for four rivals, three observables and six panels. `forecasts` draws the rest.
    """
    study, holdout = result.study, arrangement.holdout(result, holdout)
    scored = set(views.rows_for(result, "points", holdout)["observable"])
    every = {name: _conditions(result, holdout, name) for name in study.noise if name in scored}
    cells = _cells(every)
    names = list(dict.fromkeys(name for name, _ in cells))
    across = 1 if len(cells) < 4 else 2
    down = -(-len(cells) // across)
    overlay, plan = _Overlay(result, holdout), result.forecast.plan
    alongs = {
        name: arrangement.column_label(every[name].x or bands.IN_ORDER, plan) for name in names
    }
    own_labels = len(set(alongs.values())) > 1
    height = {1: 2.3, 2: 1.35}.get(down, 0.95) + 0.25 * own_labels
    figure, axes = style.panels(down, across, height)
    figure.set_figwidth(style.HALF_WIDTH)
    for ax, (name, panel) in zip(axes.flat, cells, strict=False):
        overlay.draw(ax, panel.rows, every[name].axis, overlay.limits(panel.rows, name))
        ax.set_title(text(panel.title, 56 // across), size=8, pad=3)
        if len(names) > 1:
            ax.set_ylabel(text(arrangement.outcome_label(study, name, plan), 18, 2), size=8)
        if own_labels:
            ax.set_xlabel(text(alongs[name], 28))
    for ax in axes.flat[len(cells) :]:
        ax.remove()
    along = "" if own_labels else text(alongs[names[0]])
    figure.supxlabel("\n".join(filter(None, [along, _left_out(every, cells)])))
    if len(names) == 1:
        figure.supylabel(text(arrangement.outcome_label(study, names[0], plan), 44))
    overlay.legend(figure)
    return figure


@style.styled
def individuals(
    result: Assessment,
    holdout: str | None = None,
    observable: Any = None,
    *,
    units: Iterable[Any] | None = None,
    x: str | None = None,
) -> Figure:
    """Each held-out unit's own course, under the best forecast's bands and its rivals' medians.

    Args:
        units: By default all of them, or 24 spread evenly from the worst forecast to the best.
        x: The horizontal axis, by default the time. It may be "time after dose".
    """
    study, holdout = result.study, arrangement.holdout(result, holdout)
    points = views.rows_for(result, "points", holdout)
    observable = arrangement.choose("observable", observable, points["observable"].unique())
    found = bands.layout(study, observable, x, study.unit, holdout)
    overlay = _Overlay(result, holdout)
    own = points[(points["observable"] == observable) & (points["mechanism"] == overlay.names[0])]
    worst_first = own.groupby(own["unit"].map(label), observed=True)["log_score"].mean()
    worst_first = worst_first.sort_values(kind="stable", na_position="first")
    panels = {label(study.inputs[study.unit].iloc[p.rows[0]]): p for p in found.panels}
    if units is None:
        chosen = set(arrangement.evenly(list(worst_first.index), MOST_UNITS))
        shown = [name for name in panels if name in chosen]
    else:
        wanted = units if isinstance(units, Iterable) and not isinstance(units, str) else [units]
        shown = [arrangement.choose("unit", label(name), panels) for name in wanted]
    arrangement.require_rows(len(shown), "no units")
    figure, axes = style.wrapped(len(shown), 1.3 if len(shown) > 4 else 1.8)
    limits = [overlay.limits(panels[name].rows, observable) for name in shown]
    whole = overlay.limits(np.concatenate([panels[name].rows for name in shown]), observable)
    shared = bands.one_scale(limits, whole, arrangement.is_multiplicative(study, observable))
    for ax, name, own_limits in zip(axes, shown, limits, strict=True):
        rows = panels[name].rows
        overlay.draw(ax, rows, found.axis, whole if shared else own_limits)
        title = [panels[name].title]
        if study.context not in (None, study.unit) and len(set(study.contexts[rows])) == 1:
            title.append(f"{study.context} {printable(study.contexts[rows[0]])}")
        if len(line := ", ".join(title)) <= _TITLE_WIDTH:
            title = [line]
        ax.set_title("\n".join(text(each, _TITLE_WIDTH) for each in title), size=8, pad=3)
    plan = result.forecast.plan
    left_out = f" ({len(shown)} of {len(worst_first):,} units)" if units is None else ""
    along = text(arrangement.column_label(found.x or bands.IN_ORDER, plan))
    figure.supxlabel(along + (left_out if len(shown) < len(worst_first) else ""))
    figure.supylabel(text(arrangement.outcome_label(study, observable, plan)))
    overlay.legend(figure)
    return figure
