"""A model and what is asked of it, as graph nodes in numbered slots."""

from functools import partial

import sympy as sp

from heldout.ode import layout
from heldout.ode.codegen.assignments import Blocks
from heldout.ode.codegen.expressions import (
    FLAT,
    INFUSION,
    PARAMETER,
    STATE,
    STILL,
    SWITCH,
    TIME,
)
from heldout.ode.codegen.inputs import add_inputs
from heldout.ode.codegen.jumps import add_event, add_route
from heldout.ode.codegen.lower import Lowering, WithCorners
from heldout.ode.codegen.quantities import add_looks, add_quantities
from heldout.ode.codegen.switches import add_switches
from heldout.ode.event_plan import Formulas


class Equations(Blocks):
    """Slot numbers, the right-hand side with its Jacobian, and every block by kernel number."""

    def __init__(self, formulas: Formulas, turned_off: frozenset[int]) -> None:
        super().__init__(formulas, turned_off)
        system, g, n, symbols = formulas.system, self.graph, self.n, self.symbols

        def inflow(i: int, lower: Lowering) -> int:
            if i not in self.infused:
                return g.zero
            return g.mul(g.load(self.infusions + i, INFUSION), lower(system.dose_factors[i]))

        def dosing_rate(i: int, lower: Lowering) -> int:
            if i not in turned_off:
                return inflow(i, lower)
            off = self._off[system.states[i]]
            return g.select(off, g.neg(lower(system.rhs[i])), inflow(i, lower))

        derived = {s: partial(dosing_rate, i) for i, s in enumerate(system.dosing_rates)}
        direct = Lowering(g, symbols, derived)
        dues = [0 if event.delay is None else self.reserve(1) for event in system.events]

        self.switches = self.size  # each is given its slot as it is met
        self._switches: dict[int, int] = {}
        frozen = Lowering(g, symbols, derived, self._freeze)
        rhs = [frozen(e) for e in system.rhs]
        rhs = [g.add(f, inflow(i, frozen)) for i, f in enumerate(rhs)]
        rhs = [self.unless_off(state, f) for state, f in zip(system.states, rhs, strict=True)]
        triggers = [frozen(event.trigger) for event in system.events]
        cornered = WithCorners(g, symbols, derived, self._freeze)
        watched = [
            cornered(x) for over, x, _ in formulas.quantities if over <= layout.Over.TIME_ABOVE
        ]
        alarms = {
            due: g.data[self._freeze(g.apply("le", g.load(due, STILL), self.time))]
            for due in filter(None, dues)
        }
        self.n_switches = len(self._switches)

        self.fill(layout.INITIAL, self.states, map(direct, system.initial))
        switching = add_switches(self, self._switches, [*rhs, *watched])
        self.seen, self.gaps, self.scheduled, self.has_stops = switching
        self.triggers = self.reserve(5 * len(triggers))  # and the rows that runtime/events.py lists
        priorities = [direct(-sp.oo if e.priority is None else e.priority) for e in system.events]
        self.fill(layout.TRIGGERS, self.triggers, triggers + priorities, differentiated=False)
        timed = add_inputs(self, [*self._switches], self._hoist(rhs))
        self.rhs, self.has_inputs, self.onsets, self.n_onsets = timed
        self.fill(layout.SLOPE, self.slopes, self.rhs, differentiated=False)
        seeds = {y: {i: g.one} for i, y in enumerate(self.y)} | {self.time: {n: g.one}}
        self.jacobian = g.derivatives(self.rhs, seeds)
        self.time_slopes = {i: row.pop(n) for i, row in enumerate(self.jacobian) if n in row}

        self.fill_norm(g.apply("fabs", row[i]) for i, row in enumerate(self.jacobian) if i in row)

        # States share the 63 bits of a mask only in a model whose events assign more than that.
        targets = dict.fromkeys(state for e in system.events for state, _ in e.assignments)
        bits = {state: 1 << (place % 63) for place, state in enumerate(targets)}
        self.events = [
            add_event(self, direct, event, due, alarms.get(due, 0), bits)
            for event, due in zip(system.events, dues, strict=True)
        ]
        self.pending_size = max((2 + e.n_values for e in self.events if e.due), default=0)
        acting = len(self.blocks)
        self.quantities = add_quantities(self, direct, formulas.quantities, watched)
        self.n_quantities, self.n_watched = len(self.quantities), len(watched)
        self.n_integrals = sum(each.over == layout.Over.INTEGRAL for each in self.quantities)
        self.any_curved = any(each.curved for each in self.quantities)
        self._watches_time = any(g.kinds[x] & TIME for x in watched)
        looking = add_looks(
            self, self.quantities, watched, self.rhs if watched and self.linear else None
        )
        self.bent, self.bends, self.bounds, self.looks, self.step_bounds = looking
        self.always_read = frozenset().union(*map(self._reads, range(len(self.blocks))))
        self.outputs = [self.add([(layout.RESULT, direct(e))]) for e in formulas.outputs]
        reporting = range(acting, len(self.blocks))
        self.assignments = [
            self.add([(g.data[symbols[target]], direct(e)) for target, e in pairs])
            for pairs in formulas.assignments
        ]
        routes = [add_route(self, direct, route, system) for route in formulas.routes]
        self.routes = [kernel for kernel, _ in routes]
        self.fixed_doses = all(fixed for _, fixed in routes)
        self.reads = [self._reads(kernel) for kernel in range(len(self.blocks))]
        self.needed = self._needed_states(reporting)
        # Room for each state's value before a run-in, and for whether it kept growing.
        self.accumulated = self.reserve(2 * n) if layout.ACCUMULATES in self.needed else 0
        self.levels = self.size  # a linear model's matrices may follow

    def _reads(self, kernel: int) -> frozenset[int]:
        return frozenset(self.graph.slots(node for _, node in self.blocks[kernel].assignments))

    def _freeze(self, node: int) -> int:
        if node not in self._switches:
            self._switches[node] = self.graph.load(self.reserve(1), SWITCH)
        return self._switches[node]

    def _hoist(self, roots: list[int]) -> list[int]:
        """Give each largest subexpression of parameters alone a slot, filled once per solve."""
        g = self.graph
        users = [node for node in g.order(roots) if g.kinds[node] & ~PARAMETER]
        used = {*roots, *(arg for node in users for arg in g.args[node])}
        unsigned = {g.args[node][0] if g.ops[node] == "neg" else node for node in used}
        fixed = sorted(n for n in unsigned if g.args[n] and not g.kinds[n] & ~PARAMETER)
        first = self.reserve(len(fixed))
        self.fill(layout.CONSTANTS, first, fixed)
        return g.replace(roots, {n: g.load(s, PARAMETER) for s, n in enumerate(fixed, first)})

    def _needed_states(self, reporting: range) -> list[int]:
        """Only the states that can affect an output need reach a steady state.

        The `reporting` kernels read states without acting on any.
        """
        own = {layout.INITIAL, layout.SLOPE, layout.GAPS, layout.NORM}
        own |= {layout.UNSEEN, layout.ONSETS, layout.MOVE_CLOCKS, layout.TIME_TO_SWITCH}
        own |= {layout.LOOK_AT_ENDS, layout.LOOK_WITHIN, layout.LOOK_NOW}
        # An assignment, such as that of a baseline, takes no part in a run-in either.
        passive = {*reporting, *self.assignments}
        pending = [
            (slot, layout.ACCUMULATES if kernel in passive else layout.NEEDED)
            for kernel, read in enumerate(self.reads)
            if kernel not in own
            for slot in read
        ]
        needed = [layout.UNREAD] * self.n
        while pending:
            slot, role = pending.pop()
            if 0 <= (i := slot - self.states) < self.n and needed[i] != layout.NEEDED:
                if needed[i] == layout.UNREAD:
                    pending += [(s, layout.NEEDED) for s in self.graph.slots([self.rhs[i]])]
                needed[i] = role
        return needed

    @property
    def linear(self) -> bool:
        """Whether ``y' = A y + b``, with A fixed by the parameters and b by the infusions too."""
        g = self.graph
        if self.n_switches or self._watches_time:
            return False
        if any(g.kinds[entry] & ~PARAMETER for entry in self.entries):
            return False
        # A step in time or in a state has no slope, so the Jacobian does not show it.
        return not any(
            g.kinds[node] & TIME or (g.kinds[node] & STATE and g.ops[node] in FLAT - {"load"})
            for node in g.order(self.rhs)
        )

    @property
    def entries(self) -> list[int]:
        return [entry for row in self.jacobian for entry in row.values()]
