"""Bayesian computation in JAX."""

from jaxmc import conjugate, diagnostics, dist, plot
from jaxmc.approximate.laplace import laplace
from jaxmc.approximate.vi import vi
from jaxmc.chains.drivers import run, warmup
from jaxmc.chains.invariance import check_kernel
from jaxmc.chains.jump import expected_squared_jump
from jaxmc.chains.sample import sample
from jaxmc.checks.bridge import evidence
from jaxmc.checks.loo import loo
from jaxmc.draws.draws import Draws
from jaxmc.draws.sensitivity import sensitivity
from jaxmc.failure import InferenceError, InferenceWarning
from jaxmc.integrate.abc import abc
from jaxmc.integrate.direct import direct
from jaxmc.integrate.importance import importance
from jaxmc.integrate.quadrature.grid import grid
from jaxmc.integrate.rejection import rejection
from jaxmc.integrate.smc import smc
from jaxmc.kernels.base import State
from jaxmc.kernels.compose import cycle, mixture, repeat
from jaxmc.kernels.directed import random_walk, slice_sampler
from jaxmc.kernels.gibbs import gibbs
from jaxmc.kernels.hmc import hmc, mala
from jaxmc.kernels.metropolis import independence, metropolis
from jaxmc.kernels.nuts import nuts
from jaxmc.kernels.user import move
from jaxmc.loading import load
from jaxmc.model.declare import (
    correlation,
    covariance,
    interval,
    ordered,
    positive,
    real,
    simplex,
)
from jaxmc.model.discrete import discrete
from jaxmc.model.target import Target

__version__ = "0.1.0"

__all__ = [
    "Draws",
    "InferenceError",
    "InferenceWarning",
    "State",
    "Target",
    "abc",
    "check_kernel",
    "conjugate",
    "correlation",
    "covariance",
    "cycle",
    "diagnostics",
    "direct",
    "discrete",
    "dist",
    "evidence",
    "expected_squared_jump",
    "gibbs",
    "grid",
    "hmc",
    "importance",
    "independence",
    "interval",
    "laplace",
    "load",
    "loo",
    "mala",
    "metropolis",
    "mixture",
    "move",
    "nuts",
    "ordered",
    "plot",
    "positive",
    "random_walk",
    "real",
    "rejection",
    "repeat",
    "run",
    "sample",
    "sensitivity",
    "simplex",
    "slice_sampler",
    "smc",
    "vi",
    "warmup",
]
