"""The variance of chains within and between them, and its correlation over time.

Where a result is undefined, as for constant or infinite draws, it is NaN.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from jaxmc.derivatives import detached, differentiated_as, moving_as
from jaxmc.diagnostics.columns import Array, centre_chains, spectrum, sum_of_squares, without_middle
from jaxmc.diagnostics.scores import Scores, split_changes

FEWEST_DRAWS = 4

# Well-mixed chains need only their first few lags, which cost far less than an FFT.
_DIRECT_LAGS = (8, 24, 96)
_SMALL = 2**16  # With so few numbers, each stage costs as much as the FFT.
_MIXED = 0.1  # The variance between halves, over that within them.
_FLOOR = 2


class SplitChains:
    """Each chain cut in two, with the variance split into parts within and between the halves.

    A NumPy `deviation` is overwritten: fresh memory costs more here than the arithmetic does.
    """

    def __init__(self, deviation: Array, scores: Scores | None = None) -> None:
        self.xp = deviation.__array_namespace__()
        width, draws, chains = deviation.shape
        self.length = n = draws // 2
        halves = without_middle(deviation).reshape(width, 2, n, chains)
        self.means, self.centred = centre_chains(halves)
        self.between = self.means.var((1, 2), ddof=1)
        biased_within = sum_of_squares(self.centred) / (2 * n * chains)
        self._covariance_change: Array = 0
        self._is_scored, self._mixed = scores is not None, self.between < _MIXED * biased_within
        if scores is not None:
            change, self._covariance_change = split_changes(
                scores, self.means, self.centred, self._mixed
            )
            self.between += change
            biased_within += self._covariance_change[:, 0]
        self.within = biased_within * n / (n - 1)
        self.total = biased_within + self.between

    def rhat(self) -> Array:
        return scale_reduction(self.within, self.between, self.length)

    def ess(self) -> Array:
        size = 2 * self.length * self.centred.shape[-1]
        return size / self.xp.maximum(self._autocorrelation_time(), 1 / math.log10(size))

    def _autocorrelation_time(self) -> Array:
        if self.length < 5:  # Too few lags to sum, but the halves' means still show their variance.
            return self.length * self.between / self.total
        lags = 2 * ((self.length - 1) // 2)
        if self.xp is not np:
            covariance = autocovariance(self.centred) + self._covariance_change
            return self._sum_lags(covariance[:, :lags], slice(None))[0]
        time = np.empty_like(self.total)
        pending, covariance = np.arange(len(time)), np.empty((len(time), 0), time.dtype)
        stages = [count for count in _DIRECT_LAGS if count < lags and self.centred.size > _SMALL]
        for count in [*stages, lags]:
            centred = self.centred if len(pending) == len(time) else self.centred[pending]
            if count <= _DIRECT_LAGS[-1]:
                more = _some_lags(centred, covariance.shape[1], count)
                covariance = np.concatenate([covariance, more], axis=1)
            else:
                covariance = autocovariance(centred)[:, :count]
            time[pending], ended = self._sum_lags(covariance, pending)
            pending, covariance = pending[~ended], covariance[~ended]
            if not len(pending):
                break
        return time

    def _sum_lags(self, covariance: Array, which: Array) -> tuple[Array, Array]:
        """The autocorrelation time, and whether its sum ended within these lags."""
        xp = self.xp
        rho = 1 - (self.within[which, None] - covariance) / self.total[which, None]
        terms, pairs, monotone = monotone_sequence(rho)
        time = terms.sum(1) - 1
        if self._is_scored:
            # Once the lags are down to their noise, the lowest stands for all later ones. Its
            # derivative would be that noise many times over, so those keep their share instead.
            floor = (monotone < pairs) & (monotone < _FLOOR * (self.between / self.total)[:, None])
            rest = time - (terms * (floor & self._mixed[:, None])).sum(1)
            time = moving_as(time, rest * detached(xp.where(2 * rest > time, time / rest, 1)))
        return xp.where(xp.isnan(pairs[:, 0]), xp.nan, time), ~(monotone[:, -1] > 0)


def monotone_sequence(rho: Array) -> tuple[Array, Array, Array]:
    """Geyer's (1992), from an even number of lags: terms whose sum is one more than the
    autocorrelation time; the sums of the pairs of lags; and their running minimum."""
    xp = rho.__array_namespace__()
    even = xp.concatenate([xp.ones_like(rho[:, :1]), rho[:, 2::2]], axis=1)
    pairs = even + rho[:, 1::2]
    monotone = _running_minimum(pairs)
    last = xp.sum(monotone[:, :-1] > 0, axis=1, keepdims=True)
    index = xp.arange(pairs.shape[1])
    tail = xp.where((even > 0) | (pairs >= 0), even, 0)
    return xp.where(index < last, 2 * monotone, xp.where(index == last, tail, 0)), pairs, monotone


def scale_reduction(within: Array, between: Array, length: float) -> Array:
    """R-hat, from the mean variance of chains and the variance of their means."""
    return ((length - 1) / length + between / within) ** 0.5


def autocovariance(centred: Array) -> Array:
    """Of `(column, half, draw, chain)` at every lag, averaged over halves and chains."""
    xp, (_, halves, n, chains), waves = (
        centred.__array_namespace__(),
        centred.shape,
        spectrum(centred),
    )
    power = (waves.real**2 + waves.imag**2).sum(1) @ xp.ones(chains, centred.dtype)
    return xp.fft.irfft(power, axis=1)[:, :n] / (halves * n * chains)


def _running_minimum(x: Array) -> Array:
    def by_places(x: jax.Array) -> jax.Array:
        """Its derivative compiles far faster than that of `cummin`."""
        is_least = x <= jax.lax.cummin(jax.lax.stop_gradient(x), 1)
        return jnp.take_along_axis(x, jax.lax.cummax(is_least * jnp.arange(x.shape[1]), 1), 1)

    if isinstance(x, np.ndarray):
        return np.minimum.accumulate(x, axis=1)
    return differentiated_as(partial(jax.lax.cummin, axis=1), by_places)(x)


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
