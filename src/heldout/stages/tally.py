"""Answer the questions about a holdout from one posterior, or one of its modes, rung by rung."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from heldout.arrays import Array
from heldout.model.solver_check import uses_solver
from heldout.scoring.integrals import ladder, probes
from heldout.scoring.integrals.effects import MAX_EFFECTS
from heldout.scoring.integrals.first_rung import FirstRung, first_rung
from heldout.scoring.integrals.integral import Tilt
from heldout.scoring.integrals.ladder import Outcomes
from heldout.scoring.integrals.proposals import FEW_PARAMETERS
from heldout.scoring.integrals.weights import Estimate, total_mcse
from heldout.scoring.laws import Law
from heldout.stages.frozen import Block, Frozen
from heldout.stages.joint_scores import JointJob, JointScorer
from heldout.stages.predictions import MEMORY_BOUND_THREADS
from heldout.stages.prior_slopes import PriorTerms, Slopes
from heldout.stages.scores import Answers, Group, Questions, Sheet
from heldout.stages.tasks import in_threads, run, shown

_EVEN = 0.3  # a row's weights with this share of ESS need no tail fit
_SHARP_TAIL = 0.01  # relative error, below which more draws would add nothing
_ROUGH_SLOPE, _MOST_TEMPERED = 0.1, 40
_UNSETTLED = "it changes with the ODE solver's tolerances, however tight those are"


@dataclass(frozen=True)
class _Job:
    """What the first rung left open in one unit."""

    rows: Array
    outcomes: Outcomes
    joint: bool
    wanted: list[tuple[int, bool]]


class _Averaged(NamedTuple):
    """The first rung's results for a block's units."""

    units: Array
    rung: FirstRung
    method: str
    failed: Array
    slopes: Slopes


class Tally:
    """The answers of one posterior, or of one of its modes. It begins with the first rung's."""

    def __init__(self, frozen: Frozen, questions: Questions) -> None:
        self.questions, holdout = questions, questions.holdout
        self.frozen, unsettled = frozen.accurate_for(holdout, questions.study.observed)
        self._unsettled = np.flatnonzero(np.isin(questions.rows, unsettled))
        self._sheet = Sheet(questions.rows, questions.outcomes)
        self._notes = np.full(questions.size, "", object)
        self.priors, count = PriorTerms(self.frozen), len(questions.members)
        self._units: list[Estimate | None] = [None] * count
        self.figures = {name: np.empty(count) for name in ("failed", "ess", "pareto_k")}
        by_draw = np.zeros(self.priors.at_draws.shape)
        self._slopes = Slopes(np.zeros((count, by_draw.shape[1])), by_draw)
        first = partial(_first_rung, self._sheet, questions, self.priors)
        for found in in_threads(first, self.frozen.blocks(holdout), MEMORY_BOUND_THREADS):
            if found:
                self._enter(found)

    def _enter(self, found: _Averaged) -> None:
        mean = found.rung.average
        for i in np.flatnonzero(found.rung.accepted).tolist():
            self._units[found.units[i]] = mean.estimate(i, found.method)
        for name, values in (
            ("failed", found.failed),
            ("ess", mean.ess),
            ("pareto_k", mean.pareto_k),
        ):
            self.figures[name][found.units] = values
        self._add_slopes(found.units[_has_slope(found.rung)], found.slopes)

    def _add_slopes(self, units: Array | list[int], new: Slopes) -> None:
        by_unit, by_draw, variance = self._slopes
        by_unit[units] = new.by_unit
        self._slopes = Slopes(by_unit, by_draw + new.by_draw, variance + new.variance)

    def refine(self, wanted: Array, budget: int, executor: Any, progress: bool | None) -> None:
        """Take those of the wanted answers that the first rung left open up the ladder."""
        questions, sheet = self.questions, self._sheet
        open_ = wanted & np.isnan(self._found().value)
        joint, *rows, groups = np.split(open_, np.cumsum(questions.counts)[:-1])
        jobs = {}
        for unit in sorted({*questions.unit_of_row[rows[0] | rows[1]], *np.flatnonzero(joint)}):
            at = questions.members[unit]
            order = np.argsort(sheet.rough_tail[at], kind="stable")
            own = [(int(i), bool(t)) for t in (0, 1) for i in order if rows[t][at[i]]]
            jobs[unit] = _Job(sheet.rows[at], sheet.outcomes.take(at), bool(joint[unit]), own)
        results = run(partial(_refine, self.priors, budget), list(jobs.values()), executor)
        label = f"{self.frozen.bound.name}, {questions.holdout}: refining scores"
        for (whole, slopes, found), unit in zip(
            shown(results, len(jobs), label, progress), jobs, strict=True
        ):
            self._units[unit] = whole or self._units[unit]
            if slopes:
                self._add_slopes([unit], slopes)
            for (i, tail), estimate in found.items():
                at = questions.members[unit][i]
                sheet.enter(at, tail, estimate)
                self._notes[questions.entry(at, tail)] = estimate.note
        self._refine_groups(np.flatnonzero(groups).tolist(), budget, executor, progress)

    def _refine_groups(
        self, open_: list[int], budget: int, executor: Any, progress: bool | None
    ) -> None:
        """The whole holdout has a unit's budget, and its contexts share another by their rows."""
        questions, found, jobs = self.questions, self._sheet.groups, {}
        for i in open_:
            group = questions.groups[i]
            if known := self._from_units(group):
                found[i] = known
            else:
                share = budget * len(group.at) // len(questions.rows)
                jobs[i] = JointJob(questions.rows[group.at], share, i in found)
        scorer = JointScorer(self.frozen, questions.study.observed, budget)
        label = f"{self.frozen.bound.name}, {questions.holdout}: joint scores"
        results = shown(run(scorer, list(jobs.values()), executor), len(jobs), label, progress)
        found.update(zip(jobs, list(results), strict=True))

    def _from_units(self, group: Group) -> Estimate | None:
        """A group's joint score, where its units' own scores settle it."""
        units = [own for unit in group.units if (own := self._units[unit])]
        total = sum(unit.value for unit in units)
        if not group.whole:
            return None
        if np.isnan(total):
            return Estimate.unresolved("one of its units is unresolved")
        bound = self.frozen.bound
        apart = all(bound.study.unit in p.levels.values() for p in bound.whole.graph.parameters)
        if total > -np.inf and not (apart and len(units) == len(group.units)):
            return None
        errors = np.array([e.mcse for e in units]), np.array([e.shared for e in units])
        exact = all(unit.method == "exact" for unit in units)
        return Estimate(total, total_mcse(*errors), "exact" if exact else "sum of units")

    def _found(self) -> Answers:
        sheet = self._sheet
        open_ = Estimate.unresolved("")
        units, none = [unit or open_ for unit in self._units], np.zeros(len(sheet.rows), int)
        groups = [sheet.groups.get(i) or open_ for i in range(len(self.questions.groups))]

        def joined(name: str, *rows: Array) -> Array:
            first, last = (
                np.array([getattr(e, name) for e in each], rows[0].dtype)
                for each in (units, groups)
            )
            return np.concatenate([first, *rows, last])

        return Answers(
            joined("value", sheet.value[False], sheet.value[True]),
            joined("mcse", sheet.mcse, none + ladder.TAIL_TOLERANCE),
            joined("method", sheet.method, sheet.method),
            joined("note", self._notes[len(units) : self.questions.first_group]),
            joined("evaluations", none, none),
            np.array([e.shared for e in units]),
            self._slopes.by_unit,
            np.zeros(self._slopes.by_unit.shape),
        )

    def answers(self) -> Answers:
        questions = self.questions
        unsettled, at = np.zeros(questions.size, bool), self._unsettled
        for entries in (
            questions.unit_of_row[at],
            *(questions.entry(at, t) for t in (False, True)),
        ):
            unsettled[entries] = True
        rows = unsettled[questions.entry(np.arange(len(questions.rows)), False)]
        unsettled[questions.first_group :] = [rows[group.at].any() for group in questions.groups]
        return self._found().unresolved(unsettled, _UNSETTLED)

    def final_answers(self, budget: int) -> Answers:
        """With the errors of the slopes, which are shared out evenly among the units."""
        found, count = self.answers(), len(self._units)
        scored = np.isfinite(found.value[:count, None])
        slopes, (correction, error) = self._slopes, self.priors.settled(self._slopes)
        if (error > _ROUGH_SLOPE).any() and (again := self._tempered_slopes(found, budget)):
            slopes, (correction, error) = again, self.priors.settled(again)
        share = scored / max(scored.sum(), 1)
        return replace(
            found, slopes=slopes.by_unit + share * correction, slope_errors=share * error
        )

    def _tempered_slopes(self, found: Answers, budget: int) -> Slopes | None:
        """Averages that suffice for the scores can leave the sum of slopes rough.

        A small model can afford to temper every unit for their sake.
        """
        questions, bound = self.questions, self.frozen.bound
        methods, parameters = found.method[: len(self._units)], bound.whole.graph.parameters
        small = bound.whole.graph.size <= FEW_PARAMETERS and not any(p.levels for p in parameters)
        cheap = small and len(methods) <= _MOST_TEMPERED and not uses_solver(bound)
        if not (budget and cheap and "average" in methods):
            return None
        jobs = [
            _Job(questions.rows[at], questions.outcomes.take(at), True, [])
            for at in questions.members.values()
        ]
        each = [own for _, own, _ in in_threads(partial(_refine, self.priors, budget), jobs) if own]
        if len(each) < len(jobs):
            return None
        by_unit, by_draw, variance = zip(*each, strict=True)
        return Slopes(np.vstack(by_unit), np.sum(by_draw, axis=0), sum(variance))


def _first_rung(
    sheet: Sheet, questions: Questions, priors: PriorTerms, block: Block
) -> _Averaged | None:
    """Enter the block's reliable rows and groups in the sheet. Returns its units, if it has any."""
    in_block, codes = np.isin(sheet.rows, block.predictor.rows), questions.unit_of_row
    if not in_block.any():
        return None
    units = np.unique(codes[in_block])
    graph, exact = block.predictor.graph, block.predictor.is_fixed
    method = "exact" if exact else "average"
    points, cost = block.x[:0], np.empty(0)
    if not exact:
        steps = probes.rays(block.x, graph.exchangeable, np.random.default_rng([block.seed, 2]))
        points, cost = probes.outer_points(np.nanmedian(block.x[::8], axis=0), steps)
    joint = np.zeros((len(block.x), len(units)), order="F")
    probed = np.zeros((len(points), len(units)))
    failed, bounded = np.zeros(joint.shape, bool), np.ones(len(units), bool)

    def averaged(units: Array, rung: FirstRung, failed: Array, like: Array) -> _Averaged:
        slopes = priors.of_averages(graph.keys, block.x, like[:, _has_slope(rung)])
        return _Averaged(units, rung, method, failed, slopes)

    for piece, law in block.laws():
        scored = np.isin(piece.rows, sheet.rows[in_block])
        if not scored.any():
            continue
        # Unscored rows borrow a neighbour's outcome, and their columns are then left out.
        every = np.minimum(np.searchsorted(sheet.rows, piece.rows), len(sheet.rows) - 1)
        outcomes, at = sheet.outcomes.take(every), every[scored]
        columns = slice(None) if scored.all() else scored
        like, far = outcomes.rows(law, tail=False), piece.law(points) if len(points) else None
        outer = outcomes.rows(far, tail=False) if far else like[:0]
        atom = (outcomes.observed.censored != 0) | law.discrete
        own = like[:, columns], outer[:, columns]
        rung = first_rung(*own, cost, ladder.ROW_TOLERANCE, atom[columns], even=_EVEN)
        sheet.accept(at, False, rung, method)
        tail = None if block.keep else _tails(outcomes, piece.law(block.x[::8]), columns)
        # In a large holdout, a fit is often so sharp that a few draws give every PIT.
        if tail is None or not (tail.average.mcse < _SHARP_TAIL).all():
            tail = _tails(outcomes, law, columns)
        # A row whose density hides beyond the draws has its tail there too.
        tail.accepted[:] &= rung.accepted | (tail.average.value > -4)
        sheet.accept(at, True, tail, method)

        unit = np.searchsorted(units, codes[at])
        if not block.keep and len(unit) == len(units) == in_block.sum():
            # In a large cohort with one row each, the rows' averages are the units'.
            accepted = rung.accepted & (rung.average.mcse <= ladder.UNIT_TOLERANCE)
            share = law.failed[:, columns].mean(axis=0)
            return averaged(codes[at], FirstRung(rung.average, accepted), share, own[0])
        members = sparse.csr_array(
            (np.ones(len(at)), (unit, np.flatnonzero(scored))), (len(units), len(scored))
        )
        joint += law.log_joint(outcomes.observed, members, like)
        if far:
            probed += far.log_joint(outcomes.observed, members, outer)
        bounded &= members @ ~atom == 0
        if law.failed.any():
            failed |= (members @ law.failed.T).T > 0

    for i, group in enumerate(questions.groups):
        if group.whole and units[0] <= group.units[0] and group.units[-1] <= units[-1]:
            at = np.searchsorted(units, group.units)
            like, outer = (each[:, at].sum(axis=1, keepdims=True) for each in (joint, probed))
            rung = first_rung(like, outer, cost, ladder.UNIT_TOLERANCE, bool(bounded[at].all()))
            sheet.groups[i] = rung.average.estimate(0, method) if rung.accepted[0] else None
    tolerance = ladder.UNIT_TOLERANCE
    published = block.unseen.all() and not questions.study.fitted.any()
    if published and graph.size <= MAX_EFFECTS * len(units):
        # These are set beside another program's objective, and the effects alone are quick.
        tolerance /= 4
    rung = first_rung(joint, probed, cost, tolerance, bounded)
    return averaged(units, rung, failed.mean(axis=0), joint)


def _has_slope(rung: FirstRung) -> Array:
    """A likelihood that is the same in every draw, or 0 in all, has a slope of 0 or none."""
    return rung.accepted & (rung.average.mcse > 0)


def _tails(outcomes: Outcomes, law: Law, columns: Array | slice) -> FirstRung:
    tails, none = outcomes.rows(law, tail=True)[:, columns], np.empty(0)
    return first_rung(tails, none, none, ladder.TAIL_TOLERANCE, True, ladder.TAIL_MIN_ESS, _EVEN)


def _refine(
    priors: PriorTerms, budget: int, job: _Job
) -> tuple[Estimate | None, Slopes | None, dict[tuple[int, bool], Estimate]]:
    unit = priors.frozen.unit(job.rows, budget)
    joint, slopes, path, wanted, same = None, None, None, job.wanted, {}
    if job.joint:
        tilts: list[Tilt] = []
        watched = replace(unit, on_tilt=tilts.append if priors.names else None)
        joint, path = ladder.refine(watched, job.outcomes.joint, ladder.UNIT_TOLERANCE)
        if joint.resolved and tilts:
            slopes = priors.of_tilt(unit, tilts[-1])
        if len(job.rows) == 1:
            same, wanted = {(0, False): joint}, [key for key in wanted if key[1]]
    return joint, slopes, same | ladder.refine_rows(unit, job.outcomes, wanted, path)
