"""The random numbers of one step, for one chain or for many along a last axis."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxmc.compilation import stored
from jaxmc.kernels.base import each_chain
from jaxmc.normals import standard_normal
from jaxmc.randomness import fast_key, split_words, standard_key, uniform_pair
from jaxmc.trees import Key, is_typed_key


def normal(key: Key, size: int) -> jax.Array:
    return each_chain(lambda key: standard_normal(key, (size,)), is_batch(key))(key)


def uniforms(key: Key, index: Any = 0, purpose: int = 0) -> tuple[jax.Array, jax.Array]:
    """Two open uniforms a chain for each `(index, purpose)`, independent of `normal`."""
    words = each_chain(lambda key: jax.random.key_data(fast_key(key)), is_batch(key))(key)
    u, v = uniform_pair(*words, jnp.uint32(index), jnp.uint32(purpose))
    return stored(u), stored(v)


def split(key: Key, count: int) -> list[Key]:
    """Keys that every function of `jax.random` accepts."""
    words = each_chain(lambda key: split_words(key, count), is_batch(key))(key)
    return [standard_key(pair.T) for pair in words]


def is_batch(key: Key) -> bool:
    return is_typed_key(key) and key.ndim > 0
