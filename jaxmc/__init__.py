"""Bayesian computation in JAX."""

from jaxmc import conjugate, dist
from jaxmc.chains.drivers import run, warmup
from jaxmc.chains.sample import sample
from jaxmc.draws.draws import Draws
from jaxmc.failure import InferenceError, InferenceWarning
from jaxmc.integrate.direct import direct
from jaxmc.kernels.base import State
from jaxmc.kernels.hmc import hmc
from jaxmc.model.supports import (
    correlation,
    covariance,
    interval,
    ordered,
    positive,
    real,
    simplex,
)
from jaxmc.model.target import Target

__all__ = [
    "Draws",
    "InferenceError",
    "InferenceWarning",
    "State",
    "Target",
    "conjugate",
    "correlation",
    "covariance",
    "direct",
    "dist",
    "hmc",
    "interval",
    "ordered",
    "positive",
    "real",
    "run",
    "sample",
    "simplex",
    "warmup",
]
