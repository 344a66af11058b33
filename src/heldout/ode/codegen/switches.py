"""Blocks that say when a condition turns, and at which times a step must end."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from heldout.ode import layout
from heldout.ode.codegen.assignments import Blocks
from heldout.ode.codegen.expressions import MOVING, SETTING, TIME


class Switching(NamedTuple):
    seen: int  # this and `gaps` are first slots
    gaps: int
    scheduled: bool  # whether every switching time is known in advance
    has_stops: bool


def add_switches(model: Blocks, switches: Mapping[int, int], rhs: list[int]) -> Switching:
    """A switch changes where its gap crosses zero or, for a rounding, a whole number.

    `switches` has, for each condition, the load of its frozen value.
    """
    g, count = model.graph, len(switches)
    gaps = [g.sub(*g.args[s]) if len(g.args[s]) == 2 else g.args[s][0] for s in switches]
    seen, first_gap = model.reserve(2 * count), model.reserve(2 * count)
    model.fill(layout.OBSERVE_SWITCHES, seen, switches, differentiated=False)
    seeds = {y: {0: g.load(model.proposal + i, SETTING)} for i, y in enumerate(model.y)}
    speeds = g.derivatives(gaps, seeds | {model.time: {0: g.one}})
    model.fill(layout.GAPS, first_gap, [*gaps, *(speed.get(0, g.zero) for speed in speeds)])

    stops, scheduled = [], True
    for (switch, mode), gap in zip(switches.items(), gaps, strict=True):
        line = _line(model, gap)
        if line is None:
            scheduled = False
            continue
        offsets = {"floor": (0, 1), "ceil": (-1, 0)}.get(g.ops[switch])
        levels = [g.add(mode, g.const(k)) for k in offsets] if offsets else [g.zero]
        stops += [g.div(g.sub(level, line[0]), line[1]) for level in levels]
    if not scheduled:
        pairs = zip(switches, gaps, strict=True)
        _add_time_to_switch(model, [gap for s, gap in pairs if g.ops[s] in ("lt", "le")])
    stops += _turning_points(model, [*rhs, *gaps])
    nearest = g.const(math.inf)
    for stop in dict.fromkeys(stops):
        sooner = g.select(g.less(model.time, stop), g.less(stop, nearest), g.zero)
        nearest = g.select(sooner, stop, nearest)
    model.fill(layout.STOPS, layout.NEXT_STOP, [nearest], differentiated=False)
    return Switching(seen, first_gap, scheduled, bool(stops))


def _add_time_to_switch(model: Blocks, gaps: list[int]) -> None:
    """How soon the first of `gaps` would close at the present slopes; infinity for never."""
    g = model.graph
    seeds = {y: {0: g.load(model.slopes + i, SETTING)} for i, y in enumerate(model.y)}
    speeds = g.derivatives(gaps, seeds | {model.time: {0: g.one}})
    soonest = never = g.const(math.inf)
    for gap, speed in zip(gaps, speeds, strict=True):
        if speed and g.kinds[gap] & MOVING:
            wait = g.neg(g.div(gap, speed[0]))
            soonest = g.apply("minnum", soonest, g.select(g.less(g.zero, wait), wait, never))
    model.fill(layout.TIME_TO_SWITCH, layout.RESULT, [soonest], differentiated=False)


def _line(model: Blocks, node: int) -> tuple[int, int] | None:
    """(a, b) where `node` is ``a + b * time`` between discontinuities."""
    g = model.graph
    if g.kinds[node] & (TIME | MOVING) != TIME:
        return None
    slope = g.derivatives([node], {model.time: {0: g.one}})[0].get(0, g.zero)
    if slope == g.zero or g.kinds[slope] & TIME:
        return None
    return g.replace([node], {model.time: g.zero})[0], slope


def _turning_points(model: Blocks, roots: Sequence[int]) -> list[int]:
    """Times at which an input starts, peaks or has a corner. No steady state lies before one.

    A Gaussian, a sigmoid or a ramp is a function of ``time - centre``, so we stop where any
    line in time that feeds a curve is zero, and at each quarter period of a sine.
    """
    g, stops = model.graph, []
    live = _liveness(model, roots)
    lines = {node: _line(model, node) for node in live}
    for node in [node for node in sorted(live) if lines[node] is None]:
        curved = [(arg, lines.get(arg)) for arg in g.args[node]]
        if g.ops[node] == "lt":  # the corner of a min or max
            curved = [(g.zero, _line(model, g.sub(*g.args[node])))]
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


def _liveness(model: Blocks, roots: Sequence[int]) -> dict[int, int]:
    """For each node that reads the time, a condition that is false while it is switched off."""
    g, nodes = model.graph, model.graph.order(roots)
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
