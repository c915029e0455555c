import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, assert_mean, assert_moments
from numpy.testing import assert_allclose
from scipy import stats

import jaxmc as mc

pytestmark = pytest.mark.quick

Y = [93, 112, 122, 135, 122, 150, 118, 90, 124, 114]
TIMES = np.stack([np.ones(10), 1.7e9 + np.arange(10)], 1)


def test_the_normal_model_by_simulation():
    draws = mc.direct(KEY, mc.conjugate.normal(Y).posterior, 40_000)
    assert draws["mu"].shape == (1, 40_000)
    assert_moments(draws, "mu", 118, 40.6**0.5)
    assert_mean(draws, lambda p: p["sigma2"], 406)
    assert_mean(draws, lambda p: p["mu"] < 105.288, 0.025)
    assert draws.ess() == {"mu": 40_000, "sigma2": 40_000}
    assert_allclose(draws.mcse()["mu"], draws.sd()["mu"] / 200, 1e-6)
    assert not draws.problems
    assert repr(draws) == "Draws(40,000 draws of mu, sigma2)"


def test_rhat_is_refused_and_left_out():
    draws = mc.direct(KEY, mc.dist.Poisson(3), 1000)
    with pytest.raises(ValueError, match="Markov chains"):
        draws.rhat()
    assert list(draws.summary()["x"]) == ["mean", "sd", "5%", "50%", "95%", "mcse", "ess"]
    assert "1,000 independent draws" in repr(draws.summary())


def test_standard_errors_cover_at_their_nominal_rate_under_vmap():
    runs = jax.vmap(lambda key: mc.direct(key, mc.dist.Beta(4, 6), 400))(
        jax.random.split(KEY, 1000)
    )
    covered = int((abs(runs.mean() - 0.4) < 1.645 * runs.mcse()).sum())
    low, high = stats.binom.interval(1 - 1e-6, 1000, 0.9)
    assert low <= covered <= high
    assert not runs.problems


def test_a_pytree_of_distributions_is_independent():
    class Coin:
        def sample(self, key, shape):
            return jax.random.poisson(key, 1.0, shape) > 0

    same = mc.dist.Normal(0, 1)
    draws = mc.direct(KEY, {"a": same, "b": same, "coin": Coin()}, 10_000)
    assert_mean(draws, lambda p: p["a"] * p["b"], 0)
    assert_mean(draws, lambda p: p["coin"], 1 - np.exp(-1))


def test_it_is_differentiable():
    def second_moment(scale):
        return mc.direct(KEY, mc.dist.Normal(0, scale), 10_000).expect(jnp.square)

    assert_allclose(jax.grad(second_moment)(3.0), 6, atol=5 * 6 * (2 / 10_000) ** 0.5)


def test_an_infinite_variance_is_reported():
    with pytest.warns(mc.InferenceWarning, match=r"variance of t\[1\] is not finite"):
        assert len(mc.direct(KEY, {"t": mc.dist.StudentT([5, 1.5], 0, 1)}, 1000).problems) == 1


def test_a_spread_too_fine_for_float32_is_drawn_in_float64_or_reported():
    posterior = mc.conjugate.linear_regression(TIMES, Y).posterior
    assert mc.direct(KEY, posterior, 1000).is_float64
    (problem,) = jax.jit(lambda key: mc.direct(key, mc.dist.Normal(1.7e9, 10), 1000))(KEY).problems
    assert "spread of x is too small" in problem


@pytest.mark.parametrize("family", [mc.dist.Poisson, lambda x: mc.dist.Gamma(x, 1)])
def test_bad_traced_parameters_are_reported(family):
    draws = jax.jit(lambda x: mc.direct(KEY, family(x), 10))(-1.0)
    assert "invalid parameters" in draws.problems[0]


def test_bad_arguments():
    with pytest.raises(TypeError, match=r"\.posterior or \.predictive"):
        mc.direct(KEY, mc.conjugate.normal(Y), 10)
    with pytest.raises(ValueError, match="num_draws must be at least 1"):
        mc.direct(KEY, mc.dist.Normal(0, 1), 0)
