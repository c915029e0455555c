"""Learn the covariance of a proposal from which of its directions succeed, with no gradient.

Successful steps are shorter than proposed ones along the directions in which the proposal is too
wide, by as much as each direction contributes to the failures. Evening those shares out gives the
shape, and the rate of success gives the size. It is Vihola's (2012) robust adaptive Metropolis,
pooled over chains. It sees only the local density, so a block learns its conditional covariance.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxmc.adaptation.metrics import Dense, Diagonal
from jaxmc.products import matmul
from jaxmc.trees import select

_LARGEST_DENSE = 128
_TOLERATED_NOISE = 0.05  # The variance of a log width that one round's sampling error may add.
_CALM_ROUNDS = 4


class Trial(NamedTuple):
    noise: jax.Array  # The whitened direction.
    success: jax.Array  # From 0 to 1.


class Goal(NamedTuple):
    success: float
    response: float  # About how fast the log of that rate falls as the log of the scale rises.


def start(metric: Diagonal | Dense) -> Diagonal | Dense:
    if isinstance(metric, Diagonal) and 1 < len(metric.scale) <= _LARGEST_DENSE:
        return Dense(jnp.diag(metric.scale))
    return metric


def learn(
    metric: Diagonal | Dense, calm_rounds: jax.Array, trials: Trial, goal: Goal
) -> tuple[Diagonal | Dense, jax.Array, jax.Array]:
    """The next metric, how many rounds it has been about right, and whether that is enough."""
    size, wanted = len(trials.noise), goal.success
    # Steps and chains stay apart, since devices could not share one axis of both.
    noise, success, over_trials = *trials, partial(jnp.tensordot, precision="highest")
    rate, count = success.mean(), success.size
    weights = (success - rate) / (count * rate + 1) * (-size / goal.response)
    variance = (weights**2).sum() + 1e-12  # Of each entry of `excess`.
    log_size = jnp.where(
        rate < wanted,
        0.7 * jnp.log(rate / wanted + 0.01),
        -0.8 * jnp.log((1.01 - rate) / (1.01 - wanted)),
    )
    calm = abs(log_size) < 0.1 + 3 / count**0.5

    # The whitened precision, scaled to a mean of one, less the identity.
    own = over_trials(noise**2, weights)
    own -= own.mean()
    calm &= abs(own).max() < 0.3 + 5 * jnp.sqrt(variance)
    own *= jnp.minimum(_TOLERATED_NOISE / variance / 2, 1)
    improved: Diagonal | Dense
    if isinstance(metric, Diagonal):
        improved = Diagonal(metric.scale * jnp.exp(log_size) * _width_ratio(own))
    else:
        identity = jnp.eye(size, dtype=noise.dtype)
        shared = over_trials(noise * weights[None], noise, ((1, 2), (1, 2))) * (1 - identity)
        calm &= (shared**2).sum() < 0.25 + variance * size * (1.2 * size + 6)
        shared *= jnp.minimum(_TOLERATED_NOISE / variance / size, 1)
        values, vectors = jnp.linalg.eigh(shared + jnp.diag(own))
        root = vectors * _width_ratio(values)[None]
        correction = jnp.linalg.cholesky(matmul(root, root.T))
        improved = Dense(jnp.exp(log_size) * matmul(metric.factor, correction))
    largest = abs(jax.tree.leaves(improved)[0]).max()
    calm_rounds = jnp.where(calm, calm_rounds + 1, calm_rounds // 2)
    usable = (largest > 1e-30) & (largest < 1e30)
    return select(usable, improved, metric), calm_rounds, calm_rounds >= _CALM_ROUNDS


def _width_ratio(excess: jax.Array) -> jax.Array:
    return jax.lax.rsqrt(jnp.maximum(1 + excess, 0.2))
