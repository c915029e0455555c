"""Sampling under `jit` and `vmap`, what gets compiled, and what the programs hold."""

import logging
import re
import sys

import jax
import numpy as np
import pytest
from helpers import KEY, STANDARD_ERRORS, assert_moments, gaussian, output_of, python
from jax.scipy.stats import norm

import jaxmc as mc

pytestmark = pytest.mark.quick


def location(y):
    # A new function each time, which holds one of JAX's own derivative rules.
    def log_density(p, y):
        return norm.logpdf(y, p["mu"]).sum() + 0 * jax.nn.softplus(p["mu"])

    return mc.Target(log_density, {"mu": mc.real()}, y)


def test_under_jit_with_a_traced_bound_and_closure():
    @jax.jit
    def fit(high, rate):
        params = {"u": mc.interval(0, high), "x": mc.positive()}
        return mc.sample(KEY, mc.Target(lambda p: -rate * p["x"], params), num_draws=100)

    draws = fit(3.0, 0.5)
    assert_moments(draws, "u", 1.5, 3 / np.sqrt(12))
    assert_moments(draws, "x", 2, 2)
    assert draws.problems == []


def test_under_vmap_each_data_set_gets_its_own_answer_and_problems():
    y = np.random.default_rng(0).normal(size=(4, 9)) + np.array([[0], [100], [-7], [np.nan]])
    draws = jax.vmap(lambda y: mc.sample(KEY, location(y), num_chains=16, num_draws=500))(y)
    assert draws["mu"].shape == (4, 16, 500)
    assert draws.quantile([0.1, 0.5, 0.9])["mu"].shape == (4, 3)
    scores = (draws.mean()["mu"] - y.mean(1)) / draws.mcse()["mu"]
    assert abs(scores[:3]).max() < STANDARD_ERRORS
    np.testing.assert_allclose(draws.sd()["mu"][:3], 1 / 3, rtol=STANDARD_ERRORS / np.sqrt(8000))
    assert [problem[:33] for problem in draws.problems] == ["Run 3: Some chains have no finite"]
    assert draws.summary()["mu[1]"]["50%"] == pytest.approx(y[1].mean(), abs=0.05)


def test_new_data_of_the_same_shape_compiles_nothing(caplog):
    def compilations(y, **options):
        caplog.clear()
        with jax.log_compiles(), caplog.at_level(logging.WARNING):
            draws = mc.sample(KEY, location(y), **options)
            draws.summary()
        assert float(draws.mean()["mu"]) == pytest.approx(np.mean(y), abs=0.05)
        return caplog.text.count("Finished XLA compilation")

    assert compilations(np.arange(7.0)) > 0
    assert compilations(np.arange(7.0) * 50) == 0
    assert compilations(-np.ones(7), ess=33_333) == 0
    assert compilations(np.ones(7), num_draws=57) == 0


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("metric", ["diagonal", "dense", "low_rank"])
def test_programs_lower_for_accelerators_with_no_callback_and_exact_matmuls(platform, metric):
    kernel = mc.hmc(gaussian(np.zeros(40)), metric=metric)
    fit = jax.jit(lambda key: mc.sample(key, kernel, num_chains=4096, num_draws=10).values)
    text = jax.export.export(fit, platforms=[platform])(KEY).mlir_module()
    operations = re.sub(r"loc\(.*", "", text)
    assert not re.search(r"callback|infeed|outfeed|stablehlo\.(send|recv)", operations)
    products = re.findall(r"stablehlo\.dot_general.*", text)
    assert len(products) > 5
    assert all("precision = [HIGHEST, HIGHEST]" in product for product in products)


@pytest.mark.skipif(sys.platform != "linux", reason="The limit is Linux's.")
def test_a_new_model_frees_compiled_programs_only_near_the_limit_on_mappings(monkeypatch):
    cleared = []
    monkeypatch.setattr(jax, "clear_caches", lambda: cleared.append(True))
    for share, slope in [(1, 1.2345), (0, 1.2345), (0, 2.3456)]:
        assert not cleared
        monkeypatch.setattr("jaxmc.compilation._MOST_MAPPED", share)
        mc.Target(lambda p, slope=slope: -slope * p, mc.positive())
    assert cleared


COUNT_CACHE_MISSES = """
import jax, jaxmc as mc
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event.split("/")[-1]))
mc.sample(jax.random.key(0), mc.Target(lambda x, y: -((x - y) ** 2).sum(), mc.real(2), [1, 2]))
print(events.count("cache_misses"), events.count("cache_hits"))
"""


@pytest.mark.quick
def test_a_second_process_finds_every_program_in_the_persistent_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    first, second = (output_of(python("-c", COUNT_CACHE_MISSES)).split() for _ in range(2))
    assert 4 <= int(first[0]) <= 7  # Each program is compiled once, though several are rehearsed.
    assert second == ["0", first[0]]


GAUSSIAN_PROCESS = """
import jax, jax.numpy as jnp, jaxmc as mc, numpy as np
x = np.linspace(0, 5, 30)
def log_density(scale):
    cov = jnp.exp(-abs(x - x[:, None]) / scale) + 0.1 * np.eye(30)
    return jax.scipy.stats.multivariate_normal.logpdf(np.sin(x), 0 * x, cov) - scale
print(mc.sample(jax.random.key(0), mc.Target(log_density, mc.positive()), ess=5000).problems)
"""


@pytest.mark.quick
def test_blocks_of_chains_that_factor_matrices_do_not_hang():
    assert output_of(python("-c", GAUSSIAN_PROCESS)).strip() == "[]"
