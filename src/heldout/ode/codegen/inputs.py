"""Inputs that depend on time: whether a step can see all of them, and where they start.

A state with a constant rate, such as the time since a dose, is a clock and counts as time.
"""

from collections.abc import Iterable, Sequence
from functools import reduce
from typing import NamedTuple

from heldout.ode import layout
from heldout.ode.codegen.assignments import Assignments, Blocks
from heldout.ode.codegen.expressions import ELAPSED, MOVING, SETTING, TIME, Expressions
from heldout.ode.codegen.intervals import Intervals

_ROUNDING = 8 * 2.0**-52
_BY_TIME, _BY_STATE = range(2)
_KEEP_ZERO = frozenset({"neg", "mul", "fabs", "sin", "tan", "sinh", "tanh", "asin", "atan"})


class Inputs:
    """The parts of a right-hand side that follow the time. `ends` are the states after a step."""

    def __init__(
        self,
        graph: Expressions,
        time: int,
        y: Sequence[int],
        rhs: Sequence[int],
        ends: Sequence[int],
    ) -> None:
        self._graph, self._time, self._rhs, self._ends = graph, time, rhs, ends
        self._y = y
        self.clocks = {
            state: rate
            for state, rate in zip(y, rhs, strict=True)
            if graph.kinds[state] & MOVING and not graph.kinds[rate] & (TIME | MOVING)
        }
        self._rates = {time: graph.one, **self.clocks}
        self._elapsed = graph.load(-1, ELAPSED)  # since the step began; always replaced

    def _along_the_step(self, roots: Sequence[int]) -> list[int]:
        """As functions of the elapsed time, with the other states held at the step's end.

        At its start, an empty state would mask any input that it multiplies.
        """
        g = self._graph
        changes = dict(zip(self._y, self._ends, strict=True))
        for clock, rate in self._rates.items():
            changes[clock] = g.add(clock, g.mul(rate, self._elapsed))
        return g.replace(roots, changes)

    def _speed(self, node: int) -> int:
        g = self._graph
        return g.derivatives([node], {self._elapsed: {_BY_TIME: g.one}})[0].get(_BY_TIME, g.zero)

    def _is_timed(self, roots: Iterable[int]) -> bool:
        return not self._rates.keys().isdisjoint(self._graph.order(roots))

    def unseen(self, switches: Sequence[int], tolerances: Sequence[int]) -> int:
        """A node that exceeds 1 if a step could pass over more than the tolerance, or a switch."""
        g = self._graph
        if not self._is_timed([*self._rhs, *switches]):
            return g.zero
        roots = self._along_the_step([*self._rhs, *switches])
        h, rtol = g.load(layout.STEP, SETTING), g.load(layout.RTOL, SETTING)
        # A corner at either end is not within the step, whichever way its time was rounded.
        margin = g.mul(g.const(_ROUNDING), g.add(g.apply("fabs", self._time), h))
        bounds = Intervals(g, {self._elapsed: (margin, g.sub(h, margin))})
        risks = []
        for slope, end, atol in zip(roots, self._ends, tolerances, strict=False):
            if (hidden := bounds(slope).hidden) != g.zero:
                allowed = g.add(atol, g.mul(rtol, g.apply("fabs", end)))
                risks.append(g.div(g.mul(h, hidden), allowed))
        for node in g.order(roots):
            if g.kinds[node] & ELAPSED and g.ops[node] in ("lt", "le", "fabs", "floor", "ceil"):
                risks.append(g.select(self._turns_at_most_once(node, bounds), g.zero, g.const(2)))
        risks = [risk for risk in risks if risk != g.zero]
        return reduce(lambda a, b: g.apply("maxnum", a, b), risks) if risks else g.zero

    def _turns_at_most_once(self, node: int, bounds: Intervals) -> int:
        """Whether the ends of the step show all that a switch or a corner does within it."""
        g, args = self._graph, self._graph.args[node]
        gap = g.sub(*args) if len(args) == 2 else args[0]
        speed = self._speed(gap)
        if not g.kinds[speed] & ELAPSED:
            return g.one
        speeds = bounds(speed)
        outcomes = bounds(g.less(gap, g.zero) if g.ops[node] == "fabs" else node)
        proofs = [
            g.apply("le", g.zero, speeds.low),
            g.apply("le", speeds.high, g.zero),
            g.select(g.less(outcomes.low, outcomes.high), g.zero, g.one),
        ]
        if g.ops[node] not in ("floor", "ceil"):
            # Where the two sides run close together or coincide, their own bounds always overlap.
            half = g.mul(g.const(0.5), g.load(layout.STEP, SETTING))
            first, middle = (g.replace([gap], {self._elapsed: at})[0] for at in (g.zero, half))
            proofs.append(g.less(g.mul(half, bounds.largest(speeds)), g.apply("fabs", middle)))
            proofs.append(g.mul(*(g.equal(x, g.zero) for x in (first, middle, bounds(gap).hidden))))
        return g.add(*proofs)

    def onsets(self) -> dict[int, int]:
        """The terms linear in time at whose zero an input may be singular, with their speeds.

        Such a term is a factor of a divisor, or of what a power, root or logarithm is taken of.
        """
        g = self._graph
        if not self._is_timed(self._rhs):
            return {}
        pending = [
            g.args[node][g.ops[node] == "div"]
            for node in g.order(self._rhs)
            if g.ops[node] in ("div", "pow", "sqrt", "log")
        ]
        factors = set()
        while pending:
            if (node := pending.pop()) not in factors:
                factors.add(node)
                op, args = g.ops[node], g.args[node]
                if op in _KEEP_ZERO:
                    pending += args
                elif op in ("div", "select"):
                    pending += args[:1] if op == "div" else args[1:]
        terms = sorted(node for node in factors if g.ops[node] in ("add", "load"))
        seeds = {y: {_BY_STATE: g.one} for y in self._y if g.kinds[y] & MOVING}
        seeds |= {clock: {_BY_TIME: rate} for clock, rate in self._rates.items()}
        return {
            term: speeds[_BY_TIME]
            for term, speeds in zip(terms, g.derivatives(terms, seeds), strict=True)
            if speeds.keys() == {_BY_TIME} and not g.kinds[speeds[_BY_TIME]] & (TIME | MOVING)
        }


class Timed(NamedTuple):
    rhs: list[int]  # ready for the inputs' onsets
    has_inputs: bool
    onsets: int  # their first slot
    n_onsets: int


def add_inputs(model: Blocks, switches: Sequence[int], rhs: list[int]) -> Timed:
    """The kernels for inputs that depend on time."""
    g = model.graph
    ends, tolerances = (
        [g.load(first + i, SETTING) for i in range(model.n)]
        for first in (model.proposal, model.tolerances)
    )
    inputs = Inputs(g, model.time, model.y, rhs, ends)
    unseen = inputs.unseen(switches, tolerances)
    has_inputs = unseen != g.zero
    if has_inputs:
        model.fill(layout.UNSEEN, layout.RESULT, [unseen], differentiated=False)
    lines = inputs.onsets()
    onsets = model.reserve(len(lines))
    if not lines:
        return Timed(rhs, has_inputs, onsets, 0)

    h = g.load(layout.STEP, SETTING)
    moved = [(g.data[y], g.add(y, g.mul(h, rate))) for y, rate in inputs.clocks.items()]
    model.blocks[layout.MOVE_CLOCKS] = Assignments(moved, differentiated=False)
    rounding = g.mul(g.const(layout.ONSET_ROUNDING), g.apply("fabs", model.time))
    rounding = g.add(rounding, g.const(1e-290))  # `time > 0` turns at 1e-300
    flags, wait = [], g.zero
    for line, speed in lines.items():
        until = g.neg(g.div(line, speed))
        flags.append(g.less(g.apply("fabs", until), rounding))
        wait = g.select(flags[-1], until, wait)
    totals = [(layout.RESULT, g.add(*flags)), (layout.EVENT_TIME, wait)]
    model.blocks[layout.ONSETS] = Assignments([*enumerate(flags, onsets), *totals])

    changes = {model.time: g.add(model.time, g.load(layout.ORIGIN, SETTING))}
    for slot, (line, speed) in enumerate(lines.items(), onsets):
        usual = g.replace([line], changes)[0]
        changes[line] = g.select(g.load(slot, SETTING), g.mul(speed, model.time), usual)
    return Timed(g.replace(rhs, changes), has_inputs, onsets, len(lines))
