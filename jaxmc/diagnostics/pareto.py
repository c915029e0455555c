"""Pareto smoothing of importance weights (Vehtari, Simpson, Gelman, Yao and Gabry 2024)."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxmc.compilation import array_settings, top_k
from jaxmc.diagnostics.columns import Array
from jaxmc.dist.base import as_array

_FEWEST_IN_TAIL = 5
LARGEST_K = 0.7


def pareto_smooth(log_weights: Any) -> tuple[jax.Array, jax.Array]:
    """Normalized log-weights whose largest are replaced by a fitted Pareto tail, and its shape k̂.

    Draws lie along the last axis. The weights have finite variance if k is below 0.5, and a
    finite mean if it is below 1. k̂ is -inf if the largest weight is shared by five draws or more,
    and inf if under five stand out from the rest; such weights are only normalized.

    >>> import numpy as np, jaxmc as mc
    >>> weights = np.random.default_rng(0).pareto(1 / 0.6, 1_000_000)
    >>> log_weights, k = mc.diagnostics.pareto_smooth(np.log(weights))
    >>> round(float(k), 1)
    0.6
    """
    log_weights = as_array(log_weights)
    if not log_weights.ndim or not log_weights.shape[-1]:
        raise ValueError(f"log_weights needs draws on its last axis, got {log_weights.shape}.")
    if not isinstance(log_weights, jax.Array):  # Before float32 can round their differences.
        log_weights = log_weights - log_weights.max(-1, keepdims=True, initial=-1e300)
    return _of_rows(log_weights)


def smooth(
    log_weights: jax.Array, tail: int | None = None
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Of one row: the smoothed weights, k̂, and the largest of the given log-weights."""
    fixed = jax.lax.stop_gradient(log_weights)
    if len(fixed) <= _FEWEST_IN_TAIL:
        return jax.nn.log_softmax(log_weights), jnp.full((), jnp.inf), fixed.max()
    which = _largest(fixed, (tail or tail_length(len(fixed))) + 1)
    peak = fixed[which[0]]
    top = fixed[which] - peak
    cutoff = jnp.maximum(top[-1], math.log(jnp.finfo(top.dtype).tiny) / 2)
    top, which = top[:-1], which[:-1]
    count = (top > cutoff).sum()
    excess = jnp.where(top > cutoff, -jnp.exp(top) * jnp.expm1(cutoff - top), 0)
    k, scale = fit(excess, count)
    k = jnp.where((count < _FEWEST_IN_TAIL) | jnp.isnan(k), jnp.inf, k)
    k = jnp.where((count == 0) | ((top == 0).sum() >= _FEWEST_IN_TAIL), -jnp.inf, k)
    log_above = jnp.log((jnp.arange(len(top)) + 0.5) / count)
    fitted = jnp.log(jnp.exp(cutoff) + scale * jnp.expm1(-k * log_above) / k)
    change = jnp.where(jnp.isfinite(k) & (top > cutoff), jnp.minimum(fitted, 0) - top, 0)
    smoothed = (log_weights - peak).at[which].add(change)
    total = jnp.exp(smoothed).sum()
    return smoothed - jnp.log(total), jnp.where(jnp.isfinite(peak * total), k, jnp.nan), peak


def tail_length(count: int) -> int:
    return math.ceil(min(count / 5, 3 * math.sqrt(count)))


def largest_safe_k(count: int) -> float:
    """Above 0.5 the variance is infinite; k̂ has a standard error of 1.5 over this root."""
    return min(0.5 + 2 * 1.5 / math.sqrt(tail_length(count)), LARGEST_K)


@jax.jit
@array_settings()
def _of_rows(log_weights: jax.Array) -> tuple[jax.Array, jax.Array]:
    return jnp.vectorize(lambda row: smooth(row)[:2], signature="(n)->(n),()")(log_weights)


def _largest(x: jax.Array, count: int) -> jax.Array:
    """The indices of the largest entries, from the largest down."""
    if x.dtype == jnp.float32:
        return top_k(x, count)[1]
    which = top_k(x - x.max(), count)[1]
    return which[jnp.argsort(-x[which])]


def fit(excess: Array, count: Array) -> tuple[Array, Array]:
    """The shape and scale of a generalized Pareto, by Zhang and Stephens's (2009) posterior mean.

    `excess` has `count` positive entries, from the largest down, and then zeros.
    """
    xp = excess.__array_namespace__()
    rank = xp.arange(30 + math.isqrt(len(excess))) + 0.5
    candidates = 30 + xp.floor(xp.sqrt(count))
    quartile = excess[count - (count + 2) // 4]
    rates = 1 / excess[0] + (1 - xp.sqrt(candidates / xp.minimum(rank, candidates - 0.5))) / (
        3 * quartile
    )

    def shape_at(rate: Array) -> Array:
        return xp.log1p(-rate[..., None] * excess).sum(-1) / count

    shapes = shape_at(rates)
    log_likelihood = count * (xp.log(-rates * quartile / shapes) - shapes)
    usable = (rank < candidates) & xp.isfinite(log_likelihood)
    log_likelihood = xp.where(usable, log_likelihood, -math.inf)
    weights = xp.exp(log_likelihood - log_likelihood.max())
    rate = (weights * rates).sum() / weights.sum()
    shape = shape_at(rate)
    return (count * shape + 5) / (count + 10), -shape / rate  # Ten draws' worth of prior at 0.5.
