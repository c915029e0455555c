"""Warm-up in rounds: all chains take a few steps, then everything is learned from them at once."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.chains import burn_in, survey
from jaxmc.chains.burn_in import Climb, Drift
from jaxmc.chains.progress import Progress
from jaxmc.chains.runner import Runner
from jaxmc.chains.stepping import Chains, Record, advance
from jaxmc.chains.survey import Survey
from jaxmc.compilation import light_jit
from jaxmc.failure import whole_number
from jaxmc.kernels.base import Kernel, visible
from jaxmc.trees import PyTree, select

_MOVES_PER_ROUND = 512
_ROUND_LENGTHS = (4, 64)
_ROUNDS_IN_FIXED_WARMUP = 40
_STEP_BUDGET = 2000
_ROUND_BUDGET = 100


class Plan(NamedTuple):
    round_length: int
    rounds: int
    extra_steps: int  # Taken first, to make up a given total.
    stops_early: bool


class Warmup(NamedTuple):
    kernel: Kernel
    chains: Chains
    memory: PyTree
    climb: Climb
    drift: Drift
    survey: Survey | None
    rounds: jax.Array
    done: jax.Array


def make_plan(kernel: Kernel, num_chains: int, num_warmup: int | None) -> Plan:
    length = int(np.clip(_MOVES_PER_ROUND // num_chains, *_ROUND_LENGTHS))
    length = max(length, kernel.shortest_round)
    if num_warmup is None:
        return Plan(length, max(_ROUND_BUDGET, _STEP_BUDGET // length), 0, True)
    num_warmup = whole_number("num_warmup", num_warmup, minimum=0)
    length = min(length, max(2, num_warmup // _ROUNDS_IN_FIXED_WARMUP))
    return Plan(length, *divmod(num_warmup, length), False)


def begin(kernel: Kernel, chains: Chains, plan: Plan) -> Warmup:
    memory = None
    if plan.rounds:
        kernel, states, memory, _ = kernel.start_tuning(chains.states, plan.round_length)
        chains = chains._replace(states=states)
    position, surveyed = visible(chains.states)[0], survey.is_needed(kernel)
    free = jax.vmap(partial(_coordinates, kernel), -1, -1)(position)
    climb, drift = burn_in.start(free, plan.round_length, surveyed)
    seen = survey.first_survey(free) if surveyed else None
    return Warmup(
        kernel, chains, memory, climb, drift, seen, jnp.int32(0), jnp.array(not plan.rounds)
    )


def finish_on_host(state: Warmup, plan: Plan, runner: Runner, show: bool | None) -> Warmup:
    total = None if plan.stops_early else plan.rounds * plan.round_length
    if plan.extra_steps:
        state = state._replace(chains=runner.round(state.kernel, state.chains, plan.extra_steps)[0])
    with Progress("Warm-up", total, show) as progress:
        while not state.done:
            chains, record = runner.round(state.kernel, state.chains, plan.round_length)
            state = close_round(_surveyed(state, chains), record, plan=plan)
            progress.update(plan.round_length)
    return state


@partial(jax.jit, static_argnames="plan")
def finish_staged(state: Warmup, plan: Plan) -> Warmup:
    """The same rounds, as one loop inside the caller's program."""
    length = plan.round_length

    def one_round(state: Warmup) -> Warmup:
        count = length + jnp.where(state.rounds == 0, plan.extra_steps, 0)
        chains, record = advance(state.kernel, state.chains, count, 1, length, length)
        return close_round(_surveyed(state, chains), record, plan=plan)

    if not plan.rounds:
        chains, _ = advance(state.kernel, state.chains, plan.extra_steps, 1, length, length)
        return state._replace(chains=chains)
    return jax.lax.while_loop(lambda state: ~state.done, one_round, state)


def steps_taken(rounds: Any, plan: Plan) -> Any:
    return rounds * plan.round_length + plan.extra_steps


@light_jit("plan")
def close_round(state: Warmup, record: Record, *, plan: Plan) -> Warmup:
    """Check the chains, tune the kernel, and restart lost chains."""
    kernel, climb, rounds = state.kernel, state.climb, state.rounds + 1
    of_chains = jax.vmap(partial(_coordinates, kernel), -1, -1)
    free = jax.vmap(of_chains, -2, -2)(burn_in.observations(record.position))
    states, arrived = state.chains.states, jnp.array(True)
    give_up, holds_some = rounds >= plan.rounds, bool(kernel.never_updated(record.position))
    watched = kernel.target is not None and not holds_some

    if watched:
        if state.survey is None:
            log_density = burn_in.observations(record.stats["log_density"])
            log_volume = kernel.log_volume(record.signals)
        else:
            log_density, log_volume = state.survey.log_density[None], state.survey.log_widths.sum(0)
        climb, lost, fit = burn_in.watch_climb(climb, log_density, log_volume, len(free))
        # However the climb is going, the last third goes to the kernel as it will be frozen.
        closing = 3 * rounds >= 2 * plan.rounds
        arrived, lost = climb.arrived | closing, lost & ~closing
        give_up |= ~jnp.isfinite(log_density).any()

    kernel, states, memory, settled = kernel.tune(states, state.memory, record.signals, arrived)
    seen = state.survey
    if watched:
        states, seen = _restart((states, seen), lost, fit)
        settled &= ~lost.any() & (climb.strikes.mean() < 0.01)
    # Chains that hold different values have different conditionals, and cannot be compared.
    drift = burn_in.watch_drift(state.drift, 0 * free if holds_some else free, arrived)
    done = give_up | (drift.stationary & settled & plan.stops_early)
    chains = state.chains._replace(states=select(done, kernel.stop_tuning(states), states))
    return Warmup(kernel, chains, memory, climb, drift, seen, rounds, done)


def _surveyed(state: Warmup, chains: Chains) -> Warmup:
    seen = state.survey
    if seen is not None:
        seen = survey.survey(state.kernel, visible(chains.states)[0], chains.keys, seen)
    return state._replace(chains=chains, survey=seen)


def _restart(states: Any, lost: jax.Array, fit: jax.Array) -> Any:
    """Give each lost chain the state of the nearest fit one before it. Its key stays its own."""
    index = jnp.arange(len(lost))
    marked = jnp.where(fit, index, -1)
    donor = jax.lax.cummax(marked)
    source = jnp.where(lost, jnp.where(donor < 0, marked.max(), donor), index)
    return jax.tree.map(lambda x: x.at[..., source].get(mode="promise_in_bounds"), states)


def _coordinates(kernel: Kernel, position: PyTree) -> jax.Array:
    """A flat vector to watch: unconstrained if the supports are known, where tails are lighter."""
    if kernel.target is None:
        return jnp.concatenate([x.astype(float).ravel() for x in jax.tree.leaves(position)])
    return jnp.nan_to_num(kernel.target.space.unconstrain(position), posinf=100, neginf=-100)
