"""Independent pieces of work: seeds for them, threads or an executor to run them, progress."""

import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from queue import Empty, SimpleQueue
from typing import Any

import cloudpickle
from rich.console import Console
from rich.markup import escape
from rich.progress import track
from threadpoolctl import ThreadpoolController

from heldout.cores import local_cores, using_cores
from heldout.display import printable
from heldout.engines import workplace
from heldout.errors import DataError, HeldoutError
from heldout.interrupts import POLL_SECONDS, STOP, awaited, check, interruptible
from heldout.model.reach import digest
from heldout.workers import Caller, perform, spare_local_workers

MOST_TASKS = 256
"""More items than this are sent to an executor in batches."""
_MOST_THREADS = 64


@dataclass(frozen=True)
class Failure:
    """In place of a task's result: what it raised, or why its worker gave no answer."""

    error: Exception


def subseed(*parts: Any) -> int:
    """A seed that depends on what a task is, and not on which other tasks there are."""
    return int(digest(*map(str, parts))[:15], 16)


_libraries = cache(ThreadpoolController)
_limiting = threading.Lock()
_limits: list[Any] = []


@contextmanager
def single_threaded_blas() -> Iterator[None]:
    """Tasks already fill the cores, and threaded sums would round differently on other machines."""
    # The limit is the whole process's: the first thread in sets it and the last one out lifts it.
    with _limiting:
        _limits.append(_limits[0] if _limits else _libraries().limit(limits=1, user_api="blas"))
    try:
        yield
    finally:
        with _limiting:
            limit = _limits.pop()
            if not _limits:
                limit.restore_original_limits()


def _with_cores[T, R](count: int, function: Callable[[T], R], item: T) -> R:
    with interruptible(), using_cores(count), single_threaded_blas():
        return function(item)


def in_threads[T, R](
    function: Callable[[T], R], items: Iterable[T], most: int = _MOST_THREADS
) -> Iterator[R]:
    """An ordered map over the local cores that takes items only as fast as it finishes them."""
    cores = local_cores()
    workers = min(cores, most, len(items) if isinstance(items, Sequence) else most)
    if workers <= 1:
        yield from (_with_cores(cores, function, item) for item in items)
        return
    running: deque[Future[R]] = deque()
    pool, ended = ThreadPoolExecutor(workers), threading.Event()

    def unless_ended(item: T) -> Any:
        # A thread may take an item just too late to be cancelled, and after STOP is cleared.
        return None if ended.is_set() else function(item)

    # Callers limit the threads where tasks are large, and then few should wait in memory.
    queued = workers * (1 if most < _MOST_THREADS else 8)
    with single_threaded_blas():
        try:
            for item in items:
                running.append(pool.submit(_with_cores, cores // workers, unless_ended, item))
                if len(running) > queued:
                    yield awaited(running.popleft())
            while running:
                yield awaited(running.popleft())
        finally:
            ended.set()
            # An interrupted thread stops by itself, but may first have to return from LLVM.
            pool.shutdown(wait=not STOP[0], cancel_futures=True)


def check_executor(executor: Any) -> None:
    if executor is not None and (isinstance(executor, type) or not hasattr(executor, "submit")):
        raise DataError(
            f"executor is {executor!r}, which takes no tasks.\n"
            "Give a concurrent.futures.Executor, or a Dask client: distributed.Client(cluster)."
        )


def run[T, R](function: Callable[[T], R], items: Sequence[T], executor: Any) -> Generator[R]:
    """An ordered map on an executor or a Dask client, or else on local threads."""
    if executor is None:
        yield from in_threads(function, items)
        return
    early: dict[int, Any] = {}
    wanted = 0
    for index, result in as_finished(function, items, executor):
        if isinstance(result, Failure):
            raise result.error
        early[index] = result
        while wanted in early:
            yield early.pop(wanted)
            wanted += 1


def as_finished[T, R](
    function: Callable[[T], R], items: Sequence[T], executor: Any, cores_each: int = 1
) -> Iterator[tuple[int, R | Failure]]:
    """Each item's position with its result. One task's failure does not stop the others."""
    check_executor(executor)
    if executor is None:
        most = max(1, local_cores() // cores_each)
        yield from enumerate(in_threads(partial(_attempt, function), items, most))
        return
    if not items:
        return
    size = -(-len(items) // MOST_TASKS)
    payload: Any = _packed(partial(_each, function))
    options = {}
    if hasattr(executor, "scheduler_info"):
        spare_local_workers(executor)
        # As a Dask task's result it is sent once, and made again if the worker that has it dies.
        options = {"pure": False}
        payload = executor.submit(bytes, payload, **options)
    finished: SimpleQueue[int] = SimpleQueue()
    caller, futures, batches = Caller(), {}, range(0, len(items), size)
    try:
        for first in batches:
            batch = _packed(items[first : first + size])
            try:
                futures[first] = executor.submit(perform, caller, payload, batch, **options)
            except RuntimeError as error:  # a pool that has lost a worker takes nothing more
                futures[first] = Future()
                futures[first].set_exception(error)
            futures[first].add_done_callback(lambda _, first=first: finished.put(first))
        for _ in batches:
            first = _next(finished)
            try:
                results = cloudpickle.loads(futures.pop(first).result())
            except Exception as error:
                results = [_lost(error)] * len(items[first : first + size])
            yield from enumerate(results, first)
    finally:
        if futures:
            caller.abandon(list(futures.values()))


@interruptible()
def _next(finished: SimpleQueue[int]) -> int:
    while True:
        with suppress(Empty):
            return finished.get(timeout=POLL_SECONDS)
        check()


def _attempt[T, R](function: Callable[[T], R], item: T) -> R | Failure:
    try:
        with interruptible():
            return function(item)
    except Exception as error:
        return Failure(error)


def _lost(cause: Exception) -> Failure:
    error = HeldoutError(
        f"A worker gave no result: {type(cause).__name__}: {cause}\n"
        "See that the workers have enough memory, and the same packages and modules as here."
    )
    error.__cause__ = cause
    return Failure(error)


def _packed(value: Any) -> bytes:
    try:
        return cloudpickle.dumps(value)
    except Exception as error:
        raise DataError(
            f"A task cannot be sent to the executor: {error}.\nKeep open files, connections and "
            "locks out of what the mechanisms refer to, or run without executor=."
        ) from error


def _each[T, R](function: Callable[[T], R], batch: Sequence[T]) -> list[R | Failure]:
    results = [_with_cores(1, partial(_attempt, function), item) for item in batch]
    for result in results:
        if isinstance(result, Failure) and not isinstance(result.error, HeldoutError):
            trace = "".join(traceback.format_exception(result.error))
            result.error.add_note(f"On a worker:\n{trace}")
    return results


def shown[T](
    items: Generator[T], total: int, description: str, progress: bool | None
) -> Iterator[T]:
    """The items, with a progress bar in a terminal or notebook, and elsewhere a log if slow."""
    watched = sys.stderr.isatty() or "ipykernel" in sys.modules
    # A notebook keeps the last traceback, and with it a generator whose tasks would run on.
    with closing(items):
        if progress is False or not total:
            yield from items
        elif progress or watched:
            console = Console(stderr=True)
            yield from track(items, escape(description), total, console=console, transient=True)
        else:
            spoke = time.monotonic()
            for done, item in enumerate(items, 1):
                if (now := time.monotonic()) - spoke >= workplace.QUIET_SECONDS:
                    line, spoke = f"{description}, {done:,} of {total:,} done.", now
                    print(printable(line), file=sys.stderr, flush=True)
                yield item
