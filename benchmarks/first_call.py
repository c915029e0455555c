"""The first call in a new process, compilation included: jaxmc against NumPyro.

python benchmarks/first_call.py path/to/posteriordb [posterior ...]
"""

import argparse
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor

import jax
import peers
import posteriors
import score
from numpyro.infer import MCMC

import jaxmc as mc

SEEDS = (0, 1, 2)


def time_jaxmc(name, posteriordb, seed, **options):
    """Seconds, and the ESS that they bought."""
    model, key = posteriors.load(name, posteriordb), jax.random.key(seed)
    began = time.perf_counter()
    values = jax.block_until_ready(mc.sample(key, mc.Target(*model), **options).values)
    return time.perf_counter() - began, score.smallest_ess(values)


def time_numpyro(name, posteriordb, seed, dense):
    # NumPyro is handed a ready density and start, so it does none of its usual model tracing.
    target, key = mc.Target(*posteriors.load(name, posteriordb)), jax.random.key(seed)
    start = peers.uniform_starts(key, target.space.size)
    began = time.perf_counter()
    kernel = peers.numpyro_kernel(target.unconstrained_log_density, dense)
    mcmc = MCMC(kernel, num_warmup=500, num_samples=1000, progress_bar=False)
    mcmc.run(key, init_params=start)
    free = jax.block_until_ready(mcmc.get_samples())
    seconds = time.perf_counter() - began
    values = jax.vmap(lambda x: target.space.constrain(x)[0])(free)
    return seconds, score.smallest_ess({k: v[None] for k, v in values.items()})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("posteriordb")
    parser.add_argument("names", nargs="*", default=list(posteriors.POSTERIORS))
    arguments = parser.parse_args()
    print("| Posterior | NumPyro | jaxmc, default | jaxmc, 100 draws a chain |\n|---|---|---|---|")
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as fresh:

        def once(timer, name, seed, **options):
            return fresh.submit(timer, name, arguments.posteriordb, seed, **options).result()

        for name in arguments.names:
            first, dense = min((once(time_numpyro, name, 0, dense=d), d) for d in (False, True))
            theirs = [first] + [once(time_numpyro, name, seed, dense=dense) for seed in SEEDS[1:]]
            columns = [sorted(theirs)[1], sorted(once(time_jaxmc, name, s) for s in SEEDS)[1]]
            # Where sampling, not compiling, takes the time, compare a run nearer NumPyro's size.
            if columns[1][0] > 0.9 * columns[0][0]:
                columns.append(sorted(once(time_jaxmc, name, s, num_draws=100) for s in SEEDS)[1])
            cells = [f"{seconds:.1f} s, ESS {ess:,.0f}" for seconds, ess in columns]
            print(f"| `{name}` | {' | '.join([*cells, ''][:3])} |", flush=True)


if __name__ == "__main__":
    main()
