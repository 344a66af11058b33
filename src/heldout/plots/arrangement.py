"""Read from a study what belongs on each axis and in each panel."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import ticker
from matplotlib.axes import Axes

from heldout import views
from heldout.checks.levels import AFTER_DOSE, after_dose
from heldout.checks.wild import is_multiplicative as is_multiplicative
from heldout.errors import DataError
from heldout.plots import style
from heldout.stages import Assessment, Plan
from heldout.study import Study
from heldout.study.deferred import require_cells
from heldout.tables.columns import (
    in_natural_order,
    is_numeric,
    labels,
    listing,
    numbers,
    plain,
    suggest,
)


def choose(kind: str, given: Any, known: Iterable[str]) -> str:
    """``given`` if it is known, or the only one there is."""
    names = list(known)
    if given is None and len(names) == 1:
        return names[0]
    if str(given) in names and given is not None:
        return str(given)
    problem = f"There is no {kind} {given!r}{suggest(given, names)}"
    raise DataError(
        f"{f'There are {len(names)} {kind}s' if given is None else problem}.\n"
        f"Choose the {kind} from {listing(map(repr, names), 20)}."
    )


def column_label(column: str, plan: Plan) -> str:
    unit = plan.column_unit(column)
    return f"{column} ({unit})" if unit else column


def outcome_label(study: Study, observable: str, plan: Plan | None = None) -> str:
    unit = study.measured_in.get(observable) or (plan and plan.outcome_unit(observable))
    name = observable if study.observable else study.outcome
    return f"{name} ({unit})" if unit else name


def _numeric(study: Study, rows: np.ndarray) -> list[str]:
    """The numeric inputs that vary over these rows."""
    hidden = {*study.groups, *study.outcome_copies, study.observable}
    if study.withheld:
        hidden.update(study.deferred_columns)
    return [
        name
        for name in study.inputs
        if name not in hidden
        and is_numeric(column := plain(study.inputs[name]))
        and column[rows].nunique() > 1
    ]


def time_column(study: Study, rows: np.ndarray) -> str | None:
    """The column of a time extrapolation, else the study's time, if it varies over these rows."""
    numeric = _numeric(study, rows)
    declared = [h.along for h in study.holdouts if h.challenge == "time_extrapolation"]
    return next((n for n in [*declared, *study.roles.columns("time")] if n in numeric), None)


def is_time(study: Study, name: str, rows: np.ndarray) -> bool:
    """Whether a column is a time, which never gets a log axis."""
    return name in (AFTER_DOSE, time_column(study, rows))


def along_column(study: Study, rows: np.ndarray) -> str | None:
    """The dose or other input that the holdouts run along, if that is not the time."""
    numeric, time = _numeric(study, rows), time_column(study, rows)
    declared = [h.along for h in study.holdouts]
    named = study.roles.columns("dose")
    return next((name for name in [*declared, *named] if name in numeric and name != time), None)


def course_column(study: Study, rows: np.ndarray) -> str | None:
    """What to draw curves against: the time, the dose, or the one input that units repeat over."""
    if found := time_column(study, rows):
        return found
    units = [study.inputs[study.unit].cat.codes[rows], study.observables[rows]]
    within = study.inputs.loc[rows, _numeric(study, rows)].groupby(units)
    distinct = within.nunique()
    # A covariate, such as a cage's size, also varies within a family, but it repeats.
    steps = distinct.columns[(distinct.sum() >= 0.8 * rows.sum()) & (distinct.max() > 1)]
    return str(steps[0]) if len(steps) == 1 else along_column(study, rows)


def condition_column(study: Study, rows: np.ndarray) -> str | None:
    """With no time or dose: the labels of the conditions, if an axis can hold them."""
    changed = [c["column"] for found in study.challenges.values() for c in found["changed"]]
    candidates = [name for name in (study.context, *changed, study.unit) if name in study.inputs]
    return next((name for name in candidates if 1 < study.inputs[name][rows].nunique() <= 24), None)


def defining_columns(study: Study, holdouts: Iterable[str]) -> list[str]:
    """The input that sets each of these holdouts apart from calibration."""
    changes = (views.main_change(study, name) for name in holdouts)
    return [c["column"] for c in changes if c and c["column"] in study.inputs]


def _conditions(study: Study, rows: np.ndarray, others: Iterable[str]) -> np.ndarray:
    """A code for each of these rows' mixes of context, dose and other inputs."""
    names = [study.observable, study.context, *study.roles.columns("dose"), *others]
    keys = study.inputs.loc[rows, [name for name in dict.fromkeys(names) if name in study.inputs]]
    if keys.empty:
        return np.zeros(len(keys), int)
    return pd.util.hash_pandas_object(keys, index=False).to_numpy()


def has_no_course(study: Study, rows: np.ndarray) -> bool:
    """Whether the time only says when each condition's one value, such as an AUC, was taken."""
    time = time_column(study, rows) or study.time
    defining = defining_columns(study, study.held_out)
    if time is None or time in defining or study.inputs[study.unit][rows].duplicated().any():
        return False
    # Individuals with a sample each make a course together, whatever their covariates.
    conditions = _conditions(study, rows, defining if study.table.n else [])
    return bool(study.inputs[time][rows].groupby(conditions).nunique().max() <= 1)


def covariate_column(study: Study, rows: np.ndarray, holdouts: Iterable[str]) -> str | None:
    """The holdouts' own input, or the dose, if it varies and keeps the conditions apart."""
    defining, numeric = defining_columns(study, holdouts), _numeric(study, rows)
    conditions = pd.Series(_conditions(study, rows, defining if study.table.n else []))
    for name in (*defining, along_column(study, rows)):
        if name in numeric and not is_time(study, name, rows):
            values = pd.Series(numbers(study.inputs[name])[rows])
            apart = conditions.groupby(values).nunique().max() == 1
            contexts = values.groupby(study.contexts[rows]).nunique()
            if values.notna().all() and (apart or (study.context and contexts.max() > 1)):
                return name
    return None


def holdout_course(study: Study, rows: np.ndarray, holdout: str) -> str | None:
    """`course_column` for all of a holdout's observables, unless none of them has a course."""
    each = [study.measurement & (study.observables == n) for n in set(study.observables[rows])]
    if all(has_no_course(study, own) for own in each):
        own = rows & (study.observables == study.observables[rows][0])
        return covariate_column(study, own, [holdout]) or along_column(study, rows)
    return course_column(study, rows)


def column(study: Study, name: str) -> pd.Series:
    name = choose("column", name, dict.fromkeys([*map(str, study.inputs), AFTER_DOSE]))
    if name not in study.inputs:
        return pd.Series(after_dose(study), study.inputs.index)
    require_cells(study, name)
    return plain(study.inputs[name])


@dataclass(frozen=True)
class Axis:
    """An input as positions. Infinity, a steady state, stands just past the last time."""

    positions: np.ndarray
    limits: tuple[float, float]
    log: bool
    steady: float | None
    levels: list[str] | None = None

    @classmethod
    def of_labels(cls, values: pd.Series, *groups: np.ndarray) -> "Axis":
        """Each label has a place, in the first of these groups of rows that has it."""
        names = labels(values)
        each = (name for rows in groups for name in in_natural_order(pd.unique(names[rows])))
        levels = pd.Index(dict.fromkeys(each).keys())
        positions = levels.get_indexer(pd.Index(names)).astype(float)
        return cls(positions, (0, 1), False, None, list(levels))

    @classmethod
    def of(cls, values: pd.Series, rows: np.ndarray, may_be_log: bool) -> "Axis":
        x = numbers(values)
        finite = np.unique(x[rows][np.isfinite(x[rows])])
        low, high = (finite[0], finite[-1]) if finite.size else (0.0, 0.0)
        steady = high + 0.25 * ((high - low) or 1) if np.isposinf(x[rows]).any() else None
        log = bool(may_be_log and steady is None and low > 0 and high > 50 * low)
        x = x if steady is None else np.where(np.isposinf(x), steady, x)
        return cls(x, style.data_range(x[rows], x[:0], log), log, steady)

    def scattered(self, x: np.ndarray) -> np.ndarray:
        """Points under one label are spread sideways, so that they can be counted."""
        if self.levels is None or len(np.unique(x)) == len(x):
            return x
        return x + np.random.default_rng(0).uniform(-0.2, 0.2, len(x))

    def apply(self, ax: Axes) -> None:
        if self.levels is not None:
            style.category_axis(ax, "x", self.levels, 16)
            return
        style.set_range(ax, "x", self.limits, self.log)
        if self.steady is not None:
            low, high = self.limits
            ticks = ticker.MaxNLocator(3, steps=[1, 2, 5, 10]).tick_values(low, high)
            ticks = [t for t in ticks if low <= t <= self.steady - 0.15 * (high - low)]
            ax.set_xticks([*ticks, self.steady], [*map(style.tick, ticks), "steady\nstate"])


def bins(x: np.ndarray, most: int) -> list[np.ndarray]:
    """Positions grouped by value of ``x``, or into about ``most`` groups of similar size."""
    values, codes, sizes = np.unique(x, return_inverse=True, return_counts=True)
    if len(values) > most:
        codes = ((np.cumsum(sizes) - sizes / 2) * most // len(x)).astype(int)[codes]
    order = np.argsort(codes, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(codes[order])) + 1) if len(x) else []


def evenly[T](items: list[T], most: int) -> list[T]:
    """At most ``most`` items, spread from the first to the last."""
    if len(items) <= most:
        return items
    return [items[i] for i in np.linspace(0, len(items) - 1, most).round().astype(int)]


def require_rows(rows: Any, what: str) -> None:
    if not np.any(rows):
        raise DataError(f"There is nothing to draw for {what}.\nChoose another, or another figure.")


def holdout(result: Assessment, name: str | None) -> str:
    return choose("scored holdout", name, views.scored_holdouts(result))


def of_holdout(result: Assessment, table: str, name: str | None) -> pd.DataFrame:
    """The rows of one of the result's tables for a holdout that was scored."""
    own = views.rows_for(result, table, holdout(result, name))
    require_rows(len(own), f"the table {table!r} in the holdout {holdout(result, name)!r}")
    return own
