"""When did a rate change? A discrete parameter, on counts simulated with a change in year 40.

python -m jaxmc.examples.change_point
"""

import jax
import jax.numpy as jnp
import numpy as np

import jaxmc as mc

Arrays = dict[str, jax.Array]

RATE_PRIOR = mc.dist.Gamma(1, 0.5)
COUNTS = np.random.default_rng(0).poisson(np.where(np.arange(100) < 40, 3.0, 1.2))


def log_density(p: Arrays, counts: jax.Array) -> jax.Array:
    rates = jnp.where(jnp.arange(len(counts)) < p["year"], p["early"], p["late"])
    prior = RATE_PRIOR.log_prob(p["early"]) + RATE_PRIOR.log_prob(p["late"])
    return prior + (counts * jnp.log(rates) - rates).sum()


def target() -> mc.Target:
    year = mc.discrete(range(1, len(COUNTS)))
    params = {"year": year, "early": mc.positive(), "late": mc.positive()}
    return mc.Target(log_density, params, COUNTS)


def main() -> None:
    # This enumerates the year and runs HMC on the rates.
    print(mc.sample(jax.random.key(0), target()).summary())


if __name__ == "__main__":
    main()
