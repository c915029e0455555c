"""Kernels made of kernels, and users' own among them."""

import re
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, assert_average, assert_mean, assert_moments
from models import CONDITIONAL_SD, HIERARCHY, PAIR, RHO, exact_pairs, given
from numpy.testing import assert_allclose

import jaxmc as mc


def started(kernel, chains=256):
    starts = np.random.default_rng(0).uniform(-2, 2, (2, chains))
    return jax.vmap(kernel.init)({"a": starts[0], "b": starts[1]})


def assert_is_the_pair(draws):
    assert_moments(draws, "a", 0, 1)
    assert_moments(draws, "b", 0, 1)
    assert_mean(draws, lambda p: p["a"] * p["b"], RHO)


def plain_b(key, state):
    b = given("a")(key, state.position)
    return state.replace(
        position=state.position | {"b": b}, stats={"change": b - state.position["b"]}
    )


@pytest.mark.parametrize(
    "compose", [mc.cycle, lambda *ks: mc.mixture(ks, [4, 1])], ids=["cycle", "mixture"]
)
def test_each_block_is_tuned_on_its_conditional_scale(compose):
    kernel = compose(mc.hmc(PAIR, on="a"), mc.random_walk(PAIR, on="b"))
    kernel, states = mc.warmup(KEY, kernel, started(kernel))
    hmc, walk = kernel.kernels
    assert_allclose(hmc.metric.scale, CONDITIONAL_SD, 0.02)
    assert 1 < hmc.step_size * hmc.num_steps < 2
    assert_allclose(walk.scale, 2.4 * CONDITIONAL_SD, 0.15)
    _, draws = mc.run(jax.random.key(1), kernel, states, 1000)
    assert_is_the_pair(draws)
    assert_allclose(draws.stats["b"]["acceptance_rate"].mean(), 0.44, atol=0.05)
    assert draws.stats["a"]["acceptance_rate"].mean() > 0.8
    if "chosen" in draws.stats:
        assert_average(draws.stats["chosen"].ravel(), 0.2)


@pytest.mark.quick
def test_plain_functions_mix_with_built_in_kernels():
    kernel = mc.cycle(mc.repeat(mc.mala(PAIR, on="a"), 2), plain_b, mc.move(given("a"), on="b"))
    draws = mc.sample(KEY, kernel)
    assert_is_the_pair(draws)
    assert set(draws.stats) == {"a", "plain_b", "b", "diverged"}
    assert_average(draws.stats["plain_b"]["change"][:, ::20].ravel() ** 2, 2 * CONDITIONAL_SD**2)


@pytest.mark.quick
def test_alternating_kernels_by_hand_keeps_no_stale_density():
    first, second, third = (
        mc.random_walk(PAIR, 1.0, on="a"),
        mc.mala(PAIR, 0.5, on="b"),
        mc.gibbs(PAIR, given("a"), on="b"),
    )

    def sweep(state, keys):
        for kernel, key in zip((first, second, first, third), keys, strict=True):
            state = kernel(key, state)
        return state, None

    def chain(key, position):
        return jax.lax.scan(sweep, first.init(position), jax.random.split(key, (20, 4)))[0].position

    end = jax.jit(jax.vmap(chain))(jax.random.split(KEY, 20_000), exact_pairs())
    assert_average(np.stack([end["a"] ** 2, end["b"] ** 2, end["a"] * end["b"]], 1), [1, 1, RHO])


class Cached(NamedTuple):
    position: dict
    log_density: jax.Array
    stats: dict


class Walk(NamedTuple):
    """A user's kernel, with a cache and the warm-up hook."""

    scale: float

    def init(self, position):
        return Cached(position, PAIR.log_density(position), {"accepted": jnp.array(False)})

    def __call__(self, key, state):
        step_key, accept_key = jax.random.split(key)
        a = state.position["a"] + self.scale * jax.random.normal(step_key)
        new = PAIR.log_density(state.position | {"a": a})
        accepted = jnp.log(jax.random.uniform(accept_key)) < new - state.log_density
        position = state.position | {"a": jnp.where(accepted, a, state.position["a"])}
        return Cached(position, jnp.where(accepted, new, state.log_density), {"accepted": accepted})

    def tune(self, draws):
        return self._replace(
            scale=self.scale * jnp.exp(2 * (draws.stats["accepted"].mean() - 0.44))
        )


def test_a_users_class_is_tuned_by_its_hook_and_never_stale():
    kernel = mc.cycle(Walk(30.0), mc.gibbs(PAIR, given("a"), on="b"))
    kernel, states = mc.warmup(KEY, kernel, started(kernel))
    _, draws = mc.run(jax.random.key(1), kernel, states, 600)
    assert_is_the_pair(draws)
    assert_allclose(draws.stats["Walk"]["accepted"].mean(), 0.44, atol=0.05)


@pytest.mark.quick
def test_warm_up_returns_the_users_own_class():
    states = jax.vmap(Walk(1).init)(jax.tree.map(jnp.asarray, exact_pairs(512)))
    tuned, _ = mc.warmup(KEY, Walk(0.01), states, num_warmup=100)
    assert isinstance(tuned, Walk)
    with pytest.raises(TypeError, match="began as an integer"):
        mc.warmup(KEY, Walk(1), states)
    assert_allclose(tuned.scale, 2.4 * CONDITIONAL_SD, 0.15)


@pytest.mark.quick
def test_a_class_that_can_refresh_keeps_its_state():
    class Counter:
        def init(self, position):
            return Cached(position, jnp.zeros(()), {"steps": 0})

        def refresh(self, state):
            return state

        def __call__(self, key, state):
            return state._replace(stats={"steps": state.stats["steps"] + 1})

    def double(key, state):
        return state.replace(position=2.0 * state.position)

    kernel = mc.cycle(mc.repeat(mc.cycle(Counter(), double), 3), mc.move(lambda key, x: x + 0.5))
    state = kernel(KEY, kernel(KEY, kernel.init(1)))
    assert state.position == 68.5
    assert state.stats["cycle"]["cycle"]["Counter"]["steps"] == 6


def test_a_collapsed_step_comes_before_the_draw_of_what_it_left_out():
    marginal = mc.Target(lambda p: -(p["a"] ** 2) / 2, {"a": mc.real()})
    collapsed, rest = mc.random_walk(marginal, 2.0), mc.gibbs(PAIR, given("a"), on="b")
    assert mc.check_kernel(KEY, mc.cycle(mc.repeat(collapsed, 2), rest), exact_pairs())
    assert not mc.check_kernel(KEY, mc.cycle(rest, collapsed), exact_pairs())
    assert_is_the_pair(mc.sample(KEY, mc.cycle(collapsed, rest)))


@pytest.mark.quick
def test_a_block_alone_holds_the_rest():
    kernel = mc.slice_sampler(PAIR, on="a")
    before = started(kernel)
    kernel, states = mc.warmup(KEY, kernel, before)
    assert (states.position["b"] == before.position["b"]).all()
    assert_average((states.position["a"] - RHO * states.position["b"]) ** 2, CONDITIONAL_SD**2)


@pytest.mark.quick
def test_closures_are_read_afresh_by_each_run():
    shift = np.zeros(())
    kernel = mc.cycle(mc.move(lambda key, x: x + shift))
    states = jax.vmap(kernel.init)(jnp.zeros(4))
    assert (mc.run(KEY, kernel, states, 2)[0].position == 0).all()
    shift += 1
    assert (mc.run(KEY, kernel, states, 2)[0].position == 2).all()


@pytest.mark.quick
@pytest.mark.parametrize(
    ("kernel", "name"),
    [
        (lambda: mc.hmc(PAIR, on="a"), "b"),
        (lambda: mc.cycle(mc.hmc(PAIR, on="b"), plain_b), "a"),
        (lambda: mc.cycle(mc.hmc(PAIR, on="b"), mc.move(lambda key, p: p | {"b": -p["b"]})), "a"),
        (lambda: mc.mixture([mc.hmc(PAIR, on="a"), mc.hmc(PAIR, on="b")], [1, 0]), "b"),
        (lambda: plain_b, "a"),
    ],
)
def test_a_parameter_that_is_never_updated_is_named(kernel, name):
    with pytest.raises(ValueError, match=f"never updates {name},"):
        mc.sample(KEY, kernel(), init={"a": 0.0, "b": 0.0})


@pytest.mark.quick
@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (mc.cycle, ValueError, "at least one kernel"),
        (lambda: mc.cycle(PAIR), TypeError, "A kernel is a function"),
        (lambda: mc.cycle(mc.hmc(PAIR), mc.gibbs(HIERARCHY, on="k")), ValueError, "targets differ"),
        (lambda: mc.mixture(plain_b), TypeError, "a list of kernels"),
        (lambda: mc.mixture([plain_b], [1, 2]), ValueError, "needs 1 numbers"),
        (lambda: mc.mixture([plain_b], [-1]), ValueError, r"weights\[0\] is -1"),
        (lambda: mc.repeat(plain_b, 0), ValueError, "n must be at least 1"),
        (lambda: mc.cycle(type("Own", (), {"tune": len, "__call__": len})()), TypeError, "pytree"),
    ],
)
def test_bad_compositions_are_explained(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_the_default_cycle_runs_under_jit_in_64_bits(x64):
    def log_density(p):
        return jnp.log(p["k"]) - (p["x"] - p["k"] / 2) ** 2 / 2

    target = mc.Target(log_density, {"k": mc.discrete([1, 2, 3]), "x": mc.real()})
    draws = jax.jit(lambda key: mc.sample(key, target, num_draws=200))(KEY)
    assert_mean(draws, lambda p: jnp.stack([p["k"], p["x"]]), [7 / 3, 7 / 6])
    assert not draws.problems


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_compositions_lower_for_accelerators_with_no_callback(platform):
    parts = [make(HIERARCHY, on="x") for make in (mc.nuts, mc.slice_sampler, mc.random_walk)]
    rate = mc.independence(HIERARCHY, mc.dist.Gamma(2, 1), on="rate")
    kernel = mc.cycle(mc.mixture(parts), rate, mc.gibbs(HIERARCHY, on="k"))
    fit = jax.jit(lambda key: mc.sample(key, kernel, num_chains=4096, num_draws=10).values)
    text = re.sub(r"loc\(.*", "", jax.export.export(fit, platforms=[platform])(KEY).mlir_module())
    assert not re.search(r"callback|infeed|outfeed|stablehlo\.(send|recv)", text)
