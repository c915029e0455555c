from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, STANDARD_ERRORS, assert_moments, gaussian, mixture, of_x

import jaxmc as mc
from jaxmc.adaptation.metrics import Dense, Diagonal, LowRank
from jaxmc.adaptation.preconditioning import initial_metric


def start(kernel, chains=256, size=3):
    positions = {"x": np.random.default_rng(0).uniform(-2, 2, (chains, size))}
    return jax.vmap(kernel.init)(positions)


def whitened_widths(kernel, factor):
    return np.linalg.svd(kernel.metric.whiten(jnp.array(factor)), compute_uv=False)


@pytest.mark.quick
@pytest.mark.parametrize("seed", range(5))
def test_the_metric_whitens_any_gaussian(seed):
    rng = np.random.default_rng(seed)
    rotation = np.linalg.qr(rng.normal(size=(3, 3))).Q
    factor = 10 ** rng.uniform(-3, 3, (3, 1)) * rotation * [1, 0.1, 0.01]
    kernel = mc.hmc(gaussian(factor @ rng.normal(size=3) * 30, factor))
    kernel, _ = mc.warmup(KEY, kernel, start(kernel))
    np.testing.assert_allclose(whitened_widths(kernel, factor), 1, rtol=0.05)
    assert 1.2 < kernel.step_size * kernel.num_steps < 1.8


def test_2000_dimensions_over_four_orders_of_magnitude_need_no_dense_matrix():
    size, stretch = 2000, np.array([30, 10, 0.1])
    scale = np.logspace(-2, 2, size)
    basis = np.linalg.qr(np.random.default_rng(0).normal(size=(size, 3))).Q

    def log_density(p):
        z = p["x"] / scale
        z = z + basis @ ((1 / stretch - 1) * (z @ basis))
        return -z @ z / 2

    target = mc.Target(log_density, {"x": mc.real(size)})
    program = jax.make_jaxpr(lambda key: mc.sample(key, target, num_draws=10))(KEY)
    assert "2000,2000" not in str(program)

    draws = mc.sample(KEY, target, ess=4000)
    assert_moments(draws, "x", 0, scale * np.sqrt(1 + basis**2 @ (stretch**2 - 1)))
    along = draws.map(lambda p: {"z": (p["x"] / scale) @ basis})
    assert_moments(along, "z", 0, stretch)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("size", "moves", "kind"),
    [
        (10, 8, Dense),
        (200, 4096, Dense),
        (200, 128, LowRank),
        (500, 4096, LowRank),
        (99, 8, Diagonal),
    ],
)
def test_the_metric_is_as_rich_as_the_chains_can_estimate(size, moves, kind):
    assert isinstance(initial_metric(jnp.ones((size, 2)), moves, None), kind)


@pytest.mark.parametrize(
    "given",
    [{"step_size": 0.25}, {"num_steps": 5}, {"step_size": 0.25, "num_steps": 5}],
    ids=str,
)
def test_given_tuning_stays_and_the_rest_is_learned(given):
    sd = np.array([0.5, 1, 2])
    kernel = mc.hmc(gaussian([3, 3, 3], np.diag(sd)), **given)
    kernel, states = mc.warmup(KEY, kernel, start(kernel))
    assert {name: getattr(kernel, name) for name in given} == given
    widths = whitened_widths(kernel, np.diag(sd))
    np.testing.assert_allclose(widths, sd[::-1] if "step_size" in given else 1, rtol=0.05)
    assert_moments(mc.run(jax.random.key(1), kernel, states, 200)[1], "x", 3, sd)


@pytest.mark.parametrize("num_warmup", [2, 7, 83])
def test_tuning_is_frozen_however_short_the_warm_up(num_warmup):
    kernel = mc.hmc(gaussian([0, 0, 0], np.diag([1e-4, 1, 1e4])))
    kernel, states = mc.warmup(KEY, kernel, start(kernel), num_warmup=num_warmup)
    assert not kernel.tuning.approaching
    assert (states.own.step_factor == 1).all()


def count(key, state):
    return state.replace(position=state.position + 1)


@pytest.mark.parametrize("num_warmup", [0, 1, 83])
def test_a_given_length_is_exact_with_or_without_jit(num_warmup):
    def counted(states):
        return mc.warmup(KEY, count, states, num_warmup=num_warmup)[1].position

    states = mc.State(jnp.zeros(4, int))
    assert counted(states).tolist() == jax.jit(counted)(states).tolist() == [num_warmup] * 4


def test_a_kernel_with_nothing_to_tune_is_burned_in():
    def slow(key, state):
        noise = np.sqrt(1 - 0.97**2) * jax.random.normal(key)
        return state.replace(position=0.97 * state.position + noise)

    kernel, states = mc.warmup(KEY, slow, mc.State(jnp.full(4096, 1000.0)))
    assert kernel is slow
    assert abs(states.position.mean()) < STANDARD_ERRORS / 64
    assert abs(states.position.var() - 1) < STANDARD_ERRORS * np.sqrt(2) / 64


def test_chains_that_never_settle_end_at_the_budget_with_a_warning():
    with pytest.warns(mc.InferenceWarning, match="not stationary after 2,000"):
        mc.warmup(KEY, count, mc.State(jnp.arange(256.0)))


def chains_left_in_second_mode(masses, sds, second):
    """Start `second` of 256 chains in a mode at 50, and the others in one at 0."""
    kernel = mc.hmc(mixture(masses, [0, 50], sds))
    x = np.random.default_rng(0).normal(size=(256, 10))
    x[:second] = x[:second] * sds[1] + 50 * np.eye(10)[0]
    x[second:] *= sds[0]
    _, states = mc.warmup(KEY, kernel, jax.vmap(kernel.init)({"x": x}), num_warmup=300)
    return int((states.position["x"][:, 0] > 25).sum())


@pytest.mark.parametrize("second", [1, 100])
@pytest.mark.parametrize("sds", [(1, 1), (0.01, 2), (2, 0.01)], ids=["alike", "wide", "narrow"])
@pytest.mark.parametrize("mass", [0.3, 0.001])
def test_a_real_second_mode_is_not_erased(mass, sds, second):
    assert chains_left_in_second_mode([1 - mass, mass], sds, second) == second


@pytest.mark.parametrize("second", [1, 200])
def test_chains_in_a_trap_of_no_mass_are_restarted(second):
    assert chains_left_in_second_mode([1, 1e-30], (1, 1), second) == 0


def test_memory_does_not_grow_with_the_length_of_warm_up():
    kernel = mc.hmc(gaussian(np.zeros(100)))
    states = jax.eval_shape(jax.vmap(kernel.init), {"x": jnp.zeros((4096, 100))})

    def scratch_bytes(num_warmup):
        warm = jax.jit(lambda states: mc.warmup(KEY, kernel, states, num_warmup=num_warmup))
        return warm.lower(states).compile().memory_analysis().temp_size_in_bytes

    assert scratch_bytes(1_000_000) < 100e6


def test_a_run_continues_from_the_states_it_returns():
    kernel = mc.hmc(gaussian())
    kernel, states = mc.warmup(KEY, kernel, start(kernel))
    last, draws = mc.run(KEY, kernel, states, 70)
    chex.assert_shape(draws["x"], (256, 70, 3))
    chex.assert_trees_all_equal(last.position["x"], draws["x"][:, -1])
    chex.assert_trees_all_equal_shapes_and_dtypes(last, states)
    # Under jit all chains are one block, so this also shows that blocks change no draw.
    staged = jax.jit(lambda states: mc.run(KEY, kernel, states, 3)[1])(states)
    chex.assert_trees_all_close(staged["x"], draws["x"][:, :3], atol=1e-4)


def test_a_run_continues_from_draws_that_rounded_onto_a_bound():
    kernel = mc.hmc(of_x(lambda x: 0 * x, mc.interval(1e5, 1e5 + 1)))
    kernel, states = mc.warmup(KEY, kernel, jax.vmap(kernel.init)({"x": np.full(4096, 1e5 + 0.5)}))
    on_bound = np.asarray(states.position["x"]) == 1e5
    later, _ = mc.run(jax.random.key(1), kernel, states, 20)
    assert on_bound.any()
    assert np.median(later.position["x"][on_bound]) > 1e5


def test_states_outside_the_support_are_named():
    kernel = mc.hmc(of_x(lambda x: -x, mc.positive()))
    with pytest.raises(ValueError, match="x is outside its support"):
        mc.run(KEY, kernel, jax.vmap(kernel.init)({"x": jnp.array([1, -1])}), 5)
    with pytest.raises(TypeError, match=r"kernel\.init"):
        mc.warmup(KEY, kernel, {"x": jnp.ones(4)})


def test_users_kernels_may_wrap_hmc_or_bring_their_own_state():
    inner = mc.hmc(gaussian([1, 2, 3]), 0.5, 3)

    class Counted(NamedTuple):
        position: dict
        steps: jax.Array

    class Kernel:
        def init(self, position):
            return Counted(position, jnp.array(0))

        def __call__(self, key, state):
            return Counted(inner(key, mc.State(state.position)).position, state.steps + 1)

    for kernel in [Kernel(), lambda key, state: inner(key, state)]:
        draws = mc.sample(KEY, kernel, init={"x": [0.0, 0.0, 0.0]}, num_chains=64)
        assert_moments(draws, "x", [1, 2, 3], 1)
