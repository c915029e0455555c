"""The one result type."""

from collections.abc import Callable
from dataclasses import field
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.diagnostics import columns, mixing
from jaxmc.diagnostics.columns import Array, as_columns, map_columns
from jaxmc.draws.independent import Independent
from jaxmc.draws.problems import Report
from jaxmc.draws.summary import Summary
from jaxmc.trees import PyTree, entry_name, is_traced, list_names, named_leaves, pytree


@pytree
class Draws:
    """Posterior draws. Each leaf of `values` and `stats` has leading `(chain, draw)` axes.

    Summaries are pytrees shaped like the parameters. A result that came out of `jax.vmap` keeps
    its batch axes in front, and so do its summaries.
    """

    values: PyTree
    stats: dict[str, Any] = field(default_factory=dict)
    report: Report | Independent = Report()
    origin: PyTree = None  # After `map`, the values that were sampled: `problems` is about those.

    def __getitem__(self, name: Any) -> PyTree:
        if isinstance(name, str) and hasattr(self.values, "_fields"):
            return getattr(self.values, name)
        return self.values[name]

    @property
    def num_chains(self) -> int:
        return int(jax.tree.leaves(self.values)[0].shape[len(self._batch)])

    @property
    def num_draws(self) -> int:
        """Per chain."""
        return int(jax.tree.leaves(self.values)[0].shape[len(self._batch) + 1])

    @property
    def divergences(self) -> Array:
        """How many steps diverged after warm-up."""
        return self._require_chains("divergences").divergences

    def mean(self) -> PyTree:
        return self._summarize(columns.mean)

    def sd(self) -> PyTree:
        return self._summarize(columns.sd)

    def quantile(self, q: Any) -> PyTree:
        """Quantiles at `q`, a probability or an array of them, whose axes come first."""
        if not is_traced(q):
            q = np.asarray(q, float)
            if not ((q >= 0) & (q <= 1)).all():
                raise ValueError(f"q must be between 0 and 1, got {q}.")

        def statistic(x: Array) -> Array:
            return x.__array_namespace__().quantile(columns.pooled(x), q, axis=1).astype(x.dtype)

        return self._summarize(statistic, traced=is_traced(q))

    def interval(self, mass: float = 0.9) -> tuple[PyTree, PyTree]:
        """The `(low, high)` ends of the equal-tailed interval that holds `mass`."""
        if not is_traced(mass) and not 0 < mass <= 1:
            raise ValueError(f"mass must be above 0 and at most 1, got {mass}.")
        return self.quantile((1 - mass) / 2), self.quantile((1 + mass) / 2)

    def mcse(self) -> PyTree:
        """The Monte Carlo standard error of `mean()`."""
        return self._summarize(lambda x: columns.sd(x) / self._ess_estimator("mean")(x) ** 0.5)

    def ess(self, method: str = "mean") -> PyTree:
        """The effective sample size of x ("mean"), or of (x - mean)² ("sd")."""
        return self._summarize(self._ess_estimator(method))

    def rhat(self) -> PyTree:
        """Split R-hat. Healthy chains give about 1 + 1 / (effective draws per chain)."""
        self._require_chains("R-hat")
        return self._summarize(mixing.rhat)

    def map(self, fn: Callable[[PyTree], PyTree]) -> "Draws":
        """The draws of `fn(position)`."""
        for _ in range(len(self._batch) + 2):
            fn = jax.vmap(fn)
        return Draws(fn(self.values), self.stats, self.report, origin=self._sampled)

    def expect(self, fn: Callable[[PyTree], PyTree]) -> PyTree:
        """The posterior mean of `fn(position)`."""
        return self.map(fn).mean()

    def probability(self, event: Callable[[PyTree], PyTree]) -> PyTree:
        """The posterior probability that `event(position)` is true."""
        happened = self.map(event)
        for leaf in jax.tree.leaves(happened.values):
            if leaf.dtype != bool:
                raise TypeError(f"event must return booleans, got {leaf.dtype}; see expect().")
        return happened.mean()

    @cached_property
    def problems(self) -> list[str]:
        """One sentence for each check that failed; empty when all is well."""
        self._require_values("problems")
        run = jax.tree.map(np.asarray, (self._sampled, self.stats, self.report))
        found = []
        for index in np.ndindex(self._batch):
            prefix = f"Run {', '.join(map(str, index))}: " if index else ""
            values, stats, report = jax.tree.map(lambda leaf, index=index: leaf[index], run)
            found += [prefix + problem for problem in report.problems(values, stats)]
        return found

    def summary(self) -> Summary:
        """A table of every entry's moments, quantiles and diagnostics, with any problems."""
        self._require_values("summary()")

        def flat(tree: PyTree) -> np.ndarray:
            return np.concatenate([np.asarray(leaf).ravel() for leaf in jax.tree.leaves(tree)])

        means, sd, ess = self.mean(), flat(self.sd()), flat(self.ess())
        table = {"mean": flat(means), "sd": sd}
        quantiles = jax.tree.map(np.asarray, self.quantile([0.05, 0.5, 0.95]))
        for i, heading in enumerate(["5%", "50%", "95%"]):
            table[heading] = flat(
                jax.tree.map(partial(np.take, indices=i, axis=len(self._batch)), quantiles)
            )
        table |= {"mcse": sd / np.sqrt(ess), "ess": ess}
        if not self._independent:
            table |= {"ess_sd": flat(self.ess("sd")), "rhat": flat(self.rhat())}
        names = [
            entry_name(name, leaf.shape, i)
            for name, leaf in named_leaves(means)
            for i in range(leaf.size)
        ]
        caption = self.report.caption(self.num_chains, self.num_draws, self.stats)
        return Summary(names, table, caption, self.problems)

    def __repr__(self) -> str:
        names = list_names([name for name, _ in named_leaves(self.values)], most=8)
        chains = "" if self._independent else f"{self.num_chains:,} chains x "
        return f"Draws({chains}{self.num_draws:,} draws of {names})"

    @property
    def _batch(self) -> tuple[int, ...]:
        return self.report.batch_shape

    @property
    def _sampled(self) -> PyTree:
        return self.values if self.origin is None else self.origin

    @property
    def _independent(self) -> bool:
        return isinstance(self.report, Independent)

    def _require_chains(self, what: str) -> Report:
        if isinstance(self.report, Independent):
            raise ValueError(f"{what} is about Markov chains, and these draws are independent.")
        return self.report

    def _ess_estimator(self, method: str) -> Callable[[Array], Array]:
        methods = {"mean": mixing.ess_of_mean, "sd": mixing.ess_of_sd}
        if method not in methods:
            raise ValueError(f"method must be one of {list(methods)}, got {method!r}.")
        return columns.count if self._independent else methods[method]

    def _require_values(self, what: str) -> None:
        if is_traced(self):
            raise TypeError(
                f"{what} needs values: return the draws from jit or vmap, then read it."
            )

    def _summarize(self, statistic: Callable[[Array], Array], traced: bool = False) -> PyTree:
        batch = list(range(len(self._batch)))

        def of_leaf(leaf: Array) -> jax.Array:
            x = as_columns(leaf, len(batch))
            result = map_columns(statistic, jnp.asarray(x) if traced else x)
            extra = result.shape[:-1]
            result = result.reshape((*extra, *self._batch, *leaf.shape[len(batch) + 2 :]))
            xp = result.__array_namespace__()
            return jax.device_put(xp.moveaxis(result, [len(extra) + i for i in batch], batch))

        return jax.tree.map(of_leaf, self.values)


def draws_first(tree: PyTree) -> PyTree:
    """From a record's `(*shape, draw, chain)` to the user's `(chain, draw, *shape)`."""
    return jax.tree.map(lambda x: x.transpose(-1, -2, *range(x.ndim - 2)), tree)
