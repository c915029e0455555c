"""The report and the checks of independent draws."""

import numpy as np

from jaxmc.diagnostics.columns import Array, map_columns, pooled
from jaxmc.draws.entries import Entries
from jaxmc.draws.report import Report
from jaxmc.trees import PyTree, pytree


@pytree
class Independent(Report):
    finest_sd: Array  # Of every entry, in a row; zero where it is not known.
    failed: Array  # The entries where some count could not be drawn, as integers have no NaN.

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return np.shape(self.finest_sd)[:-1]

    def problems(self, values: PyTree, stats: PyTree) -> list[str]:
        entries, sd = Entries(values), self.finest_sd
        broken = map_columns(lambda x: ~np.isfinite(pooled(x)).all(1), *entries.columns)
        broken |= self.failed
        found = []
        if names := entries.named(broken):
            found.append(
                f"Some draws of {names} failed. Under jit or vmap, that is what comes of "
                "invalid parameters or data: call it without them to see which."
            )
        if names := entries.named(~np.isfinite(sd) & ~broken):
            found.append(
                f"The variance of {names} is not finite, so the sd and mcse of the draws mean "
                "nothing, and their mean may not either. Use quantiles and intervals."
            )
        return [*found, *entries.rounded(entries.resolution(sd))]

    def caption(self, num_chains: int, num_draws: int, stats: PyTree) -> str:
        return f"{num_chains * num_draws:,} independent draws."
