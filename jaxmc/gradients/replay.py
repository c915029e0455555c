"""Make a step's proposal again, this time with derivatives. Chains lie along the last axis.

A derivative can act on a proposal in two ways. Either the proposal is *held* where it fell, and
its probability changes; or its random numbers are held, and it *follows* them. Holding is right
for any density and any summary, and nothing builds up from step to step, so it comes first.
"""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeGuard

import jax
import jax.numpy as jnp

from jaxmc.derivatives import detached, is_float, moving_as, tangent_only
from jaxmc.gradients.hazards import crosses_cliff
from jaxmc.kernels.accept import acceptance
from jaxmc.kernels.base import each_chain
from jaxmc.kernels.caching import CachingState
from jaxmc.kernels.directed import RandomWalk
from jaxmc.kernels.hamiltonian import energy_error
from jaxmc.kernels.hmc import HMC
from jaxmc.kernels.metropolis import Metropolis
from jaxmc.kernels.noise import normal, split
from jaxmc.model.jumps import guard_jumps, is_smooth
from jaxmc.model.target import Point
from jaxmc.trees import Key, PyTree, select

Replayable = RandomWalk | HMC | Metropolis

# A proposal this unlikely may have overflowed, and its NaN would survive a weight of zero.
_NEVER_ACCEPTED = 1e-10
_ROUGH_PROPOSAL = (
    "propose compares or rounds something that is being differentiated, where autodiff would see "
    "no slope. Give log_proposal, the whole log-density of a proposal, with the same tuning."
)


class Replay(NamedTuple):
    position: PyTree
    squared_jump: jax.Array
    acceptance: jax.Array  # Without its derivative.
    uniform: jax.Array
    log_ratio: jax.Array  # This and the next are zeros, with the derivatives of what they name.
    log_chance: jax.Array  # Of the proposal.
    met_wall: jax.Array  # A followed proposal crossed a cliff, which autodiff cannot see.


def can_replay(kernel: Any) -> TypeGuard[Replayable]:
    if isinstance(kernel, HMC):
        return bool(kernel.given.num_steps)
    return isinstance(kernel, RandomWalk | Metropolis)


def replay(
    kernel: Replayable,
    key: Key,
    state: CachingState,
    position: PyTree,
    *,
    is_last: bool = False,
    sign: int = 1,
) -> Replay:
    """Of the step from `state`, where `position` is its position with derivatives.

    If it `is_last`, nothing can build up, and following is the less noisy way. A `sign` of -1
    gives the proposal that the opposite noise would have made.
    """
    if isinstance(kernel, Metropolis):
        return _of_metropolis(kernel, key, state, position)
    block, fixed = kernel.block, detached(kernel)
    free = each_chain(block.space.unconstrain, True)(block.selection.get(position))
    path = _Path.of(kernel, key, state, moving_as(state.point.free, free), position)
    noise = sign * path.noise
    drawn, log_ratio = detached(path).travel(noise)
    chance, holds = acceptance(log_ratio), path.is_straight and not is_last
    live = chance > _NEVER_ACCEPTED
    noise, log_chance = path.hold(key, noise) if holds else (noise, jnp.zeros_like(chance))
    end, log_ratio = path.travel(noise, live.astype(noise.dtype), holds)

    def height(free: jax.Array) -> jax.Array:
        return each_chain(fixed.block.log_density, True)(free, state.position)

    return Replay(
        each_chain(block.at, True)(end, position),
        ((end - path.free) ** 2).sum(0),
        chance,
        path.uniform,
        tangent_only(log_ratio),
        tangent_only(log_chance),
        crosses_cliff(not holds and ~live, height, state.point.free, drawn),
    )


class _Path(NamedTuple):
    """A proposal as a function of its normal noise."""

    kernel: RandomWalk | HMC
    free: jax.Array
    position: PyTree
    noise: jax.Array
    step_size: Any
    uniform: jax.Array

    @classmethod
    def of(
        cls, kernel: RandomWalk | HMC, key: Key, state: CachingState, free: Any, position: PyTree
    ) -> "_Path":
        if isinstance(kernel, HMC):
            step_size = kernel.step_size * state.own.step_factor
            return cls(kernel, free, position, *kernel.launch(key, state.own, step_size))
        noise, uniform = kernel.launch(key)
        return cls(kernel, free, position, noise, 1, uniform)

    @property
    def is_straight(self) -> bool:
        return isinstance(self.kernel, RandomWalk) or self.kernel.given.num_steps == 1

    def travel(self, noise: jax.Array, fraction: Any = 1, holds: bool = False) -> tuple[Any, Any]:
        """The proposal and its log-ratio, with steps this `fraction` as long."""
        kernel, start = self.kernel, self.kernel.evaluate(self.free, self.position)

        def evaluate(free: jax.Array) -> Point:
            return kernel.evaluate(detached(free) if holds else free, self.position)

        if isinstance(kernel, RandomWalk):
            end = evaluate(self.free + fraction * kernel.metric.velocity(noise))
            return end.free, end.log_density - start.log_density
        end, momentum = kernel.trajectory(evaluate, start, noise, fraction * self.step_size)
        return end.free, -energy_error(start, noise, end, momentum)

    def hold(self, key: Key, noise: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The noise, moving by the h that keeps a straight step's end in place; and the step's
        log-probability, which then moves by div h - noise · h."""
        metric, step_size = detached((self.kernel.metric, self.step_size))

        def shift(noise: jax.Array) -> jax.Array:
            return -metric.whiten(self.travel(noise)[0]) / step_size

        # Hutchinson's (1989) estimate of a divergence, exact unless a dense metric moves.
        signs = jnp.where(normal(split(key, 1)[0], len(noise)) > 0, 1, -1).astype(noise.dtype)
        change, slope = jax.jvp(shift, (noise,), (signs,))
        return noise + tangent_only(change), (signs * slope - noise * change).sum(0)


def _of_metropolis(kernel: Metropolis, key: Key, state: CachingState, position: PyTree) -> Replay:
    many, fixed = partial(each_chain, many=True), detached(kernel)
    selection, holds = kernel.block.selection, _can_hold(kernel)

    def log_ratio(kernel: Metropolis, origin: PyTree, end: PyTree) -> jax.Array:
        change = kernel.target.log_density(end) - kernel.target.log_density(origin)
        return change + kernel.log_correction(origin, end)

    def height(there: PyTree) -> jax.Array:
        target = fixed.target
        return jnp.where(target.space.contains(there), target.log_density(there), -jnp.inf)

    drawn, uniform = many(fixed.proposal)(key, state.position)
    chance = acceptance(many(partial(log_ratio, fixed))(state.position, drawn))
    if holds:
        proposed = selection.put(position, selection.get(drawn))
        log_chance = many(kernel.log_chance)(position, proposed)
    else:
        arguments = key, position, kernel.target.data
        propose, (_, position, _) = guard_jumps(_ROUGH_PROPOSAL, kernel.propose, *arguments)
        proposed = many(replace(kernel, propose=propose).proposal)(key, position)[0]
        log_chance = jnp.zeros_like(chance)
    live = chance > _NEVER_ACCEPTED
    proposed = select(live, proposed, position)
    pairs = zip(jax.tree.leaves(proposed), jax.tree.leaves(position), strict=True)
    squares = [((y.astype(float) - x) ** 2).reshape(-1, len(live)) for y, x in pairs]
    follows = not holds and any(map(is_float, jax.tree.leaves(selection.get(drawn))))
    return Replay(
        proposed,
        jnp.concatenate(squares).sum(0),
        chance,
        uniform,
        tangent_only(many(partial(log_ratio, kernel))(position, proposed)),
        tangent_only(log_chance),
        crosses_cliff(follows and ~live, many(height), state.position, drawn),
    )


def _can_hold(kernel: Metropolis) -> bool:
    """It needs the density in full, on a support that stays put. Neither a uniform proposal's
    is that, nor one without the terms that cancel in the Hastings ratio."""
    density = kernel.log_proposal
    if density is None or not kernel.shares_tuning:
        return False
    reads_value = any(density.operations.reads[: len(kernel.block.selection.names)])
    return not is_smooth(kernel.propose) or (is_smooth(density) and reads_value)
