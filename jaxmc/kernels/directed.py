"""Kernels that need no gradient: they move along a random direction, from a learned ellipsoid."""

import abc
from dataclasses import replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.adaptation import ellipsoid
from jaxmc.adaptation.ellipsoid import Goal, Trial
from jaxmc.adaptation.metrics import Dense, Diagonal
from jaxmc.dist.arguments import POSITIVE, numbers
from jaxmc.kernels.accept import accept_or_stay
from jaxmc.kernels.base import Tuned, each_chain
from jaxmc.kernels.caching import Caching, CachingState
from jaxmc.kernels.metropolis import acceptance_stats
from jaxmc.kernels.noise import normal, uniforms
from jaxmc.model.block import Block, continuous_block
from jaxmc.model.target import Point, Target
from jaxmc.trees import Key, PyTree, pytree, select, static
from jaxmc.widening import remembered

_MOST_WIDTHS = 16
_MOST_EVALUATIONS = 100
# A move of this share of the width counts as half a success, so the width settles near 4 sds.
_GOOD_SLICE_MOVE = 0.2


@pytree
class Directed(Caching):
    """`step` takes one chain, or many along the last axis."""

    block: Block
    metric: Diagonal | Dense
    is_given: bool = static()

    @classmethod
    def untuned(cls, block: Block, name: str, scale: Any) -> Self:
        space = block.space
        scales = numbers(name, space.size**-0.5 if scale is None else scale, POSITIVE)
        if scales.shape not in ((), (space.size,)):
            raise ValueError(
                f"{name} must be one number, or one for each of {space.size} unconstrained "
                f"coordinates; got shape {scales.shape}."
            )
        diagonal = jax.device_put((scales + np.zeros(space.size)).astype(space.dtype))
        return cls(block, Diagonal(diagonal), scale is not None)

    @abc.abstractmethod
    def transition(
        self, key: Key, start: Point, position: PyTree
    ) -> tuple[Point, dict[str, jax.Array], Trial]: ...

    @abc.abstractmethod
    def goal(self) -> Goal: ...

    def evaluate(self, free: jax.Array, position: PyTree) -> Point:
        return Point(free, self.block.at_each(Block.log_density, free, position), None)

    def step(self, key: Key, state: CachingState) -> CachingState:
        point, stats, trial = self.transition(key, state.point, state.position)
        position = each_chain(self.block.at, point.free.ndim > 1)(point.free, state.position)
        own = None if self.is_given else trial
        return self.stepped(state, position=position, point=point, stats=stats, own=own)

    step_chains = step

    def no_trial(self, point: Point) -> Trial | None:
        zeros = jnp.zeros_like(point.free), jnp.zeros_like(point.log_density)
        return None if self.is_given else Trial(*zeros)

    @property
    def owner(self) -> Any:
        return super().owner, self.is_given

    @property
    def shortest_round(self) -> int:
        return int(np.clip(8 * self.block.space.size, 8, 128))

    def signals(self, state: CachingState) -> Trial | None:
        return state.own

    def start_tuning(self, states: CachingState, round_length: int) -> Tuned:
        if self.is_given:
            return super().start_tuning(states, round_length)
        return Tuned(
            replace(self, metric=ellipsoid.start(self.metric)), states, jnp.int32(0), False
        )

    def tune(self, states: CachingState, memory: Any, signals: Trial, arrived: jax.Array) -> Tuned:
        if self.is_given:
            return super().tune(states, memory, signals, arrived)
        metric, memory, settled = ellipsoid.learn(self.metric, memory, signals, self.goal())
        return Tuned(replace(self, metric=metric), states, memory, settled & arrived)


@pytree
class RandomWalk(Directed):
    @property
    def scale(self) -> jax.Array:
        """The proposal's standard deviation in each unconstrained coordinate."""
        if isinstance(self.metric, Diagonal):
            return self.metric.scale
        return jnp.linalg.norm(self.metric.factor, axis=1)

    def blank(self, point: Point) -> tuple[dict[str, jax.Array], Trial | None]:
        return acceptance_stats(point, jnp.zeros_like(point.log_density)), self.no_trial(point)

    def transition(
        self, key: Key, start: Point, position: PyTree
    ) -> tuple[Point, dict[str, jax.Array], Trial]:
        noise, uniform = self.launch(key)
        proposal = self.evaluate(start.free + self.metric.velocity(noise), position)
        log_ratio = proposal.log_density - start.log_density
        point, acceptance = accept_or_stay(uniform, log_ratio, proposal, start)
        return point, acceptance_stats(point, acceptance), Trial(noise, acceptance)

    def launch(self, key: Key) -> tuple[jax.Array, jax.Array]:
        """The noise of a proposal, and a uniform for its decision."""
        return normal(key, self.block.space.size), uniforms(key)[0]

    def goal(self) -> Goal:
        """From 0.44 in one dimension to 0.234 in many (Gelman, Roberts and Gilks 1996)."""
        size = self.block.space.size
        return Goal(0.234 + 0.206 / size, 2 - 1.2 / size**0.7)


class Search(NamedTuple):
    """Along the line, in widths from the start."""

    low: jax.Array
    high: jax.Array
    steps_down: jax.Array  # How many more times each end may move out.
    steps_up: jax.Array
    done: jax.Array
    evaluations: jax.Array
    distance: jax.Array
    log_density: jax.Array


@pytree
class Slice(Directed):
    """Neal's (2003) stepping out and shrinkage, in one loop with one evaluation a turn."""

    def blank(self, point: Point) -> tuple[dict[str, jax.Array], Trial | None]:
        stats = {"log_density": point.log_density, "num_evaluations": jnp.int32(0)}
        return stats, self.no_trial(point)

    def transition(
        self, key: Key, start: Point, position: PyTree
    ) -> tuple[Point, dict[str, jax.Array], Trial]:
        noise = normal(key, len(start.free))
        (for_level, for_place), for_steps = uniforms(key, 0, 1), uniforms(key, 1, 1)[0]
        noise *= jax.lax.rsqrt((noise**2).mean(0, keepdims=True))
        direction = self.metric.velocity(noise)

        def turn(carry: tuple[jax.Array, Search]) -> tuple[jax.Array, Search]:
            count, s = carry
            down, up = s.steps_down > 0, (s.steps_down == 0) & (s.steps_up > 0)
            shrinking, between = ~(down | up), s.low + uniforms(key, count)[0] * (s.high - s.low)
            t = jnp.where(down, s.low, jnp.where(up, s.high, between))
            log_density = self.evaluate(start.free + t[None] * direction, position).log_density
            # Sharing one uniform makes the Metropolis decision the test of being in the slice.
            inside, _ = accept_or_stay(for_level, log_density - start.log_density, ~s.done, s.done)
            found = shrinking & inside
            searched = Search(
                jnp.where(shrinking & (t < 0), t, s.low - (down & inside)),
                jnp.where(shrinking & (t >= 0), t, s.high + (up & inside)),
                jnp.where(down & inside, s.steps_down - 1, 0),
                jnp.where(up, jnp.where(inside, s.steps_up - 1, 0), s.steps_up),
                found,
                s.evaluations + 1,
                *select(found, (t, log_density), (s.distance, s.log_density)),
            )
            return count + 1, select(s.done, s, searched)

        steps, zero = jnp.int32(_MOST_WIDTHS * for_steps), jnp.zeros_like(for_level)
        ends = (-for_place, 1 - for_place, steps, _MOST_WIDTHS - 1 - steps)
        _, search = jax.lax.while_loop(
            lambda carry: (carry[0] < _MOST_EVALUATIONS) & ~carry[1].done.all(),
            turn,
            (jnp.int32(0), Search(*ends, zero > 0, 0 * steps, zero, start.log_density)),
        )
        point = Point(start.free + search.distance[None] * direction, search.log_density, None)
        stats = {"log_density": point.log_density, "num_evaluations": search.evaluations}
        success = search.distance**2 / (search.distance**2 + _GOOD_SLICE_MOVE**2)
        return point, stats, Trial(noise, success)

    def goal(self) -> Goal:
        # Directions of one length show less of the shape than normal ones would.
        size = self.block.space.size
        return Goal(0.5, 0.6 * size / (size + 2))


@remembered
def random_walk(target: Target, scale: Any = None, *, on: Any = None) -> RandomWalk:
    """Random-walk Metropolis in unconstrained space, whose covariance warm-up learns.

    A given `scale` is the proposal's standard deviation, for all coordinates or for each.
    """
    return RandomWalk.untuned(continuous_block("random_walk", target, on), "scale", scale)


@remembered
def slice_sampler(target: Target, *, on: Any = None) -> Slice:
    """Slice sampling along a random line in unconstrained space. Warm-up learns the widths."""
    return Slice.untuned(continuous_block("slice_sampler", target, on), "width", None)
