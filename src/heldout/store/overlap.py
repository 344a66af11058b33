"""Which of a look's rows an earlier look already had.

Rows are aligned on their inputs, and count as the same if their outcomes then agree far better
than chance allows. Equal outcomes alone would tie together any two studies of a binary outcome;
equal inputs alone, any two with the same design.
"""

from dataclasses import dataclass, replace

import numpy as np

from heldout.store.alignment import Alignment, alignments, matched, occurrences, present
from heldout.store.conversions import Paired, converted
from heldout.store.rows import Rows, combined

_EVIDENCE = 7.0  # disagreements expected by chance, before agreement counts as evidence
_SHUFFLES = 6


@dataclass(frozen=True)
class Overlap:
    """What an earlier look had of the rows scored now. Each mask is over those rows."""

    seen: np.ndarray
    """It scored this outcome."""
    alike: np.ndarray
    """It scored a row with this unit label and these inputs, whatever the outcome."""
    same_unit: np.ndarray
    """It was a look at this table, and scored other rows of this unit."""
    calibrated: int = 0
    """How many more of the rows were calibration data then."""
    converted: int = 0
    """How many of those seen have changed their form since."""


@dataclass(frozen=True)
class _Side:
    """Some rows of one table: the key that aligns each with the other table, and its outcome."""

    key: np.ndarray
    value: np.ndarray

    def take(self, which: np.ndarray) -> "_Side":
        return _Side(self.key[which], self.value[which])


def _equal(new: _Side, old: _Side) -> np.ndarray:
    return present(combined([new.key, new.value]), combined([old.key, old.value]))


def _joined(new: _Side, old: _Side) -> tuple[_Side, _Side]:
    ours, theirs = (occurrences(a.key, np.sort(b.key)) > 0 for a, b in ((new, old), (old, new)))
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
            equal = _equal(_Side(new.key, values), old)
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
    return present(ours, theirs) & bool(enough and surprising)


def _blurs(side: _Side) -> bool:
    """Whether a key merges rows whose outcomes hardly differ, so that any of them would match."""
    keys, kinds = (len(np.unique(k)) for k in (side.key, combined([side.key, side.value])))
    return keys < len(side.key) and kinds < 1.1 * keys


def _places(key: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A key for each row from its place by size among those of its key, and how many those are."""
    order, place = np.lexsort((y, key)), np.empty(len(key), int)
    place[order] = np.arange(len(key)) - key[order].searchsorted(key[order])
    count = occurrences(key, key[order])
    return combined([key, count, place]), count


def _undo_conversions(aligned: Alignment) -> tuple[np.ndarray, np.ndarray]:
    """The new outcomes with converted ones as they were, and which of those both looks scored."""
    new, old, keys = aligned.new, aligned.old, aligned.keys
    (ours, count), (theirs, _) = _places(keys[0], new.y), _places(keys[1], old.y)
    here, there = matched(ours, theirs)
    # Two samples of a coarse outcome agree once both are sorted, so ties there show nothing.
    for key, rows, side in zip(keys, (new, old), (0, 1), strict=True):
        both = combined([key, rows.values])
        single = (occurrences(both, np.sort(both)) == 1)[(here, there)[side]]
        here, there = here[single], there[single]
    design = [new.cells[i] for i, _ in aligned.pairs if i]
    blank = np.zeros(len(new.y), np.uint32)
    columns = np.array([new.cells[0] if aligned.pairs[0][0] == 0 else blank, *design])
    scored = new.scored[here] & old.scored[there]
    cell = combined([blank, *design])[here]
    pair = Paired(old.y[there], new.y[here], scored, columns[:, here], cell, count[here] == 1)
    values, seen = new.values.copy(), np.zeros(len(new.y), bool)
    for observable in np.unique(new.observable[here]):
        own = np.flatnonzero(new.observable[here] == observable)
        own = own[converted(pair.take(own))]
        values[here[own]], seen[here[own]] = old.values[there[own]], scored[own]
    return values, seen


def _overlap(aligned: Alignment, blurred: bool) -> Overlap | None:
    """What one alignment shows, or None if it does not show the same table or the same rows."""
    new, old, keys = aligned.new, aligned.old, aligned.keys
    ours, theirs = _Side(keys[0], new.values), _Side(keys[1], old.values)
    table = _Agreement.of(ours, theirs)
    if not table.keys or (not blurred and _blurs(ours)):
        return None
    seen = np.zeros(new.scored.sum(), bool)
    if table.differ:
        values, changed = _undo_conversions(aligned)
        ours, seen = _Side(ours.key, values), changed[new.scored]
        table = table if (values == new.values).all() else _Agreement.of(ours, theirs)
    now, then = ours.take(new.scored), theirs.take(old.scored)
    same_table = table.beyond_chance or (aligned.complete and table.holds)
    own = _Agreement.of(now, then)
    same_rows = own.beyond_chance or (own.holds and same_table)
    if not (same_rows or same_table or seen.any()):
        return None
    seen |= _equal(now, then) & same_rows
    fitted = _equal(now, theirs.take(~old.scored)) & ~seen & (not table.differ)
    other_rows = old.cells[0, old.scored][~present(then.key, now.key)]
    same_unit = np.isin(new.cells[0, new.scored], other_rows) & ((0, 0) in aligned.pairs)
    n_converted = int((seen & (now.value != new.values[new.scored])).sum())
    return Overlap(seen, np.zeros_like(seen), same_unit, int(fitted.sum()), n_converted)


def seen_before(new: Rows, old: Rows) -> Overlap:
    """What ``old`` had of the rows that are scored in ``new``."""
    best: Overlap | None = None
    none = alike = np.zeros(new.scored.sum(), bool)
    for aligned in alignments(new, old):
        if aligned.complete and aligned.new is new:
            ours, theirs = aligned.keys
            alike = present(ours[new.scored], theirs[old.scored])
        found = _overlap(aligned, blurred=best is None)
        if found is not None and (best is None or found.seen.sum() > best.seen.sum()):
            best = found
            if best.seen.sum() + best.calibrated == len(none):
                break
    return replace(best or Overlap(_by_outcomes(new, old), none, none), alike=alike)
