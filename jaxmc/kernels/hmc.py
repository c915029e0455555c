"""Hamiltonian Monte Carlo in lockstep: every chain takes the same number of leapfrog steps."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxmc.adaptation.hamiltonian import Given
from jaxmc.failure import whole_number
from jaxmc.kernels.accept import accept_or_stay
from jaxmc.kernels.hamiltonian import Hamiltonian, Own, Transition, energy_error, is_divergent
from jaxmc.kernels.integrator import Evaluate, leapfrog
from jaxmc.kernels.noise import normal, uniforms
from jaxmc.model.block import continuous_block
from jaxmc.model.target import Point, Target
from jaxmc.trees import Key, pytree
from jaxmc.widening import remembered


@pytree
class HMC(Hamiltonian):
    @property
    def num_steps(self) -> jax.Array:
        return self.tuning.num_steps

    def transition(
        self, key: Key, evaluate: Evaluate, start: Point, own: Own, step_size: jax.Array
    ) -> Transition:
        momentum, step_size, for_decision = self.launch(key, own, step_size)
        end, end_momentum = self.trajectory(evaluate, start, momentum, step_size)
        error = energy_error(start, momentum, end, end_momentum)
        # Reversing on rejection is what makes it valid to keep some momentum (Horowitz 1991).
        (point, momentum), acceptance = accept_or_stay(
            for_decision, -error, (end, end_momentum), (start, -momentum)
        )
        stats = {"acceptance_rate": acceptance, "diverged": is_divergent(error)}
        return Transition(point, momentum, error, stats)

    def launch(self, key: Key, own: Own, step_size: jax.Array) -> tuple[Any, Any, Any]:
        """The momentum and the step size of one trajectory, and a uniform for its decision."""
        momentum = normal(key, len(own.momentum))
        for_step_size, for_decision = uniforms(key)
        if not self.given.num_steps:
            kept = jnp.where(own.has_momentum, self.tuning.persistence, 0)[None]
            momentum = kept * own.momentum + jnp.sqrt(1 - kept**2) * momentum
        if not self.given.step_size:
            step_size *= _jitter(for_step_size)
        return momentum, step_size, for_decision

    def trajectory(
        self, evaluate: Evaluate, start: Point, momentum: jax.Array, step_size: jax.Array
    ) -> tuple[Point, jax.Array]:
        num_steps = self.given.num_steps or self.num_steps
        two_stage = self.given.allows_two_stage(len(momentum))
        return leapfrog(
            evaluate, self.metric, start, momentum, step_size[None], num_steps, two_stage
        )

    def tolerated_error(self) -> float:
        # On a Gaussian, 0.45 is an acceptance rate near 85%. Where a gradient costs less than
        # making and checking a draw, accuracy is nearly free.
        return 0.15 if self.target.largest_array <= 2 * self.target.space.size else 0.45


@pytree
class MALA(HMC):
    """One leapfrog step from fresh momentum is the Langevin proposal, with its Hastings ratio."""

    @property
    def shortest_round(self) -> int:
        return 8

    def tolerated_error(self) -> float:
        return 1.0


@remembered
def hmc(
    target: Target,
    step_size: float | jax.Array | None = None,
    num_steps: int | None = None,
    *,
    on: Any = None,
    metric: str | None = None,
) -> HMC:
    """Hamiltonian Monte Carlo. What is left out is learned in warm-up; what is given stays fixed.

    A given `step_size` is in unconstrained units, under the identity metric. Otherwise `metric`
    may be "diagonal", "dense" or "low_rank"; by default the dimension and chain count choose.
    """
    block = continuous_block("hmc", target, on)
    if num_steps is not None:
        num_steps = whole_number("num_steps", num_steps)
    return HMC.untuned(block, step_size, Given(step_size is not None, num_steps), metric)


@remembered
def mala(
    target: Target,
    step_size: float | jax.Array | None = None,
    *,
    on: Any = None,
    metric: str | None = None,
) -> MALA:
    """Metropolis-adjusted Langevin steps. A given step size ε proposes x + ε²∇/2 + εz."""
    block = continuous_block("mala", target, on)
    return MALA.untuned(block, step_size, Given(step_size is not None, 1), metric)


def _jitter(uniform: jax.Array) -> jax.Array:
    """A quarter either way breaks periodic orbits; one step in 30 is shorter still, for necks."""
    return jnp.minimum(0.74 + 0.52 * uniform, 22 * uniform)
