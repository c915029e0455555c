"""`mc.laplace`: exact on Gaussians, accurate in float32, and an error where there is no mode."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, assert_moments, gaussian, mixture, of_x
from jax.scipy.stats import norm
from scipy import special, stats

import jaxmc as mc


def line(offset):
    x = offset + np.linspace(-5, 5, 100)
    y = 0.5 * (x - offset) + np.random.default_rng(0).normal(size=100)
    return mc.Target(_line, {"intercept": mc.real(), "slope": mc.real()}, {"x": x, "y": y})


def _line(p, data):
    return norm.logpdf(data["y"], p["intercept"] + p["slope"] * data["x"]).sum()


def _shapes(p, data):
    x, y = p["x"]
    terms = [x**2, y**2, (x + 1.3 * y - 1) ** 2, jax.nn.softplus(-y), y, abs(y - 1), y**4]
    return -(data * jnp.stack(terms)).sum()


@pytest.mark.parametrize(
    "factor",
    [
        np.diag([1e-6, 1, 1e3]),
        np.array([[1, 0, 0], [0.9999, 0.01, 0], [-50, 30, 2]]),
        1e8 * np.eye(3),
    ],
)
def test_a_gaussian_is_exact(factor):
    sd = np.linalg.norm(factor, axis=1)
    mean = sd * [3, -20, 30]
    fit = mc.laplace(gaussian(mean, factor))
    np.testing.assert_allclose((fit.mode["x"] - mean) / sd, 0, atol=1e-3)
    np.testing.assert_allclose(
        (fit.covariance - factor @ factor.T) / np.outer(sd, sd), 0, atol=1e-3
    )
    evidence = np.log(np.diag(factor) * math.sqrt(2 * math.pi)).sum()
    assert abs(fit.log_evidence - evidence) < 1e-3
    assert fit.log_evidence_error < 1e-3
    assert_moments(fit.draws(KEY, 20_000), "x", mean, sd)


def test_an_uncentred_line():
    for offset in (2000, -3e4, 1e5, 1e7):
        assert mc.laplace(line(offset)).covariance[1, 1] ** 0.5 == pytest.approx(0.0343, abs=1e-4)
    with pytest.raises(mc.InferenceError, match="flat"):
        mc.laplace(line(1e17))


@pytest.mark.quick
def test_it_is_a_proposal_on_the_users_scale():
    """The logarithm of a Gamma(9, 2) has its mode at log 4.5, with curvature 9."""
    target = of_x(lambda x: 8 * jnp.log(x) - 2 * x, mc.positive())
    fit, twin = mc.laplace(target, init={"x": 1}), stats.lognorm(1 / 3, scale=4.5)
    x = fit.sample(KEY, (5, 2000))["x"]
    assert stats.kstest(x.ravel(), twin.cdf).pvalue > 1e-4
    np.testing.assert_allclose(fit.log_prob({"x": x}), twin.logpdf(x), atol=1e-3)
    assert fit.log_prob({"x": -1}) == -np.inf
    missed = special.gammaln(9) - 9 * math.log(2) - fit.log_evidence
    assert missed < fit.log_evidence_error < 4 * missed
    assert_moments(fit.draws(KEY, 20_000).map(lambda p: {"x": p["x"]}), "x", 4.5, 1.5)
    with pytest.raises(ValueError, match="outside its support"):
        mc.laplace(target, init={"x": -1})


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1, -1, 0, 0, 0, 0, 0], r"curves upward along x\[1\]"),
        ([1, 0, 0, 0, 0, 0, 0], r"flat along x\[1\]"),
        ([0, 0, 1, 0, 0, 0, 0], r"flat along x\[0\], x\[1\]"),
        ([1, 0, 0, 1, 0, 0, 0], r"flat.*x\[1\]|x\[1\].*flat"),
        ([1, 0, 0, 0, 1, 0, 0], r"x\[1\]"),
        ([1, 0, 0, 0, 0, 1, 0], r"x\[1\]"),
        ([1, 0, 0, 0, 0, 0, 1], r"x\[1\]"),
    ],
    ids=["saddle", "unused", "collinear", "separated", "unbounded", "kink", "quartic"],
)
def test_no_mode_is_an_error(weights, message):
    with pytest.raises(mc.InferenceError, match=message):
        mc.laplace(mc.Target(_shapes, {"x": mc.real(2)}, np.array(weights, float)))


def test_under_jit_a_failure_is_nan_and_a_problem():
    weights = jnp.array([[1.0, 2, 0, 0, 0, 0, 0], [1, -1, 0, 0, 0, 0, 0]])
    fits = jax.vmap(lambda w: mc.laplace(mc.Target(_shapes, {"x": mc.real(2)}, w)))(weights)
    np.testing.assert_allclose(fits.log_evidence, [math.log(math.pi / 2**0.5), np.nan], rtol=1e-5)
    assert [problem[:21] for problem in fits.problems] == ["Run 1: The fit failed"]


def test_says_when_a_gaussian_will_not_do():
    with pytest.warns(mc.InferenceWarning, match="other modes, with about 30%"):
        assert mc.laplace(mixture([0.3, 0.7], [-10, 10], [1, 1], size=1)).mode[
            "x"
        ] == pytest.approx(10)
    with pytest.warns(mc.InferenceWarning, match="far from Gaussian"):
        mc.laplace(mixture([0.6, 0.4], [0, 0], [1, 5], size=1))


@pytest.mark.quick
def test_refusals():
    with pytest.raises(ValueError, match="x is discrete"):
        mc.laplace(of_x(lambda x: -x, mc.discrete([1, 2])))
    with pytest.raises(ValueError, match="up to 4,000"):
        mc.laplace(of_x(norm.logpdf, mc.real(5000)))
