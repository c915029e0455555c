"""Draws from a block's full conditional: the user's own, or by enumeration."""

import itertools
import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.derivatives import refuse_derivatives
from jaxmc.dist import Categorical
from jaxmc.kernels.accept import UNSEEN_DECISION
from jaxmc.kernels.base import BlockKernel, OwnState
from jaxmc.model.batch import run_sparingly
from jaxmc.model.block import Block, block_of
from jaxmc.model.program import Program
from jaxmc.model.target import Target
from jaxmc.randomness import fast_key, key_shape
from jaxmc.trees import Key, PyTree, list_names, pytree
from jaxmc.widening import remembered

_MOST_JOINT_VALUES = 64
_NUMBERS_AT_ONCE = 2048


@pytree
class Gibbs(BlockKernel):
    block: Block
    draw: Program

    def init(self, position: PyTree) -> OwnState:
        return OwnState(self.start(position), owner=self.owner)

    def refresh(self, state: OwnState) -> OwnState:
        return state.replace(position=self.target.space.as_position(state.position))

    @property
    def footprint(self) -> int:
        return self.draw.operations.largest_array_from(1 + len(self.target.space.supports))

    def step(self, key: Key, state: OwnState) -> OwnState:
        value = self.draw(key, state.position, self.target.data)
        return state.replace(position=self.block.put(state.position, value))

    def step_chains(self, key: Key, state: OwnState) -> OwnState:
        value = run_sparingly(self.draw, (key, state.position), self.target.data)
        return state.replace(position=self.block.put(state.position, value))


@pytree
class Enumeration(BlockKernel):
    """Draws all entries together if they have few joint values, and otherwise one at a time."""

    block: Block

    def init(self, position: PyTree) -> OwnState:
        position = self.start(position)
        stats = {"log_density": self.target.sparingly(Target.log_density, position)}
        return OwnState(position, stats, owner=self.owner)

    refresh = Gibbs.refresh

    def step(self, key: Key, state: OwnState) -> OwnState:
        supports: list[Any] = [support for _, support in self.block.space.supports]
        values = jax.tree.leaves(self.block.selection.get(state.position))
        codes = jnp.concatenate([s.index(x).ravel() for s, x in zip(supports, values, strict=True)])
        counts = np.repeat([len(s.values) for s in supports], [s.size for s in supports])

        def position_of(codes: jax.Array) -> PyTree:
            parts = jnp.split(codes, np.cumsum([s.size for s in supports[:-1]], dtype=int))
            pairs = zip(supports, parts, strict=True)
            value = [jnp.asarray(s.values)[part].reshape(s.shape) for s, part in pairs]
            return self.block.selection.put(state.position, value)

        def choose(key: Key, codes: jax.Array, variant: Any, allowed: jax.Array) -> Any:
            """Among `variant(i)` for each `allowed` i. With no finite density, it stays."""
            heights = jax.lax.map(
                lambda i: self.target.sparingly(Target.log_density, position_of(variant(i))),
                jnp.arange(len(allowed)),
                batch_size=max(1, _NUMBERS_AT_ONCE // self.target.largest_array),
            )
            heights = refuse_derivatives(heights, UNSEEN_DECISION)
            heights = jnp.where(allowed & jnp.isfinite(heights), heights, -jnp.inf)
            i = Categorical(logits=heights).sample(key)
            return jnp.where(i < 0, codes, variant(i)), heights[i]

        def update_entry(codes: jax.Array, entry: jax.Array) -> Any:
            allowed = jnp.arange(counts.max()) < jnp.asarray(counts)[entry]

            def variant(i: jax.Array) -> jax.Array:
                return jnp.where(jnp.arange(len(codes)) == entry, i.astype(codes.dtype), codes)

            return choose(jax.random.fold_in(fast_key(key), entry), codes, variant, allowed)

        if math.prod(counts.tolist()) <= _MOST_JOINT_VALUES:
            table = jnp.array(list(itertools.product(*map(range, counts))), codes.dtype)
            codes, height = choose(key, codes, lambda i: table[i], jnp.ones(len(table), bool))
        else:
            codes, heights = jax.lax.scan(update_entry, codes, jnp.arange(len(codes)))
            height = heights[-1]
        return state.replace(position=position_of(codes), stats={"log_density": height})


@remembered
def gibbs(target: Target, draw: Any = None, on: Any = None) -> Gibbs | Enumeration:
    """Replace a block by `draw(key, position[, data])`, a draw from its full conditional.

    Without `draw`, the block must be discrete, and its conditional is found by enumeration.
    """
    block = block_of(target, on)
    if draw is not None:
        conform = partial(block.selection.conform, "draw", position=target.space.shapes)
        return Gibbs(block, block.trace("draw", draw, key_shape(), conform))
    if continuous := [name for name in block.selection.names if name not in block.discrete_names]:
        raise ValueError(
            f"gibbs can enumerate only discrete parameters, not {list_names(continuous)}. "
            "Pass draw=, a draw from the full conditional, or name a discrete block with on=."
        )
    return Enumeration(block)
