"""Cliffs in a density, which a proposal that moves with a derivative crosses unseen."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxmc.derivatives import moving_as
from jaxmc.failure import warn_of
from jaxmc.trees import PyTree, select

_BISECTIONS = 20
_NEGLIGIBLE_AT_WALL = -7.0  # A log-density, beside the chain's own.
_CLIFF = (
    "The derivative is NaN: proposals cross an edge where the density drops to zero, and autodiff "
    "cannot see how often. Declare the edge as a support and use mc.random_walk or mc.hmc, or give "
    "mc.metropolis a log_proposal."
)


def crosses_cliff(
    refused: Any, height: Callable[[PyTree], jax.Array], start: PyTree, end: PyTree
) -> jax.Array:
    """Whether the density drops to zero all at once between `start` and a `refused` `end`."""
    if refused is False:
        return jnp.array(False)

    def bisect(_: int, carry: tuple[PyTree, PyTree, jax.Array]) -> Any:
        inside, outside, edge = carry
        middle = jax.tree.map(lambda a, b: (a + (b - a) / 2).astype(a.dtype), inside, outside)
        found = jnp.isfinite(there := height(middle))
        return select(found, (middle, outside, there), (inside, middle, edge))

    def search() -> jax.Array:
        here = height(start)
        first = start, end, jnp.full_like(here, -jnp.inf)
        edge = jax.lax.fori_loop(0, _BISECTIONS, bisect, first)[2]
        return beyond & (edge - here > _NEGLIGIBLE_AT_WALL)

    beyond = refused & ~jnp.isfinite(height(end))
    return jax.lax.cond(beyond.any(), search, lambda: beyond)


def spoiled(x: jax.Array, met_wall: jax.Array) -> jax.Array:
    """`x`, but if a wall was met with a derivative of NaN, and a warning."""
    jax.debug.callback(lambda met: warn_of([_CLIFF] * bool(met)), met_wall)
    return moving_as(x, x * jnp.where(met_wall, jnp.nan, 1))
