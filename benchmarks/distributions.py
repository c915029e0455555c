"""`mc.dist` against `jax.random`, with each answer checked against SciPy."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import random
from measure import race
from scipy import stats

from jaxmc import dist

BATCH = 2**20
CHAINS = 4096
STEPS = 16
COV = np.array([[4.0, 1.0, 0.5], [1.0, 2.0, 0.3], [0.5, 0.3, 1.0]])


def inverse_gamma(key, shape, scale, size):
    return scale / random.gamma(key, shape, size)


def truncated_normal(key, loc, scale, low, high, size):
    return loc + scale * random.truncated_normal(
        key, (low - loc) / scale, (high - loc) / scale, size
    )


def families():
    """Ours, its parameters, the peer, and the distribution of the first entry of a draw."""
    for a in (0.3, 2.5, 100):
        yield (
            dist.Gamma,
            (a, 2),
            lambda k, a, b, s: random.gamma(k, a, s) / b,
            stats.gamma(a, 0, 0.5),
        )
    yield dist.InverseGamma, (15, 3), inverse_gamma, stats.invgamma(15, 0, 3)
    for a, b in ((0.5, 0.5), (438, 544)):
        yield dist.Beta, (a, b), random.beta, stats.beta(a, b)
    for alpha in ([0.5, 2, 7], np.linspace(1, 30, 50)):
        yield dist.Dirichlet, (alpha,), random.dirichlet, stats.beta(alpha[0], sum(alpha[1:]))
    yield dist.Normal, (1, 2), lambda k, m, s, n: m + s * random.normal(k, n), stats.norm(1, 2)
    yield (
        dist.Uniform,
        (1, 2),
        lambda k, a, b, n: random.uniform(k, n, float, a, b),
        stats.uniform(1),
    )
    yield dist.StudentT, (4, 0, 1), lambda k, df, m, s, n: m + s * random.t(k, df, n), stats.t(4)
    for low, high in ((-1, 2), (20, 21)):
        yield dist.TruncatedNormal, (0, 1, low, high), truncated_normal, stats.truncnorm(low, high)
    for rate in (3, 40, 1e8):
        yield dist.Poisson, (rate,), random.poisson, stats.poisson(rate)
    for n, p in ((10, 0.3), (1000, 0.6)):
        yield dist.Binomial, (n, p), random.binomial, stats.binom(n, p)
    for k in (4, 100):
        p = stats.binom(k - 1, 0.4).pmf(range(k))
        peer = lambda key, p, n: random.categorical(key, jnp.log(p), shape=n)  # noqa: E731
        yield dist.Categorical, (p,), peer, stats.binom(k - 1, 0.4)
    yield dist.MultivariateNormal, (np.zeros(3), COV), random.multivariate_normal, stats.norm(0, 2)


def programs(draw, parameters):
    """Each way to call `draw(key, *parameters, shape)`, with the number of draws it makes."""
    plain = [np.asarray(x) if np.ndim(x) else float(x) for x in parameters]
    parameters = [jnp.asarray(x, float) for x in parameters]
    batch = BATCH // len(np.atleast_1d(parameters[0]))
    key = random.key(0)
    whole = jax.jit(lambda key, *xs: draw(key, *xs, (batch,)))
    yield "one large batch", partial(whole, key, *parameters), batch

    # As in a Gibbs sampler: every chain has its own key and parameters, at every step.
    one = jax.vmap(lambda key, *xs: draw(key, *xs, ()))
    chains = jax.jit(lambda keys, *xs: jax.lax.map(lambda step: one(*step), (keys, *xs)))
    tiled = [jnp.broadcast_to(x, (STEPS, CHAINS, *x.shape)) for x in parameters]
    keys = random.split(key, (STEPS, CHAINS))
    yield "one draw a chain", partial(chains, keys, *tiled), STEPS * CHAINS
    yield "100 draws outside jit", partial(draw, key, *plain, (100,)), 100


def is_right(draws, _, count, reference):
    """A Kolmogorov bound, passed by chance one time in a million."""
    x = np.sort(np.asarray(draws, float).reshape(count, -1)[:, 0])
    points = reference.ppf(np.linspace(0.01, 0.99, 99))
    shares = np.searchsorted(x, points, side="right") / count
    return abs(shares - reference.cdf(points)).max() < 2.7 / math.sqrt(count)


def label(family, parameters):
    shown = [f"{x:g}" if np.ndim(x) == 0 else f"{len(x)} entries" for x in parameters]
    return (
        f"{family.__name__}({', '.join(dict.fromkeys(shown) if np.ndim(parameters[0]) else shown)})"
    )


def cases(mode):
    for family, parameters, peer, reference in families():

        def ours(key, *arguments, family=family):
            return family(*arguments[:-1]).sample(key, arguments[-1])

        pairs = zip(programs(ours, parameters), programs(peer, parameters), strict=True)
        for (way, mine, count), (_, theirs, _) in pairs:
            check = partial(is_right, count=count, reference=reference)
            measure = partial(race, mine, {"jax.random": theirs}, check)
            yield f"{label(family, parameters)}, {way}", measure
