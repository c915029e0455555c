"""What HMC, MALA and NUTS share: their state, their tuning and how it is learned."""

import abc
import math
from dataclasses import replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.adaptation import hamiltonian
from jaxmc.adaptation.hamiltonian import Given, Move, Tuning
from jaxmc.adaptation.metrics import Diagonal, Metric
from jaxmc.adaptation.preconditioning import METRICS, initial_metric
from jaxmc.adaptation.trajectory import step_size_ratio
from jaxmc.failure import one_of, real_number
from jaxmc.kernels.base import Tuned, each_chain
from jaxmc.kernels.caching import Caching, CachingState
from jaxmc.kernels.integrator import Evaluate, with_finite_gradient
from jaxmc.model.block import Block
from jaxmc.model.target import Point
from jaxmc.products import column_sums
from jaxmc.trees import Key, PyTree, is_traced, pytree, static

DIVERGENT_ENERGY = 1000.0

_UNTUNED_STEP_SIZE = 0.1
_UNTUNED_STEPS = 10
_RESCUE_ROUNDS = 60


class Own(NamedTuple):
    momentum: jax.Array
    has_momentum: jax.Array  # False at the start, when there is none to keep.
    step_factor: jax.Array  # One, except in warm-up.
    move: Move


class Transition(NamedTuple):
    point: Point
    momentum: jax.Array
    energy_error: jax.Array
    stats: dict[str, jax.Array]  # "acceptance_rate", "diverged", and any others.


@pytree
class Hamiltonian(Caching):
    """`step` takes one chain, or many along the last axis."""

    block: Block
    tuning: Tuning
    given: Given = static()
    metric_kind: str | None = static()

    @classmethod
    def untuned(cls, block: Block, step_size: Any, given: Given, metric: str | None) -> Self:
        if metric is not None:
            one_of("metric", metric, METRICS)
        if step_size is not None:
            if metric is not None:
                raise ValueError("A given step_size is in unconstrained units: leave metric unset.")
            if np.ndim(step_size) or not (
                is_traced(step_size) or 0 < real_number("step_size", step_size) < math.inf
            ):
                raise ValueError(f"step_size must be one positive number, got {step_size!r}.")
        space, xp = block.space, jnp if is_traced(step_size) else np
        tuning: Any = (
            Diagonal(np.ones(space.size, space.dtype)),  # type: ignore[arg-type]
            xp.asarray(_UNTUNED_STEP_SIZE if step_size is None else step_size, space.dtype),
            np.int32(given.num_steps or _UNTUNED_STEPS),
            space.dtype.type(0),
            np.False_,
        )
        # One call for all would give every leaf a derivative if the step size has one.
        return cls(block, Tuning(*map(jax.device_put, tuning)), given, metric)

    @property
    def step_size(self) -> jax.Array:
        return self.tuning.step_size

    @property
    def metric(self) -> Metric:
        return self.tuning.metric

    @abc.abstractmethod
    def transition(
        self, key: Key, evaluate: Evaluate, start: Point, own: Own, step_size: jax.Array
    ) -> Transition: ...

    @abc.abstractmethod
    def tolerated_error(self) -> float:
        """The root-mean-square energy error that the step size is tuned to."""

    def evaluate(self, free: jax.Array, position: PyTree) -> Point:
        return with_finite_gradient(self.block.at_each(Block.evaluate, free, position))

    def init_at(self, point: Point) -> CachingState:
        if not self.block.is_whole:
            return super().init_at(point)
        return self.new_state(
            self.block.space.constrain(point.free)[0], with_finite_gradient(point)
        )

    def blank(self, point: Point) -> tuple[dict[str, jax.Array], Own]:
        zeros, zero, no = (
            jnp.zeros_like(point.free),
            jnp.zeros_like(point.log_density),
            jnp.array(False),
        )
        stats = _stats(point, zeros) | {"acceptance_rate": zero, "diverged": no}
        return stats, Own(zeros, no, zero + 1, Move(zeros, zeros, zero))

    def step(self, key: Key, state: CachingState) -> CachingState:
        start, own = state.point, state.own
        point, momentum, error, stats = self.transition(
            key,
            lambda free: self.evaluate(free, state.position),
            start,
            own,
            self.step_size * own.step_factor,
        )
        acceptance = stats["acceptance_rate"]
        growth = jnp.where(acceptance > 0.6, 2, jnp.where(acceptance > 0.01, 0.7, 0.2))
        factor = jnp.clip(own.step_factor * growth.astype(error.dtype), 1e-30, 1)
        return self.stepped(
            state,
            position=each_chain(self.block.at, start.free.ndim > 1)(point.free, state.position),
            stats=_stats(point, momentum) | stats,
            point=point,
            own=Own(
                momentum,
                jnp.ones_like(own.has_momentum),
                jnp.where(self.tuning.approaching, factor, own.step_factor),
                Move(point.free - start.free, point.gradient - start.gradient, error),
            ),
        )

    # Under `vmap` JAX would put chains on the first axis inside the leapfrog loop, where small
    # models do not vectorize.
    step_chains = step

    @property
    def differentiates(self) -> frozenset[str]:
        return self.updates

    def as_part(self) -> Self:
        return replace(self, given=self.given._replace(is_part=True))

    def signals(self, state: CachingState) -> Move:
        return state.own.move

    @property
    def sees_volume(self) -> bool:
        return self.block.is_whole

    def log_volume(self, signals: Move) -> jax.Array:
        return hamiltonian.local_log_scales(self.metric, signals).sum(0)

    def start_tuning(self, states: CachingState, round_length: int) -> Tuned:
        if self.given.is_complete:
            return super().start_tuning(states, round_length)
        tuning, gradients = self.tuning, states.point.gradient
        size, num_chains = gradients.shape
        if not self.given.step_size:
            metric = initial_metric(gradients, round_length * num_chains, self.metric_kind)
            tuning = tuning._replace(metric=metric)
        tuning, memory = hamiltonian.start(tuning, self.given, size)
        return Tuned(replace(self, tuning=tuning), states, memory, False)

    def tune(self, states: CachingState, memory: Any, signals: Move, arrived: jax.Array) -> Tuned:
        if self.given.is_complete:
            return super().tune(states, memory, signals, arrived)
        rounding = jnp.finfo(self.step_size.dtype).eps * abs(states.point.log_density).min()
        step_ratio = step_size_ratio(signals.energy_error, rounding, self.tolerated_error())
        tuning, memory, settled = hamiltonian.learn(
            self.tuning, memory, signals, step_ratio, arrived, self.given
        )
        if not self.given.step_size:
            factors = hamiltonian.own_step_factors(tuning, signals, states.own.step_factor)
            states = states.replace(own=states.own._replace(step_factor=factors))
            settled &= ((factors < 0.7).mean() < 0.01) | (memory.rounds > _RESCUE_ROUNDS)
        return Tuned(replace(self, tuning=tuning), states, memory, settled)

    def stop_tuning(self, states: CachingState) -> CachingState:
        ones = jnp.ones_like(states.own.step_factor)
        return states.replace(own=states.own._replace(step_factor=ones))


def energy_error(
    start: Point, momentum: jax.Array, end: Point, end_momentum: jax.Array
) -> jax.Array:
    # Adding 0 * position makes the error NaN if a flat density let the position overflow.
    kinetic_change = column_sums((end_momentum**2 - momentum**2) / 2 + 0 * end.free)
    return start.log_density - end.log_density + kinetic_change


def is_divergent(error: jax.Array) -> jax.Array:
    return ~(jnp.isfinite(error) & (error < DIVERGENT_ENERGY))


def _stats(point: Point, momentum: jax.Array) -> dict[str, jax.Array]:
    kinetic = column_sums(momentum**2) / 2
    return {"log_density": point.log_density, "energy": kinetic - point.log_density}
