"""Plain `mc.sample` against answers known in closed form or published."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, STANDARD_ERRORS, assert_mean, assert_moments, gaussian, of_x
from jax.scipy.stats import binom, norm
from scipy import stats

import jaxmc as mc
from jaxmc.examples import rats


@pytest.mark.quick
def test_normal_model_with_unknown_mean_and_variance():
    """Gelman et al., Bayesian Data Analysis, chapter 3."""

    def log_density(p, y):
        return norm.logpdf(y, p["mu"], p["sigma"]).sum() - jnp.log(p["sigma"])

    y = [93, 112, 122, 135, 122, 150, 118, 90, 124, 114]
    draws = mc.sample(KEY, mc.Target(log_density, {"mu": mc.real(), "sigma": mc.positive()}, y))
    assert_mean(draws, lambda p: p["mu"], 118)
    assert_mean(draws, lambda p: p["sigma"] ** 2, 406.0)
    assert_mean(draws, lambda p: p["mu"] < 105.288, 0.025)
    assert_mean(draws, lambda p: p["mu"] < 130.712, 0.975)


def test_every_support_against_its_standard_distribution():
    scale = np.array([[2, 0.5, 0], [0.5, 1, -0.3], [0, -0.3, 0.5]])
    alpha, degrees, eta = np.array([0.7, 2, 3, 5]), 7, 2

    def log_density(p):
        return (
            437 * jnp.log(p["rate"])
            + 543 * jnp.log1p(-p["rate"])
            + p["below"]
            + jnp.sum((alpha - 1) * jnp.log(p["shares"]))
            - jnp.sum(p["sorted"] ** 2) / 2
            + (degrees - 4) / 2 * jnp.linalg.slogdet(p["cov"])[1]
            - jnp.sum(np.linalg.inv(scale) * p["cov"]) / 2
            + (eta - 1) * jnp.linalg.slogdet(p["corr"])[1]
        )

    params = {
        "rate": mc.interval(0, 1),
        "below": mc.interval(-np.inf, 3),
        "shares": mc.simplex(4),
        "sorted": mc.ordered(3),
        "cov": mc.covariance(3),
        "corr": mc.correlation(3),
        "certain": mc.simplex(1),
        "empty": mc.real(0),
    }
    draws = mc.sample(KEY, mc.Target(log_density, params), ess=40_000)
    assert_moments(draws, "rate", stats.beta(438, 544).mean(), stats.beta(438, 544).std())
    assert_moments(draws, "below", 2, 1)
    dirichlet, wishart = stats.dirichlet(alpha), stats.wishart(degrees, scale)
    assert_moments(draws, "shares", dirichlet.mean(), np.sqrt(dirichlet.var()))
    assert_moments(draws, "cov", wishart.mean(), np.sqrt(wishart.var()))
    assert_mean(draws, lambda p: p["sorted"], np.array([-1, 0, 1]) * 1.5 / np.sqrt(np.pi))
    # Under LKJ(eta) each correlation of a k x k matrix has variance 1 / (2 eta + k - 1).
    assert_mean(draws, lambda p: p["corr"][np.tril_indices(3, -1)] ** 2, 1 / (2 * eta + 2))
    assert "corr[1, 1]" in str(draws.summary())


def test_bioassay():
    """Racine et al. (1986), under a flat prior."""

    def log_likelihood(p, data):
        risk = jax.nn.sigmoid(p["alpha"] + p["beta"] * data["dose"])
        return binom.logpmf(data["deaths"], 5, risk)

    data = {"dose": [-0.86, -0.30, -0.05, 0.73], "deaths": [0, 1, 3, 5]}
    params = {"alpha": mc.real(), "beta": mc.real()}
    draws = mc.sample(KEY, mc.Target.bayes(lambda p, data: 0, log_likelihood, params, data))
    assert_moments(draws, "alpha", 1.3147, 1.1021)
    assert_moments(draws, "beta", 11.636, 5.773)


@pytest.mark.parametrize("seed", range(3))
def test_growth_curves(seed):
    draws = mc.sample(jax.random.key(seed), rats.target()).map(rats.population)
    published = {"birth_weight": (106.57, 3.63), "mu_beta": (6.186, 0.108), "sigma": (6.091, 0.464)}
    for name, (mean, sd) in published.items():
        assert_moments(draws, name, mean, sd)


def test_the_example_prints_its_summary(capsys):
    rats.main()
    printed = capsys.readouterr().out
    assert "birth_weight" in printed
    assert printed.endswith("No problems found.\n")


def test_non_centred_eight_schools():
    """Against posteriordb's reference, which has the error of 10,000 draws itself."""
    y = np.array([28, 8, -3, 7, -1, 1, 18, 12])
    sigma = np.array([15, 10, 16, 11, 9, 11, 10, 18])

    def log_density(p):
        prior = -p["z"] @ p["z"] / 2 - (p["mu"] / 5) ** 2 / 2 - jnp.log1p((p["tau"] / 5) ** 2)
        return prior + norm.logpdf(y, p["mu"] + p["tau"] * p["z"], sigma).sum()

    params = {"z": mc.real(8), "mu": mc.real(), "tau": mc.positive()}
    draws = mc.sample(KEY, mc.Target(log_density, params), ess=100_000)
    assert abs(draws.mean()["tau"] - 3.602) < STANDARD_ERRORS * 3.198 / 100


@pytest.mark.parametrize(
    ("mean", "sd"),
    [([0, 0, 0], [1e-6, 1, 1e6]), ([1e4, -300, 0], [0.1, 0.01, 1]), ([0, 0, 0], [1e-5] * 3)],
)
def test_scales_and_locations_far_from_the_starts(mean, sd):
    assert_moments(mc.sample(KEY, gaussian(mean, np.diag(sd))), "x", mean, sd)


def test_a_gradient_that_is_nan_on_half_the_line_does_not_hide_that_half():
    target = of_x(lambda x: -(x**2) / 2 + 0 * jnp.where(x > 0, jnp.sqrt(x), 0), mc.real())
    assert_moments(mc.sample(KEY, target), "x", 0, 1)


def test_in_64_bit_mode_with_float32_starts():
    with jax.enable_x64(True):
        target = gaussian([1.7e9, 0, 0], np.diag([10, 1, 1]))
        draws = mc.sample(KEY, target, init={"x": np.zeros(3, np.float32)})
        assert draws["x"].dtype == np.float64
        assert_moments(draws, "x", [1.7e9, 0, 0], [10, 1, 1])
        staged = jax.jit(lambda key: mc.sample(key, target, num_draws=50))(KEY)
        assert_moments(staged, "x", [1.7e9, 0, 0], [10, 1, 1])
