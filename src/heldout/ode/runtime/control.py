"""One step: its tolerances, its length, and whether it may be taken."""

import math

import numpy as np

from heldout.ode import layout
from heldout.ode.layout import CLOCK, ERROR, NOW, STEP, Status
from heldout.ode.runtime.memory import Solver, doubles, integers, native
from heldout.ode.runtime.slots import call, copy
from heldout.ode.runtime.tape import tape_step

EPSILON = 2.0**-52
_EMPTY_SHARE = 1e-9
_BITS_OF_ONE = 1023 << 52

# A step is sudden if so many of them would fit in the time since the last jump.
_SUDDEN, _STRICTEST, _FINEST_RTOL = 100.0, 1e4, 1e-10


@native
def interrupted(w: Solver) -> bool:
    if integers(w.stop)[0]:
        w.status = Status.INTERRUPTED
    return w.status == Status.INTERRUPTED


@native
def may_step(w: Solver) -> bool:
    w.budget -= 1
    if w.budget < 0:
        w.status = Status.STEP_LIMIT
    return not interrupted(w) and w.budget >= 0


@native
def set_time(w: Solver, time: float) -> None:
    w.now = time
    v = doubles(w.v)
    if v[CLOCK]:
        v[NOW] = time


@native
def widen_tolerances(w: Solver, factor: float) -> bool:
    """Each state's absolute tolerance is atol times its peak so far, or times 1 if that is less.

    A state that is still empty goes by the fullest. Gives whether any is below atol.
    """
    states, tolerances = doubles(w.v + 8 * w.states), doubles(w.v + 8 * w.tolerances)
    atol, largest, below = w.atol, 0.0, False
    for i in range(w.n):
        largest = abs(states[i]) if abs(states[i]) > largest else largest
    empty = _EMPTY_SHARE * min(largest, 1.0)
    for i in range(w.n):  # in a form that the compiler makes vectors of
        own, widened = abs(states[i]), factor * tolerances[i]
        below |= tolerances[i] < atol
        wanted = atol * (own if own > empty else empty)
        wanted = wanted if wanted > widened else widened
        tolerances[i] = wanted if wanted < atol else atol
    return below


@native
def empty_the_traces(w: Solver) -> bool:
    """A remedy for NaN: a root of what rounding took below zero, or 1 / x^2 of a mere trace."""
    v = doubles(w.v)
    emptied = False
    for i in range(w.n):
        if v[w.states + i] != 0.0 and -10 < v[w.states + i] / v[w.tolerances + i] < 1e-40:
            v[w.states + i], emptied = 0.0, True
    return emptied


@native
def check_finite(w: Solver) -> None:
    for slot in range(w.states, w.states + w.n):
        if not math.isfinite(doubles(w.v)[slot]):
            w.status = Status.NOT_FINITE


@native
def first_step(w: Solver, span: float) -> float:
    """A hundredth of the time in which the present slopes would change the states altogether."""
    v = doubles(w.v)
    call(w, layout.SLOPE, 0)
    size, speed = 1.0, 0.0
    for i in range(w.n):
        allowed = w.atol + w.rtol * abs(v[w.states + i])
        size = max(size, abs(v[w.states + i]) / allowed)
        speed = max(speed, abs(v[w.slopes + i]) / allowed)
    h = 0.01 * min(size / speed, span)
    return max(h if h > 0.0 else 0.01 * span, 64 * EPSILON * abs(w.now))


@native
def step_error(w: Solver) -> float:
    """The squared error in tolerances. NaN for a value that is not finite or a doubtful pivot."""
    v = doubles(w.v)
    pivots = v[layout.PIVOTS]
    # On the way to a steady state we may rest at an unstable one, such as no infection.
    if pivots == layout.UNSTABLE or (pivots == layout.GROWING and not w.settling):
        return math.nan
    return v[ERROR]


@native
def step_factor(error: float) -> float:
    """``0.9 * error^-0.1`` within 4%, and next to 0 for NaN.

    A double's bits are nearly its logarithm. A true power would take a sixth of a small solve.
    """
    bits = np.float64(abs(error)).view(np.int64)
    return 0.875 * np.int64(_BITS_OF_ONE + (_BITS_OF_ONE - bits) // 10).view(np.float64)


@native
def try_step(w: Solver, h: float) -> float:
    """Gives its `step_error`."""
    doubles(w.v)[STEP] = h
    call(w, layout.ROSENBROCK, 0)
    return step_error(w)


@native
def tangents_error(w: Solver) -> float:
    """Take the tangents through the step just tried. Gives their squared error in tolerances.

    A tape has no tangents to measure. But they spike where a transition is sudden for how late it
    comes, as in a relaxation oscillator, since any input moves its time. There it is stricter.
    """
    if not w.moving_chunks or (w.taping and w.settling):
        return 0.0
    if w.taping:
        v = doubles(w.v)
        suddenness = (w.now - w.last_jump) / (_SUDDEN * v[STEP])
        return v[ERROR] * min(suddenness, _STRICTEST, w.rtol / _FINEST_RTOL) ** 2
    call(w, layout.ROSENBROCK_TANGENTS, w.moving_chunks)
    return doubles(w.v)[ERROR]


@native
def accept_step(w: Solver) -> None:
    if w.taping and w.moving_chunks:
        tape_step(w)
    copy(w, w.states, w.proposal, w.n, 0 if w.taping else w.moving_chunks)


@native
def visible_step(w: Solver, h: float, span: float) -> float:
    """The longest of h, h / 2, h / 4, ... in which no input can hide between the stages."""
    v = doubles(w.v)
    while h > 64 * EPSILON * max(abs(w.now), EPSILON * span):
        v[STEP] = h
        call(w, layout.UNSEEN, 0)
        if not v[layout.RESULT] > 1.0:
            break
        h *= 0.5
    return h
