"""Values with their weights, and the estimates that need to know nothing more."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.compilation import array_settings, is_staged
from jaxmc.diagnostics import columns, weighted
from jaxmc.diagnostics.columns import Array, as_columns, map_columns
from jaxmc.model.batch import block_length, even_blocks, points_last
from jaxmc.trees import PyTree, is_traced


class Estimates(NamedTuple):
    mean: Array
    sd: Array
    error: Array  # Of the mean.


class Cloud(NamedTuple):
    values: PyTree  # With the axes `(*batch, chain, draw)` in front.
    log_weights: Array | None
    batch: tuple[int, ...] = ()

    @property
    def size(self) -> int:
        return int(np.prod(jax.tree.leaves(self.values)[0].shape[len(self.batch) :][:2]))

    def mean(self) -> PyTree:
        return self.summarize(columns.mean) if self.log_weights is None else self._weigh("mean")

    def sd(self) -> PyTree:
        return self.summarize(columns.sd) if self.log_weights is None else self._weigh("sd")

    def error(self) -> PyTree:
        """The standard error of the mean, if the draws are independent."""
        if self.log_weights is None:
            return self.summarize(lambda x: columns.sd(x) / self.size**0.5)
        return self._weigh("error")

    def effective_size(self) -> Array:
        """For each run, if the draws are independent."""
        if self.log_weights is None:
            return np.full(self.batch, float(self.size))
        return self.each_run(_effective_size)(self.log_weights)

    @array_settings()
    def quantile(self, q: Array) -> PyTree:
        def of_equals(x: Array) -> Array:
            return x.__array_namespace__().quantile(columns.pooled(x), q, axis=1).astype(x.dtype)

        def of_run(values: PyTree, log_weights: Array) -> PyTree:
            def statistic(x: Array) -> Array:
                held = x.__array_namespace__().asarray(log_weights).T.ravel()
                return weighted.quantile(columns.pooled(x), held, q)

            return Cloud(values, None).summarize(statistic, is_traced((q, log_weights)))

        if self.log_weights is None:
            return self.summarize(of_equals, is_traced(q))
        return self.each_run(of_run)(self.values, self.log_weights)

    def weighty_values(self) -> PyTree:
        """With the heaviest draw standing in for those of no weight, if derivatives may be taken.

        A function may be NaN there, and its derivative would stay NaN when multiplied by zero.
        """

        def of_run(values: PyTree, log_weights: jax.Array) -> PyTree:
            heaviest = jnp.unravel_index(log_weights.argmax(), log_weights.shape)
            keep = jax.vmap(jax.vmap(jnp.where, (0, 0, None)), (0, 0, None))
            return jax.tree.map(lambda x: keep(log_weights > -jnp.inf, x, x[heaviest]), values)

        if self.log_weights is None or not is_staged(self.log_weights):
            return self.values
        return self.each_run(of_run)(self.values, self.log_weights)

    def for_every_entry(self, of_runs: Array) -> PyTree:
        """One number for each run, repeated to the shape of a summary."""

        def repeat(leaf: Array) -> jax.Array:
            shape, xp = leaf.shape[len(self.batch) + 2 :], jnp if is_traced(of_runs) else np
            spread = xp.asarray(of_runs).reshape(self.batch + (1,) * len(shape))
            return jax.device_put(xp.broadcast_to(spread, self.batch + shape))

        return jax.tree.map(repeat, self.values)

    def each_run(self, function: Callable[..., Any]) -> Callable[..., Any]:
        for _ in self.batch:
            function = jax.vmap(function)
        return function

    def summarize(self, statistic: Callable[[Array], Array], traced: bool = False) -> PyTree:
        """A statistic of `(column, draw, chain)` arrays, which sees no weights."""
        batch = list(range(len(self.batch)))

        def of_leaf(leaf: Array) -> jax.Array:
            x = as_columns(leaf, len(batch))
            result = map_columns(statistic, jnp.asarray(x) if traced else x)
            extra = result.shape[:-1]
            result = result.reshape((*extra, *self.batch, *leaf.shape[len(batch) + 2 :]))
            xp = result.__array_namespace__()
            return jax.device_put(xp.moveaxis(result, [len(extra) + i for i in batch], batch))

        return jax.tree.map(of_leaf, self.values)

    def _weigh(self, what: str) -> PyTree:
        return self.each_run(partial(_estimate, what=what))(self.values, self.log_weights)


_effective_size = jax.jit(weighted.effective_size)


@partial(jax.jit, static_argnames="what")
@array_settings()
def _estimate(values: PyTree, log_weights: jax.Array, what: str) -> PyTree:
    """Of independent draws, with the error by the delta method (Owen 2013, section 9.2)."""
    count, (leaves, structure) = log_weights.size, jax.tree.flatten(values)
    leaves, log_weights = [jax.lax.collapse(x, 0, 2) for x in leaves], log_weights.ravel()
    blocks, length = even_blocks(count, block_length(16 * max(x.size // count + 1 for x in leaves)))

    def of_block(start: jax.Array) -> list[list[weighted.Moments]]:
        # The last block overlaps the one before, so as to be as long.
        at = jnp.minimum(start, count - length)
        own, *parts = (jax.lax.dynamic_slice_in_dim(x, at, length) for x in (log_weights, *leaves))
        own = jnp.where(at + jnp.arange(length) < start, -jnp.inf, own)
        return [[weighted.moments(x, power * own) for power in (1, 2)] for x in points_last(parts)]

    def of_leaf(plain: weighted.Moments, squared: weighted.Moments) -> jax.Array:
        share = jnp.exp(squared.log_total - 2 * plain.log_total)  # One over the effective size.
        error = jnp.hypot(squared.sd, squared.mean - plain.mean) * jnp.sqrt(share / (1 - share))
        return getattr(Estimates(plain.mean, plain.sd / jnp.sqrt(1 - share), error), what)

    groups = jax.lax.map(of_block, length * jnp.arange(blocks))
    return jax.tree.unflatten(structure, [of_leaf(*map(weighted.merge, own)) for own in groups])
