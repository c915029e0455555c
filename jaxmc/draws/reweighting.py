"""Draws from one target, weighted toward another."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.compilation import array_settings
from jaxmc.derivatives import detached
from jaxmc.diagnostics import pareto, weighted
from jaxmc.diagnostics.columns import Array
from jaxmc.draws.chains import FEWEST_EFFECTIVE_DRAWS
from jaxmc.draws.cloud import Cloud, in_a_row
from jaxmc.draws.report import Report
from jaxmc.model.batch import map_points, points_last
from jaxmc.model.discrete import Discrete
from jaxmc.model.response import with_derivatives
from jaxmc.model.supports import Range, Support
from jaxmc.model.target import Target, as_target
from jaxmc.trees import PyTree, is_traced, pytree


@pytree
class Reweighted(Report):
    source: Report
    source_weights: Array | None
    ratios: Array  # Of the new weights to the old.
    pareto_k: Array
    effective_size: Array
    failed: Array

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return np.shape(self.pareto_k)

    def problems(self, values: PyTree, stats: PyTree) -> list[str]:
        found = self.source.problems(values, stats)
        limit = pareto.largest_safe_k(self.ratios.size)
        if self.failed:
            found.append(
                f"The new log-density is NaN at {self.failed:,} draws, which got no weight."
            )
        # k̂ has no scale, so it can be high where no weight stands out.
        if not self.pareto_k <= limit and not self.ratios.max() < 2:
            found.append(
                f"The new target is too far from the old for these draws (Pareto k "
                f"{self.pareto_k:.2f}, above {limit:.2f}). Sample from it instead."
            )
        elif self.effective_size < FEWEST_EFFECTIVE_DRAWS:
            found.append(
                f"The new weights leave only {self.effective_size:,.0f} effective draws, too few "
                "to trust. Sample from the new target instead."
            )
        return found

    def caption(self, num_chains: int, num_draws: int, stats: PyTree) -> str:
        count = self.count(num_chains, num_draws)
        return f"{count}, reweighted; Pareto k {np.max(self.pareto_k):.2f}."

    def count(self, num_chains: int, num_draws: int) -> str:
        return self.source.count(num_chains, num_draws)

    @array_settings()
    def mcse(self, cloud: Cloud) -> PyTree:
        """To first order the mean is a mean under the old weights, whose error the source knows."""

        def of_run(values: PyTree, means: PyTree, ratios: Array) -> PyTree:
            def influence(x: Array, mean: Array) -> jax.Array:
                own = jnp.expand_dims(ratios, range(2, x.ndim))
                return jnp.where(own > 0, own * (x - mean), 0)

            return jax.tree.map(influence, values, means)

        influences = cloud.each_run(of_run)(cloud.values, cloud.mean(), self.ratios)
        return self.source.mcse(Cloud(influences, self.source_weights, cloud.batch))

    def ess(self, cloud: Cloud, method: str) -> PyTree:
        return self.ess_from_errors(cloud, method)


def reweight(draws: Any, source: Target, target: Target) -> tuple[PyTree, jax.Array, Reweighted]:
    """The values, log-weights and report of `draws.reweight(target)`."""
    for own in (source, target):
        require_draws_of(own, draws)
    for (name, old), (_, new) in zip(source.space.supports, target.space.supports, strict=True):
        if not _covers(old, new):
            raise ValueError(
                f"The new support of {name} reaches where the old draws cannot be, so no weights "
                "can give its posterior. Sample from the new target instead."
            )
    return _reweight(draws, detached(source), target, is_traced(target))


def require_draws_of(target: Target, draws: Any) -> Any:
    """The draws of its parameters."""
    if not hasattr(draws, "cloud"):
        raise TypeError(f"draws must be mc.Draws, got a {type(draws).__name__}.")
    draws = draws.of_parameters()
    if (cloud := draws.cloud).batch:
        raise ValueError("These draws came out of vmap: take one run, or call this inside vmap.")
    wanted, got = (
        jax.tree.map(np.shape, x) for x in (as_target(target).space.shapes, cloud.shapes)
    )
    if wanted != got:
        raise ValueError(f"The target has parameters shaped {wanted}, but the draws have {got}.")
    return draws


def _covers(old: Support, new: Support) -> bool:
    if is_traced((old, new)):
        return True
    if isinstance(old, Discrete) or isinstance(new, Discrete):
        both = isinstance(old, Discrete) and isinstance(new, Discrete)
        return both and bool(old.contains(np.asarray(new.values)))  # type: ignore[attr-defined]
    if not isinstance(old, Range) or old.size != new.size:
        return type(old) is type(new)
    low, high = new.limits if isinstance(new, Range) else (-math.inf, math.inf)
    return bool(np.all(old.limits[0] <= low) and np.all(high <= old.limits[1]))


@partial(jax.jit, static_argnames="differentiable")
@array_settings()
def _reweight(
    draws: Any, source: Target, target: Target, differentiable: bool
) -> tuple[PyTree, jax.Array, Reweighted]:
    fixed, values, axes = detached(target), in_a_row(draws.values), draws.log_weights.shape

    def log_ratio(position: PyTree) -> jax.Array:
        change = fixed.log_density_change(source, position)
        return jnp.where(fixed.space.contains(position), change, -jnp.inf)

    old = jax.lax.optimization_barrier(draws.log_weights.ravel())
    change = jnp.where(old > -jnp.inf, map_points(log_ratio, points_last(values)), -jnp.inf)
    failed = ~(change < jnp.inf)
    log_weights, k, _ = pareto.smooth(old + jnp.where(failed, -jnp.inf, change))
    if differentiable:
        values, log_weights, _ = with_derivatives(target, values, log_weights)
    ratios = jnp.exp(jnp.where(old > -jnp.inf, log_weights - old, -jnp.inf)).reshape(axes)
    size = weighted.effective_size(log_weights)
    report = Reweighted(draws.report, draws.weighting, ratios, k, size, failed.sum())
    values, log_weights = jax.tree.map(
        lambda x: x.reshape(*axes, *x.shape[1:]), (values, log_weights)
    )
    return values, log_weights, report
