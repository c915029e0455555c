"""The normal, Student t and uniform distributions."""

import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.scipy.stats import norm

from jaxmc.dist.arguments import FINITE, POSITIVE, Array, numbers, require_below
from jaxmc.dist.base import Scalar, Shape, within
from jaxmc.dist.gamma import gamma_parts
from jaxmc.dist.inversion import at_fixed_probability, normal_quantile, positive_quantile
from jaxmc.dist.special import Split, log_gamma_ratio
from jaxmc.dist.tails import Tails, beta_tails, with_complement, with_ends
from jaxmc.normals import standard_normal
from jaxmc.trees import Key


class Normal(Scalar):
    """Mean `loc` and standard deviation `scale`."""

    _parameters: ClassVar = {"loc": 0, "scale": 0}
    loc: Array
    scale: Array

    def __init__(self, loc: Any, scale: Any) -> None:
        self._store(loc=numbers("loc", loc, FINITE), scale=numbers("scale", scale, POSITIVE))

    def _sample(self, key: Key, shape: Shape) -> jax.Array:
        return self.loc + self.scale * standard_normal(key, shape)

    def _log_prob(self, x: jax.Array) -> jax.Array:
        # Given the scale, `norm.logpdf` would square it, which overflows from 1e19.
        return norm.logpdf((x - self.loc) / self.scale) - jnp.log(self.scale)

    def _cdf(self, x: jax.Array) -> jax.Array:
        return norm.cdf(x, self.loc, self.scale)

    def _quantile(self, below: jax.Array, above: jax.Array) -> jax.Array:
        return self.loc + self.scale * normal_quantile(below, above)

    def _mean(self) -> jax.Array:
        return self.loc

    def _sd(self) -> jax.Array:
        return self.scale


class StudentT(Scalar):
    """`loc + scale * t`, where t has `df` degrees of freedom."""

    _parameters: ClassVar = {"df": 0, "loc": 0, "scale": 0}
    df: Array
    loc: Array
    scale: Array

    def __init__(self, df: Any, loc: Any, scale: Any) -> None:
        df, scale = numbers("df", df, POSITIVE), numbers("scale", scale, POSITIVE)
        self._store(df=df, loc=numbers("loc", loc, FINITE), scale=scale)

    def _sample(self, key: Key, shape: Shape) -> jax.Array:
        normal_key, gamma_key = jax.random.split(key)
        t = standard_normal(normal_key, shape) * t_stretch(gamma_key, self.df, shape)
        return self.loc + self.scale * t

    def _log_prob(self, x: jax.Array) -> jax.Array:
        return log_t_density(self.df, abs(x - self.loc) / self.scale, 1) - jnp.log(self.scale)

    def _log_tails(self, x: jax.Array) -> Tails:
        t = (x - self.loc) / self.scale
        # The incomplete beta function has no derivative at the centre, where the cdf is straight.
        central = abs(t) < jnp.sqrt(jnp.finfo(t.dtype).eps * jnp.minimum(self.df, 1))
        slope = jnp.exp(log_t_density(self.df, jnp.zeros(()), 1))
        straight = jnp.log(0.5 + slope * jnp.where(central, t, 0))
        size = jnp.where(central | jnp.isinf(t), 1, abs(t))
        split = Split.of_log_odds(jnp.log(self.df) - 2 * jnp.log(size))
        outer = beta_tails(self.df / 2, jnp.full_like(self.df, 0.5), split)[0] - math.log(2)
        tails = with_complement(central | (t < 0), jnp.where(central, straight, outer))
        return with_ends(tails, t == -jnp.inf, t == jnp.inf)

    def _quantile(self, below: jax.Array, above: jax.Array) -> jax.Array:
        standard = StudentT._of(df=self.df, loc=jnp.zeros(()), scale=jnp.ones(()))
        inner, outer = jnp.maximum(below, above), jnp.minimum(below, above)
        z = normal_quantile(inner, outer)
        size = positive_quantile(standard, inner, outer, z + (z + z**3) / (4 * self.df))
        t = at_fixed_probability(standard, jnp.sign(below - above) * size, below)
        return self.loc + self.scale * t

    def _mean(self) -> jax.Array:
        return jnp.where(self.df > 1, self.loc, jnp.nan)

    def _sd(self) -> jax.Array:
        ratio = self.df / jnp.maximum(self.df - 2, 0)
        return jnp.where(self.df > 1, self.scale * jnp.sqrt(ratio), jnp.nan)


class Uniform(Scalar):
    """Flat between `low` and `high`."""

    _parameters: ClassVar = {"low": 0, "high": 0}
    low: Array
    high: Array

    def __init__(self, low: Any, high: Any) -> None:
        self._store(low=numbers("low", low, FINITE), high=numbers("high", high, FINITE))
        self.low = require_below("Uniform", self.low, self.high)

    def _sample(self, key: Key, shape: Shape) -> jax.Array:
        return jax.random.uniform(key, shape, minval=self.low, maxval=self.high)

    def _log_prob(self, x: jax.Array) -> jax.Array:
        width = self.high - self.low
        return within((x >= self.low) & (x <= self.high), -jnp.log(width), x, width)

    def _cdf(self, x: jax.Array) -> jax.Array:
        return (jnp.clip(x, self.low, self.high) - self.low) / (self.high - self.low)

    def _quantile(self, below: jax.Array, above: jax.Array) -> jax.Array:
        width = self.high - self.low
        return jnp.where(below < above, self.low + below * width, self.high - above * width)

    def _mean(self) -> jax.Array:
        return (self.low + self.high) / 2

    def _sd(self) -> jax.Array:
        return (self.high - self.low) / math.sqrt(12)


def t_stretch(key: Key, df: jax.Array, shape: Shape) -> jax.Array:
    """Draws of √(df / χ²), which turns a normal into a Student t."""
    draw, log_factor = gamma_parts(key, df / 2, shape)
    largest = jnp.log(jnp.finfo(draw.dtype).max) * 0.9
    return jnp.sqrt(df / 2 / draw) * jnp.exp(jnp.minimum(-log_factor / 2, largest))


def log_t_density(df: jax.Array, radius: jax.Array, size: int) -> jax.Array:
    """Of a standard t in `size` dimensions, at this distance from its centre."""
    ratio = radius / jnp.sqrt(df)
    capped = jnp.minimum(ratio, 1e15)  # Its square would overflow.
    log_growth = jnp.log1p(capped**2) + 2 * jnp.log(jnp.maximum(ratio / 1e15, 1))
    log_height = log_gamma_ratio(df / 2, size / 2) - size / 2 * math.log(2 * math.pi)
    return log_height - (df + size) / 2 * log_growth
