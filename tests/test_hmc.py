import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, STANDARD_ERRORS, gaussian, of_x
from scipy import stats

import jaxmc as mc
from jaxmc.adaptation.metrics import Dense, Diagonal, LowRank
from jaxmc.kernels.accept import accept_or_stay
from jaxmc.kernels.integrator import leapfrog

pytestmark = pytest.mark.quick


def random_metric(kind, size):
    rng = np.random.default_rng(0)
    scale = jnp.array(rng.uniform(0.5, 1.5, size))
    if kind == "diagonal":
        return Diagonal(scale)
    if kind == "dense":
        return Dense(jnp.diag(scale) + np.tril(rng.normal(size=(size, size)), -1) / size)
    basis = jnp.array(np.linalg.qr(rng.normal(size=(size, 2))).Q)
    return LowRank(scale, basis, jnp.array([1.5, 0.5]))


@pytest.mark.parametrize("kind", ["diagonal", "dense", "low_rank"])
def test_a_metric_is_one_linear_map_with_its_transpose_and_inverse(kind):
    metric, identity = random_metric(kind, 5), jnp.eye(5)
    factor = metric.velocity(identity)
    np.testing.assert_allclose(metric.force(identity), factor.T, atol=1e-6)
    np.testing.assert_allclose(metric.whiten(factor), identity, atol=1e-5)
    np.testing.assert_allclose(metric.velocity(identity[2]), factor[:, 2], atol=1e-6)


@pytest.mark.parametrize("two_stage", [False, True])
def test_the_integrator_is_reversible_keeps_volume_and_has_second_order(two_stage):
    with jax.enable_x64(True):
        target, metric = of_x(lambda x: -jnp.cosh(x), mc.real(3)), random_metric("dense", 3)

        @jax.jit
        def flow(phase, steps):
            point, momentum = leapfrog(
                target.evaluate,
                metric,
                target.evaluate(phase[:3]),
                phase[3:],
                1 / steps,
                steps,
                two_stage,
            )
            return jnp.concatenate([point.free, -momentum])

        start = jnp.array([0.3, -1, 0.5, 1, 0.2, -0.7])
        np.testing.assert_allclose(flow(flow(start, 4), 4), start, atol=1e-12)
        assert abs(np.linalg.det(jax.jacfwd(flow)(start, 4))) == pytest.approx(1)
        errors = [np.linalg.norm(flow(start, n) - flow(start, 4096)) for n in (16, 32)]
        assert errors[0] / errors[1] == pytest.approx(4, rel=0.02)


@pytest.mark.parametrize(("kind", "size"), [("diagonal", 3), ("dense", 3), ("low_rank", 20)])
def test_exact_draws_stay_exact_under_coarse_steps_with_momentum_kept(kind, size):
    kernel = mc.hmc(of_x(lambda x: jnp.log(x) - x, mc.positive(size)))
    tuning = kernel.tuning._replace(
        metric=random_metric(kind, size),
        step_size=jnp.float32(0.7 if size == 3 else 0.4),
        num_steps=jnp.int32(2),
        persistence=jnp.float32(0.9),
    )
    kernel, chains = dataclasses.replace(kernel, tuning=tuning), 40_000
    exact = stats.gamma(2).rvs((chains, size), random_state=0)
    states, draws = mc.run(KEY, kernel, jax.vmap(kernel.init)({"x": exact}), 12)

    # Many rejections, so that a fault in the decision or in the reversal would show.
    assert 0.4 < np.mean(draws.stats["acceptance_rate"]) < 0.85
    scores = stats.norm.ppf(stats.gamma(2).cdf(states.position["x"]))
    assert abs(scores.mean(0)).max() < STANDARD_ERRORS / np.sqrt(chains)
    assert abs(scores.var(0) - 1).max() < STANDARD_ERRORS * np.sqrt(2 / chains)


def test_a_kernel_is_pure_and_runs_in_the_users_own_scan_and_vmap():
    kernel = mc.hmc(gaussian([1, 2, 3]), step_size=0.5, num_steps=3)

    def chain(key):
        def step(state, key):
            return kernel(key, state), None

        return jax.lax.scan(step, kernel.init({"x": [0, 0, 0]}), jax.random.split(key, 20))[0]

    keys = jax.random.split(jax.random.PRNGKey(1), 4000)
    states = jax.jit(jax.vmap(chain))(keys)
    alone = jax.jit(chain)(keys[7])
    chex.assert_trees_all_close(alone.position["x"], states.position["x"][7], atol=1e-4)
    error = states.position["x"].mean(0) - jnp.array([1, 2, 3])
    assert abs(error).max() < STANDARD_ERRORS / np.sqrt(len(keys))


def test_a_state_that_something_else_touched_is_never_stale():
    first, second = (mc.hmc(gaussian(mean), 0.5, 3) for mean in ([0, 0, 0], [5, 5, 5]))
    step = jax.jit(lambda kernel, state: kernel(KEY, state).position)
    here, there = {"x": jnp.zeros(3)}, {"x": jnp.full(3, 4.0)}
    expected = step(second, second.init(there))
    assert not np.array_equal(expected["x"], there["x"])
    for state in [second.init(here).replace(position=there), first.init(there), mc.State(there)]:
        chex.assert_trees_all_close(step(second, state), expected, atol=1e-6)


def test_failed_or_hopeless_proposals_are_refused_whatever_the_uniform():
    ratios = jnp.array([jnp.nan, jnp.inf, -jnp.inf, -50, 0])
    for uniform in (0.0, 1 - 2.0**-23):
        chosen, _ = accept_or_stay(uniform, ratios, jnp.ones(5), jnp.zeros(5))
        assert chosen.tolist() == [0, 0, 0, 0, 1]


def test_a_derivative_through_the_decision_is_an_error_not_a_wrong_number():
    def end(step_size):
        kernel = mc.hmc(gaussian(), step_size, 2)
        return kernel(KEY, kernel.init({"x": jnp.ones(3)})).position["x"][0]

    with pytest.raises(mc.InferenceError, match="accept/reject"):
        jax.grad(end)(0.5)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"step_size": 0}, ValueError, "step_size"),
        ({"step_size": np.nan}, ValueError, "step_size"),
        ({"step_size": [0.1, 0.2]}, ValueError, "step_size"),
        ({"num_steps": 0}, ValueError, "num_steps"),
        ({"num_steps": 2.5}, TypeError, "num_steps"),
        ({"metric": "full"}, ValueError, "low_rank"),
        ({"metric": "dense", "step_size": 0.1}, ValueError, "unconstrained"),
    ],
)
def test_bad_tuning_is_refused(options, error, words):
    with pytest.raises(error, match=words):
        mc.hmc(gaussian(), **options)
