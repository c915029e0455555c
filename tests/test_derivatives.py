"""Derivatives of posterior summaries by the data and the prior."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY
from scipy import special, stats

import jaxmc as mc

N = 200_000


def _poisson_rate(p, shape):
    """A Gamma(shape, 1) prior, not normalized, and a count of 3. It is NaN below zero."""
    return (shape + 2) * jnp.log(p["rate"]) - 2 * p["rate"]


def poisson_rate(shape):
    return mc.Target(_poisson_rate, {"rate": mc.positive()}, shape)


def summaries(draws):
    square = draws.expect(lambda p: jnp.sqrt(p["rate"]) ** 4)
    found = draws.log_evidence, draws.mean()["rate"], square, draws.quantile(0.5)["rate"]
    return jnp.stack(found)


# The posterior is Gamma(5, 2) at shape 2.
MEDIAN = np.diff(stats.gamma([4.999, 5.001], scale=0.5).median())[0] / 0.002
EXPECTED = np.array([special.digamma(5) - np.log(2), 0.5, 11 / 4, MEDIAN])
PROPOSAL = mc.dist.StudentT(4, 2, 1.5)  # Some of its draws are outside the support.


@pytest.mark.parametrize(
    ("solve", "tolerance"),
    [
        (mc.grid, 3e-3),
        (lambda target: mc.grid(target, {"rate": (0, 20)}, 5_000_001, "simpson"), 3e-3),
        # Five standard errors of the noisiest, which is the median's.
        (lambda target: mc.importance(KEY, target, PROPOSAL, num_draws=N), 0.03),
        (lambda target: mc.rejection(KEY, target, PROPOSAL, num_draws=N), 0.03),
    ],
    ids=["grid", "large grid", "importance", "rejection"],
)
def test_by_a_prior_shape(solve, tolerance):
    found = jax.jit(jax.jacrev(lambda shape: summaries(solve(poisson_rate(shape)))))(2.0)
    np.testing.assert_allclose(found, EXPECTED, tolerance)


def test_of_laplace():
    """In log x the mode is at (a + 3) / 2, the curvature is a + 3, and so the evidence follows."""

    def fitted(shape):
        fit = mc.laplace(poisson_rate(shape))
        return jnp.stack([fit.mode["rate"], fit.covariance[0, 0], fit.log_evidence])

    np.testing.assert_allclose(jax.jacrev(fitted)(2.0), [0.5, -1 / 25, np.log(2.5) - 0.1], 1e-3)


@pytest.mark.quick
def test_by_a_bound_and_with_warnings_outside_jit():
    def mean(bound, high):
        target = mc.Target(lambda p: 0 * p["x"], {"x": mc.interval(0, bound)})
        return mc.grid(target, {"x": (0, high)}, 64).mean()["x"]

    assert jax.grad(mean)(3.0, 5) == pytest.approx(0.5, abs=1e-4)
    with pytest.warns(mc.InferenceWarning, match="upper edge"):
        jax.grad(mean)(3.0, 2)
