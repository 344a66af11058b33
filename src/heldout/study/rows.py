"""What each row is (a measurement, a dose, a comment), judged from its inputs alone."""

import numpy as np
import pandas as pd

from heldout.errors import DataError
from heldout.study.columns import find, name_rows, numbers

# Why a row is not scored. The first four are also the kinds of row that are no measurement.
COMMENT = "commented out"
DOSE = "dose"
EVENT = "other event"
FLAGGED = "MDV is not 0"
MISSING = "missing outcome"
WITHHELD = "outcome withheld"


def _flag(inputs: pd.DataFrame, column: str | None, live: np.ndarray) -> np.ndarray:
    """A NONMEM item, in which an empty cell or "." is 0."""
    if column is None:
        return np.zeros(len(inputs))
    values = numbers(inputs[column])
    cells = inputs[column][np.isnan(values) & live].dropna()
    cells = cells[~cells.astype(str).str.strip().isin(["", "."])]
    if len(cells):
        raise DataError(
            f"The column {column!r} holds {cells.iloc[0]!r} in "
            f"{name_rows(inputs.index.isin(cells.index))}.\n"
            "It is read as the NONMEM item of that name: give numbers, or rename it."
        )
    return np.nan_to_num(values)


def amount_column(inputs: pd.DataFrame) -> str | None:
    """AMT, or Monolix's DOSE: one that sits beside ADDL or II and is empty between doses."""
    if (amount := find(inputs, "amt")) is not None:
        return amount
    if find(inputs, "addl") or find(inputs, "ii"):
        dose = find(inputs, "dose")
        if dose is not None and inputs[dose].isna().any():
            return dose
    return None


def commented(inputs: pd.DataFrame) -> np.ndarray:
    """Rows with C in a first column that holds nothing else, as NONMEM's IGNORE=C drops them."""
    if inputs.columns.empty or str(inputs.columns[0]).upper() != "C":
        return np.zeros(len(inputs), dtype=bool)
    cells = inputs.iloc[:, 0].astype("string").str.strip().fillna("")
    marked = cells.str.fullmatch(r"[Cc].*").to_numpy(dtype=bool)
    others = cells[~marked]
    if not (others.isin(["", "."]) | pd.to_numeric(others, errors="coerce").notna()).all():
        return np.zeros(len(inputs), dtype=bool)
    return marked & (not marked.all())


def classify(inputs: pd.DataFrame, observable: str | None) -> np.ndarray:
    """Each row's kind, "" for one that is or could become a measurement."""
    comment = commented(inputs)
    evid_column = find(inputs, "evid")
    evid = _flag(inputs, evid_column, ~comment)
    if evid_column is None:
        evid = (_flag(inputs, amount_column(inputs), ~comment) != 0).astype(float)
    mdv = _flag(inputs, find(inputs, "mdv"), ~comment)
    other = np.isin(evid, (2, 3))
    unlabelled = inputs[observable].isna().to_numpy() if observable else np.zeros_like(comment)
    return np.select(
        [comment, other, evid != 0, mdv != 0, unlabelled],
        [COMMENT, EVENT, DOSE, FLAGGED, EVENT],
        "",
    )
