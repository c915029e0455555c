"""The growth curves of `rats`, where a rat's intercept and slope are correlated.

python -m jaxmc.examples.rats_correlated
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxmc as mc
from jaxmc import conjugate, dist
from jaxmc.examples import rats
from jaxmc.examples.rats import Arrays

MEAN_PRIOR = dist.MultivariateNormal([0, 0], 1000**2 * np.eye(2))
COV_PRIOR = dist.InverseWishart(2, np.diag([200, 0.2]))
NOISE_PRIOR = dist.InverseGamma(0.001, 0.001)


def log_prior(p: Arrays, data: Arrays) -> jax.Array:
    return (
        dist.MultivariateNormal(p["mean"], p["cov"]).log_prob(p["lines"]).sum()
        + MEAN_PRIOR.log_prob(p["mean"])
        + COV_PRIOR.log_prob(p["cov"])
        + NOISE_PRIOR.log_prob(p["sigma2"])
    )


def log_likelihood(p: Arrays, data: Arrays) -> jax.Array:
    return dist.Normal(p["lines"] @ data["X"].T, p["sigma2"] ** 0.5).log_prob(data["weights"])


def target() -> mc.Target:
    params = {
        "lines": mc.real((len(rats.WEIGHTS), 2)),
        "mean": mc.real(2),
        "cov": mc.covariance(2),
        "sigma2": mc.positive(),
    }
    design = np.stack([np.ones(len(rats.DAYS)), rats.DAYS - rats.MIDDLE_DAY], axis=1)
    return mc.Target.bayes(
        log_prior, log_likelihood, params, {"X": design, "weights": rats.WEIGHTS}
    )


def draw_lines(key: jax.Array, p: Arrays, data: Arrays) -> jax.Array:
    prior, sd = dist.MultivariateNormal(p["mean"], p["cov"]), p["sigma2"] ** 0.5
    each_rat = jax.vmap(lambda y: conjugate.linear_regression(data["X"], y, prior, sd=sd).posterior)
    return each_rat(data["weights"]).sample(key)


def draw_mean(key: jax.Array, p: Arrays, data: Arrays) -> jax.Array:
    return conjugate.multivariate_normal_mean(MEAN_PRIOR, p["lines"], p["cov"]).posterior.sample(
        key
    )


def draw_cov(key: jax.Array, p: Arrays, data: Arrays) -> jax.Array:
    fit = conjugate.multivariate_normal_covariance(COV_PRIOR, p["lines"], p["mean"])
    return fit.posterior.sample(key)


def draw_sigma2(key: jax.Array, p: Arrays, data: Arrays) -> jax.Array:
    fit = conjugate.normal_variance(NOISE_PRIOR, data["weights"], p["lines"] @ data["X"].T)
    return fit.posterior.sample(key)


def sampler(target: mc.Target) -> Any:
    draws = {"lines": draw_lines, "mean": draw_mean, "cov": draw_cov, "sigma2": draw_sigma2}
    return mc.cycle(*(mc.gibbs(target, draw, on=name) for name, draw in draws.items()))


def population(p: Arrays) -> Arrays:
    sds = jnp.sqrt(jnp.diag(p["cov"]))
    correlation = p["cov"][0, 1] / sds.prod()
    return {"mean": p["mean"], "sds": sds, "correlation": correlation, "sigma": p["sigma2"] ** 0.5}


def main() -> None:
    print(mc.sample(jax.random.key(0), sampler(target())).map(population).summary())


if __name__ == "__main__":
    main()
