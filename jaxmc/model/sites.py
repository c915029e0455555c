"""A model whose one program gives its prior, its likelihood by site, and its named quantities."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxmc.model.program import Operations, Program
from jaxmc.trees import PyTree, pytree, static


class Densities(NamedTuple):
    log_prior: jax.Array
    log_jacobian: jax.Array  # Of the sites whose support moves with others.
    observed: dict[str, jax.Array]  # One term for each observation.


@pytree
class Sites:
    """A target's only term, so that its prior and its likelihood share their work."""

    densities: Program
    deterministic: Program
    dims: tuple[tuple[str, tuple[str | None, ...]], ...] = static()  # Names of the sites' axes.

    @property
    def operations(self) -> Operations:
        return self.densities.operations

    @property
    def derived_shapes(self) -> dict[str, Any]:
        return self.deterministic.operations.result

    def terms(self, position: PyTree) -> dict[str, jax.Array]:
        log_prior, log_jacobian, observed = self.densities(position)
        each = list(observed.values()) or [jnp.zeros(0)]
        joined = each[0] if len(each) == 1 else jnp.concatenate([x.ravel() for x in each])
        return {"log_prior": log_prior, "log_jacobian": log_jacobian, "log_likelihood": joined}

    def complete(self, position: PyTree) -> PyTree:
        return position | self.deterministic(position)
