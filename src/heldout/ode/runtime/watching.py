"""Where between two stops an expression peaks or crosses its level, for the solver to land there.

The search goes through intervals. The value and two derivatives at each end give a quintic, and an
interval is halved until that either rules out anything of interest or locates it to the tolerance.
"""

import math

from heldout.ode import layout
from heldout.ode.layout import ABOVE, LOOK, SPEED, Over
from heldout.ode.runtime.control import EPSILON, may_step, set_time
from heldout.ode.runtime.exact import propagate_by
from heldout.ode.runtime.gathering import note_arrival, peak_so_far
from heldout.ode.runtime.memory import Solver, doubles, native, quantity_at
from heldout.ode.runtime.separate import separate
from heldout.ode.runtime.slots import call, copy

Quintic = tuple[float, float, float, float, float, float]

_NOTHING, _HALVE = 2.0, -1.0  # in place of a share of the interval

# In tolerances. A gradient is off by the square root of what a peak is missed by.
_HIGHER, _ACROSS = 1e-3, 0.1
# What the trapezoidal rule may be off by, as a share of the slopes, if nothing is to hide inside.
_RESOLVED = 0.3
_NARROWEST = 2.0**-30  # of a step, or of a linear model's shortest time scale
_WIDEST = 2.0 ** (layout.LEVELS - 1)  # in that time scale


@native
def is_eventful(w: Solver) -> bool:
    """Whether the bounds that the step has left allow a new peak or a crossing within it."""
    v, eventful = doubles(w.v), w.any_curved != 0
    for q in range(w.n_watched):
        quantity, highest, lowest = (
            quantity_at(w.quantities, q),
            w.bounds + 2 * q,
            w.bounds + 2 * q + 1,
        )
        if v[quantity.status] and quantity.over == Over.PEAK:
            eventful |= v[highest] > peak_so_far(w, quantity)
        elif v[quantity.status]:
            eventful |= v[lowest] <= 0.0 if v[quantity.status + ABOVE] else v[highest] > 0.0
    return eventful


@native
def _quintic(w: Solver, q: int, h: float, sign: float) -> Quintic:
    """Its coefficients, in the share of the interval."""
    low, high = (
        doubles(w.v + 8 * (w.looks + LOOK * q)),
        doubles(w.v + 8 * (w.looks + LOOK * (q + w.n_watched))),
    )
    rise, a, b = sign * (high[0] - low[0]), sign * h * low[1], sign * h * high[1]
    c, d = sign * h * h * low[2], sign * h * h * high[2]
    return (
        sign * low[0],
        a,
        0.5 * c,
        10 * rise - 6 * a - 4 * b - 1.5 * c + 0.5 * d,
        -15 * rise + 8 * a + 7 * b + 1.5 * c - d,
        6 * rise - 3 * a - 3 * b - 0.5 * c + 0.5 * d,
    )


@native
def _value(p: Quintic, s: float) -> float:
    return p[0] + s * (p[1] + s * (p[2] + s * (p[3] + s * (p[4] + s * p[5]))))


@native
def _derivative(p: Quintic) -> Quintic:
    return p[1], 2 * p[2], 3 * p[3], 4 * p[4], 5 * p[5], 0.0


@native
def _root(p: Quintic, level: float, low: float, high: float) -> float:
    """Newton's method, kept between two shares at which `p` is on either side of `level`."""
    before, beyond = _value(p, low) - level, _value(p, high) - level
    slope, rising, share = _derivative(p), beyond > 0.0, before / (before - beyond)
    s = low + (high - low) * (share if 0.0 < share < 1.0 else 0.5)
    for _ in range(60):
        gap = _value(p, s) - level
        low, high = (low, s) if (gap > 0.0) == rising else (s, high)
        after = s - gap / _value(slope, s)
        if abs(after - s) <= 1e-6 * s:
            return after
        s = after if low < after < high else 0.5 * (low + high)
    return s


@native
def _top(p: Quintic) -> float:
    """The share at which it is highest of those at which it turns down; 0 if it never does."""
    slope, top, rising = _derivative(p), 0.0, p[1] > 0.0
    for part in range(1, 5):
        was_rising, rising = rising, _value(slope, 0.25 * part) > 0.0
        if was_rising and not rising:
            s = _root(slope, 0.0, 0.25 * (part - 1), 0.25 * part)
            top = s if not top or _value(p, s) > _value(p, top) else top
    return top


@native
def _examine(w: Solver, q: int, h: float, exact: int, narrowest: int) -> float:
    """The share of the interval at which to stop, or a code. `exact` is for a polynomial."""
    v, quantity = doubles(w.v), quantity_at(w.quantities, q)
    low, high = w.looks + LOOK * q, w.looks + LOOK * (q + w.n_watched)
    is_peak, tolerance = quantity.over == Over.PEAK, min(v[high + 3], v[low + 3])
    sign = -1.0 if v[quantity.status + ABOVE] else 1.0
    bar = peak_so_far(w, quantity) + _HIGHER * tolerance if is_peak else _ACROSS * tolerance
    first, last = sign * v[low], sign * v[high]
    if not is_peak and first >= bar:
        bar = _ACROSS * v[low + 3]
    a, b = sign * h * v[low + 1], sign * h * v[high + 1]
    c, d = sign * h * h * v[low + 2], sign * h * h * v[high + 2]
    rise, slopes, bends = last - first, abs(a) + abs(b), abs(c) + abs(d)
    if not slopes + bends + abs(rise) < math.inf:  # as ln(C) is at the first dose
        moves = _HIGHER * v[low + 3] <= abs(a) + abs(c) < math.inf
        moves |= _HIGHER * v[high + 3] <= abs(b) + abs(d) < math.inf
        return _HALVE if moves and not narrowest else _NOTHING
    if not quantity.curved and max(first, last) + slopes + bends <= bar:
        return _NOTHING
    if first > bar and (a <= 0.0 or not is_peak):
        return 0.0
    trusted = exact + narrowest > 0 or slopes + bends + abs(rise) <= _HIGHER * tolerance
    off, bend_off = abs(rise - 0.5 * (a + b)), abs(b - a - 0.5 * (c + d))
    if not trusted and (
        off > _RESOLVED * slopes + 1e-300 or bend_off > _RESOLVED * (slopes + bends)
    ):
        return _HALVE
    # The slope lies among its Bernstein coefficients.
    inner = a + 0.25 * c, 5 * rise - 2 * (a + b) + 0.25 * (d - c), b - 0.25 * d
    later, flattest = max(b, *inner), min(a, b, *inner)
    # Just after a stop at a peak, a trace of slope is left. It adds less than a^2 / (4 |later|).
    falls = later <= 0.0 and (
        a <= 0.0 or (first <= bar and a * a <= -4 * later * _HIGHER * tolerance)
    )
    crosses = not is_peak and last > bar
    if not crosses and (flattest >= 0.0 or falls):
        return _NOTHING
    fifth = abs(rise - 0.5 * (a + b) + (d - c) / 12)
    rough = not trusted and max(fifth / (10 * w.rtol), 20 * bend_off) > slopes + bends
    if rough and (crosses or (a > 0.0 > b and max(first, last) > bar)):
        return _HALVE
    p = _quintic(w, q, h, sign)
    top = _top(p) if flattest < 0.0 else 0.0
    height = _value(p, top) if top else -math.inf
    # Near its ends the quintic is exact, as it is just after a peak.
    if rough and height + (off + bend_off) * min(8 * top, 8 - 8 * top, 1.0) ** 3 > bar:
        return _HALVE
    if not crosses and height <= bar:
        return _NOTHING
    if is_peak:
        return top
    return _root(p, bar, 0.0, top if height > bar else 1.0)


@separate
def _examine_all(w: Solver, h: float, exact: int, narrowest: int) -> float:
    """The first stop."""
    share = _NOTHING
    for q in range(w.n_watched):
        if doubles(w.v)[quantity_at(w.quantities, q).status]:
            share = min(share, _examine(w, q, h, exact, narrowest))
    return share


@native
def _examine_part(w: Solver, part: float, exact: bool, narrowest: bool) -> float:
    """The first stop in a part of a step. The speeds there, or else at its end, are noted."""
    v, share = doubles(w.v), _examine_all(w, part, int(exact), int(narrowest))
    for q in range(w.n_watched if share != _HALVE else 0):
        quantity = quantity_at(w.quantities, q)
        if quantity.over == Over.TIME_ABOVE:
            speed = v[w.looks + LOOK * (q + w.n_watched) + 1]
            if share < 1.0:
                speed = _value(_derivative(_quintic(w, q, part, 1.0)), share) / part
            v[quantity.status + SPEED] = speed / v[layout.STEP]
    return share


@native
def _move_on(w: Solver) -> None:
    v, size = doubles(w.v + 8 * w.looks), LOOK * w.n_watched
    for i in range(size):
        v[i] = v[size + i]


@native
def _note_start(w: Solver) -> None:
    """A turn or a crossing can fall between one step's interpolant and the next's."""
    v, wanted = doubles(w.v), False
    for q in range(w.n_watched):
        quantity, look = quantity_at(w.quantities, q), w.looks + LOOK * q
        if v[quantity.status] and quantity.over == Over.PEAK:
            wanted |= v[look + 1] <= 0.0 and v[look] > peak_so_far(w, quantity)
        elif v[quantity.status]:
            wanted |= (v[look] > 0.0) != (v[quantity.status + ABOVE] != 0.0)
    if wanted:
        note_arrival(w)


@native
def _stop(w: Solver, elapsed: float) -> float:
    return w.now + max(elapsed, 4 * EPSILON * abs(w.now))


@separate
def stop_in_step(w: Solver) -> float:
    """The first time within the step just tried at which to take note; else infinity."""
    v = doubles(w.v)
    h, w.propagated = v[layout.STEP], 0
    call(w, layout.LOOK_AT_ENDS, 0)
    _note_start(w)
    if not w.any_curved:
        share = _examine_part(w, 1.0, True, False)
        return _stop(w, share * h) if share <= 1.0 else math.inf
    # Widths grow gradually, from step to step too, or a rhythm could pass unseen.
    done, width = 0.0, w.reach / h if w.reach else 0.125
    while done < 1.0:
        part = min(width, 1.0 - done)
        if part < 1.0:
            if not may_step(w):
                break
            v[layout.EVENT_TIME] = min(done + part, 1.0)
            call(w, layout.LOOK_WITHIN, 0)
        share = _examine_part(w, part, False, part <= _NARROWEST)
        if share == _HALVE:
            width = 0.5 * part
            continue
        width = max(width, 2 * part)
        w.reach = width * h
        if share <= 1.0:
            return _stop(w, (done + share * part) * h)
        done = 1.0 if part == 1.0 - done else done + part
        _move_on(w)
    return math.inf


@native
def _first_width(w: Solver, span: float) -> float:
    width = w.reach or 8 * w.unit
    widest = min(2 * span if w.reach or not w.any_curved else span / 64, _WIDEST * w.unit)
    while width > widest:
        width *= 0.5
    return width


@native
def _visit(w: Solver, start: float, stop: float) -> None:
    """Take note at `stop`, on a detour from the values at `start` that the proposal holds.

    Only the values go on from there. The solve itself keeps to the times whose exponentials it has.
    """
    copy(w, w.states, w.proposal, w.n, 0)
    copy(w, w.proposal, w.states, w.n, w.moving_chunks)
    propagate_by(w, stop - start, w.moving_chunks)
    set_time(w, stop)
    note_arrival(w)
    copy(w, w.slopes, w.states, w.n, 0)
    copy(w, w.states, w.proposal, w.n, w.moving_chunks)
    copy(w, w.states, w.slopes, w.n, 0)
    call(w, layout.LOOK_NOW, 0)


@separate
def pass_stops(w: Solver, target: float) -> None:
    """Take note at each stop of a linear model before `target`, and come back.

    A width that is a power of 2 costs one product. The slopes' slots hold an interval's start.
    """
    w.propagated = 1
    if target <= w.searched:
        return
    start, span = w.now, target - w.now
    width, narrowest = _first_width(w, span), _NARROWEST * min(w.unit, span)
    copy(w, w.proposal, w.states, w.n, 0)
    call(w, layout.LOOK_NOW, 0)
    done, doubted, share, w.reach = 0.0, 0.0, _NOTHING, width
    while done < span and may_step(w):
        if share == _HALVE:
            copy(w, w.states, w.slopes, w.n, 0)
        else:
            copy(w, w.slopes, w.states, w.n, 0)
            _move_on(w)
        propagate_by(w, width, 0)
        call(w, layout.LOOK_NOW, 0)
        share = _examine_all(w, width, 0, int(width <= narrowest))
        if share == _HALVE:
            doubted, width = done + width, 0.5 * width
        elif share <= 1.0:
            stop = _stop(w, start - w.now + done + share * width)
            if not stop < target:
                break
            _visit(w, start, stop)
            done, doubted, width = stop - start, 0.0, _first_width(w, span)
        elif (done := done + width) >= doubted:
            w.reach = max(2 * width, 0.5 * w.reach)
            width *= 2 if 2 * width <= span else 1
    copy(w, w.states, w.proposal, w.n, 0)
    set_time(w, start)
    w.searched = start + done
