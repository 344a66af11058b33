"""Runs individuals' scripts."""

import math
from typing import Any

from heldout.ode import layout
from heldout.ode.event_plan import Action
from heldout.ode.layout import LANES, Status
from heldout.ode.runtime.control import check_finite, empty_the_traces, set_time
from heldout.ode.runtime.dosing import (
    advance_to_step,
    dose,
    set_off,
    settle,
    turn_off,
    update_infusions,
)
from heldout.ode.runtime.events import arm_events, react
from heldout.ode.runtime.gathering import keep_window, recall
from heldout.ode.runtime.memory import (
    Solver,
    copy_bytes,
    doubles,
    individual_at,
    instruction_at,
    integers,
    native,
    quantity_at,
    report_at,
)
from heldout.ode.runtime.separate import separate
from heldout.ode.runtime.slots import call, clear, copy, lanes
from heldout.ode.runtime.stepping import take_step
from heldout.ode.runtime.tape import Taped, push


@native
def _scale(x: float) -> float:
    """The change in an input that one unit of its tangents stands for, in error control.

    Mostly the input itself. A small one may be a logarithm or a random effect near zero, whose
    tangents would then escape control, so it counts for more.
    """
    size = abs(x)
    return max(size, min(1e-3, 30 * size)) if 1e-100 < size < math.inf else 1.0


@native
def _observe(w: Solver, kernel: int, row: int) -> None:
    call(w, kernel, w.chunks)
    # An emptied compartment a hair below zero would fail under log-normal noise.
    if not doubles(w.v)[layout.RESULT] >= 0.0 and empty_the_traces(w):
        call(w, kernel, w.chunks)
    if w.values:
        doubles(w.values)[row] = doubles(w.v)[layout.RESULT]
    if w.taping:
        push(w, Taped.ROW, row, 0, 0.0, 0)
        return
    slopes, inverse = doubles(w.jacobian + 8 * row * w.width), doubles(w.scales)
    while True:
        total = 0.0
        for i in range(min(w.width, LANES * w.chunks)):
            if inverse[i] != 0.0:
                slopes[i] = doubles(lanes(w, i // LANES, layout.RESULT))[i % LANES] * inverse[i]
                total += slopes[i]
        if math.isfinite(total) or not empty_the_traces(w):
            return
        call(w, kernel, w.chunks)


@native
def _set(w: Solver, step: Any, individual: int) -> None:
    value = doubles(w.inputs)[step.target] if step.action == Action.READ else step.value
    if value != value:
        w.status = Status.BAD_PARAMETER
    clear(w, step.index, 1)
    doubles(w.v)[step.index] = value
    if w.taping and step.lane >= 0:
        push(w, Taped.INPUT, step.index, individual * w.width + step.lane, 0.0, 0)
    elif w.chunks and step.lane >= 0:
        doubles(lanes(w, step.lane // LANES, step.index))[step.lane % LANES] = _scale(value)
        doubles(w.scales)[step.lane] = 1.0 / _scale(value)


@native
def _settle_once(w: Solver, hold_time: bool, shared: bool) -> None:
    """The first of a group to reach a `shared` steady state saves it for the others."""
    # The tolerances, switches and triggers are part of it, and have no tangents.
    others, count = w.saved + w.n, w.levels - w.tolerances
    if shared and w.has_saved:
        copy(w, w.states, w.saved, w.n, w.moving_chunks)
        copy(w, w.tolerances, others, count, 0)
        set_time(w, w.saved_time)
        return
    settle(w, int(hold_time))
    if shared and not w.status:
        copy(w, w.saved, w.states, w.n, w.moving_chunks)
        copy(w, others, w.tolerances, count, 0)
        w.has_saved, w.saved_time = 1, w.now


@native
def _start_member(w: Solver) -> None:
    v, individual = doubles(w.v), individual_at(w.individuals, w.member)
    w.instruction, w.advancing, w.awaited = individual.first, 0, 0
    w.chunks = individual.chunks if w.width else 0
    w.moving_chunks = individual.moving_chunks if w.width else 0
    w.status = w.steps = w.first_dose = w.n_doses = w.watching = 0
    for q in range(w.n_quantities):
        v[quantity_at(w.quantities, q).status] = 0.0
    clear(w, 0, w.states)
    clear(w, w.onsets, w.n_onsets)
    copy_bytes(w.v + 8 * w.parameters, w.defaults, 8 * w.n_parameters)
    for i in range(2 * w.n_switches):
        v[w.seen + i] = v[w.switches + i // 2] = 0.0
    for i in range(w.width):
        doubles(w.scales)[i] = 0.0
    v[layout.RTOL], v[layout.ATOL], v[layout.CLOCK], w.now = w.rtol, w.atol, 1.0, 0.0


@native
def _is_keep_next(w: Solver) -> bool:
    """Whether the next instruction takes a value that must precede the dose that is due."""
    step = instruction_at(w.actions, w.instruction)
    more = w.instruction < individual_at(w.individuals, w.member).last
    return more and step.action == Action.KEEP and step.count != 0


@native
def _execute(w: Solver, step: Any, shared: bool) -> None:
    """One instruction. One that passes time only sets the goal."""
    v = doubles(w.v)
    action = step.action
    w.pause = step.time if action == Action.ADVANCE and step.value else math.nan
    if action == Action.OBSERVE:
        _observe(w, step.index, step.target)
    elif action == Action.RECALL:
        recall(w, step.index, step.target)
    elif action == Action.SET or action == Action.READ:
        _set(w, step, w.member)
    elif action == Action.ADVANCE:
        w.goal, w.advancing, w.awaited = step.time, 1, step.target
    elif action == Action.DOSE or (action == Action.KEEP and step.count):
        if action == Action.DOSE:
            dose(w, step)
        else:
            keep_window(w, action, step.index, step.target, step.count)
        w.goal, w.advancing = w.now, not (w.n_quantities and _is_keep_next(w))
    elif action >= Action.KEEP:
        keep_window(w, action, step.index, step.target, step.count)
    elif action == Action.RESET:
        set_time(w, step.time)
        w.n_doses = w.first_dose
        update_infusions(w)
        clear(w, w.off, w.n)
        call(w, layout.INITIAL, w.chunks)
        for slot in range(w.tolerances, w.tolerances + w.n):
            v[slot] = w.least_atol
        arm_events(w)
    elif action == Action.MOVE_CLOCK:
        set_time(w, step.time)
    elif action == Action.ASSIGN:
        call(w, step.index, w.chunks)
    elif action == Action.STASH:
        copy(w, w.stash, w.states, w.n, w.chunks)
        w.first_dose = w.n_doses
    else:
        call(w, layout.CONSTANTS, w.chunks)
        w.unit = 0.0
        if action == Action.TURN_OFF:
            turn_off(w, step.state)
        elif action == Action.TURN_ON:
            set_off(w, step.state, 0.0)
        if action == Action.SETTLE:
            _settle_once(w, step.value != 0.0, shared)
        else:
            react(w)
        if not w.status:
            check_finite(w)


@native
def _fail(w: Solver, number: int) -> None:
    individual = individual_at(w.individuals, number)
    if w.taping:
        push(w, Taped.FAILURE, number, 0, 0.0, 0)
    for i in range(individual.first, individual.last):
        step = instruction_at(w.actions, i)
        if step.action == Action.OBSERVE and w.values:
            doubles(w.values)[step.target] = math.nan
            for lane in range(0 if w.taping else w.width):
                doubles(w.jacobian)[step.target * w.width + lane] = math.nan


@separate
def start_group(w: Solver) -> None:
    w.member, w.has_saved = integers(w.groups)[w.group], 0
    _start_member(w)


@separate
def run_to_step(w: Solver) -> int:
    """Go on with the group, and give 1 where a step must be taken or 0 at its end.

    An individual that fails does not stop the others.
    """
    while True:
        if w.advancing and advance_to_step(w):
            return 1
        w.advancing = 0
        individual = individual_at(w.individuals, w.member)
        if w.instruction < individual.last and not w.status:
            w.instruction += 1
            _execute(
                w,
                instruction_at(w.actions, w.instruction - 1),
                w.instruction - 1 == individual.shared,
            )
            continue
        if w.status:
            _fail(w, w.member)
        if w.reports:
            report = report_at(w.reports, w.member)
            report.status, report.steps, report.time = w.status, w.steps, w.now
        if w.member + 1 == integers(w.groups)[w.group + 1] or w.status == Status.INTERRUPTED:
            return 0
        w.member += 1
        _start_member(w)


@native
def run_group(w: Solver) -> None:
    start_group(w)
    while run_to_step(w):
        take_step(w)
