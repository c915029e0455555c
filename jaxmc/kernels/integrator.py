"""The leapfrog integrator, for one chain or for many along a last axis."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxmc.adaptation.metrics import Metric
from jaxmc.model.target import Point, Target

# The outer kicks' share of a two-stage step (Blanes, Casas and Sanz-Serna 2014). 1/4 is leapfrog.
_TWO_STAGE_KICK = 0.2118


def leapfrog(
    target: Target,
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
        point = evaluate(target, free + step_size * metric.velocity(momentum))
        return point, momentum + share * step_size * metric.force(point.gradient)

    def inner_step(i: Any, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        share = jnp.where(i % 2 == 0, 2 * edge, 2 - 2 * edge) if two_stage else 1
        point, momentum = drift_and_kick(*carry, share)
        return point.free, momentum  # The density goes unused, so it is never computed.

    momentum = momentum + step_size * edge * metric.force(point.gradient)
    free, momentum = jax.lax.fori_loop(1, num_steps, inner_step, (point.free, momentum))
    return drift_and_kick(free, momentum, edge)


def evaluate(target: Target, free: jax.Array) -> Point:
    point: Point = each_chain(target.evaluate, free.ndim > 1)(free)
    return with_finite_gradient(point)


def with_finite_gradient(point: Point) -> Point:
    """Zero for any slope that is not finite.

    Leapfrog is reversible and keeps volume under any force that depends on position alone, so
    a gradient that autodiff gets as NaN slows a chain there but does not shut it out.
    """
    return point._replace(gradient=jnp.where(jnp.isfinite(point.gradient), point.gradient, 0))


def each_chain(function: Callable[..., Any], many: bool) -> Callable[..., Any]:
    return jax.vmap(function, in_axes=-1, out_axes=-1) if many else function
