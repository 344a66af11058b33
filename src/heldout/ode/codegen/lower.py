"""SymPy expressions as graph nodes, and the discontinuities found on the way."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import reduce

import sympy as sp

from heldout.ode import layout
from heldout.ode.codegen.expressions import MOVING, PARAMETER, SETTING, STATE, TIME, Expressions

_RENAMED = {sp.Abs: "fabs", sp.ceiling: "ceil"}
_LARGEST_PRODUCT = 16  # whole powers up to this are multiplied out
_HUGE = 1e30
_ROUNDING_BAND = 1000  # in absolute tolerances


def _factors(e: sp.Expr) -> tuple[sp.Expr, Sequence[sp.Expr]]:
    """A product's number, and its other factors.

    SymPy takes the number out of ``exp(0.1 * (time - 9000))``, where both parts overflow or vanish.
    Such a number is put back.
    """
    coefficient, rest = e.as_coeff_Mul()
    factors = sp.Mul.make_args(rest)
    number = sp.Mul(coefficient, *(factor for factor in factors if factor.is_Number))
    exponents = [factor.args[0] for factor in factors if isinstance(factor, sp.exp)]
    if not (exponents and number.is_Float) or 1 / _HUGE < abs(number) < _HUGE:
        return coefficient, factors
    whole = sp.exp(sp.Add(*exponents, sp.log(abs(number))), evaluate=False)
    others = [f for f in factors if not (f.is_Number or isinstance(f, sp.exp))]
    return sp.sign(number), [whole, *others]


class Lowering:
    """Translates expressions, each once.

    `symbols` have their nodes, and `derived` symbols a function that makes one when it is needed.
    `switch` is handed every comparison and rounding that can change between doses, and returns
    the node to use for it. The integrator passes one that freezes it for the length of a step.
    """

    def __init__(
        self,
        graph: Expressions,
        symbols: Mapping[sp.Symbol, int],
        derived: Mapping[sp.Symbol, Callable[["Lowering"], int]],
        switch: Callable[[int], int] = lambda node: node,
    ) -> None:
        self.graph, self._derived, self._switch = graph, derived, switch
        self._done: dict[sp.Basic, int] = dict(symbols)
        self._symbols = symbols

    def knowing(self, more: Mapping[sp.Symbol, int]) -> "Lowering":
        """A fresh one with further symbols."""
        return Lowering(self.graph, {**self._symbols, **more}, self._derived, self._switch)

    def __call__(self, expression: sp.Basic) -> int:
        node = self._done.get(expression)
        if node is None:
            node = self._done[expression] = self._translate(expression)
        return node

    def _translate(self, e: sp.Basic) -> int:
        g = self.graph
        if e in (sp.true, sp.false):
            return g.const(bool(e))
        if e in self._derived:
            return self._derived[e](self)
        if e.is_Atom:
            return g.const(math.nan if e is sp.zoo else float(e))
        if e.is_Mul or e.is_Pow:
            return self._product(e)
        if isinstance(e, sp.Piecewise):
            node = g.const(math.nan)
            for value, condition in reversed(e.args):
                node = g.select(self(condition), self(value), node)
            return node
        args = [self(arg) for arg in e.args]
        if e.is_Add:
            return g.add(*sorted(args, key=self._varies))
        if isinstance(e, sp.Rel):
            return self._comparison(e.rel_op, *args)
        if isinstance(e, sp.Min | sp.Max):
            return reduce(lambda a, b: g.extreme(a, b, isinstance(e, sp.Max)), args)
        if isinstance(e, sp.logic.boolalg.Boolean):
            return self._logic(e, args)
        if isinstance(e, sp.factorial):
            return g.apply("tgamma", g.add(args[0], g.one))
        node = g.apply(_RENAMED.get(e.func, e.func.__name__), *args)
        return self._jumping(node) if isinstance(e, sp.floor | sp.ceiling) else node

    def _varies(self, node: int) -> bool:
        return bool(self.graph.kinds[node] & ~PARAMETER)

    def _jumping(self, node: int) -> int:
        return self._switch(node) if self.graph.kinds[node] & (TIME | MOVING) else node

    def _not(self, node: int) -> int:
        return self.graph.select(node, self.graph.zero, self.graph.one)

    def _comparison(self, op: str, a: int, b: int) -> int:
        g = self.graph
        if op in ("==", "!="):
            # Two inequalities, since only those change sign where a root finder can see it.
            same = g.select(self._comparison("<=", a, b), self._comparison(">=", a, b), g.zero)
            return same if op == "==" else self._not(same)
        sides = (a, b) if op[0] == "<" else (b, a)
        return self._jumping(g.apply("le" if op.endswith("=") else "lt", *sides))

    def _logic(self, e: sp.Basic, args: list[int]) -> int:
        g = self.graph
        if isinstance(e, sp.Not):
            return self._not(args[0])
        if isinstance(e, sp.ITE):
            return g.select(*args)
        rules: dict[type, Callable[[int, int], int]] = {
            sp.And: lambda a, b: g.select(a, b, g.zero),
            sp.Or: lambda a, b: g.select(a, g.one, b),
            sp.Xor: lambda a, b: self._not(g.equal(a, b)),
        }
        return reduce(rules[e.func], args)

    def _product(self, e: sp.Expr) -> int:
        """Constant factors are gathered, so that they can be computed once per solve."""
        g = self.graph
        coefficient, factors = _factors(e)
        above: list[int] = []
        below: list[int] = []
        for factor in factors:
            if not factor.is_Pow:
                above.append(self(factor))
            elif factor.exp.is_Number and float(factor.exp) < 0:
                below.append(self._power(factor.base, -factor.exp))
            else:
                above.append(self._power(factor.base, factor.exp))
        size = abs(float(coefficient))
        fixed, moving = ([n for n in above if self._varies(n) == v] for v in (False, True))
        timed = any(g.kinds[n] == TIME for n in moving)
        if timed and coefficient.is_Rational:  # floor(time / 24) must step at exactly 72
            below.append(g.const(coefficient.q))
            size = abs(coefficient.p)
        late = [n for n in below if timed or self._varies(n)]
        constant = g.mul(g.const(size), *fixed)
        constant = g.div(constant, g.mul(*(n for n in below if n not in late)))
        node = g.div(g.mul(constant, g.mul(*moving)), g.mul(*late))
        return g.neg(node) if float(coefficient) < 0 else node

    def _power(self, base: sp.Expr, exponent: sp.Expr) -> int:
        g = self.graph
        x = self(base)
        number = float(exponent) if exponent.is_Number else math.nan
        if number.is_integer():
            if number <= _LARGEST_PRODUCT:
                return g.mul(*[x] * int(number))
        elif g.kinds[x] & STATE:
            # An emptied compartment may dip below zero by the tolerance, where a root is NaN.
            band = g.mul(g.const(-_ROUNDING_BAND), g.load(layout.ATOL, SETTING))
            x = g.select(g.select(g.less(x, g.zero), g.less(band, x), g.zero), g.zero, x)
        return g.apply("sqrt", x) if number == 0.5 else g.apply("pow", x, self(exponent))


class WithCorners(Lowering):
    """Makes a switch of each corner too. A peak may lie on one, and then moves with it."""

    def _translate(self, e: sp.Basic) -> int:
        g = self.graph
        if not isinstance(e, sp.Abs | sp.Min | sp.Max):
            return super()._translate(e)
        args = [self(arg) for arg in e.args]

        def extreme(a: int, b: int) -> int:
            low, high = (b, a) if isinstance(e, sp.Min) else (a, b)
            chosen = g.select(self._jumping(g.less(low, high)), b, a)
            return g.select(g.equal(b, b), chosen, b)

        return extreme(args[0], g.neg(args[0])) if isinstance(e, sp.Abs) else reduce(extreme, args)
