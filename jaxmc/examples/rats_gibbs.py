"""The growth curves of `rats`, by three samplers built from parts.

python -m jaxmc.examples.rats_gibbs
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

import jaxmc as mc
from jaxmc.examples import rats
from jaxmc.examples.rats import Arrays

VAGUE_MEAN = mc.dist.Normal(0, 1000)
VAGUE_PRECISION = 0.001  # The shape and the rate of each gamma prior.


def draw_coefficients(name: str, key: jax.Array, p: Arrays, data: Arrays) -> jax.Array:
    """The days are centred, so intercepts and slopes are independent given the rest."""
    x = (data["days"] - rats.MIDDLE_DAY) ** (name == "beta")
    precision = p[f"tau_{name}"] + p["tau_y"] * (x @ x)
    mean = (p[f"tau_{name}"] * p[f"mu_{name}"] + p["tau_y"] * (data["weights"] @ x)) / precision
    return mc.dist.Normal(mean, 1 / jnp.sqrt(precision)).sample(key)


def draw_mean(name: str, key: jax.Array, p: Arrays, data: Arrays) -> jax.Array:
    return mc.conjugate.normal_mean(
        VAGUE_MEAN, p[name], 1 / jnp.sqrt(p[f"tau_{name}"])
    ).posterior.sample(key)


def draw_precision(name: str, key: jax.Array, p: Arrays, data: Arrays) -> jax.Array:
    if name == "y":
        days = zip(data["weights"].T, data["days"] - rats.MIDDLE_DAY, strict=True)
        errors = [y - p["alpha"] - p["beta"] * x for y, x in days]
    else:
        errors = [p[name] - p[f"mu_{name}"]]
    shape = VAGUE_PRECISION + len(errors) * len(rats.WEIGHTS) / 2
    rate = VAGUE_PRECISION + jnp.sum(sum(error**2 for error in errors)) / 2
    return mc.dist.Gamma(shape, rate).sample(key)


def samplers(target: mc.Target) -> dict[str, Any]:
    lines = ("alpha", "beta")
    curves = [mc.gibbs(target, partial(draw_coefficients, n), on=n) for n in lines]
    means = [mc.gibbs(target, partial(draw_mean, n), on=f"mu_{n}") for n in lines]
    precisions = [
        mc.gibbs(target, partial(draw_precision, n), on=f"tau_{n}") for n in (*lines, "y")
    ]
    walks = [mc.random_walk(target, on=f"tau_{n}") for n in (*lines, "y")]
    population = mc.nuts(target, on=("mu_alpha", "mu_beta", "tau_alpha", "tau_beta", "tau_y"))
    return {
        "Gibbs": mc.cycle(*curves, *means, *precisions),
        "Metropolis within Gibbs": mc.cycle(*curves, *means, *walks),
        "NUTS within Gibbs": mc.cycle(*curves, population),
    }


def main() -> None:
    for name, kernel in samplers(rats.target()).items():
        print(
            name, mc.sample(jax.random.key(0), kernel).map(rats.population).summary(), "", sep="\n"
        )


if __name__ == "__main__":
    main()
