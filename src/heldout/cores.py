"""How many cores the running task may use, so that nested parallel work does not multiply."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_share: ContextVar[int | None] = ContextVar("cores", default=None)


def local_cores() -> int:
    """This task's share; outside a task, ``HELDOUT_CORES`` or every core that the process has."""
    if share := _share.get():
        return share
    if (stated := os.environ.get("HELDOUT_CORES", "")).isdecimal() and int(stated):
        return int(stated)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def using_cores(count: int) -> Iterator[None]:
    """Give the calling thread a share of ``count`` cores."""
    token = _share.set(max(1, count))
    try:
        yield
    finally:
        _share.reset(token)
