"""Metropolis-Hastings with the user's proposal, on the user's scale."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.dist.proposal import as_proposal
from jaxmc.kernels.accept import accept_or_stay
from jaxmc.kernels.caching import Caching, CachingState
from jaxmc.kernels.noise import split
from jaxmc.model.block import Block, block_of
from jaxmc.model.program import Program
from jaxmc.model.target import Point, Target
from jaxmc.randomness import fast_key, key_shape
from jaxmc.trees import Key, PyTree, is_traced, pytree, static
from jaxmc.widening import remembered


@pytree
class Metropolis(Caching):
    block: Block
    propose: Program
    log_proposal: Program | None  # None if it is symmetric.
    # Whether `log_proposal` closes over every tracer that `propose` does.
    shares_tuning: bool = static(default=False)

    unconstrained = False

    def evaluate(self, free: Any, position: PyTree) -> Point:
        return Point(free, self.target.sparingly(Target.log_density, position), None)

    def blank(self, point: Point) -> tuple[dict[str, jax.Array], None]:
        return acceptance_stats(point, jnp.zeros_like(point.log_density)), None

    def step(self, key: Key, state: CachingState) -> CachingState:
        position, uniform = self.proposal(key, state.position)
        proposal = self.evaluate(None, position)
        log_ratio = proposal.log_density - state.point.log_density
        log_ratio += self.log_correction(state.position, position)
        (position, point), acceptance = accept_or_stay(
            uniform,
            log_ratio,
            (position, proposal),
            (state.position, state.point),
        )
        stats = acceptance_stats(point, acceptance)
        return self.stepped(state, position=position, point=point, stats=stats)

    def proposal(self, key: Key, position: PyTree) -> tuple[PyTree, jax.Array]:
        """The proposed position, and a uniform for the decision."""
        propose_key, accept_key = split(key, 2)
        value = self.propose(propose_key, position, self.target.data)
        return self.block.put(position, value), jax.random.uniform(fast_key(accept_key))

    def log_correction(self, origin: PyTree, destination: PyTree) -> jax.Array:
        """Hastings's, or -inf outside the support, where a density need not vanish."""
        correction: Any = 0.0
        if self.log_proposal is not None:
            correction = self.log_chance(destination, origin) - self.log_chance(origin, destination)
        inside = self.block.space.contains(self.block.selection.get(destination))
        return jnp.where(inside, correction, -jnp.inf)

    def log_chance(self, origin: PyTree, destination: PyTree) -> jax.Array:
        assert self.log_proposal is not None
        return self.log_proposal(self.block.selection.get(destination), origin, self.target.data)


@remembered
def metropolis(
    target: Target,
    propose: Any,
    log_proposal: Any = None,
    symmetric: bool = False,
    *,
    on: Any = None,
) -> Metropolis:
    """Metropolis-Hastings. `propose(key, position[, data])` returns the block's proposed value.

    `log_proposal(value, position[, data])` is the log-density of proposing `value` from
    `position`; an array of terms is summed. Give either that or `symmetric=True`.
    """
    block = block_of(target, on)
    if np.ndim(symmetric) or (log_proposal is None) != bool(symmetric):
        raise ValueError(
            "Give exactly one of log_proposal= and symmetric=True: without the Hastings "
            "correction, a proposal that is not symmetric gives a wrong posterior."
        )
    conform = partial(block.selection.conform, "propose", position=target.space.shapes)
    forward = block.trace("propose", propose, key_shape(), conform)
    if symmetric:
        return Metropolis(block, forward, None)
    density = block.trace("log_proposal", log_proposal, block.space.shapes, jnp.sum)
    shared = set(map(id, density.constants))
    tuning = {id(x) for x in forward.constants if is_traced(x)}
    return Metropolis(block, forward, density, tuning <= shared)


@remembered
def independence(target: Target, proposal: Any, *, on: Any = None) -> Metropolis:
    """Metropolis-Hastings from a fixed `proposal`, which must cover the block's posterior.

    It is any object with `sample(key, shape)` and `log_prob(x)`, or a pytree of them.
    """
    draw, log_prob = as_proposal(proposal, block_of(target, on).space.shapes)
    return metropolis(target, lambda key, *_: draw(key), lambda value, *_: log_prob(value), on=on)


def acceptance_stats(point: Point, acceptance: jax.Array) -> dict[str, jax.Array]:
    return {"log_density": point.log_density, "acceptance_rate": acceptance}
