"""A model and what is asked of it, as graph nodes in numbered slots."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial, reduce

import sympy as sp

from heldout.ode import layout
from heldout.ode import system as symbolic
from heldout.ode.codegen import course
from heldout.ode.codegen.expressions import (
    FLAT,
    INFUSION,
    MOVING,
    PARAMETER,
    SETTING,
    STATE,
    STILL,
    SWITCH,
    TIME,
    Expressions,
)
from heldout.ode.codegen.inputs import Inputs
from heldout.ode.codegen.ir import SCALAR, Function
from heldout.ode.codegen.lower import Lowering, WithCorners
from heldout.ode.event_plan import Formulas, Quantity, RouteFormulas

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


def _order_masks(event: symbolic.Event, bits: dict[sp.Symbol, int]) -> tuple[int, int]:
    """The order of two events matters if one writes a state that the other feels."""
    if event.priority is None:
        return 0, 0
    late = [e for _, e in event.assignments]
    late += [] if event.persistent else [event.trigger]
    late += [] if event.values_from_trigger_time else event.held
    written = {state for state, _ in event.assignments}
    felt = written.union(*(e.free_symbols for e in late))
    return sum({bits[state] for state in written}), sum({bits.get(s, 0) for s in felt})


class Equations:
    """Slot numbers, the right-hand side with its Jacobian, and every block by kernel number."""

    def __init__(self, formulas: Formulas, turned_off: frozenset[int]) -> None:
        system = formulas.system
        self.graph = g = Expressions()
        self.size = layout.FIXED_SLOTS
        self.n = n = len(system.states)
        self.infusions, self.off = self.reserve(n), self.reserve(n)
        self.parameters = self.reserve(len(formulas.parameters))
        self.states, self.proposal, self.slopes, self.held = (self.reserve(n) for _ in range(4))
        self.checkpoint, self.stash, self.tolerances = (self.reserve(n) for _ in range(3))

        infused = {route.state for route in formulas.routes if route.infuses}
        self.time = g.load(layout.NOW, TIME)
        self.y = [
            g.load(self.states + i, STILL if rhs == 0 and i not in infused else MOVING)
            for i, rhs in enumerate(system.rhs)
        ]
        symbols = {symbolic.TIME: self.time, **dict(zip(system.states, self.y, strict=True))}
        for i, parameter in enumerate(formulas.parameters):
            symbols[parameter] = g.load(self.parameters + i, PARAMETER)
        self._off = {system.states[i]: g.load(self.off + i, PARAMETER) for i in sorted(turned_off)}

        def inflow(i: int, lower: Lowering) -> int:
            if i not in infused:
                return g.zero
            return g.mul(g.load(self.infusions + i, INFUSION), lower(system.dose_factors[i]))

        def dosing_rate(i: int, lower: Lowering) -> int:
            if i not in turned_off:
                return inflow(i, lower)
            off = self._off[system.states[i]]
            return g.select(off, g.neg(lower(system.rhs[i])), inflow(i, lower))

        derived = {s: partial(dosing_rate, i) for i, s in enumerate(system.dosing_rates)}
        self._direct = direct = Lowering(g, symbols, derived)

        self._lowering = lambda more: Lowering(g, symbols | more, derived)
        dues = [0 if event.delay is None else self.reserve(1) for event in system.events]

        self.switches = self.size  # each is given its slot as it is met
        self._switches: dict[int, int] = {}
        frozen = Lowering(g, symbols, derived, self._freeze)
        rhs = [frozen(e) for e in system.rhs]
        rhs = [g.add(f, inflow(i, frozen)) for i, f in enumerate(rhs)]
        rhs = [self._unless_off(state, f) for state, f in zip(system.states, rhs, strict=True)]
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

        self.blocks = [Assignments() for _ in range(layout.FIXED_KERNELS)]
        self._fill(layout.INITIAL, self.states, map(direct, system.initial))
        self._add_switches([*rhs, *watched])
        self.triggers = self.reserve(5 * len(triggers))  # and the rows that runtime/events.py lists
        priorities = [direct(-sp.oo if e.priority is None else e.priority) for e in system.events]
        self._fill(layout.TRIGGERS, self.triggers, triggers + priorities, differentiated=False)
        self.rhs = self._add_inputs(self._hoist(rhs))
        self._fill(layout.SLOPE, self.slopes, self.rhs, differentiated=False)
        seeds = {y: {i: g.one} for i, y in enumerate(self.y)} | {self.time: {n: g.one}}
        self.jacobian = g.derivatives(self.rhs, seeds)
        self.time_slopes = {i: row.pop(n) for i, row in enumerate(self.jacobian) if n in row}

        self.fill_norm(g.apply("fabs", row[i]) for i, row in enumerate(self.jacobian) if i in row)

        # States share the 63 bits of a mask only in a model whose events assign more than that.
        targets = dict.fromkeys(state for e in system.events for state, _ in e.assignments)
        bits = {state: 1 << (place % 63) for place, state in enumerate(targets)}
        self.events = [
            self._add_event(event, due, alarms.get(due, 0), bits)
            for event, due in zip(system.events, dues, strict=True)
        ]
        self.pending_size = max((2 + e.n_values for e in self.events if e.due), default=0)
        acting = len(self.blocks)
        self._add_quantities(formulas.quantities, watched, symbols)
        self.always_read = frozenset().union(*map(self._reads, range(len(self.blocks))))
        self.outputs = [self._add([(layout.RESULT, direct(e))]) for e in formulas.outputs]
        reporting = range(acting, len(self.blocks))
        self.assignments = [
            self._add([(g.data[symbols[target]], direct(e)) for target, e in pairs])
            for pairs in formulas.assignments
        ]
        self.fixed_doses = True  # whether no dose depends on a state
        self.routes = [self._add_route(route, system) for route in formulas.routes]
        self.reads = [self._reads(kernel) for kernel in range(len(self.blocks))]
        self.needed = self._needed_states(reporting)
        # Room for each state's value before a run-in, and for whether it kept growing.
        self.accumulated = self.reserve(2 * n) if layout.ACCUMULATES in self.needed else 0
        self.levels = self.size  # a linear model's matrices may follow

    def reserve(self, count: int) -> int:
        self.size += count
        return self.size - count

    def _fill(
        self, kernel: int, first: int, nodes: Iterable[int], differentiated: bool = True
    ) -> None:
        self.blocks[kernel] = Assignments(list(enumerate(nodes, first)), differentiated)

    def fill_norm(self, sizes: Iterable[int]) -> None:
        """The kernel for the model's fastest rate, as the largest of `sizes`."""
        g = self.graph
        norm = reduce(lambda a, b: g.select(g.less(a, b), b, a), sizes, g.zero)
        self._fill(layout.NORM, layout.RESULT, [norm], differentiated=False)

    def _add(self, assignments: list[tuple[int, int]]) -> int:
        self.blocks.append(Assignments(assignments))
        return len(self.blocks) - 1

    def _reads(self, kernel: int) -> frozenset[int]:
        return frozenset(self.graph.slots(node for _, node in self.blocks[kernel].assignments))

    def _unless_off(self, state: sp.Symbol, node: int) -> int:
        return self.graph.select(self._off.get(state, self.graph.zero), self.graph.zero, node)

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
        self._fill(layout.CONSTANTS, first, fixed)
        return g.replace(roots, {n: g.load(s, PARAMETER) for s, n in enumerate(fixed, first)})

    def _add_inputs(self, rhs: list[int]) -> list[int]:
        """The kernels for inputs that depend on time. Gives `rhs`, ready for their onsets."""
        g = self.graph
        ends, tolerances = (
            [g.load(first + i, SETTING) for i in range(self.n)]
            for first in (self.proposal, self.tolerances)
        )
        inputs = Inputs(g, self.time, self.y, rhs, ends)
        unseen = inputs.unseen([*self._switches], tolerances)
        self.has_inputs = unseen != g.zero
        if self.has_inputs:
            self._fill(layout.UNSEEN, layout.RESULT, [unseen], differentiated=False)
        lines = inputs.onsets()
        self.n_onsets, self.onsets = len(lines), self.reserve(len(lines))
        if not lines:
            return rhs

        h = g.load(layout.STEP, SETTING)
        moved = [(g.data[y], g.add(y, g.mul(h, rate))) for y, rate in inputs.clocks.items()]
        self.blocks[layout.MOVE_CLOCKS] = Assignments(moved, differentiated=False)
        rounding = g.mul(g.const(layout.ONSET_ROUNDING), g.apply("fabs", self.time))
        rounding = g.add(rounding, g.const(1e-290))  # `time > 0` turns at 1e-300
        flags, wait = [], g.zero
        for line, speed in lines.items():
            until = g.neg(g.div(line, speed))
            flags.append(g.less(g.apply("fabs", until), rounding))
            wait = g.select(flags[-1], until, wait)
        totals = [(layout.RESULT, g.add(*flags)), (layout.EVENT_TIME, wait)]
        self.blocks[layout.ONSETS] = Assignments([*enumerate(flags, self.onsets), *totals])

        changes = {self.time: g.add(self.time, g.load(layout.ORIGIN, SETTING))}
        for slot, (line, speed) in enumerate(lines.items(), self.onsets):
            usual = g.replace([line], changes)[0]
            changes[line] = g.select(g.load(slot, SETTING), g.mul(speed, self.time), usual)
        return g.replace(rhs, changes)

    def _add_switches(self, rhs: list[int]) -> None:
        """A switch changes where its gap crosses zero or, for a rounding, a whole number."""
        g, count = self.graph, self.n_switches
        gaps = [g.sub(*g.args[s]) if len(g.args[s]) == 2 else g.args[s][0] for s in self._switches]
        self.seen, self.gaps = self.reserve(2 * count), self.reserve(2 * count)
        self._fill(layout.OBSERVE_SWITCHES, self.seen, self._switches, differentiated=False)
        seeds = {y: {0: g.load(self.proposal + i, SETTING)} for i, y in enumerate(self.y)}
        speeds = g.derivatives(gaps, seeds | {self.time: {0: g.one}})
        self._fill(layout.GAPS, self.gaps, [*gaps, *(speed.get(0, g.zero) for speed in speeds)])

        stops = []
        self.scheduled = True  # whether every switching time is known in advance
        for (switch, mode), gap in zip(self._switches.items(), gaps, strict=True):
            line = self._line(gap)
            if line is None:
                self.scheduled = False
                continue
            offsets = {"floor": (0, 1), "ceil": (-1, 0)}.get(g.ops[switch])
            levels = [g.add(mode, g.const(k)) for k in offsets] if offsets else [g.zero]
            stops += [g.div(g.sub(level, line[0]), line[1]) for level in levels]
        if not self.scheduled:
            pairs = zip(self._switches, gaps, strict=True)
            self._add_time_to_switch([gap for s, gap in pairs if g.ops[s] in ("lt", "le")])
        stops += self._turning_points([*rhs, *gaps])
        self.has_stops = bool(stops)
        nearest = g.const(math.inf)
        for stop in dict.fromkeys(stops):
            sooner = g.select(g.less(self.time, stop), g.less(stop, nearest), g.zero)
            nearest = g.select(sooner, stop, nearest)
        self._fill(layout.STOPS, layout.NEXT_STOP, [nearest], differentiated=False)

    def _add_time_to_switch(self, gaps: list[int]) -> None:
        """How soon the first of `gaps` would close at the present slopes; infinity for never."""
        g = self.graph
        seeds = {y: {0: g.load(self.slopes + i, SETTING)} for i, y in enumerate(self.y)}
        speeds = g.derivatives(gaps, seeds | {self.time: {0: g.one}})
        soonest = never = g.const(math.inf)
        for gap, speed in zip(gaps, speeds, strict=True):
            if speed and g.kinds[gap] & MOVING:
                wait = g.neg(g.div(gap, speed[0]))
                soonest = g.apply("minnum", soonest, g.select(g.less(g.zero, wait), wait, never))
        self._fill(layout.TIME_TO_SWITCH, layout.RESULT, [soonest], differentiated=False)

    def _line(self, node: int) -> tuple[int, int] | None:
        """(a, b) where `node` is ``a + b * time`` between discontinuities."""
        g = self.graph
        if g.kinds[node] & (TIME | MOVING) != TIME:
            return None
        slope = g.derivatives([node], {self.time: {0: g.one}})[0].get(0, g.zero)
        if slope == g.zero or g.kinds[slope] & TIME:
            return None
        return g.replace([node], {self.time: g.zero})[0], slope

    def _turning_points(self, roots: Sequence[int]) -> list[int]:
        """Times at which an input starts, peaks or has a corner. No steady state lies before one.

        A Gaussian, a sigmoid or a ramp is a function of ``time - centre``, so we stop where any
        line in time that feeds a curve is zero, and at each quarter period of a sine.
        """
        g, stops = self.graph, []
        live = self._liveness(roots)
        lines = {node: self._line(node) for node in live}
        for node in [node for node in sorted(live) if lines[node] is None]:
            curved = [(arg, lines.get(arg)) for arg in g.args[node]]
            if g.ops[node] == "lt":  # the corner of a min or max
                curved = [(g.zero, self._line(g.sub(*g.args[node])))]
            for arg, line in curved:
                if line is None:
                    continue
                level = g.zero
                if g.ops[node] in ("sin", "cos"):
                    sign = g.select(g.less(line[1], g.zero), g.minus_one, g.one)
                    quarter = g.mul(sign, g.const(math.pi / 2))
                    ahead = g.add(g.div(arg, quarter), g.const(1 + 1e-6))
                    level = g.mul(g.apply("floor", ahead), quarter)
                stop = g.div(g.sub(level, line[0]), line[1])
                stops.append(g.select(live[node], stop, g.const(math.inf)))
        return stops

    def _liveness(self, roots: Sequence[int]) -> dict[int, int]:
        """For each node that reads the time, a condition that is false while it is switched off."""
        g, nodes = self.graph, self.graph.order(roots)
        if not any(g.kinds[root] & TIME for root in roots):
            return {}
        nonzero: dict[int, int] = {}
        for node in nodes:
            op, args = g.ops[node], g.args[node]
            if not g.kinds[node] & (TIME | MOVING):
                nonzero[node] = node
            elif op == "mul":
                nonzero[node] = g.select(nonzero[args[0]], nonzero[args[1]], g.zero)
            else:
                nonzero[node] = nonzero[args[0]] if op in ("neg", "div") else g.one
        live = {root: g.one for root in roots if g.kinds[root] & TIME}
        for node in reversed(nodes):
            if node not in live:
                continue
            op, args = g.ops[node], g.args[node]
            gates = [nonzero[node] if op in ("mul", "div") else g.one] * len(args)
            if op == "select" and not g.kinds[args[0]] & (TIME | MOVING):
                gates = [g.one, args[0], g.select(args[0], g.zero, g.one)]
            for arg, gate in zip(args, gates, strict=True):
                if g.kinds[arg] & TIME:
                    here = g.select(gate, live[node], g.zero)
                    live[arg] = g.select(live.get(arg, g.zero), g.one, here)
        return live

    def _add_event(
        self, event: symbolic.Event, due: int, is_due: int, bits: dict[sp.Symbol, int]
    ) -> layout.EventSlots:
        g, states = self.graph, [state for state, _ in event.assignments]
        formulas = [e for _, e in event.assignments]
        held = event.held if due else formulas
        first = self.reserve(1 + len(held)) + 1
        kernel = self._add(list(enumerate(map(self._direct, held), first)))
        loads = {symbolic.held_value(i): g.load(first + i, STILL) for i in range(len(held))}
        new = map(self._lowering(loads), formulas) if due else loads.values()
        pairs = zip(states, new, strict=True)
        self._add([(g.data[self._direct(s)], self._unless_off(s, node)) for s, node in pairs])
        if due:
            self._add([(first - 1, g.add(self.time, self._direct(event.delay)))])
        return layout.EventSlots(
            *(kernel, event.initial_value, event.persistent, event.values_from_trigger_time),
            *(event.trigger.has(symbolic.TIME), first, len(held), due, is_due),
            *_order_masks(event, bits),
        )

    def _add_quantities(
        self, quantities: Sequence[Quantity], watched: list[int], symbols: dict[sp.Symbol, int]
    ) -> None:
        """The `watched` ones come first. The integrals are the last states, in their order."""
        g, y = self.graph, self.y
        self.n_quantities, self.n_watched = len(quantities), len(watched)
        self.n_integrals = sum(quantity.over == layout.Over.INTEGRAL for quantity in quantities)
        integrals = iter(range(self.states + self.n - self.n_integrals, self.states + self.n))
        self.quantities = []
        for q, (over, expression, result) in enumerate(quantities):
            x = watched[q] if q < len(watched) else self._direct(expression)
            running = next(integrals) if over == layout.Over.INTEGRAL else self.reserve(1)
            slots = running, self.reserve(layout.STATUS_SLOTS), g.data[symbols[result]]
            curved = q < len(watched) and course.is_curved(g, y, x)
            kernel = self._add([(layout.RESULT, x)])
            if over == layout.Over.TIME_ABOVE:
                allowed = course.tolerance_of(g, y, x, self.tolerances)
                self._fill(self._add([]), layout.RESULT, [allowed], differentiated=False)
            self.quantities.append(layout.QuantitySlots(over, kernel, *slots, curved))
        self.any_curved = any(quantity.curved for quantity in self.quantities)
        self._watches_time = any(g.kinds[x] & TIME for x in watched)
        self.bent = course.moving_states(g, y, watched)
        self.bends, self.bounds = self.reserve(3 * len(self.bent)), self.reserve(2 * len(watched))
        self.step_bounds: list[int] = []
        self.looks = self.reserve(2 * layout.LOOK * len(watched))  # at an interval's two ends
        if watched:
            left = course.Course(self.proposal, self.tolerances, self.bends)
            ends, within = course.looks_within(g, y, watched, left)
            self._fill(layout.LOOK_AT_ENDS, self.looks, ends, differentiated=False)
            if not self.any_curved:
                self.step_bounds = course.bounds(g, ends, [q.over for q in self.quantities])
            later = self.looks + len(within)
            self._fill(layout.LOOK_WITHIN, later, within, differentiated=False)
            if self.linear:
                now = course.looks_now(g, y, self.rhs, watched, self.tolerances)
                self._fill(layout.LOOK_NOW, later, now, differentiated=False)

    def _add_route(self, route: RouteFormulas, system: symbolic.System) -> int:
        """Two kernels: one turns a record's AMT and RATE into a dose, and the next is a bolus."""
        g = self.graph
        lag, fraction, rate, duration = (
            self._direct(sp.nan if e is None else e)
            for e in (route.lag, route.bioavailability, route.rate, route.duration)
        )
        factor = self._direct(system.dose_factors[route.state])
        if any(g.kinds[node] & STATE for node in (lag, fraction, rate, duration, factor)):
            self.fixed_doses = False
        recorded, code = g.load(layout.AMOUNT, STILL), g.load(layout.RATE, SETTING)
        amount = g.mul(recorded, fraction)
        timed, bolus = g.equal(code, g.const(-2)), g.equal(code, g.zero)
        rate = g.select(g.equal(code, g.minus_one), rate, code)
        length = g.select(timed, duration, g.select(bolus, g.zero, g.div(amount, rate)))
        rate = g.select(timed, g.div(amount, duration), rate)
        kernel = self._add(list(enumerate([amount, rate, lag, length], layout.AMOUNT)))
        added = g.mul(recorded, factor)
        self._add([(self.states + route.state, g.add(self.y[route.state], added))])
        return kernel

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
