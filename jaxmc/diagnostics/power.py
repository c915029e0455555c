"""How far a marginal moves when one factor of the posterior is raised to a power near one.

It is the slope of the cumulative Jensen-Shannon distance by log₂ of the power (Kallioinen,
Paananen, Bürkner and Vehtari 2024), in the limit, where no weights need smoothing.
"""

import math

import numpy as np

from jaxmc.diagnostics.columns import pooled

_GROUPS = 8


def power_sensitivity(columns: np.ndarray, factors: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """`(2, factor, column)`: the slopes, and their errors by a jackknife over runs of draws.

    `factors` are logs, as `(factor, chain, draw)`, and `weights` are `(chain, draw)`.
    """
    groups = np.arange(weights.size) * _GROUPS // weights.size
    kept = np.flatnonzero(weights > 0)
    groups, weights = groups[kept], weights.ravel()[kept].astype(float)
    factors = factors.reshape(len(factors), -1)[:, kept].astype(float)
    result = np.empty((2, len(factors), len(columns)))
    for i, x in enumerate(pooled(columns.swapaxes(1, 2))[:, kept]):
        order = np.argsort(x)
        rows = x[order].astype(float), factors[:, order], weights[order]
        others = (np.flatnonzero(groups[order] != group) for group in range(_GROUPS))
        without = [_slopes(*(row.take(own, -1) for row in rows)) for own in others]
        result[:, :, i] = _slopes(*rows), np.std(without, 0) * math.sqrt(_GROUPS - 1)
    return result


def _slopes(x: np.ndarray, factors: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The larger of those of x, which is in order, and of -x."""
    weights = weights / weights.sum()
    # The distance is relative to the range, which far draws of next to no weight must not stretch.
    gaps = np.diff(x) * (abs(np.cumsum(weights)[:-1] - 0.5) < 0.5 - (weights @ weights) / 2)
    if not gaps.any():
        return np.zeros(len(factors))
    pulls, slopes = weights * (factors - (factors @ weights)[:, None]), []
    for way in (1, -1):  # Summing from each end keeps its tiny shares exact.
        change, share = (np.cumsum(terms[..., ::way], -1)[..., :-1] for terms in (pulls, weights))
        slopes.append(change**2 @ (gaps[::way] / share) / (gaps[::way] * share).sum())
    return np.sqrt(np.maximum(*slopes) * math.log(2) / 8)
