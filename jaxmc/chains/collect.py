"""Keep draws on the host, and decide when there are enough."""

import math
import time
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxmc.chains.progress import Progress
from jaxmc.chains.runner import Runner
from jaxmc.chains.stepping import Chains
from jaxmc.diagnostics.health import GOOD_RHAT
from jaxmc.draws.chains import ChainReport, Checkup
from jaxmc.draws.draws import Draws, draws_first
from jaxmc.kernels.base import Kernel, visible
from jaxmc.trees import PyTree

_FIRST_DRAWS = 32
_MOST_GROWTH = 8
_MOST_GROWTH_IF_SLOW = 1.3
_WATCHED_ENTRIES = 2
# Keeping about four draws per effective draw loses only a few percent of the information.
_DRAWS_PER_EFFECTIVE_DRAW = 4
_CHAINS_AT_GOOD_RHAT = 256
_STEPS_PER_EFFECTIVE_DRAW = 1000
_SMALLEST_BUDGET = 2000
_HOPELESS_AFTER = 1000
_SECONDS_PER_UPDATE = 0.3
_ALIGNMENT = 64  # XLA shares a host buffer only if it starts at a multiple of this.


def default_budget(ess: float, num_chains: int) -> int:
    """The most steps per chain that a run for `ess` effective draws may take."""
    return max(_SMALLEST_BUDGET, math.ceil(_STEPS_PER_EFFECTIVE_DRAW * ess / num_chains))


def in_users_order(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """A `(*shape, draw, chain)` view of memory that becomes a result with no copy."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    aligned = memory[-memory.ctypes.data % _ALIGNMENT :][:size].view(dtype)
    return np.moveaxis(aligned.reshape(shape[-1], shape[-2], *shape[:-2]), (0, 1), (-1, -2))


class Collector:
    """A frozen kernel, its chains, and their draws so far as `(*shape, draw, chain)` arrays."""

    def __init__(self, runner: Runner, kernel: Kernel, chains: Chains, report: ChainReport) -> None:
        self.runner, self.kernel, self.chains, self.report = runner, kernel, chains, report
        self.length = 0
        self._store = jax.tree.map(
            lambda x: np.empty((*x.shape[:-1], 0, x.shape[-1]), x.dtype), visible(chains.states)
        )
        self._pace = runner.capacity

    def draw_up_to(self, length: int, progress: Progress, allocate: Any = np.empty) -> None:
        def grown(old: np.ndarray) -> np.ndarray:
            if old.shape[-2] >= length:
                return old
            # Spare room saves a copy if the run is extended, and takes no memory until it is.
            room = 3 * length if self.report.wanted_ess else length
            new = allocate((*old.shape[:-2], room, old.shape[-1]), old.dtype)
            new[..., : self.length, :] = old[..., : self.length, :]
            return new

        self._store, thin = jax.tree.map(grown, self._store), self.report.thin
        progress.total = progress.steps + (length - self.length) * thin
        while self.length < length:
            # The clock sets only how often the bar moves and Ctrl-C is heard, not any draw.
            began, count = time.perf_counter(), min(self._pace, length - self.length)
            out = self._part(slice(self.length, self.length + count))
            self.chains, divergences = self.runner.fill(self.kernel, self.chains, out, thin)
            self.report = replace(self.report, divergences=self.report.divergences + divergences)
            self.length += count
            self._pace = math.ceil(count * _SECONDS_PER_UPDATE / (time.perf_counter() - began))
            progress.update(count * thin)

    def draw_until_converged(self, progress: Progress) -> Checkup:
        """Draw until there are `report.wanted_ess` effective draws, or no hope of them."""
        wanted, chains = self.report.wanted_ess, self.runner.num_chains
        # R-hat is about 1 + 1 / (ESS per chain), which very many chains need not each reach.
        rhat_excess = min(0.05, (GOOD_RHAT - 1) * max(1, chains / _CHAINS_AT_GOOD_RHAT))
        length = max(_FIRST_DRAWS, math.ceil(max(wanted / 6, 1000) / chains))
        last_ess, watched = 0.0, None
        while True:
            most = self.report.max_steps // self.report.thin
            self.draw_up_to(min(length + length % 2, most), progress)
            checkup = self.checkup()
            if self.length >= most:
                return checkup
            # Examining every entry can cost as much as drawing, so ask the slowest few first.
            if watched is not None and (ess := checkup.ess_among(watched)) < wanted:
                length = self._extend(ess, self._growth(wanted / ess))
                continue
            if not checkup.is_measurable:
                return checkup
            ess = checkup.smallest_ess
            if any(checkup.unconverged()):
                stalled = ess < 1.2 * last_ess and ess < 10 * chains
                if stalled and checkup.steps >= _HOPELESS_AFTER:
                    return checkup
                growth, watched = max(2, self._growth(wanted / ess)), None
            else:
                shortfall = max(wanted / ess, (checkup.largest_rhat - 1) / rhat_excess)
                if shortfall <= 1:
                    return checkup
                growth, watched = self._growth(shortfall), checkup.slowest(_WATCHED_ENTRIES)
            length, last_ess = self._extend(ess, growth), ess

    def checkup(self) -> Checkup:
        values, stats = draws_first(self._part(slice(self.length)))
        return Checkup(values, stats, self.report)

    def result(self) -> Draws:
        values, stats = jax.device_put(draws_first(self._part(slice(self.length))))
        return Draws(values, stats, self.report)

    def _part(self, draws: slice) -> PyTree:
        return jax.tree.map(lambda x: x[..., draws, :], self._store)

    def _growth(self, shortfall: float) -> float:
        """By how much to lengthen the run before the next check."""
        # A projection from few draws is pessimistic, so a long way is covered in two goes.
        projected = 1.05 * shortfall if shortfall < 2.5 else shortfall / 1.5
        # Slow chains' ESS moves in jumps, and beside their steps a check costs little.
        return min(projected, _MOST_GROWTH if self.report.thin == 1 else _MOST_GROWTH_IF_SLOW)

    def _extend(self, ess: float, growth: float) -> int:
        """Thin the draws if they are far more than their ESS; return the length to go on to."""
        spare = self.length * self.runner.num_chains / ess / _DRAWS_PER_EFFECTIVE_DRAW
        by = min(int(spare), self.length // _FIRST_DRAWS)
        if by > 1:
            self._store = self._part(slice(self.length % by + by - 1, self.length, by))
            self.length = self.length // by
            self.report = replace(self.report, thin=self.report.thin * by)
        return math.ceil(self.length * growth)
