"""Doses in progress, and steady states.

A dose record becomes a series: dose k starts at ``START + k * INTERVAL`` and, if an infusion,
ends at ``END + k * INTERVAL``. Counting those started and ended is enough, however they overlap.
"""

import math
from typing import Any

from heldout.ode import layout
from heldout.ode.layout import ACCUMULATES, LANES, NEGLIGIBLE, NOW, SAME_TIME, Status
from heldout.ode.runtime.control import EPSILON, set_time, try_step, widen_tolerances
from heldout.ode.runtime.events import follow_time, react, trust_slopes
from heldout.ode.runtime.gathering import note_arrival, note_goal
from heldout.ode.runtime.memory import Solver, doubles, integers, native
from heldout.ode.runtime.periodic import LEAPS, can_leap, leap
from heldout.ode.runtime.separate import separate
from heldout.ode.runtime.slots import add, add_tangents, call, clear, copy, has_tangent, lanes
from heldout.ode.runtime.stepping import aim_at, integrate, propose_step, take_step
from heldout.ode.runtime.tape import tape_repeat, tape_step

# The slots of a series. The first four have tangents.
AMOUNT, RATE, START, END, INTERVAL, COUNT, STARTED, ENDED, STATE, BOLUS, SERIES_SLOTS = range(11)

MOST_CYCLES = 100_000
LONGEST_WAIT = 1e15
_LONGEST_STEP = 1e6  # in the model's shortest time scale; beyond it rounding moves conserved totals
_LONG_STEPS = 4


@native
def update_infusions(w: Solver) -> None:
    """Summed afresh, since adding and subtracting rates would leave a rounding error running."""
    v = doubles(w.v)
    clear(w, w.infusions, w.n)
    for i in range(w.first_dose, w.n_doses):
        series = w.doses + i * SERIES_SLOTS
        running = v[series + STARTED] - v[series + ENDED]
        if running:
            add(w, w.infusions + int(v[series + STATE]), running, series + RATE)


@native
def _drop_if_finished(w: Solver, series: int) -> None:
    """The last series takes its place."""
    v = doubles(w.v)
    if v[series + ENDED] >= v[series + COUNT] and not w.cycling:
        w.n_doses -= 1
        copy(w, series, w.doses + w.n_doses * SERIES_SLOTS, SERIES_SLOTS, w.chunks)


@native
def set_off(w: Solver, state: int, off: float) -> None:
    """Turn a state off (1) or on (0), which changes the coefficients of the equations."""
    v = doubles(w.v)
    if v[w.off + state] != off:
        v[w.off + state], w.unit = off, 0.0
        call(w, layout.CONSTANTS, w.chunks)


@native
def turn_off(w: Solver, state: int) -> None:
    """Doses into the state that have yet to start stay pending."""
    v = doubles(w.v)
    set_off(w, state, 1.0)
    clear(w, w.states + state, 1)
    for i in range(w.n_doses - 1, w.first_dose - 1, -1):
        series = w.doses + i * SERIES_SLOTS
        if v[series + STATE] == state:
            v[series + ENDED] = v[series + STARTED]
            _drop_if_finished(w, series)
    update_infusions(w)


@native
def _give(w: Solver, series: int, edge: int) -> None:
    """The series' next bolus, or the `edge` (START or END) of an infusion."""
    v = doubles(w.v)
    moving = has_tangent(w, series + edge)
    if moving:
        add_tangents(w, NOW, 1.0, series + edge)
        call(w, layout.SLOPE, 0)
        trust_slopes(w)
        follow_time(w, 1.0)
    note_arrival(w)
    set_off(w, int(v[series + STATE]), 0.0)
    v[series + (STARTED if edge == START else ENDED)] += 1
    bolus = int(v[series + BOLUS])
    if bolus:
        v[series + ENDED] += 1
        copy(w, layout.AMOUNT, series + AMOUNT, 1, w.chunks)
        call(w, bolus, w.chunks)
    _drop_if_finished(w, series)
    if not bolus:
        update_infusions(w)
    react(w)
    if moving:
        follow_time(w, -1.0)


@native
def _next_leg(w: Solver) -> float:
    """The time of the next dose or end of an infusion, which is then `due`; else the goal."""
    v, target = doubles(w.v), w.goal
    soonest, chosen, edge = math.inf, 0, START
    for i in range(w.first_dose, w.n_doses):
        series = w.doses + i * SERIES_SLOTS
        started, ended = v[series + STARTED], v[series + ENDED]
        time = v[series + START] + started * v[series + INTERVAL]
        if started < v[series + COUNT] and time < soonest:
            soonest, chosen, edge = time, series, START
        time = v[series + END] + ended * v[series + INTERVAL]
        if ended < started and time <= soonest:
            soonest, chosen, edge = time, series, END
    slack = SAME_TIME * max(abs(target), abs(v[chosen + START])) if chosen else 0.0
    if not w.cycling:
        w.budget = w.max_steps
    w.due, w.due_edge = chosen if soonest <= target + slack else 0, edge
    return soonest if soonest < target - slack else target


@separate
def advance_to_step(w: Solver) -> int:
    """Go on towards the `goal`, and give 1 where a step must be taken.

    A dose that falls due at the very time of the goal is given.
    """
    while not w.status:
        if not w.integrating:
            w.integrating = aim_at(w, _next_leg(w))
        if w.integrating and propose_step(w):
            return 1
        w.integrating = 0
        note_goal(w)
        if w.status or not w.due:
            note_arrival(w)
            break
        _give(w, w.due, w.due_edge)
    w.integrating = 0
    return 0


@native
def _change_since_checkpoint(w: Solver) -> float:
    """The largest change of a state or tangent, in tolerances. Then sets a new checkpoint.

    A state that only accumulates, and still does, is marked and left out.
    """
    v, rtol, largest = doubles(w.v), max(w.rtol, NEGLIGIBLE), 0.0
    widen_tolerances(w, 1.0)
    for i in range(w.n):
        if integers(w.needed)[i]:
            allowed = rtol * (v[w.tolerances + i] / w.rtol + abs(v[w.states + i]))
            change = abs(v[w.states + i] - v[w.checkpoint + i]) / allowed
            if integers(w.needed)[i] == ACCUMULATES and (w.cycling or not v[layout.CLOCK]):
                v[w.accumulated + w.n + i] = change > 1.0
                if change > 1.0:
                    continue
            largest = max(largest, change)
            for chunk in range(0 if w.taping else w.moving_chunks):
                new = doubles(lanes(w, chunk, w.states + i))
                old = doubles(lanes(w, chunk, w.checkpoint + i))
                for lane in range(LANES):
                    change = abs(new[lane] - old[lane]) / (allowed + rtol * abs(new[lane]))
                    largest = max(largest, change)
    copy(w, w.checkpoint, w.states, w.n, w.moving_chunks)
    return largest


@native
def _put_totals_aside(w: Solver) -> None:
    for i in range(w.n if w.accumulated else 0):
        doubles(w.v)[w.accumulated + w.n + i] = 0.0
        if integers(w.needed)[i] == ACCUMULATES:
            copy(w, w.accumulated + i, w.states + i, 1, w.chunks)


@native
def _restore_totals(w: Solver) -> None:
    """A total that would grow for ever, such as urine, leaves out the run-in."""
    for i in range(w.n if w.accumulated else 0):
        if doubles(w.v)[w.accumulated + w.n + i]:
            copy(w, w.states + i, w.accumulated + i, 1, w.chunks)


@native
def _start_watching(w: Solver) -> None:
    copy(w, w.checkpoint, w.states, w.n, w.moving_chunks)
    widen_tolerances(w, 1.0)
    w.calm, w.change = 0, math.inf


@native
def _is_steady(w: Solver, rounding: float) -> bool:
    """Whether two windows in a row were calm, and the change is negligible or mere noise.

    Each window is longer than the last, so a slow drift shows as a change that keeps growing.
    """
    earlier, w.change = w.change, _change_since_checkpoint(w)
    w.calm = w.calm + 1 if w.change < 1.0 else 0
    negligible = w.change < max(NEGLIGIBLE, rounding) / max(w.rtol, NEGLIGIBLE)
    return w.calm >= 2 and (negligible or (w.calm >= 5 and w.change <= earlier))


@native
def _tape_rest(w: Solver, waited: float) -> None:
    """States that began at rest are steady before their derivatives are.

    A few very long steps, taken on the tape alone, amount to the implicit derivative.
    """
    h = min(_LONGEST_STEP / doubles(w.v)[layout.RESULT], LONGEST_WAIT)
    while h > waited and not try_step(w, h) <= 1.0:
        h *= 0.1
    if h > waited:
        page, position = w.page, w.position
        tape_step(w)
        tape_repeat(w, page, position, _LONG_STEPS)


@separate
def settle(w: Solver, hold_time: int) -> None:
    """Run until nothing changes. With the time held, the clock then reads what it did before."""
    v, start = doubles(w.v), w.now
    v[layout.CLOCK] = 0.0 if hold_time else 1.0
    origin = w.now = 0.0 if hold_time else start
    w.settling, w.budget = 1, w.max_steps
    react(w)
    _put_totals_aside(w)
    _start_watching(w)
    wait = 1.0
    while not w.status:
        integrate(w, origin + wait)
        call(w, layout.STOPS, 0)
        # Rounding in fast fluxes makes a conserved total drift in proportion to the wait.
        call(w, layout.NORM, 0)
        steady = _is_steady(w, 10 * EPSILON * v[layout.RESULT] * wait)
        if steady and (hold_time or v[layout.NEXT_STOP] == math.inf):
            if w.taping and w.moving_chunks:
                _tape_rest(w, wait)
            break
        # Not a whole multiple, which a rhythm with a round period would pass as steady.
        wait *= math.pi
        if wait > LONGEST_WAIT:
            w.status = Status.NO_STEADY_STATE
    if w.status == Status.STEP_LIMIT:
        w.status = Status.NO_STEADY_STATE
    _restore_totals(w)
    w.settling, v[layout.CLOCK] = 0, 1.0
    if hold_time:
        set_time(w, start)


@native
def _read_dose(w: Solver, record: Any, series: int) -> None:
    """Work out the amount, rate, start and end of a dose that is recorded now."""
    v = doubles(w.v)
    clear(w, layout.AMOUNT, 2)
    v[layout.AMOUNT], v[layout.RATE] = record.value, record.rate
    call(w, record.index, w.chunks)
    for slot in range(layout.AMOUNT, layout.DURATION + 1):
        if not 0.0 <= v[slot] < math.inf:
            w.status = Status.BAD_DOSE
    copy(w, series, layout.AMOUNT, 4, w.chunks)
    v[series + START] += w.now
    add(w, series + END, 1.0, series + START)


@native
def _cycle(w: Solver, record: Any, series: int) -> None:
    """Repeat the interval before the present time, with its dose, until it repeats itself."""
    v, end = doubles(w.v), w.now
    count, interval = v[series + COUNT], v[series + INTERVAL]
    v[series + COUNT] = v[series + STARTED] = v[series + ENDED] = 0.0
    w.cycling, w.budget = 1, 10 * w.max_steps
    _put_totals_aside(w)
    _start_watching(w)
    # Until the first dose has ended, the cycles are not yet alike.
    cycles, check = 0, 2 + (v[series + END] - end) / interval
    asked, leaping, leaps = False, False, 0
    while not w.status:
        page, position = w.page, w.position
        v[series + STARTED] -= 1
        v[series + ENDED] -= 1
        set_time(w, end - interval)
        react(w)
        w.goal = end
        while advance_to_step(w):
            take_step(w)
        if not w.status:  # the dose may depend on the trough
            _read_dose(w, record, series)
            update_infusions(w)
        cycles += 1
        if cycles >= check and leaping and leaps < LEAPS:
            leap(w)
            _start_watching(w)
            leaps += 1
        elif cycles >= check:
            if _is_steady(w, 0.0):
                if w.taping and w.moving_chunks and not leaping:
                    tape_repeat(w, page, position, MOST_CYCLES)
                break
            if not asked:
                asked, leaping = True, can_leap(w, interval)
            # An odd window sees a doubled period. A leap needs a window of one.
            check = cycles + 1 + (0 if leaping and leaps < LEAPS else 2 * (cycles // 6))
        if cycles > MOST_CYCLES:
            w.status = Status.NO_STEADY_STATE
    if w.status == Status.STEP_LIMIT:
        w.status = Status.NO_STEADY_STATE
    _restore_totals(w)
    w.cycling, v[series + COUNT] = 0, count


@native
def dose(w: Solver, record: Any) -> None:
    """Start a record's series. For a steady state, the states are at their baseline already."""
    v, steady = doubles(w.v), record.target
    series = w.doses + w.n_doses * SERIES_SLOTS
    _read_dose(w, record, series)
    if w.status:
        return
    constant = steady != 0 and record.interval == 0.0
    if steady == 2:  # the stashed states already hold the baseline
        for i in range(w.n):
            add(w, w.stash + i, -1.0, w.states + i)

    w.n_doses += 1
    v[series + INTERVAL], v[series + COUNT] = record.interval, record.count
    v[series + STARTED], v[series + ENDED] = constant, 0.0
    v[series + STATE] = record.state
    v[series + BOLUS] = record.index + 1 if record.rate == 0.0 else 0
    if constant:
        set_off(w, record.state, 0.0)
        update_infusions(w)
        settle(w, 1)
        w.n_doses -= 1
    elif steady:
        _cycle(w, record, series)

    if steady == 2:
        for i in range(w.n):
            add(w, w.states + i, 1.0, w.stash + i)
        w.first_dose = 0
    if steady:
        update_infusions(w)
        react(w)
