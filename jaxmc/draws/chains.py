"""The report and the checks of Markov chains."""

from collections.abc import Iterator
from functools import cached_property

import jax
import numpy as np

from jaxmc.diagnostics import batches, estimators
from jaxmc.diagnostics.apply import Statistic
from jaxmc.diagnostics.columns import Array, map_columns
from jaxmc.diagnostics.health import Health, examine, frozen_chains
from jaxmc.diagnostics.mixing import FEWEST_DRAWS
from jaxmc.diagnostics.suspects import some_draws, suspect
from jaxmc.diagnostics.tails import hill_shape
from jaxmc.draws.cloud import Cloud
from jaxmc.draws.entries import Entries, rounded_density
from jaxmc.draws.report import Report
from jaxmc.trees import PyTree, list_names, named_leaves, pytree, static

FEWEST_EFFECTIVE_DRAWS = 100
# Among a million steps a few diverge on almost any curved posterior, without biasing it.
DIVERGENCE_RATE = 1e-3

_FROZEN_AFTER = 50
_NO_VARIANCE = 0.55  # A little above 1/2, for the estimate's noise.
_MOST_STUCK = 0.25  # A larger share is a mode, which chains disagree about.


@pytree
class ChainReport(Report):
    """How a run went, beyond what its draws show."""

    num_warmup: Array = 0
    stationary: Array = False  # Warm-up saw the chains forget where they were and stop drifting.
    thin: Array = 1
    divergences: Array = 0  # In every step after warm-up, thinned away or not.
    wanted_ess: Array = 0
    max_steps: Array = 0
    interrupted: Array = False
    out_of_memory: Array = False
    fixed: tuple[int, ...] = static(default=())  # Entries constant by their support.
    discrete: tuple[int, ...] = static(default=())
    has_heavy_tails: bool = static(default=False)

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return np.shape(self.thin)

    def problems(self, values: PyTree, stats: PyTree) -> list[str]:
        return self.checkup(values, stats).problems()

    def checkup(self, values: PyTree, stats: PyTree) -> "Checkup":
        return Checkup(values, stats, self)

    def caption(self, num_chains: int, num_draws: int, stats: PyTree) -> str:
        parts = [self.count(num_chains, num_draws)]
        if (thin := int(np.max(self.thin))) > 1:
            parts.append(f"one kept in {thin:,} steps")
        if num_warmup := int(np.max(self.num_warmup)):
            parts.append(f"{num_warmup:,} warm-up steps")
        if "diverged" in stats:
            parts.append(f"divergences: {int(np.sum(self.divergences)):,}")
        return "; ".join(parts) + "."

    def count(self, num_chains: int, num_draws: int) -> str:
        return f"{num_chains:,} chains x {num_draws:,} draws"

    def mcse(self, cloud: Cloud) -> PyTree:
        return cloud.diagnose(Statistic(estimators.mean_error))

    def ess(self, cloud: Cloud, method: str) -> PyTree:
        return cloud.diagnose(Statistic(estimators.SIZES[method]))

    def rhat(self, cloud: Cloud, method: str) -> PyTree:
        return cloud.diagnose(Statistic(estimators.RHATS[method]))

    def diagnostics(self, cloud: Cloud, sd: PyTree) -> dict[str, PyTree]:
        ess = self.ess(cloud, "mean")
        mcse = jax.tree.map(lambda sd, ess: np.asarray(sd) / np.sqrt(ess), sd, ess)
        rhat = self.rhat(cloud, "split")
        return {"mcse": mcse, "ess": ess, "ess_sd": self.ess(cloud, "sd"), "rhat": rhat}


class Checkup(Entries):
    """The checks of one run of chains."""

    def __init__(self, values: PyTree, stats: PyTree, report: ChainReport) -> None:
        super().__init__(values, report.fixed)
        self.report, self.stats = report, stats
        if report.discrete:  # The data may leave no doubt about a discrete entry.
            rows, which = [row for leaf in self.columns for row in leaf], list(report.discrete)
            self.varies[which] = [rows[i].min() < rows[i].max() for i in which]
        _, self.draws, self.chains = self.columns[0].shape
        self.steps = self.draws * int(report.thin)
        self._log_densities = log_densities(stats)

    @cached_property
    def health(self) -> Health:
        return self._examine(self.columns)

    @property
    def is_measurable(self) -> bool:
        return self.draws >= FEWEST_DRAWS and not np.isnan(self.smallest_ess)

    @property
    def smallest_ess(self) -> float:
        return float(self.health.ess[self.varies].min(initial=np.inf))

    @property
    def largest_rhat(self) -> float:
        return float(self.health.rhat[self.varies].max(initial=1))

    @property
    def diverges(self) -> bool:
        return bool(self.report.divergences > DIVERGENCE_RATE * self.steps * self.chains + 2)

    def slowest(self, count: int) -> tuple[int, ...]:
        """The indices of the entries with the smallest ESS."""
        return tuple(np.argsort(np.where(self.varies, self.health.ess, np.inf))[:count].tolist())

    def ess_among(self, indices: list[int]) -> float:
        """The smallest ESS of a few entries, without examining the others."""
        columns = [column[None] for leaf in self.columns for column in leaf]
        return float(self._examine([columns[i] for i in indices]).ess.min())

    def _examine(self, columns: list[np.ndarray]) -> Health:
        many = batches.are_many(len(self.varies), self.draws * self.chains)
        return batches.examine_batches(columns) if many else examine(columns)

    def problems(self) -> list[str]:
        if not all(np.isfinite(x).all() for x in self._log_densities):
            return [
                "Some chains have no finite log-density, so they could not start. Look for NaN "
                "in the data, a start outside the support, or a support that does not match."
            ]
        found = [
            *self._interruption(),
            *self._divergences(),
            *self._rounded_density(),
            *self._suspects(),
        ]
        if self.draws >= FEWEST_DRAWS:
            found += [*self._degenerate(), *self.unconverged(), *self._too_few()]
            found += self._no_variance()
        elif not self.report.stationary:
            found.append(
                f"Nothing shows that the chains converged: they were not stationary after "
                f"{self.report.num_warmup:,} warm-up steps, and {self.draws} draws each are too "
                "few to check. Leave num_warmup unset, or draw more."
            )
        return found

    def unconverged(self) -> Iterator[str]:
        health, report = self.health, self.report
        if not self._is_excused and (names := self.named(health.disagrees, health.rhat)):
            yield (
                f"Chains disagree about {names} (R-hat up to "
                f"{health.rhat[health.disagrees].max():.3g}). The posterior may have several "
                "modes, whose masses these draws do not give and mc.smc does; or be improper or "
                "slow to explore. Check that the priors identify it, or run longer."
            )
        if names := self.named(health.drifts, health.rhat):
            yield (
                f"Chains still drift in {names} after {report.num_warmup:,} warm-up steps. "
                "Warm up for longer, and check that the posterior is proper."
            )

    def _interruption(self) -> Iterator[str]:
        if self.report.interrupted:
            yield (
                f"Sampling was interrupted after {self.steps:,} steps per chain, and these are the "
                "draws so far. Go on with draws.extend(), or by the same call from its checkpoint."
            )

    def _too_few(self) -> Iterator[str]:
        ess, wanted = self.health.ess, 0 if self.report.interrupted else self.report.wanted_ess
        if names := self.named(ess < (wanted or FEWEST_EFFECTIVE_DRAWS), -ess):
            reached = f"only {np.nanmin(ess):,.0f} effective draws of {names}"
            if wanted:
                yield (
                    f"Sampling stopped after {self.steps:,} steps per chain with {reached}, short "
                    f"of {wanted:,}: {self._why_it_stopped()}"
                )
            else:
                yield f"There are {reached}, too few to trust. Draw more, or leave num_draws unset."

    def _why_it_stopped(self) -> str:
        if self.report.out_of_memory:
            return "more draws would not fit in memory. Store less with thin= or keep=."
        if self.steps + self.report.thin > self.report.max_steps:
            return "that is its budget. Reparameterize, or raise max_steps."
        return "more steps were not helping."

    def _no_variance(self) -> Iterator[str]:
        if not (self.report.has_heavy_tails and self.columns):
            return
        shapes = map_columns(hill_shape, *self.columns)
        if names := self.named(shapes > _NO_VARIANCE, shapes):
            yield (
                f"The tails of {names} are too heavy for a variance (Pareto k up to "
                f"{np.nanmax(shapes):.2f}), so the mean, sd and MCSE cannot be trusted. Use "
                "quantiles, or a prior with lighter tails."
            )

    def _degenerate(self) -> Iterator[str]:
        health = self.health
        if names := self.named(np.isnan(health.ess)):
            yield (
                f"The draws of {names} are constant or not finite. Check that the kernel updates "
                "them, that the posterior is proper, and that their spread is not lost to rounding."
            )
        yield from self.rounded(np.where(np.isnan(health.ess), 0, health.resolution))

    @property
    def _is_excused(self) -> bool:
        """Chains that mixed during warm-up need not mix again within a shorter run."""
        return bool(self.report.stationary and self.steps < self.report.num_warmup)

    def _suspects(self) -> Iterator[str]:
        continuous = self.varies.copy()
        continuous[list(self.report.discrete)] = False
        if not continuous.any():
            return
        stuck, frozen, duplicated = self._odd_chains() & continuous

        def some(mask: Array) -> tuple[str, str, str]:
            which = np.flatnonzero(mask.any(1))
            count = f"{len(which):,} of {self.chains:,} chains"
            return count, list_names([str(i) for i in which], most=8), self.named(mask.any(0))

        if duplicated.any():
            yield (
                "{} are copies of others ({}) in {}, so the ESS is overstated and R-hat means "
                "nothing. Give each chain its own key, from jax.random.split."
            ).format(*some(duplicated))
        if self.steps < _FROZEN_AFTER:
            return
        if frozen.any():
            yield (
                "{} never moved ({}) in {}: the steps are too long for where they stand. Leave "
                "the tuning to warm-up, or reparameterize."
            ).format(*some(frozen))
        stuck &= ~frozen & (stuck.mean(0) <= _MOST_STUCK)
        if stuck.any() and not self._is_excused:
            yield (
                "{} stay far from the rest ({}) in {}. They are in another mode or stuck in a "
                "tail, and have the wrong share of the draws. mc.smc weighs modes; for a tail, "
                "warm up for longer or reparameterize."
            ).format(*some(stuck))

    def _odd_chains(self) -> np.ndarray:
        masks = map_columns(suspect, *map(some_draws, self.columns))
        masks[1, frozen_chains(self.columns)] = True
        return masks

    def _divergences(self) -> Iterator[str]:
        count, total = int(self.report.divergences), self.steps * self.chains
        if self.diverges:
            yield (
                f"{count:,} of {total:,} steps diverged{self._where_steps_diverge()}, so part of "
                "the posterior may be missed. If that is a hierarchical scale, use a non-centred "
                "form; if the density is NaN or -inf past a bound, declare it in the support."
            )

    def _where_steps_diverge(self) -> str:
        diverged = self.stats["diverged"].T
        if not (self.columns and diverged.any()):
            return ""
        with np.errstate(all="ignore"):
            # The share of draws below the typical divergence is far from a half for the culprit.
            below = np.concatenate(
                [
                    (x < np.median(x[:, diverged], axis=1)[:, None, None]).mean((1, 2))
                    for x in self.columns
                ]
            )
        offset = np.where(self.varies, abs(below - 0.5), -1)
        worst = offset.argmax()
        side = "small" if below[worst] < 0.5 else "large"
        return f", mostly where {self.names[worst]} is {side}"

    def _rounded_density(self) -> Iterator[str]:
        if self._log_densities:
            yield from rounded_density(max(abs(x[:, -1]).min() for x in self._log_densities))


def log_densities(stats: PyTree) -> list[Array]:
    """Of the kernel, or of each of its parts."""
    return [x for name, x in named_leaves(stats) if name.split(".")[-1] == "log_density"]
