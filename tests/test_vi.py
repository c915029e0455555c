"""Variational fits against the best Gaussian of each family, where that is known."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import KEY, STANDARD_ERRORS, assert_moments, gaussian, of_x
from jax.scipy.stats import norm
from scipy import special

import jaxmc as mc

MEAN = np.array([300.0, -0.01, 5.0])
FACTOR = np.array([[100], [1e-3], [1]]) * np.array([[1, 0, 0], [-0.99, 0.14, 0], [0.5, 0.5, 0.7]])
COVARIANCE = FACTOR @ FACTOR.T
SD = np.diag(COVARIANCE) ** 0.5


def log_volume(factor):
    return np.linalg.slogdet(factor)[1] + len(factor) * np.log(2 * np.pi) / 2


def assert_recovers(fit, mean, factor, tolerance):
    np.testing.assert_allclose(np.linalg.solve(factor, fit.mode["x"] - mean), 0, atol=tolerance)
    whitened = np.linalg.solve(factor, np.asarray(fit.unconstrained.factor, float))
    np.testing.assert_allclose(whitened @ whitened.T, np.eye(len(mean)), atol=2 * tolerance)


@pytest.mark.quick
@pytest.mark.parametrize("optimizer", [None, optax.adam(0.02)], ids=["default", "adam"])
def test_full_rank_recovers_a_badly_scaled_correlated_gaussian(optimizer):
    fit = mc.vi(KEY, gaussian(MEAN, FACTOR), optimizer=optimizer)
    assert_recovers(fit, MEAN, FACTOR, 0.005)
    assert fit.elbo == pytest.approx(log_volume(FACTOR), abs=1e-3)
    assert abs(fit.log_evidence - log_volume(FACTOR)) < STANDARD_ERRORS * fit.log_evidence_error
    assert len(fit.elbo_trace) == fit.report.steps < 1000
    assert fit.elbo_trace[0] < fit.elbo_trace[-1] == pytest.approx(float(fit.elbo), abs=0.01)


def test_mean_field_finds_the_conditional_sds_and_says_that_they_are_too_small():
    with pytest.warns(mc.InferenceWarning, match="Pareto k|far from Gaussian"):
        fit = mc.vi(KEY, gaussian(MEAN, FACTOR), "mean_field")
    np.testing.assert_allclose((fit.mode["x"] - MEAN) / SD, 0, atol=0.01)
    conditional = np.diag(np.linalg.inv(COVARIANCE)) ** -0.5
    np.testing.assert_allclose(np.diag(fit.covariance) ** 0.5, conditional, rtol=0.08)


@pytest.mark.parametrize("size", [12, 300])
def test_low_rank_recovers_a_factor_model(size):
    rng = np.random.default_rng(0)
    scale, basis = np.exp(2 * rng.normal(size=size)), rng.normal(size=(size, 2)) * 4 / size**0.5
    factor = scale[:, None] * np.linalg.cholesky(np.eye(size) + basis @ basis.T)
    mean = 20 * scale * rng.normal(size=size)
    fit = mc.vi(KEY, gaussian(mean, factor), rank=2)
    assert_recovers(fit, mean, factor, 0.05)
    x = fit.sample(KEY, 5)
    white = np.linalg.solve(fit.unconstrained.factor, (x["x"] - fit.mode["x"]).T)
    expected = -(white**2).sum(0) / 2 - log_volume(np.asarray(fit.unconstrained.factor))
    np.testing.assert_allclose(fit.log_prob(x), expected, atol=0.01)


def test_the_best_log_normal_for_a_gamma_and_its_uses():
    target = of_x(lambda x: 9 * jnp.log(x) - 2 * x, mc.positive())
    fit = mc.vi(KEY, target)
    assert fit.covariance[0, 0] == pytest.approx(0.1, rel=0.05)
    assert np.log(fit.mode["x"]) == pytest.approx(np.log(5) - 0.05, abs=0.01)
    assert fit.elbo < special.gammaln(10) - 10 * np.log(2)
    assert_moments(mc.importance(KEY, target, fit, num_draws=20_000), "x", 5, 10**0.5 / 2)
    assert_moments(mc.sample(KEY, target, init=fit), "x", 5, 10**0.5 / 2)


def test_a_regression_far_from_the_starts():
    rng = np.random.default_rng(0)
    a, b = rng.integers(0, 2, 400), 100 + 15 * rng.normal(size=400)
    X = np.column_stack([np.ones(400), a, b, a * b])
    y = X @ [-10, 50, 1, -0.5] + 18 * rng.normal(size=400)
    target = mc.Target(
        lambda p: norm.logpdf(y, X @ p["beta"], p["sigma"]).sum() - jnp.log(p["sigma"]),
        {"beta": mc.real(4), "sigma": mc.positive()},
    )
    beta, squares = np.linalg.lstsq(X, y)[:2]
    sd = np.sqrt(squares / 396 * np.diag(np.linalg.inv(X.T @ X)))
    for fit in (mc.vi(jax.random.key(seed), target) for seed in range(5)):
        np.testing.assert_allclose((fit.mode["beta"] - beta) / sd, 0, atol=0.02)
        np.testing.assert_allclose(np.diag(fit.covariance)[:4] ** 0.5, sd, rtol=0.02)


def test_under_vmap_and_not_under_grad():
    def fit(centre):
        return mc.vi(KEY, of_x(lambda x: -((x - centre) ** 2) / 2, mc.real()), max_steps=500)

    fits = jax.vmap(fit)(jnp.array([-3.0, 40.0]))
    np.testing.assert_allclose(fits.mode["x"], [-3, 40], atol=0.01)
    assert not fits.problems
    with pytest.raises(mc.InferenceError, match="no derivative"):
        jax.grad(lambda centre: fit(centre).mode["x"])(0.0)


def test_failures_are_reported():
    with pytest.warns(mc.InferenceWarning, match="still moving after 5 steps"):
        mc.vi(KEY, gaussian(MEAN, FACTOR), max_steps=5)
    with pytest.raises(mc.InferenceError, match="proper"):
        mc.vi(KEY, of_x(lambda x: 0 * x, mc.real()))
    with pytest.raises(ValueError, match="discrete"):
        mc.vi(KEY, of_x(lambda x: 0.0 * x, mc.discrete([0, 1])))
    with pytest.raises(ValueError, match="rank belongs"):
        mc.vi(KEY, gaussian(), "mean_field", rank=2)
    with pytest.raises(TypeError, match="optax"):
        mc.vi(KEY, gaussian(), optimizer=0.01)
