"""What float32 cannot resolve is done in float64, or reported where that cannot be."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as nd
import pytest
from helpers import (
    KEY,
    STANDARD_ERRORS,
    assert_identical,
    assert_mean,
    assert_moments,
    gaussian,
    of_x,
)
from jax.scipy.stats import binom, norm
from scipy import stats

import jaxmc as mc
from jaxmc.chains import checkpoint
from jaxmc.model import rounding
from jaxmc.widening import widened

FAR = 1.7e9
TIMES = np.array([FAR + 3, FAR + 7])


def times(y=TIMES):
    return mc.Target.bayes(
        lambda p, y: 0.0, lambda p, y: norm.logpdf(y, p["x"], 10), {"x": mc.real()}, y
    )


def cancelling(p, logs):
    return (jnp.exp(logs[0]) - p["x"] ** 2 / 2) - jnp.exp(logs[1])


# With the mean and sd of x.
HARD = {
    "large constant": (lambda: of_x(lambda x: -(x**2) / 2 - 1e8, mc.real()), 0, 1),
    "constant that cancels": (lambda: mc.Target(cancelling, {"x": mc.real()}, [18.0, 18.0]), 0, 1),
    "many trials": (
        lambda: of_x(lambda x: binom.logpmf(1e8, 2e8, x), mc.interval(0, 1)),
        0.5,
        3.5355e-5,
    ),
    "far below": (lambda: of_x(lambda x: norm.logpdf(x, -FAR, 10), mc.real()), -FAR, 10),
    "rounded data": (
        lambda: of_x(lambda x: norm.logpdf(TIMES - jnp.array(FAR), x), mc.real()),
        5,
        0.5**0.5,
    ),
    "narrow and small": (lambda: of_x(lambda x: norm.logpdf(x, 1, 3e-8), mc.positive()), 1, 3e-8),
}


@pytest.mark.parametrize("case", HARD)
def test_chains_go_on_in_float64(case):
    make, mean, sd = HARD[case]
    draws = mc.sample(KEY, make())
    assert draws.is_float64
    assert not jax.config.jax_enable_x64
    assert_moments(draws, "x", mean, sd)


NEAR = mc.dist.Normal(FAR, 30)
METHODS = {
    "grid": mc.grid,
    "importance": lambda t: mc.importance(KEY, t, NEAR, num_draws=10_000),
    "rejection": lambda t: mc.rejection(KEY, t, NEAR, num_draws=5000),
    "smc": lambda t: mc.smc(KEY, t, NEAR, kernel=mc.random_walk(t), num_particles=4096),
    "laplace": lambda t: mc.laplace(t).draws(KEY, 10_000),
    "vi": lambda t: mc.vi(KEY, t).draws(KEY, 10_000),
    "direct": lambda t: mc.direct(KEY, {"x": mc.dist.Normal(FAR + 5, 50**0.5)}, 10_000),
    "abc": lambda t: mc.abc(
        KEY,
        {"x": mc.dist.Uniform(FAR - 200, FAR + 200)},
        lambda k, p: mc.dist.Normal(p["x"], 50**0.5).sample(k),
        FAR + 5,
    ),
    "own kernel": lambda t: mc.sample(
        KEY,
        mc.repeat(
            mc.metropolis(
                t, lambda k, p, y: {"x": p["x"] + 15 * jax.random.normal(k)}, symmetric=True
            ),
            2,
        ),
        init={"x": FAR},
    ),
}


@pytest.mark.parametrize("method", METHODS)
def test_every_method_goes_on_in_float64(method):
    draws = METHODS[method](times())
    assert abs(draws.mean()["x"] - (FAR + 5)) < STANDARD_ERRORS * 50**0.5 / 4000**0.5
    assert abs(draws.sd()["x"] / 50**0.5 - 1) < STANDARD_ERRORS / 8000**0.5
    if method in ("grid", "importance", "rejection", "smc", "laplace"):
        error = draws.log_evidence - norm.logpdf(4, 0, 200**0.5)
        assert abs(error) < STANDARD_ERRORS * draws.log_evidence_error + 1e-5


@pytest.mark.quick
def test_results_stay_right_in_a_float32_program(tmp_path, pyplot):
    y = TIMES.copy()
    target = times(y)
    y += 40
    draws, exact = mc.sample(KEY, target), stats.norm(FAR + 5, 50**0.5)
    draws.save(tmp_path / "draws")
    assert "In float64." in str(draws.summary())
    for own in (
        draws,
        draws.extend(num_draws=8),
        draws.resample(KEY, 9000),
        mc.load(tmp_path / "draws"),
    ):
        assert type(own["x"]) is np.ndarray
        assert_mean(own, lambda p: p["x"] > FAR + 9, exact.sf(FAR + 9))
        ends = [x["x"] for x in (*own.interval(0.9), *mc.diagnostics.hdi(own.values))]
        np.testing.assert_allclose(ends, exact.interval(0.9) * 2, atol=1.5, rtol=0)
    assert_moments(draws.reweight(times(TIMES + 2)), "x", FAR + 7, 50**0.5)
    new = draws.predictive(KEY, lambda key, p: {"x": mc.dist.Normal(p["x"], 10).sample(key)})
    assert_moments(new, "x", FAR + 5, 150**0.5)
    left_out = norm.logpdf(4, 0, 200**0.5)
    np.testing.assert_allclose(mc.loo(target, draws).pointwise, left_out, atol=0.05)
    assert abs(mc.evidence(KEY, target, draws).log_evidence - left_out) < 0.02
    terms = draws.to_arviz().log_likelihood["y"][0, 0]
    np.testing.assert_allclose(terms, stats.norm.logpdf(TIMES, draws["x"][0, 0], 10))
    assert abs(mc.plot.forest(draws).lines[0].get_xdata()[0] - exact.median()) < 0.5


def test_a_regression_on_a_million_rows():
    rng = np.random.default_rng(0)
    x = rng.normal(size=10**6)
    y = 1 + 2 * x + rng.normal(size=10**6)
    target = mc.Target(
        lambda b, data: norm.logpdf(data["y"], b[0] + b[1] * data["x"]).sum(),
        mc.real(2),
        {"x": x, "y": y},
    )
    draws = mc.sample(KEY, target, num_chains=8, ess=1000)
    exact = mc.conjugate.linear_regression(np.stack([x**0, x], 1), y, sd=1).posterior
    assert_moments(draws.map(lambda b: {"b": b}), "b", exact.loc, np.asarray(exact.sd()))


@pytest.mark.quick
def test_an_array_that_jax_has_cached_in_float32_and_a_numpyro_model():
    y = TIMES.copy()
    held = jax.jit(lambda x: x - y)
    held(0.0)

    def model():
        x = numpyro.sample("x", nd.Uniform(FAR - 200, FAR + 200))
        numpyro.deterministic("late", x - FAR)
        numpyro.sample("y", nd.Normal(x, 10), obs=y)

    draws = mc.grid(mc.Target.from_numpyro(model))
    np.testing.assert_allclose([draws.mean()["late"], draws.sd()["x"]], [5, 50**0.5], rtol=1e-3)


@pytest.mark.quick
def test_the_users_cached_functions_still_work_in_float32_afterwards():
    y = TIMES.copy()

    def add_term(carry, _):
        return (carry[0], carry[1] - ((carry[0] - y) ** 2).sum() / 200), None

    jitted = jax.jit(lambda x: -((x - y) ** 2).sum() / 200)
    for density in (jitted, lambda x: jax.lax.scan(add_term, (x, 0 * x), length=1)[0][1]):
        twin = widened(mc.Target(density, mc.real()))
        with jax.enable_x64(True):
            assert float(twin.log_density(FAR + 5)) == pytest.approx(-0.04)
        assert jax.jit(lambda x, f=density: f(x))(jnp.float32(1)).dtype == np.float32


def test_a_checkpoint_resumes_in_float64(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "SECONDS_BETWEEN_SAVES", (0, 1e9))
    mc.sample(KEY, times(), num_draws=20, checkpoint=tmp_path)
    resumed = mc.sample(KEY, times(), num_draws=40, checkpoint=tmp_path)
    assert_identical(resumed.values, mc.sample(KEY, times(), num_draws=40).values)
    assert_moments(mc.load(tmp_path), "x", FAR + 5, 50**0.5)


@pytest.mark.parametrize("case", ["large constant", "many trials"])
def test_under_jit_it_is_reported(case, tmp_path):
    target = HARD[case][0]()
    draws = jax.jit(lambda key: mc.sample(key, target, num_draws=50))(KEY)
    assert "jax_enable_x64" in " ".join(draws.problems)
    draws.map(lambda p: 0.0).save(tmp_path / "draws")
    assert mc.load(tmp_path / "draws").problems == draws.problems


def late(p, y):
    return norm.logpdf(y - FAR, p["x"], 10).sum()


TRACED = {
    "sample": lambda t: mc.sample(KEY, t, num_draws=50),
    "importance": lambda t: mc.importance(KEY, t, mc.dist.Normal(0, 15), num_draws=2000),
    "laplace": mc.laplace,
    "vi": lambda t: mc.vi(KEY, t),
}


@pytest.mark.parametrize("method", TRACED)
def test_rounded_data_are_reported_under_jit(method):
    run = jax.jit(lambda y: TRACED[method](mc.Target(late, {"x": mc.real()}, y)))
    assert "jax_enable_x64" in " ".join(run(TIMES).problems)
    plain = jax.jit(lambda y: TRACED[method](times(y)))
    assert not plain(np.array([0.3, 1.9])).problems


def test_a_run_and_new_weights_report_their_rounding():
    kernel = mc.hmc(mc.Target(late, {"x": mc.real()}, TIMES))
    kernel, states = mc.warmup(KEY, kernel, jax.vmap(kernel.init)({"x": np.linspace(-2, 2, 64)}))
    assert "jax_enable_x64" in " ".join(mc.run(KEY, kernel, states, 50)[1].problems)
    draws = mc.Draws({"x": np.random.default_rng(0).normal(0, 10, (8, 500)).astype(np.float32)})
    with pytest.warns(mc.InferenceWarning, match="jax_enable_x64"):
        draws.reweight(kernel.target, source=of_x(lambda x: -(x**2) / 200, mc.real()))


def test_a_function_that_has_changed_is_not_traced_again():
    centre = 0.0
    target = of_x(lambda x: -((x - centre) ** 2) / 2 - 1e8, mc.real())
    centre = 50.0
    with pytest.warns(mc.InferenceWarning, match="jax_enable_x64") as caught:
        draws = mc.sample(KEY, target, num_draws=50)
    assert abs(draws.mean()["x"]) < 1
    assert caught[0].filename == __file__


@pytest.mark.quick
def test_ordinary_problems_stay_in_float32_and_are_not_traced_again(monkeypatch):
    incomes = mc.Target(lambda x, y: norm.logpdf(y, x, 2e4).sum(), mc.real(), [5e4, 9e4])
    assert not mc.sample(KEY, incomes).is_float64
    monkeypatch.setattr(rounding, "widened", None)
    assert not mc.sample(KEY, gaussian([0, 1, 100], np.diag([1e-3, 1, 10]))).is_float64
