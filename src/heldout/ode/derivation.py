"""Outputs such as ``auc(C)`` or ``E - undosed(E)``, rewritten in terms that the solver has.

Each call becomes a further parameter, which a script fills before the row reads it. An integral
also adds a state, and `undosed` adds a copy of the states that a dose can reach.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import sympy as sp

from heldout.errors import DataError
from heldout.ode.event_plan import Formulas, Quantity, RouteFormulas, symbols_in
from heldout.ode.layout import Over
from heldout.ode.sbml.mathml import as_number, parse_formula
from heldout.ode.system import TIME, System, build, substitution, symbol
from heldout.ode.undosed import with_undosed_copy

_WINDOWED = {
    **{"auc": Over.INTEGRAL, "change": Over.CHANGE, "time_above": Over.TIME_ABOVE},
    **{"peak": Over.PEAK, "trough": Over.PEAK},
}
FUNCTIONS = (*_WINDOWED, "baseline", "undosed")


class Derivation(NamedTuple):
    """The formulas, and what a script must know of them."""

    formulas: Formulas
    needs: tuple[tuple[int, ...], ...]  # each output's quantities
    gates: dict[int, str]  # by integral, the parameter that lets it run
    lasting: frozenset[int]  # the integrals that may run outside their windows too
    copies: dict[int, int]  # by state, its undosed copy


class _Call(NamedTuple):
    function: str
    argument: sp.Expr


class _Calls(dict[sp.Symbol, _Call]):
    """The calls in some formulas, by the symbols that stand in for them.

    SymPy would move a condition out of a function's argument, but it leaves a symbol alone.
    """

    def stand_in(self, function: str, *arguments: sp.Basic) -> sp.Symbol:
        usage = "time_above(x, level)" if function == "time_above" else f"{function}(x)"
        if len(arguments) != 1 + usage.count(","):
            raise DataError(
                f"{function} is given {len(arguments)} argument{'s' * (len(arguments) != 1)}.\n"
                f"Write {usage}. A window ends at the row, and since= says where it begins."
            )
        x, *level = map(as_number, arguments)
        call = _Call(function, x - level[0] if level else x)
        if function != "undosed" and (inner := self._windowed(call.argument)):
            raise DataError(
                f"{inner} cannot be used inside {function}, since it belongs to a row's window.\n"
                f"Use it outside. Inside, x - baseline(x) is the change since the start."
            )
        known = (name for name, other in self.items() if other == call)
        name = next(known, symbol(f"(call {len(self)})"))
        self[name] = call
        return name

    def _windowed(self, e: sp.Basic) -> str | None:
        """The first function of a window in the expression."""
        for name in sorted(symbols_in([e]) & self.keys(), key=str):
            function, argument = self[name]
            if found := function if function in _WINDOWED else self._windowed(argument):
                return found
        return None


def _is_linear(e: sp.Basic, moving: set[sp.Basic]) -> bool:
    """Whether it is a constant plus constant multiples of `moving` symbols."""
    varying = [part for part in e.args if symbols_in([part]) & moving]
    if e.is_Add or (e.is_Mul and len(varying) == 1):
        return all(_is_linear(part, moving) for part in varying)
    return not varying


class _Rewriting:
    """Turns calls into quantities and baselines, each once."""

    def __init__(self, calls: _Calls, undosed: Callable[[sp.Basic], sp.Basic]) -> None:
        self._calls, self._undosed = calls, undosed
        self.quantities: dict[tuple[Over, sp.Expr], sp.Symbol] = {}
        self.baselines: dict[sp.Expr, sp.Symbol] = {}

    def __call__(self, e: sp.Expr, undosed: bool = False, at_start: bool = False) -> sp.Expr:
        names = sorted(symbols_in([e]) & self._calls.keys(), key=str)
        values = {name: self._value(*self._calls[name], undosed, at_start) for name in names}
        return substitution(values)(self._undosed(e) if undosed else e)

    def _value(self, function: str, argument: sp.Expr, undosed: bool, at_start: bool) -> sp.Expr:
        x = self(argument, undosed or function == "undosed", at_start or function == "baseline")
        if function == "undosed" or at_start:
            return x
        if function == "baseline":
            return self.baselines.setdefault(x, symbol(f"(baseline {len(self.baselines)})"))
        if _WINDOWED[function] == Over.PEAK:
            return self._extreme(x, 1 if function == "peak" else -1)
        return self._quantity(_WINDOWED[function], x)

    def _quantity(self, over: Over, x: sp.Expr) -> sp.Symbol:
        return self.quantities.setdefault((over, x), symbol(f"(derived {len(self.quantities)})"))

    def _extreme(self, x: sp.Expr, sign: int) -> sp.Expr:
        """A logarithm is taken afterwards, so that a trace below zero does not spoil a peak."""
        shift, rest = x.as_coeff_Add()
        factor, inner = rest.as_coeff_Mul()
        if isinstance(inner, sp.log) and factor.is_finite:
            extreme = self._extreme(inner.args[0], sign if factor > 0 else -sign)
            return shift + factor * build(sp.log, extreme)
        return sign * self._quantity(Over.PEAK, sign * x)


def _read_undosed(calls: _Calls) -> set[sp.Basic]:
    """The symbols that are read inside `undosed`."""
    read = symbols_in(call.argument for call in calls.values() if call.function == "undosed")
    for name in reversed(calls):  # a call comes after those in its argument
        if name in read:
            read |= symbols_in([calls[name].argument])
    return read


# A mechanism is rebuilt for every held-out unit, so the symbolic work is remembered.
@lru_cache(maxsize=256)
def derive(system: System, texts: tuple[str, ...], routes: tuple[RouteFormulas, ...]) -> Derivation:
    """Outputs without such calls leave the system as it is."""
    calls = _Calls()
    outputs = tuple(parse_formula(text, system, FUNCTIONS, calls.stand_in) for text in texts)
    if not calls:
        return Derivation(Formulas(system, outputs, routes=routes), (), {}, frozenset(), {})
    dosed = {system.states[route.state] for route in routes}
    system, undosed, copies = with_undosed_copy(system, dosed, _read_undosed(calls))
    rewrite = _Rewriting(calls, undosed)
    outputs = tuple(map(rewrite, outputs))
    pairs = sorted(rewrite.quantities.items(), key=lambda pair: pair[0][0])
    quantities = tuple(Quantity(over, x, name) for (over, x), name in pairs)
    integrals = {q: x for q, (over, x, _) in enumerate(quantities) if over == Over.INTEGRAL}
    gates = {q: f"(gate {q})" for q in integrals}
    moving = {TIME, *system.states, *system.dosing_rates}
    lasting = frozenset(q for q, x in integrals.items() if _is_linear(x, moving))
    # Outside its windows an integrand may be undefined, as ln(C) is before the first dose.
    rates = [sp.Piecewise((x, symbol(gates[q]) > 0), (0, True)) for q, x in integrals.items()]
    baselines = tuple((name, x) for x, name in rewrite.baselines.items())
    assignments = (baselines,) if baselines else ()
    formulas = Formulas(
        _with_integrals(system, rates, gates.values()), outputs, assignments, routes, quantities
    )
    needs = tuple(
        tuple(q for q, quantity in enumerate(quantities) if quantity.result in read)
        for read in (symbols_in([output]) for output in outputs)
    )
    return Derivation(formulas, needs, gates, lasting, copies)


def _with_integrals(system: System, rates: Sequence[sp.Expr], gates: Iterable[str]) -> System:
    """The integrals are the last states, and their gates start shut."""
    names = [f"(integral {i})" for i in range(len(rates))]
    return replace(
        system,
        state_names=(*system.state_names, *names),
        states=(*system.states, *map(symbol, names)),
        rhs=(*system.rhs, *rates),
        initial=system.initial + (sp.S.Zero,) * len(rates),
        dose_factors=system.dose_factors + (sp.S.One,) * len(rates),
        parameters=(*system.parameters, *map(symbol, gates)),
        defaults=system.defaults + (0.0,) * len(rates),
    )
