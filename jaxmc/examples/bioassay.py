"""One dose-response posterior, five ways. The data are those of Racine, Grieve, Flühler and Smith
(1986), as in section 3.7 of Gelman et al., Bayesian Data Analysis.

python -m jaxmc.examples.bioassay
"""

import math

import jax
import jax.numpy as jnp
from jax.scipy.stats import norm

import jaxmc as mc

Arrays = dict[str, jax.Array]

ANIMALS = 5
DEATHS = [0, 1, 3, 5]
DATA = {
    "log_dose": [-0.86, -0.30, -0.05, 0.73],
    "deaths": DEATHS,
    "log_ways": [math.log(math.comb(ANIMALS, deaths)) for deaths in DEATHS],
}


def log_likelihood(p: Arrays, data: Arrays) -> jax.Array:
    logit = p["alpha"] + p["beta"] * data["log_dose"]
    return data["log_ways"] + data["deaths"] * logit - ANIMALS * jax.nn.softplus(logit)


def normal_prior(p: Arrays, data: Arrays) -> jax.Array:
    return norm.logpdf(p["alpha"], 0, 2) + norm.logpdf(p["beta"], 10, 10)


def flat_prior(p: Arrays, data: Arrays) -> jax.Array:
    return jnp.zeros(())


def target(flat: bool = False) -> mc.Target:
    params = {"alpha": mc.real(), "beta": mc.real()}
    return mc.Target.bayes(flat_prior if flat else normal_prior, log_likelihood, params, DATA)


def solutions(key: jax.Array, target: mc.Target) -> dict[str, mc.Draws]:
    keys = jax.random.split(key, 4)
    return {
        "grid": mc.grid(target),
        "rejection": mc.rejection(keys[0], target, num_draws=10_000),
        "importance": mc.importance(keys[1], target, num_draws=10_000),
        "Laplace": mc.laplace(target).draws(keys[2], 10_000),
        "MCMC": mc.sample(keys[3], target),
    }


def main() -> None:
    for method, draws in solutions(jax.random.key(0), target()).items():
        print(f"\n{method}\n{draws.summary()}")


if __name__ == "__main__":
    main()
