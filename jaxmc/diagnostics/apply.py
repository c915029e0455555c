"""Apply a statistic of columns to every entry of a pytree of draws, wherever the draws are.

On a CPU the values come from NumPy even under `jit`, through a callback: it sorts eight times as
fast as XLA, and can stop summing lags early. Derivatives and accelerators take the same code
through JAX.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.compilation import array_settings, on_cpu, through_numpy
from jaxmc.derivatives import detached, differentiated_as, is_moving, moving_as, without_derivative
from jaxmc.diagnostics.columns import (
    Array,
    as_columns,
    from_columns,
    in_host_memory,
    map_columns,
    pooled,
)
from jaxmc.diagnostics.estimators import SORT_FREE
from jaxmc.diagnostics.mixing import FEWEST_DRAWS
from jaxmc.diagnostics.scores import NO_PATHS, Scores
from jaxmc.trees import PyTree, is_traced, select

# JAX takes this share of the columns at a time, or this many numbers if that is more.
_GROUPS = 16
_SMALLEST_GROUP = 2**22
_CHEAPER_THAN_A_CALLBACK = 2**16


class Statistic(NamedTuple):
    """`function(columns, *options)` maps `(column, draw, chain)` to `(*axes, column)`."""

    function: Callable[..., Array]
    options: tuple[Any, ...] = ()
    axes: tuple[int, ...] = ()
    fewest_draws: int = FEWEST_DRAWS

    def of(self, columns: Array) -> Array:
        """NaN for too few draws, and for a column with any that is not finite."""
        xp = columns.__array_namespace__()
        if columns.shape[1] < self.fewest_draws or not columns.size:
            return xp.full((*self.axes, len(columns)), math.nan, columns.dtype)
        result = self.function(columns, *self.options).astype(columns.dtype)
        if self.function in SORT_FREE:  # Arithmetic spreads NaN by itself.
            return result
        return xp.where(xp.isfinite(pooled(columns)).all(1), result, math.nan)


def diagnose(
    statistic: Statistic, values: PyTree, batch_axes: int = 0, scores: Scores | None = None
) -> PyTree:
    """Leaves of `(*batch, chain, draw, *shape)` give `(*batch, *axes, *shape)`."""
    if scores is not None and scores.early is None:
        return without_derivative(diagnose(statistic, values, batch_axes), scores, NO_PATHS)

    def of_leaf(x: Array) -> jax.Array:
        if in_host_memory(x) and not is_traced(scores):
            return jax.device_put(_in_numpy(statistic, x, batch_axes))
        of_run = partial(_in_jax, statistic, on_cpu())
        for _ in range(batch_axes):
            of_run = jax.vmap(of_run)
        return of_run(x, scores if is_traced(scores) else None)

    return jax.tree.map(of_leaf, values)


def _in_numpy(statistic: Statistic, x: Array, batch_axes: int) -> np.ndarray:
    result = map_columns(statistic.of, as_columns(x, batch_axes))
    return from_columns(result, x.shape, batch_axes)


@partial(jax.jit, static_argnums=(0, 1))
@array_settings()
def _in_jax(statistic: Statistic, calls_numpy: bool, x: Array, scores: Scores | None) -> jax.Array:
    x = x if x.dtype in (np.float32, np.float64) else x.astype(float)
    like = jax.ShapeDtypeStruct((*statistic.axes, *x.shape[2:]), x.dtype)

    axes_of_one_run = x.ndim

    def callback(runs: Array) -> np.ndarray:
        return _in_numpy(statistic, runs, runs.ndim - axes_of_one_run)

    def plain(x: jax.Array, scores: Scores | None) -> jax.Array:
        if calls_numpy and (
            x.size > _CHEAPER_THAN_A_CALLBACK or statistic.function not in SORT_FREE
        ):
            return through_numpy(callback, like, x)
        return _by_groups(lambda column, _: statistic.of(column), x, None)

    def smooth(x: jax.Array, scores: Scores | None) -> jax.Array:
        value = plain(detached(x), None)
        if x.shape[1] < statistic.fewest_draws:
            return value
        steps = jax.tree.map(jnp.transpose, scores) if is_moving(scores) else None

        def of_column(column: jax.Array, defined: jax.Array) -> jax.Array:
            # An undefined column's NaN must not reach the derivatives of the others.
            own = select(defined, (column, steps), detached((column, steps)))
            named = {} if steps is None else {"scores": own[1]}
            return statistic.function(own[0], *statistic.options, **named)

        defined = jnp.isfinite(value).reshape(math.prod(statistic.axes), -1).all(0)
        return moving_as(value, _by_groups(of_column, x, defined))

    return differentiated_as(plain, smooth)(x, scores)


def _by_groups(of_column: Callable[[Array, Array], Array], x: jax.Array, flags: Array) -> jax.Array:
    columns = as_columns(x)
    count = max(len(columns) // _GROUPS, _SMALLEST_GROUP // (x.shape[0] * x.shape[1]), 1)

    def one(pair: tuple[jax.Array, Array]) -> jax.Array:
        return of_column(pair[0][None], pair[1])[..., 0]

    if len(columns) <= count:
        result = jax.vmap(one)((columns, flags))
    else:
        result = jax.lax.map(jax.checkpoint(one), (columns, flags), batch_size=count)
    return from_columns(jnp.moveaxis(result, 0, -1), x.shape, 0)
