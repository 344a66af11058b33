"""Writes graph nodes, and their tangents, as LLVM IR. No text from a model ever enters it."""

import struct
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from heldout.ode.codegen.expressions import FLAT, Expressions, Term
from heldout.ode.layout import LANES

SCALAR, VECTOR = "double", f"<{LANES} x double>"

# V and T are the slots' values and tangents, and S is scratch space. `stride` counts the slots in
# a chunk, and `shift` is added to slots that a kernel addresses relatively.
KERNEL = "ptr noalias %V, ptr noalias %T, ptr noalias %S, i64 %chunks, i64 %stride, i64 %shift"

_ALIGNMENT = {VECTOR: ", align 8"}  # a vector may start at any double
_INTRINSICS = frozenset({"fabs", "sqrt", "floor", "ceil", "maximum", "minnum", "maxnum", "fmuladd"})
ATTRIBUTES = f'nounwind noinline "min-legal-vector-width"="{64 * LANES}"'


def literal(value: float) -> str:
    return "0x" + struct.pack(">d", value).hex()


ZERO, ONE = literal(0), literal(1)


def is_library_call(op: str) -> bool:
    return op not in {*FLAT, *_INTRINSICS, "add", "mul", "div", "neg", "select", "scale"}


class Module:
    """Without `vectors`, a loop over doubles takes one at a time."""

    def __init__(self, vectors: bool = True) -> None:
        self.vectors = vectors
        self.parts: list[str] = []
        self.names: set[str] = set()
        self.declarations: set[str] = set()

    @contextmanager
    def function(self, name: str, arguments: str = KERNEL) -> Iterator["Function"]:
        body = Function(self)
        yield body
        self.names.add(name)
        head = f"define void @{name}({arguments}) {ATTRIBUTES} {{"
        self.parts.append("\n".join([head, *body.lines, "ret void", "}"]))

    def table(self, name: str, values: Sequence[int]) -> str:
        entries = ", ".join(f"i32 {value}" for value in values)
        self.declarations.add(f"@{name} = private constant [{len(values)} x i32] [{entries}]")
        return f"@{name}"

    def text(self) -> str:
        return "\n".join([*sorted(self.declarations), *self.parts])


class Function:
    """Each method appends instructions and returns the name of the result."""

    def __init__(self, module: Module) -> None:
        self.module = module
        self.lines = ["entry:"]
        self._block = "entry"

    def emit(self, instruction: str) -> str:
        name = f"%v{len(self.lines)}"
        self.lines.append(f"{name} = {instruction}")
        return name

    def at(self, base: str, index: int | str, kind: str = SCALAR) -> str:
        return self.emit(f"getelementptr inbounds {kind}, ptr {base}, i64 {index}")

    def load(self, base: str, index: int | str, kind: str = SCALAR) -> str:
        return self.emit(f"load {kind}, ptr {self.at(base, index, kind)}{_ALIGNMENT.get(kind, '')}")

    def store(self, value: str, base: str, index: int | str, kind: str = SCALAR) -> None:
        place = self.at(base, index, kind)
        self.lines.append(f"store {kind} {value}, ptr {place}{_ALIGNMENT.get(kind, '')}")

    def increase(self, value: str, base: str, index: int | str) -> None:
        self.store(self.op("add", self.load(base, index), value), base, index)

    def lookup(self, table: str, index: str) -> str:
        return self.emit(f"zext i32 {self.load(table, index, 'i32')} to i64")

    def op(self, name: str, a: str, b: str, kind: str = SCALAR) -> str:
        """add, sub, mul or div, rounded as written, so that scalars and vectors agree."""
        return self.emit(f"f{name} {kind} {a}, {b}")

    def spread(self, value: str, kind: str = VECTOR) -> str:
        """A scalar as `kind`."""
        if kind == SCALAR:
            return value
        first = self.emit(f"insertelement {VECTOR} poison, double {value}, i64 0")
        mask = f"<{LANES} x i32> zeroinitializer"
        return self.emit(f"shufflevector {VECTOR} {first}, {VECTOR} poison, {mask}")

    def plus(self, total: str | None, factor: str, x: str, kind: str = SCALAR) -> str:
        """``total + factor * x`` for a scalar factor, where None is an empty sum.

        It is rounded once on a processor that can.
        """
        if factor == ONE:
            return x if total is None else self.op("add", total, x, kind)
        if total is None:
            return self.op("mul", self.spread(factor, kind), x, kind)
        return self.math("fmuladd", self.spread(factor, kind), x, total, kind=kind)

    def signed(self, sign: str, total: str, factor: str, x: str, kind: str = SCALAR) -> str:
        """As `plus`, where `sign` says whether to "add" or "sub" the product."""
        factor = self.emit(f"fneg double {factor}") if sign == "sub" else factor
        return self.plus(total, factor, x, kind)

    def choose(self, test: str, a: str, b: str, yes: str, no: str, kind: str = SCALAR) -> str:
        condition = self.emit(f"fcmp {test} {kind} {a}, {b}")
        flags = "i1" if kind == SCALAR else f"<{LANES} x i1>"
        return self.emit(f"select {flags} {condition}, {kind} {yes}, {kind} {no}")

    def math(self, name: str, *args: str, kind: str = SCALAR) -> str:
        if name in _INTRINSICS:
            name = f"llvm.{name}.{'f64' if kind == SCALAR else f'v{LANES}f64'}"
        types = ", ".join([kind] * len(args))
        self.module.declarations.add(f"declare {kind} @{name}({types}) nounwind memory(none)")
        return self.emit(f"call {kind} @{name}({', '.join(f'{kind} {arg}' for arg in args)})")

    def call(self, name: str, pointers: Sequence[str], numbers: Sequence[str] = ()) -> None:
        arguments = [*(f"ptr {p}" for p in pointers), *(f"double {n}" for n in numbers)]
        self.lines.append(f"call void @{name}({', '.join(arguments)})")

    def variable(self, value: str, kind: str = SCALAR) -> str:
        """A place on the stack, for what a loop accumulates."""
        name = f"%v{len(self.lines)}"
        self.lines.insert(1, f"{name} = alloca {kind}")
        self.store(value, name, 0, kind)
        return name

    @contextmanager
    def loop(self, start: int | str, stop: int | str) -> Iterator[str]:
        name = f"loop{len(self.lines)}"
        self.lines += [
            f"br label %{name}",
            f"{name}:",
            f"%{name}.i = phi i64 [{start}, %{self._block}], [%{name}.j, %{name}.next]",
            f"%{name}.more = icmp slt i64 %{name}.i, {stop}",
            f"br i1 %{name}.more, label %{name}.body, label %{name}.end",
            f"{name}.body:",
        ]
        self._block = f"{name}.body"
        yield f"%{name}.i"
        self.lines += [
            f"br label %{name}.next",
            f"{name}.next:",
            f"%{name}.j = add nsw i64 %{name}.i, 1",
            f"br label %{name}",
            f"{name}.end:",
        ]
        self._block = f"{name}.end"

    @contextmanager
    def across(self, count: int) -> Iterator[tuple[str, str]]:
        """A loop over `count` doubles, which gives an offset and the kind to read there.

        The last vector may overlap the one before, so the loop must not read what it writes.
        """
        # Two vectors that overlap are slower than the few doubles that they cover.
        if not self.module.vectors or (count % LANES and count < 2 * LANES):
            with self.loop(0, count) as i:
                yield i, SCALAR
            return
        with self.loop(0, -(-count // LANES)) as i:
            offset, last = self.emit(f"mul i64 {i}, {LANES}"), count - LANES
            if count % LANES:
                within = self.emit(f"icmp slt i64 {offset}, {last}")
                offset = self.emit(f"select i1 {within}, i64 {offset}, i64 {last}")
            yield offset, VECTOR

    def weighted_sum(
        self, terms: Iterable[tuple[float, str]], offset: str, kind: str, total: str | None = None
    ) -> str | None:
        """`total` plus each coefficient times what its array holds at `offset`."""
        for coefficient, array in terms:
            entry = self.load(self.at(array, offset), 0, kind)
            total = self.plus(total, literal(coefficient), entry, kind)
        return total

    @contextmanager
    def chunks(self) -> Iterator[str]:
        """A loop that gives each chunk's tangents."""
        with self.loop(0, "%chunks") as chunk:
            yield self.at("%T", self.emit(f"mul i64 {chunk}, %stride"), VECTOR)


def pointers(*names: str) -> str:
    """The arguments of a function that takes arrays which do not overlap."""
    return ", ".join(f"ptr noalias %{name}" for name in names)


class Areas:
    """Named parts of the scratch space, one after another. `size` is in doubles."""

    def __init__(self, sizes: Mapping[str, int], first: int = 0) -> None:
        self._offsets: dict[str, int] = {}
        self.size = first
        for name, size in sizes.items():
            self._offsets[name] = self.size
            self.size += size + -size % LANES

    def __call__(self, code: Function, name: str, offset: int = 0) -> str:
        return code.at("%S", self._offsets[name] + offset)


class Values:
    """Evaluates nodes, each once, unless they are `known`. `load` reads a slot."""

    def __init__(
        self,
        code: Function,
        graph: Expressions,
        load: Callable[[int], str],
        known: Mapping[int, str] = {},
    ) -> None:
        self._code, self._graph, self._load = code, graph, load
        self._done = dict(known)

    def __call__(self, root: int) -> str:
        for node in self._graph.order([root], self._done):
            self._done[node] = self._evaluate(node)
        return self._done[root]

    def _evaluate(self, node: int) -> str:
        code, op = self._code, self._graph.ops[node]
        args = [self._done[arg] for arg in self._graph.args[node]]
        match op:
            case "const":
                return literal(self._graph.data[node])
            case "load":
                return self._load(self._graph.data[node])
            case "add" | "mul" | "div":
                return code.op(op, *args)
            case "neg":
                return code.emit(f"fneg double {args[0]}")
            case "lt" | "le" | "eq":
                return code.choose(f"o{op}", args[0], args[1], ONE, ZERO)
            case "select":
                return code.choose("une", args[0], ZERO, args[1], args[2])
            case "scale":
                return code.choose("une", args[0], ZERO, code.op("mul", *args), ZERO)
        return code.math(op, *args)


class Linearisation:
    """The tangents of `roots` as a linear program in those of the loads whose kind is `varying`.

    Its coefficients, `factors`, are the same for every direction, so they are computed once.
    """

    def __init__(self, graph: Expressions, roots: Sequence[int], varying: int) -> None:
        self._graph = graph
        self.terms: dict[int, list[Term]] = {}
        for node in graph.order(roots):
            op, args = graph.ops[node], graph.args[node]
            if op == "load" and graph.kinds[node] & varying:
                self.terms[node] = []
            elif any(arg in self.terms for arg in args):
                terms = (
                    [Term(a, args[0]) for a in args[1:]] if op == "select" else graph.terms(node)
                )
                if terms := [term for term in terms if term.argument in self.terms]:
                    self.terms[node] = terms
        self.factors = sorted({term.factor for terms in self.terms.values() for term in terms})

    def tangents(
        self, code: Function, factor: Callable[[int], str], load: Callable[[int], str]
    ) -> Callable[[int], str | None]:
        """A function that writes a root's tangent, or gives None where that is zero."""
        graph, nothing = self._graph, "zeroinitializer"
        done: dict[int, str] = {}

        def evaluate(node: int) -> str:
            op, args = graph.ops[node], graph.args[node]
            if op == "load":
                return load(graph.data[node])
            if op == "select":
                yes, no = (done.get(arg, nothing) for arg in args[1:])
                return code.choose("une", code.spread(factor(args[0])), nothing, yes, no, VECTOR)
            if op == "neg":
                return code.emit(f"fneg {VECTOR} {done[args[0]]}")
            total = None
            for argument, coefficient, absorbing in reversed(self.terms[node]):
                scalar, tangent = factor(coefficient), done[argument]
                if absorbing:
                    tangent = code.choose(
                        "une", code.spread(scalar), nothing, tangent, nothing, VECTOR
                    )
                total = code.plus(total, scalar, tangent, VECTOR)
            return total or nothing

        def tangent(root: int) -> str | None:
            if root not in self.terms:
                return None
            needed, pending = set(), [root]
            while pending:
                node = pending.pop()
                if node not in done and node not in needed:
                    needed.add(node)
                    pending += [term.argument for term in self.terms[node]]
            for node in sorted(needed):
                done[node] = evaluate(node)
            return done[root]

        return tangent
