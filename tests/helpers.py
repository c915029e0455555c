"""Targets that many tests share, so that each compiles once, and checks by Monte Carlo error."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxmc as mc

KEY = jax.random.key(0)
# Passed by chance once in two million comparisons.
STANDARD_ERRORS = 5


def _gaussian(p, data):
    z = data["whitener"] @ (p["x"] - data["mean"])
    return -z @ z / 2


def gaussian(mean=(0, 0, 0), factor=None):
    """N(mean, factor factorᵀ)."""
    mean = np.asarray(mean, float)
    whitener = np.eye(len(mean)) if factor is None else np.linalg.inv(factor)
    return mc.Target(_gaussian, {"x": mc.real(len(mean))}, {"mean": mean, "whitener": whitener})


def _mixture(p, data):
    z = (p["x"] - data["means"]) / data["sds"][:, None]
    terms = jnp.log(data["masses"]) - (z**2).sum(1) / 2 - z.shape[1] * jnp.log(data["sds"])
    return jax.nn.logsumexp(terms)


def mixture(masses, centres, sds, size=10):
    """Spherical Gaussians, centred along the first axis."""
    data = {"masses": np.array(masses, float), "sds": np.array(sds, float)}
    data["means"] = np.outer(centres, np.eye(size)[0])
    return mc.Target(_mixture, {"x": mc.real(size)}, data)


def of_x(log_density, support):
    return mc.Target(lambda p: jnp.sum(log_density(p["x"])), {"x": support})


def assert_mean(draws, fn, expected):
    """The mean of `fn(position)` is `expected`, within its Monte Carlo error."""
    mapped = draws.map(fn)
    error = (np.asarray(mapped.mean()) - expected) / np.asarray(mapped.mcse())
    assert np.all(abs(error) < STANDARD_ERRORS), f"{error} standard errors from {expected}"


def assert_average(x, expected):
    """The same, for independent draws along the first axis."""
    x = np.asarray(x, float)
    error, bound = abs(x.mean(0) - expected), STANDARD_ERRORS * x.std(0) / len(x) ** 0.5
    assert (error <= bound + 1e-6).all(), f"{x.mean(0)} is not {expected}, within {bound}"


def assert_moments(draws, name, mean, sd):
    mean, sd = np.asarray(mean, float), np.asarray(sd, float)
    assert_mean(draws, lambda p: (p[name] - mean) / sd, 0)
    assert_mean(draws, lambda p: ((p[name] - mean) / sd) ** 2, 1)


def smallest_ess(draws):
    return min(np.nanmin(x) for x in jax.tree.leaves((draws.ess(), draws.ess("sd"))))


def autoregressive(seed, chains, draws, coefficient, shape=()):
    """Stationary AR(1) chains with unit variance."""
    x = np.random.default_rng(seed).normal(size=(chains, draws, *shape))
    for t in range(1, draws):
        x[:, t] = coefficient * x[:, t - 1] + np.sqrt(1 - coefficient**2) * x[:, t]
    return x


def python(*arguments, devices=1, **options):
    """Another process, which can import the tests' modules."""
    tests = Path(__file__).parent
    paths = os.pathsep.join([str(tests), str(tests.parent)])
    own = {"PYTHONPATH": paths, "JAX_NUM_CPU_DEVICES": str(devices), "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.Popen(
        command, env=os.environ | own, stdout=subprocess.PIPE, text=True, **options
    )


def output_of(process):
    try:
        output = process.communicate(timeout=900)[0]
    finally:
        process.kill()
    assert process.returncode == 0, output
    return output


def assert_identical(draws, expected):
    """Bit for bit, with the same report."""
    assert jax.tree.structure(draws) == jax.tree.structure(expected)
    for x, y in zip(*map(jax.tree.leaves, (draws, expected)), strict=True):
        np.testing.assert_array_equal(x, y, strict=True)
