"""Whether two columns of outcomes, row for row, are the same measurements in another form.

Correlation cannot tell: a precise repeat of an experiment follows the first one closely too. What
a repeat cannot do is agree to the last recorded digit, or put replicates in the same order.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import lgamma

import numpy as np

from heldout.digits import resolution

_SURPRISE = np.log(1e6)  # how unlikely the agreement must be in a repeat
_FEWEST = 6  # distinct values that a line or a rounding is judged on
_CORRECTED = 0.2  # the share of values that may be off the line

type Curve = Callable[[np.ndarray], np.ndarray]

_CURVES: tuple[Curve, ...] = (np.log, np.log1p, np.sqrt)
_SCALES: tuple[tuple[Curve, Curve], ...] = (
    (np.positive, np.positive),
    (np.log, np.log),
    *((curve, np.positive) for curve in _CURVES),
    *((np.positive, curve) for curve in _CURVES),
)


@dataclass(frozen=True)
class Paired:
    """One observable's outcomes in two tables."""

    old: np.ndarray
    new: np.ndarray
    scored: np.ndarray
    """In both looks."""
    columns: np.ndarray
    """The inputs that the rows are aligned on, as columns by rows. The first is the unit."""
    cell: np.ndarray
    """Equal for replicates: rows that share every input but the unit."""
    certain: np.ndarray
    """False where inputs do not tell rows apart, so that they were paired in order of size."""

    def take(self, rows: np.ndarray) -> "Paired":
        return Paired(**{name: values[..., rows] for name, values in vars(self).items()})


def _codes(*columns: np.ndarray) -> np.ndarray:
    """0, 1, ... for the distinct combinations, in ascending order."""
    order = np.lexsort(columns[::-1])
    changes = np.any([column[order][1:] != column[order][:-1] for column in columns], axis=0)
    codes = np.zeros(len(order), int)
    codes[order[1:]] = np.cumsum(changes)
    return codes


def _medians(values: np.ndarray, group: np.ndarray, size: int) -> np.ndarray:
    counts = np.bincount(group, minlength=size)
    ordered = np.append(values[np.lexsort((values, group))], np.nan)
    return np.where(counts > 0, ordered[np.cumsum(counts) - counts + counts // 2], np.nan)


def _on_lines(points: np.ndarray, group: np.ndarray) -> np.ndarray:
    """Which points lie on their group's line to within rounding, if that is beyond chance.

    ``points`` has the rows u, v, the step that each was rounded to, and how far the outcome moved
    between the tables, on v's scale.
    """
    _, first, back = np.unique(_codes(group, *points[:2]), return_index=True, return_inverse=True)
    (u, v, du, dv, moved), group = points[:, first], _codes(group[first])
    counts = np.bincount(group)
    size, half = len(counts), (counts[group] + 1) // 2

    def total(values: np.ndarray) -> np.ndarray:
        return np.bincount(group, values, size)[group]

    # Medians find the line despite corrected cells, and least squares then makes it precise.
    low = np.flatnonzero(np.arange(len(u)) + half < np.cumsum(counts)[group])
    slopes = (v[low + half[low]] - v[low]) / (u[low + half[low]] - u[low])
    slope = _medians(slopes, group[low], size)[group]
    gap = v - slope * u - _medians(v - slope * u, group, size)[group]
    allowed = 0.75 * np.hypot(dv, slope * du)
    near = np.abs(gap) <= 4 * np.maximum(allowed, _medians(np.abs(gap), group, size)[group])
    weight = np.where(near, allowed**-2.0, 0)
    x, y = (values - total(weight * values) / total(weight) for values in (u, v))
    on = np.abs(y - x * total(weight * x * y) / total(weight * x * x)) <= allowed
    on &= total(on) > 2  # any two points are on a line

    spare, telling = np.maximum(counts - 2, 0).sum(), on & (moved > 0)
    checks = np.maximum(np.bincount(group, telling) - 2, 0).sum()
    if checks < _FEWEST - 2 or (~on & (counts[group] > 2)).sum() > _CORRECTED * spare:
        return np.zeros(len(back), bool)
    # A repeat would miss the line by about as much as its outcomes moved, or as they vary.
    room = min(np.median((scale / allowed)[telling]) for scale in (moved, np.abs(y)))
    return on[back] & (checks * np.log(room) > _SURPRISE)


def _one_way(pair: Paired, group: np.ndarray) -> bool:
    """Whether the outcomes mostly keep or reverse their order. It spares fitting most lines."""
    order = np.lexsort((pair.new, pair.old, group))
    steps = np.diff(pair.new[order])[np.diff(group[order]) == 0]
    return bool(len(steps) and min((steps > 0).mean(), (steps < 0).mean()) <= _CORRECTED)


def _from_first(points: np.ndarray, unit: np.ndarray) -> np.ndarray:
    """`_on_lines` for changes within units, which shows a shift by unit with two rows in each."""
    first = np.unique(unit, return_index=True)[1][unit]
    later = first != np.arange(len(unit))
    on = np.zeros(len(unit), bool)
    if later.any():
        changes = points + np.array([[-1], [-1], [1], [1], [1]]) * points[:, first]
        on[later] = _on_lines(changes[:, later], np.zeros(later.sum(), int))
        on[first[on]] = True
    return on


def _by_formula(pair: Paired) -> Iterator[np.ndarray]:
    """Rows that are rounded, or on a line: overall, by unit, or by the levels of one input."""
    old, new, n = pair.old, pair.new, len(pair.old)
    if min(len(np.unique(old)), len(np.unique(new))) < _FEWEST:
        return
    groups = {g.tobytes(): g for g in map(_codes, (np.zeros(n), *pair.columns))}.values()
    if not (ordered := [group for group in groups if _one_way(pair, group)]):
        return
    # Single precision is the coarsest that arithmetic alone leaves a number.
    d_old, d_new = (np.maximum(resolution(y), 2e-7 * np.abs(y)) for y in (old, new))
    coarse = np.maximum(d_old, d_new)
    if np.median(coarse / np.minimum(d_old, d_new)) > 4:
        for shift in (0, 0.5, -0.5):  # rounded, rounded up, cut off
            close = np.abs(new - old - shift * coarse) <= 0.5001 * coarse
            yield close & (close[new != old].mean() >= 0.95)
    elif np.allclose(new, old, rtol=2e-7, atol=0):
        yield np.ones(n, bool)
    unit = _codes(pair.columns[0])
    for f, g in _SCALES:
        du, dv = f(old + d_old) - f(old), g(new + d_new) - g(new)
        points = np.array([f(old), g(new), du, dv, np.abs(new - old) * dv / d_new])
        if (finite := np.isfinite(points).all(axis=0)).mean() < 1 - _CORRECTED:
            continue
        for group in ordered:
            on = np.zeros(n, bool)
            on[finite] = _on_lines(points[:, finite], group[finite])
            yield on
            if f is g and unit.any() and np.array_equal(group, unit):
                on = np.zeros(n, bool)
                on[finite] = _from_first(points[:, finite], _codes(unit[finite]))
                yield on


def _longest_rise(values: list[float]) -> list[int]:
    """The positions of a longest subsequence that never falls."""
    tops: list[float] = []
    lengths = []
    for value in values:
        lengths.append(place := bisect_right(tops, value))
        tops[place : place + 1] = [value]
    kept: list[int] = []
    for position in reversed(range(len(values))):
        if lengths[position] == len(tops) - 1 - len(kept):
            kept.append(position)
    return kept


def _log_factorials(*columns: np.ndarray) -> float:
    counts = np.bincount(_codes(*columns))
    return sum(lgamma(count + 1) for count in counts[counts > 1].tolist())


def _by_rank(pair: Paired) -> np.ndarray:
    """Scored rows that keep or reverse their order, as under any monotone change."""
    rows, found = np.flatnonzero(pair.scored & pair.certain), np.zeros(len(pair.old), bool)
    for sign in (1, -1) if len(rows) else ():
        order = rows[np.lexsort((sign * pair.new[rows], pair.old[rows]))]
        kept = order[_longest_rise((sign * pair.new[order]).tolist())]
        corrected, changed = len(rows) - len(kept), kept[pair.old[kept] != pair.new[kept]]
        if corrected > max(1, 0.02 * len(rows)) or 2 * len(changed) < len(kept):
            continue
        # The design orders the cells in a repeat too. Within one, any order is as likely as any
        # other, which gives the chance of this table of ranks.
        cell, old, new = pair.cell[changed], pair.old[changed], pair.new[changed]
        surprise = _log_factorials(cell) + _log_factorials(cell, old, new)
        surprise -= _log_factorials(cell, old) + _log_factorials(cell, new)
        if surprise > _SURPRISE + 2 * corrected * np.log(len(rows)):
            found[kept] = True
    return found


def converted(pair: Paired) -> np.ndarray:
    """Which rows hold the old measurement in a new form."""
    found = np.zeros(len(pair.old), bool)
    if (pair.old == pair.new).all():
        return found
    # Calibration helps to show the formula, unless it was changed in some other way.
    pools = [np.arange(len(found))] + [np.flatnonzero(pair.scored)] * (not pair.scored.all())
    with np.errstate(all="ignore"):
        for rows in pools:
            part = pair.take(rows)
            for on in _by_formula(part) if (part.old != part.new).any() else ():
                # A holdout that was measured again may meet the line here and there.
                fresh = part.scored & (part.old != part.new)
                if on.any() and 3 * on[fresh].sum() >= 2 * fresh.sum():
                    found[rows[on]] = True
                    if on[part.scored].all():
                        return found
    return found | _by_rank(pair)
