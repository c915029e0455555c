"""Operations on short last axes, written out entry by entry so that they vectorize over chains.

XLA on a CPU reduces a row of three numbers, or factors a 3 x 3 matrix, one chain at a time.
"""

from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp

_SHORT_ROW = 8
_SMALL_MATRIX = 4


def sum_last(x: Any) -> Any:
    return reduce(jnp.add, jnp.unstack(x, axis=-1)) if _is_short(x) else x.sum(-1)


def max_last(x: Any) -> Any:
    return reduce(jnp.maximum, jnp.unstack(x, axis=-1)) if _is_short(x) else x.max(-1)


def cholesky(matrix: jax.Array) -> jax.Array:
    """The lower factor of the symmetric part; NaN unless that is positive definite."""
    size = matrix.shape[-1]
    if size > _SMALL_MATRIX:
        return jnp.linalg.cholesky(matrix)
    factor = [[jnp.zeros_like(matrix[..., 0, 0])] * size for _ in range(size)]
    for i, row in enumerate(factor):
        for j in range(i + 1):
            rest = (matrix[..., i, j] + matrix[..., j, i]) / 2
            rest -= sum(row[k] * factor[j][k] for k in range(j))
            row[j] = rest / factor[j][j] if j < i else jnp.sqrt(jnp.where(rest > 0, rest, jnp.nan))
    return jnp.stack([entry for row in factor for entry in row], axis=-1).reshape(matrix.shape)


def _is_short(x: Any) -> bool:
    return isinstance(x, jax.Array) and x.shape[-1] <= _SHORT_ROW
