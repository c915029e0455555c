"""Keys for the samplers' own random numbers.

On a CPU each use of JAX's default generator, Threefry, adds about half a second of compilation
and runs as a loop of its own. Philox, which JAX has from 0.10.2, fuses with the code around it.
"""

from typing import Any

import jax
import jax.numpy as jnp

from jaxmc.trees import Key, is_typed_key

_FAST = "philox4x32" if jax.__version_info__ >= (0, 10, 2) else "threefry2x32"


def as_key(key: Any) -> Key:
    """Check a user's key, made by `jax.random.key` or `jax.random.PRNGKey`."""
    is_raw = getattr(key, "dtype", None) == jnp.uint32 and key.shape in ((2,), (4,))
    if not (is_raw or (is_typed_key(key) and key.shape == ())):
        raise TypeError(f"key must be one key, such as jax.random.key(0); got {key!r}.")
    return key


def fast_key(key: Key) -> Key:
    """A key of the fast generator that carries the randomness of `key`."""
    words = key if key.dtype == jnp.uint32 else jax.random.key_data(key)
    if words.shape != (2,):
        words = jax.random.bits(key, (2,), jnp.uint32)
    return jax.random.wrap_key_data(words, impl=_FAST)


def split_words(key: Key, count: int) -> jax.Array:
    """`count` independent keys as plain `(count, 2)` integers, which NumPy can slice."""
    return jax.random.key_data(jax.random.split(fast_key(key), count))


def standard_key(words: jax.Array) -> Key:
    """A key that every function of `jax.random` accepts."""
    return jax.random.wrap_key_data(words, impl="threefry2x32")
