"""A checksum of arrays that can be taken inside a compiled program."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.trees import PyTree, is_typed_key

_ODD = np.array([0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35], np.uint32)


def fingerprint(tree: PyTree) -> jax.Array:
    total = jnp.zeros((), jnp.uint32)
    for leaf in jax.tree.leaves(jax.lax.stop_gradient(tree)):
        leaf = jax.random.key_data(leaf) if is_typed_key(leaf) else jnp.ravel(leaf)
        words = (leaf if leaf.dtype.itemsize >= 4 else leaf.astype(jnp.float32)).view(jnp.uint32)
        places = jnp.arange(words.size, dtype=jnp.uint32) * _ODD[0]
        total = _mix(total + _mix(words.ravel() + places).sum(dtype=jnp.uint32))
    return total


def _mix(words: jax.Array) -> jax.Array:
    """MurmurHash3's finalizer: each bit in changes half the bits out."""
    words = (words ^ (words >> 16)) * _ODD[1]
    words = (words ^ (words >> 13)) * _ODD[2]
    return words ^ (words >> 16)
