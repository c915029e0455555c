"""R-hat, effective sample sizes and standard errors of `(column, draw, chain)` arrays.

All follow Vehtari, Gelman, Simpson, Carpenter and Bürkner (2021). Each takes the `scores` of
the draws, as `(draw, chain)`, where a derivative is taken through a sampler.
"""

import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
import scipy

from jaxmc.derivatives import detached, moving_as
from jaxmc.diagnostics import ranks
from jaxmc.diagnostics.columns import Array, in_order, mean, pooled, standardize, without_middle
from jaxmc.diagnostics.mixing import SplitChains
from jaxmc.diagnostics.scores import Scores
from jaxmc.dist import Beta
from jaxmc.trees import is_traced

_TAIL = 0.05


def split_rhat(columns: Array, scores: Scores | None = None) -> Array:
    return SplitChains(standardize(columns)[0], scores).rhat()


def rank_rhat(columns: Array, scores: Scores | None = None) -> Array:
    """The larger of those of the ranks of the draws, and of their distances from the median."""
    xp, (columns, scores) = columns.__array_namespace__(), _halved(columns, scores)
    z, ordered = ranks.normal_scores(columns, scores)
    bulk = SplitChains(z, scores).rhat()
    distances = _unless_constant(ranks.folded(columns, ordered, scores), columns)
    del z, ordered
    return xp.maximum(bulk, SplitChains(ranks.normal_scores(distances, scores)[0], scores).rhat())


def bulk_ess(columns: Array, scores: Scores | None = None) -> Array:
    columns, scores = _halved(columns, scores)
    return SplitChains(ranks.normal_scores(columns, scores)[0], scores).ess()


def mean_ess(columns: Array, scores: Scores | None = None) -> Array:
    return SplitChains(standardize(columns)[0], scores).ess()


def sd_ess(columns: Array, scores: Scores | None = None) -> Array:
    """That of (x - mean)²."""
    return _ess_of_squares(_centred(columns, scores)[0] ** 2, scores)


def quantile_ess(columns: Array, level: float, scores: Scores | None = None) -> Array:
    above = ranks.above_quantile(columns, in_order(columns), level, scores)
    return SplitChains(above, scores).ess()


def tail_ess(columns: Array, scores: Scores | None = None, ordered: Array = None) -> Array:
    """The smaller of those of the 5% and 95% quantiles."""
    ordered = in_order(columns) if ordered is None else ordered
    low, high = (ranks.above_quantile(columns, ordered, q, scores) for q in (_TAIL, 1 - _TAIL))
    # Discrete draws often have nothing above their upper quantile.
    sizes = [SplitChains(above, scores).ess() for above in (_unless_constant(high, low), low)]
    return columns.__array_namespace__().minimum(*sizes)


def mean_error(columns: Array, scores: Scores | None = None) -> Array:
    (deviation, scale), size = _centred(columns, scores), pooled(columns).shape[1]
    variance = _average(deviation**2, scores) * (size / (size - 1))
    return scale * (variance / SplitChains(deviation, scores).ess()) ** 0.5


def sd_error(columns: Array, scores: Scores | None = None) -> Array:
    """By the delta method, from the error of the mean of (x - mean)²."""
    deviation, scale = _centred(columns, scores)
    squares = deviation**2
    variance = _average(squares, scores)
    spread = _average((squares - variance[:, None, None]) ** 2, scores)
    return scale * (spread / variance / _ess_of_squares(squares, scores)) ** 0.5 / 2


def quantile_error(columns: Array, level: float, scores: Scores | None = None) -> Array:
    """Half the distance between the draws that bound a 68% interval for the quantile."""
    xp, ordered = columns.__array_namespace__(), in_order(columns)
    ess = SplitChains(ranks.above_quantile(columns, ordered, level, scores), scores).ess()
    a, b = (detached(ess)[:, None] * share + 1 for share in (level, 1 - level))
    ends, size = scipy.special.ndtr([-1, 1]), ordered.shape[1]
    ends = scipy.special.betaincinv(a, b, ends) if xp is np else Beta(a, b).quantile(ends)
    places = xp.clip(xp.nan_to_num(ends) * size - 1, 0, size - 1)
    places = xp.stack([xp.floor(places[:, 0]), xp.ceil(places[:, 1])], 1).astype(int)
    low, high = xp.take_along_axis(ordered, places, 1).T
    error = xp.where(xp.isnan(ess), math.nan, (high - low) / 2)
    if not is_traced(columns):
        return error
    # The error is about the slope of the quantiles, over the root of the ESS.
    low, high = ranks.smooth_quantile(columns, jnp.array(ranks.window(level)), scores)
    return moving_as(error, error * jnp.log(jnp.where(low < high, high - low, 1) / ess**0.5))


RHATS = {"rank": rank_rhat, "split": split_rhat}
SIZES: dict[str, Callable[..., Array]] = {
    "bulk": bulk_ess,
    "tail": tail_ess,
    "mean": mean_ess,
    "sd": sd_ess,
    "quantile": quantile_ess,
}
ERRORS = {"mean": mean_error, "sd": sd_error, "quantile": quantile_error}
SORT_FREE = (split_rhat, mean_ess, sd_ess, mean_error, sd_error)


def _halved(columns: Array, scores: Scores | None) -> tuple[Array, Scores | None]:
    """Ranks are among the draws that the two halves hold."""
    halved = scores and Scores(*(without_middle(x[None])[0] for x in scores))
    return without_middle(columns), halved


def _average(columns: Array, scores: Scores | None) -> Array:
    if scores is None:
        return mean(columns)
    return mean(columns * (1 + scores.of_draws - scores.of_draws.mean()))


def _centred(columns: Array, scores: Scores | None) -> tuple[Array, Array]:
    deviation, scale = standardize(columns)
    if scores is not None:
        deviation -= _average(deviation, scores)[:, None, None]
    return deviation, scale


def _ess_of_squares(squares: Array, scores: Scores | None) -> Array:
    """They may be constant, which must come out as exact zeros."""
    squares -= detached(squares[:, :1, :1].copy())
    return SplitChains(squares, scores).ess()


def _unless_constant(columns: Array, others: Array) -> Array:
    constant = pooled(columns).min(1) == pooled(columns).max(1)
    if isinstance(columns, np.ndarray) and not constant.any():
        return columns
    return columns.__array_namespace__().where(constant[:, None, None], others, columns)
