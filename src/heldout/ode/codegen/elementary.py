"""``exp``, ``log`` and ``pow`` for steps, with the same bits for one double as for a vector.

The C library's take a lane at a time. These are good to a few roundings, and one more for each unit
of a power's exponent. They give NaN for an unusual argument, which is then left to the library.
"""

import math
import sys
from collections.abc import Sequence
from itertools import batched

from heldout.ode.codegen.ir import ATTRIBUTES, SCALAR, VECTOR, Function, Module, literal
from heldout.ode.layout import LANES

ARGUMENTS = {"exp": 1, "log": 1, "pow": 2}

_ROUNDER = 1.5 * 2.0**52  # adding it rounds to a whole number, which is then the last bits
_LN2_HIGH, _LN2_LOW = 0.6931471803691238, 1.9082149292705877e-10
_LARGEST_EXPONENT = 1000  # of 2
_EXP_SERIES = [1 / math.factorial(k) for k in range(2, 14)]
_ATANH_SERIES = [2 / k for k in range(3, 23, 2)]


class _Writer:
    """Arithmetic on one kind, whose operands are names or numbers."""

    def __init__(self, code: Function, kind: str) -> None:
        self._code, self._kind, self._bits = code, kind, kind.replace("double", "i64")

    def _name(self, x: str | float) -> str:
        return x if isinstance(x, str) else self._code.spread(literal(x), self._kind)

    def _op(self, name: str, a: str | float, b: str | float) -> str:
        return self._code.op(name, self._name(a), self._name(b), self._kind)

    def _fused(self, a: str | float, b: str | float, c: str | float) -> str:
        return self._code.math("fmuladd", *map(self._name, (a, b, c)), kind=self._kind)

    def _on_bits(self, name: str, a: str | float, b: str | float) -> str:
        emit, kind, bits = self._code.emit, self._kind, self._bits
        first, second = (emit(f"bitcast {kind} {self._name(x)} to {bits}") for x in (a, b))
        return emit(f"bitcast {bits} {emit(f'{name} {bits} {first}, {second}')} to {kind}")

    def _shift(self, name: str, x: str) -> str:
        """By the length of a mantissa."""
        return self._on_bits(name, x, 52 * math.ulp(0))

    def _if_below(self, a: str | float, b: str | float, value: str) -> str:
        a, b, otherwise = map(self._name, (a, b, math.nan))
        return self._code.choose("olt", a, b, value, otherwise, self._kind)

    def _series(self, x: str, terms: Sequence[str | float]) -> str:
        """By Estrin's scheme, in which few operations wait for each other."""
        while len(terms) > 1:
            terms = [self._fused(p[1], x, p[0]) if p[1:] else p[0] for p in batched(terms, 2)]
            x = self._op("mul", x, x)
        return self._name(terms[0])

    def _split(self, x: str) -> tuple[str, str]:
        """(e, ln m), where x is ``m 2^e`` with m from 0.71 to 1.41."""
        raised = self._on_bits("add", self._on_bits("sub", x, math.sqrt(0.5)), 1.0)
        biased = self._shift("lshr", raised)
        m = self._on_bits("add", self._on_bits("sub", x, self._shift("shl", biased)), 1.0)
        s = self._op("div", self._op("sub", m, 1.0), self._op("add", m, 1.0))
        z = self._op("mul", s, s)
        rest = self._series(z, _ATANH_SERIES)
        e = self._op("sub", self._on_bits("or", biased, 2.0**52), 2.0**52 + 1023)
        e = self._if_below(sys.float_info.min, x, self._if_below(x, math.inf, e))
        return e, self._fused(self._op("mul", s, z), rest, self._op("add", s, s))

    def _scaled_exp(self, rounded: str, r: str) -> str:
        """``2^k exp(r)``, where `rounded` is k plus the rounder and r is within 0.35 of 0."""
        rest = self._fused(self._op("mul", r, r), self._series(r, _EXP_SERIES), r)
        value = self._on_bits("add", self._op("add", rest, 1.0), self._shift("shl", rounded))
        size = self._code.math("fabs", self._op("sub", rounded, _ROUNDER), kind=self._kind)
        return self._if_below(size, _LARGEST_EXPONENT, value)

    def exp(self, x: str) -> str:
        rounded = self._fused(x, 1 / math.log(2), _ROUNDER)
        less = self._op("sub", _ROUNDER, rounded)
        r = self._fused(less, _LN2_LOW, self._fused(less, _LN2_HIGH, x))
        return self._scaled_exp(rounded, r)

    def log(self, x: str) -> str:
        e, small = self._split(x)
        return self._fused(e, math.log(2), small)

    def pow(self, x: str, y: str) -> str:
        e, small = self._split(x)
        rounded = self._fused(y, self._fused(small, 1 / math.log(2), e), _ROUNDER)
        left = self._fused(y, e, self._op("sub", _ROUNDER, rounded))
        return self._scaled_exp(rounded, self._fused(left, math.log(2), self._op("mul", y, small)))


def _definition(module: Module, name: str, kind: str) -> str:
    """The function ``@own.<name>``. What it calls is declared in `module`."""
    code, names = Function(module), ["%x", "%y"][: ARGUMENTS[name]]
    result = getattr(_Writer(code, kind), name)(*names)
    lanes = 1 if kind == SCALAR else LANES
    flags = code.emit(f"fcmp uno {kind} {result}, {result}")
    flags = code.emit(f"bitcast {'i1' if lanes == 1 else f'<{lanes} x i1>'} {flags} to i{lanes}")
    usual = code.emit(f"icmp eq i{lanes} {flags}, 0")
    code.lines += [f"br i1 {usual}, label %usual, label %unusual", "usual:"]
    code.lines += [f"ret {kind} {result}", "unusual:"]
    if kind == SCALAR:
        result = code.math(name, *names)
    for lane in range(lanes if kind == VECTOR else 0):
        own, *arguments = (
            code.emit(f"extractelement {VECTOR} {x}, i64 {lane}") for x in (result, *names)
        )
        place, unusual = code.variable(own), code.emit(f"fcmp uno double {own}, {own}")
        code.lines += [f"br i1 {unusual}, label %ask{lane}, label %lane{lane}", f"ask{lane}:"]
        code.store(code.math(name, *arguments), place, 0)
        code.lines += [f"br label %lane{lane}", f"lane{lane}:"]
        own = code.load(place, 0)
        result = code.emit(f"insertelement {VECTOR} {result}, double {own}, i64 {lane}")
    arguments_text = ", ".join(f"{kind} {x}" for x in names)
    head = f"define private {kind} @own.{name}({arguments_text}) {ATTRIBUTES} memory(none) {{"
    return "\n".join([head, *code.lines, f"ret {kind} {result}", "}"])


def with_definitions(text: str, kind: str) -> str:
    """A module's IR, and those of these functions that it calls."""
    module = Module()
    parts = [_definition(module, name, kind) for name in ARGUMENTS if f"@own.{name}(" in text]
    return "\n".join([text, *(d for d in sorted(module.declarations) if d not in text), *parts])
