"""The parts of a document. They hold plain text, which each output format escapes its own way."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from heldout.checks.contrast import Listing
from heldout.display import MISSING, number, printable
from heldout.report.terms import COLUMNS

MOST_ROWS = 60
"""A longer table is cut, and says so. Exports have every row."""
_ABSOLUTE, _ROUNDING = ("nats", "SDs", "forecast SDs"), 1e-9
"""In units that do not depend on the data's, anything smaller is rounding error."""


class Heading(NamedTuple):
    text: str
    badge: str = ""
    """A holdout's status, to stand beside its name."""


class Text(NamedTuple):
    text: str
    tone: str = "plain"
    """One of plain, lead, note, good and warning."""
    label: str = ""


class Bullets(NamedTuple):
    items: list[str]


class Facts(NamedTuple):
    pairs: list[tuple[str, str]]


class Table(NamedTuple):
    headings: list[str]
    rows: list[list[str]]
    numeric: list[bool]
    keys: list[str]
    """Each column's name in `COLUMNS`, from which the list of definitions is made."""
    caption: str = ""


class Picture(NamedTuple):
    function: str
    """A name in `heldout.plots`, which only the HTML page imports."""
    caption: str
    arguments: Mapping[str, Any] = {}
    of: Any = None
    """The result to draw, if it is not the page's own."""


class KeyLines(NamedTuple):
    """Short labelled lines, which a page sets beside the picture."""

    lines: list[Text]
    picture: Picture | None = None


class Listings(NamedTuple):
    """Equations, priors or code, a line each."""

    parts: list[Listing]


class Fold(NamedTuple):
    """Detail that a page shows on request and in print, and a terminal leaves out."""

    title: str
    blocks: list["Block"]


class Entry(NamedTuple):
    """One item of a `Form`."""

    item: str
    prompt: str
    text: str = ""
    rating: str | None = None
    """None where the item takes no rating, and "" where it has not been given one."""


class Form(NamedTuple):
    """A table that the user fills in."""

    entries: list[Entry]


type Block = Heading | Text | Bullets | Facts | Table | Picture | Form | KeyLines | Listings | Fold


class Section(NamedTuple):
    anchor: str
    title: str
    blocks: list[Block]
    folded: bool = False


def unfolded(blocks: Iterable[Block]) -> Iterator[Block]:
    """The blocks with each fold's contents in its place."""
    for block in blocks:
        yield from unfolded(block.blocks) if isinstance(block, Fold) else [block]


def cell(key: str, value: Any) -> str:
    """A value in the format of its column."""
    kind = COLUMNS[key].kind if key in COLUMNS else "number"
    if isinstance(value, str):
        return printable(value)
    if pd.isna(value):
        return MISSING
    if kind == "label" and not isinstance(value, bool | np.bool_):
        return printable(value)
    if kind == "count":
        return number(round(value)) if abs(value) < 1e15 else number(value)
    if kind == "share":
        # Rounding must not make a rare failure read as none, or most as all.
        rare = "<1%" if 0 < value < 0.005 else ">99%" if 0.995 <= value < 1 else ""
        return rare or f"{value:z.0%}".replace("-", "−")
    if kind == "percent":
        return f"{number(100 * value, 2)}%"
    if kind == "r":
        return f"{value:z.2f}".replace("-", "−")
    if key in COLUMNS and COLUMNS[key].unit in _ABSOLUTE and abs(value) < _ROUNDING:
        return "0"
    if kind == "p":
        return "<0.001" if value < 0.001 else number(value, 2)
    if kind == "nats" and abs(value) < 1e9:
        return f"{value:z,.1f}".replace("-", "−")
    return number(value, 4 if kind == "precise" else 3)


def span(key: str, lower: float, upper: float) -> str:
    """An interval as text, in the format of the column ``key``."""
    if pd.isna(lower) and pd.isna(upper):
        return MISSING
    return f"{cell(key, lower)} to {cell(key, upper)}"


def with_interval(key: str, value: float, lower: float, upper: float) -> str:
    interval = span(key, lower, upper)
    return cell(key, value) if interval == MISSING else f"{cell(key, value)} ({interval})"


def table(
    frame: pd.DataFrame,
    columns: Collection[str],
    caption: str = "",
    headings: Mapping[str, str] | None = None,
    keep: Iterable[str] = (),
    most: int = MOST_ROWS,
) -> list[Block]:
    """Those of ``columns`` that hold anything or are in ``keep``; no block for no rows."""
    if frame.empty:
        return []
    if "note" in columns and len(frame) > 1 and frame["note"].nunique(dropna=False) == 1:
        if shared := cell("note", frame["note"].iloc[0]).strip(MISSING):
            caption += f" In every row: {shared}."
        frame = frame.drop(columns="note")
    if len(frame) > most:
        caption += f" The first {most} of {len(frame):,} rows; the exported tables have them all."
    cells = {k: [cell(k, v) for v in frame[k].iloc[:most]] for k in columns if k in frame}
    cells = {k: v for k, v in cells.items() if k in keep or set(v) - {MISSING, ""}}
    named = {key: COLUMNS[key].heading for key in cells if key in COLUMNS} | dict(headings or {})
    titles = [printable(named.get(key, key)) for key in cells]
    rows = [list(row) for row in zip(*cells.values(), strict=True)]
    numeric = [key in COLUMNS and COLUMNS[key].kind != "label" for key in cells]
    return [Table(titles, rows, numeric, list(cells), caption.strip())]
