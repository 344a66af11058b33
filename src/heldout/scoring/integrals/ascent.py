"""Climb many log densities at once."""

from collections.abc import Callable

import numpy as np

from heldout.arrays import Array

type Height = Callable[[Array, Array], Array]
"""``height(which, x)``: the log density of problem ``which[i]`` at ``x[i]``."""
type Sloped = Callable[[Array, Array], tuple[Array, Array]]
"""A `Height` that also gives its slopes along the columns of the climb's scale."""


def _stencil(height: Height, which: Array, x: Array, offsets: Array) -> Array:
    points = (x[:, None] + offsets).reshape(-1, x.shape[1])
    return height(np.repeat(which, offsets.shape[-2]), points).reshape(len(x), -1)


def ascend(
    height: Height,
    start: Array,
    scale: Array,
    steps: int,
    delta: float = 1e-3,
    arrived: Callable[[Array], Array] | None = None,
) -> tuple[Array, Array]:
    """`climb` from function values alone.

    Differences are taken over ``delta`` of the scale, wide enough to stand above an ODE solver's
    error.
    """
    offsets = np.vstack([np.zeros(start.shape[1]), delta * scale.T])

    def sloped(which: Array, x: Array) -> tuple[Array, Array]:
        values = _stencil(height, which, x, offsets)
        return values[:, 0], (values[:, 1:] - values[:, :1]) / delta

    return climb(sloped, start, scale, steps, 0.01 / delta if delta < 0.005 else 30.0, arrived)


def climb(
    sloped: Sloped,
    start: Array,
    scale: Array,
    steps: int,
    first_reach: float = 10.0,
    arrived: Callable[[Array], Array] | None = None,
) -> tuple[Array, Array]:
    """BFGS from each row of ``start``; returns the points reached and their heights.

    ``scale @ scale.T`` is the first guess at the inverse curvature, and ``first_reach`` the longest
    first step in that scale. A climb also ends where ``arrived`` is true.
    """
    n, k = start.shape

    def measure(which: Array, u: Array) -> tuple[Array, Array]:
        value, slope = sloped(which, start[which] + u @ scale.T)
        return value, np.where(np.isfinite(slope), slope, 0)

    u, reach = np.zeros((n, k)), np.full(n, first_reach)
    inverse = np.tile(np.eye(k), (n, 1, 1))
    with np.errstate(all="ignore"):
        value, slope = measure(np.arange(n), u)
        active = np.flatnonzero(np.isfinite(value))
        for _ in range(steps):
            step = np.einsum("nij,nj->ni", inverse[active], slope[active])
            length = np.linalg.norm(step, axis=1)
            step *= np.minimum(1, reach[active] / length)[:, None]
            rising = np.einsum("ni,ni->n", step, slope[active]) > 0.01
            if arrived is not None:
                rising &= ~arrived(start[active] + u[active] @ scale.T)
            active, step = active[rising], step[rising]
            if not len(active):
                break
            new_value, new_slope = measure(active, u[active] + step)
            better = new_value > value[active]
            reach[active] = np.linalg.norm(step, axis=1) * np.where(better, 3, 0.25)
            moved, s = active[better], step[better]
            inverse[moved] = _bfgs(inverse[moved], s, slope[moved] - new_slope[better])
            u[moved] += s
            value[moved], slope[moved] = new_value[better], new_slope[better]
    return start + u @ scale.T, value


def _bfgs(inverse: Array, s: Array, change: Array) -> Array:
    curvature = np.einsum("ni,ni->n", s, change)
    rho = np.where(curvature > 1e-12, 1 / curvature, 0)[:, None, None]
    left = np.eye(s.shape[1]) - rho * s[:, :, None] * change[:, None, :]
    return left @ inverse @ left.transpose(0, 2, 1) + rho * s[:, :, None] * s[:, None, :]


def local_scale(height: Height, x: Array, scale: Array, widest: float) -> Array:
    """For each row of ``x``, a square root of the inverse curvature of its log density.

    Differences span half of ``scale``. No direction comes out over ``widest`` times that scale.
    """
    n, k = x.shape
    first, second = np.triu_indices(k, 1)
    axes = 0.5 * np.eye(k)
    offsets = np.vstack([np.zeros(k), axes, -axes, axes[first] + axes[second]]) @ scale.T
    values = _stencil(height, np.arange(n), x, offsets)
    with np.errstate(invalid="ignore"):
        values = values - values[:, :1]
        up, down, pairs = values[:, 1 : k + 1], values[:, k + 1 : 2 * k + 1], values[:, 2 * k + 1 :]
        curvature = np.zeros((n, k, k))
        curvature[:, first, second] = up[:, first] + up[:, second] - pairs
        curvature += curvature.transpose(0, 2, 1)
        curvature[:, np.arange(k), np.arange(k)] = -(up + down)
    curvature *= 4
    curvature[~np.isfinite(curvature).all(axis=(1, 2))] = np.eye(k)
    sizes, directions = np.linalg.eigh(curvature)
    return scale @ (directions / np.sqrt(np.clip(np.abs(sizes), widest**-2, 1e12))[:, None, :])
