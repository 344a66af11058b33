"""What generated kernels and the runtime agree on: slots, kernel numbers and result codes.

Every quantity lives in a numbered slot. A slot has a value and, when differentiating, one tangent
per direction. Tangents are stored in chunks of `LANES` directions, so that each is a SIMD vector.
On the way back through a tape, a slot has one adjoint in their place.
"""

from enum import IntEnum
from typing import NamedTuple

LANES = 8

# Slots at fixed places. Those that follow depend on the model.
(
    NOW,
    ORIGIN,  # what NOW is counted from: 0, except just after an input's onset
    STEP,
    CLOCK,  # 1, or 0 while time is held still
    RTOL,
    ATOL,
    ERROR,  # the square of the last step's error, in tolerances
    PIVOTS,  # SOUND, GROWING or UNSTABLE
    NEXT_STOP,
    EVENT_TIME,
    RESULT,  # an output, or a norm
    AMOUNT,
    RATE,
    LAG,
    DURATION,
    FIXED_SLOTS,
) = range(16)

SOUND, GROWING, UNSTABLE = 0.0, 1.0, 2.0

# Kernels at fixed places. Outputs, assignments, routes and events follow.
(
    INITIAL,
    CONSTANTS,
    SLOPE,
    OBSERVE_SWITCHES,
    GAPS,
    TRIGGERS,
    STOPS,
    ROSENBROCK,
    ROSENBROCK_TANGENTS,
    DAMP_SLOPES,
    NORM,
    IDENTITY,
    MATRIX_TERM,
    SQUARE,
    PROPAGATE,
    VECTOR_TERM,
    UNSEEN,
    ONSETS,
    MOVE_CLOCKS,
    TIME_TO_SWITCH,
    LOOK_AT_ENDS,
    LOOK_WITHIN,
    LOOK_NOW,
    CLEARANCE,
    FIXED_KERNELS,
) = range(25)

LOOK = 4  # slots: a watched expression's value, its first two derivatives, and its tolerance
NO_REGISTER = -1

# A quantity's status slots.
(
    RUNS,  # 1 while it is being gathered
    ABOVE,  # 1 while x is above its level
    SPEED,  # of x, where it was last looked at
    JUMPED,  # the time of the latest jump
    LEAVING,  # x after that jump, until a peak takes it in
    ARRIVING,  # x on reaching the time at which a window ends or begins, before any jump there
    STATUS_SLOTS,
) = range(7)
MASK_BITS = 63  # of a set of quantities; any more share them

# What a state is to a steady state. One that only accumulates is read by outputs and nothing else.
UNREAD, NEEDED, ACCUMULATES = range(3)

# How many of exp(A t), exp(2 A t), exp(4 A t), ... a linear model may keep.
LEVELS = 24

MOST_PENDING = 1000  # events that have been triggered and wait for their time

SAME_TIME = 1e-13  # relative: 0.1 + 0.2 is the time of a sample at 0.3

NEGLIGIBLE = 1e-9  # a relative change on the way to a steady state; rounding allows little less

# An input starts now if its onset is within this share of the time.
ONSET_ROUNDING = 1e-12


def is_later(time: float, other: float) -> bool:
    """Whether by more than rounding. ``time > 0`` turns at 1e-300."""
    return time - other > SAME_TIME * abs(time) + 1e-290


class EventSlots(NamedTuple):
    """An event, for the runtime."""

    kernel: int  # works out its values; the next assigns them, and a third gives its due time
    initially: int
    persistent: int
    early: int  # whether its values are those at the time of the trigger
    timed: int  # whether its trigger reads the time
    values: int  # their first slot; the one before is for the due time
    n_values: int
    due: int  # the slot of its soonest due time; 0 for an event that does not wait
    is_due: int  # the slot of the switch that compares that with the time
    writes: int  # for an event with a priority, a bit for each state that it assigns
    feels: int  # and for each that it assigns, or reads after it is triggered


class Over(IntEnum):
    """What is taken over a window. The first two must be watched within each step."""

    PEAK = 0
    TIME_ABOVE = 1  # zero
    INTEGRAL = 2
    CHANGE = 3


class QuantitySlots(NamedTuple):
    """A quantity over windows, for the runtime."""

    over: int
    kernel: int  # gives the expression's value; for a time above, the next gives its tolerance
    running: int  # the slot of the quantity since the latest opening; a state for an integral
    status: int  # the first of its STATUS_SLOTS
    result: int  # the parameter that outputs read
    curved: int  # whether the expression is other than linear in the states


class Strategy(IntEnum):
    """What a solve keeps for a gradient."""

    VALUES = 0  # nothing
    FORWARD = 1  # every row's slopes, from tangents carried along
    ADJOINT = 2  # a tape of what would have been done to the tangents


class Status(IntEnum):
    """How a solve ended."""

    SOLVED = 0
    NOT_FINITE = 1
    STEP_TOO_SMALL = 2
    STEP_LIMIT = 3
    UNSTABLE_PIVOT = 4
    NO_STEADY_STATE = 5
    ENDLESS_EVENTS = 6
    BAD_DOSE = 7
    BAD_PARAMETER = 8
    INTERRUPTED = 9
    BAD_DELAY = 10
    DELAY_AT_REST = 11
    TOO_MANY_PENDING = 12
    RANDOM_ORDER = 13
