"""Densities, probabilities, quantiles and moments of scalar distributions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from families import CONTINUOUS, COUNTS, ORDINARY, TWINS, name, random_parameters, rounded
from numpy.testing import assert_allclose, assert_array_equal
from scipy import integrate, special, stats

from jaxmc import dist

COUNT = 400
# Float32 holds a shape of 1e5 to 2e-5 sds. In float64, SciPy's own formulas lose about 1e-9.
TOLERANCE = {np.float32: 3e-4, np.float64: 2e-8}


def log_prob(twin, x):
    return twin.logpmf(x) if hasattr(twin.dist, "pmf") else twin.logpdf(x)


@pytest.mark.parametrize("family", TWINS, ids=name)
def test_agrees_with_scipy(family, dtype):
    rng, tolerance = np.random.default_rng(0), TOLERANCE[dtype]
    parameters = random_parameters(family, rng, COUNT)
    ours, twin = family(*parameters), TWINS[family](*parameters)
    q = special.expit(rng.logistic(size=COUNT) * rng.choice([1, 2], COUNT)).clip(1e-6, 1 - 1e-6)
    exact = twin.ppf(q)
    held = (exact == 0) & (family in COUNTS) | ((abs(exact) > 1e-30) & (abs(exact) < 1e30))
    x = rounded(np.where(held, exact, 0.5))
    held &= np.isfinite(log_prob(twin, x))
    assert held.mean() > 0.9

    assert ours.log_prob(x).dtype == ours.cdf(x).dtype == ours.quantile(q).dtype == dtype
    assert_allclose(ours.log_prob(x)[held], log_prob(twin, x)[held], tolerance, tolerance)
    floor = 1e-13 if family is dist.TruncatedNormal else 0  # SciPy subtracts two cdfs.
    assert_allclose(ours.cdf(x)[held], twin.cdf(x)[held], tolerance, floor)

    # A quantile is right if it lies between those of slightly smaller and larger tails.
    slack = tolerance * np.minimum(q, 1 - q)
    low, high = twin.ppf(q - slack), twin.ppf(q + slack)
    origin = parameters[list(family._parameters).index("loc")] if hasattr(ours, "loc") else 0
    if family is dist.Uniform:
        origin = abs(parameters[0]) + abs(parameters[1])
    spacing = 8 * np.finfo(dtype).eps * (abs(exact) + abs(origin))
    found = np.asarray(ours.quantile(q))
    assert ((found >= low - spacing) & (found <= high + spacing))[held].all()


@pytest.mark.parametrize("family", [f for f in TWINS if f is not dist.TruncatedNormal], ids=name)
def test_moments_agree_with_scipy(family, dtype):
    parameters = random_parameters(family, np.random.default_rng(1), COUNT)
    ours, twin = family(*parameters), TWINS[family](*parameters)
    defined = parameters[0] > 1 if family is dist.StudentT else np.full(COUNT, True)
    assert_allclose(ours.mean()[defined], twin.mean()[defined], TOLERANCE[dtype] / 10)
    assert_allclose(ours.sd()[defined], twin.std()[defined], TOLERANCE[dtype] / 10)
    assert np.isnan(ours.mean()[~defined]).all()


def test_truncated_moments_agree_with_quadrature(dtype):
    """SciPy's own cancel in the far and narrow cases."""
    bounds = [(-1, 2), (0, np.inf), (5.5, np.inf), (20, 21), (-np.inf, -300), (3, 3.001), (-40, 50)]
    low, high = rounded(bounds).T
    ours = dist.TruncatedNormal(0, 1, low, high)
    for i, peak in enumerate(np.clip(0, low, high)):
        reach = 50 / max(abs(peak), 4)
        span = max(low[i] - peak, -reach), min(high[i] - peak, reach)
        area, first, second = (
            integrate.quad(
                lambda s, k=k, c=peak: s**k * np.exp(-s * (c + s / 2)),
                *span,
                epsabs=1e-14 * reach ** (k + 1),
                epsrel=1e-12,
            )[0]
            for k in range(3)
        )
        sd, eps = np.sqrt(second / area - (first / area) ** 2), np.finfo(dtype).eps
        assert_allclose(ours.mean()[i], peak + first / area, 2 * eps, 500 * eps * sd)
        assert_allclose(ours.sd()[i], sd, 500 * eps)


@pytest.mark.quick
def test_far_truncation():
    assert_allclose(
        dist.TruncatedNormal(0, 1, [5.5, 20], [np.inf, 21]).mean(), [5.6714, 20.0498], 1e-5
    )
    # So far out, it is an exponential distribution with rate 1e4.
    far = dist.TruncatedNormal(-1e4, 1, low=0)
    assert_allclose([far.mean(), far.sd(), far.quantile(0.5)], [1e-4, 1e-4, np.log(2) / 1e4], 1e-5)
    assert_allclose(far.log_prob(2e-4), np.log(1e4) - 2, 1e-5)


@pytest.mark.quick
@pytest.mark.parametrize("size", [1e7, 1e12, 1e20])
def test_huge_parameters_reach_their_normal_limits(size):
    size = float(rounded(size))
    height = -np.log(2 * np.pi * size) / 2
    assert_allclose(dist.Poisson(size).log_prob(size), height, 1e-6)
    assert_allclose(dist.Gamma(size, 1).log_prob(size), height, 1e-6)
    assert_allclose(dist.Binomial(4 * size, 0.5).log_prob(2 * size), height, 1e-6)
    assert_allclose(dist.Beta(size, size).log_prob(0.5), np.log(4 * size / np.pi) / 2, 1e-6)
    assert_allclose(dist.Beta(size, size).cdf(0.5), 0.5, 1e-5)
    assert_allclose(dist.Gamma(size, 1).cdf(size), 0.5 + np.exp(height) / 3, 1e-5)
    assert_allclose(dist.StudentT(size, 0, 1).log_prob(2), stats.norm.logpdf(2), 1e-5)
    assert_allclose(dist.StudentT(size, 0, 1).cdf(-2), stats.norm.cdf(-2), 3e-5)
    nearly_poisson = dist.NegativeBinomial(size, mean=3)
    assert_allclose(nearly_poisson.log_prob([0, 5]), stats.poisson.logpmf([0, 5], 3), 1e-5)


def test_counts_near_a_large_n_are_exact():
    n, p = 10**8 + 1, 1 - 2**-23
    assert_allclose(dist.Binomial(n, p).log_prob(n - 9), stats.binom.logpmf(9, n, 1 - p), 1e-5)
    assert_allclose(dist.BetaBinomial(n, 1, 1).cdf([n // 4, n // 2]), [0.25, 0.5], 1e-4)


@pytest.mark.parametrize("family", TWINS, ids=name)
def test_edges_and_values_outside_the_support(family):
    ours, twin = family(*ORDINARY[family]), TWINS[family](*ORDINARY[family])
    x = np.array([-1e3, -1, 0, 0.5, 1, 2.5, 4, 12, 13])
    assert_allclose(ours.log_prob(x), log_prob(twin, x), 1e-5)
    assert_allclose(ours.cdf(x), twin.cdf(x), 1e-4)
    far = np.resize([-np.inf, np.inf, np.nan], len(x))
    assert_array_equal(ours.log_prob(far)[:3], [-np.inf, -np.inf, np.nan])
    assert_array_equal(ours.cdf(far)[:3], [0, 1, np.nan])
    assert_array_equal(ours.interval(1), twin.support())
    assert_allclose(ours.interval(0.8), twin.interval(0.8), 1e-5)


def test_degenerate_counts():
    for certain, value in [
        (dist.Poisson(0), 0),
        (dist.Binomial(5, 0), 0),
        (dist.Binomial(5, 1), 5),
        (dist.Binomial(0, 0.3), 0),
        (dist.NegativeBinomial(2, 1), 0),
    ]:
        k = np.arange(7)
        assert_allclose(np.exp(certain.log_prob(k)), k == value, 1e-5)
        assert_array_equal(certain.cdf(k), k >= value)
        assert certain.quantile(0.3) == value
        assert (certain.sample(jax.random.key(0), 100) == value).all()
    assert_allclose(dist.Gamma([0.5, 1, 2], 3).log_prob(0), [np.inf, np.log(3), -np.inf], 1e-5)


@pytest.mark.parametrize("family", COUNTS, ids=name)
def test_the_quantile_of_a_counts_cdf_is_that_count(family):
    ours, k = family(*ORDINARY[family]), np.arange(12)
    assert_array_equal(ours.quantile(ours.cdf(k)), k)


@pytest.mark.parametrize("family", TWINS, ids=name)
def test_gradients_match_differences_of_scipy(family, x64):
    fixed = ORDINARY[family][: family in (dist.Binomial, dist.BetaBinomial)]
    free = np.array(ORDINARY[family][len(fixed) :])
    twin = TWINS[family]
    points = twin(*fixed, *free).ppf([0.1, 0.5, 0.95])
    continuous = family in CONTINUOUS

    def ours(theta):
        d, x = family(*fixed, *theta[1:]), points + continuous * theta[0]
        moved = d.quantile(jnp.array([0.1, 0.5, 0.95]) + theta[0]) if continuous else 0 * x
        return jnp.stack([d.log_prob(x), d.cdf(x), moved, d.mean() + d.sd() + 0 * x])

    def theirs(theta):
        d, x = twin(*fixed, *theta[1:]), points + continuous * theta[0]
        moved = d.ppf(np.array([0.1, 0.5, 0.95]) + theta[0]) * continuous
        return np.stack([log_prob(d, x), d.cdf(x), moved, d.mean() + d.std() + 0 * x])

    theta = np.array([0, *free])
    steps = 1e-5 * np.eye(len(theta))
    differences = np.stack([(theirs(theta + h) - theirs(theta - h)) / 2e-5 for h in steps], -1)
    assert_allclose(jax.jit(jax.jacrev(ours))(theta), differences, 1e-5, 1e-7)


def test_gradients_are_finite_at_edges_and_infinite_bounds():
    def half_normal(loc, scale):
        d = dist.TruncatedNormal(loc, scale, low=0)
        return jnp.stack([d.mean(), d.log_prob(1.0), d.cdf(1.0)])

    by_loc, by_scale = jax.jit(jax.jacrev(half_normal, (0, 1)))(0.0, 1.0)
    root = np.sqrt(2 / np.pi)
    assert_allclose(by_loc[:2], [1 - 2 / np.pi, 1 - root], 1e-4)
    assert_allclose(by_scale, [root, 0, -2 * stats.norm.pdf(1)], 1e-4, 1e-5)
    assert jax.grad(lambda rate: dist.Poisson(rate).log_prob(0))(0.0) == -1
    assert_allclose(jax.grad(lambda p: dist.Binomial(5, p).log_prob(5))(1.0), 5, 1e-5)
    assert jax.grad(dist.Gamma(2, 1).log_prob)(-1.0) == 0


def test_categorical():
    p = np.array([[0.2, 0, 0.5, 0.3], [0.25, 0.25, 0.25, 0.25]])
    k = np.array([-1, 0, 1, 1.5, 2, 3, 4])[:, None]
    with np.errstate(divide="ignore"):
        for ours in (dist.Categorical(p), dist.Categorical(logits=np.log(p) - 1e3)):
            for i, twin in enumerate(stats.rv_discrete(values=(range(4), row)) for row in p):
                assert_allclose(ours.log_prob(k)[:, i], twin.logpmf(k[:, 0]), 1e-4)
                assert_allclose(ours.cdf(k)[:, i], twin.cdf(k[:, 0]), 1e-4)
                assert_allclose([ours.mean()[i], ours.sd()[i]], [twin.mean(), twin.std()], 1e-4)
    assert_array_equal(dist.Categorical(p[0]).quantile([0.1, 0.2, 0.21, 0.7, 0.9]), [0, 0, 2, 2, 3])
    assert dist.Categorical(logits=[0, -500]).log_prob(1) == -500
