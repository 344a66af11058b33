"""What to solve, as data: the formulas to compile, and one script of actions per individual."""

import hashlib
import pickle
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import sympy as sp

from heldout.ode.layout import Over
from heldout.ode.system import TIME, System, substitution


def _unpickle(kind: type, stored: bytes) -> Any:
    with sp.evaluate(False):
        fields = pickle.loads(stored)
    return kind(*fields)


def verbatim(kind: type, *fields: Any) -> tuple[Any, ...]:
    """A ``__reduce__`` result. SymPy would otherwise rewrite the expressions that it unpickles."""
    return _unpickle, (kind, pickle.dumps(fields))


class Input(NamedTuple):
    """An entry of the input vector, which is all that a solve is differentiated by."""

    position: int
    differentiated: bool = True  # a virtual patient's own values are not


Value = float | Input


def symbols_in(expressions: Iterable[sp.Basic]) -> set[sp.Symbol]:
    """As `free_symbols`, which would walk a shared subexpression once per use."""
    seen, pending = set[sp.Basic](), list(expressions)
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending += node.args
    return {node for node in seen if node.is_Symbol}


class RouteFormulas(NamedTuple):
    state: int
    lag: sp.Expr
    bioavailability: sp.Expr
    rate: sp.Expr | None
    duration: sp.Expr | None
    infuses: bool


class Quantity(NamedTuple):
    """Something taken of `expression` over each row's window, which outputs read as `result`."""

    over: Over
    expression: sp.Expr
    result: sp.Symbol


@dataclass(frozen=True)
class Formulas:
    """Everything that needs compiling. A symbol that the system lacks is a further parameter."""

    system: System
    outputs: tuple[sp.Expr, ...]
    assignments: tuple[tuple[tuple[sp.Symbol, sp.Expr], ...], ...] = ()
    routes: tuple[RouteFormulas, ...] = ()
    quantities: tuple[Quantity, ...] = ()  # in the order of `Over`

    def __reduce__(self) -> tuple[Any, ...]:
        return verbatim(Formulas, self.system, *self._key()[1:])

    def _key(self) -> tuple:
        return self.system.digest, self.outputs, self.assignments, self.routes, self.quantities

    def __hash__(self) -> int:
        return hash(self._key())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Formulas) and self._key() == other._key()

    def expressions(self) -> list[sp.Basic]:
        """All but those of the system."""
        found = [*self.outputs, *(e for pairs in self.assignments for pair in pairs for e in pair)]
        found += [e for over, *own in self.quantities for e in (sp.Integer(over), *own)]
        return found + [sp.nan if e is None else e for route in self.routes for e in route[1:5]]

    @cached_property
    def parameters(self) -> tuple[sp.Symbol, ...]:
        known = {TIME, *self.system.states, *self.system.parameters, *self.system.dosing_rates}
        further = symbols_in(self.expressions()) - known
        return (*self.system.parameters, *sorted(further, key=str))

    @cached_property
    def positions(self) -> dict[str, int]:
        return {parameter.name: i for i, parameter in enumerate(self.parameters)}

    @cached_property
    def digest(self) -> str:
        own = {str(i): e for i, e in enumerate(self.expressions())}
        shape = [*map(len, self.assignments)], [route.state for route in self.routes]
        system = replace(self.system, definitions=own)
        # What doses add to the rate of a state that nothing infuses is no part of the plan.
        infused = {route.state for route in self.routes if route.infuses}
        idle = {s: sp.S.Zero for i, s in enumerate(system.dosing_rates) if i not in infused}
        text = repr((len(self.outputs), shape, system.map(substitution(idle)).digest))
        return hashlib.sha256(text.encode()).hexdigest()


class Action(IntEnum):
    """These numbers enter the fingerprints of stored fits, so they never change."""

    # The `target` of an advance has a bit for each quantity whose arriving value is wanted.
    ADVANCE = 0  # to `time`, giving doses that fall due; `value` 1 leaves its events to REFRESH
    SET = 1  # parameter `index` to `value`
    READ = 2  # parameter `index` from input `target`; `value` 1 takes no derivative by it
    RESET = 3  # initial values at `time`, every state on, and no doses pending
    MOVE_CLOCK = 4  # to `time`, with the states as they are
    ASSIGN = 5  # apply assignments `index`
    REFRESH = 6  # take note of changed parameters and states, and fire events
    OBSERVE = 7  # output `index` into row `target`
    SETTLE = 8  # run to steady state; `value` 1 holds the time still
    STASH = 9  # put the states and pending doses aside, for a superposed steady state
    DOSE = 10  # `value` by route `index`, `count` times; `target` is NONMEM's SS
    TURN_OFF = 11  # empty state `index`, stop its running infusions, and hold it at zero
    TURN_ON = 12  # let state `index` change again, as a dose into it or a reset also does
    # These act on quantity `index`, and on its register `target` or its first `count` registers.
    KEEP = 13  # the arriving value, or with `count` 1 the present one, which a due dose waits for
    OPEN = 14  # gather what has run into the others, empty the register, and run afresh
    PAUSE = 15  # gather what has run, and stop
    RECALL = 16  # the register, with what is running, as the result that outputs read


ACTION = np.dtype(
    [(name, "<i8") for name in ("action", "index", "target", "count")]
    + [(name, "<f8") for name in ("time", "value", "rate", "interval")]
)


class Step(NamedTuple):
    """One ACTION. `position` and `doses` are its index and count, which a tuple has as methods."""

    action: int
    position: int = 0
    target: int = 0
    doses: int = 0
    time: float = 0.0
    value: float = 0.0
    rate: float = 0.0
    interval: float = 0.0


class Script:
    """One individual's actions, in order."""

    def __init__(self, label: str, formulas: Formulas) -> None:
        self.label = label
        self.actions: list[Step] = []
        self._positions = formulas.positions

    def add(
        self,
        action: Action,
        index: int = 0,
        target: int = 0,
        *,
        count: int = 0,
        time: float = 0.0,
        value: float = 0.0,
        rate: float = 0.0,
        interval: float = 0.0,
    ) -> None:
        self.actions.append(Step(int(action), index, target, count, time, value, rate, interval))

    def set(self, name: str, value: Value) -> None:
        if isinstance(value, Input):
            fixed = float(not value.differentiated)
            self.add(Action.READ, self._positions[name], value.position, value=fixed)
        else:
            self.add(Action.SET, self._positions[name], value=value)


class EventPlan:
    """The scripts end to end. Individual i has ``actions[bounds[i]:bounds[i + 1]]``."""

    def __init__(
        self, formulas: Formulas, scripts: Sequence[Script], n_inputs: int, n_rows: int
    ) -> None:
        self.formulas, self.n_inputs, self.n_rows = formulas, n_inputs, n_rows
        self.labels = [script.label for script in scripts]
        self.actions = np.array([a for script in scripts for a in script.actions], ACTION)
        self.bounds = np.cumsum([0, *(len(script.actions) for script in scripts)], dtype="<i8")
        # Compiled code indexes by these without checking.
        for action, size in ((Action.READ, n_inputs), (Action.OBSERVE, n_rows)):
            targets = self.actions["target"][self.actions["action"] == action]
            if ((targets < 0) | (targets >= size)).any():
                raise IndexError(f"A script's {action.name} lies outside 0 to {size - 1}.")

    @cached_property
    def turned_off(self) -> frozenset[int]:
        """The states that some script turns off. Only their equations pay for the test."""
        return frozenset(self.actions["index"][self.actions["action"] == Action.TURN_OFF].tolist())

    @cached_property
    def digest(self) -> str:
        head = repr((self.formulas.digest, self.n_inputs, self.n_rows)).encode()
        return hashlib.sha256(head + self.bounds.tobytes() + self.actions.tobytes()).hexdigest()
