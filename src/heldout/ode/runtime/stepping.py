"""Integration between doses: the loop over steps, and the linear shortcut.

The loop is cut where a step is taken, so that several solves can take theirs together.
"""

import math

from heldout.ode import layout
from heldout.ode.layout import CLOCK, STEP, Status
from heldout.ode.runtime.control import (
    EPSILON,
    accept_step,
    check_finite,
    empty_the_traces,
    first_step,
    interrupted,
    may_step,
    set_time,
    step_error,
    step_factor,
    tangents_error,
    try_step,
    visible_step,
    widen_tolerances,
)
from heldout.ode.runtime.events import cross
from heldout.ode.runtime.exact import can_propagate, propagate_by
from heldout.ode.runtime.gathering import note_arrival
from heldout.ode.runtime.memory import Solver, doubles, native
from heldout.ode.runtime.onsets import (
    enter_onset,
    leave_onset,
)
from heldout.ode.runtime.roots import cross_at_once, first_root, may_cross, slip
from heldout.ode.runtime.separate import separate
from heldout.ode.runtime.slots import call, copy
from heldout.ode.runtime.starting import start_inputs
from heldout.ode.runtime.watching import is_eventful, pass_stops, stop_in_step

_MOST_APPROACHES = 20  # to one root; a state that creeps over it by rounding would never arrive
_FINEST_FOR_TANGENTS = 16  # in shortest steps; more than one rejection can shrink a step by


@native
def aim_at(w: Solver, target: float) -> bool:
    """Begin to integrate to exactly `target`. Gives whether that takes steps."""
    if interrupted(w) or not w.now < target:
        return False
    if w.level_size and not w.settling and can_propagate(w, target - w.now):
        if w.watching:
            pass_stops(w, target)
        propagate_by(w, target - w.now, w.moving_chunks)
        set_time(w, target)
        w.steps += 1
        w.h = 0.0
        check_finite(w)
        return False
    w.target, w.growth, w.wary, w.approaches, w.landing = target, 6.0, 0, 0, math.inf
    return True


@separate
def propose_step(w: Solver) -> int:
    """Set up the next step, for the caller to take. Gives 0 at the target, or after a failure."""
    v, target = doubles(w.v), w.target
    while w.now < target and not w.status and may_step(w):
        stop = w.landing if w.now < w.landing < target else target
        if (w.has_stops or w.n_onsets) and v[CLOCK]:
            if cross_at_once(w, target):
                continue
            call(w, layout.STOPS, 0)
            stop = min(stop, v[layout.NEXT_STOP])
        span = stop - w.now
        if enter_onset(w, 0):
            leave_onset(w)
            if span > 100 * layout.ONSET_ROUNDING * abs(w.now):
                start_inputs(w, span)
            else:
                slip(w, stop)
                cross_at_once(w, stop)
            continue
        widen_tolerances(w, 1.0)
        if w.h == 0.0:
            w.h, w.growth = first_step(w, span), 100.0
        if w.taping and not w.settling:
            # States at rest would allow one long step, though their derivatives may be moving.
            w.h = min(w.h, max(w.step_share * (target - w.last_jump), 64 * EPSILON * abs(w.now)))
        if w.wary:  # an input has cost a step, so look before trying the next
            w.h = visible_step(w, min(w.h, 2 * span), span)
        # Two equal steps are safer than a full one and a sliver.
        w.span, w.end = span, stop if 1.1 * w.h >= span else w.now + min(w.h, 0.5 * span)
        v[STEP] = w.end - w.now
        return 1
    return 0


@separate
def conclude_step(w: Solver) -> None:
    """Accept or reject the step that was taken, pass any switch, and choose the next length."""
    v, span, end, error = doubles(w.v), w.span, w.end, step_error(w)
    h, shortest = end - w.now, max(4 * EPSILON * abs(w.now), 1e-100)
    w.steps += 1
    if w.has_inputs and v[CLOCK] and error <= 1.0:
        visible = visible_step(w, h, span)
        if visible < h:
            w.h, w.wary = visible, 1
            return

    lands = False
    if w.watching:
        if end != w.landing:
            w.landing = stop_in_step(w) if error <= 1.0 and is_eventful(w) else math.inf
            if w.landing < end:
                w.h = max(w.h, h)
                return
        lands, w.landing = w.landing < math.inf, math.inf

    root = first_root(w, end) if error <= 1.0 and may_cross(w, end) else math.inf
    if root < end and w.approaches < _MOST_APPROACHES:
        length = root - w.now
        # The interpolant is only trusted near the step's end, so approach the root again.
        if 1e-9 * h < length < 0.98 * h and length > 1e-10 * abs(root):
            w.h = 1.01 * length
            if 1.1 * w.h < span and h > 1.02 * min(w.h, 0.5 * span):
                w.approaches += 1
                return
    if root <= end:
        try_step(w, root - w.now)
        copy(w, w.proposal, w.held, w.n, 0)
    if error <= 1.0:
        worst = tangents_error(w)
        # A Hill exponent below 1 makes the tangent by a lag singular at the onset. We step
        # through that as finely as we can, since failing would cut the posterior short.
        if h > _FINEST_FOR_TANGENTS * shortest or not worst < math.inf:
            error = error if worst < error else worst

    factor = step_factor(error)
    if error <= 1.0:
        accept_step(w)
        set_time(w, min(root, end))
        # A step cut short by a stop says little about how long the next may be.
        w.h = min(h * factor, max(h * w.growth, w.h))
        w.growth = 6.0
        if root <= end:
            w.approaches = 0
            cross(w)
        elif lands:
            note_arrival(w)
    elif error == error or not empty_the_traces(w):
        w.h, w.growth = h * (factor if factor > 0.1 else 0.1 if error == error else 0.25), 1.0
        # No step follows an onset like sqrt(time - 5) from zero with relative accuracy.
        if w.h < shortest and error == error and widen_tolerances(w, 1e3):
            w.h = 16 * shortest
        elif w.h < shortest:
            w.status = Status.STEP_TOO_SMALL if error == error else Status.NOT_FINITE
            if v[layout.PIVOTS] == layout.UNSTABLE:
                w.status = Status.UNSTABLE_PIVOT


@native
def take_step(w: Solver) -> None:
    call(w, layout.ROSENBROCK, 0)
    conclude_step(w)


@native
def integrate(w: Solver, target: float) -> None:
    """Advance to exactly `target`, through any switches and events, or set the status."""
    if aim_at(w, target):
        while propose_step(w):
            take_step(w)
