"""Ranks and order statistics of columns: exact in value, with the derivatives of smoothed ones.

An exact rank has no slope between one crossing of two draws and the next, though ranks do move.
"""

import math
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy

from jaxmc.derivatives import detached, moving_as
from jaxmc.diagnostics import weighted
from jaxmc.diagnostics.columns import Array, pooled
from jaxmc.diagnostics.scores import Scores
from jaxmc.trees import is_traced

_LEVEL_WINDOW = 0.2  # Of the distance from a quantile's level to 0 or 1.


def normal_scores(columns: Array, scores: Scores | None) -> tuple[Array, Array]:
    """The normal quantile of each draw's rank, with ties averaged; and each column in order."""
    xp, x = columns.__array_namespace__(), pooled(columns)
    order = xp.argsort(detached(x), axis=1, stable=False)
    ordered, size = xp.take_along_axis(x, order, 1), x.shape[1]
    first, last = _ties(detached(ordered))
    if xp is np:
        z = np.empty_like(x)
        np.put_along_axis(z, order, _score_table(size, x.dtype)[first + last], 1)
        return z.reshape(columns.shape), ordered
    z = _score(first + last, size, x.dtype)
    change = _smooth_change(ordered, (first + last) // 2)
    if scores is not None:
        weights = scores.of_draws.ravel()
        below = _running_sum((weights - weights.mean())[order]) / size
        share = (jnp.take_along_axis(below, first, 1) + jnp.take_along_axis(below, last + 1, 1)) / 2
        change += share / jax.scipy.stats.norm.pdf(z)
    z = jnp.put_along_axis(jnp.zeros_like(z), order, moving_as(z, change), 1, inplace=False)
    return z.reshape(columns.shape), ordered


def folded(columns: Array, ordered: Array, scores: Scores | None) -> Array:
    """Distances from the median."""
    size = ordered.shape[1]
    median = (ordered[:, (size - 1) // 2] + ordered[:, size // 2]) / 2
    if is_traced(columns):
        median = moving_as(median, smooth_quantile(columns, 0.5, scores))
    return abs(columns - median[:, None, None])


def above_quantile(columns: Array, ordered: Array, level: float, scores: Scores | None) -> Array:
    """One where a draw is above the quantile, and otherwise zero."""
    quantile = ordered[:, math.floor(level * (ordered.shape[1] - 1)), None, None]
    above = (columns > quantile).astype(columns.dtype)
    if not is_traced(columns):
        return above
    z, (low, high) = (
        normal_scores(columns, scores)[0],
        map(float, scipy.special.ndtri(window(level))),
    )
    return moving_as(above, jnp.clip(z, low, high) / (high - low))


def window(level: float) -> tuple[float, float]:
    reach = _LEVEL_WINDOW * min(level, 1 - level)
    return level - reach, level + reach


def smooth_quantile(columns: Array, level: Any, scores: Scores | None) -> jax.Array:
    x = pooled(columns)
    log_weights = jnp.zeros(x.shape[1]) if scores is None else scores.of_draws.ravel()
    return weighted.quantile(x, log_weights, level)


def _ties(ordered: Array) -> tuple[Array, Array]:
    """For each place in sorted rows, the first and last places that hold its value."""
    xp, size = ordered.__array_namespace__(), ordered.shape[1]
    places, edge = xp.arange(size, dtype=xp.int32), xp.ones((len(ordered), 1), bool)
    steps = xp.concatenate([edge, ordered[:, 1:] != ordered[:, :-1], edge], axis=1)

    def latest(marks: Array) -> Array:
        marked = marks * places
        return (
            np.maximum.accumulate(marked, 1, out=marked) if xp is np else jax.lax.cummax(marked, 1)
        )

    return latest(steps[:, :-1]), size - 1 - latest(steps[:, :0:-1])[:, ::-1]


def _score(twice_place: Array, size: int, dtype: Any) -> Array:
    """Blom's score, counted from the nearer end: in float32 the top share would round to one."""
    xp, from_top = twice_place.__array_namespace__(), 2 * (size - 1) - twice_place
    share = (xp.minimum(twice_place, from_top).astype(dtype) / 2 + 0.625) / (size + 0.25)
    z = (scipy.special if xp is np else jax.scipy.special).ndtri(share)
    return xp.where(twice_place > from_top, -z, z)


@lru_cache(1)
def _score_table(size: int, dtype: np.dtype) -> np.ndarray:
    lower = _score(np.arange(size, dtype=np.int32), size, dtype)
    return np.concatenate([lower, -lower[-2::-1]])


def _smooth_change(ordered: jax.Array, places: jax.Array) -> jax.Array:
    """A draw's score changes as it overtakes its neighbours, who are the nearest 2√N in rank."""
    size = ordered.shape[1]
    low, high = (jnp.clip(places + way * math.isqrt(size), 0, size - 1) for way in (-1, 1))

    def across(x: jax.Array, extra: int = 0) -> jax.Array:
        return jnp.take_along_axis(x, high + extra, 1) - jnp.take_along_axis(x, low, 1)

    gap = across(detached(ordered))
    rise = _score(2 * high, size, gap.dtype) - _score(2 * low, size, gap.dtype)
    neighbours = across(_running_sum(ordered), 1) / (high - low + 1)
    return jnp.where(gap > 0, rise / gap, 0) * (ordered - neighbours)


def _running_sum(x: jax.Array) -> jax.Array:
    return jnp.cumulative_sum(x, axis=1, include_initial=True)
