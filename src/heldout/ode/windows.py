"""Each row's window, and the actions that make a script keep track of it.

A script's time line is cut into periods by its resets. A window that is open has a register, into
which the solver gathers its quantity. Rows whose windows begin together share one.

A window holds all that happens at its beginning, and nothing that happens at its end. So it opens
as the script leaves that time, and its rows read what the solver noted on arriving at theirs.
"""

import math
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from numbers import Real
from typing import NamedTuple

import numpy as np

from heldout.errors import DataError
from heldout.ode.derivation import Derivation
from heldout.ode.event_plan import Action, Script, Step
from heldout.ode.layout import MASK_BITS, NO_REGISTER, SAME_TIME, Over, is_later
from heldout.tables.columns import refuse
from heldout.tables.event_table import EventTable

Since = float | str | None

_SETTING = Action.SET, Action.READ


class _Window(NamedTuple):
    """These sort in the order in which they open."""

    period: int
    time: float
    runs: bool  # a change only keeps its first value
    quantity: int


def _beginnings(events: EventTable, since: Since, windowed: np.ndarray) -> np.ndarray:
    """When each row's window begins; minus infinity for the start of its period."""
    time = events.time
    if since is None:
        return np.full(len(time), -math.inf)
    if isinstance(since, str):
        begins, name = events.numbers(events.column(since, "since")), f"since={since!r}"
    elif isinstance(since, Real) and not isinstance(since, bool) and math.isfinite(since):
        begins, name = np.full(len(time), float(since)), f"since={float(since):g}"
    else:
        raise DataError(f"since is {since!r}.\nGive a time, or the name of a column of times.")
    # A beginning that was computed as 0.1 + 0.2 is that of a dose at 0.3.
    known = np.unique(np.r_[time, events.starts])
    near = known[
        np.searchsorted(known, begins - SAME_TIME * np.abs(begins)).clip(max=len(known) - 1)
    ]
    begins = np.where(np.abs(near - begins) <= SAME_TIME * np.abs(near), near, begins)
    refuse(
        windowed & ~np.isfinite(begins),
        f"The output is over a window, but {name} has no time",
        "Give each such row the time at which its window begins.",
    )
    refuse(
        windowed & (begins > time),
        f"With {name} the window ends before it starts",
        "A window ends at its row. Give an earlier since, or a column with each row's own.",
    )
    return np.where(np.isfinite(begins) & (begins <= time), begins, time)


def add_windows(
    scripts: Sequence[Script],
    derivation: Derivation,
    events: EventTable,
    chosen: Sequence[Sequence[int]],
    since: Since,
    backward: bool,
) -> None:
    """Rewrite the scripts. With `backward`, a row's covariates hold since the row before."""
    if not derivation.needs:
        return
    windowed = np.array([any(derivation.needs[i] for i in own) for own in chosen], bool)
    measured = windowed & events.doses.measured & events.live
    begins = _beginnings(events, since if windowed.any() else None, measured).tolist()
    too_early = np.zeros(len(chosen), bool)
    for script in scripts:
        windows: dict[int, list[_Window]] = {}
        for place, time, periods in _observations(script.actions):
            step = script.actions[place]
            row = step.target // len(chosen[0])
            if needs := derivation.needs[step.position]:
                found = _locate(begins[row], periods)
                too_early[row] = found is None
                period, begin = found or (len(periods) - 1, time)
                overs = [derivation.formulas.quantities[q].over for q in needs]
                windows[place] = [
                    _Window(period, begin, over != Over.CHANGE, q)
                    for q, over in zip(needs, overs, strict=True)
                ]
        script.actions = _WindowedScript(derivation, windows, backward).of(script.actions)
    refuse(
        too_early & measured,
        "The window begins before the start, or before the clock was set back,",
        "Give a later since, or an earlier start. If the first record is a reset or a steady-state "
        "dose, the start is there.",
    )


class _Stretch(NamedTuple):
    start: float
    runs_on: bool  # whether its clock is that of the period before


def _opens_period(steps: Sequence[Step], place: int) -> bool:
    """A steady state that is added to what is there already interrupts nothing."""
    return steps[place].action == Action.RESET and steps[place - 1].action != Action.STASH


def _observations(steps: Sequence[Step]) -> Iterator[tuple[int, float, list[_Stretch]]]:
    """The place and time of each, with the periods so far."""
    periods: list[_Stretch] = []
    now = math.inf
    for place, step in enumerate(steps):
        if step.action == Action.OBSERVE:
            yield place, now, periods
        elif step.action in (Action.ADVANCE, Action.RESET):
            if _opens_period(steps, place):
                periods.append(_Stretch(step.time, step.time >= now))
            now = step.time


def _locate(begin: float, periods: Sequence[_Stretch]) -> tuple[int, float] | None:
    """The latest period that has that time, and the time."""
    period = len(periods) - 1
    while begin > -math.inf and is_later(periods[period].start, begin):
        if not periods[period].runs_on:
            return None
        period -= 1
    start = periods[period].start
    return period, begin if is_later(begin, start) else start


class _WindowedScript:
    """One script, with its baselines taken, its windows opened, and its rows' results fetched."""

    def __init__(
        self, derivation: Derivation, windows: dict[int, list[_Window]], backward: bool
    ) -> None:
        self._derivation, self._windows, self._backward = derivation, windows, backward
        self._last_use = {window: place for place, own in windows.items() for window in own}
        self._waiting = deque(sorted(self._last_use))
        self._registers: dict[_Window, int] = {}
        self._free: dict[int, list[int]] = defaultdict(list)
        self._used: dict[int, int] = defaultdict(int)  # each quantity's number of registers
        self._running: set[int] = set()
        self._paused: set[int] = set()
        self._open_gates: set[int] = set()
        self._off: set[int] = set()
        self._period, self._now = -1, 0.0
        self._steps: list[Step] = []
        # The present time but for rounding, and the place of the advance that reached it.
        self._reached, self._arrival = 0.0, 0

    def of(self, steps: Sequence[Step]) -> list[Step]:
        starting = False
        for place, step in enumerate(steps):
            if step.action == Action.ADVANCE:
                self._advance(step.time)
                continue
            if step.action == Action.OBSERVE:
                self._recall(place)
            elif step.action == Action.STASH:
                self._pause_all()
            elif _opens_period(steps, place):
                self._end_period(step.time)
                starting = True
            self._steps.append(step)
            self._switch_copy(step)
            if starting and step.action == Action.REFRESH:
                starting = False
                if self._derivation.formulas.assignments:
                    self._steps += [Step(Action.ASSIGN), step]
                if not _is_steady_next(steps, place):
                    self._keep_start()
            elif step.action == Action.DOSE and step.target == 1:
                self._keep_start()
        return self._steps

    def _switch_copy(self, step: Step) -> None:
        """A compartment is emptied with or without doses."""
        copies, state = self._derivation.copies, step.position
        if step.action == Action.DOSE:
            state = self._derivation.formulas.routes[state].state
        if step.action == Action.TURN_OFF and state in copies:
            self._off.add(state)
            self._steps.append(Step(Action.TURN_OFF, copies[state]))
        elif step.action in (Action.TURN_ON, Action.DOSE) and state in self._off:
            self._off.remove(state)
            self._steps.insert(-1, Step(Action.TURN_ON, copies[state]))

    def _next(self) -> _Window | None:
        """The next window to open in this period."""
        waiting = self._waiting
        while waiting and waiting[0] not in self._last_use:  # its rows were all at its beginning
            waiting.popleft()
        return waiting[0] if waiting and waiting[0].period == self._period else None

    def _advance(self, goal: float) -> None:
        while self._now < goal:
            self._now = goal
            if is_later(goal, self._reached):
                self._open()
                window = self._next()
                self._now = self._reached = min(goal, window.time) if window else goal
                self._arrival = len(self._steps)
            self._steps.append(Step(Action.ADVANCE, time=self._now))

    def _has_begun(self, window: _Window) -> bool:
        return not is_later(window.time, self._reached)

    def _open(self) -> None:
        for quantity in sorted(self._paused):
            self._run(quantity, NO_REGISTER)
        while (window := self._next()) and self._has_begun(window):
            register = self._allot(self._waiting.popleft())
            if window.runs:
                self._run(window.quantity, register)
            else:
                self._await(window.quantity)
                self._steps.append(Step(Action.KEEP, window.quantity, register))

    def _keep_start(self) -> None:
        """Nothing arrives at a period's start, so a change counts from the present value."""
        while (window := self._next()) and self._has_begun(window) and not window.runs:
            register = self._allot(self._waiting.popleft())
            self._steps.append(Step(Action.KEEP, window.quantity, register, 1))

    def _await(self, quantity: int) -> None:
        """Ask for its value on arrival at the present time, if a jump can change the result."""
        if self._derivation.formulas.quantities[quantity].over in (Over.PEAK, Over.CHANGE):
            step, bit = self._steps[self._arrival], 1 << quantity % MASK_BITS
            self._steps[self._arrival] = step._replace(target=step.target | bit)

    def _allot(self, window: _Window) -> int:
        free = self._free[window.quantity]
        if not free:
            free.append(self._used[window.quantity])
            self._used[window.quantity] += 1
        return self._registers.setdefault(window, free.pop())

    def _run(self, quantity: int, register: int) -> None:
        self._set_gate(quantity, True)
        self._steps.append(Step(Action.OPEN, quantity, register, self._used[quantity]))
        self._running.add(quantity)
        self._paused.discard(quantity)

    def _pause(self, quantity: int, registers: int) -> None:
        self._steps.append(Step(Action.PAUSE, quantity, doses=registers))
        self._running.remove(quantity)
        # Each change of a gate costs a linear model its matrices.
        if quantity not in self._derivation.lasting:
            self._set_gate(quantity, False)

    def _pause_all(self) -> None:
        self._paused |= self._running
        for quantity in sorted(self._running):
            self._pause(quantity, self._used[quantity])

    def _set_gate(self, quantity: int, is_open: bool) -> None:
        gates, positions = self._derivation.gates, self._derivation.formulas.positions
        if quantity in gates and is_open != (quantity in self._open_gates):
            self._open_gates ^= {quantity}
            change = Step(Action.SET, positions[gates[quantity]], value=float(is_open))
            self._steps += [change, Step(Action.REFRESH)]

    def _end_period(self, time: float) -> None:
        """What comes between the last row and a reset is solved only if a window spans it."""
        if self._registers or self._next():
            settings: list[Step] = []
            while self._steps[-1].action in _SETTING:
                settings.insert(0, self._steps.pop())
            if self._backward and settings:
                self._steps += [*settings, Step(Action.REFRESH)]
            self._advance(time)
            self._pause_all()
            self._steps += settings
        self._period, self._now, self._reached = self._period + 1, time, time

    def _recall(self, place: int) -> None:
        """A window that has no length yet is read without its register."""
        for window in self._windows.get(place, ()):
            quantity, register = window.quantity, self._registers.get(window, NO_REGISTER)
            if has_length := is_later(self._reached, window.time):
                self._await(quantity)
            self._steps.append(
                Step(Action.RECALL, quantity, register if has_length else NO_REGISTER)
            )
            if self._last_use[window] > place:
                continue
            del self._last_use[window]
            if register != NO_REGISTER:
                self._free[quantity].append(self._registers.pop(window))
                if len(self._free[quantity]) == self._used[quantity]:
                    self._paused.discard(quantity)
                    if quantity in self._running:
                        self._pause(quantity, 0)


def _is_steady_next(steps: Sequence[Step], place: int) -> bool:
    """Whether the restart that ends at `place` is that of a steady-state dose."""
    while steps[place := place + 1].action in _SETTING:
        pass
    return steps[place].action == Action.DOSE and steps[place].target == 1
