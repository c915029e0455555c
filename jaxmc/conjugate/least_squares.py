"""Least squares by QR, which unlike the normal equations does not square the design's condition."""

from typing import NamedTuple

import jax
import numpy as np

from jaxmc.dist.arguments import Array
from jaxmc.dist.multivariate import log_diagonal
from jaxmc.trees import namespace


class Fit(NamedTuple):
    """Of `y = design @ coefficients + noise`, where the noise has unit variance."""

    coefficients: Array
    factor: Array  # The lower Cholesky factor of their covariance.
    squares: Array  # Of the residuals, the prior's included.


def least_squares(design: Array, y: Array) -> Fit:
    """`design` has at least as many rows as columns. If they are collinear, `factor` is huge."""
    xp, columns = namespace(design, y), design.shape[1]
    # With the columns reversed, the inverse of R comes out lower triangular.
    r = xp.linalg.qr(xp.concatenate([design[:, ::-1], y[:, None]], axis=1), mode="r")[:columns]
    root, projected = r[::-1, -2::-1], r[::-1, -1]
    pivots, sizes = root.diagonal(), abs(root).max(0)
    floor = 1e-3 * np.finfo(root.dtype).eps * xp.where(sizes > 0, sizes, 1)
    inverse = inverse_of_lower(root + xp.diag(xp.where(abs(pivots) < floor, 2 * floor, 0)))
    rough = inverse @ projected
    # A second pass on the residuals recovers the digits that a large offset in y costs.
    residuals = y - design @ rough
    correction = inverse @ (residuals @ design @ inverse)
    squares = ((residuals - design @ correction) ** 2).sum()
    return Fit(rough + correction, inverse * xp.sign(inverse.diagonal()), squares)


def with_prior(loc: Array, factor: Array, design: Array, y: Array) -> tuple[Fit, Array]:
    """A normal prior counts as rows of data. Also gives the log of how much its volume shrank."""
    rows, centred = inverse_of_lower(factor), y - design @ loc
    xp = namespace(centred)
    fit = least_squares(
        namespace(design, rows).concatenate([design, rows]),
        xp.concatenate([centred, xp.zeros(len(loc))]),
    )
    shrinkage = (log_diagonal(factor) - log_diagonal(fit.factor)).sum()
    return fit._replace(coefficients=loc + fit.coefficients), shrinkage


def inverse_of_lower(matrix: Array) -> Array:
    if isinstance(matrix, jax.Array):
        return jax.scipy.linalg.solve_triangular(matrix, np.eye(len(matrix)), lower=True)
    # Transposed, it needs no pivoting, so its zeros stay exact.
    return np.linalg.inv(matrix.T).T
