"""Standard normal and uniform draws that stay fast on a CPU, under `vmap` too.

Each block of the generator gives two draws, and chains lie along the last axis while they are made.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp

from jaxmc.compilation import apart, stored
from jaxmc.randomness import fast_key, uniform_pair
from jaxmc.trees import Key

_PURPOSE = 2**30 + 1  # Apart from the uniforms that others take from the same key.
_VECTOR_LENGTH = 8
_GROUP = 512


def standard_normal(key: Key, shape: tuple[int, ...]) -> jax.Array:
    size, words = math.prod(shape), jax.random.key_data(fast_key(key))
    if size < 2 or size >= 2**32:
        return stored(jax.random.normal(fast_key(key), shape))
    return _rows(size, *words).reshape(shape)


def two_uniforms(key: Key, count: int) -> tuple[jax.Array, jax.Array]:
    """Two arrays of open uniforms for the price of one."""
    index = jnp.arange(count, dtype=jnp.uint32)

    def make(high: jax.Array, low: jax.Array) -> jax.Array:
        return jax.lax.complex(*uniform_pair(high, low, index, jnp.uint32(_PURPOSE + 1)))

    pairs = apart(make, *jax.random.key_data(fast_key(key)))
    return pairs.real, pairs.imag


def _rows(size: int, high: jax.Array, low: jax.Array) -> jax.Array:
    """`size` draws, along a last axis, for each key of a batch."""

    @jax.custom_batching.custom_vmap
    def draw(high: jax.Array, low: jax.Array) -> jax.Array:
        # Short groups of keys keep the transposition that follows within the cache.
        group = high.size if high.size % _GROUP else _GROUP
        words = [x.reshape(-1, 1, group if group >= _VECTOR_LENGTH else 1) for x in (high, low)]
        # XLA fuses one output at a time, so two share a block only as a complex number.
        pairs = apart(partial(_pairs, -(-size // 2)), *words)
        both = jnp.concatenate([pairs.real, pairs.imag], axis=1)
        return both[:, :size].mT.reshape(*high.shape, size)

    @draw.def_vmap
    def _(count: int, batched: list[bool], *words: jax.Array) -> tuple[jax.Array, bool]:
        return _rows(size, *jnp.broadcast_arrays(*words)), True

    return draw(high, low) if high.size else jnp.zeros((*high.shape, size))


def _pairs(count: int, high: jax.Array, low: jax.Array) -> jax.Array:
    index = jnp.arange(count, dtype=jnp.uint32)[None, :, None]
    uniforms = uniform_pair(high, low, index, jnp.uint32(_PURPOSE))
    return jax.lax.complex(*(math.sqrt(2) * jax.lax.erf_inv(2 * u - 1) for u in uniforms))
