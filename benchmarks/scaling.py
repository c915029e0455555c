"""Time against chains, steps and cores; peak memory; and what checkpoints cost.

python benchmarks/scaling.py path/to/posteriordb [linear memory checkpoint cores]

Each measurement has a process of its own. Choosing its cores needs Linux.
"""

import argparse
import multiprocessing
import os
import resource
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import posteriors
import score

import jaxmc as mc

SEEDS = (0, 1, 2)


def apart(function, *arguments, cores=None):
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(allowed)[:cores])  # The child inherits it.
    try:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(function, *arguments).result()
    finally:
        os.sched_setaffinity(0, allowed)


def radon(posteriordb):
    return mc.Target(*posteriors.load("radon", posteriordb))


def normal():
    return mc.Target(lambda x: -(x**2).sum() / 2, mc.real(100))


def timed(target, seed=0, **options):
    began = time.perf_counter()
    draws = jax.block_until_ready(mc.sample(jax.random.key(seed), target, **options))
    return draws, time.perf_counter() - began


def radon_seconds(posteriordb, options):
    """The median once compiled, with the answer checked."""
    target, seconds = radon(posteriordb), []
    for seed in (0, *SEEDS):
        draws, taken = timed(target, seed, **options)
        assert score.is_right(draws.values, score.REFERENCE["radon"]["moments"])
        seconds.append(taken)
    return statistics.median(seconds[1:])


def linear(posteriordb):
    sizes = [(256, 200), (2560, 200), (256, 2000)]
    for chains, steps in sizes:
        options = {"num_chains": chains, "num_warmup": steps // 2, "num_draws": steps}
        seconds = apart(radon_seconds, posteriordb, options)
        each = seconds / (1.5 * chains * steps) * 1e6
        print(f"{chains:,} chains x {steps:,} draws: {seconds:.2f} s, {each:.1f} µs a step")


def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def peak_of_normal(options):
    draws, seconds = timed(normal(), num_chains=4096, **options)
    size, used = sum(x.nbytes for x in jax.tree.leaves(draws.values)) / 1e9, peak()
    assert abs(draws.mean()).max() < 0.01
    assert not draws.problems
    return f"peak {used:.2f} GB, draws {size:.2f} GB, {seconds:.0f} s"


def peak_of_regression(rows, chains):
    rng = np.random.default_rng(0)
    x = rng.normal(size=rows)
    target = mc.Target(
        lambda p, data: -((data["y"] - p["a"] - p["b"] * data["x"]) ** 2 - 1).sum() / 2,
        {"a": mc.real(), "b": mc.real()},
        {"x": x, "y": 1 + 2 * x + rng.normal(size=rows)},
    )
    states = jax.vmap(mc.hmc(target).init)({"a": jnp.ones(chains), "b": jnp.full(chains, 2.0)})
    began = time.perf_counter()
    mc.run(jax.random.key(0), mc.hmc(target, step_size=1e-3, num_steps=2), states, 2)
    return f"peak {peak():.2f} GB, {time.perf_counter() - began:.0f} s"


def memory(_):
    for options in (
        {"num_draws": 5000, "keep": ()},
        {"num_draws": 50_000, "keep": ()},
        {"num_draws": 1000},
        {"num_draws": 5000},
        {"ess": 5e6},
    ):
        print(f"4,096 chains x 100 dimensions, {options}: {apart(peak_of_normal, options)}")
    print(f"A million rows x 4,096 chains: {apart(peak_of_regression, 10**6, 4096)}")


def cost_of_saving(make, arguments, options):
    """Runs of about a minute, in turns, against a drifting machine."""
    target, seconds = make(*arguments), {False: [], True: []}
    short, long = ([timed(target, num_draws=n, **options)[1] for _ in "12"][1] for n in (100, 1000))
    options = options | {"num_draws": int(100 + (60 - short) * 900 / (long - short))}
    for saves in (False, True, True, False):
        with tempfile.TemporaryDirectory() as path:
            draws, taken = timed(target, checkpoint=path if saves else None, **options)
        size = sum(x.nbytes for x in jax.tree.leaves((draws.values, draws.stats))) / 1e9
        seconds[saves].append(round(taken, 1))
        del draws
    cost = sum(seconds[True]) / sum(seconds[False]) - 1
    return f"{size:.2f} GB of draws; {seconds[False]} s without, {seconds[True]} with: {cost:+.1%}"


def checkpoint(posteriordb):
    print("radon:", apart(cost_of_saving, radon, [posteriordb], {}))
    options = {"num_chains": 4096, "keep": ()}
    print("4,096 chains x 100 dimensions, none kept:", apart(cost_of_saving, normal, [], options))


def cores(posteriordb):
    one, two = (apart(radon_seconds, posteriordb, {"ess": 100_000}, cores=n) for n in (1, 2))
    print(f"radon to 100,000 effective draws: {one:.2f} s on one core, {two:.2f} s on two")
    print(f"{one / two:.2f}x")


def main():
    parts = {part.__name__: part for part in (linear, memory, checkpoint, cores)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("posteriordb")
    parser.add_argument("parts", nargs="*", default=list(parts))
    options = parser.parse_args()
    print(f"JAX {jax.__version__}")
    for name in options.parts:
        parts[name](options.posteriordb)


if __name__ == "__main__":
    main()
