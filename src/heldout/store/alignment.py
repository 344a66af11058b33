"""Ways to line up the rows of two tables on their inputs, however those were renamed or recoded."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from heldout.store.rows import Rows, combined

type Pairs = list[tuple[int, int]]


@dataclass(frozen=True)
class Alignment:
    """Pairs of columns to align on. ``new`` has any recoded column in the old table's codes."""

    new: Rows
    old: Rows
    pairs: Pairs

    @property
    def keys(self) -> tuple[np.ndarray, np.ndarray]:
        """A key for each new row and each old one, equal where they are aligned."""
        return (
            combined([self.new.cells[i] for i, _ in self.pairs]),
            combined([self.old.cells[j] for _, j in self.pairs]),
        )

    @property
    def complete(self) -> bool:
        """Whether it has a unit column, and every input of one of the tables."""
        whole = len(self.pairs) == min(len(self.new.names), len(self.old.names))
        return whole and any(0 in pair for pair in self.pairs)


def present(items: np.ndarray, among: np.ndarray) -> np.ndarray:
    """Which items are among the others, each of which can stand for only one."""
    order, among = np.argsort(items, kind="stable"), np.sort(among)
    ordered, found = items[order], np.empty(len(items), bool)
    found[order] = np.arange(len(items)) - ordered.searchsorted(ordered) < occurrences(
        ordered, among
    )
    return found


def occurrences(items: np.ndarray, ascending: np.ndarray) -> np.ndarray:
    return ascending.searchsorted(items, "right") - ascending.searchsorted(items)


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


def matched(ours: np.ndarray, theirs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The positions, on each side, of the keys that occur just once on both."""
    once = [np.flatnonzero(occurrences(keys, np.sort(keys)) == 1) for keys in (ours, theirs)]
    _, i, j = np.intersect1d(ours[once[0]], theirs[once[1]], True, return_indices=True)
    return once[0][i], once[1][j]


def _recoded(base: Alignment) -> Alignment:
    """``base`` with the further columns that map one to one across the rows that it aligns."""
    new, old, (ours, theirs) = base.new, base.old, base.keys
    # With outcomes that say little, other labels are all that shows another experiment.
    kinds = len(np.unique(old.values))
    if kinds < 2:
        return base
    joined, cells, pairs = np.isin(ours, theirs), new.cells.copy(), list(base.pairs)
    # Where the recoded column was what told rows apart, their outcomes do it.
    with_outcomes = combined([ours, new.values]), combined([theirs, old.values])
    for here, there in (matched(ours, theirs), matched(*with_outcomes)):
        free = [i for i in range(kinds < 5, len(new.names)) if i not in dict(pairs)]
        sizes = {j: len(np.unique(old.cells[j, there])) for j in range(len(old.names))}
        for i in free if len(here) else ():
            levels, first, codes = np.unique(new.cells[i, here], True, True)
            if not np.isin(new.cells[i, joined], levels).all():
                continue
            others = [j for j in sizes if sizes[j] == len(levels) and (i == 0) == (j == 0)]
            for j in sorted(others, key=lambda j: old.names[j] != new.names[i]):
                targets = old.cells[j, there]
                if j not in dict(pairs).values() and (targets[first][codes] == targets).all():
                    cells[i, joined] = targets[first][levels.searchsorted(new.cells[i, joined])]
                    pairs.append((i, j))
                    break
    return Alignment(replace(new, cells=cells), old, sorted(pairs))


def alignments(new: Rows, old: Rows) -> Iterator[Alignment]:
    """Sets of columns to align on, starting with all that the tables share."""
    named, renamed = _paired_columns(new, old)
    every = sorted(named + renamed)
    if not every:
        return
    yield Alignment(new, old, every)
    # A column may have been recoded or renumbered. Aligning on it then loses most of the rows.
    tried = [every]
    for order in (every, every[::-1]):
        kept: Pairs = []
        aligned = 0.0
        for pair in order:
            if (count := present(*Alignment(new, old, [*kept, pair]).keys).sum()) > 0.8 * aligned:
                kept, aligned = [*kept, pair], count
        if kept and sorted(kept) not in tried:
            tried.append(sorted(kept))
            yield Alignment(new, old, sorted(kept))
    for pairs in tried:
        if len(pairs) < min(len(new.names), len(old.names)):
            wider = _recoded(Alignment(new, old, pairs))
            if wider.pairs != pairs:
                yield wider
