"""What can ruin a derivative that follows proposals: cliffs and kinks in a density, and chaos."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.derivatives import detached, is_float, is_moving, moving_as
from jaxmc.draws.cloud import in_a_row
from jaxmc.failure import warn_of
from jaxmc.model.discrete import Discrete
from jaxmc.model.target import Target
from jaxmc.trees import PyTree, select

_BISECTIONS = 20
_NEGLIGIBLE_AT_WALL = -7.0  # A log-density, beside the chain's own.
_LINES = 64
_PLACES = 64
_MOST_MISSED = 0.005
CLIFF = (
    "The derivative is NaN: proposals cross an edge where the density drops to zero, and autodiff "
    "cannot see how often. Declare the edge as a support and use mc.random_walk or mc.hmc, or give "
    "mc.metropolis a log_proposal."
)
CHAOS = (
    "The derivative is NaN: the chains are chaotic, and the slightest change grows until it would "
    "be all noise. Take shorter steps, or use mc.sample for derivatives by the model."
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


def has_kinks(target: Target, draws: PyTree) -> jax.Array:
    """Whether the density or its slope jumps between some of the `(chain, draw)` draws.

    A jump is a change that autodiff's derivatives on either side do not add up to.
    """
    space, rows = target.space, in_a_row(draws)
    chosen = np.linspace(0, len(jax.tree.leaves(rows)[0]) - 1, _LINES + 1).astype(int)
    ends = jax.vmap(space.unconstrain)(jax.tree.map(lambda x: x[chosen], rows))
    continuous = space.coordinates(lambda _, support: not isinstance(support, Discrete))

    def along(line: tuple[jax.Array, jax.Array]) -> jax.Array:
        start, step = line[0], (line[1] - line[0]) * continuous / _PLACES

        def height_and_slope(place: jax.Array) -> jax.Array:
            point = target.evaluate(start + place * step)
            return jnp.stack([point.log_density, point.gradient @ step])

        places = jnp.arange(_PLACES + 1.0)
        values, rates = jax.jvp(jax.vmap(height_and_slope), (places,), (jnp.ones_like(places),))
        changes, rounding = (
            jnp.diff(values, axis=0),
            8 * jnp.finfo(values.dtype).eps * abs(values[1:]),
        )
        missed = jnp.maximum(abs(changes - (rates[1:] + rates[:-1]) / 2) - rounding, 0)
        return jnp.where(jnp.isfinite(missed), jnp.stack([missed, abs(changes)]), 0).sum(1)

    missed, total = jax.lax.map(along, (ends[:-1], ends[1:])).sum(0)
    return (missed > _MOST_MISSED * total).any()


def steepness(run: Callable[[PyTree], tuple[PyTree, jax.Array]], inputs: PyTree) -> tuple[Any, Any]:
    """How fast a run's positions move, in their sds, and how fast its log-weights do, as the inputs
    that move all grow in proportion. Reverse mode cannot see that, so this goes forward."""
    leaves, structure = jax.tree.flatten(inputs)
    fixed = dict(enumerate(detached(leaves)))
    at = {i: fixed[i] for i, x in enumerate(leaves) if is_moving(x)}

    def of_moving(given: dict[int, Any]) -> tuple[list[jax.Array], jax.Array]:
        positions, log_weights = run(jax.tree.unflatten(structure, (fixed | given).values()))
        return list(filter(is_float, jax.tree.leaves(positions))), log_weights

    along = jax.tree.map(lambda x: jnp.where(jnp.isfinite(x), x, 0), at)
    (positions, _), (motions, scores) = jax.jvp(of_moving, (at,), (along,))
    speeds = [
        jnp.where(x.std((0, 1)) > 0, dot.std((0, 1)) / x.std((0, 1)), 0).max(initial=0)
        for x, dot in zip(positions, motions, strict=True)
    ]
    return jnp.stack(speeds).max(), scores.std()


def spoiled(x: jax.Array, failed: jax.Array, why: str) -> jax.Array:
    """`x`, but if it `failed` with a derivative of NaN, and a warning."""
    jax.debug.callback(lambda failed: warn_of([why] * bool(failed)), failed)
    return moving_as(x, x * jnp.where(failed, jnp.nan, 1))
