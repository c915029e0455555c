"""`mc.importance` and `mc.rejection`."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, STANDARD_ERRORS, assert_mean, assert_moments, mixture, of_x
from jax.scipy.stats import norm
from scipy import special, stats

import jaxmc as mc
from jaxmc import dist
from jaxmc.examples import bioassay

N = 10_000
both = pytest.mark.parametrize("method", [mc.importance, mc.rejection])
BIOASSAY = bioassay.target()
PRIOR = {"alpha": dist.Normal(0, 2), "beta": dist.Normal(10, 10)}


def _window(p, data):
    """A normal between walls; NaN below `nan`."""
    x = p["x"]
    inside = (
        data["offset"] + norm.logpdf(x, data["loc"], data["scale"]) + 0 * jnp.sqrt(x - data["nan"])
    )
    return jnp.where((x > data["low"]) & (x < data["high"]), inside, -jnp.inf)


def window(**changes):
    data = {"loc": 0, "scale": 1, "low": -1e30, "high": 1e30, "nan": -1e30, "offset": 0} | changes
    return mc.Target(_window, {"x": mc.real()}, jax.tree.map(float, data))


def assert_evidence(draws, expected):
    assert abs(draws.log_evidence - expected) < STANDARD_ERRORS * draws.log_evidence_error < 0.1


@both
@pytest.mark.parametrize("proposal", [None, PRIOR], ids=["fitted", "prior"])
def test_stated_errors_cover_the_truth_at_their_rate(method, proposal):
    runs = [method(key, BIOASSAY, proposal, num_draws=N) for key in jax.random.split(KEY, 200)]
    scores = np.array(
        [
            [
                (draws.log_evidence + 4.04004) / draws.log_evidence_error,
                (draws.mean()["alpha"] - 0.9502) / draws.mcse()["alpha"],
                (draws.mean()["beta"] - 9.9831) / draws.mcse()["beta"],
            ]
            for draws in runs
        ]
    )
    assert abs(scores.mean(0)).max() < STANDARD_ERRORS / len(runs) ** 0.5
    assert abs(scores.std(0) - 1).max() < STANDARD_ERRORS / (2 * len(runs)) ** 0.5


@both
@pytest.mark.parametrize(
    ("changes", "truth"),
    [
        ({"low": 5.5}, stats.truncnorm(5.5, np.inf)),
        ({"low": 20, "high": 21}, stats.truncnorm(20, 21)),
        ({"scale": 1e4, "low": 0, "high": 1e-2}, stats.truncnorm(0, 1e-6, scale=1e4)),
        ({"loc": -1e4, "scale": 0.5}, stats.truncnorm(-np.inf, np.inf, -1e4, 0.5)),
    ],
)
def test_walls_and_far_places_with_no_proposal(method, changes, truth):
    draws = method(KEY, window(**changes), num_draws=N)
    assert_mean(draws, lambda p: p["x"][..., None] < truth.ppf([0.1, 0.5, 0.9]), [0.1, 0.5, 0.9])
    centre = truth.median()
    density = stats.norm(changes.get("loc", 0), changes.get("scale", 1)).logpdf(centre)
    assert_evidence(draws, density - truth.logpdf(centre))


def test_two_distant_modes_get_their_masses():
    draws = mc.importance(KEY, mixture([0.3, 0.7], [-10, 10], [1, 1]), num_draws=N)
    assert_mean(draws, lambda p: p["x"][0] > 0, 0.7)
    assert_evidence(draws, 5 * math.log(2 * math.pi))


def test_more_modes_than_the_proposal_has_ellipsoids_are_reported():
    """Each value of k has a narrow mode of its own."""
    params = {"k": mc.discrete(range(7)), "x": mc.real()}
    target = mc.Target(lambda p: norm.logpdf(p["x"], 1000 * p["k"]), params)
    with pytest.warns(mc.InferenceWarning, match="more modes"):
        mc.importance(KEY, target, num_draws=N)


@both
def test_constrained_and_discrete_parameters_together(method):
    """k has mass in proportion to k, and given it the rate is Gamma(k, 1)."""

    def log_density(p):
        rate = dist.Gamma(p["k"], 1).log_prob(p["rate"])
        return jnp.log(p["k"]) + rate + (jnp.array([1, 2, 4]) * jnp.log(p["w"])).sum()

    params = {"k": mc.discrete(range(1, 8)), "rate": mc.positive(), "w": mc.simplex(3)}
    draws = method(KEY, mc.Target(log_density, params), num_draws=N)
    assert_mean(draws, lambda p: p["k"] == jnp.arange(1, 8), np.arange(1, 8) / 28)
    assert_moments(draws, "rate", 5, 8**0.5)
    assert_mean(draws, lambda p: p["w"], [0.2, 0.3, 0.5])
    assert_evidence(draws, math.log(28) + special.gammaln([2, 3, 5]).sum() - special.gammaln(10))


@both
def test_a_plain_object_is_a_proposal_and_the_support_truncates_it(method):
    class Proposal:
        loc = 0.0

        def sample(self, key, shape):
            return self.loc + jax.random.laplace(key, shape)

        def log_prob(self, x):
            return jax.scipy.stats.laplace.logpdf(x, self.loc)

    proposal, target = Proposal(), of_x(norm.logpdf, mc.positive())
    for proposal.loc in (0.0, 1.0):
        draws = method(KEY, target, proposal, num_draws=70_001)
        assert draws["x"].shape == draws.log_weights.shape == (1, 70_001)
        assert_moments(draws, "x", *np.array(stats.halfnorm.stats()) ** [1, 0.5])
        assert_evidence(draws, math.log(0.5))


@pytest.mark.quick
def test_importance_corrects_laplace():
    target = bioassay.target(flat=True)
    draws = mc.importance(KEY, target, mc.laplace(target), num_draws=N)
    assert_moments(draws, "beta", 11.636, 5.773)
    assert_evidence(draws, 1.1832)


@pytest.mark.quick
def test_extreme_weights():
    flat = {"x": dist.Uniform(0, 1)}
    equal = mc.importance(KEY, window(scale=1e3, offset=-1e7, low=0, high=1), flat, num_draws=N)
    assert equal.ess()["x"] == pytest.approx(N, rel=1e-4)
    with pytest.warns(mc.InferenceWarning, match="most of the weight"):
        spike = mc.importance(KEY, window(loc=0.5, scale=1e-6), flat, num_draws=N)
    assert spike.ess()["x"] == pytest.approx(1)
    for method in (mc.importance, mc.rejection):
        with pytest.raises(mc.InferenceError, match="zero or NaN at all"):
            method(KEY, window(low=2), flat, num_draws=N)


@both
@pytest.mark.parametrize(
    ("changes", "proposal", "message"),
    [
        ({}, dist.Uniform(-1.5, 4), "mass where the proposal has none"),
        ({"nan": -1}, None, "NaN"),
    ],
)
def test_problems(method, changes, proposal, message):
    with pytest.warns(mc.InferenceWarning, match=message):
        method(KEY, window(**changes), proposal and {"x": proposal}, num_draws=N)


@both
def test_float32_gives_way_or_under_jit_is_reported(method):
    traced = jax.jit(lambda target: method(KEY, target, num_draws=N))
    assert "float32 rounds it" in " ".join(traced(window(offset=-1e8)).problems)
    far = window(loc=1.7e9, scale=10)
    assert "spread of x is too small" in " ".join(traced(far).problems)
    assert_moments(method(KEY, far, num_draws=N), "x", 1.7e9, 10)


def test_light_tails_raise_the_alarm():
    with pytest.warns(mc.InferenceWarning, match="Pareto k"):
        mc.importance(KEY, window(scale=4), dist.Normal(0, 1), num_draws=N)
    with pytest.raises(mc.InferenceError, match="tails are lighter"):
        mc.rejection(KEY, window(scale=4), dist.Normal(0, 1), num_draws=N, max_proposals=1e7)


@pytest.mark.quick
def test_a_bound_is_kept_if_it_holds_and_raised_if_not():
    proposal = dist.Normal(0, 2)
    exact = mc.rejection(KEY, window(), proposal, num_draws=N, log_bound=math.log(2))
    assert exact.report.log_bound == pytest.approx(math.log(2))
    assert exact.report.acceptance_rate == pytest.approx(0.5, abs=0.015)
    low = mc.rejection(KEY, window(), proposal, num_draws=N, log_bound=-1)
    assert low.report.log_bound > math.log(2)
    for draws in (exact, low):
        assert stats.kstest(draws["x"][0], "norm").pvalue > 1e-4
        assert draws.ess()["x"] == N
    with pytest.raises(mc.InferenceError, match=r"rate is 9.\de-14.*log_bound is 29.3 above"):
        mc.rejection(KEY, window(), proposal, num_draws=N, log_bound=30)


def test_strict_promotion_settings_change_nothing():
    target = of_x(lambda x: -x * x / 2, mc.real())
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        draws = mc.importance(KEY, target, dist.Normal(0, 2), num_draws=N).resample(KEY, 1000)
        row = draws.summary()["x"]
    assert abs(row["mean"]) < STANDARD_ERRORS * row["mcse"] < 0.2


def test_rejection_under_jit_and_vmap():
    target = window()

    def solve(bound):
        return mc.rejection(KEY, target, dist.Normal(0, 2), num_draws=N, log_bound=bound)

    draws = jax.jit(jax.vmap(solve))(jnp.array([1.0, 30]))
    np.testing.assert_allclose(draws["x"][0], solve(1.0)["x"], atol=1e-5)
    assert np.isnan(draws["x"][1]).all()
    assert [problem[:26] for problem in draws.problems] == ["Run 1: The acceptance rate"]


@pytest.mark.quick
@both
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"num_draws": 0}, "at least 1"),
        ({"num_draws": 10**12}, "at most"),
        ({"num_draws": 1e4}, "integer"),
        ({"key": 0}, "key"),
        ({"proposal": stats.norm()}, "sample"),
        ({"proposal": {"alpha": dist.Normal(0, 1)}}, "shaped like"),
        ({"proposal": PRIOR | {"beta": dist.Normal([0, 0], 1)}}, "must give the shapes"),
        ({"proposal": PRIOR | {"beta": dist.Poisson(3)}}, "continuous proposal"),
    ],
)
def test_bad_arguments(method, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        method(**{"key": KEY, "target": BIOASSAY, "num_draws": N} | arguments)
