"""Approximate Bayesian computation: keep the parameters whose simulations resemble the data."""

import numbers
from collections.abc import Iterator
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxmc.compilation import array_settings, is_staged, top_k
from jaxmc.derivatives import refuse_derivatives
from jaxmc.devices import device_count, mesh_of
from jaxmc.diagnostics import columns
from jaxmc.diagnostics.columns import Array, map_columns
from jaxmc.diagnostics.weighted import effective_size
from jaxmc.draws.chains import FEWEST_EFFECTIVE_DRAWS
from jaxmc.draws.draws import Draws
from jaxmc.draws.entries import Entries
from jaxmc.draws.report import Report
from jaxmc.failure import whole_number
from jaxmc.integrate.blocks import join_blocks, map_blocks
from jaxmc.integrate.deliver import deliver
from jaxmc.integrate.perturbation import Blurred, as_rows
from jaxmc.integrate.simulation import Simulator, simulator_of
from jaxmc.model.batch import even_blocks, map_points, points_first, points_last
from jaxmc.precision import widening
from jaxmc.randomness import as_key, fast_key
from jaxmc.trees import Key, PyTree, is_traced, pytree

_KEPT = 5000
_KEPT_WEIGHTED = 8000
_LARGEST_DEFAULT_SHARE = 0.05
_PILOT = 2048
_WAVE_NUMBERS = 2**23
_NO_GRADIENT = "mc.abc has no derivative: autodiff cannot see which simulations would be kept."


@pytree
class Simulation(Report):
    tolerances: Array  # One for each round.
    scales: Array
    closest: PyTree  # The position whose simulation came nearest.
    num_simulations: Array
    num_failed: Array
    effective_size: Array

    @property
    def tolerance(self) -> Array:
        return self.tolerances[..., -1]

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return np.shape(self.num_failed)

    def failure(self) -> str | None:
        if self.effective_size > 0:
            return None
        return (
            f"None of {self.num_simulations:,.0f} simulations could be kept; "
            f"{self.num_failed:,.0f} were NaN. Check the simulator, or loosen the tolerance."
        )

    def problems(self, values: PyTree, stats: PyTree) -> list[str]:
        if failure := self.failure():
            return [failure]
        found = []
        if self.num_failed:
            found.append(
                f"{self.num_failed:,.0f} of {self.num_simulations:,.0f} simulations were NaN and "
                "count as far from the data, which is wrong if those parameters could give it."
            )
        if np.round(self.effective_size) < FEWEST_EFFECTIVE_DRAWS:
            found.append(
                f"Only {self.effective_size:,.0f} effective draws were kept, too few to trust. "
                "Simulate more, keep more, or loosen the tolerance."
            )
        return [*found, *_rounded(Entries(values))]

    def caption(self, num_chains: int, num_draws: int, stats: PyTree) -> str:
        return (
            f"{num_draws:,} of {np.max(self.num_simulations):,.0f} simulations, within "
            f"{np.max(self.tolerance):.3g} of the data. mcse leaves out that tolerance's error."
        )


def _rounded(entries: Entries) -> Iterator[str]:
    """Draws that are all equal are suspect only where floats lie far apart."""
    sd = map_columns(columns.sd, *entries.columns)
    yield from entries.rounded(entries.resolution(np.where(sd == 0, 1, sd)))


@widening
def abc(
    key: Key,
    prior: Any,
    simulate: Any,
    observed: Any,
    *,
    summary: Any = None,
    distance: Any = None,
    scale: bool = True,
    num_simulations: int = 1_000_000,
    keep: float | None = None,
    tolerance: float | None = None,
    rounds: int = 1,
    mesh: Mesh | None = None,
) -> Draws:
    """Draws of `prior` for which `simulate(key, position)` came close to `observed`.

    Args:
        prior: A distribution, or a pytree of them, which gives the position its shape.
        summary: A function of one data set; by default the data itself is compared.
        distance: `distance(simulated, observed)`, of their summaries. By default Euclidean, with
            each entry in units of its spread under the prior, unless `scale` is False.
        keep: The closest share to keep. By default 5,000 draws, or with `rounds` 8,000 in each.
        tolerance: Instead, the largest distance to keep; with `rounds`, in the last.
        rounds: Share the simulations among this many, each proposing near the one before.
        mesh: As for `mc.sample`.

    >>> import jax, jaxmc as mc
    >>> simulate = lambda key, mu: mu + jax.random.normal(key)
    >>> draws = mc.abc(jax.random.key(0), mc.dist.Normal(0, 1), simulate, 2.0)
    >>> round(float(draws.mean()), 1)
    1.0
    """
    key, rounds = fast_key(as_key(key)), whole_number("rounds", rounds)
    count = whole_number("num_simulations", num_simulations, rounds) // rounds
    if keep is not None and tolerance is not None:
        raise ValueError("Give keep or tolerance, not both.")
    if keep is not None and not (isinstance(keep, numbers.Real) and 0 < float(keep) <= 1):
        raise ValueError(f"keep must be a share above 0 and at most 1, got {keep!r}.")
    if tolerance is not None and not (np.ndim(tolerance) == 0 and tolerance >= 0):
        raise ValueError(f"tolerance must be one number, zero or more; got {tolerance!r}.")
    usual = min(_KEPT if rounds == 1 else _KEPT_WEIGHTED, _LARGEST_DEFAULT_SHARE * count)
    kept = max(1, round(usual if keep is None else keep * count))
    simulator = simulator_of(prior, simulate, observed, summary, distance, count)
    simulator = refuse_derivatives(simulator, _NO_GRADIENT)
    if tolerance is not None and is_staged((key, simulator)):
        raise ValueError("Under jit or vmap the number of draws must be fixed: pass keep=.")
    mesh = mesh_of(mesh, (key, simulator))
    scales, pilot = _pilot(key, simulator, bool(scale) and distance is None)
    if rounds > 1:
        _require_room_to_blur(pilot)

    failed: Array = 0
    proposal, tolerances = None, []
    for number in range(1, rounds + 1):
        job = _Job(key, simulator, scales, proposal, number, count, 0)
        found = _closest(job, kept, tolerance if number == rounds else None, mesh)
        log_weights, reached, proposal = _weigh(job, found, number < rounds)
        tolerances.append(reached if tolerance is None or number < rounds else tolerance)
        failed += found.failed
    figures = tolerances, scales, float(count * rounds), failed
    draws = _finish(found, log_weights, *figures)
    if not is_traced(draws):
        usable = np.isfinite(found.distances)
        if usable.any() and not usable.all():
            found = jax.tree.map(lambda x: np.asarray(x)[usable] if x.ndim else x, found)
            draws = _finish(found, np.asarray(log_weights)[usable], *figures)
        if rounds == 1:
            draws.weighting = None
    return deliver(draws, None)


class _Job(NamedTuple):
    key: Key
    simulator: Simulator
    scales: jax.Array
    proposal: Blurred | None
    round: Any
    count: Any
    first: Any  # The number of its first block.


class _Found(NamedTuple):
    positions: PyTree  # Along the first axis.
    distances: Array  # Infinite for what cannot be kept.
    failed: Array


@partial(jax.jit, static_argnums=2)
@array_settings()
def _pilot(key: Key, simulator: Simulator, scale: bool) -> tuple[jax.Array, PyTree]:
    """Each summary's spread under the prior, and some of the prior's draws."""

    def of_block(key: Key) -> tuple[PyTree, jax.Array]:
        draw_key, key = jax.random.split(key)
        positions = simulator.from_prior(draw_key)
        return points_first((positions, simulator.run(key, positions)))

    keys = jax.random.split(jax.random.fold_in(key, 0), -(-_PILOT // simulator.length))
    positions, x = jax.tree.map(
        lambda x: jax.lax.collapse(x, 0, 2)[:_PILOT], jax.lax.map(of_block, keys)
    )
    if not scale:
        return jnp.ones(x.shape[1]), positions
    x = jnp.where(jnp.isfinite(x), x, jnp.nan)
    low, high = jnp.nanquantile(x, jnp.array([0.25, 0.75]), axis=0)
    # Quartiles serve for heavy tails, and the sd for a summary that is mostly one value.
    spread = jnp.where(high > low, (high - low) / 1.349, jnp.nanstd(x - low, axis=0))
    return jnp.where(spread > 0, spread, 1), positions


def _require_room_to_blur(pilot: PyTree) -> None:
    continuous = all(x.dtype.kind == "f" for x in jax.tree.leaves(pilot))
    if continuous and not is_traced(pilot):
        with np.errstate(all="ignore"):
            correlation = np.atleast_2d(np.corrcoef(np.asarray(as_rows(points_last(pilot)))))
        continuous = np.linalg.eigvalsh(np.nan_to_num(correlation))[0] > 1e-6
    if not continuous:
        raise ValueError(
            "rounds needs a prior with a density in every direction, not a discrete one, a simplex "
            "or a symmetric matrix. Build those inside simulate, or use one round."
        )


def _block(job: _Job, number: jax.Array) -> _Found:
    simulator, number = job.simulator, job.first + number
    key = jax.random.fold_in(jax.random.fold_in(job.key, job.round), number)
    draw_key, blur_key, key = jax.random.split(key, 3)
    positions = simulator.from_prior(draw_key)
    # In floats, since the count may be too large for JAX's integers.
    counted = jnp.arange(simulator.length) < job.count - number.astype(float) * simulator.length
    if job.proposal is not None:
        positions = job.proposal.draw(blur_key, positions)
        counted &= map_points(simulator.log_prior, positions) > -jnp.inf
    distances = simulator.distances(simulator.run(key, positions), job.scales)
    failed = counted & jnp.isnan(distances)
    return _Found(
        points_first(positions), jnp.where(counted & ~failed, distances, jnp.inf), failed.sum()
    )


def _closest(job: _Job, kept: int, tolerance: float | None, mesh: Mesh | None) -> _Found:
    """Memory holds one wave of blocks, and what has been kept."""
    length = job.simulator.length
    size = sum(x.size for x in jax.tree.leaves(job.simulator.draw.operations.result))
    most = max(2, _WAVE_NUMBERS // (size + length), device_count(mesh))
    waves, blocks = even_blocks(-(-job.count // length), most)
    found: list[_Found] = []
    for wave in range(waves):
        own_job = job._replace(count=float(job.count), first=wave * blocks)
        parts = map_blocks(_block, own_job, blocks, mesh)
        if tolerance is None:
            found = [_merge(parts, found, blocks, kept)]
            continue
        own = jax.tree.map(np.asarray, _merge(parts, [], blocks, None))
        distances = np.where(own.distances <= tolerance, own.distances, np.inf)
        # The first stays, as one that cannot be kept, so that there is never an empty array.
        rows = np.union1d(0, np.flatnonzero(distances < np.inf))
        positions, distances = jax.tree.map(itemgetter(rows), (own.positions, distances))
        found.append(_Found(positions, distances, own.failed))
    if len(found) == 1:
        return found[0]
    positions, distances = jax.tree.map(lambda *xs: np.concatenate(xs), *(own[:2] for own in found))
    return _Found(positions, distances, jnp.stack([own.failed for own in found]).sum())


@partial(jax.jit, static_argnums=(2, 3))
@array_settings()
def _merge(parts: list[_Found], before: list[_Found], blocks: int, kept: int | None) -> _Found:
    wave = join_blocks(parts, blocks)
    rows = [
        jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), wave[:2]),
        *(own[:2] for own in before),
    ]
    positions, distances = jax.tree.map(lambda *xs: jnp.concatenate(xs), *rows)
    failed = wave.failed.sum(dtype=float) + sum(own.failed for own in before)
    if kept is None:
        return _Found(positions, distances, failed)
    best = top_k(-distances, min(kept, len(distances)))[1]
    return _Found(jax.tree.map(lambda x: x[best], positions), distances[best], failed)


@partial(jax.jit, static_argnums=2)
@array_settings()
def _weigh(job: _Job, found: _Found, goes_on: bool) -> tuple[jax.Array, jax.Array, Blurred | None]:
    """The log-weights, the tolerance reached, and the next round's proposal."""
    positions, usable = points_last(found.positions), found.distances < jnp.inf
    log_weights = jnp.zeros(len(usable))
    if job.proposal is not None:
        log_weights = job.proposal.log_weights(
            positions, map_points(job.simulator.log_prior, positions)
        )
    log_weights = jnp.where(usable, log_weights, -jnp.inf)
    key = jax.random.fold_in(job.key, 2**30 + job.round)
    proposal = Blurred.around(key, positions, log_weights) if goes_on else None
    return log_weights, found.distances.max(where=usable, initial=0), proposal


@jax.jit
@array_settings()
def _finish(
    found: _Found,
    log_weights: jax.Array,
    tolerances: Any,
    scales: Array,
    count: Array,
    failed: Array,
) -> Draws:
    closest = jax.tree.map(lambda x: x[found.distances.argmin()], found.positions)
    report = Simulation(
        jnp.array(tolerances, float), scales, closest, count, failed, effective_size(log_weights)
    )
    values, stats, log_weights = jax.tree.map(
        lambda x: x[None],
        (found.positions, {"distance": found.distances}, jax.nn.log_softmax(log_weights)),
    )
    return Draws(values, stats, report, weighting=log_weights)
