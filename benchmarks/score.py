"""One judge for every library: ArviZ's ESS, and the reference moments."""

import json
import math
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import arviz
import jax
import numpy as np

SIMULATED_PATH = Path(__file__).with_name("reference_simulated.json")
REFERENCE = json.loads(SIMULATED_PATH.with_name("reference_moments.json").read_text())
REFERENCE |= json.loads(SIMULATED_PATH.read_text())
_MANY_CHAINS = 1024
_SLOWEST = 8


def constrained(target, free):
    """From `(chain, draw, coordinate)`."""
    position = jax.vmap(lambda x: target.space.constrain(x)[0])(free.reshape(-1, free.shape[-1]))
    return {k: np.asarray(x).reshape(free.shape[:2] + x.shape[1:]) for k, x in position.items()}


def smallest_ess(values):
    """The smallest multi-chain ESS over all parameters, of x and of (x - mean)²."""

    def of_entry(x):
        x = x.astype(float)
        return min(float(arviz.ess(y, method="mean")) for y in (x, (x - x.mean()) ** 2))

    leaves = [np.reshape(leaf, (*leaf.shape[:2], -1)) for leaf in map(np.asarray, values.values())]
    entries = [x for leaf in leaves for x in np.moveaxis(leaf, -1, 0)]
    if len(leaves[0]) >= _MANY_CHAINS:
        slowness = np.concatenate(list(map(_slowness, leaves)))
        entries = [entries[i] for i in np.argsort(-slowness)[:_SLOWEST]]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        sizes = pool.map(of_entry, (x for x in entries if np.ptp(x) != 0))
        return float(np.min(list(sizes) or [np.nan]))


def _slowness(leaf):
    """One over each entry's ESS per chain, which the means of many chains give to a few percent."""

    def share(x):
        between = x.mean(1).var(0, dtype=float)
        return between / (between + x.var(1).mean(0, dtype=float))

    deviation = leaf - leaf.mean(1).mean(0, dtype=float).astype(leaf.dtype)
    return np.fmax(share(deviation), share(deviation**2))


def errors(values, moments):
    """The worst error of a mean, in reference sds, and the worst relative error of an sd."""
    of_mean, of_sd = [], []
    for name, reference in moments.items():
        x, sd = np.asarray(values[name]), np.asarray(reference["sd"])
        of_mean.append(np.max(abs(x.mean((0, 1), dtype=float) - reference["mean"]) / sd))
        of_sd.append(np.max(abs(x.std((0, 1), dtype=float) / sd - 1)))
    return float(np.max(of_mean)), float(np.max(of_sd))


def is_right(values, moments, ess=math.inf):
    """A run that was cut short is allowed the Monte Carlo error of its `ess`."""
    return all(error <= max(0.1, 5 / ess**0.5) for error in errors(values, moments))
