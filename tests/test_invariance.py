"""`check_kernel` passes every built-in kernel, and catches the classic mistakes."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY
from models import (
    HIERARCHY,
    PAIR,
    draw_rate,
    exact_hierarchy,
    exact_pairs,
    given,
    log_stretch,
    stretch_rate,
)
from scipy import stats

import jaxmc as mc
from jaxmc.adaptation.metrics import Dense

SMOOTH = ("rate", "x")


def step_k(key, p):
    return p["k"] + jax.random.rademacher(key, ())


def with_metric(kernel):
    metric = Dense(jnp.array([[1, 0, 0], [-0.5, 1, 0], [-0.5, 0.3, 2]]))
    if hasattr(kernel, "tuning"):
        tuning = kernel.tuning._replace(metric=metric, step_size=jnp.float32(0.35))
        tuning = tuning._replace(num_steps=jnp.int32(2), persistence=jnp.float32(0.8))
        return dataclasses.replace(kernel, tuning=tuning)
    return dataclasses.replace(kernel, metric=metric)


# Steps are coarse, so that a fault in a decision would show.
VALID = {
    "hmc": lambda: with_metric(mc.hmc(HIERARCHY, on=SMOOTH)),
    "mala": lambda: mc.mala(HIERARCHY, 0.7, on=SMOOTH),
    "nuts": lambda: mc.nuts(HIERARCHY, 0.6, on=SMOOTH),
    "deep nuts": lambda: mc.nuts(HIERARCHY, 0.12, on=SMOOTH, max_depth=5),
    "random walk": lambda: with_metric(mc.random_walk(HIERARCHY, on=SMOOTH)),
    "slice": lambda: with_metric(mc.slice_sampler(HIERARCHY, on=SMOOTH)),
    "narrow slice": lambda: mc.slice_sampler(HIERARCHY, on="x").untuned(
        mc.slice_sampler(HIERARCHY, on="x").block, "width", 0.1
    ),
    "hastings": lambda: mc.metropolis(HIERARCHY, stretch_rate, log_stretch, on="rate"),
    "past a bound": lambda: mc.metropolis(
        HIERARCHY, lambda key, p: p["x"] + jax.random.normal(key, (2,)) / 4, symmetric=True, on="x"
    ),
    "discrete walk": lambda: mc.metropolis(HIERARCHY, step_k, symmetric=True, on="k"),
    "independence": lambda: mc.independence(
        HIERARCHY, {"rate": mc.dist.Gamma(3, 0.5), "x": mc.dist.Gamma(1, 3)}, on=SMOOTH
    ),
    "gibbs": lambda: mc.gibbs(HIERARCHY, draw_rate, on="rate"),
    "enumeration": lambda: mc.gibbs(HIERARCHY, on="k"),
    "nested": lambda: mc.cycle(
        mc.repeat(
            mc.mixture([VALID["hmc"](), VALID["gibbs"](), VALID["hastings"]()], [3, 1, 1]), 2
        ),
        VALID["enumeration"](),
        mc.move(lambda key, p: p["x"][::-1], on="x"),
    ),
}


@pytest.mark.parametrize("name", VALID)
def test_built_in_kernels_keep_their_target(name):
    check = mc.check_kernel(KEY, VALID[name](), exact_hierarchy())
    assert check.passed, check
    assert check.moved > 0.5


@pytest.mark.parametrize("size", [1, 24])
def test_nuts_keeps_a_target_with_both_integrators(size):
    kernel = mc.nuts(mc.Target(lambda x: (2 * jnp.log(x) - x).sum(), mc.positive(size)))
    kernel = dataclasses.replace(kernel, tuning=kernel.tuning._replace(step_size=jnp.float32(0.45)))
    exact = stats.gamma(3).rvs((10_000, size), random_state=0)
    assert mc.check_kernel(KEY, kernel, exact, num_steps=8)


def without_jacobian(key, p):
    """A random walk on the log of the rate, accepted by the density of the rate itself."""
    step_key, accept_key = jax.random.split(key)
    new = p | {"rate": stretch_rate(step_key, p)}
    log_ratio = HIERARCHY.log_density(new) - HIERARCHY.log_density(p)
    return jnp.where(jnp.log(jax.random.uniform(accept_key)) < log_ratio, new["rate"], p["rate"])


@pytest.mark.quick
@pytest.mark.parametrize(
    ("kernel", "exact", "name"),
    [
        (
            lambda: mc.metropolis(
                PAIR, lambda key, p: 0.3 + jax.random.normal(key), symmetric=True, on="b"
            ),
            exact_pairs,
            "b",
        ),
        (lambda: mc.move(without_jacobian, on="rate"), exact_hierarchy, "rate"),
        (lambda: mc.gibbs(PAIR, given("a", sd=0.5), on="b"), exact_pairs, "b"),
    ],
    ids=["missing Hastings term", "missing Jacobian", "wrong conditional"],
)
def test_mistakes_are_caught_and_named(kernel, exact, name):
    check = mc.check_kernel(KEY, kernel(), exact())
    assert not check.passed
    assert name in check.drifted
    assert check.p_value < check.false_alarm
    assert name in repr(check)


@pytest.mark.quick
def test_a_marginal_in_place_of_a_conditional_is_caught():
    check = mc.check_kernel(
        KEY, mc.move(lambda key, p: jax.random.normal(key), on="a"), exact_pairs(1000)
    )
    assert "correlation of a and b" in repr(check)


@pytest.mark.quick
def test_faults_that_undo_themselves_or_give_nan_are_caught():
    exact = np.random.default_rng(0).exponential(size=1000)
    assert not mc.check_kernel(KEY, lambda key, s: s.replace(position=-s.position), exact)
    check = mc.check_kernel(KEY, lambda key, s: s.replace(position=jnp.log(s.position)), exact)
    assert check.drifted == ["x"]


def test_false_alarms_are_no_more_common_than_stated():
    kernel = mc.gibbs(PAIR, given("a"), on="b")

    def alarmed(seed):
        exact = {name: x[200 * seed : 200 * (seed + 1)] for name, x in pairs.items()}
        return not mc.check_kernel(jax.random.key(seed), kernel, exact, false_alarm=0.1)

    pairs = exact_pairs(60_000)
    assert 0 < sum(map(alarmed, range(300))) <= stats.binom.isf(1e-3, 300, 0.1)


@pytest.mark.quick
def test_exact_draws_may_come_from_direct_and_must_be_many():
    kernel = mc.random_walk(mc.Target(lambda x: -x, mc.positive()), 1.0)
    assert mc.check_kernel(KEY, kernel, mc.direct(jax.random.key(1), mc.dist.Gamma(1, 1), 1000))
    with pytest.raises(ValueError, match="at least 100 draws"):
        mc.check_kernel(KEY, kernel, np.ones(10))
    with pytest.raises(ValueError, match="outside its support"):
        mc.check_kernel(KEY, kernel, -np.ones(1000))
