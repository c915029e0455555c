"""Conjugate linear regression."""

from typing import Any

import numpy as np

from jaxmc.compilation import array_settings
from jaxmc.conjugate.least_squares import Fit, least_squares, with_prior
from jaxmc.conjugate.normals import LOG_2PI, log_variance_evidence
from jaxmc.conjugate.update import Update, as_prior, beside, given
from jaxmc.dist import MultivariateNormal, MultivariateNormalInverseGamma, Normal, StudentT
from jaxmc.dist.arguments import FINITE, POSITIVE, Array, broadcast, require
from jaxmc.dist.special import log
from jaxmc.trees import list_names, namespace

_IMPROPER = "Under the flat prior the posterior is then improper"


@array_settings()
def linear_regression(X: Any, y: Any, prior: Any = None, *, sd: Any = None) -> Update[Any]:
    """y ~ Normal(X @ beta, σ). No intercept is added: give `X` a column of ones.

    The prior and posterior are `MultivariateNormalInverseGamma`, and by default the prior is
    ∝ 1 / σ². With a known `sd` they are `MultivariateNormal`, and by default it is flat.
    `predictive` is for new observations at the rows of `X`, and `predict(X)` for other rows.

    >>> fit = linear_regression([[1, 0], [1, 1], [1, 2], [1, 3]], [1.1, 2.9, 4.9, 7.1])
    >>> fit.posterior.loc.round(2)
    array([1., 2.])
    """
    family = MultivariateNormalInverseGamma if sd is None else MultivariateNormal
    if prior is not None:
        hint = " Only with a known sd= is it a MultivariateNormal."
        prior = as_prior(prior, family, single=True, hint=hint)
    design = _as_design(X, None if prior is None else len(prior.loc))
    response = given("y", y, FINITE)
    if response.shape not in ((len(design),), (len(design), 1)):
        raise ValueError(f"y has shape {response.shape}, but X has {len(design)} rows.")
    response, count = response.ravel(), len(design)
    scaled = design
    if sd is not None:
        sd = broadcast(beside(response, "sd", sd, POSITIVE), response.shape)
        scaled, response = design / sd[:, None], response / sd

    if prior is None:
        fit, shrinkage = _under_flat_prior(scaled, response, X, y if sd is None else None), None
    else:
        fit, shrinkage = with_prior(prior.loc, prior.factor, scaled, response)

    def log_evidence() -> Array:
        if prior is None:
            return None
        if sd is None:
            return log_variance_evidence(prior.shape, prior.scale, count, fit.squares) - shrinkage
        return -(count * LOG_2PI + fit.squares) / 2 - log(sd).sum() - shrinkage

    stored = {"loc": fit.coefficients, "factor": fit.factor}
    if sd is not None:
        known_sd = MultivariateNormal._from(**stored)
        return Update(known_sd, _at_sd, lambda: _at_sd(known_sd, design, sd), log_evidence)
    shape, scale = (-design.shape[1] / 2, 0) if prior is None else (prior.shape, prior.scale)
    posterior = MultivariateNormalInverseGamma._from(
        **stored,
        shape=given("shape", shape + count / 2, POSITIVE),
        scale=given("half the residual sum of squares", scale + fit.squares / 2, POSITIVE),
    )
    return Update(posterior, _at_rows, lambda: _at_rows(posterior, design), log_evidence)


def _as_design(X: Any, columns: int | None) -> Array:
    design = given("X", X, FINITE)
    if design.ndim == 1:
        design = design[:, None] if columns in (None, 1) else design[None]
    if design.ndim != 2 or design.shape[1] != (columns or design.shape[1] or 1):
        wanted = f"{columns} columns, one" if columns else "a column"
        raise ValueError(f"X has shape {np.shape(X)}, but needs {wanted} for each coefficient.")
    return design


def _under_flat_prior(design: Array, response: Array, X: Any, y: Any) -> Fit:
    """`X` and `y` are as the user gave them; `y` is None if the noise is known."""
    (count, columns), xp = design.shape, namespace(design)
    if count < (fewest := columns + (y is not None)):
        raise ValueError(
            f"X has {columns} columns, so it needs at least {fewest} observations, got {count}. "
            f"{_IMPROPER}: pass prior=."
        )
    fit = least_squares(design, response)
    # The inverse of `inflation` is the share of a column that the others leave unexplained.
    sizes = xp.einsum("ij,ij->j", design, design) ** 0.5
    inflation = sizes * xp.linalg.norm(fit.factor, axis=1)
    rounding = 8 * _precision(X, design) + count**0.5 * np.finfo(design.dtype).eps
    distinct = (sizes > 0) & (inflation * rounding < 1)

    def collinear() -> str:
        labels = getattr(X, "columns", range(columns))
        names = list_names([repr(labels[i]) for i in np.flatnonzero(~distinct).tolist()], most=8)
        return (
            f"X is collinear in columns {names}, to within rounding. {_IMPROPER}: drop one, "
            "centre them if they have a large offset, or pass prior=."
        )

    fit = fit._replace(coefficients=require(distinct.all(), fit.coefficients, collinear))
    if y is None:
        return fit
    noisy = fit.squares > _precision(y, response) ** 2 * (response @ response)
    problem = f"X fits y exactly, to within rounding. {_IMPROPER}: pass prior= or sd=."
    return fit._replace(squares=require(noisy, fit.squares, lambda: problem))


def _precision(as_given: Any, used: Array) -> float:
    """The relative spacing of the coarsest floats that have held these values."""
    held = getattr(as_given, "dtypes", [getattr(as_given, "dtype", used.dtype)])
    single = any(dtype == np.float32 for dtype in [used.dtype, *np.ravel(held)])
    return float(np.finfo(np.float32 if single else np.float64).eps)


def _line(posterior: Any, X: Any) -> tuple[Array, Array]:
    """The mean at each row, and its variance in units of the noise's, or absolute if known."""
    design = _as_design(X, posterior.loc.shape[-1])
    return posterior.loc @ design.T, ((design @ posterior.factor) ** 2).sum(-1)


def _at_rows(posterior: MultivariateNormalInverseGamma, X: Any) -> StudentT:
    mean, variance = _line(posterior, X)
    shape, scale = posterior.shape[..., None], posterior.scale[..., None]
    return StudentT(2 * shape, mean, (scale / shape * (1 + variance)) ** 0.5)


def _at_sd(posterior: MultivariateNormal, X: Any, sd: Any) -> Normal:
    mean, variance = _line(posterior, X)
    return Normal(mean, (beside(mean, "sd", sd, POSITIVE) ** 2 + variance) ** 0.5)
