import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY

import jaxmc as mc
from jaxmc.model.lanes import run_chains_last
from jaxmc.model.program import trace

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("chains", [1, 3, 16])
def test_chains_last_equals_vmap(chains):
    table = np.arange(9.0).reshape(3, 3)

    def function(key, p, data):
        x, scale = p["x"], p["scale"]
        grid = jnp.where(scale > 0, x[:, None] * table + data, jnp.clip(x, scale, 1.0))
        looped = jax.lax.fori_loop(0, 3, lambda i, total: total + x[i] ** 2, 0.0)
        solved = jnp.linalg.solve(grid @ grid.T + jnp.eye(3), jnp.sort(x)[::-1])
        noise = jax.random.normal(jax.random.split(key)[1], (3,))
        return grid, jax.nn.softplus(looped), solved + noise, data.sum(), x[jnp.argmax(x)], 2.0

    rng, keys = np.random.default_rng(0), jax.random.split(KEY, chains)
    p = {"x": jnp.array(rng.normal(size=(3, chains))), "scale": jnp.array(rng.normal(size=chains))}
    data = jnp.array([1.0, -2, 3])
    program = trace(function, keys[0], jax.tree.map(lambda x: x[..., 0], p), data)
    ours = jax.jit(run_chains_last)(program, (keys, p), data)
    expected = jax.jit(jax.vmap(function, (0, -1, None), -1))(keys, p, data)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-4, 1e-4), ours, expected)


@pytest.mark.quick
@pytest.mark.parametrize("rows", [1, 7, 517, 7001])
def test_gradients_with_chains_last_equal_vmap(rows):
    def log_density(p, data):
        walk = jax.lax.scan(lambda x, z: (p["scale"] * x + z,) * 2, 0.0, p["z"])[1]
        return -jax.nn.softplus(data["y"] * walk[data["group"]]).sum() - p["scale"]

    rng = np.random.default_rng(rows)
    data = {"y": rng.normal(size=rows), "group": rng.integers(5, size=rows)}
    target = mc.Target(log_density, {"z": mc.real(5), "scale": mc.interval(0, 1)}, data)
    free = rng.normal(size=(6, 19)).astype(np.float32)
    found, expected = mc.hmc(target).evaluate(free, None), jax.vmap(target.evaluate, -1, -1)(free)
    for x, y in zip(found, expected, strict=True):
        np.testing.assert_allclose(x, y, rtol=1e-5, atol=1e-6 * rows)
