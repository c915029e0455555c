"""How draws from a posterior respond to a change in its target."""

import jax
import jax.numpy as jnp

from jaxmc.derivatives import detached
from jaxmc.model.batch import map_points, points_first, points_last, tangents_where_weighty
from jaxmc.model.target import Target
from jaxmc.trees import PyTree


def with_derivatives(
    target: Target, values: PyTree, log_weights: jax.Array
) -> tuple[PyTree, jax.Array, jax.Array]:
    """The same draws and normalized weights, and zero to add to the evidence, all as functions of
    the target: draws hold still in unconstrained space, and their weights follow the density."""

    def at(free: jax.Array) -> tuple[PyTree, jax.Array]:
        return target.space.constrain(free)[0], target.unconstrained_log_density(free)

    free = map_points(detached(target.space).unconstrain, points_last(values))
    moves, scores = tangents_where_weighty(at, free, log_weights)
    gain = jax.nn.logsumexp(log_weights + scores) - jax.nn.logsumexp(log_weights)
    return jax.tree.map(jnp.add, values, points_first(moves)), log_weights + scores - gain, gain


def with_scores(target: Target, values: PyTree) -> tuple[PyTree, jax.Array, jax.Array]:
    """`with_derivatives` for equal weights, whose changes come as zeros."""
    count = len(jax.tree.leaves(values)[0])
    # XLA would take seconds to fold sums over a long constant.
    return with_derivatives(target, values, jax.lax.optimization_barrier(jnp.zeros(count)))
