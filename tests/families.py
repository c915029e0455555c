"""Each scalar distribution beside its SciPy twin, at seeded random parameters."""

import math

import jax.numpy as jnp
import numpy as np
from scipy import stats

from jaxmc import dist

TWINS = {
    dist.Normal: stats.norm,
    dist.StudentT: stats.t,
    dist.Uniform: lambda low, high: stats.uniform(low, high - low),
    dist.TruncatedNormal: lambda m, s, a, b: stats.truncnorm((a - m) / s, (b - m) / s, m, s),
    dist.Gamma: lambda shape, rate: stats.gamma(shape, scale=1 / rate),
    dist.InverseGamma: lambda shape, scale: stats.invgamma(shape, scale=scale),
    dist.Beta: stats.beta,
    dist.Poisson: stats.poisson,
    dist.Binomial: stats.binom,
    dist.NegativeBinomial: stats.nbinom,
    dist.BetaBinomial: stats.betabinom,
}
COUNTS = [dist.Poisson, dist.Binomial, dist.NegativeBinomial, dist.BetaBinomial]
CONTINUOUS = [family for family in TWINS if family not in COUNTS]

ORDINARY = {
    dist.Normal: (1.5, 2.0),
    dist.StudentT: (4.5, 1.0, 2.0),
    dist.Uniform: (-1.0, 2.5),
    dist.TruncatedNormal: (0.5, 2.0, -1.0, 4.0),
    dist.Gamma: (2.5, 1.5),
    dist.InverseGamma: (5.5, 3.0),
    dist.Beta: (2.5, 0.75),
    dist.Poisson: (4.5,),
    dist.Binomial: (12, 0.375),
    dist.NegativeBinomial: (3.5, 0.375),
    dist.BetaBinomial: (12, 2.5, 1.5),
}


def name(family):
    return getattr(family, "__name__", None)


def rounded(x):
    """As JAX will hold it, so that SciPy gets the same numbers."""
    return np.asarray(x, jnp.result_type(float)).astype(float)


def random_parameters(family, rng, count, smallest=1e-2, largest=1e5):
    """Half are ordinary, and half spread over the whole range of magnitudes."""

    def sizes(low=smallest, high=largest):
        wide = rng.uniform(math.log(low), math.log(high), count)
        return np.exp(np.where(np.arange(count) % 2, wide, rng.uniform(-1, 3, count)))

    scale, p = sizes(1e-12, 1e12), 1 / (1 + sizes(1e-4, largest))
    loc, low = scale * rng.normal(size=count), scale * rng.normal(size=count) * sizes(0.1, 10)
    high = low + scale * sizes(1e-2, 10)
    side = np.arange(count) % 5
    bounds = np.where(side == 0, -np.inf, low), np.where(side == 1, np.inf, high)
    parameters = {
        dist.Normal: (loc, scale),
        dist.StudentT: (sizes(0.3), loc, scale),
        dist.Uniform: (low, high),
        dist.TruncatedNormal: (loc, scale, *bounds),
        dist.Gamma: (sizes(), scale),
        dist.InverseGamma: (sizes(), scale),
        dist.Beta: (sizes(), sizes()),
        dist.Poisson: (sizes(),),
        dist.Binomial: (np.ceil(sizes()), p),
        dist.NegativeBinomial: (sizes(), np.maximum(p, 0.05)),
        dist.BetaBinomial: (np.ceil(sizes(1, 300)), sizes(), sizes()),
    }
    return tuple(map(rounded, parameters[family]))
