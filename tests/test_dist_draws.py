"""Draws follow their distribution, alone or under `vmap`, and so do their derivatives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from families import CONTINUOUS, COUNTS, ORDINARY, TWINS, name, random_parameters
from helpers import KEY, STANDARD_ERRORS, assert_average
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxmc as mc
from jaxmc import dist
from jaxmc.dist import variates

LEVELS = np.array([0.002, 0.02, 0.1, 0.3, 0.5, 0.7, 0.9, 0.98, 0.998])


def assert_shares(happened, expected, count):
    """Counts of events are within the binomial's one-in-ten-million range."""
    low, high = stats.binom.interval(1 - 1e-7, count, expected)
    assert ((happened >= low) & (happened <= high)).all(), (happened / count, expected)


@pytest.mark.parametrize("family", TWINS, ids=name)
def test_draws_follow_scipys_cdf(family, dtype):
    parameters = random_parameters(family, np.random.default_rng(2), 24, 0.3, 1e6)
    ours, twin = family(*parameters), TWINS[family](*parameters)
    x = ours.sample(KEY, 50_000)
    assert x.shape == (50_000, 24)
    assert x.dtype.kind == ("i" if family in COUNTS else "f")
    assert np.isfinite(ours.log_prob(x[:2000])).all()
    x = np.asarray(x, float)
    for points in twin.ppf(LEVELS[:, None]):
        if family not in COUNTS:  # Draws at or below a float are those below the next midpoint.
            points = points.astype(dtype)
            points = points.astype(float) + abs(np.spacing(points)) / 2
        inner = points < 1 - 1e-7 if family is dist.Beta else slice(None)
        assert_shares((x <= points).sum(0)[inner], twin.cdf(points)[inner], len(x))


@pytest.mark.quick
@pytest.mark.parametrize("shape", [0.05, 1, 1.5, 30])
def test_a_million_gamma_draws(shape):
    x = np.asarray(dist.Gamma(shape, 1).sample(KEY, 1_000_000), float)
    u = stats.gamma.cdf(x, shape)
    assert_shares((u[:, None] <= LEVELS[2:]).sum(0), LEVELS[2:], len(x))
    # Neighbours, and entries that share a lane, are independent.
    for lag in (1, 2, 31_250):
        assert_average((u[lag:] - 0.5) * (u[:-lag] - 0.5), 0)


@pytest.mark.quick
def test_large_counts_have_the_right_variance_and_every_last_digit():
    for d in (dist.Poisson(1e8), dist.Binomial(2 * 10**9, 0.75)):
        x = np.asarray(d.sample(KEY, 200_000))
        z = (x - float(d.mean())) / float(d.sd())
        assert_average(np.stack([z, z**2], 1), [0, 1])
        assert_shares(np.bincount(x % 16), 1 / 16, len(x))


@pytest.mark.parametrize("mean", [10, 10.9, 14.5, 37, 400])
@pytest.mark.parametrize("p", [0, 0.1, 0.5])
def test_the_count_envelope_gives_every_mass_exactly(mean, p, x64):
    """Integrates the acceptance region, which shows errors far too small to see in draws."""
    trials = [np.ceil(mean / p)] if p else []
    mean = trials[0] * p if p else mean
    twin = stats.binom(trials[0], p) if p else stats.poisson(mean)
    u = (np.arange(200_000) + 0.5) / 200_000
    propose = jax.jit(variates._propose_offset)
    low, high = np.zeros_like(u), np.full_like(u, 2.0)
    for _ in range(20):
        middle = (low + high) / 2
        accepted = np.isfinite(propose(u, middle, float(mean), float(p), *trials))
        low, high = np.where(accepted, middle, low), np.where(accepted, high, middle)
    assert low.max() <= 1
    k = np.floor(mean) + np.asarray(propose(u, low, float(mean), float(p), *trials))[low > 0]
    masses = np.bincount(k.astype(int), low[low > 0]) / low.sum()
    assert_allclose(masses, twin.pmf(np.arange(len(masses))), atol=2e-5)


@pytest.mark.quick
def test_far_truncated_draws():
    x = dist.TruncatedNormal(0, 1, [5.5, 20, -np.inf], [np.inf, 21, -20]).sample(KEY, 100_000)
    assert_average(x, [5.67141, 20.04975, -20.04975])


@pytest.mark.quick
def test_tiny_shapes_give_draws_of_finite_density():
    for d in (
        dist.Dirichlet([0.01, 0.01, 0.01]),
        dist.Beta(0.001, 0.002),
        dist.Gamma(0.001, 0.001),
        dist.InverseGamma(0.001, 0.001),
        dist.StudentT(0.01, 0, 1),
    ):
        x = d.sample(KEY, 20_000)
        assert np.isfinite(d.log_prob(x)).all(), d
        if isinstance(d, dist.Beta | dist.Dirichlet):
            assert_average(x, 1 / 3)
        else:
            assert_shares((x <= 1e-20).sum(), float(d.cdf(1e-20)), len(x))


@pytest.mark.parametrize("family", [dist.Beta, dist.Binomial, dist.TruncatedNormal], ids=name)
def test_vmap_changes_no_draw(family):
    parameters = np.reshape(random_parameters(family, np.random.default_rng(3), 200), (-1, 50, 4))
    keys = jax.random.split(KEY, 50)

    def draw(key, parameters):
        return family(*parameters).sample(key, 3)

    together = jax.vmap(draw, (0, 1))(keys, parameters)
    apart = jax.lax.map(lambda pair: draw(*pair), (keys, parameters.swapaxes(0, 1)))
    assert_allclose(together, apart, 2e-5, 1e-30)
    shared_key = jax.vmap(jax.vmap(draw, (0, None)), (None, 1))(keys[:2], parameters)
    assert_allclose(shared_key[0, 0], apart[0], 2e-5, 1e-30)


def test_neighbouring_seeds_give_independent_draws():
    keys = jax.vmap(jax.random.key)(jnp.arange(100_000))
    x = np.asarray(jax.vmap(lambda key: dist.Gamma(0.7, 1).sample(key, 2))(keys)) - 0.7
    assert_average(x, 0)
    assert_average(x[1:, :, None] * x[:-1, None, :], 0)
    assert_average(x[:, 0] * x[:, 1], 0)


@pytest.mark.parametrize("size", [1, 4, 300])
def test_categorical_draws(size):
    weights = np.random.default_rng(4).exponential(size=(2, size)) * (np.arange(size) % 3 != 1)
    p = weights / weights.sum(1, keepdims=True)
    x = np.asarray(dist.Categorical(p).sample(KEY, 100_000))
    for i in range(2):
        assert_shares(np.bincount(x[:, i], minlength=size), p[i], len(x))


@pytest.mark.parametrize(
    ("family", "parameters"),
    [(f, ORDINARY[f]) for f in CONTINUOUS]
    + [
        (dist.Gamma, (0.3, 2.0)),
        (dist.Gamma, (1e6, 1.0)),
        (dist.TruncatedNormal, (0.0, 1.0, 9.0, np.inf)),
    ],
    ids=name,
)
def test_derivatives_of_draws_average_to_that_of_the_mean(family, parameters):
    theta = np.array(parameters)
    slopes = jax.jit(jax.jacfwd(lambda theta: family(*theta).sample(KEY, 50_000)))(theta)
    twin, steps = TWINS[family], 1e-4 * np.eye(len(theta))
    assert_average(
        slopes, [(twin(*theta + h).mean() - twin(*theta - h).mean()) / 2e-4 for h in steps]
    )


def test_reverse_derivatives_pass_through_scans_of_vmapped_draws():
    def total(shape):
        def step(total, keys):
            return total + jax.vmap(dist.Gamma(shape, 2).sample)(keys).mean(), None

        return jax.lax.scan(step, 0.0, jax.random.split(KEY, (4, 5000)))[0] / 4

    assert_allclose(jax.grad(total)(3.0), 0.5, atol=STANDARD_ERRORS * 0.15 / 20_000**0.5)


def test_counts_too_large_for_integers_are_refused():
    for d in (dist.Poisson(1e10), dist.Binomial(1e10, 0.9), dist.NegativeBinomial(5, 1e-10)):
        with pytest.raises(mc.InferenceError, match="do not fit int32"):
            d.sample(KEY, 10)
    assert_average(dist.Binomial(1e12, 2e-12).sample(KEY, 10_000), 2)
    assert_array_equal(jax.jit(lambda rate: dist.Poisson(rate).sample(KEY, 2))(1e10), -1)
    with jax.enable_x64(True):
        assert_average((dist.Poisson(1e12).sample(KEY, 10_000) - 10**12) / 1e6, 0)


@pytest.mark.quick
@pytest.mark.parametrize("chains", [3, 40, 1024])
def test_normals_are_independent_and_the_same_in_any_batch(chains):
    keys, draw = jax.random.split(KEY, chains), lambda key: dist.Normal(0, 1).sample(key, 301)
    x = np.asarray(jax.vmap(draw)(keys))
    assert_allclose(x[-1], draw(keys[-1]), atol=1e-5)
    # These two halves come from the same blocks of the generator.
    first, second = x[:, :150].ravel(), x[:, 151:].ravel()
    assert_average(
        np.stack([first, second**2, first * second, (first * second) ** 2], 1), [0, 1, 0, 1]
    )
