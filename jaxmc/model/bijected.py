"""Supports that NumPyro has and jaxmc does not, through NumPyro's own transforms."""

import math
from contextlib import nullcontext
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxmc.extras import optional
from jaxmc.failure import one_of
from jaxmc.model.supports import TOLERANCE, Shape, Support
from jaxmc.trees import is_traced, pytree, static

# Names in `numpyro.distributions.constraints`, with the entries of a matrix that can vary.
CONSTRAINTS: dict[str, Any] = {
    "corr_cholesky": lambda row, column: (row >= column) & (row > 0),
    "corr_matrix": np.not_equal,
    "l1_ball": None,
    "lower_cholesky": np.greater_equal,
    "ordered_vector": None,
    "positive_definite": None,
    "positive_ordered_vector": None,
    "scaled_unit_lower_cholesky": np.greater_equal,
    "simplex": None,
    "softplus_lower_cholesky": np.greater_equal,
    "zero_sum": None,
}


@pytree
class Bijected(Support):
    """It holds its constraint by name, so that a grid over it can be saved."""

    constraint: str = static()
    event_axes: int = static()
    shape: Shape = static()
    free_shape: Shape = static()

    @property
    def size(self) -> int:
        return math.prod(self.free_shape)

    @property
    def varies(self) -> np.ndarray:
        if (is_free := CONSTRAINTS[self.constraint]) is None:
            return super().varies
        return np.broadcast_to(is_free(*np.indices(self.shape[-2:])), self.shape)

    def constrain(self, free: jax.Array) -> tuple[jax.Array, ArrayLike]:
        transform, free = self._transform, free.reshape(self.free_shape)
        value = transform(free)
        return value, jnp.sum(transform.log_abs_det_jacobian(free, value))

    def unconstrain(self, value: jax.Array) -> jax.Array:
        return self._transform.inv(value).ravel()

    def contains(self, value: Any) -> Any:
        # NumPyro's own tests refuse some values that float32 has merely rounded.
        with nullcontext() if is_traced(value) else jax.ensure_compile_time_eval():
            free = self._transform.inv(jnp.asarray(value))
            is_back = abs(self._transform(free) - value) <= TOLERANCE * (1 + abs(value).max())
            return jnp.isfinite(free).all() & is_back.all()

    def describe(self) -> str:
        return f"within NumPyro's constraints.{self.constraint}"

    @property
    def _transform(self) -> Any:
        distributions = optional("numpyro.distributions", "numpyro")
        name = one_of("constraint", self.constraint, CONSTRAINTS)
        constraint = getattr(distributions.constraints, name)
        return distributions.biject_to(
            constraint(self.event_axes) if name == "zero_sum" else constraint
        )
