"""The Metropolis decision."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jaxmc.trees import select

T = TypeVar("T")


def accept_or_stay(
    uniform: jax.Array, log_ratio: jax.Array, proposal: T, current: T
) -> tuple[T, jax.Array]:
    """The next value, given a uniform draw from [0, 1), and the probability of accepting.

    A ratio that is not finite, +inf included, comes from a failed evaluation and is refused.
    """
    log_ratio = refuse_derivatives(log_ratio)
    probability = jnp.where(jnp.isfinite(log_ratio), jnp.exp(jnp.minimum(log_ratio, 0)), 0)
    # A float32 draw is exactly 0 once in 2²³ times, which must not let every proposal through.
    accepted = 1 - uniform <= probability
    return select(accepted, proposal, current), probability


@jax.custom_jvp
def refuse_derivatives(log_ratio: jax.Array) -> jax.Array:
    return log_ratio


@refuse_derivatives.defjvp
def _(primals: Any, tangents: Any) -> Any:
    raise NotImplementedError(
        "jaxmc does not differentiate through sampling: autodiff would miss the accept/reject "
        "decisions and give a wrong derivative. Apply jax.lax.stop_gradient to its inputs."
    )
