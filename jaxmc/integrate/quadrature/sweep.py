"""One pass over every point of a grid, a box at a time."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxmc.compilation import apart
from jaxmc.diagnostics import weighted
from jaxmc.integrate.blocks import join_blocks, map_blocks
from jaxmc.integrate.quadrature.axes import Axis, position_of
from jaxmc.model.batch import block_length, map_points, tangents_where_weighty
from jaxmc.model.target import Target
from jaxmc.trees import PyTree, pytree, static

_SMALLEST_BOX = 2**11
_MOST_BOXES = 2**17


class Cells(NamedTuple):
    """Flat arrays, with one entry for each cell."""

    entries: list[jax.Array]  # The value on each axis.
    log_mass: jax.Array
    failed: jax.Array  # The density was NaN or +inf, and counts as zero.


class Sums(NamedTuple):
    log_total: jax.Array
    marginals: list[jax.Array]  # The share of each point of each axis.
    beside_failure: jax.Array  # The share of cells next to one that failed.


@pytree
class Grid:
    target: Target
    axes: list[Axis]
    differentiable: bool = static(default=False)

    @property
    def counts(self) -> tuple[int, ...]:
        return tuple(axis.count for axis in self.axes)

    @property
    def size(self) -> int:
        return math.prod(self.counts)

    @property
    def box(self) -> tuple[int, ...]:
        """Close to a cube, so that a box's marginals are few beside its cells."""
        most = max(block_length(self.target.largest_array), _SMALLEST_BOX, self.size // _MOST_BOXES)
        cuts = [1] * len(self.axes)
        while math.prod(box := _ceil(self.counts, cuts)) > most:
            longest = box.index(max(box))
            cuts[longest] += max(cuts[longest] // 16, 1)
        return box

    @property
    def cuts(self) -> tuple[int, ...]:
        return _ceil(self.counts, self.box)

    @property
    def num_boxes(self) -> int:
        return math.prod(self.cuts)

    def coarser(self) -> "Grid":
        axes = [a.with_rule(a.rule.coarser()) if a.count > 3 else a for a in self.axes]
        return Grid(self.target, axes, self.differentiable)

    def positions(self, entries: list[jax.Array], fn: Callable[[PyTree], PyTree]) -> PyTree:
        """`fn` of each position, along the last axis."""
        return map_points(lambda own: fn(position_of(self.target.space, own)[0]), entries)

    def cells(self, indices: Sequence[jax.Array]) -> Cells:
        """The `indices` along the axes broadcast against each other."""
        points = [apart(axis.points, index) for axis, index in zip(self.axes, indices, strict=True)]
        entries = [x.ravel() for x in jnp.broadcast_arrays(*(value for value, _ in points))]
        log_weights = jnp.ravel(sum(log_weight for _, log_weight in points))
        target, fixed = jax.lax.stop_gradient((self.target, entries))
        log_density = map_points(partial(_log_density, target), fixed)
        failed = ~(log_density < jnp.inf)
        log_mass = jnp.where(failed, -jnp.inf, log_density) + log_weights
        if self.differentiable:
            log_mass += tangents_where_weighty(
                partial(_log_density, self.target), entries, log_mass
            )
        return Cells(entries, log_mass, failed & (log_weights > -jnp.inf))

    def cells_of_box(self, number: jax.Array) -> Cells:
        corner = jnp.unravel_index(number, self.cuts)
        sides = [i * side + jnp.arange(side) for i, side in zip(corner, self.box, strict=True)]
        return self.cells(jnp.meshgrid(*sides, indexing="ij", sparse=True))

    def sums(self) -> Sums:
        return self.join(map_blocks(sum_box, self, self.num_boxes))

    def sums_of_box(self, cells: Cells) -> tuple[Sums, jax.Array]:
        """And whether it has failures and no mass."""
        shares, log_total = weighted.normalize(cells.log_mass)
        shares, failed = shares.reshape(self.box), cells.failed.reshape(self.box)
        beside, void = jax.lax.cond(
            failed.any(),
            lambda: (_beside(failed, shares), log_total == -jnp.inf),
            lambda: (jnp.zeros(()), jnp.array(False)),
        )
        return Sums(log_total, _marginals(shares), beside), void

    def join(self, parts: list[tuple[Sums, jax.Array]]) -> Sums:
        boxes, void = join_blocks(parts, self.num_boxes)
        shares, log_total = weighted.normalize(boxes.log_total)
        marginals = []
        for i, (count, marginal) in enumerate(zip(self.counts, boxes.marginals, strict=True)):
            parts = (shares[:, None] * marginal).reshape(*self.cuts, -1)
            others = tuple(j for j in range(len(self.cuts)) if j != i)
            marginals.append(parts.sum(others).ravel()[:count])
        beside = (shares * boxes.beside_failure).sum()
        if len(void) > 1:  # Failure may begin just where a box does.
            beside += _beside(void.reshape(self.cuts), shares.reshape(self.cuts)) / max(self.box)
        return Sums(log_total, marginals, beside)

    def moments(self, fn: Callable[[PyTree], PyTree]) -> list[weighted.Moments]:
        """Of each leaf of `fn(position)`."""

        @jax.checkpoint
        def of_box(number: jax.Array) -> list[weighted.Moments]:
            cells = self.cells_of_box(number)
            results = jax.lax.stop_gradient(self.positions(cells.entries, fn))
            if self.differentiable:
                moves = tangents_where_weighty(
                    lambda own: fn(position_of(self.target.space, own)[0]),
                    cells.entries,
                    cells.log_mass,
                )
                results = jax.tree.map(jnp.add, results, moves)
            return [weighted.moments(x, cells.log_mass) for x in jax.tree.leaves(results)]

        return [weighted.merge(boxes) for boxes in jax.lax.map(of_box, jnp.arange(self.num_boxes))]


def sum_box(grid: Grid, number: jax.Array) -> tuple[Sums, jax.Array]:
    return grid.sums_of_box(grid.cells_of_box(number))


def _log_density(target: Target, entries: list[jax.Array]) -> jax.Array:
    position, log_jacobian = position_of(target.space, entries)
    return target.log_density(position) + log_jacobian


def _marginals(shares: jax.Array) -> list[jax.Array]:
    """By products with ones, which XLA vectorizes along any axis."""
    if shares.ndim == 1:
        return [shares]
    rows = shares.reshape(len(shares), -1)
    rest = (jnp.ones(len(rows)) @ rows).reshape(shares.shape[1:])
    return [rows @ jnp.ones(rows.shape[1]), *_marginals(rest)]


def _beside(failed: jax.Array, shares: jax.Array) -> jax.Array:
    total = jnp.zeros(())
    for axis in range(failed.ndim):
        bad, own = (jnp.moveaxis(x, axis, 0) for x in (failed, shares))
        total += (own[1:] * bad[:-1] + own[:-1] * bad[1:]).sum()
    return total


def _ceil(counts: tuple[int, ...], divisors: list[int] | tuple[int, ...]) -> tuple[int, ...]:
    return tuple(-(-count // divisor) for count, divisor in zip(counts, divisors, strict=True))
