"""Score a mechanism on a holdout: each mode of its posterior by the ladder, summed by weight."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import xarray as xr
from scipy import sparse

from heldout.arrays import Array
from heldout.engines.light_modes import with_sampled
from heldout.engines.workplace import Workplace
from heldout.model.mode_draws import Modes, ModeState
from heldout.model.predictor import Draws
from heldout.scoring.integrals import ladder, probes
from heldout.scoring.integrals.screening import generous_score
from heldout.scoring.integrals.weights import log_sum_exp
from heldout.stages.frozen import Block, Frozen
from heldout.stages.sample_all import spread
from heldout.stages.scores import Answers, Questions, Scores
from heldout.stages.tally import Tally
from heldout.stages.tilted_peaks import peak_bounds
from heldout.study import Study
from heldout.tolerance import Tightening

_SCREENED_DRAWS = 128
_NEGLIGIBLE = (5.0, 4.0, 3.0, 5.0)
"""Nats below the score of a unit, row, tail and group at which a mode's part in it is left out."""
_MOST_WOKEN = 8
_UNSAMPLED = "a light mode of the posterior may decide it, and could not be sampled"

type Refine = Callable[[Tally, Array], None]


def score_part(
    frozen: Frozen,
    forecast: xr.Dataset,
    study: Study,
    holdout: str,
    u: Array,
    budget: int,
    executor: Any,
    progress: bool | None,
    units_only: bool = False,
) -> Scores:
    """``study`` has the held-out outcomes, and ``u`` is from `row_uniforms`."""
    tightening = forecast.attrs.get("tightening", frozen.bound.tightening)
    frozen = frozen.tightened(Tightening(*map(float, tightening)))
    questions = Questions(frozen, forecast, study, holdout, u)
    wanted = np.arange(questions.size) < (len(questions.members) if units_only else np.inf)
    return questions.scores(*answer(frozen, questions, wanted, budget, executor, progress)[:2])


def answer(
    frozen: Frozen,
    questions: Questions,
    wanted: Array,
    budget: int,
    executor: Any,
    progress: bool | None,
) -> tuple[Answers, dict[str, Array], "ModeScorer | None"]:
    """The wanted answers, the units' figures, and the modes behind them if there are several."""
    refine = partial(Tally.refine, budget=budget, executor=executor, progress=progress)
    if (modes := frozen.posterior.modes) is None:
        refine(tally := Tally(frozen, questions), wanted)
        return tally.final_answers(budget), tally.figures, None

    scorer = ModeScorer(frozen, questions, modes, refine)
    answers, figures = scorer.over_sampled(wanted)
    # Sampling a mode takes as long as a fit, so the screen's doubts get a closer look first.
    bounds = peak_bounds(frozen, questions, modes, wanted & (scorer.excess_of_light(answers) > 0))
    excess = np.where(wanted, scorer.excess_of_light(answers, bounds), -np.inf)
    if (open_ := (excess > 0).any(axis=0)).any() and budget >= ladder.LEAST_TO_TEMPER:
        # Units decide the comparison, so the modes that they need come before those of rows.
        need = np.maximum(excess, 0)
        order = np.lexsort((-need.max(axis=1), -need[:, : len(questions.members)].max(axis=1)))
        chosen = sorted(i for i in order[:_MOST_WOKEN].tolist() if need[i].any())
        workplace = Workplace(frozen.bound.name, partial(spread, executor), None, progress)
        seed = frozen.posterior.diagnostics.seed
        modes = with_sampled(frozen.density, modes, chosen, seed, workplace)
        scorer = ModeScorer(frozen, questions, modes, refine)
        again = scorer.over_sampled(open_)[0]
        # More modes can only add mass. If some went missing, a new border has cut through it.
        lost = again.value < answers.value - 3 * np.hypot(again.mcse, answers.mcse) - 0.3
        answers = answers.updated(open_, again.unresolved(lost, _UNSAMPLED))
        open_ &= (scorer.excess_of_light(answers, bounds) > 0).any(axis=0)
    return answers.unresolved(open_, _UNSAMPLED), figures, scorer


class ModeScorer:
    def __init__(self, frozen: Frozen, questions: Questions, modes: Modes, refine: Refine) -> None:
        self.frozen, self.questions, self.modes, self.refine = frozen, questions, modes, refine
        self.log_weights = np.array([mode.log_weight for mode in modes.each])
        self.margin = np.repeat(_NEGLIGIBLE, questions.counts)
        self.reach = np.full((len(modes.each), questions.size), -np.inf)
        """The most that each mode is likely to add to each answer, in logs and with its weight."""
        self.highest = np.zeros((len(modes.each), len(questions.rows)))
        """About the most that each mode can give each row."""
        for block in frozen.blocks(questions.holdout):
            for mode, reach, highest in zip(modes.each, self.reach, self.highest, strict=True):
                some = mode.draws[:: max(1, len(mode.draws) // _SCREENED_DRAWS)]
                _screen(questions, block, Draws(frozen.draws.index, some), reach, highest)
        for entry, group in enumerate(questions.groups, questions.first_group):
            # Rows may all ask for the same move of the parameters, so only the dearest is charged.
            highest = self.highest[:, group.at]
            with np.errstate(invalid="ignore"):
                dearest = np.fmin.reduce(
                    self.reach[:, questions.entry(group.at, False)] - highest, 1
                )
            self.reach[:, entry] = highest.sum(axis=1) + np.fmin(dearest, 0)
        self.reach += self.log_weights[:, None]
        self.usable = [i for i, mode in enumerate(modes.each) if mode.state == ModeState.SAMPLED]

    def _threshold(self, score: Array) -> Array:
        """What a mode must reach to matter. Where the screen falls short, it does so for all."""
        return np.fmin(score, log_sum_exp(self.reach[self.usable])) - self.margin

    def _overstated(self, answers: Answers) -> Array:
        """For groups, how far the screen exceeds the scores of units that are in no tail.

        No draw suits every row of a unit best, under any mode, and over many units that adds up.
        """
        questions, units = self.questions, self.questions.unit_of_row
        count = len(questions.members)
        highest = np.bincount(units, self.highest[self.usable].max(axis=0))
        near = np.isin(answers.method[:count], ("average", "effects"))
        by_unit = np.where(near, np.fmax(highest - answers.value[:count], 0), 0)
        by_row = (by_unit / np.bincount(units))[units]
        return np.append(
            np.zeros(questions.first_group), [by_row[g.at].sum() for g in questions.groups]
        )

    def excess_of_light(self, answers: Answers, bounds: Array | float = np.inf) -> Array:
        """Modes by answers: how far each mode that has no draws to go by passes the threshold."""
        with np.errstate(invalid="ignore"):
            threshold = self._threshold(answers.value + self._overstated(answers))
            excess = np.nan_to_num(self.reach - threshold, nan=-np.inf)
            excess = np.where(bounds < answers.value - self.margin, -np.inf, excess)
        # A light mode is not worth sampling for a group that the others leave unresolved.
        first = self.questions.first_group
        excess[:, first + np.flatnonzero(np.isnan(answers.value[first:]))] = -np.inf
        excess[self.usable] = -np.inf
        return excess

    def over_sampled(self, wanted: Array) -> tuple[Answers, dict[str, Array]]:
        """The wanted answers from the sampled modes, and the first rung's figures for the units."""
        tallies = [Tally(self.frozen.in_mode(self.modes, i), self.questions) for i in self.usable]
        log_weights, reach = self.log_weights[self.usable], self.reach[self.usable]

        def missing() -> Array:
            terms = np.array([tally.answers().value for tally in tallies]) + log_weights[:, None]
            known = log_sum_exp(np.fmax(terms, -np.inf))
            return np.isnan(terms) & (reach >= self._threshold(known)) & wanted

        # The mode that promises most goes first, as its answer may make the others needless.
        promising = np.arange(len(tallies))[:, None] == reach.argmax(axis=0)
        for tally, entries in zip(tallies, missing() & promising, strict=True):
            self.refine(tally, entries)
        left = missing()
        for tally, entries in zip(tallies, left & ~(left & promising).any(axis=0), strict=True):
            self.refine(tally, entries)

        errors = np.array([self.modes.each[i].error for i in self.usable])
        each = [tally.final_answers(0) for tally in tallies]
        log_priors = np.array([tally.priors.at_draws.mean(axis=0) for tally in tallies])
        answers, shares = _summed(each, log_weights, errors, missing(), log_priors)
        units = np.arange(len(self.questions.members))
        figures = {
            name: np.array([t.figures[name] for t in tallies]) for name in tallies[0].figures
        }
        chief = {name: own[shares.argmax(axis=0)[units], units] for name, own in figures.items()}
        return answers, chief | {"failed": np.exp(log_weights) @ figures["failed"]}


def _summed(
    each: list[Answers], log_weights: Array, errors: Array, missing: Array, log_priors: Array
) -> tuple[Answers, Array]:
    """The weighted sum of the modes' answers, and each mode's share in it.

    An answer that a mode lacks counts as nothing, unless it is ``missing``. The method and note are
    those of such a mode, or else of the one with the largest share. ``log_priors`` has each mode's
    mean log prior of each parameter.
    """
    terms = np.fmax(np.array([own.value for own in each]) + log_weights[:, None], -np.inf)
    value, weights = log_sum_exp(terms), np.exp(log_weights)[:, None]
    with np.errstate(invalid="ignore"):
        shares = np.where(np.isfinite(value), np.exp(terms - value), weights)
    lacking = missing.any(axis=0)
    chief = np.where(lacking, missing.argmax(axis=0), shares.argmax(axis=0)), np.arange(len(value))
    # A mode's mass is in the sum and in the total that it is divided by.
    by_weights = np.linalg.norm((shares - weights) * np.minimum(errors, 1e3)[:, None], axis=0)
    by_draws = np.linalg.norm(shares * np.nan_to_num([own.mcse for own in each]), axis=0)
    units = len(each[0].shared)
    shared = np.einsum("mu,mus->us", shares[:, :units], np.array([own.shared for own in each]))
    shared[:, -1] = np.hypot(shared[:, -1], by_weights[:units])
    answers = Answers(
        np.where(lacking, np.nan, value),
        np.where(lacking, np.nan, np.hypot(by_draws, by_weights)),
        np.array([own.method for own in each])[chief],
        np.array([own.note for own in each])[chief],
        np.sum([own.evaluations for own in each], axis=0),
        shared,
        *_mixed_slopes(each, shares[:, :units, None], weights, errors, log_priors),
    )
    return answers, shares


def _mixed_slopes(
    each: list[Answers], shares: Array, weights: Array, errors: Array, log_priors: Array
) -> tuple[Array, Array]:
    """A prior's power also moves weight between the modes. Arrays are modes by units by priors."""
    before = (log_priors - (weights * log_priors).sum(axis=0) / weights.sum())[:, None]
    after = np.array([own.slopes for own in each]) + before
    slopes = (shares * after).sum(axis=0)
    by_mass = (shares * (after - slopes) - weights[:, None] * before) * np.minimum(errors, 1e3)[
        :, None, None
    ]
    by_draws = shares * np.array([own.slope_errors for own in each])
    return slopes, np.linalg.norm(np.concatenate([by_mass, by_draws]), axis=0)


def _screen(questions: Questions, block: Block, draws: Draws, reach: Array, highest: Array) -> None:
    """Enter a `generous_score` for the block's units, rows and tails, from one mode's draws."""
    predictor, rng = block.predictor, np.random.default_rng([block.seed, 3])
    in_block = np.isin(questions.rows, predictor.rows)
    if not in_block.any():
        return
    x = predictor.fill(*predictor.known(draws), rng)
    steps = probes.rays(x, predictor.graph.exchangeable, rng)
    points = probes.outer_points(np.nanmedian(x, axis=0), steps)[0]
    radii, both = np.repeat(probes.OUTER_RADII, len(steps)), np.vstack([x, points])
    units = np.unique(questions.unit_of_row[in_block])
    joint, ceiling = np.zeros((len(both), len(units))), np.zeros(len(units))

    def generous(like: Array, ceiling: Array) -> Array:
        ceiling = np.maximum(ceiling, like.max(axis=0))
        return generous_score(like[: len(x)], like[len(x) :], radii, ceiling)

    for piece in block.pieces:
        scored = np.flatnonzero(np.isin(piece.rows, questions.rows))
        if not len(scored):
            continue
        # Unscored rows borrow a neighbour's outcome, and their columns are then left out.
        every = np.minimum(np.searchsorted(questions.rows, piece.rows), len(questions.rows) - 1)
        outcomes, at, law = questions.outcomes.take(every), every[scored], piece.law(both)
        like = outcomes.rows(law, tail=False)
        highest[at] = like[:, scored].max(axis=0)
        for tail, own in ((False, like), (True, outcomes.rows(law, tail=True))):
            reach[questions.entry(at, tail)] = generous(own[:, scored], np.array(-np.inf))
        unit = np.searchsorted(units, questions.unit_of_row[at])
        members = sparse.csr_array((np.ones(len(at)), (unit, scored)), (len(units), len(every)))
        joint += law.log_joint(outcomes.observed, members, like)
        ceiling += np.bincount(unit, highest[at], len(units))
    reach[units] = generous(joint, ceiling)
