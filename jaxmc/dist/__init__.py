"""Distributions for conjugate posteriors, Gibbs conditionals and proposals."""

from jaxmc.dist.base import Distribution
from jaxmc.dist.categorical import Categorical
from jaxmc.dist.counts import BetaBinomial, Binomial, NegativeBinomial, Poisson
from jaxmc.dist.gamma import Beta, Dirichlet, Gamma, InverseGamma
from jaxmc.dist.joint import MultivariateNormalInverseGamma, NormalInverseGamma
from jaxmc.dist.location_scale import Normal, StudentT, Uniform
from jaxmc.dist.multivariate import InverseWishart, MultivariateNormal, MultivariateT, Wishart
from jaxmc.dist.truncated import TruncatedNormal

__all__ = [
    "Beta",
    "BetaBinomial",
    "Binomial",
    "Categorical",
    "Dirichlet",
    "Distribution",
    "Gamma",
    "InverseGamma",
    "InverseWishart",
    "MultivariateNormal",
    "MultivariateNormalInverseGamma",
    "MultivariateT",
    "NegativeBinomial",
    "Normal",
    "NormalInverseGamma",
    "Poisson",
    "StudentT",
    "TruncatedNormal",
    "Uniform",
    "Wishart",
]
