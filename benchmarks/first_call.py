"""The first call in a new process, compilation included: jaxmc against NumPyro.

python benchmarks/first_call.py path/to/posteriordb [posterior ...]
"""

import argparse
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

import jax
import peers
import posteriors
import score
from numpyro.infer import MCMC

import jaxmc as mc

SEEDS = (0, 1, 2)


def jaxmc_call(key, model, ess):
    return mc.sample(key, mc.Target(*model), ess=ess).values


def numpyro_call(key, target, start, dense):
    kernel = peers.numpyro_kernel(target.unconstrained_log_density, dense)
    mcmc = MCMC(kernel, num_warmup=500, num_samples=1000, progress_bar=False)
    mcmc.run(key, init_params=start)
    return mcmc.get_samples()


def first_call(library, name, posteriordb, seed):
    """Seconds, and the ESS that they bought."""
    model, key = posteriors.load(name, posteriordb), jax.random.key(seed)
    if library.startswith("jaxmc"):
        began = time.perf_counter()
        values = jax.block_until_ready(jaxmc_call(key, model, 1000 if "1,000" in library else None))
        return time.perf_counter() - began, score.smallest_ess(values)
    # NumPyro is handed a ready density and start, so it does none of its usual model tracing.
    target = mc.Target(*model)
    start = peers.uniform_starts(key, target.space.size)
    began = time.perf_counter()
    free = jax.block_until_ready(numpyro_call(key, target, start, "dense" in library))
    seconds = time.perf_counter() - began
    values = jax.vmap(lambda x: target.space.constrain(x)[0])(free)
    return seconds, score.smallest_ess({k: v[None] for k, v in values.items()})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("posteriordb")
    parser.add_argument("names", nargs="*", default=list(posteriors.POSTERIORS))
    options = parser.parse_args()
    print("| Posterior | jaxmc | Its ESS | NumPyro | Its ESS |\n|---|---|---|---|---|")
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as fresh:

        def median(library, name):
            jobs = [fresh.submit(first_call, library, name, options.posteriordb, s) for s in SEEDS]
            return [statistics.median(x) for x in zip(*(j.result() for j in jobs), strict=True)]

        for name in options.names:
            ours = median("jaxmc", name)
            theirs = min(median(f"NumPyro {metric}", name) for metric in ("diagonal", "dense"))
            cells = " | ".join(f"{seconds:.1f} | {ess:,.0f}" for seconds, ess in (ours, theirs))
            print(f"| `{name}` | {cells} |", flush=True)


if __name__ == "__main__":
    main()
