"""Draws laid out for statistics, as `(column, draw, chain)` with one column per scalar entry.

Estimators are written once, against an array's namespace. Values in CPU memory go through NumPy,
which has nothing to compile for each new length of run; tracers and accelerator arrays, JAX.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import numpy as np

from jaxmc.parallel import thread_map
from jaxmc.trees import is_traced

Array: TypeAlias = Any

# Columns are handled in groups of about this many numbers, which stay in cache.
_GROUP_SIZE = 2**18


def as_columns(x: Array, batch_axes: int = 0) -> Array:
    """From `(*batch, chain, draw, *shape)`; the columns run over `(*batch, *shape)`."""
    if not is_traced(x) and all(device.platform == "cpu" for device in _devices(x)):
        x = np.asarray(x)
    chains, draws = x.shape[batch_axes : batch_axes + 2]
    x = x.__array_namespace__().moveaxis(x, (batch_axes + 1, batch_axes), (-2, -1))
    return x.reshape(x.size // (draws * chains), draws, chains)


def map_columns(statistic: Callable[[Array], Array], columns: Array) -> Array:
    """Apply a statistic that maps `(column, draw, chain)` to `(..., column)`."""
    dtype = columns.dtype if columns.dtype in (np.float32, np.float64) else float
    if not isinstance(columns, np.ndarray):
        return statistic(columns.astype(dtype))
    width = max(1, _GROUP_SIZE // (columns.shape[1] * columns.shape[2]))

    def of_group(start: int) -> np.ndarray:
        with np.errstate(all="ignore"):
            return statistic(np.ascontiguousarray(columns[start : start + width], dtype))

    return np.concatenate(thread_map(of_group, range(0, max(len(columns), 1), width)), axis=-1)


def pooled(columns: Array) -> Array:
    """`(column, draw * chain)`."""
    return columns.reshape(len(columns), columns.shape[1] * columns.shape[2])


def mean(columns: Array) -> Array:
    # Summing offsets from one draw keeps the digits of a narrow posterior far from zero.
    xp, x = columns.__array_namespace__(), pooled(columns)
    origin = xp.where(xp.isfinite(x[:, 0]), x[:, 0], 0)
    return origin + (x - origin[:, None]).mean(1)


def standardize(columns: Array) -> tuple[Array, Array]:
    """Deviations from the mean, scaled so that their powers cannot overflow; and that scale."""
    xp = columns.__array_namespace__()
    deviation = columns - mean(columns)[:, None, None]
    scale = xp.maximum(pooled(deviation).max(1), -pooled(deviation).min(1))
    deviation /= xp.where(scale == 0, 1, scale)[:, None, None]
    return deviation, scale


def sd(columns: Array) -> Array:
    deviation, scale = standardize(columns)
    x = pooled(deviation)
    return scale * ((x * x).sum(1) / (x.shape[1] - 1)) ** 0.5


def _devices(x: Array) -> set[jax.Device]:
    return x.devices() if isinstance(x, jax.Array) else set()
