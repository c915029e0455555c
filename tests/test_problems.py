"""Faults are reported, and healthy runs are not."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, autoregressive, gaussian, mixture, of_x
from jax.scipy.stats import norm

import jaxmc as mc


def problems_of(x):
    return " ".join(mc.Draws({"fine": autoregressive(9, *x.shape, 0), "x": x}).problems)


@pytest.mark.quick
@pytest.mark.parametrize("shape", [(1, 2000), (4, 300), (64, 50), (2048, 8), (2048, 20)])
def test_healthy_draws_raise_no_alarm(shape):
    runs = [mc.Draws(autoregressive(seed, *shape, 0.3, (10,))) for seed in range(30)]
    assert [problem for draws in runs for problem in draws.problems] == []


@pytest.mark.parametrize("num_draws", [1, 4, 10, 50])
def test_healthy_short_runs_on_many_chains_raise_no_alarm(num_draws):
    for seed in range(5):
        draws = mc.sample(jax.random.key(seed), gaussian(), num_chains=2048, num_draws=num_draws)
        assert draws.problems == []


@pytest.mark.quick
def test_faulty_draws_are_named():
    x = autoregressive(0, 2048, 100, 0.3)
    assert "disagree about x (" in problems_of(x + 10 * (np.arange(2048) < 5)[:, None])
    assert "drift in x after" in problems_of(x + np.linspace(0, 0.3, 100))
    assert "draws of x are constant" in problems_of(np.full_like(x, 0.1))
    assert "draws of x are constant or not finite" in problems_of(np.where(x > 4, np.inf, x))
    assert "spread of x is too small" in problems_of((x * 50 + 1e9).astype(np.float32))
    assert "effective draws of x," in problems_of(autoregressive(0, 2, 400, 0.98))
    x[3] = x[3, 0]
    assert "1 of 4 chains never moved (3)" in " ".join(mc.Draws(x[:4]).problems)


def sampled_problems(target, **options):
    with pytest.warns(mc.InferenceWarning) as caught:
        draws = mc.sample(KEY, target, **options)
    assert str(caught[0].message) == "\n".join(draws.problems)
    assert draws.map(lambda p: 0.0).problems == draws.problems
    assert f"Problem: {draws.problems[0]}" in str(draws.summary())
    return " ".join(draws.problems)


@pytest.mark.parametrize("options", [{}, {"num_draws": 10}])
def test_two_modes(options):
    target = mixture([0.3, 0.7], [-1, 1], [0.1, 0.1])
    assert "Chains disagree about x[0] (" in sampled_problems(target, **options)


def test_a_funnel_names_its_scale():
    def log_density(p):
        return norm.logpdf(p["v"], 0, 3) + norm.logpdf(p["x"], 0, jnp.exp(p["v"] / 2)).sum()

    target = mc.Target(log_density, {"v": mc.real(), "x": mc.real(9)})
    assert "diverged, mostly where v is small" in sampled_problems(mc.hmc(target), num_draws=500)


@pytest.mark.parametrize("support", [mc.real(), mc.positive()], ids=["real", "positive"])
def test_an_improper_posterior(support):
    assert "proper" in sampled_problems(of_x(lambda x: 0 * x, support))
