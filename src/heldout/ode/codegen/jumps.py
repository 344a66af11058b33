"""Blocks for what changes the states at once: events and doses."""

import sympy as sp

from heldout.ode import layout
from heldout.ode import system as symbolic
from heldout.ode.codegen.assignments import Blocks
from heldout.ode.codegen.expressions import SETTING, STATE, STILL
from heldout.ode.codegen.lower import Lowering
from heldout.ode.event_plan import RouteFormulas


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


def add_event(
    model: Blocks,
    direct: Lowering,
    event: symbolic.Event,
    due: int,
    is_due: int,
    bits: dict[sp.Symbol, int],
) -> layout.EventSlots:
    g, states = model.graph, [state for state, _ in event.assignments]
    formulas = [e for _, e in event.assignments]
    held = event.held if due else formulas
    first = model.reserve(1 + len(held)) + 1
    kernel = model.add(list(enumerate(map(direct, held), first)))
    loads = {symbolic.held_value(i): g.load(first + i, STILL) for i in range(len(held))}
    new = map(direct.knowing(loads), formulas) if due else loads.values()
    pairs = zip(states, new, strict=True)
    model.add([(g.data[direct(s)], model.unless_off(s, node)) for s, node in pairs])
    if due:
        model.add([(first - 1, g.add(model.time, direct(event.delay)))])
    return layout.EventSlots(
        *(kernel, event.initial_value, event.persistent, event.values_from_trigger_time),
        *(event.trigger.has(symbolic.TIME), first, len(held), due, is_due),
        *_order_masks(event, bits),
    )


def add_route(
    model: Blocks, direct: Lowering, route: RouteFormulas, system: symbolic.System
) -> tuple[int, bool]:
    """Two kernels: one turns a record's AMT and RATE into a dose, and the next is a bolus.

    Gives the first, and whether the dose is independent of the states.
    """
    g = model.graph
    lag, fraction, rate, duration = (
        direct(sp.nan if e is None else e)
        for e in (route.lag, route.bioavailability, route.rate, route.duration)
    )
    factor = direct(system.dose_factors[route.state])
    fixed = not any(g.kinds[node] & STATE for node in (lag, fraction, rate, duration, factor))
    recorded, code = g.load(layout.AMOUNT, STILL), g.load(layout.RATE, SETTING)
    amount = g.mul(recorded, fraction)
    timed, bolus = g.equal(code, g.const(-2)), g.equal(code, g.zero)
    rate = g.select(g.equal(code, g.minus_one), rate, code)
    length = g.select(timed, duration, g.select(bolus, g.zero, g.div(amount, rate)))
    rate = g.select(timed, g.div(amount, duration), rate)
    kernel = model.add(list(enumerate([amount, rate, lag, length], layout.AMOUNT)))
    added = g.mul(recorded, factor)
    model.add([(model.states + route.state, g.add(model.y[route.state], added))])
    return kernel, fixed
