"""Leaves out the states that no output can feel, such as a metabolite's or the urine's."""

from collections.abc import Sequence
from dataclasses import replace

import sympy as sp

from heldout.ode.event_plan import Formulas, symbols_in
from heldout.ode.layout import Over


def _felt(formulas: Formulas) -> set[int]:
    """The states that events, outputs or doses read, and those that these depend on in turn."""
    system = formulas.system
    places = {s: i for own in (system.states, system.dosing_rates) for i, s in enumerate(own)}
    read = [*formulas.expressions(), *(e for event in system.events for e in event.expressions())]
    integrals = sum(quantity.over == Over.INTEGRAL for quantity in formulas.quantities)
    read += system.states[len(system.states) - integrals :]
    found: set[int] = set()
    while new := {places[s] for s in symbols_in(read) if s in places} - found:
        found |= new
        read = [e for i in new for e in (system.rhs[i], system.dose_factors[i])]
    return found


def pruned(formulas: Formulas, turned_off: frozenset[int]) -> tuple[Formulas, dict[int, int]]:
    """The formulas with the same parameters and fewer states, and each kept state's new place.

    An unfelt state that a table doses or turns off keeps a place, but stays empty. So one
    individual's rows change nothing for another.
    """
    system, felt = formulas.system, _felt(formulas)
    kept = sorted(felt | turned_off | {route.state for route in formulas.routes})
    places = {old: new for new, old in enumerate(kept)}

    def own(expressions: Sequence[sp.Expr]) -> tuple[sp.Expr, ...]:
        return tuple(expressions[i] if i in felt else sp.S.Zero for i in kept)

    smaller = replace(
        system,
        state_names=tuple(system.state_names[i] for i in kept),
        states=tuple(system.states[i] for i in kept),
        rhs=own(system.rhs),
        initial=own(system.initial),
        dose_factors=own(system.dose_factors),
    )
    routes = tuple(route._replace(state=places[route.state]) for route in formulas.routes)
    return replace(formulas, system=smaller, routes=routes), places
