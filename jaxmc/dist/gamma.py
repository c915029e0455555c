"""The gamma distribution, and those made of its draws: inverse gamma, beta and Dirichlet."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jaxmc.dist import special, variates
from jaxmc.dist.arguments import POSITIVE, TOLERANCE, Array, numbers, vectors
from jaxmc.dist.base import Distribution, Scalar, Shape, as_array, within
from jaxmc.dist.inversion import at_fixed_probability, normal_quantile, positive_quantile
from jaxmc.dist.small import max_last, sum_last
from jaxmc.dist.special import Split, log
from jaxmc.dist.tails import Tails, beta_tails, gamma_tails, with_ends
from jaxmc.dist.rejection import once
from jaxmc.trees import Key, select


class Gamma(Scalar):
    """Density proportional to x^(shape - 1) exp(-rate x).

    >>> float(Gamma(6, rate=2).mean())
    3.0
    """

    _parameters: ClassVar = {"shape": 0, "rate": 0}
    shape: Array
    rate: Array

    def __init__(self, shape: Any, rate: Any) -> None:
        self._store(shape=numbers("shape", shape, POSITIVE), rate=numbers("rate", rate, POSITIVE))

    def _sample(self, key: Key, shape: Shape) -> jax.Array:
        draw, log_factor = gamma_parts(key, self.shape, shape)
        return _off_the_ends(_times_exp(draw / self.rate, log_factor))

    def _log_prob(self, x: jax.Array) -> jax.Array:
        inside = (x >= 0) & (x < jnp.inf)
        density = special.log_gamma_density(self.shape, *self._standard(jnp.where(inside, x, 1)))
        return within(inside, density + jnp.log(self.rate), x, self.shape, self.rate)

    def _log_tails(self, x: jax.Array) -> Tails:
        under, over = x <= 0, x * self.rate > jnp.finfo(x.dtype).max / 8
        tails = gamma_tails(self.shape, *self._standard(jnp.where(under | over, 1, x)))
        return with_ends(tails, under, over)

    def _quantile(self, below: jax.Array, above: jax.Array) -> jax.Array:
        a = self.shape
        # Wilson and Hilferty's cube, or where that is too small, the power law near zero.
        cube = a * (1 - 1 / (9 * a) + normal_quantile(below, above) / (3 * jnp.sqrt(a))) ** 3
        power = jnp.exp((jnp.log(below) + jax.lax.lgamma(a + 1)) / a)
        x = positive_quantile(self, below, above, jnp.maximum(cube, power) / self.rate)
        return at_fixed_probability(self, x, below)

    def _mean(self) -> jax.Array:
        return self.shape / self.rate

    def _sd(self) -> jax.Array:
        return jnp.sqrt(self.shape) / self.rate

    def _standard(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        return x * self.rate, log(x) + jnp.log(self.rate)


class InverseGamma(Scalar):
    """The reciprocal of a Gamma(shape, rate=scale)."""

    _parameters: ClassVar = {"shape": 0, "scale": 0}
    shape: Array
    scale: Array

    def __init__(self, shape: Any, scale: Any) -> None:
        shape, scale = numbers("shape", shape, POSITIVE), numbers("scale", scale, POSITIVE)
        self._store(shape=shape, scale=scale)

    def _sample(self, key: Key, shape: Shape) -> jax.Array:
        draw, log_factor = gamma_parts(key, self.shape, shape)
        return _off_the_ends(_times_exp(self.scale / draw, -log_factor))

    def _log_prob(self, x: jax.Array) -> jax.Array:
        inside = (x > 0) & (x < jnp.inf)
        ratio, log_ratio = self._standard(jnp.where(inside, x, 1))
        density = special.log_gamma_density(self.shape, ratio, log_ratio)
        density += 2 * log_ratio - jnp.log(self.scale)
        return within(inside, density, x, self.shape, self.scale)

    def _log_tails(self, x: jax.Array) -> Tails:
        under, over = x <= self.scale * 2 * jnp.finfo(x.dtype).tiny, x == jnp.inf
        above, below = gamma_tails(self.shape, *self._standard(jnp.where(under | over, 1, x)))
        return with_ends((below, above), under, over)

    def _quantile(self, below: jax.Array, above: jax.Array) -> jax.Array:
        return 1 / Gamma._of(shape=self.shape, rate=self.scale)._quantile(above, below)

    def _mean(self) -> jax.Array:
        return self.scale / jnp.maximum(self.shape - 1, 0)

    def _sd(self) -> jax.Array:
        return self._mean() / jnp.sqrt(jnp.maximum(self.shape - 2, 0))

    def _standard(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        return self.scale / x, jnp.log(self.scale) - jnp.log(x)


class Beta(Scalar):
    """Density proportional to x^(a - 1) (1 - x)^(b - 1)."""

    _parameters: ClassVar = {"a": 0, "b": 0}
    a: Array
    b: Array

    def __init__(self, a: Any, b: Any) -> None:
        self._store(a=numbers("a", a, POSITIVE), b=numbers("b", b, POSITIVE))

    def _sample(self, key: Key, shape: Shape) -> jax.Array:
        x = beta_split(key, self.a, self.b, shape).left
        return jnp.minimum(_off_the_ends(x), 1 - jnp.finfo(x.dtype).epsneg)

    def _log_prob(self, x: jax.Array) -> jax.Array:
        inside = (x >= 0) & (x <= 1)
        density = special.log_beta_density(self.a, self.b, Split.at(jnp.where(inside, x, 0.5)))
        return within(inside, density, x, self.a, self.b)

    def _log_tails(self, x: jax.Array) -> Tails:
        under, over = x <= 0, x >= 1
        tails = beta_tails(self.a, self.b, Split.at(jnp.where(under | over, 0.5, x)))
        return with_ends(tails, under, over)

    def _quantile(self, below: jax.Array, above: jax.Array) -> jax.Array:
        # Search for the distance from the nearer end, where floats are dense.
        left, right = self._log_tails(jnp.asarray(0.5, below.dtype))
        mirrored = jnp.where(below < above, jnp.log(below) > left, jnp.log(above) < right)
        mirrored = (mirrored | (above == 0)) & (below > 0)
        a, b, below, above = jnp.broadcast_arrays(self.a, self.b, below, above)
        a, b, below, above = select(mirrored, (b, a, above, below), (a, b, below, above))
        nearer = Beta._of(a=a, b=b)
        log_odds = jnp.log(a / b) + normal_quantile(below, above) * jnp.sqrt(1 / a + 1 / b)
        x = positive_quantile(nearer, below, above, jax.nn.sigmoid(log_odds), most=0.75)
        x = at_fixed_probability(nearer, x, below)
        return jnp.where(mirrored, 1 - x, x)

    def _mean(self) -> jax.Array:
        return self.a / (self.a + self.b)

    def _sd(self) -> jax.Array:
        total = self.a + self.b
        return jnp.sqrt(self.a / total) * jnp.sqrt(self.b / total) / jnp.sqrt(total + 1)


class Dirichlet(Distribution):
    """Shares that add up to one, along the last axis of `concentration`."""

    _parameters: ClassVar = {"concentration": 1}

    def __init__(self, concentration: Any) -> None:
        self.concentration = vectors("concentration", concentration, POSITIVE)

    def _as_value(self, x: Any) -> Array:
        return with_last_axes(as_array(x), self.concentration.shape[-1:])

    def _sample(self, key: Key, shape: Shape) -> jax.Array:
        size = shape + self.concentration.shape[-1:]
        draws, log_factors = gamma_parts(key, self.concentration, size)
        draws *= jnp.exp(log_factors - max_last(log_factors)[..., None])
        return _off_the_ends(draws / sum_last(draws)[..., None])

    def _log_prob(self, x: jax.Array) -> jax.Array:
        inside = (x >= 0).all(-1) & (abs(x.sum(-1) - 1) < TOLERANCE)
        density = special.log_dirichlet_density(
            self.concentration, jnp.where(inside[..., None], x, 1)
        )
        return within(inside, density, abs(x).sum(-1), self.concentration.sum(-1))

    def _mean(self) -> jax.Array:
        return self._marginals()._mean()

    def _sd(self) -> jax.Array:
        return self._marginals()._sd()

    def _marginals(self) -> Beta:
        a = self.concentration
        # Subtracting the largest from the total would leave nothing of much smaller ones.
        largest = jnp.arange(a.shape[-1]) == a.argmax(-1, keepdims=True)
        others = a.sum(-1, keepdims=True, where=~largest)
        return Beta._of(a=a, b=jnp.where(largest, others, a.sum(-1, keepdims=True) - a))


def gamma_parts(key: Key, shape: jax.Array, size: Shape) -> tuple[jax.Array, jax.Array]:
    """Gamma(shape, 1) draws as `draw * exp(log_factor)`, of which neither part underflows."""
    small = shape < 1
    raised = jnp.where(small, shape + 1, shape)
    draw = variates.gamma(key, raised, size)
    draw = at_fixed_probability(Gamma._of(shape=raised, rate=jnp.ones(())), draw, 0.0)
    return draw, once(key, jnp.log, size, wanted=small) / shape


def beta_split(key: Key, a: jax.Array, b: jax.Array, size: Shape) -> Split:
    left_key, right_key = jax.random.split(key)
    left, log_left = gamma_parts(left_key, a, size)
    right, log_right = gamma_parts(right_key, b, size)
    ahead = log_left > log_right
    shrink = jnp.exp(jnp.where(ahead, log_right - log_left, log_left - log_right))
    return Split.between(left * jnp.where(ahead, 1, shrink), right * jnp.where(ahead, shrink, 1))


def with_last_axes(x: Array, shape: Shape) -> Array:
    if x.shape[-len(shape) :] != shape:
        raise ValueError(f"x must end in axes of shape {shape}, got shape {x.shape}.")
    return x


def _times_exp(x: jax.Array, exponent: jax.Array) -> jax.Array:
    """In two halves, since the product may fit where the exponential does not."""
    half = jnp.exp(jnp.minimum(exponent / 2, jnp.log(jnp.finfo(x.dtype).max) - 1))
    return x * half * half


def _off_the_ends(x: jax.Array) -> jax.Array:
    """A draw that rounds to zero or infinity would have no finite density."""
    return jnp.clip(x, jnp.finfo(x.dtype).tiny, jnp.finfo(x.dtype).max)
