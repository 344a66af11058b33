"""A plan with its tolerances, ready to solve for any inputs. NumPy in, NumPy out."""

import ctypes
import hashlib
import math
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from heldout.cores import local_cores
from heldout.errors import DataError, SolveError
from heldout.interrupts import interruptible
from heldout.ode.event_plan import EventPlan
from heldout.ode.layout import LANES, MOST_PENDING, Status, Strategy
from heldout.ode.linking import FEWEST_JOBS_ABREAST, SOLVES_WORTH_COMPILING, Linked, Template
from heldout.ode.runtime.driver import COUNTERS, DONE, entry
from heldout.ode.runtime.memory import REPORT
from heldout.ode.threads import run_together

RTOL, ATOL, MAX_STEPS = 1e-6, 1e-9, 100_000
TIGHTEST_RTOL = 1e-13
_SMALLEST_SCALE = 1e-24  # a molecule, in moles

_CAUSES = {
    Status.NOT_FINITE: (
        "a state or its rate of change is not finite",
        "Look for a blow-up, a division by zero, or a root or logarithm of a negative number.",
    ),
    Status.STEP_TOO_SMALL: (
        "the step shrank to nothing, as it does where a solution blows up",
        "Check the parameters, and the model for a singularity.",
    ),
    Status.STEP_LIMIT: (
        "it reached the step limit",
        "Look for a condition that switches back and forth without end, or raise max_steps.",
    ),
    Status.UNSTABLE_PIVOT: (
        "a pivot stayed unstable however short the step",
        "Check the parameters for a rate that is far too large.",
    ),
    Status.NO_STEADY_STATE: (
        "no steady state was reached",
        "Check that every state an output depends on is cleared and does not oscillate.",
    ),
    Status.ENDLESS_EVENTS: (
        "events trigger each other without end",
        "Change the events so that they do not undo each other.",
    ),
    Status.BAD_DOSE: (
        "a dose's lag, bioavailability, rate or duration is impossible",
        "Keep lags and bioavailabilities at 0 or more, and rates and durations above 0.",
    ),
    Status.BAD_PARAMETER: ("a parameter is NaN", "Give every parameter a number."),
    Status.BAD_DELAY: ("an event's delay is negative or NaN", "Keep delays at 0 or more."),
    Status.DELAY_AT_REST: (
        "an event with a delay was triggered on the way to a steady state",
        "Simulate the run-in itself, with start= and earlier doses.",
    ),
    Status.TOO_MANY_PENDING: (
        f"over {MOST_PENDING:,} triggered events were waiting for their delays",
        "Shorten the delay, or trigger the event less often.",
    ),
    Status.RANDOM_ORDER: (
        "events of equal priority affect each other, and SBML asks for a random order",
        "Give them different priorities.",
    ),
}
_WORTH_A_THREAD = 5e-4  # seconds; waking one and waiting for it takes a fifth of that
_WORTH_LISTENING = 0.02  # seconds; listening for Ctrl-C costs as much as a small solve

# What a gradient costs, in plain solves taken one at a time: for each eight tangents, and by the
# adjoint. In steps, tangents cost more and shorten the steps, and only the adjoint can go abreast.
_COSTS_IF_LINEAR, _COSTS_IN_STEPS, _COSTS_ABREAST = (1.1, 3.5), (2.0, 2.8), (2.0, 1.5)

# Doubles of tape that a solve keeps over all its draws. An allocator reuses a block of the least
# size. The most for each state or individual holds some thousands of steps in each of four draws.
_LEAST_TAPE, _TAPE_EACH, _MOST_TAPE = 3_900_000, 64_000, 32_000_000


def _address(array: np.ndarray | None) -> int:
    if array is None or not array.size:
        return 0
    if array.flags.writeable:  # a third of the time that `ctypes.data` takes
        return ctypes.addressof(ctypes.c_char.from_buffer(array))
    return array.ctypes.data


@cache
def _entry() -> Any:
    return entry().ctypes


def _work(template: Template, draws: int, arrays: tuple[Any, ...]) -> None:
    """One thread's part of a call."""
    workspace = np.empty(template.workspace)
    shared, x, record, weights, results, reports = map(_address, arrays)
    size = arrays[2].size // max(draws, 1)
    _entry()(
        template.address,
        _address(workspace),
        shared,
        draws,
        x,
        record,
        size,
        weights,
        results,
        reports,
    )


class Solution(NamedTuple):
    """Leading axes are those of the inputs. A failed individual has NaN in all its rows."""

    values: np.ndarray  # (..., row)
    record: np.ndarray  # the slopes, or the adjoint's tapes
    solves: np.ndarray  # (..., distinct individual): status, steps, and the time reached
    solved_as: np.ndarray  # (individual,): its place in `solves`
    labels: list[str]

    @property
    def slopes(self) -> np.ndarray:
        """(..., row, lane), by the inputs in `ODEProblem.lane_inputs`."""
        return self.record

    @property
    def reports(self) -> np.ndarray:
        """(..., individual): status, steps, and the time reached."""
        return self.solves[..., self.solved_as]

    @property
    def steps(self) -> np.ndarray:
        """(..., distinct individual). Those that several share count once."""
        return self.solves["steps"]

    def raise_failure(self, batch: Sequence[str] = ()) -> None:
        """Raise `SolveError` for the first individual that failed. `batch` labels a first axis."""
        if np.count_nonzero(self.solves["status"]):
            failed = np.argwhere(self.reports["status"])
            report = self.reports[tuple(failed[0])]
            cause, remedy = _CAUSES[Status(report["status"])]
            others = f" {len(failed) - 1} more failed too." if len(failed) > 1 else ""
            who = self.labels[failed[0][-1]] + (f", as {batch[failed[0][0]]}," if batch else "")
            raise SolveError(
                f"The solve for {who} failed at time {report['time']:.6g}: "
                f"{cause}.{others}\n{remedy}"
            )


class NativeGradient(NamedTuple):
    """What a call of `entry` needs for so many `vectors` of inputs. Sizes count words."""

    vectors: int
    function: int
    template: int
    workspace: int
    shared: int
    adjoint_tape: int
    """For each vector; 0 if the gradient comes from slopes."""
    most_threads: int
    run_together: Callable[[Callable[[], None], int], None]


class ODEProblem:
    """Each step's error is kept below ``atol + rtol * |state|``, for the tangents too.

    Without `atol` it is `ATOL`, and `scaled`: for a state that has stayed below 1 it is multiplied
    by that state's peak, so that a model in molar units is solved as well as one in nanomolar.
    """

    def __init__(
        self,
        plan: EventPlan,
        rtol: float = RTOL,
        atol: float | None = None,
        max_steps: int = MAX_STEPS,
        scaled: bool = False,
    ) -> None:
        atol, self.scaled = (ATOL, True) if atol is None else (atol, scaled)
        if not (TIGHTEST_RTOL <= rtol < 1 and 0 < atol < math.inf and 1 <= max_steps < 1e15):
            raise DataError(
                f"The solver cannot work with rtol={rtol}, atol={atol}, max_steps={max_steps}.\n"
                f"Use rtol from {TIGHTEST_RTOL} to below 1, and positive atol and max_steps."
            )
        self.plan = plan
        self.rtol, self.atol, self.max_steps = float(rtol), float(atol), int(max_steps)
        least = atol * _SMALLEST_SCALE if self.scaled else atol
        # In 1 / share equal steps, a mode that decays at any rate is followed to about rtol.
        share = rtol ** (1 / 7)
        self.linked = Linked(
            plan, rtol=rtol, atol=atol, least_atol=least, max_steps=max_steps, step_share=share
        )
        wanted = _TAPE_EACH * max(self.linked.n_states, len(self.linked.individuals))
        self.tape_budget = min(max(wanted, _LEAST_TAPE), _MOST_TAPE)
        self._seconds_each: dict[tuple[Strategy, bool], float] = {}  # a draw, in the last call

    def _settings(self) -> tuple[float, float, int, bool]:
        return self.rtol, self.atol, self.max_steps, self.scaled

    def __reduce__(self) -> tuple[Any, ...]:
        return ODEProblem, (self.plan, *self._settings())  # addresses mean nothing elsewhere

    @cached_property
    def fingerprint(self) -> str:
        """Covers the model, outputs, events and tolerances, and not the solver or the machine."""
        return hashlib.sha256(repr((self.plan.digest, *self._settings())).encode()).hexdigest()

    @property
    def lane_inputs(self) -> np.ndarray:
        """(row, lane): the input that each slope is by. Spare lanes repeat one, with slope 0."""
        return self.linked.lane_inputs

    @property
    def slopes_shape(self) -> tuple[int, int]:
        return self.plan.n_rows, self.linked.width

    @cached_property
    def _costs(self) -> dict[Strategy, float]:
        linked, chunks = self.linked, self.linked.individuals["moving_chunks"]
        each, adjoint = _COSTS_IF_LINEAR if linked.is_linear else _COSTS_IN_STEPS
        if linked.can_step_abreast and linked.n_groups >= FEWEST_JOBS_ABREAST:
            each, adjoint = _COSTS_ABREAST
        forward = 1 + each * float(chunks.sum()) / max(len(chunks), 1)
        return {Strategy.FORWARD: forward, Strategy.ADJOINT: adjoint}

    @cached_property
    def strategy(self) -> Strategy:
        """The cheaper way to a gradient, by the model, its individuals and their inputs."""
        return min(self._costs, key=self._costs.__getitem__)

    @property
    def uses_adjoint(self) -> bool:
        return self.strategy == Strategy.ADJOINT

    @property
    def gradient_cost(self) -> float:
        """About how many plain solves a value and gradient take. No timing enters it."""
        return self._costs[self.strategy]

    def tightened(self, factor: float, absolute: float = 1.0) -> "ODEProblem":
        """Both tolerances times `factor`, within double precision, and `atol` times `absolute`."""
        rtol = max(self.rtol * factor, TIGHTEST_RTOL)
        # A fifth-order method needs this many more steps, and should not fail for want of them.
        steps = math.ceil(self.max_steps * max(1, (self.rtol / rtol) ** 0.2))
        return ODEProblem(self.plan, rtol, self.atol * factor * absolute, steps, self.scaled)

    def loosened(self, rtol: float, atol: float, max_steps: float = math.inf) -> "ODEProblem":
        """A quicker problem: no tolerance is tighter, and the step limit is no higher.

        A looser ``atol`` is `scaled`, whether or not this one is.
        """
        tolerances = max(rtol, self.rtol), max(atol, self.atol)
        steps = int(min(max_steps, self.max_steps))
        return ODEProblem(self.plan, *tolerances, steps, self.scaled or atol > self.atol)

    def native_gradient(self, slopes: bool, size: int) -> NativeGradient:
        """For native code that takes many gradients, one at a time; with ``slopes``, forwards.

        Each call has ``size`` inputs: one vector of them, or one for each virtual patient.
        """
        strategy, linked = Strategy.FORWARD if slopes else self.strategy, self.linked
        vectors = size // self.plan.n_inputs
        jobs = vectors * linked.n_groups
        several = jobs >= FEWEST_JOBS_ABREAST
        abreast = several and linked.goes_abreast(strategy, SOLVES_WORTH_COMPILING)
        template = linked.template(strategy, abreast)
        return NativeGradient(
            vectors,
            entry().address,
            template.address,
            template.workspace,
            COUNTERS + vectors * len(linked.individuals) * template.width,
            max(self.tape_budget // vectors, 1) if strategy == Strategy.ADJOINT else 0,
            -(-jobs // LANES) if abreast else jobs,
            run_together,
        )

    def solve(
        self, inputs: ArrayLike = (), gradient: bool = False, threads: int | None = None
    ) -> Solution:
        """Solve every individual for each vector of `inputs`, on all cores if that pays.

        With `gradient` the solution has every row's slopes. After an interrupt it raises
        `KeyboardInterrupt`, and so never returns part of a batch.
        """
        return self.solve_for(Strategy.FORWARD if gradient else Strategy.VALUES, inputs, threads)

    def solve_for(
        self, strategy: Strategy, inputs: ArrayLike, threads: int | None = None
    ) -> Solution:
        """As `solve`, with the record that `pull_back` needs under that strategy."""
        x = self._checked(inputs)
        batch, linked = x.shape[:-1], self.linked
        values = np.empty((*batch, self.plan.n_rows))
        values.fill(np.nan)
        if strategy == Strategy.ADJOINT:
            record = np.empty((*batch, self.tape_budget // max(math.prod(batch), 1)))
        else:
            record = np.zeros((*values.shape, linked.template(strategy).width))
        reports = np.empty((*batch, len(linked.individuals)), REPORT)
        self._call(strategy, x, record, None, values, reports, threads)
        return Solution(values, record, reports, linked.solved_as, self.plan.labels)

    def pull_back(
        self,
        strategy: Strategy,
        inputs: ArrayLike,
        record: np.ndarray,
        weights: ArrayLike,
        threads: int | None = None,
    ) -> np.ndarray:
        """(..., input): the gradient of the sum of the values, each times its weight.

        `record` is from `solve_for` at the same inputs. A row of weight 0 never counts.
        """
        x, weights = self._checked(inputs), np.asarray(weights, np.float64, order="C")
        record, rows = np.asarray(record, np.float64, order="C"), (*x.shape[:-1], self.plan.n_rows)
        leading = x.shape[:-1] if strategy == Strategy.ADJOINT else rows
        last = record.shape[-1] if strategy == Strategy.ADJOINT else self.linked.width
        if weights.shape != rows or record.shape != (*leading, last):
            raise ValueError(f"Expected weights and a record for values of shape {rows}.")
        if not weights.size:
            return np.zeros(x.shape)
        gradient = np.empty(x.shape)
        self._call(strategy, x, record, weights, gradient, None, threads)
        return gradient

    def _checked(self, inputs: ArrayLike) -> np.ndarray:
        x, count = np.asarray(inputs, np.float64, order="C"), self.plan.n_inputs
        if x.shape[-1:] != (count,):
            raise ValueError(f"Expected {count} inputs on the last axis, got {x.shape}.")
        return x

    def _call(
        self,
        strategy: Strategy,
        x: np.ndarray,
        record: np.ndarray,
        weights: np.ndarray | None,
        results: np.ndarray,
        reports: np.ndarray | None,
        threads: int | None,
    ) -> None:
        """Run the native solver. How long it last took decides on threads, never on results."""
        linked, draws, backward = self.linked, math.prod(x.shape[:-1]), weights is not None
        jobs, abreast = draws * linked.n_groups, linked.goes_abreast(strategy, draws)
        template = linked.template(strategy, abreast)
        parts = draws * len(linked.individuals) * template.width if backward else 0
        shared = np.zeros(COUNTERS + parts, np.int64)
        arrays = shared, x, record, weights, results, reports
        work = partial(_work, template, draws, arrays)
        expected = self._seconds_each.get((strategy, backward), math.inf) * draws
        began = time.perf_counter()
        if expected > _WORTH_A_THREAD:
            threads = min(threads or local_cores(), -(-jobs // LANES) if abreast else jobs)
            with interruptible() if expected > _WORTH_LISTENING else nullcontext():
                run_together(work, threads)
        else:
            threads = 1
            work()
        if shared.item(DONE) < jobs:
            raise KeyboardInterrupt
        if draws:
            self._seconds_each[strategy, backward] = (time.perf_counter() - began) * threads / draws

    def jacobian(self, inputs: ArrayLike) -> np.ndarray:
        """(row, input): the derivatives at one vector of inputs."""
        slopes = self.solve(inputs, gradient=True).slopes
        dense = np.zeros((self.plan.n_rows, self.plan.n_inputs))
        np.add.at(dense, (np.arange(len(dense))[:, None], self.lane_inputs), slopes)
        return dense
