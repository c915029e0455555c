"""Textbook values, evidences by numerical integration, and Bayes' rule itself."""

import pickle
import re

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from conjugate_models import (
    COUNTS,
    COV,
    LINE,
    MODELS,
    ROWS,
    SD,
    TABLE,
    TRIALS,
    X,
    beta_binomial,
    gamma_poisson,
    multivariate_covariance,
    multivariate_mean,
    normal,
    normal_mean,
    normal_variance,
    regression,
    regression_with_known_sd,
)
from helpers import KEY, assert_average
from numpy.testing import assert_allclose
from scipy import special, stats

import jaxmc as mc
from jaxmc import conjugate, dist
from jaxmc.examples import rats

# From the demonstrations for chapter 3 of Bayesian Data Analysis (Gelman and others, 2013).
Y = [93, 112, 122, 135, 122, 150, 118, 90, 124, 114]

ALL = slice(None)


def assert_same(a, b, rtol, atol=1e-12):
    jax.tree.map(lambda u, v: assert_allclose(u, v, rtol, atol), a, b)


@pytest.mark.parametrize("model", MODELS)
def test_evidence_and_posterior_match_numerical_integration(model, x64):
    prior, update, points, weights, log_prior, log_likelihood = model()
    fit, joint = update(prior, ALL), log_prior + log_likelihood.sum(1)
    log_evidence = special.logsumexp(joint, b=weights)
    assert_allclose(fit.log_evidence, log_evidence, atol=1e-6)
    assert_allclose(fit.posterior.log_prob(points), joint - log_evidence, 1e-9, 1e-6)


@pytest.mark.quick
@pytest.mark.parametrize("model", MODELS)
def test_two_batches_equal_one_and_no_data_changes_nothing(model):
    prior, update, *_ = model()
    once, first = update(prior, ALL), update(prior, slice(1))
    second = update(first.posterior, slice(1, None))
    assert_same(second.posterior, once.posterior, 1e-12)
    assert_allclose(first.log_evidence + second.log_evidence, once.log_evidence, 1e-12)
    nothing = update(prior, slice(0))
    assert_same(nothing.posterior, prior, 1e-12)
    assert_allclose(nothing.log_evidence, 0, atol=1e-12)
    assert_same(pickle.loads(pickle.dumps(once)), once, 0)


@pytest.mark.parametrize("model", MODELS)
def test_updates_work_under_jit_and_vmap(model):
    prior, update, *_ = model()
    priors = jax.tree.map(lambda x: np.stack([x, x]), prior)
    with jax.numpy_rank_promotion("raise"):
        fits = jax.jit(jax.vmap(lambda prior: update(prior, ALL)))(priors)
    assert_same(jax.tree.map(lambda x: x[1], fits), update(prior, ALL), 2e-5, 1e-6)


@pytest.mark.parametrize(
    ("model", "height"),
    [
        (beta_binomial, lambda fit: fit.predict(TRIALS[5]).log_prob(COUNTS[5])),
        (gamma_poisson, lambda fit: fit.predict(exposure=SD[5]).log_prob(COUNTS[5])),
        (normal_mean, lambda fit: fit.predict(SD[5]).log_prob(LINE[5])),
        (normal_variance, lambda fit: fit.predictive.log_prob(LINE[5])),
        (normal, lambda fit: fit.predictive.log_prob(LINE[5])),
        (regression, lambda fit: fit.predict(X[5]).log_prob(LINE[5])),
        (regression_with_known_sd, lambda fit: fit.predict(X[5:], SD[5]).log_prob(LINE[5])),
        (multivariate_mean, lambda fit: fit.predictive.log_prob(ROWS[5])),
        (multivariate_covariance, lambda fit: fit.predictive.log_prob(ROWS[5])),
    ],
)
def test_the_predictive_is_the_next_observations_evidence(model, height):
    prior, update, *_ = model()
    fit = update(prior, slice(5))
    assert_allclose(height(fit), update(fit.posterior, slice(5, 6)).log_evidence, 1e-5)


@pytest.mark.quick
def test_normal_model_under_the_flat_prior():
    fit = conjugate.normal(Y)
    posterior = fit.posterior
    assert_allclose(posterior.sigma2.mean(), 406.0, 1e-6)
    assert_allclose(posterior.mu.interval(0.95), [105.288, 130.712], atol=6e-4)
    assert_allclose(fit.predictive.interval(0.95), [75.839, 160.161], atol=6e-4)
    assert_same(posterior.mu_given(90), dist.Normal(118, 3), 1e-12)
    with pytest.raises(mc.InferenceError, match="improper prior"):
        _ = fit.log_evidence
    later = conjugate.normal(Y[4:], conjugate.normal(Y[:4]).posterior)
    assert_same(later.posterior, posterior, 1e-12)


@pytest.mark.quick
def test_other_textbook_values():
    posterior = conjugate.normal(Y, dist.NormalInverseGamma(100, 2, 4 / 2, 400 / 2)).posterior
    assert_same(posterior, dist.NormalInverseGamma(115, 12, 14 / 2, 3782 / 2), 1e-12)
    fit = conjugate.beta_binomial(dist.Beta(1, 1), 437, 980)
    assert (fit.posterior.a, fit.posterior.b) == (438, 544)
    assert_allclose([fit.posterior.mean(), fit.predictive.mean()], 0.44603, atol=6e-6)
    assert_allclose(fit.posterior.interval(0.95), [0.41507, 0.47720], atol=6e-6)
    shares = conjugate.dirichlet_multinomial(dist.Dirichlet([1, 1, 2]), [3, 0, 3]).predictive
    assert_allclose(shares.p, [0.4, 0.1, 0.5])


def test_flat_regression_gives_the_classical_intervals():
    fit, classical = conjugate.linear_regression(X, LINE), stats.linregress(X[:, 1], LINE)
    marginals = fit.posterior.beta.marginals
    assert_allclose(marginals.loc, [classical.intercept, classical.slope])
    assert_allclose(marginals.scale, [classical.intercept_stderr, classical.stderr])
    assert (marginals.df == 4).all()
    assert_same(fit.predictive, fit.predict(X), 1e-12)
    intercept_only = conjugate.linear_regression(np.ones(10), Y).predict([1])
    assert_allclose(np.ravel(intercept_only.interval(0.95)), [75.839, 160.161], atol=6e-4)


@pytest.mark.quick
@pytest.mark.parametrize("offset", [1e6, 1.7e9, -1e12])
def test_a_large_offset_costs_no_variance(offset):
    y = offset + np.random.default_rng(1).normal(size=1000)
    squares = ((y - offset) - (y - offset).mean()) @ (y - offset)
    assert_allclose(conjugate.normal(y).posterior.scale, squares / 2, 1e-9)
    later = conjugate.normal(y[500:].tolist(), conjugate.normal(pd.Series(y[:500])).posterior)
    assert_allclose(later.posterior.scale, squares / 2, 1e-5)
    assert_allclose(
        conjugate.linear_regression(np.ones(1000), y).posterior.scale, squares / 2, 1e-6
    )


def test_a_large_offset_costs_no_variance_in_traced_float32():
    y = np.float32(1e6 + np.random.default_rng(1).normal(size=100_000))
    half = y.astype(float).var() * len(y) / 2
    assert_allclose(jax.jit(conjugate.normal)(y).posterior.scale, half, 1e-4)
    assert_allclose(
        jax.jit(conjugate.linear_regression)(np.ones(len(y)), y).posterior.scale, half, 1e-3
    )


def test_an_uncentred_predictor_is_not_taken_for_collinear():
    for offset, fit in [
        (2000, jax.jit(conjugate.linear_regression)),
        (1.7e9, conjugate.linear_regression),
    ]:
        x = offset + np.linspace(-5, 5, 100)
        posterior = fit(np.stack([np.ones(100), x], 1), x - offset, sd=1.0).posterior
        assert_allclose(posterior.sd()[1], 0.0343, 1e-3)
        assert_allclose(posterior.mean()[1], 1, 1e-3)


def test_collinearity_is_found_among_many_rows():
    rng = np.random.default_rng(2)
    design = np.column_stack([np.ones(10**6), np.eye(3)[rng.integers(3, size=10**6)]])
    with pytest.raises(ValueError, match="collinear in columns 0, 1, 2, 3"):
        conjugate.linear_regression(design, rng.normal(size=10**6))


def test_huge_counts_keep_their_evidence_in_traced_float32():
    fit = jax.jit(conjugate.beta_binomial)(dist.Beta(1, 1), 1e8, 2e8)
    assert_allclose(fit.log_evidence, -np.log(2e8 + 1), 1e-6)
    assert_allclose(fit.posterior.sd(), 3.536e-5, 2e-4)


def test_gradients():
    def mean_rate(a):
        return conjugate.gamma_poisson(dist.Gamma(a, 1), 3).posterior.mean()

    def evidence(y):
        return conjugate.linear_regression(
            X, y, dist.MultivariateNormal([0, 1], COV), sd=SD
        ).log_evidence

    assert jax.grad(mean_rate)(2.0) == 0.5
    expected = -np.linalg.solve(X @ COV @ X.T + np.diag(SD**2), LINE - X[:, 1])
    assert_allclose(jax.jit(jax.grad(evidence))(LINE), expected, 1e-4, 1e-6)


@pytest.mark.quick
def test_the_posterior_has_the_priors_shape():
    each = conjugate.gamma_poisson(dist.Gamma(np.ones(6), 1), COUNTS)
    assert_allclose(each.posterior.shape, 1 + COUNTS)
    assert each.log_evidence.shape == (6,)
    columns = conjugate.gamma_poisson(dist.Gamma(np.ones(3), 1), pd.DataFrame(TABLE))
    assert_allclose(columns.posterior.shape, 1 + TABLE.sum(0))
    assert conjugate.gamma_poisson(dist.Gamma(1, 1), TABLE).posterior.rate == 19
    priors = conjugate.gamma_poisson(dist.Gamma([1, 2], 1), COUNTS[:, None])
    assert_allclose(priors.posterior.shape, [19, 20])
    small = conjugate.beta_binomial(dist.Beta(1, 1), np.full(9, 100, np.uint8), np.uint8(200))
    assert small.posterior.a == 901


BETA, GAMMA, NORMAL = dist.Beta(1, 1), dist.Gamma(1, 1), dist.Normal(0, 1)
FRAME = pd.DataFrame({"one": 1, "x": X[:, 1], "a": COUNTS > 2, "b": COUNTS <= 2})


@pytest.mark.quick
@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: conjugate.beta_binomial(BETA, -1, 3), "successes is -1"),
        (
            lambda: conjugate.beta_binomial(BETA, [1, 4], 3),
            "successes[1] is 4.0 (1 of 2 values). It must not exceed trials",
        ),
        (lambda: conjugate.beta_binomial(BETA, 0.4, 1), "whole number"),
        (lambda: conjugate.beta_binomial(BETA, 1, [3, 4]), "trials has shape (2,)"),
        (lambda: conjugate.gamma_poisson(GAMMA, [2, -3]), "counts[1] is -3"),
        (lambda: conjugate.gamma_poisson(GAMMA, [2, 3], [1, 0]), "where exposure is 0"),
        (lambda: conjugate.gamma_poisson(dist.Gamma([1, 2], 1), COUNTS), "prior's shape (2,)"),
        (lambda: conjugate.dirichlet_multinomial(dist.Dirichlet([1, 1]), [4]), "each of 2"),
        (lambda: conjugate.normal_mean(NORMAL, Y, 0), "sd is 0"),
        (lambda: conjugate.normal_mean(NORMAL, LINE[:, None], SD), "sd has shape (6,)"),
        (lambda: conjugate.normal([1, None, 2]), "y[1] is NaN"),
        (lambda: conjugate.normal([1, np.inf]), "y[1] is inf"),
        (lambda: conjugate.normal([1.0]), "at least 2 observations"),
        (lambda: conjugate.normal([0.1] * 7), "Every y is"),
        (lambda: conjugate.linear_regression(X[:2], LINE[:2]), "at least 3 observations"),
        (lambda: conjugate.linear_regression(X, LINE[:5]), "X has 6 rows"),
        (lambda: conjugate.linear_regression(FRAME, LINE), "collinear in columns 'one', 'a', 'b',"),
        (lambda: conjugate.linear_regression(X * [1, 0], LINE), "collinear in columns 1,"),
        (
            lambda: conjugate.linear_regression(np.float32(X @ [[1, 0, 0.3], [0, 1, 0.7]]), LINE),
            "collinear",
        ),
        (lambda: conjugate.linear_regression(X, X @ [0.3, 0.7]), "fits y exactly"),
        (lambda: conjugate.linear_regression(X, LINE).predict([[1, 2, 3]]), "2 columns"),
    ],
)
def test_bad_input_is_named(call, words):
    with pytest.raises(ValueError, match=re.escape(words)):
        call()


@pytest.mark.quick
def test_the_wrong_prior_is_named():
    with pytest.raises(TypeError, match="on the precision"):
        conjugate.normal_variance(GAMMA, Y, 0)
    with pytest.raises(TypeError, match=r"Pass its \.posterior"):
        conjugate.normal(Y, conjugate.normal(Y))


def test_bad_traced_data_gives_nan():
    assert np.isnan(jax.jit(conjugate.beta_binomial)(dist.Beta(5, 5), 4, 3).posterior.mean())
    collinear = jax.jit(conjugate.linear_regression)(FRAME.to_numpy(float), LINE)
    assert np.isnan(collinear.posterior.loc).all()


def test_gibbs_for_correlated_growth_curves_keeps_the_joint_distribution():
    """Geweke's (2004) test: alternate sweeps with new data, and the prior must stay in place."""
    design = np.stack([np.ones(5), (rats.DAYS - rats.MIDDLE_DAY) / 14], 1)
    mean_prior, cov_prior = dist.MultivariateNormal([1, 2], COV), dist.InverseWishart(12, 9 * COV)
    noise_prior = dist.InverseGamma(8, 7)

    def sweep(state, key):
        (mean, cov, sigma2), keys = state, jax.random.split(key, 6)
        population = dist.MultivariateNormal(mean, cov)
        y = dist.Normal(population.sample(keys[0], 4) @ design.T, sigma2**0.5).sample(keys[1])
        fits = jax.vmap(
            lambda y: conjugate.linear_regression(design, y, population, sd=sigma2**0.5)
        )(y)
        curves = fits.posterior.sample(keys[2])
        mean = conjugate.multivariate_normal_mean(mean_prior, curves, cov).posterior.sample(keys[3])
        cov = conjugate.multivariate_normal_covariance(cov_prior, curves, mean).posterior.sample(
            keys[4]
        )
        sigma2 = conjugate.normal_variance(noise_prior, y, curves @ design.T).posterior.sample(
            keys[5]
        )
        return (mean, cov, sigma2), None

    def chain(key):
        start = jnp.zeros(2), jnp.eye(2), jnp.array(3.0)
        return jax.lax.scan(sweep, start, jax.random.split(key, 100))[0]

    mean, cov, sigma2 = jax.jit(jax.vmap(chain))(jax.random.split(KEY, 2000))
    assert_average(mean, [1, 2])
    assert_average((mean - np.array([1, 2])) ** 2, np.diag(COV))
    assert_average(cov, COV)
    assert_average(sigma2, 1)
