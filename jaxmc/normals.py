"""Standard normal draws that stay fast under `vmap` on a CPU.

Each block of the generator gives two draws, and chains lie along the last axis while they are made.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp

from jaxmc.compilation import on_cpu, stored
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


def _rows(size: int, high: jax.Array, low: jax.Array) -> jax.Array:
    """`size` draws, along a last axis, for each key of a batch."""

    @jax.custom_batching.custom_vmap
    def draw(high: jax.Array, low: jax.Array) -> jax.Array:
        # Short groups of keys keep the transposition that follows within the cache.
        group = high.size if high.size % _GROUP else _GROUP
        words = [x.reshape(-1, 1, group if group >= _VECTOR_LENGTH else 1) for x in (high, low)]
        make = partial(_pairs, -(-size // 2))
        if on_cpu():
            # XLA fuses one output at a time, so two share a block only as a complex number, and
            # only behind a branch that it cannot see is always taken.
            def never(*words: jax.Array) -> jax.Array:
                return jnp.zeros_like(jax.eval_shape(make, *words))

            pairs = jax.lax.cond(high.ravel()[0] | 1 > 0, make, never, *words)
        else:
            pairs = make(*words)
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
