"""Everything that the stopping rule and `Draws.problems` ask of each column, in one pass."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy

from jaxmc.diagnostics.columns import Array, map_columns, resolution, standardize
from jaxmc.diagnostics.mixing import SplitChains

GOOD_RHAT = 1.01

# The chance that healthy chains fail a test, shared among all columns.
_FALSE_ALARM = 1e-4
_BATCHES = 4
# Batches not much longer than the autocorrelation time understate a chain's own noise.
_CORRELATION_ALLOWANCE = 2.0
_NEGLIGIBLE_DRIFT = 0.05


class Health(NamedTuple):
    """One entry per column."""

    ess: np.ndarray  # The smaller of the ESS of x and of (x - mean)².
    rhat: np.ndarray
    disagrees: np.ndarray  # Chains differ by more than their own fluctuation explains.
    drifts: np.ndarray  # The chains' two halves differ, all in one direction.
    resolution: np.ndarray  # The gap between neighbouring floats, in standard deviations.


def examine(leaves: list[np.ndarray]) -> Health:
    """Examine arrays of `(column, draw, chain)`, each with at least four draws."""
    return judge(map_columns(_statistics, *leaves), *leaves[0].shape[1:])


def judge(statistics: Sequence[np.ndarray], draws: int, chains: int) -> Health:
    """From the ESS, R-hat, the `differences` among so many draws, and the resolution."""
    ess, rhat, disagreement, drift, drift_ratio, gap = statistics

    def is_beyond_chance(matters: np.ndarray, ratio: np.ndarray, *degrees: int) -> np.ndarray:
        if not (matters := matters & (ratio > 1)).any():  # Spares a slow import.
            return matters
        return matters & (ratio > scipy.special.fdtri(*degrees, 1 - _FALSE_ALARM / len(ess)))

    degrees = 2 * chains - 1, 2 * chains * (min(_BATCHES, draws // 2) - 1)
    disagrees = is_beyond_chance(rhat > GOOD_RHAT, disagreement / _CORRELATION_ALLOWANCE, *degrees)
    drifts = is_beyond_chance(drift > _NEGLIGIBLE_DRIFT, drift_ratio, 1, chains - 1)
    return Health(ess, rhat, disagrees, drifts, gap)


def differences(split: SplitChains, spread: Array) -> tuple[Array, Array, Array]:
    """How far the chains disagree; and their common drift, over `spread` and over its noise."""
    width, _, n, chains = split.centred.shape
    batches = min(_BATCHES, n)
    kept = split.centred[:, :, : n - n % batches]
    batch_means = kept.reshape(width, 2, batches, n // batches, chains).mean(3)
    disagreement = batches * split.between / batch_means.var(2, ddof=1).mean((1, 2))
    change = split.means[:, 1] - split.means[:, 0]
    drift_ratio = (chains - 1) * change.mean(1) ** 2 / change.var(1)
    return disagreement, abs(change.mean(1)) / spread, drift_ratio


def frozen_chains(leaves: list[np.ndarray]) -> np.ndarray:
    """The indices of chains that never move."""
    suspects = np.flatnonzero(np.all([(x[:, 0] == x[:, -1]).all(0) for x in leaves], axis=0))
    still = [(x[:, :, suspects] == x[:, :1, suspects]).all((0, 1)) for x in leaves]
    return suspects[np.all(still, axis=0)]


def _statistics(columns: np.ndarray) -> np.ndarray:
    deviation, scale = standardize(columns)
    squares_ess = SplitChains(deviation**2).ess()
    split = SplitChains(deviation)
    # The squares of a two-valued column can be constant, which is no fault.
    ess = np.fmin(split.ess(), squares_ess)
    spread = np.sqrt(split.total)
    gap = resolution(columns, spread * scale)
    return np.stack([ess, split.rhat(), *differences(split, spread), gap])
