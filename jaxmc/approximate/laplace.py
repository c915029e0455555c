"""Laplace's approximation."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.approximate.ascent import NO_CURVATURE, Peak, derivatives
from jaxmc.approximate.gaussian import Gaussian, checked, require_continuous, vetted
from jaxmc.approximate.modes import (
    Modes,
    find_modes,
    log_gaussian_volume,
    require_few_coordinates,
)
from jaxmc.chains.starts import describe
from jaxmc.compilation import array_settings
from jaxmc.derivatives import detached, tangent_only
from jaxmc.dist.multivariate import MultivariateNormal
from jaxmc.failure import InferenceError
from jaxmc.model.target import Target, as_target
from jaxmc.precision import widening
from jaxmc.trees import PyTree, is_traced

_COARSEST = 0.1  # The gap between floats, in sds of one coordinate given the others.


@widening
def laplace(target: Target, *, init: PyTree = None) -> Gaussian:
    """A Gaussian in unconstrained space, at the mode and with the curvature there.

    The mode is that of the unconstrained density, Jacobian included. The search starts from
    `init`, or from several places. A saddle, a flat direction or a failure to converge is an
    `InferenceError`.

    >>> import jaxmc as mc
    >>> fit = mc.laplace(mc.Target(lambda p: -((p["x"] - 3) ** 2) / 8, {"x": mc.real()}))
    >>> round(float(fit.mode["x"]), 3), round(float(fit.covariance[0, 0]), 3)
    (3.0, 4.0)
    """
    require_few_coordinates(as_target(target), "mc.laplace")
    require_continuous(target, "mc.laplace")
    start = None if init is None else target.space.unconstrain(target.space.as_start(init))
    modes = find_modes(*detached((target, start)))
    fit, peak, coarse = _laplace(target, modes, differentiable=is_traced(target))
    if not is_traced(known := detached(fit)) and np.isnan(known.log_evidence):
        raise InferenceError(_explain(detached(target), detached(peak), np.asarray(coarse)))
    return vetted(fit, target)


@partial(jax.jit, static_argnames="differentiable")
@array_settings()
def _laplace(target: Target, modes: Modes, differentiable: bool) -> tuple[Gaussian, Peak, Any]:
    if not target.has_gradient():
        raise TypeError("mc.laplace needs a log-density that JAX can differentiate twice.")
    best = jnp.argmax(modes.peaks.converged)
    peak = jax.tree.map(lambda x: x[best], modes.peaks)
    coarse = _unresolved(peak)
    fitted = peak.free, peak.factor, peak.log_density
    if differentiable:
        moving = _newton_step(target, peak)
        fitted = jax.tree.map(lambda x, y: x + tangent_only(y), fitted, moving)
    good = peak.converged & ~coarse.any()
    loc, factor, height = (jnp.where(good, x, jnp.nan) for x in fitted)
    normal = MultivariateNormal._of(loc=loc, factor=factor)
    missed = 1 - modes.shares[best]
    return checked(target, normal, height + log_gaussian_volume(factor), missed), peak, coarse


def _newton_step(target: Target, peak: Peak) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The mode, factor and height again, as functions of the target with the right derivatives."""
    density = target.unconstrained_log_density
    step = peak.factor @ (jax.grad(density)(peak.free) @ peak.factor)
    free = peak.free + tangent_only(step)
    hessian = derivatives(density, free, peak.factor, target.largest_array)[1]
    return free, peak.factor @ jnp.linalg.cholesky(jnp.linalg.inv(hessian)), density(free)


def _unresolved(peak: Peak) -> jax.Array:
    """The coordinates whose floats lie too far apart for the width of the peak."""
    widths = jnp.linalg.norm(peak.factor, axis=1)
    inverse = jax.scipy.linalg.solve_triangular(
        peak.factor / widths[:, None], jnp.eye(len(widths)), lower=True
    )
    gap = jnp.finfo(widths.dtype).eps * (abs(peak.free) / 2 / widths + 1)
    return ~(gap * jnp.linalg.norm(inverse, axis=0) < _COARSEST)


def _explain(target: Target, peak: Peak, coarse: np.ndarray) -> str:
    place = describe(target.space.constrain(peak.free)[0])
    along = target.space.named(np.asarray(~(peak.direction < peak.direction.max() / 4)))
    if peak.log_density == np.inf:
        return f"The density grows without bound toward {place}. Check that it is proper."
    if not np.isfinite(float(peak.log_density)):
        return (
            f"No start has a finite log-density; for example {place}. Check that each support "
            "matches the density and that the data are possible, or pass init=."
        )
    if np.isnan(float(peak.curvature)):
        return (
            f"The search did not converge: the derivatives are not finite at {place}. The density "
            "may be unbounded there, or have a jnp.where whose unused branch is NaN."
        )
    if peak.curvature < -NO_CURVATURE:
        return (
            f"There is no mode at {place}: the density curves upward along {along}, as on a "
            "saddle. Check that the posterior is proper, or pass init=."
        )
    if coarse.any() or (peak.curvature < NO_CURVATURE and peak.is_level):
        return (
            f"The density is flat along {target.space.named(coarse) or along} at {place}, or too "
            f"narrow across it for {target.space.dtype}. If the data do not identify these, give "
            "them proper priors; if they do, centre the predictors or enable 64 bits."
        )
    return (
        f"The search did not converge: at {place} the slope or the curvature in {along} was still "
        "changing. The density may be flat or unbounded that way, or have its mode at a kink or "
        "at a bound that its support does not declare. mc.grid and mc.importance need no mode."
    )
