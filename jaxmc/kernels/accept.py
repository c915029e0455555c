"""The Metropolis decision."""

from typing import TypeVar

import jax
import jax.numpy as jnp

from jaxmc.derivatives import refuse_derivatives
from jaxmc.trees import select

T = TypeVar("T")

UNSEEN_DECISION = (
    "Autodiff would miss this kernel's accept/reject decisions and give a wrong derivative. "
    "mc.run includes them for random_walk, mala, metropolis and hmc with num_steps, and mc.sample "
    "gives derivatives by the model for every kernel. Or apply jax.lax.stop_gradient."
)


def accept_or_stay(
    uniform: jax.Array, log_ratio: jax.Array, proposal: T, current: T
) -> tuple[T, jax.Array]:
    """The next value, given a uniform draw from [0, 1), and the probability of accepting."""
    log_ratio = refuse_derivatives(log_ratio, UNSEEN_DECISION)
    probability = acceptance(log_ratio)
    return select(is_accepted(uniform, probability), proposal, current), probability


def acceptance(log_ratio: jax.Array) -> jax.Array:
    """A ratio that is not finite, +inf included, comes from a failed evaluation and is refused."""
    return jnp.where(jnp.isfinite(log_ratio), jnp.exp(jnp.minimum(log_ratio, 0)), 0)


def is_accepted(uniform: jax.Array, probability: jax.Array) -> jax.Array:
    # A float32 draw is exactly 0 once in 2²³ times, which must not let every proposal through.
    return 1 - uniform <= probability
