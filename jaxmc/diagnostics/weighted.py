"""Statistics of weighted points, which lie along the last axis.

A point of weight zero counts for nothing, even where its value is NaN.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxmc.derivatives import tangent_only
from jaxmc.diagnostics.columns import Array
from jaxmc.trees import is_traced

_QUANTILE_WINDOW = 0.2


class Moments(NamedTuple):
    log_total: jax.Array
    mean: jax.Array
    sd: jax.Array


def normalize(log_weights: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Weights that sum to one, and the log of their sum before; zeros if there was no weight."""
    peak = jax.lax.stop_gradient(log_weights.max())
    some = peak != -jnp.inf
    weights = jnp.exp(log_weights - jnp.where(some, peak, 0))
    total = jnp.where(some, weights.sum(), 1)
    return weights / total, peak + jnp.log(total)


def spread(x: jax.Array, weights: jax.Array, within: Array = 0) -> tuple[jax.Array, jax.Array]:
    """The mean and sd. `within` is the sd inside each point, where points stand for groups."""

    def average(terms: jax.Array) -> jax.Array:
        return (weights * terms).sum(-1)

    x = jnp.where(weights == 0, 0, x.astype(weights.dtype))
    rough = jax.lax.stop_gradient(average(x))
    deviation = jnp.where(weights == 0, 0, x - rough[..., None])
    shift = jnp.where(jnp.isfinite(rough), average(deviation), 0)
    # In these units no square overflows.
    unit = jax.lax.stop_gradient(average(abs(deviation) + within))
    unit = jnp.where(unit > 0, unit, 1)
    z, inner = (size * (1 / unit[..., None]) for size in (deviation, within))
    squares = (weights * z * z + weights * inner * inner).sum(-1)
    return rough + shift, unit * _root(squares - (shift / unit) ** 2)


def moments(x: jax.Array, log_weights: jax.Array, within: Array = 0) -> Moments:
    weights, log_total = normalize(log_weights)
    return Moments(log_total, *spread(x, weights, within))


def merge(groups: Moments) -> Moments:
    """The moments of all points, from those of groups along the first axis."""
    return moments(
        jnp.moveaxis(groups.mean, 0, -1), groups.log_total, jnp.moveaxis(groups.sd, 0, -1)
    )


def effective_size(log_weights: jax.Array) -> jax.Array:
    """Kish's (1965) count of equal weights that would be as precise."""
    squares = (normalize(log_weights)[0] ** 2).sum()
    return jnp.where(squares == 0, 0, 1 / squares)


def quantile(x: Array, log_weights: Array, q: Array) -> Array:
    """Of each row, the least value with at least the share `q` of the weight at or below it.

    The axes of `q` come first.
    """
    xp = x.__array_namespace__()
    weights = xp.exp(log_weights.astype(float) - log_weights.max())
    order = xp.argsort(xp.where(weights > 0, x, xp.inf), axis=-1)
    x, weights = xp.take_along_axis(x, order, -1), weights[order]
    below = xp.cumsum(weights, axis=-1)
    below, levels = below / below[:, -1:], xp.ravel(q)
    last = (weights > 0).sum(-1, keepdims=True) - 1
    if xp is jnp:
        index = jax.vmap(jnp.searchsorted, (0, None))(below, levels)
    else:
        index = xp.array([row.searchsorted(levels) for row in below], int).reshape(-1, levels.size)
    found = xp.take_along_axis(x, xp.where(levels < 1, xp.minimum(index, last), last), -1).T
    found = xp.where(xp.isnan(xp.where(weights == 0, 0, x + weights)).any(-1), xp.nan, found)
    if is_traced((x, below, q)):
        averaged = _window_mean(jnp.where(weights > 0, x, 0), below, levels[:, None, None])
        inside = ((levels > 0) & (levels < 1))[:, None]
        found = jnp.where(inside, jax.lax.stop_gradient(found) + tangent_only(averaged), found)
    return found.reshape(*xp.shape(q), len(x))


def _window_mean(x: jax.Array, below: jax.Array, q: jax.Array) -> jax.Array:
    """The mean of the quantiles around `q`, which unlike one of them moves with the weights."""
    reach = jax.lax.stop_gradient(_QUANTILE_WINDOW * jnp.maximum(jnp.minimum(q, 1 - q), 1e-6))
    covered = jnp.clip((below - q) / (2 * reach) + 0.5, 0, 1)
    return (jnp.diff(covered, prepend=0) * x).sum(-1)


def _root(x: jax.Array) -> jax.Array:
    """With a derivative of zero, not infinity, at zero."""
    return jnp.where(x <= 0, 0, jnp.sqrt(jnp.where(x <= 0, 1, x)))
