import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    KEY,
    STANDARD_ERRORS,
    assert_identical,
    assert_moments,
    autoregressive,
    gaussian,
    mixture,
    output_of,
    python,
)

import jaxmc as mc
from jaxmc import memory
from jaxmc.chains import store
from jaxmc.diagnostics import batches, health
from jaxmc.model import sparing

PAIR = mc.Target(
    lambda p: -((p["a"] - 3) ** 2) / 2 - p["b"].sum(), {"a": mc.real(), "b": mc.positive(2)}
)


def autoregression(coefficient, scale=1.0, centre=0.0):
    def kernel(key, state):
        noise = scale * (1 - coefficient**2) ** 0.5 * jax.random.normal(key)
        return state.replace(position=centre + coefficient * (state.position - centre) + noise)

    return kernel


@pytest.mark.quick
def test_thinning_keeps_every_kth_step_and_summarizes_all():
    whole = mc.sample(KEY, PAIR, num_draws=7 * 43)
    draws = mc.sample(KEY, PAIR, num_draws=43, thin=7)
    np.testing.assert_allclose(draws["b"], whole["b"][:, 6::7], rtol=1e-3)
    assert draws.stats["diverged"].shape == (draws.num_chains, 43)
    assert draws.divergences == whole.divergences
    for name, tolerance in {"mean": 1e-5, "sd": 1e-5, "rhat": 1e-3}.items():
        got, expected = (getattr(own, name)()["b"] for own in (draws, whole))
        np.testing.assert_allclose(got, expected, rtol=tolerance)
    assert draws.ess()["a"] > 2 * draws.ess("bulk")["a"]
    np.testing.assert_allclose(draws.map(lambda p: p["a"]).mean(), draws["a"].mean(), rtol=1e-5)


def test_keep_takes_names_a_function_or_nothing():
    whole = mc.sample(KEY, PAIR, num_draws=100)
    named, derived, nothing = (
        mc.sample(KEY, PAIR, num_draws=100, keep=keep)
        for keep in ("a", lambda p: {"far": p["a"] > 4}, ())
    )
    assert (list(named.values), list(derived.values), nothing.values) == (["a"], ["far"], {})
    np.testing.assert_allclose(named["a"], whole["a"], atol=1e-3)
    np.testing.assert_allclose(derived.mean()["far"], derived["far"].mean(), rtol=1e-5)
    for draws in (named, derived, nothing):
        np.testing.assert_allclose(draws.mean()["b"], whole.mean()["b"], rtol=1e-5)
        assert draws.summary()["b[1]"]["sd"] == pytest.approx(float(whole.sd()["b"][1]), 1e-4)
    assert named.summary()["a"]["50%"] == pytest.approx(float(whole.quantile(0.5)["a"]), 1e-4)
    assert (nothing.num_chains, nothing.num_draws) == (whole.num_chains, 0)
    assert sum(x.size for x in jax.tree.leaves(nothing.stats)) == 0
    with pytest.raises(ValueError, match="No draws were kept"):
        nothing.quantile(0.5)
    with pytest.raises(KeyError, match="keep="):
        named["b"]


@pytest.mark.parametrize(
    ("chains", "steps", "coefficient", "scale", "centre"),
    [
        (1024, 1000, 0.9, 1, 0),
        (1024, 333, -0.5, 1e20, 0),
        (4, 100_000, 0.9, 1, 1e4),
        (4096, 30, 0.5, 1e-20, 0),
    ],
)
def test_running_figures_of_an_autoregression(chains, steps, coefficient, scale, centre):
    starts = centre + scale * jax.random.normal(KEY, (chains,))
    kernel = autoregression(coefficient, scale, centre)
    options = {"num_chains": chains, "num_warmup": 0, "num_draws": steps, "init": starts}
    draws = mc.sample(KEY, kernel, keep=(), **options)
    for method, rho in {"mean": coefficient, "sd": coefficient**2}.items():
        # About 2,000 degrees of freedom, for each of the few lags summed.
        expected = chains * steps * (1 - rho) / (1 + rho)
        assert float(draws.ess(method)) == pytest.approx(expected, STANDARD_ERRORS * 0.04)
    assert abs(draws.mean() - centre) < STANDARD_ERRORS * draws.mcse()
    assert abs(draws.sd() / scale - 1) < STANDARD_ERRORS * (2 * draws.ess("sd")) ** -0.5


def test_running_errors_cover_the_truth_at_their_nominal_rate():
    runs = [mc.sample(jax.random.key(seed), gaussian(), keep=()) for seed in range(100)]
    assert min(min(draws.ess("sd")["x"]) for draws in runs) >= 10_000
    scores = np.ravel([draws.mean()["x"] / draws.mcse()["x"] for draws in runs])
    assert abs(scores.std() - 1) < STANDARD_ERRORS / (2 * len(scores)) ** 0.5


def test_checks_still_see_what_is_not_kept():
    with pytest.warns(mc.InferenceWarning, match=r"Chains disagree about x\[0\]"):
        mc.sample(KEY, mixture([0.5, 0.5], [-10, 10], [1, 1]), keep=())

    def mostly_moves(key, state):
        x = state.position
        return state.replace(position=jnp.where(x > 50, x, jax.random.normal(key)))

    options = {"num_chains": 64, "num_draws": 100, "init": jnp.zeros(64).at[5].set(60)}
    with pytest.warns(mc.InferenceWarning, match=r"1 of 64 chains never moved \(5\)"):
        mc.sample(KEY, mostly_moves, keep=(), num_warmup=0, **options)


def test_thinning_under_vmap_and_grad():
    def fit(centre, **options):
        target = mc.Target(lambda x, centre: -((x - centre) ** 2) / 2, mc.real(), centre)
        return mc.sample(KEY, target, num_chains=64, num_draws=100, thin=3, **options)

    def mean(centre):
        draws = fit(centre)
        return draws.mean(), draws

    slopes, draws = jax.vmap(jax.grad(mean, has_aux=True))(jnp.array([0.0, 5.0]))
    np.testing.assert_allclose(slopes, 1, atol=STANDARD_ERRORS * (2 / 5000) ** 0.5)
    assert (abs(draws.mean() - np.array([0, 5])) < STANDARD_ERRORS * draws.mcse()).all()
    assert (draws.ess() > 64 * 100 * 1.5).all()
    assert not draws.problems
    with pytest.raises(mc.InferenceError, match="needs whole draws"):
        jax.jit(jax.grad(lambda centre: fit(centre, keep=()).mean())).lower(0.0)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"thin": 0}, ValueError, "thin must be at least 1"),
        ({"thin": 2.5}, TypeError, "thin must be an integer"),
        ({"keep": "c"}, ValueError, "keep names 'c'"),
        ({"keep": 3}, TypeError, "keep must be"),
        ({"num_draws": 10**10, "keep": ()}, ValueError, "at most 1,073,741,823 steps"),
        ({"num_chains": 4096, "num_draws": 10**8}, ValueError, r"10,240\.0 GB.*thin=.*keep="),
        ({"num_chains": 10**11, "keep": ()}, ValueError, "GB of memory"),
        ({"ess": 1e13}, ValueError, "GB of memory"),
    ],
)
def test_bad_or_huge_requests_are_refused_before_they_start(options, error, message, monkeypatch):
    monkeypatch.delattr("jaxmc.chains.launch._begin_on_target")
    with pytest.raises(error, match=message):
        mc.sample(KEY, PAIR, **options)


def test_other_methods_refuse_what_cannot_fit():
    wide, kernel = gaussian(np.zeros(1000)), mc.hmc(gaussian())
    for method in (mc.importance, mc.rejection):
        with pytest.raises(ValueError, match="GB of memory"):
            method(KEY, wide, num_draws=10**9)
    with pytest.raises(ValueError, match="GB of memory"):
        mc.run(KEY, kernel, jax.vmap(kernel.init)({"x": jnp.zeros((1000, 3))}), 10**9)


def test_a_run_that_outgrows_memory_stops_with_its_draws(monkeypatch):
    answers = iter([True, True])
    monkeypatch.setattr(memory, "fits", lambda size: next(answers, False))
    with pytest.warns(mc.InferenceWarning, match="would not fit in memory"):
        draws = mc.sample(KEY, gaussian(), ess=10**5)
    assert_moments(draws, "x", 0, 1)


def test_a_large_store_grows_and_thins_without_losing_a_draw(monkeypatch):
    options = {"num_chains": 64, "ess": 5000, "init": 0.0}
    expected = mc.sample(KEY, autoregression(0.95), **options)
    monkeypatch.setattr(store, "_PIECE", 2**12)
    monkeypatch.setattr(store, "are_many", lambda *_: True)
    draws = mc.sample(KEY, autoregression(0.95), **options)
    assert draws.report.thin > 1
    assert_identical(draws, expected)
    before = np.array(draws.values)
    np.testing.assert_array_equal(draws.extend(num_draws=50).values[:, :-50], before)
    np.testing.assert_array_equal(draws.values, before)


def test_many_draws_are_checked_alike_by_their_batches():
    x = autoregressive(0, 200, 2001, 0.8, (3,)).astype(np.float32)
    x[:100, :, 1] += 1
    x[:, :, 2] += np.linspace(0, 0.5, 2001)
    columns = [x.transpose(2, 1, 0)]
    exact, batched = health.examine(columns), batches.examine_batches(columns)
    np.testing.assert_allclose(batched.rhat, exact.rhat, atol=1e-3)
    np.testing.assert_allclose(batched.ess[0], 200 * 2001 / 9, rtol=STANDARD_ERRORS * 0.03)
    assert (batched.disagrees[:2].tolist(), batched.drifts.tolist()) == ([0, 1], [0, 0, 1])


def regression(rows):
    x = np.linspace(-1, 1, rows)
    return mc.Target(
        lambda p, data: -jnp.logaddexp(0, (data["y"] - p["a"] - p["b"] * data["x"]) ** 2).sum(),
        {"a": mc.real(), "b": mc.real()},
        {"x": x, "y": 1 + 2 * x + np.cos(1e3 * x)},
    )


def test_a_million_rows_on_thousands_of_chains_go_in_blocks():
    target = regression(10**6)

    def draw(key, p, data):
        return jnp.sort(data["y"] - p["b"] * data["x"])[500_000] + jax.random.normal(key)

    kernel = mc.cycle(
        mc.hmc(target, on="b"), mc.random_walk(target), mc.gibbs(target, draw, on="a")
    )
    run = jax.jit(lambda key, kernel: mc.sample(key, kernel, num_chains=4096, num_draws=10))
    program = run.lower(KEY, kernel).compile()
    assert program.memory_analysis().temp_size_in_bytes < 1e9  # One array of all takes 16 GB.


@pytest.mark.quick
def test_blocks_change_neither_values_nor_derivatives(monkeypatch):
    monkeypatch.setattr(sparing, "_CPU_NUMBERS", 3 * sparing.LARGE_ARRAY)
    target, free = regression(sparing.LARGE_ARRAY), jax.random.normal(KEY, (2, 7, 2))

    def results(evaluate):
        points = jax.vmap(jax.vmap(evaluate))
        return points(free), jax.grad(lambda free: points(free).gradient.sum())(free)

    blocked, plain = map(jax.tree.leaves, (results(target.evaluate), results(target._evaluate)))
    for x, y in zip(blocked, plain, strict=True):
        np.testing.assert_allclose(x, y, rtol=1e-4, atol=1e-4 * abs(y).max())


PEAKS = """
import json, jax, jaxmc as mc
from pathlib import Path

def status(name):
    return 1024 * int(Path("/proc/self/status").read_text().split(name)[1].split()[0])

def growth(**options):
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS:")
    kernel = lambda key, state: state.replace(position=jax.random.uniform(key, (100,)))
    init = jax.numpy.zeros(100)
    draws = mc.sample(jax.random.key(0), kernel, init=init, num_chains=1024, **options)
    return status("VmHWM:") - before, sum(x.nbytes for x in jax.tree.leaves(draws.values))

runs = [{"num_draws": n, "keep": ()} for n in (200, 2000)] + [{"num_draws": 2000}, {"ess": 2e6}]
print(json.dumps([growth(**options) for options in runs][1:]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_peak_memory_follows_what_is_kept():
    (nothing, _), *kept = json.loads(output_of(python("-c", PEAKS)))
    assert nothing < 0.3 * kept[0][1]
    for growth, size in kept:
        assert growth < 1.5 * size


@pytest.mark.filterwarnings("ignore::jaxmc.InferenceWarning")
def test_odd_positions_and_the_shortest_runs(tmp_path):
    params = {"none": mc.real(0), "r": mc.correlation(2), "k": mc.discrete([2, 5])}
    target = mc.Target(lambda p: -100.0 * p["k"], params)
    options = {"num_chains": 1, "thin": 2, "keep": ["k", "none"], "checkpoint": tmp_path}
    one = mc.sample(KEY, target, num_draws=1, **options)
    assert (one.mean()["k"], one.sd()["k"], one["none"].shape) == (2, 0, (1, 1, 0))
    assert np.isnan(one.ess()["r"]).all()
    draws = mc.sample(KEY, target, num_draws=1000, **options)
    assert abs(draws.mean()["r"][0, 1]) < STANDARD_ERRORS * draws.mcse()["r"][0, 1]
    assert not draws.problems
