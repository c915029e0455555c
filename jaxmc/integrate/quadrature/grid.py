"""From a target to a checked grid."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxmc.approximate.modes import find_modes
from jaxmc.compilation import apart, array_settings
from jaxmc.derivatives import detached
from jaxmc.diagnostics.weighted import normalize
from jaxmc.draws.draws import Draws
from jaxmc.draws.resampling import systematic
from jaxmc.failure import one_of
from jaxmc.integrate.blocks import join_blocks, map_blocks, sharing
from jaxmc.integrate.deliver import deliver
from jaxmc.integrate.quadrature.accuracy import assess
from jaxmc.integrate.quadrature.axes import Axis, Stretched, position_of
from jaxmc.integrate.quadrature.layout import Layout, axes_of, default_count, lay_out
from jaxmc.integrate.quadrature.report import Quadrature
from jaxmc.integrate.quadrature.rules import RULES, Midpoint, Rule
from jaxmc.integrate.quadrature.search import search
from jaxmc.integrate.quadrature.sweep import Cells, Grid, sum_box
from jaxmc.model.discrete import Discrete
from jaxmc.model.target import Target, as_target
from jaxmc.precision import widening
from jaxmc.randomness import fast_key
from jaxmc.trees import PyTree, is_traced

_MOST_HELD = 2**22
_SAMPLED_CELLS = 2**17
_GOOD_AGREEMENT = 2e-3
_REFINEMENT = 12  # Times the points.
_REFINEMENT_WORK = 10**9


@widening
def grid(
    target: Target,
    bounds: PyTree = None,
    points: Any = None,
    rule: str = "midpoint",
    *,
    mesh: Mesh | None = None,
) -> Draws:
    """The posterior on a product grid, as weighted draws, with the log evidence.

    Args:
        bounds: `(low, high)` for each parameter, on the user's scale. Those that are left out are
            found. A discrete parameter is summed over all its values.
        points: How many on each continuous axis: one number, or one for each parameter. By
            default they are raised until a coarser grid agrees, or that would take many seconds.
        rule: "midpoint", "trapezoid", "simpson" or "gauss-legendre".
        mesh: As for `mc.sample`.

    >>> import jaxmc as mc
    >>> draws = mc.grid(mc.Target(lambda p: -2 * p["x"], {"x": mc.positive()}))
    >>> round(float(draws.mean()["x"]), 4), round(float(draws.log_evidence), 4)
    (0.5, -0.6931)
    """
    name = rule.lower().replace("_", "-") if isinstance(rule, str) else rule
    layout = lay_out(as_target(target), bounds, points, RULES[one_of("rule", name, RULES)])
    modes = find_modes(detached(target)) if layout.is_open(target.space) else None
    while True:
        found = None
        if modes is not None:
            most = default_count(target) if points is not None else math.inf
            found = _search(
                *detached((target, layout.bounds)), modes, _trial_rules(target, layout, most)
            )
        size = math.prod(layout.counts(target.space))
        devices, is_shared = sharing(mesh, target, size, layout.bounds)
        integrate = _integrate if is_shared else _integrate_at_once
        draws = integrate(devices, target, layout.bounds, found, layout.rules, is_traced(target))
        if points is not None or not (finer := _finer(target, layout, draws)):
            return deliver(draws, target)
        layout = finer


def _trial_rules(target: Target, layout: Layout, most: float) -> tuple[Rule, ...]:
    pairs = zip(target.space.supports, layout.rules, strict=True)
    return tuple(
        rule if isinstance(s, Discrete) else Midpoint(int(max(min(rule.count, most), 16)))
        for (_, s), rule in pairs
    )


def _finer(target: Target, layout: Layout, draws: Any) -> Layout | None:
    """If more points are needed, can be afforded, and the host can tell."""
    accuracy = detached(draws.report.accuracy)
    supports = [support for _, support in target.space.supports]
    continuous = sum(s.size for s in supports if not isinstance(s, Discrete))
    if is_traced(accuracy) or not continuous:
        return None
    accuracy = jax.tree.map(np.asarray, accuracy)
    work = _REFINEMENT * draws.report.grid.size * target.cost
    if accuracy.is_resolved(_GOOD_AGREEMENT) or work > _REFINEMENT_WORK:
        return None
    factor = _REFINEMENT ** (1 / continuous)
    rules = [
        rule if isinstance(s, Discrete) else rule.of_at_least(round(rule.count * factor))
        for s, rule in zip(supports, layout.rules, strict=True)
    ]
    return layout._replace(rules=tuple(rules))


@partial(jax.jit, static_argnums=3)
@array_settings()
def _search(target: Target, bounds: list[Any], modes: Any, rules: tuple[Rule, ...]) -> list[Axis]:
    return search(Grid(target, axes_of(target.space, bounds, rules)), modes)


def _integrate(mesh: Mesh | None, *plan: Any) -> Draws:
    fine = _place(*plan)
    coarse = replace(fine.coarser(), differentiable=False)
    parts = map_blocks(_sweep_box, fine, fine.num_boxes, mesh)
    return _finish(fine, parts, map_blocks(sum_box, coarse, coarse.num_boxes, mesh))


_integrate_at_once = jax.jit(_integrate, static_argnums=(0, 4, 5))


@partial(jax.jit, static_argnums=(3, 4))
@array_settings()
def _place(
    target: Target, bounds: list[Any], found: Any, rules: tuple[Rule, ...], differentiable: bool
) -> Grid:
    axes = [
        replace(found[i], support=axis.support, rule=axis.rule)
        if isinstance(axis, Stretched)
        else axis
        for i, axis in enumerate(axes_of(target.space, bounds, rules))
    ]
    return Grid(target, axes, differentiable)


def _sweep_box(grid: Grid, number: jax.Array) -> tuple[PyTree, jax.Array | None]:
    cells = grid.cells_of_box(number)
    return grid.sums_of_box(cells), cells.log_mass if grid.size <= _MOST_HELD else None


@jax.jit
@array_settings()
def _finish(fine: Grid, parts: list[PyTree], coarse_parts: list[PyTree]) -> Draws:
    (boxes, void), log_mass = join_blocks(parts, fine.num_boxes)
    sums, coarse = fine.join([(boxes, void)]), fine.coarser()
    accuracy = assess(fine, sums, coarse, coarse.join(coarse_parts))
    if log_mass is not None:
        sampled, entries = None, _all_entries(fine)
        log_weights = _unboxed(fine, log_mass) - sums.log_total
    else:
        sampled, (entries, log_weights, _) = _sample_cells(fine, boxes.log_total)
    values = jax.vmap(partial(position_of, fine.target.space))(entries)[0]
    values, log_weights = jax.tree.map(lambda x: x[None], (values, log_weights))
    error = jax.lax.stop_gradient(accuracy.evidence_error)
    report = Quadrature(
        replace(fine, differentiable=False), sums.marginals, accuracy, error, sampled
    )
    return Draws(values, report=report, weighting=log_weights)


def _all_entries(grid: Grid) -> list[jax.Array]:
    sides = [apart(axis.points, jnp.arange(axis.count))[0] for axis in grid.axes]
    return [x.ravel() for x in jnp.meshgrid(*sides, indexing="ij")]


def _unboxed(grid: Grid, of_boxes: jax.Array) -> jax.Array:
    """From `(box, cell)` to one row, with the last axis running fastest."""
    order = np.arange(2 * len(grid.axes)).reshape(2, -1).T.ravel()
    padded = of_boxes.reshape(grid.cuts + grid.box).transpose(order)
    return padded.reshape(np.multiply(grid.cuts, grid.box))[tuple(map(slice, grid.counts))].ravel()


def _sample_cells(grid: Grid, box_log_mass: jax.Array) -> tuple[list[jax.Array], Cells]:
    """Boxes in proportion to their mass, any cell of each, and weights that correct for that."""
    box_key, cell_key = jax.random.split(fast_key(jax.random.key(0)))
    box_log_mass = jax.lax.stop_gradient(box_log_mass)
    chosen = systematic(box_key, box_log_mass, _SAMPLED_CELLS)
    sides = np.array(grid.box)[:, None]
    corners = jnp.stack(jnp.unravel_index(jnp.arange(len(box_log_mass)), grid.cuts)) * sides
    offsets = (jax.random.uniform(cell_key, (len(sides), _SAMPLED_CELLS)) * sides).astype(int)
    indices = corners[:, chosen] + offsets
    cells = grid.cells(list(indices))
    log_ratio = cells.log_mass - box_log_mass[chosen]
    inside = jnp.minimum(indices, np.array(grid.counts)[:, None] - 1)
    return list(inside), cells._replace(log_mass=log_ratio - normalize(log_ratio)[1])
