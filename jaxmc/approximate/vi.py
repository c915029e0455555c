"""Variational Bayes with Gaussian families."""

import math
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.approximate.elbo import Ascent, ascend
from jaxmc.approximate.families import Family, FullRank, LowRank
from jaxmc.approximate.gaussian import (
    Approximate,
    Gaussian,
    require_continuous,
    source_of_sites,
    vetted,
)
from jaxmc.approximate.modes import require_few_coordinates
from jaxmc.chains.starts import find_starts
from jaxmc.compilation import array_settings
from jaxmc.derivatives import refuse_derivatives
from jaxmc.diagnostics import pareto, weighted
from jaxmc.diagnostics.columns import Array
from jaxmc.dist.multivariate import MultivariateNormal
from jaxmc.draws.entries import with_noise
from jaxmc.failure import InferenceError, one_of, whole_number
from jaxmc.model.batch import map_points
from jaxmc.model.target import Target, as_target
from jaxmc.normals import standard_normal
from jaxmc.precision import widening
from jaxmc.randomness import as_key, fast_key
from jaxmc.trees import Key, PyTree, is_traced, pytree

_FAMILIES = ("full_rank", "low_rank", "mean_field")
_MOST_DENSE = 200
_RANK = 10
_STARTS = 16
_FIRST_SCALE = 0.1
_CHECK_NUMBERS = 2**24
_CHECK_DRAWS = (500, 4000)
_UNEVEN = 0.15  # The variance of weights whose mean is one.
_MOST_OUTSIDE = 0.01
_NO_GRADIENT = "mc.vi has no derivative. mc.sample, mc.importance and mc.laplace have."


@pytree
class Verdict(Approximate):
    pareto_k: Array
    is_heavy: Array  # k̂ is high, and the weights are uneven enough for that to matter.
    outside: Array  # The share of the fit's draws where the density is zero or NaN.
    converged: Array
    elbo: Array
    trace: Array
    steps: Array

    def failure(self) -> str | None:
        if np.isfinite(self.log_evidence):
            return None
        return (
            "The fit found nowhere with a finite log-density, or grew without bound. Check that "
            "the posterior is proper and that each support matches the density, or pass init=."
        )

    def problems(self, values: PyTree, stats: PyTree) -> list[str]:
        if failure := self.failure():
            return [failure]
        found = []
        if not self.converged:
            found.append(
                f"The fit was still moving after {self.steps:,} steps. Raise max_steps or the "
                "optimizer's rate, and check that the posterior is proper."
            )
        if self.outside > _MOST_OUTSIDE:
            found.append(
                f"The density is zero or NaN at {self.outside:.0%} of the fit's draws. Declare "
                "its bounds as supports."
            )
        if self.is_heavy:
            found.append(
                f"The fit misses part of the posterior (Pareto k {self.pareto_k:.2f}, above "
                f"{pareto.LARGEST_K}), so its sds are likely too small and its evidence too low. "
                "Try a richer family, or use it as init for mc.sample."
            )
        return with_noise(found, self.noise) if found else super().problems(values, stats)


@pytree
class Variational(Gaussian):
    """A fit from `mc.vi` has these too."""

    report: Verdict

    @property
    def pareto_k(self) -> jax.Array:
        """The tail shape of the posterior's ratio to the fit; above 0.7 the fit is poor."""
        return self.report.pareto_k

    @property
    def elbo(self) -> jax.Array:
        """The evidence lower bound that was reached."""
        return self.report.elbo

    @property
    def elbo_trace(self) -> jax.Array:
        """An estimate at each step. Under `jit` or `vmap`, NaN fills it up to `max_steps`."""
        trace, steps = self.report.trace, self.report.steps
        return (
            trace if is_traced(steps) or steps.ndim else jax.device_put(np.asarray(trace)[:steps])
        )


@widening
def vi(
    key: Key,
    target: Target,
    family: str | None = None,
    *,
    rank: int | None = None,
    optimizer: Any = None,
    max_steps: int = 10_000,
    init: PyTree = None,
) -> Variational:
    """The Gaussian in unconstrained space with the highest evidence lower bound.

    Args:
        family: "full_rank", "low_rank" or "mean_field". By default the first, or the second if
            `rank` is given or there are over 200 coordinates.
        rank: Of "low_rank"; 10 by default.
        optimizer: Any from optax. Its steps are in the fit's own sds, and are slowed as the fit
            settles. By default `optax.sgd(0.3)`, which there is natural gradient ascent.
        init: Where the mean starts.

    >>> import jax, jaxmc as mc
    >>> fit = mc.vi(jax.random.key(0), mc.Target(lambda x: -((x - 300) ** 2) / 8, mc.real()))
    >>> round(float(fit.mode), 1), round(float(fit.covariance[0, 0]), 1)
    (300.0, 4.0)
    """
    key, size = as_key(key), as_target(target).space.size
    require_continuous(target, "mc.vi")
    if family is None:
        family = "full_rank" if rank is None and size <= _MOST_DENSE else "low_rank"
    if one_of("family", family, _FAMILIES) != "low_rank" and rank is not None:
        raise ValueError(f'rank belongs to "low_rank", not to "{family}".')
    if family == "full_rank":
        require_few_coordinates(target, "A full_rank mc.vi")
    else:
        rank = (
            0 if family == "mean_field" else whole_number("rank", _RANK if rank is None else rank)
        )
        rank = min(rank, size)
    if optimizer is not None and not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(f"optimizer must be like optax.adam(0.05), got {optimizer!r}.")
    start = None if init is None else target.space.unconstrain(target.space.as_start(init))
    fixed, start = refuse_derivatives((target, start), _NO_GRADIENT)
    steps = whole_number("max_steps", max_steps)
    fit = _fit(key, fixed, start, rank, optimizer or _natural_steps(), steps)
    if not is_traced(fit) and (failure := fit.problems and fit.report.failure()):
        raise InferenceError(failure)
    return vetted(fit, target)


@cache
def _natural_steps() -> Any:
    import optax  # It would add a third of a second to every import of jaxmc.

    return optax.sgd(0.3)


@partial(jax.jit, static_argnums=(3, 4, 5))
@array_settings()
def _fit(
    key: Key, target: Target, start: Any, rank: int | None, optimizer: Any, max_steps: int
) -> Variational:
    if not target.has_gradient():
        raise TypeError("mc.vi needs a log-density that JAX can differentiate.")
    size, keys = target.space.size, jax.random.split(fast_key(key), 4)
    if start is None:
        points = find_starts(keys[0], target, target.evaluate, _STARTS)
        start = points.free[jnp.nan_to_num(points.log_density, nan=-jnp.inf).argmax()]
    climb = partial(ascend, target=target, optimizer=optimizer, max_steps=max_steps)
    family: Family
    guide: Any = None
    if rank is None or size <= _MOST_DENSE:
        family = FullRank(start, _FIRST_SCALE * jnp.eye(size))
        if rank is not None:
            guide = climb(
                keys[1], family=family, guide=None, pairs=_pairs(size), only_approach=True
            ).family
            family = guide.nearest(rank)
    else:
        basis = (
            standard_normal(keys[1], (size, rank)) / (4 * size) ** 0.5
            if rank
            else jnp.zeros((size, 0))
        )
        family = LowRank(start, jnp.full(size, _FIRST_SCALE), basis)
    end = climb(keys[2], family=family, guide=guide, pairs=_pairs(size if rank is None else 0))
    report = _verdict(keys[3], target, end)
    fitted: Any = end.family
    if isinstance(fitted, FullRank):
        fitted = MultivariateNormal._of(loc=fitted.loc, factor=fitted.factor)
    return Variational(target.space, fitted, report, source_of_sites(target))


def _pairs(dense_size: int) -> int:
    """A dense factor's noise grows with its size over the number of draws."""
    return max(8, min(dense_size // 2, 512))


def _verdict(key: Key, target: Target, end: Ascent) -> Verdict:
    """By importance sampling (Yao, Vehtari, Simpson and Gelman 2018)."""
    family = end.family
    count = int(np.clip(_CHECK_NUMBERS // target.largest_array, *_CHECK_DRAWS))
    offsets = family.offsets(standard_normal(key, (family.noise_size, count)))
    log_ratios = map_points(target.unconstrained_log_density, family.loc[:, None] + offsets)
    inside = jnp.isfinite(log_ratios)
    log_ratios = jnp.where(inside, log_ratios - family.whitened(offsets)[0], -jnp.inf)
    _, k, peak = pareto.smooth(log_ratios)
    elbo, log_evidence = (
        peak + (log_ratios - peak).mean(),
        jax.nn.logsumexp(log_ratios) - math.log(count),
    )
    weights, equal = weighted.normalize(log_ratios)[0], jnp.full(count, 1 / count)
    z = offsets / family.sd()[:, None]
    (mean, sd), (own_mean, own_sd) = (weighted.spread(z, w) for w in (weights, equal))
    noise = jnp.linalg.norm(weights - equal)
    # k̂ has no scale, so it can be high for a fit that is all but exact.
    is_heavy = (k > pareto.LARGEST_K) & (count * noise**2 > _UNEVEN)
    log_evidence = jnp.where(jnp.isfinite(family.sd() ** 2).all(), log_evidence, jnp.nan)
    # With so heavy a tail the estimate is too low, perhaps by as much as the bound is below it.
    error = noise + jnp.where(is_heavy, log_evidence - elbo, 0)
    error += jnp.finfo(error.dtype).eps * (abs(log_evidence) + 10)
    shifts, names = abs(mean - own_mean) + noise, tuple(target.space.coordinate_names())
    shared = log_evidence, error, shifts, sd / own_sd, jnp.zeros(()), names
    return Verdict(
        *shared, k, is_heavy, (~inside).mean(), end.converged, elbo, end.trace, end.steps
    )
