"""Predictive draws and leave-one-out, on a normal mean with a flat prior."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, assert_moments, autoregressive
from jax.scipy.stats import norm
from scipy import stats

import jaxmc as mc

with warnings.catch_warnings(action="ignore"):
    import arviz

pytestmark = pytest.mark.quick

Y = np.random.default_rng(0).normal(size=(4, 5))


def model(y=Y):
    return mc.Target.bayes(
        lambda p, y: 0.0, lambda p, y: norm.logpdf(y, p["mu"]), {"mu": mc.real()}, y
    )


METHODS = {
    "sample": lambda target: mc.sample(KEY, target),
    "importance": lambda target: mc.importance(KEY, target, num_draws=20_000),
    "grid": mc.grid,
}


@pytest.fixture(scope="module", params=METHODS)
def draws(request):
    return METHODS[request.param](model())


def test_predictive_draws(draws):
    new = draws.predictive(KEY, lambda key, p: {"y": p["mu"] + jax.random.normal(key, (2,))})
    assert_moments(new, "y", Y.mean(), 1.05**0.5)
    keys = draws.predictive(KEY, lambda key, p: jax.random.bits(key, (2,))).values.reshape(-1, 2)
    assert len(np.unique(keys, axis=0)) == len(keys)


def test_loo_matches_exact_refits(draws, monkeypatch):
    monkeypatch.setattr("jaxmc.checks.loo._NUMBERS_AT_ONCE", 7 * draws.as_sample().cloud.size)
    found = mc.loo(model(), draws)
    exact = stats.norm.logpdf(Y, (Y.sum() - Y) / 19, (20 / 19) ** 0.5)
    # A term's Monte Carlo error is about the residual, times the posterior's sd, over √ESS.
    assert (
        abs(found.pointwise - exact) < 5 * (abs(Y - Y.mean()) + 0.2) * (20 * 8000) ** -0.5
    ).all()
    assert found.elpd == pytest.approx(exact.sum(), abs=0.05)
    assert str(found).startswith(f"elpd {found.elpd:.2f} (se")


def test_loo_matches_arviz():
    y, mu = Y.ravel(), Y.mean() + autoregressive(0, 4, 1000, 0.5) / 20**0.5
    groups = {"posterior": {"mu": mu}, "log_likelihood": {"y": stats.norm.logpdf(y, mu[..., None])}}
    is_old = hasattr(arviz, "psislw")  # Its se divides by n, and that of 1.x by n - 1.
    theirs = arviz.loo(
        arviz.from_dict(**groups) if is_old else arviz.from_dict(groups), pointwise=True
    )
    with jax.enable_x64(True):
        found = mc.loo(model(y), mc.Draws({"mu": mu}))
    expected = (
        (theirs.elpd_loo, theirs.se * (20 / 19) ** 0.5, theirs.p_loo)
        if is_old
        else (theirs.elpd, theirs.se, theirs.p)
    )
    np.testing.assert_allclose([found.elpd, found.se, found.p_loo], expected, rtol=1e-4)
    if not is_old:  # ArviZ 0.23 rounds the length of the tail the other way.
        np.testing.assert_allclose(found.pareto_k, theirs.pareto_k, atol=1e-6)


def test_loo_names_an_outlier_and_needs_terms():
    y = np.append(Y.ravel(), 40)
    draws = mc.Draws({"mu": y.mean() + autoregressive(0, 4, 1000, 0) / 21**0.5})
    with pytest.warns(mc.InferenceWarning, match=r"Observations \[20\] sway"):
        mc.loo(model(y), draws)
    with pytest.raises(ValueError, match="one term per observation"):
        mc.loo(mc.Target(lambda p: jnp.sum(p["mu"]), {"mu": mc.real()}), draws)
