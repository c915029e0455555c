"""Learn the step size from energy errors, and the trajectory's length from distance travelled."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxmc.products import matmul

_GROSS_ERROR = 10.0
# Gross errors at a wall do not fall with the step size, so stop once the others are this small.
_SMALLEST_TYPICAL_ERROR = 0.02

# A little under a quarter period of a unit Gaussian; leftover momentum carries on from there.
_LENGTH = 1.4
_FRICTION = 0.45
_PERSISTENCE_RANGE = (0.1, 0.42)


class Spread(NamedTuple):
    """Standard deviations of the whitened posterior, as far as chains travel in a few steps."""

    typical: jax.Array
    widest: jax.Array


def step_size_ratio(energy_errors: jax.Array, rounding: ArrayLike, tolerated: float) -> jax.Array:
    """By how much to multiply the step size. Errors up to `rounding` are not its fault.

    Unlike the acceptance rate, the `tolerated` root-mean-square error also notices a few gross
    errors, the mark of a neck that the steps are too long for.
    """
    finite = jnp.isfinite(energy_errors)
    errors = jnp.fmin(jnp.maximum(abs(energy_errors) - rounding, 1e-4), _GROSS_ERROR)
    typical = jnp.exp(jnp.log(errors).mean(where=finite))
    room = tolerated / jnp.sqrt((errors**2).mean())
    return jnp.fmax(room, _SMALLEST_TYPICAL_ERROR / typical) ** (1 / 3)


def measure_spread(travels: jax.Array, guesses: jax.Array) -> tuple[Spread, jax.Array]:
    """The spread shown by whitened `travels`, and the last two guesses of the widest direction.

    Its width is measured along the older guess. The newer was fitted to travels that end where
    these begin, so it would look wide by chance.
    """
    older, newer = guesses
    variances = jnp.maximum((travels**2).mean(1) / 2, 1e-30)
    widest = jnp.maximum((matmul(older, travels) ** 2).mean() / 2, variances.mean())
    spread = Spread(jnp.exp(jnp.log(variances).mean() / 2), jnp.sqrt(widest))
    pulled = newer
    for _ in range(2):
        pulled = _unit(matmul(travels, matmul(pulled, travels)))
    pulled = _unit(newer / 2 + pulled)
    return spread, jnp.stack([newer, jnp.where(jnp.isfinite(pulled).all(), pulled, newer)])


def first_guesses(size: int, dtype: jnp.dtype) -> jax.Array:
    return jnp.stack([_unit(jnp.cos(jnp.arange(size, dtype=dtype)))] * 2)


def trajectory_length(spread: Spread) -> jax.Array:
    """Between what the widest direction needs and what would swing the others to their mirror."""
    compromise = _LENGTH * spread.typical**0.6 * spread.widest**0.4
    return jnp.maximum(compromise, spread.widest / 2)


def persistence(spread: Spread, length: jax.Array) -> jax.Array:
    """The share of momentum to keep after each trajectory: enough to cross the widest direction.

    A whitened Gaussian has width one. Any excess marks a curved posterior, whose slow directions
    gain more from momentum than their width suggests.
    """
    angle = jnp.minimum(length / spread.widest, jnp.pi / 2)
    curved = jnp.clip(2.5 * (spread.widest - 1) + _PERSISTENCE_RANGE[0], *_PERSISTENCE_RANGE)
    return jnp.maximum(curved, jnp.minimum(jnp.cos(angle), jnp.exp(-_FRICTION * angle)))


def _unit(vector: jax.Array) -> jax.Array:
    return vector / jnp.linalg.norm(vector)
