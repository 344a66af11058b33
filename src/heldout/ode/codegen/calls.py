"""The right-hand side's calls of ``exp``, ``pow`` and the like, which cost most of a small step.

Each is made once for a stage, and kept for the Jacobian and the adjoint. Those that read no moving
state are made once for each distinct time, and the last three stages have the same.
"""

from collections.abc import Callable

from heldout.ode import rodas5p
from heldout.ode.codegen import elementary
from heldout.ode.codegen.equations import Equations
from heldout.ode.codegen.expressions import MOVING, TIME, Expressions
from heldout.ode.codegen.ir import Areas, Function, Module, Values, is_library_call, pointers

ARRAYS = "timed", "moving"  # the arguments through which a function reads a stage's results


class _StepValues(Values):
    def _evaluate(self, node: int) -> str:
        # What stands still may feed a condition, which must agree to the last bit everywhere.
        g = self._graph
        if g.ops[node] in elementary.ARGUMENTS and g.kinds[node] & (MOVING | TIME):
            arguments = ", ".join(f"double {self._done[arg]}" for arg in g.args[node])
            return self._code.emit(f"call double @own.{g.ops[node]}({arguments})")
        return super()._evaluate(node)


class LibraryCalls:
    """`sizes` are those of the areas that hold the results. `graph` is the model's, or a copy."""

    def __init__(self, model: Equations, graph: Expressions) -> None:
        self._graph = graph
        found = [node for node in graph.order(model.rhs) if is_library_call(graph.ops[node])]
        moving = [node for node in found if graph.kinds[node] & MOVING]
        self._nodes = {"timed": sorted({*found} - {*moving}), "moving": moving}
        # One more stage than the step has, for a look at some other point.
        self.sizes = {name: (rodas5p.STAGES + 1) * len(self._nodes[name]) for name in ARRAYS}

    def write(self, module: Module, reader: Callable[[Function], Callable[[int], str]]) -> None:
        for done, name in enumerate(ARRAYS):
            with module.function(name, pointers("V", "u", *ARRAYS) + ", double %t") as code:
                value = self.values(code, reader(code), done)
                for place, node in enumerate(self._nodes[name]):
                    code.store(value(node), f"%{name}", place)

    def values(self, code: Function, load: Callable[[int], str], done: int = len(ARRAYS)) -> Values:
        """For a function that has the results in so many of its `ARRAYS`."""
        known = {
            node: code.load(f"%{name}", place)
            for name in ARRAYS[:done]
            for place, node in enumerate(self._nodes[name])
        }
        return _StepValues(code, self._graph, load, known)

    def arrays(self, code: Function, areas: Areas, stage: int) -> list[str]:
        rows = zip(ARRAYS, self._rows(stage), strict=True)
        return [areas(code, name, row * len(self._nodes[name])) for name, row in rows]

    def make(self, code: Function, areas: Areas, stage: int, u: str, time: str) -> list[str]:
        """Make a stage's calls at the states `u`. Gives its `arrays`."""
        arrays = self.arrays(code, areas, stage)
        for name, row in zip(ARRAYS, self._rows(stage), strict=True):
            if self._nodes[name] and row == stage:
                code.call(name, ["%V", u, *arrays], [time])
        return arrays

    def _rows(self, stage: int) -> tuple[int, int]:
        times = *rodas5p.NODES, None
        return times.index(times[stage]), stage
