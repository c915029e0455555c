"""Leave-one-out cross-validation by Pareto smoothing (Vehtari, Gelman and Gabry 2017)."""

import math
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.compilation import array_settings
from jaxmc.diagnostics import pareto
from jaxmc.draws.chains import ChainReport
from jaxmc.draws.cloud import in_a_row
from jaxmc.draws.draws import Draws
from jaxmc.draws.reweighting import require_draws_of
from jaxmc.failure import InferenceError, warn_of
from jaxmc.model.batch import even_blocks, map_points, points_last
from jaxmc.model.target import Target
from jaxmc.precision import in_own_precision
from jaxmc.trees import PyTree, entry_name, flat_entries, is_traced, list_names

_NUMBERS_AT_ONCE = 2**25


@dataclass(frozen=True, repr=False)
class Loo:
    """`pointwise` and `pareto_k` are shaped like the log-likelihood."""

    elpd: float  # The expected log predictive density, summed over the observations.
    se: float  # Its standard error as an estimate for new data.
    p_loo: float  # The effective number of parameters.
    pointwise: jax.Array
    pareto_k: jax.Array
    problems: list[str]

    def __repr__(self) -> str:
        figures = f"elpd {self.elpd:.2f} (se {self.se:.2f}), p_loo {self.p_loo:.2f}"
        head = f"{figures}; {self.pointwise.size:,} observations."
        return "\n".join([head, *(f"Problem: {problem}" for problem in self.problems)])


@in_own_precision
def loo(target: Target, draws: Draws) -> Loo:
    """How well the model predicts each observation from the others.

    The target is from `Target.bayes`, with a `log_likelihood` of one term per observation.
    """
    draws = require_draws_of(target, draws)
    if is_traced((target, draws)):
        raise TypeError("loo needs values: call it outside jit, vmap and grad.")
    terms = jax.eval_shape(target.terms, target.space.shapes).get("log_likelihood")
    if terms is None or terms.size < 2:
        raise ValueError(
            "loo needs an mc.Target.bayes whose log_likelihood returns one term per observation, "
            "not their sum."
        )
    draws = draws.as_sample()
    size = draws.cloud.size
    efficiency = 1.0
    if isinstance(draws.report, ChainReport):
        sizes = flat_entries(draws.ess())
        efficiency = sizes[sizes > 0].mean() / size if (sizes > 0).any() else 1
    blocks, width = even_blocks(terms.size, max(1, _NUMBERS_AT_ONCE // size))
    starts = np.minimum(width * np.arange(blocks), terms.size - width)
    found, tail = (
        np.empty((3, terms.size)),
        math.floor(min(size / 5, 3 * (size / efficiency) ** 0.5)),
    )
    for start in starts:
        found[:, start : start + width] = _block(
            target, draws.values, draws.log_weights, start, width, tail
        )
    pointwise, fitted, k = found

    def named(which: np.ndarray) -> str:
        return list_names([entry_name("", terms.shape, int(i)) for i in np.flatnonzero(which)])

    if not np.isfinite(pointwise).all():
        raise InferenceError(
            f"The log-likelihood of observations {named(~np.isfinite(pointwise))} is not finite at "
            "some draws. Check that the draws are this target's."
        )
    problems, limit = list(draws.problems), min(1 - 1 / math.log10(max(size, 2)), pareto.LARGEST_K)
    if (k > limit).any():
        problems.append(
            f"Observations {named(k > limit)} sway the posterior too much to be left out by "
            f"weighting (Pareto k up to {k.max():.2f}, above {limit:.2f}), so elpd is likely too "
            "high. Refit without each, or use a model with heavier tails."
        )
    warn_of(problems)
    figures = pointwise.sum(), pointwise.std(ddof=1) * terms.size**0.5, (fitted - pointwise).sum()
    elpd, se, p_loo = map(float, figures)
    pointwise, k = jax.device_put((pointwise.reshape(terms.shape), k.reshape(terms.shape)))
    return Loo(elpd, se, p_loo, pointwise, k, problems)


@partial(jax.jit, static_argnums=(4, 5))
@array_settings()
def _block(
    target: Target, values: PyTree, log_weights: jax.Array, start: int, width: int, tail: int
) -> jax.Array:
    """For each of some observations: its log predictive density left out and left in, and k̂."""
    log_weights = log_weights.ravel()

    def terms(position: PyTree) -> jax.Array:
        return jax.lax.dynamic_slice_in_dim(
            target.terms(position)["log_likelihood"].ravel(), start, width
        )

    def of_observation(row: jax.Array) -> jax.Array:
        row = jnp.where(log_weights > -jnp.inf, row, 0)
        smoothed, k, _ = pareto.smooth(log_weights - row, tail)
        return jnp.stack([jax.nn.logsumexp(smoothed + row), jax.nn.logsumexp(log_weights + row), k])

    return jax.lax.map(of_observation, map_points(terms, points_last(in_a_row(values)))).T
