"""Give a value the derivative of another expression."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxmc.trees import PyTree, is_traced


@jax.custom_jvp
def tangent_only(x: jax.Array) -> jax.Array:
    """Zero, with the derivative of `x`. Unless that is taken, `jit` never computes `x`."""
    return jnp.zeros_like(x)


@tangent_only.defjvp
def _(primals: Any, tangents: Any) -> Any:
    return tangent_only(*primals), tangents[0]


def detached(tree: PyTree) -> PyTree:
    """`stop_gradient`, at no cost where nothing is traced."""
    return jax.lax.stop_gradient(tree) if is_traced(tree) else tree
