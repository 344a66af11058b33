"""Numbered slots, and the blocks of assignments to them that become kernels."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import reduce

import sympy as sp

from heldout.ode import layout
from heldout.ode import system as symbolic
from heldout.ode.codegen.expressions import (
    MOVING,
    PARAMETER,
    SETTING,
    STILL,
    SWITCH,
    TIME,
    Expressions,
)
from heldout.ode.codegen.ir import SCALAR, Function
from heldout.ode.event_plan import Formulas

DIFFERENTIATED = ~(SETTING | SWITCH)  # the kinds of slot whose tangents a block reads


@dataclass
class Assignments:
    """Simultaneous assignments of nodes to slots. Slots from `relative` on move with the shift."""

    assignments: list[tuple[int, int]] = field(default_factory=list)
    differentiated: bool = True
    relative: float = math.inf

    def base(self, code: Function, slots: str, slot: int, kind: str = SCALAR) -> str:
        """The array in which `slot` is counted."""
        return code.at(slots, "%shift", kind) if slot >= self.relative else slots


class Blocks:
    """The slots that every model has, and its blocks so far by kernel number."""

    def __init__(self, formulas: Formulas, turned_off: frozenset[int]) -> None:
        system = formulas.system
        self.graph = g = Expressions()
        self.size = layout.FIXED_SLOTS
        self.n = n = len(system.states)
        self.infusions, self.off = self.reserve(n), self.reserve(n)
        self.parameters = self.reserve(len(formulas.parameters))
        self.states, self.proposal, self.slopes, self.held = (self.reserve(n) for _ in range(4))
        self.checkpoint, self.stash, self.tolerances = (self.reserve(n) for _ in range(3))

        self.infused = infused = {route.state for route in formulas.routes if route.infuses}
        self.time = g.load(layout.NOW, TIME)
        self.y = [
            g.load(self.states + i, STILL if rhs == 0 and i not in infused else MOVING)
            for i, rhs in enumerate(system.rhs)
        ]
        self.symbols = {symbolic.TIME: self.time, **dict(zip(system.states, self.y, strict=True))}
        for i, parameter in enumerate(formulas.parameters):
            self.symbols[parameter] = g.load(self.parameters + i, PARAMETER)
        self._off = {system.states[i]: g.load(self.off + i, PARAMETER) for i in sorted(turned_off)}
        self.blocks = [Assignments() for _ in range(layout.FIXED_KERNELS)]

    def reserve(self, count: int) -> int:
        self.size += count
        return self.size - count

    def fill(
        self, kernel: int, first: int, nodes: Iterable[int], differentiated: bool = True
    ) -> None:
        self.blocks[kernel] = Assignments(list(enumerate(nodes, first)), differentiated)

    def fill_norm(self, sizes: Iterable[int]) -> None:
        """The kernel for the model's fastest rate, as the largest of `sizes`."""
        g = self.graph
        norm = reduce(lambda a, b: g.select(g.less(a, b), b, a), sizes, g.zero)
        self.fill(layout.NORM, layout.RESULT, [norm], differentiated=False)

    def add(self, assignments: list[tuple[int, int]]) -> int:
        self.blocks.append(Assignments(assignments))
        return len(self.blocks) - 1

    def unless_off(self, state: sp.Symbol, node: int) -> int:
        return self.graph.select(self._off.get(state, self.graph.zero), self.graph.zero, node)
