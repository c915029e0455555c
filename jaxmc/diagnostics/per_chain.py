"""Statistics that need only one pass over each chain, of `(chain, draw, *shape)` JAX arrays.

They read the draws in place, which is faster than laying them out in columns.
"""

import math

import jax
import jax.numpy as jnp

from jaxmc.derivatives import differentiated_as
from jaxmc.diagnostics.columns import without_middle
from jaxmc.diagnostics.mixing import autocovariance, scale_reduction
from jaxmc.model.batch import block_length

_LONGEST_RUNNING_SUM = 4096  # A longer one loses digits in float32.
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
    steps = jnp.diff(energy, axis=1) * _inverse_scale(energy)
    return _sums(steps)[1] / steps.shape[1] / _moments(energy)[1]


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
    total, squares = _sums((x - x[:, :1]) * unit)
    return (x[:, 0] - x[:1, 0]) * unit + total / n, (squares - total**2 / n) / max(n - 1, 1)


def _inverse_scale(x: jax.Array) -> jax.Array:
    """Any will do that keeps squares within the range of floats."""
    some = jax.lax.stop_gradient(x[:_DRAWS_FOR_SCALE, :: math.ceil(x.shape[1] / _DRAWS_FOR_SCALE)])
    reach = abs(some - some[:1, :1]).max((0, 1))
    return 1 / jnp.where(reach > 0, reach, jnp.maximum(abs(some[0, 0]), 1))


def _sums(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Of `x` and of its square, over draws."""

    def separately(x: jax.Array) -> tuple[jax.Array, jax.Array]:
        return x.sum(1), (x * x).sum(1)

    def together(x: jax.Array) -> tuple[jax.Array, jax.Array]:
        zeros = (x.dtype.type(0),) * 2
        return tuple(
            jax.lax.reduce((x, x * x), zeros, lambda a, b: (a[0] + b[0], a[1] + b[1]), [1])
        )

    short = x.shape[1] <= _LONGEST_RUNNING_SUM
    return differentiated_as(together if short else separately, separately)(x)
