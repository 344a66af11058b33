"""What differs between calibration and a holdout, and whether its label says so truly."""

from collections import Counter
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from heldout.errors import DataError
from heldout.study import axes, query
from heldout.study.balance import balance
from heldout.study.challenge_text import Caveats, scope, sentences
from heldout.study.facts import Challenge, Change, Covered
from heldout.study.holdout import Holdout
from heldout.study.parts import StudyParts
from heldout.tables import rows
from heldout.tables.columns import (
    in_natural_order,
    is_numeric,
    label,
    labels,
    listing,
    numbers,
    plain,
)
from heldout.tables.standard import DATES

_DOSE_ITEMS = ("amt", "rate", "dur", "ii", "addl", "ss", "adm")
_BOOKKEEPING = ("evid", "mdv", "id", "addl", "ii")
_ORDERED = ("interpolation", "dose_extrapolation", "time_extrapolation")
_NOTABLE = 0.15  # fewer rows than this fall outside the calibrated range by chance
_SCHEDULE = "dosing times"


class _Compared(NamedTuple):
    values: Covered
    change: str | None  # None unless the holdout breaks new ground
    constant: bool


def _sides(study: StudyParts, held: np.ndarray, column: str) -> tuple[np.ndarray, np.ndarray]:
    """The calibration and held-out rows on which a column means something."""
    kinds, dosing = study.table.kinds, column in axes.standard_columns(study, *_DOSE_ITEMS)
    doses = kinds == rows.DOSE
    if not dosing and study.roles.by_column.get(column) == "dose":
        dosing = not rows.recorded_on(study.inputs[column], kinds)[~doses].any()
    if dosing and doses.any():
        return study.calibration & doses, held & doses
    return study.fitted, held & study.measurement


def _span(values: np.ndarray) -> str:
    if not values.size:
        return "empty"
    low, high = f"{values.min():.6g}", f"{values.max():.6g}"
    return low if low == high else f"{low} to {high}"


def _compare(study: StudyParts, held: np.ndarray, column: str, named: bool) -> _Compared | None:
    """One input on the two sides."""
    seen, new = (plain(study.inputs[column])[side].dropna() for side in _sides(study, held, column))
    if new.empty:
        return None
    units = study.inputs[study.unit].cat.codes
    if is_numeric(new) and not seen.empty:
        old, values = numbers(seen), numbers(new)
        outside = (values < old.min()) | (values > old.max())
        fresh = ~np.isin(values, old)
        # A set level is shared by units; a trait, such as weight, is new in every unit.
        level = named or pd.Series(units[seen.index]).groupby(old).nunique().mean() >= 2
        change = None
        if outside.all():
            change = "beyond the calibrated range"
        elif outside.any() and (named or (level and outside.mean() >= _NOTABLE)):
            change = "partly beyond the calibrated range"
        elif level and fresh.all():
            change = "new values inside the calibrated range"
        texts = _span(old), _span(values)
        same = old.min() == old.max() == values.min() == values.max()
    else:
        own = seen.nunique() >= max(units[seen.index].nunique(), 3)
        if own and not named and column != study.context:
            return None  # a name for each unit or sample
        before, after = (sorted(set(labels(side).tolist())) for side in (seen, new))
        unseen = sorted(set(after) - set(before))
        change = ("new values" if unseen == after else "some new values") if unseen else None
        texts = listing(in_natural_order(before), 8) or "none", listing(in_natural_order(after), 8)
        same = len(before) == 1 and before == after
    return _Compared(Covered(column=column, calibration=texts[0], held_out=texts[1]), change, same)


def _schedules(study: StudyParts, mask: np.ndarray) -> Counter[tuple[float, ...]]:
    """How many of these rows' units have each set of dosing times."""
    time, addl, ii = study.time, study.columns.get("addl"), study.columns.get("ii")
    doses = mask & (study.table.kinds == rows.DOSE)
    if time is None or not doses.any():
        return Counter()
    items = np.zeros((doses.sum(), 3))
    for place, name in enumerate((time, addl, ii)):
        if name:
            items[:, place] = np.nan_to_num(numbers(study.inputs[name][doses]), posinf=0, neginf=0)
    records: dict[int, list[tuple[float, ...]]] = {}
    for unit, record in zip(study.unit_codes[doses].tolist(), items.tolist(), strict=True):
        records.setdefault(unit, []).append(tuple(record))
    found: Counter[tuple[float, ...]] = Counter()
    for own, count in Counter(map(tuple, records.values())).items():
        times = [t + step * np.arange(1 + min(max(more, 0), 1000)) for t, more, step in own]
        found[tuple(np.unique(np.concatenate(times).round(6)).tolist())] += count
    return found


def _usual_schedule(counts: Counter[tuple[float, ...]]) -> str:
    usual = max(sorted(counts), key=counts.__getitem__)
    share = f" ({counts[usual]} of {counts.total()} dosed units)" * (len(counts) > 1)
    return listing((f"{t:g}" for t in usual), 12) + share


def _schedule_change(study: StudyParts, held: np.ndarray) -> list[Change]:
    before, after = _schedules(study, study.calibration), _schedules(study, held)
    n_units = study.inputs[study.unit][study.calibration].nunique()
    if not before or not after or before & after or len(before) > max(n_units / 2, 1):
        return []  # the last is a study that records each unit's own actual times
    old, new = map(_usual_schedule, (before, after))
    return [
        Change(column=_SCHEDULE, calibration=old, held_out=new, change="a new schedule", also=[])
    ]


def _proportional(x: np.ndarray, y: np.ndarray) -> bool:
    if not (x.any() and y.any()):
        return False
    top = np.argmax(np.abs(y))
    return np.allclose(x * y[top], y * x[top], rtol=1e-3, atol=0)


def _follows_amount(study: StudyParts, column: str, amount: str) -> bool:
    """Whether the column is RATE, and says no more than the amounts: all infusions last as long."""
    if column != study.columns.get("rate"):
        return False
    doses = study.inputs[study.table.kinds == rows.DOSE]
    return _proportional(*(np.nan_to_num(numbers(doses[name])) for name in (column, amount)))


def _restates(study: StudyParts, holdout: Holdout, column: str, other: str) -> bool:
    """Whether ``column`` is ``other`` again: its label, a multiple of it, or the dose as given."""
    if _SCHEDULE in (column, other):
        return False
    if column == study.context:
        return True
    chooses = other == holdout.along and column in query.columns_in(holdout)
    if chooses and axes.is_code(study.table, column, other):
        return True
    amount = study.columns.get("amt")
    if amount is not None:
        column, other = (
            amount if _follows_amount(study, c, amount) else c for c in (column, other)
        )
    if amount in (column, other):
        level = other if column == amount else column
        along_dose = level == holdout.along and holdout.challenge == "dose_extrapolation"
        if column == other or along_dose or study.roles.by_column.get(level) == "dose":
            return True
    pairs = pd.DataFrame({name: axes.on_every_row(study, name) for name in (column, other)})
    pairs = pairs[study.measurement].dropna().drop_duplicates()
    a, b = plain(pairs[column]), plain(pairs[other])
    if is_numeric(a) and is_numeric(b):
        return len(pairs) > 2 and _proportional(numbers(a), numbers(b))
    text, number = (a, b) if is_numeric(b) else (b, a)
    spelt = [label(n) in str(t) for t, n in zip(text, number, strict=True)]
    return len(pairs) == a.nunique() == b.nunique() and 2 * sum(spelt) > len(spelt)


def _outside(study: StudyParts, held: np.ndarray, column: str, by: np.ndarray | None) -> np.ndarray:
    """Whether each held-out value lies beyond calibration's range, overall or within ``by``."""
    values = pd.Series(numbers(study.inputs[column]))
    seen, new = _sides(study, held, column)
    ranges = values.where(seen).groupby(np.zeros(len(values)) if by is None else by)
    beyond = (values < ranges.transform("min")) | (values > ranges.transform("max"))
    return beyond[new & values.notna()].to_numpy()


def _check_range(study: StudyParts, holdout: Holdout, held: np.ndarray) -> Caveats:
    """Refuse an extrapolation that stays inside the calibrated range, and the reverse."""
    where = [c for c in query.columns_in(holdout) if is_numeric(study.inputs[c])]
    other = [c for c in where if axes.off_axis(study.table, holdout, c) and c != holdout.along]
    columns = [holdout.along] if holdout.along else [c for c in where if c not in other]
    columns = [c for c in columns if not np.logical_and(*_sides(study, held, c)).any()]
    beyond = {c: o for c in columns if (o := _outside(study, held, c, None)).size}
    if not beyond:
        return Caveats(unchecked=True)
    column = next(iter(beyond))
    values = study.inputs[column]
    old, new = (_span(numbers(values[side].dropna())) for side in _sides(study, held, column))
    ranges = f"{column} is {new} there and {old} in calibration"
    start = f'The holdout "{holdout.name}" is labelled {holdout.challenge}, but {ranges}'
    if holdout.challenge == "interpolation":
        if all(each.any() for each in beyond.values()):
            raise DataError(
                f"{start}, so it leaves the calibrated range.\nCall it dose_extrapolation or "
                "time_extrapolation, or name the column that it does run along with along=."
            )
        return Caveats()
    if any(each.any() for each in beyond.values()):
        return Caveats(share_inside=1 - max(each.mean() for each in beyond.values()))
    narrower = {"observable": study.observables}
    if holdout.same_units:
        narrower["unit"] = study.unit_codes
    for word, by in narrower.items():
        if any(_outside(study, held, c, by).any() for c in beyond):
            return Caveats(only_within=(word, ranges))
    further = [c for c in other if _outside(study, held, c, None).any()]
    better = f"{study.roles.by_column[further[0]]}_extrapolation" if further else "interpolation"
    raise DataError(
        f"{start}, so it stays inside the calibrated range.\nCall it {better}, or name the "
        "column that it does run along with along=."
    )


def _check_novelty(
    study: StudyParts, holdout: Holdout, held: np.ndarray, columns: list[str]
) -> None:
    """Refuse a new perturbation or context if every held-out row's inputs occur in calibration."""
    # A named unit may itself be the condition; a numbered one, or one with a context, is not.
    numbered = is_numeric(plain(study.inputs[study.unit])) and study.context is None
    if not columns or not (numbered or study.context not in (None, study.unit)):
        return
    by_unit = study.inputs[columns][study.measurement].groupby(study.unit_codes[study.measurement])
    if study.context is None and (by_unit.nunique() > 1).any().all():
        return  # nothing but the unit could tell conditions apart
    keys = pd.util.hash_pandas_object(study.inputs[columns], index=False).to_numpy()
    if np.isin(keys[held], keys[study.calibration]).all() and not holdout.same_units:
        raise DataError(
            f'The holdout "{holdout.name}" is labelled {holdout.challenge}, but every one of its '
            f"rows has inputs ({listing(columns)}) that calibration has too.\n"
            "Call it new_individuals, or add the column that says what is new."
        )


def _check_individuals(study: StudyParts, holdout: Holdout, held: np.ndarray) -> Caveats:
    """Refuse new individuals that are all known, unless they are known only from a first look."""
    seen, new = study.fitted, held & study.measurement
    levels = (study.inputs[name] for name in (study.unit, *study.groups))
    if not all(level[new].isin(level[seen]).all() for level in levels):
        return Caveats()
    units = study.inputs[study.unit]
    own = seen & units.isin(units[new]).to_numpy()
    baselines = not pd.DataFrame({"unit": units, "of": study.observables})[own].duplicated().any()
    if baselines or (seen & ~own).any():
        return Caveats(known_outcomes=int(own.sum()))
    raise DataError(
        f'The holdout "{holdout.name}" is labelled new_individuals, but it has the very units that '
        "calibration has.\nHold out whole units, or label it for what is new about these rows, "
        "such as time_extrapolation or new_context."
    )


def _shared_units(study: StudyParts, name: str) -> dict[str, int]:
    """How many of the holdout's units each other holdout has too."""
    units = study.unit_codes
    own = {other: units[mask & study.measurement] for other, mask in study.held_out.items()}
    return {other: len(np.intersect1d(own[name], own[other])) for other in own if other != name}


def described(study: StudyParts) -> StudyParts:
    """The study with each holdout's challenge worked out from its inputs."""
    challenges = {holdout.name: _describe(study, holdout) for holdout in study.holdouts}
    return replace(study, partition=replace(study.partition, challenges=challenges))


def _describe(study: StudyParts, holdout: Holdout) -> Challenge:
    """What the holdout asks of a mechanism, as JSON data. Held-out outcomes play no part."""
    held = study.held_out[holdout.name]
    named = [c for c in (holdout.along, *query.columns_in(holdout)) if c and c != study.unit]
    skipped = {study.unit, *study.groups, *study.outcome_copies, *study.table.limit_columns}
    skipped.update(c for noise in study.noise.values() for c in noise.columns.values())
    if study.table.origins is not None:  # the date is then part of the time
        skipped.update(axes.standard_columns(study, *DATES))
    skipped.update(axes.standard_columns(study, *_BOOKKEEPING), ("C", "c"))  # C marks comments
    others = [c for c in study.inputs if c not in skipped]
    others.sort(key=lambda c: c == study.context)
    columns = list(dict.fromkeys([*named, *others]))
    caveats = Caveats(external=not study.fitted.any())
    if caveats.external:  # there is nothing to set the inputs against
        columns = []
    elif holdout.challenge in _ORDERED:
        caveats = _check_range(study, holdout, held)
    elif holdout.challenge == "new_individuals":
        caveats = _check_individuals(study, holdout, held)
    else:
        items = axes.standard_columns(study, "addl", "ii")
        _check_novelty(study, holdout, held, list(dict.fromkeys([*columns, *items])))
    compared = {c: own for c in columns if (own := _compare(study, held, c, c in named))}
    entries: list[Change] = []
    if holdout.fraction is None:  # a random one changes nothing on purpose; see its balance
        entries += [
            {**c.values, "change": c.change, "also": []} for c in compared.values() if c.change
        ]
        entries += _schedule_change(study, held)
    changed: list[Change] = []
    for entry in entries:
        same = (c for c in changed[:20] if _restates(study, holdout, entry["column"], c["column"]))
        if (first := next(same, None)) is not None:
            first["also"].append(entry["column"])
        else:
            changed.append(entry)
    constant = {name: c.values["held_out"] for name, c in compared.items() if c.constant}
    new = np.unique(study.unit_codes[held & study.measurement])
    earlier = study.challenges.get(holdout.name)
    relatedness = earlier["relatedness"] if earlier else None
    if study.relatedness and not caveats.external:
        relatedness = study.relatedness.across(study, holdout.name)
    scores_genotypes = any("weight_share" in own for own in study.frozen_transforms)
    along = compared[holdout.along].values if holdout.along in compared else None
    found: Challenge = {
        "challenge": holdout.challenge,
        "rule": holdout.describe(),
        "random": holdout.fraction is not None,
        "along": holdout.along,
        "range": along and {"calibration": along["calibration"], "held_out": along["held_out"]},
        "n_units": len(new),
        "n_units_in_calibration": int(np.isin(new, study.unit_codes[study.fitted]).sum()),
        "n_contexts": len(np.unique(study.contexts[held & study.measurement])),
        "n_rows": int((held & study.measurement).sum()),
        "changed": changed,
        "several": len(changed) > 1,
        "constant": [{"column": name, "value": value} for name, value in constant.items()],
        "covered": [c.values for c in compared.values() if not (c.change or c.constant)],
        "balance": balance(study, held, [c for c in columns if c not in constant]),
        "relatedness": relatedness,
        "scope": scope(holdout, changed, caveats, relatedness is not None or scores_genotypes),
        "summary": [],
    }
    if holdout.given:
        given = study.given[holdout.name] & ~np.isnan(study.y)
        units = study.unit_codes[given]
        found["given"] = {
            "rule": holdout.given,
            "n_rows": int(np.isin(units, new).sum()),
            "n_units": len(np.intersect1d(units, new)),
            "n_wholly_given": len(np.setdiff1d(units, new)),
        }
    found["summary"] = sentences(found, caveats, _shared_units(study, holdout.name))
    return found
