"""The one result type."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.derivatives import detached, moving_as, without_derivative
from jaxmc.diagnostics.columns import Array
from jaxmc.diagnostics.scores import Scores
from jaxmc.draws import export, resampling, reweighting, saving
from jaxmc.draws.chains import ChainReport
from jaxmc.draws.cloud import Cloud
from jaxmc.draws.density import Density
from jaxmc.draws.derived import Sampled, completed
from jaxmc.draws.entries import picker, with_noise
from jaxmc.draws.report import Report, problems_of_runs
from jaxmc.draws.running import Overall, RunningReport
from jaxmc.draws.summary import Summary, tabulate
from jaxmc.failure import a_function, draw_count, one_of, real_number, warn_of, whole_number
from jaxmc.model.data import as_numbers
from jaxmc.model.rounding import POINTS, check_rounding
from jaxmc.model.target import Target
from jaxmc.precision import holds_float64, in_own_precision, methods_in_own_precision
from jaxmc.randomness import as_key, split_words, standard_key
from jaxmc.trees import Key, PyTree, is_traced, list_names, named_leaves

_FIELDS = ("values", "stats", "report", "origin", "weighting", "scores", "overall", "noise")
_RAW = (
    "The derivative of these draws is partly in their chances, which arrays taken from them do "
    "not carry. Use draws.expect(f), mean(), sd(), ess() or rhat(), or give mc.diagnostics.ess "
    "the Draws itself; or apply jax.lax.stop_gradient."
)
_FROM_A_GRID = 2**17


@jax.tree_util.register_pytree_with_keys_class
@methods_in_own_precision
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
        overall: Overall | None = None,
        noise: Array = None,
    ) -> None:
        self._values, self._stats = values, {} if stats is None else stats
        self.report = ChainReport() if report is None else report
        self.origin = origin  # After `map`, the values that were sampled, which `problems` checks.
        self.weighting = weighting  # Normalized log-weights, or None if all are equal.
        self.scores = scores  # The derivatives of equal log-weights.
        self.overall = overall  # Summaries of every step, where only some are kept.
        self.noise = noise  # Of the log-density, if float32 may have been too coarse for it.
        # Not leaves, since they would bring the data into every copy and file.
        self._target: Target | None = None
        self._go_on: Callable[..., Draws] | None = None

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], None]:
        keys = map(jax.tree_util.GetAttrKey, _FIELDS)
        return list(zip(keys, self.tree_flatten()[0], strict=True)), None

    def tree_flatten(self) -> tuple[tuple[Any, ...], None]:
        fields = self._values, self._stats, self.report, self.origin, self.weighting, self.scores
        return (*fields, self.overall, self.noise), None

    @classmethod
    def tree_unflatten(cls, _: None, fields: Any) -> "Draws":
        return cls(*fields)

    def __reduce__(self) -> Any:
        return Draws, self.tree_flatten()[0]

    def stored_fields(self) -> dict[str, Any]:
        return self._named_fields | {"report": self.report.storable(self._cloud)}

    def replace(self, **changes: Any) -> "Draws":
        return Draws(**self._named_fields | changes)

    def widened(self) -> "Draws":
        return self

    @property
    def notes(self) -> dict[str, Any]:
        return {"_target": self._target, "_go_on": self._go_on}

    @cached_property
    def is_float64(self) -> bool:
        """If so its methods run in 64-bit mode; in a float32 program they return NumPy's arrays."""
        return holds_float64((self._values, self._stats, self.origin, self.weighting, self.overall))

    def drawn_from(self, target: Target | None, go_on: Any = None) -> "Draws":
        """With any deterministic sites of `target`, and a note of it and of how to `extend`."""
        draws = self if target is None or self.origin is not None else completed(self, target)
        draws._target, draws._go_on = target, go_on
        return draws

    def of_parameters(self) -> "Draws":
        """Without deterministic sites."""
        if not isinstance(self.origin, Sampled):
            return self
        report = self.report.mapped(self.cloud, self.origin.of)
        overall = self.overall and Overall(*map(self.origin.of, self.overall))
        return self.replace(values=self._sampled, report=report, origin=None, overall=overall)

    @property
    def values(self) -> PyTree:
        """The pytree of draws, with leading `(chain, draw)` axes. `draws["mu"]` picks by name."""
        return without_derivative(self._values, self.scores, _RAW)

    @property
    def stats(self) -> dict[str, Any]:
        """The kernel's statistics for each draw."""
        return without_derivative(self._stats, self.scores, _RAW)

    def __getitem__(self, name: Any) -> PyTree:
        values = self.values
        if not isinstance(name, str) or (isinstance(values, Mapping) and name in values):
            return values[name]
        if name in getattr(values, "_fields", ()):
            return getattr(values, name)
        try:
            return picker(values, name, len(self._batch))(values)
        except ValueError as error:
            kept = f"{name!r} is not among what keep= kept. " * (self.overall is not None)
            raise KeyError(f"{kept}{error}") from None

    @property
    def num_chains(self) -> int:
        """One, for independent draws."""
        if isinstance(self.report, RunningReport):
            return int(self.report.odd_chains.shape[-2])
        return int(jax.tree.leaves(self._values)[0].shape[len(self._batch)])

    @property
    def num_draws(self) -> int:
        """Per chain."""
        return next((x.shape[len(self._batch) + 1] for x in jax.tree.leaves(self._values)), 0)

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
    def interrupted(self) -> bool:
        """Whether the run was stopped before it had what was asked for."""
        return bool(np.any(getattr(self.report, "interrupted", False)))

    @property
    def cloud(self) -> Cloud:
        if self.overall is not None and not self.num_draws:
            raise ValueError(
                "No draws were kept, so there are only mean(), sd(), mcse(), ess(), rhat() and "
                "summary(). Name what else you need in keep=."
            )
        return self._cloud

    def mean(self) -> PyTree:
        """The posterior mean of each entry."""
        return self._of_every_step("mean", self.report.mean)

    def sd(self) -> PyTree:
        """The posterior standard deviation of each entry."""
        return self._of_every_step("sd", self.report.sd)

    def quantile(self, q: Any) -> PyTree:
        """Quantiles at `q`, a probability or an array of them, whose axes come first."""
        if not is_traced(q):
            q = np.asarray(as_numbers("q", q), float)
            if not ((q >= 0) & (q <= 1)).all():
                raise ValueError(f"q must be between 0 and 1, got {q}.")
        return self.report.quantile(self.cloud, q)

    def interval(self, mass: float = 0.9) -> tuple[PyTree, PyTree]:
        """The `(low, high)` ends of the equal-tailed interval that holds `mass`."""
        if not is_traced(mass) and not 0 < real_number("mass", mass) <= 1:
            raise ValueError(f"mass must be above 0 and at most 1, got {mass}.")
        return self.quantile((1 - mass) / 2), self.quantile((1 + mass) / 2)

    def mcse(self) -> PyTree:
        """The Monte Carlo standard error of `mean()`; for a grid, its quadrature error."""
        return self._of_every_step("mcse", self.report.mcse)

    def ess(self, method: str = "mean") -> PyTree:
        """The effective sample size of x ("mean") or (x - mean)² ("sd"); or "bulk" or "tail"."""
        one_of("method", method, ["mean", "sd", "bulk", "tail"])
        name = {"mean": "ess", "sd": "ess_sd"}.get(method)
        return self._of_every_step(name, partial(self.report.ess, method=method))

    def rhat(self, method: str = "split") -> PyTree:
        """By "split" or "rank". Healthy chains give about 1 + 1 / (effective draws per chain)."""
        name = "rhat" if one_of("method", method, ["split", "rank"]) == "split" else None
        return self._of_every_step(name, partial(self.report.rhat, method=method))

    def map(self, fn: Callable[[PyTree], PyTree]) -> "Draws":
        """The draws of `fn(position)`."""
        values, report = self.cloud.map(a_function("fn", fn)), self.report.mapped(self.cloud, fn)
        return self.replace(values=values, report=report, origin=self._sampled, overall=None)

    def predictive(self, key: Key, simulate: Callable[[Key, PyTree], PyTree]) -> "Draws":
        """The draws of `simulate(key, position)`, each with a key of its own."""
        a_function("simulate", simulate)
        draws, key = self.as_sample(), as_key(key)
        shape = (*draws._batch, draws.num_chains, draws.num_draws)
        words = split_words(key, math.prod(shape)).reshape(*shape, 2)
        keyed = draws.cloud._replace(values=(words, draws._values))
        values = keyed.map(lambda pair: simulate(standard_key(pair[0]), pair[1]))
        return draws.replace(values=values, origin=draws._sampled)

    def expect(self, fn: Callable[[PyTree], PyTree]) -> PyTree:
        """The posterior mean of `fn(position)`."""
        return self.map(fn).mean()

    def probability(self, event: Callable[[PyTree], PyTree]) -> PyTree:
        """The posterior probability that `event(position)` is true."""
        happened = self.map(a_function("event", event))
        for leaf in jax.tree.leaves(happened._values):
            if leaf.dtype != bool:
                raise TypeError(f"event must return booleans, got {leaf.dtype}; see expect().")
        return happened.mean()

    def density(self, name: str = "x", points: int = 512) -> Density:
        """`(x, density)` of a parameter such as `"beta"`, or an entry such as `"beta[0]"`.

        It is a kernel estimate at `points` places, or for a grid the marginal at its own points.
        """
        self.require_one_run("density()")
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
        origin = self.origin if isinstance(self.origin, Sampled) else None
        draws = Draws(values, {}, resampling.Resampled(self, misplaced), origin, scores=scores)
        if not replace and not is_traced(draws):
            warn_of(draws.problems)
        return draws.drawn_from(self._target)

    def reweight(self, target: Target, *, source: Target | None = None) -> "Draws":
        """The same draws, weighted toward another `target`; `report.pareto_k` says how well.

        `source` is their own target, which must be given if they came out of `jit` or a file.
        """
        source = self._target if source is None else source
        if source is None or self._is_mapped:
            raise ValueError(
                "reweight() takes no map() or keep= before it, and needs its target: give source= "
                "for draws that came out of jit or a file."
            )
        draws = self.of_parameters().as_sample()
        values, log_weights, report = reweighting.reweight(detached(draws), source, target)
        draws = Draws(values, draws._stats, report, None, log_weights, noise=self.noise)
        if (noise := check_rounding(target, draws.cloud.typical(POINTS))) is not None:
            draws = draws.replace(noise=noise if self.noise is None else noise + self.noise)
        draws = draws.drawn_from(target)
        if not is_traced(draws):
            warn_of(draws.problems)
        return draws

    def as_sample(self) -> "Draws":
        """Draws whose summaries are of their values: in place of a grid, many draws from it."""
        if self.overall is not None:
            return self.replace(overall=None).drawn_from(self._target)
        return self if self.report.is_sample else self.resample(jax.random.key(0), _FROM_A_GRID)

    def extend(self, *, num_draws: int | None = None, ess: float | None = None) -> "Draws":
        """These draws of `mc.sample` and more, with no new warm-up: `num_draws` more per chain, or
        `ess` in all. With neither, an interrupted run is finished."""
        if self._go_on is None:
            raise ValueError(
                "extend() needs draws straight from mc.sample, not from map(), jit, grad or a "
                "file. To extend a run in another process, give mc.sample a checkpoint=."
            )
        draws = self._go_on(self.of_parameters(), num_draws, ess)
        warn_of(draws.problems)
        return draws

    def save(self, path: Any) -> None:
        """Write everything to one file, for `mc.load`."""
        self._require_values("save()")
        saving.save(self, path)

    @cached_property
    @in_own_precision
    def problems(self) -> list[str]:
        """One sentence for each check that failed; empty when all is well."""
        self._require_values("problems")
        run = jax.tree.map(np.asarray, (self._sampled, self._stats, self.report, self.noise))
        return problems_of_runs(
            run, self._batch, lambda one: with_noise(one[2].problems(*one[:2]), one[3])
        )

    def summary(self) -> Summary:
        """A table of every entry's moments, quantiles and diagnostics, with any problems."""
        self._require_values("summary()")
        table = {"mean": self.mean(), "sd": self.sd()}
        if self.num_draws:
            quantiles = jax.tree.map(np.asarray, self.quantile([0.05, 0.5, 0.95]))
            for i, heading in enumerate(["5%", "50%", "95%"]):
                row = partial(np.take, indices=i, axis=len(self._batch))
                table[heading] = jax.tree.map(row, quantiles)
        if self.overall is None:
            table |= self.report.diagnostics(self.cloud, table["sd"])
        else:
            table |= self.overall._asdict()
        caption = self.report.caption(self.num_chains, self.num_draws, self._stats)
        caption += " In float64." * self.is_float64
        return tabulate(table, caption, self.problems)

    def to_arviz(
        self,
        target: Target | None = None,
        *,
        dims: Mapping[str, Sequence[str] | str] | None = None,
        coords: Mapping[str, Any] | None = None,
        log_likelihood: bool = True,
    ) -> Any:
        """ArviZ's posterior, sample statistics and log-likelihoods. Weighted draws are resampled.

        Args:
            target: For the log-likelihoods, if the draws came out of `jit`, a file or a fit.
            dims: Names for the axes of a variable, as in `{"beta": ["predictor"]}`.
            coords: Labels along those axes, as in `{"predictor": ["age", "dose"]}`.
            log_likelihood: Whether to include them, if the target has one term per observation.
        """
        self.require_one_run("to_arviz()")
        if target is not None:
            reweighting.require_draws_of(target, self)
        target = self._target if target is None else target
        return export.to_arviz(self, target, dims, coords, log_likelihood)

    def require_one_run(self, what: str) -> None:
        self._require_values(what)
        if self._batch:
            raise ValueError(f"{what} takes one run: jax.tree.map(lambda x: x[i], draws).")

    def __repr__(self) -> str:
        names = list_names([name for name, _ in named_leaves(self._values)], most=8)
        count = self.report.count(self.num_chains, self.num_draws)
        return f"Draws({count} of {names})" if names else f"Draws({count})"

    def _of_every_step(self, name: str | None, of_kept: Callable[[Cloud], PyTree]) -> PyTree:
        if self.overall is None or name is None:
            return of_kept(self.cloud)
        if not self._is_mapped and is_traced((self._values, self.scores)):
            return moving_as(getattr(self.overall, name), of_kept(self.cloud))
        return getattr(self.overall, name)

    @property
    def _named_fields(self) -> dict[str, Any]:
        return dict(zip(_FIELDS, self.tree_flatten()[0], strict=True))

    @property
    def _cloud(self) -> Cloud:
        return Cloud(self._values, self.weighting, self._batch, self.scores)

    @property
    def _batch(self) -> tuple[int, ...]:
        return self.report.batch_shape

    @property
    def _sampled(self) -> PyTree:
        if isinstance(self.origin, Sampled):
            return self.origin.of(self._values)
        return self._values if self.origin is None else self.origin

    @property
    def _is_mapped(self) -> bool:
        return not isinstance(self.origin, Sampled | None)

    def _require_values(self, what: str) -> None:
        if is_traced(self):
            raise TypeError(
                f"{what} needs values: return the draws from jit or vmap, then read it."
            )
