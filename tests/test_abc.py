"""ABC on a normal mean, where the posterior at every tolerance is known."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, assert_mean, assert_moments
from scipy import stats

import jaxmc as mc

Y = np.array([2.9, 1.1, 2.4, 1.6])
PRIOR = {"mu": mc.dist.Normal(0, 3)}


def simulate(key, p):
    return p["mu"] + jax.random.normal(key, (4,))


def exact(tolerance, prior_sd=3):
    """The mean and sd of mu, given that the simulated mean was this near the observed."""
    mu = np.linspace(-15, 20, 7001)
    upper, lower = (stats.norm.cdf(Y.mean() + side * tolerance, mu, 0.5) for side in (1, -1))
    weights = stats.norm.pdf(mu, 0, prior_sd) * (upper - lower)
    mean = np.average(mu, weights=weights)
    return mean, np.average((mu - mean) ** 2, weights=weights) ** 0.5


def raw_tolerance(draws):
    return float(draws.report.tolerance * draws.report.scales[0])


@pytest.mark.quick
def test_the_default_is_close_to_the_conjugate_posterior():
    draws = mc.abc(KEY, PRIOR, simulate, Y.tolist(), summary=jnp.mean)
    variance = 1 / (1 / 9 + 4)
    assert_moments(draws, "mu", variance * Y.sum(), variance**0.5)
    assert draws.ess()["mu"] == 5000
    assert draws.report.tolerance == draws.stats["distance"].max()
    assert draws.report.closest["mu"] == draws["mu"].ravel()[draws.stats["distance"].argmin()]
    assert "5,000 of 1,000,000 simulations" in str(draws.summary())


@pytest.mark.parametrize("tolerance", [2.0, 0.5, 0.05])
def test_each_tolerance_has_its_exact_posterior(tolerance):
    draws = mc.abc(KEY, PRIOR, simulate, Y, summary=jnp.mean, tolerance=tolerance, scale=False)
    assert_moments(draws, "mu", *exact(tolerance))
    chance = np.diff(stats.norm.cdf(2 + tolerance * np.array([-1, 1]), 0, 9.25**0.5))[0]
    assert abs(draws.num_draws - 1e6 * chance) < 5 * (1e6 * chance) ** 0.5


def test_many_waves_keep_the_closest_of_all(monkeypatch):
    options = {"summary": jnp.mean, "num_simulations": 300_007}
    whole = mc.abc(KEY, PRIOR, simulate, Y, keep=0.01, **options)
    monkeypatch.setattr("jaxmc.integrate.abc._WAVE_NUMBERS", 1)
    waves = mc.abc(KEY, PRIOR, simulate, Y, keep=0.01, **options)
    within = mc.abc(KEY, PRIOR, simulate, Y, tolerance=float(whole.report.tolerance), **options)
    for other in (waves, within):
        np.testing.assert_array_equal(np.sort(other["mu"]), np.sort(whole["mu"]))
    assert len(np.unique(whole.stats["distance"])) > 2900


def test_rounds_shrink_the_tolerance_under_a_vague_prior():
    prior = {"mu": mc.dist.Normal(0, 300)}
    once = mc.abc(KEY, prior, simulate, Y, summary=jnp.mean)
    draws = mc.abc(KEY, prior, simulate, Y, summary=jnp.mean, rounds=4)
    assert raw_tolerance(draws) < raw_tolerance(once) / 20
    assert (np.diff(draws.report.tolerances[:3]) < 0).all()
    assert draws.ess()["mu"] > 4000
    assert_moments(draws, "mu", *exact(raw_tolerance(draws), 300))


def test_rounds_stay_within_a_bounded_prior():
    def waiting(key, rate):
        return jax.random.exponential(key, (3,)).sum() / rate

    draws = mc.abc(KEY, mc.dist.Gamma(1, 1), waiting, 2.0, rounds=3)
    assert_mean(draws, lambda rate: jnp.array([rate, rate**2]), [4 / 3, 20 / 9])


def test_summaries_are_scaled_and_a_distance_may_be_given():
    def lopsided(key, p):
        a, b = jax.random.normal(key, (2,))
        return {"signal": 1e-4 * (p["mu"] + a / 2), "noise": 1e4 * b}

    observed = {"signal": 2e-4, "noise": 0}
    assert mc.abc(KEY, PRIOR, lopsided, observed).sd()["mu"] < 0.6
    draws = mc.abc(
        KEY, PRIOR, lopsided, observed, distance=lambda a, b: abs(a["signal"] - b["signal"])
    )
    assert_moments(draws, "mu", *exact(1e4 * float(draws.report.tolerance)))


def test_counts_match_exactly_under_jit():
    def fit(count):
        return mc.abc(KEY, mc.dist.Gamma(2, 1), jax.random.poisson, count, num_simulations=200_000)

    draws = jax.jit(fit)(3)
    assert draws.report.tolerance == 0
    assert_mean(draws, lambda rate: jnp.array([rate, rate**2]), [2.5, 7.5])


def test_nan_is_counted_and_never_kept():
    def fragile(key, p):
        return jnp.sqrt(p["mu"]) + 0 * jax.random.normal(key)

    for options in ({"keep": 0.9}, {"distance": lambda a, b: 0.0}):
        with pytest.warns(mc.InferenceWarning, match="of 10,000 simulations were NaN"):
            draws = mc.abc(KEY, PRIOR, fragile, 1.0, num_simulations=10_000, **options)
        assert abs(draws.report.num_failed - 5000) < 250
        assert draws["mu"].min() >= 0
    with pytest.raises(mc.InferenceError, match="None of 10,000"):
        mc.abc(KEY, PRIOR, simulate, Y, tolerance=0, num_simulations=10_000)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"observed": Y[:3]}, "shaped"),
        ({"observed": [np.nan] * 4}, "NaN"),
        ({"keep": 5000}, "share"),
        ({"keep": 0.1, "tolerance": 1}, "not both"),
        ({"distance": lambda a, b: a - b}, "scalar"),
        ({"prior": {"mu": mc.dist.Poisson(3)}, "rounds": 2}, "one round"),
    ],
)
def test_bad_requests_are_refused(options, words):
    with pytest.raises(ValueError, match=words):
        mc.abc(KEY, **{"prior": PRIOR, "simulate": simulate, "observed": Y} | options)
