"""From one start to a peak of a log-density, and its curvature there.

Each round runs L-BFGS and measures the Hessian in coordinates whitened by the round before. That
squares away most of the bad conditioning, which float32 could not hold in one Hessian.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from jaxmc.model.batch import block_length
from jaxmc.trees import select

Density: TypeAlias = Callable[[jax.Array], jax.Array]

NO_CURVATURE = 1e-3

_ROUNDS = 12
_ITERATIONS = 200
_LEVEL_GRADIENT = 1e-2  # From here a Newton step does better.
_PATIENCE = 3
_SOFTEST = 1e-5  # Beside the largest, a smaller eigenvalue is left for the next round.
_ROUGHEST_CURVATURE = 0.02
_ROUGHEST_MODE = 0.1


class Peak(NamedTuple):
    free: jax.Array
    log_density: jax.Array
    factor: jax.Array  # Lower triangular, of the inverse Hessian where that was last positive.
    step: jax.Array  # The length of the last Newton step, in sds.
    change: jax.Array  # The largest relative change of curvature in the last round.
    curvature: jax.Array  # The smallest, scaled so that one is healthy.
    direction: jax.Array  # The size of each coordinate in the direction of that curvature.

    @property
    def is_level(self) -> jax.Array:
        return self.step < _ROUGHEST_MODE

    @property
    def converged(self) -> jax.Array:
        return self.is_level & (self.change < _ROUGHEST_CURVATURE)


def climb(density: Density, start: jax.Array, largest_array: int) -> Peak:
    eps, identity = jnp.finfo(start.dtype).eps, jnp.eye(len(start), dtype=start.dtype)

    def one_round(carry: Any) -> Any:
        count, stalled, factor, last = carry
        free, value = _lbfgs(density, last.free, factor)
        gradient, hessian = derivatives(density, free, factor, largest_array)
        root, curvature, direction = _inverse_root(hessian)
        step = root.T @ gradient
        moved = free + factor @ (root @ step)
        # Close to the mode, rounding hides the gain from a line search and not from the gradient.
        improved = density(moved)
        improved = jnp.where(improved < jnp.inf, improved, -jnp.inf)
        free, value = select(
            improved >= value - 1e-2 - 8 * eps * abs(value), (moved, improved), (free, value)
        )
        change = jnp.where(curvature > 0, abs(hessian - identity).max(), jnp.inf)
        direction, factor = abs(factor @ direction) / _widths(factor), factor @ root
        # Stretching a flat direction turns its curvature into noise of either sign.
        was_flat = (abs(last.curvature) < NO_CURVATURE) & last.is_level
        softest = select(was_flat, (last.curvature, last.direction), (curvature, direction))
        kept = jnp.where(curvature > _SOFTEST, factor, last.factor)
        peak = Peak(free, value, kept, jnp.linalg.norm(step), change, *softest)
        progress = (value > last.log_density + 1e-2) | (change < last.change / 2)
        return count + 1, jnp.where(progress, 0, stalled + 1), factor, peak

    def unfinished(carry: Any) -> jax.Array:
        count, stalled, _, peak = carry
        exact = (peak.step < 10 * eps**0.5) & (peak.change < 10 * eps**0.5)
        return (count < _ROUNDS) & (stalled < jnp.where(peak.converged, 1, _PATIENCE)) & ~exact

    far = jnp.full((), jnp.inf, start.dtype)
    unknown = Peak(start, -far, identity, far, far, far, jnp.ones_like(start))
    return jax.lax.while_loop(unfinished, one_round, (0, 0, identity, unknown))[-1]


def derivatives(
    density: Density, free: jax.Array, factor: jax.Array, largest_array: int
) -> tuple[jax.Array, jax.Array]:
    """The gradient and minus the Hessian in `z` of `density(free + factor @ z)`, at zero."""
    gradient, product = jax.linearize(jax.grad(density), free)
    products = jax.lax.map(product, factor.T, batch_size=block_length(largest_array))
    return gradient @ factor, -products @ factor


def _lbfgs(density: Density, origin: jax.Array, factor: jax.Array) -> tuple[jax.Array, jax.Array]:
    import optax  # Slow to import, and needed by nothing else.

    def loss(z: jax.Array) -> jax.Array:
        value = density(origin + factor @ z)
        return jnp.where(jnp.isfinite(value), -value, jnp.inf)

    # Backtracking needs only values, which keeps the program small.
    search = optax.scale_by_backtracking_linesearch(
        30, decrease_factor=0.3, increase_factor=jnp.inf
    )
    solver = optax.lbfgs(linesearch=search)

    def iterate(carry: Any) -> Any:
        count, _, z, state, best = carry
        value, gradient = jax.value_and_grad(loss)(z)
        update, state = solver.update(gradient, state, z, value=value, grad=gradient, value_fn=loss)
        going = (value < best[1]) & (jnp.linalg.norm(gradient) > _LEVEL_GRADIENT)
        return count + 1, going, z + update, state, select(value < best[1], (z, value), best)

    zero = jnp.zeros_like(origin)
    start = (0, True, zero, solver.init(zero), (zero, jnp.full((), jnp.inf, zero.dtype)))
    z, value = jax.lax.while_loop(lambda c: c[1] & (c[0] < _ITERATIONS), iterate, start)[-1]
    return origin + factor @ z, -value


def _inverse_root(hessian: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The factor of the inverse of |hessian|, its least scaled eigenvalue, and its vector."""
    broken = ~jnp.isfinite(hessian).all()
    hessian = jnp.where(broken, jnp.eye(len(hessian)), hessian)
    diagonal = abs(jnp.diag(hessian))
    unit = jnp.where(diagonal > 0, diagonal, 1) ** -0.5
    values, vectors = jnp.linalg.eigh(hessian * unit * unit[:, None])
    sizes = jnp.maximum(abs(values), _SOFTEST * jnp.maximum(abs(values).max(), 1))
    root = unit[:, None] * jnp.linalg.cholesky((vectors / sizes) @ vectors.T)
    return root, jnp.where(broken, jnp.nan, values[0]), unit * vectors[:, 0]


def _widths(factor: jax.Array) -> jax.Array:
    return jnp.linalg.norm(factor, axis=-1)
