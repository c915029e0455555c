"""Milliseconds for each diagnostic against ArviZ and BlackJAX, with its answer and its memory.

python benchmarks/diagnostics.py [--size small|large|long|wide ...] [part of a name ...]
"""

import argparse
import math
import time
import warnings
from functools import partial
from pathlib import Path

import arviz
import blackjax.diagnostics as blackjax
import jax
import numpy as np
from arviz_stats.base import array_stats
from distributions import seconds
from scipy.signal import lfilter

import jaxmc as mc
from jaxmc import diagnostics as d

SIZES = {
    "small": (4, 1000, 10),
    "large": (4096, 1000, 20),
    "long": (4, 100_000, 5),
    "wide": (64, 100, 1000),
}
AXES = {"chain_axis": 0, "draw_axis": 1}
SLOW = 3  # Seconds. A peer that takes longer is timed once.


def cases(x):
    """Ours, ArviZ's, and BlackJAX's if it has one."""

    def matched(name, ours, theirs, peer=None, **options):
        function = partial(getattr(d, name), method=ours, **options)
        if ours == "tail":
            options = {"prob": (0.05, 0.95)}
        reference = partial(getattr(array_stats, name), method=theirs, **AXES, **options)
        return f"{name} {ours}", function, reference, peer

    def split(x):
        return blackjax.potential_scale_reduction(x.reshape(2 * len(x), -1, *x.shape[2:]))

    def bfmi(x):
        return np.stack([array_stats.bfmi(x[..., i]) for i in range(x.shape[2])], -1)

    yield matched("rhat", "rank", "rank", blackjax.rhat)
    yield matched("rhat", "split", "split", split)
    yield matched("rhat", "classic", "identity", blackjax.potential_scale_reduction)
    count = math.isqrt(len(x))
    ids = np.repeat(np.arange(count), len(x) // count)
    nested = partial(array_stats.rhat_nested, superchain_ids=ids, method="identity", **AXES)
    yield "nested_rhat", partial(d.nested_rhat, num_superchains=count), nested, None
    yield matched("ess", "bulk", "bulk", blackjax.ess_bulk)
    yield matched("ess", "tail", "tail", blackjax.ess_tail)
    yield matched("ess", "mean", "mean", blackjax.effective_sample_size)
    yield matched("ess", "sd", "sd")
    yield matched("ess", "quantile", "quantile", prob=0.3)
    yield matched("mcse", "mean", "mean")
    yield matched("mcse", "sd", "sd")
    yield matched("mcse", "quantile", "quantile", prob=0.3)
    yield "autocorrelation", d.autocorrelation, partial(array_stats.autocorr, axis=1), None
    yield "hdi", d.hdi, lambda x: array_stats.hdi(x, 0.9, axis=(0, 1)).T, None
    yield "ebfmi", d.ebfmi, bfmi, None
    tails = jax.vmap(blackjax.pareto_khat, -1)
    yield "pareto_k", d.pareto_k, partial(array_stats.pareto_khat, **AXES), tails


def summaries(x):
    """ArviZ's table has rank diagnostics, so the second row adds them to ours."""
    data = arviz.from_dict({"posterior": {"x": np.asarray(x)}})

    def table(x):
        return mc.Draws({"x": x}).summary().columns["sd"]

    def fuller(x):
        return (table(x), d.rhat(x), d.ess(x), d.ess(x, "tail"), d.mcse(x, "sd"))[0]

    def theirs(_):
        return arviz.summary(data, round_to="none")["sd"].to_numpy(float)

    yield "summary", table, theirs, None
    yield "summary and ranks", fuller, theirs, None


def with_memory(function):
    """The result, and the peak of resident memory above its level before, in bytes."""

    def read(field):
        lines = Path("/proc/self/status").read_text().splitlines()
        return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(field))

    Path("/proc/self/clear_refs").write_text("5")
    before, result = read("VmRSS"), jax.block_until_ready(function())
    return result, read("VmHWM") - before


def measure(name, ours, reference, peer, x):
    host, compiled = np.asarray(x), jax.jit(ours)
    own = [partial(ours, x)] + [partial(compiled, x)] * ("summary" not in name)
    peers = [partial(reference, host)] + (
        [partial(jax.jit(peer).lower(x).compile(), x)] if peer else []
    )
    found, memory = zip(*map(with_memory, own), strict=True)
    once, answers = [], []
    for function in peers:
        began = time.perf_counter()
        answers.append(jax.block_until_ready(function()))
        once.append(time.perf_counter() - began)
    times = iter(seconds(*own, *(f for f, t in zip(peers, once, strict=True) if t < SLOW)))
    own_times = [next(times) for _ in own]
    peer_times = [next(times) if t < SLOW else t for t in once]
    right = all(np.allclose(answer, answers[0], rtol=5e-3, atol=2e-4) for answer in found)
    cells = [
        " / ".join(f"{1e3 * t:,.3g}" if t < 1 else f"{1e3 * t:,.0f}" for t in ts)
        for ts in (own_times, peer_times)
    ]
    ratio = min(peer_times) / max(own_times)
    extra = f"{max(memory) / x.nbytes:.1f}x" if x.nbytes > 1e8 else ""
    print(
        f"| {name} | {' | '.join(cells)} | {ratio:.1f}x | {extra} | {'' if right else 'WRONG'}",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("names", nargs="*")
    parser.add_argument("--size", action="append", choices=SIZES)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    for size in options.size or SIZES:
        noise = np.random.default_rng(0).standard_normal(SIZES[size], np.float32)
        # AR(1) entries, from antithetic to slow.
        for i, rho in enumerate(np.linspace(-0.3, 0.9, noise.shape[2])):
            noise[:, 1:, i] *= math.sqrt(1 - rho**2)
            noise[..., i] = lfilter([1], [1, -rho], noise[..., i])
        x = jax.device_put(noise)
        print(f"\n{SIZES[size]}: ours plain / jit | ArviZ / BlackJAX | ratio | extra memory")
        for case in (*cases(x), *summaries(x)):
            if any(part in case[0] for part in options.names or [""]):
                measure(*case, x)


if __name__ == "__main__":
    main()
