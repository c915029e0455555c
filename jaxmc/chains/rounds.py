"""Warm-up in rounds: all chains take a few steps, then everything is learned from them at once."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxmc.chains import burn_in, survey
from jaxmc.chains.burn_in import Climb, Drift
from jaxmc.chains.progress import Progress
from jaxmc.chains.runner import Runner, advance_on
from jaxmc.chains.stepping import Chains, Record
from jaxmc.chains.survey import Survey
from jaxmc.compilation import light_jit, on_cpu
from jaxmc.devices import device_count, place, to_host
from jaxmc.failure import whole_number
from jaxmc.kernels.base import Kernel, visible
from jaxmc.model.rounding import POINTS, check_rounding, may_be_coarse
from jaxmc.model.target import Target
from jaxmc.trees import PyTree, is_traced, namespace, select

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
    mesh: Mesh | None


class Warmup(NamedTuple):
    kernel: Kernel
    chains: Chains
    memory: PyTree
    climb: Climb
    drift: Drift
    survey: Survey | None
    rounds: jax.Array
    done: jax.Array


def make_plan(kernel: Kernel, num_chains: int, num_warmup: int | None, mesh: Mesh | None) -> Plan:
    length = int(np.clip(_MOVES_PER_ROUND // num_chains, *_ROUND_LENGTHS))
    length = max(length, kernel.shortest_round)
    if num_warmup is None:
        return Plan(length, max(_ROUND_BUDGET, _STEP_BUDGET // length), 0, True, mesh)
    num_warmup = whole_number("num_warmup", num_warmup, minimum=0)
    length = min(length, max(2, num_warmup // _ROUNDS_IN_FIXED_WARMUP))
    return Plan(length, *divmod(num_warmup, length), False, mesh)


def begin(kernel: Kernel, chains: Chains, plan: Plan) -> Warmup:
    memory = None
    if plan.rounds:
        kernel, states, memory, _ = kernel.start_tuning(chains.states, plan.round_length)
        chains = chains._replace(states=states)
    position, surveyed = visible(chains.states)[0], survey.is_needed(kernel)
    free = jax.vmap(partial(_coordinates, kernel), -1, -1)(position)
    climb, drift = burn_in.start(free, plan.round_length, surveyed)
    seen = survey.first_survey(free) if surveyed else None
    done = jnp.array(not plan.rounds)
    return placed(Warmup(kernel, chains, memory, climb, drift, seen, jnp.int32(0), done), plan.mesh)


def placed(state: Warmup, mesh: Mesh | None) -> Warmup:
    """What belongs to chains is divided among the devices, and what is learned is on all."""

    def by_chain(tree: PyTree) -> PyTree:
        return jax.tree.map(lambda x: place(x, mesh, -1 if np.ndim(x) else None), tree)

    if mesh is None:
        return state
    own: dict[str, Any] = {
        name: by_chain(getattr(state, name)) for name in ("chains", "climb", "drift", "survey")
    }
    shared = {name: x for name, x in state._asdict().items() if name not in own}
    return Warmup(**own, **place(shared, mesh))


def finish_on_host(
    state: Warmup,
    plan: Plan,
    runner: Runner,
    show: bool | None,
    after_round: Callable[[Warmup], None] = lambda _: None,
) -> Warmup:
    total = None if plan.stops_early else plan.rounds * plan.round_length
    if plan.extra_steps and not state.rounds:
        state = state._replace(chains=runner.round(state.kernel, state.chains, plan.extra_steps)[0])
    with Progress("Warm-up", total, show, int(state.rounds) * plan.round_length) as progress:
        while not state.done:
            chains, record = runner.round(state.kernel, state.chains, plan.round_length)
            state = close_round(_surveyed(state, chains, plan.mesh), record, plan=plan)
            jax.copy_to_host_async((state.done, state.rounds, state.drift.rounds))
            progress.update(plan.round_length)
            after_round(state)
    return state


@partial(jax.jit, static_argnames="plan")
def finish_staged(state: Warmup, plan: Plan) -> Warmup:
    """The same rounds, as one loop inside the caller's program."""
    length = plan.round_length
    advance = partial(advance_on, capacity=length, round_length=length, mesh=plan.mesh)

    def one_round(state: Warmup) -> Warmup:
        count = length + jnp.where(state.rounds == 0, plan.extra_steps, 0)
        chains, record = advance(state.kernel, state.chains, count)
        return close(_surveyed(state, chains, plan.mesh), record)

    def close(state: Warmup, record: Record) -> Warmup:
        return close_round(state, record, plan=plan)

    if on_cpu():
        # Under `vmap`, large batches of factorizations can each hold a thread while they wait for
        # the others, and XLA then hangs.
        close = jax.custom_batching.sequential_vmap(close)
    if not plan.rounds:
        return state._replace(chains=advance(state.kernel, state.chains, plan.extra_steps)[0])
    return jax.lax.while_loop(lambda state: ~state.done, one_round, state)


def check_chains(
    target: Target | None, chains: Chains, is_troubled: bool = False
) -> jax.Array | None:
    """`check_rounding` where the chains stand. Hosts that share them must all take part."""
    if target is None or not (may_be_coarse(target) or jax.process_count() > 1):
        return None
    return check_rounding(target, some_positions(chains), is_troubled)


def some_positions(chains: Chains) -> PyTree:
    """Of the first chains, along a first axis."""
    position = visible(chains.states)[0]
    if not is_traced(position):
        position = to_host(position)
    which = np.arange(POINTS) % chains.keys.shape[-1]
    return jax.tree.map(lambda x: namespace(x).moveaxis(x, -1, 0)[which], position)


def steps_taken(rounds: Any, plan: Plan) -> Any:
    return rounds * plan.round_length + plan.extra_steps


@light_jit("plan")
def close_round(state: Warmup, record: Record, *, plan: Plan) -> Warmup:
    """Check the chains, tune the kernel, and restart lost chains."""
    kernel, climb, rounds = state.kernel, state.climb, state.rounds + 1
    record = record.first_rows(plan.round_length)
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
        states, seen = burn_in.restart((states, seen), lost, fit, device_count(plan.mesh))
        settled &= ~lost.any() & (climb.strikes.mean() < 0.01)
    # Chains that hold different values have different conditionals, and cannot be compared.
    drift = burn_in.watch_drift(state.drift, 0 * free if holds_some else free, arrived)
    done = give_up | (drift.stationary & settled & plan.stops_early)
    chains = state.chains._replace(states=select(done, kernel.stop_tuning(states), states))
    return placed(Warmup(kernel, chains, memory, climb, drift, seen, rounds, done), plan.mesh)


def _surveyed(state: Warmup, chains: Chains, mesh: Mesh | None) -> Warmup:
    seen = state.survey
    if seen is not None:
        seen = survey.survey(state.kernel, visible(chains.states)[0], chains.keys, seen, mesh)
    return state._replace(chains=chains, survey=seen)


def _coordinates(kernel: Kernel, position: PyTree) -> jax.Array:
    """A flat vector to watch: unconstrained if the supports are known, where tails are lighter."""
    if kernel.target is None:
        return jnp.concatenate([x.astype(float).ravel() for x in jax.tree.leaves(position)])
    return jnp.nan_to_num(kernel.target.space.unconstrain(position), posinf=100, neginf=-100)
