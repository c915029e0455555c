"""The number of devices is fixed when JAX starts, so test_devices.py runs these in a process."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, STANDARD_ERRORS, assert_identical, assert_moments, gaussian, of_x
from jax.sharding import AxisType, Mesh

import jaxmc as mc
from jaxmc.chains.runner import Runner
from jaxmc.integrate import blocks

COLLECTIVE = re.compile(r" (all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter)\W")
MEAN, SD = [1, 2, 3], [0.1, 1, 10]
TARGET = gaussian(MEAN, np.diag(SD))
SQUARE = jax.make_mesh((2, 2), ("a", "b"), axis_types=(AxisType.Explicit,) * 2)


def test_all_devices_share_the_chains_and_pool_their_warm_up():
    draws = mc.sample(KEY, TARGET)
    assert [len(shard.data) for shard in draws["x"].addressable_shards] == [64] * 4
    assert_moments(draws, "x", MEAN, SD)
    kernel = mc.hmc(TARGET)
    # Each device's chains start in a place of their own, and one's tuning would differ.
    starts = jax.random.normal(KEY, (256, 3)) + np.repeat([-30, 0, 3, 100], 64)[:, None]
    states = jax.vmap(kernel.init)({"x": starts})
    shared = mc.warmup(KEY, kernel, states, num_warmup=4)[0]
    with jax.default_device(jax.devices()[0]):
        alone = mc.warmup(KEY, kernel, states, num_warmup=4)[0]
    np.testing.assert_allclose(shared.metric.factor, alone.metric.factor, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("num_chains", [1, 77])
def test_any_number_of_chains_draws_what_one_device_would(num_chains):
    kernel = mc.hmc(gaussian(), step_size=0.5, num_steps=3)
    options = {"num_chains": num_chains, "num_warmup": 0, "num_draws": 200, "thin": 3}
    shared = mc.sample(KEY, kernel, **options)
    with jax.default_device(jax.devices()[0]):
        alone = mc.sample(KEY, kernel, **options)
    np.testing.assert_allclose(shared["x"], alone["x"], atol=1e-4)
    np.testing.assert_allclose(shared.mean()["x"], alone.mean()["x"], atol=1e-4)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_mesh_of_either_type_inside_its_context_or_not(kind):
    mesh = jax.make_mesh((2, 2), ("a", "b"), axis_types=(kind, kind))
    draws = mc.sample(KEY, TARGET, mesh=mesh)
    assert len(draws["x"].devices()) == 4
    assert_moments(draws, "x", MEAN, SD)
    with jax.set_mesh(mesh):
        centre = jnp.array([1.0, 2.0])
        target = of_x(lambda x: jax.scipy.stats.norm.logpdf(x, centre), mc.real(2))
        inside = mc.sample(jax.random.key(0), target, mesh=mesh)
        assert "No problems" in str(inside.summary())
        assert_moments(inside, "x", [1, 2], 1)
        kernel = mc.hmc(target)
        rows = jax.device_put(np.zeros((64, 2), np.float32), jax.P(("a", "b")))
        kernel, states = mc.warmup(KEY, kernel, jax.vmap(kernel.init)({"x": rows}))
        assert abs(states.position["x"] - centre).max() < STANDARD_ERRORS
        assert_moments(mc.run(KEY, kernel, states, 100)[1], "x", [1, 2], 1)
        weighted = mc.importance(jax.random.key(0), target, num_draws=10_000, mesh=mesh)
        assert_moments(weighted, "x", [1, 2], 1)


def test_a_mesh_of_some_devices():
    draws = mc.sample(KEY, TARGET, mesh=Mesh(jax.devices()[1:], "some"))
    assert draws["x"].devices() == set(jax.devices()[1:])
    assert_moments(draws, "x", MEAN, SD)
    with pytest.raises(TypeError, match="mesh must be"):
        mc.sample(KEY, TARGET, mesh=jax.devices())


def test_sampling_needs_no_communication_even_with_trees_of_any_depth(monkeypatch):
    runners, fill = set(), Runner.fill
    monkeypatch.setattr(Runner, "fill", lambda self, *a: runners.add(self) or fill(self, *a))
    draws = mc.sample(KEY, mc.nuts(TARGET), num_chains=77, thin=2)
    assert_moments(draws, "x", MEAN, SD)
    ((text,),) = [[runner._compiled.as_text()] for runner in runners]
    assert "num_partitions=4" in text
    assert not COLLECTIVE.search(text)


def test_under_jit_and_grad():
    def mean(centre):
        target = mc.Target(lambda x, centre: -((x - centre) ** 2) / 2, mc.real(), centre)
        return mc.sample(KEY, target, num_chains=64, num_draws=200, mesh=SQUARE).mean()

    program = jax.jit(jax.value_and_grad(mean)).lower(2.0).compile()
    assert COLLECTIVE.search(program.as_text())
    np.testing.assert_allclose(program(2.0), [2, 1], atol=STANDARD_ERRORS * (2 / 4000) ** 0.5)


def test_compositions_and_users_kernels_resume_on_devices(tmp_path):
    def jitter(key, position):
        return {"x": position["x"].at[1].set(2 + jax.random.normal(key))}

    kernel = mc.cycle(mc.random_walk(TARGET), mc.move(jitter))
    options = {"num_chains": 30, "keep": "x"}
    whole = mc.sample(KEY, kernel, num_draws=1000, **options)
    assert_moments(whole, "x", MEAN, SD)
    mc.sample(KEY, kernel, num_draws=600, checkpoint=tmp_path, **options)
    assert_identical(mc.sample(KEY, kernel, num_draws=1000, checkpoint=tmp_path, **options), whole)


GAMMA = of_x(lambda x: 2 * jnp.log(x) - 2 * x, mc.positive())
METHODS = {
    "importance": lambda **on: mc.importance(
        KEY, GAMMA, mc.dist.Gamma(1, 0.5), num_draws=10_001, **on
    ),
    "rejection": lambda **on: mc.rejection(
        KEY, GAMMA, mc.dist.Gamma(1, 0.5), num_draws=10_001, **on
    ),
    "grid": lambda **on: mc.grid(GAMMA, {"x": (0, 20)}, 200_001, **on),
    "smc": lambda **on: mc.smc(KEY, GAMMA, {"x": mc.dist.Gamma(1, 0.1)}, **on),
    "abc": lambda **on: mc.abc(
        KEY,
        {"x": mc.dist.Gamma(1, 1)},
        lambda key, p: jax.random.poisson(key, p["x"]),
        2,
        tolerance=0,
        num_simulations=200_000,
        **on,
    ),
}


@pytest.mark.parametrize("method", METHODS)
def test_methods_without_chains_share_their_blocks(method, monkeypatch):
    sizes, spread = [], blocks.spread
    monkeypatch.setattr(
        blocks,
        "spread",
        lambda f, mesh, axis: sizes.append(mesh and mesh.size) or spread(f, mesh, axis),
    )
    draws = METHODS[method](mesh=SQUARE)
    assert 4 in sizes
    assert_moments(draws, "x", 1.5, 0.75**0.5)
    if method != "grid":  # Devices that shared a key would repeat each other's draws.
        assert len(np.unique(draws["x"])) > 0.9 * draws["x"].size
    if method != "abc":
        error = abs(draws.log_evidence - np.log(2 / 8))
        assert error < STANDARD_ERRORS * draws.log_evidence_error
