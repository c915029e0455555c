"""Pareto smoothing, and the summaries, resampling and densities of weighted draws."""

import arviz
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, STANDARD_ERRORS
from scipy import special, stats

import jaxmc as mc
from jaxmc.draws.independent import Independent

RNG = np.random.default_rng


def weighted(x, log_weights):
    report = Independent(np.zeros(x[0].size), np.zeros(x[0].size, bool))
    log_weights = jnp.asarray(log_weights - special.logsumexp(log_weights), float)
    return mc.Draws({"x": jnp.asarray(x)[None]}, report=report, weighting=log_weights[None])


def arviz_smooth(log_weights):
    if hasattr(arviz, "psislw"):
        return arviz.psislw(log_weights)
    from arviz_stats.base import array_stats

    return array_stats.psislw(-log_weights)  # It takes a log-likelihood.


# The tail holds 3√count draws. ArviZ 0.23 rounds that up, and 1.x down.
@pytest.mark.quick
@pytest.mark.parametrize("count", [100, 150**2])
def test_smoothing_matches_arviz(count, dtype):
    rng = RNG(0)
    rows = [np.log(rng.pareto(1 / k, count)) for k in (0.2, 0.7, 1.5)]
    rows += [np.log(rng.uniform(size=count)), 3 * rng.normal(size=count) - 1e7]
    smoothed, k = mc.diagnostics.pareto_smooth(np.array(rows))
    tolerance = 1e-8 if dtype is np.float64 else 2e-3
    for i, row in enumerate(rows):
        theirs = arviz_smooth(row)
        np.testing.assert_allclose(k[i], theirs[1], atol=tolerance)
        np.testing.assert_allclose(smoothed[i], theirs[0], atol=tolerance)


def test_smoothing_of_weights_with_no_tail():
    equal, spike = np.full(100, -1e7), np.append(200, RNG(0).normal(size=99))
    steps = np.log(np.repeat([1.0, 9], [90, 10]))
    rows = np.array([equal, spike, steps, np.full(100, -np.inf), np.append(np.nan, equal[1:])])
    smoothed, k = mc.diagnostics.pareto_smooth(rows)
    np.testing.assert_array_equal(k, [-np.inf, np.inf, -np.inf, np.nan, np.nan])
    np.testing.assert_allclose(smoothed[:3], special.log_softmax(rows[:3], 1), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (1e25, 0), (1e-25, 0), (1, 1e4)])
def test_summaries_honour_weights(scale, shift):
    """More draws than one block, and NaN where there is no weight."""
    rng = RNG(1)
    x = (scale * rng.normal(size=(70_001, 2)) + shift).astype(np.float32).astype(float)
    weights = rng.exponential(size=len(x)) * (x[:, 0] > shift - scale)
    weights /= weights.sum()
    with np.errstate(divide="ignore"):
        draws = weighted(np.where(weights[:, None] > 0, x, np.nan), np.log(weights))
    mean, share = weights @ x, weights @ weights
    np.testing.assert_allclose(draws.mean()["x"], mean, rtol=2e-7, atol=1e-6 * scale)
    sd = np.sqrt(np.diag(np.cov(x.T, aweights=weights)))
    np.testing.assert_allclose(draws.sd()["x"], sd, rtol=1e-4)
    np.testing.assert_allclose(draws.mcse()["x"], np.sqrt(weights**2 @ (x - mean) ** 2), rtol=1e-3)
    np.testing.assert_allclose(draws.ess()["x"], [1 / share] * 2, rtol=1e-4)
    assert draws.probability(lambda p: p["x"][0] > shift) == pytest.approx(
        weights @ (x[:, 0] > shift)
    )
    levels = np.array([0, 0.05, 0.5, 1])
    expected = np.quantile(
        x[weights > 0], levels, 0, weights=weights[weights > 0], method="inverted_cdf"
    )
    for quantiles in (draws.quantile(levels), jax.jit(mc.Draws.quantile)(draws, levels)):
        np.testing.assert_allclose(quantiles["x"], expected, atol=1e-3 * scale)


@pytest.mark.quick
def test_systematic_resampling_rounds_each_expected_count():
    count = 100_000
    weights = RNG(2).exponential(size=count) * (np.arange(count) % 3 > 0)
    with np.errstate(divide="ignore"):
        draws = weighted(np.arange(count), np.log(weights))
    resample = jax.jit(lambda key, draws: draws.resample(key, count)["x"][0])
    assert resample.lower(KEY, draws).compile().memory_analysis().temp_size_in_bytes < 100 * count
    first, second = (np.asarray(resample(key, draws)) for key in jax.random.split(KEY))
    times = np.bincount(first, minlength=count)
    assert abs(times - count * weights / weights.sum()).max() < 1.001
    assert not times[weights == 0].any()
    # Any part is a fair sample, and two resamples pair up independently.
    for a, b in [(first, np.arange(count)), (first, second), (first[1:], first[:-1])]:
        assert abs(np.corrcoef(a, b)[0, 1]) < STANDARD_ERRORS / count**0.5


@pytest.mark.parametrize("options", [{}, {"method": "multinomial"}, {"replace": False}])
def test_resampling_follows_the_weights(options):
    x = RNG(3).normal(size=200_000)
    source = weighted(x, -(x**2) / 2 + x)
    draws = source.resample(KEY, 5000, **options)
    assert stats.kstest(draws["x"][0], stats.norm(0.5, 0.5**0.5).cdf).pvalue > 1e-4
    np.testing.assert_allclose(draws.log_weights, np.full((1, 5000), -np.log(5000)), rtol=1e-6)
    noise = draws.sd()["x"] ** 2 / 5000 + source.mcse()["x"] ** 2
    assert draws.mcse()["x"] == pytest.approx(float(noise) ** 0.5, rel=0.01)


def test_without_replacement_no_draw_repeats_and_a_bias_is_reported():
    draws = weighted(
        np.arange(1000), np.where(np.arange(1000) < 900, np.linspace(0, 5, 1000), -np.inf)
    )
    with pytest.warns(mc.InferenceWarning, match="heaviest draws"):
        assert sorted(draws.resample(KEY, 900, replace=False)["x"][0]) == list(range(900))
    with pytest.raises(ValueError, match="at most 900"):
        draws.resample(KEY, 901, replace=False)


def test_resampled_chains_keep_their_problems_and_their_ess():
    stuck = mc.Draws(np.repeat(RNG(4).normal(size=(4, 10)), 100, axis=1))
    draws = stuck.resample(KEY, 10_000)
    assert draws.problems == stuck.problems != []
    assert draws.ess() == pytest.approx(float(stuck.ess()), rel=0.02)
    with pytest.raises(ValueError, match="no evidence"):
        _ = draws.log_evidence


@pytest.mark.parametrize(
    "truth",
    [stats.expon(), stats.uniform(2, 3), stats.beta(1, 3), stats.norm(5, 1e-3), stats.cauchy()],
)
def test_density_is_right_up_to_the_bounds(truth):
    u = RNG(5).beta(0.8, 0.9, 100_000)
    x, density = weighted(truth.ppf(u), -stats.beta(0.8, 0.9).logpdf(u)).density("x")
    assert truth.support()[0] <= x.min() < x.max() <= truth.support()[1]
    assert np.trapezoid(density, x) == pytest.approx(1, abs=0.01)
    assert abs(density - truth.pdf(x)).max() < 0.07 * truth.pdf(x).max()


def test_density_keeps_modes_apart_and_names_entries():
    rng = RNG(6)
    x = rng.normal(size=(4, 5000, 2)) + [0, 50] * rng.integers(2, size=(4, 5000, 1))
    draws = mc.Draws({"a": {"b": x}, "k": rng.binomial(2, 0.5, (4, 5000))})
    at, density = draws.density("a.b[1]", points=300)
    assert abs(density - (stats.norm.pdf(at) + stats.norm.pdf(at, 50)) / 2).max() < 0.02
    assert draws.density("a.b", points=300).density.shape == (300, 2)
    np.testing.assert_allclose(draws.density("k"), [[0, 1, 2], [0.25, 0.5, 0.25]], atol=0.02)
    with pytest.raises(ValueError, match="Nothing is called 'c'"):
        draws.density("c")
