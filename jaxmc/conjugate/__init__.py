"""Posteriors in closed form."""

from jaxmc.conjugate.counts import beta_binomial, dirichlet_multinomial, gamma_poisson
from jaxmc.conjugate.multivariate import multivariate_normal_covariance, multivariate_normal_mean
from jaxmc.conjugate.normals import normal, normal_mean, normal_variance
from jaxmc.conjugate.regression import linear_regression
from jaxmc.conjugate.update import Update

__all__ = [
    "Update",
    "beta_binomial",
    "dirichlet_multinomial",
    "gamma_poisson",
    "linear_regression",
    "multivariate_normal_covariance",
    "multivariate_normal_mean",
    "normal",
    "normal_mean",
    "normal_variance",
]
