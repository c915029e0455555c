"""The options of `mc.sample`, its stopping rule and its errors."""

import io
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, assert_mean, assert_moments, gaussian, of_x, smallest_ess

import jaxmc as mc
from jaxmc.chains import progress, runner


@pytest.mark.quick
@pytest.mark.parametrize("ess", [None, 50_000])
def test_it_stops_soon_after_every_mean_and_variance_has_its_ess(ess):
    draws = mc.sample(KEY, gaussian(), ess=ess)
    assert 1 <= smallest_ess(draws) / (ess or 10_000) < 1.5
    assert draws.rhat()["x"].max() <= 1.01
    assert draws.problems == []
    assert isinstance(draws["x"], jax.Array)


@pytest.mark.parametrize("num_chains", [1, 2, 77, 65_536])
def test_any_number_of_chains(num_chains):
    draws = mc.sample(KEY, gaussian([1, 2, 3], np.diag([0.1, 1, 10])), num_chains=num_chains)
    assert draws.num_chains == num_chains == len(np.unique(draws["x"][:, -1], axis=0))
    assert_moments(draws, "x", [1, 2, 3], [0.1, 1, 10])


def test_an_accelerator_gets_thousands_of_chains(monkeypatch):
    monkeypatch.setattr(runner, "on_cpu", lambda: False)
    draws = mc.sample(KEY, gaussian())
    assert draws.num_chains == 4096
    assert_moments(draws, "x", 0, 1)


def test_the_key_alone_decides_the_draws():
    first = mc.sample(jax.random.key(5), gaussian())
    chex.assert_trees_all_equal(first.values, mc.sample(jax.random.PRNGKey(5), gaussian()).values)
    other = mc.sample(jax.random.key(6), gaussian())
    assert not np.isin(other["x"][:, 0, 0], first["x"][:, 0, 0]).any()


def test_stated_errors_cover_the_truth_at_their_nominal_rate():
    runs = [mc.sample(jax.random.key(seed), gaussian()) for seed in range(100)]
    scores = np.ravel([draws.mean()["x"] / draws.mcse()["x"] for draws in runs])
    # The sd of 300 standard normals has a standard error of 0.04.
    assert 0.8 < scores.std() < 1.2


def autoregression(key, state):
    noise = np.sqrt(1 - 0.95**2) * jax.random.normal(key)
    return state.replace(position={"x": 0.95 * state.position["x"] + noise}, stats={"z": noise})


def test_a_plain_function_is_a_kernel_and_slow_draws_are_thinned():
    draws = mc.sample(KEY, autoregression, init={"x": 5})
    assert_moments(draws, "x", 0, 1)
    assert draws.stats["z"].shape == draws["x"].shape
    assert draws.report.thin > 2
    assert 10_000 <= smallest_ess(draws) > draws["x"].size / 10


def test_it_stops_at_its_budget_and_says_so():
    with pytest.warns(mc.InferenceWarning, match="after 100 steps.* of x, short of 10,000.*budget"):
        draws = mc.sample(KEY, autoregression, init={"x": 5}, max_steps=100)
    assert draws.num_draws * draws.report.thin <= 100


def test_starts_may_be_one_position_or_one_per_chain():
    kernel = mc.hmc(gaussian(), step_size=1e-3, num_steps=1)
    each = np.arange(12).reshape(4, 3)
    with pytest.warns(mc.InferenceWarning, match="Nothing shows that the chains converged"):
        apart, together = (
            mc.sample(KEY, kernel, num_warmup=0, num_draws=1, **options)
            for options in [{"init": {"x": each}}, {"init": {"x": [1, 2, 3]}, "num_chains": 4}]
        )
    np.testing.assert_allclose(apart["x"][:, 0], each, atol=0.01)
    np.testing.assert_allclose(together["x"][:, 0], [[1, 2, 3]] * 4, atol=0.01)


def test_default_starts_look_further_when_the_density_is_zero_nearby():
    def log_density(x):
        return jnp.where(x > 500, -((x - 600) ** 2) / 2, -jnp.inf)

    draws = mc.sample(KEY, of_x(log_density, mc.positive()))
    assert_mean(draws, lambda p: p["x"] - 600, 0)


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("stream", "notebook", "delay", "shown"),
    [
        (Terminal, False, 0, True),
        (io.StringIO, True, 0, True),
        (io.StringIO, False, 0, False),
        (Terminal, False, 1000, False),
    ],
)
def test_only_long_watched_runs_show_progress(monkeypatch, stream, notebook, delay, shown):
    monkeypatch.setattr(progress, "DELAY_SECONDS", delay)
    monkeypatch.setattr(sys, "stderr", stream())
    if notebook:
        monkeypatch.setitem(sys.modules, "ipykernel", object())
    mc.sample(KEY, gaussian())
    output = sys.stderr.getvalue()
    assert ("Warm-up" in output and "Sampling" in output) if shown else output == ""


SCALE = mc.Target(lambda p: jnp.log(p["mu"][0]) - p["sd"], {"mu": mc.real(2), "sd": mc.positive()})


@pytest.mark.quick
@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"init": {"mu": [1, 1], "sd": -1}}, ValueError, "sd is outside.*positive"),
        ({"init": {"mu": [1, np.nan], "sd": 1}}, ValueError, "mu is outside.*finite"),
        ({"init": {"mu": [1, 1, 1], "sd": 1}}, ValueError, r"mu has shape \(3,\).*\(2,\)"),
        ({"init": {"mu": np.ones((3, 2)), "sd": 1}, "num_chains": 4}, ValueError, r"\(4, 2\)"),
        ({"init": {"mu": [1, 1]}}, ValueError, "sd"),
        ({"init": {"mu": [1, 1], "sd": "a"}}, TypeError, "sd must be numbers"),
        ({"init": {"mu": [-1, 1], "sd": 1}}, ValueError, r"is nan at mu\[0\] = -1"),
        ({"num_chains": 0}, ValueError, "num_chains"),
        ({"num_draws": 1.5}, TypeError, "num_draws"),
        ({"num_warmup": -1}, ValueError, "num_warmup"),
        ({"ess": 0}, ValueError, "ess"),
        ({"ess": "many"}, TypeError, "ess"),
        ({"ess": 100, "num_draws": 100}, ValueError, "fixes the length"),
    ],
)
def test_bad_options_are_named(options, error, words):
    with pytest.raises(error, match=words):
        mc.sample(KEY, SCALE, **options)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: mc.sample(0, SCALE), TypeError, "jax.random.key"),
        (lambda: mc.sample(jax.random.split(KEY), SCALE), TypeError, "one key"),
        (lambda: mc.sample(KEY, lambda p: 0.0), ValueError, r"mc.Target\("),
        (lambda: mc.sample(KEY, "hmc"), TypeError, "Target or a kernel"),
        (lambda: mc.sample(KEY, lambda key, s: s, init=np.zeros(3)), ValueError, "num_chains"),
        (lambda: mc.sample(KEY, lambda key, s: s.position, init=0.0), TypeError, "like the one"),
        (lambda: jax.jit(mc.sample)(KEY, SCALE), ValueError, "num_draws"),
        (lambda: mc.run(KEY, autoregression, mc.State({"x": 0.0}), 5), ValueError, "chain axis"),
    ],
)
def test_bad_calls_are_explained(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_no_finite_start_is_an_error_with_an_example():
    with pytest.raises(mc.InferenceError, match=r"No start.*is nan at x = "):
        mc.sample(KEY, of_x(lambda x: jnp.log(-x), mc.positive()))


def test_a_gradient_that_is_nan_everywhere_is_an_error_naming_the_parameter():
    target = mc.Target(
        lambda p: jnp.sqrt(0 * p["b"]) - p["a"] ** 2, {"a": mc.real(), "b": mc.real()}
    )
    with pytest.raises(mc.InferenceError, match="gradient of the log-density in b is"):
        mc.sample(KEY, target)
