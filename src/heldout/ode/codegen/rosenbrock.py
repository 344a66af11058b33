"""One Rodas5P step, and its exact derivative, as generated code.

The step runs first on values alone and tapes the coefficients of its linearisation. The tangents
then reuse its LU factors, one chunk of directions at a time, and a rejected step never pays for
them. With ``W = I / (gamma h) - J``, differentiating ``W k = r`` gives ``W dk = dr + dJ k``.
"""

from collections.abc import Callable
from functools import partial
from itertools import product

from heldout.ode import layout, rodas5p
from heldout.ode.codegen.calls import ARRAYS, LibraryCalls
from heldout.ode.codegen.elimination import Elimination
from heldout.ode.codegen.equations import Equations
from heldout.ode.codegen.expressions import INFUSION, PARAMETER, STATE, TIME
from heldout.ode.codegen.ir import (
    SCALAR,
    VECTOR,
    ZERO,
    Areas,
    Function,
    Linearisation,
    Module,
    Values,
    literal,
    pointers,
)

VARYING = STATE | INFUSION | PARAMETER
_NOTHING = "zeroinitializer"

# In a sudden transition a tangent spikes far above its state and then cancels, leaving its error
# behind. Beyond this many times its state, its size buys it next to no more tolerance.
_SPIKE, _PAST_THE_CAP = 100.0, 1e-3


def time_weight(code: Function, coefficient: float) -> str:
    """That share of the step's length, or 0 while time is held still."""
    elapsed = code.op("mul", code.load("%V", layout.STEP), code.load("%V", layout.CLOCK))
    return code.op("mul", elapsed, literal(coefficient))


def stage_time(code: Function, stage: int) -> str:
    return code.op("add", code.load("%V", layout.NOW), time_weight(code, rodas5p.NODES[stage]))


def stage_reader(
    code: Function, model: Equations, states: str, rest: str, kind: str
) -> Callable[[int], str]:
    """Reads the states from a stage's own array, and other slots from their usual place."""

    def load(slot: int) -> str:
        if model.states <= slot < model.states + model.n:
            return code.load(states, slot - model.states, kind)
        return "%t" if slot == layout.NOW else code.load(rest, slot, kind)

    return load


def step_slots(model: Equations) -> tuple[list[int], list[int]]:
    """The slots that a step reads: those that it is differentiated by, and the others."""
    g = model.graph
    loads = [node for node in g.order([*model.y, *model.rhs]) if g.ops[node] == "load"]
    varying = {g.data[node] for node in loads if g.kinds[node] & VARYING}
    others = {g.data[node] for node in loads} | {layout.NOW, layout.STEP, layout.CLOCK, layout.RTOL}
    others.update(range(model.tolerances, model.tolerances + model.n))
    left = {*range(model.proposal, model.proposal + model.n), *range(model.bends, model.bounds)}
    others.update(g.slots(model.step_bounds) - left)
    return sorted(varying), sorted(others - varying)


class _Factors:
    """The factors of a linearisation that differ from stage to stage or cost work to compute."""

    def __init__(self, model: Equations, roots: list[int]) -> None:
        self._graph = g = model.graph
        self.program = Linearisation(g, roots, VARYING)
        kept = [n for n in self.program.factors if g.args[n] or g.kinds[n] & (STATE | TIME)]
        self.places = {node: place for place, node in enumerate(kept)}

    def record(self, code: Function, value: Values, tape: str) -> None:
        for node, place in self.places.items():
            code.store(value(node), tape, place)

    def replay(
        self, code: Function, tape: str, load: Callable[[int], str]
    ) -> Callable[[int], str | None]:
        stable = Values(code, self._graph, lambda slot: code.load("%V", slot))

        def factor(node: int) -> str:
            return code.load(tape, self.places[node]) if node in self.places else stable(node)

        return self.program.tangents(code, factor, load)


class Rosenbrock:
    """Writes the kernels. A step leaves each stage's k, first in `areas`, and its state u."""

    def __init__(self, module: Module, model: Equations, lu: Elimination, gradient: bool) -> None:
        self._module, self._model, self._lu = module, model, lu
        n, stages = model.n, rodas5p.STAGES
        slopes = [model.graph.unsigned(x)[0] for x in (*model.entries, *model.time_slopes.values())]
        self._stage_tape = _Factors(model, model.rhs if gradient else [])
        self._step_tape = _Factors(model, slopes if gradient else [])
        varied = dict.fromkeys(x for x in slopes if x in self._step_tape.program.terms)
        self._varied = {node: place for place, node in enumerate(varied)}

        self._calls = LibraryCalls(model, model.graph)
        sizes = {"k": stages * n, "u": stages * n, "lu": len(lu.place)} | self._calls.sizes
        sizes |= dict.fromkeys(("r", "ft", "weight", "start", "correction"), n)
        sizes["tape"] = stages * len(self._stage_tape.places)
        sizes["step_tape"] = len(self._step_tape.places)
        vectors = {"dk": stages * n, "du": n, "dr": n, "dJ": len(varied)} if gradient else {}
        self.areas = Areas(sizes | {name: size * layout.LANES for name, size in vectors.items()})

        self._calls.write(module, lambda code: stage_reader(code, model, "%u", "%V", SCALAR))
        self._write_stage()
        self._write_step()
        self._write_damping()
        if gradient:
            self._write_tangent_stage()
            self._write_tangents()

    def _combine(
        self, code: Function, stage: int, size: int, arrays: list[str], inverse_h: str
    ) -> None:
        """The stage's state u, and the earlier stages' share r of its right-hand side.

        `arrays` are the step's start, k, u and r, each of `size` doubles a stage.
        """
        start, k, u, r = arrays
        earlier = [code.at(k, j * size) for j in range(stage)]
        with code.across(size) as (i, kind):
            state = code.weighted_sum(
                zip((1, *rodas5p.A[stage]), (start, *earlier), strict=True), i, kind
            )
            carried = code.weighted_sum(zip(rodas5p.C[stage], earlier, strict=True), i, kind)
            code.store(state or _NOTHING, code.at(u, i), 0, kind)
            share = code.plus(None, inverse_h, carried, kind) if carried else _NOTHING
            code.store(share, code.at(r, i), 0, kind)

    def _write_stage(self) -> None:
        model = self._model
        arrays = pointers("V", "u", "r", "ft", "lu", "k", "tape", *ARRAYS)
        with self._module.function("stage", f"{arrays}, double %t, double %hd") as code:
            value = self._calls.values(code, stage_reader(code, model, "%u", "%V", SCALAR))

            def right(i: int) -> str:
                total = code.op("add", value(model.rhs[i]), code.load("%r", i))
                timed = i in model.time_slopes
                return code.plus(total, "%hd", code.load("%ft", i)) if timed else total

            self._lu.solve(code, right, "%lu", "%k", SCALAR)
            self._stage_tape.record(code, value, "%tape")

    def _write_step(self) -> None:
        model, n = self._model, self._model.n
        arrays = pointers("V", "lu", "ft", "row", "tape", *ARRAYS)
        with self._module.function("factor", arrays) as code:
            value = self._calls.values(code, partial(code.load, "%V"))
            shift = code.op("div", literal(1 / rodas5p.GAMMA), code.load("%V", layout.STEP))
            self._lu.factor(
                code,
                lambda i, j: value(model.jacobian[i].get(j, model.graph.zero)),
                shift,
                "%lu",
                "%row",
            )
            for i, slope in model.time_slopes.items():
                code.store(value(slope), "%ft", i)
            self._step_tape.record(code, value, "%tape")

        with self._module.function(f"kernel{layout.ROSENBROCK}") as code:
            ks, r, ft, lu = (self.areas(code, name) for name in ("k", "r", "ft", "lu"))
            start = code.at("%V", model.states)
            calls = self._calls.make(code, self.areas, 0, start, code.load("%V", layout.NOW))
            code.call("factor", ["%V", lu, ft, r, self.areas(code, "step_tape"), *calls])
            inverse_h = code.op("div", literal(1), code.load("%V", layout.STEP))
            for stage in range(rodas5p.STAGES):
                k, u = (self.areas(code, name, stage * n) for name in "ku")
                self._combine(code, stage, n, [start, ks, u, r], inverse_h)
                tape = self.areas(code, "tape", stage * len(self._stage_tape.places))
                numbers = [stage_time(code, stage), time_weight(code, rodas5p.D[stage])]
                if stage:
                    calls = self._calls.make(code, self.areas, stage, u, numbers[0])
                code.call("stage", ["%V", u, r, ft, lu, k, tape, *calls], numbers)

            def tolerance(i: str, relative: str) -> str:
                allowed = code.op("add", code.load(code.at("%V", model.tolerances), i), relative)
                code.store(allowed, self.areas(code, "weight"), i)
                return allowed

            error = self._finish(code, "%V", u, k, SCALAR, tolerance)
            code.store(error, "%V", layout.ERROR)
            self._leave_course(code, ks)

    def _leave_course(self, code: Function, ks: str) -> None:
        """The interpolant of each state that a watched expression reads, and bounds on those."""
        model = self._model
        stages = (
            [code.at(ks, stage * model.n) for stage in range(rodas5p.STAGES)] if model.bent else []
        )
        for slot, (i, weights) in enumerate(product(model.bent, rodas5p.DENSE), model.bends):
            bend = code.weighted_sum(zip(weights, stages, strict=True), str(i), SCALAR)
            code.store(bend or ZERO, "%V", slot)
        value = Values(code, model.graph, lambda slot: code.load("%V", slot))
        for slot, node in enumerate(model.step_bounds, model.bounds):
            code.store(value(node), "%V", slot)

    def _finish(
        self,
        code: Function,
        slots: str,
        u: str,
        k: str,
        kind: str,
        tolerance: Callable[[str, str], str],
    ) -> str:
        """Store the step's end, and give its mean squared error in tolerances."""
        model = self._model
        total, rtol = code.variable(_NOTHING, kind), code.load("%V", layout.RTOL)
        with code.loop(0, model.n) as i:
            error = code.load(k, i, kind)
            old = code.load(code.at(slots, model.states, kind), i, kind)
            new = code.op("add", code.load(u, i, kind), error, kind)
            code.store(new, code.at(slots, model.proposal, kind), i, kind)
            before, after = (code.math("fabs", x, kind=kind) for x in (old, new))
            size = code.choose("ogt", before, after, before, after, kind)
            allowed = tolerance(i, code.plus(None, rtol, size, kind))
            ratio = code.op("div", error, allowed, kind)
            # new - new is NaN for an infinite state, whose ratio alone would pass as zero.
            ratio = code.op("add", ratio, code.op("sub", new, new, kind), kind)
            square = code.op("mul", ratio, ratio, kind)
            code.store(code.op("add", code.load(total, 0, kind), square, kind), total, 0, kind)
        # A state with a constant rate has no error, and must not dilute the others'.
        count = sum(bool(row) or i in model.time_slopes for i, row in enumerate(model.jacobian))
        return code.plus(None, literal(1 / max(count, 1)), code.load(total, 0, kind), kind)

    def _write_damping(self) -> None:
        """Corrects estimated slopes s to ``s + (I - gamma h J)^-1 (f - s)``, after a step.

        That is f for a slow state. For a fast one f is mostly the state's error times a huge
        rate, and the estimate stands.
        """
        with self._module.function(f"kernel{layout.DAMP_SLOPES}") as code:
            names = "r", "ft", "lu", "correction", "tape"
            r, ft, lu, u, tape = (self.areas(code, name) for name in names)
            states, slopes = (code.at("%V", s) for s in (self._model.states, self._model.slopes))
            copy = self.areas(code, "start")
            with code.loop(0, self._model.n) as i:
                code.store(code.op("sub", ZERO, code.load(slopes, i)), r, i)
                code.store(code.load(states, i), copy, i)
            numbers = [code.load("%V", layout.NOW), ZERO]
            calls = self._calls.make(code, self.areas, rodas5p.STAGES, copy, numbers[0])
            code.call("stage", ["%V", copy, r, ft, lu, u, tape, *calls], numbers)
            shift = code.op("div", literal(1 / rodas5p.GAMMA), code.load("%V", layout.STEP))
            with code.loop(0, self._model.n) as i:
                code.store(code.plus(code.load(slopes, i), shift, code.load(u, i)), slopes, i)

    def _write_tangent_stage(self) -> None:
        model = self._model
        names = "V", "T", "du", "dr", "dJ", "lu", "k", "dk", "tape"
        with self._module.function("tangent_stage", pointers(*names) + ", double %hd") as code:
            load = stage_reader(code, model, "%du", "%T", VECTOR)
            tangent = self._stage_tape.replay(code, "%tape", load)

            def right(i: int) -> str:
                total = code.load("%dr", i, VECTOR)
                weights = [(x, code.load("%k", j)) for j, x in model.jacobian[i].items()]
                weights += [(model.time_slopes[i], "%hd")] if i in model.time_slopes else []
                for slope, weight in weights:
                    node, sign = model.graph.unsigned(slope)
                    if node in self._varied:
                        change = code.load("%dJ", self._varied[node], VECTOR)
                        total = code.signed(sign, total, weight, change, VECTOR)
                own = tangent(model.rhs[i])
                return code.op("add", total, own, VECTOR) if own else total

            self._lu.solve(code, right, "%lu", "%dk", VECTOR)

    def _write_tangents(self) -> None:
        model, n = self._model, self._model.n
        with self._module.function("tangent_slopes", pointers("V", "T", "dJ", "tape")) as code:
            tangent = self._step_tape.replay(code, "%tape", lambda s: code.load("%T", s, VECTOR))
            for node, place in self._varied.items():
                code.store(tangent(node) or _NOTHING, "%dJ", place, VECTOR)

        with self._module.function(f"kernel{layout.ROSENBROCK_TANGENTS}") as code:
            du, dr, dj, lu = (self.areas(code, name) for name in ("du", "dr", "dJ", "lu"))
            inverse_h = code.op("div", literal(1), code.load("%V", layout.STEP))
            worst = code.variable(ZERO)

            def tolerance(i: str, relative: str) -> str:
                """Directions are scaled to their inputs, so a tangent is held like its state."""
                own = code.load(self.areas(code, "weight"), i)
                cap = code.spread(code.op("mul", own, literal(_SPIKE)))
                capped = code.choose("olt", relative, cap, relative, cap, VECTOR)
                allowed = code.op("add", code.spread(own), capped, VECTOR)
                return code.plus(allowed, literal(_PAST_THE_CAP), relative, VECTOR)

            with code.chunks() as chunk:
                code.call("tangent_slopes", ["%V", chunk, dj, self.areas(code, "step_tape")])
                for stage in range(rodas5p.STAGES):
                    start = code.at(chunk, model.states, VECTOR)
                    arrays = [start, self.areas(code, "dk"), du, dr]
                    self._combine(code, stage, n * layout.LANES, arrays, inverse_h)
                    k = self.areas(code, "k", stage * n)
                    dk = self.areas(code, "dk", stage * n * layout.LANES)
                    tape = self.areas(code, "tape", stage * len(self._stage_tape.places))
                    arrays = ["%V", chunk, du, dr, dj, lu, k, dk, tape]
                    weight = time_weight(code, rodas5p.D[stage])
                    code.call("tangent_stage", arrays, [weight])
                errors = self._finish(code, chunk, du, dk, VECTOR, tolerance)
                name = f"llvm.vector.reduce.fmaximum.v{layout.LANES}f64"
                self._module.declarations.add(f"declare double @{name}({VECTOR})")
                error = code.emit(f"call double @{name}({VECTOR} {errors})")
                code.store(code.math("maximum", code.load(worst, 0), error), worst, 0)
            code.store(code.load(worst, 0), "%V", layout.ERROR)
