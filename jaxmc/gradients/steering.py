"""Trade the motion of a proposal for a change in its probability, by shifting its normal noise.

For any smooth shift h(z), the derivative is unchanged if the noise moves by h and its
log-probability by div h - z · h. The shift affects only the variance, so it may be rough and ready.
Each `end` below maps noise to the proposal, in units where straight travel has slope one, and to
its log-ratio. Chains lie along the last axis.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxmc.derivatives import tangent_only
from jaxmc.kernels.noise import normal
from jaxmc.trees import Key

End = Callable[[jax.Array], tuple[jax.Array, jax.Array]]

_POWER_STEPS = 3
_UNLIKELY = 6.0  # Proposals whose log-ratio is far below minus this need no steering.


def shifted(
    key: Key, noise: jax.Array, shift: Callable[[jax.Array], jax.Array]
) -> tuple[jax.Array, jax.Array]:
    """The noise and its log-probability, moving as `shift` does. The divergence is Hutchinson's
    (1989) estimate, which is exact in one dimension and for a diagonal metric."""
    signs = jnp.where(normal(key, len(noise)) > 0, 1, -1).astype(noise.dtype)
    change, slope = jax.jvp(shift, (noise,), (signs,))
    return noise + tangent_only(change), (signs * slope - noise * change).sum(0)


def cancel_all(end: End, noise: jax.Array) -> jax.Array:
    """Holds a proposal that is one straight step."""
    return -end(noise)[0]


def cancel_growth(
    end: End, fixed_end: End, guess: jax.Array, live: jax.Array, noise: jax.Array
) -> jax.Array:
    """Holds a trajectory's end along its most sensitive direction, if that is unstable.

    It cannot be held in all: after half an orbit the noise has no say in where it ends. But in a
    stable direction, of slope at most one, motion dies away by itself. In an unstable one it would
    multiply with every accepted step, and there a small shift is enough to cancel it.
    """
    (_, log_ratio), linear = jax.linearize(fixed_end, noise)

    def forward(direction: jax.Array) -> jax.Array:
        return linear(direction)[0]

    def improve(_: int, direction: jax.Array) -> jax.Array:
        # The small term keeps it from vanishing where the slope is zero.
        direction = jax.linear_transpose(forward, noise)(forward(direction))[0] + direction / 100
        direction /= abs(direction).max(0)
        return direction / jnp.linalg.norm(direction, axis=0)

    direction = jax.lax.fori_loop(0, _POWER_STEPS, improve, guess)
    response = forward(direction)
    squared_slope = jnp.maximum((response**2).sum(0), 1)
    strength = (1 - squared_slope**-2) * jax.nn.sigmoid(log_ratio + _UNLIKELY) * live
    return -direction * (strength / squared_slope * response * end(noise)[0]).sum(0)
