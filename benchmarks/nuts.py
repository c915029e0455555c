"""Seconds to a given ESS, warm-up included: `mc.nuts` against BlackJAX's vmapped NUTS.

python benchmarks/nuts.py path/to/posteriordb [posterior ...]
"""

import math
import statistics
from functools import partial

import jax
import peers
import posteriors
import score
from sampling import SEEDS, WANTED, compile_peer, log, parse_options, time_jaxmc, time_peer

import jaxmc as mc

CHAINS = (64, 4096)
# These get 512 chains in place of 4,096, a fifth of the ESS and one seed.
SLOWEST = ("radon", "irt", "diamonds")


def compare(name, target, chains):
    moments, wanted, seeds = score.REFERENCE[name]["moments"], WANTED, SEEDS
    if name in SLOWEST:
        chains, wanted, seeds = min(chains, 512), WANTED // 5, SEEDS[:1]
    kernel = mc.nuts(target)
    mc.sample(jax.random.key(9), kernel, num_chains=chains, ess=100)  # To compile it.
    ours = [time_jaxmc(kernel, moments, seed, wanted, num_chains=chains) for seed in seeds]
    peer = compile_peer(partial(peers.blackjax_nuts, chains=chains), target)
    theirs = [time_peer(*peer, moments, seed, math.inf, wanted) for seed in seeds]
    log(f"  BlackJAX, {chains} chains: {theirs}")
    return statistics.median(ours), statistics.median(seconds for seconds, _ in theirs)


def main():
    options = parse_options(__doc__)
    print("| Posterior | 64 chains | 4,096 chains |\n|---|---|---|")
    ratios = []
    for name in options.names:
        log(name)
        target = mc.Target(*posteriors.load(name, options.posteriordb))
        times = [compare(name, target, chains) for chains in CHAINS]
        ratios.append([theirs / ours for ours, theirs in times])
        cells = (f"{ours:.3g} against {theirs:.3g}, {theirs / ours:.1f}x" for ours, theirs in times)
        print(f"| `{name}` | {' | '.join(cells)} |", flush=True)
        jax.clear_caches()
    means = (
        f"{math.prod(column) ** (1 / len(column)):.1f}x" for column in zip(*ratios, strict=True)
    )
    print(f"| Geometric mean | {' | '.join(means)} |")


if __name__ == "__main__":
    main()
