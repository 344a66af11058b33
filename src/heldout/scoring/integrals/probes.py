"""Looks beyond the draws, for mass that no diagnostic on the draws themselves can see."""

import numpy as np
from scipy.spatial.distance import cdist

from heldout.arrays import Array
from heldout.scoring.integrals.ascent import ascend
from heldout.scoring.integrals.proposals import FEW_PARAMETERS, Proposal
from heldout.scoring.integrals.tilted import Evidence, Tilted

RADII = np.array([2.5, 3.5, 4.5, 7.0, 11.0, 16.0])
"""Distances along each ray, in standard deviations of the draws."""
OUTER_RADII = RADII[2:]
_MAX_AXES = 64
_MIXED_RAYS = 8
_WIDE_DRAWS = 1000


def rays(draws: Array, exchangeable: Array, rng: np.random.Generator) -> Array:
    """Steps of one standard deviation, both ways: along each parameter, and along mixtures.

    Columns with the same ``exchangeable`` value (the levels of one effect) move together. A
    parameter with one column takes its correlates along.
    """
    some = draws[:: max(1, len(draws) // 500)]
    spread = np.nan_to_num(some - some.mean(axis=0), posinf=0, neginf=0)
    sd = spread.std(axis=0)
    names = np.unique(exchangeable)
    axes = []
    for name in rng.permutation(names)[:_MAX_AXES]:
        columns = np.flatnonzero(exchangeable == name)
        if len(columns) == 1 and sd[columns[0]] > 0:
            axes.append(spread[:, columns[0]] @ spread / len(spread) / sd[columns[0]])
        else:
            axes.append(np.where(exchangeable == name, sd, 0))
    steps = np.array(axes)
    if len(steps) > 1:
        mixing = rng.standard_normal((_MIXED_RAYS, len(steps)))
        steps = np.vstack([steps, mixing / np.linalg.norm(mixing, axis=1, keepdims=True) @ steps])
    return np.vstack([steps, -steps])


def outer_points(centre: Array, steps: Array) -> tuple[Array, Array]:
    """Points past the reach of the draws, and the gain in log likelihood that would matter there.

    A likelihood whose average is reliable gains under 2 nats per standard deviation, so it never
    reaches this; one that jumps at a switch does.
    """
    radii = OUTER_RADII
    points = centre + radii[:, None, None] * steps
    return points.reshape(-1, len(centre)), np.repeat(2 * radii - 3, len(steps))


def hidden_gain(at_points: Array, cost: Array, best: Array) -> Array:
    """Whether each column's log likelihood at the outer points outweighs their distance."""
    return (at_points - cost[:, None]).max(axis=0) > best


def hidden_beyond(at_points: Array, typical: Array, score: Array) -> Array:
    """`hidden_gain` for likelihoods that lie far out, and are ``typical`` where their mass is.

    One whose mass is z SDs out has a score z^2 / 2 below that, and may gain z more nats per SD.
    """
    radii = np.repeat(OUTER_RADII, len(at_points) // len(OUTER_RADII))[:, None]
    with np.errstate(invalid="ignore"):
        z = np.sqrt(2 * np.maximum(typical - score, 0))
        return (at_points - (2 + z) * radii + 3).max(axis=0) > typical


def _isolated(points: Array, cloud: Array, shape: Proposal) -> Array:
    """Which points lie much farther from every draw than draws lie from their neighbours."""
    white = np.unique(cloud, axis=0) @ shape.inverse.T
    spacing = np.partition(cdist(white[:: max(1, len(white) // 200)], white), 1)[:, 1].max()
    return cdist(points @ shape.inverse.T, white).min(axis=1) > 1.5 * spacing


def has_other_mode(target: Tilted, found: Evidence) -> bool:
    """Whether a peak as high as the draws' lies outside them, across a valley."""
    unit, calibration, shape = target.unit, target.calibration, found.shape
    cloud, values, rng, seen = found.cloud.z, found.cloud.value(1), unit.rng, len(unit.source)
    own = unit.draws[: len(calibration.wide_starts), seen:]
    wide_starts = np.hstack([calibration.wide_starts, own])

    def density(z: Array) -> Array:
        return target.at(z).value(1)

    d = cloud.shape[1]
    steps = rays(cloud, target.exchangeable, rng)
    points = shape.centre + np.append(0, RADII)[:, None, None] * steps
    profile = density(points.reshape(-1, d)).reshape(len(points), -1)
    with np.errstate(invalid="ignore"):
        floor = np.minimum.accumulate(profile, axis=0)
        regained = (profile > profile[0] - 2) & (floor < np.minimum(profile, profile[0]) - 3)
    beyond = shape.squared_distance(cloud).max()
    if regained.any() and not profile[0, 0] >= values.max() - 1:
        # The mean of a curved ridge lies off it, so rays from there cross the ridge itself.
        regained &= profile > np.quantile(values, 0.1)
        regained[regained] = _isolated(points[regained], cloud, shape)
    if regained.any():
        return True
    if d > FEW_PARAMETERS:
        return False

    some = target.start[:: max(1, len(target.start) // _WIDE_DRAWS)]
    wide = some + rng.uniform(1, 4, (len(some), 1)) * (some - some.mean(axis=0))
    starts = [wide_starts[:6]]
    for candidates in (points[-2:].reshape(-1, d), wide, wide_starts):
        outside = candidates[shape.squared_distance(candidates) > 2 * beyond]
        if len(outside):
            starts.append(outside[np.argsort(-density(outside))[:5]])
    peaks, heights = ascend(
        lambda _, x: density(x),
        np.vstack(starts),
        shape.scale,
        steps=30,
        arrived=lambda x: shape.squared_distance(x) < beyond,
    )
    rival = (heights > np.quantile(values, 0.1)) & (shape.squared_distance(peaks) > beyond)
    for peak, height in zip(peaks[rival], heights[rival], strict=True):
        nearest = Proposal(peak, shape.scale).squared_distance(cloud).argmin()
        path = np.linspace(cloud[nearest], peak, 12)
        if density(path).min() < min(height, values[nearest]) - 3:
            return True
    return False
