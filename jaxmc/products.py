"""Products and sums over a first axis, with chains or points along the last.

Short ones are written out term by term. They then fuse with the work around them, where a call to
a matrix library, or a reduction, would cost more than its arithmetic.
"""

import operator
from functools import reduce

import jax
import jax.numpy as jnp

_SHORT_PRODUCT, _SHORT_SUM = 12, 16
_FOLDS, _FOLDED_FROM = 6, 512
_LONGEST_PRODUCT = 1024  # Longer sums need the accuracy of a pairwise reduction.


def matmul(a: jax.Array, b: jax.Array) -> jax.Array:
    """At full precision: accelerators round float32 products to 10 bits or fewer by default."""
    return jnp.matmul(a, b, precision="highest")


@jax.jit
def times_columns(matrix: jax.Array, x: jax.Array) -> jax.Array:
    """`matmul`, for the inner loop of a kernel."""
    if x.ndim != 2 or not 0 < len(x) <= _SHORT_PRODUCT:
        return matmul(matrix, x)
    terms = map(operator.mul, jnp.split(matrix, len(x), 1), jnp.split(x, len(x)))
    return reduce(operator.add, terms)


@jax.jit
def column_sums(terms: jax.Array) -> jax.Array:
    """`terms.sum(0)`."""
    if terms.ndim == 2 and 0 < len(terms) <= _SHORT_SUM:
        return _total(terms)
    return jax.lax.platform_dependent(terms, cpu=_as_product, default=lambda x: x.sum(0))


def _as_product(terms: jax.Array) -> jax.Array:
    """On a CPU, XLA vectorizes a product with ones, and not a sum down the columns."""
    rest: jax.Array | int = 0
    if len(terms) > _FOLDED_FROM:
        # Sums of slices fuse with what makes the terms, which are then never stored.
        whole = len(terms) - len(terms) % _FOLDS
        rest = _total(terms[whole:]) if whole < len(terms) else 0
        terms = reduce(operator.add, jnp.split(terms[:whole], _FOLDS))
    if len(terms) > _LONGEST_PRODUCT:
        return terms.sum(0) + rest
    # A CPU has one precision, but asking for the highest gets a loop nine times as slow.
    return jnp.matmul(jnp.ones(len(terms), terms.dtype), terms, precision="default") + rest


def _total(terms: jax.Array) -> jax.Array:
    return reduce(operator.add, jnp.split(terms, len(terms)))[0]
