"""A heavy-tailed proposal in unconstrained space.

Around each of a few ellipsoids, draws are normal, Student t or Cauchy, so that the weights stay
bounded for almost any proper tail.
"""

import math
from functools import reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular

from jaxmc.approximate.modes import discrete_coordinates
from jaxmc.compilation import apart
from jaxmc.dist.multivariate import log_diagonal
from jaxmc.model.batch import map_points
from jaxmc.model.discrete import Discrete
from jaxmc.model.supports import Interval
from jaxmc.model.target import Target
from jaxmc.normals import standard_normal, two_uniforms
from jaxmc.trees import Key, PyTree

_NORMAL, _STUDENT, _CAUCHY = 0.2, 0.6, 0.2  # Shares of the draws. The t has 4 degrees of freedom.
_MOST_WRITTEN_OUT = 4


class Mixture(NamedTuple):
    """Ellipsoids along the first axis. Points lie along the last."""

    shares: jax.Array
    locs: jax.Array
    factors: jax.Array
    inverses: jax.Array

    @classmethod
    def of(cls, shares: jax.Array, locs: jax.Array, factors: jax.Array) -> "Mixture":
        identity = jnp.broadcast_to(jnp.eye(locs.shape[1]), factors.shape)
        return cls(shares, locs, factors, solve_triangular(factors, identity, lower=True))

    def draw(self, key: Key, count: int) -> jax.Array:
        normal_key, uniform_key = jax.random.split(key)
        normals = standard_normal(normal_key, (self.locs.shape[1], count))
        return apart(self._place, normals, *two_uniforms(uniform_key, count))

    def _place(self, normals: jax.Array, u: jax.Array, v: jax.Array) -> jax.Array:
        # Where a uniform fell within its share is a uniform again.
        shares, free = self.shares, jnp.zeros(())
        starts = jnp.cumsum(shares) - shares
        tail = u
        for start, share in zip(starts, shares, strict=True):
            tail = jnp.where((u >= start) & (share > 0), (u - start) / share, tail)
        z = normals * _stretch(tail, v)
        options = _times(self.factors, z) + self.locs[..., None]
        for start, share, option in zip(starts, shares, options, strict=True):
            free = jnp.where((u >= start) & (share > 0), option, free)
        return free

    def whiten(self, free: jax.Array) -> jax.Array:
        offsets = free - self.locs[..., None]
        return jnp.stack([_times(*pair) for pair in zip(self.inverses, offsets, strict=True)])

    def log_parts(self, squared_radii: jax.Array) -> jax.Array:
        """Each ellipsoid's term of the density."""
        size = self.locs.shape[1]

        def student(share: float, df: int) -> jax.Array:
            constant = (
                math.lgamma((df + size) / 2) - math.lgamma(df / 2) - size / 2 * math.log(df / 2)
            )
            return math.log(share) + constant - (df + size) / 2 * jnp.log(1 + squared_radii / df)

        terms = math.log(_NORMAL) - squared_radii / 2, student(_STUDENT, 4), student(_CAUCHY, 1)
        heights = jnp.log(self.shares) - log_diagonal(self.factors).sum(-1)
        return _log_sum(*terms) + heights[:, None] - size / 2 * math.log(2 * math.pi)


class Weighed(NamedTuple):
    """Proposals, along the last axis."""

    positions: PyTree
    log_density: jax.Array  # The target's; NaN where it failed.
    log_ratio: jax.Array  # Over the proposal's; -inf where the target failed.
    failed: jax.Array  # It failed where that could matter.


def weigh(
    positions: PyTree, log_density: jax.Array, log_ratio: jax.Array, matters: Any = True
) -> Weighed:
    usable = log_ratio < jnp.inf
    return Weighed(
        positions, log_density, jnp.where(usable, log_ratio, -jnp.inf), ~usable & matters
    )


def weigh_points(
    mixture: Mixture, target: Target, free: jax.Array
) -> tuple[Weighed, jax.Array, jax.Array]:
    """Also the whitened points, and each ellipsoid's responsibility for them."""
    discrete = discrete_coordinates(target)

    def evaluate(free: jax.Array) -> tuple[PyTree, jax.Array, jax.Array]:
        free, log_jacobian = _into_bins(target, free) if discrete.any() else (free, 0)
        position, term = target.space.constrain(free)
        log_density = target.log_density(position)
        # A draw that rounds onto a bound has a weight, but there is no telling what.
        total = jnp.where(target.space.contains(position), log_density + term, jnp.nan)
        return position, log_density, total + log_jacobian

    white = mixture.whiten(free)
    squared_radii = jnp.concatenate([_times(jnp.ones((1, len(free))), z**2) for z in white])
    parts = apart(mixture.log_parts, squared_radii)
    log_proposal = apart(_log_sum, *parts)
    positions, log_density, total = map_points(evaluate, free)
    # The Cauchy draws go far enough to overflow any density.
    central = reduce(jnp.minimum, squared_radii) < 25 + 3 * len(free)
    weighed = weigh(positions, log_density, total - log_proposal, central)
    return weighed, white, jnp.exp(parts - log_proposal)


def out_of_bins(target: Target, free: jax.Array) -> jax.Array:
    """From the target's unconstrained coordinates, along a last axis, to the mixture's."""
    share = ((free + 2) / 4 % 1).clip(1e-7, 1 - 1e-6)
    return jnp.where(discrete_coordinates(target), jax.scipy.special.logit(share), free)


def _into_bins(target: Target, free: jax.Array) -> tuple[jax.Array, Any]:
    """Squeeze discrete coordinates into (-2, 2), where the bin of each value has unit mass."""
    where = np.flatnonzero(discrete_coordinates(target))
    squeezed, log_jacobian = Interval(-2.0, 2.0 - 1e-6, where.shape).constrain(free[where])
    supports = [s for _, s in target.space.supports if isinstance(s, Discrete)]
    log_bins = sum(s.size * math.log(len(s.values) / 4) for s in supports)
    return free.at[where].set(squeezed), log_jacobian + log_bins


def _log_sum(*terms: jax.Array) -> jax.Array:
    """Term by term, which XLA vectorizes where it would not a reduction."""
    peak = reduce(jnp.maximum, terms)
    peak = jnp.where(peak > -jnp.inf, peak, 0)
    return peak + jnp.log(sum(jnp.exp(term - peak) for term in terms))


def _stretch(tail: jax.Array, uniform: jax.Array) -> jax.Array:
    """One over the root of a χ² per degree of freedom, for the kind of draw that `tail` picks."""
    second = jnp.maximum((tail - _CAUCHY) / _STUDENT, 1e-7)
    student = jnp.where(second < 1, -jnp.log(uniform * second) / 2, 1)
    return 1 / jnp.sqrt(jnp.where(tail < _CAUCHY, 2 * jax.lax.erf_inv(uniform) ** 2, student))


def _times(matrices: jax.Array, points: jax.Array) -> jax.Array:
    """`matrices @ points`, which for few coordinates is quicker written out."""
    if len(points) > _MOST_WRITTEN_OUT:
        return matrices @ points
    return reduce(jnp.add, (matrices[..., i, None] * row for i, row in enumerate(points)))
