"""Single chains that differ from the rest, in `(column, draw, chain)` arrays."""

import math

import numpy as np

from jaxmc.diagnostics.columns import Array, standardize
from jaxmc.diagnostics.estimators import mean_error

_DRAWS_SEEN = 32
_USUAL_MOVES = 16
_FAR = 6  # Standard deviations, of a usual chain and of its own.
_FAR_AMONG_MEANS = 18  # Median absolute deviations.
_DISTINCT_VALUES = 10  # With fewer, discrete chains can coincide by chance.


def some_draws(columns: Array) -> Array:
    """All that `suspect` looks at."""
    draws = columns.shape[1]
    return columns[:, np.linspace(0, draws - 1, min(draws, _DRAWS_SEEN)).astype(int)]


def suspect(columns: Array) -> Array:
    """Masks `(3, chain, column)` of chains that are stuck far off, frozen, and duplicated."""
    xp, draws, x = columns.__array_namespace__(), columns.shape[1], some_draws(columns)

    def usual(of_chains: Array) -> Array:
        return xp.sort(of_chains, axis=1)[:, of_chains.shape[1] // 2, None]

    deviation = standardize(x)[0]
    means, sds = deviation.mean(1), deviation.std(1)
    distance = abs(means - usual(means))
    limit = xp.maximum(_FAR * xp.maximum(sds, usual(sds)), _FAR_AMONG_MEANS * usual(distance))
    moves = (x[:, 1:] != x[:, :-1]).sum(1)
    mobile = usual(moves) >= min(_USUAL_MOVES, max(draws - 1, _DISTINCT_VALUES))
    masks = [mobile & (distance > limit), mobile & (moves == 0), _duplicated(x, means)]
    return xp.stack([mask.T for mask in masks])


def geweke(columns: Array, first: float, last: float) -> Array:
    """Geweke's (1992) z for each `(chain, column)`."""
    (width, draws, chains), xp = columns.shape, columns.__array_namespace__()
    rows = xp.moveaxis(standardize(columns)[0], 2, 0).reshape(chains * width, draws, 1)
    early, late = rows[:, : math.floor(first * draws)], rows[:, draws - math.floor(last * draws) :]
    error = xp.hypot(mean_error(_detrended(early)), mean_error(_detrended(late)))
    return ((early.mean((1, 2)) - late.mean((1, 2))) / error).reshape(chains, width)


def _detrended(rows: Array) -> Array:
    """A trend within a part would pass for autocorrelation, and hide itself."""
    time = np.linspace(-1, 1, rows.shape[1], dtype=rows.dtype)[:, None]
    return rows - time * (rows * time).sum(1, keepdims=True) / (time**2).sum()


def _duplicated(x: Array, means: Array) -> Array:
    """Equal chains have equal means, so they are neighbours in that order."""
    xp = x.__array_namespace__()
    order = xp.argsort(means, axis=1)
    if xp is np and np.diff(np.take_along_axis(x[:, -1], order, 1)).all():
        return np.zeros(means.shape, bool)
    x = xp.take_along_axis(x, order[:, None], 2)
    varied = (xp.diff(xp.sort(x, axis=1), axis=1) != 0).sum(1) + 1 >= _DISTINCT_VALUES
    same = xp.pad((x[..., 1:] == x[..., :-1]).all(1), ((0, 0), (1, 1)))
    return xp.take_along_axis(varied & (same[:, 1:] | same[:, :-1]), xp.argsort(order, axis=1), 1)
