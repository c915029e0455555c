"""The leapfrog integrator, for one chain or for many along a last axis."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxmc.adaptation.metrics import Metric
from jaxmc.model.target import Point

Evaluate = Callable[[jax.Array], Point]

# The outer kicks' share of a two-stage step (Blanes, Casas and Sanz-Serna 2014). 1/4 is leapfrog.
_TWO_STAGE_KICK = 0.2118


def leapfrog(
    evaluate: Evaluate,
    metric: Metric,
    point: Point,
    momentum: jax.Array,
    step_size: jax.Array,
    num_steps: jax.Array | int,
    two_stage: bool = False,
) -> tuple[Point, jax.Array]:
    """Follow Hamilton's equations for `num_steps` steps, at one gradient each.

    With `two_stage`, an even number of steps is taken in pairs with unequal kicks. That is more
    accurate and less stable, which pays in high dimensions, where accuracy limits the step.
    """
    edge = 2 * _TWO_STAGE_KICK if two_stage else 0.5

    def drift_and_kick(free: jax.Array, momentum: jax.Array, share: Any) -> tuple[Point, jax.Array]:
        point = evaluate(free + step_size * metric.velocity(momentum))
        return point, momentum + share * step_size * metric.force(point.gradient)

    def inner_step(i: Any, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        share = jnp.where(i % 2 == 0, 2 * edge, 2 - 2 * edge) if two_stage else 1
        point, momentum = drift_and_kick(*carry, share)
        return point.free, momentum  # The density goes unused, so it is never computed.

    momentum = momentum + step_size * edge * metric.force(point.gradient)
    carry = point.free, momentum
    if not isinstance(num_steps, int) or num_steps > 1:
        carry = jax.lax.fori_loop(1, num_steps, inner_step, carry)
    return drift_and_kick(*carry, edge)


def with_finite_gradient(point: Point) -> Point:
    """Zero for any slope that is not finite.

    Leapfrog is reversible and keeps volume under any force that depends on position alone, so
    a gradient that autodiff gets as NaN slows a chain there but does not shut it out.
    """
    return point._replace(gradient=jnp.where(jnp.isfinite(point.gradient), point.gradient, 0))
