"""Fit the default proposal by rounds of importance sampling.

It begins with an ellipsoid at each mode, and adds more where that leaves a skew or a curve
unmatched. A round is one EM step of Cappé, Douc, Guillin, Marin and Robert (2008).
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.approximate.mixture import Mixture, out_of_bins, weigh_points
from jaxmc.approximate.modes import Modes, discrete_coordinates, find_modes
from jaxmc.compilation import array_settings, top_k
from jaxmc.diagnostics.weighted import effective_size, normalize
from jaxmc.model.target import Target
from jaxmc.randomness import fast_key
from jaxmc.trees import Key, is_traced, select

_MOST_ELLIPSOIDS = 4
_MOST_TO_SPLIT = 8  # Coordinates. With more, spare ellipsoids cost more noise than they gain.
_MOST_TO_REFINE = 64  # With more, a round costs much and learns little.
_LOGISTIC_SD = math.pi / math.sqrt(3)
_LEAST_SHARE = 0.02
_ROBUST_DF = 100  # Far draws count as they would under a t with these degrees of freedom.
_PILOT_DRAWS = (2048, 2**15)
_PILOT_DRAWS_PER_COORDINATE = 256
_MOST_ROUNDS = 60
_PATIENCE = 3
_FEWEST_INSIDE = 8
_GOOD_EFFICIENCY = 0.8  # In one coordinate; heavy tails cost more in many.
_OUT_OF_REACH = math.log(1000)  # The weight at a peak, over the mean weight.
_PURPOSE = 2**30 + 2  # Apart from the draws that the same key goes on to make.


def fit_mixture(key: Key, target: Target, start: Any = None) -> tuple[Mixture, jax.Array]:
    """From the modes, or from a normal `start`. Also the share of the modes that it misses."""
    searched = start is None and not discrete_coordinates(target).all()
    mixture, missed = _adapt(key, target, start, find_modes(target) if searched else None)
    if is_traced(mixture):
        return mixture, missed
    used = np.flatnonzero(mixture.shares)
    return jax.tree.map(lambda x: np.asarray(x)[used], mixture), missed


@jax.jit
@array_settings()
def _adapt(key: Key, target: Target, start: Any, modes: Modes | None) -> tuple[Mixture, jax.Array]:
    size, key = target.space.size, jax.random.fold_in(fast_key(key), _PURPOSE)
    count = int(np.clip(_PILOT_DRAWS_PER_COORDINATE * size, *_PILOT_DRAWS))
    good_ess = count * _GOOD_EFFICIENCY ** math.sqrt(size)
    most_rounds = _MOST_ROUNDS if size <= _MOST_TO_REFINE else _PATIENCE

    peaks = jnp.zeros((size, 0)) if modes is None else out_of_bins(target, modes.peaks.free).T

    def one_round(carry: Any) -> Any:
        done, calm, best, mixture, _ = carry
        free = jnp.concatenate([mixture.draw(jax.random.fold_in(key, done), count), peaks], axis=1)
        weighed, white, belonging = weigh_points(mixture, target, free)
        log_ratio, at_peaks = jnp.split(weighed.log_ratio, [count])
        ess, log_mean = effective_size(log_ratio), normalize(log_ratio)[1] - math.log(count)
        mixture = _refit(mixture, log_ratio, white[..., :count], belonging[..., :count])
        settled = (ess > 2 * _fewest_weighty(size, count)) & (ess < 1.05 * best)
        calm = jnp.where(settled, calm + 1, 0)
        if size <= _MOST_TO_SPLIT:
            splits = settled & (ess < good_ess) & ~mixture.shares.all()
            mixture, calm = select(splits, (_split(mixture), -_PATIENCE), (mixture, calm))
        is_good = (ess > good_ess) & (done > 0)
        calm = jnp.where(is_good, _PATIENCE, calm)
        return done + 1, calm, jnp.fmax(ess, best), mixture, at_peaks > log_mean + _OUT_OF_REACH

    def unfinished(carry: Any) -> jax.Array:
        return (carry[1] < _PATIENCE) & (carry[0] < most_rounds)

    first = (
        0,
        0,
        jnp.zeros(()),
        _first_guess(target, start, modes),
        jnp.zeros(peaks.shape[1], bool),
    )
    *_, mixture, missed = jax.lax.while_loop(unfinished, one_round, first)
    return mixture, jnp.zeros(()) if modes is None else modes.shares @ missed


def _first_guess(target: Target, start: Any, modes: Modes | None) -> Mixture:
    size, discrete = target.space.size, discrete_coordinates(target)
    if modes is not None:
        shares, locs, factors = modes.shares, modes.peaks.free, modes.peaks.factor
    elif start is not None:
        shares, locs, factors = jnp.ones(1), start.loc[None], start.factor[None]
    else:
        shares, locs, factors = jnp.ones(1), jnp.zeros((1, size)), jnp.eye(size)[None]
    locs, factors = jnp.where(discrete, 0, locs), factors * np.where(discrete, _LOGISTIC_SD, 1)
    places = np.arange(
        _MOST_ELLIPSOIDS if size <= _MOST_TO_SPLIT else min(len(shares), _MOST_ELLIPSOIDS)
    )
    own = np.where(places < len(shares), places, 0)
    shares = jnp.where(places < len(shares), shares[own], 0)
    return Mixture.of(_floored(shares, shares > 0), locs[own], factors[own])


def _split(mixture: Mixture) -> Mixture:
    """Spare ellipsoids become copies of the first, a little apart so that they can diverge."""
    spare, size = mixture.shares == 0, mixture.locs.shape[1]
    own = jnp.where(spare, 0, jnp.arange(len(spare)))
    shares, locs, factors, inverses = (x[own] for x in mixture)
    offsets = np.random.default_rng(0).normal(size=locs.shape) / math.sqrt(size)
    locs += spare[:, None] * (offsets @ factors[0].T)
    return Mixture(shares / (own == own[:, None]).sum(1), locs, factors, inverses)


def _refit(
    mixture: Mixture, log_ratio: jax.Array, white: jax.Array, belonging: jax.Array
) -> Mixture:
    size, count = white.shape[1:]
    # While the fit is poor, clipping lets more than a few draws speak (Koblents and Míguez 2015).
    top = top_k(log_ratio, _fewest_weighty(size, count))[0]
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
    # With hardly a draw in the support, look closer to the centres.
    closer = mixture._replace(factors=mixture.factors / 4, inverses=mixture.inverses * 4)
    usable = ((log_ratio > -jnp.inf).sum() > size + _FEWEST_INSIDE) & jnp.isfinite(
        refitted.inverses
    ).all()
    return jax.tree.map(lambda a, b: jnp.where(usable, a, b), refitted, closer)


def _shrunk(estimate: jax.Array, variance: int, ess: jax.Array) -> jax.Array:
    """James-Stein: keep the part that noise of size `variance / ess` cannot explain."""
    kept = 1 - variance / ess / (estimate**2).sum()
    return estimate * jnp.clip(kept, 0, ess / (ess + len(estimate)))


def _fewest_weighty(size: int, count: int) -> int:
    return min(32 + 4 * size, count // 8)


def _floored(shares: jax.Array, used: jax.Array) -> jax.Array:
    shares = jnp.where(used, jnp.maximum(shares, _LEAST_SHARE), 0)
    return shares / shares.sum()
