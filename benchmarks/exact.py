"""Densities, probabilities, conjugate updates and `mc.direct`, against JAX, SciPy and NumPy."""

from functools import partial

import jax
import numpy as np
from jax.scipy import stats as jax_stats
from measure import close, race
from scipy import stats

import jaxmc as mc
from jaxmc import conjugate, dist


def by_hand_normal(y):
    return stats.t(len(y) - 1, y.mean(), stats.sem(y)).interval(0.95)


def by_hand_regression(X, y):
    coefficients, squares, *_ = np.linalg.lstsq(X, y)
    return coefficients, np.linalg.inv(X.T @ X) * squares / (len(y) - len(coefficients))


def by_hand_direct(size):
    x = stats.beta(438, 544).rvs(size, random_state=np.random.default_rng(0))
    return x.mean(), x.std() / size**0.5


def direct(size):
    draws = mc.direct(jax.random.key(0), dist.Beta(438, 544), size)
    return draws.mean(), draws.mcse()


def calls_of(size):
    """A name, our call, the peer's name and its call. The first of each result is compared."""
    rng = np.random.default_rng(0)
    host = rng.uniform(0.01, 0.99, size)
    u, k = jax.device_put(host), jax.device_put(rng.poisson(20, size))
    for ours, peer, parameters, x in [
        (dist.Gamma(3, 1), jax_stats.gamma, (3.0,), 8 * u),
        (dist.Beta(4, 9), jax_stats.beta, (4.0, 9.0), u),
        (dist.Poisson(20), jax_stats.poisson, (20.0,), k),
    ]:
        name = type(ours).__name__
        for method, theirs in [
            ("log_prob", getattr(peer, "logpdf", None) or peer.logpmf),
            ("cdf", peer.cdf),
        ]:
            mine, theirs = getattr(ours, method), jax.jit(theirs)
            calls = lambda f=mine, x=x: f(x), lambda f=theirs, x=x, p=parameters: f(x, *p)
            yield f"{name}.{method}", calls[0], "jax.scipy, jitted", calls[1]
    for ours, twin in [
        (dist.Gamma(3, 1), stats.gamma(3)),
        (dist.Beta(4, 9), stats.beta(4, 9)),
        (dist.StudentT(5, 3, 1), stats.t(5, 3)),
    ]:
        calls = lambda d=ours: d.quantile(host), lambda d=twin: d.ppf(host)
        yield f"{type(ours).__name__}.quantile", calls[0], "SciPy", calls[1]
    X = rng.normal(size=(size, 10))
    y = X.sum(1) + rng.normal(size=size)
    interval = lambda: conjugate.normal(y).posterior.mu.interval(0.95)  # noqa: E731
    yield "normal", interval, "SciPy by hand", lambda: by_hand_normal(y)
    fit = lambda: [conjugate.linear_regression(X, y).posterior.beta.loc]  # noqa: E731
    yield "linear_regression", fit, "NumPy by hand", lambda: by_hand_regression(X, y)
    yield "direct", lambda: direct(size), "SciPy by hand", lambda: by_hand_direct(size)


def cases(mode):
    for size in (100, 10**6):
        for name, ours, peer, theirs in calls_of(size):
            # Both sides of `direct` are random: 0.03 is about six standard errors of 100 draws.
            def check(ours, theirs, tolerance=0.03 if name == "direct" else 1e-3):
                return close(tolerance)(ours[0], theirs[0])

            yield f"{name}, {size:,} values", partial(race, ours, {peer: theirs}, check)
