"""Draws laid out for statistics, as `(column, draw, chain)` with one column per scalar entry.

Estimators are written once, against an array's namespace. Values in CPU memory go through NumPy,
which has nothing to compile for each new length of run; tracers and accelerator arrays, JAX.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import scipy

from jaxmc.derivatives import detached
from jaxmc.parallel import thread_map
from jaxmc.trees import is_traced

Array: TypeAlias = Any

# Columns are handled in groups of about this many numbers: enough that threads seldom wait for
# the interpreter, and few enough to stay in cache.
_GROUP_SIZE = 2**19
# A group takes about this many copies of itself to work on, which limits the threads of large jobs.
_WORKING_COPIES = 8
_SMALL_JOB = 2**26
_SLAB = 10  # Interleaved columns that are copied together,
_TILE = 128  # for this many chains at a time.
_FEW_CHAINS = 16  # NumPy is slow along so short a last axis.


def as_columns(x: Array, batch_axes: int = 0) -> Array:
    """From `(*batch, chain, draw, *shape)`; the columns run over `(*batch, *shape)`."""
    if in_host_memory(x):
        x = np.asarray(x)
    chains, draws = x.shape[batch_axes : batch_axes + 2]
    x = x.transpose(*range(batch_axes), *range(batch_axes + 2, x.ndim), batch_axes + 1, batch_axes)
    return x.reshape(x.size // (draws * chains), draws, chains)


def from_columns(result: Array, shape: tuple[int, ...], batch_axes: int) -> Array:
    """From `(*extra, column)` to `(*batch, *extra, *entries)`, for draws of this `shape`."""
    extra, batch = result.shape[:-1], list(range(batch_axes))
    result = result.reshape((*extra, *shape[:batch_axes], *shape[batch_axes + 2 :]))
    if not (extra and batch):
        return result
    return result.__array_namespace__().moveaxis(result, [len(extra) + i for i in batch], batch)


def map_columns(statistic: Callable[[Array], Array], *leaves: Array) -> Array:
    """Apply a statistic that maps `(column, draw, chain)` to `(..., column)`, to all columns."""

    def floats(x: Array) -> Array:
        return x if x.dtype in (np.float32, np.float64) else x.astype(float)

    if not isinstance(leaves[0], np.ndarray):
        return jnp.concatenate([statistic(floats(x)) for x in leaves], axis=-1)

    def of_group(group: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            return statistic(floats(np.ascontiguousarray(group)))

    column_size = math.prod(leaves[0].shape[1:])
    width = max(1, _GROUP_SIZE // column_size)
    most = max(
        2, max(sum(x.size for x in leaves), _SMALL_JOB) // (_WORKING_COPIES * width * column_size)
    )

    def of_leaves(*leaves: np.ndarray) -> list[np.ndarray]:
        groups = [x[i : i + width] for x in leaves for i in range(0, max(len(x), 1), width)]
        return thread_map(of_group, groups, most)

    if width >= _SLAB or all(len(x) < 2 or x.strides[0] > x.itemsize for x in leaves):
        return np.concatenate(of_leaves(*leaves), axis=-1)
    slabs = [x[i : i + _SLAB] for x in leaves for i in range(0, max(len(x), 1), _SLAB)]
    return np.concatenate([part for x in slabs for part in of_leaves(_gathered(x))], axis=-1)


def _gathered(columns: np.ndarray) -> np.ndarray:
    """A contiguous copy of interleaved columns, made piece by piece so as to read memory once."""
    result, (_, draws, chains) = np.empty(columns.shape, columns.dtype), columns.shape
    across = min(chains, _TILE)
    along = max(1, _GROUP_SIZE // (4 * _SLAB * across))

    def copy(at: tuple[int, int]) -> None:
        tile = np.s_[:, at[1] : at[1] + along, at[0] : at[0] + across]
        result[tile] = columns[tile]

    thread_map(copy, list(itertools.product(range(0, chains, across), range(0, draws, along))))
    return result


def pooled(columns: Array) -> Array:
    """`(column, draw * chain)`."""
    return columns.reshape(len(columns), columns.shape[1] * columns.shape[2])


def in_order(columns: Array) -> Array:
    return columns.__array_namespace__().sort(pooled(columns), axis=1, stable=False)


def without_middle(x: Array) -> Array:
    """With an even number of draws, which lie along the second axis."""
    n = x.shape[1] // 2
    if not x.shape[1] % 2:
        return x
    return x.__array_namespace__().concatenate([x[:, :n], x[:, n + 1 :]], axis=1)


def spectrum(x: Array) -> Array:
    """Along the third axis, padded so that products of two do not wrap around."""
    is_large = isinstance(x, np.ndarray) and x.size > _GROUP_SIZE // 16
    fft = scipy.fft if is_large else x.__array_namespace__().fft  # SciPy's is slow to import.
    return fft.rfft(x, 1 << (2 * x.shape[2] - 1).bit_length(), axis=2)


def resolution(columns: np.ndarray, sd: np.ndarray) -> np.ndarray:
    """The gap between neighbouring floats, in standard deviations."""
    return np.spacing(abs(pooled(columns)[:, :9]).min(1)) / sd


def mean(columns: Array) -> Array:
    return pooled(columns).mean(1)


def standardize(columns: Array) -> tuple[Array, Array]:
    """Deviations from the mean, scaled so that their powers cannot overflow; and that scale."""
    xp, fixed = columns.__array_namespace__(), detached(pooled(columns))
    low, high = fixed.min(1), fixed.max(1)
    constant = low == high
    deviation = columns - xp.where(constant, low, mean(columns))[:, None, None]
    deviation *= 1 / xp.where(constant, 1, high - low)[:, None, None]
    return deviation, high - low


def sd(columns: Array) -> Array:
    deviation, scale = standardize(columns)
    return scale * (sum_of_squares(deviation) / (pooled(columns).shape[1] - 1)) ** 0.5


def centre_chains(x: Array) -> tuple[Array, Array]:
    """The means over the draws of `(..., draw, chain)`, and `x` less them: in place, in NumPy."""
    if not isinstance(x, np.ndarray) or x.shape[-1] > _FEW_CHAINS:
        means = x.sum(-2) / x.shape[-2]
        x -= means[..., None, :]
        return means, x
    means, rows = np.ones(x.shape[-2], x.dtype) @ x / x.shape[-2], x.swapaxes(-1, -2)
    np.subtract(rows, means[..., None], out=rows, order="C")
    return means, x


def sum_of_squares(x: Array) -> Array:
    """Over all but the first axis; row by row, which keeps float32 sums accurate."""
    if not isinstance(x, np.ndarray):
        rows = (x * x).sum(-1)
    elif x.shape[-1] > _FEW_CHAINS:
        rows = np.vecdot(x, x)
    else:
        x = x.reshape(*x.shape[:-2], x.shape[-2] * x.shape[-1])
        rows = np.vecdot(x, x)
    return rows.sum(tuple(range(1, rows.ndim)))


def in_host_memory(x: Array) -> bool:
    if not isinstance(x, jax.Array):
        return True
    return not is_traced(x) and all(device.platform == "cpu" for device in x.devices())
