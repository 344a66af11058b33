"""The solver's state, and how it is addressed.

The runtime works on raw addresses. Arrays would be reference-counted at every call, which costs
more than a step of a small model.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import from_dtype, types
from numba.core import cgutils
from numba.extending import intrinsic, register_jitable

from heldout.ode.event_plan import ACTION
from heldout.ode.layout import EventSlots, QuantitySlots

MODEL_FIELDS = (
    *("n", "infusions", "parameters", "states", "proposal", "slopes", "held", "checkpoint"),
    *("stash", "tolerances", "n_switches", "switches", "seen", "gaps", "triggers"),
    *("scheduled", "has_stops", "off", "has_inputs", "onsets", "n_onsets", "levels", "fixed_doses"),
    *("pending_size", "n_quantities", "n_watched", "any_curved", "looks", "bends", "bounds"),
    "accumulated",
)
SOLVER = np.dtype(
    [
        (name, np.int64)
        for name in (
            # The model: counts and first slots, as `Equations` names them, and then addresses.
            *MODEL_FIELDS,
            *("n_parameters", "n_events", "level_size", "saved", "pending", "doses", "stride"),
            *("registers", "quantities", "n_probed", "probed"),
            *("kernels", "defaults", "events", "needed", "stop"),
            *("adjoint_kernels", "kept", "kept_bounds"),
            *("wide_step", "wide_adjoint", "step_slots", "n_step_slots", "n_varying_slots"),
            # The problem.
            *("actions", "individuals", "groups", "lane_inputs", "n_individuals", "n_groups"),
            *("n_inputs", "n_rows", "width", "max_steps", "scratch_size", "taping", "longest_page"),
            *("seats", "seat_size"),
            # The workspace, and the arrays of the draw being solved.
            *("v", "t", "scratch", "scales", "spare_page", "pages", "own_page"),
            *("wide_v", "wide_t", "wide_scratch"),
            *("inputs", "values", "jacobian", "reports", "weights", "parts"),
            # The individual being solved.
            *("chunks", "moving_chunks", "status", "steps", "budget", "has_saved"),
            *(
                "first_dose",
                "n_doses",
                "cycling",
                "settling",
                "calm",
                "n_levels",
                "n_pending",
                "crossing",
                "cause",
                "watching",
                "awaited",
                "propagated",
            ),
            # Where its job stands, while it waits for a step.
            *("busy", "member", "group", "instruction", "advancing", "integrating"),
            *("due", "due_edge", "wary", "approaches", "step_due", "length_at", "going_back"),
            # Its tape.
            *("tape", "position", "page", "page_size", "snapshot"),
            *("wanted", "wanted_tape", "wanted_length", "other_tape"),
        )
    ]
    + [(name, np.float64) for name in ("rtol", "atol", "least_atol", "now", "h", "unit", "change")]
    + [(name, np.float64) for name in ("last_jump", "step_share", "saved_time")]
    + [(name, np.float64) for name in ("goal", "target", "span", "end", "growth")]
    + [(name, np.float64) for name in ("per_unit", "landing", "reach", "searched")]
    + [("pause", np.float64)]  # the time at which events wait for a change of conditions
)

# An action whose `index` has become a slot or a kernel number. An input with no lane has -1.
INSTRUCTION = np.dtype([*ACTION.descr, ("lane", "<i8"), ("state", "<i8")])

# Directions that only outputs read come last, so that steps can leave their chunks out.
# `shared` is the instruction whose steady state is that of the whole group, or -1.
INDIVIDUAL = np.dtype(
    [(name, np.int64) for name in ("first", "last", "lanes", "chunks", "moving_chunks", "shared")]
)
EVENT = np.dtype([(name, np.int64) for name in EventSlots._fields])
QUANTITY = np.dtype([(name, np.int64) for name in QuantitySlots._fields])
REPORT = np.dtype([("status", np.int64), ("steps", np.int64), ("time", np.float64)])

Solver = Any  # a SOLVER record, passed by reference


def native[F: Callable](function: F) -> F:
    """Compile into the caller, with IEEE arithmetic in place of Python's exceptions."""
    return register_jitable(error_model="numpy", _nrt=False)(function)


def _pointer_to(item: types.Type) -> Any:
    @intrinsic
    def cast(typing: Any, address: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return builder.inttoptr(args[0], context.get_value_type(signature.return_type))

        return types.CPointer(item)(types.int64), generate

    return cast


doubles, integers = _pointer_to(types.float64), _pointer_to(types.int64)


def record_reader(dtype: np.dtype) -> Any:
    """``read(address, i)`` is a reference to record i of the array at `address`."""

    @intrinsic
    def read(typing: Any, address: Any, i: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            place = builder.add(args[0], builder.mul(args[1], args[1].type(dtype.itemsize)))
            return builder.inttoptr(place, context.get_value_type(signature.return_type))

        return from_dtype(dtype)(types.int64, types.int64), generate

    return read


solver_at, instruction_at = record_reader(SOLVER), record_reader(INSTRUCTION)
individual_at, report_at = record_reader(INDIVIDUAL), record_reader(REPORT)
event_at, quantity_at = record_reader(EVENT), record_reader(QUANTITY)


@intrinsic
def call_address(typing: Any, address: Any, v: Any, t: Any, s: Any, a: Any, b: Any, c: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointers = [builder.inttoptr(arg, cgutils.voidptr_t) for arg in args[1:4]]
        kind = ir.FunctionType(ir.VoidType(), [arg.type for arg in (*pointers, *args[4:])])
        builder.call(builder.inttoptr(args[0], kind.as_pointer()), [*pointers, *args[4:]])
        return context.get_dummy_value()

    return types.none(*[types.int64] * 7), generate


@intrinsic
def copy_bytes(typing: Any, target: Any, source: Any, size: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointers = [builder.inttoptr(arg, cgutils.voidptr_t) for arg in args[:2]]
        cgutils.raw_memmove(builder, *pointers, args[2], 1)
        return context.get_dummy_value()

    return types.none(*[types.int64] * 3), generate


@intrinsic
def count_up(typing: Any, address: Any) -> Any:
    """Add 1 to an integer that threads share. Gives what it was."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        word = args[0].type
        pointer = builder.inttoptr(args[0], word.as_pointer())
        return builder.atomic_rmw("add", pointer, word(1), "seq_cst")

    return types.int64(types.int64), generate


@intrinsic
def trailing_zeros(typing: Any, number: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], ir.IntType(1)(0))

    return types.int64(types.int64), generate


allocate = types.ExternalFunction("malloc", types.int64(types.int64))
release = types.ExternalFunction("free", types.void(types.int64))
