"""Conjugate updates for normal vectors: the two conditionals of a Gibbs sampler."""

import math
from typing import Any

import numpy as np

from jaxmc.compilation import array_settings
from jaxmc.conjugate.least_squares import inverse_of_lower, with_prior
from jaxmc.conjugate.normals import LOG_2PI
from jaxmc.conjugate.update import Update, as_prior, beside, given
from jaxmc.dist import InverseWishart, MultivariateNormal, MultivariateT
from jaxmc.dist.arguments import FINITE, Array, cholesky
from jaxmc.dist.multivariate import gram, log_diagonal
from jaxmc.dist.special import log, log_gamma_ratio


@array_settings()
def multivariate_normal_mean(
    prior: MultivariateNormal, y: Any, cov: Any
) -> Update[MultivariateNormal]:
    """The mean of the rows of `y`, given their covariance. `predict(cov)` gives a new row."""
    prior = as_prior(prior, MultivariateNormal, single=True)
    size = len(prior.loc)
    y, noise = _as_rows(y, size), cholesky("cov", cov, size)
    if noise.ndim > 2:
        raise ValueError(f"cov must be one matrix, got shape {noise.shape}.")
    whiten, count = inverse_of_lower(noise), len(y)
    centre = y.sum(0) / max(count, 1)
    design = count**0.5 * whiten
    fit, shrinkage = with_prior(prior.loc, prior.factor, design, design @ centre)
    posterior = MultivariateNormal._from(loc=fit.coefficients, factor=fit.factor)

    def log_evidence() -> Array:
        squares = fit.squares + (((y - centre) @ whiten.T) ** 2).sum()
        return -count * (size * LOG_2PI / 2 + log_diagonal(noise).sum()) - squares / 2 - shrinkage

    return Update(posterior, _at_cov, lambda: _at_cov(posterior, gram(noise)), log_evidence)


@array_settings()
def multivariate_normal_covariance(
    prior: InverseWishart, y: Any, mean: Any
) -> Update[InverseWishart]:
    """The covariance of the rows of `y`, given their mean. `predict(mean)` gives a new row."""
    hint = " A Wishart(df, V) on the precision is an InverseWishart(df, inv(V)) on the covariance."
    prior = as_prior(prior, InverseWishart, single=True, hint=hint)
    size = len(prior.factor)
    y = _as_rows(y, size)
    mean, count = beside(y, "mean", mean, FINITE), len(y)
    posterior = InverseWishart(prior.df + count, prior.scale + gram((y - mean).T))

    def log_evidence() -> Array:
        shapes, log_widths = (prior.df - np.arange(size)) / 2, log_diagonal(posterior.factor)
        terms = log_gamma_ratio(shapes, count / 2) + count * (
            log(shapes / math.pi) / 2 - log_widths
        )
        return (terms - prior.df * (log_widths - log_diagonal(prior.factor))).sum()

    return Update(posterior, _at_mean, lambda: _at_mean(posterior, mean), log_evidence)


def _as_rows(y: Any, size: int) -> Array:
    y = given("y", y, FINITE)
    if y.shape[-1:] != (size,):
        raise ValueError(f"y has shape {y.shape}, but needs rows of length {size}, like the prior.")
    return y.reshape(-1, size)


def _at_cov(posterior: MultivariateNormal, cov: Any) -> MultivariateNormal:
    noise = gram(cholesky("cov", cov, posterior.loc.shape[-1]))
    return MultivariateNormal(posterior.loc, posterior.cov + noise)


def _at_mean(posterior: InverseWishart, mean: Any) -> MultivariateT:
    size = posterior.factor.shape[-1]
    df, loc = posterior.df - size + 1, given("mean", mean, FINITE) + np.zeros(size)
    return MultivariateT._from(df=df, loc=loc, factor=posterior.factor / df[..., None, None] ** 0.5)
