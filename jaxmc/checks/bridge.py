"""The evidence from posterior draws, by bridge sampling (Meng and Wong 1996)."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.approximate.mixture import Mixture, out_of_bins, weigh_points
from jaxmc.approximate.modes import require_few_coordinates
from jaxmc.compilation import array_settings
from jaxmc.derivatives import detached
from jaxmc.diagnostics import weighted
from jaxmc.draws.cloud import in_a_row
from jaxmc.draws.draws import Draws
from jaxmc.draws.reweighting import require_draws_of
from jaxmc.failure import InferenceError, warn_of
from jaxmc.model.batch import map_points, points_last
from jaxmc.model.discrete import Discrete
from jaxmc.model.response import with_derivatives
from jaxmc.model.target import Target
from jaxmc.precision import in_own_precision
from jaxmc.randomness import as_key, fast_key, open_uniform
from jaxmc.trees import Key, PyTree, is_traced

_FEWEST_DRAWS = 100
_BISECTIONS = 40
_LARGEST_ERROR = 0.3
_MOST_FAILED = 1e-3


class Evidence(NamedTuple):
    log_evidence: jax.Array
    log_evidence_error: jax.Array  # Its standard error.

    @property
    def problems(self) -> list[str]:
        if np.isnan(np.asarray(self.log_evidence)).any():
            return [
                "The draws are constant, or the target's density is zero or NaN at them. Check "
                "that they are this target's."
            ]
        if np.all(self.log_evidence_error < _LARGEST_ERROR):
            return []
        return [
            "The posterior and the ellipsoid fitted to it hardly overlap, so the evidence and its "
            "error cannot be trusted. Draw more, or use mc.smc."
        ]


@in_own_precision
def evidence(key: Key, target: Target, draws: Draws) -> Evidence:
    """The log of the integral of the target's density, from any draws of it, with its error.

    >>> import jax, jaxmc as mc
    >>> target = mc.Target(lambda p: -2 * p["x"], {"x": mc.positive()})
    >>> draws = mc.sample(jax.random.key(0), target)
    >>> round(float(mc.evidence(jax.random.key(1), target, draws).log_evidence), 1)
    -0.7
    """
    draws = require_draws_of(target, draws)
    require_few_coordinates(target, "mc.evidence")
    draws = detached(draws).as_sample()
    if draws.cloud.size < _FEWEST_DRAWS:
        raise ValueError(f"evidence needs {_FEWEST_DRAWS} draws or more, got {draws.cloud.size}.")
    arguments = as_key(key), target, draws.values, draws.log_weights
    log_evidence, own_error, influence = _bridge(*arguments)
    if is_traced(target):
        log_evidence += with_derivatives(target, in_a_row(draws.values), draws.log_weights.ravel())[
            2
        ]
    error = draws.report.mcse(draws.cloud._replace(values=influence, scores=None))
    # Chains too short for an ESS are many, and each one's mean is an independent draw.
    error = jnp.where(jnp.isnan(error), influence.mean(1).std() / len(influence) ** 0.5, error)
    result = Evidence(log_evidence, jnp.hypot(own_error, error))
    if not is_traced(known := detached(result)):
        if np.isnan(known.log_evidence):
            raise InferenceError(known.problems[0])
        warn_of([*draws.problems, *known.problems])
    return result


@jax.jit
@array_settings()
def _bridge(key: Key, target: Target, values: PyTree, log_weights: jax.Array) -> tuple[Any, ...]:
    """The estimate, its error from the proposals, and each draw's influence on it."""
    target, (bin_key, key) = detached(target), jax.random.split(fast_key(key))
    (chains, length), count = log_weights.shape, log_weights.size
    free = _coordinates(bin_key, target, values)
    # Draws that both fit the ellipsoid and cross the bridge would bias it.
    fits = (
        (jnp.arange(chains * length) < chains // 2 * length)
        if chains > 1
        else jnp.arange(length) < length // 2
    )
    log_weights = log_weights.ravel()
    mixture = _ellipsoid(free, jnp.where(fits, log_weights, -jnp.inf))
    weights, log_share = weighted.normalize(jnp.where(fits, -jnp.inf, log_weights))
    both = jnp.concatenate([free, mixture.draw(key, count)], axis=1)
    at_draws, at_proposals = jnp.split(weigh_points(mixture, target, both)[0].log_ratio, 2)
    usable = (weights > 0) & jnp.isfinite(at_draws)
    origin = at_draws[(weights * usable).argmax()]
    tilt = jnp.log((weights**2).sum() * count)  # Of the two effective sample sizes.

    def terms(guess: jax.Array) -> tuple[jax.Array, jax.Array]:
        from_draws = jnp.where(usable, jax.nn.sigmoid(guess + tilt - (at_draws - origin)), 0)
        return from_draws, jnp.exp(tilt) * jax.nn.sigmoid(at_proposals - origin - guess - tilt)

    def halve(_: int, ends: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        middle = (ends[0] + ends[1]) / 2
        from_draws, from_proposals = terms(middle)
        low = weights @ from_draws < from_proposals.mean()
        return jnp.where(low, middle, ends[0]), jnp.where(low, ends[1], middle)

    reach = abs(at_draws - origin).max(where=usable, initial=0) + 50
    guess = jax.lax.fori_loop(0, _BISECTIONS, halve, (-reach, reach))[0]
    from_draws, from_proposals = terms(guess)
    error = from_proposals.std() / from_proposals.mean() / math.sqrt(count)
    error += jnp.finfo(error.dtype).eps * (abs(origin) + 10)
    influence = jnp.where(usable, from_draws / (weights @ from_draws) - 1, 0) / jnp.exp(log_share)
    right = weights @ ~usable < _MOST_FAILED
    return jnp.where(right, origin + guess, jnp.nan), error, influence.reshape(chains, length)


def _coordinates(key: Key, target: Target, values: PyTree) -> jax.Array:
    """Those of `Mixture`, with each discrete value spread over its bin."""
    free = map_points(target.space.unconstrain, points_last(in_a_row(values)))
    supports = [support for _, support in target.space.supports]
    widths = [4 / len(s.values) if isinstance(s, Discrete) else 0 for s in supports]
    if not any(widths):
        return free
    each = np.repeat(widths, [s.size for s in supports])[:, None]
    return out_of_bins(target, (free + each * (open_uniform(key, free.shape) - 0.5)).T).T


def _ellipsoid(free: jax.Array, log_weights: jax.Array) -> Mixture:
    """Correlations shrink by the share of them that is noise."""
    weights = weighted.normalize(jnp.where(jnp.isfinite(free).all(0), log_weights, -jnp.inf))[0]
    mean, sd = weighted.spread(free, weights)
    z, identity = (
        jnp.where(weights > 0, (free - mean[:, None]) / sd[:, None], 0),
        jnp.eye(len(free)),
    )
    shared = (z * weights) @ z.T * (1 - identity)
    noise = len(free) * (len(free) - 1) * (weights**2).sum()
    kept = jnp.clip(1 - noise / jnp.maximum((shared**2).sum(), 1e-20), 0, 1 - 1e-6)
    factor = sd[:, None] * jnp.linalg.cholesky(identity + kept * shared)
    return Mixture.of(jnp.ones(1), mean[None], factor[None])
