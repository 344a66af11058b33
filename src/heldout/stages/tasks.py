"""Independent pieces of work: seeds for them, threads or an executor to run them, progress."""

import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from typing import Any

import cloudpickle
from rich.console import Console
from rich.markup import escape
from rich.progress import track
from threadpoolctl import ThreadpoolController

from heldout.model.fingerprint import digest


def subseed(*parts: Any) -> int:
    """A seed that depends on what a task is, and not on which other tasks there are."""
    return int(digest(*map(str, parts))[:15], 16)


def local_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def wants_progress(progress: bool | None) -> bool:
    return sys.stderr.isatty() or "ipykernel" in sys.modules if progress is None else progress


@lru_cache(maxsize=1)
def _libraries() -> ThreadpoolController:
    return ThreadpoolController()


def single_threaded_blas() -> Any:
    """Tasks already fill the cores, and threaded sums would round differently on other machines."""
    return _libraries().limit(limits=1, user_api="blas")


def in_threads[T, R](function: Callable[[T], R], items: Iterable[T], most: int = 64) -> Iterator[R]:
    """An ordered map over the local cores that takes items only as fast as it finishes them."""
    workers = min(local_cores(), most)
    running: deque[Future[R]] = deque()
    with single_threaded_blas(), ThreadPoolExecutor(workers) as pool:
        try:
            for item in items:
                running.append(pool.submit(function, item))
                if len(running) > workers * (1 if most < 64 else 8):
                    yield running.popleft().result()
            while running:
                yield running.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)


def run[T, R](function: Callable[[T], R], items: Sequence[T], executor: Any) -> Iterator[R]:
    """An ordered map on ``executor`` (anything with ``submit``), or else on local threads."""
    if executor is None:
        yield from in_threads(function, items)
        return
    payload = cloudpickle.dumps(function)
    futures = [executor.submit(_remote, payload, cloudpickle.dumps(item)) for item in items]
    for future in futures:
        yield cloudpickle.loads(future.result())


@lru_cache(maxsize=4)
def _unpacked(payload: bytes) -> Any:
    """A worker keeps the function, and so whatever it has compiled, between tasks."""
    return cloudpickle.loads(payload)


def _remote(payload: bytes, item: bytes) -> bytes:
    with single_threaded_blas():
        return cloudpickle.dumps(_unpacked(payload)(cloudpickle.loads(item)))


def shown[T](items: Iterable[T], total: int, description: str, progress: bool) -> Iterable[T]:
    if not progress or not total:
        return items
    return track(items, escape(description), total, console=Console(stderr=True), transient=True)
