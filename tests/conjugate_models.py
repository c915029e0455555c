"""Small models for each conjugate update, with SciPy's densities on a quadrature rule."""

import numpy as np
from scipy import stats

from jaxmc import conjugate, dist

RNG = np.random.default_rng(0)
X = np.stack([np.ones(6), RNG.normal(size=6)], 1)
LINE = X @ [1, 2] + RNG.normal(size=6)
ROWS = RNG.normal(size=(6, 2)) @ [[1, 0.5], [0, 1]]
SD = RNG.uniform(1, 2, 6)
COV = np.array([[2, 0.5], [0.5, 1]])
COUNTS, TRIALS = np.array([3, 0, 7, 2, 5, 1]), np.array([9, 4, 7, 8, 12, 3])
TABLE = np.stack([COUNTS, TRIALS - COUNTS, COUNTS[::-1]], 1)


def line(low, high, count=120):
    nodes, weights = np.polynomial.legendre.leggauss(count)
    return low + (high - low) * (nodes + 1) / 2, weights * (high - low) / 2


def positive(low, high, count=120):
    nodes, weights = line(np.log(low), np.log(high), count)
    return np.exp(nodes), weights * np.exp(nodes)


def product(*rules):
    nodes, weights = ([g.ravel() for g in np.meshgrid(*part)] for part in zip(*rules, strict=True))
    return nodes, np.prod(weights, 0)


# Each model gives a prior, an update on some of the six observations, quadrature points with
# their weights, and SciPy's log prior and log-likelihood of each observation at those points.


def beta_binomial():
    p, weights = line(0, 1)
    terms = stats.beta.logpdf(p, 2, 3), stats.binom.logpmf(COUNTS, TRIALS, p[:, None])

    def update(prior, i):
        return conjugate.beta_binomial(prior, COUNTS[i], TRIALS[i])

    return dist.Beta(2, 3), update, p, weights, *terms


def gamma_poisson():
    rate, weights = positive(0.01, 20)
    terms = stats.gamma.logpdf(rate, 2, scale=2), stats.poisson.logpmf(COUNTS, rate[:, None] * SD)

    def update(prior, i):
        return conjugate.gamma_poisson(prior, COUNTS[i], SD[i])

    return dist.Gamma(2, 0.5), update, rate, weights, *terms


def dirichlet_multinomial():
    (a, b), weights = product(line(0, 1, 60), line(0, 1, 60))
    p = np.stack([a, (1 - a) * b, (1 - a) * (1 - b)], 1)
    likelihood = np.stack([stats.multinomial.logpmf(row, row.sum(), p) for row in TABLE], 1)

    def update(prior, i):
        return conjugate.dirichlet_multinomial(prior, TABLE[i])

    prior = stats.dirichlet.logpdf(p.T, [1, 2, 3])
    return dist.Dirichlet([1, 2, 3]), update, p, weights * (1 - a), prior, likelihood


def normal_mean():
    mu, weights = line(-8, 10)
    terms = stats.norm.logpdf(mu, 1, 3), stats.norm.logpdf(LINE, mu[:, None], SD)

    def update(prior, i):
        return conjugate.normal_mean(prior, LINE[i], SD[i])

    return dist.Normal(1, 3), update, mu, weights, *terms


def normal_variance():
    v, weights = positive(0.05, 1e3)
    terms = stats.invgamma.logpdf(v, 3, scale=2), stats.norm.logpdf(LINE, 1, v[:, None] ** 0.5)

    def update(prior, i):
        return conjugate.normal_variance(prior, LINE[i], 1)

    return dist.InverseGamma(3, 2), update, v, weights, *terms


def normal():
    (z, v), weights = product(line(-4, 5), positive(0.05, 1e3))
    mu = 1 + z * v**0.5
    prior = stats.invgamma.logpdf(v, 3, scale=2) + stats.norm.logpdf(mu, 0.5, (v / 2) ** 0.5)
    likelihood = stats.norm.logpdf(LINE, mu[:, None], v[:, None] ** 0.5)

    def update(prior, i):
        return conjugate.normal(LINE[i], prior)

    points = {"mu": mu, "sigma2": v}
    return (
        dist.NormalInverseGamma(0.5, 2, 3, 2),
        update,
        points,
        weights * v**0.5,
        prior,
        likelihood,
    )


def regression():
    (a, b, v), weights = product(line(-4, 4, 50), line(-7, 7, 50), positive(0.05, 300, 50))
    beta = [0.5, 1.5] + np.stack([a, b], 1) * v[:, None] ** 0.5
    unit = stats.multivariate_normal.logpdf((beta - [0, 1]) / v[:, None] ** 0.5, cov=COV)
    prior = stats.invgamma.logpdf(v, 3, scale=2) + unit - np.log(v)
    likelihood = stats.norm.logpdf(LINE, beta @ X.T, v[:, None] ** 0.5)

    def update(prior, i):
        return conjugate.linear_regression(X[i], LINE[i], prior)

    ours = dist.MultivariateNormalInverseGamma([0, 1], COV, 3, 2)
    return ours, update, {"beta": beta, "sigma2": v}, weights * v, prior, likelihood


def with_normal_prior(update, likelihood):
    points, weights = product(line(-6, 7), line(-6, 8))
    points = np.stack(points, 1)
    prior = stats.multivariate_normal.logpdf(points, [0, 1], COV)
    return dist.MultivariateNormal([0, 1], COV), update, points, weights, prior, likelihood(points)


def regression_with_known_sd():
    return with_normal_prior(
        lambda prior, i: conjugate.linear_regression(X[i], LINE[i], prior, sd=SD[i]),
        lambda beta: stats.norm.logpdf(LINE, beta @ X.T, SD),
    )


def multivariate_mean():
    return with_normal_prior(
        lambda prior, i: conjugate.multivariate_normal_mean(prior, ROWS[i], COV[::-1, ::-1]),
        lambda mu: stats.multivariate_normal.logpdf(ROWS - mu[:, None], cov=COV[::-1, ::-1]),
    )


def multivariate_covariance():
    (a, b, z), weights = product(positive(0.02, 60, 40), positive(0.02, 60, 40), line(-3, 3, 40))
    c, (u, v) = np.tanh(z) * (a * b) ** 0.5, (ROWS - [0.5, 0]).T[..., None]
    det, points = a * b - c**2, np.array([[a, c], [c, b]])
    squares = (b * u**2 - 2 * c * u * v + a * v**2) / det
    likelihood = -(np.log(2 * np.pi) + np.log(det) / 2 + squares / 2).T
    trace = (b * COV[0, 0] - 2 * c * COV[0, 1] + a * COV[1, 1]) / det
    prior = (
        stats.invwishart.logpdf(np.eye(2), 6, COV) - 4.5 * np.log(det) - (trace - np.trace(COV)) / 2
    )

    def update(prior, i):
        return conjugate.multivariate_normal_covariance(prior, ROWS[i], [0.5, 0])

    weights = weights * det / (a * b) ** 0.5
    return (
        dist.InverseWishart(6, COV),
        update,
        points.transpose(2, 0, 1),
        weights,
        prior,
        likelihood,
    )


MODELS = [
    beta_binomial,
    gamma_poisson,
    dirichlet_multinomial,
    normal_mean,
    normal_variance,
    normal,
    regression,
    regression_with_known_sd,
    multivariate_mean,
    multivariate_covariance,
]
