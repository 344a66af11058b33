"""What every figure shares: colours, type, axes, and labels that stay text."""

import io
import os
import re
import textwrap
from collections.abc import Callable, Iterable, Sequence
from functools import partial, wraps
from pathlib import Path
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from heldout.display import number, printable
from heldout.files import Output

INK, GREY, FAINT, SHADE = "#1b1f24", "#737b85", "#d9dde2", "#f2f3f5"
WIDTH = 7.4
"""Inches: the text width of an A4 page, so that print does not shrink the type."""
HALF_WIDTH = 4.0
MOST_MARKS = 3000
"""A panel with more points shows an even sample of them, and says so."""

RC: dict[Any, Any] = {
    "font.family": "sans-serif",
    "font.sans-serif": ["Helvetica", "Arial", "Liberation Sans", "DejaVu Sans"],
    "font.size": 8.5,
    "text.color": INK,
    "text.usetex": False,
    "text.parse_math": True,  # `text` escapes dollar signs for it
    "axes.titlesize": 8.5,
    "axes.labelcolor": INK,
    "axes.edgecolor": GREY,
    "axes.linewidth": 0.6,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "figure.labelsize": 8.5,
    "legend.frameon": False,
    "legend.fontsize": 7.5,
    "legend.columnspacing": 1.3,
    "legend.handlelength": 1.5,
    "legend.handletextpad": 0.5,
    "lines.linewidth": 1.3,
    "svg.fonttype": "none",  # the browser has glyphs that Matplotlib's fonts lack
    "svg.hashsalt": "heldout",
}


class _Figure(Figure):
    """Outside pyplot, so that nothing needs closing; this lets a notebook show it regardless."""

    def savefig(self, fname: Any, **options: Any) -> None:
        """As in Matplotlib, but a file is written whole, and replaces only a picture."""
        if not isinstance(fname, str | os.PathLike):
            return super().savefig(fname, **options)
        if not options.get("format"):
            if not Path(fname).suffix:
                fname = f"{os.fspath(fname).rstrip('.')}.{mpl.rcParams['savefig.format']}"
            options["format"] = Path(fname).suffix[1:]
        formats, buffer = self.canvas.get_supported_filetypes(), io.BytesIO()
        super().savefig(buffer, **options)
        picture = Output("a figure", lambda path: path.suffix[1:].lower() in formats)
        picture.write(fname, buffer.getvalue())

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png", dpi=120)
        return buffer.getvalue()


def styled[**P](draw: Callable[P, Figure]) -> Callable[P, Figure]:
    @wraps(draw)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> Figure:
        with mpl.rc_context(RC), np.errstate(all="ignore"):
            return draw(*args, **kwargs)

    return wrapper


def text(label: Any, width: int = 60, lines: int = 1) -> str:
    """A user's label, wrapped and shortened in the middle, that Matplotlib will not interpret."""
    words, room = printable(label), width * lines
    if len(words) > room:
        words = words[: room // 2] + "…" + words[len(words) - (room - 1) // 2 :]
    if lines > 1:
        words = textwrap.fill(words, width)
    return words.replace("$", r"\$")


def canvas(height: float, width: float = WIDTH) -> Figure:
    return _Figure(figsize=(width, height), layout="constrained")


def single(height: float) -> tuple[Figure, Axes]:
    """One axes across the page."""
    figure = canvas(height)
    return figure, _tidied(figure.subplots())


def panels(rows: int, columns: int, height: float, **sharing: Any) -> tuple[Figure, np.ndarray]:
    """A grid of axes, each ``height`` inches tall. Few columns make a narrower figure."""
    figure = canvas(rows * height + 0.7, min(WIDTH, 1.2 + 3.1 * columns))
    axes = figure.subplots(rows, columns, squeeze=False, **sharing)
    for ax in axes.flat:
        _tidied(ax)
    return figure, axes


def wrapped(count: int, height: float, **sharing: Any) -> tuple[Figure, list[Axes]]:
    """``count`` axes in rows of at most four."""
    rows = -(-count // 4)
    columns = -(-count // rows)
    figure, axes = panels(rows, columns, height, **sharing)
    for position in range(count, axes.size):
        axes.flat[position].remove()
        axes.flat[position - columns].tick_params(labelbottom=True)
    return figure, list(axes.flat[:count])


def squares(count: int) -> tuple[Figure, list[Axes]]:
    """`wrapped` axes that are about as wide as they are tall."""
    columns = -(-count // -(-count // 4))
    figure, axes = wrapped(count, 2.0 if columns < 4 else 1.6)
    figure.set_figwidth(min(WIDTH, 0.6 + 2.25 * columns))
    return figure, axes


def _tidied(ax: Axes) -> Axes:
    ax.tick_params(labelsize=7.5, length=2.5, width=0.6, color=GREY, labelcolor=INK, pad=2)
    # From steps of 5 to steps of 2 can bring seven ticks, which a low panel has no room for.
    for axis, steps in ((ax.xaxis, [1, 2, 5, 10]), (ax.yaxis, [1, 2, 4, 5, 10])):
        axis.set_major_locator(ticker.MaxNLocator(4, steps=steps, min_n_ticks=3))
        axis.set_major_formatter(_Ticks())
    return ax


def tick(value: float, _: Any = None) -> str:
    return re.sub(r"e\+?(-?)0?", r"e\1", f"{value:g}").replace("-", "−")


class _Ticks(ticker.Formatter):
    """`tick`, without the rounding error of the one that should be 0."""

    span = 0.0

    def set_locs(self, locs: Any) -> None:
        self.span = float(np.ptp(locs)) if len(locs) else 0.0

    def __call__(self, x: float, pos: int | None = None) -> str:
        return tick(0.0 if abs(x) < 1e-9 * self.span else x)


def set_range(ax: Axes, side: str, limits: tuple[float, float], log: bool) -> None:
    """Fix an axis. Logarithmic ones get plain numbers at their ticks."""
    axis, (low, high) = getattr(ax, f"{side}axis"), limits
    if log:
        ax.set(**{f"{side}scale": "log"})
        decades = np.log10(high) - np.log10(low)
        if decades < 0.8:
            axis.set_major_locator(ticker.MaxNLocator(4))
        else:
            steps = (1, 2, 5) if decades < 1.8 else (1, 3) if decades < 2.8 else (1,)
            axis.set_major_locator(ticker.LogLocator(subs=steps, numticks=6))
        axis.set_minor_locator(ticker.NullLocator())
        axis.set_major_formatter(ticker.FuncFormatter(tick))
    ax.set(**{f"{side}lim": limits})


def band_room(band: np.ndarray, log: bool) -> float:
    """How far past the data an axis may go for a band: data are legible beside their own noise."""
    low, high = np.log(band[[0, -1]]) if log else band[[0, -1]]
    widths = (high - low)[np.isfinite(high - low)]
    return 2 * float(np.median(widths)) if widths.size else 0.0


def data_range(
    data: np.ndarray, others: np.ndarray, log: bool, room: float = 0.0
) -> tuple[float, float]:
    """Limits that hold all ``data``, and ``others`` as far as they leave the data legible."""
    data, others = (np.log(v) if log else np.asarray(v, float) for v in (data, others))
    data, others = data[np.isfinite(data)], others[np.isfinite(others)]
    if not data.size:
        data = others if others.size else np.zeros(1)
    low, high = data.min(), data.max()
    reach = max(0.6 * (high - low), room) or np.inf
    low = max(others.min(initial=low), low - reach)
    high = min(others.max(initial=high), high + reach)
    pad = 0.05 * ((high - low) or abs(high) or 1)
    limits = np.array([low - pad, high + pad])
    low, high = np.exp(np.clip(limits, -600, 600)) if log else limits
    return float(low), float(high)


def sample(ax: Axes, count: int) -> np.ndarray:
    """The positions of the points to draw."""
    if count <= MOST_MARKS:
        return np.arange(count)
    corner(ax, f"{MOST_MARKS:,} of {count:,} points", bottom=True)
    return np.sort(np.random.default_rng(0).choice(count, MOST_MARKS, replace=False))


def corner(ax: Axes, words: str, bottom: bool = False) -> None:
    y, align = (0.02, "bottom") if bottom else (0.98, "top")
    box = {"facecolor": "white", "alpha": 0.75, "linewidth": 0, "pad": 1}
    place: dict[str, Any] = {"transform": ax.transAxes, "ha": "right", "va": align, "zorder": 5}
    ax.text(0.98, y, words, size=6.5, bbox=box, **place)


def say_if_off_axis(ax: Axes, forecast: np.ndarray) -> None:
    low, high = ax.get_ylim()
    if forecast.size and (forecast < low).all():
        corner(ax, "forecast below the axis", bottom=True)
    elif forecast.size and (forecast > high).all():
        corner(ax, "forecast above the axis")


def edge_marks(ax: Axes, x: Any, y: Any, marker: Any, colour: str, meaning: str) -> None:
    """Stand-ins for what an axis cannot hold. `legend` finds them by their label."""
    look: dict[str, Any] = {"ls": "none", "ms": 5, "mew": 0, "clip_on": False, "zorder": 6}
    ax.plot(x, y, marker=marker, color=colour, label=meaning, **look)


def at_the_edge(ax: Axes, x: np.ndarray, y: np.ndarray, side: str = "y") -> np.ndarray:
    """Draws the values that a fixed axis cannot hold, with their numbers. Returns which it can."""
    values, (low, high) = (y, sorted(ax.get_ylim())) if side == "y" else (x, sorted(ax.get_xlim()))
    beyond = np.isfinite(values) & ((values < low) | (values > high))
    if getattr(ax, f"get_autoscale{side}_on")():
        beyond[:] = False
    for i in np.flatnonzero(beyond):
        edge, inwards = (low, 1) if values[i] < low else (high, -1)
        at = (x[i], edge) if side == "y" else (edge, y[i])
        edge_marks(ax, at[0], at[1], "X", INK, "value off the axis")
        offset, align = (0, 7 * inwards), "center"
        if side == "x":
            offset, align = (5 * inwards, 5), "left" if inwards > 0 else "right"
        place: dict[str, Any] = {"textcoords": "offset points", "ha": align, "va": "center"}
        ax.annotate(number(values[i], 2), at, offset, size=6.5, annotation_clip=False, **place)
    return ~beyond


def marks(ax: Axes, x: np.ndarray, y: np.ndarray, censored: np.ndarray, colour: str) -> None:
    """Dots for measurements; open triangles for censored rows, pointing to where the value lies."""
    inside = np.flatnonzero(at_the_edge(ax, x, y))
    keep = inside[sample(ax, len(inside))]
    x, y, censored = x[keep], y[keep], censored[keep]
    size = float(np.interp(np.log10(len(x) + 1), [1, 2, 3.3], [4.2, 2.8, 1.6]))
    alpha = float(np.interp(np.log10(len(x) + 1), [1.3, 3.3], [0.9, 0.35]))
    dots = partial(ax.plot, color=colour, alpha=alpha, rasterized=len(x) > 600, zorder=4)
    for flag, marker in ((0, "o"), (1, "v"), (-1, "^")):
        if (own := censored == flag).any():
            face, edge = ("white", 0.7) if flag else (colour, 0)
            dots(x[own], y[own], marker, ms=size + 1.8 * abs(flag), mfc=face, mew=edge)


def key(label: str, colour: str = INK, marker: Any = "", **style: Any) -> Line2D:
    """A legend entry: a marker, or else a line."""
    style.setdefault("solid_capstyle", "butt")
    style.setdefault("linestyle", "none" if marker else "-")
    return Line2D([], [], color=colour, marker=marker, markersize=4.5, label=label, **style)


def censoring_keys(censored: np.ndarray) -> list[Line2D]:
    return [
        key(f"censored: {word} the limit", marker=marker, markerfacecolor="white", mew=0.7)
        for flag, marker, word in ((1, "v", "below"), (-1, "^", "above"))
        if (censored == flag).any()
    ]


def legend(figure: Figure, handles: Sequence[Any]) -> None:
    """To be read row by row, where Matplotlib would fill column by column.

    Any `edge_marks` are added, so a figure with no other entries passes none.
    """
    drawn = {line.get_label(): line.get_marker() for ax in figure.axes for line in ax.lines}
    edges: list[Any] = [
        key(str(n), INK, mark, mew=0) for n, mark in drawn.items() if str(n)[0] != "_"
    ]
    handles = [*handles, *edges]
    if not handles:
        return
    inches = [0.36 + 0.056 * len(handle.get_label()) for handle in handles]
    across = len(handles)
    while across > 1 and sum(max(inches[i::across]) for i in range(across)) > figure.get_figwidth():
        across -= 1
    handles = [handle for column in range(across) for handle in handles[column::across]]
    labels = [handle.get_label() for handle in handles]
    figure.legend(handles, labels, loc="outside upper center", ncols=across)


def category_axis(ax: Axes, side: str, names: Iterable[Any], width: int = 26) -> None:
    """Names at 0, 1, 2..., from the top down on a vertical axis."""
    labels = [text(name, width) for name in names]
    step = -(-len(labels) // (60 if side == "y" else 24)) or 1
    slanted = side == "x" and sum(map(len, labels[::step])) > 24
    style = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"} if slanted else {}
    getattr(ax, f"{side}axis").set_ticks(range(0, len(labels), step), labels[::step], **style)
    limits = (-0.6, len(labels) - 0.4)
    ax.set(**{f"{side}lim": limits if side == "x" else limits[::-1]})
