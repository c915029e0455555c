"""Rejection samplers that work on whole arrays at once.

`jax.random.gamma` runs a loop for each draw, and its Poisson and binomial samplers test
proposals with formulas that cancel in float32.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxmc.dist.base import Shape
from jaxmc.dist.rejection import REFUSED, once, until_accepted
from jaxmc.dist.special import Split, is_single, log_poisson_mass
from jaxmc.trees import Key

NO_COUNT = -1  # Integers have no NaN.

_SMALL_MEAN = 10
_SEARCH_STRIDE = 8


def gamma(key: Key, shape: jax.Array, size: Shape) -> jax.Array:
    """Gamma(shape, 1) draws for shapes from one, by Marsaglia and Tsang's (2000) method."""
    return until_accepted(key, _propose_gamma, size, shape - 1 / 3, wanted=shape >= 1)


def poisson(key: Key, rate: jax.Array, size: Shape) -> jax.Array:
    return _count(key, size, rate)


def binomial(key: Key, n: jax.Array, p: Split, size: Shape) -> jax.Array:
    trials = n.astype(float)
    count = _count(key, size, trials * jnp.minimum(p.left, p.right), trials)
    rest = _as_count(trials, n.astype(int) - count)
    return jnp.where((p.left <= p.right) | (count == NO_COUNT), count, rest)


def _propose_gamma(u: jax.Array, v: jax.Array, d: jax.Array) -> jax.Array:
    w = math.sqrt(2) / 3 * jax.lax.erf_inv(2 * u - 1) * jax.lax.rsqrt(d)
    # Both are the published formulas, rearranged so that nothing of size d cancels.
    log_acceptance = 3 * d * (jnp.log1p(w) - w * (1 - w * (1 / 2 - w / 3)))
    draw = jnp.where(w > -0.25, d + d * w * (3 + w * (3 + w)), d * (1 + w) ** 3)
    return jnp.where((w <= -1) | (jnp.log(v) > log_acceptance), REFUSED, draw)


def _count(key: Key, size: Shape, mean: jax.Array, *trials: jax.Array) -> jax.Array:
    """Binomial draws with p up to a half; or without `trials` their limit, Poisson draws."""
    p = mean / jnp.maximum(trials[0], 1) if trials else jnp.zeros(())
    large = (mean >= _SMALL_MEAN) & (mean < jnp.iinfo(jnp.result_type(int)).max)
    offset = until_accepted(key, _propose_offset, size, mean, p, *trials, wanted=large)
    small = once(key, _search, size, jnp.where(mean < _SMALL_MEAN, mean, 0), p, wanted=~large)
    count = jnp.where(large, mean.astype(int) + offset.astype(int), small.astype(int))
    return _as_count(mean + offset, count)


def _propose_offset(
    u: jax.Array, v: jax.Array, mean: jax.Array, p: jax.Array, *trials: jax.Array
) -> jax.Array:
    """Hörmann's (1993) transformed rejection, BTRS, for a mean from ten.

    It gives an offset from the mean's floor, which stays exact where float32 skips whole numbers.
    """

    def log_mass(k: jax.Array) -> jax.Array:
        return sum((log_poisson_mass(n - k, n - mean) for n in trials), log_poisson_mass(k, mean))

    sd, whole, edge = jnp.sqrt(mean * (1 - p)), jnp.floor(mean), jnp.minimum(u, 1 - u)
    b = 1.15 + 2.53 * sd
    a = -0.0873 + 0.0248 * b + 0.01 * p
    offset = jnp.floor((2 * a / edge + b) * (u - 0.5) + (mean - whole) + 0.5)
    k, height = whole + offset, v * (2.83 + 5.1 / b) * sd / (a / edge**2 + b)
    too_high = jnp.log(height) > log_mass(k) - log_mass(jnp.floor(mean + p))
    return jnp.where((k < 0) | (k > min(trials, default=math.inf)) | too_high, REFUSED, offset)


def _search(uniform: jax.Array, mean: jax.Array, p: jax.Array) -> jax.Array:
    """Invert the cdf by adding up masses from zero."""
    negligible = 1e-9 if is_single(uniform) else 1e-18
    growth = 1 / (1 - p)

    def stride(carry: Any) -> Any:
        k, mass, total, count = carry
        for _ in range(_SEARCH_STRIDE):
            mass *= jnp.maximum(mean - k * p, 0) * growth * (1 / (k + 1))
            # Rounding can leave the total short of the uniform for ever.
            count += (total < uniform) & (mass > negligible)
            k, total = k + 1, total + mass
        return k, mass, total, count

    first = jnp.exp(mean * jnp.where(p > 0, jnp.log1p(-p) / p, -1))
    start = (jnp.zeros(()), first, first, jnp.zeros_like(uniform))
    return jax.lax.while_loop(lambda c: ((c[3] == c[0]) & (mean > 0)).any(), stride, start)[3]


def _as_count(approximate: jax.Array, count: jax.Array) -> jax.Array:
    fits = (approximate >= 0) & (approximate < jnp.iinfo(count.dtype).max)
    return jnp.where(fits, count, NO_COUNT)
