"""Batches of proposals with their weights, from the user's distribution or from a fitted one."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxmc.approximate.adaptive import fit_mixture
from jaxmc.approximate.gaussian import Gaussian
from jaxmc.approximate.mixture import Mixture, Weighed, weigh, weigh_points
from jaxmc.approximate.modes import MOST_COORDINATES, discrete_coordinates, require_few_coordinates
from jaxmc.derivatives import detached
from jaxmc.diagnostics import weighted
from jaxmc.dist.proposal import as_proposal, holds_only_arrays
from jaxmc.model.batch import block_length, map_points, points_last
from jaxmc.model.discrete import Discrete
from jaxmc.model.program import Program, trace
from jaxmc.model.target import Target
from jaxmc.normals import standard_normal
from jaxmc.randomness import key_shape, open_uniform, standard_key
from jaxmc.trees import Key, PyTree, pytree

_PROBES = 512
_DRAWS_PER_PROBE = 16
_PROBE_STEP = 0.5  # In posterior sds.


@pytree
class Fitted:
    mixture: Mixture
    missed: jax.Array  # The share of the modes that are out of its reach.

    def ready(self, target: Target, count: int) -> "Fitted":
        return self

    def propose(self, key: Key, target: Target, count: int) -> Weighed:
        return weigh_points(self.mixture, target, self.mixture.draw(key, count))[0]

    def uncovered(
        self, key: Key, target: Target, positions: PyTree, log_ratio: jax.Array
    ) -> jax.Array:
        return self.missed


@pytree
class Given:
    """The user's proposal, as a pytree of arrays."""

    proposal: PyTree

    def ready(self, target: Target, count: int) -> "Frozen":
        return freeze(self.proposal, target, count)


@pytree
class Frozen:
    """The user's proposal, traced for batches of one length."""

    draw: Program
    log_prob: Program

    def ready(self, target: Target, count: int) -> "Frozen":
        return self

    def propose(self, key: Key, target: Target, count: int) -> Weighed:
        drawn = points_last(self.draw(standard_key(jax.random.key_data(key))))
        positions, log_density, log_proposal = map_points(partial(self._densities, target), drawn)
        log_ratio = jnp.where(log_density == -jnp.inf, log_density, log_density - log_proposal)
        return weigh(positions, log_density, log_ratio)

    def uncovered(
        self, key: Key, target: Target, positions: PyTree, log_ratio: jax.Array
    ) -> jax.Array:
        """The chance that a short Metropolis step from the posterior goes where no proposal can."""
        pick_key, key = jax.random.split(key)
        # One probe from each column, by weight, stands for the column's whole weight.
        count = min(_PROBES, len(log_ratio))
        depth = min(len(log_ratio) // count, _DRAWS_PER_PROBE)
        rows = weighted.normalize(log_ratio[: depth * count])[0].reshape(depth, count)
        below = jnp.tri(depth) @ rows
        space, weights = target.space, below[-1]
        row = (below < open_uniform(pick_key, (count,)) * weights).sum(0)
        positions = jax.tree.map(lambda x: x[..., count * row + jnp.arange(count)], positions)
        free = map_points(space.unconstrain, positions)
        steps = _PROBE_STEP * weighted.spread(free, weights)[1]
        steps = jnp.where(discrete_coordinates(target), 1, steps)
        moved = free + steps[:, None] * standard_normal(key, free.shape)

        def at(free: jax.Array) -> tuple[jax.Array, jax.Array]:
            position, log_jacobian = space.constrain(free)
            _, log_density, log_proposal = self._densities(target, position)
            return log_density + log_jacobian, log_proposal

        density, log_proposal = map_points(at, jnp.concatenate([free, moved], axis=1))
        before, after = jnp.split(density, 2)
        chance = weights * jnp.exp(jnp.minimum(after - before, 0))
        return jnp.where((chance > 0) & (log_proposal[len(weights) :] == -jnp.inf), chance, 0).sum()

    def _densities(self, target: Target, value: PyTree) -> tuple[PyTree, jax.Array, jax.Array]:
        position = jax.tree.map(lambda like, x: x.astype(like.dtype), target.space.shapes, value)
        # A density need not vanish outside the support that was declared for it.
        log_density = jnp.where(
            target.space.contains(value), target.log_density(position), -jnp.inf
        )
        return position, log_density, self.log_prob(position)


Source = Fitted | Given | Frozen


def source_of(
    key: Key, proposal: Any, target: Target, count: int, method: str, adapt: bool = True
) -> Source:
    """What `jit` can take as an argument, to propose `count` points at a time."""
    if proposal is None:
        require_few_coordinates(target, f"Without a proposal, {method}")
        return Fitted(*fit_mixture(key, detached(target)))
    adapt &= target.space.size <= MOST_COORDINATES
    if adapt and isinstance(proposal, Gaussian) and _same_space(proposal, target):
        return Fitted(*fit_mixture(key, *detached((target, proposal.unconstrained))))
    if holds_only_arrays(proposal):
        return Given(proposal)
    return freeze(proposal, target, count)  # It may change between calls where JAX cannot see.


def batch_length(target: Target) -> int:
    """Proposals need several arrays each, and `map_points` takes care of a large density."""
    return block_length(8 * target.space.size)


def freeze(proposal: PyTree, target: Target, count: int) -> Frozen:
    shapes = target.space.shapes
    draw, log_prob = as_proposal(proposal, shapes, (count,))
    program = trace(draw, key_shape(), source=type(proposal))
    drawn = program.operations.result
    wanted = jax.tree.map(lambda like: (count, *like.shape), shapes)
    if (given := jax.tree.map(lambda x: x.shape, drawn)) != wanted:
        raise ValueError(
            f"proposal.sample(key, ({count},)) must give the shapes {wanted}, got {given}."
        )
    for (name, support), x in zip(target.space.supports, jax.tree.leaves(drawn), strict=True):
        if x.dtype.kind != "f" and not isinstance(support, Discrete):
            raise ValueError(f"{name} needs a continuous proposal, but its draws are {x.dtype}.")
    return Frozen(program, trace(log_prob, shapes))


def _same_space(fit: Gaussian, target: Target) -> bool:
    return bool(jax.tree.structure(fit.space) == jax.tree.structure(target.space))  # type: ignore[operator]
