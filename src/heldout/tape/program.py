"""The part of a tape that some outputs need, with the memory to run it."""

import ctypes
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from heldout.arrays import Array
from heldout.internals import density_addresses
from heldout.interrupts import check, interruptible
from heldout.tape import interpreter
from heldout.tape.interpreter import Operation
from heldout.tape.traced import Instructions, Traced

_OPERANDS_PER_SOLVER_STEP = 25
"""About what one state costs in one step of an ODE's solve, beside one operand of a tape."""
_LANES = 32
_SOLVE = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 10)


class Program:
    """``outputs`` as a function of their tape's inputs. Each thread needs its own `Machine`."""

    def __init__(self, outputs: Traced) -> None:
        tape, self.outputs = outputs.tape, outputs.ids
        self.size, blocks = tape.inputs.shape[0], needed(outputs)
        self.externals = [block for block in blocks if block.inputs is not None]
        counts = np.array([block.operands.shape for block in blocks], np.int64).reshape(-1, 2)
        sizes = np.column_stack([counts[:, 0], counts.prod(axis=1)])
        operations = [block.operation for block in blocks]
        self.blocks = np.column_stack([operations, counts, sizes.cumsum(axis=0) - sizes])
        self.blocks = self.blocks.astype(np.int64).ravel()
        self.results, self.operands = (
            np.concatenate([np.zeros(0, int), *parts]).astype(np.uint32)
            for parts in ([b.results for b in blocks], [b.operands.ravel() for b in blocks])
        )
        self.values = np.zeros(tape.registers)
        for registers, values in tape.constants:
            self.values[registers] = values

    @property
    def solvers(self) -> list[Any]:
        return [block.external for block in self.externals if block.operation == Operation.SOLVE]

    def with_solvers(self, changed: Callable[[Any], Any]) -> "Program":
        """The same program with other settings for each ODE problem."""
        other = object.__new__(Program)
        vars(other).update(vars(self))
        other.externals = [
            replace(b, external=changed(b.external)) if b.operation == Operation.SOLVE else b
            for b in self.externals
        ]
        return other


def needed(outputs: Traced) -> list[Instructions]:
    """The instructions that the outputs depend on, in order."""
    live = np.zeros(outputs.tape.registers, bool)
    live[outputs.ids] = True
    kept = []
    for block in reversed(outputs.tape.blocks):
        if not (wanted := live[block.results]).any():
            continue
        if block.inputs is not None:
            live[block.inputs] = True
        elif not wanted.all():
            block = replace(block, results=block.results[wanted], operands=block.operands[wanted])
        live[block.operands] = True
        kept.append(block)
    return kept[::-1]


class Machine:
    """A program with its registers. ``threads`` share out an ODE's individuals.

    An ODE's gradient comes from its adjoint where that is quicker, unless `derivatives` will need
    its ``slopes``.
    """

    def __init__(self, program: Program, threads: int = 1, slopes: bool = False) -> None:
        self.program, self._slopes, self._kept = program, slopes, list[Any]()
        self._values, self._partials = program.values.copy(), np.ones(len(program.operands))
        self._code = program.blocks, program.results, program.operands
        calls = [self._call(block, threads) for block in program.externals]
        self._calls = np.array(calls, np.int64).reshape(-1)
        self._adjoint = np.zeros(len(self._values))
        arrays = (*self._code, self._calls, self._values, self._partials, self._adjoint)
        places = [number for array in arrays for number in (array.ctypes.data, len(array))]
        self._header = np.array([*places, *program.outputs.ravel()[:1]], np.int64)

    def _call(self, block: Instructions, threads: int) -> tuple[int, ...]:
        """The block's row of the interpreter's calls."""
        assert block.inputs is not None
        inputs = int(block.inputs[0]) if len(block.inputs) else 0, len(block.inputs)
        if block.operation == Operation.COMPILED:
            return *density_addresses(block.external), 0, *inputs, 0, 0, 0, 0, 0, 1
        native = block.external.native_gradient(self._slopes, len(block.inputs))
        sizes = native.workspace, native.shared, native.vectors * native.adjoint_tape, inputs[1]
        self._kept.append(arrays := [np.empty(size) for size in sizes])
        space, shared, tape, pulled = (array.ctypes.data for array in arrays)
        function = native.function
        if (threads := min(threads, native.most_threads)) > 1:
            self._kept.append(together := _in_threads(native, threads))
            function = ctypes.cast(together, ctypes.c_void_p).value
        memory = shared, native.shared, tape, native.adjoint_tape, pulled
        return function, native.template, space, *inputs, *memory, native.vectors

    @property
    def addresses(self) -> tuple[int, int]:
        """`interpreter.density` and its header, for native code to call."""
        return interpreter.density().address, self._header.ctypes.data

    def with_gradient(self, x: Array) -> tuple[Array, Array]:
        """The one output and its gradient at each row of x; -inf and 0 unless both are finite."""
        x = np.ascontiguousarray(x, dtype=float)
        values, gradients = np.empty(len(x)), np.zeros(x.shape)
        function, header = interpreter.density().ctypes, self._header.ctypes.data
        at, slopes, size = x.ctypes.data, gradients.ctypes.data, x.shape[1]
        for i in range(len(x)):
            values[i] = function(size, at + 8 * size * i, slopes + 8 * size * i, header)
            check()
        gradients[values == -np.inf] = 0
        return values, gradients

    def __call__(self, x: Array) -> Array:
        """The outputs at one point."""
        self._values[: len(x)] = x
        interpreter.forward(*self._code, self._calls, self._values, self._partials)
        check()
        return self._values[self.program.outputs]

    def last(self, traced: Traced | Array) -> Array:
        """The values at the last point of any registers that the outputs need."""
        return self._values[traced.ids if isinstance(traced, Traced) else traced]

    def derivatives(self, traced: Traced, directions: Array) -> Array:
        """Those values' derivatives along each column of ``directions``, on one more axis."""
        assert self._slopes or not self.program.solvers
        parts = []
        for first in range(0, max(directions.shape[1], 1), _LANES):
            some = directions[:, first : first + _LANES]
            carried = np.zeros((len(self._values), some.shape[1]))
            carried[: len(some)] = some
            interpreter.tangents(*self._code, self._partials, carried)
            parts.append(carried[traced.ids])
        return np.concatenate(parts, axis=-1)

    def solver_steps(self) -> list[Array]:
        """For each ODE problem, each individual's steps at the last point."""
        return [
            block.external.solve_for(
                block.external.strategy,
                self._values[block.inputs].reshape(-1, block.external.plan.n_inputs),
                threads=1,
            ).steps
            for block in self.program.externals
            if block.operation == Operation.SOLVE
        ]

    def work(self) -> int:
        """The cost of the last gradient, in operands. It does not depend on the machine."""
        total = len(self.program.operands)
        for problem, steps in zip(self.program.solvers, self.solver_steps(), strict=True):
            states = problem.linked.n_states
            total += int(_OPERANDS_PER_SOLVER_STEP * steps.sum() * states * problem.gradient_cost)
        return total


class PerThread:
    """A program with one output, for any thread to run on each row of an array."""

    def __init__(self, program: Program) -> None:
        self._program, self._local = program, threading.local()

    @property
    def _machine(self) -> Machine:
        if not hasattr(self._local, "machine"):
            self._local.machine = Machine(self._program)
        return self._local.machine

    @interruptible()
    def values(self, x: Array) -> Array:
        return np.fmax([self._machine(row) for row in x], -np.inf)

    @interruptible()
    def with_gradient(self, x: Array) -> tuple[Array, Array]:
        return self._machine.with_gradient(x)


def _in_threads(native: Any, threads: int) -> Any:
    """A C function like the solver's own, whose jobs several threads take."""
    solve = _SOLVE(native.function)

    def together(template: int, _: int, *rest: int) -> None:
        def work() -> None:
            workspace = np.empty(native.workspace)
            solve(template, workspace.ctypes.data, *rest)

        with suppress(KeyboardInterrupt):  # which cannot pass through C; the flag stays up
            native.run_together(work, threads)

    return _SOLVE(together)
