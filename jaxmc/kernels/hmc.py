"""Hamiltonian Monte Carlo in lockstep: every chain takes the same number of leapfrog steps."""

import math
from dataclasses import KW_ONLY, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.adaptation import hamiltonian
from jaxmc.adaptation.hamiltonian import Given, Move, Tuning
from jaxmc.adaptation.metrics import Diagonal, Metric, column_sums
from jaxmc.adaptation.preconditioning import METRICS, initial_metric
from jaxmc.adaptation.trajectory import step_size_ratio
from jaxmc.compilation import stored
from jaxmc.failure import whole_number
from jaxmc.kernels.accept import accept_or_stay
from jaxmc.kernels.base import Kernel, State, Tuned
from jaxmc.kernels.integrator import each_chain, evaluate, leapfrog, with_finite_gradient
from jaxmc.model.target import Point, Target
from jaxmc.randomness import fast_key
from jaxmc.trees import Key, PyTree, is_traced, pytree, static

DIVERGENT_ENERGY = 1000.0

_UNTUNED_STEP_SIZE = 0.1
_UNTUNED_STEPS = 10
_RESCUE_ROUNDS = 60


@pytree
class HMCState(State):
    _: KW_ONLY
    point: Point
    momentum: jax.Array
    has_momentum: jax.Array  # False at the start, when there is none to keep.
    step_factor: jax.Array  # One, except in warm-up.
    move: Move


@pytree
class HMC(Kernel):
    target: Target
    tuning: Tuning
    given: Given = static()
    metric_kind: str | None = static()

    @property
    def step_size(self) -> jax.Array:
        return self.tuning.step_size

    @property
    def num_steps(self) -> jax.Array:
        return self.tuning.num_steps

    @property
    def metric(self) -> Metric:
        return self.tuning.metric

    def init(self, position: PyTree) -> HMCState:
        position = jax.tree.map(jnp.asarray, self.target.space.as_start(position))
        point = self.target.evaluate(self.target.space.unconstrain(position))
        return self.init_at(point).replace(position=position)

    def init_at(self, point: Point) -> HMCState:
        zeros, zero = jnp.zeros_like(point.free), jnp.zeros_like(point.log_density)
        return HMCState(
            self.target.space.constrain(point.free)[0],
            _stats(point, zero, zero, zero),
            point=with_finite_gradient(point),
            momentum=zeros,
            has_momentum=jnp.array(False),
            step_factor=zero + 1,
            move=Move(zeros, zeros, zero),
        )

    def refresh(self, state: Any) -> HMCState:
        if not hasattr(state, "position"):
            raise TypeError(f"Expected a state from kernel.init, got a {type(state).__name__}.")
        if not isinstance(state, HMCState):
            return self.init(state.position)
        space = self.target.space
        position = space.as_position(state.position)
        # Near a bound the cached coordinates are more exact than the position's inverse.
        close = partial(jnp.allclose, rtol=4 * jnp.finfo(space.dtype).eps, atol=0)
        same = jax.tree.map(close, position, space.constrain(state.point.free)[0])
        unmoved = jnp.stack(jax.tree.leaves(same)).all()
        free = jnp.where(unmoved, state.point.free, space.unconstrain(position))
        return state.replace(position=position, point=evaluate(self.target, free))

    def step(self, key: Key, state: HMCState) -> HMCState:
        tuning, start, many = self.tuning, state.point, state.point.free.ndim > 1
        noise, for_step_size, for_decision = _random_numbers(key, start.free)
        kept = jnp.where(state.has_momentum, tuning.persistence, 0)[None]
        momentum = kept * state.momentum + jnp.sqrt(1 - kept**2) * noise
        step_size = self.step_size * state.step_factor
        if not self.given.step_size:
            step_size *= _jitter(for_step_size)
        num_steps = self.given.num_steps or tuning.num_steps
        two_stage = self.given.allows_two_stage(len(noise))

        end, end_momentum = leapfrog(
            self.target, self.metric, start, momentum, step_size[None], num_steps, two_stage
        )
        # Adding 0 * position makes the error NaN if a flat density let the position overflow.
        kinetic_change = column_sums((end_momentum**2 - momentum**2) / 2 + 0 * end.free)
        error = start.log_density - end.log_density + kinetic_change
        # Reversing on rejection is what makes it valid to keep some momentum (Horowitz 1991).
        (point, momentum), acceptance = accept_or_stay(
            for_decision, -error, (end, end_momentum), (start, -momentum)
        )
        growth = jnp.where(acceptance > 0.6, 2, jnp.where(acceptance > 0.01, 0.7, 0.2))
        own_factor = jnp.clip(state.step_factor * growth.astype(error.dtype), 1e-30, 1)
        return HMCState(
            each_chain(self.target.space.constrain, many)(point.free)[0],
            _stats(point, column_sums(momentum**2) / 2, error, acceptance),
            point=point,
            momentum=momentum,
            has_momentum=jnp.ones_like(state.has_momentum),
            step_factor=jnp.where(tuning.approaching, own_factor, state.step_factor),
            move=Move(point.free - start.free, point.gradient - start.gradient, error),
        )

    # Under `vmap` JAX would put chains on the first axis inside the leapfrog loop, where small
    # models do not vectorize. `step` is written to take them on the last.
    step_chains = step

    def signals(self, state: HMCState) -> Move:
        return state.move

    def log_volume(self, signals: Move) -> jax.Array:
        return hamiltonian.local_log_scales(self.metric, signals).sum(0)

    def start_tuning(self, states: HMCState, round_length: int) -> Tuned:
        if all(self.given):
            return super().start_tuning(states, round_length)
        tuning, gradients = self.tuning, states.point.gradient
        size, num_chains = gradients.shape
        if not self.given.step_size:
            metric = initial_metric(gradients, round_length * num_chains, self.metric_kind)
            tuning = tuning._replace(metric=metric)
        tuning, memory = hamiltonian.start(tuning, self.given, size)
        return Tuned(replace(self, tuning=tuning), states, memory, False)

    def tune(self, states: HMCState, memory: Any, signals: Move, arrived: jax.Array) -> Tuned:
        if all(self.given):
            return super().tune(states, memory, signals, arrived)
        rounding = jnp.finfo(self.step_size.dtype).eps * abs(states.point.log_density).min()
        cheap = self.target.largest_array <= 2 * self.target.space.size
        step_ratio = step_size_ratio(signals.energy_error, rounding, cheap)
        tuning, memory, settled = hamiltonian.learn(
            self.tuning, memory, signals, step_ratio, arrived, self.given
        )
        if not self.given.step_size:
            factors = hamiltonian.own_step_factors(tuning, signals, states.step_factor)
            states = states.replace(step_factor=factors)
            settled &= ((factors < 0.7).mean() < 0.01) | (memory.rounds > _RESCUE_ROUNDS)
        return Tuned(replace(self, tuning=tuning), states, memory, settled)

    def stop_tuning(self, states: HMCState) -> HMCState:
        return states.replace(step_factor=jnp.ones_like(states.step_factor))


def hmc(
    target: Target,
    step_size: float | jax.Array | None = None,
    num_steps: int | None = None,
    *,
    metric: str | None = None,
) -> HMC:
    """Hamiltonian Monte Carlo. What is left out is learned in warm-up; what is given stays fixed.

    A given `step_size` is in unconstrained units, under the identity metric. Otherwise `metric`
    may be "diagonal", "dense" or "low_rank"; by default the dimension and chain count choose.
    """
    if not isinstance(target, Target):
        raise TypeError(f"target must be an mc.Target(log_density, params), got {target!r}.")
    if metric is not None and metric not in METRICS:
        raise ValueError(f"metric must be one of {METRICS}, got {metric!r}.")
    if step_size is not None:
        if metric is not None:
            raise ValueError("A given step_size is in unconstrained units: leave metric unset.")
        if np.ndim(step_size) or not (is_traced(step_size) or 0 < step_size < math.inf):
            raise ValueError(f"step_size must be one positive number, got {step_size!r}.")
    if num_steps is not None:
        num_steps = whole_number("num_steps", num_steps)
    space, xp = target.space, jnp if is_traced(step_size) else np
    tuning = Tuning(
        Diagonal(np.ones(space.size, space.dtype)),  # type: ignore[arg-type]
        xp.asarray(_UNTUNED_STEP_SIZE if step_size is None else step_size, space.dtype),
        *jax.device_put((np.int32(num_steps or _UNTUNED_STEPS), space.dtype.type(0), np.False_)),
    )
    return HMC(target, jax.device_put(tuning), Given(step_size is not None, num_steps), metric)


def _random_numbers(key: Key, like: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """A standard normal shaped like `like` and two uniforms per chain, from one draw."""

    def draw(key: Key) -> jax.Array:
        return jax.random.uniform(fast_key(key), (len(like) + 2,), like.dtype)

    uniform = stored(each_chain(draw, like.ndim > 1)(key))
    # Half a grid step makes the uniforms symmetric and keeps them off the ends.
    noise = math.sqrt(2) * jax.lax.erf_inv(2 * uniform[2:] - 1 + jnp.finfo(like.dtype).eps)
    return noise, uniform[0], uniform[1]


def _jitter(uniform: jax.Array) -> jax.Array:
    """A quarter either way breaks periodic orbits; one step in 30 is shorter still, for necks."""
    return jnp.minimum(0.74 + 0.52 * uniform, 22 * uniform)


def _stats(
    point: Point, kinetic: jax.Array, error: jax.Array, acceptance: jax.Array
) -> dict[str, jax.Array]:
    return {
        "log_density": point.log_density,
        "energy": kinetic - point.log_density,
        "acceptance_rate": acceptance,
        "diverged": ~(jnp.isfinite(error) & (error < DIVERGENT_ENERGY)),
    }
