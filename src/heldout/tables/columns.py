"""Finding columns by name, and the wording that errors about rows and labels share."""

import re
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from typing import Any

import numpy as np
import pandas as pd

from heldout.errors import DataError

MISSING_WORDS = frozenset({"", ".", "na", "n/a", "nan", "null", "#n/a", "<na>"})
BELOW_LIMIT = re.compile(r"(?:<\s*)?(?:blq|bql|bl?loq|bld|bdl|blod)|<\s*l?lo[qd]", re.IGNORECASE)
_WIDEST_FIXED_LABEL = 64
_NUMBER = re.compile(r"((?:(?<!\w)-)?\d+(?:\.\d+)?(?:e[-+]\d+)?)")


def header_name(name: str) -> str:
    """A first header without its padding or the mark of ``#ID`` and ``@ID``."""
    return re.sub(r"^[#@]\s*(?=\w)", "", name.strip())


def header_key(name: Any) -> str:
    """A header as it is compared with the names that the user gave."""
    return header_name(str(name)).casefold()


def listing(items: Iterable[Any], most: int = 5) -> str:
    """``a, b, c and 4 more``."""
    words = [str(item) for item in items]
    shown = ", ".join(word if len(word) <= 80 else word[:77] + "..." for word in words[:most])
    return shown + (f" and {len(words) - most} more" if len(words) > most else "")


def name_rows(mask: np.ndarray) -> str:
    """The rows where ``mask`` holds, by position in the table."""
    rows = np.flatnonzero(mask)
    return f"row {rows[0]}" if len(rows) == 1 else f"rows {listing(rows)}"


def label(value: Any) -> str:
    """A cell as a label. 2 and 2.0 agree, since one empty cell makes a column of floats."""
    if isinstance(value, float | np.floating) and float(value).is_integer():
        return str(int(value))
    return str(value)


def labels(column: pd.Series) -> np.ndarray:
    """`label` of every cell, and "" for an empty one."""
    codes, values = pd.factorize(column)
    ready = values.dtype.kind in "iu" or isinstance(values.dtype, pd.StringDtype)
    texts = values.tolist() if ready else [label(value) for value in values.tolist()]
    # Fixed-width text sorts and compares fastest, but gives every cell the room of the longest.
    short = values.dtype.kind in "iu" or max(map(len, texts), default=0) <= _WIDEST_FIXED_LABEL
    return np.array([*texts, ""], dtype=str if short else object)[codes]


def natural_order(names: Iterable[Any]) -> list[int]:
    """Positions that sort labels which differ only in their numbers: 2.5 mg, 10 mg, 100 mg.

    Other labels stay where they are, since mild, moderate and severe may be in order already.
    """
    pieces = [_NUMBER.split(label(name)) for name in names]
    alike: dict[tuple[str, ...], list[int]] = {}
    for place, own in enumerate(pieces):
        alike.setdefault(tuple(own[::2]), []).append(place)
    order = list(range(len(pieces)))
    for places in alike.values():
        ranked = sorted(places, key=lambda i: list(map(float, pieces[i][1::2])))
        for place, source in zip(places, ranked, strict=True):
            order[place] = source
    return order


def in_natural_order[T](names: Iterable[T]) -> list[T]:
    """The labels in their `natural_order`."""
    found = list(names)
    return [found[i] for i in natural_order(found)]


def suggest(name: Any, known: Iterable[Any]) -> str:
    """`` (did you mean ...?)`` if one of ``known`` is close to ``name``."""
    folded = {str(other).casefold(): other for other in known}
    close = get_close_matches(str(name).casefold(), folded, n=1)
    return f" (did you mean {folded[close[0]]!r}?)" if close else ""


def matches(columns: Iterable[Any], name: str) -> list[str]:
    """The column called ``name``, or else those that differ only in letter case or a mark."""
    names = [column for column in columns if isinstance(column, str)]
    if name in names:
        return [name]
    return [c for c in names if header_key(c) == header_key(name)]


class AnyCase(pd.DataFrame):
    """A design whose ``["dose"]`` finds DOSE, so a file's letter case cannot break a mechanism."""

    @property
    def _constructor(self) -> type["AnyCase"]:
        return AnyCase

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str) and key not in self.columns:
            found = matches(self.columns, key)
            key = found[0] if len(found) == 1 else key
        return super().__getitem__(key)


def require(table: pd.DataFrame, wanted: Sequence[tuple[str, str]]) -> pd.DataFrame:
    """``table`` with each ``(name, role)`` present, and spelt as it was asked for."""
    asked = {name for name, _ in wanted}
    renames: dict[str, str] = {}
    problems = []
    for name, role in dict.fromkeys(wanted):
        if name in table.columns:
            continue
        found = matches(table.columns, name)
        if len(found) == 1 and found[0] not in asked and renames.setdefault(found[0], name) == name:
            continue
        problems.append(f"{name!r} for {role}{suggest(name, table.columns)}")
        if len(problems) == 30:
            break
    if problems:
        raise DataError(
            f"The table has no column {'; no column '.join(problems)}.\n"
            f"Its columns are {listing(table.columns, 40)}."
        )
    return table.rename(columns=renames)


def plain(column: pd.Series) -> pd.Series:
    """A categorical column as its values; any other as it is."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        return pd.Series(np.asarray(column), index=column.index, name=column.name)
    return column


def is_numeric(column: pd.Series) -> bool:
    """Whether the column holds real numbers (true and false are labels)."""
    return pd.api.types.is_any_real_numeric_dtype(column.dtype)


def numbers(column: pd.Series) -> np.ndarray:
    """The cells as floats, NaN where there is no number."""
    column = plain(column)
    if isinstance(column.dtype, pd.StringDtype):  # failing to parse a word is slow
        column = column.where(column.str.match(r"\s*[-+]?[\d.iI]", na=False))
    values = pd.to_numeric(column, errors="coerce").to_numpy(float, na_value=np.nan, copy=True)
    if column.dtype.kind in "mM":
        values[column.isna().to_numpy()] = np.nan
    return values


def as_levels(column: pd.Series) -> pd.Series:
    """The column as a categorical whose categories are its sorted values."""
    codes, found = pd.factorize(column)
    values = [v.item() if isinstance(v, np.number | np.bool_ | np.str_) else v for v in found]
    if (codes < 0).any() and all(isinstance(v, float) and v.is_integer() for v in values):
        values = [int(value) for value in values]  # only the empty cells had made them floats
    try:
        order = sorted(range(len(values)), key=values.__getitem__)
    except TypeError:  # numbers and text together
        order = sorted(range(len(values)), key=lambda i: (str(values[i]), repr(values[i])))
    rank = np.append(np.argsort(order), -1).astype(int)
    categories = pd.Index([values[i] for i in order], tupleize_cols=False)
    return pd.Series(pd.Categorical.from_codes(rank[codes], categories), index=column.index)


def refuse(rows: np.ndarray, problem: str, remedy: str) -> None:
    """Raise the problem, naming its rows, if there are any."""
    if rows.any():
        raise DataError(f"{problem} in {name_rows(rows)}.\n{remedy}")


def column_named(table: pd.DataFrame, name: str, role: str) -> str:
    """The table's own spelling of the column that ``name`` stands for."""
    renamed = require(table.iloc[:0], [(name, role)]).columns
    if (renamed == name).sum() > 1:
        raise DataError(f"The table has two columns called {name!r}.\nDrop or rename one.")
    return table.columns[renamed.get_loc(name)]


def is_blank(column: pd.Series) -> np.ndarray:
    """Empty cells, and NONMEM's "."."""
    blank = column.isna().to_numpy()
    if not pd.api.types.is_numeric_dtype(column):
        blank = blank | column.astype(str).str.strip().str.casefold().isin(MISSING_WORDS).to_numpy()
    return blank


def is_set(column: pd.Series) -> np.ndarray:
    """Cells that are neither blank nor 0."""
    return ~is_blank(column) & (numbers(column) != 0)


def only_numbers(column: pd.Series, rows: np.ndarray, remedy: str) -> np.ndarray:
    """`numbers`, but a cell of ``rows`` that holds anything else is refused."""
    if column.dtype.kind in "mM":
        raise DataError(f"The column {column.name!r} holds dates or durations.\n{remedy}")
    values = numbers(column)
    if (unread := np.isnan(values) & rows).any() and (unread := unread & ~is_blank(column)).any():
        refuse(unread, f"The column {column.name!r} holds {column[unread].iloc[0]!r}", remedy)
    return values
