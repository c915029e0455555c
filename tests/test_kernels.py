"""Each kernel alone: its proposal, its tuning, its answers and its errors."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, assert_average, assert_mean, assert_moments, gaussian, mixture, of_x
from models import HIERARCHY, PAIR, given
from numpy.testing import assert_allclose
from scipy import special

import jaxmc as mc
from jaxmc.kernels.nuts import Span, _close_subtrees

NORMAL = of_x(lambda x: -(x**2) / 2, mc.real())
FACTOR = np.array([[100, 0, 0], [0.99, 0.1, 0], [-0.005, 0.004, 0.001]])


def at_one_start(kernel, position, chains=20_000):
    keys = jax.random.split(KEY, chains)
    return jax.jit(jax.vmap(kernel, (0, None)))(keys, kernel.init(position))


@pytest.mark.parametrize("make", [mc.random_walk, mc.slice_sampler, mc.mala, mc.nuts])
def test_a_badly_scaled_gaussian_is_whitened_and_sampled(make):
    kernel = make(gaussian([300, 0, 1], FACTOR))
    starts = {"x": np.random.default_rng(0).uniform(-2, 2, (256, 3))}
    kernel, states = mc.warmup(KEY, kernel, jax.vmap(kernel.init)(starts))
    widths = np.linalg.svd(kernel.metric.whiten(jnp.array(FACTOR)), compute_uv=False)
    assert widths.max() / widths.min() < 1.5
    _, draws = mc.run(jax.random.key(1), kernel, states, 500)
    assert_moments(draws, "x", [300, 0, 1], np.linalg.norm(FACTOR, axis=1))
    if make is mc.random_walk:
        assert 0.25 < draws.stats["acceptance_rate"].mean() < 0.36


@pytest.mark.quick
def test_given_tuning_means_what_the_textbook_says():
    flat = of_x(lambda x: 0 * x, mc.real(2))
    x = at_one_start(mc.random_walk(flat, [0.5, 3]), {"x": [1, 1]}).position["x"]
    assert_average(np.stack([x - 1, (x - 1) ** 2], 1), [[0, 0], [0.25, 9]])
    # On a constant slope every Langevin proposal is accepted.
    x = at_one_start(mc.mala(of_x(lambda x: 3 * x, mc.real()), 0.5), {"x": 1}).position["x"]
    assert_average(np.stack([x - 1.375, (x - 1.375) ** 2], 1), [0, 0.25])
    kernel = mc.random_walk(NORMAL, 0.7)
    tuned, _ = mc.warmup(KEY, kernel, jax.vmap(kernel.init)({"x": np.zeros(64)}), num_warmup=20)
    assert tuned.scale == np.float32(0.7)


@pytest.mark.quick
def test_independence_sampler():
    assert_moments(mc.sample(KEY, mc.independence(NORMAL, mc.dist.Normal(1, 2))), "x", 0, 1)


def test_a_target_with_no_gradient():
    def log_density(x):
        return jax.lax.while_loop(
            lambda c: c[0] < 2, lambda c: (c[0] + 1, c[1] - x**2 / 4), (0, 0.0)
        )[1]

    assert_moments(mc.sample(KEY, mc.slice_sampler(of_x(log_density, mc.real()))), "x", 0, 1)


@pytest.mark.quick
def test_nuts_reports_depth_and_divergence():
    turning = at_one_start(mc.nuts(gaussian(), 0.01), {"x": np.ones(3)}, 200).stats
    # A trajectory turns after about half a period.
    assert 7.5 < turning["tree_depth"].mean() < 9.5
    assert (turning["num_steps"] < 2 ** turning["tree_depth"]).all()
    assert not turning["diverged"].any()
    capped = at_one_start(mc.nuts(gaussian(), 1e-4), {"x": np.ones(3)}, 200).stats
    assert (capped["num_steps"] == 1023).all()
    wild = at_one_start(mc.nuts(gaussian(), 100.0), {"x": np.ones(3)}, 200)
    assert wild.stats["diverged"].all()
    assert (wild.position["x"] == 1).all()


def test_tuned_trees_stay_small_where_long_steps_would_miss_the_turn():
    draws = mc.sample(KEY, mc.nuts(of_x(lambda x: -(x**2) / 2, mc.real(26))), num_draws=100)
    assert draws.stats["num_steps"].mean() < 12
    assert_moments(draws, "x", 0, 1)


@pytest.mark.quick
def test_u_turn_checks_match_the_recursive_definition():
    def turns(p):
        """Stan's three checks, in every balanced subtree."""
        half = len(p) // 2
        spans = p, p[: half + 1], p[half - 1 :]
        here = half and any(min(s.sum(0) @ s[0], s.sum(0) @ s[-1]) <= 0 for s in spans)
        return bool(here or (half and (turns(p[:half]) or turns(p[half:]))))

    momenta = np.float32(np.random.default_rng(0).normal(size=(16, 3, 500)).cumsum(0) + 2)
    waiting, turned = Span(*[jnp.zeros((5, 3, 500))] * 3), False
    for i, momentum in enumerate(momenta):
        _, waiting, now = jax.jit(_close_subtrees)(i, momentum, waiting)
        turned |= now
    assert turned.tolist() == [turns(p) for p in momenta.transpose(2, 0, 1)]
    assert 0.1 < turned.mean() < 0.9


@pytest.mark.parametrize("make", [mc.nuts, mc.slice_sampler])
def test_a_chain_is_the_same_alone_or_in_a_batch(make):
    kernel = make(gaussian([1, 2, 3]))
    keys = jax.random.split(KEY, 16)
    states = jax.vmap(kernel.init, out_axes=-1)({"x": jax.random.normal(KEY, (16, 3))})
    together = jax.jit(lambda *xs: kernel.step_chains(*xs))(keys, states)
    alone = jax.jit(kernel)(keys[5], jax.tree.map(lambda x: x[..., 5], states))
    assert_allclose(alone.position["x"], together.position["x"][:, 5], atol=1e-4)


@pytest.mark.quick
def test_direct_calls_evaluate_once_a_step_unless_something_changed():
    calls = []

    def log_density(x, shift):
        jax.debug.callback(calls.append, x)
        return -((x - shift) ** 2) / 2

    def count(kernel, state):
        calls.clear()
        state = jax.block_until_ready(step(kernel, state))
        jax.effects_barrier()
        return len(calls), state

    step = jax.jit(lambda kernel, state: kernel(KEY, state))
    first, second = (mc.random_walk(mc.Target(log_density, mc.real(), m), 1.0) for m in (0.0, 5.0))
    state = step(first, first.init(0.0))
    assert count(first, state)[0] == 1
    assert count(first, state.replace(position=state.position + 1))[0] == 2
    evaluations, state = count(second, state)
    assert evaluations == 2
    assert_allclose(state.stats["log_density"], -((state.position - 5) ** 2) / 2, 1e-6)


@pytest.mark.quick
def test_every_value_of_a_discrete_parameter_is_drawn():
    draws = mc.sample(KEY, mc.Target(lambda p: jnp.log(p["k"]), {"k": mc.discrete(range(1, 8))}))
    assert draws["k"].dtype.kind == "i"
    assert_mean(draws, lambda p: p["k"] == jnp.arange(1, 8), np.arange(1, 8) / 28)


def test_many_discrete_entries_with_one_that_is_certain():
    def log_density(p):
        chain = 0.4 * (p["spins"][1:] * p["spins"][:-1]).sum()
        return (
            chain
            - p["group"]["level"]
            + 100 * p["sure"]
            - (p["group"]["x"] - p["group"]["level"]) ** 2 / 2
        )

    group = {"level": mc.discrete([0.5, 1.5, 2]), "x": mc.real()}
    params = {"spins": mc.discrete([1, -1], 8), "sure": mc.discrete([False, True]), "group": group}
    draws = mc.sample(KEY, mc.Target(log_density, params), ess=4000)
    assert_mean(draws, lambda p: p["spins"][1:] * p["spins"][:-1], np.tanh(0.4))
    levels = np.array([0.5, 1.5, 2])
    assert_mean(draws, lambda p: p["group"]["x"], special.softmax(-levels) @ levels)
    assert (draws["sure"] == 1).all()


@pytest.mark.parametrize(
    ("masses", "sds", "left"),
    [([0.7, 0.3], (0.01, 2), 3), ([0.7, 0.3], (2, 0.01), 3), ([1, 1e-30], (1, 1), 0)],
    ids=["wide", "narrow", "trap"],
)
def test_kernels_without_gradients_restart_only_chains_in_a_trap(masses, sds, left):
    kernel = mc.slice_sampler(mixture(masses, [0, 500], sds))
    x = (
        np.random.default_rng(0).normal(size=(128, 10))
        * np.where(np.arange(128) < 3, *sds[::-1])[:, None]
    )
    x[:3, 0] += 500
    _, states = mc.warmup(KEY, kernel, jax.vmap(kernel.init)({"x": x}), num_warmup=400)
    assert (states.position["x"][:, 0] > 250).sum() == left


@pytest.mark.quick
def test_a_block_is_one_entry_a_dict_or_a_path():
    params = {"a": mc.real(), "group": {"b": mc.real(2), "c": mc.real()}}
    target = mc.Target(lambda p: 0.0, params)
    start = {"a": 0.0, "group": {"b": np.zeros(2), "c": 0.0}}
    for on, value, expected in [
        ("a", 1, [1, 0, 0, 0]),
        ("group.b", [1, 2], [0, 1, 2, 0]),
        ("group", {"b": [1, 2], "c": 3}, [0, 1, 2, 3]),
        (("group.c", "a"), {"a": 1, "group.c": 3}, [1, 0, 0, 3]),
    ]:
        kernel = mc.gibbs(target, lambda key, p, value=value: value, on=on)
        state = kernel(KEY, kernel.init(start))
        assert np.hstack(jax.tree.leaves(state.position)).tolist() == expected
        chex.assert_trees_all_equal_dtypes(state, kernel.init(start))


@pytest.mark.quick
@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: mc.nuts(PAIR, on="c"), ValueError, "on names 'c', but the parameters are a, b"),
        (lambda: mc.nuts(PAIR, on=()), ValueError, "at least one"),
        (lambda: mc.nuts(PAIR, max_depth=0), ValueError, "max_depth"),
        (lambda: mc.mala(HIERARCHY), ValueError, "cannot move the discrete k"),
        (lambda: mc.random_walk(PAIR, -1), ValueError, "scale is -1"),
        (lambda: mc.random_walk(PAIR, [1, 2, 3]), ValueError, "each of 2"),
        (lambda: mc.slice_sampler(len), TypeError, "mc.Target"),
        (lambda: mc.gibbs(HIERARCHY), ValueError, "only discrete parameters, not rate, x"),
        (lambda: mc.gibbs(PAIR, given("a")), ValueError, "a whole position"),
        (lambda: mc.gibbs(HIERARCHY, given("rate"), on="x"), ValueError, r"x, shaped \(2,\)"),
        (lambda: mc.metropolis(PAIR, given("a"), on="b"), ValueError, "Hastings"),
        (lambda: mc.metropolis(PAIR, given("a"), len, True, on="b"), ValueError, "exactly one"),
        (lambda: mc.independence(PAIR, 3), TypeError, "sample"),
        (lambda: mc.independence(PAIR, {"a": mc.dist.Normal(0, 1)}), ValueError, "shaped like"),
        (lambda: mc.discrete(7), ValueError, "list finite numbers"),
        (lambda: mc.discrete([1, 2, 1]), ValueError, "1 is there twice"),
        (lambda: mc.discrete(range(10**9)), ValueError, "up to 1,000,000"),
        (lambda: mc.discrete(["a"]), TypeError, "must hold numbers"),
        (
            lambda: mc.sample(KEY, HIERARCHY, init={"k": 2.5, "rate": 1, "x": [1, 1]}),
            ValueError,
            r"k is outside its support: it must be one of \[1 2 3\]",
        ),
    ],
)
def test_bad_arguments_are_named(call, error, words):
    with pytest.raises(error, match=words):
        call()
