"""Seconds to 100,000 effective draws: plain `mc.sample` against each peer configuration."""

import math
import re
import statistics
from functools import partial

import jax
import numpy as np
import peers
import posteriors
import score
from measure import Row, log, timed, with_memory

import jaxmc as mc
from jaxmc.compilation import on_cpu

WANTED = 100_000
SEEDS = (0, 1, 2)
# A peer's run is extrapolated once it has sampled for this long, and so is jaxmc's if a tenth of
# the way takes longer.
LONGEST_RUN = 6.0 if on_cpu() else 1.0
# A configuration this many times slower than the best so far gets no more seeds.
HOPELESS = 1.5
# On a CPU, 64 chains of a model that takes this long already hide the cost of each operation.
COSTLY = 10.0


def time_jaxmc(target, moments, seed, **options):
    sample = partial(timed, mc.sample, jax.random.key(seed), target, **options)
    draws, seconds = sample(ess=WANTED // 10)
    warm = sample(num_draws=1)[1] if seconds > LONGEST_RUN else 0
    if seconds - warm < LONGEST_RUN:
        (draws, seconds), warm = sample(ess=WANTED), 0
    ess = score.smallest_ess(draws.values)
    of_mean, of_sd = score.errors(draws.values, moments)
    log(f"  jaxmc, seed {seed}: {seconds:.3g} s, ESS {ess:,.0f}, errors {of_mean:.3f} {of_sd:.3f}")
    right = score.is_right(draws.values, moments) and not draws.problems
    # Overshooting earns nothing; falling short by the judge's count is charged for.
    return warm + (seconds - warm) * max(1, WANTED / ess) if right else math.inf


def time_peer(warm_up, draw, constrain, moments, seed, to_beat):
    """Warm-up plus 100,000 / rate, and whether the answer was right."""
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
        total = warm + elapsed * WANTED / ess
        lost = total > HOPELESS * to_beat and (ess > 5000 or elapsed > LONGEST_RUN / 3)
        if ess >= 0.9 * WANTED or elapsed >= LONGEST_RUN or lost:
            return total, score.is_right(values, moments, ess)
        until = min(elapsed * min(WANTED / ess, 6), LONGEST_RUN)


def compile_peer(build, target):
    key = jax.random.key(0)
    warm_up, draw = build(target.unconstrained_log_density, target.space.size)
    traced = jax.jit(warm_up).trace(key)
    draw = jax.jit(draw).lower(key, traced.out_info).compile()
    return traced.lower().compile(), draw, partial(score.constrained, target)


def median_time(name, time_seed, seeds, to_beat):
    """Infinite for a configuration that is wrong or beaten; and its least time."""
    times = []
    for seed in seeds:
        seconds, right = time_seed(seed, to_beat)
        times.append(seconds if right else math.inf)
        log(f"  {name}, seed {seed}: {seconds:.3g} s" + ("" if right else ", wrong"))
        beaten = sum(t > to_beat or t == math.inf for t in times) > len(seeds) // 2
        if beaten or (right and seconds > HOPELESS * to_beat):
            return math.inf, min(times)
    return statistics.median(times), min(times)


def best_peer(target, moments, seeds, configurations):
    """The fastest right configuration, as (seconds, name, seconds of compilation)."""
    best, fastest_seen = (math.inf, "none", math.nan), {}
    for name, build in configurations.items():
        # More chains will not rescue a method that was this far behind with fewer.
        method = re.sub(r", [\d,]+ chains", "", name)
        if 2 * best[0] < fastest_seen.get(method, 0) < math.inf:
            continue
        if on_cpu() and method in fastest_seen and COSTLY < best[0] < math.inf:
            continue
        peer, compilation = timed(compile_peer, build, target)
        time_seed = partial(time_peer, *peer, moments)
        seconds, fastest_seen[method] = median_time(name, time_seed, seeds, best[0])
        if seconds < best[0]:
            best = seconds, name, compilation
    return best


def compare(name, mode):
    """The first call's figures are the seconds of compilation."""
    jax.clear_caches()
    target = mc.Target(*posteriors.load(name, mode.posteriordb))
    moments, seeds = score.REFERENCE[name]["moments"], SEEDS[: 1 if mode.is_brief else None]
    first, again = (timed(mc.sample, jax.random.key(9), target, num_draws=32)[1] for _ in range(2))
    runs = [with_memory(time_jaxmc, target, moments, seed) for seed in seeds]
    ours, memory = zip(*runs, strict=True)
    configurations = peers.configurations(target.space.size, mode.is_brief)
    theirs, winner, compilation = best_peer(target, moments, seeds, configurations)
    seconds = statistics.median(ours), theirs
    return Row(winner, seconds, max(ours) < math.inf, (first - again, compilation), (max(memory),))


def cases(mode):
    for name in posteriors.NAMES:
        yield name, partial(compare, name, mode)
