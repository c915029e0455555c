"""Metrics, each stored as a factor A of the inverse mass matrix A Aᵀ.

Momentum lives in whitened coordinates, where it is standard normal. Any A gives a valid sampler,
so rounding in an ill-conditioned metric costs speed but never correctness. Each method takes one
vector, or a matrix of them as columns.
"""

from functools import partial
from typing import TypeAlias

import jax
import jax.numpy as jnp

from jaxmc.products import matmul, times_columns
from jaxmc.trees import pytree

_MOST_SOLVED = 8192


def scale_rows(factors: jax.Array, x: jax.Array) -> jax.Array:
    return jnp.expand_dims(factors, range(1, x.ndim)) * x


@pytree
class Diagonal:
    scale: jax.Array

    def velocity(self, momentum: jax.Array) -> jax.Array:
        """A p."""
        return scale_rows(self.scale, momentum)

    def force(self, gradient: jax.Array) -> jax.Array:
        """Aᵀ g."""
        return scale_rows(self.scale, gradient)

    def whiten(self, moves: jax.Array) -> jax.Array:
        """A⁻¹ x."""
        return scale_rows(1 / self.scale, moves)


@pytree
class Dense:
    factor: jax.Array  # Lower triangular.

    def velocity(self, momentum: jax.Array) -> jax.Array:
        return times_columns(self.factor, momentum)

    def force(self, gradient: jax.Array) -> jax.Array:
        return times_columns(self.factor.T, gradient)

    def whiten(self, moves: jax.Array) -> jax.Array:
        solve = partial(jax.lax.linalg.triangular_solve, self.factor, left_side=True, lower=True)
        if moves.size <= _MOST_SOLVED * len(moves):
            return solve(moves)
        # Devices can share the columns of a product, and not those of a solve.
        return matmul(solve(jnp.eye(len(moves), dtype=moves.dtype)), moves)


@pytree
class LowRank:
    """A diagonal scale, after stretching a few orthonormal directions (the columns of `basis`)."""

    scale: jax.Array
    basis: jax.Array
    stretch: jax.Array

    def velocity(self, momentum: jax.Array) -> jax.Array:
        return scale_rows(self.scale, self._stretched(momentum, self.stretch))

    def force(self, gradient: jax.Array) -> jax.Array:
        return self._stretched(scale_rows(self.scale, gradient), self.stretch)

    def whiten(self, moves: jax.Array) -> jax.Array:
        return self._stretched(scale_rows(1 / self.scale, moves), 1 / self.stretch)

    def _stretched(self, x: jax.Array, factors: jax.Array) -> jax.Array:
        return x + matmul(self.basis * (factors[None] - 1), matmul(self.basis.T, x))


Metric: TypeAlias = Diagonal | Dense | LowRank
