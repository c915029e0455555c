"""Funnels, heavy tails, walls and traps are sampled rightly or reported."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, assert_mean, assert_moments, mixture, of_x
from jax.scipy.stats import norm
from scipy import stats

import jaxmc as mc
from jaxmc.adaptation.metrics import Diagonal
from jaxmc.kernels.narrowing import Narrowing, find_neck
from jaxmc.kernels.retrying import Retrying
from jaxmc.kernels.stretching import Stretching, find_tails

EFFECTS = np.array([28, 8, -3, 7, -1, 1, 18, 12.0])  # Rubin (1981).
ERRORS = np.array([15, 10, 16, 11, 9, 11, 10, 18.0])


def centred_schools(p):
    groups = norm.logpdf(p["theta"], p["mu"], p["tau"]) + norm.logpdf(EFFECTS, p["theta"], ERRORS)
    return groups.sum() + norm.logpdf(p["mu"], 0, 5) - jnp.log1p((p["tau"] / 5) ** 2)


def exact_tau():
    """Its mean, sd and 5% quantile, with the normal parameters integrated out."""
    tau = (np.arange(400_000) + 0.5) / 2000
    variances = ERRORS**2 + tau[:, None] ** 2
    precision, pull = (1 / variances).sum(1) + 1 / 25, (EFFECTS / variances).sum(1)
    deviance = (np.log(variances) + EFFECTS**2 / variances).sum(1)
    weights = np.exp(-(deviance + np.log(precision) - pull**2 / precision) / 2) / (25 + tau**2)
    weights /= weights.sum()
    mean = weights @ tau
    return mean, (weights @ (tau - mean) ** 2) ** 0.5, tau[weights.cumsum().searchsorted(0.05)]


FUNNEL = mc.Target(
    lambda p: norm.logpdf(p["v"], 0, 3) + norm.logpdf(p["x"], 0, jnp.exp(p["v"] / 2)).sum(),
    {"v": mc.real(), "x": mc.real(9)},
)


@pytest.mark.parametrize("seed", range(3))
def test_centred_eight_schools(seed):
    params = {"theta": mc.real(8), "mu": mc.real(), "tau": mc.positive()}
    draws = mc.sample(jax.random.key(seed), mc.Target(centred_schools, params))
    mean, sd, low = exact_tau()
    assert_moments(draws, "tau", mean, sd)
    assert_mean(draws, lambda p: p["tau"] < low, 0.05)


def test_neals_funnel():
    with warnings.catch_warnings(action="ignore", category=mc.InferenceWarning):
        draws = mc.sample(KEY, FUNNEL)
    assert "diverged" not in " ".join(draws.problems)  # The far mouth may lack effective draws.
    assert_moments(draws, "v", 0, 3)
    assert_mean(draws, lambda p: p["v"] < -6, stats.norm.cdf(-2))


@pytest.mark.quick
def test_narrowing_finds_the_stiff_coordinates_and_keeps_its_target():
    z = np.random.default_rng(0).normal(size=(20_000, 10)).astype(np.float32)
    exact = {"v": 3 * z[:, 0], "x": z[:, 1:] * np.exp(1.5 * z[:, :1])}
    gradients = jax.vmap(FUNNEL.evaluate)(np.column_stack([exact["v"], exact["x"]])).gradient
    neck = find_neck(np.asarray(gradients).T)
    np.testing.assert_allclose(neck.stiffness, [0] + [1] * 9)
    plain = mc.hmc(FUNNEL, 0.3, 4)
    kernel = Narrowing(plain.block, plain.tuning, plain.given, None, neck)
    check = mc.check_kernel(KEY, kernel, exact, num_steps=50)
    assert check.passed
    assert check.moved > 0.99


def test_retrying_moves_chains_in_a_neck_and_keeps_its_target():
    z = np.random.default_rng(0).normal(size=(20_000, 10)).astype(np.float32)
    exact = {"v": 3 * z[:, 0], "x": z[:, 1:] * np.exp(1.5 * z[:, :1])}
    plain = mc.hmc(FUNNEL, 0.5, 4)
    kernel = Retrying(plain.block, plain.tuning, plain.given, None)
    check, without = (mc.check_kernel(KEY, own, exact, num_steps=50) for own in (kernel, plain))
    assert check.passed
    assert 1 - check.moved < (1 - without.moved) / 2


def test_a_long_run_with_rare_divergences_retries_them():
    def log_density(p):
        return norm.logpdf(p["v"]) + norm.logpdf(p["x"], 0, jnp.exp(0.6 * p["v"])).sum()

    target = mc.Target(log_density, {"v": mc.real(), "x": mc.real(9)})
    draws = mc.sample(KEY, target, num_chains=32, ess=20_000)
    assert isinstance(draws._go_on.__self__.warm.kernel, Retrying)
    assert_moments(draws, "v", 0, 1)
    assert_mean(draws, lambda p: p["v"] < -2.5, stats.norm.cdf(-2.5))


def right_or_reported(target, exact, **options):
    with warnings.catch_warnings(action="ignore", category=mc.InferenceWarning):
        draws = mc.sample(KEY, target, **options)
    levels = np.array([0.05, 0.25, 0.5, 0.75, 0.95])
    assert_mean(draws, lambda p: p["x"] < exact.ppf(levels), levels)
    return " ".join(draws.problems)


def test_heavy_tails_have_the_right_quantiles():
    assert not right_or_reported(of_x(lambda x: -2 * jnp.log1p(x**2 / 3), mc.real()), stats.t(3))
    problems = right_or_reported(of_x(lambda x: -jnp.log1p(x**2), mc.real()), stats.cauchy())
    assert "tails of x are too heavy for a variance" in problems


@pytest.mark.parametrize("thin", [None, 3])
def test_far_tails_get_their_share(thin):
    target = of_x(lambda x: -2 * jnp.log1p(x**2 / 3), mc.real(10))
    draws = mc.sample(KEY, target, ess=50_000, thin=thin)
    assert_mean(draws, lambda p: (abs(p["x"]) > 30).mean(), 2 * stats.t(3).sf(30))


@pytest.mark.quick
def test_stretching_keeps_its_target():
    rng = np.random.default_rng(0)
    x = np.column_stack([rng.standard_t(3, 20_000), rng.normal(size=20_000)]).astype(np.float32)
    target = of_x(lambda x: -2 * jnp.log1p(x[0] ** 2 / 3) - x[1] ** 2 / 2, mc.real(2))
    plain = mc.hmc(target, 0.7, 3)
    tails = find_tails(plain, x.T, x.T)
    np.testing.assert_allclose(tails.bend, [0.44, 0], atol=0.02)
    kernel = Stretching(plain.block, plain.tuning, plain.given, None, tails)
    assert mc.check_kernel(KEY, kernel, {"x": x}, num_steps=20).passed


def test_a_wall_is_sampled_rightly_and_reported():
    target = of_x(lambda x: jnp.where(x > 0, -(x**2) / 2, -jnp.inf), mc.real())
    assert "diverged, mostly where x is small" in right_or_reported(target, stats.halfnorm())


def test_a_minor_mode_that_traps_chains_is_reported():
    with pytest.warns(mc.InferenceWarning, match=r"disagree about x\[0\]"):
        mc.sample(KEY, mixture([0.999, 0.001], [0, 1.8], [0.1, 0.1]))


def test_a_horseshoes_bent_ridges_get_the_draws_own_scales():
    y = np.append([1, -0.8, 0.6, -0.4], np.zeros(20))

    def scale(u):
        return (jnp.exp(-2 * u) / 0.02**2 + 1 / 4) ** -0.5

    def log_density(p):
        prior = norm.logpdf(p["z"]) - jnp.logaddexp(p["u"], -p["u"])
        return (prior + norm.logpdf(y, scale(p["u"]) * p["z"], 0.1)).sum()

    draws = mc.sample(KEY, mc.Target(log_density, {"u": mc.real(24), "z": mc.real(24)}), ess=20_000)
    assert isinstance(draws._go_on.__self__.warm.kernel.metric, Diagonal)
    u = np.linspace(-20, 25, 9001)
    weights = stats.norm.pdf(y[:, None], 0, np.hypot(scale(u), 0.1)) / np.cosh(u)
    mean, square = (weights @ u**power / weights.sum(1) for power in (1, 2))
    assert_moments(draws, "u", mean, (square - mean**2) ** 0.5)
