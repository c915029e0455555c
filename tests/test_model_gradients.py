"""Derivatives of posterior summaries by the model, through chains, against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, assert_average, of_x
from jax.scipy.stats import gamma, norm, poisson

import jaxmc as mc

KEYS = jax.random.split(KEY, 16)


def poisson_rate(a):
    """One count of 3: the posterior is Gamma(a + 3, 2)."""
    return of_x(lambda x: gamma.logpdf(x, a) + poisson.logpmf(3, x), mc.positive())


def conjugate_draw(a):
    return mc.gibbs(poisson_rate(a), lambda key, p: {"x": mc.dist.Gamma(a + 3, 2).sample(key)})


def over_keys(function, at):
    function = jax.jit(function)
    return np.array([function(at, key) for key in KEYS])


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(poisson_rate, marks=pytest.mark.quick),
        lambda a: mc.nuts(poisson_rate(a)),
        lambda a: mc.slice_sampler(poisson_rate(a)),
        conjugate_draw,
    ],
    ids=["hmc", "nuts", "slice", "gibbs"],
)
def test_a_poisson_rate_by_its_priors_shape(make):
    def summaries(a, key):
        draws = mc.sample(key, make(a), num_chains=64, num_draws=300)
        above = draws.probability(lambda p: p["x"] > 2.5)
        return jnp.array([draws.mean()["x"], draws.sd()["x"], above])

    found = over_keys(jax.jacrev(summaries), 2.0)
    above = -jax.grad(lambda a: jax.scipy.special.gammainc(a + 3, 5.0))(2.0)
    assert_average(found, [0.5, 0.25 / 5**0.5, above])
    assert found[:, 0].std() < 0.02


def location(data):
    def log_density(p, data):
        return norm.logpdf(p["mu"], data["m"]) + norm.logpdf(data["y"], p["mu"])

    return mc.Target(log_density, {"mu": mc.real()}, data)


@pytest.mark.quick
def test_plain_grad_runs_until_converged_and_sees_the_data():
    def mean(data):
        return mc.sample(KEY, mc.random_walk(location(data))).mean()["mu"]

    found = jax.grad(mean)({"m": 1.0, "y": 0.3})
    # Each is a posterior variance of a half, from 10,000 effective draws.
    assert all(abs(slope - 0.5) < 5 * 0.5 * (2 / 10_000) ** 0.5 for slope in found.values())


def test_outside_jit_and_vmap():
    def draws(a, key):
        return mc.sample(key, poisson_rate(a), num_chains=64, num_draws=100)

    def total(shapes):
        return jax.jit(jax.vmap(draws))(shapes, KEYS).mean()["x"].sum()

    assert_average(jax.grad(total)(jnp.linspace(1, 4, len(KEYS))), 0.5)


def test_a_bound_that_moves():
    def draws(b, key):
        return mc.sample(key, of_x(lambda x: 0 * x, mc.interval(0, b)), num_chains=64, num_draws=99)

    assert_average(over_keys(jax.grad(lambda b, key: draws(b, key).mean()["x"]), 3.0), 0.5)
    with pytest.raises(mc.InferenceError, match="continuous one"):
        jax.eval_shape(jax.grad(lambda b: draws(b, KEY).probability(lambda p: p["x"] < 1)), 3.0)


def test_discrete_parameters_and_second_derivatives():
    def mean(t, key):
        target = mc.Target(
            lambda p: t * p["k"] + norm.logpdf(p["x"], p["k"]),
            {"k": mc.discrete([0, 1]), "x": mc.real()},
        )
        return mc.sample(key, target, num_chains=64, num_draws=300).mean()["x"]

    def both(t, key):
        return jnp.array(jax.value_and_grad(jax.grad(mean))(t, key))

    p = jax.nn.sigmoid(1.0)
    assert_average(over_keys(both, 1.0), [p * (1 - p), p * (1 - p) * (1 - 2 * p)])


def test_through_warm_up_and_a_short_run():
    def mean(a, key):
        kernel, keys = mc.mala(poisson_rate(a)), jax.random.split(key)
        kernel, states = mc.warmup(keys[0], kernel, jax.vmap(kernel.init)({"x": jnp.ones(2048)}))
        return mc.run(keys[1], kernel, states, 3)[1].mean()["x"]

    assert_average(over_keys(jax.grad(mean), 2.0), 0.5)


@pytest.mark.quick
def test_tuning_through_sample_is_right_or_points_to_run():
    def draws(scale):
        return mc.sample(KEY, mc.random_walk(location({"m": 1.0, "y": 0.3}), scale), num_draws=500)

    assert jax.grad(lambda scale: draws(scale).mean()["mu"])(1.0) == 0
    with pytest.raises(mc.InferenceError, match=r"use mc\.run"):
        jax.grad(lambda scale: draws(scale).ess()["mu"])(1.0)
    assert np.isnan(jax.jacfwd(lambda scale: draws(scale).rhat()["mu"])(1.0))


@pytest.mark.parametrize(
    "method",
    [
        lambda target: mc.sample(KEY, target, num_draws=10),
        lambda target: mc.rejection(KEY, target, mc.dist.Gamma(2, 0.5), num_draws=10),
    ],
)
def test_bare_draws_refuse_a_derivative_that_would_be_zero(method):
    with pytest.raises(mc.InferenceError, match=r"draws\.expect"):
        jax.eval_shape(jax.grad(lambda a: method(poisson_rate(a))["x"].mean()), 2.0)


def test_nothing_is_spent_on_derivatives_unless_one_is_taken():
    def operations(summary):
        def mean(a):
            return summary(mc.sample(KEY, poisson_rate(a), num_chains=8, num_draws=10))

        return jax.jit(mean).lower(2.0).as_text().count("stablehlo.log")

    assert operations(lambda draws: draws.mean()) == operations(
        lambda d: d.cloud.values["x"].mean()
    )
