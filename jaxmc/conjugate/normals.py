"""Conjugate updates for normal observations: the mean, the variance, or both."""

import math
from typing import Any

from jaxmc.compilation import array_settings
from jaxmc.conjugate.update import Update, as_prior, beside, given, observed, total
from jaxmc.dist import InverseGamma, Normal, NormalInverseGamma, StudentT
from jaxmc.dist.arguments import FINITE, POSITIVE, Array, broadcast, require
from jaxmc.dist.base import Shape
from jaxmc.dist.special import log, log_gamma_ratio
from jaxmc.trees import namespace

LOG_2PI = math.log(2 * math.pi)


@array_settings()
def normal_mean(prior: Normal, y: Any, sd: Any) -> Update[Normal]:
    """The mean of y ~ Normal(mean, sd). `predict(sd)` gives a new observation with another sd."""
    prior = as_prior(prior, Normal)
    shape = prior.batch_shape
    y = observed("y", y, FINITE, shape)
    sd = beside(y, "sd", sd, POSITIVE)
    # Relative to the prior's, precisions stay in range whatever the units.
    weight, centre, squares = _moments(y, (prior.scale / sd) ** 2, shape)
    loc, gap = _combine(prior.loc, 1, centre, weight)
    posterior = Normal(loc, prior.scale / (1 + weight) ** 0.5)

    def log_evidence() -> Array:
        constants = total(broadcast(LOG_2PI + 2 * log(sd), y.shape), shape)
        return -(constants + log(1 + weight) + (squares + gap) / prior.scale**2) / 2

    return Update(posterior, _at_sd, lambda: _at_sd(posterior, sd), log_evidence)


@array_settings()
def normal_variance(prior: InverseGamma, y: Any, mean: Any) -> Update[InverseGamma]:
    """The variance of y ~ Normal(mean, √variance). `predict(mean)` gives a new observation."""
    hint = " A Gamma(a, b) on the precision is an InverseGamma(a, b) on the variance."
    prior = as_prior(prior, InverseGamma, hint=hint)
    shape = prior.batch_shape
    y = observed("y", y, FINITE, shape)
    mean = beside(y, "mean", mean, FINITE)
    count, squares = _count(y, shape), total((y - mean) ** 2, shape)
    posterior = InverseGamma(prior.shape + count / 2, prior.scale + squares / 2)
    return Update(
        posterior,
        _at_mean,
        lambda: _at_mean(posterior, mean),
        lambda: log_variance_evidence(prior.shape, prior.scale, count, squares),
    )


@array_settings()
def normal(y: Any, prior: NormalInverseGamma | None = None) -> Update[NormalInverseGamma]:
    """The mean and variance of normal observations. By default the prior is ∝ 1 / σ².

    >>> fit = normal([93, 112, 122, 135, 122, 150, 118, 90, 124, 114])
    >>> fit.posterior.sigma2
    InverseGamma(shape=4.5, scale=1421)
    """
    if prior is None:
        posterior = _under_flat_prior(given("y", y, FINITE))
        return Update(posterior, _observation, lambda: _observation(posterior), lambda: None)
    before = as_prior(prior, NormalInverseGamma)
    y = observed("y", y, FINITE, before.batch_shape)
    count, centre, squares = _moments(y, None, before.batch_shape)
    loc, gap = _combine(before.loc, before.count, centre, count)
    posterior = NormalInverseGamma(
        loc, before.count + count, before.shape + count / 2, before.scale + (squares + gap) / 2
    )

    def log_evidence() -> Array:
        of_variance = log_variance_evidence(before.shape, before.scale, count, squares + gap)
        return of_variance + log(before.count / posterior.count) / 2

    return Update(posterior, _observation, lambda: _observation(posterior), log_evidence)


def log_variance_evidence(shape: Array, scale: Array, count: Array, squares: Array) -> Array:
    """Of `count` normals with this sum of `squares`, under an inverse gamma on their variance."""
    growth = namespace(squares, scale).log1p(squares / (2 * scale))
    each = log(shape) - log(scale) - growth - LOG_2PI
    return log_gamma_ratio(shape, count / 2) + count / 2 * each - shape * growth


def _under_flat_prior(y: Array) -> NormalInverseGamma:
    advice = "Under the prior ∝ 1/σ² the posterior is then improper: pass prior=."
    if y.size < 2:
        raise ValueError(f"y needs at least 2 observations, got {y.size}. {advice}")
    count, centre, squares = _moments(y, None, ())
    squares = require(y.min() < y.max(), squares, lambda: f"Every y is {centre}. {advice}")
    return NormalInverseGamma(centre, count, (count - 1) / 2, squares / 2)


def _count(y: Array, shape: Shape) -> int:
    return math.prod(y.shape[: y.ndim - len(shape)])


def _moments(y: Array, weights: Array | None, shape: Shape) -> tuple[Array, Array, Array]:
    """The total weight, the mean, and the sum of squares about it."""
    if weights is not None and weights.ndim <= len(shape):  # The same for every observation.
        count, centre, squares = _moments(y, None, shape)
        return count * weights, centre, squares * weights

    def weighted(x: Array) -> Array:
        return total(x if weights is None else weights * x, shape)

    weight = _count(y, shape) if weights is None else total(broadcast(weights, y.shape), shape)
    divisor = weight + (weight == 0)
    rough = weighted(y) / divisor
    # A second pass makes up for what the first sum lost to rounding.
    deviations = y - rough
    correction = weighted(deviations) / divisor
    return weight, rough + correction, weighted((deviations - correction) ** 2)


def _combine(a: Array, a_weight: Array, b: Array, b_weight: Array) -> tuple[Array, Array]:
    """The weighted mean of two centres, and their sum of squares about it."""
    xp, both = namespace(a, a_weight, b, b_weight), a_weight + b_weight
    mean = xp.where(
        b_weight < a_weight, a + b_weight / both * (b - a), b + a_weight / both * (a - b)
    )
    return mean, a_weight * (b_weight / both) * (a - b) ** 2


def _at_sd(posterior: Normal, sd: Any) -> Normal:
    sd = given("sd", sd, POSITIVE)
    return Normal(posterior.loc, namespace(posterior.scale, sd).hypot(posterior.scale, sd))


def _at_mean(posterior: InverseGamma, mean: Any) -> StudentT:
    return StudentT(2 * posterior.shape, mean, (posterior.scale / posterior.shape) ** 0.5)


def _observation(posterior: NormalInverseGamma) -> StudentT:
    mu = posterior.mu
    return StudentT(mu.df, mu.loc, mu.scale * (1 + posterior.count) ** 0.5)
