"""One population's way from the prior to the posterior, along prior^(1 - β) target^β.

The particles are resampled on islands, which share temperatures and tuning and nothing else. Each
island has its own estimate of the evidence, so their spread gives every Monte Carlo error.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxmc.chains.stepping import Chains, advance, new_chains
from jaxmc.diagnostics.weighted import effective_size, normalize
from jaxmc.draws.resampling import systematic
from jaxmc.integrate.proposals import Frozen
from jaxmc.kernels.base import Kernel, each_chain
from jaxmc.model.batch import map_points, take_points
from jaxmc.model.program import Operations, Program
from jaxmc.model.target import Target
from jaxmc.trees import Key, PyTree, pytree, select

ISLANDS = 16

_KEPT = 0.6  # The share of the effective size that each step in β keeps.
_BISECTIONS = 12
_SMALLEST_STEP = 1e-30
_TUNING_ROUNDS = 2
# Moves go on until the log-ratios are this little correlated with those after resampling.
_CORRELATION = 0.3
_MOST_ROUNDS = 25
_MOST_TEMPERATURES = 1000


@pytree
class Tempered:
    """The one term of a tempered target."""

    target: Target
    log_prior: Program
    beta: jax.Array

    @property
    def operations(self) -> Operations:
        return self.target.largest_operations

    def __call__(self, position: PyTree, data: PyTree) -> jax.Array:
        prior = jnp.where(self.beta < 1, (1 - self.beta) * self.log_prior(position), 0)
        return prior + self.beta * self.target.log_density(position)


class Population(NamedTuple):
    """With the axes `(island, particle)` in front."""

    position: PyTree
    log_evidence: jax.Array
    beta: jax.Array  # This and the rest are the same on all islands.
    temperatures: jax.Array
    steps: jax.Array
    failed: jax.Array  # The share of the prior's draws where the density is NaN.
    uncovered: jax.Array  # The share of the last particles where the prior is zero.


class _Progress(NamedTuple):
    kernel: Kernel
    chains: Chains
    log_ratios: jax.Array
    log_evidence: jax.Array
    beta: jax.Array
    temperatures: jax.Array
    steps: jax.Array


def temper(key: Key, target: Target, prior: Frozen, kernel: Kernel, count: int) -> Population:
    draw_key, chain_key, pick_key = jax.random.split(key, 3)
    length = kernel.shortest_round

    def at(beta: jax.Array, kernel: Kernel) -> Kernel:
        tempered = target.with_term(Tempered(target, prior.log_prob, beta))
        return jax.tree.map(lambda x: tempered if _is_target(x) else x, kernel, is_leaf=_is_target)

    def log_ratios(position: PyTree) -> jax.Array:
        found = map_points(lambda p: target.log_density(p) - prior.log_prob(p), position)
        return jnp.where(jnp.isnan(found), -jnp.inf, found)

    def heat(number: Any, beta: jax.Array, ratios: jax.Array) -> tuple[Any, Any, Any]:
        """The next β, the evidence that each island gains, and who survives."""
        peak = jnp.where(ratios.max() > -jnp.inf, ratios.max(), 0)
        step = _next_step(ratios - peak, 1 - beta)
        log_weights = (step * (ratios - peak)).reshape(ISLANDS, -1)
        gains = jax.vmap(normalize)(log_weights)[1] - jnp.log(count / ISLANDS) + step * peak
        keys = jax.random.split(jax.random.fold_in(pick_key, number), ISLANDS)
        chosen = jax.vmap(lambda key, row: systematic(key, row, len(row)))(keys, log_weights)
        chosen += jnp.arange(0, count, count // ISLANDS)[:, None]
        # An island with no weight left still helps to tune, so it needs somewhere valid to be.
        chosen = jnp.where(gains[:, None] > -jnp.inf, chosen, ratios.argmax())
        return jnp.where(step < 1 - beta, beta + step, 1), gains, chosen.ravel()

    def move(state: _Progress) -> _Progress:
        practice = jnp.where(state.temperatures == 1, _TUNING_ROUNDS, 0)

        def one_round(carry: Any) -> Any:
            done, kernel, chains, memory, _ = carry
            moved, record = advance(kernel, chains, length, 1, length)
            kernel, states, memory, _ = kernel.tune(
                moved.states, memory, record.signals, jnp.array(True)
            )
            # An untuned kernel need not leave its target invariant, so its steps are undone.
            states = select(done < practice, chains.states, kernel.stop_tuning(states))
            return done + 1, kernel, Chains(moved.keys, states), memory, log_ratios(states.position)

        def goes_on(carry: Any) -> jax.Array:
            remembers = _correlation(state.log_ratios, carry[-1]) > _CORRELATION
            return (carry[0] <= practice) | (remembers & (carry[0] < _MOST_ROUNDS))

        first = jnp.int32(0), state.kernel, state.chains, blank_memory, state.log_ratios
        done, kernel, chains, _, ratios = jax.lax.while_loop(goes_on, one_round, first)
        return state._replace(
            kernel=kernel, chains=chains, log_ratios=ratios, steps=state.steps + done * length
        )

    def reheat(state: _Progress) -> _Progress:
        beta, gains, chosen = heat(state.temperatures, state.beta, state.log_ratios)
        kernel = at(beta, state.kernel)
        position, ratios = take_points((state.chains.states.position, state.log_ratios), chosen)
        chains = state.chains._replace(states=each_chain(kernel.init, True)(position))
        evidence = state.log_evidence + gains
        return _Progress(
            kernel, chains, ratios, evidence, beta, state.temperatures + 1, state.steps
        )

    def one_temperature(carry: tuple[_Progress, jax.Array]) -> tuple[_Progress, jax.Array]:
        state = move(carry[0])
        ends = (state.beta >= 1) | (state.temperatures >= _MOST_TEMPERATURES)
        return jax.lax.cond(ends, lambda state: state, reheat, state), ends

    weighed = prior.propose(draw_key, target, count)
    beta, gains, chosen = heat(0, jnp.zeros(()), weighed.log_ratio)
    position, ratios = take_points((weighed.positions, weighed.log_ratio), chosen)
    kernel = at(beta, kernel)
    kernel, states, blank_memory, _ = kernel.start_tuning(
        each_chain(kernel.init, True)(position), length
    )
    state = _Progress(
        kernel, new_chains(chain_key, states), ratios, gains, beta, jnp.int32(1), jnp.int32(0)
    )
    state, _ = jax.lax.while_loop(
        lambda carry: ~carry[1], one_temperature, (state, gains.max() == -jnp.inf)
    )
    position = jax.tree.map(
        lambda x: jnp.moveaxis(x, -1, 0).reshape(ISLANDS, count // ISLANDS, *x.shape[:-1]),
        state.chains.states.position,
    )
    shared = (
        state.beta,
        state.temperatures,
        state.steps,
        weighed.failed.mean(),
        jnp.isposinf(state.log_ratios).mean(),
    )
    return Population(position, state.log_evidence, *(jnp.full(ISLANDS, x) for x in shared))


def _is_target(x: Any) -> bool:
    return isinstance(x, Target)


def _next_step(log_ratios: jax.Array, room: jax.Array) -> jax.Array:
    """By bisection of its log, since the first steps from a vague prior can be minute."""
    wanted = _KEPT * (log_ratios > -jnp.inf).sum()

    def halve(_: int, ends: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        middle = jnp.sqrt(ends[0]) * jnp.sqrt(ends[1])
        return select(
            effective_size(middle * log_ratios) >= wanted, (middle, ends[1]), (ends[0], middle)
        )

    low, _ = jax.lax.fori_loop(0, _BISECTIONS, halve, (_SMALLEST_STEP * room, 1.25 * room))
    return jnp.minimum(low, room)


def _correlation(a: jax.Array, b: jax.Array) -> jax.Array:
    """NaN, which ends the moves, if either is constant."""

    def centred(x: jax.Array) -> jax.Array:
        x = jnp.where(jnp.isfinite(x), x - a[0], 0)
        x /= abs(x).max()
        return x - x.mean()

    x, y = centred(a), centred(b)
    return x @ y / jnp.sqrt((x @ x) * (y @ y))
