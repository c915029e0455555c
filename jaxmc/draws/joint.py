"""The weighted density of two entries, on a table of cells."""

from typing import NamedTuple

import numpy as np
import scipy

from jaxmc.diagnostics import weighted
from jaxmc.diagnostics.columns import Array

_CELLS = 200
_DRAWS_FOR_A_RANGE = 2**16
_TAIL = 1e-3
_FARTHEST = 12  # In interquartile ranges.


class Joint(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    density: np.ndarray  # With the axes `(x, y)`.
    mass: np.ndarray  # Of each cell. What is outside the table is missing from the sum.

    def levels(self, masses: Array) -> np.ndarray:
        """The densities whose contours enclose these masses."""
        order = np.argsort(-self.density, axis=None)
        enclosed = self.mass.ravel()[order].cumsum()
        wanted = np.minimum(masses, enclosed[-1] * (1 - 1e-6))
        return self.density.ravel()[order[enclosed.searchsorted(wanted)]]


def weights_of(log_weights: Array | None, size: int) -> np.ndarray:
    if log_weights is None:
        return np.full(size, 1 / size)
    return np.exp(np.asarray(log_weights, float)).ravel()


def edges_for(x: np.ndarray, weights: np.ndarray, cells: int) -> np.ndarray:
    """Of equal cells that hold all but the far tails; or one for each value, if those are few."""
    some = np.random.default_rng(0).integers(len(x), size=_DRAWS_FOR_A_RANGE)
    some = some if len(x) > len(some) else np.arange(len(x))
    some = np.append(some[weights[some] > 0], weights.argmax())
    seen = x[some].astype(float)
    if not np.isfinite(seen).all():
        raise ValueError("A density needs draws that are all finite. See problems.")
    levels = np.array([_TAIL, 0.25, 0.75, 1 - _TAIL])
    first, lower, upper, last = weighted.quantile(seen[None], np.log(weights[some]), levels)[:, 0]
    if (seen == seen.round()).all():
        step = (last - first) // cells + 1
        return np.arange(first - 0.5, last + step, step)
    spread = upper - lower or last - first or abs(first) / 100
    low = max(first - spread / 2, lower - _FARTHEST * spread, seen.min())
    high = min(last + spread / 2, upper + _FARTHEST * spread, seen.max())
    return np.linspace(*((low, high) if low < high else (low - spread, high + spread)), cells + 1)


def cell_numbers(x: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """From 1, with 0 and `len(edges)` for what lies outside."""
    per_unit = (len(edges) - 1) * (1 - 1e-9) / (edges[-1] - edges[0])
    return np.fmin(np.fmax((x - edges[0]) * per_unit + 1, 0), len(edges)).astype(np.int32)


def table_of(numbers: list[np.ndarray], edges: list[np.ndarray], weights: np.ndarray) -> np.ndarray:
    """The mass in each cell, from both entries' `cell_numbers`."""
    rows, columns = (len(own) + 1 for own in edges)
    table = np.bincount(numbers[0] * columns + numbers[1], weights, rows * columns)
    return table.reshape(rows, columns)[1:-1, 1:-1]


def estimate_joint(x: np.ndarray, y: np.ndarray, log_weights: Array | None) -> Joint:
    """A histogram, smoothed by a kernel with the draws' own correlation, by Scott's rule."""
    pair, weights = [x.ravel(), y.ravel()], weights_of(log_weights, x.size)
    edges = [edges_for(own, weights, _CELLS) for own in pair]
    mass = table_of(list(map(cell_numbers, pair, edges)), edges, weights)
    places = np.indices(mass.shape).reshape(2, -1)
    covariance = np.cov(places, aweights=mass.ravel() + 1e-300, ddof=0)
    covariance = covariance * (weights @ weights) ** (1 / 3) + np.eye(2) / 16
    reach = np.ceil(4 * np.diag(covariance) ** 0.5).astype(int)
    offsets = np.moveaxis(np.indices(2 * reach + 1), 0, -1) - reach
    kernel = np.exp(-np.vecdot(offsets @ np.linalg.inv(covariance), offsets) / 2)
    # Dividing by the kernel's mass inside the table keeps the density up to a bound.
    smooth, inside = (_convolved(own, kernel) for own in (mass, np.ones_like(mass)))
    smooth = np.maximum(smooth / inside, 0)
    smooth *= mass.sum() / smooth.sum()
    (across, width), (up, height) = (((e[1:] + e[:-1]) / 2, e[1] - e[0]) for e in edges)
    return Joint(across, up, smooth / (width * height), smooth)


def _convolved(table: np.ndarray, kernel: np.ndarray) -> np.ndarray:
    full = np.add(table.shape, kernel.shape)
    result = scipy.fft.irfft2(scipy.fft.rfft2(table, full) * scipy.fft.rfft2(kernel, full), full)
    row, column = np.array(kernel.shape) // 2
    return result[row : row + table.shape[0], column : column + table.shape[1]]
