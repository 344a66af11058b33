"""Quantities over windows: integrals, peaks, times above a level, and changes.

A quantity runs from its latest opening. There, what ran before is gathered into the register of
each window that is still open. So a late, small integral is never the difference of two large ones.

Of all that happens at one time, a peak sees only the value on arriving and the value on leaving. So
the order of doses, events and covariates there does not matter.
"""

import math
from typing import Any

from heldout.ode import layout
from heldout.ode.event_plan import Action
from heldout.ode.layout import (
    ABOVE,
    ARRIVING,
    JUMPED,
    LEAVING,
    MASK_BITS,
    NO_REGISTER,
    NOW,
    RESULT,
    SPEED,
    Over,
)
from heldout.ode.runtime.control import EPSILON
from heldout.ode.runtime.memory import Solver, doubles, native, quantity_at
from heldout.ode.runtime.separate import separate
from heldout.ode.runtime.slots import add, call, clear, copy

_AT_THE_LEVEL = 1e-3  # in tolerances; what rests at its level is not above it by rounding


_is_later = native(layout.is_later)


@native
def _higher(w: Solver, slot: int, other: int) -> int:
    """The first of two equal peaks stands, and NaN always does."""
    v = doubles(w.v)
    return other if not v[other] <= v[slot] and v[slot] == v[slot] else slot


@native
def _raise_to(w: Solver, slot: int, other: int) -> None:
    if _higher(w, slot, other) == other:
        copy(w, slot, other, 1, w.chunks)


@native
def _take(w: Solver, quantity: Any, slot: int) -> None:
    """Put x, whose value has just been found, in a slot with its tangents."""
    if w.chunks:
        call(w, quantity.kernel, w.chunks)
    copy(w, slot, RESULT, 1, w.chunks)


@native
def peak_so_far(w: Solver, quantity: Any) -> float:
    return max(doubles(w.v)[quantity.running], doubles(w.v)[quantity.status + LEAVING])


@separate
def _note_peak(w: Solver, q: int, smooth: int) -> None:
    v, quantity = doubles(w.v), quantity_at(w.quantities, q)
    running, leaving = quantity.running, quantity.status + LEAVING
    if _is_later(w.now, v[quantity.status + JUMPED]):
        _raise_to(w, running, leaving)
        v[leaving] = -math.inf
    elif smooth:
        return
    call(w, quantity.kernel, 0)
    if not smooth:
        v[quantity.status + JUMPED] = w.now
        if v[RESULT] == v[leaving]:  # its tangents go with the time of the jump that made it
            return
        v[leaving] = -math.inf
    if _higher(w, running, RESULT) == RESULT:
        _take(w, quantity, running if smooth else leaving)


@separate
def _note_level(w: Solver, q: int, smooth: int) -> None:
    """The time above is what runs, plus the present time while x is above.

    A crossing that is `smooth` was just before now, where one step of Newton's method puts it.
    """
    v, quantity = doubles(w.v), quantity_at(w.quantities, q)
    running = quantity.running
    call(w, quantity.kernel, 0)
    x = v[RESULT]
    if x != x:
        v[running] = x
    elif (x > 0.0) != (v[quantity.status + ABOVE] != 0.0):
        call(w, quantity.kernel + 1, 0)
        if 0.0 < x <= _AT_THE_LEVEL * v[RESULT] < math.inf:
            return
        v[quantity.status + ABOVE], sign = x > 0.0, -1.0 if x > 0.0 else 1.0
        add(w, running, sign, NOW)
        speed, w.searched = v[quantity.status + SPEED], -math.inf
        if smooth and w.propagated:
            call(w, layout.LOOK_NOW, 0)
            speed = v[w.looks + layout.LOOK * (q + w.n_watched) + 1]
        if smooth and abs(x / speed) <= 2 * (w.now - w.last_jump) and sign * speed < 0.0:
            call(w, quantity.kernel, w.chunks)
            add(w, running, -sign / speed, RESULT)


@native
def _note(w: Solver, q: int, smooth: int) -> None:
    if quantity_at(w.quantities, q).over == Over.PEAK:
        _note_peak(w, q, smooth)
    else:
        _note_level(w, q, smooth)


@separate
def note_all(w: Solver, smooth: int) -> None:
    for q in range(w.n_watched):
        if doubles(w.v)[quantity_at(w.quantities, q).status]:
            _note(w, q, smooth)
    if not smooth:
        w.reach, w.searched = 0.0, -math.inf


@native
def note_arrival(w: Solver) -> None:
    """Take note of where the states have flowed to. At a turn, the time needs no tangent."""
    if w.watching:
        note_all(w, 1)


@native
def note_jump(w: Solver) -> None:
    if w.watching:
        note_all(w, 0)


@separate
def _take_awaited(w: Solver) -> None:
    v = doubles(w.v)
    for q in range(w.n_quantities):
        quantity, awaited = quantity_at(w.quantities, q), w.awaited >> q % MASK_BITS & 1
        if awaited and quantity.over == Over.PEAK:
            call(w, quantity.kernel, 0)
            v[quantity.status + ARRIVING] = v[RESULT]
            if not v[RESULT] < v[quantity.running]:
                _take(w, quantity, quantity.status + ARRIVING)
        elif awaited:
            v[NOW] = w.now - 4 * EPSILON * abs(w.now)  # no switch holds back its own `time >= 24`
            call(w, quantity.kernel, w.chunks)
            copy(w, quantity.status + ARRIVING, RESULT, 1, w.chunks)
            v[NOW] = w.now
    w.awaited = 0


@native
def note_goal(w: Solver) -> None:
    """If the goal has just been reached, take the values that are awaited there."""
    if w.awaited and not _is_later(w.goal, w.now):
        _take_awaited(w)


@native
def _empty(w: Solver, quantity: Any, slot: int) -> None:
    clear(w, slot, 1)
    if quantity.over == Over.PEAK:
        doubles(w.v)[slot] = -math.inf


@native
def _gather(w: Solver, quantity: Any, slot: int) -> None:
    if quantity.over == Over.PEAK:
        _raise_to(w, slot, quantity.running)
    else:
        add(w, slot, 1.0, quantity.running)
        doubles(w.v)[slot] += w.now * doubles(w.v)[quantity.status + ABOVE]


@native
def _set_running(w: Solver, quantity: Any, runs: int) -> None:
    v = doubles(w.v)
    if quantity.over <= Over.TIME_ABOVE:
        w.watching += runs - int(v[quantity.status])
        w.reach, w.searched = 0.0, -math.inf
    v[quantity.status], v[quantity.status + ABOVE] = runs, 0.0


@native
def recall(w: Solver, q: int, register: int) -> None:
    """Fill in the result that outputs read. A window without length has no register."""
    quantity, slot = quantity_at(w.quantities, q), w.registers + q + register * w.n_quantities
    runs, arriving = doubles(w.v)[quantity.status] != 0.0, quantity.status + ARRIVING
    if register == NO_REGISTER and quantity.over == Over.PEAK:
        call(w, quantity.kernel, w.chunks)
        copy(w, quantity.result, RESULT, 1, w.chunks)
    elif register == NO_REGISTER:
        clear(w, quantity.result, 1)
    elif quantity.over == Over.PEAK:
        # A window's end stays put, even if a jump that is there would move with the inputs.
        best = _higher(w, arriving, slot)
        copy(w, quantity.result, _higher(w, best, quantity.running) if runs else best, 1, w.chunks)
    elif quantity.over == Over.CHANGE:
        copy(w, quantity.result, arriving, 1, w.chunks)
        add(w, quantity.result, -1.0, slot)
    else:
        copy(w, quantity.result, slot, 1, w.chunks)
        if runs:
            _gather(w, quantity, quantity.result)


@separate
def keep_window(w: Solver, action: int, q: int, register: int, count: int) -> None:
    """One of the other actions on a quantity's `register`, or on its first `count` registers."""
    v, quantity, first = doubles(w.v), quantity_at(w.quantities, q), w.registers + q
    slot, is_peak = first + register * w.n_quantities, quantity.over == Over.PEAK
    if action == Action.KEEP:
        if count:
            call(w, quantity.kernel, w.chunks)
        copy(w, slot, RESULT if count else quantity.status + ARRIVING, 1, w.chunks)
    else:
        if v[quantity.status]:
            if is_peak and action == Action.OPEN:
                _raise_to(w, quantity.running, quantity.status + LEAVING)
            for other in range(count):
                if action == Action.PAUSE or other != register:
                    _gather(w, quantity, first + other * w.n_quantities)
        _set_running(w, quantity, int(action == Action.OPEN))
        if action == Action.OPEN:
            if register != NO_REGISTER:
                _empty(w, quantity, slot)
            _empty(w, quantity, quantity.running)
            if quantity.over <= Over.TIME_ABOVE:
                v[quantity.status + LEAVING] = -math.inf
                _note(w, q, 0)
