"""What distributions accept, what they refuse, and how they behave as pytrees."""

import pickle
import re

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from families import COUNTS, ORDINARY, name
from helpers import KEY
from numpy.testing import assert_allclose, assert_array_equal

from jaxmc import dist

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: dist.Normal(0, 0), "scale is 0.0. It must be positive"),
        (lambda: dist.Normal([0, np.nan], 1), "loc[1] is NaN"),
        (lambda: dist.Normal(0, jnp.array([1, -2.0])), "scale[1] is -2.0"),
        (lambda: dist.Normal([0, 1], [1, 2, 3]), "do not broadcast"),
        (lambda: dist.Normal(0, 1e-50), "does not fit float32"),
        (lambda: dist.Normal(1e50, 1), "does not fit float32"),
        (lambda: dist.Gamma(np.inf, 1), "shape is inf"),
        (lambda: dist.Uniform(2, 1), "low < high"),
        (lambda: dist.TruncatedNormal(0, 1, 1e9, 1e9 + 1), "low < high in float32"),
        (lambda: dist.Binomial(2.5, 0.5), "n is 2.5. It must be a whole number"),
        (lambda: dist.Binomial(2, 1.5), "p is 1.5"),
        (lambda: dist.Poisson(-1), "rate is -1"),
        (lambda: dist.NegativeBinomial(2, 0), "p is 0"),
        (lambda: dist.Categorical([1, 2]), "sum to 1"),
        (lambda: dist.Categorical(logits=[-np.inf] * 2), "all be -inf"),
        (lambda: dist.Dirichlet(1), "must be a vector"),
        (lambda: dist.Dirichlet([1, 1]).log_prob([1]), "axes of shape (2,)"),
        (lambda: dist.MultivariateNormal([0, 0], np.eye(3)), "2 x 2 matrix"),
        (lambda: dist.MultivariateNormal([0, 0], [[1, 2], [2, 1]]), "eigenvalue -1"),
        (lambda: dist.MultivariateNormal([0, 0], [[1, 0], [0.5, 1]]), "symmetric"),
        (lambda: dist.Wishart(2, np.eye(3)), "df must be above 2"),
        (lambda: dist.Beta(1, 1).quantile(95), "q is 95"),
        (lambda: dist.Beta(1, 1).interval(95), "mass is 95"),
        (lambda: dist.Beta(1, 1).sample(KEY, -1), "at least 0"),
        (lambda: dist.Beta(1, 1).sample(KEY, 10**10), "up to 2,000,000,000"),
    ],
)
def test_bad_values_are_named(call, words):
    with pytest.raises(ValueError, match=re.escape(words)):
        call()


def test_bad_types_are_named():
    with pytest.raises(TypeError, match="loc must hold numbers"):
        dist.Normal("3", 1)
    with pytest.raises(TypeError, match="key must be one key"):
        dist.Normal(0, 1).sample(100)
    with pytest.raises(TypeError, match="exactly one of p and logits"):
        dist.Categorical()


@pytest.mark.parametrize("family", [dist.Beta, dist.TruncatedNormal, dist.Binomial], ids=name)
def test_a_bad_traced_parameter_spoils_only_its_own_results(family):
    def results(second):
        d = family(ORDINARY[family][0], second, *ORDINARY[family][2:])
        return d.sample(KEY), d.log_prob(1e-3), d.quantile(0.3), d.mean()

    draws, *others = jax.jit(results)(jnp.array([ORDINARY[family][1], -1]))
    assert draws[1] == -1 if family in COUNTS else np.isnan(draws[1])
    assert_array_equal(np.isnan(others), [[False, True]] * 3)


def test_parameters_come_in_any_container_and_are_copied():
    scales = np.array([1.0, 2.0])
    d = dist.Normal(pd.Series([1, 2], index=[5, 9]), scales)
    scales[0] = 100
    assert_array_equal(d.sd(), [1, 2])
    assert_allclose(d.cdf(pd.Series([1, 2], dtype="Int64")), 0.5)
    assert dist.Normal(np.int8(1), True).sample(jax.random.PRNGKey(0), (2, 0)).shape == (2, 0)
    assert dist.Gamma([1, 2], [[1], [2], [3]]).sample(KEY, 4).shape == (4, 3, 2)


def test_distributions_pass_through_jax_and_pickle():
    d = dist.Gamma(np.array([2.0, 3.0]), 4)
    assert_allclose(jax.vmap(lambda d: d.mean())(d), [0.5, 0.75])
    made = jax.vmap(lambda rate: dist.Gamma(d.shape, rate))(jnp.array([1.0, 2.0]))
    assert_allclose(made.mean(), [[2, 3], [1, 1.5]])
    assert_allclose(jax.grad(lambda d: d.mean().sum())(d).shape, 0.25)
    assert repr(pickle.loads(pickle.dumps(d))) == "Gamma(shape=[2, 3], rate=[4, 4])"


def test_constants_are_checked_inside_jit():
    bounds = jnp.array([2.0, 1.0])
    low, high = bounds
    with pytest.raises(ValueError, match="low < high"):
        jax.jit(lambda key: dist.Uniform(low, high).sample(key))(KEY)


def test_strict_rank_promotion_is_no_obstacle():
    def use(rate):
        return dist.Gamma(2, rate).log_prob(dist.Dirichlet(rate).sample(KEY, 3))

    with jax.numpy_rank_promotion("raise"):
        assert np.isfinite(jax.jit(use)(jnp.ones(2))).all()
