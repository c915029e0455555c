"""The sampling benchmark at 4,096 chains, with each contender in a process of its own.

On a GPU compilation takes far longer than sampling, so the contenders compile side by side and are
then timed in turn. And a peer's warm-up can take many minutes, which only ending its process stops.
"""

import math
import multiprocessing
import os
import statistics
import warnings
from functools import cache, partial

import jax
import peers
import posteriors
import sampling
import score
from measure import Row, log, timed

import jaxmc as mc
from jaxmc.parallel import core_count

CHAINS = 4096
# ChEES needs no pilot, whose one chain leaves a GPU idle.
_METHODS = sorted(peers.VMAPPED, key=lambda name: "ChEES" not in name)
PEERS = peers.with_chains(_METHODS, [CHAINS])
# A warm-up is stopped once it has lost to another peer, or taken so many times jaxmc's whole run.
PATIENCE = 6
_LEAST_PATIENCE = 4.0  # Seconds.


@cache
def target_of(name, posteriordb):
    warnings.simplefilter("ignore")
    return mc.Target(*posteriors.load(name, posteriordb))


@cache
def compiled(contender, *model):
    """A peer's programs, and the seconds of compilation."""
    if contender in PEERS:
        return timed(sampling.compile_peer, PEERS[contender], target_of(*model))
    sample = partial(mc.sample, jax.random.key(9), target_of(*model), num_chains=CHAINS)
    return None, timed(sample, num_draws=32)[1] - timed(sample, num_draws=32)[1]


def compilation(*contender):
    return compiled(*contender)[1]


def time_ours(seed, _, name, posteriordb):
    moments = score.REFERENCE[name]["moments"]
    return sampling.time_jaxmc(target_of(name, posteriordb), moments, seed, num_chains=CHAINS)


def first_use(*contender):
    """A program's first run also loads it onto the device."""
    warm_up, draw, _ = compiled(*contender)[0]
    key = jax.random.key(9)
    jax.block_until_ready(draw(key, warm_up(key)))


def time_theirs(seed, to_beat, *contender):
    moments = score.REFERENCE[contender[1]]["moments"]
    return sampling.time_peer(*compiled(*contender)[0], moments, seed, to_beat)


class Contender:
    def __init__(self, *identity):
        self.identity, self.process = identity, multiprocessing.get_context("spawn").Pool(1)
        self.compilation = self.process.apply_async(compilation, identity)

    def call(self, function, *arguments, within=None):
        return self.process.apply_async(function, (*arguments, *self.identity)).get(within)


def best_peer(contenders, patience):
    """As (seconds, name, seconds of compilation). A peer that was stopped counts as that fast."""
    best = math.inf, "none", math.nan
    for name, peer in contenders.items():
        limit = min(patience, max(_LEAST_PATIENCE, sampling.HOPELESS * best[0]))
        try:
            peer.call(first_use, within=limit)
            time_seed = partial(peer.call, time_theirs)
            seconds, _ = sampling.median_time(name, time_seed, sampling.SEEDS, best[0])
        except multiprocessing.TimeoutError:
            seconds, name = limit, f"{name}, stopped"
            log(f"  {name} after {limit:.3g} s")
        peer.process.terminate()
        if seconds < best[0]:
            best = seconds, name, peer.compilation.get()
    return best


@cache
def compile_all(names, posteriordb):
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The processes share one device.
    field = {
        name: {own: Contender(own, name, posteriordb) for own in ("jaxmc", *PEERS)}
        for name in names
    }
    for contenders in field.values():
        for contender in contenders.values():
            contender.compilation.get()
    return field


def compare(name, group, mode):
    others = compile_all(group, mode.posteriordb)[name]
    ours = others.pop("jaxmc")
    times = [ours.call(time_ours, seed) for seed in sampling.SEEDS]
    ours.process.terminate()
    seconds, is_right = statistics.median(times), max(times) < math.inf
    patience = max(_LEAST_PATIENCE, PATIENCE * seconds if is_right else 0)
    theirs, winner, compiling = best_peer(others, patience)
    return Row(winner, (seconds, theirs), is_right, (ours.compilation.get(), compiling))


def cases(mode):
    size = max(1, core_count() // (1 + len(PEERS)))
    for i, name in enumerate(posteriors.NAMES):
        yield name, partial(compare, name, tuple(posteriors.NAMES[i - i % size :][:size]), mode)
