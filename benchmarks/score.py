"""One judge for every library: ArviZ's ESS, and the reference moments."""

import json
from pathlib import Path

import arviz
import numpy as np

REFERENCE = json.loads(Path(__file__).with_name("reference_moments.json").read_text())


def smallest_ess(values):
    """The smallest multi-chain ESS over all parameters, of x and of (x - mean)²."""
    found = []
    for leaf in values.values():
        leaf = np.asarray(leaf)
        for x in np.moveaxis(leaf.reshape(*leaf.shape[:2], -1), -1, 0):
            x = x.astype(float)
            found += [float(arviz.ess(y, method="mean")) for y in (x, (x - x.mean()) ** 2)]
    return float(np.min(found))


def errors(values, moments):
    """The worst error of a mean, in reference sds, and the worst relative error of an sd."""
    of_mean, of_sd = [], []
    for name, reference in moments.items():
        x, sd = np.asarray(values[name]), np.asarray(reference["sd"])
        of_mean.append(np.max(abs(x.mean((0, 1), dtype=float) - reference["mean"]) / sd))
        of_sd.append(np.max(abs(x.std((0, 1), dtype=float) / sd - 1)))
    return float(np.max(of_mean)), float(np.max(of_sd))


def is_right(values, moments):
    return all(error <= 0.1 for error in errors(values, moments))
