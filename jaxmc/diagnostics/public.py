"""The diagnostics that users call: their arguments, and which statistic each one runs."""

import math
import numbers
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.compilation import array_settings
from jaxmc.derivatives import detached, differentiated_as, moving_as
from jaxmc.diagnostics import estimators, per_chain, suspects, tails
from jaxmc.diagnostics.apply import Statistic, diagnose
from jaxmc.diagnostics.columns import Array
from jaxmc.diagnostics.mixing import FEWEST_DRAWS
from jaxmc.failure import one_of, whole_number
from jaxmc.model.data import as_numbers, is_list_of_numbers
from jaxmc.precision import holds_float64, in_float64
from jaxmc.trees import PyTree, path_name
from jaxmc.widening import in_64_bit_mode

_SIDES = {"both": (-1, 1), "left": (-1,), "right": (1,)}
_FEWEST_FOR_A_TAIL = 25


class Suspects(NamedTuple):
    """Masks with one entry for each chain."""

    stuck: jax.Array  # Far from the other chains throughout, in some entry.
    frozen: jax.Array  # Constant in some entry where most chains move freely.
    duplicated: jax.Array  # Equal to another chain in some entry.


def rhat(x: PyTree, method: str = "rank") -> PyTree:
    """The potential scale reduction: "rank" (normalized and folded), "split" or "classic".

    >>> import numpy as np, jaxmc as mc
    >>> x = np.random.default_rng(0).normal(size=(4, 1000)) * [[1], [1], [1], [3]]
    >>> [round(float(mc.diagnostics.rhat(x, method)), 1) for method in ("rank", "split")]
    [1.2, 1.0]
    """
    one_of("method", method, [*estimators.RHATS, "classic"])
    if method == "classic":
        return _in_place(per_chain.classic_rhat, x, fewest_draws=2)
    if method == "split" and not _is_draws(x):
        return _in_place(per_chain.split_rhat, x, fewest_draws=FEWEST_DRAWS)
    return _scored(Statistic(estimators.RHATS[method]), x)


def nested_rhat(x: PyTree, num_superchains: int) -> PyTree:
    """R-hat between groups of consecutive chains, down to one draw per chain.

    It tests convergence if the chains of each group started from one point.
    """
    count = whole_number("num_superchains", num_superchains, minimum=2)
    return _in_place(_nested, x, count)


def ess(x: PyTree, method: str = "bulk", *, prob: float | None = None) -> PyTree:
    """The effective sample size: "bulk", "tail", "mean", "sd", or of the "quantile" at `prob`."""
    return _scored(choose(estimators.SIZES, method, prob), x)


def mcse(x: PyTree, method: str = "mean", *, prob: float | None = None) -> PyTree:
    """The Monte Carlo standard error of the "mean", the "sd", or the "quantile" at `prob`."""
    return _scored(choose(estimators.ERRORS, method, prob), x)


def autocorrelation(x: PyTree, max_lag: int | None = None) -> PyTree:
    """Of each chain, with axes `(chain, lag, *shape)`; by default at every lag."""
    lag = None if max_lag is None else whole_number("max_lag", max_lag, minimum=0)
    return _in_place(_autocorrelation, x, lag)


def ebfmi(energy: PyTree) -> PyTree:
    """For each chain, from `draws.stats["energy"]`. Below 0.3, HMC explores the tails poorly."""
    return _in_place(per_chain.ebfmi, energy)


def geweke(x: PyTree, first: float = 0.1, last: float = 0.5) -> PyTree:
    """For each chain, the z-score of the mean of its `first` part against that of its `last`."""
    first, last = _share("first", first), _share("last", last)
    if first + last > 1:
        raise ValueError(f"first and last must not overlap, got {first} and {last}.")
    fewest = math.ceil(FEWEST_DRAWS / min(first, last))
    values, batch_axes = _unpack(x)

    def of_leaf(leaf: Array) -> jax.Array:
        statistic = Statistic(suspects.geweke, (first, last), (leaf.shape[batch_axes],), fewest)
        return diagnose(statistic, leaf, batch_axes)

    return jax.tree.map(of_leaf, values)


def hdi(x: PyTree, mass: float = 0.9) -> tuple[PyTree, PyTree]:
    """The `(low, high)` ends of the narrowest interval that holds `mass` of the draws."""
    if holds_float64(x) and not in_64_bit_mode():  # Float32 might not tell its ends apart.
        return in_float64(hdi, x, mass)
    statistic = Statistic(tails.narrowest_interval, (_share("mass", mass),), (2,), 1)
    values, batch_axes = _unpack(x)
    ends = diagnose(statistic, values, batch_axes)
    return _end(ends, 0, batch_axes), _end(ends, 1, batch_axes)


@partial(jax.jit, static_argnums=(1, 2))
def _end(ends: PyTree, which: int, axis: int) -> PyTree:
    return jax.tree.map(lambda x: x.take(which, axis), ends)


def pareto_k(x: PyTree, tail: str = "both") -> PyTree:
    """The shape k̂ of the "left" or "right" tail, or of the heavier: 1 / k moments exist."""
    sides = _SIDES[one_of("tail", tail, _SIDES)]
    values, batch_axes = _unpack(x)

    def of_leaf(leaf: Array) -> jax.Array:
        fewest = max(FEWEST_DRAWS, math.ceil(_FEWEST_FOR_A_TAIL / leaf.shape[batch_axes]))
        return diagnose(Statistic(tails.tail_shape, (sides,), (), fewest), leaf, batch_axes)

    return jax.tree.map(of_leaf, values)


def suspect_chains(x: PyTree) -> Suspects:
    """Which chains are `stuck`, `frozen` or `duplicated`, judged on 32 evenly spaced draws."""
    values, batch_axes = _unpack(x)

    def of_leaf(leaf: Array) -> jax.Array:
        statistic = Statistic(suspects.suspect, (), (3, leaf.shape[batch_axes]))
        masks = diagnose(statistic, detached(leaf), batch_axes) == 1
        return masks.any(range(batch_axes + 2, masks.ndim))

    masks = jnp.stack([of_leaf(leaf) for leaf in jax.tree.leaves(values)]).any(0)
    return Suspects(*jnp.unstack(masks, axis=batch_axes))


def choose(methods: dict[str, Any], method: str, prob: float | None = None) -> Statistic:
    function = methods[one_of("method", method, methods)]
    if (method == "quantile") != (prob is not None):
        raise ValueError('method="quantile" and prob= go together, as in ("quantile", prob=0.5).')
    return Statistic(function, () if prob is None else (_share("prob", prob),))


def _share(name: str, value: Any) -> float:
    if isinstance(value, np.ndarray | jax.Array) and not value.ndim:
        value = value.item()
    if not isinstance(value, numbers.Real) or not 0 < float(value) < 1:
        raise ValueError(f"{name} must be one number above 0 and below 1, got {value!r}.")
    return float(value)


def _is_draws(x: Any) -> bool:
    return hasattr(type(x), "cloud")


def _unpack(x: Any) -> tuple[PyTree, int]:
    """The arrays, and how many batch axes come before their chains."""
    if _is_draws(x):
        if x.weighting is not None:
            raise ValueError(
                "These draws have weights, which this diagnostic would ignore. Use their own "
                "ess() and mcse(), or resample() them first."
            )
        return x.values, len(x.cloud.batch)
    return checked_arrays(x), 0


def checked_arrays(x: Any) -> PyTree:
    """A user's tree, with an array that has `(chain, draw)` axes at each leaf."""

    def checked(path: Any, leaf: Any) -> Array:
        if not isinstance(leaf, jax.Array):
            leaf = as_numbers(path_name(path), leaf, allow_nan=True)
        if leaf.ndim < 2 or 0 in leaf.shape[:2]:
            raise ValueError(
                f"{path_name(path)} needs leading (chain, draw) axes, got shape {leaf.shape}. "
                "For one chain, add an axis with x[None]."
            )
        return leaf

    if isinstance(x, jax.Array):
        return checked((), x)
    return jax.tree.map_with_path(checked, x, is_leaf=is_list_of_numbers)


def _scored(statistic: Statistic, x: Any) -> PyTree:
    values, batch_axes = _unpack(x)
    return x.cloud.diagnose(statistic) if _is_draws(x) else diagnose(statistic, values, batch_axes)


def _in_place(function: Callable[..., Array], x: Any, *options: Any, fewest_draws: int = 1) -> Any:
    values, batch_axes = _unpack(x)

    def of_leaf(leaf: Array) -> jax.Array:
        if isinstance(leaf, np.ndarray) and leaf.dtype.itemsize > 4:
            # These statistics ignore origin and units, and float32 might not hold the draws' own.
            axes = (batch_axes, batch_axes + 1)
            with np.errstate(all="ignore"):
                leaf = leaf - leaf[(slice(None),) * batch_axes + (slice(1),) * 2].astype(float)
                leaf /= np.maximum(leaf.max(axes, keepdims=True), -leaf.min(axes, keepdims=True))
        return _compiled(leaf, function, options, fewest_draws, batch_axes)

    return jax.tree.map(of_leaf, values)


@partial(jax.jit, static_argnums=(1, 2, 3, 4))
@array_settings()
def _compiled(x: Array, function: Any, options: Any, fewest_draws: int, batch_axes: int) -> Array:
    def plain(x: jax.Array) -> jax.Array:
        if x.shape[1] < fewest_draws:
            return jnp.full(x.shape[2:], jnp.nan, x.dtype)
        return function(x, *options)

    def smooth(x: jax.Array) -> jax.Array:
        # An undefined entry's NaN must not reach the derivatives of the others.
        value = plain(detached(x))
        defined = jnp.isfinite(value)
        if value.ndim > x.ndim - 2:
            defined = defined[:, :1] if value.ndim == x.ndim else defined[:, None]
        return moving_as(value, plain(jnp.where(defined, x, detached(x))))

    of_run = differentiated_as(plain, smooth)
    for _ in range(batch_axes):
        of_run = jax.vmap(of_run)
    return of_run(x if x.dtype in (np.float32, np.float64) else x.astype(float))


def _nested(x: jax.Array, count: int) -> jax.Array:
    if len(x) % count or x.shape[0] * x.shape[1] == count:
        raise ValueError(
            f"{count} superchains need an equal share of the {len(x)} chains, and two draws each."
        )
    return per_chain.nested_rhat(x, count)


def _autocorrelation(x: jax.Array, max_lag: int | None) -> jax.Array:
    if max_lag is not None and max_lag >= x.shape[1]:
        raise ValueError(f"max_lag must be below the {x.shape[1]} draws of a chain, got {max_lag}.")
    return per_chain.autocorrelation(x, x.shape[1] if max_lag is None else max_lag + 1)
