"""Targets with exact draws, and conditionals for them."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxmc as mc

EXACT = 20_000
RHO = 0.9


def _pair(p):
    return -(p["a"] ** 2 - 2 * RHO * p["a"] * p["b"] + p["b"] ** 2) / (2 * (1 - RHO**2))


# Two standard normals with correlation RHO.
PAIR = mc.Target(_pair, {"a": mc.real(), "b": mc.real()})
CONDITIONAL_SD = (1 - RHO**2) ** 0.5


def exact_pairs(count=EXACT):
    a, z = np.random.default_rng(0).normal(size=(2, count))
    return {"a": a, "b": RHO * a + CONDITIONAL_SD * z}


def given(name, sd=CONDITIONAL_SD):
    return lambda key, p: RHO * p[name] + sd * jax.random.normal(key)


def _hierarchy(p):
    prior = (2 + p["k"]) * jnp.log(p["rate"]) - p["rate"] - jax.lax.lgamma(3.0 + p["k"])
    return prior + jnp.log(p["k"]) + (jnp.log(p["rate"]) - p["rate"] * p["x"]).sum()


# P(k) ∝ k on 1..3, rate ~ Gamma(3 + k), and two x ~ Exponential(rate).
HIERARCHY = mc.Target(
    _hierarchy, {"k": mc.discrete([1, 2, 3]), "rate": mc.positive(), "x": mc.positive(2)}
)


def exact_hierarchy(count=EXACT):
    rng = np.random.default_rng(1)
    k = rng.choice([1, 2, 3], count, p=np.arange(1, 4) / 6)
    rate = rng.gamma(3 + k)
    return {"k": k, "rate": rate, "x": rng.exponential(size=(count, 2)) / rate[:, None]}


def draw_rate(key, p):
    return mc.dist.Gamma(5 + p["k"], 1 + p["x"].sum()).sample(key)


def stretch_rate(key, p):
    return p["rate"] * jnp.exp(0.7 * jax.random.normal(key))


def log_stretch(value, p):
    return -((jnp.log(value / p["rate"]) / 0.7) ** 2) / 2 - jnp.log(value)
