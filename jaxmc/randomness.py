"""Keys for the samplers' own random numbers.

On a CPU each use of JAX's default generator, Threefry, adds about half a second of compilation
and runs as a loop of its own. Philox, which JAX has from 0.10.2, fuses with the code around it.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import mlir

from jaxmc.trees import Key, is_typed_key

_FAST = "philox4x32" if jax.__version_info__ >= (0, 10, 2) else "threefry2x32"
_STRIDES = np.array([0x85EBCA6B, 0xC2B2AE35], np.uint32)  # Any large odd numbers.


def _mend_high_products() -> None:
    """Before JAX 0.12.1, Philox's `mulhi` fails to compile in a program for several devices."""
    native = jax._src.interpreters.mlir._lowerings[jax.lax.mulhi_p].rule

    def widened(x: jax.Array, y: jax.Array) -> jax.Array:
        product = jax.lax.mul(x.astype(np.uint64), y.astype(np.uint64))
        return jax.lax.shift_right_logical(product, np.uint64(32)).astype(np.uint32)

    def rule(context: Any, x: Any, y: Any) -> Any:
        if context.avals_out[0].dtype != np.uint32:
            return native(context, x, y)
        with jax.enable_x64(True):
            return mlir.lower_fun(widened, multiple_results=False)(context, x, y)

    mlir.register_lowering(jax.lax.mulhi_p, rule)


if (0, 10, 2) <= jax.__version_info__ < (0, 12, 1):
    _mend_high_products()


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


def open_uniform(key: Key, shape: tuple[int, ...]) -> jax.Array:
    """Never 0 or 1, and symmetric about a half."""
    uniform = jax.random.uniform(key, shape)
    return uniform + jnp.finfo(uniform.dtype).eps / 2


@partial(jnp.vectorize, signature="(),(),(),()->(),()")
def uniform_pair(
    high: jax.Array, low: jax.Array, index: jax.Array, attempt: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Two open uniforms from the words of a key, for one attempt at one entry of an array."""

    def block(number: jax.Array) -> jax.Array:
        # The keys of a counter-based generator need only differ to be independent.
        words = jnp.stack([high + number * _STRIDES[0], low + number * _STRIDES[1]])
        return jax.random.key_data(
            jax.random.fold_in(jax.random.wrap_key_data(words, impl=_FAST), index)
        )

    def unit(word: jax.Array, bits: int) -> jax.Array:
        return ((word >> (32 - bits)).astype(jnp.int32).astype(float) + 0.5) * 2.0**-bits

    coarse = block(2 * attempt + 1)
    if jnp.result_type(float) == jnp.float32:
        return unit(coarse[0], 23), unit(coarse[1], 23)
    fine = block(2 * attempt + 2)
    u, v = (unit(coarse[i], 26) + (unit(fine[i], 26) - 0.5) * 2.0**-26 for i in (0, 1))
    return u, v


def key_shape() -> jax.ShapeDtypeStruct:
    """Stands in for a `standard_key` while a user's function is traced."""
    return jax.eval_shape(standard_key, jax.ShapeDtypeStruct((2,), jnp.uint32))


def standard_key(words: jax.Array) -> Key:
    """A key that every function of `jax.random` accepts."""
    return jax.random.wrap_key_data(words, impl="threefry2x32")


@partial(jax.jit, static_argnums=1)
def split_keys(key: Key, count: int) -> list[Key]:
    """Keys for code that is not jaxmc's."""
    return list(standard_key(split_words(key, count)))
