"""A study: the table, the split and the declarations, read and checked at once."""

import copy
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from heldout.errors import DataError, LeakageError
from heldout.study import matching, outcomes, query, rows, storage
from heldout.study.columns import (
    as_levels,
    is_numeric,
    label,
    labels,
    listing,
    name_rows,
    plain,
    require,
)
from heldout.study.holdout import Holdout
from heldout.study.noise import Noise
from heldout.study.reader import read_table
from heldout.study.split import split_rows
from heldout.study.transforms import Transform

Table = str | os.PathLike[str] | pd.DataFrame


def _several(given: Any, kind: type) -> tuple[Any, ...]:
    return (given,) if isinstance(given, kind) else tuple(given or ())


def _frozen(values: np.ndarray) -> np.ndarray:
    values = np.array(values)
    values.flags.writeable = False
    return values


class Study:
    """A table of measurements, its split into calibration and holdouts, and the noise."""

    holdouts: tuple[Holdout, ...]
    challenges: dict[str, dict[str, Any]]
    frozen_transforms: tuple[dict[str, Any], ...]
    design: pd.DataFrame

    def __init__(
        self,
        data: Table,
        outcome: str,
        unit: str,
        noise: Noise | Mapping[Any, Noise],
        holdout: Holdout | Iterable[Holdout],
        observable: str | None = None,
        censoring: str | None = None,
        groups: str | Iterable[str] = (),
        *,
        context: str | None = None,
        limit: float | str | Mapping[Any, float | str] | None = None,
        transforms: Transform | Iterable[Transform] = (),
        measured_in: str | Mapping[Any, str] | None = None,
        question: str | None = None,
        target: str | None = None,
        population: str | None = None,
        context_of_use: str | None = None,
        primary: str = "log_score",
        threshold: float = 0.5,
        criteria: str | Iterable[str] = (),
    ) -> None:
        self.outcome, self.unit, self.observable = outcome, unit, observable
        self.censoring, self.context = censoring, context
        self.groups: tuple[str, ...] = _several(groups, str)
        self.question, self.target = question, target
        self.population, self.context_of_use = population, context_of_use
        self.primary, self.threshold = primary, float(threshold)
        self.criteria: tuple[str, ...] = _several(criteria, str)
        self._transforms: tuple[Transform, ...] | None = _several(transforms, Transform)
        self.outcome_copies: tuple[str, ...] = ()
        self.notes: tuple[str, ...] = ()
        self.assay: dict[str, Any] = {}
        self.conversions: dict[str, Any] = {}
        self.blind = False
        holdouts = _several(holdout, Holdout)
        table = data.reset_index(drop=True) if isinstance(data, pd.DataFrame) else read_table(data)
        named = {
            "outcome": outcome,
            "unit": unit,
            "observable": observable,
            "censoring": censoring,
            "context": context,
        }
        wanted = [(name, role) for role, name in named.items() if name is not None]
        wanted += [(name, "groups") for name in self.groups]
        wanted += [(name, "where") for h in holdouts for name in query.columns_in(h)]
        table = require(table, wanted)
        self.inputs = table.drop(columns=[c for c in (outcome, censoring) if c]).copy()
        for name in (unit, *self.groups):
            self.inputs[name] = as_levels(self.inputs[name])
        self._set_rows(rows.classify(self.inputs, observable))
        self.noise = self._noise_by_observable(noise)
        each = (
            measured_in
            if isinstance(measured_in, Mapping)
            else dict.fromkeys(self.noise, measured_in)
        )
        self.measured_in = dict.fromkeys(self.noise) | outcomes.by_observable(
            self, each, "measured_in"
        )
        self._declared_limit = outcomes.declared_limits(self, limit)
        self._set_outcomes(*outcomes.read_outcomes(self, table, self._kinds, self._declared_limit))
        outcomes.check_noise(self, self.noise)
        self._split(holdouts)

    def _set_rows(self, kinds: np.ndarray) -> None:
        self._kinds = _frozen(kinds)
        self.measurement = _frozen(kinds == "")
        if self.observable is None:
            self.observables = _frozen(np.full(len(kinds), self.outcome))
        else:
            found = labels(self.inputs[self.observable])
            self.observables = _frozen(np.where(np.isin(found, found[self.measurement]), found, ""))

    def _set_outcomes(self, y: np.ndarray, censored: np.ndarray) -> None:
        self.y = _frozen(np.where(self.measurement, y, np.nan))
        self.censored = _frozen(np.where(np.isnan(self.y), 0, censored).astype(np.int8))
        self.limit = _frozen(np.where(self.censored == 1, self.y, self._declared_limit))
        absent = (
            np.where(self.calibration, rows.MISSING, rows.WITHHELD) if self.blind else rows.MISSING
        )
        self.exclusions = _frozen(
            np.where(self.measurement & np.isnan(self.y), absent, self._kinds)
        )

    def _set_masks(self, calibration: np.ndarray, held_out: dict[str, np.ndarray]) -> None:
        self.calibration = _frozen(calibration)
        self.held_out = {name: _frozen(mask) for name, mask in held_out.items()}
        if self.context is not None:
            self.contexts = _frozen(labels(self.inputs[self.context]))
        else:
            parts = [calibration, *held_out.values()]
            self.contexts = _frozen(np.select(parts, ["calibration", *held_out], ""))

    def _split(self, holdouts: Sequence[Holdout]) -> None:
        resolved = []
        for holdout in holdouts:
            read = query.columns_in(holdout)
            if leaked := [c for c in read if c in (self.outcome, self.censoring)]:
                raise LeakageError(
                    f'The holdout "{holdout.name}" is chosen by {leaked[0]!r}.\nChoose by inputs.'
                )
            numeric = [c for c in read if is_numeric(self.inputs[c])]
            along = holdout.along or (numeric[0] if len(numeric) == 1 else None)
            resolved.append(replace(holdout, along=along))
        self.holdouts = tuple(resolved)
        self._set_masks(*split_rows(self, self.holdouts, self._kinds))
        design, frozen = self.inputs.copy(), []
        for transform in self._transforms or ():
            design, learnt = transform.apply(
                design, self.calibration & self.measurement, self._kinds != rows.COMMENT
            )
            frozen.append(learnt)
        self.design, self.frozen_transforms = design, tuple(frozen)
        self.challenges = {}

    def _noise_by_observable(self, noise: Noise | Mapping[Any, Noise]) -> dict[str, Noise]:
        present = sorted(set(self.observables[self.measurement].tolist()))
        if isinstance(noise, Noise):
            return dict.fromkeys(present, noise)
        given = {label(key): value for key, value in noise.items()}
        if lacking := [name for name in present if name not in given]:
            raise DataError(f"There is no noise for {listing(lacking)}.\nAdd it to the dict.")
        return {name: given[name] for name in present}

    def resolve_noise(self, noise: Noise | Mapping[Any, Noise]) -> dict[str, Noise]:
        """Check another noise declaration against the table, and key it by observable."""
        resolved = self._noise_by_observable(noise)
        outcomes.check_noise(self, resolved)
        return resolved

    def design_for(self, rows: Sequence[int] | np.ndarray) -> pd.DataFrame:
        """A fresh copy of the design at these positions, with only their units and groups."""
        positions = np.asarray(rows)
        positions = np.flatnonzero(positions) if positions.dtype == bool else positions.astype(int)
        part = self.design.take(positions).copy()
        part.index = pd.RangeIndex(len(part))
        for name in (self.unit, *self.groups):
            levels = part[name].array
            kept = np.unique(levels.codes[levels.codes >= 0])
            codes = np.where(levels.codes < 0, -1, np.searchsorted(kept, levels.codes))
            part[name] = pd.Categorical.from_codes(codes, levels.categories.take(kept))
        return part

    def split(self, holdouts: Holdout | Iterable[Holdout]) -> "Study":
        """The same table and declarations under another split, with transforms learnt again."""
        study = copy.copy(self)
        study._split(_several(holdouts, Holdout))
        return study

    def with_outcomes(self, y: np.ndarray, censored: np.ndarray | None = None) -> "Study":
        """The same frozen study with other outcomes, one per row, such as simulated ones."""
        study = copy.copy(self)
        study.blind = False
        study._set_outcomes(
            np.asarray(y, dtype=float), np.zeros(len(y)) if censored is None else censored
        )
        return study

    def blinded(self) -> "Study":
        """The same frozen study with nothing in it about the held-out outcomes."""
        study = copy.copy(self)
        study.blind = True
        study._set_outcomes(np.where(self.calibration, self.y, np.nan), self.censored)
        return study

    def unblinded(self, data: "Table | Study") -> "Study":
        """The same frozen study with its held-out outcomes taken from ``data``."""
        if isinstance(data, Study):
            table = data.inputs.assign(**{self.outcome: data.y})
            if self.censoring:
                table[self.censoring] = data.censored
        else:
            table = (
                data.reset_index(drop=True) if isinstance(data, pd.DataFrame) else read_table(data)
            )
        table, source = matching.match_rows(self, table)
        if isinstance(data, Study):
            y, censored = data.y, data.censored
        else:
            y, censored = outcomes.read_outcomes(
                self, table, self._kinds[source], self._declared_limit[source]
            )
        matching.check_calibration(self, source, table["\0key"].to_numpy(), y, censored)
        held = ~self.calibration[source]
        all_y, all_censored = self.y.copy(), self.censored.copy()
        all_y[source[held]], all_censored[source[held]] = y[held], censored[held]
        study = self.with_outcomes(all_y, all_censored)
        outcomes.check_noise(study, study.noise)
        return study

    def to_tree(self, blind: bool) -> xr.DataTree:
        """The study as a DataTree for netCDF; with ``blind``, without the held-out outcomes."""
        return storage.to_tree(self.blinded() if blind else self)

    @classmethod
    def from_tree(cls, tree: xr.DataTree) -> "Study":
        """The study that `to_tree` stored."""
        study = cls.__new__(cls)
        storage.restore(study, tree)
        return study
