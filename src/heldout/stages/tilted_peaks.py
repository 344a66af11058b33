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
_STEPS = 300
_MOST_CLIMBS = 200
"""Past this many, sampling the mode is no slower."""


def peak_bounds(frozen: Frozen, questions: Questions, modes: Modes, asked: Array) -> Array:
    """Modes by answers: about the most that each adds where ``asked``, and otherwise inf."""
    bounds, study = np.full(asked.shape, np.inf), frozen.bound.study
    if questions.holdout in study.given or len(frozen.draws.index) > _MOST_PARAMETERS:
        return bounds
    for mode, bound, wanted in zip(modes.each, bounds, asked, strict=True):
        if 0 < wanted.sum() <= _MOST_CLIMBS:
            with suppress(np.linalg.LinAlgError):
                light = frozen.with_draws(mode.draws, None, frozen.seed)
                for entries, gains in _gains(light, questions, modes, wanted):
                    bound[entries] = mode.log_weight + gains
    return bounds


def _gains(
    light: Frozen, questions: Questions, modes: Modes, wanted: Array
) -> Iterator[tuple[Array, Array]]:
    """Some wanted answers, and how far the likelihood of each raises the mode's peak.

    A tilt can leave the mode no peak, so that the climb ends on the side of a sampled mode. That
    mode's own integral covers the place, and this one gains nothing.
    """
    # In the model's own coordinates, a density with effects has no useful peak.
    calibration = calibration_of(light.density, light.posterior, None, light.seed)
    tried = np.vstack([calibration.shape.centre, calibration.draws])
    untilted = _peaks(calibration, tried[[calibration.density(tried).argmax()]])[1][0]
    _, to_model = calibration.reading(np.arange(tried.shape[1]))
    for at, entries, likelihood in _by_rows(questions, wanted):
        unit, own = light.unit(questions.rows[at], 10**9), np.flatnonzero(wanted[entries])
        if unit.n_own <= MAX_EFFECTS:
            ends, heights = _tilted_peaks(Tilted(unit, likelihood, calibration), own)
            peaks, above = _peaks(calibration, ends[:, : tried.shape[1]])
            covered = np.isin(modes.partition.mode_of(to_model(peaks)), modes.sampled)
            gains = np.where(covered & (above > untilted + 1), -np.inf, heights - untilted)
            # A climb that could not start shows nothing.
            yield entries[own], np.where(np.isfinite(heights - untilted), gains, np.inf)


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
    """The peak under each of these columns, and its height less that of the effects' prior."""
    shape, unit = target.start_shape, target.unit

    def sloped(which: Array, z: Array) -> tuple[Array, Array]:
        points = target.with_slopes(z, shape, columns[which])
        return points.value(1), points.slope(1) @ shape.scale

    outer = probes.outer_points(
        shape.centre, probes.rays(target.start, target.exchangeable, unit.rng)
    )
    tried = np.vstack([shape.centre, target.start[:: max(1, len(target.start) // 64)], outer[0]])
    at_tried = target.at(tried)
    best = np.fmax(at_tried.base[:, None] + at_tried.like[:, columns], -np.inf).argmax(axis=0)
    # That prior's own peak may lie in a funnel's neck, so take a normal's of the same entropy.
    prior = unit.terms(unit.draws, target.likelihood)[0].mean() + unit.n_own / 2
    ends, heights = climb(sloped, tried[best], shape.scale, _STEPS)
    return ends, heights - prior
