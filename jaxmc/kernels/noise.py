"""The random numbers of one step, for one chain or for many along a last axis."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxmc.compilation import stored
from jaxmc.kernels.base import each_chain
from jaxmc.randomness import fast_key, split_words, standard_key, uniform_pair
from jaxmc.trees import Key, is_typed_key


def normal_and_uniforms(key: Key, like: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """A standard normal shaped like `like`, and `count` uniforms per chain, from one draw."""

    def draw(key: Key) -> jax.Array:
        return jax.random.uniform(fast_key(key), (len(like) + count,), like.dtype)

    uniform = stored(each_chain(draw, like.ndim > 1)(key))
    # Half a grid step makes the uniforms symmetric and keeps them off the ends.
    noise = math.sqrt(2) * jax.lax.erf_inv(2 * uniform[count:] - 1 + jnp.finfo(like.dtype).eps)
    return noise, uniform[:count]


def uniform_stream(key: Key) -> Callable[[Any, int], tuple[jax.Array, jax.Array]]:
    """Two uniforms a chain for each `(index, purpose)`, apart from `normal_and_uniforms`."""
    words = each_chain(lambda key: jax.random.key_data(fast_key(key)), is_batch(key))(key)
    return lambda index, purpose: uniform_pair(*words, jnp.uint32(index), jnp.uint32(purpose))


def split(key: Key, count: int) -> list[Key]:
    """Keys that every function of `jax.random` accepts."""
    many = is_batch(key)
    words = each_chain(lambda key: split_words(key, count), many)(key)
    return [standard_key(pair.T) for pair in words]


def is_batch(key: Key) -> bool:
    return is_typed_key(key) and key.ndim > 0
