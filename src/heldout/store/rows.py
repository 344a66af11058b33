"""A look's rows by content, and which of them an earlier look already had.

Rows are aligned on their inputs, and count as the same if their outcomes then agree far better
than chance allows. Equal outcomes alone would tie together any two studies of a binary outcome;
equal inputs alone, any two with the same design.
"""

import io
import json
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np
import pandas as pd

MOST_COLUMNS = 24
_EVIDENCE = 7.0  # disagreements expected by chance, before agreement counts as evidence
_SHUFFLES = 6
_MIX = np.uint64(0x9E3779B97F4A7C15)

type Pairs = list[tuple[int, int]]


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


def _combined(columns: list[np.ndarray]) -> np.ndarray:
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

    @classmethod
    def of(cls, inputs: pd.DataFrame, y: np.ndarray, scored: np.ndarray) -> "Rows":
        """``inputs`` has the unit first and then the columns that matter most."""
        kept = inputs.iloc[:, :MOST_COLUMNS]
        cells = np.array([_cells(column) for _, column in kept.items()])
        order = np.lexsort((y, *cells[::-1], scored))
        names = tuple(str(name).casefold() for name in kept.columns)
        return cls(names, cells[:, order], y[order], scored[order])

    def to_bytes(self) -> bytes:
        """An ``.npz`` file without a date in it, so that equal rows are stored once."""
        arrays = {"names": np.array(json.dumps(self.names)), "cells": self.cells}
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as archive:
            for name, array in (arrays | {"y": self.y, "scored": self.scored}).items():
                np.save(part := io.BytesIO(), array, allow_pickle=False)
                entry = zipfile.ZipInfo(f"{name}.npy")
                archive.writestr(entry, part.getvalue(), zipfile.ZIP_DEFLATED, 1)
        return buffer.getvalue()

    @classmethod
    def from_bytes(cls, content: bytes) -> "Rows":
        with np.load(io.BytesIO(content), allow_pickle=False) as file:
            names = tuple(json.loads(str(file["names"])))
            return cls(names, file["cells"], file["y"], file["scored"])

    @cached_property
    def values(self) -> np.ndarray:
        """The outcomes, in a form to test for equality."""
        return _rounded(self.y, 18)

    @cached_property
    def levels(self) -> list[np.ndarray]:
        return [np.unique(column) for column in self.cells]


@dataclass(frozen=True)
class _Side:
    """Some rows of one table: the key that aligns each with the other table, and its outcome."""

    key: np.ndarray
    value: np.ndarray
    y: np.ndarray

    def take(self, which: np.ndarray) -> "_Side":
        return _Side(self.key[which], self.value[which], self.y[which])


def _present(items: np.ndarray, among: np.ndarray) -> np.ndarray:
    """Which items are among the others, each of which can stand for only one."""
    order, among = np.argsort(items, kind="stable"), np.sort(among)
    ordered, found = items[order], np.empty(len(items), bool)
    found[order] = np.arange(len(items)) - ordered.searchsorted(ordered) < _counts(ordered, among)
    return found


def _counts(items: np.ndarray, ascending: np.ndarray) -> np.ndarray:
    return ascending.searchsorted(items, "right") - ascending.searchsorted(items)


def _equal(new: _Side, old: _Side) -> np.ndarray:
    return _present(_combined([new.key, new.value]), _combined([old.key, old.value]))


def _joined(new: _Side, old: _Side) -> tuple[_Side, _Side]:
    ours, theirs = (_counts(a.key, np.sort(b.key)) > 0 for a, b in ((new, old), (old, new)))
    return new.take(ours), old.take(theirs)


@dataclass(frozen=True)
class _Agreement:
    """Over the keys that both tables have, how many differ in outcomes, and would by chance."""

    keys: int
    differ: int
    by_chance: float

    @classmethod
    def of(cls, new: _Side, old: _Side) -> "_Agreement":
        new, old = _joined(new, old)
        keys, code, counts = np.unique(new.key, return_inverse=True, return_counts=True)
        most = np.minimum(counts, np.unique(old.key, return_counts=True)[1])

        def differing(values: np.ndarray) -> int:
            equal = _equal(_Side(new.key, values, new.y), old)
            return int((np.bincount(code, equal, len(keys)) < most).sum())

        if not len(keys):
            return cls(0, 0, 0.0)
        differ, rng = differing(new.value), np.random.default_rng(0)
        if 2 * differ > len(keys):
            return cls(len(keys), differ, differ)
        shuffles = _SHUFFLES if len(keys) < 1000 else 1
        chance = np.mean([differing(rng.permutation(new.value)) for _ in range(shuffles)])
        return cls(len(keys), differ, float(chance))

    @property
    def holds(self) -> bool:
        """A few outcomes may have been corrected: more of them, where ties are rare."""
        return self.differ <= self.by_chance * (0.5 if self.by_chance > 0.8 * self.keys else 0.1)

    @property
    def beyond_chance(self) -> bool:
        return self.holds and self.by_chance >= _EVIDENCE


def _paired_columns(new: Rows, old: Rows) -> tuple[Pairs, Pairs]:
    """Columns paired by name, and the rest by the values that they share. Best pairs first."""

    def shared(pair: tuple[int, int]) -> tuple[float, int]:
        ours, theirs = new.levels[pair[0]], old.levels[pair[1]]
        both = len(np.intersect1d(ours, theirs, assume_unique=True))
        return both / (len(ours) + len(theirs) - both), -abs(pair[0] - pair[1])

    named = [(i, old.names.index(name)) for i, name in enumerate(new.names) if name in old.names]
    ours, theirs = {i for i, _ in named}, {j for _, j in named}
    free = product(set(range(len(new.names))) - ours, set(range(len(old.names))) - theirs)
    scores = {pair: shared(pair) for pair in free}
    renamed = []
    for i, j in sorted(scores, key=lambda pair: (pair == (0, 0), scores[pair]), reverse=True):
        if scores[i, j][0] and i not in ours and j not in theirs:
            renamed.append((i, j))
            ours.add(i)
            theirs.add(j)
    return named, renamed


def _sides(new: Rows, old: Rows, pairs: Pairs) -> tuple[_Side, _Side]:
    return (
        _Side(_combined([new.cells[i] for i, _ in pairs]), new.values, new.y),
        _Side(_combined([old.cells[j] for _, j in pairs]), old.values, old.y),
    )


def _alignments(new: Rows, old: Rows) -> Iterator[tuple[Pairs, bool]]:
    """Sets of columns to align on, each with whether it has every input of one of the tables."""
    named, renamed = _paired_columns(new, old)
    every = sorted(named + renamed)
    if not every:
        return
    whole = len(every) == min(len(new.names), len(old.names))
    yield every, whole and any(0 in pair for pair in every)
    # A column may have been recoded or renumbered. Aligning on it then loses most of the rows.
    tried = [every]
    for order in (every, every[::-1]):
        kept: Pairs = []
        aligned = 0.0
        for pair in order:
            ours, theirs = _sides(new, old, [*kept, pair])
            if (count := _present(ours.key, theirs.key).sum()) > 0.8 * aligned:
                kept, aligned = [*kept, pair], count
        if kept and sorted(kept) not in tried:
            tried.append(sorted(kept))
            yield kept, False


def _rescaled(new: _Side, old: _Side) -> bool:
    """Whether one table's outcomes are the other's in other units, or their logarithms."""
    ours, theirs = (side.y[np.lexsort((side.y, side.key))] for side in _balanced(new, old))
    if len(np.unique(ours)) < 6 or len(np.unique(theirs)) < 6:
        return False
    forms = [[y, np.log(y)] if (y > 0).all() else [y] for y in (ours, theirs)]
    with np.errstate(all="ignore"):
        return any(1 - np.corrcoef(a, b)[0, 1] ** 2 < 1e-11 for a, b in product(*forms))


def _balanced(new: _Side, old: _Side) -> tuple[_Side, _Side]:
    """The rows whose key occurs equally often in both."""
    ours, theirs = (_combined([s.key, _counts(s.key, np.sort(s.key))]) for s in (new, old))
    return new.take(np.isin(ours, theirs)), old.take(np.isin(theirs, ours))


def _by_outcomes(new: Rows, old: Rows) -> np.ndarray:
    """With no inputs to align on: outcomes that recur although ties among them are rare."""
    ours, theirs = new.values[new.scored], old.values[old.scored]
    distinct = np.unique(ours)
    hits = int(np.isin(distinct, theirs).sum())
    counts = np.unique(old.values, return_counts=True)[1]
    # Good and Turing's estimate of the chance that a fresh outcome ties with an old one.
    chance = 1 - (counts == 1).sum() / (len(old.values) + 1)
    enough = 2 * hits >= min(len(distinct), len(np.unique(theirs)))
    share = hits / len(distinct)
    # The Chernoff bound on so many ties by chance.
    with np.errstate(all="ignore"):
        terms = [p * np.log(p / q) for p, q in ((share, chance), (1 - share, 1 - chance)) if p]
    surprising = share > 2 * chance and len(distinct) * sum(terms) > np.log(1e6)
    return _present(ours, theirs) & bool(enough and surprising)


def _blurs(side: _Side) -> bool:
    """Whether a key merges rows whose outcomes hardly differ, so that any of them would match."""
    keys, kinds = (len(np.unique(k)) for k in (side.key, _combined([side.key, side.value])))
    return keys < len(side.key) and kinds < 1.1 * keys


def seen_before(new: Rows, old: Rows) -> tuple[np.ndarray, int]:
    """Which of the rows scored now were scored in ``old``, and how many more calibrated it."""
    best: tuple[np.ndarray, int] | None = None
    for pairs, complete in _alignments(new, old):
        ours, theirs = _sides(new, old, pairs)
        now, then = ours.take(new.scored), theirs.take(old.scored)
        table = _Agreement.of(ours, theirs)
        if not table.keys or (best and _blurs(ours)):
            continue
        if table.differ and _rescaled(ours, theirs):
            return _present(now.key, then.key), 0
        same_table = table.beyond_chance or (complete and table.holds)
        own = _Agreement.of(now, then)
        same_rows = own.beyond_chance or (own.holds and same_table)
        if same_rows or same_table:
            seen = _equal(now, then) & same_rows
            fitted = _equal(now, theirs.take(~old.scored)) & ~seen & (not table.differ)
            if best is None or seen.sum() > best[0].sum():
                best = seen, int(fitted.sum())
            if (seen | fitted).all():
                break
    return best or (_by_outcomes(new, old), 0)
