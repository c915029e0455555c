"""The run that takes the place of `mc.run`'s while a derivative is taken."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxmc.chains.stepping import Chains, step_all
from jaxmc.derivatives import detached, is_moving, tangent_only
from jaxmc.diagnostics.apply import Statistic, diagnose
from jaxmc.diagnostics.estimators import mean_ess, sd_ess
from jaxmc.diagnostics.scores import Scores
from jaxmc.gradients.hazards import CHAOS, CLIFF, has_kinks, spoiled, steepness
from jaxmc.gradients.scored import take_scores, with_scores
from jaxmc.gradients.straddle import has_trajectories, spread_for, straddled
from jaxmc.kernels.base import Kernel, State, visible
from jaxmc.trees import PyTree, select

# A draw is taken to have forgotten steps that are this many autocorrelation times before it.
_MEMORY = 4
_STEEPEST = 1e3


class Run(NamedTuple):
    chains: Chains
    position: PyTree  # This and the rest have `(chain, draw)` axes.
    stats: PyTree
    scores: Scores


def scored_run(kernel: Kernel, chains: Chains, before: jax.Array, length: int) -> Run:
    """`before` is each chain's score on arrival."""
    run, met_wall = _run(kernel, chains, before, length)
    if not (is_moving(run.position) and is_moving(run.scores)):
        return run

    def weighed(inputs: tuple[Kernel, Chains]) -> tuple[PyTree, jax.Array]:
        own = _run(*inputs, detached(before), length)[0]
        return own.position, own.scores.of_draws

    speed, noise = steepness(weighed, (kernel, chains))
    if has_trajectories(kernel) and len(before) > 1:
        spread = spread_for(len(before) * length)
        varied, sides = straddled(chains.keys[:, 0], kernel, len(before), spread)
        other = _run(varied, chains, before, length)[0]
        if not is_moving(other.position):
            scores = other.scores._replace(late=other.scores.late + sides[:, None])
            assert kernel.target is not None
            rough = met_wall | has_kinks(*detached((kernel.target, run.position)))
            # Straddling gives weights of 1 / spread. Following has no bias, so it may be noisier.
            follows = ~rough & (speed + noise < 2 / spread)
            return select(follows, run, other._replace(scores=scores))
    late = spoiled(spoiled(run.scores.late, met_wall, CLIFF), ~(speed < _STEEPEST), CHAOS)
    return run._replace(scores=run.scores._replace(late=late))


def _run(kernel: Kernel, chains: Chains, before: jax.Array, length: int) -> tuple[Run, jax.Array]:
    """And whether some proposal met a wall."""

    def with_stats(chains: Chains, stats: dict[str, Any]) -> Chains:
        own = isinstance(chains.states, State)
        return chains._replace(states=chains.states.replace(stats=stats)) if own else chains

    @jax.checkpoint
    def step(chains: Chains, _: None) -> tuple[Chains, Any]:
        chains = step_all(kernel, chains)
        return chains, visible(chains.states)

    kernel, stats = with_scores(kernel, visible(chains.states)[1], jnp.zeros_like(before))
    chains, record = jax.lax.scan(step, with_stats(chains, stats), length=length)
    chains = with_stats(chains, take_scores(visible(chains.states)[1])[0])
    position, stats = jax.tree.map(lambda x: jnp.moveaxis(x, -1, 0), record)
    stats, total = take_scores(stats)
    total = jnp.broadcast_to(total + before[:, None], (len(before), length))
    scores = _recent(tangent_only(total), detached(position))
    return Run(chains, position, stats, scores), jnp.isnan(total[:, -1]).any()


def _recent(total: jax.Array, position: PyTree) -> Scores:
    """Steps that a draw has forgotten add only noise to its derivative, as does the mean score."""
    chains, length = total.shape
    if chains > 1:
        total = (total - total.mean(0)) * (chains / (chains - 1))
    sizes = jax.tree.leaves([diagnose(Statistic(ess), position) for ess in (mean_ess, sd_ess)])
    time = total.size / jnp.nanmin(jnp.concatenate([x.ravel() for x in sizes]))
    origins = jnp.arange(length) - jnp.fmin(_MEMORY * (time + 1), length).astype(int)
    return Scores(total, jnp.where(origins < 0, 0, total[:, jnp.maximum(origins, 0)]))
