"""Four models as NumPyro's users write them."""

import numpy as np
import numpyro
import numpyro.distributions as nd

from jaxmc.examples import rats


def schools():
    mu, tau = numpyro.sample("mu", nd.Normal(0, 5)), numpyro.sample("tau", nd.HalfCauchy(5))
    with numpyro.plate("school", 8):
        theta = numpyro.deterministic("theta", mu + tau * numpyro.sample("z", nd.Normal()))
        error = np.array([15, 10, 16, 11, 9, 11, 10, 18])
        numpyro.sample("y", nd.Normal(theta, error), obs=np.array([28, 8, -3, 7, -1, 1, 18, 12]))


def growth():
    sd = [numpyro.sample(f"tau_{n}", nd.Gamma(0.001, 0.001)) ** -0.5 for n in "aby"]
    mean = [numpyro.sample(f"mu_{n}", nd.Normal(0, 1000)) for n in "ab"]
    with numpyro.plate("rat", len(rats.WEIGHTS), dim=-2):
        a, b = (numpyro.sample(n, nd.Normal(mean[i], sd[i])) for i, n in enumerate("ab"))
        line = a + b * (rats.DAYS - rats.MIDDLE_DAY)
        with numpyro.plate("day", len(rats.DAYS), dim=-1):
            numpyro.sample("y", nd.Normal(line, sd[2]), obs=rats.WEIGHTS)


def correlated():
    rng = np.random.default_rng(0)
    y = rng.normal(size=(200, 4)) + rng.normal(size=(200, 1))
    scale = numpyro.sample("scale", nd.HalfNormal(np.full(4, 2.0)))
    factor = scale[:, None] * numpyro.sample("factor", nd.LKJCholesky(4, 2.0))
    numpyro.sample("y", nd.MultivariateNormal(0.0, scale_tril=factor), obs=y)


def logistic():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1000, 20)) + rng.normal(size=(1000, 1))
    y = rng.logistic(size=1000) < x @ np.linspace(-1, 1, 20)
    beta = numpyro.sample("beta", nd.Normal(np.zeros(20), 2))
    numpyro.sample("y", nd.Bernoulli(logits=x @ beta), obs=y)
