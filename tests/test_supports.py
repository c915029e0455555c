import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmc as mc

pytestmark = pytest.mark.quick

# Each support, and the entries of a value that its density is over.
CASES = {
    "real": (lambda: mc.real((2, 2)), np.ravel),
    "positive": (lambda: mc.positive(3), np.ravel),
    "interval": (lambda: mc.interval([-1, 0], 3), np.ravel),
    "above": (lambda: mc.interval(2, math.inf, 2), np.ravel),
    "below": (lambda: mc.interval(-math.inf, -2), np.ravel),
    "unbounded": (lambda: mc.interval(-math.inf, math.inf, 2), np.ravel),
    "simplex": (lambda: mc.simplex(5), lambda x: x[:-1]),
    "ordered": (lambda: mc.ordered(4), np.ravel),
    "covariance": (lambda: mc.covariance(3), lambda x: x[np.tril_indices(3)]),
    "covariance of one": (lambda: mc.covariance(1), np.ravel),
    "correlation": (lambda: mc.correlation(4), lambda x: x[np.tril_indices(4, -1)]),
}


@pytest.mark.parametrize("name", CASES)
def test_maps_onto_the_support_and_back_with_the_right_jacobian(name):
    build, entries = CASES[name]
    with jax.enable_x64(True):
        support = build()

        @jax.jit
        def examine(free):
            value, log_jacobian = support.constrain(free)
            jacobian = jax.jacfwd(lambda x: support.constrain(x)[0])(free)
            return value, log_jacobian, jacobian, support.unconstrain(value)

        points = np.random.default_rng(0).uniform(-2, 2, (20, support.size))
        for free in [np.zeros(support.size), *points]:
            value, log_jacobian, jacobian, back = map(np.asarray, examine(free))
            columns = [entries(jacobian[..., i]) for i in range(support.size)]
            assert value.shape == support.shape
            assert support.contains(value)
            np.testing.assert_allclose(back, free, atol=1e-8)
            np.testing.assert_allclose(log_jacobian, np.linalg.slogdet(columns)[1], atol=1e-8)


def test_an_interval_is_precise_near_either_bound():
    near_high, _ = mc.interval(-1, 0).constrain(jnp.array([30.0]))
    near_low, _ = mc.interval(0, 1).constrain(jnp.array([-30.0]))
    np.testing.assert_allclose([-near_high, near_low], math.exp(-30), rtol=1e-5)


@pytest.mark.parametrize(
    ("support", "value"),
    [
        (mc.positive(), 0),
        (mc.interval(0, 1), 1),
        (mc.simplex(2), [0.5, 0.6]),
        (mc.ordered(2), [1, 1]),
        (mc.covariance(2), [[1, 2], [2, 1]]),
        (mc.covariance(2), [[1, 0.5], [0, 1]]),
        (mc.correlation(2), [[2, 0], [0, 1]]),
    ],
)
def test_values_outside_are_recognized(support, value):
    assert not support.contains(np.array(value, float))


@pytest.mark.parametrize(
    ("build", "error", "words"),
    [
        (lambda: mc.real(-1), ValueError, "shape"),
        (lambda: mc.real(2.5), TypeError, "shape"),
        (lambda: mc.simplex(0), ValueError, "at least 1"),
        (lambda: mc.interval(1, 1), ValueError, "low < high"),
        (lambda: mc.interval(0, math.nan), ValueError, "low < high"),
        (lambda: mc.interval(None, 1), TypeError, "math.inf"),
        (lambda: mc.interval([0, 0], 1, 3), ValueError, "do not fit"),
        (lambda: mc.interval(0, [1, math.inf]), ValueError, "mixes"),
    ],
)
def test_bad_declarations_are_refused(build, error, words):
    with pytest.raises(error, match=words):
        build()
