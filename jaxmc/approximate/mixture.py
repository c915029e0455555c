"""A heavy-tailed proposal in unconstrained space, fitted by rounds of importance sampling.

It has an ellipsoid for each mode, and spare ones to follow a skew or a curve. Around each, draws
are normal, Student t or Cauchy, so the weights stay bounded for almost any proper tail. A round is
one EM step of Cappé, Douc, Guillin, Marin and Robert (2008).
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular

from jaxmc.approximate.modes import MOST_MODES, Modes, discrete_coordinates, find_modes
from jaxmc.diagnostics.weighted import effective_size, normalize
from jaxmc.dist.multivariate import log_diagonal
from jaxmc.model.batch import map_points
from jaxmc.model.supports import Interval
from jaxmc.model.target import Target
from jaxmc.normals import standard_normal
from jaxmc.randomness import fast_key, open_uniform
from jaxmc.trees import Key, PyTree

_NORMAL, _STUDENT, _CAUCHY = 0.5, 0.4, 0.1  # Shares of the draws. The t has 4 degrees of freedom.
_MOST_TO_SPLIT = 8  # Coordinates. With more, spare ellipsoids cost more noise than they gain.
_MOST_TO_MIX = 64
_LOGISTIC_SD = math.pi / math.sqrt(3)
_LEAST_SHARE = 0.02
_ROBUST_DF = 12
_PILOT_DRAWS = (2048, 2**15)
_PILOT_DRAWS_PER_COORDINATE = 256
_ROUNDS = (3, 40)
_PURPOSE = 2**30 + 2  # Apart from the draws that the same key goes on to make.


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
        which, tail, u, v = open_uniform(uniform_key, (4, count))
        precision = jnp.select(
            [tail < _CAUCHY, tail < _CAUCHY + _STUDENT],
            [2 * jax.lax.erf_inv(u) ** 2, -jnp.log(u * v) / 2],
            1,
        )
        z = standard_normal(normal_key, (self.locs.shape[1], count)) / jnp.sqrt(precision)
        options = self.locs[..., None] + self.factors @ z
        return jnp.select([which < end for end in jnp.cumsum(self.shares)], options, options[0])

    def whiten(self, free: jax.Array) -> jax.Array:
        return self.inverses @ (free - self.locs[..., None])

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
        return _log_sum(terms) + heights[:, None] - size / 2 * math.log(2 * math.pi)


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


def propose(
    key: Key, mixture: Mixture, target: Target, count: int
) -> tuple[Weighed, jax.Array, jax.Array]:
    """Also the whitened draws, and each ellipsoid's responsibility for them."""
    discrete = discrete_coordinates(target)

    def evaluate(free: jax.Array) -> tuple[PyTree, jax.Array, jax.Array]:
        free, log_jacobian = _into_bins(target, free) if discrete.any() else (free, 0)
        position, term = target.space.constrain(free)
        log_density = target.log_density(position)
        # A draw that rounds onto a bound has a weight, but there is no telling what.
        total = jnp.where(target.space.contains(position), log_density + term, jnp.nan)
        return position, log_density, total + log_jacobian

    free = mixture.draw(key, count)
    white = mixture.whiten(free)
    squared_radii = _sum_rows(white**2)
    parts = mixture.log_parts(squared_radii)
    log_proposal = _log_sum(list(parts))
    positions, log_density, total = map_points(evaluate, free)
    # The Cauchy draws go far enough to overflow any density.
    central = squared_radii.min(0) < 25 + 3 * len(free)
    weighed = weigh(positions, log_density, total - log_proposal, central)
    return weighed, white, jnp.exp(parts - log_proposal)


def fit_mixture(key: Key, target: Target, start: Any = None) -> Mixture:
    """From the modes, or from a normal `start`."""
    searched = start is None and not discrete_coordinates(target).all()
    return _adapt(key, target, start, find_modes(target) if searched else None)


@jax.jit
@jax.default_matmul_precision("highest")
def _adapt(key: Key, target: Target, start: Any, modes: Modes | None) -> Mixture:
    size, key = target.space.size, jax.random.fold_in(fast_key(key), _PURPOSE)
    count = int(np.clip(_PILOT_DRAWS_PER_COORDINATE * size, *_PILOT_DRAWS))

    def one_round(carry: Any) -> Any:
        done, _, before, mixture = carry
        weighed, white, belonging = propose(jax.random.fold_in(key, done), mixture, target, count)
        ess = effective_size(weighed.log_ratio)
        settled = (ess > 2 * _fewest_weighty(size, count)) & (ess < 1.1 * before)
        return done + 1, settled, ess, _refit(mixture, weighed.log_ratio, white, belonging)

    def unfinished(carry: Any) -> jax.Array:
        return (carry[0] < _ROUNDS[0]) | (~carry[1] & (carry[0] < _most_rounds(size)))

    first = (0, False, jnp.zeros(()), _first_guess(target, start, modes))
    return jax.lax.while_loop(unfinished, one_round, first)[-1]


def _most_rounds(size: int) -> int:
    return _ROUNDS[1] if size <= _MOST_TO_MIX else _ROUNDS[0]


def _first_guess(target: Target, start: Any, modes: Modes | None) -> Mixture:
    size, discrete = target.space.size, discrete_coordinates(target)
    if start is not None:
        shares, locs, factors = jnp.ones(1), start.loc[None], start.factor[None]
    elif modes is None:
        shares, locs, factors = jnp.ones(1), jnp.zeros((1, size)), jnp.eye(size)[None]
    else:
        kept = slice(None if size <= _MOST_TO_MIX else 1)
        shares, locs, factors = modes.shares[kept], modes.peaks.free[kept], modes.peaks.factor[kept]
    locs, factors = jnp.where(discrete, 0, locs), factors * np.where(discrete, _LOGISTIC_SD, 1)
    if size <= _MOST_TO_SPLIT:
        # Spare ellipsoids begin as copies of the first, a little apart so that they can diverge.
        own = jnp.minimum(jnp.arange(MOST_MODES), len(shares) - 1)
        spare = (shares[own] == 0) | (jnp.arange(MOST_MODES) > own)
        own = jnp.where(spare, 0, own)
        shares = shares[own] / (own == own[:, None]).sum(1)
        offsets = np.random.default_rng(0).normal(size=(MOST_MODES, size)) / math.sqrt(size)
        locs, factors = locs[own] + spare[:, None] * (offsets @ factors[0].T), factors[own]
    return Mixture.of(_floored(shares, shares > 0), locs, factors)


def _refit(
    mixture: Mixture, log_ratio: jax.Array, white: jax.Array, belonging: jax.Array
) -> Mixture:
    size, count = white.shape[1:]
    # While the fit is poor, clipping lets more than a few draws speak (Koblents and Míguez 2015).
    top = jax.lax.top_k(log_ratio.astype(jnp.float32), _fewest_weighty(size, count))[0]
    ceiling = jnp.where(top > -jnp.inf, top, jnp.inf).min()
    poor = effective_size(log_ratio) < 2 * len(top)
    weights = normalize(jnp.where(poor, jnp.minimum(log_ratio, ceiling), log_ratio))[0]
    weights = jnp.where(weights > 0, weights * belonging, 0)

    def of_ellipsoid(z: jax.Array, weights: jax.Array) -> tuple[jax.Array, jax.Array]:
        z = jnp.where(weights > 0, z, 0)
        weights = normalize(jnp.log(weights / (_ROBUST_DF + (z**2).sum(0))))[0]
        ess = jnp.where(weights.any(), 1 / (weights**2).sum(), 1e-3)
        # Spread is measured from the old centre, so that it stays wide while the centre travels.
        shift, change = z @ weights, (z * weights) @ z.T - jnp.eye(size)
        return _shrunk(shift, size, ess), jnp.linalg.cholesky(
            jnp.eye(size) + _shrunk(change, size * (size + 1), ess)
        )

    shifts, roots = jax.vmap(of_ellipsoid)(white, weights)
    locs = mixture.locs + (mixture.factors @ shifts[..., None])[..., 0]
    shares = _floored(weights.sum(1), mixture.shares > 0)
    refitted = Mixture.of(shares, locs, mixture.factors @ roots)
    # With no draw in the support, look closer to the centres.
    closer = mixture._replace(factors=mixture.factors / 10, inverses=mixture.inverses * 10)
    usable = weights.any() & jnp.isfinite(refitted.inverses).all()
    return jax.tree.map(lambda a, b: jnp.where(usable, a, b), refitted, closer)


def _shrunk(estimate: jax.Array, variance: int, ess: jax.Array) -> jax.Array:
    """James-Stein: keep the part of an estimate that its noise, `variance / ess`, cannot explain."""
    kept = 1 - variance / ess / (estimate**2).sum()
    return estimate * jnp.clip(kept, 0, ess / (ess + len(estimate)))


def _fewest_weighty(size: int, count: int) -> int:
    return min(32 + 4 * size, count // 8)


def _floored(shares: jax.Array, used: jax.Array) -> jax.Array:
    shares = jnp.where(used, jnp.maximum(shares, _LEAST_SHARE), 0)
    return shares / shares.sum()


def _into_bins(target: Target, free: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Squeeze discrete coordinates into (-2, 2), where the bin of each value has unit mass."""
    where = np.flatnonzero(discrete_coordinates(target))
    squeezed, log_jacobian = Interval(-2.0, 2.0 - 1e-6, where.shape).constrain(free[where])
    supports = [s for _, s in target.space.supports if hasattr(s, "values")]
    log_bins = sum(s.size * math.log(len(s.values) / 4) for s in supports)
    return free.at[where].set(squeezed), log_jacobian + log_bins


def _log_sum(terms: Any) -> jax.Array:
    """Term by term, which XLA vectorizes where it would not a reduction."""
    peak = terms[0]
    for term in terms[1:]:
        peak = jnp.maximum(peak, term)
    peak = jnp.where(peak > -jnp.inf, peak, 0)
    return peak + jnp.log(sum(jnp.exp(term - peak) for term in terms))


def _sum_rows(x: jax.Array) -> jax.Array:
    return jnp.ones(x.shape[-2]) @ x
