"""Odd but legal input gives the right answer, and illegal input one error of jaxmc's own."""

import traceback
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, STANDARD_ERRORS

import jaxmc as mc

ILLEGAL = ["text", None, float("nan"), [], object(), {"y": 1}, -1.5, np.ones((2, 3))]
TARGET = mc.Target.bayes(
    lambda p: -(p["x"] ** 2), lambda p: -((p["x"] - np.arange(3.0)) ** 2), {"x": mc.real()}
)
X = np.random.default_rng(0).normal(0.75, 8**-0.5, (8, 50)).astype(np.float32)
DRAWS, NORMAL = mc.Draws({"x": X}), mc.dist.Normal(0, 2)
KERNEL = mc.random_walk(TARGET, 1.0)
STATES = jax.vmap(KERNEL.init)({"x": X[:, 0]})


def stay(key, position):
    return position


# Valid arguments. Each in turn gets every illegal value; None leaves an option at its default.
CALLS = [
    (
        mc.sample,
        {"key": KEY, "target_or_kernel": KERNEL, "num_draws": 4},
        "num_chains init thin mesh",
    ),
    (mc.run, {"key": KEY, "kernel": KERNEL, "states": STATES, "num_steps": 3}, ""),
    (mc.warmup, {"key": KEY, "kernel": KERNEL, "states": STATES}, ""),
    (mc.grid, {"target": TARGET, "bounds": {"x": (-3, 3)}}, "points rule"),
    (mc.importance, {"key": KEY, "target": TARGET, "proposal": NORMAL, "num_draws": 200}, ""),
    (
        mc.rejection,
        {"key": KEY, "target": TARGET, "proposal": NORMAL, "num_draws": 9},
        "max_proposals",
    ),
    (mc.smc, {"key": KEY, "target": TARGET, "prior": NORMAL}, "kernel ess num_particles"),
    (mc.abc, {"key": KEY, "prior": NORMAL, "simulate": stay, "observed": 0}, "keep rounds summary"),
    (mc.laplace, {"target": TARGET}, "init"),
    (mc.vi, {"key": KEY, "target": TARGET}, "family rank optimizer max_steps"),
    (mc.direct, {"key": KEY, "distribution": NORMAL, "num_draws": 3}, ""),
    (mc.hmc, {"target": TARGET}, "step_size num_steps on metric"),
    (mc.nuts, {"target": TARGET}, "step_size max_depth"),
    (mc.random_walk, {"target": TARGET}, "scale"),
    (mc.independence, {"target": TARGET, "proposal": NORMAL}, ""),
    (mc.metropolis, {"target": TARGET, "propose": stay, "symmetric": True}, "log_proposal"),
    (mc.gibbs, {"target": TARGET, "draw": stay}, "on"),
    (mc.mixture, {"kernels": [KERNEL, KERNEL]}, "weights"),
    (mc.repeat, {"kernel": KERNEL, "n": 2}, ""),
    (mc.check_kernel, {"key": KEY, "kernel": KERNEL, "exact_draws": DRAWS, "false_alarm": 0.1}, ""),
    (mc.expected_squared_jump, {"key": KEY, "kernel": KERNEL, "states": STATES}, ""),
    (mc.loo, {"target": TARGET, "draws": DRAWS}, ""),
    (mc.evidence, {"key": KEY, "target": TARGET, "draws": DRAWS}, ""),
    (mc.sensitivity, {"target": TARGET, "draws": DRAWS}, "by"),
    (mc.Target, {"log_density": lambda x, *_: -(x**2), "params": mc.real()}, "data"),
    (mc.interval, {"low": 0, "high": 1}, "shape"),
    (mc.simplex, {"k": 2}, ""),
    (mc.discrete, {"values": [1, 2]}, "shape"),
    (DRAWS.quantile, {"q": 0.5}, ""),
    (DRAWS.interval, {"mass": 0.5}, ""),
    (DRAWS.map, {"fn": abs}, ""),
    (DRAWS.probability, {"event": abs}, ""),
    (DRAWS.density, {"name": "x", "points": 9}, ""),
    (DRAWS.resample, {"key": KEY, "n": 5}, "method"),
    (DRAWS.reweight, {"target": TARGET, "source": TARGET}, ""),
    (DRAWS.predictive, {"key": KEY, "simulate": stay}, ""),
    (DRAWS.to_arviz, {}, "target dims coords"),
    (mc.diagnostics.ess, {"x": X}, "method prob"),
    (mc.diagnostics.hdi, {"x": X, "mass": 0.5}, ""),
    (mc.plot.forest, {"draws": DRAWS, "mass": 0.9}, "names ax"),
    (mc.plot.contours, {"draws": {"a": X, "b": X**2}}, "masses"),
    (mc.conjugate.normal, {"y": [1, 2, 4]}, "prior"),
    (mc.dist.Normal, {"loc": 0, "scale": 1}, ""),
]
DEFAULTS_TO_NONE = {"proposal", "bounds", "num_draws"}


@pytest.mark.quick
@pytest.mark.parametrize(
    ("function", "valid", "options"), CALLS, ids=[c[0].__name__ for c in CALLS]
)
def test_illegal_arguments_get_an_error_of_our_own(function, valid, options, pyplot):
    for name in [*valid, *options.split()]:
        is_optional = name not in valid or name in DEFAULTS_TO_NONE
        tried = [value for value in ILLEGAL if value is not None or not is_optional]
        errors = [error for v in tried if (error := refusal(function, valid | {name: v}))]
        assert len(errors) >= 3, name  # Some of the values are legal for some arguments.
        for error in errors:
            last = traceback.extract_tb(error.__traceback__)[-1]
            assert Path(mc.__file__).parent in Path(last.filename).parents, f"{name}: {error}"
            assert last.line.startswith("raise"), f"{name}: {error}"


def refusal(function, arguments):
    try:
        with warnings.catch_warnings(action="ignore"):
            function(**arguments)
    except (ValueError, TypeError) as error:
        return error
    return None


def odd_model(seed):
    """Standard normals in a random nest, beside a leaf of length zero; data of mixed types."""
    rng = np.random.default_rng(seed)
    shapes = [(), (1,), (1, 1), (2,)]
    first, second = (mc.real(shapes[i]) for i in rng.integers(4, size=2))
    nests = [{"a": (first, {"b": second})}, [first, [second]], (first, {3: second})]
    params = {"nest": nests[rng.integers(3)], "none": mc.real(0)}
    data = {"empty": np.zeros((0, 2), np.int8), "half": np.ones(2, np.float16), "flag": True}

    def log_density(p, data):
        return -sum(jnp.sum(x**2) for x in jax.tree.leaves(p)) / 2

    return mc.Target(log_density, params, data), jax.tree.map(
        lambda s: mc.dist.Normal(np.zeros(s.shape), 1.5),
        params,
        is_leaf=lambda x: hasattr(x, "constrain"),
    )


def noisy(key, position):
    """With the prior's sd of 1.5, observed zeros leave an sd of one."""
    x = jnp.concatenate([x.ravel() for x in jax.tree.leaves(position)])
    return x + 1.8**0.5 * jax.random.normal(key, x.shape)


def by_hand(kernel):
    def chain(key):
        state = kernel.init(jax.tree.map(lambda s: jnp.zeros(s.shape), kernel.target.space.shapes))
        return jax.lax.scan(lambda s, k: (kernel(k, s), None), state, jax.random.split(key, 30))[0]

    position = jax.vmap(chain)(jax.random.split(KEY, 1000)).position
    return mc.Draws(jax.tree.map(lambda x: x[None], position))


METHODS = {
    "sample": lambda t, _: mc.sample(KEY, t, num_chains=1, ess=1000),
    "parts": lambda t, prior: mc.sample(
        KEY, mc.mixture([mc.nuts(t), mc.random_walk(t), mc.independence(t, prior)]), ess=1000
    ),
    "grid": lambda t, _: mc.grid(t, points=24),
    "importance": lambda t, prior: mc.importance(KEY, t, prior, num_draws=3000),
    "smc": lambda t, prior: mc.smc(KEY, t, prior, num_particles=2048),
    "laplace": lambda t, _: mc.laplace(t).draws(KEY, 1000),
    "vi": lambda t, _: mc.vi(KEY, t).draws(KEY, 1000),
    "rejection": lambda t, prior: mc.rejection(KEY, t, prior, num_draws=1000),
    "abc": lambda t, prior: mc.abc(KEY, prior, noisy, np.zeros(t.space.size)),
    "by hand": lambda t, _: by_hand(mc.cycle(mc.mala(t, 1), mc.random_walk(t, 1))),
}


@pytest.mark.parametrize("method", METHODS)
def test_odd_parameters_under_strict_promotion_in_either_precision(method):
    seed = list(METHODS).index(method)
    with jax.numpy_dtype_promotion("strict"), jax.enable_x64(seed % 3 == 2):
        draws = METHODS[method](*odd_model(seed))
        table, single = draws.summary().columns, draws.resample(KEY, 1)
    assert draws["none"].shape[2:] == (0,)
    assert abs(table["mean"]).max() < STANDARD_ERRORS / 1000**0.5
    assert abs(table["sd"] - 1).max() < STANDARD_ERRORS / 2000**0.5
    assert np.isnan(single.summary().columns["sd"]).all()
