"""Rejection sampling, under an envelope that is raised whenever a proposal exceeds it."""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxmc.approximate.mixture import Weighed
from jaxmc.compilation import array_settings, on_cpu
from jaxmc.devices import device_count, outside_users_mesh, place, to_default_device
from jaxmc.diagnostics.columns import Array
from jaxmc.diagnostics.scores import Scores
from jaxmc.dist.arguments import FINITE, numbers
from jaxmc.draws.draws import Draws
from jaxmc.draws.resampling import first_true
from jaxmc.failure import draw_count
from jaxmc.integrate.blocks import map_blocks, sharing
from jaxmc.integrate.deliver import deliver
from jaxmc.integrate.proposals import Fitted, Source, batch_length, source_of
from jaxmc.integrate.ratios import Ratios, Tally, coarseness
from jaxmc.memory import require_room_for_draws
from jaxmc.model.batch import points_first
from jaxmc.model.response import with_scores
from jaxmc.model.target import Target, as_target
from jaxmc.normals import two_uniforms
from jaxmc.precision import widening
from jaxmc.randomness import as_key, fast_key
from jaxmc.trees import Key, PyTree, is_traced, pytree

_MARGIN = math.log(1.1)
_ROUNDING = 1e-4
# A bound found by trial is trusted once this many draws have come without a breach.
_FEWEST_UNDER_FOUND_BOUND = 300
_SHORTEST_BATCH = 2048
_CPU_WORK = 10**10  # Proposals, times the cost of one.
_ACCELERATOR_WORK = 10**12
_PROPOSALS_PER_DRAW = 100


@pytree
class Rejection(Ratios):
    log_bound: Array
    acceptance_rate: Array
    raises: Array  # How often a proposal exceeded the bound.
    complete: Array

    def caption(self, num_chains: int, num_draws: int, stats: PyTree) -> str:
        return (
            f"{num_draws:,} independent draws; acceptance rate {np.min(self.acceptance_rate):.3g} "
            f"under the log bound {np.max(self.log_bound):.6g}."
        )

    def failure(self) -> str | None:
        if self.complete or self.tally.peak == -np.inf:
            return super().failure()
        slack = self.log_bound - self.tally.peak
        if self.raises > 2:
            cause = (
                f"The bound had to be raised {self.raises} times, so the proposal is far off, or "
                "its tails are lighter than the posterior's, which may be improper"
            )
        elif slack > 1:
            cause = f"log_bound is {slack:.3g} above the largest log-ratio seen"
        else:
            cause = "The proposal is far from the posterior"
        return (
            f"The acceptance rate is {self.acceptance_rate:.2g} after {self.tally.count:,.0f} "
            f"proposals, too low to finish within max_proposals. {cause}. Change that, raise "
            "max_proposals, or use mc.sample."
        )


@widening
def rejection(
    key: Key,
    target: Target,
    proposal: Any = None,
    *,
    num_draws: int,
    log_bound: Any = None,
    max_proposals: float | None = None,
    mesh: Mesh | None = None,
) -> Draws:
    """Exactly `num_draws` independent draws, and the log evidence.

    Args:
        proposal: As for `mc.importance`.
        log_bound: A bound on the target's log-density minus the proposal's. By default it is
            found. If any proposal exceeds it, it is raised and the draws so far are dropped.
        max_proposals: By default about ten seconds' worth, and at least 100 for each draw. Once
            the acceptance rate shows that they will not do, that is an `InferenceError`.
        mesh: As for `mc.sample`.

    >>> import jax, jaxmc as mc
    >>> target = mc.Target(lambda p: -2 * p["x"], {"x": mc.positive()})
    >>> draws = mc.rejection(jax.random.key(0), target, mc.dist.Gamma(1, 1), num_draws=100_000)
    >>> round(float(draws.mean()["x"]), 2), round(float(draws.report.acceptance_rate), 2)
    (0.5, 0.45)
    """
    key, count = as_key(key), draw_count("num_draws", num_draws)
    require_room_for_draws(count, as_target(target).space.shapes)
    length, mesh = batch_length(target), sharing(mesh, target, count, (key, proposal, log_bound))[0]
    if on_cpu():
        length = min(length, max(count // 2, _SHORTEST_BATCH))
    if log_bound is not None:
        if proposal is None:
            raise ValueError("log_bound belongs to a proposal: give both, or leave it out.")
        log_bound = _one_number("log_bound", log_bound)
    if max_proposals is None:
        work = _CPU_WORK if on_cpu() else _ACCELERATOR_WORK
        cost = target.cost + 10 * target.space.size
        max_proposals = max(
            work / cost, _PROPOSALS_PER_DRAW * max(count, _FEWEST_UNDER_FOUND_BOUND)
        )
    budget = _one_number("max_proposals", max_proposals)
    source = source_of(key, proposal, target, length, "mc.rejection", adapt=log_bound is None)
    with outside_users_mesh(arguments := (key, target, source, log_bound, budget)):
        draws = _rejection(*place(arguments, mesh), count, length, is_traced(target), mesh)
        draws = to_default_device(draws, mesh)
    return deliver(draws, target)


class _Progress(NamedTuple):
    batches: jax.Array
    values: PyTree
    accepted: jax.Array
    log_bound: jax.Array
    raises: jax.Array
    tally: Tally


@partial(jax.jit, static_argnums=(5, 6, 7, 8))
@array_settings()
def _rejection(
    key: Key,
    target: Target,
    source: Source,
    log_bound: Array | None,
    budget: Array,
    count: int,
    block: int,
    differentiable: bool,
    mesh: Mesh | None,
) -> Draws:
    draw_key, probe_key = jax.random.split(fast_key(key))
    fixed, source, log_bound = jax.lax.stop_gradient((target, source, log_bound))
    proposal, length = source.ready(fixed, block), block * device_count(mesh)
    enough = max(count, _FEWEST_UNDER_FOUND_BOUND)

    def wanted(state: _Progress) -> jax.Array:
        return jnp.where(state.raises > 0, enough, count)

    def of_device(given: tuple[Key, Target, Source], number: jax.Array) -> Weighed:
        key, target, source = given
        return source.ready(target, block).propose(jax.random.fold_in(key, number), target, block)

    def propose(key: Key) -> Weighed:
        if mesh is None:
            return proposal.propose(key, fixed, block)
        (parts,) = map_blocks(of_device, (key, fixed, source), mesh.size, mesh)
        return jax.tree.map(lambda x: jax.lax.collapse(jnp.moveaxis(x, 0, -2), x.ndim - 2), parts)

    def add_batch(state: _Progress) -> _Progress:
        propose_key, accept_key = jax.random.split(jax.random.fold_in(draw_key, state.batches))
        weighed = propose(propose_key)
        tally = jax.tree.map(jnp.append, state.tally, Tally.of(weighed)).merged()
        rounding = _ROUNDING + 4 * jnp.finfo(tally.peak.dtype).eps * abs(tally.height)
        breach = tally.peak - rounding > state.log_bound
        bound = jnp.where(breach, tally.peak + _MARGIN, state.log_bound)
        uniforms = jnp.concatenate(two_uniforms(accept_key, -(-length // 2)))[:length]
        accepted = uniforms < jnp.exp(weighed.log_ratio - bound)
        order, start = first_true(accepted, length), jnp.where(breach, 0, state.accepted)
        values = jax.tree.map(
            lambda whole, part: jax.lax.dynamic_update_slice_in_dim(
                whole, part.at[order].get(mode="promise_in_bounds"), start, 0
            ),
            state.values,
            points_first(weighed.positions),
        )
        return _Progress(
            state.batches + 1,
            values,
            start + accepted.sum(dtype=jnp.int32),
            bound,
            state.raises + breach,
            tally,
        )

    def unfinished(state: _Progress) -> jax.Array:
        proposed = state.batches * float(length)
        best_rate = (_expected_accepts(state) + 5) / proposed
        missing = wanted(state) - state.accepted
        return (missing > 0) & ((state.batches == 0) | (proposed + missing / best_rate < budget))

    zero = jnp.int32(0)
    room = jax.tree.map(
        lambda x: jnp.zeros((enough + length, *x.shape), x.dtype), target.space.shapes
    )
    first_bound = jnp.asarray(-jnp.inf if log_bound is None else log_bound, float)
    start = _Progress(zero, room, zero, first_bound, zero, Tally.empty())
    end = jax.lax.while_loop(unfinished, add_batch, start)

    complete = end.accepted >= wanted(end)
    values = jax.tree.map(lambda x: jnp.where(complete, x[:count], _missing(x.dtype)), end.values)
    probed = jax.tree.map(lambda x: jnp.moveaxis(x[:enough], 0, -1), end.values)
    equal = jnp.where(jnp.arange(enough) < end.accepted, 0.0, -jnp.inf)
    uncovered = proposal.uncovered(probe_key, fixed, probed, equal)
    gaps = coarseness(fixed, points_first(probed), equal)
    log_evidence, error = end.tally.evidence()
    log_evidence, scores = jnp.where(complete, log_evidence, jnp.nan), None
    if differentiable:
        values, changes, gain = with_scores(target, values)
        scores = Scores(changes[None])
        log_evidence += gain
    rate = jnp.minimum(_expected_accepts(end) / end.tally.count, 1)
    shared = log_evidence, error, end.tally, uncovered, gaps, isinstance(proposal, Fitted)
    report = Rejection(*shared, end.log_bound, rate, end.raises, complete)
    return Draws(jax.tree.map(lambda x: x[None], values), report=report, scores=scores)


def _expected_accepts(state: _Progress) -> jax.Array:
    """Among all proposals so far, under the present bound."""
    tally = state.tally
    return jnp.where(tally.total > 0, tally.total * jnp.exp(tally.peak - state.log_bound), 0)


def _missing(dtype: np.dtype) -> Any:
    return np.nan if dtype.kind == "f" else np.iinfo(dtype).min


def _one_number(name: str, value: Any) -> Array:
    if (number := numbers(name, value, FINITE)).shape:
        raise ValueError(f"{name} must be one number, got the shape {number.shape}.")
    return number
