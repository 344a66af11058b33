"""The transposes of what `rosenbrock` and the blocks do to tangents, as generated code.

Here T holds one adjoint for each slot. A step's kernel follows a repeat of that step, and reads
the stages and LU factors that it left. With ``W k = r``, the adjoint of r is ``W^-T`` times that
of k, and that of the Jacobian is the outer product of r's adjoint with k.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import partial

from heldout.ode import layout, rodas5p
from heldout.ode.codegen.assignments import DIFFERENTIATED, Assignments
from heldout.ode.codegen.calls import ARRAYS, LibraryCalls
from heldout.ode.codegen.elimination import Elimination
from heldout.ode.codegen.equations import Equations
from heldout.ode.codegen.expressions import SETTING, Expressions
from heldout.ode.codegen.ir import (
    ONE,
    SCALAR,
    ZERO,
    Areas,
    Module,
    Values,
    pointers,
)
from heldout.ode.codegen.rosenbrock import VARYING, stage_reader, stage_time, time_weight
from heldout.ode.rodas5p import STAGES

_FIRST_WEIGHT = -2  # weights are loads from this slot downwards, where no model has any
_ENDS = (*rodas5p.A[-1], 1.0)  # each k's share in the step's end


def _weighted(graph: Expressions, roots: list[int]) -> list[tuple[int, int]]:
    return [(root, graph.load(_FIRST_WEIGHT - i, SETTING)) for i, root in enumerate(roots)]


def _reader(weight: Callable[[int], str], load: Callable[[int], str]) -> Callable[[int], str]:
    return lambda slot: weight(_FIRST_WEIGHT - slot) if slot < 0 else load(slot)


def write_block_adjoint(
    module: Module, graph: Expressions, number: int, block: Assignments
) -> list[int]:
    """Gives the slots whose values before the block the kernel needs. It finds them in V."""
    if not (block.assignments and block.differentiated):
        return []
    assigned = dict(block.assignments)
    adjoints = graph.adjoints(_weighted(graph, [*assigned.values()]), DIFFERENTIATED, unused=True)
    kept = sorted(slot for slot in graph.slots(adjoints.values()) if slot >= 0)
    places = {slot: place for place, slot in enumerate(kept)}
    with module.function(f"kernel{number}") as code:
        weights = [code.load(block.base(code, "%T", slot), slot) for slot in assigned]
        for slot in assigned:
            code.store(ZERO, block.base(code, "%T", slot), slot)
        load = _reader(weights.__getitem__, lambda slot: code.load("%V", places[slot]))
        value = Values(code, graph, load)
        for slot, node in adjoints.items():
            code.increase(value(node), block.base(code, "%T", slot), slot)
    return kept


def _entries(model: Equations, graph: Expressions) -> dict[int, list[tuple[int, int, str]]]:
    """The Jacobian's distinct nodes, each with its rows, columns and signs. Time is column n."""
    cells = [(i, j, x) for i, row in enumerate(model.jacobian) for j, x in row.items()]
    cells += [(i, model.n, x) for i, x in model.time_slopes.items()]
    uses = defaultdict(list)
    for i, j, entry in cells:
        node, sign = graph.unsigned(entry)
        if graph.kinds[node] & VARYING:
            uses[node].append((i, j, sign))
    return uses


def _write_stage(
    module: Module, model: Equations, graph: Expressions, lu: Elimination, calls: LibraryCalls
) -> None:
    """From the adjoint of a stage's k to those of its right-hand side and all that this reads."""
    adjoints = graph.adjoints(_weighted(graph, model.rhs), VARYING)
    arrays = pointers("V", "T", "u", "k", "lu", "by_k", "by_r", "by_u", "by_J", *ARRAYS)
    with module.function("stage", f"{arrays}, double %t, double %hd") as code:
        lu.solve(code, lambda i: code.load("%by_k", i), "%lu", "%by_r", SCALAR, transposed=True)
        load = stage_reader(code, model, "%u", "%V", SCALAR)
        value = calls.values(code, _reader(partial(code.load, "%by_r"), load))
        for i in range(model.n):
            code.store(value(adjoints.pop(model.states + i, graph.zero)), "%by_u", i)
        for slot, node in adjoints.items():
            code.increase(value(node), "%T", slot)
        for place, cells in enumerate(_entries(model, graph).values()):
            total = code.load("%by_J", place)
            for i, j, sign in cells:
                k = code.load("%k", j) if j < model.n else "%hd"
                total = code.signed(sign, total, k, code.load("%by_r", i))
            code.store(total, "%by_J", place)


def write_step_adjoint(
    module: Module, model: Equations, graph: Expressions, lu: Elimination, step: Areas
) -> Areas:
    """Takes the states' adjoints from the step's end to its start. Gives its own scratch space."""
    n, entries = model.n, list(_entries(model, graph))
    sizes = {"by_k": n, "by_r": STAGES * n, "by_u": STAGES * n, "by_J": len(entries)}
    areas = Areas(sizes, step.size)
    calls = LibraryCalls(model, graph)
    _write_stage(module, model, graph, lu, calls)
    with module.function("jacobian", pointers("V", "T", "by_J", *ARRAYS)) as code:
        value = calls.values(code, _reader(partial(code.load, "%by_J"), partial(code.load, "%V")))
        for slot, node in graph.adjoints(_weighted(graph, entries), VARYING).items():
            code.increase(value(node), "%T", slot)

    with module.function(f"kernel{layout.ROSENBROCK}") as code:
        inverse_h = code.op("div", ONE, code.load("%V", layout.STEP))
        end, by_k, by_j = code.at("%T", model.states), areas(code, "by_k"), areas(code, "by_J")
        by_r, by_u = ([areas(code, x, s * n) for s in range(STAGES)] for x in ("by_r", "by_u"))
        with code.across(len(entries)) as (i, kind):
            code.store("zeroinitializer", code.at(by_j, i), 0, kind)
        for stage in reversed(range(STAGES)):
            later = range(STAGES - 1, stage, -1)
            with code.across(n) as (i, kind):
                terms = [(_ENDS[stage], end), *((rodas5p.A[s][stage], by_u[s]) for s in later)]
                total = code.weighted_sum(terms, i, kind)
                terms = [(rodas5p.C[s][stage], by_r[s]) for s in later]
                if carried := code.weighted_sum(terms, i, kind):
                    total = code.plus(total, inverse_h, carried, kind)
                code.store(total or ZERO, code.at(by_k, i), 0, kind)
            left = [step(code, "u", stage * n), step(code, "k", stage * n), step(code, "lu")]
            times = [stage_time(code, stage), time_weight(code, rodas5p.D[stage])]
            own = [by_k, by_r[stage], by_u[stage], by_j]
            code.call("stage", ["%V", "%T", *left, *own, *calls.arrays(code, step, stage)], times)
        with code.loop(0, n) as i:
            code.increase(code.weighted_sum([(1, x) for x in by_u], i, SCALAR) or ZERO, end, i)
        code.call("jacobian", ["%V", "%T", by_j, *calls.arrays(code, step, 0)])
    return areas
