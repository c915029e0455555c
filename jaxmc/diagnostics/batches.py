"""Moments, ESS and R-hat of every step, from sums over consecutive batches of each chain.

The means of the batches form a shorter chain with the same grand mean, so the sum of their
autocovariances gives that mean's variance. Memory does not depend on the number of steps.
"""

import math
from typing import NamedTuple

import numpy as np

from jaxmc.diagnostics.columns import Array
from jaxmc.diagnostics.health import Health, differences, judge
from jaxmc.diagnostics.mixing import (
    FEWEST_DRAWS,
    SplitChains,
    autocovariance,
    monotone_sequence,
    scale_reduction,
)
from jaxmc.diagnostics.suspects import suspect
from jaxmc.parallel import thread_map

_BATCHES_OF_ALL_CHAINS = 2**14
_BATCHES_OF_ALL_ENTRIES = 2**24
_BATCHES_PER_CHAIN = (24, 1024)
_FEW_BATCHES = 32  # Their lags need no FFT, which devices cannot share.
_ROUNDING = 1e-5
_TILE = 2**16
_LONG_COLUMN = 2**22
_MANY_NUMBERS = 2**26


class Frame(NamedTuple):
    """For each entry, where and in what steps to measure it, so that float32 holds its powers."""

    origin: Array
    unit: Array

    def measure(self, x: Array) -> Array:
        """Of `(entry, chain)`."""
        return (x - self.origin[:, None]) / self.unit[:, None]


class Sums(NamedTuple):
    """Of the powers of the measured entries."""

    lower: Array  # `(batch, power, entry, chain)`, of the first and second.
    higher: Array  # `(power, entry, chain)`, of the third and fourth.


class Figures(NamedTuple):
    """One for each entry."""

    mean: Array
    sd: Array
    ess: Array
    ess_sd: Array
    rhat: Array
    disagreement: Array
    drift: Array
    drift_ratio: Array

    def health(self, batches: int, chains: int) -> Health:
        with np.errstate(all="ignore"):
            gap = np.spacing(abs(self.mean)) / self.sd
        return judge([np.fmin(self.ess, self.ess_sd), *self[4:], gap], batches, chains)


def frame_around(x: Array) -> Frame:
    """From `(entry, chain)`."""
    xp = x.__array_namespace__()
    origin = x[:, 0] + (x - x[:, :1]).mean(1)  # Exact for a constant.
    reach = abs(x - origin[:, None]).max(1)
    return Frame(origin, xp.where(reach > 0, reach, xp.where(origin == 0, 1, abs(origin))))


def batch_count(entries: int, chains: int) -> int:
    """Few chains need more batches each for a precise ESS."""
    total = min(_BATCHES_OF_ALL_CHAINS, _BATCHES_OF_ALL_ENTRIES // entries)
    return int(np.clip(total // chains // 2 * 2, *_BATCHES_PER_CHAIN))


def batch_size(steps: int, count: int) -> int:
    """The least power of two with which `count` batches hold `steps`."""
    return 1 << (-(-max(steps, 1) // count) - 1).bit_length()


def whole_batches(count: int, steps: int) -> int:
    return steps // batch_size(steps, count)


def figures(frame: Frame, sums: Sums, steps: int) -> Figures:
    xp, (count, _, _, chains) = sums.lower.__array_namespace__(), sums.lower.shape
    size, whole, total = batch_size(steps, count), whole_batches(count, steps), steps * chains
    first, second = sums.lower.sum(0).mean(-1) / steps
    third, fourth = sums.higher.mean(-1) / steps
    variance = xp.maximum(second - first**2, 0)
    mean = frame.origin + frame.unit * first
    sd = frame.unit * (variance * total / max(total - 1, 1)) ** 0.5
    if whole < FEWEST_DRAWS:
        return Figures(mean, sd, *[mean * math.nan] * 6)

    def effective_size(of_batches: Array, of_steps: Array) -> Array:
        """From the means of the batches, and the variance of single steps."""
        time = size * _long_run_variance(of_batches) / xp.where(of_steps > 0, of_steps, math.nan)
        return total / xp.maximum(time, 1 / math.log10(total))

    means, squares = (sums.lower[:whole, i].swapaxes(0, 1) / size for i in (0, 1))
    squares -= 2 * first[:, None, None] * means
    central_fourth = fourth - 4 * first * third + 6 * first**2 * second - 3 * first**4
    # The squares of a two-valued entry can be constant, and then their spread is all rounding.
    spread = central_fourth - variance**2
    ess_sd = effective_size(squares, spread * (spread > _ROUNDING * fourth))
    del squares
    ess = effective_size(means, variance)
    rhat = _split_rhat(sums.lower, round(steps / size / 2), size, steps)
    return Figures(mean, sd, ess, ess_sd, rhat, *differences(SplitChains(means), variance**0.5))


def odd_chains(sums: Sums, steps: int) -> Array:
    """The masks of `suspect`; a chain that never moves is frozen in every entry."""
    means = sums.lower[: whole_batches(len(sums.lower), steps), 0].swapaxes(0, 1)
    stuck, frozen, duplicated = suspect(means)
    frozen |= (means == means[:, :1]).all((0, 1))[:, None]
    return means.__array_namespace__().stack([stuck, frozen, duplicated])


def are_many(entries: int, draws: int) -> bool:
    """Whether so many draws, of all chains together, are better checked by their batches."""
    return draws > _LONG_COLUMN or entries * draws > _MANY_NUMBERS


def examine_batches(leaves: list[np.ndarray]) -> Health:
    """`health.examine` in one pass, with no copy of the draws."""
    _, steps, chains = leaves[0].shape
    count = batch_count(sum(map(len, leaves)), chains)
    with np.errstate(all="ignore"):
        each = [figures(*_sums_of(x, count), steps) for x in leaves if len(x)]
    joined = Figures(*map(np.concatenate, zip(*each, strict=True)))
    return joined.health(whole_batches(count, steps), chains)


def _sums_of(columns: np.ndarray, count: int) -> tuple[Frame, Sums]:
    (entries, steps, chains), dtype = columns.shape, np.result_type(columns, np.float32)
    frame, size = frame_around(columns[:, -1].astype(dtype)), batch_size(steps, count)
    sums = Sums(np.zeros((count, 2, entries, chains), dtype), np.zeros((2, entries, chains), dtype))
    width = max(1, _TILE // (entries * size))

    def add(first: int) -> None:
        own = slice(first, first + width)
        for batch, start in enumerate(range(0, steps, size)):
            with np.errstate(all="ignore"):
                x = np.subtract(
                    columns[:, start : start + size, own].swapaxes(1, 2),
                    frame.origin[:, None, None],
                    order="C",
                )
                x /= frame.unit[:, None, None]
                square = x * x
                sums.lower[batch, :, :, own] = np.einsum("ecs->ec", x), np.vecdot(x, x)
                sums.higher[:, :, own] += np.vecdot(square, x), np.vecdot(square, square)

    thread_map(add, range(0, chains, width))
    return frame, sums


def _long_run_variance(x: Array) -> Array:
    """The variance of the mean of `(entry, batch, chain)`, times their number.

    The lags are about the grand mean. About each chain's own, so few batches would bias them.
    """
    xp, (_, count, chains) = x.__array_namespace__(), x.shape
    x = x - x.mean(2).mean(1)[:, None, None]
    if count > _FEW_BATCHES:
        covariance = autocovariance(x[:, None])
    else:
        products = [xp.vecdot(x[:, lag:], x[:, : count - lag]).sum(1) for lag in range(count)]
        covariance = xp.stack(products, 1) / (count * chains)
    rho = xp.pad(covariance / covariance[:, :1], ((0, 0), (0, 2 + count % 2)))
    return covariance[:, 0] * (monotone_sequence(rho)[0].sum(1) - 1)


def _split_rhat(lower: Array, middle: int, size: int, steps: int) -> Array:
    """With the chains cut between the two batches nearest their middle."""
    xp, early = lower.__array_namespace__(), middle * size
    halves = [lower[:middle].sum(0) / early, lower[middle:].sum(0) / (steps - early)]
    means, squares = xp.stack(halves, axis=2)
    within = xp.maximum(squares - means**2, 0).mean((1, 2)) * steps / (steps - 2)
    return scale_reduction(within, means.var((1, 2), ddof=1), steps / 2)
