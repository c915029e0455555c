"""`warmup` and `run`, for users who hold their own kernel and states."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.tree_util import Partial

from jaxmc.chains import rounds
from jaxmc.chains.collect import Collector
from jaxmc.chains.differentiate import (
    hand_over,
    posterior_scores,
    take_over,
    with_given_derivatives,
    without_slopes,
)
from jaxmc.chains.progress import Progress
from jaxmc.chains.request import Request, require_room
from jaxmc.chains.runner import Runner, advance_on
from jaxmc.chains.scored_run import Run, scored_run
from jaxmc.chains.starts import check_starts, one_chain, point_of
from jaxmc.chains.stepping import Chains, new_chains
from jaxmc.compilation import is_staged, light_jit, usual_promotion
from jaxmc.derivatives import differentiated_as
from jaxmc.devices import (
    caller_has_mesh,
    mesh_of,
    outside_users_mesh,
    place,
    spans_hosts,
    to_default_device,
    to_host,
    vmap_on,
)
from jaxmc.diagnostics.scores import Scores
from jaxmc.draws.chains import ChainReport
from jaxmc.draws.cloud import draws_first
from jaxmc.draws.draws import Draws
from jaxmc.failure import InferenceWarning, whole_number
from jaxmc.kernels.base import Kernel, visible
from jaxmc.kernels.stretching import Stretching
from jaxmc.kernels.user import adopt
from jaxmc.model.batch import points_first, points_last
from jaxmc.model.discrete import Discrete
from jaxmc.model.supports import Support
from jaxmc.model.target import Point
from jaxmc.randomness import as_key
from jaxmc.trees import Key, is_traced, named_leaves

_ONLY_ONCE = "mc.run has first derivatives only. mc.sample has higher ones, by the model."


@usual_promotion()
def warmup(
    key: Key,
    kernel: Any,
    states: Any,
    *,
    num_warmup: int | None = None,
    mesh: Mesh | None = None,
    progress: bool | None = None,
) -> tuple[Any, Any]:
    """Burn in and tune, from all chains at once; return the frozen kernel and the states.

    `states` is `jax.vmap(kernel.init)(positions)`. Warm-up ends when the tuning has settled and
    the chains are stationary, or after exactly `num_warmup` steps.
    """
    kernel, arguments = adopt(kernel), (key, kernel, states)
    mesh = mesh_of(mesh, arguments)
    plan = rounds.make_plan(kernel, count_chains(states), num_warmup, mesh)
    with outside_users_mesh(arguments):
        given, chains = enter(as_key(key), kernel, take_over(states)[0], mesh)
        state = begin(*without_slopes(given, chains), plan=plan)
        if is_staged(state):
            state = rounds.finish_staged(state, plan)
        else:
            runner = Runner(state.kernel, state.chains, plan.round_length, mesh)
            state = rounds.finish_on_host(state, plan, runner, progress)
            if plan.stops_early and not state.drift.stationary:
                steps = rounds.steps_taken(int(state.rounds), plan)
                warnings.warn(
                    f"The chains were not stationary after {steps:,} warm-up steps. They may sit "
                    "in different modes, or mix slowly: read `problems` on their draws, or pass a "
                    "larger num_warmup.",
                    InferenceWarning,
                    stacklevel=2,
                )
        states, tuned = _leave(state.chains.states, mesh), to_default_device(state.kernel, mesh)
    if is_traced(given.target):
        assert given.target is not None
        position = jax.tree.map(lambda x: x[:, None], states.position)
        position, score = jax.tree.map(
            lambda x: x[:, 0], posterior_scores(given.target, position, ())
        )
        states = hand_over(states.replace(position=position), score)
    return kernel.with_tuning(with_given_derivatives(tuned, given)), states


@usual_promotion()
def run(
    key: Key,
    kernel: Any,
    states: Any,
    num_steps: int,
    *,
    mesh: Mesh | None = None,
    progress: bool | None = None,
) -> tuple[Any, Draws]:
    """Step every chain `num_steps` times, tuning nothing; return the last states and the draws."""
    num_steps, arguments = whole_number("num_steps", num_steps), (key, kernel, states)
    count, (states, before) = count_chains(states), take_over(states)
    mesh = mesh_of(mesh, arguments)
    with outside_users_mesh(arguments):
        require_room(Request(num_steps, 0, 0, 1), count, one_chain(visible(states)[0]), None, mesh)
        kernel, chains = enter(as_key(key), kernel, states, mesh)
        report = new_report(kernel)
        if is_staged((kernel, chains, before)):
            before = np.zeros(count) if before is None else before
            chains, draws = draw_staged(kernel, chains, report, before, num_steps, mesh)
            draws = draws.replace(noise=rounds.check_chains(kernel.target, chains))
            states = hand_over(_leave(chains.states, mesh), draws.scores.of_draws[:, -1])
            return states, draws.drawn_from(kernel.target)
        collector = Collector(Runner(kernel, chains, 1, mesh), kernel, chains, report)
        with Progress("Sampling", None, progress) as bar:
            collector.draw_up_to(num_steps, bar, as_result=True)
        chains = collector.chains
        draws = collector.result().replace(noise=rounds.check_chains(kernel.target, chains))
        return _leave(chains.states, mesh), draws.drawn_from(kernel.target)


@partial(jax.jit, static_argnames=("length", "mesh"))
def draw_staged(
    kernel: Kernel,
    chains: Chains,
    report: ChainReport,
    before: jax.Array,
    length: int,
    mesh: Mesh | None,
) -> tuple[Chains, Draws]:
    """`before` is each chain's score on arrival."""

    def plain(kernel: Kernel, chains: Chains, before: jax.Array) -> Run:
        chains, record = advance_on(
            kernel, chains, length, capacity=length, round_length=1, mesh=mesh
        )
        zeros = jnp.zeros((len(before), length))
        position, stats = draws_first(record[:2])
        return Run(chains, position, stats, Scores(zeros, zeros))

    steps = differentiated_as(plain, partial(scored_run, length=length), _ONLY_ONCE)
    chains, position, stats, scores = steps(kernel, chains, before)
    report = replace(report, divergences=jnp.sum(stats.get("diverged", 0), dtype=jnp.int32))
    return chains, Draws(position, stats, report, scores=scores)


def new_report(kernel: Kernel, **fields: Any) -> ChainReport:
    if kernel.target is None:
        return ChainReport(**fields)
    space = kernel.target.space

    def entries(chosen: Callable[[Support], Any]) -> tuple[int, ...]:
        return tuple(np.flatnonzero(space.entries(chosen)).tolist())

    return ChainReport(
        **fields,
        fixed=entries(lambda support: ~support.varies),
        discrete=entries(lambda support: isinstance(support, Discrete)),
        has_heavy_tails=isinstance(kernel, Stretching),
    )


def count_chains(states: Any) -> int:
    shapes = {name: np.shape(leaf) for name, leaf in named_leaves(states)}
    counts = {shape[0] if shape else 0 for shape in shapes.values()}
    if len(counts) != 1 or 0 in counts:
        raise ValueError(
            "states needs one leading chain axis on every leaf, as from "
            f"jax.vmap(kernel.init)(positions); got shapes {shapes}."
        )
    return counts.pop()


def enter(key: Key, kernel: Any, states: Any, mesh: Mesh | None = None) -> tuple[Kernel, Chains]:
    """The kernel frozen, and its chains from states of any kernel, with every cache fresh."""
    adopted, key, states = adopt(kernel), place(key, mesh), place(states, mesh, 0)
    if adopted.target is None:
        states = jax.vmap(adopted.enter)(states)
        adopted = adopted.freeze(one_chain(states))
        return adopted, _as_chains(key, states)
    if not adopted.owns(states):
        states = jax.vmap(adopted.enter)(states)
    space, adopted = adopted.target.space, adopted.freeze(one_chain(states))
    chains, points = _refreshed(key, place(adopted, mesh), states, mesh=mesh)
    if not is_traced(chains):
        points = to_host(points)
        if not (np.isfinite(points.log_density).all() and np.isfinite(points.free).all()):
            space.as_start(to_host(states.position), len(points.free))
        check_starts(adopted, points, given=True)
    return adopted, chains


def _leave(states: Any, mesh: Mesh | None) -> Any:
    states = _chains_first(states)
    return (
        to_default_device(states, mesh) if caller_has_mesh() and not spans_hosts(mesh) else states
    )


@light_jit()
def _as_chains(key: Key, states: Any) -> Chains:
    return new_chains(key, points_last(states))


@light_jit("mesh")
def _refreshed(key: Key, kernel: Kernel, states: Any, *, mesh: Mesh | None) -> tuple[Chains, Point]:
    states = vmap_on(Partial(type(kernel).refresh, kernel), states, mesh)
    return new_chains(key, points_last(states)), vmap_on(Partial(point_of, kernel), states, mesh)


begin = light_jit("plan")(rounds.begin)
_chains_first = light_jit()(points_first)
