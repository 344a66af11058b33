"""Interval arithmetic on graph nodes: what a formula can do while variables run over ranges.

A formula is smooth over the range if each function in it is: an exponent changes by little, a
divisor keeps its distance from zero, and so on. A few samples then show all that it does. What a
function adds where it is not smooth is carried along as `hidden`, to weigh against a tolerance.
"""

import math
from collections.abc import Mapping
from functools import reduce
from typing import NamedTuple

from heldout.ode.codegen.expressions import Expressions

# A smooth function's argument changes by at most this many times the function's own scale. That
# is 1 for exp, sin and their like, and otherwise the distance to the nearest singularity.
_SMOOTH_WIDTH = 2.0
_SMOOTH_GROWTH = 8.0  # a high power is a narrow peak, even where its base is smooth

_DOMAINS = {
    **dict.fromkeys(("log", "sqrt"), (0.0, math.inf)),
    **dict.fromkeys(("asin", "acos", "atanh"), (-1.0, 1.0)),
    "acosh": (1.0, math.inf),
}
_GAMMA_MINIMUM = 1.4616321449683623


class Bounds(NamedTuple):
    """Three nodes. The value lies from `low` to `high`, and within `hidden` of a smooth curve."""

    low: int
    high: int
    hidden: int


class Intervals:
    """Bounds nodes, each once. A condition is bounded by 0 and 1 while it is undecided."""

    def __init__(self, graph: Expressions, ranges: Mapping[int, tuple[int, int]]) -> None:
        self._graph, self._kind = graph, sum({graph.kinds[variable] for variable in ranges})
        self._done = {variable: Bounds(*ends, graph.zero) for variable, ends in ranges.items()}

    def __call__(self, root: int) -> Bounds:
        g = self._graph
        for node in g.order([root], self._done):
            varies = g.kinds[node] & self._kind
            self._done[node] = self._bound(node) if varies else Bounds(node, node, g.zero)
        return self._done[root]

    def largest(self, x: Bounds) -> int:
        """The largest absolute value."""
        return self._max(*(self._graph.apply("fabs", end) for end in x[:2]))

    def _smallest(self, x: Bounds) -> int:
        return self._max(x.low, self._graph.neg(x.high), self._graph.zero)

    def _max(self, *nodes: int) -> int:
        return reduce(lambda a, b: self._graph.apply("maxnum", a, b), dict.fromkeys(nodes))

    def _min(self, *nodes: int) -> int:
        return reduce(lambda a, b: self._graph.apply("minnum", a, b), dict.fromkeys(nodes))

    def _hull(self, *nodes: int) -> Bounds:
        """Leaves out any that is NaN."""
        return Bounds(self._min(*nodes), self._max(*nodes), self._graph.zero)

    def _width(self, x: Bounds) -> int:
        g = self._graph
        return g.select(g.less(x.low, x.high), g.sub(x.high, x.low), g.zero)

    def _nearest(self, x: Bounds, point: int) -> int:
        return self._min(self._max(x.low, point), x.high)

    def _times(self, a: int, b: int) -> int:
        """Zero times infinity is zero."""
        g = self._graph
        product = g.mul(a, b)
        return g.select(g.equal(product, product), product, g.zero)

    def _bound(self, node: int) -> Bounds:
        g = self._graph
        op, args = g.ops[node], [self._done[arg] for arg in g.args[node]]
        x, y = args[0], args[-1]
        match op:
            case "add":
                return Bounds(*map(g.add, x, y))
            case "neg":
                return Bounds(g.neg(x.high), g.neg(x.low), x.hidden)
            case "mul" | "scale":
                return self._product(x, y)
            case "div":
                return self._product(x, self._inverse(y))
            case "pow" if y.low == y.high:
                return self._power(x, y.low)
            case "pow":
                return self._function("exp", self._product(y, self._function("log", x)))
            case "tan":
                cosine = self._function("cos", x)
                return self._product(self._function("sin", x), self._inverse(cosine))
            case "fabs":
                return Bounds(self._smallest(x), self.largest(x), x.hidden)
            case "lt" | "le":
                return Bounds(g.apply(op, x.high, y.low), g.apply(op, x.low, y.high), g.zero)
            case "eq" if x == y:
                return Bounds(g.one, g.one, g.zero)
            case "eq":
                surely = g.mul(g.equal(x.low, y.high), g.equal(x.high, y.low))
                maybe = g.mul(g.apply("le", x.low, y.high), g.apply("le", y.low, x.high))
                return Bounds(surely, maybe, g.zero)
            case "select":
                return self._choice(*args)
        return self._function(op, x)

    def _product(self, x: Bounds, y: Bounds) -> Bounds:
        g = self._graph
        if x == y:
            low, high = (g.mul(size, size) for size in (self._smallest(x), self.largest(x)))
        else:
            low, high, _ = self._hull(*(self._times(a, b) for a in x[:2] for b in y[:2]))
        parts = (self._times(a.hidden, self.largest(b)) for a, b in ((x, y), (y, x)))
        return Bounds(low, high, g.add(*parts))

    def _choice(self, condition: Bounds, yes: Bounds, no: Bounds) -> Bounds:
        g = self._graph
        either = self._min(yes.low, no.low), self._max(yes.high, no.high)
        undecided = *either, self._max(yes.hidden, no.hidden)
        if condition.low == condition.high:
            undecided = no
        return Bounds(
            *(
                g.select(condition.low, a, g.select(condition.high, both, b))
                for a, b, both in zip(yes, no, undecided, strict=True)
            )
        )

    def _inverse(self, x: Bounds) -> Bounds:
        g = self._graph
        low, high = g.div(g.one, x.high), g.div(g.one, x.low)
        if x.low == x.high:
            return Bounds(low, high, g.zero)
        reaches_zero = g.apply("le", g.zero, x.high)
        low = g.select(g.mul(reaches_zero, g.less(x.low, g.zero)), g.const(-math.inf), low)
        high = g.select(g.mul(reaches_zero, g.apply("le", x.low, g.zero)), g.const(math.inf), high)
        return self._through(x, Bounds(low, high, g.zero), self._narrow(x, self._smallest(x)))

    def _power(self, x: Bounds, exponent: int) -> Bounds:
        g = self._graph
        ends = [g.apply("pow", end, exponent) for end in x[:2]]
        crosses = g.mul(g.less(x.low, g.zero), g.less(g.zero, x.high))
        at_zero = g.select(g.less(exponent, g.zero), g.const(math.inf), g.equal(exponent, g.zero))
        result = self._hull(*ends, g.select(crosses, at_zero, ends[0]))
        smooth = self._narrow(x, self._smallest(x))
        return self._through(x, result, g.mul(smooth, self._grows_slowly(result)))

    def _function(self, op: str, x: Bounds) -> Bounds:
        g = self._graph
        if x.low == x.high:
            return Bounds(g.apply(op, x.low), g.apply(op, x.low), g.zero)
        points = [x.low, x.high]
        if op in _DOMAINS:
            domain = Bounds(*map(g.const, (*_DOMAINS[op], 0)))
            points = [self._nearest(domain, point) for point in points]
        elif op in ("cosh", "tgamma"):
            points.append(self._nearest(x, g.const(0 if op == "cosh" else _GAMMA_MINIMUM)))
        elif op in ("sin", "cos"):  # the first two extremes from the low end on
            pi, shift = g.const(math.pi), g.const(0.5 if op == "sin" else 0)
            first = g.add(g.apply("ceil", g.sub(g.div(x.low, pi), shift)), shift)
            points += [self._nearest(x, g.mul(k, pi)) for k in (first, g.add(first, g.one))]
        result = self._hull(*(g.apply(op, point) for point in points))
        smooth = self._narrow(x, self._scale(op, x))
        if op == "tgamma":
            smooth = g.mul(smooth, self._grows_slowly(result))
        return self._through(x, result, smooth)

    def _scale(self, op: str, x: Bounds) -> int:
        g = self._graph
        if op in ("log", "sqrt", "tgamma"):
            return self._smallest(x)
        if op in ("atan", "asinh"):
            return self._max(self._smallest(x), g.one)
        if op == "acosh":
            return g.sub(x.low, g.one)
        return g.sub(g.one, self.largest(x)) if op in _DOMAINS else g.one

    def _narrow(self, x: Bounds, scale: int) -> int:
        g = self._graph
        return g.apply("le", self._width(x), g.mul(g.const(_SMOOTH_WIDTH), scale))

    def _grows_slowly(self, x: Bounds) -> int:
        g = self._graph
        return g.apply("le", self.largest(x), g.mul(g.const(_SMOOTH_GROWTH), self._smallest(x)))

    def _through(self, x: Bounds, result: Bounds, smooth: int) -> Bounds:
        """A smooth function hides the same share of its range as its argument does."""
        g = self._graph
        share = g.zero
        if x.hidden != g.zero:
            share = self._min(g.div(x.hidden, self._width(x)), g.one)
        hidden = self._times(g.select(smooth, share, g.one), self._width(result))
        return result._replace(hidden=hidden)
