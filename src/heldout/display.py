"""Labels, numbers and colours as people see them, in figures, pages and terminals alike."""

import math
import re
from collections.abc import Iterable
from numbers import Integral, Real
from typing import Any

import numpy as np
import pandas as pd

from heldout.tables.columns import label

# Okabe and Ito's colour-blind safe set without its yellow and black, then two of Paul Tol's.
PALETTE = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#332288", "#882255")
MISSING = "–"
METRICS = {"log_score": "log score", "sum_z2": "sum of z²", "squared_error": "squared error"}

# Control and direction characters drive terminals, and XML has no way to hold most of them.
_UNPRINTABLE = re.compile(
    r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


def printable(value: Any) -> str:
    """A label on one line, with any control character spelt out."""
    words = re.sub(r"[\t\r\n]+", " ", label(value))
    return _UNPRINTABLE.sub(lambda match: ascii(match.group())[1:-1], words)


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def palette(names: Iterable[str]) -> dict[str, str]:
    return {name: PALETTE[i % len(PALETTE)] for i, name in enumerate(dict.fromkeys(names))}


def colours(result: Any) -> dict[str, str]:
    """One colour for each mechanism of an assessment or forecast, in the user's order."""
    return palette([name for name, _ in result.parts] or result.fitted)  # if there is no holdout


def number(value: Any, digits: int = 3) -> str:
    """A number to ``digits`` significant figures, keeping every digit before the point."""
    if value is None or value is pd.NA:
        return MISSING
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if isinstance(value, Integral):
        return f"{int(value):,}".replace("-", "−")
    if not isinstance(value, Real):
        return printable(value)
    x = float(value)
    if not math.isfinite(x):
        return MISSING if math.isnan(x) else "∞" if x > 0 else "−∞"
    if x == 0:
        return "0"
    if not 1e-4 <= abs(x) < 1e9:
        mantissa, exponent = f"{x:.{digits - 1}e}".split("e")
        return f"{mantissa}e{int(exponent)}".replace("-", "−")
    places = max(0, digits - 1 - math.floor(math.log10(abs(float(f"{x:.{digits}g}")))))
    return f"{x:,.{places}f}".replace("-", "−")


def plain_value(value: Any) -> Any:
    """A number, text or None: JSON and xlsx have no NaN or infinity."""
    value = value.item() if isinstance(value, np.bool_ | np.number) else value
    if value is None or pd.isna(value) is True:
        return None
    return value if isinstance(value, Real) and math.isfinite(value) else str(value)


def plain_table(table: pd.DataFrame) -> str:
    return str(table.astype(object).map(lambda cell: number(cell, 4)).to_string(index=False))


def count(n: int, noun: str) -> str:
    return f"1 {noun}" if n == 1 else f"{n:,} {noun}s"
