"""Slots and blocks for the quantities that are taken over windows."""

from collections.abc import Sequence
from typing import NamedTuple

from heldout.ode import layout
from heldout.ode.codegen import course
from heldout.ode.codegen.assignments import Blocks
from heldout.ode.codegen.lower import Lowering
from heldout.ode.event_plan import Quantity
from heldout.ode.layout import Over, QuantitySlots


def add_quantities(
    model: Blocks, direct: Lowering, quantities: Sequence[Quantity], watched: Sequence[int]
) -> list[QuantitySlots]:
    """The `watched` ones come first. The integrals are the last states, in their order."""
    g, y, end, found = model.graph, model.y, model.states + model.n, []
    integrals = iter(range(end - sum(each.over == Over.INTEGRAL for each in quantities), end))
    for q, (over, expression, result) in enumerate(quantities):
        x = watched[q] if q < len(watched) else direct(expression)
        running = next(integrals) if over == Over.INTEGRAL else model.reserve(1)
        slots = running, model.reserve(layout.STATUS_SLOTS), g.data[model.symbols[result]]
        curved = q < len(watched) and course.is_curved(g, y, x)
        kernel = model.add([(layout.RESULT, x)])
        if over == Over.TIME_ABOVE:
            allowed = course.tolerance_of(g, y, x, model.tolerances)
            model.fill(model.add([]), layout.RESULT, [allowed], differentiated=False)
        found.append(QuantitySlots(over, kernel, *slots, curved))
    return found


class Looking(NamedTuple):
    bent: list[int]  # the states whose course within a step is read
    bends: int  # this and the next two are first slots
    bounds: int
    looks: int  # at an interval's two ends
    step_bounds: list[int]  # the nodes that a step puts in `bounds`


def add_looks(
    model: Blocks,
    quantities: Sequence[QuantitySlots],
    watched: Sequence[int],
    linear_rhs: Sequence[int] | None,
) -> Looking:
    """The kernels with which the runtime searches for a peak or a crossing."""
    g, y = model.graph, model.y
    bent, step_bounds = course.moving_states(g, y, watched), []
    bends, bounds = model.reserve(3 * len(bent)), model.reserve(2 * len(watched))
    looks = model.reserve(2 * layout.LOOK * len(watched))
    if watched:
        left = course.Course(model.proposal, model.tolerances, bends)
        ends, within = course.looks_within(g, y, watched, left)
        model.fill(layout.LOOK_AT_ENDS, looks, ends, differentiated=False)
        if not any(quantity.curved for quantity in quantities):
            step_bounds = course.bounds(g, ends, [quantity.over for quantity in quantities])
        later = looks + len(within)
        model.fill(layout.LOOK_WITHIN, later, within, differentiated=False)
        if linear_rhs is not None:
            now = course.looks_now(g, y, linear_rhs, watched, model.tolerances)
            model.fill(layout.LOOK_NOW, later, now, differentiated=False)
    return Looking(bent, bends, bounds, looks, step_bounds)
