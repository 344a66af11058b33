"""A fitted mechanism, ready to be evaluated on blocks of rows or on one unit."""

import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from heldout.arrays import Array
from heldout.model import solver_check
from heldout.model.bound import BoundMechanism
from heldout.model.density import LogPosterior
from heldout.model.graph import Key
from heldout.model.mode_draws import Modes
from heldout.model.posterior import Posterior
from heldout.model.predictor import Draws, Predictor
from heldout.scoring.integrals.integral import Budget, Calibration, Unit
from heldout.scoring.integrals.partition import ModeCell
from heldout.scoring.laws import Law
from heldout.scoring.observed import Observed
from heldout.stages.tasks import subseed
from heldout.stages.tilting import calibration_of
from heldout.tolerance import Tightening

BLOCK_VALUES = 2_000_000
"""Draws times rows that are in memory at once, for each array and thread."""
_KEPT_VALUES = 8_000_000


@dataclass
class Piece:
    """Some rows of a block, with the block's column for each coordinate of their predictor."""

    predictor: Predictor
    columns: Array | slice

    @property
    def rows(self) -> Array:
        return self.predictor.rows

    def law(self, x: Array) -> Law:
        return self.predictor.law(x[:, self.columns])


@dataclass
class Block:
    """Whole units, with posterior draws and fresh draws of whatever calibration did not see."""

    predictor: Predictor
    x: Array
    unseen: Array
    pieces: list[Piece]
    seed: int
    keep: bool
    _laws: dict[int, Law] = field(default_factory=dict)

    def laws(self) -> Iterator[tuple[Piece, Law]]:
        """One piece, unless a single unit is too large to hold at once."""
        for i, piece in enumerate(self.pieces):
            law = self._laws.get(i) or piece.law(self.x)
            if self.keep:
                self._laws[i] = law
            yield piece, law


class Frozen:
    """Pairs the user's mechanism with its posterior, which nothing here can change."""

    def __init__(
        self,
        bound: BoundMechanism,
        posterior: Posterior,
        seed: int,
        density: LogPosterior | None = None,
        tightening: Tightening | None = None,
        cell: ModeCell | None = None,
    ) -> None:
        self.bound = bound.tightened(tightening or posterior.tightening)
        self._tighter: dict[Tightening, Frozen] = {}
        self.posterior, self.seed, self.cell = posterior, seed, cell
        self._density = density
        self._calibration: Calibration | None = None
        self._lock = threading.Lock()
        self._blocks: dict[str | None, list[Block]] = {}
        self._predictors: dict[tuple[str | None, int, int], Predictor] = {}
        self.conditioned: dict[str, Frozen] = {}
        """By holdout, the same once each unit knows its given rows."""

    def __reduce__(self) -> Any:
        return Frozen, (
            self.bound,
            self.posterior,
            self.seed,
            None,
            self.bound.tightening,
            self.cell,
        )

    def in_mode(self, modes: Modes, mode: int) -> "Frozen":
        """The posterior given that the parameters lie in one sampled mode's cell."""
        if (cell := modes.cell(mode)) is None:
            return self
        return self.with_draws(modes.each[mode].draws, cell, subseed(self.seed, "mode", mode))

    def with_draws(self, draws: Array, cell: ModeCell | None, seed: int) -> "Frozen":
        """With one mode's draws in place of the posterior's."""
        position = draws.reshape(len(self.posterior.position), -1, draws.shape[1])
        posterior = replace(self.posterior, position=position, modes=None)
        part = Frozen(self.bound, posterior, seed, self.density, self.bound.tightening, cell)
        part._predictors = self._predictors
        return part

    def tightened(self, tightening: Tightening) -> "Frozen":
        """The same fit with other solver tolerances for its forecasts."""
        if tightening == self.bound.tightening:
            return self
        if tightening not in self._tighter:
            given = self.bound, self.posterior, self.seed, self._density
            self._tighter[tightening] = Frozen(*given, tightening, self.cell)
        return self._tighter[tightening]

    def accurate_for(
        self, holdout: str, observed: Observed | None = None
    ) -> tuple["Frozen", Array]:
        """The same fit at the tolerances that a holdout needs, and any rows that none settles."""
        bound, unsettled = self.bound, np.zeros(0, int)
        if solver_check.uses_solver(bound):
            stride = max(1, len(self.posterior.flat) // solver_check.CHECKED_DRAWS)
            for block in self.blocks(holdout, stride):
                found, rows = solver_check.for_forecast(bound, block.predictor, block.x, observed)
                bound, unsettled = bound.tightened(found), np.append(unsettled, rows)
        return self.tightened(bound.tightening), unsettled

    @cached_property
    def draws(self) -> Draws:
        return Draws.of(self.bound.calibration.graph.keys, self.posterior.flat)

    @property
    def density(self) -> LogPosterior:
        if self._density is None:
            self._density = LogPosterior(self.bound.tightened(self.posterior.tightening))
        return self._density

    def rows_of(self, holdout: str | None) -> Array:
        """The mask of calibration for None. To a holdout, given rows are as unknown as the rest."""
        study = self.bound.study
        return study.calibration if holdout is None else study.with_given[holdout]

    def blocks(self, holdout: str | None, stride: int = 1) -> Iterator[Block]:
        """The `rows_of` a holdout, with the same draws on every call."""
        return self._blocks_of(self.rows_of(holdout), holdout, stride)

    def _blocks_of(self, mask: Array, holdout: str | None, stride: int) -> Iterator[Block]:
        if stride == 1 and holdout in self._blocks:
            yield from self._blocks[holdout]
            return
        study = self.bound.study
        draws = self.draws.thinned(slice(None, None, stride))
        keep = stride == 1 and mask.sum() * len(draws.values) <= _KEPT_VALUES
        size = max(1, BLOCK_VALUES // len(draws.values))
        within = study.calibration if holdout is None else None
        shared = Draws({}, draws.values[:, :0])
        kept = []
        for i, rows in enumerate(_whole_units(np.flatnonzero(mask), self.bound.units, size)):
            seed = subseed(self.seed, self.bound.name, holdout is None, rows[0], i)
            if (key := (holdout, size, i)) not in self._predictors:
                self._predictors[key] = self.bound.predictor(rows, within)
            predictor = self._predictors[key]
            x, missing = predictor.known(draws, shared)
            x = predictor.fill(x, missing, np.random.default_rng(seed))
            keys = predictor.graph.keys
            # A new site or an unfitted parameter must be the same in every block's replicates.
            new = [j for j in np.flatnonzero(missing) if self._spans_units(predictor, keys[j])]
            if new:
                values = np.hstack([shared.values, x[:, new]])
                shared = Draws.of([*shared.index, *(keys[j] for j in new)], values)
            unseen = np.array([name not in draws.index for name in keys], dtype=bool)
            block = Block(predictor, x, unseen, self._pieces(predictor, within, size), seed, keep)
            if keep:
                kept.append(block)
            yield block
        if keep:
            self._blocks[holdout] = kept

    def _pieces(self, predictor: Predictor, within: Array | None, size: int) -> list[Piece]:
        rows = predictor.rows
        if len(rows) <= 2 * size:
            return [Piece(predictor, slice(None))]
        index = {key: i for i, key in enumerate(predictor.graph.keys)}
        pieces = []
        split, correlated = np.array_split(rows, -(-len(rows) // size)), predictor.graph.courses
        if correlated:  # a time course stays whole, and keeps its calibration rows
            split = _whole_units(rows, self.bound.study.courses.code, size)
        for some in split:
            part = self.bound.predictor(some, within, alone=not correlated)
            pieces.append(Piece(part, np.array([index[k] for k in part.graph.keys], dtype=int)))
        return pieces

    @cached_property
    def _levels_across_units(self) -> dict[str, set[Any]]:
        study = self.bound.study
        counts = {
            column: study.design.groupby(column, observed=True)[study.unit].nunique()
            for column in study.groups
        }
        return {column: set(n.index[n > 1]) for column, n in counts.items()}

    def _spans_units(self, predictor: Predictor, key: Key) -> bool:
        levels = next(p.levels for p in predictor.graph.parameters if p.name == key[0])
        across = self._levels_across_units
        return all(key[1 + axis] in across.get(column, ()) for axis, column in levels.items())

    def calibration(self) -> Calibration:
        with self._lock:
            if self._calibration is None:
                seed = subseed(self.seed, self.bound.name, "normaliser")
                calibration = calibration_of(self.density, self.posterior, self.cell, seed)
                calibration.log_normaliser  # noqa: B018 - found under the lock, so only once
                self._calibration = calibration
        return self._calibration

    def _law_of(self, predictor: Predictor) -> Callable[[Array], Law]:
        return predictor.law

    def unit(self, rows: Array, budget: int) -> Unit:
        """The integral over the scored ``rows`` of one unit or more, as the estimators take it."""
        bound = self.bound
        rng = np.random.default_rng(subseed(self.seed, bound.name, "unit", rows[0]))
        predictor = bound.predictor(rows)
        graph = predictor.graph
        x, unseen = predictor.known(self.draws)
        x = predictor.fill(x, unseen, rng)
        touched = graph.touched_by(
            np.flatnonzero(bound.used & np.isin(bound.units, bound.units[rows]))
        )
        seen, own = np.flatnonzero(touched & ~unseen), touched & unseen
        columns = np.concatenate([seen, np.flatnonzero(own)])
        law, log_prior = self._law_of(predictor), predictor.log_prior(own)

        def evaluate(reduced: Array) -> tuple[Law, Array]:
            full = np.empty((len(reduced), graph.size), order="F")
            full[:, ~touched] = x[0, ~touched]
            full[:, columns] = reduced
            return law(full), log_prior(full)

        source = np.array([self.draws.index[graph.keys[i]] for i in seen], dtype=int)
        exchangeable = graph.exchangeable[columns]
        sizes = len(rows), len(self.draws.index)
        return Unit(
            x[:, columns],
            source,
            evaluate,
            exchangeable,
            *sizes,
            self.calibration,
            rng,
            Budget(budget),
            [graph.keys[i] for i in columns],
        )


def _whole_units(rows: Array, units: Array, size: int) -> list[Array]:
    """Split rows into groups of whole units, of at most ``size`` rows unless one unit has more."""
    codes, _ = pd.factorize(units[rows], sort=True)
    group, filled, groups = 0, 0, []
    for count in np.bincount(codes).tolist():
        if filled and filled + count > size:
            group, filled = group + 1, 0
        filled += count
        groups.append(group)
    of_row = np.array(groups, dtype=int)[codes]
    ordered = rows[np.argsort(of_row, kind="stable")]
    return np.split(ordered, np.cumsum(np.bincount(of_row))[:-1]) if len(rows) else []
