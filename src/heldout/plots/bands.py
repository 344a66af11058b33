"""Forecasts against data."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.markers import CARETDOWN, CARETUP
from matplotlib.patches import Patch

from heldout import views
from heldout.checks import failures, sentences
from heldout.checks.accuracy import is_binary
from heldout.display import colours, printable
from heldout.plots import arrangement, error_bars, style
from heldout.plots.style import GREY, INK, text
from heldout.scoring.statistics.moments import pooled_quantiles
from heldout.stages import Assessment, Forecast
from heldout.stages.exploration import Exploration
from heldout.study import Study
from heldout.tables.columns import is_numeric, natural_order
from heldout.tables.rows import FLAGGED

_MOST_AXES = 48
_ACROSS = 6
IN_ORDER = "rows in order of the prediction (percentile)"


class Panel(NamedTuple):
    title: str
    rows: np.ndarray


class Layout(NamedTuple):
    """One observable's rows, what they are drawn against, and the column that gives the panels."""

    rows: np.ndarray
    x: str | None
    axis: arrangement.Axis | None
    by: str | None
    panels: list[Panel]


type Median = tuple[np.ndarray, np.ndarray, str]
"""A rival's bands, predictions and colour."""


def panel_column(study: Study, rows: np.ndarray, x: str | None) -> str | None:
    """The input that tells conditions apart, if each of its values has a curve of its own."""
    if x is None:
        return None
    changed = [c["column"] for found in study.challenges.values() for c in found["changed"]]
    stated = (study.context, arrangement.along_column(study, rows))
    seen, held = rows & study.calibration, rows & ~study.calibration
    for name in (*stated, *changed, study.unit):
        if name is None or name == x or name not in study.inputs:
            continue
        values = study.inputs[name]
        if name not in (*stated, study.unit) and values[held].isin(values[seen]).any():
            continue  # it tells only one holdout from calibration
        spread = arrangement.column(study, x)[rows].groupby(values[rows], observed=True).nunique()
        few = len(spread) <= (40 if name in (study.context, study.unit) else 12)
        if few and len(spread) > 1 and spread.max() > 1:
            return name
    return None


def split(study: Study, rows: np.ndarray, by: str | None, joined: bool) -> list[Panel]:
    """Calibration first, then the holdouts."""
    if by is None:
        if joined:
            return [Panel("", np.flatnonzero(rows))]
        sides = {"": study.calibration} | study.with_given
        found = [Panel(name, np.flatnonzero(rows & mask)) for name, mask in sides.items()]
        return [panel for panel in found if len(panel.rows)]
    values, at = arrangement.column(study, by)[rows], np.flatnonzero(rows)
    numeric = pd.api.types.is_numeric_dtype(values)
    found, unit = [], study.measures.input_units.get(by, "")
    for value, own in values.groupby(values.to_numpy(), sort=numeric, dropna=False).indices.items():
        shown = f"{value:.4g}" if isinstance(value, float) and value % 1 else printable(value)
        # PEtab conditions often start with the column's name, which a narrow title has no room for.
        title = f"{by} {shown} {unit}".strip() if numeric else shown.removeprefix(f"{by}_")
        found.append(Panel(title, at[own]))
    if not numeric:
        found = [found[i] for i in natural_order(panel.title for panel in found)]
    part = np.select(
        [study.calibration, *study.with_given.values()], range(len(study.held_out) + 1)
    )
    return sorted(found, key=lambda panel: part[panel.rows].max())


def axis_for(study: Study, x: str, rows: np.ndarray, is_curve: bool) -> arrangement.Axis:
    values = arrangement.column(study, x)
    if is_curve and is_numeric(values):
        return arrangement.Axis.of(values, rows, not arrangement.is_time(study, x, rows))
    return arrangement.Axis.of_labels(values, rows & study.calibration, rows & ~study.calibration)


def layout(
    study: Study, observable: str, x: str | None, by: str | None, holdout: str | None
) -> Layout:
    """The arguments are those of `forecasts`."""
    rows = (study.measurement | (study.exclusions == FLAGGED)) & (study.observables == observable)
    rows &= np.logical_or.reduce([study.calibration, *study.with_given.values()])
    if holdout is not None:
        units = study.inputs[study.unit]
        held = study.with_given[arrangement.choose("holdout", holdout, study.held_out)]
        rows &= held | (study.calibration & units.isin(units[held]).to_numpy())
    arrangement.require_rows(rows, f"{observable!r} in the holdout {holdout!r}")
    curve = x or arrangement.course_column(study, rows)
    if x is None and arrangement.has_no_course(study, rows):
        covariate = arrangement.covariate_column(
            study, rows, [holdout] if holdout else study.held_out
        )
        if covariate or arrangement.condition_column(study, rows):
            curve = covariate
    x = curve or arrangement.condition_column(study, rows)
    axis = None if x is None else axis_for(study, x, rows, curve is not None)
    curve = None if axis is None or axis.levels is not None else curve
    joined = x is not None and (curve is None or all(h.along == x for h in study.holdouts))
    by = by or panel_column(study, rows, curve)
    return Layout(rows, x, axis, by, split(study, rows, by, joined))


def one_scale(limits: list[tuple[float, float]], whole: tuple[float, float], log: bool) -> bool:
    """One scale lets panels be compared, unless it would flatten some of them."""
    return log or min(np.ptp(limits, axis=1)) > 0.12 * np.ptp(whole)


def _fewer(study: Study, found: list[Panel], most: int) -> list[Panel]:
    """Held-out panels have the first claim on the room."""
    seen = [p for p in found if study.calibration[p.rows].all()]
    new = [p for p in found if not study.calibration[p.rows].all()]
    new = arrangement.evenly(new, most - min(len(seen), most // 3))
    return arrangement.evenly(seen, most - len(new)) + new


def _pooled(
    x: np.ndarray, band: np.ndarray, units: np.ndarray, log: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Positions along ``x``, and at each the quantiles of its rows' forecasts together."""
    # Units sampled at their own times would make the band jump from one unit to the next.
    n_units = len(np.unique(units))
    shared_times = len(x) >= 0.8 * n_units * len(np.unique(x))
    most = min(len(x) // max(min(n_units, 12), 3), 24)
    # A single bin would put the band between the samples, where there may be none.
    groups = arrangement.bins(x, 300 if shared_times or most < 2 else most)
    at = np.array([np.median(x[own]) for own in groups])
    return at, np.array([pooled_quantiles(band[:, own], log) for own in groups]).T


def draw_band(
    ax: Axes, x: np.ndarray, band: np.ndarray, units: np.ndarray, colour: str | None, log: bool
) -> None:
    """With no colour, only the median and the outer edges, as dashes."""
    at, (low, lower, middle, upper, high) = _pooled(x, band, units, log)
    if log:
        low, lower = np.maximum(low, 1e-300), np.maximum(lower, 1e-300)
    if colour is None:
        for line in (low, middle, high):
            ax.plot(at, line, "--" if len(at) > 1 else "_", color=GREY, linewidth=0.7)
        return
    if len(at) == 1:
        ax.vlines(at, low, high, colour, alpha=0.2, linewidth=9)
        ax.vlines(at, lower, upper, colour, alpha=0.3, linewidth=9)
        ax.plot(at, middle, "_", color=colour, markersize=9, markeredgewidth=1.3)
        return
    ax.fill_between(at, low, high, color=colour, alpha=0.18, linewidth=0)
    ax.fill_between(at, lower, upper, color=colour, alpha=0.25, linewidth=0)
    ax.plot(at, middle, color=colour, zorder=3)


def _point_off_axis(ax: Axes, at: np.ndarray, median: np.ndarray, colour: str) -> None:
    """A rival that the axis cannot hold at all gets arrowheads at the edge."""
    low, high = ax.get_ylim()
    for off, edge, head in ((median < low, low, CARETDOWN), (median > high, high, CARETUP)):
        if off.all():
            x = arrangement.evenly(list(at), 6)
            words = f"median {'below' if edge == low else 'above'} the axis"
            style.edge_marks(ax, x, [edge] * len(x), head, colour, words)


def draw_panel(
    ax: Axes,
    study: Study,
    rows: np.ndarray,
    axis: arrangement.Axis | None,
    curves: list[np.ndarray],
    colour: str,
    log: bool,
    rivals: Sequence[Median] = (),
) -> None:
    band, predicted, without = curves
    given = study.is_given[rows]
    if axis is None:
        order = pd.Series(predicted[rows]).fillna(np.inf).rank(method="first").to_numpy()
        axis = arrangement.Axis(100 * (order - 0.5) / len(rows), (-3, 103), False, None)
        x = axis.positions
    else:
        x = axis.positions[rows]
    axis.apply(ax)
    binary = is_binary(study, study.observables[rows[0]])
    units = study.inputs[study.unit].cat.codes.to_numpy()[rows]
    seen = study.calibration[rows]
    if seen.all():
        ax.set_facecolor(style.SHADE)
    # No band runs from one label to the next, or from the last time to the steady state.
    piece = np.where(np.isfinite(x), x == axis.steady if axis.levels is None else x, -1)
    piece[given] = -1
    for side, ink in ((seen, GREY), (~seen, INK)):
        for each in np.unique(piece[side & (piece >= 0)]):
            own = side & (piece == each)
            if binary:
                groups = arrangement.bins(x[own], 40)
                for _, chance, line in (*rivals, (band, predicted, colour)):
                    means = [(x[own][g].mean(), chance[rows[own]][g].mean()) for g in groups]
                    ax.plot(*np.transpose(means), "s-" if len(means) < 4 else "-", color=line, ms=4)
            else:
                for theirs, _, line in rivals:
                    at, found = _pooled(x[own], theirs[:, rows[own]], units[own], log)
                    ax.plot(at, found[2], "-" if len(at) > 1 else "_", color=line, lw=1.1, ms=16)
                    _point_off_axis(ax, at, found[2], line)
                draw_band(ax, x[own], band[:, rows[own]], units[own], colour, log)
                if not np.isnan(without[:, rows[own]]).all():
                    draw_band(ax, x[own], without[:, rows[own]], units[own], None, log)
        own = side & ~np.isnan(study.y[rows])
        y = study.y[rows[own]]
        if binary:
            y = y + np.random.default_rng(1).uniform(-0.04, 0.04, len(y))
        style.marks(ax, at := axis.scattered(x[own]), y, study.censored[rows[own]], ink)
        error_bars.draw(ax, at, study, rows[own], ink)
        if given[own].any():
            ax.plot(at[given[own]], y[given[own]], "o", color=INK, mfc="none", ms=7, mew=0.6)
    rows = rows[~given]
    if np.isnan(predicted[rows]).all():
        style.corner(ax, "no forecast" if len(rows) else "all given")
    else:
        style.say_if_off_axis(ax, predicted[rows])


@style.styled
def forecasts(
    result: Assessment | Forecast | Exploration,
    observable: Any = None,
    *,
    x: str | None = None,
    by: str | None = None,
    holdout: str | None = None,
) -> Figure:
    """Each mechanism's median and 50% and 95% predictive bands over the data.

    There is a row of panels for each mechanism, and a column for each condition. Where a panel
    holds several units, its band is that of their forecasts pooled. A `Forecast` is drawn without
    its held-out outcomes, and so is the prior predictive that `explore` returns.

    Args:
        observable: Needed if the study has several.
        x: The horizontal axis: by default the time, else the dose, else the condition, else the
            rank of the prediction. It may be "time after dose".
        by: The column whose values get a panel each: by default the context. Pass the unit column
            for individual plots.
        holdout: Draw only this holdout's units.
    """
    study = result.study
    observable = arrangement.choose("observable", observable, study.noise)
    rows, x, axis, by, every = layout(study, observable, x, by, holdout)

    names = list(colours(result))
    found = _fewer(study, every, max(_MOST_AXES // len(names) // _ACROSS, 1) * _ACROSS)
    blocks = -(-len(found) // (_ACROSS + 2 * (len(found) <= _ACROSS + 2)))
    across = -(-len(found) // blocks)
    height = min(float(np.interp(across, [2, 6], [1.9, 1.35])), 8.8 / (blocks * len(names)))
    figure, axes = style.panels(blocks * len(names), across, max(height, 1.05))
    figure.set_figwidth(max(figure.get_figwidth(), 6))

    log = arrangement.is_multiplicative(study, observable)
    binary = is_binary(study, observable)
    curves = {
        n: [views.by_row(result, n, v) for v in ("band", "predicted", "band_without")]
        for n in names
    }
    failed = {n: np.where(study.calibration, 0, views.by_row(result, n, "failed")) for n in names}
    ends = np.vstack([band[[0, -1]] for band, *_ in curves.values()])
    tame = np.where(views.wild(result), np.nan, study.y)

    def limits_of(at: np.ndarray) -> tuple[float, float]:
        rooms = filter(None, (style.band_room(band[:, at], log) for band, *_ in curves.values()))
        return style.data_range(tame[at], ends[:, at], log, min(rooms, default=0))

    whole = (-0.1, 1.1) if binary else limits_of(rows)
    limits = [limits_of(panel.rows) for panel in found]
    shared = binary or one_scale(limits, whole, log)
    for position in range(blocks * across):
        block, place = divmod(position, across)
        stack = axes[block * len(names) : (block + 1) * len(names), place]
        for ax, (name, colour) in zip(stack, colours(result).items(), strict=True):
            if position >= len(found):
                ax.remove()
                continue
            style.set_range(ax, "y", whole if shared else limits[position], log)
            draw_panel(ax, study, found[position].rows, axis, curves[name], colour, log)
            if (share := np.fmax.reduce(failed[name][found[position].rows])) > failures.MOST_FAILED:
                style.corner(ax, f"up to {sentences.percent(share)} of draws failed", bottom=True)
            if across > 4 and axis and not axis.log and axis.limits[1] > 1000 and not axis.steady:
                ax.locator_params("x", nbins=2, min_n_ticks=2)  # long numbers would run together
            ax.tick_params(labelleft=place == 0 or not shared, labelbottom=ax is stack[-1])
            if place == 0:
                ax.set_ylabel(text(name, 16, 2), weight="bold")
        if position < len(found):
            seen = study.calibration[found[position].rows]
            side = "calibration" if seen.all() else "partly held out" if seen.any() else "held out"
            title = found[position].title
            if max(len(panel.title) for panel in found) > 100 // across:
                title = title.removesuffix(f" {study.measures.input_units.get(by or '', '')}")
            title = f"{text(title, 100 // across)}\n{side}".strip()
            stack[0].set_title(title, color=GREY if seen.all() else INK, size=8)
    left_out = f" ({len(found)} of {len(every)} panels)" if len(found) < len(every) else ""
    plan = (result.forecast if isinstance(result, Assessment) else result).plan
    along = arrangement.column_label(x or IN_ORDER, plan)
    figure.supxlabel(text(along) + left_out)
    figure.supylabel(text(arrangement.outcome_label(study, observable, plan)))
    keys: list[Any] = [style.key("probability" if binary else "median", GREY)]
    if not binary:
        for label, alpha in (("50%", 0.45), ("95%", 0.2)):
            keys.append(Patch(color=GREY, alpha=alpha, lw=0, label=label))
    keys.append(style.key("calibration data", GREY, "o"))
    if isinstance(result, Assessment):
        keys.append(style.key("held-out data", INK, "o"))
    if study.is_given[rows].any():
        keys.append(style.key("given", INK, "o", mfc="none"))
        keys.append(style.key("without it", GREY, linestyle="--"))
    keys += error_bars.keys(study, rows)
    style.legend(figure, keys + style.censoring_keys(study.censored[rows]))
    return figure
