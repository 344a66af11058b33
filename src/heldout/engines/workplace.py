"""Where an engine's work is run, how it survives a kill, and how the user hears of it."""

import sys
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from heldout.arrays import Array
from heldout.display import printable
from heldout.engines.checkpoint import Checkpoint

type Step = Callable[[Any], tuple[Array, ...]]
type Spread = Callable[[Step, Sequence[Any], float], Iterable[tuple[Array, ...]]]
"""An ordered map, which is told about how many operands of work each item is."""

QUIET_SECONDS = 15.0
"""The time between lines of the log. A fit that is shorter says nothing, unless asked to."""


def in_turn(function: Step, items: Sequence[Any], work: float) -> Iterable[tuple[Array, ...]]:
    return map(function, items)


class Workplace:
    """Nothing here changes a result. ``progress`` None logs a fit once it has proved long."""

    def __init__(
        self,
        name: str = "",
        spread: Spread = in_turn,
        checkpoints: Path | None = None,
        progress: bool | None = False,
    ) -> None:
        self._name, self._spread, self._progress = name, spread, progress
        self._checkpoint = Checkpoint(checkpoints)
        self._began = time.monotonic()
        self._spoke = -np.inf if progress else self._began
        self.stage("", 0)

    def each(self, function: Step, items: Sequence[Any], work: float) -> tuple[Array, ...]:
        """The arrays that ``function`` gives for every item, stacked.

        Both may be sent to another process. An engine must call this from one thread, in an order
        that depends only on its seed.
        """

        def compute() -> tuple[Array, ...]:
            results = self._spread(function, items, work)
            return tuple(np.array(part) for part in zip(*results, strict=True))

        return self._checkpoint.step(compute)

    def stage(self, words: str, total: int, after: int = 0) -> None:
        """Begin ``total`` like pieces of work, to be followed by at least ``after`` more."""
        self._stage, self._to_do, self._after = words, total, after
        # The pace is timed from the end of the first piece, which may include compiling.
        self._timed, self._timed_from = 0, np.nan

    def advanced(self, count: int) -> None:
        now = time.monotonic()
        self._to_do -= count
        if self._checkpoint.replaying:  # which takes no time, and so says nothing of the pace
            return
        if np.isnan(self._timed_from):
            self._timed_from = now
        else:
            self._timed += count
        if self._progress is False or now - self._spoke < QUIET_SECONDS:
            return
        self._spoke = now
        to_do = max(self._to_do, 0) + self._after  # a stage may overrun its plan
        left = (now - self._timed_from) / self._timed * to_do if self._timed else 0
        line = f'Fitting "{self._name}": {self._stage}, {_clock(now - self._began)} so far'
        line += f", about {_clock(left)} left." if left >= 1 else "."
        print(printable(line), file=sys.stderr, flush=True)


def _clock(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
