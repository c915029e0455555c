"""How a call is timed beside its peers. Each suite's `cases(mode)` yields `(name, measure)`,
where `measure()` gives a `Row`."""

import math
import sys
import time
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

_LEAST_SECONDS = 0.3
_SLOW = 2  # Seconds. A peer that takes longer is timed once.
_UNKNOWN = (math.nan, math.nan)


class Mode(NamedTuple):
    posteriordb: str
    is_brief: bool  # Fewer cases, seeds and configurations.


class Row(NamedTuple):
    """Each pair is of jaxmc, and of the fastest peer."""

    peer: str
    seconds: tuple[float, float]
    is_right: bool
    first_call: tuple[float, float] = _UNKNOWN
    memory: tuple[float, float] = _UNKNOWN

    @property
    def ratio(self):
        return self.seconds[1] / self.seconds[0]


def log(*words):
    print(*words, file=sys.stderr, flush=True)


def timed(function, *arguments, **options):
    began = time.perf_counter()
    result = jax.block_until_ready(function(*arguments, **options))
    return result, time.perf_counter() - began


def seconds(*functions):
    """The least time of each, taking turns so that they meet the same machine."""
    turns = []
    while len(turns) < 2 or np.sum(turns) < _LEAST_SECONDS:
        turns.append([timed(function)[1] for function in functions])
    return np.min(turns, axis=0)


def with_memory(function, *arguments, **options):
    """The result, and how far the process's resident memory rose, in bytes. It needs Linux."""

    def read(field):
        lines = Path("/proc/self/status").read_text().splitlines()
        return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(field))

    Path("/proc/self/clear_refs").write_text("5")
    before, result = read("VmRSS"), function(*arguments, **options)
    return result, read("VmHWM") - before


def race(ours, peers, is_right):
    """`peers` are calls by name. `is_right` takes our answer and the first peer's."""
    calls = [ours, *peers.values()]
    answers, first = zip(*map(timed, calls), strict=True)
    right = bool(is_right(*answers[:2]))
    del answers
    second = [with_memory(timed, call) for call in calls]
    later, memory = [t for (_, t), _ in second], [peak for _, peak in second]
    del second
    quick = [i for i, t in enumerate(later) if t < _SLOW]
    for i, t in zip(quick, seconds(*(calls[i] for i in quick)) if quick else (), strict=True):
        later[i] = min(later[i], t)
    best = 1 + int(np.argmin(later[1:]))
    pair = lambda figures: (figures[0], figures[best])  # noqa: E731
    return Row(list(peers)[best - 1], pair(later), right, pair(first), pair(memory))


def close(relative, absolute=0.0):
    """A check for `race`, of arrays or trees of them. The peer may give more than is compared."""

    def is_right(ours, theirs):
        ours, theirs = (
            np.concatenate([np.ravel(x) for x in jax.tree.leaves(own)]) for own in (ours, theirs)
        )
        return np.allclose(ours, theirs[: len(ours)], relative, absolute)

    return is_right
