"""How much a posterior depends on its prior, from the draws at hand."""

import math
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.compilation import array_settings
from jaxmc.diagnostics.power import power_sensitivity
from jaxmc.draws.draws import Draws
from jaxmc.draws.entries import Entries
from jaxmc.draws.reweighting import require_draws_of
from jaxmc.draws.summary import Summary
from jaxmc.failure import as_names
from jaxmc.model.hyperparameters import as_continuous, default_hyperparameters, slope_by
from jaxmc.model.target import Target
from jaxmc.precision import in_own_precision
from jaxmc.trees import PyTree, entry_name, is_traced

_SENSITIVE = 0.05  # The threshold of Kallioinen, Paananen, Bürkner and Vehtari (2024).
_NUMBERS_AT_ONCE = 2**25
_MOST_SHOWN = 6
_POWERS = ("prior", "prior_error", "likelihood", "likelihood_error")


@dataclass(frozen=True, repr=False)
class Sensitivity:
    """Pytrees shaped like the parameters; the first four are None unless the target has a prior."""

    prior: PyTree
    prior_error: PyTree
    likelihood: PyTree
    likelihood_error: PyTree
    derivatives: dict[str, PyTree]  # Of the mean; a hyperparameter's own axes come last.
    derivative_errors: dict[str, PyTree]
    problems: list[str]
    table: Summary

    @property
    def conflict(self) -> PyTree:
        """Where both the prior and the likelihood pull on the posterior."""
        return jax.tree.map(
            lambda a, b: jnp.minimum(a, b) > _SENSITIVE, self.prior, self.likelihood
        )

    def __repr__(self) -> str:
        return repr(self.table)

    def _repr_html_(self) -> str:
        return self.table._repr_html_()


@in_own_precision
def sensitivity(target: Target, draws: Draws, by: Any = None) -> Sensitivity:
    """Power-scaling sensitivity to prior and likelihood, and derivatives of the posterior mean.

    `by` names entries of the target's data. By default they are those that its prior reads.

    >>> import jax, jaxmc as mc
    >>> from jax.scipy.stats import norm
    >>> target = mc.Target.bayes(
    ...     lambda p, data: norm.logpdf(p["mu"], data["m"]),
    ...     lambda p, data: norm.logpdf(data["y"], p["mu"]),
    ...     {"mu": mc.real()},
    ...     {"m": 0, "y": 4},
    ... )
    >>> found = mc.sensitivity(target, mc.sample(jax.random.key(0), target))
    >>> bool(found.conflict["mu"]), round(float(found.derivatives["m"]["mu"]), 1)
    (True, 0.5)
    """
    draws = require_draws_of(target, draws)
    if is_traced((target, draws)):
        raise TypeError("sensitivity needs values: call it outside jit, vmap and grad.")
    if by is None and not target.has_prior:
        raise ValueError(
            "The target has no prior of its own: build it with mc.Target.bayes, or name entries "
            "of its data with by=."
        )
    names = default_hyperparameters(target) if by is None else as_names("by", by)
    slopes = {name: _mean_slopes(as_continuous(target, name), draws, name) for name in names}
    entries, problems = Entries(jax.tree.map(np.asarray, draws.values)), list(draws.problems)
    columns, powers = {}, dict.fromkeys(_POWERS)
    if target.has_prior:
        powers = dict(zip(_POWERS, _power_slopes(target, draws), strict=True))
        for name, tree in powers.items():
            columns[name.replace("_error", " mcse")] = _rows(tree, draws)[:, 0]
        problems += _verdicts(entries, columns["prior"], columns["likelihood"])
    shown = [
        (entry_name(name, shape, i), _rows(slope, draws)[:, i], _rows(error, draws)[:, i])
        for name, (slope, error, shape) in slopes.items()
        for i in range(min(math.prod(shape), _MOST_SHOWN))
    ]
    for name, slope, error in shown[:_MOST_SHOWN]:
        columns |= {f"d/d{name}": slope, f"d/d{name} mcse": error}
    caption = f"Sensitivities above {_SENSITIVE} matter. " * target.has_prior
    caption += "Derivatives are of the posterior mean." * bool(shown)
    return Sensitivity(
        **powers,
        derivatives={name: own[0] for name, own in slopes.items()},
        derivative_errors={name: own[1] for name, own in slopes.items()},
        problems=problems,
        table=Summary(entries.names, columns, caption.strip(), problems),
    )


def _rows(tree: PyTree, draws: Draws) -> np.ndarray:
    """One for each entry of the parameters."""
    pairs = zip(jax.tree.leaves(tree), jax.tree.leaves(draws.cloud.shapes), strict=True)
    return np.concatenate([np.reshape(x, (like.size, -1)) for x, like in pairs if like.size])


def _power_slopes(target: Target, draws: Draws) -> list[PyTree]:
    """For the prior and for the likelihood, the slopes and their errors."""
    draws = draws.as_sample()
    terms = draws.map(lambda p: jax.tree.map(jnp.sum, target.terms(p))).values
    factors = np.stack([terms["log_prior"], terms["log_likelihood"]])
    weights = np.exp(np.asarray(draws.log_weights, float))
    if not np.isfinite(factors[:, weights > 0]).all():
        raise ValueError(
            "The target's density is zero or NaN at some draws, so they are not its own."
        )
    cloud = draws.cloud._replace(values=jax.tree.map(np.asarray, draws.values))
    found = cloud.summarize(partial(power_sensitivity, factors=factors, weights=weights))
    return [jax.tree.map(itemgetter((i, j)), found) for j in range(2) for i in range(2)]


@array_settings()
def _mean_slopes(target: Target, draws: Draws, name: str) -> tuple[PyTree, PyTree, tuple[int, ...]]:
    """Each parameter's covariance with the slope of the log-density, its error, and the shape of
    the hyperparameter."""
    slope, shape = slope_by(target, name)
    centre, mean_slope = draws.mean(), draws.expect(slope)

    def products(which: slice, position: PyTree) -> PyTree:
        own = (slope(position) - mean_slope)[which]
        return jax.tree.map(lambda x, mean: (x - mean)[..., None] * own, position, centre)

    size = draws.cloud.size * sum(x.size for x in jax.tree.leaves(centre))
    width, parts = max(1, _NUMBERS_AT_ONCE // size), []
    for start in range(0, len(mean_slope), width):
        mapped = draws.map(partial(products, slice(start, start + width)))
        # A slope that is constant has no covariance, and so no error.
        parts.append((mapped.mean(), jax.tree.map(_error, mapped.mcse(), mapped.sd())))

    def join(*xs: jax.Array) -> jax.Array:
        return jnp.concatenate(xs, -1).reshape((*xs[0].shape[:-1], *shape))

    slopes, errors = jax.tree.map(join, *parts)
    return slopes, errors, shape


def _error(mcse: jax.Array, sd: jax.Array) -> jax.Array:
    return jnp.where(sd == 0, 0, mcse)


def _verdicts(entries: Entries, prior: np.ndarray, likelihood: np.ndarray) -> list[str]:
    found, follows_prior = [], prior > _SENSITIVE
    if names := entries.named(follows_prior & (likelihood > _SENSITIVE), prior):
        found.append(
            f"The prior and the likelihood may conflict about {names}: both pull on the "
            "posterior. Check that the prior is what you believe, or give it heavier tails."
        )
    if names := entries.named(follows_prior & (likelihood <= _SENSITIVE), prior):
        found.append(
            f"The prior decides {names}, about which the data say little. Make sure of that "
            "prior, or get more data."
        )
    return found
