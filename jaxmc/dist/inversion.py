"""Quantiles from a distribution's tails, and the derivative of a point at a fixed probability."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.special import ndtri

from jaxmc.compilation import array_settings
from jaxmc.dist.base import Scalar

_MOST_STEPS = 200


def normal_quantile(below: jax.Array, above: jax.Array) -> jax.Array:
    lower = below < above
    return jnp.where(lower, 1, -1) * ndtri(jnp.where(lower, below, above))


def shortfall(
    distribution: Scalar, x: jax.Array, below: jax.Array, above: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """How far `x` is short of the quantile, in the log of the smaller tail.

    Also the log of the distance that makes up one such unit, for Newton's method.
    """
    lower = below < above
    tail = jnp.where(lower, *distribution._log_tails(x))
    short = jnp.where(lower, 1, -1) * (jnp.log(jnp.minimum(below, above)) - tail)
    return short, tail - distribution._log_prob(x)


def positive_quantile(
    distribution: Scalar, below: jax.Array, above: jax.Array, guess: jax.Array, most: Any = None
) -> jax.Array:
    """A quantile known to be above zero: Newton's method in log x, kept safe by bisection."""
    distribution, below, above, guess = jax.lax.stop_gradient((distribution, below, above, guess))
    info = jnp.finfo(guess.dtype)
    least, most = 4 * info.tiny, most or info.max / 16

    def improve(carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        count, x, low, high, last_move, done = carry
        short, log_unit = shortfall(distribution, x, below, above)
        low, high = jnp.where(short > 0, x, low), jnp.where(short > 0, high, x)
        step = short * jnp.exp(log_unit - jnp.log(x))
        newton, move = x * jnp.exp(step), abs(step)
        # Newton's next error is the square of this one.
        arrived = (abs(short) < info.eps**0.6) | ((move < 2 * info.eps) & (abs(short) < 1))
        trusted = arrived | ((newton > low) & (newton < high) & (move < 0.7 * last_move))
        new = jnp.where(trusted, newton, jnp.sqrt(low) * jnp.sqrt(high))
        arrived |= high - low <= 4 * info.eps * high
        move = jnp.where(trusted, move, jnp.inf)
        return count + 1, jnp.where(done, x, new), low, high, move, done | arrived

    x = jnp.clip(guess, least, most)
    no_search = ~(jnp.minimum(below, above) > 0) | jnp.isnan(x)
    start = (jnp.int32(0), x, *(jnp.full_like(x, v) for v in (least, most, jnp.inf)), no_search)
    x = jax.lax.while_loop(lambda c: (c[0] < _MOST_STEPS) & ~c[-1].all(), improve, start)[1]
    x = jnp.where((below == 0) | (x < 2 * least), 0 * x, x)
    return jnp.where((above == 0) | (x > info.max / 32), x + jnp.inf, x)


def whole_quantile(
    distribution: Scalar, below: jax.Array, above: jax.Array, most: Any
) -> jax.Array:
    """A quantile of counts from zero to `most`, by bisection between Cantelli's bounds."""
    distribution, below, above, most = jax.lax.stop_gradient((distribution, below, above, most))
    mean, sd, eps = distribution._mean(), distribution._sd(), jnp.finfo(below.dtype).eps
    odds, slack = jnp.sqrt(below) / jnp.sqrt(above), 1 + 8 * eps * mean
    log_tail = jnp.log(jnp.minimum(below, above))
    low = jnp.maximum(jnp.floor(mean - sd / odds - slack), -1)
    high = jnp.minimum(jnp.ceil(mean + sd * odds + slack), most)

    def middle(ends: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        k = jnp.floor(ends[0] / 2 + ends[1] / 2)
        return k, (ends[0] < k) & (k < ends[1])

    def halve(ends: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        k, open_ = middle(ends)
        # A probability that ties with a step of the cdf, up to rounding, belongs to that step.
        enough = shortfall(distribution, k, below, above)[0] <= 32 * eps * (1 - log_tail)
        return jnp.where(open_ & ~enough, k, ends[0]), jnp.where(open_ & enough, k, ends[1])

    k = jax.lax.while_loop(lambda ends: middle(ends)[1].any(), halve, (low, high))[1]
    return jnp.where(below == 0, 0 * mean, jnp.where(above == 0, most + 0 * mean, k))


@jax.custom_jvp
def at_fixed_probability(distribution: Scalar, x: jax.Array, below: Any) -> jax.Array:
    """`x`, moving with the parameters and `below` so that its cdf stays equal to `below`.

    For a draw this is the implicit reparameterization of Figurnov, Mohamed and Mnih (2018).
    """
    return x


@at_fixed_probability.defjvp
@array_settings()
def _(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    distribution, x = primals[0], at_fixed_probability(*primals)
    (below, above), changes = jax.jvp(lambda d: d._log_tails(x), (distribution,), (tangents[0],))
    log_density, tail = distribution._log_prob(x), jnp.minimum(below, above)
    interior = jnp.isfinite(tail) & jnp.isfinite(log_density)
    by_tail = jnp.where(interior, jnp.exp(tail - log_density), 0)
    by_mass = jnp.minimum(jnp.exp(-log_density), jnp.finfo(x.dtype).max)
    return x, by_mass * tangents[2] - by_tail * jnp.where(below < above, changes[0], -changes[1])
