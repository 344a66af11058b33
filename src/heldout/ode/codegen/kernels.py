"""A model's compiled kernels. Each process builds them once, and only when first needed."""

import threading
from functools import cached_property, lru_cache, partial

import numpy as np

from heldout.ode import layout
from heldout.ode.codegen import machine
from heldout.ode.codegen.abreast import side_by_side
from heldout.ode.codegen.adjoint import write_block_adjoint, write_step_adjoint
from heldout.ode.codegen.assignments import DIFFERENTIATED, Assignments
from heldout.ode.codegen.clearance import add_clearance
from heldout.ode.codegen.elementary import with_definitions
from heldout.ode.codegen.elimination import Elimination
from heldout.ode.codegen.equations import Equations
from heldout.ode.codegen.exponential import add_exponential
from heldout.ode.codegen.expressions import Expressions
from heldout.ode.codegen.ir import SCALAR, VECTOR, Areas, Function, Linearisation, Module, Values
from heldout.ode.codegen.rosenbrock import Rosenbrock, step_slots
from heldout.ode.event_plan import Formulas
from heldout.ode.pruning import pruned

_MOST_ABREAST = 200  # states; eight larger steps would not fit the processor's cache


def _write_block(code: Function, graph: Expressions, block: Assignments, gradient: bool) -> None:
    """All loads come before any store, which makes the assignments simultaneous."""
    base = partial(block.base, code)
    roots = [node for _, node in block.assignments]
    differentiated = gradient and block.differentiated and bool(roots)
    program = Linearisation(graph, roots if differentiated else [], DIFFERENTIATED)
    value = Values(code, graph, lambda slot: code.load(base("%V", slot, SCALAR), slot))
    factors = {node: value(node) for node in program.factors}
    for (slot, _), result in zip(block.assignments, [*map(value, roots)], strict=True):
        code.store(result, base("%V", slot, SCALAR), slot)
    if differentiated:
        with code.chunks() as chunk:
            tangent = program.tangents(
                code, factors.__getitem__, lambda s: code.load(base(chunk, s, VECTOR), s, VECTOR)
            )
            for (slot, _), change in zip(block.assignments, [*map(tangent, roots)], strict=True):
                code.store(change or "zeroinitializer", base(chunk, slot, VECTOR), slot, VECTOR)


def _load(module: Module, count: int) -> tuple[object, np.ndarray]:
    """The engine that keeps a module's code alive, and the address of each kernel."""
    with module.function("nothing"):
        pass
    names = [f"kernel{k}" if f"kernel{k}" in module.names else "nothing" for k in range(count)]
    engine = machine.load(with_definitions(module.text(), SCALAR))
    return engine, np.array([*map(engine.get_function_address, names)], np.int64)


class Kernels:
    """The addresses of a model's kernels, by number, with or without tangents."""

    def __init__(self, model: Equations, lu: Elimination, gradient: bool) -> None:
        module = Module()
        self.areas = Rosenbrock(module, model, lu, gradient).areas
        for number, block in enumerate(model.blocks):
            if block.assignments:
                with module.function(f"kernel{number}") as code:
                    _write_block(code, model.graph, block, gradient)
        self._engine, self.addresses = _load(module, len(model.blocks))


class AdjointKernels:
    """The kernels that go back through the plain ones.

    That of block k needs the values that the slots ``kept[bounds[k]:bounds[k + 1]]`` had.
    """

    def __init__(self, model: Equations, graph: Expressions, lu: Elimination, step: Areas) -> None:
        module = Module()
        self.areas = write_step_adjoint(module, model, graph, lu, step)
        kept = [write_block_adjoint(module, graph, *pair) for pair in enumerate(model.blocks)]
        self.kept = np.array([slot for slots in kept for slot in slots], np.int64)
        self.bounds = np.cumsum([0, *map(len, kept)], dtype=np.int64)
        self._engine, self.addresses = _load(module, len(model.blocks))


class StepAbreast:
    """The address of the step, or of its adjoint, for `LANES` solves at once."""

    def __init__(self, module: Module) -> None:
        self._engine = machine.load(with_definitions(side_by_side(module.text()), VECTOR))
        self.address = self._engine.get_function_address(f"kernel{layout.ROSENBROCK}")


class Compiled:
    """One set of formulas, lowered, with its kernels. `places` are those of the states it keeps."""

    def __init__(self, formulas: Formulas, turned_off: frozenset[int]) -> None:
        formulas, self.places = pruned(formulas, turned_off)
        self.equations = Equations(formulas, frozenset(self.places[i] for i in turned_off))
        self.level_size = add_exponential(self.equations)
        add_clearance(self.equations)
        self._nodes = len(self.equations.graph.ops)
        self._kernels: dict[bool, Kernels] = {}
        self._adjoint: AdjointKernels | None = None
        self._abreast: dict[bool, StepAbreast] = {}
        self.solves_so_far = 0  # which tells when compiling more will pay
        self._lock = threading.RLock()  # differentiating adds nodes to the shared graph

    @cached_property
    def _lu(self) -> Elimination:
        return Elimination(self.equations.jacobian)

    def kernels(self, gradient: bool) -> Kernels:
        with self._lock:
            if gradient not in self._kernels:
                self._kernels[gradient] = Kernels(self.equations, self._lu, gradient)
            return self._kernels[gradient]

    def adjoint(self) -> AdjointKernels:
        with self._lock:
            if self._adjoint is None:
                # In a graph of their own, neither strategy's code depends on which came first.
                graph, step = self.equations.graph.copy(self._nodes), self.kernels(False).areas
                self._adjoint = AdjointKernels(self.equations, graph, self._lu, step)
            return self._adjoint

    @cached_property
    def steps_abreast(self) -> bool:
        """Whether that can pay."""
        return 0 < self.equations.n <= _MOST_ABREAST and not (self.level_size or self._lu.looped)

    @cached_property
    def probed(self) -> np.ndarray:
        """The states whose course within a step the search for a switch reads."""
        model = self.equations
        read = model.reads[layout.OBSERVE_SWITCHES] | model.reads[layout.TIME_TO_SWITCH]
        own = [i for i in range(model.n) if {model.states + i, model.slopes + i} & read]
        return np.array(own, np.int64)

    @cached_property
    def step_slots(self) -> tuple[np.ndarray, int]:
        """The slots that a step reads, and how many at their start have adjoints."""
        varying, others = step_slots(self.equations)
        return np.array([*varying, *others], np.int64), len(varying)

    def abreast(self, adjoint: bool) -> StepAbreast:
        with self._lock:
            if adjoint not in self._abreast:
                module, model = Module(vectors=False), self.equations
                if adjoint:
                    graph, step = model.graph.copy(self._nodes), self.kernels(False).areas
                    write_step_adjoint(module, model, graph, self._lu, step)
                else:
                    Rosenbrock(module, model, self._lu, gradient=False)
                self._abreast[adjoint] = StepAbreast(module)
            return self._abreast[adjoint]


@lru_cache(maxsize=128)
def compiled(formulas: Formulas, turned_off: frozenset[int]) -> Compiled:
    return Compiled(formulas, turned_off)
