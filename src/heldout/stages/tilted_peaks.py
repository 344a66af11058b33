"""A closer bound on a light mode's part in a score: the height of its peak, once it is tilted.

The tilted peak is narrower too, which is not charged for.
"""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial

import numpy as np
from scipy.sparse import csr_array

from heldout.arrays import Array
from heldout.model.mode_draws import Modes
from heldout.scoring.integrals import probes
from heldout.scoring.integrals.ascent import climb
from heldout.scoring.integrals.effects import MAX_EFFECTS
from heldout.scoring.integrals.integral import Calibration, Likelihood
from heldout.scoring.integrals.ladder import Outcomes
from heldout.scoring.integrals.tilted import Tilted
from heldout.scoring.laws import Law
from heldout.scoring.statistics.replicates import membership
from heldout.stages.frozen import Frozen
from heldout.stages.scores import Questions
from heldout.stages.tilting import calibration_of

_MOST_PARAMETERS = 120
"""Climbs keep to the span of a light mode's 128 draws, which must be the whole space."""
_STEPS = 200
_STARTS = 2
"""From among the mode's draws, and as many from far outside them."""
_MOST_CLIMBS = 200
"""Past this many, sampling the mode is no slower."""


def peak_bounds(frozen: Frozen, questions: Questions, modes: Modes, asked: Array) -> Array:
    """Modes by answers: about the most that each adds where ``asked``, and otherwise inf."""
    bounds, study = np.full(asked.shape, np.inf), frozen.bound.study
    if questions.holdout in study.given or len(frozen.draws.index) > _MOST_PARAMETERS:
        return bounds
    for mode, wanted in enumerate(asked):
        if 0 < wanted.sum() <= _MOST_CLIMBS:
            with suppress(np.linalg.LinAlgError):
                for entries, found in _bounds(frozen, questions, modes, mode, wanted):
                    bounds[mode, entries] = found
    return bounds


def _bounds(
    frozen: Frozen, questions: Questions, modes: Modes, mode: int, wanted: Array
) -> Iterator[tuple[Array, Array]]:
    """Some wanted answers, and the mode's weight times the rise of its peak under each.

    A tilt can lead a climb out of the mode, to the side of a higher one. The rise is then from
    that one's peak, with its weight; or nothing if it is sampled, as its integral covers the place.
    """
    light = frozen.with_draws(modes.each[mode].draws, None, frozen.seed)
    weights = np.array([own.log_weight for own in modes.each])
    weights[modes.sampled] = -np.inf
    # In the model's own coordinates, a density with effects has no useful peak.
    calibration = calibration_of(light.density, light.posterior, None, light.seed)
    tried = np.vstack([calibration.shape.centre, calibration.draws])
    untilted = _peaks(calibration, tried[[calibration.density(tried).argmax()]])[1][0]
    _, to_model = calibration.reading(np.arange(tried.shape[1]))
    for at, entries, likelihood in _by_rows(questions, wanted):
        unit, own = light.unit(questions.rows[at], 10**9), np.flatnonzero(wanted[entries])
        if unit.n_own <= MAX_EFFECTS:
            ends, heights = _tilted_peaks(Tilted(unit, likelihood, calibration), own)
            peaks, tops = _peaks(calibration, ends[:, : tried.shape[1]])
            reached = modes.partition.mode_of(to_model(peaks))
            left = (reached != mode) & (tops > untilted + 1)
            with np.errstate(invalid="ignore"):
                found = heights + np.where(
                    left, weights[reached] - tops, modes.each[mode].log_weight - untilted
                )
            started = np.isfinite(heights - untilted).reshape(-1, len(own))
            found = np.where(started, found.reshape(started.shape), -np.inf).max(axis=0)
            # Climbs that could not start show nothing.
            yield entries[own], np.where(started.any(axis=0), found, np.inf)


def _by_rows(questions: Questions, wanted: Array) -> Iterator[tuple[Array, Array, Likelihood]]:
    """Sets of scored rows, the answers that they have, and a column of likelihoods for each."""
    groups = enumerate((group.at for group in questions.groups), questions.first_group)
    for entry, at in (*questions.members.items(), *groups):
        outcomes = questions.outcomes.take(at)
        units = membership(np.unique(questions.unit_of_row[at], return_inverse=True)[1])
        tails = (False, True) if entry < questions.first_group else ()
        entries = np.concatenate([[entry], *(questions.entry(at, tail) for tail in tails)])
        if wanted[entries].any():
            yield at, entries, partial(_columns, outcomes, units, tails)


def _columns(outcomes: Outcomes, units: csr_array, tails: tuple[bool, ...], law: Law) -> Array:
    joint = law.log_joint(outcomes.observed, units).sum(axis=1)
    return np.column_stack([joint, *(outcomes.rows(law, tail) for tail in tails)])


def _peaks(calibration: Calibration, starts: Array) -> tuple[Array, Array]:
    scale = calibration.shape.scale

    def sloped(_: Array, z: Array) -> tuple[Array, Array]:
        values, gradients = calibration.density_and_gradient(z)
        return values, gradients @ scale

    return climb(sloped, starts, scale, _STEPS)


def _tilted_peaks(target: Tilted, columns: Array) -> tuple[Array, Array]:
    """Peaks under these columns, by start and then column; and their heights less that of the
    effects' prior. A model with kinks has many, tens of nats apart."""
    shape, unit = target.start_shape, target.unit

    def sloped(which: Array, z: Array) -> tuple[Array, Array]:
        points = target.with_slopes(z, shape, columns[which % len(columns)])
        return points.value(1), points.slope(1) @ shape.scale

    outer = probes.outer_points(
        shape.centre, probes.rays(target.start, target.exchangeable, unit.rng)
    )
    inner = np.vstack([shape.centre, target.start[:: max(1, len(target.start) // 64)]])
    starts = []
    for tried in (inner, outer[0]):
        there = target.at(tried)
        order = np.argsort(-np.fmax(there.base[:, None] + there.like[:, columns], -np.inf), axis=0)
        starts.append(tried[order[:_STARTS].ravel()])
    # That prior's own peak may lie in a funnel's neck, so take a normal's of the same entropy.
    prior = unit.terms(unit.draws, target.likelihood)[0].mean() + unit.n_own / 2
    # A climb that has stalled often goes on once it forgets its curvature.
    stalled = climb(sloped, np.vstack(starts), shape.scale, _STEPS)[0]
    ends, heights = climb(sloped, stalled, shape.scale, _STEPS)
    return ends, heights - prior
