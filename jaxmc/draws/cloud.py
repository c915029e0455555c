"""Values with their weights, and the estimates that need to know nothing more."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.compilation import apart, array_settings, is_staged
from jaxmc.derivatives import detached, differentiated_as, is_float, moving_as
from jaxmc.diagnostics import columns, weighted
from jaxmc.diagnostics.apply import Statistic, diagnose
from jaxmc.diagnostics.columns import Array, as_columns, from_columns, map_columns
from jaxmc.diagnostics.scores import Scores
from jaxmc.model.batch import block_length, even_blocks, map_points, points_first, points_last
from jaxmc.model.jumps import guard_jumps
from jaxmc.model.program import Program, trace
from jaxmc.trees import PyTree, is_traced

_JUMPS = (
    "These draws move as the derivative is taken, and the function compares or rounds them, where "
    "autodiff would see no slope. Use a continuous one, such as jnp.maximum or a sigmoid."
)
_MAPPED_AT_ONCE = 2**24
_SEEN = 2048


class Estimates(NamedTuple):
    mean: Array
    sd: Array
    error: Array  # Of the mean.


class Cloud(NamedTuple):
    values: PyTree  # With the axes `(*batch, chain, draw)` in front.
    log_weights: Array | None
    batch: tuple[int, ...] = ()
    scores: Scores | None = None  # Only where there are no weights to carry a derivative.

    @property
    def size(self) -> int:
        return int(np.prod(jax.tree.leaves(self.values)[0].shape[len(self.batch) :][:2]))

    def mean(self) -> PyTree:
        if self.log_weights is not None:
            return self._weigh("mean")
        return self._scored(Cloud.mean) if self._is_scored else self.summarize(columns.mean)

    def sd(self) -> PyTree:
        if self.log_weights is not None:
            return self._weigh("sd")
        return self._scored(Cloud.sd) if self._is_scored else self.summarize(columns.sd)

    def error(self) -> PyTree:
        """The standard error of the mean, if the draws are independent."""
        if self._is_scored:
            return self._scored(Cloud.error)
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
            if not isinstance(x, np.ndarray):
                return jnp.quantile(columns.pooled(x), q, axis=1).astype(x.dtype)
            # NumPy sorts several times faster than it selects from unsorted values.
            return np.quantile(columns.in_order(x), q, axis=1, overwrite_input=True).astype(x.dtype)

        def of_run(values: PyTree, log_weights: Array) -> PyTree:
            def statistic(x: Array) -> Array:
                held = x.__array_namespace__().asarray(log_weights).T.ravel()
                return weighted.quantile(columns.pooled(x), held, q)

            return Cloud(values, None).summarize(statistic, is_traced((q, log_weights)))

        if self._is_scored:
            return self._scored(Cloud.quantile, q)
        if self.log_weights is None:
            return self.summarize(of_equals, is_traced(q))
        return self.each_run(of_run)(self.values, self.log_weights)

    def map(self, fn: Callable[[PyTree], PyTree]) -> PyTree:
        """The values of `fn(position)`, in bounded memory."""
        values, program = self._weighty_values(), trace(fn, self.shapes)
        results = jax.tree.leaves(program.operations.result)
        if self._is_scored or not all(map(is_float, results)):
            _, (values,) = guard_jumps(_JUMPS, program, values)
        if program.operations.largest_array * self.size <= _MAPPED_AT_ONCE:
            return self.each_run(partial(_map_at_once, program))(values)
        return self.each_run(partial(_map_in_blocks, program))(values)

    @property
    def shapes(self) -> PyTree:
        """The shape and dtype of each leaf of one position."""
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape[len(self.batch) + 2 :], jnp.result_type(x)),
            self.values,
        )

    def typical(self, count: int) -> PyTree:
        """So many positions of one run along a first axis, picked by weight from a few thousand."""
        arrays = detached((self.values, self.log_weights))
        xp: Any = np if all(map(columns.in_host_memory, jax.tree.leaves(arrays))) else jnp
        values, log_weights = jax.tree.map(xp.asarray, arrays)
        rng, length = np.random.default_rng(0), jax.tree.leaves(values)[0].shape[1]
        chain, draw = np.divmod(rng.integers(self.size, size=_SEEN), length)
        chosen = np.arange(count)
        if log_weights is not None:
            own = log_weights[chain, draw]
            below = xp.cumsum(xp.exp(own - xp.maximum(own.max(), -1e30)))
            chosen = (
                below[None, :-1] < xp.asarray(rng.random((count, 1)), below.dtype) * below[-1]
            ).sum(1)
        return jax.tree.map(
            lambda x: x[xp.asarray(chain)[chosen], xp.asarray(draw)[chosen]], values
        )

    def _weighty_values(self) -> PyTree:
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

        def of_leaf(leaf: Array) -> jax.Array:
            x = as_columns(leaf, len(self.batch))
            result = map_columns(statistic, jnp.asarray(x) if traced else x)
            return jax.device_put(from_columns(result, leaf.shape, len(self.batch)))

        return jax.tree.map(of_leaf, self.values)

    def diagnose(self, statistic: Statistic) -> PyTree:
        return diagnose(statistic, self.values, len(self.batch), self.scores)

    @property
    def _is_scored(self) -> bool:
        return is_traced(self.scores)

    def _scored(self, estimate: Callable[..., PyTree], *options: Array) -> PyTree:
        """The estimate with equal weights, and its derivative with the scores as log-weights."""
        batch = self.batch

        def plain(values: PyTree, scores: Scores, *options: Array) -> PyTree:
            return estimate(Cloud(values, None, batch), *options)

        def weighed(values: PyTree, scores: Scores, *options: Array) -> PyTree:
            moving = estimate(Cloud(values, scores.of_draws, batch), *options)
            return moving_as(plain(detached(values), scores, *detached(options)), moving)

        return differentiated_as(plain, weighed)(self.values, self.scores, *options)

    def _weigh(self, what: str) -> PyTree:
        return self.each_run(partial(_estimate, what=what))(self.values, self.log_weights)


@jax.jit
def _map_at_once(program: Program, values: PyTree) -> PyTree:
    return jax.vmap(jax.vmap(program))(values)


@jax.jit
def _map_in_blocks(program: Program, values: PyTree) -> PyTree:
    axes = jax.tree.leaves(values)[0].shape[:2]
    results = points_first(map_points(program, points_last(in_a_row(values))))
    return jax.tree.map(lambda x: x.reshape(*axes, *x.shape[1:]), results)


def in_a_row(values: PyTree) -> PyTree:
    """With one axis in place of `(chain, draw)`."""
    return jax.tree.map(lambda x: x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]), values)


def draws_first(tree: PyTree) -> PyTree:
    """From a record's `(*shape, draw, chain)` to the user's `(chain, draw, *shape)`."""
    return jax.tree.map(lambda x: x.transpose(-1, -2, *range(x.ndim - 2)), tree)


def draws_last(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x.transpose(*range(2, x.ndim), 1, 0), tree)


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
        own, *parts = apart(lambda *xs: xs, own, *points_last(parts))
        return [[weighted.moments(x, power * own) for power in (1, 2)] for x in parts]

    def of_leaf(plain: weighted.Moments, squared: weighted.Moments) -> jax.Array:
        share = jnp.exp(squared.log_total - 2 * plain.log_total)  # One over the effective size.
        error = jnp.hypot(squared.sd, squared.mean - plain.mean) * jnp.sqrt(share / (1 - share))
        return getattr(Estimates(plain.mean, plain.sd / jnp.sqrt(1 - share), error), what)

    groups = jax.lax.map(of_block, length * jnp.arange(blocks))
    return jax.tree.unflatten(structure, [of_leaf(*map(weighted.merge, own)) for own in groups])
