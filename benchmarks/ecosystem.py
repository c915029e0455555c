"""Plots, the import, and NumPyro models: python benchmarks/ecosystem.py [plots import numpyro]

Every figure is of a first call in a new process.
"""

import argparse
import io
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as nd
import scipy.signal
import score
from numpyro.infer import MCMC, NUTS

import jaxmc as mc
from jaxmc.draws.independent import Independent
from jaxmc.examples import rats

CHAINS, DRAWS = 4096, 1000
IMPORT = "import jax, time; t = time.perf_counter(); import jaxmc; print(time.perf_counter() - t)"

PLOTS = {
    "trace": lambda d, w: mc.plot.trace(d, "x[0]"),
    "rank": lambda d, w: mc.plot.rank(d, "x[0]"),
    "autocorrelation": lambda d, w: mc.plot.autocorrelation(d, "x[0]"),
    "density": lambda d, w: mc.plot.density(d, "x[0]"),
    "density, weighted": lambda d, w: mc.plot.density(w, "x[0]"),
    "compare, two results": lambda d, w: mc.plot.compare({"a": d, "b": w}, "x[0]"),
    "forest, 10 entries": lambda d, w: mc.plot.forest(d),
    "forest, 10 entries, weighted": lambda d, w: mc.plot.forest(w),
    "pair": lambda d, w: mc.plot.pair(d, ["x[0]", "x[1]"]),
    "contours": lambda d, w: mc.plot.contours(d),
    "weights": lambda d, w: mc.plot.weights(w),
    "predictive": lambda d, w: mc.plot.predictive(d, np.linspace(-1, 1, 10)),
    "predictive, statistic": lambda d, w: mc.plot.predictive(d, np.ones(10), statistic=jnp.max),
}


def time_plot(name):
    plt.switch_backend("agg")
    rng = np.random.default_rng(0)
    noise = rng.standard_normal((CHAINS, DRAWS, 10), np.float32)
    x = jnp.asarray(scipy.signal.lfilter(*np.float32([[0.8, 0], [1, -0.6]]), noise, axis=1))
    draws = mc.Draws({"x": x}, {"diverged": x[..., 0] < -4})
    log_weights = jax.nn.log_softmax(x[..., 1] / 2, (0, 1))
    weighted = mc.Draws({"x": x}, weighting=log_weights, report=Independent(np.zeros(10), False))
    jax.block_until_ready((draws, weighted))
    began = time.perf_counter()
    PLOTS[name](draws, weighted).figure.savefig(io.BytesIO())
    return time.perf_counter() - began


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


def time_model(model, seed, dense=None):
    """Seconds, the smallest ESS, and each entry's mean and sd. With `dense`, NumPyro samples."""
    key, began = jax.random.key(seed), time.perf_counter()
    if dense is None:
        values = mc.sample(key, mc.Target.from_numpyro(model)).values
    else:
        options = {"num_chains": 4, "chain_method": "vectorized", "progress_bar": False}
        mcmc = MCMC(NUTS(model, dense_mass=dense), num_warmup=500, num_samples=5000, **options)
        mcmc.run(key)
        values = mcmc.get_samples(group_by_chain=True)
    jax.block_until_ready(values)
    seconds = time.perf_counter() - began
    flat = np.concatenate([np.reshape(x, (*x.shape[:2], -1)) for _, x in sorted(values.items())], 2)
    flat = flat[..., np.ptp(flat, (0, 1)) > 0].astype(float)
    return seconds, score.smallest_ess({"x": flat}), flat.mean((0, 1)), flat.std((0, 1))


def median_run(once, *arguments, **options):
    return sorted(
        (once(time_model, *arguments, s, **options) for s in range(3)), key=lambda r: r[0]
    )[1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["plots", "import", "numpyro"])
    parts = parser.parse_args().parts
    if "import" in parts:
        with tempfile.TemporaryDirectory() as cache:  # An installed package has its bytecode.
            env = os.environ | {"PYTHONPYCACHEPREFIX": cache, "PYTHONDONTWRITEBYTECODE": ""}
            times = [
                float(subprocess.check_output([sys.executable, "-c", IMPORT], env=env))
                for _ in range(6)
            ]
        print(f"import jaxmc: {statistics.median(times[1:]):.2f} s after import jax\n")
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:

        def once(*arguments, **options):
            return pool.submit(*arguments, **options).result()

        for name in PLOTS if "plots" in parts else ():
            print(f"| {name} | {once(time_plot, name):.2f} |", flush=True)
        for model in (schools, growth, correlated, logistic) if "numpyro" in parts else ():
            ours = median_run(once, model)
            theirs = min(
                (median_run(once, model, dense=d) for d in (False, True)), key=lambda r: r[0] / r[1]
            )
            error = ours[3] * (1 / ours[1] + 1 / theirs[1]) ** 0.5
            cells = [f"{seconds:.1f} s, ESS {ess:,.0f}" for seconds, ess, *_ in (theirs, ours)]
            gap = (abs(ours[2] - theirs[2]) / error).max()
            cells += [f"{theirs[0] / ours[0]:.1f}", f"{gap:.1f}"]
            print(f"| {model.__name__} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
