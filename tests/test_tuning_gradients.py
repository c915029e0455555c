"""Derivatives by a kernel's tuning through `mc.run`, against exact transition matrices."""

from functools import cache, partial

import exact_chains as exact
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, assert_average, of_x
from jax.scipy.stats import norm, uniform

import jaxmc as mc

NORMAL = of_x(lambda x: -(x**2) / 2, mc.real())
KEYS = jax.random.split(KEY, 16)


def walk(scale):
    return lambda key, p: {"x": p["x"] + scale * jax.random.normal(key)}


def langevin(step):
    def centre(p):
        return (1 - step**2 / 2) * p["x"]

    return mc.metropolis(
        NORMAL,
        lambda key, p: {"x": centre(p) + step * jax.random.normal(key)},
        lambda value, p: -(((value["x"] - centre(p)) / step) ** 2) / 2,  # With no constant.
    )


def blend(weight):
    return mc.mixture([mc.random_walk(NORMAL, 0.5), mc.random_walk(NORMAL, 2.0)], [1, weight])


# Each kernel as a function of its tuning, and its transition matrix.
KERNELS = {
    "random_walk": (partial(mc.random_walk, NORMAL), exact.random_walk),
    "mala": (partial(mc.mala, NORMAL), partial(exact.hmc, count=1)),
    "hmc": (lambda step: mc.hmc(NORMAL, step, 3), partial(exact.hmc, count=3)),
    "symmetric": (lambda s: mc.metropolis(NORMAL, walk(s), symmetric=True), exact.random_walk),
    "langevin": (langevin, partial(exact.hmc, count=1)),
    "independence": (
        lambda s: mc.independence(NORMAL, mc.dist.Normal(0, s)),
        partial(exact.transitions, 0),
    ),
    "cycle": (
        lambda s: mc.cycle(mc.hmc(NORMAL, s / 3, 2), mc.repeat(mc.random_walk(NORMAL, s), 2)),
        lambda s: exact.hmc(s / 3, 2) @ exact.random_walk(s) @ exact.random_walk(s),
    ),
    "mixture": (blend, lambda w: (exact.random_walk(0.5) + w * exact.random_walk(2.0)) / (1 + w)),
}


def started(key, kernel, count, centre=0.0, sd=1.0):
    return jax.vmap(kernel.init)({"x": centre + sd * jax.random.normal(key, (count,))})


def run(key, kernel, count, length, *start):
    start_key, key = jax.random.split(key)
    return mc.run(key, kernel, started(start_key, kernel, count, *start), length)


def slopes(function, at, keys=KEYS):
    """One for each key, of `function(at, key)`."""
    return np.array([function(at, key) for key in keys])


@cache
def ess_slope(name):
    def ess(tuning, key):
        return run(key, KERNELS[name][0](tuning), 64, 4000)[1].ess()["x"] / (64 * 4000)

    return jax.jit(jax.grad(ess))


@pytest.mark.parametrize(
    ("name", "tunings"),
    [
        pytest.param("random_walk", (0.4, 1.0, 5.0, 15.0), marks=pytest.mark.quick),
        ("mala", (0.4, 1.0, 2.0)),
        pytest.param("hmc", (0.15, 0.3, 1.9), marks=pytest.mark.quick),
        ("symmetric", (5.0,)),
        ("langevin", (1.0, 2.0)),
        ("independence", (3.0,)),
        ("cycle", (0.7,)),
        ("mixture", (0.5,)),
    ],
)
def test_the_slope_of_the_ess(name, tunings):
    for tuning in tunings:
        found = slopes(ess_slope(name), tuning)
        expected = exact.slope(exact.ess, KERNELS[name][1], tuning)
        assert_average(found, expected)
        assert (found / expected > 0).all()
        assert found.std() < 0.5 * abs(expected)


def test_the_exact_slopes_are_the_known_ones():
    assert exact.ess(exact.random_walk(1)) == pytest.approx(0.1205, abs=2e-4)
    assert exact.slope(exact.ess, exact.random_walk, 1) == pytest.approx(0.149, abs=1e-3)
    assert exact.slope(exact.ess, exact.random_walk, 5) == pytest.approx(-0.0266, abs=1e-4)


def difference(function, at, step):
    function = jax.jit(function)
    return (slopes(function, at + step) - slopes(function, at - step)) / (2 * step)


@pytest.mark.parametrize(("name", "step"), [("mala", 3.0), ("hmc", 2.1)])
def test_steps_past_the_edge_of_stability_keep_a_quiet_slope(name, step):
    """Chains stick in the tails here, so the ESS of a finite run is not the exact one."""

    def ess(step, key):
        return run(key, KERNELS[name][0](step), 2048, 100)[1].ess()["x"] / (2048 * 100)

    found = slopes(jax.jit(jax.grad(ess)), step)
    assert_average(found - difference(ess, step, 0.01), 0)
    assert (found < 0).all()


@pytest.mark.parametrize(
    ("log_density", "step"),
    [(lambda x: -abs(x), 1.2), (lambda x: 3 * x - jnp.exp(x), 1.4)],
    ids=["kinked", "chaotic"],
)
def test_hmc_where_trajectories_have_no_useful_derivative(log_density, step):
    def ess(step, key):
        draws = run(key, mc.hmc(of_x(log_density, mc.real()), step, 5), 2048, 200, 0.5, 0.5)[1]
        return jnp.log(draws.ess()["x"])

    found, expected = slopes(jax.jit(jax.grad(ess)), step), difference(ess, step, 0.02)
    assert_average(found - expected, 0)
    assert found.std() < 0.5 * abs(expected.mean())


def test_a_chaotic_proposal_of_the_users_gives_no_number():
    def ess(rate):
        def propose(key, p):  # Not symmetric at all; only its sensitivity matters here.
            return {"x": jnp.sin(rate * p["x"]) + jax.random.normal(key)}

        return ess_of(*run(KEY, mc.metropolis(NORMAL, propose, symmetric=True), 8, 30))

    with pytest.warns(mc.InferenceWarning, match="chaotic"):
        assert np.isnan(jax.block_until_ready(jax.grad(ess)(9.0)))


@pytest.mark.parametrize(("name", "tuning"), [("random_walk", 1.0), ("mala", 0.7), ("hmc", 0.2)])
def test_expectations_on_the_way_in_and_over_two_runs(name, tuning):
    make, matrix = KERNELS[name]

    def means(tuning, key):
        states, first = run(key, make(tuning), 4096, 5, 3.0, 0.5)
        second = mc.run(jax.random.fold_in(key, 2), make(tuning), states, 5)[1]
        return (first.expect(lambda p: p["x"] ** 2) + second.expect(lambda p: p["x"] ** 2)) / 2

    found = slopes(jax.jit(jax.grad(means)), tuning)
    expected = exact.slope(exact.after(10, 3.0, np.square), matrix, tuning)
    assert_average(found, expected)
    assert found.std() < 0.1 * abs(expected)


def test_every_summary_of_unmixed_chains_follows_its_finite_difference():
    def summaries(scale, key):
        draws = run(key, mc.random_walk(NORMAL, scale), 4096, 21, 1.0, 2.0)[1]
        found = [draws.rhat(), draws.rhat("rank"), draws.sd(), draws.quantile(0.8), draws.mcse()]
        found += [draws.ess(method) for method in ("mean", "sd", "bulk", "tail")]
        found += [mc.diagnostics.mcse(draws, "sd"), draws.probability(lambda p: {"x": p["x"] > 2})]
        return jnp.log(jnp.stack([own["x"] for own in found]))

    found, expected = slopes(jax.jit(jax.jacfwd(summaries)), 0.8), difference(summaries, 0.8, 0.02)
    assert_average(found - expected, 0)
    assert (found.std(0) < 0.5 * abs(expected.mean(0))).all()


@pytest.mark.quick
def test_the_draws_are_the_same_with_and_without_a_derivative():
    def ess(scale):
        states, draws = run(KEY, mc.random_walk(NORMAL, scale), 64, 50)
        return draws.ess()["x"], (states, draws.values, draws.stats)

    (value, kept), slope = jax.value_and_grad(ess, has_aux=True)(2.0)
    assert np.isfinite(slope)
    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-4, rtol=1e-4), (value, kept), ess(2.0))


def test_a_given_tuning_keeps_its_derivative_through_warm_up():
    def ess(scale, key):
        kernel, keys = mc.random_walk(NORMAL, scale), jax.random.split(key, 3)
        kernel, states = mc.warmup(keys[0], kernel, started(keys[1], kernel, 64, 5.0))
        return mc.run(keys[2], kernel, states, 2000)[1].ess()["x"] / (64 * 2000)

    assert_average(slopes(jax.jit(jax.grad(ess)), 5.0), -0.0266)


def test_a_smooth_kernel_of_the_users_has_its_own_derivative():
    def ess(rho, key):
        def step(key, p):
            return {"x": rho * p["x"] + jnp.sqrt(1 - rho**2) * jax.random.normal(key)}

        return run(key, mc.move(step), 64, 2000)[1].ess()["x"] / (64 * 2000)

    assert_average(slopes(jax.jit(jax.grad(ess)), 0.3), -2 / 1.3**2)


@pytest.mark.parametrize("name", ["random_walk", "mala", "hmc", "langevin", "symmetric"])
def test_the_expected_squared_jump(name):
    make, matrix = KERNELS[name]

    @jax.jit
    @jax.value_and_grad
    def jump(tuning, key):
        kernel, (a, b) = make(tuning), jax.random.split(key)
        return mc.expected_squared_jump(a, kernel, started(b, kernel, 20_000))

    for tuning in (0.5, 2.1):
        expected = (
            exact.squared_jump(matrix(tuning)),
            exact.slope(exact.squared_jump, matrix, tuning),
        )
        assert_average(slopes(jump, tuning), expected)


def test_a_uniform_proposal_moves_its_own_edges():
    def jump(width, key):
        kernel = mc.metropolis(
            NORMAL,
            lambda key, p: {"x": p["x"] + width * jax.random.uniform(key, minval=-1)},
            lambda value, p: uniform.logpdf(value["x"], p["x"] - 1.0001 * width, 2.0002 * width),
        )
        return mc.expected_squared_jump(KEYS[0], kernel, started(key, kernel, 20_000))

    assert_average(slopes(jax.jit(jax.grad(jump)), 1.0) - difference(jump, 1.0, 0.01), 0)


EXPONENTIAL = of_x(lambda x: jnp.where(x > 0, -x, -jnp.inf) + 0 * jnp.sqrt(x), mc.real())


def walled_ess(kernel, key):
    states = jax.vmap(kernel.init)({"x": jax.random.exponential(key, (512,))})
    return mc.run(jax.random.fold_in(key, 1), kernel, states, 1000)[1].ess()["x"] / 512_000


def test_a_wall_in_the_density():
    def held(scale, key):
        return walled_ess(mc.random_walk(EXPONENTIAL, scale), key)

    assert_average(slopes(jax.jit(jax.grad(held)), 8.0) - difference(held, 8.0, 0.4), 0)

    def followed(scale):
        return walled_ess(mc.metropolis(EXPONENTIAL, walk(scale), symmetric=True), KEY)

    with pytest.warns(mc.InferenceWarning, match="drops to zero"):
        assert np.isnan(jax.block_until_ready(jax.grad(followed)(1.0)))


def own_metropolis(scale):
    def step(key, p):
        a, b = jax.random.split(key)
        new = walk(scale)(a, p)["x"]
        chance = norm.pdf(new) / norm.pdf(p["x"])
        return {"x": jnp.where(jax.random.uniform(b) < chance, new, p["x"])}

    return mc.move(step)


def coin_flip(chance):
    def propose(key, p):
        return {"x": jnp.where(jax.random.bernoulli(key, chance), -p["x"], p["x"])}

    return mc.metropolis(NORMAL, propose, symmetric=True)


def coin_draw(chance):
    return mc.gibbs(NORMAL, lambda key, p: {"x": 1.0 * jax.random.bernoulli(key, chance)})


def ess_of(states, draws):
    return draws.ess()["x"]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("make", "summary", "words"),
    [
        (partial(mc.nuts, NORMAL), ess_of, "accept/reject"),
        (partial(mc.hmc, NORMAL), ess_of, "accept/reject"),
        (own_metropolis, ess_of, "compares or rounds"),
        (coin_flip, ess_of, "Give log_proposal"),
        (coin_draw, ess_of, "compares or rounds"),
        (KERNELS["random_walk"][0], lambda _, draws: draws["x"].std(), "draws.expect"),
        (KERNELS["random_walk"][0], lambda _, d: d.stats["acceptance_rate"].mean(), "chances"),
        (KERNELS["random_walk"][0], lambda _, d: mc.diagnostics.ess(d.values)["x"], "Draws itself"),
        (KERNELS["random_walk"][0], lambda states, _: states.position["x"].std(), "these states"),
        (KERNELS["hmc"][0], lambda _, d: d.probability(lambda p: p["x"] > 0), "continuous one"),
    ],
)
def test_what_cannot_be_differentiated_is_an_error(make, summary, words):
    gradient = jax.grad(lambda tuning: summary(*run(KEY, make(tuning), 8, 10)))
    with pytest.raises(mc.InferenceError, match=words):
        jax.eval_shape(gradient, 0.5)


def test_a_second_derivative_is_an_error():
    def ess(scale):
        return ess_of(*run(KEY, mc.random_walk(NORMAL, scale), 8, 10))

    with pytest.raises(mc.InferenceError, match="first derivatives only"):
        jax.eval_shape(jax.hessian(ess), 0.5)
