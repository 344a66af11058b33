"""Ties a plan to its compiled model: slots for names, and a lane for each input that matters."""

import threading
from functools import cached_property
from typing import NamedTuple

import numpy as np

from heldout.errors import DataError
from heldout.interrupts import STOP
from heldout.ode import sharing
from heldout.ode.codegen.kernels import compiled
from heldout.ode.event_plan import ACTION, Action, EventPlan
from heldout.ode.layout import LANES, MOST_PENDING, Strategy
from heldout.ode.runtime.dosing import SERIES_SLOTS
from heldout.ode.runtime.driver import seat_size, workspace_size
from heldout.ode.runtime.memory import (
    EVENT,
    INDIVIDUAL,
    INSTRUCTION,
    MODEL_FIELDS,
    QUANTITY,
    SOLVER,
)
from heldout.ode.runtime.periodic import MATRICES
from heldout.ode.runtime.tape import shortest_page

LONGEST_PAGE = 2**23  # doubles; a thread that goes back through a longer tape holds two pages
FEWEST_JOBS_ABREAST = 4  # with fewer, too many lanes stand empty as the jobs end
SOLVES_WORTH_COMPILING = 1000  # they take about as long as compiling the step abreast


class Template(NamedTuple):
    """What the native solver starts from, for one strategy."""

    solver: np.ndarray  # of one SOLVER
    address: int
    workspace: int  # doubles for each thread
    width: int  # lanes


class _Lanes(NamedTuple):
    inputs: list[int]  # those that reach the states come first
    moving_chunks: int


class Linked:
    """Owns every array whose address the native solver is given.

    `individuals` are those that are solved, in their groups' order. `solved_as` has the place
    among them of each of the plan's individuals.
    """

    def __init__(self, plan: EventPlan, **settings: float) -> None:
        self._plan, self._compiled = plan, compiled(plan.formulas, plan.turned_off)
        self._settings = settings
        model, system = self._compiled.equations, plan.formulas.system
        self.n_states = model.n
        self._defaults = np.full(len(plan.formulas.parameters), np.nan)
        self._defaults[: len(system.defaults)] = system.defaults
        self._valueless = set(
            (model.parameters + np.flatnonzero(np.isnan(self._defaults))).tolist()
        )
        self._events, self._needed = np.array(model.events, EVENT), np.array(model.needed, np.int64)
        self._quantities = np.array(model.quantities, QUANTITY)
        self._valueless -= {quantity.result for quantity in model.quantities}
        scripts, numbers = sharing.merge_identical(self._instructions(), plan.bounds)
        order = self._lay_out(scripts, [*map(self._assign_lanes, scripts)])
        self.solved_as = np.argsort(order)[numbers]

        action, individuals = self._steps["action"], self.individuals
        owner = np.repeat(np.arange(len(order)), individuals["last"] - individuals["first"])
        self._most_doses = np.bincount(owner[action == Action.DOSE], minlength=1).max()
        self._most_registers = self._steps["target"][action >= Action.KEEP].max(initial=-1) + 1
        observed = action == Action.OBSERVE
        self._row_owners = self._steps["target"][observed], owner[observed]
        self.width = self._inputs.shape[1]
        self._templates: dict[tuple[Strategy, bool], Template] = {}
        self._lock = threading.Lock()

    @cached_property
    def lane_inputs(self) -> np.ndarray:
        """Made on demand, since with an input for each row it is square. An adjoint needs none."""
        found, (rows, owners) = np.zeros((self._plan.n_rows, self.width), int), self._row_owners
        found[rows] = self._inputs[owners]
        return found

    def _lay_out(self, scripts: list[np.ndarray], lanes: list[_Lanes]) -> list[int]:
        """Put the scripts end to end, those that share a steady state together. Gives the order."""
        model = self._compiled.equations
        starts = [sharing.equilibration(s, model.always_read, model.reads) for s in scripts]
        pairs = zip(starts, lanes, strict=True)
        groups = sharing.groups([key and (key, own.moving_chunks) for (_, key), own in pairs])
        order = [number for group in groups for number in group]
        self._groups = np.cumsum([0, *map(len, groups)], dtype=np.int64)
        self.n_groups = len(groups)
        self._steps = np.concatenate(
            [np.zeros(0, INSTRUCTION), *(scripts[i] for i in order)], dtype=INSTRUCTION
        )
        self.individuals = np.zeros(len(order), INDIVIDUAL)
        width = max((len(own.inputs) for own in lanes), default=0)
        self._inputs = np.zeros((len(order), width), np.int64)
        together = {number for group in groups if len(group) > 1 for number in group}
        first = 0
        for place, number in enumerate(order):
            (inputs, moving_chunks), last = lanes[number], first + len(scripts[number])
            shared = first + starts[number][0] if number in together else -1
            chunks = -(-len(inputs) // LANES)
            self.individuals[place] = first, last, len(inputs), chunks, moving_chunks, shared
            self._inputs[place] = inputs + (inputs[:1] or [0]) * (width - len(inputs))
            first = last
        return order

    def _instructions(self) -> np.ndarray:
        model, actions = self._compiled.equations, self._plan.actions
        steps = np.zeros(len(actions), INSTRUCTION)
        for name in ACTION.names or ():
            steps[name] = actions[name]
        steps["lane"] = -1
        slots = model.parameters + np.arange(len(self._defaults))
        formulas = self._plan.formulas
        places = [self._compiled.places.get(i, -1) for i in range(len(formulas.system.states))]
        for action, field, numbers in (
            (Action.SET, "index", slots),
            (Action.READ, "index", slots),
            (Action.ASSIGN, "index", model.assignments),
            (Action.OBSERVE, "index", model.outputs),
            (Action.TURN_OFF, "state", places),
            (Action.TURN_ON, "state", places),
            (Action.DOSE, "index", model.routes),
            (Action.DOSE, "state", [places[route.state] for route in formulas.routes]),
        ):
            chosen = actions["action"] == action
            steps[field][chosen] = np.asarray(numbers, np.int64)[actions["index"][chosen]]
        # A state that was left out is never off.
        steps["action"][steps["state"] < 0] = Action.REFRESH
        return steps

    def _assign_lanes(self, steps: np.ndarray) -> _Lanes:
        """Give a lane to each input that affects a script."""
        model = self._compiled.equations
        moving, read = set(model.always_read), set[int]()
        given, inputs = set(), []
        actions = zip(
            *(steps[name].tolist() for name in ("action", "index", "target", "value")), strict=True
        )
        kernels = set()
        for i, (action, index, target, fixed) in enumerate(actions):
            if action in (Action.SET, Action.READ):
                given.add(index)
                inputs += [(i, index, target)] if action == Action.READ and not fixed else []
            elif action in (Action.OBSERVE, Action.ASSIGN, Action.DOSE):
                kernels.add((action, index))
        for action, kernel in kernels:
            (read if action == Action.OBSERVE else moving).update(model.reads[kernel])
            if action == Action.DOSE:
                moving |= model.reads[kernel + 1]
            elif action == Action.ASSIGN:
                given.update(slot for slot, _ in model.blocks[kernel].assignments)
        if len(steps) and (missing := (self._valueless - given) & (moving | read)):
            parameters = self._plan.formulas.parameters
            ids = [parameters[slot - model.parameters].name for slot in sorted(missing)]
            names = self._plan.formulas.system.symbols.labels(ids)
            raise DataError(
                f"The model gives no value for {names}.\n"
                "Give each a value in the model, in parameters or as a covariate."
            )
        early = dict.fromkeys(target for _, slot, target in inputs if slot in moving)
        late = dict.fromkeys(target for _, slot, target in inputs if slot in read)
        lanes = {target: lane for lane, target in enumerate(early | late)}
        for i, _, target in inputs:
            steps["lane"][i] = lanes.get(target, -1)
        return _Lanes(list(lanes), -(-len(early) // LANES))

    def template(self, strategy: Strategy, abreast: bool = False) -> Template:
        """Compiles the kernels if need be. Steps `abreast` give the same numbers."""
        key = strategy, abreast
        if key not in self._templates:
            with self._lock:
                if key not in self._templates:
                    needed = strategy if self.width else Strategy.VALUES
                    self._templates[key] = self._build(needed, abreast)
        return self._templates[key]

    @property
    def can_step_abreast(self) -> bool:
        return self._compiled.steps_abreast

    @property
    def is_linear(self) -> bool:
        """Whether the matrix exponential takes the place of steps."""
        return self._compiled.level_size > 0

    def goes_abreast(self, strategy: Strategy, draws: int) -> bool:
        """Whether to step abreast for so many draws, which count as solved from now on."""
        jobs = draws * self.n_groups
        if strategy == Strategy.FORWARD or jobs < FEWEST_JOBS_ABREAST or not self.can_step_abreast:
            return False
        self._compiled.solves_so_far += draws * len(self.individuals)
        return self._compiled.solves_so_far >= SOLVES_WORTH_COMPILING

    def _build(self, strategy: Strategy, abreast: bool) -> Template:
        model, kernels = (
            self._compiled.equations,
            self._compiled.kernels(strategy == Strategy.FORWARD),
        )
        arrays = {
            "kernels": kernels.addresses,
            "defaults": self._defaults,
            "events": self._events,
            "needed": self._needed,
            "quantities": self._quantities,
            "probed": self._compiled.probed,
            "stop": STOP,
            "actions": self._steps,
            "individuals": self.individuals,
            "groups": self._groups,
            "lane_inputs": self._inputs,
        }
        areas = kernels.areas
        if strategy == Strategy.ADJOINT:
            adjoint = self._compiled.adjoint()
            arrays |= {"adjoint_kernels": adjoint.addresses, "kept": adjoint.kept}
            arrays["kept_bounds"], areas = adjoint.bounds, adjoint.areas
        sharing_any = self.n_groups < len(self.individuals)
        pending = model.size + (model.n + model.levels - model.tolerances if sharing_any else 0)
        doses = pending + MOST_PENDING * model.pending_size
        registers = doses + self._most_doses * SERIES_SLOTS
        stride = int(registers + self._most_registers * model.n_quantities)
        width = 0 if strategy == Strategy.VALUES else self.width
        fields = {
            **{name: getattr(model, name) for name in MODEL_FIELDS},
            **{name: array.ctypes.data for name, array in arrays.items()},
            **self._settings,
            "n_parameters": len(self._defaults),
            "n_events": len(self._events),
            "n_probed": len(self._compiled.probed),
            "level_size": self._compiled.level_size,
            "saved": model.size,
            "pending": pending,
            "doses": doses,
            "registers": registers,
            "stride": stride,
            "n_individuals": len(self.individuals),
            "n_groups": self.n_groups,
            "n_inputs": self._plan.n_inputs,
            "n_rows": self._plan.n_rows,
            "width": width,
            "scratch_size": areas.size
            + (MATRICES * model.n**2 if self._compiled.level_size else 0),
            "seats": LANES if abreast else 1,
            "taping": strategy == Strategy.ADJOINT,
            "longest_page": max(LONGEST_PAGE, shortest_page(stride, model.n)),
        }
        if abreast:
            slots, fields["n_varying_slots"] = self._compiled.step_slots
            fields["step_slots"], fields["n_step_slots"] = slots.ctypes.data, len(slots)
            fields["wide_step"] = self._compiled.abreast(adjoint=False).address
            if strategy == Strategy.ADJOINT:
                fields["wide_adjoint"] = self._compiled.abreast(adjoint=True).address
        solver = np.zeros(1, SOLVER)
        for name, value in fields.items():
            solver[name] = value
        solver["seat_size"] = seat_size(solver[0])
        return Template(solver, solver.ctypes.data, workspace_size(solver[0]), width)
