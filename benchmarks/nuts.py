"""Seconds to 100,000 effective draws: `mc.nuts` against BlackJAX's vmapped NUTS."""

import math
from functools import partial

import jax
import peers
import posteriors
import score
from measure import Row
from sampling import compile_peer, time_jaxmc, time_peer

import jaxmc as mc

NAMES = ("eight_schools", "kidiq", "garch", "mixture", "rats")


def compare(name, chains, mode):
    jax.clear_caches()
    kernel = mc.nuts(mc.Target(*posteriors.load(name, mode.posteriordb)))
    moments = score.REFERENCE[name]["moments"]
    mc.sample(jax.random.key(9), kernel, num_chains=chains, num_draws=1)  # To compile it.
    ours = time_jaxmc(kernel, moments, 0, num_chains=chains)
    peer = compile_peer(partial(peers.blackjax_nuts, chains=chains), kernel.target)
    theirs, _ = time_peer(*peer, moments, 0, math.inf)
    return Row("BlackJAX NUTS", (ours, theirs), ours < math.inf)


def cases(mode):
    for name in NAMES:
        for chains in (64, 4096):
            yield f"{name}, {chains:,} chains", partial(compare, name, chains, mode)
