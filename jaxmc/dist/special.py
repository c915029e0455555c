"""Log-densities of the gamma family that stay accurate at any size, in NumPy or JAX.

The textbook formulas subtract terms of size n log n, of which float32 keeps nothing at n = 1e7.
Here each is a sum of gamma densities in Loader's (2000) saddle-point form, with no large terms.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxmc.dist.arguments import Array
from jaxmc.trees import namespace

_LARGE_SHAPE = 10
# The Bernoulli numbers B(2j) / (2j (2j - 1)) of Stirling's series.
_STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156)


class Split(NamedTuple):
    """Two shares that add up to one, each to its own precision, and their logs."""

    left: Array
    right: Array
    log_left: Array
    log_right: Array

    @classmethod
    def at(cls, left: Array) -> "Split":
        return cls(left, 1 - left, log(left), log(1 - left))

    @classmethod
    def between(cls, left: Array, right: Array) -> "Split":
        total = left + right
        return cls(left / total, right / total, log(left) - log(total), log(right) - log(total))

    @classmethod
    def of_log_odds(cls, log_odds: Array) -> "Split":
        both = (log_odds, -log_odds)
        return cls(*map(jax.nn.sigmoid, both), *map(jax.nn.log_sigmoid, both))


def log(x: Array) -> Array:
    """With a finite derivative at zero, so that a branch not taken cannot spoil a gradient."""
    xp = namespace(x)
    return xp.where(x == 0, -math.inf, xp.log(xp.where(x == 0, 1, x)))


def power_series(coefficients: Sequence[float], x: Array) -> Array:
    total = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = coefficient + x * total
    return total


def is_single(x: Array) -> bool:
    return bool(x.dtype == np.float32)


def log_gamma_density(shape: Array, x: Array, log_x: Array) -> Array:
    """Of Gamma(shape, 1). `log_x` serves where `x` underflowed, and is -inf only at a true zero."""
    xp = namespace(shape, x, log_x)
    at_zero, large = log_x == -math.inf, shape >= _LARGE_SHAPE
    log_x = xp.where(at_zero, 0, log_x)
    small = xp.minimum(shape, _LARGE_SHAPE + 1)
    direct = (small - 1) * log_x - x - _log_gamma(small)
    k = xp.maximum(shape, _LARGE_SHAPE - 1) - 1
    saddle = -xp.log(k) / 2 - _stirling(k) - _deviance(k, x, log_x)
    edge = xp.where(shape < 1, math.inf, -math.inf)
    return xp.where(at_zero & (abs(shape - 1) > 0), edge, xp.where(large, saddle, direct))


def log_poisson_mass(k: Array, rate: Array) -> Array:
    return log_gamma_density(k + 1, rate, log(rate))


def log_beta_density(a: Array, b: Array, x: Split) -> Array:
    return _both_shares(a, b, a + b, x) - _at_mean(a + b) + log(a + b)


def log_binomial_mass(successes: Array, failures: Array, p: Split) -> Array:
    n = successes + failures
    return _both_shares(successes + 1, failures + 1, n, p) - log_poisson_mass(n, n)


def log_dirichlet_density(concentration: Array, x: Array) -> Array:
    total = concentration.sum(-1)
    terms = _share(concentration, total[..., None], x, log(x))
    return terms.sum(-1) - _at_mean(total) + (x.shape[-1] - 1) * log(total)


def log_multinomial_mass(counts: Array, p: Array) -> Array:
    n = counts.sum(-1)
    return _share(counts + 1, n[..., None], p, log(p)).sum(-1) - log_poisson_mass(n, n)


def log_gamma_ratio(a: Array, step: Array) -> Array:
    """log(Γ(a + step) / (Γ(a) a^step)), which tends to zero as `a` grows."""
    return _at_mean(a) - log_gamma_density(a + step, a, log(a))


def _log_gamma(a: Array) -> Array:
    """For small `a`. On a CPU, `lgamma` is not vectorized in every version of JAX."""
    xp, steps = namespace(a), 4 if is_single(a) else _LARGE_SHAPE - 1
    rising = xp.where(a < steps, math.prod(a + step for step in range(1, steps)) * a, 1)
    a = xp.where(a < steps, a + steps, a)
    return (a - 0.5) * xp.log(a) - a + _stirling(a) - xp.log(rising)


def _stirling(a: Array) -> Array:
    """log Γ(a), less (a - ½) log a - a."""
    inverse = 1 / a
    series = power_series(_STIRLING[: 3 if is_single(a) else None], inverse**2)
    return math.log(2 * math.pi) / 2 + inverse * series


def _at_mean(shape: Array) -> Array:
    return log_gamma_density(shape, shape, log(shape))


def _share(shape: Array, total: Array, x: Array, log_x: Array) -> Array:
    return log_gamma_density(shape, total * x, log(total) + log_x)


def _both_shares(a: Array, b: Array, total: Array, x: Split) -> Array:
    return _share(a, total, x.left, x.log_left) + _share(b, total, x.right, x.log_right)


def _deviance(k: Array, x: Array, log_x: Array) -> Array:
    """k log(k / x) + x - k, by a series where its terms would cancel."""
    xp = namespace(k, x, log_x)
    near = (x < 2 * k) & (k < 2 * x)
    gap = xp.where(near, k - x, 0)
    v = gap / (2 * k - gap)
    odd = power_series([2 / (2 * j + 3) for j in range(7 if is_single(v) else 16)], v * v)
    return xp.where(near, v * (gap + k * v * v * odd), k * (xp.log(k) - log_x) + x - k)
