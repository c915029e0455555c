"""Independent pieces of work on every core. XLA and NumPy release the interpreter's lock."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from threading import Semaphore
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_SIDE_JOBS = 3


def core_count() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def thread_map(
    function: Callable[[Item], Result], items: Sequence[Item], most: int | None = None
) -> list[Result]:
    """`[function(item) for item in items]`, spread over the cores, at `most` so many at once."""
    if min(len(items), core_count()) == 1:
        return [function(item) for item in items]
    turns = Semaphore(most or len(items))

    def in_turn(item: Item) -> Result:
        with turns:
            return function(item)

    return list(_pool(os.getpid(), core_count(), "jaxmc").map(in_turn, items))


def start(job: Callable[[], Result]) -> Future[Result]:
    """Beside the caller, and apart from the threads of `thread_map`."""
    return _pool(os.getpid(), _SIDE_JOBS, "jaxmc-aside").submit(job)


@cache
def _pool(process: int, size: int, name: str) -> ThreadPoolExecutor:
    """One pool per process, since a forked child inherits none of its threads."""
    return ThreadPoolExecutor(size, thread_name_prefix=name)
