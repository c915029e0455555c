"""From weighted points to equally weighted ones, in linear memory."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.compilation import array_settings, top_k
from jaxmc.diagnostics.columns import Array
from jaxmc.diagnostics.weighted import normalize
from jaxmc.draws.cloud import Cloud
from jaxmc.draws.report import Report
from jaxmc.randomness import fast_key, open_uniform
from jaxmc.trees import Key, PyTree, pytree

_SHUFFLE_ROUNDS = 8
_MOST_MISPLACED = 0.01


@pytree
class Resampled(Report):
    source: Any  # The `Draws` that these were taken from.
    misplaced: Array  # The weight that went to other draws, as none could be taken twice.

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return np.shape(self.misplaced)

    def problems(self, values: PyTree, stats: PyTree) -> list[str]:
        found: list[str] = list(self.source.problems)
        if self.misplaced > _MOST_MISPLACED:
            found.append(
                f"Without replacement the heaviest draws are taken too seldom, and "
                f"{self.misplaced:.0%} of the weight went to others. Take fewer, or replace them."
            )
        return found

    def caption(self, num_chains: int, num_draws: int, stats: PyTree) -> str:
        return f"{num_draws:,} draws, resampled from {self.source!r}."

    def evidence(self) -> tuple[Array, Array]:
        return self.source.report.evidence()

    def mcse(self, cloud: Cloud) -> PyTree:
        return jax.tree.map(lambda sd, ess: sd / ess**0.5, cloud.sd(), self.ess(cloud, "mean"))

    def ess(self, cloud: Cloud, method: str) -> PyTree:
        worth = cloud.each_run(lambda source: source.report.worth(source.cloud))(self.source)
        return cloud.for_every_entry(1 / (1 / cloud.size + 1 / worth))


def systematic(key: Key, log_weights: jax.Array, count: int) -> jax.Array:
    """In random order, each index as often as it is expected, rounded up or down."""
    offset_key, order_key = jax.random.split(key)
    expected = count * normalize(log_weights)[0]
    whole = jnp.floor(expected)
    # Fractions add up exactly in fixed point, where a float32 sum would drop the small ones.
    fractions = ((expected - whole) * 2.0**32).astype(jnp.uint32)
    running = jax.random.bits(offset_key, (), jnp.uint32) + jnp.cumsum(fractions)
    times = whole.astype(int) + (running < fractions)
    ordered = jnp.repeat(jnp.arange(len(times)), times, total_repeat_length=count)
    # Rounding can leave the total just short.
    return ordered[_shuffled(order_key, count) % jnp.maximum(times.sum(), 1)]


def multinomial(key: Key, log_weights: jax.Array, count: int) -> jax.Array:
    """Independent indices."""
    weights = normalize(log_weights)[0]
    # Rounding must not give a step to a point of no weight.
    below = jax.lax.cummax(jnp.where(weights > 0, jnp.cumsum(weights), 0))
    return jnp.searchsorted(below, below[-1] * open_uniform(key, (count,)))


def distinct(key: Key, log_weights: jax.Array, count: int) -> jax.Array:
    """Priority sampling (Ohlsson 1998): chances in proportion to the weights, up to certainty."""
    priority_key, order_key = jax.random.split(key)
    luck = -jnp.log(open_uniform(priority_key, log_weights.shape))
    best = top_k(log_weights - log_weights.max() + luck, count)[1]
    return best[_shuffled(order_key, count)]


METHODS = {"systematic": systematic, "multinomial": multinomial}


@partial(jax.jit, static_argnames=("count", "method", "replace"))
@array_settings()
def resample(
    key: Key, source: Any, *, count: int, method: str, replace: bool
) -> tuple[PyTree, jax.Array, jax.Array]:
    """Of one run: the values as one chain, their log-weights, and the misplaced weight."""
    choice_key, take_key = jax.random.split(fast_key(key))
    log_weights = source.log_weights.ravel()
    # Equal weights are a constant, whose sums XLA would take seconds to fold.
    fixed = jax.lax.optimization_barrier(jax.lax.stop_gradient(log_weights))
    indices = (METHODS[method] if replace else distinct)(choice_key, fixed, count)
    values = source.report.take(source.cloud, take_key, indices)
    misplaced = 0.0 if replace else jnp.maximum(jnp.exp(fixed) - 1 / count, 0).sum()
    # Equal weights still carry the derivative of each draw's chance.
    equal = jnp.where(jnp.isfinite(fixed), log_weights - fixed, 0)[indices]
    return jax.tree.map(lambda x: x[None], values), equal[None], jnp.asarray(misplaced, float)


def _shuffled(key: Key, count: int) -> jax.Array:
    """A random permutation of `range(count)`, without the sorts that make JAX's slow on a CPU.

    A Feistel cipher permutes the range up to the next power of two.
    """
    bits = max(math.ceil(math.log2(count)), 8)
    secrets = jax.random.bits(key, (_SHUFFLE_ROUNDS,), jnp.uint32)

    def encipher(x: jax.Array) -> jax.Array:
        for i, secret in enumerate(secrets):
            low_bits = (bits + i % 2) // 2
            low, high = x & (2**low_bits - 1), x >> low_bits
            mixed = (low ^ secret) * np.uint32(0x85EBCA6B)
            mixed = (mixed ^ (mixed >> 15)) * np.uint32(0xC2B2AE35)
            x = (low << (bits - low_bits)) | (high ^ (mixed >> (32 - bits + low_bits)))
        return x

    # Keeping the results that are in range, in their order, leaves a permutation.
    everywhere = encipher(jnp.arange(2**bits, dtype=jnp.uint32)).astype(int)
    return everywhere[first_true(everywhere < count, count)]


def first_true(mask: jax.Array, count: int) -> jax.Array:
    """The indices of the first `count` true entries, padded with zeros."""
    slots = jnp.where(mask, jnp.cumsum(mask, dtype=jnp.int32) - 1, count)
    return (
        jnp.zeros(count, jnp.int32)
        .at[slots]
        .set(jnp.arange(len(mask), dtype=jnp.int32), mode="drop")
    )
