"""Where within a step a switch changes."""

import math

from heldout.ode import layout, rodas5p
from heldout.ode.layout import STEP
from heldout.ode.runtime.control import (
    EPSILON,
    set_time,
    try_step,
)
from heldout.ode.runtime.events import cross, switches_changed
from heldout.ode.runtime.memory import Solver, doubles, integers, native
from heldout.ode.runtime.separate import separate
from heldout.ode.runtime.slots import call, copy

_PROBES, _MOST_PROBES = 4, 50  # looks at the switches within a step, for a root crossed twice
_DENSE = rodas5p.DENSE


@native
def _interpolate(w: Solver, i: int, x: float, h: float) -> None:
    """Move a state's value and slope to the share `x` of the step just tried."""
    v, k = doubles(w.v), doubles(w.scratch)
    bend = turn = 0.0
    for stage in range(rodas5p.STAGES):
        weight = _DENSE[0][stage] + x * (_DENSE[1][stage] + x * _DENSE[2][stage])
        bend += weight * k[stage * w.n + i]
        turn += (_DENSE[1][stage] + 2 * x * _DENSE[2][stage]) * k[stage * w.n + i]
    first, last = v[w.held + i], v[w.proposal + i]
    v[w.states + i] = last if x == 1.0 else first + x * (last - first + (1 - x) * bend)
    v[w.slopes + i] = (last - first + (1 - 2 * x) * bend + x * (1 - x) * turn) / h


@native
def _switches_changed_at(w: Solver, start: float, h: float, time: float) -> bool:
    """Move the states that the switches read to `time`, and look."""
    for j in range(w.n_probed):
        _interpolate(w, integers(w.probed)[j], (time - start) / h, h)
    set_time(w, time)
    return switches_changed(w)


@native
def _next_probe(w: Solver, low: float, h: float, end: float, probes: int) -> float:
    """Newton's method leads into a narrow band or a grazed threshold, which a grid would miss."""
    wait = h / _PROBES
    if probes < _MOST_PROBES:
        call(w, layout.TIME_TO_SWITCH, 0)
        wait = min(wait, doubles(w.v)[layout.RESULT])
    return min(low + wait + 1e-12 * h + 4 * EPSILON * abs(low), end)


@native
def _bound_course(w: Solver, i: int) -> None:
    """A state's interpolant lies among its Bernstein coefficients. `add_clearance` reads these."""
    v, k = doubles(w.v), doubles(w.scratch)
    a = b = c = 0.0
    for stage in range(rodas5p.STAGES):
        own = k[stage * w.n + i]
        a, b, c = a + _DENSE[0][stage] * own, b + _DENSE[1][stage] * own, c + _DENSE[2][stage] * own
    first, last = v[w.states + i], v[w.proposal + i]
    early, late = first + 0.25 * (last - first + a), last + 0.25 * (first - last + a + b + c)
    middle = 0.5 * (first + last) + (2 * a + b) * (1 / 6)
    v[w.held + i] = min(min(first, last), min(min(early, late), middle))
    v[w.slopes + i] = max(max(first, last), max(max(early, late), middle))


@native
def may_cross(w: Solver, end: float) -> bool:
    """Whether the step just tried needs a search. A switch at a known time shows at its end."""
    if not w.n_switches:
        return False
    if not w.scheduled:
        v = doubles(w.v)
        for j in range(w.n_probed):
            _bound_course(w, integers(w.probed)[j])
        v[layout.RESULT] = end if v[layout.CLOCK] else v[layout.NOW]
        call(w, layout.CLEARANCE, 0)
        return not v[layout.RESULT]
    start = w.now
    set_time(w, end)
    changed = switches_changed(w)
    set_time(w, start)
    return changed


@separate
def first_root(w: Solver, end: float) -> float:
    """The first time in the step just tried at which a switch differs; infinity if none does.

    The states' values are left as they were, and those at the root are in `held`.
    """
    v, start, root = doubles(w.v), w.now, math.inf
    copy(w, w.held, w.states, w.n, 0)
    low, probes = start, 0
    if not w.scheduled:
        _switches_changed_at(w, start, end - start, start)
    while low < end:
        high, probes = end, probes + 1
        if not w.scheduled:
            high = _next_probe(w, low, end - start, end, probes)
        if _switches_changed_at(w, start, end - start, high):
            for _ in range(80):
                middle = 0.5 * (low + high)
                if not low < middle < high:
                    break
                if _switches_changed_at(w, start, end - start, middle):
                    high = middle
                else:
                    low = middle
            if w.seats > 1:  # a shared step leaves only the probed states' stages
                copy(w, w.states, w.held, w.n, 0)
                set_time(w, start)
                try_step(w, end - start)
            for i in range(w.n):
                _interpolate(w, i, (high - start) / (end - start), end - start)
            _switches_changed_at(w, start, end - start, high)
            if w.moving_chunks:
                call(w, layout.DAMP_SLOPES, 0)
            root = high
            break
        low = high
    for i in range(w.n):
        v[w.states + i], v[w.held + i] = v[w.held + i], v[w.states + i]
    set_time(w, start)
    return root


@native
def slip(w: Solver, time: float) -> None:
    """Move on by a rounding error, in which nothing but the clocks changes."""
    doubles(w.v)[STEP] = time - w.now
    call(w, layout.MOVE_CLOCKS, 0)
    set_time(w, time)


@native
def cross_at_once(w: Solver, target: float) -> bool:
    """``time > 5`` turns just after a stop at 5. The old branch may be undefined beyond it."""
    start = w.now
    if w.n_onsets:
        copy(w, w.held, w.states, w.n, 0)
    slip(w, min(start + max(4 * EPSILON * abs(start), 1e-300), target))
    if switches_changed(w):
        call(w, layout.SLOPE, 0)
        cross(w)
        return True
    if w.n_onsets:
        copy(w, w.states, w.held, w.n, 0)
    set_time(w, start)
    return False
