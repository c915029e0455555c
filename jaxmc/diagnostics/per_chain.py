"""Statistics that need only one pass over each chain, of `(chain, draw, *shape)` JAX arrays.

They read the draws in place, which is faster than laying them out in columns.
"""

import math
import operator
from collections.abc import Callable
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.compilation import on_cpu, through_numpy
from jaxmc.derivatives import differentiated_as
from jaxmc.diagnostics.columns import Array, without_middle
from jaxmc.diagnostics.mixing import autocovariance, scale_reduction
from jaxmc.model.batch import block_length
from jaxmc.parallel import core_count, thread_map

_FOLDS = 24
_LONG_ROW = 64
_TAME = 1e6
_BEYOND_CACHE = 2**21
_BLOCK = 2**19
_SHORTEST_ROW = 8  # NumPy is slow along a shorter last axis.
_DRAWS_FOR_SCALE = 8


def classic_rhat(x: jax.Array) -> jax.Array:
    """Gelman and Rubin (1992)."""
    means, variances = _moments(x)
    return scale_reduction(variances.mean(0), means.var(0, ddof=1), x.shape[1])


def split_rhat(x: jax.Array) -> jax.Array:
    return classic_rhat(without_middle(x).reshape(2 * len(x), x.shape[1] // 2, *x.shape[2:]))


def nested_rhat(x: jax.Array, num_superchains: int) -> jax.Array:
    """Margossian, Hoffman, Sountsov, Riou-Durand, Vehtari and Gelman (2024)."""
    means, variances = _moments(x)
    means = means.reshape(num_superchains, len(x) // num_superchains, *x.shape[2:])
    within = variances.mean(0) + means.var(1, ddof=min(1, means.shape[1] - 1)).mean(0)
    return jnp.sqrt(1 + means.mean(1).var(0, ddof=1) / within)


def ebfmi(energy: jax.Array) -> jax.Array:
    """Betancourt (2016)."""
    steps = _over_chains(_squared_steps, energy, _inverse_scale(energy))[0]
    return steps / (energy.shape[1] - 1) / _moments(energy)[1]


def autocorrelation(x: jax.Array, lags: int) -> jax.Array:
    def of_chain(chain: jax.Array) -> jax.Array:
        deviation = (chain - chain[0]).reshape(len(chain), -1).T
        deviation *= 1 / jax.lax.stop_gradient(abs(deviation).max(1, keepdims=True))
        deviation -= deviation.mean(1, keepdims=True)
        covariance = autocovariance(deviation[:, None, :, None])[:, :lags]
        return (covariance / covariance[:, :1]).T.reshape(lags, *chain.shape[1:])

    return jax.lax.map(of_chain, x, batch_size=block_length(4 * x[0].size + 1))


def _moments(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each chain's mean and variance, from an origin and in units that all chains share."""
    n, unit = x.shape[1], _inverse_scale(x)
    total, squares = _over_chains(_power_sums, x, unit)
    return (x[:, 0] - x[:1, 0]) * unit + total / n, (squares - total**2 / n) / max(n - 1, 1)


def _inverse_scale(x: jax.Array) -> jax.Array:
    """Any will do that keeps squares within the range of floats."""
    some = jax.lax.stop_gradient(x[:_DRAWS_FOR_SCALE, :: math.ceil(x.shape[1] / _DRAWS_FOR_SCALE)])
    reach = abs(some - some[:1, :1]).max((0, 1))
    reach = jnp.where(reach > 0, reach, abs(some[0, 0]) + 1)
    return jnp.where((reach > 1 / _TAME) & (reach < _TAME), 1, 1 / reach)


def _power_sums(x: Array, unit: Array) -> list[Array]:
    deviation = _scaled(x - x[:, :1], unit)
    total = _total(deviation)
    deviation *= deviation
    return [total, _total(deviation)]


def _squared_steps(x: Array, unit: Array) -> list[Array]:
    steps = _scaled(x[:, 1:] - x[:, :-1], unit)
    steps *= steps
    return [_total(steps)]


def _scaled(x: Array, unit: Array) -> Array:
    return x if isinstance(x, np.ndarray) and (unit == 1).all() else x * unit


def _total(x: Array) -> Array:
    """Over the draws of `(chain, draw, entry)`, in the form that each library vectorizes."""
    if isinstance(x, np.ndarray):
        return np.ones(x.shape[1], x.dtype) @ x
    length = x.shape[1] // _FOLDS
    if not (1 < x.shape[2] < _LONG_ROW and length):
        return x.sum(1)
    *parts, rest = (
        x[:, i * length : (i + 1) * length if i < _FOLDS else None] for i in range(_FOLDS + 1)
    )
    return reduce(operator.add, parts).sum(1) + rest.sum(1)


def _over_chains(sums: Callable[..., list[Array]], x: jax.Array, unit: jax.Array) -> list[Array]:
    """Where the draws outgrow a CPU's cache, NumPy takes them in blocks that do not."""
    shape, x, unit = (len(x), *x.shape[2:]), x.reshape(*x.shape[:2], unit.size), unit.ravel()
    length = max(1, _BLOCK // max(x[0].size, 1))

    def of_block(x: np.ndarray, unit: np.ndarray) -> np.ndarray:
        if x.shape[2] < _SHORTEST_ROW:
            x = np.ascontiguousarray(x.swapaxes(1, 2)).swapaxes(1, 2)
        return np.stack(sums(x, unit))

    def of_run(x: np.ndarray, unit: np.ndarray) -> np.ndarray:
        if x.ndim > 3:
            return np.stack(list(map(of_run, x, unit)))

        def of_share(chains: np.ndarray) -> list[np.ndarray]:
            with np.errstate(all="ignore"):
                return [
                    of_block(chains[i : i + length], unit) for i in range(0, len(chains), length)
                ]

        shares = thread_map(of_share, np.array_split(x, core_count()))
        return np.concatenate([block for share in shares for block in share], axis=1)

    def in_jax(x: jax.Array, unit: jax.Array) -> jax.Array:
        return jnp.stack(sums(x, unit))

    function: Callable[..., Array] = in_jax
    if on_cpu() and x.size > _BEYOND_CACHE:
        like = jax.eval_shape(in_jax, x, unit)
        function = differentiated_as(partial(through_numpy, of_run, like), in_jax)
    return [total.reshape(shape) for total in function(x, unit)]
