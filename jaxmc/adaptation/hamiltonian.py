"""One round of warm-up for Hamiltonian kernels: metric, step size and length together.

While chains are on their way in, each has its own step size and the metric follows them closely.
Once they have arrived all share one step size, and the estimates are averaged over rounds.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxmc.adaptation import trajectory
from jaxmc.adaptation.metrics import Metric
from jaxmc.adaptation.preconditioning import Evidence, improve_metric
from jaxmc.adaptation.trajectory import Spread
from jaxmc.devices import every_nth
from jaxmc.trees import select

MOST_STEPS = 512

_APPROACH_LENGTH = 1.6
_MOST_APPROACH_PAIRS = 4
_TWO_STAGE_FROM = 20
_LONGEST_LEAF = 0.82  # As a share of the length that HMC would take.
_MOST_MOVES = 4096
_TRAVEL_STEPS = 8
_FEWEST_ROUNDS = 4
_WIDEST_LOG_SCALE = 14.0
_MOVES_PER_DIMENSION = 40


class Given(NamedTuple):
    """What the user fixed."""

    step_size: bool
    num_steps: int | None
    max_depth: int = 0  # Above zero, each trajectory finds its own length.
    is_part: bool = False  # Whether other kernels move the chains between its steps.

    @property
    def is_complete(self) -> bool:
        return self.step_size and bool(self.num_steps or self.max_depth)

    def allows_two_stage(self, size: int) -> bool:
        return not self.step_size and not self.num_steps and size >= _TWO_STAGE_FROM


class Tuning(NamedTuple):
    metric: Metric
    step_size: jax.Array
    num_steps: jax.Array
    persistence: jax.Array  # The share of momentum kept from one step to the next.
    approaching: jax.Array  # Whether each chain adapts its own step size, which is not MCMC.


class Move(NamedTuple):
    """What one step did. The first two are zero if it was rejected."""

    change: jax.Array
    gradient_change: jax.Array
    energy_error: jax.Array


class Memory(NamedTuple):
    rounds: jax.Array  # How many the running averages hold.
    largest_step: jax.Array
    spread: Spread
    guesses: jax.Array  # Of the widest direction.


def start(tuning: Tuning, given: Given, size: int) -> tuple[Tuning, Memory]:
    one = jnp.ones_like(tuning.step_size)
    memory = Memory(0 * one, one, Spread(one, one), trajectory.first_guesses(size, one.dtype))
    return tuning if given.step_size else _approach(tuning.metric, given, size, one), memory


def learn(
    tuning: Tuning,
    memory: Memory,
    moves: Move,
    step_ratio: jax.Array,
    arrived: jax.Array,
    given: Given,
) -> tuple[Tuning, Memory, jax.Array]:
    """The next tuning and memory, and whether they have settled."""
    evidence = _evidence(moves, given.is_part)
    size, count = evidence.moves.shape
    weight = 2 / (memory.rounds + 2)  # Later rounds count for more.
    metric, largest_step = tuning.metric, tuning.step_size
    change = step_error = jnp.zeros_like(weight)
    if not given.step_size:
        reach = jnp.where(arrived, 2, 10).astype(weight.dtype)
        metric, change = improve_metric(metric, evidence, weight * count / (count + 8), reach)
        wanted = tuning.step_size * jnp.minimum(step_ratio, 2)
        largest_step, step_error = _follow(memory.largest_step, wanted, weight)
        # On the approach the errors come from many step sizes; go by a Gaussian's instead.
        largest_step = jnp.where(tuning.approaching, _gaussian_step(given, size), largest_step)

    seen, guesses = trajectory.measure_spread(metric.whiten(evidence.travels), memory.guesses)
    widths, width_errors = _follow(jnp.stack(memory.spread), jnp.stack(seen), weight)
    spread = Spread(*jnp.where(tuning.approaching, 1, widths))
    learned = shared_tuning(metric, largest_step, spread, given, size)
    if not given.step_size:
        learned = select(arrived, learned, _approach(metric, given, size, weight))

    surprised = change > 0.7 + 4 * count**-0.5
    rounds = jnp.where(surprised, jnp.minimum(memory.rounds, 1), memory.rounds + 1)
    rounds = jnp.where(arrived & ~tuning.approaching, rounds, 0)
    enough = max(_FEWEST_ROUNDS, _MOVES_PER_DIMENSION * min(size, count // 2) / count)
    settled = (rounds >= enough) & (abs(step_error) < 0.2) & (abs(width_errors[1]) < 0.5)
    return learned, Memory(rounds, largest_step, spread, guesses), settled


def local_log_scales(metric: Metric, moves: Move) -> jax.Array:
    """`(coordinate, chain)`: the whitened posterior's width around each chain, from its curvature.

    NaN for a chain that did not move.
    """

    def power(whiten: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
        return (jax.vmap(whiten, 1, 1)(x) ** 2).sum(1)

    ratio = power(metric.whiten, moves.change) / power(metric.force, moves.gradient_change)
    return jnp.clip(jnp.log(ratio) / 4, -_WIDEST_LOG_SCALE, _WIDEST_LOG_SCALE)


def own_step_factors(tuning: Tuning, moves: Move, factors: jax.Array) -> jax.Array:
    """The share of the next round's step size that each chain takes.

    On the approach it follows the curvature that the chain met. Later it is one, except that
    a chain which is stuck in a tight corner gets shorter steps until it has found its way out.
    """
    change = tuning.metric.whiten(moves.change.sum(1))
    force = tuning.metric.force(moves.gradient_change.sum(1))
    allowed = ((change**2).sum(0) / (force**2).sum(0)) ** 0.25
    stuck = (moves.energy_error < 3).mean(0) < 0.6
    rescued = jnp.maximum(jnp.where(stuck, factors / 3, factors * 1.5), 1e-4)
    early = jnp.where(allowed > 0, allowed, factors)
    return jnp.minimum(jnp.where(tuning.approaching, early, rescued), 1)


def _approach(metric: Metric, given: Given, size: int, like: jax.Array) -> Tuning:
    """Short trajectories with no momentum kept, which shed potential energy fastest."""
    pairs = round(_APPROACH_LENGTH / _gaussian_step(given, size) / 2)
    num_steps = 2 * min(max(pairs, 1), _MOST_APPROACH_PAIRS)
    step_size = jnp.full_like(like, _APPROACH_LENGTH / (given.num_steps or num_steps))
    return Tuning(metric, step_size, jnp.int32(num_steps), jnp.zeros_like(like), jnp.array(True))


def shared_tuning(
    metric: Metric, largest_step: jax.Array, spread: Spread, given: Given, size: int
) -> Tuning:
    length = trajectory.trajectory_length(spread)
    unit = 2 if given.allows_two_stage(size) else 1
    if given.num_steps or given.max_depth:
        # Three such leaves just pass half a period. Longer ones can step over every U-turn.
        longest = _LONGEST_LEAF * length / unit if given.max_depth else length
        step_size, num_steps = jnp.minimum(largest_step, longest), jnp.array(given.num_steps or 0)
        kept = jnp.zeros_like(length)
    else:
        # A trajectory a little short is better than paying for one more step.
        num_steps = unit * jnp.ceil(length / largest_step / unit - 0.1)
        num_steps = jnp.clip(num_steps, unit, MOST_STEPS)
        step_size = largest_step
        if not given.step_size:
            # What was paid for in rounding up is spent on going a little further.
            step_size = jnp.minimum(step_size, 1.12**unit * length / num_steps)
        kept = trajectory.persistence(spread, step_size * num_steps)
    return Tuning(metric, step_size, num_steps.astype(jnp.int32), kept, jnp.array(False))


def _gaussian_step(given: Given, size: int) -> float:
    """About the largest good step on a standard normal."""
    return float((1.6 if given.allows_two_stage(size) else 1.2) * size**-0.25)


def _follow(old: jax.Array, seen: jax.Array, weight: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A running geometric mean that follows large changes at once; and the log of the change."""
    error = jnp.nan_to_num(jnp.log(seen / old))
    gain = jnp.clip(abs(error), jnp.maximum(weight, 0.15), 1)
    return jnp.clip(old * jnp.exp(gain * jnp.clip(error, -2, 1)), 1e-20, 1e20), error


def _evidence(moves: Move, is_part: bool) -> Evidence:
    size, steps, chains = moves.change.shape
    stride = -(-steps * chains // _MOST_MOVES)
    change, gradient_change = every_nth(moves[:2], stride)
    # Over several sweeps a block travels as far as its marginal allows. A single move shows its
    # conditional, a little too narrow.
    span, stretch = (1, 1.1) if is_part else (min(steps, _TRAVEL_STEPS), 1)
    travels = stretch * change[:, steps % span :].reshape(size, steps // span, span, -1).sum(2)
    return Evidence(*(x.reshape(size, -1) for x in (change, gradient_change, travels)))
