"""Watch chains come in: have they arrived, which are lost, and are they stationary?

Memory is one snapshot of the chains, however long warm-up lasts.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxmc.model.batch import take_points
from jaxmc.trees import PyTree, select

_PATIENCE_ROUNDS = 10
_NEGLIGIBLE_LOG_MASS = 15.0
_VOLUME_DOUBT = 0.3  # In log width, per coordinate.
_RARE = 0.05


class Climb(NamedTuple):
    """The log-density's progress."""

    heights: jax.Array  # `(observation, chain)`, from the last round.
    mass: jax.Array
    strikes: jax.Array  # Rounds in a row that each chain has looked lost.
    arrived: jax.Array


class Drift(NamedTuple):
    """The positions' progress since the chains arrived."""

    snapshot: jax.Array  # `(coordinate, observation, chain)`.
    taken_at: jax.Array
    rounds: jax.Array
    stationary: jax.Array


def observations(record: PyTree) -> PyTree:
    """From `(..., step, chain)`: the last step, and earlier ones far enough from it."""

    def spaced(x: jax.Array) -> jax.Array:
        spacing = _spacing(x.shape[-1])
        return x[..., (x.shape[-2] - 1) % spacing :: spacing, :]

    return jax.tree.map(spaced, record)


def _spacing(chains: int) -> int:
    """Steps this far apart count as separate observations; few chains need more of them."""
    return 4 if chains < 16 else 16


def start(free: jax.Array, round_length: int, surveyed: bool) -> tuple[Climb, Drift]:
    """Before the first round, from `(coordinate, chain)` starts. A survey sees one height."""
    size, chains = free.shape
    shape = (math.ceil(round_length / _spacing(chains)), chains)
    zero, no = jnp.zeros((), jnp.int32), jnp.array(False)
    unknown = jnp.full((1, chains) if surveyed else shape, jnp.nan, free.dtype)
    climb = Climb(unknown, unknown[0], jnp.zeros(chains, jnp.int32), no)
    return climb, Drift(jnp.zeros((size, *shape), free.dtype), zero, zero, no)


def watch_climb(
    climb: Climb, heights: jax.Array, log_volume: jax.Array, size: int
) -> tuple[Climb, jax.Array, jax.Array]:
    """Take in one round. Also returns which chains are lost, and which are fit to replace them.

    The log mass around a chain is its height plus its log volume. A chain is behind when that is
    far below the best, and lost when it will not catch up soon. So a second mode that is low
    because it is wide, or that chains are still climbing, is left alone.
    """
    height = heights.mean(0)
    moved = jnp.isfinite(log_volume)
    # A chain that did not move shows no volume. If it never has, its height alone speaks.
    unmoved = jnp.where(jnp.isnan(climb.mass), height + log_volume.mean(where=moved), climb.mass)
    mass = jnp.where(moved, height + log_volume, unmoved)
    gain = mass - climb.mass
    noise = jnp.exp(jnp.log(abs(gain) + 1e-3).mean(where=moved & jnp.isfinite(gain)))
    margin = _NEGLIGIBLE_LOG_MASS + _VOLUME_DOUBT * size + 7 * noise
    # Indexing would bring every chain's figure to every device.
    best = jnp.arange(len(mass)) == jnp.argmax(jnp.where(moved, mass, -jnp.inf))
    gap = mass.sum(where=best) - mass
    light = gap > margin
    # Volumes are underestimated where a mode has another shape than the metric expects, so
    # chains that stand as high as the best are doubted only if they are rare.
    behind = light & ((height.sum(where=best) - height > margin) | (light.mean() <= _RARE))

    # Counting who rose keeps one chain's leap from hiding or faking a trend.
    rose = jnp.where(heights <= climb.heights, jnp.sign(heights - climb.heights), 1)
    trend = rose.mean(where=~behind[None])
    chance = min(2.5 / math.sqrt(heights.size), 0.9)
    rising = trend > max(chance, 0.15)
    stalled = behind & ~rising & (gain * _PATIENCE_ROUNDS < gap)
    strikes = jnp.where(stalled, climb.strikes + 1, 0)
    lost = strikes >= 2

    relapsed = (trend > max(2 * chance, 0.5)) | (behind.mean() > 2 * _RARE)
    arrived = jnp.where(climb.arrived, ~relapsed, ~rising & ~behind.any())
    fit = ~light & (gap < margin / 2)
    return Climb(heights, mass, jnp.where(lost, 0, strikes), arrived), lost & fit.any(), fit


def restart(states: PyTree, lost: jax.Array, fit: jax.Array, devices: int) -> PyTree:
    """Give each lost chain the state of the nearest fit one before it. Its key stays its own.

    That is on its own device, or is the last fit one of another: only those are exchanged.
    """
    if devices == 1 or len(lost) % devices:
        nearest = _last_true(fit)
        source = jnp.where(nearest < 0, nearest[-1], nearest)
        return take_points(states, jnp.where(lost, source, jnp.arange(len(lost))))
    shape = devices, -1
    lost, nearest = lost.reshape(shape), _last_true(fit.reshape(shape))
    within = jnp.where(lost, jnp.maximum(nearest, 0), jnp.arange(lost.shape[1]))
    earlier = jnp.roll(_last_true(nearest[:, -1] >= 0), 1)
    earlier = jnp.where(earlier < 0, earlier.max(), earlier)

    def of_leaf(x: jax.Array) -> jax.Array:
        rows = x.reshape(*x.shape[:-1], *lost.shape)
        take = jax.vmap(take_points, (-2, 0), -2)
        others = take(rows, nearest[:, -1:])[..., earlier, :]
        others = jnp.broadcast_to(others, rows.shape)
        return select(lost & (nearest < 0), others, take(rows, within)).reshape(x.shape)

    return jax.tree.map(of_leaf, states)


def _last_true(mask: jax.Array) -> jax.Array:
    """Up to each place along the last axis; -1 if there is none."""
    return jax.lax.cummax(jnp.where(mask, jnp.arange(mask.shape[-1]), -1), mask.ndim - 1)


def watch_drift(drift: Drift, now: jax.Array, arrived: jax.Array) -> Drift:
    """Stationary: since the snapshot chains forgot their place, and kept their mean and spread.

    The snapshot is renewed at doubling times, so the test looks as far back as a slow kernel needs.
    """
    both = jnp.stack([drift.snapshot, now])
    both = both - both.mean((0, 2, 3), keepdims=True)
    count, pooled = now[0].size, (-2, -1)
    tolerance = math.sqrt(2 * math.log(len(now)) + 10) / math.sqrt(count)

    def rms(x: jax.Array) -> jax.Array:
        return jnp.sqrt((x**2).mean(pooled))

    changes = jnp.stack([both[1] - both[0], abs(both[1]) - abs(both[0])])
    moved = abs(changes.mean(pooled)) > min(max(tolerance, 0.01), 0.9) * rms(changes)
    correlation = (both[0] * both[1]).mean(pooled) / (rms(both[0]) * rms(both[1]))
    remembers = correlation > min(max(tolerance, 0.1), 0.9)

    rounds = jnp.where(arrived, drift.rounds + 1, 0)
    old_enough = (rounds - drift.taken_at >= 2) & (2 * rounds >= 3 * drift.taken_at)
    passed = old_enough & ~moved.any() & ~remembers.any() & jnp.isfinite(rms(both)).all()
    renew = rounds >= 2 * drift.taken_at
    return Drift(
        jnp.where(renew, now, drift.snapshot),
        jnp.where(renew | ~arrived, rounds, drift.taken_at),
        rounds,
        arrived & (drift.stationary | passed),
    )
