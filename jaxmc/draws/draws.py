"""The one result type."""

import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.derivatives import detached, without_derivative
from jaxmc.diagnostics.columns import Array
from jaxmc.diagnostics.scores import Scores
from jaxmc.draws import resampling, reweighting
from jaxmc.draws.chains import ChainReport
from jaxmc.draws.cloud import Cloud
from jaxmc.draws.density import Density
from jaxmc.draws.entries import picker
from jaxmc.draws.report import Report
from jaxmc.draws.summary import Summary
from jaxmc.failure import draw_count, one_of, warn_of, whole_number
from jaxmc.model.target import Target
from jaxmc.randomness import as_key, split_words, standard_key
from jaxmc.trees import Key, PyTree, entry_name, flat_entries, is_traced, list_names, named_leaves

_FIELDS = ("values", "stats", "report", "origin", "weighting", "scores")
_RAW = (
    "The derivative of these draws is partly in their chances, which arrays taken from them do "
    "not carry. Use draws.expect(f), mean(), sd(), ess() or rhat(), or give mc.diagnostics.ess "
    "the Draws itself; or apply jax.lax.stop_gradient."
)
_FROM_A_GRID = 2**17


@jax.tree_util.register_pytree_with_keys_class
class Draws:
    """Posterior draws. Each leaf of `values` and `stats` has leading `(chain, draw)` axes.

    Summaries are pytrees shaped like the parameters, and honour `log_weights`. A result that came
    out of `jax.vmap` keeps its batch axes in front, and so do its summaries.
    """

    def __init__(
        self,
        values: PyTree,
        stats: dict[str, Any] | None = None,
        report: Report | None = None,
        origin: PyTree = None,
        weighting: Array = None,
        scores: Scores | None = None,
    ) -> None:
        self._values, self._stats = values, {} if stats is None else stats
        self.report = ChainReport() if report is None else report
        self.origin = origin  # After `map`, the values that were sampled, which `problems` checks.
        self.weighting = weighting  # Normalized log-weights, or None if all are equal.
        self.scores = scores  # The derivatives of equal log-weights.
        # Not a leaf, since it would bring the data into every copy and file.
        self._target: Target | None = None

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], None]:
        keys = map(jax.tree_util.GetAttrKey, _FIELDS)
        return list(zip(keys, self.tree_flatten()[0], strict=True)), None

    def tree_flatten(self) -> tuple[tuple[Any, ...], None]:
        fields = self._values, self._stats, self.report, self.origin, self.weighting, self.scores
        return fields, None

    @classmethod
    def tree_unflatten(cls, _: None, fields: Any) -> "Draws":
        return cls(*fields)

    def __reduce__(self) -> Any:
        return Draws, self.tree_flatten()[0]

    def drawn_from(self, target: Target | None) -> "Draws":
        """Itself, with a note of its target for `reweight`."""
        self._target = target
        return self

    @property
    def values(self) -> PyTree:
        return without_derivative(self._values, self.scores, _RAW)

    @property
    def stats(self) -> dict[str, Any]:
        return without_derivative(self._stats, self.scores, _RAW)

    def __getitem__(self, name: Any) -> PyTree:
        if isinstance(name, str) and hasattr(self._values, "_fields"):
            return getattr(self.values, name)
        return self.values[name]

    @property
    def num_chains(self) -> int:
        return int(jax.tree.leaves(self._values)[0].shape[len(self._batch)])

    @property
    def num_draws(self) -> int:
        """Per chain."""
        return int(jax.tree.leaves(self._values)[0].shape[len(self._batch) + 1])

    @property
    def log_weights(self) -> jax.Array:
        """With `(chain, draw)` axes. Their exponentials sum to one."""
        if self.weighting is not None:
            return self.weighting
        shape = (*self._batch, self.num_chains, self.num_draws)
        equal = jnp.full(shape, -math.log(self.cloud.size), float)
        if self.scores is None:
            return equal
        return equal + self.scores.of_draws - self.scores.of_draws.mean((-2, -1), keepdims=True)

    @property
    def log_evidence(self) -> jax.Array:
        """The log of the integral of the target's density."""
        return self.report.evidence()[0]

    @property
    def log_evidence_error(self) -> jax.Array:
        """The standard error of `log_evidence`; of a grid or an approximation, its error."""
        return self.report.evidence()[1]

    @property
    def divergences(self) -> Array:
        """How many steps diverged after warm-up."""
        if not isinstance(self.report, ChainReport):
            raise ValueError("divergences is about Markov chains, and these draws come from none.")
        return self.report.divergences

    @property
    def cloud(self) -> Cloud:
        return Cloud(self._values, self.weighting, self._batch, self.scores)

    def mean(self) -> PyTree:
        return self.report.mean(self.cloud)

    def sd(self) -> PyTree:
        return self.report.sd(self.cloud)

    def quantile(self, q: Any) -> PyTree:
        """Quantiles at `q`, a probability or an array of them, whose axes come first."""
        if not is_traced(q):
            q = np.asarray(q, float)
            if not ((q >= 0) & (q <= 1)).all():
                raise ValueError(f"q must be between 0 and 1, got {q}.")
        return self.report.quantile(self.cloud, q)

    def interval(self, mass: float = 0.9) -> tuple[PyTree, PyTree]:
        """The `(low, high)` ends of the equal-tailed interval that holds `mass`."""
        if not is_traced(mass) and not 0 < mass <= 1:
            raise ValueError(f"mass must be above 0 and at most 1, got {mass}.")
        return self.quantile((1 - mass) / 2), self.quantile((1 + mass) / 2)

    def mcse(self) -> PyTree:
        """The Monte Carlo standard error of `mean()`; for a grid, its quadrature error."""
        return self.report.mcse(self.cloud)

    def ess(self, method: str = "mean") -> PyTree:
        """The effective sample size of x ("mean") or (x - mean)² ("sd"); or "bulk" or "tail"."""
        return self.report.ess(self.cloud, one_of("method", method, ["mean", "sd", "bulk", "tail"]))

    def rhat(self, method: str = "split") -> PyTree:
        """By "split" or "rank". Healthy chains give about 1 + 1 / (effective draws per chain)."""
        return self.report.rhat(self.cloud, one_of("method", method, ["split", "rank"]))

    def map(self, fn: Callable[[PyTree], PyTree]) -> "Draws":
        """The draws of `fn(position)`."""
        values, report = self.cloud.map(fn), self.report.mapped(self.cloud, fn)
        return Draws(values, self._stats, report, self._sampled, self.weighting, self.scores)

    def predictive(self, key: Key, simulate: Callable[[Key, PyTree], PyTree]) -> "Draws":
        """The draws of `simulate(key, position)`, each with a key of its own."""
        draws, key = self.as_sample(), as_key(key)
        shape = (*draws._batch, draws.num_chains, draws.num_draws)
        words = split_words(key, math.prod(shape)).reshape(*shape, 2)
        keyed = draws.cloud._replace(values=(words, draws._values))
        values = keyed.map(lambda pair: simulate(standard_key(pair[0]), pair[1]))
        return Draws(
            values, draws._stats, draws.report, draws._sampled, draws.weighting, draws.scores
        )

    def expect(self, fn: Callable[[PyTree], PyTree]) -> PyTree:
        """The posterior mean of `fn(position)`."""
        return self.map(fn).mean()

    def probability(self, event: Callable[[PyTree], PyTree]) -> PyTree:
        """The posterior probability that `event(position)` is true."""
        happened = self.map(event)
        for leaf in jax.tree.leaves(happened._values):
            if leaf.dtype != bool:
                raise TypeError(f"event must return booleans, got {leaf.dtype}; see expect().")
        return happened.mean()

    def density(self, name: str = "x", points: int = 512) -> Density:
        """`(x, density)` of a parameter such as `"beta"`, or an entry such as `"beta[0]"`.

        It is a kernel estimate at `points` places, or for a grid the marginal at its own points.
        """
        self._require_values("density()")
        if self._batch:
            raise ValueError("density() takes one run: jax.tree.map(lambda x: x[i], draws).")
        pick = picker(self._values, name)
        return self.report.density(self.cloud, pick, whole_number("points", points, minimum=2))

    def resample(
        self, key: Key, n: int, *, replace: bool = True, method: str = "systematic"
    ) -> "Draws":
        """`n` equally weighted draws in random order; a grid's are spread within their cells.

        With replacement, `method` is "systematic", which adds the least noise, or "multinomial".
        """
        key, n = as_key(key), draw_count("n", n)
        method = one_of("method", method, resampling.METHODS)
        if not replace:
            weighed = self.weighting is not None and not is_traced(self.weighting)
            most = np.isfinite(self.weighting).sum((-2, -1)).min() if weighed else self.cloud.size
            if n > most:
                raise ValueError(f"Without replacement n can be at most {most:,}, got {n:,}.")
        if self._batch:
            key = split_words(key, math.prod(self._batch)).reshape(*self._batch, 2)
        of_run = partial(resampling.resample, count=n, method=method, replace=bool(replace))
        values, equal, misplaced = self.cloud.each_run(of_run)(key, self)
        scores = Scores(equal) if is_traced((self.weighting, self.scores)) else None
        draws = Draws(values, {}, resampling.Resampled(self, misplaced), scores=scores)
        if not replace and not is_traced(draws):
            warn_of(draws.problems)
        return draws.drawn_from(self._target)

    def reweight(self, target: Target, *, source: Target | None = None) -> "Draws":
        """The same draws, weighted toward another `target`; `report.pareto_k` says how well.

        `source` is their own target, which must be given if they came out of `jit` or a file.
        """
        source = self._target if source is None else source
        if source is None or self.origin is not None:
            raise ValueError(
                "reweight() comes before any map(), and needs its target: give source= "
                "for draws that came out of jit or a file."
            )
        draws = self.as_sample()
        values, log_weights, report = reweighting.reweight(detached(draws), source, target)
        draws = Draws(values, draws._stats, report, None, log_weights).drawn_from(target)
        if not is_traced(draws):
            warn_of(draws.problems)
        return draws

    def as_sample(self) -> "Draws":
        """Itself, or in place of a grid many draws from it."""
        return self if self.report.is_sample else self.resample(jax.random.key(0), _FROM_A_GRID)

    @cached_property
    def problems(self) -> list[str]:
        """One sentence for each check that failed; empty when all is well."""
        self._require_values("problems")
        run = jax.tree.map(np.asarray, (self._sampled, self._stats, self.report))
        return problems_of_runs(run, self._batch, lambda one: one[2].problems(*one[:2]))

    def summary(self) -> Summary:
        """A table of every entry's moments, quantiles and diagnostics, with any problems."""
        self._require_values("summary()")
        table = {"mean": self.mean(), "sd": self.sd()}
        quantiles = jax.tree.map(np.asarray, self.quantile([0.05, 0.5, 0.95]))
        for i, heading in enumerate(["5%", "50%", "95%"]):
            row = partial(np.take, indices=i, axis=len(self._batch))
            table[heading] = jax.tree.map(row, quantiles)
        table |= self.report.diagnostics(self.cloud, table["sd"])
        names = [
            entry_name(name, leaf.shape, i)
            for name, leaf in named_leaves(table["mean"])
            for i in range(leaf.size)
        ]
        caption = self.report.caption(self.num_chains, self.num_draws, self._stats)
        return Summary(
            names, {h: flat_entries(tree) for h, tree in table.items()}, caption, self.problems
        )

    def __repr__(self) -> str:
        names = list_names([name for name, _ in named_leaves(self._values)], most=8)
        return f"Draws({self.report.count(self.num_chains, self.num_draws)} of {names})"

    @property
    def _batch(self) -> tuple[int, ...]:
        return self.report.batch_shape

    @property
    def _sampled(self) -> PyTree:
        return self._values if self.origin is None else self.origin

    def _require_values(self, what: str) -> None:
        if is_traced(self):
            raise TypeError(
                f"{what} needs values: return the draws from jit or vmap, then read it."
            )


def problems_of_runs(
    runs: PyTree, batch: tuple[int, ...], check: Callable[[PyTree], list[str]]
) -> list[str]:
    """`check` of each run in a tree of NumPy arrays."""
    if not batch:
        return check(runs)
    return [
        f"Run {', '.join(map(str, index))}: {problem}"
        for index in np.ndindex(batch)
        for problem in check(jax.tree.map(lambda leaf, index=index: leaf[index], runs))
    ]


def draws_first(tree: PyTree) -> PyTree:
    """From a record's `(*shape, draw, chain)` to the user's `(chain, draw, *shape)`."""
    return jax.tree.map(lambda x: x.transpose(-1, -2, *range(x.ndim - 2)), tree)
