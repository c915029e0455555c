"""What importance and rejection sampling share: the evidence and the checks that come
from the ratios of target to proposal."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.approximate.mixture import Weighed
from jaxmc.diagnostics import weighted
from jaxmc.diagnostics.columns import Array
from jaxmc.draws.entries import COARSEST_POSITION, Entries, rounded_density
from jaxmc.draws.report import EvidenceReport
from jaxmc.model.batch import points_last
from jaxmc.model.discrete import Discrete
from jaxmc.model.target import Target
from jaxmc.trees import PyTree, pytree, static

_MOST_FAILED = 1e-3  # For each effective draw.
_MOST_UNCOVERED = 5e-3
_CHECKED_DRAWS = 2**13
_FEWEST_CHECKED = 5


@pytree
class Tally:
    """Sums over all proposals, with ratios in units of the largest."""

    count: Array
    peak: Array  # The largest log-ratio.
    total: Array
    squares: Array
    failed: Array
    height: Array  # The highest log-density.
    lowest: Array  # The lowest that is finite.

    @classmethod
    def empty(cls) -> "Tally":
        zero, never = jnp.zeros(()), jnp.full((), -jnp.inf, float)
        return cls(zero, never, zero, zero, zero, never, -never)

    @classmethod
    def of(cls, weighed: Weighed, counted: Array = True) -> "Tally":
        log_ratio = jnp.where(counted, weighed.log_ratio, -jnp.inf)
        one, inside = jnp.ones_like(log_ratio), log_ratio > -jnp.inf
        return cls(
            one * counted,
            log_ratio,
            one,
            one,
            one * (weighed.failed & counted),
            jnp.where(inside, weighed.log_density, -jnp.inf),
            jnp.where(inside, weighed.log_density, jnp.inf),
        ).merged()

    def merged(self) -> "Tally":
        """One from those along the leaves' only axis."""
        peak = self.peak.max()
        scales = jnp.exp(self.peak - jnp.where(peak > -jnp.inf, peak, 0))
        totals = (self.total * scales).sum(), (self.squares * scales**2).sum()
        extremes = self.height.max(), self.lowest.min()
        return Tally(self.count.sum(), peak, *totals, self.failed.sum(), *extremes)

    @property
    def effective_size(self) -> Array:
        return self.total**2 / self.squares

    def evidence(self) -> tuple[jax.Array, jax.Array]:
        log_evidence = self.peak + jnp.log(self.total / self.count)
        variance = jnp.maximum(self.count / self.effective_size - 1, 0) / (self.count - 1)
        rounding = jnp.finfo(variance.dtype).eps * (abs(self.height) + 10)
        return log_evidence, jnp.sqrt(variance) + rounding


@pytree
class Ratios(EvidenceReport):
    tally: Tally
    uncovered: Array
    coarseness: Array
    is_fitted: bool = static()

    def failure(self) -> str | None:
        """Why one run has no answer at all, if it has none."""
        tally = self.tally
        if tally.peak > -np.inf:
            return None
        return (
            f"The target's density is zero or NaN at all {tally.count:,.0f} proposals "
            f"({tally.failed:,.0f} NaN), a rate of 0. Check the supports and the data, and give a "
            "proposal that overlaps the posterior."
        )

    def problems(self, values: PyTree, stats: PyTree) -> list[str]:
        if failure := self.failure():
            return [failure]
        found = list(self._doubts())
        if (self.coarseness > COARSEST_POSITION).any():
            entries = Entries(values)
            if self.is_fitted and (names := entries.named(self.coarseness == np.inf)):
                found.append(f"The draws of {names} are all equal. The posterior may be improper.")
            found += entries.rounded(self.coarseness)
        return found

    def _doubts(self) -> Iterator[str]:
        tally = self.tally
        if tally.failed > _MOST_FAILED * tally.effective_size:
            yield (
                f"The log-density is NaN or +inf, or a parameter rounds onto its bound, at "
                f"{tally.failed:,.0f} of {tally.count:,.0f} proposals, which got no weight. Where "
                "the density is zero, return -inf or declare the bound; else mend the overflow."
            )
        if self.uncovered > _MOST_UNCOVERED and self.is_fitted:
            yield (
                "The posterior has more modes than the fitted proposal covers, and about "
                f"{self.uncovered:.0%} of its mass may be missing. Give a proposal that covers "
                "them, remove symmetries as mc.ordered does, or use mc.grid."
            )
        elif self.uncovered > _MOST_UNCOVERED:
            yield (
                "The posterior has mass where the proposal has none, and that part is missing "
                "from the draws and the evidence. Widen the proposal, or leave it out."
            )
        if tally.lowest < tally.height:  # A constant loses nothing to rounding.
            yield from rounded_density(tally.height)


def coarseness(target: Target, values: PyTree, log_weights: jax.Array) -> jax.Array:
    """For each continuous entry, the gap between floats in sds, if the first draws can tell."""
    values, log_weights = jax.tree.map(lambda x: x[:_CHECKED_DRAWS], (values, log_weights))
    gaps = []
    for (_, support), x in zip(
        target.space.supports, jax.tree.leaves(points_last(values)), strict=True
    ):
        _, mean, sd = weighted.moments(x, log_weights)
        is_continuous = support.varies & (not isinstance(support, Discrete))
        gaps.append(jnp.where(is_continuous, jnp.spacing(abs(mean)) / sd, 0).ravel())
    return jnp.where(
        weighted.effective_size(log_weights) > _FEWEST_CHECKED, jnp.concatenate(gaps), 0
    )
