"""A Gaussian in unconstrained space, as an approximation of a posterior."""

import math
from dataclasses import KW_ONLY, replace
from functools import cached_property, partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jaxmc.approximate.mixture import Mixture, weigh_points
from jaxmc.approximate.modes import discrete_coordinates, log_gaussian_volume
from jaxmc.compilation import array_settings
from jaxmc.derivatives import detached
from jaxmc.diagnostics import weighted
from jaxmc.diagnostics.columns import Array
from jaxmc.dist.multivariate import MultivariateNormal, gram
from jaxmc.draws.cloud import Cloud
from jaxmc.draws.draws import Draws
from jaxmc.draws.entries import Entries, rounded_density, with_noise
from jaxmc.draws.report import Report, problems_of_runs
from jaxmc.failure import as_shape, warn_of, whole_number
from jaxmc.model.rounding import POINTS, check_rounding
from jaxmc.model.space import Space
from jaxmc.model.target import Target
from jaxmc.precision import holds_float64, in_own_precision, methods_in_own_precision
from jaxmc.randomness import as_key, fast_key
from jaxmc.trees import Key, PyTree, is_traced, list_names, pytree, static

Fit = TypeVar("Fit", bound="Gaussian")

_CHECK_DRAWS = (256, 4096)
_CHECK_WORK = 2**26
_LARGEST_SHIFT = 1.0
_LARGEST_STRETCH = 1.5
_LARGEST_EVIDENCE_ERROR = 0.5
_LARGEST_MISSED_SHARE = 0.02


@pytree
class Approximate(Report):
    """How far importance sampling found the approximation to be from the posterior."""

    log_evidence: Array
    log_evidence_error: Array
    shifts: Array  # Of the mean of each unconstrained coordinate, in the approximation's sds.
    stretches: Array  # The posterior's sds, in the same units.
    missed_share: Array  # Of the mass, in other modes that were found.
    names: tuple[str, ...] = static()
    _: KW_ONLY
    noise: Array = None  # Of the log-density, from its rounding.

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return np.shape(self.log_evidence)

    def problems(self, values: PyTree, stats: PyTree) -> list[str]:
        if np.isnan(self.log_evidence):
            return ["The fit failed. Call it outside jit and vmap for an error that says why."]
        found = list(rounded_density(self.log_evidence))
        if self.missed_share > _LARGEST_MISSED_SHARE:
            found.append(
                f"The posterior has other modes, with about {self.missed_share:.0%} of its mass, "
                "and a Gaussian covers one. mc.importance, with no proposal, covers several."
            )
        with np.errstate(divide="ignore"):
            ratios = np.maximum(self.stretches, 1 / self.stretches)
        faults = np.maximum(self.shifts / _LARGEST_SHIFT, np.log(ratios) / np.log(_LARGEST_STRETCH))
        if (
            not (faults.max() < 1 and self.log_evidence_error < _LARGEST_EVIDENCE_ERROR)
            and not found
        ):
            worst = self.names[faults.argmax()]
            found.append(
                f"The posterior is far from Gaussian, most of all in {worst}: a mean may be off "
                f"by {self.shift:.2g} sd, an sd by a factor of {ratios.max():.2g} and the log "
                f"evidence by {self.log_evidence_error:.2g}. Correct it with mc.importance, or "
                "use mc.sample."
            )
        if values is not None:
            entries = Entries(values)
            found += entries.rounded(entries.resolution())
        return with_noise(found, self.noise)

    @property
    def shift(self) -> Array:
        return self.shifts.max(-1)

    def caption(self, num_chains: int, num_draws: int, stats: PyTree) -> str:
        return (
            f"{num_draws:,} draws of an approximation, whose means are off by about "
            f"{np.max(self.shift):.2f} sd at most; mcse includes that."
        )

    def evidence(self) -> tuple[Array, Array]:
        return self.log_evidence, self.log_evidence_error

    def mcse(self, cloud: Cloud) -> PyTree:
        relative = cloud.for_every_entry((1 / cloud.size + self.shift**2) ** 0.5)
        return jax.tree.map(jnp.multiply, cloud.sd(), relative)


@pytree
@methods_in_own_precision
class Gaussian:
    """From `mc.laplace` or `mc.vi`. It is a proposal on the user's scale, Jacobian included."""

    space: Space
    unconstrained: MultivariateNormal
    report: Approximate
    source: Target | None  # The target, if its deterministic sites must come with the draws.

    @property
    def is_float64(self) -> bool:
        return holds_float64(self.report.log_evidence)

    @property
    @in_own_precision
    def mode(self) -> PyTree:
        """The position at the centre."""
        return Cloud(None, None, self.report.batch_shape).each_run(_centre)(self)

    @property
    @in_own_precision
    def covariance(self) -> jax.Array:
        """Of the unconstrained coordinates, in the order of `names`."""
        return gram(self.unconstrained.factor)

    @property
    def names(self) -> tuple[str, ...]:
        """Of the unconstrained coordinates."""
        return self.report.names

    @property
    def log_evidence(self) -> jax.Array:
        """By Laplace's formula, or for `mc.vi` by importance sampling from the fit."""
        return self.report.log_evidence

    @property
    def log_evidence_error(self) -> jax.Array:
        """An estimate of how far `log_evidence` is off."""
        return self.report.log_evidence_error

    @cached_property
    def problems(self) -> list[str]:
        """One sentence for each sign that the fit is poor."""
        if is_traced(self):
            raise TypeError("problems needs values: return the fit from jit or vmap, then read it.")
        report = jax.tree.map(np.asarray, self.report)
        return problems_of_runs(report, report.batch_shape, lambda run: run.problems(None, None))

    def sample(self, key: Key, shape: int | tuple[int, ...] = ()) -> PyTree:
        """Positions, with leading axes of this `shape`."""
        return _sample(self._single(), as_key(key), as_shape(shape))

    def log_prob(self, x: PyTree) -> jax.Array:
        """Of one position, or of an array of them."""
        shapes = self.space.shapes
        x = jax.tree.map(lambda like, leaf: jnp.asarray(leaf, like.dtype), shapes, x)
        return _log_prob(self._single(), x)

    def draws(self, key: Key, n: int) -> Draws:
        """`n` draws, whose `mcse()` includes the estimated bias of the fit."""
        values = self.sample(key, (1, whole_number("n", n)))
        draws = Draws(values, report=self.report).drawn_from(self.source)
        if not is_traced(draws):
            warn_of(draws.problems)
        return draws

    def __repr__(self) -> str:
        return f"Gaussian(over {list_names([name for name, _ in self.space.supports], most=8)})"

    def _single(self) -> "Gaussian":
        if self.report.batch_shape:
            raise ValueError("These fits came out of vmap: use them inside vmap too.")
        return self


def vetted(fit: Fit, target: Target) -> Fit:
    """Warn of a fit's problems, unless float64 may cure them. Under `jit` they are only noted."""
    known = detached(fit)
    is_known = not is_traced(known)
    noise = check_rounding(target, Partial(_typical, known), is_known and bool(known.problems))
    if noise is not None:
        fit, known = (replace(own, report=replace(own.report, noise=noise)) for own in (fit, known))
    if not is_traced(known):
        warn_of(known.problems)
    return fit


def _typical(fit: Gaussian) -> PyTree:
    normal = fit.unconstrained
    white = np.random.default_rng(0).standard_normal((POINTS, fit.space.size), np.float32)
    return jax.vmap(lambda z: fit.space.constrain(normal.loc + normal.factor @ z)[0])(white)


def source_of_sites(target: Target) -> Target | None:
    return target if target.sites is not None and target.sites.derived_shapes else None


def require_continuous(target: Target, method: str) -> None:
    if (discrete := discrete_coordinates(target)).any():
        raise ValueError(
            f"{method} needs continuous parameters, but {target.space.named(discrete)} is "
            "discrete. Sum it out, or use mc.grid, mc.importance or mc.sample."
        )


def checked(
    target: Target, normal: MultivariateNormal, log_evidence: jax.Array, missed_share: jax.Array
) -> Gaussian:
    """Weigh the same heavy-tailed draws by the target and by `normal`, and compare.

    They are always the same draws, and an exact fit shows no error at all.
    """
    fixed_target, fixed, claimed = jax.lax.stop_gradient((target, normal, log_evidence))
    count = int(np.clip(_CHECK_WORK // target.largest_array, *_CHECK_DRAWS))
    mixture = Mixture.of(jnp.ones(1), fixed.loc[None], fixed.factor[None])
    free = mixture.draw(fast_key(jax.random.key(0)), count)
    weighed, white, _ = weigh_points(mixture, fixed_target, free)
    squares = (white**2).sum(1)
    own = -squares[0] / 2 - log_gaussian_volume(fixed.factor) - mixture.log_parts(squares)[0]
    (true, log_total), (normal_weights, log_one) = map(weighted.normalize, (weighed.log_ratio, own))
    z = fixed.factor / fixed.sd()[:, None] @ white[0]
    (mean, sd), (own_mean, own_sd) = (weighted.spread(z, w) for w in (true, normal_weights))
    noise = jnp.linalg.norm(true - normal_weights)
    error = abs(log_total - log_one - claimed) + noise - jnp.log1p(-missed_share)
    error += jnp.finfo(error.dtype).eps * (abs(claimed) + 10)
    shifts, names = abs(mean - own_mean) + noise, tuple(target.space.coordinate_names())
    report = Approximate(log_evidence, error, shifts, sd / own_sd, missed_share, names)
    return Gaussian(target.space, normal, report, source_of_sites(target))


@jax.jit
def _centre(fit: Gaussian) -> PyTree:
    return fit.space.constrain(fit.unconstrained.loc)[0]


@partial(jax.jit, static_argnums=2)
@array_settings()
def _sample(fit: Gaussian, key: Key, shape: tuple[int, ...]) -> PyTree:
    free = fit.unconstrained.sample(key, math.prod(shape))
    positions = jax.vmap(fit.space.constrain)(free)[0]
    return jax.tree.map(lambda x: x.reshape(shape + x.shape[1:]), positions)


@jax.jit
@array_settings()
def _log_prob(fit: Gaussian, positions: PyTree) -> jax.Array:
    def of_one(position: PyTree) -> jax.Array:
        free = fit.space.unconstrain(position)
        density = fit.unconstrained.log_prob(free) - fit.space.constrain(free)[1]
        return jnp.where(fit.space.contains(position), density, -jnp.inf)

    function: Any = of_one
    for _ in range(jax.tree.leaves(positions)[0].ndim - jax.tree.leaves(fit.space.shapes)[0].ndim):
        function = jax.vmap(function)
    return function(positions)
