"""Seconds to draw and save each plot: python benchmarks/plots.py

Every figure is of a first call in a new process.
"""

import io
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import scipy.signal

import jaxmc as mc
from jaxmc.draws.independent import Independent

CHAINS, DRAWS = 4096, 1000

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


def main():
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        for name, seconds in zip(PLOTS, pool.map(time_plot, PLOTS), strict=True):
            print(f"| {name} | {seconds:.2f} |", flush=True)


if __name__ == "__main__":
    main()
