import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY

import jaxmc as mc
from jaxmc.model.lanes import run_chains_last
from jaxmc.model.program import trace
from jaxmc.products import column_sums, times_columns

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


@pytest.mark.parametrize("length", [3, 16, 37])
def test_for_an_accelerator_short_loops_are_unrolled_with_the_same_gradient(length, monkeypatch):
    def log_density(z):
        return -(jax.lax.scan(lambda x, z: (jnp.sin(x) + z,) * 2, 0.0, z)[1] ** 2).sum()

    monkeypatch.setattr("jaxmc.model.lanes.on_cpu", lambda: False)
    z = np.random.default_rng(0).normal(size=(length, 5)).astype(np.float32)
    program = trace(jax.grad(log_density), z[:, 0])
    traced = jax.jit(run_chains_last).trace(program, z, ())
    assert str(traced.jaxpr).count("unroll=16") == 2
    expected = jax.vmap(jax.grad(log_density), -1, -1)(z)
    np.testing.assert_allclose(run_chains_last(program, z, ()), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("rows", [0, 1, 12, 13, 17, 516, 517, 7001])
@pytest.mark.parametrize("chains", [(), (5,)])
def test_products_and_sums_of_every_length(rows, chains):
    rng = np.random.default_rng(rows)
    matrix, x = rng.integers(-9, 9, (3, rows)) * 1.0, rng.integers(-9, 9, (rows, *chains)) * 1.0
    np.testing.assert_array_equal(times_columns(matrix, x), matrix @ x)
    np.testing.assert_array_equal(column_sums(x), x.sum(0))


ROWS, COLUMNS = np.array([3, 0, 3, 7, -1]), np.array([[2, 0], [1, 1], [0, 9], [2, 2]])
REARRANGEMENTS = {
    "rows": lambda x: x[ROWS],
    "columns": lambda x: x[:, COLUMNS],
    "entries": lambda x: x[ROWS[:4, None], COLUMNS],
    "filled": lambda x: x.at[ROWS].get(mode="fill", fill_value=5),
    "along an axis": lambda x: jnp.take_along_axis(x, COLUMNS % 3, 1),
    "no rows": lambda x: x[ROWS[:0]],
    "own rows": lambda x: x[jnp.argsort(x[:, 0])],
    "add": lambda x: x.at[ROWS].add(x[0] ** 2),
    "add to a constant": lambda x: jnp.ones((9, 3)).at[ROWS[:4]].add(x),
    "set a constant": lambda x: x.at[1:3, 0].set(2.0),
    "one entry": lambda x: x.at[1, 2].divide(x[0, 0]),
    "largest": lambda x: x.at[ROWS].max(x[1]),
    "apply": lambda x: jax.lax.stop_gradient(x).at[ROWS[:3]].apply(jnp.cos) * x,
    "mapped": lambda x: jax.vmap(lambda row, at: row.at[at].add(row[at]))(x, COLUMNS),
    "own places": lambda x: x.at[x[:, 0].argmax()].set(1.0),
    "joined": lambda x: jnp.concatenate([x, jnp.ones((4, 2)), x[:, :0]], 1),
    "reshaped": lambda x: jnp.stack([x.reshape(2, 6), x.reshape(2, 6, order="F")]),
    "spread": lambda x: jnp.broadcast_to(x[:, None, :1], (2, 4, 5, 3)),
}


@pytest.mark.parametrize("name", REARRANGEMENTS)
def test_moving_entries_with_chains_last_equals_vmap(name):
    def function(x, _):
        move = REARRANGEMENTS[name]
        return move(x), jax.grad(lambda x: jnp.sin(move(x)).sum())(x)

    x = jnp.array(np.random.default_rng(0).normal(size=(4, 3, 5)))
    ours = jax.jit(run_chains_last)(trace(function, x[..., 0], None), (x,), None)
    expected = jax.jit(jax.vmap(function, (-1, None), -1))(x, None)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-5, 1e-5), ours, expected)


def test_keys_can_be_moved_with_chains_last():
    def function(key, _):
        keys = jax.random.split(key, 4)
        keys = jnp.concatenate([keys[ROWS[:3]], jnp.broadcast_to(key, (2,)), KEY[None]])
        return jax.random.key_data(keys.at[0].set(key).reshape(2, 3))

    keys = jax.random.split(KEY, 5)
    ours = jax.jit(run_chains_last)(trace(function, KEY, None), (keys,), None)
    np.testing.assert_array_equal(ours, jax.vmap(function, (0, None), -1)(keys, None))


@pytest.mark.parametrize("on", [None, "x"])
def test_a_users_vmap_of_a_kernel_equals_its_chains_one_by_one(on):
    def log_density(p, y):
        return -((y - p["x"][ROWS[:3]] * p["scale"]) ** 2).sum() - p["scale"] - p["x"] @ p["x"]

    def evaluate(free, scale, y):
        target = mc.Target(log_density, {"x": mc.real(4), "scale": mc.positive()}, y)
        return mc.hmc(target, on=on).evaluate(free, {"x": jnp.zeros(4), "scale": scale})

    def slope(*arguments):
        return jax.grad(lambda *xs: evaluate(*xs).gradient.sum(), 2)(*arguments)

    rng = np.random.default_rng(0)
    shapes = [(2, 3, 4 if on else 5), (2, 3), (2, 3)]
    free, scale, y = (jnp.array(rng.uniform(0.5, 1, shape)) for shape in shapes)
    for function in (evaluate, slope):
        rows = [function(free[i, j], scale[i, j], y[i]) for i, j in np.ndindex(2, 3)]
        expected = jax.tree.map(lambda *xs: np.reshape(xs, (2, 3, *xs[0].shape)), *rows)
        found = jax.vmap(jax.vmap(function, (0, 0, None)))(free, scale, y)
        shared = jax.vmap(function, (0, None, None))(free[0], scale[0, 0], y[0])
        for ours, one, wanted in zip(*map(jax.tree.leaves, (found, shared, expected)), strict=True):
            np.testing.assert_allclose(ours, wanted, 1e-5, 1e-5)
            np.testing.assert_allclose(one[0], wanted[0, 0], 1e-5, 1e-5)
