"""Refuse what cannot fit, before any work is done."""

import ctypes
import math
import platform
from contextlib import suppress
from pathlib import Path

import jax

from jaxmc.trees import PyTree

_SURELY_FITS = 2**26
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def byte_count(tree: PyTree) -> int:
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def free_bytes() -> int:
    import psutil  # Small runs need not import it.

    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # Outside a container there is no file, or no number.
        free = min(free, int(_CONTAINER_LIMIT.read_bytes()) - psutil.Process().memory_info().rss)
    return int(free)


def fits(size: float) -> bool:
    return size <= _SURELY_FITS or size <= free_bytes()


def return_freed() -> None:
    """glibc keeps what compiling has freed, some hundreds of megabytes, until it is asked."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def no_room(what: str, size: float, advice: str) -> ValueError:
    return ValueError(
        f"{what} need {size / 1e9:,.1f} GB of memory, and {free_bytes() / 1e9:,.1f} GB are free. "
        f"{advice}"
    )


def require_room_for_draws(count: int, position: PyTree) -> None:
    """Methods without chains hold their draws twice while they join them."""
    if not fits(size := 2 * count * (byte_count(position) + 4)):
        raise no_room(f"{count:,} draws", size, "Ask for fewer, in several calls if need be.")
