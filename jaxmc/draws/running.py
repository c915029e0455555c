"""What a run knows of all its steps, when it keeps only some."""

from dataclasses import KW_ONLY
from functools import cached_property
from typing import NamedTuple

import jax
import numpy as np

from jaxmc.diagnostics.batches import Figures
from jaxmc.diagnostics.columns import Array
from jaxmc.diagnostics.health import Health
from jaxmc.draws.chains import ChainReport, Checkup
from jaxmc.draws.entries import Entries
from jaxmc.trees import PyTree, pytree


class Overall(NamedTuple):
    """Summaries of every step."""

    mean: PyTree
    sd: PyTree
    mcse: PyTree
    ess: PyTree
    ess_sd: PyTree
    rhat: PyTree


@pytree
class RunningReport(ChainReport):
    _: KW_ONLY
    steps: Array
    batches: Array
    centre: PyTree  # The mean position, which names the entries.
    figures: Figures
    odd_chains: Array  # `(kind, chain, entry)`.
    log_densities: list[Array]  # At the last step.

    def checkup(self, values: PyTree, stats: PyTree) -> Checkup:
        return RunningCheckup(values, stats, self)

    def caption(self, num_chains: int, num_draws: int, stats: PyTree) -> str:
        caption = super().caption(num_chains, num_draws, stats)
        return f"{caption} Moments and checks cover all {np.max(self.steps):,} steps."


class RunningCheckup(Checkup):
    """`values` are the kept draws of the parameters, or empty."""

    report: RunningReport

    def __init__(self, values: PyTree, stats: PyTree, report: RunningReport) -> None:
        centre = jax.tree.map(lambda x: x[None, None], report.centre)
        Entries.__init__(self, centre, report.fixed)
        self.report, self.stats, self.columns = report, stats, Entries(values).columns
        self.varies[list(report.discrete)] = report.figures.sd[list(report.discrete)] > 0
        self.draws, self.steps = int(report.batches), int(report.steps)
        self.chains = report.odd_chains.shape[1]
        self._log_densities = [x[:, None] for x in report.log_densities]

    @cached_property
    def health(self) -> Health:
        return self.report.figures.health(self.draws, self.chains)

    def ess_among(self, indices: list[int]) -> float:
        return float(self.health.ess[indices].min())

    def _odd_chains(self) -> np.ndarray:
        return self.report.odd_chains
