"""Seconds to 100,000 effective draws: plain `mc.sample` against each peer configuration.

python benchmarks/sampling.py path/to/posteriordb [posterior ...]
"""

import argparse
import math
import re
import statistics
import sys
import time
from functools import partial

import jax
import numpy as np
import peers
import posteriors
import score

import jaxmc as mc

WANTED = 100_000
SEEDS = (0, 1, 2)
# A peer's run is extrapolated once it has sampled for this long.
LONGEST_PEER_RUN = 6.0
# A configuration this many times slower than the best so far gets no more seeds.
HOPELESS = 2.0


def timed(function, *arguments, **options):
    began = time.perf_counter()
    result = jax.block_until_ready(function(*arguments, **options))
    return result, time.perf_counter() - began


def log(*words):
    print(*words, file=sys.stderr, flush=True)


def time_jaxmc(target, moments, seed, wanted=WANTED, **options):
    draws, seconds = timed(mc.sample, jax.random.key(seed), target, ess=wanted, **options)
    ess = score.smallest_ess(draws.values)
    of_mean, of_sd = score.errors(draws.values, moments)
    log(f"  jaxmc, seed {seed}: {seconds:.3g} s, ESS {ess:,.0f}, errors {of_mean:.3f} {of_sd:.3f}")
    right = score.is_right(draws.values, moments) and not draws.problems
    # Overshooting earns nothing; falling short by the judge's count is charged for.
    return seconds * max(1, wanted / ess) if right else math.inf


def time_peer(warm_up, draw, constrain, moments, seed, to_beat, wanted=WANTED):
    """Warm-up plus wanted / rate, and whether the answer was right."""
    key = jax.random.key(seed)
    tuned, warm = timed(warm_up, jax.random.fold_in(key, 0))
    if warm > to_beat:
        return warm, True
    chunks, elapsed, until = [], 0.0, 0.05
    while True:
        while elapsed < until or len(chunks) < 2:
            (tuned, chunk), seconds = timed(draw, jax.random.fold_in(key, len(chunks) + 1), tuned)
            chunks.append(np.asarray(chunk))
            elapsed += seconds
        values = constrain(np.concatenate(chunks).swapaxes(0, 1))
        ess = np.nan_to_num(score.smallest_ess(values)) + 1e-9
        total = warm + elapsed * wanted / ess
        lost = total > HOPELESS * to_beat and (ess > 5000 or elapsed > LONGEST_PEER_RUN / 3)
        if ess >= 0.9 * wanted or elapsed >= LONGEST_PEER_RUN or lost:
            return total, score.is_right(values, moments)
        until = min(elapsed * min(wanted / ess, 6), LONGEST_PEER_RUN)


def constrain_with(target, free):
    flat = free.reshape(-1, free.shape[-1])
    position = jax.vmap(lambda x: target.space.constrain(x)[0])(flat)
    return {k: np.reshape(v, free.shape[:2] + v.shape[1:]) for k, v in position.items()}


def compile_peer(build, target):
    key = jax.random.key(0)
    warm_up, draw = build(target.unconstrained_log_density, target.space.size)
    traced = jax.jit(warm_up).trace(key)
    draw = jax.jit(draw).lower(key, traced.out_info).compile()
    return traced.lower().compile(), draw, partial(constrain_with, target)


def best_peer(target, moments):
    """The fastest right configuration, as (seconds, name, seconds of compilation)."""
    counts = (64, 256) if jax.default_backend() == "cpu" else (1024, 4096, 16384)
    best = (math.inf, "none", math.nan)
    fastest_seen = {}
    for name, build in peers.configurations(counts).items():
        # More chains will not rescue a method that was this far behind with fewer.
        method = re.sub(r", [\d,]+ chains", "", name)
        if 2 * HOPELESS * best[0] < fastest_seen.get(method, 0) < math.inf:
            continue
        began = time.perf_counter()
        peer = compile_peer(build, target)
        compilation = time.perf_counter() - began
        times = []
        for seed in SEEDS:
            seconds, right = time_peer(*peer, moments, seed, best[0])
            times.append(seconds if right else math.inf)
            log(f"  {name}, seed {seed}: {seconds:.3g} s" + ("" if right else ", wrong"))
            beaten = sum(t > best[0] or t == math.inf for t in times) > len(SEEDS) // 2
            if beaten or (right and seconds > HOPELESS * best[0]):
                break
        else:
            best = min(best, (statistics.median(times), name, compilation))
        fastest_seen[method] = min(times)
    return best


def parse_options(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("posteriordb")
    parser.add_argument("names", nargs="*", default=list(posteriors.POSTERIORS))
    options = parser.parse_args()
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}\n")
    return options


def main():
    options = parse_options(__doc__)
    print("| Posterior | jaxmc | Best peer | Ratio | Its configuration | Compilation: ours, its |")
    print("|---|---|---|---|---|---|")
    ratios = []
    for name in options.names:
        log(name)
        target = mc.Target(*posteriors.load(name, options.posteriordb))
        moments = score.REFERENCE[name]["moments"]
        short = [timed(mc.sample, jax.random.key(9), target, num_draws=100)[1] for _ in range(2)]
        ours = [time_jaxmc(target, moments, seed) for seed in SEEDS]
        seconds = statistics.median(ours) if max(ours) < math.inf else math.inf
        theirs, winner, compilation = best_peer(target, moments)
        ratios.append(theirs / seconds)
        print(
            f"| `{name}` | {seconds:.3g} | {theirs:.3g} | {ratios[-1]:.1f}x | {winner} "
            f"| {short[0] - short[1]:.1f}, {compilation:.1f} |",
            flush=True,
        )
        jax.clear_caches()
    print(f"\nGeometric mean: {math.prod(ratios) ** (1 / len(ratios)):.2f}x")


if __name__ == "__main__":
    main()
