"""`mc.diagnostics` against ArviZ and closed forms, on hard inputs, and under transformations."""

import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import autoregressive
from scipy import stats

import jaxmc as mc
from jaxmc import diagnostics as d

with warnings.catch_warnings(action="ignore"):
    import arviz

pytestmark = pytest.mark.quick

RNG = np.random.default_rng
X = autoregressive(0, 4, 1000, 0.5)
# Each of ours, and ArviZ's function with its options.
MATCHED = {
    "rank rhat": (d.rhat, "rhat", {"method": "rank"}),
    "split rhat": (partial(d.rhat, method="split"), "rhat", {"method": "split"}),
    "classic rhat": (partial(d.rhat, method="classic"), "rhat", {"method": "identity"}),
    "bulk ess": (d.ess, "ess", {"method": "bulk"}),
    "tail ess": (partial(d.ess, method="tail"), "ess", {"method": "tail", "prob": (0.05, 0.95)}),
    "mean ess": (partial(d.ess, method="mean"), "ess", {"method": "mean"}),
    "sd ess": (partial(d.ess, method="sd"), "ess", {"method": "sd"}),
    "mean mcse": (d.mcse, "mcse", {"method": "mean"}),
    "sd mcse": (partial(d.mcse, method="sd"), "mcse", {"method": "sd"}),
} | {
    f"quantile {name}": (
        partial(getattr(d, name), method="quantile", prob=0.3),
        name,
        {"method": "quantile", "prob": 0.3},
    )
    for name in ("ess", "mcse")
}
EVERY = {name: own[0] for name, own in MATCHED.items()} | {
    "nested rhat": partial(d.nested_rhat, num_superchains=2),
    "autocorrelation": partial(d.autocorrelation, max_lag=5),
    "geweke": d.geweke,
    "hdi": lambda x: jnp.stack(d.hdi(x)),
    "ebfmi": d.ebfmi,
    "pareto k": d.pareto_k,
}


def held_over(x, seed):
    """With the ties that refused proposals make."""
    moves = RNG(seed).random(x.shape) < 0.3
    return np.take_along_axis(x, np.maximum.accumulate(moves * np.arange(x.shape[1]), 1), 1)


SAMPLES = [
    X,
    autoregressive(1, 3, 333, -0.6),
    autoregressive(2, 200, 21, 0.3),
    autoregressive(3, 4, 400, 0.99),
    np.exp(2 * X[:, :500]) * [[1], [1], [1], [3]],
    held_over(X, 4),
    RNG(5).poisson(3, (4, 301)),
]


@pytest.mark.parametrize("name", MATCHED)
def test_values_match_arviz(name):
    ours, function, options = MATCHED[name]
    with jax.enable_x64(True):
        for x in SAMPLES:
            np.testing.assert_allclose(ours(x), getattr(arviz, function)(x, **options), rtol=1e-7)


def test_shapes_of_draws_match_arviz():
    with jax.enable_x64(True):
        for x in SAMPLES:
            np.testing.assert_allclose(d.hdi(x, 0.8), arviz.hdi(x.ravel(), 0.8))
            np.testing.assert_allclose(d.ebfmi(x), arviz.bfmi(x))


def test_pareto_k_matches_arviz():
    pytest.importorskip("arviz_stats", "1.4")
    theirs = pytest.importorskip("arviz_stats.base").array_stats.pareto_khat
    with jax.enable_x64(True):
        for x in (X, SAMPLES[3], SAMPLES[4], RNG(0).standard_cauchy((8, 300))):
            for tail in ("both", "left", "right"):
                expected = theirs(x, tail=tail, prob=0.05)
                np.testing.assert_allclose(d.pareto_k(x, tail), expected, atol=1e-7)


def test_pareto_k_finds_each_tail():
    x = stats.genpareto(0.7).rvs((40, 10_000), random_state=0)
    error = 5 * 1.7 / (3 * x.size**0.5) ** 0.5
    assert abs(d.pareto_k(x) - 0.7) < error
    assert abs(d.pareto_k(-x, "left") - 0.7) < error
    assert abs(d.pareto_k(x, "left") + 1) < error  # A bounded tail, like a uniform's.
    assert abs(d.pareto_k(np.where(x < 0.5, 0, x)) - 0.7) < error


def test_autocorrelation_is_that_of_each_chain():
    x = autoregressive(0, 3, 50, 0.7, (2,))
    centred = x - x.mean(1, keepdims=True)
    products = np.stack([(centred[:, k:] * centred[:, : 50 - k]).sum(1) for k in range(50)], 1)
    expected = products / products[:, :1]
    np.testing.assert_allclose(d.autocorrelation(x), expected, atol=1e-5)
    np.testing.assert_allclose(d.autocorrelation(x, 7), expected[:, :8], atol=1e-5)


def test_geweke_is_standard_normal_unless_a_chain_drifts():
    x = autoregressive(0, 400, 5000, 0.6)
    x[7] += np.linspace(2, 0, 5000)
    z = np.asarray(d.geweke(x))
    assert z[7] > 4
    assert stats.kstest(np.delete(z, 7), "norm").pvalue > 1e-4


def test_nested_rhat_down_to_one_draw():
    x = RNG(0).normal(size=(8, 128, 3)) + 0.2 * np.arange(8)[:, None, None]
    within = x.var(2, ddof=1).mean() + x.mean(2).var(1, ddof=1).mean()
    expected = np.sqrt(1 + x.mean((1, 2)).var(ddof=1) / within)
    np.testing.assert_allclose(d.nested_rhat(x.reshape(-1, 3), 8), expected, rtol=1e-6)
    single = np.asarray(d.nested_rhat(RNG(1).normal(size=(8 * 128, 1, 400)), 8))
    assert abs(single.mean() - (1 + 1 / 256)) < 5 * single.std() / 20


@pytest.mark.parametrize("name", EVERY)
def test_units_origin_and_containers_do_not_matter(name):
    function, power = EVERY[name], "mcse" in name or name == "hdi"
    expected = np.asarray(function(X))
    for scale in (1e20, 1e-20):
        found = np.asarray(function((X * scale).astype(np.float32))) / scale**power
        np.testing.assert_allclose(found, expected, rtol=2e-3, atol=2e-4)
    if name != "hdi":
        np.testing.assert_allclose(function(X + 1.7e9), expected, rtol=2e-3, atol=2e-4)
        np.testing.assert_array_equal(function({"a": [X.tolist(), X]})["a"], [expected] * 2)
    for held in (pd.DataFrame(X), mc.Draws(X)):
        np.testing.assert_allclose(function(held), expected, rtol=1e-5)


@pytest.mark.parametrize("name", EVERY)
def test_under_jit_vmap_and_grad_with_undefined_entries_beside(name):
    function, x = EVERY[name], np.stack([X, np.full_like(X, 0.1), X], -1).astype(np.float32)
    x[:, 50, 2] = np.inf
    plain = np.asarray(function(x))
    assert np.isnan(plain[..., 2]).all()
    assert np.isnan(plain[..., 1]).all() or name == "hdi"

    def first(x):
        return function(x)[..., 0].sum(), function(x)

    slope, batched = jax.jit(jax.vmap(jax.grad(first, has_aux=True)))(np.stack([x, x]))
    np.testing.assert_allclose(batched[1], plain, rtol=1e-4, atol=1e-6)
    assert np.isfinite(slope).all()
    assert slope[..., 0].any()
    assert not slope[..., 1:].any()

    # A shift or a scaling of all the draws changes only what has units.
    has_units, size = "mcse" in name or name == "hdi", abs(slope[0, ..., 0]).sum()
    assert abs(slope[0, ..., 0].sum() - 2 * (name == "hdi")) < 1e-3 * size
    if not has_units:
        assert abs((slope[0, ..., 0] * X).sum()) < 0.02 * size


@pytest.mark.parametrize("name", ["rank rhat", "tail ess", "quantile mcse", "geweke", "pareto k"])
def test_the_path_of_accelerators_gives_the_same_values(name, monkeypatch):
    x = np.stack([X, SAMPLES[5], RNG(0).poisson(3, X.shape), 0 * X], -1)
    with jax.enable_x64(True):
        expected = EVERY[name](x)
        monkeypatch.setattr("jaxmc.diagnostics.apply.on_cpu", lambda: False)
        monkeypatch.setattr("jaxmc.diagnostics.apply._SMALLEST_GROUP", 3 * X.size)
        traced = jax.jit(lambda x: EVERY[name](x)).trace(x)
        np.testing.assert_allclose(traced.lower().compile()(x), expected, rtol=1e-6)
    assert "callback" not in traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize(
    ("name", "change"),
    [(name, "shift") for name in ("rank rhat", "bulk ess", "tail ess", "quantile ess")]
    + [("rank rhat", "scale"), ("tail ess", "scale")],
)
def test_ranks_have_the_slope_of_a_small_finite_difference(name, change):
    """The chains differ clearly. Near where they begin to, ESS itself bends too sharply."""
    x = jnp.asarray(held_over(autoregressive(0, 4, 50_000, 0.3), 1))

    def of_change(size):
        return EVERY[name](x.at[0].set(x[0] + size if change == "shift" else x[0] * (1 + size)))

    difference = (of_change(1.05) - of_change(0.95)) / 0.1
    assert jax.grad(of_change)(1.0) == pytest.approx(float(difference), rel=0.2)


def test_antithetic_draws_have_a_positive_bounded_ess():
    x = autoregressive(0, 4, 1000, -0.9)
    for method in ("bulk", "mean"):
        assert d.ess(x, method) == pytest.approx(x.size * np.log10(x.size), rel=1e-5)


def test_more_draws_than_float32_can_count():
    x = RNG(0).standard_normal((4096, 4096), np.float32)
    assert d.ess(x) == pytest.approx(x.size, rel=0.01)


@pytest.mark.parametrize("entries", [1, 3, 9])
def test_arrays_beyond_the_cache_give_the_same_values(entries):
    x = RNG(0).standard_normal((2, 701, 3001 // entries + 1, entries), np.float32) * 1e20
    x[1, 0] += 5e20
    found = jax.vmap(lambda x: (d.rhat(x, "classic"), d.ebfmi(x), d.hdi(x)))(x)
    last = x[1, ..., -1].astype(float)
    np.testing.assert_allclose(found[0][1, -1], arviz.rhat(last, method="identity"), rtol=1e-5)
    np.testing.assert_allclose(found[1][1, :, -1], arviz.bfmi(last), rtol=1e-3)
    np.testing.assert_allclose(np.array(found[2])[:, 1, -1], arviz.hdi(last.ravel(), 0.9))


def test_draws_of_two_values():
    x = RNG(0).permutation(np.arange(4000) % 2).reshape(4, 1000) == 1
    assert d.rhat(x) == pytest.approx(float(d.rhat(x, "split")), rel=1e-5)
    assert d.ess(RNG(0).random((4, 1000)) < 0.3, "tail") == pytest.approx(4000, rel=0.2)


def test_short_chains_are_undefined():
    for name, function in EVERY.items():
        if name not in ("nested rhat", "hdi", "autocorrelation"):
            assert np.isnan(function(X[:, :1])).all(), name


def suspects(x):
    return [np.flatnonzero(mask).tolist() for mask in d.suspect_chains(x)]


def test_odd_chains_are_found_and_named():
    x = autoregressive(0, 2048, 100, 0.3, (2,))
    x[[5, 70, 300, 301, 2047], :, 1] += 10
    x[9, :, 0] = 0.3
    x[[11, 1500]] = x[40]
    expected = [[5, 70, 300, 301, 2047], [9], [11, 40, 1500]]
    assert suspects({"a": x, "b": x[..., 0]}) == expected
    assert [np.flatnonzero(mask).tolist() for mask in jax.jit(d.suspect_chains)(x)] == expected
    said = " ".join(mc.Draws(x).problems)
    assert "5 of 2,048 chains stay far from the rest (5, 70, 300, 301, 2047) in x[1]" in said
    assert "1 of 2,048 chains never moved (9) in x[0]" in said
    assert "3 of 2,048 chains are copies of others (11, 40, 1500)" in said
    assert "4 of 4 chains are copies of others (0, 1, 2, 3)" in mc.Draws(X[[0] * 4]).problems[0]


def test_healthy_chains_are_not_suspected():
    rng, shape = RNG(0), (4096, 100)
    x = autoregressive(0, *shape, 0.8)
    odd = [rng.standard_cauchy(shape), rng.random(shape) < 0.02, rng.integers(0, 3, shape)]
    assert suspects([x, np.exp(2 * x), held_over(x, 1), x > 1.5, *odd]) == [[], [], []]


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: d.ess(X[0]), r"\(chain, draw\) axes"),
        (lambda: d.rhat({"mu": list(X)}), "mu.0 needs"),
        (lambda: d.rhat(X, "folded"), "method"),
        (lambda: d.ess(X, "quantile"), "prob="),
        (lambda: d.mcse(X, prob=0.5), "prob="),
        (lambda: d.mcse(X, "quantile", prob=50), "below 1"),
        (lambda: d.hdi(X, 95), "mass"),
        (lambda: d.nested_rhat(X, 3), "equal share"),
        (lambda: d.nested_rhat(X[:, :1], 4), "two draws"),
        (lambda: d.autocorrelation(X, 1000), "max_lag"),
        (lambda: d.geweke(X, 0.6), "overlap"),
        (lambda: d.hdi(mc.Draws(X, weighting=X)), "weights"),
    ],
)
def test_bad_requests_are_refused(call, words):
    with pytest.raises(ValueError, match=words):
        call()
