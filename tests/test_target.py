from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.scipy.stats import norm
from scipy import stats

import jaxmc as mc

pytestmark = pytest.mark.quick

Y = [93, 112, 122, 135]
MU = {"mu": mc.real()}


def normal(p, data):
    return norm.logpdf(data["y"], p["mu"], 10).sum()


@pytest.mark.parametrize(
    "data",
    [
        {"y": Y},
        {"y": np.array(Y)},
        {"y": np.array(Y, float)},
        {"y": jnp.array(Y)},
        {"y": pd.Series(Y, index=[7, 3, 5, 1])},
        {"y": pd.Series(Y, dtype="Int64")},
        pd.DataFrame({"y": Y}),
    ],
)
def test_data_is_taken_as_users_hold_it(data):
    found = mc.Target(normal, MU, data).log_density({"mu": 100})
    assert found == pytest.approx(stats.norm.logpdf(Y, 100, 10).sum(), rel=1e-6)


def test_bayes_adds_the_prior_to_every_term_of_the_likelihood():
    target = mc.Target.bayes(
        lambda p, data: norm.logpdf(p["mu"], 0, 100),
        lambda p, data: norm.logpdf(data["y"], p["mu"], 10),
        MU,
        {"y": Y},
    )
    expected = stats.norm.logpdf(Y, 100, 10).sum() + stats.norm.logpdf(100, 0, 100)
    assert target.log_density({"mu": 100}) == pytest.approx(expected, rel=1e-6)


def test_parameters_may_be_any_pytree():
    class Pair(NamedTuple):
        first: object
        second: object

    params = [Pair(mc.positive(), mc.real(0)), {"inner": (mc.real(2),)}]
    target = mc.Target(lambda p: -p[0].first + p[1]["inner"][0].sum(), params)
    point = target.evaluate(jnp.array([np.log(2), 1, 3]))
    assert point.log_density == pytest.approx(-2 + 4 + np.log(2))
    np.testing.assert_allclose(point.gradient, [-1, 1, 1], rtol=1e-6)


def test_each_target_keeps_its_data_and_closure_as_they_were():
    y, closed, settings = np.zeros(3, np.float32), np.zeros(3, np.float32), {"shift": 0.0}

    def log_density(p, data):
        return (p["mu"] * (data + closed)).sum() + settings["shift"]

    targets = [mc.Target(log_density, MU, y)]
    y += 1
    targets.append(mc.Target(log_density, MU, y))
    closed += 1
    targets.append(mc.Target(log_density, MU, y))
    settings["shift"] = 0.5
    targets.append(mc.Target(log_density, MU, y))
    assert [target.evaluate(jnp.ones(1)).log_density for target in targets] == [0, 3, 6, 6.5]


def test_arrays_inside_jitted_helpers_tell_targets_apart():
    def build(weights):
        helper = jax.jit(lambda x: (x * weights).sum())
        return mc.Target(lambda p: helper(p["mu"]), MU)

    found = [build(np.full(3, w)).evaluate(jnp.ones(1)).log_density for w in (1.0, 2.0)]
    assert found == [3, 6]


def test_custom_derivative_rules_tell_targets_apart():
    def build(slope):
        identity = jax.custom_jvp(lambda x: x)
        identity.defjvps(lambda tangent, _, x: slope * tangent)
        return mc.Target(lambda p: identity(p["mu"]), MU)

    assert [build(slope).evaluate(jnp.ones(1)).gradient[0] for slope in (1.0, 2.0)] == [1, 2]


@pytest.mark.parametrize(
    ("data", "error", "words"),
    [
        ({"y": [1, 2, np.nan]}, ValueError, r"data\['y'\]\[2\] is NaN"),
        ({"y": [1, None]}, ValueError, r"data\['y'\]\[1\] is NaN"),
        ({"y": np.ma.masked_equal([1, -9], -9)}, ValueError, "is NaN"),
        (pd.DataFrame({"y": [1, None]}), ValueError, "is NaN"),
        ({"y": [2**40]}, ValueError, "does not fit int32"),
        ({"y": [1e300]}, ValueError, "does not fit float32"),
        ({"y": ["a"]}, TypeError, r"data\['y'\].* must hold numbers"),
    ],
)
def test_bad_data_is_named(data, error, words):
    with pytest.raises(error, match=words):
        mc.Target(normal, MU, data)


@pytest.mark.parametrize(
    ("function", "params", "error", "words"),
    [
        (lambda p: -(p["x"] ** 2), {"x": mc.real(3)}, ValueError, r"scalar.*shape \(3,\)"),
        (lambda p: None, MU, TypeError, "real number"),
        (lambda p: p["mu"] > 0, MU, TypeError, "real number"),
        (lambda p, data: 0.0, MU, TypeError, r"log_density\(position\)"),
        (lambda p: p["sigma"], MU, KeyError, r"parameters \{mu: \(\)\}"),
        (lambda p: 0.0, {"mu": 0.0}, TypeError, "mu is 0.0"),
        (lambda p: 0.0, {"mu": mc.real}, TypeError, "Call it"),
        (lambda p: 0.0, {}, ValueError, "at least one parameter"),
        (3, MU, TypeError, "must be a function"),
    ],
)
def test_bad_models_are_explained(function, params, error, words):
    with pytest.raises(error, match=words):
        mc.Target(function, params)


def test_a_column_of_observations_against_a_row_of_means_is_refused():
    def log_likelihood(p, data):
        return norm.logpdf(data["y"], p["mu"] * data["x"])

    data = {"x": np.arange(5), "y": np.ones((5, 1))}
    with pytest.raises(ValueError, match=r"shape \(5, 5\).*y: \(5, 1\)"):
        mc.Target.bayes(lambda p, data: 0.0, log_likelihood, MU, data)
    square = mc.Target.bayes(
        lambda p, data: 0.0, log_likelihood, MU, data | {"y": np.zeros((5, 5))}
    )
    assert square.log_density({"mu": 0}) == pytest.approx(25 * stats.norm.logpdf(0))


@pytest.mark.parametrize("shape", [(), (3,)])
@pytest.mark.parametrize("held", [np.float32, np.float64, np.int64])
def test_each_target_keeps_a_closed_over_array_as_it_was(shape, held):
    shift = np.zeros(shape, held)

    def log_density(x):
        return (x + shift).mean()

    first = mc.Target(log_density, mc.real())
    first.evaluate(jnp.zeros(1))
    shift += 1
    second = mc.Target(log_density, mc.real())
    shift += 1
    assert [first.log_density(0.0), second.log_density(0.0)] == [0, 1]
