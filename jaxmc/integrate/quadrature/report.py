"""Summaries of a grid, which cover every point even where `values` holds only a sample."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.compilation import array_settings
from jaxmc.diagnostics import weighted
from jaxmc.diagnostics.columns import Array
from jaxmc.draws.cloud import Cloud, Estimates
from jaxmc.draws.density import Density, estimate_density, stack_entries
from jaxmc.draws.joint import Joint
from jaxmc.draws.report import Report
from jaxmc.integrate.quadrature.accuracy import Accuracy
from jaxmc.integrate.quadrature.axes import Listed, by_parameter
from jaxmc.integrate.quadrature.sweep import Grid
from jaxmc.model.batch import points_first
from jaxmc.model.program import Program, trace
from jaxmc.randomness import fast_key, open_uniform
from jaxmc.trees import Key, PyTree, is_traced, pytree

_FEWEST_SCATTERED = 2**16


class Stored(NamedTuple):
    """What a file holds in place of the target and the maps."""

    estimates: Estimates
    scattered: PyTree  # If there were maps, their values at points spread within the cells.


@pytree
class Quadrature(Report):
    grid: Grid
    marginals: list[Array]
    accuracy: Accuracy
    log_evidence_error: Array
    sampled: list[Array] | None  # The index along each axis of the cells held, unless all are.
    maps: tuple[Program, ...] = ()
    stored: Stored | None = None

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return np.shape(self.log_evidence_error)

    @property
    def is_sample(self) -> bool:
        return False

    def problems(self, values: PyTree, stats: PyTree) -> list[str]:
        if failure := self.failure():
            return [failure]
        return list(self.accuracy.problems(self.grid))

    def failure(self) -> str | None:
        if np.isfinite(self.accuracy.log_evidence):
            return None
        return (
            f"The density is zero or NaN at all {self.grid.size:,} points of the grid. Check the "
            "supports, the data and the bounds; a narrow region may need more points."
        )

    def caption(self, num_chains: int, num_draws: int, stats: PyTree) -> str:
        held = "" if self.sampled is None else f", of which values holds a sample of {num_draws:,}"
        return f"A grid of {' x '.join(f'{count:,}' for count in self.grid.counts)} points{held}."

    def count(self, num_chains: int, num_draws: int) -> str:
        return f"{self.grid.size:,} grid points"

    def evidence(self) -> tuple[Array, Array]:
        return self.accuracy.log_evidence, self.log_evidence_error

    def mean(self, cloud: Cloud) -> PyTree:
        return self._estimate(cloud, "mean")

    def sd(self, cloud: Cloud) -> PyTree:
        return self._estimate(cloud, "sd")

    def mcse(self, cloud: Cloud) -> PyTree:
        return self._estimate(cloud, "error")

    def ess(self, cloud: Cloud, method: str) -> PyTree:
        raise ValueError("A grid has no effective sample size; mcse() gives its error.")

    def diagnostics(self, cloud: Cloud, sd: PyTree) -> dict[str, PyTree]:
        return {"error": self.mcse(cloud)}

    def worth(self, cloud: Cloud) -> Array:
        return jnp.minimum(
            super().worth(cloud), jnp.inf if self.sampled is None else cloud.effective_size()
        )

    def quantile(self, cloud: Cloud, q: Array) -> PyTree:
        def of_run(report: Quadrature, log_weights: Array) -> PyTree:
            if report._is_mapped:
                return report._scattered(log_weights).quantile(q)
            others = None if report._is_entrywise else report._scattered(log_weights).quantile(q)
            return _quantiles(report, q, others)

        return cloud.each_run(of_run)(self, cloud.log_weights)

    def density(self, cloud: Cloud, pick: Callable[[PyTree], Array], points: int) -> Density:
        which = np.array(-1) if self._is_mapped else np.asarray(pick(self._axis_numbers()))
        axes = [self.grid.axes[i] for i in which.ravel() if i >= 0]
        if not axes:
            scattered = self._scattered(cloud.log_weights)
            entries = scattered._replace(values=pick(scattered.values))
            ess = entries.for_every_entry(entries.effective_size())
            return estimate_density(entries, ess, points)
        masses = [self.marginals[i] for i in which.ravel()]
        return stack_entries(list(map(_marginal_density, axes, masses)), which.shape)

    def joint_density(self, cloud: Cloud, picks: list[Callable[[PyTree], Array]]) -> Joint:
        is_table = self.sampled is None and not self._is_mapped
        which = [int(pick(self._axis_numbers())) if is_table else -1 for pick in picks]
        if min(which) < 0:
            return super().joint_density(self._scattered(cloud.log_weights), picks)
        mass = np.exp(np.asarray(cloud.log_weights, float)).reshape(self.grid.counts)
        mass = np.einsum(mass, range(mass.ndim), which)
        (x, wide), (y, high) = (map(np.asarray, _cells(self.grid.axes[i])) for i in which)
        return Joint(x, y, mass / np.outer(wide, high), mass)

    def mapped(self, cloud: Cloud, fn: Callable[[PyTree], PyTree]) -> Self:
        program = trace(fn, cloud.shapes)
        program = jax.tree.map(lambda x: jnp.broadcast_to(x, cloud.batch + x.shape), program)
        return replace(self, maps=(*self.maps, program))

    def storable(self, cloud: Cloud) -> Self:
        estimates = Estimates(*(self._estimate(cloud, what) for what in Estimates._fields))
        scatter = cloud.each_run(_scatter)
        scattered = scatter(self, cloud.log_weights)[0] if self._is_mapped else None
        return replace(self, maps=(), stored=Stored(estimates, scattered))

    def take(self, cloud: Cloud, key: Key, indices: jax.Array) -> PyTree:
        if self.stored is not None and self.stored.scattered is not None:
            held = self.grid.size if self.sampled is None else len(self.sampled[0])
            laps, places = jnp.divmod(jnp.arange(len(indices)), held)
            indices += (laps + places) % _copies(held) * held
            rows = jax.tree.map(lambda x: jnp.asarray(x)[0, indices], self.stored.scattered)
            return jax.vmap(self.apply_maps)(rows)
        if self.sampled is None:
            cells = list(jnp.unravel_index(indices, self.grid.counts))
        else:
            cells = [own[indices] for own in self.sampled]
        shares = open_uniform(key, (len(cells), len(indices)))
        jobs = zip(self.grid.axes, cells, shares, strict=True)
        entries = [axis.at(axis.within(index, share))[0] for axis, index, share in jobs]
        return points_first(self.grid.positions(entries, self.apply_maps))

    def apply_maps(self, position: PyTree) -> PyTree:
        for program in self.maps:
            position = program(position)
        return position

    @property
    def _is_mapped(self) -> bool:
        return bool(self.maps) or (self.stored is not None and self.stored.scattered is not None)

    @property
    def _is_entrywise(self) -> bool:
        return all(support.is_entrywise for _, support in self.grid.target.space.supports)

    def _estimate(self, cloud: Cloud, what: str) -> PyTree:
        if self.stored is not None and not self.maps:
            return getattr(self.stored.estimates, what)
        of_run = partial(_estimate, what=what, differentiable=is_traced((self.maps, cloud)))
        return cloud.each_run(of_run)(self, cloud.values, cloud.log_weights)

    def _scattered(self, log_weights: Array) -> Cloud:
        return Cloud(*_scatter(self, log_weights))

    def _axis_numbers(self) -> PyTree:
        """For each entry of a position its axis, or -1 if it has none to itself."""
        space = self.grid.target.space
        leaves = [
            np.reshape(own, s.shape) if s.is_entrywise else np.full(s.shape, -1)
            for s, own in by_parameter(space, list(range(space.size)))
        ]
        return jax.tree.unflatten(jax.tree.structure(space.shapes), leaves)


@partial(jax.jit, static_argnames=("what", "differentiable"))
@array_settings()
def _estimate(
    report: Quadrature, values: PyTree, log_weights: Array, what: str, differentiable: bool
) -> PyTree:
    grid = replace(report.grid, differentiable=differentiable)
    accuracy, (leaves, structure) = report.accuracy, jax.tree.flatten(values)
    if report._is_entrywise and not report.maps:
        margins = accuracy.margins
        numbers = [own.astype(int) for own in jax.tree.leaves(report._axis_numbers())]
        found = [(margins.mean[i], margins.sd[i], margins.shift[i]) for i in numbers]
    else:
        has_target = report.stored is None
        if report.sampled is None or not has_target:
            fine = [weighted.moments(jnp.moveaxis(x[0], 0, -1), log_weights[0]) for x in leaves]
        else:
            fine = grid.moments(report.apply_maps)
        coarse = (
            grid.coarser().moments(report.apply_maps) if what == "error" and has_target else fine
        )
        shifts = [abs(b.mean - a.mean) for a, b in zip(fine, coarse, strict=True)]
        if report.sampled is not None and not has_target:
            shifts = [a.sd / weighted.effective_size(log_weights) ** 0.5 for a in fine]
        is_event = report.sampled is None and any(x.dtype == bool for x in leaves)
        if what == "error" and (is_event or not has_target):
            # Two grids can place the border of an event equally badly.
            scattered = jax.tree.leaves(report._scattered(log_weights).mean())
            shifts = [s + abs(x - a.mean) for s, x, a in zip(shifts, scattered, fine, strict=True)]
        found = [(a.mean, a.sd, shift) for a, shift in zip(fine, shifts, strict=True)]

    def error(mean: Array, sd: Array, shift: Array) -> Array:
        rounding = jnp.finfo(mean.dtype).eps * abs(mean) + accuracy.rounding * sd
        return abs(shift) + accuracy.cut_shift * sd + rounding

    leaves = [getattr(Estimates(*own[:2], error(*own)), what) for own in found]
    return jax.tree.unflatten(structure, leaves)


@jax.jit
@array_settings()
def _quantiles(report: Quadrature, q: Array, others: PyTree) -> PyTree:
    jobs = zip(report.grid.axes, report.marginals, strict=True)
    rows = jnp.stack([axis.quantile(mass, q) for axis, mass in jobs], -1)

    def of_leaf(numbers: np.ndarray, other: Any) -> jax.Array:
        return other if (numbers < 0).any() else rows[..., numbers.astype(int)]

    numbers = report._axis_numbers()
    return jax.tree.map(of_leaf, numbers, numbers if others is None else others)


@jax.jit
@array_settings()
def _scatter(report: Quadrature, log_weights: Array) -> tuple[PyTree, jax.Array]:
    """Weighted points spread within the cells, for what has no axis to interpolate along."""
    copies = _copies(log_weights.size)
    indices = jnp.tile(jnp.arange(log_weights.size), copies)
    values = report.take(Cloud(None, None), fast_key(jax.random.key(0)), indices)
    return jax.tree.map(lambda x: x[None], values), log_weights[:, indices] - jnp.log(copies)


def _copies(cells: int) -> int:
    return -(-_FEWEST_SCATTERED // cells)


@jax.jit
@array_settings()
def _cells(axis: Any) -> tuple[jax.Array, jax.Array]:
    """Their values and widths."""
    values, log_weights = axis.points(jnp.arange(axis.count))
    return values, jnp.ones(axis.count) if isinstance(axis, Listed) else jnp.exp(log_weights)


@jax.jit
@array_settings()
def _marginal_density(axis: Any, mass: jax.Array) -> tuple[jax.Array, jax.Array]:
    values, widths = _cells(axis)
    density = mass / widths
    rising = values[0] <= values[-1]
    return jnp.where(rising, values, values[::-1]), jnp.where(rising, density, density[::-1])
