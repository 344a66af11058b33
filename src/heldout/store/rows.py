"""A look's rows by content: outcomes, and a hash of each input."""

import io
import json
import zipfile
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

MOST_COLUMNS = 24
_MIX = np.uint64(0x9E3779B97F4A7C15)


def _rounded(values: np.ndarray, dropped: int) -> np.ndarray:
    """Bit patterns without their last bits, which a spreadsheet or a parser may change."""
    bits = np.where(np.isnan(values), np.nan, values + 0.0).view(np.uint64)
    short = (bits + np.uint64(1 << (dropped - 1))) >> np.uint64(dropped) << np.uint64(dropped)
    return np.where(values == np.round(values), bits, short)


def _cells(column: pd.Series) -> np.ndarray:
    """A hash of each cell that is the same for 7, 7.0 and "007", and for any empty cell."""
    codes, found = pd.factorize(column)
    values = pd.Series(np.asarray(found))
    if values.dtype.kind not in "biuf":
        values = values.astype(object).map(str).astype(object)
    numbers = pd.to_numeric(values, errors="coerce").to_numpy(float, na_value=np.nan)
    hashed = pd.util.hash_array(_rounded(numbers, 29))
    if (text := np.isnan(numbers)).any():
        words = [ascii(word.strip().casefold()) for word in values[text]]
        hashed[text] = pd.util.hash_array(np.array(words, dtype=object))
    return np.append(hashed >> np.uint64(32), np.uint64(0)).astype(np.uint32)[codes]


def combined(columns: list[np.ndarray]) -> np.ndarray:
    """One hash for each row of these columns of hashes."""
    key = np.zeros(len(columns[0]), np.uint64)
    for column in columns:
        key = (key ^ column.astype(np.uint64)) * _MIX
        key = (key ^ key >> np.uint64(29)) * _MIX
        key ^= key >> np.uint64(32)
    return key


@dataclass(frozen=True)
class Rows:
    """The rows that a look scored, and the calibration rows that help to recognise their table."""

    names: tuple[str, ...]
    """Of the input columns. The first is the unit."""
    cells: np.ndarray
    y: np.ndarray
    scored: np.ndarray
    observable: np.ndarray
    """A hash of what each row measures."""

    @classmethod
    def of(
        cls, inputs: pd.DataFrame, y: np.ndarray, scored: np.ndarray, observable: str | None = None
    ) -> "Rows":
        """``inputs`` has the unit first and then the columns that matter most."""
        kept = inputs.iloc[:, :MOST_COLUMNS]
        cells = np.array([_cells(column) for _, column in kept.items()])
        order = np.lexsort((y, *cells[::-1], scored))
        names = tuple(str(name).casefold() for name in kept.columns)
        kinds = np.zeros(len(y), np.uint32) if observable is None else _cells(inputs[observable])
        return cls(names, cells[:, order], y[order], scored[order], kinds[order])

    def to_bytes(self) -> bytes:
        """An ``.npz`` file without a date in it, so that equal rows are stored once."""
        arrays = {"names": np.array(json.dumps(self.names)), "cells": self.cells}
        arrays |= {"y": self.y, "scored": self.scored, "observable": self.observable}
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as archive:
            for name, array in arrays.items():
                np.save(part := io.BytesIO(), array, allow_pickle=False)
                entry = zipfile.ZipInfo(f"{name}.npy")
                archive.writestr(entry, part.getvalue(), zipfile.ZIP_DEFLATED, 1)
        return buffer.getvalue()

    @classmethod
    def from_bytes(cls, content: bytes) -> "Rows":
        with np.load(io.BytesIO(content), allow_pickle=False) as file:
            names = tuple(json.loads(str(file["names"])))
            return cls(names, file["cells"], file["y"], file["scored"], file["observable"])

    @cached_property
    def values(self) -> np.ndarray:
        """The outcomes, in a form to test for equality."""
        return _rounded(self.y, 18)

    @cached_property
    def levels(self) -> list[np.ndarray]:
        return [np.unique(column) for column in self.cells]
