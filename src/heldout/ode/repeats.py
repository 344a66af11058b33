"""Additional doses whose lag, bioavailability, rate or duration may differ from the first's.

The solver repeats a dose as it first read it. Where that could be wrong, each additional dose
becomes an action of its own, as if it had a row.
"""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from heldout.ode.event_plan import Action, Formulas, Script, Step
from heldout.ode.layout import SAME_TIME
from heldout.ode.system import TIME


class _Repeat(NamedTuple):
    """Dose `number` of a record at `start`. Those due together go in the order of their records."""

    time: float
    record: int
    number: int
    start: float
    dose: Step
    cells: tuple[Step, ...]  # they set what the route reads from the record's row


def write_out_repeats(scripts: Iterable[Script], formulas: Formulas) -> None:
    """Rewrite the scripts that have such doses. The others stay as they are."""
    moving, positions = {TIME, *formulas.system.states}, formulas.positions
    reads = [
        {s for e in route[1:5] if e is not None for s in e.free_symbols}
        for route in formulas.routes
    ]
    # A name in brackets that the model lacks is a cell of the dose's own row.
    own = {s for s in formulas.parameters[len(formulas.system.parameters) :] if s.name[0] == "("}
    cells = [sorted(positions[s.name] for s in read & own) for read in reads]
    shared = [{positions[s.name] for s in read - own - moving} for read in reads]
    for script in scripts if any(reads) else ():
        changing = _changing(script.actions)
        routes = {
            route: cells[route]
            for route, read in enumerate(reads)
            if read & moving or shared[route] & changing
        }
        if routes:
            script.actions = list(_written_out(script.actions, routes))


def _changing(steps: Sequence[Step]) -> set[int]:
    values = defaultdict(set)
    for step in steps:
        if step.action in (Action.SET, Action.READ):
            values[step.position].add(step)
    return {position for position, given in values.items() if len(given) > 1}


def _written_out(steps: Sequence[Step], routes: Mapping[int, Sequence[int]]) -> Iterator[Step]:
    """`routes` has the routes whose doses may differ, each with the parameters of its cells."""
    pending: list[_Repeat] = []
    latest: dict[int, Step] = {}
    now = 0.0

    def queue(last: _Repeat) -> None:
        if (number := last.number + 1) < last.dose.doses:
            time = last.start + number * last.dose.interval
            heapq.heappush(pending, last._replace(time=time, number=number))

    def give() -> Iterator[Step]:
        queue(repeat := heapq.heappop(pending))
        yield from repeat.cells
        yield repeat.dose._replace(target=0, doses=1)
        yield from (latest[cell.position] for cell in repeat.cells)

    def due_by(time: float, sign: int) -> bool:
        if not pending:
            return False
        return pending[0].time <= time + sign * SAME_TIME * max(abs(time), abs(pending[0].start))

    for record, (before, step) in enumerate(itertools.pairwise([steps[0], *steps])):
        # A dose at a row's time waits for that row's covariates.
        if step.action not in (Action.SET, Action.READ, Action.REFRESH):
            while due_by(now, 1):
                yield from give()
        if step.action == Action.SET:
            latest[step.position] = step
        elif step.action == Action.ADVANCE:
            while due_by(step.time, -1):
                yield Step(Action.ADVANCE, time=pending[0].time)
                yield from give()
            now = step.time
        elif step.action == Action.RESET:
            now = step.time
            if before.action != Action.STASH:
                pending.clear()
        elif step.action == Action.DOSE and step.position in routes and step.doses > 1:
            own = tuple(latest[cell] for cell in routes[step.position])
            queue(_Repeat(now, record, 0, now, step, own))
            step = step._replace(doses=1)
        yield step
