"""Switches and events, and what a discontinuity at a moving time does to the tangents.

If something happens at a time tau that depends on the inputs, the states just before it move by
``f dtau`` more than their tangents say. We add that, make the change with the time carrying the
tangent dtau, and take away ``f dtau`` for the new slope. That covers lags, the ends of infusions,
piecewise inputs and state-triggered events alike.
"""

from heldout.ode import layout
from heldout.ode.layout import NOW, Status
from heldout.ode.runtime.gathering import note_arrival, note_goal, note_jump
from heldout.ode.runtime.memory import Solver, doubles, event_at, native
from heldout.ode.runtime.onsets import slopes_at_jump
from heldout.ode.runtime.pending import cancel, schedule, set_alarm, take_soonest
from heldout.ode.runtime.separate import separate
from heldout.ode.runtime.slots import add_tangents, call, clear_tangents, copy
from heldout.ode.runtime.tape import NO_SNAPSHOT

_LONGEST_CASCADE = 10_000

# Rows of slots after the triggers, with one for each event. A cause is 1 more than the number of
# the switch that triggered the event, and its tangent is that switch's dtau.
_PRIORITY, _BEFORE, _WAITING, _CAUSE = 1, 2, 3, 4
_DELAY = -1  # as a cause; each has a dtau of its own


@native
def trust_slopes(w: Solver) -> None:
    """Take the slopes' slots as the slopes before a jump. They are kept in the proposal's."""
    copy(w, w.proposal, w.slopes, w.n, 0)
    call(w, layout.SLOPE, 0)
    copy(w, w.held, w.slopes, w.n, 0)


@separate
def follow_time(w: Solver, sign: float) -> None:
    """Add (or take away) the states' movement along the time's tangent.

    A slope may be known better than the right-hand side gives it, so it stands until that changes.
    """
    v = doubles(w.v)
    slopes_at_jump(w)
    for i in range(w.n):
        if v[w.slopes + i] != v[w.held + i]:
            v[w.held + i] = v[w.proposal + i] = v[w.slopes + i]
        add_tangents(w, w.states + i, sign * v[w.proposal + i], NOW)
    if sign < 0:
        clear_tangents(w, NOW, 1)


@native
def switches_changed(w: Solver) -> bool:
    v = doubles(w.v)
    call(w, layout.OBSERVE_SWITCHES, 0)
    changed = False
    for j in range(w.n_switches):
        seen = v[w.seen + j]
        changed |= seen != v[w.switches + j] and seen == seen
    return changed


@native
def _adopt_switches(w: Solver) -> None:
    """One switch can feed another, so repeat until none changes. Those held back wait."""
    v = doubles(w.v)
    held_back = w.seen + w.n_switches
    for _ in range(w.n_switches):
        call(w, layout.OBSERVE_SWITCHES, 0)
        changed = False
        for j in range(w.n_switches):
            if v[held_back + j] == 0.0 and v[w.switches + j] != v[w.seen + j]:
                v[w.switches + j], changed = v[w.seen + j], True
        if not changed:
            break


@native
def arm_events(w: Solver) -> None:
    v, w.n_pending = doubles(w.v), 0
    for e in range(w.n_events):
        v[w.triggers + _BEFORE * w.n_events + e] = event_at(w.events, e).initially
        v[w.triggers + _WAITING * w.n_events + e] = v[w.triggers + _CAUSE * w.n_events + e] = 0.0
        if event_at(w.events, e).due:
            set_alarm(w, e)


@native
def _take_time_from(w: Solver, slot: int, cause: int) -> None:
    """Events that coincide may have different causes, so each acts with the dtau of its own."""
    if w.crossing and (cause != w.cause or cause == _DELAY):
        if w.cause:
            follow_time(w, -1.0)
        add_tangents(w, NOW, 1.0, slot)
        follow_time(w, 1.0)
        w.cause = cause


@native
def _note_cause(w: Solver, slot: int, cause: int) -> None:
    clear_tangents(w, slot, 1)
    add_tangents(w, slot, 1.0, NOW)
    doubles(w.v)[slot] = cause


@native
def _trigger(w: Solver, e: int, timeless: bool) -> None:
    v, event, cause = doubles(w.v), event_at(w.events, e), w.triggers + _CAUSE * w.n_events + e
    if w.crossing and not v[cause]:  # an event that has just fired
        _note_cause(w, cause, w.cause)
    _take_time_from(w, cause, int(v[cause]))
    if event.early:
        call(w, event.kernel, w.chunks)
    if event.due:
        schedule(w, e, timeless)
        v[cause] = 0.0


@native
def _fire(w: Solver, e: int) -> None:
    v, event, cause = doubles(w.v), event_at(w.events, e), w.triggers + _CAUSE * w.n_events + e
    if event.due:
        _take_time_from(w, event.due, _DELAY)
        take_soonest(w, e)
    else:
        _take_time_from(w, cause, int(v[cause]))
    if not event.early:
        call(w, event.kernel, w.chunks)
    call(w, event.kernel + 1, w.chunks)
    v[w.triggers + _WAITING * w.n_events + e] = v[cause] = 0.0


@native
def _next_event(w: Solver, timeless: bool) -> int:
    """Take note of the triggers. Gives the event to fire, by priority and then by place, or -1."""
    v, first = doubles(w.v), -1
    priority, before = w.triggers + _PRIORITY * w.n_events, w.triggers + _BEFORE * w.n_events
    waiting = w.triggers + _WAITING * w.n_events
    call(w, layout.TRIGGERS, 0)
    for e in range(w.n_events):
        event, active = event_at(w.events, e), v[w.triggers + e]
        if timeless and event.timed:
            continue
        if active and not v[before + e]:
            v[waiting + e] = 1.0
            _trigger(w, e, timeless)
        elif not active and not event.persistent:
            v[waiting + e] = 0.0
            cancel(w, e)
        v[before + e] = active
        if event.due:
            v[waiting + e] = v[event.is_due]
        if v[waiting + e] and (first < 0 or v[priority + e] > v[priority + first]):
            first = e
    if first >= 0 and event_at(w.events, first).writes:
        chosen = event_at(w.events, first)
        for e in range(first + 1, w.n_events):
            other = event_at(w.events, e)
            is_tied = v[waiting + e] != 0.0 and v[priority + e] == v[priority + first]
            if is_tied and (chosen.writes & other.feels or other.writes & chosen.feels):
                w.status = Status.RANDOM_ORDER
    return first


@separate
def _fire_all(w: Solver) -> None:
    if w.now == w.pause:
        _adopt_switches(w)
        return
    v = doubles(w.v)
    # A steady state before time starts must not feel what is set to happen at a given time.
    timeless = w.cycling != 0 or v[layout.CLOCK] == 0.0
    for _ in range(_LONGEST_CASCADE):
        _adopt_switches(w)
        first = _next_event(w, timeless)
        if first < 0 or w.status:
            return
        _fire(w, first)
    w.status = Status.ENDLESS_EVENTS


@native
def react(w: Solver) -> None:
    """After any jump: bring the switches up to date and fire the events that are due."""
    w.h, w.last_jump, w.snapshot = 0.0, w.now, NO_SNAPSHOT
    if w.n_switches or w.n_events:
        _fire_all(w)
    note_jump(w)


@native
def _time_the_crossing(w: Solver, switch: int) -> None:
    """The gap stays at its root as the inputs move, so ``dtau = -d(gap) / (d gap / dt)``."""
    call(w, layout.GAPS, w.moving_chunks)
    speed = doubles(w.v)[w.gaps + w.n_switches + switch]
    if speed != 0.0:
        add_tangents(w, NOW, -1.0 / speed, w.gaps + switch)


@native
def _note_rising_triggers(w: Solver, switch: int) -> None:
    v, causes = doubles(w.v), w.triggers + _CAUSE * w.n_events
    call(w, layout.TRIGGERS, 0)
    for e in range(w.n_events):
        if not v[w.triggers + e] > v[w.triggers + _BEFORE * w.n_events + e]:
            v[causes + e] = 0.0
        elif not v[causes + e]:
            _note_cause(w, causes + e, switch + 1)


@separate
def cross(w: Solver) -> None:
    """Pass the roots at the present time. Each switch has its own dtau, so they go one by one.

    The slopes' slots hold the slopes on arrival.
    """
    note_goal(w)
    if w.moving_chunks:
        v = doubles(w.v)
        trust_slopes(w)
        held_back = w.seen + w.n_switches
        call(w, layout.OBSERVE_SWITCHES, 0)
        first, last = w.n_switches, -1
        for j in range(w.n_switches):
            v[held_back + j] = v[w.seen + j] != v[w.switches + j]
            if v[held_back + j]:
                first, last = min(first, j), j
        # Events wait for the last switch, but take their dtau from the one that triggered them.
        for e in range(w.n_events):
            v[w.triggers + _CAUSE * w.n_events + e] = 0.0
        for j in range(w.n_switches):
            if v[held_back + j]:
                _time_the_crossing(w, j)
                follow_time(w, 1.0)
                if j == first:  # between two switches an expression may have a value it never takes
                    note_arrival(w)
                v[held_back + j] = 0.0
                _adopt_switches(w)
                if j == last:
                    note_jump(w)
                _note_rising_triggers(w, j)
                follow_time(w, -1.0)
    elif w.watching:
        note_arrival(w)
        _adopt_switches(w)
        note_jump(w)
    w.crossing, w.cause = w.moving_chunks, 0
    react(w)
    w.crossing = 0
    if w.cause:
        follow_time(w, -1.0)
