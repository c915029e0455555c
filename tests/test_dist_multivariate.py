import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, assert_average
from numpy.testing import assert_allclose
from scipy import stats

from jaxmc import dist

TOLERANCE = {np.float32: 1e-4, np.float64: 1e-9}


def matrix(size, seed=0):
    """A covariance matrix whose variances differ by orders of magnitude."""
    rng = np.random.default_rng(seed)
    root = np.exp(rng.normal(size=(size, 1))) * rng.normal(size=(size, 2 * size + 2))
    return root @ root.T


def pairs(size, df=14.5):
    loc, scale = np.linspace(1, 4, size), matrix(size)
    return {
        "normal": (dist.MultivariateNormal(loc, scale), stats.multivariate_normal(loc, scale)),
        "t": (dist.MultivariateT(df, loc, scale), stats.multivariate_t(loc, scale, df)),
        "wishart": (dist.Wishart(df, scale), stats.wishart(df, scale)),
        "inverse wishart": (dist.InverseWishart(df + 4, scale), stats.invwishart(df + 4, scale)),
        "dirichlet": (dist.Dirichlet(loc * df / 40), stats.dirichlet(loc * df / 40)),
    }


NAMES = list(pairs(2))


@pytest.mark.parametrize("size", [3, 6])
@pytest.mark.parametrize("name", NAMES)
def test_densities_and_draws_agree_with_scipy(name, size, dtype):
    for df in (14.5, 1e4):
        ours, twin = pairs(size, df)[name]
        x = twin.rvs(20, random_state=0)
        expected = [twin.logpdf(value) for value in x]
        assert_allclose(ours.log_prob(x), expected, atol=TOLERANCE[dtype] * df**0.5)

        if name in ("normal", "t"):
            mean, variance = ours.loc, np.diag(matrix(size)) * (df / (df - 2) if name == "t" else 1)
        else:
            mean, variance = twin.mean(), twin.var()
        assert_allclose(ours.mean(), mean, TOLERANCE[dtype])
        assert_allclose(ours.sd(), variance**0.5, TOLERANCE[dtype])
        draws = np.asarray(ours.sample(KEY, 20_000), float)
        z = (draws - mean) / variance**0.5
        assert_average(z, 0)
        assert_average(z**2, 1)
        if name != "t":  # The entropy depends on the whole joint distribution.
            entropy = -np.mean([twin.logpdf(value) for value in twin.rvs(1000, random_state=1)])
            heights = np.asarray(ours.log_prob(draws[:20]))
            assert abs(heights.mean() + entropy) < 5 * heights.std() / 20**0.5


def test_the_t_shares_one_stretch_among_its_entries():
    x = np.asarray(dist.MultivariateT(3, np.zeros(4), matrix(4)).sample(KEY, 50_000), float)
    radii = np.einsum("ni,ij,nj->n", x, np.linalg.inv(matrix(4)), x) / 4
    assert stats.kstest(radii, stats.f(4, 3).cdf).pvalue > 1e-6


@pytest.mark.parametrize("family", [dist.Wishart, dist.InverseWishart])
def test_nearly_singular_draws_stay_positive_definite(family):
    d = family(2.5, matrix(3))
    assert np.isfinite(d.log_prob(d.sample(KEY, 20_000))).all()


@pytest.mark.quick
def test_large_concentrations():
    d = dist.Dirichlet([1e7, 1e7, 2e7])
    x = [0.25, 0.25, 0.5]
    assert_allclose(d.log_prob(x), stats.dirichlet.logpdf(x, d.concentration), 1e-6)
    assert_allclose(dist.Dirichlet([1e9, 2]).sd(), [2**0.5 / 1e9] * 2, 1e-5)


def test_values_outside_the_support():
    for family in (dist.Wishart, dist.InverseWishart):
        outside = [[[1, 2], [2, 1]], [[1, 0.5], [0, 1]], [[-1, 0], [0, 1]]]
        assert (family(5, np.eye(2)).log_prob(outside) == -np.inf).all()
    assert (dist.Dirichlet([2, 3]).log_prob([[0.5, 0.6], [-0.5, 1.5], [0, 1]]) == -np.inf).all()
    assert dist.MultivariateNormal([0, 0], np.eye(2)).log_prob([np.inf, 0]) == -np.inf
    assert dist.NormalInverseGamma(0, 1, 2, 3).log_prob({"mu": 0, "sigma2": -1}) == -np.inf


@pytest.mark.parametrize(
    "make",
    [
        lambda a, scale: dist.MultivariateNormal(a[..., None] * np.ones(2), scale),
        lambda a, scale: dist.MultivariateT(a, np.ones(2), scale),
        lambda a, scale: dist.InverseWishart(a, scale),
        lambda a, scale: dist.MultivariateNormalInverseGamma(np.ones(2), scale, a, 2),
    ],
)
def test_batches_broadcast_and_survive_vmap(make):
    a, scales = np.array([7.0, 8, 9]), np.stack([matrix(2, seed) for seed in range(4)])
    whole = make(a, scales[:, None])
    assert whole.batch_shape == (4, 3)
    x = whole.sample(KEY, 5)
    assert all(leaf.shape[:3] == (5, 4, 3) for leaf in jax.tree.leaves(x))
    one = make(a[2], scales[1]).log_prob(jax.tree.map(lambda leaf: leaf[:, 1, 2], x))
    assert_allclose(whole.log_prob(x)[:, 1, 2], one, 1e-5)
    mapped = jax.vmap(lambda scale: make(a, scale))(scales)
    assert_allclose(mapped.log_prob(x), whole.log_prob(x), 1e-4)
    jax.tree.map(lambda u, v: assert_allclose(u, v, 1e-5), mapped.sd(), whole.sd())


@pytest.mark.parametrize("name", ["normal", "t", "wishart", "inverse wishart"])
def test_gradients_in_the_matrix(name, x64):
    def density(t):
        scale = matrix(3) + t * matrix(3, 1)
        d = type(ours)(*[getattr(ours, p) for p in list(ours._parameters)[:-1]], scale)
        return d.log_prob(x) + jnp.sum(d.sample(KEY))

    ours, twin = pairs(3)[name]
    x = twin.rvs(random_state=0)
    assert_allclose(jax.jit(jax.grad(density))(0.0), (density(1e-6) - density(-1e-6)) / 2e-6, 1e-6)


@pytest.mark.quick
def test_normal_inverse_gamma():
    d, twin = dist.NormalInverseGamma(3, 0.5, 6, 10), stats.invgamma(6, scale=10)
    x = jax.tree.map(lambda x: np.asarray(x, float), d.sample(KEY, 50_000))
    expected = twin.logpdf(x["sigma2"]) + stats.norm.logpdf(x["mu"], 3, (2 * x["sigma2"]) ** 0.5)
    assert_allclose(d.log_prob(x), expected, 1e-5)
    assert_allclose(
        d.sigma2.log_prob(x["sigma2"]) + d.mu_given(x["sigma2"]).log_prob(x["mu"]), expected, 1e-5
    )
    for uniform in (d.mu.cdf(x["mu"]), twin.cdf(x["sigma2"]), d.mu_given(x["sigma2"]).cdf(x["mu"])):
        assert stats.kstest(uniform, "uniform").pvalue > 1e-6
    assert_allclose([d.mean()["mu"], d.mean()["sigma2"], d.sd()["mu"]], [3, 2, 2], 1e-6)


def test_multivariate_normal_inverse_gamma():
    d = dist.MultivariateNormalInverseGamma([1, 2, 3], matrix(3), 6, 10)
    x = jax.tree.map(lambda x: np.asarray(x, float), d.sample(KEY, 50_000))
    beta, sigma2 = x["beta"][0], x["sigma2"][0]
    given = stats.multivariate_normal.logpdf(beta, [1, 2, 3], sigma2 * matrix(3))
    assert_allclose(d.beta_given(sigma2).log_prob(beta), given, 1e-5)
    assert_allclose(d.log_prob(x)[0], given + stats.invgamma.logpdf(sigma2, 6, scale=10), 1e-5)
    centred = x["beta"] - [1, 2, 3]
    assert_average(centred[:, :, None] * centred[:, None], 2 * matrix(3))
    assert_allclose(d.sd()["beta"], np.diag(2 * matrix(3)) ** 0.5, 1e-5)
