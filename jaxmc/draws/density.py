"""Weighted kernel density estimates that stay inside the range of the draws."""

import math
from typing import NamedTuple

import numpy as np

from jaxmc.diagnostics import weighted
from jaxmc.diagnostics.columns import Array, as_columns, pooled
from jaxmc.draws.cloud import Cloud

_BINS = 2**13
_BINS_PER_BANDWIDTH = 16
_TAIL = 1e-4
_FARTHEST = 200  # In interquartile ranges.
_DRAWS_PER_ATOM = 20
_MOST_ATOMS = 32
_REACH = 5  # Of the kernel, in bandwidths.


class Density(NamedTuple):
    """For a discrete entry, `x` lists its values and `density` holds their probabilities."""

    x: np.ndarray
    density: np.ndarray


def estimate_density(entries: Cloud, ess: Array, points: int) -> Density:
    """Of one array of draws. Both results have the axes `(point, *shape)`."""
    shape, x = entries.values.shape[2:], np.asarray(pooled(as_columns(entries.values)))
    weights = np.ones(x.shape[1])
    if entries.log_weights is not None:
        weights = np.exp(np.asarray(entries.log_weights, float)).T.ravel()
    x, weights = x.compress(weights > 0, 1), weights[weights > 0] / weights.sum()
    if not (x.size and np.isfinite(x).all()):
        raise ValueError("A density needs draws that are all finite. See problems.")
    if x.dtype.kind != "f" or _has_few_values(x):
        atoms = np.unique(x)
        masses = [np.bincount(atoms.searchsorted(row), weights, len(atoms)) for row in x]
        parts = [(atoms, mass) for mass in masses]
    else:
        counts = np.fmax(np.ravel(ess), 2)
        parts = [
            _smooth(r.astype(float), weights, n, points) for r, n in zip(x, counts, strict=True)
        ]
    return stack_entries(parts, shape)


def stack_entries(parts: list[tuple[Array, Array]], shape: tuple[int, ...]) -> Density:
    return Density(*(np.stack(side, -1).reshape(-1, *shape) for side in zip(*parts, strict=True)))


def _has_few_values(x: np.ndarray) -> bool:
    most = max(min(_MOST_ATOMS, x.shape[1] // _DRAWS_PER_ATOM), 1)
    return all(len(np.unique(part)) <= most for part in (x[0, :1000], x))


def _smooth(x: np.ndarray, weights: np.ndarray, ess: float, points: int) -> tuple[Array, Array]:
    """The ends of the range count as boundaries, so a bound needs no declaring."""
    levels = np.array([_TAIL, 0.25, 0.75, 1 - _TAIL])
    some = slice(None, None, max(int(ess * _TAIL), 1))
    first, lower, upper, last = weighted.quantile(x[None, some], np.log(weights[some]), levels)[
        :, 0
    ]
    spread = upper - lower or last - first or np.ptp(x)
    if not spread:
        raise ValueError("An entry is constant, so it has no density. Name the others one by one.")
    low = max(x.min(), first - spread / 2, lower - _FARTHEST * spread)
    high = min(x.max(), last + spread / 2, upper + _FARTHEST * spread)
    per_unit = _BINS * (1 - 1e-9) / (high - low)
    mass = np.bincount(
        ((x - low) * per_unit + 1).clip(0, _BINS + 1).astype(int), weights, _BINS + 2
    )[1:-1]
    width = _bandwidth(mass / mass.sum(), ess, spread * per_unit)
    merged = 2 ** int(math.log2(max(width / _BINS_PER_BANDWIDTH, 1)))
    mass, width = mass.reshape(-1, merged).sum(1), width / merged
    edges, step = np.linspace(low, high, len(mass) + 1, retstep=True)
    offsets = np.arange(-math.ceil(_REACH * width), math.ceil(_REACH * width) + 1) / width
    kernel = np.exp(-(offsets**2) / 2)

    def local_sum(y: np.ndarray, power: int) -> np.ndarray:
        return np.convolve(y, kernel * offsets**power)[len(kernel) // 2 :][: len(y)]

    # A local linear fit has no first-order bias at a boundary; this form of it stays positive
    # (Jones and Foster 1996).
    a0, a1, a2 = (local_sum(np.ones_like(mass), power) for power in range(3))
    flat = local_sum(mass, 0) / a0
    linear = (a2 * a0 * flat - a1 * local_sum(mass, 1)) / (a0 * a2 - a1**2)
    smoothed = flat * np.exp(linear / np.where(flat > 0, flat, 1) - 1)
    smoothed *= mass.sum() / smoothed.sum() / step
    # Half of the points are spread evenly and half follow the mass, so narrow peaks keep theirs.
    progress = np.linspace(0, 1, len(edges)) + np.append(0, smoothed.cumsum() / smoothed.sum())
    at = np.interp(np.linspace(0, progress[-1], points), progress, edges)
    return at, np.interp(at, edges[1:] - step / 2, smoothed)


def _bandwidth(mass: np.ndarray, ess: float, quartile_range: float) -> float:
    """In bins: Silverman's rule, narrowed by Sheather and Jones's (1991) plug-in equation."""
    bins = np.arange(_BINS)
    sd = math.sqrt(mass @ (bins - mass @ bins) ** 2)
    width = widest = max(1.06 * min(sd, quartile_range / 1.349) * ess**-0.2, 1)
    frequency = np.pi * np.arange(_BINS + 1) / _BINS
    power = abs(np.fft.rfft(np.concatenate([mass, mass[::-1]]))) ** 2 / (2 * _BINS)
    power *= frequency**4
    for _ in range(8):
        pilot = 1.17 * width * ess ** (2 / 35)  # Their ratio for a normal density.
        kept = slice(int(8 / pilot / frequency[1]) + 2)
        roughness = power[kept] @ np.exp(-((frequency[kept] * pilot) ** 2) / 2)
        width = np.clip((2 * math.sqrt(math.pi) * ess * roughness + 1e-300) ** -0.2, 1, widest)
    return float(width)
