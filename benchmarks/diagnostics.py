"""Each diagnostic against ArviZ and BlackJAX, on AR(1) entries from antithetic to slow."""

import math
from functools import partial

import arviz
import blackjax.diagnostics as blackjax
import jax
import numpy as np
from arviz_stats.base import array_stats
from measure import close, race
from scipy.signal import lfilter

import jaxmc as mc
from jaxmc import diagnostics as d

SHAPES = [(4, 1000, 10), (1024, 1000, 5), (4, 100_000, 5), (64, 100, 300)]
AXES = {"chain_axis": 0, "draw_axis": 1}


def functions(x):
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
    yield "pareto_k", d.pareto_k, partial(array_stats.pareto_khat, prob=0.05, **AXES), tails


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


def autoregressive(shape):
    noise = np.random.default_rng(0).standard_normal(shape, np.float32)
    for i, rho in enumerate(np.linspace(-0.3, 0.9, shape[2])):
        noise[:, 1:, i] *= math.sqrt(1 - rho**2)
        noise[..., i] = lfilter([1], [1, -rho], noise[..., i])
    return jax.device_put(noise)


def cases(mode):
    for shape in SHAPES:
        x, size = autoregressive(shape), " x ".join(f"{n:,}" for n in shape)
        for name, ours, reference, peer in (*functions(x), *summaries(x)):
            peers = {"ArviZ": partial(reference, np.asarray(x))}
            peers |= {"BlackJAX, jitted": partial(jax.jit(peer), x)} if peer else {}
            ways = {"": ours}
            if "summary" not in name and shape in SHAPES[:2]:
                ways[", under jit"] = jax.jit(ours)
            for way, own in ways.items():
                yield (
                    f"{name}, {size}{way}",
                    partial(race, partial(own, x), peers, close(5e-3, 2e-4)),
                )
