"""Sensitivity to the prior and reweighting, on a normal mean where all is known."""

import pickle
import warnings

import jax
import numpy as np
import pytest
from helpers import KEY, STANDARD_ERRORS, assert_moments
from jax.scipy.stats import norm

import jaxmc as mc

pytestmark = pytest.mark.quick

Y = np.array([[0.3, 4.1, 0.0]])
# The second prior is at odds with its observation, and the third has next to none to go on.
PRIOR = {"m": 0, "s": np.array([30.0, 1.0, 1.0])}
NOISE = np.array([1.0, 1.0, 100.0])


def model(support=None, **changes):
    return mc.Target.bayes(
        lambda p, data: norm.logpdf(p["mu"], data["m"], data["s"]).sum(),
        lambda p, data: norm.logpdf(data["y"], p["mu"], NOISE),
        {"mu": support or mc.real(3)},
        PRIOR | {"y": Y} | changes,
    )


def posterior(m=0.0, s=PRIOR["s"], y=Y):
    variance = 1 / (1 / s**2 + 1 / NOISE**2)
    return variance * (m / s**2 + y[0] / NOISE**2), variance**0.5


METHODS = {
    "sample": lambda target: mc.sample(KEY, target, ess=40_000),
    "importance": lambda target: mc.importance(KEY, target, num_draws=50_000),
    "grid": mc.grid,
}


@pytest.fixture(scope="module", params=METHODS)
def draws(request):
    return METHODS[request.param](model())


def test_derivatives_of_the_mean_and_the_verdicts(draws):
    found = mc.sensitivity(model(), draws)
    assert list(found.derivatives) == ["m", "s"]
    for name, expected in [
        ("m", jax.jacobian(lambda m: posterior(m)[0])(0.0)),
        ("s", jax.jacobian(lambda s: posterior(s=s)[0])(PRIOR["s"])),
    ]:
        error = found.derivative_errors[name]["mu"]
        assert (abs(found.derivatives[name]["mu"] - expected) <= STANDARD_ERRORS * error).all()
        assert (error < 0.03).all()
    assert found.conflict["mu"].tolist() == [False, True, False]
    assert "conflict about mu[1]:" in found.problems[0]
    assert "prior decides mu[2]," in found.problems[1]
    assert str(found).split()[:3] == ["prior", "prior", "mcse"]
    assert found.table["mu[1]"]["d/dm"] == found.derivatives["m"]["mu"][1]


def test_power_scaling_matches_arviz():
    with warnings.catch_warnings(action="ignore"):
        theirs = pytest.importorskip("arviz_stats.base").array_stats
    draws = mc.sample(KEY, model(), ess=40_000)
    found, x = mc.sensitivity(model(), draws), np.asarray(draws["mu"], float)
    prior = np.asarray(norm.logpdf(x, 0, PRIOR["s"]).sum(-1), float)
    powers = 1 / 1.001, 1.001
    weights = [np.exp((power - 1) * prior) for power in powers]
    expected = [theirs.power_scale_sense(x[..., i], *weights, *powers) for i in range(3)]
    np.testing.assert_allclose(found.prior["mu"], expected, rtol=1e-3)


def test_the_errors_of_power_scaling_are_its_spread_between_runs():
    mean, sd = posterior()
    runs = mean + sd * np.random.default_rng(0).normal(size=(40, 4, 1000, 3))
    found = [mc.sensitivity(model(), mc.Draws({"mu": x}), by=[]) for x in runs]
    values, errors = np.array(
        [(s.prior["mu"][1:], s.prior_error["mu"][1:]) for s in found]
    ).swapaxes(0, 1)
    ratio = (errors**2).mean(0) ** 0.5 / values.std(0, ddof=1)
    assert (abs(np.log(ratio)) < STANDARD_ERRORS / 78**0.5).all()


def test_any_entry_of_the_data_by_name_without_a_prior():
    target = mc.Target(
        lambda p, data: norm.logpdf(data["y"], p["mu"]).sum(),
        {"mu": mc.real()},
        {"y": [1, 2, 4, 5]},
    )
    found = mc.sensitivity(target, mc.sample(KEY, target), by="y")
    error = abs(found.derivatives["y"]["mu"] - 0.25)
    assert (error < STANDARD_ERRORS * found.derivative_errors["y"]["mu"]).all()
    assert found.prior is None
    with pytest.raises(ValueError, match=r"Target\.bayes"):
        mc.sensitivity(target, mc.Draws({"mu": np.ones((2, 9))}))
    with pytest.raises(ValueError, match="data holds y"):
        mc.sensitivity(target, mc.Draws({"mu": np.ones((2, 9))}), by="m")
    with pytest.raises(ValueError, match="shaped"):
        mc.sensitivity(target, mc.Draws({"nu": np.ones((2, 9))}), by="y")


def test_another_prior_by_reweighting(draws):
    moved = draws.reweight(model(m=0.4))
    assert_moments(moved, "mu", *posterior(0.4))
    assert moved.report.pareto_k < 0.5
    assert (moved.mcse()["mu"] < 0.02).all()
    assert "reweighted; Pareto k" in str(moved.summary())
    assert_moments(moved.reweight(model(m=0.2)), "mu", *posterior(0.2))
    with pytest.warns(mc.InferenceWarning, match="too far from the old"):
        draws.reweight(model(m=6.0))


def test_reweighted_errors_count_autocorrelation():
    kernel = mc.random_walk(model(), 0.3)
    mean, sd = posterior()
    states = jax.vmap(kernel.init)({"mu": mean + sd * jax.random.normal(KEY, (64, 3))})
    draws = mc.run(jax.random.key(1), kernel, states, 4000)[1]
    np.testing.assert_allclose(draws.reweight(model()).mcse()["mu"], draws.mcse()["mu"], rtol=1e-2)
    np.testing.assert_allclose(
        draws.reweight(model()).ess("sd")["mu"], draws.ess("sd")["mu"], rtol=1e-2
    )


def test_reweighting_supports_files_and_derivatives():
    draws = mc.sample(KEY, model(), ess=40_000)
    half = draws.reweight(model(mc.interval([-99, -99, 0], np.inf, 3)))
    assert abs(half.mean()["mu"][2] - (2 / np.pi) ** 0.5) < STANDARD_ERRORS * half.mcse()["mu"][2]
    with pytest.raises(ValueError, match="cannot be"):
        half.reweight(model())
    stored = pickle.loads(pickle.dumps(draws))
    with pytest.raises(ValueError, match="source="):
        stored.reweight(model(m=0.1))
    slope = jax.jacobian(lambda m: stored.reweight(model(m=m), source=model()).mean()["mu"])(0.0)
    np.testing.assert_allclose(
        slope, mc.sensitivity(model(), draws).derivatives["m"]["mu"], atol=2e-3
    )
