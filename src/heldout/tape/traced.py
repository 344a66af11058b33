"""Arrays of registers, whose arithmetic is written onto a tape."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np

from heldout.arrays import Array
from heldout.tape.interpreter import Operation

MOST_OPERANDS = 3_000_000
"""Past this, compiled code saves more time than compiling takes."""


class UnrecordableError(Exception):
    """The graph has an operation that tapes lack, or is too large for one."""


@dataclass(frozen=True)
class Instructions:
    """``results[i] = operation(*operands[i])``, all of them register numbers."""

    operation: Operation
    results: Array
    operands: Array
    external: Any = None
    """The solver or compiled density that computes them all at once."""
    inputs: Array | None = None
    """The consecutive registers that it reads."""


class Tape:
    """Its first registers are its `inputs`. Then come constants and results, as they are made."""

    def __init__(self, size: int) -> None:
        self.registers, self._operands = size, 0
        self.inputs = Traced(self, np.arange(size))
        self.blocks: list[Instructions] = []
        self.constants: list[tuple[Array, Array]] = []
        self._known: dict[Hashable, Array] = {}

    def _fresh(self, count: int) -> Array:
        self.registers += count
        return np.arange(self.registers - count, self.registers)

    def ids(self, value: Any) -> Array:
        """The registers of a traced array, or new ones that hold these numbers."""
        if isinstance(value, Traced):
            return value.ids
        distinct, place = np.unique(np.asarray(value, float), return_inverse=True)
        if (key := distinct.tobytes()) not in self._known:
            self._known[key] = self._fresh(len(distinct))
            self.constants.append((self._known[key], distinct))
        return self._known[key][place].reshape(np.shape(value))

    def placeholder(self, *shape: int) -> tuple["Traced", Array]:
        """New constants and their values, at first 0. A program has them as they were when made."""
        values = np.zeros(shape)
        self.constants.append((self._fresh(values.size), values.reshape(-1)))
        return Traced(self, self.constants[-1][0].reshape(shape)), values

    def _add(self, block: Instructions) -> Array:
        self._operands += block.operands.size
        if self._operands > MOST_OPERANDS:
            raise UnrecordableError("it is too large")
        self.blocks.append(block)
        return block.results

    def over_last_axis(self, operation: Operation, operands: Array) -> "Traced":
        """One result for each row of operands. What has been computed is not computed again."""
        if operands.size > MOST_OPERANDS:
            raise UnrecordableError("it is too large")
        shape, width = operands.shape[:-1], operands.shape[-1]
        rows = np.ascontiguousarray(operands.reshape(int(np.prod(shape)), width))
        place = np.arange(len(rows))
        if len(rows) > 1 and width:
            whole = rows.view(f"V{rows.itemsize * width}").ravel()
            _, first, place = np.unique(whole, return_index=True, return_inverse=True)
            # In their first order, which keeps memory access regular.
            order = np.argsort(first)
            rows, place = rows[first[order]], np.argsort(order)[place]
        if (key := (operation, rows.shape, rows.tobytes())) not in self._known:
            self._known[key] = self._add(Instructions(operation, self._fresh(len(rows)), rows))
        return Traced(self, self._known[key][place].reshape(shape))

    def apply(self, operation: Operation, *values: Any) -> "Traced":
        """An elementwise operation, with NumPy's broadcasting."""
        operands = np.stack(np.broadcast_arrays(*map(self.ids, values)), axis=-1)
        return self.over_last_axis(operation, operands)

    def external(self, operation: Operation, what: Any, inputs: Any, reads: Array) -> "Traced":
        """Results from native code, with partials by the ``inputs`` that each row ``reads``."""
        given = self.ids(inputs)
        if (key := (getattr(what, "fingerprint", id(what)), given.tobytes())) not in self._known:
            copy = self._add(Instructions(Operation.SUM, self._fresh(len(given)), given[:, None]))
            block = Instructions(operation, self._fresh(len(reads)), copy[reads], what, copy)
            self._known[key] = self._add(block)
        return Traced(self, self._known[key])


@dataclass(frozen=True, eq=False)
class Traced:
    """An array whose values are in the registers ``ids``."""

    tape: Tape
    ids: Array
    __array_ufunc__ = None  # so that NumPy leaves `array + traced` to this class

    @property
    def shape(self) -> tuple[int, ...]:
        return self.ids.shape

    def rearranged(self, how: Callable[..., Any], *arguments: Any, **options: Any) -> "Traced":
        """The result of a NumPy function that only moves elements, such as ``np.reshape``."""
        return Traced(self.tape, np.asarray(how(self.ids, *arguments, **options)))

    def __getitem__(self, index: Any) -> "Traced":
        return Traced(self.tape, np.asarray(self.ids[index]))

    def apply(self, operation: Operation, *others: Any) -> "Traced":
        return self.tape.apply(operation, self, *others)

    def __add__(self, other: Any) -> "Traced":
        return self.apply(Operation.SUM, other)

    def __mul__(self, other: Any) -> "Traced":
        return self.apply(Operation.DOT, other)

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: Any) -> "Traced":
        return self.apply(Operation.SUB, other)

    def __rsub__(self, other: Any) -> "Traced":
        return self.tape.apply(Operation.SUB, other, self)

    def __neg__(self) -> "Traced":
        return self * -1

    def __truediv__(self, other: Any) -> "Traced":
        return self.apply(Operation.DIV, other)

    def __rtruediv__(self, other: Any) -> "Traced":
        return self.tape.apply(Operation.DIV, other, self)

    def sum(self, axis: int | None = None) -> "Traced":
        operands = self.ids.ravel() if axis is None else np.moveaxis(self.ids, axis, -1)
        return self.tape.over_last_axis(Operation.SUM, operands)

    def dot(self, other: Any) -> "Traced":
        """The sum of products along the last axis."""
        a, b = np.broadcast_arrays(self.ids, self.tape.ids(other))
        if 2 * a.size > MOST_OPERANDS:
            raise UnrecordableError("it is too large")
        pairs = np.stack([a, b], axis=-1).reshape(*a.shape[:-1], 2 * a.shape[-1])
        return self.tape.over_last_axis(Operation.DOT, pairs)


def joined(*parts: Traced) -> Traced:
    """All their elements, as one vector."""
    return Traced(parts[0].tape, np.concatenate([part.ids.ravel() for part in parts]))
