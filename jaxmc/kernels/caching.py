"""Kernels that keep the log-density in their state, and how that cache is kept from going stale."""

import abc
from dataclasses import KW_ONLY
from functools import partial, reduce
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jaxmc.kernels.base import BlockKernel, OwnState
from jaxmc.model.target import Point
from jaxmc.trees import Key, PyTree, pytree, select


@pytree
class CachingState(OwnState):
    _: KW_ONLY
    point: Point
    own: PyTree  # Whatever else the kernel carries from step to step.
    # The position and the target's fingerprint that `point` is known to hold for. Only direct
    # calls keep these up; a bare `step` sets the second to zero, which no fingerprint is.
    seen: PyTree
    seal: jax.Array


class Caching(BlockKernel):
    # Whether `point` is in the block's unconstrained coordinates, or on the user's scale.
    unconstrained: ClassVar[bool] = True

    @abc.abstractmethod
    def evaluate(self, free: Any, position: PyTree) -> Point: ...

    @abc.abstractmethod
    def blank(self, point: Point) -> tuple[dict[str, jax.Array], PyTree]:
        """The `stats` and `own` of a state that has taken no step."""

    @property
    def footprint(self) -> int:
        # Without a gradient no array is kept for a backward pass; the ratio was found by timing.
        return max(1, self.target.largest_array // (1 if self.differentiates else 16))

    def init(self, position: PyTree) -> CachingState:
        position = self.start(position)
        value = self.block.selection.get(position)
        free = self.block.space.unconstrain(value) if self.unconstrained else None
        return self.new_state(position, self.evaluate(free, position))

    def new_state(self, position: PyTree, point: Point) -> CachingState:
        stats, own = self.blank(point)
        seal = jnp.zeros((), jnp.uint32)
        return CachingState(
            position, stats, owner=self.owner, point=point, own=own, seen=position, seal=seal
        )

    def refresh(self, state: CachingState) -> CachingState:
        position, free = self.target.space.as_position(state.position), None
        if self.unconstrained:
            space, value = self.block.space, self.block.selection.get(position)
            # Near a bound the cached coordinates are more exact than the position's inverse.
            close = partial(jnp.allclose, rtol=4 * jnp.finfo(space.dtype).eps, atol=0)
            unmoved = _all(jax.tree.map(close, value, space.constrain(state.point.free)[0]))
            free = jnp.where(unmoved, state.point.free, space.unconstrain(value))
        return state.replace(position=position, point=self.evaluate(free, position))

    def resume(self, key: Key, state: CachingState) -> CachingState:
        position = jax.tree.map(jnp.asarray, self.target.space.as_position(state.position))
        state, seal = state.replace(position=position), self.target.fingerprint() | 1
        holds = _all(jax.tree.map(jnp.array_equal, position, state.seen)) & (state.seal == seal)

        def recompute(carry: tuple[jax.Array, Point]) -> tuple[jax.Array, Point]:
            # Reading the carry keeps XLA from moving this work out of the loop.
            now = state.replace(position=select(carry[0], state.seen, position), point=carry[1])
            return jnp.array(True), self.refresh(now).point

        # Under `vmap` a `cond` would always run both ways; a loop runs only if some chain needs it.
        _, point = jax.lax.while_loop(lambda carry: ~carry[0], recompute, (holds, state.point))
        state = self.step(key, state.replace(point=point))
        return state.replace(seen=state.position, seal=seal)

    def stepped(self, state: CachingState, **changes: Any) -> CachingState:
        return state.replace(**changes, seal=jnp.zeros_like(state.seal))


def _all(tree: PyTree) -> jax.Array:
    return reduce(jnp.logical_and, jax.tree.leaves(tree))
