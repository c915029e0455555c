"""Effective sample size and split R-hat, of `(column, draw, chain)` arrays.

Both follow Vehtari, Gelman, Simpson, Carpenter and Bürkner (2021), without rank normalization.
Where they are undefined, as for constant or infinite draws, they are NaN.
"""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from jaxmc.diagnostics.columns import Array, standardize, sum_of_squares

FEWEST_DRAWS = 4

# Well-mixed chains need only their first few lags, which cost far less than an FFT.
_DIRECT_LAGS = (8, 24, 96)


class SplitChains:
    """Each chain cut in two, with the variance split into parts within and between the halves.

    A NumPy `deviation` is overwritten: fresh memory costs more here than the arithmetic does.
    """

    def __init__(self, deviation: Array) -> None:
        self.xp = xp = deviation.__array_namespace__()
        width, draws, chains = deviation.shape
        self.length = n = draws // 2
        if draws % 2:
            deviation = xp.concatenate([deviation[:, :n], deviation[:, n + 1 :]], axis=1)
        halves = deviation.reshape(width, 2, n, chains)
        self.means = halves.sum(2) / n
        halves -= self.means[:, :, None]
        self.centred = halves
        self.between = self.means.var((1, 2), ddof=1)
        biased_within = sum_of_squares(self.centred) / (2 * n * chains)
        self.within = biased_within * n / (n - 1)
        self.total = biased_within + self.between

    def rhat(self) -> Array:
        return self.xp.sqrt(self.total / self.within)

    def ess(self) -> Array:
        size = 2 * self.length * self.centred.shape[-1]
        return size / self.xp.maximum(self._autocorrelation_time(), 1 / math.log10(size))

    def _autocorrelation_time(self) -> Array:
        if self.length < 5:  # Too few lags to sum, but the halves' means still show their variance.
            return self.length * self.between / self.total
        lags = 2 * ((self.length - 1) // 2)
        if self.xp is not np:
            return self._sum_lags(_all_lags(self.centred)[:, :lags], slice(None))[0]
        time = np.empty_like(self.total)
        pending, covariance = np.arange(len(time)), np.empty((len(time), 0), time.dtype)
        for count in [count for count in _DIRECT_LAGS if count < lags] + [lags]:
            centred = self.centred if len(pending) == len(time) else self.centred[pending]
            if count <= _DIRECT_LAGS[-1]:
                more = _some_lags(centred, covariance.shape[1], count)
                covariance = np.concatenate([covariance, more], axis=1)
            else:
                covariance = _all_lags(centred)[:, :count]
            time[pending], ended = self._sum_lags(covariance, pending)
            pending, covariance = pending[~ended], covariance[~ended]
            if not len(pending):
                break
        return time

    def _sum_lags(self, covariance: Array, which: Array) -> tuple[Array, Array]:
        """Geyer's (1992) initial monotone sequence, and whether it ended within these lags."""
        xp = self.xp
        rho = 1 - (self.within[which, None] - covariance) / self.total[which, None]
        even = xp.concatenate([xp.ones_like(rho[:, :1]), rho[:, 2::2]], axis=1)
        pairs = even + rho[:, 1::2]
        monotone = xp.minimum.accumulate(pairs, axis=1)
        last = xp.sum(monotone[:, :-1] > 0, axis=1, keepdims=True)
        index = xp.arange(pairs.shape[1])
        tail = xp.where((even > 0) | (pairs >= 0), even, 0)
        terms = xp.where(index < last, 2 * monotone, xp.where(index == last, tail, 0))
        return xp.where(xp.isnan(pairs[:, 0]), xp.nan, terms.sum(1) - 1), ~(monotone[:, -1] > 0)


def ess_of_mean(columns: Array) -> Array:
    return _undefined(columns) if _too_short(columns) else _split(columns).ess()


def ess_of_sd(columns: Array) -> Array:
    """The effective sample size of (x - mean)²."""
    if _too_short(columns):
        return _undefined(columns)
    return SplitChains(standardize(columns)[0] ** 2).ess()


def rhat(columns: Array) -> Array:
    return _undefined(columns) if _too_short(columns) else _split(columns).rhat()


def _split(columns: Array) -> SplitChains:
    return SplitChains(standardize(columns)[0])


def _too_short(columns: Array) -> bool:
    return bool(columns.shape[1] < FEWEST_DRAWS)


def _undefined(columns: Array) -> Array:
    return columns[:, 0, 0] * math.nan


def _some_lags(centred: np.ndarray, first: int, stop: int) -> np.ndarray:
    """The autocovariances at lags `first` to `stop - 1`, averaged over half chains."""
    width, _, n, chains = centred.shape
    flat, reach = centred.reshape(width, 2, n * chains), stop * chains

    def products(x: np.ndarray) -> np.ndarray:
        shifted = sliding_window_view(x, x.shape[2] - reach, axis=2)
        return np.vecdot(shifted[:, :, first * chains : reach : chains], shifted[:, :, :1]).sum(1)

    # The last draws have partners only at the shorter lags, so they get zeros for the others.
    end = flat[:, :, -reach:]
    padded_end = np.concatenate([end, np.zeros_like(end)], axis=2)
    return (products(flat) + products(padded_end)) / (2 * n * chains)


def _all_lags(centred: Array) -> Array:
    xp, n = centred.__array_namespace__(), centred.shape[2]
    padded = 1 << (2 * n - 1).bit_length()
    spectrum = xp.fft.rfft(centred, padded, axis=2)
    power = (spectrum.real**2 + spectrum.imag**2).mean((1, 3))
    return xp.fft.irfft(power, padded, axis=1)[:, :n] / n
