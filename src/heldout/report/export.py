"""Tables as CSV and xlsx, and the summary as Markdown and JSON."""

import io
import json
import math
import os
import re
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from openpyxl import Workbook
from openpyxl.cell import WriteOnlyCell
from openpyxl.styles import Font
from openpyxl.utils import get_column_letter

from heldout import views
from heldout.display import printable
from heldout.errors import DataError
from heldout.files import replace_file
from heldout.report import summary
from heldout.report.text import as_markdown

if TYPE_CHECKING:
    from heldout.stages import Assessment

FORMAT_VERSION = 1
_SHEET_ROWS = 1_048_575  # Excel's limit, less the header
_IN_SUMMARY = ("claims", "summary", "comparison", "observables", "criteria", "intervals")
_FORMULA = re.compile(r"\s*[=+\-@]")
_NUMBER = re.compile(r"[+-]?[0-9]+\.?[0-9]*")


def _tables(result: "Assessment") -> dict[str, pd.DataFrame]:
    """The short tables first, since a workbook opens at its first sheet."""
    whole = result.tables | {"members": result.members, "power": result.power}
    whole["posterior"] = views.parameter_intervals(result)
    whole["diagnostics"] = result.forecast.fit.diagnostics
    return {name: whole.pop(name) for name in _IN_SUMMARY if name in whole} | whole


def _inert(value: Any) -> Any:
    """CSV has no types, so a spreadsheet needs an apostrophe to keep "=1+2" as text."""
    if isinstance(value, str) and _FORMULA.match(value) and not _NUMBER.fullmatch(value):
        return "'" + value
    return value


def _csv(frame: pd.DataFrame) -> bytes:
    words = frame.select_dtypes(exclude=["number", "bool"])
    safe = frame.assign(**{name: words[name].astype(object).map(_inert) for name in words})
    # Without the byte-order mark, Excel reads "µg" in the machine's code page.
    return safe.to_csv(index=False, lineterminator="\r\n").encode("utf-8-sig", "backslashreplace")


def _data(value: Any) -> Any:
    """A cell as JSON and xlsx can hold it: neither has NaN or infinity."""
    value = value.item() if isinstance(value, np.bool_ | np.number) else value
    if value is None or pd.isna(value) is True:
        return None
    return value if isinstance(value, Real) and math.isfinite(value) else str(value)


def _xlsx(tables: dict[str, pd.DataFrame]) -> bytes:
    book, bold = Workbook(write_only=True), Font(bold=True)

    def cell(sheet: Any, value: Any, heading: bool = False) -> Any:
        value = _data(value)
        if not isinstance(value, str) and not (isinstance(value, int) and abs(value) >= 10**15):
            return value  # Excel keeps 15 digits, so a longer label goes in as text
        typed = WriteOnlyCell(sheet, printable(value))
        typed.data_type = "s"  # openpyxl would take "=1+2" for a formula
        if heading:
            typed.font = bold
        return typed

    for name, frame in tables.items():
        for part, start in enumerate(range(0, max(len(frame), 1), _SHEET_ROWS)):
            sheet = book.create_sheet(f"{name} {part + 1}" if part else name)
            sheet.freeze_panes = "A2"
            for i, column in enumerate(frame, 1):
                words = [v for v in frame[column].iloc[:200] if isinstance(v, str)]
                width = max(9, *map(len, [str(column), *words]))
                sheet.column_dimensions[get_column_letter(i)].width = min(width, 70) + 2
            sheet.append([cell(sheet, column, heading=True) for column in frame])
            for row in frame.iloc[start : start + _SHEET_ROWS].itertuples(index=False, name=None):
                sheet.append([cell(sheet, value) for value in row])
    buffer = io.BytesIO()
    book.save(buffer)
    return buffer.getvalue()


def _json(result: "Assessment") -> bytes:
    content: dict[str, Any] = {"format_version": FORMAT_VERSION, "looks": result.looks}
    content |= {"plan": result.forecast.plan.fingerprint, "accepted": bool(result.accepted)}
    content |= {"seed": result.forecast.fit.seed, "versions": result.forecast.versions}
    for name, frame in _tables(result).items():
        if name in _IN_SUMMARY:
            records = frame.to_dict("records")
            content[name] = [{key: _data(v) for key, v in record.items()} for record in records]
    written = json.dumps(content, indent=1, allow_nan=False, ensure_ascii=False)
    return (written + "\n").encode("utf-8", "backslashreplace")


def check_target(path: str | os.PathLike[str]) -> str:
    """The format that a path asks for: its suffix, or "" for a folder."""
    suffix = "" if Path(path).expanduser().is_dir() else Path(path).suffix.lower()
    if suffix not in ("", ".xlsx", ".md", ".json"):
        raise DataError(
            f"Cannot export to {path}.\nEnd the name with .xlsx, .md or .json, or give a folder "
            "(a name with no suffix) for one CSV file per table."
        )
    return suffix


def export(result: "Assessment", path: str | os.PathLike[str]) -> Path:
    """Write the format that ``path`` asks for. Numbers in CSV, xlsx and JSON are unrounded."""
    match check_target(path):
        case ".xlsx":
            return replace_file(path, _xlsx(_tables(result)))
        case ".json":
            return replace_file(path, _json(result))
        case ".md":
            written = as_markdown(summary.title(result), summary.blocks(result))
            return replace_file(path, written.encode())
    for name, frame in _tables(result).items():
        replace_file(Path(path) / f"{name}.csv", _csv(frame))
    return Path(path).expanduser()
