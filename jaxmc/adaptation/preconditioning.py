"""Learn a metric from how the gradient changes as chains move.

The estimate is the geometric mean of the moves' covariance and the inverse covariance of the
gradient's changes, which minimizes a Fisher divergence (as nutpie does with draws and gradients).
For a Gaussian it is exact wherever the chains stand. Moves, unlike draws, do not see the distance
between modes, and in a Gibbs block they give the conditional scale.

Each estimate is a correction, made in the whitened coordinates of the last: float32 can hold
that when it cannot hold the covariance itself.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxmc.adaptation.metrics import Dense, Diagonal, LowRank, Metric
from jaxmc.products import matmul
from jaxmc.trees import select

METRICS = ("diagonal", "dense", "low_rank")

_LARGEST_DENSE = 256
_HIGHEST_RANK = 16
_MOVES_PER_DIRECTION = 16


class Evidence(NamedTuple):
    """One column for each move, and for each stretch of several moves by one chain."""

    moves: jax.Array
    gradient_changes: jax.Array
    travels: jax.Array

    def whitened(self, metric: Metric) -> "Evidence":
        forces = metric.force(self.gradient_changes)
        return Evidence(metric.whiten(self.moves), forces, metric.whiten(self.travels))


def initial_metric(gradients: jax.Array, moves_per_round: int, kind: str | None) -> Metric:
    """A first guess, of the richest kind that this many moves can estimate and afford."""
    size = len(gradients)
    scale = jnp.exp(-jnp.log1p(abs(gradients)).mean(1) / 2)
    rank = min(_HIGHEST_RANK, size // 2, max(1, moves_per_round // _MOVES_PER_DIRECTION))
    if kind is None:
        dense = size <= max(32, min(_LARGEST_DENSE, moves_per_round // 2))
        kind = "dense" if dense else "low_rank" if rank >= 4 else "diagonal"
    if kind == "diagonal" or size == 1:
        return Diagonal(scale)
    if kind == "dense":
        return Dense(jnp.diag(scale))
    return LowRank(scale, jnp.eye(size, rank, dtype=scale.dtype), jnp.ones_like(scale[:rank]))


def improve_metric(
    metric: Metric, evidence: Evidence, weight: jax.Array, reach: jax.Array
) -> tuple[Metric, jax.Array]:
    """Move `weight` of the way to what the evidence says.

    No scale may pass `reach` times the distance that chains travel along it, which bounds it
    where the density is flat. Also returns the size of the full correction, as a log ratio.
    """
    white = evidence.whitened(metric)
    shares = _robust_shares(white)
    improved: Metric
    if isinstance(metric, Dense):
        correction, change = _dense_correction(white, shares, weight, reach)
        improved = Dense(matmul(metric.factor, correction))
    else:
        log_scale = _log_scale_correction(white, shares, reach)
        change, rescale = abs(log_scale).max(), jnp.exp(weight * log_scale)
        if isinstance(metric, Diagonal):
            improved = Diagonal(metric.scale * rescale)
        else:
            rescaled = _rescaled(metric, rescale)
            white = evidence.whitened(rescaled)
            refitted, turn = _refit_directions(rescaled, white, shares, weight, reach)
            # Fitted too soon, the few directions would be spent on errors of the diagonal.
            ready = change < 0.5 + 4 * shares.size**-0.5
            improved, change = select(ready, refitted, rescaled), jnp.maximum(change, turn)
    usable = jnp.isfinite(sum(abs(leaf).max() for leaf in jax.tree.leaves(improved)) + change)
    return select(usable, improved, metric), jnp.where(usable, change, jnp.inf)


def _robust_shares(white: Evidence) -> jax.Array:
    """A factor for each move that keeps a few wild ones from deciding the estimate."""
    size = jnp.sqrt((white.moves**2 + white.gradient_changes**2).sum(0))
    counts = (size > 0) & jnp.isfinite(size)
    typical = jnp.exp(jnp.log(size).mean(where=counts))
    return jnp.where(counts, 1 / jnp.maximum(size, 2 * typical), 0)[None]


def _log_scale_correction(white: Evidence, shares: jax.Array, reach: jax.Array) -> jax.Array:
    ratio = ((shares * white.moves) ** 2).sum(1) / ((shares * white.gradient_changes) ** 2).sum(1)
    limit = jnp.maximum(reach * jnp.sqrt((white.travels**2).mean(1)), 0.5)
    return jnp.log(jnp.fmax(jnp.fmin(ratio**0.25, limit), 1e-6))


def _dense_correction(
    white: Evidence, shares: jax.Array, weight: jax.Array, reach: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The lower-triangular factor of the correction, and its size."""
    log_scale = _log_scale_correction(white, shares, reach)
    size = len(log_scale)
    identity = jnp.eye(size, dtype=shares.dtype)
    # Toward the diagonal, by more when the moves are few for the dimension.
    shrinkage = jnp.maximum(size / (size + 8 * jnp.sign(shares).sum()), 0.003)

    def correlation(rows: jax.Array) -> jax.Array:
        rows = shares * rows
        rows = rows / jnp.maximum(jnp.sqrt((rows**2).sum(1, keepdims=True)), 1e-30)
        return jnp.where(identity > 0, 1, (1 - shrinkage) * matmul(rows, rows.T))

    # The geometric mean S of X and the inverse of G = L Lᵀ solves S G S = X.
    lower = jax.lax.linalg.cholesky(correlation(white.gradient_changes), symmetrize_input=False)
    inner = matmul(lower.T, matmul(correlation(white.moves), lower))
    vectors, values = jax.lax.linalg.eigh(inner, symmetrize_input=False)
    root = jax.lax.linalg.triangular_solve(
        lower,
        vectors * jnp.maximum(values[None], shrinkage**2) ** 0.25,
        left_side=True,
        lower=True,
        transpose_a=True,
    )
    blend = (1 - weight) * identity + weight * matmul(root, root.T)
    factor = jax.lax.linalg.cholesky(blend, symmetrize_input=False)
    change = jnp.maximum(abs(log_scale).max(), jnp.log((root**2).sum(1).max()))
    return jnp.exp(weight * log_scale)[:, None] * factor, change


def _rescaled(metric: LowRank, rescale: jax.Array) -> LowRank:
    """Change the diagonal, keeping each long direction and each tight constraint in place."""
    carried = metric.basis * jnp.where(
        metric.stretch[None] > 1, 1 / rescale[:, None], rescale[:, None]
    )
    return LowRank(metric.scale * rescale, jnp.linalg.qr(carried).Q, metric.stretch)


def _refit_directions(
    metric: LowRank, white: Evidence, shares: jax.Array, weight: jax.Array, reach: jax.Array
) -> tuple[LowRank, jax.Array]:
    """A dense correction among the known directions and as many new ones; the best half stays."""
    rank = len(metric.stretch)
    # Under a perfect metric the gradient changes by minus the move, so this sum holds only the
    # directions that the metric gets wrong, with no sampling noise from the others.
    residual = shares * (white.moves + white.gradient_changes)
    found = residual[:, :: residual.shape[1] // rank][:, :rank]
    for _ in range(2):
        found -= matmul(metric.basis, matmul(metric.basis.T, found))
        found = matmul(residual, matmul(residual.T, found))
    span = jnp.linalg.qr(jnp.concatenate([metric.basis, found], axis=1)).Q
    within = Evidence(*(matmul(span.T, rows) for rows in white))
    correction, _ = _dense_correction(within, shares, weight, reach)
    current = jnp.concatenate([metric.stretch, jnp.ones_like(metric.stretch)])
    turn, stretch, _ = jnp.linalg.svd(current[:, None] * correction)
    best = jnp.argsort(-abs(jnp.log(stretch)))[:rank]
    # Only what the rank has room for counts as a change, or warm-up would wait for the rest.
    change = abs(abs(jnp.log(stretch[best])) - abs(jnp.log(metric.stretch))).max() / weight
    return LowRank(metric.scale, matmul(span, turn[:, best]), stretch[best]), change
