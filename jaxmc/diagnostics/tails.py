"""Where the draws of a `(column, draw, chain)` array are densest, and how heavy their tails are."""

import math

import jax
import numpy as np

from jaxmc.derivatives import detached
from jaxmc.diagnostics import pareto
from jaxmc.diagnostics.columns import Array, in_order
from jaxmc.diagnostics.estimators import tail_ess

_LEAST_EFFICIENCY = 0.01  # Slower chains get no longer a tail, which bounds its length for `jit`.


def narrowest_interval(columns: Array, mass: float) -> Array:
    xp, ordered = columns.__array_namespace__(), in_order(columns)
    size = ordered.shape[1]
    span = min(math.floor(mass * size), size - 1)
    start = (ordered[:, span:] - ordered[:, : size - span]).argmin(1)
    return xp.take_along_axis(ordered, xp.stack([start, start + span], 1), 1).T


def kurtosis(rows: np.ndarray) -> np.ndarray:
    """Along the last axis."""
    with np.errstate(all="ignore"):
        squares = (rows - rows.mean(-1, keepdims=True, dtype=float)) ** 2
        return (squares**2).mean(-1) / squares.mean(-1) ** 2


def hill_shape(columns: np.ndarray) -> np.ndarray:
    """Hill's (1975) Pareto k of the farthest hundredth from the median."""
    rows = columns.reshape(len(columns), -1)
    count = max(rows.shape[1] // 100, 1) + 1
    far = np.partition(abs(rows - np.median(rows, 1, keepdims=True)), -count, 1)[:, -count:]
    with np.errstate(all="ignore"):
        return np.log(far[:, 1:] / far[:, :1]).mean(1)


def tail_shape(columns: Array, sides: tuple[int, ...]) -> Array:
    """The largest Pareto k among the upper (1) and lower (-1) tails (Vehtari et al. 2024)."""
    xp, ordered = columns.__array_namespace__(), in_order(columns)
    size, ess = ordered.shape[1], tail_ess(detached(columns), None, detached(ordered))
    longest = min(size // 5, math.floor(3 * math.sqrt(size / _LEAST_EFFICIENCY)))
    counts = xp.fmin(xp.floor(3 * size / ess**0.5), longest).astype(int)

    def of_row(row: Array, count: Array) -> Array:
        top = row[: (count if xp is np else longest) + 1]
        places, excess = xp.arange(len(top) - 1), top[:-1] - top[count]
        # Ties at the foot of a tail show that it is discrete.
        fits = excess[count - (count + 2) // 4] > excess[count - 1]
        excess = xp.where(fits, excess / xp.where(fits, detached(excess[0]), 1), count - places)
        shape = pareto.fit(xp.where(places < count, excess, 0), count)[0]
        return xp.where(fits, shape, -math.inf)

    def of_side(side: int) -> Array:
        rows = side * ordered[:, ::-side][:, : longest + 1]
        return (
            np.array(list(map(of_row, rows, counts)))
            if xp is np
            else jax.vmap(of_row)(rows, counts)
        )

    shape = xp.stack([of_side(side) for side in sides]).max(0)
    return xp.where(shape == -math.inf, math.nan, shape)
