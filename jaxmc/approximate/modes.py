"""The modes of a target in unconstrained space, climbed to from many starts."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular

from jaxmc.approximate.ascent import Peak, climb
from jaxmc.chains.starts import find_starts
from jaxmc.compilation import array_settings
from jaxmc.model.discrete import Discrete
from jaxmc.model.supports import Real
from jaxmc.model.target import Point, Target
from jaxmc.trees import select

MOST_COORDINATES = 4000

_STARTS = 16
_START_WORK = 2**22
_WIDEST_START = 30  # Times uniform(-2, 2).
_NEGLIGIBLE_MODE = 1e-4


class Modes(NamedTuple):
    """Distinct peaks along the first axis, the heaviest first. Spare places have no share."""

    peaks: Peak
    shares: jax.Array  # Of the mass, by Laplace's formula.


def require_few_coordinates(target: Target, method: str) -> None:
    if target.space.size > MOST_COORDINATES:
        raise ValueError(
            f"{method} fits a dense covariance, in up to {MOST_COORDINATES:,} coordinates; this "
            f"target has {target.space.size:,}. Use mc.sample."
        )


def discrete_coordinates(target: Target) -> np.ndarray:
    return target.space.coordinates(lambda _, support: isinstance(support, Discrete))


@jax.jit
@array_settings()
def find_modes(target: Target, init: jax.Array | None = None) -> Modes:
    """Discrete coordinates stay at their starts. Without a gradient, so do all."""
    size, held = target.space.size, discrete_coordinates(target)

    def from_start(start: jax.Array) -> Peak:
        def density(free: jax.Array) -> jax.Array:
            tether = jnp.where(held, free - start, 0)
            value = target.unconstrained_log_density(jnp.where(held, start, free))
            return value - tether @ tether / 2

        if target.has_gradient():
            return climb(density, start, target.largest_array)
        unknown = jnp.full((), jnp.nan)
        return Peak(start, density(start), jnp.eye(size), unknown, unknown, unknown, start * 0)

    return _distinct(jax.vmap(from_start)(_starts(target) if init is None else init[None]), held)


def log_gaussian_volume(factor: jax.Array) -> jax.Array:
    log_diagonal = jnp.log(factor.diagonal(0, -2, -1))
    return (log_diagonal + math.log(2 * math.pi) / 2).sum(-1)


def _starts(target: Target) -> jax.Array:
    """The same each time. Half are spread more widely, where no transform makes that extreme."""
    size = target.space.size
    count = int(np.clip(_START_WORK // (size * (target.largest_array + size**2 // 16)), 1, _STARTS))
    unbounded = target.space.coordinates(lambda _, support: isinstance(support, Real))
    stretch = np.where(unbounded, _WIDEST_START ** np.linspace(-1, 1, count).clip(0)[:, None], 1)

    def evaluate(free: jax.Array) -> Point:
        return Point(free, target.unconstrained_log_density(free), jnp.zeros_like(free))

    free = find_starts(jax.random.key(0), target, evaluate, count, stretch).free
    if not (held := discrete_coordinates(target)).any():
        return free
    # Each discrete value may have a mode of its own, so the starts take them in turn.
    turns = np.random.default_rng(0).permuted(np.tile(np.arange(count), (size, 1)), axis=1).T
    spread = jnp.where(held, (turns + 0.5) * 4 / count - 2, free)
    return jnp.where(jnp.isfinite(jax.vmap(evaluate)(spread).log_density)[:, None], spread, free)


def _distinct(peaks: Peak, held: np.ndarray) -> Modes:
    # A climb that did not converge counts only if it got higher than all that did.
    height = jnp.where(jnp.isfinite(peaks.log_density), peaks.log_density, -jnp.inf)
    summit = jnp.where(peaks.converged, height, -jnp.inf).max()
    higher = (jnp.arange(len(height)) == height.argmax()) & ~(height < summit + 1)
    log_mass = height + log_gaussian_volume(peaks.factor)
    score = jnp.where(peaks.converged, log_mass, -jnp.inf)
    score = jnp.where(higher & ~peaks.converged, jnp.maximum(score.max(), log_mass) - 1e-3, score)

    def take_best(score: jax.Array, _: None) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        best = score.argmax()
        offsets = jnp.where(held, 0, peaks.free - peaks.free[best])
        distance = (solve_triangular(peaks.factor[best], offsets.T, lower=True) ** 2).sum(0)
        return jnp.where(distance > 1, score, -jnp.inf), (best, score[best])

    order, scores = jax.lax.scan(take_best, score, length=len(score))[1]
    shares = select(scores[0] > -jnp.inf, jnp.exp(scores - scores[0]), jnp.eye(len(order))[0])
    shares = jnp.where(shares > _NEGLIGIBLE_MODE, shares, 0)
    order = jnp.where(shares > 0, order, order[0])
    chosen = jax.tree.map(lambda x: x[order], peaks)
    return Modes(chosen, shares / shares.sum())
