"""Parameters and data, checked. A bad value is an error that names it; a traced one becomes NaN.

Numbers that are not JAX arrays stay in float64 on the host, so that a posterior loses nothing on
its way to becoming the next prior.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.dist import small
from jaxmc.model.data import as_numbers, refuse
from jaxmc.trees import is_traced, namespace

Array: TypeAlias = Any  # Of NumPy or JAX.

# Slack for sums and symmetry in values that were typed in or rounded to float32.
TOLERANCE = 1e-3


class Rule(NamedTuple):
    holds: Callable[[Array], Array]
    words: str


NUMBER = Rule(lambda x: x == x, "a number")
FINITE = Rule(lambda x: abs(x) < math.inf, "finite")
POSITIVE = Rule(lambda x: (x > 0) & (x < math.inf), "positive and finite")
NON_NEGATIVE = Rule(lambda x: (x >= 0) & (x < math.inf), "finite and not negative")
PROBABILITY = Rule(lambda x: (x >= 0) & (x <= 1), "between 0 and 1")
COUNT = Rule(lambda x: NON_NEGATIVE.holds(x) & (x == x // 1), "a whole number, not negative")


def default_float() -> np.dtype:
    return jax.dtypes.canonicalize_dtype(np.float64)


def default_int() -> np.dtype:
    return jax.dtypes.canonicalize_dtype(np.int64)


def numbers(name: str, value: Any, rule: Rule) -> Array:
    """`value` as floats that keep `rule`."""
    if isinstance(value, int | float) and _is_plainly_fine(value, rule):
        return np.float64(value)
    if is_traced(value):
        value = jnp.asarray(value, float)
        return jnp.where(rule.holds(value), value, jnp.nan)
    array = as_numbers(name, value, allow_nan=True)
    if array.dtype.kind == "c":
        raise TypeError(f"{name} must be real, got {array.dtype}.")
    # Every rule but COUNT allows a range, so the two extremes speak for all.
    ranged = array.size and (rule is not COUNT or array.dtype.kind != "f")
    if not (ranged and all(_is_plainly_fine(float(x), rule) for x in (array.min(), array.max()))):
        _find_fault(name, as_numbers(name, array).astype(float), rule)
    on_device = isinstance(value, jax.Array) and value.dtype == default_float()
    return value if on_device else array.astype(float)


def _is_plainly_fine(number: float, rule: Rule) -> bool:
    return (number == 0 or 1e-30 < abs(number) < 1e30) and rule.holds(number)


def _find_fault(name: str, array: np.ndarray, rule: Rule) -> None:
    with np.errstate(invalid="ignore"):
        refuse(name, array, ~rule.holds(array), f"It must be {rule.words}")
    size, info = abs(array), np.finfo(default_float())
    # XLA treats subnormal numbers as zero.
    lost = ((size > info.max) & (size < math.inf)) | ((size < info.tiny) & (not rule.holds(0)))
    refuse(name, array, lost, f"That does not fit {info.dtype}: rescale it or enable 64 bits")


def whole_numbers(name: str, value: Any) -> Array:
    """A count, as integers where they can hold it: float32 skips whole numbers above 2²⁴."""
    if is_traced(value) and jnp.issubdtype(jnp.asarray(value).dtype, jnp.integer):
        return jnp.asarray(value, int)
    value = numbers(name, value, COUNT)
    dtype = default_int()
    fits = not is_traced(value) and (known(value) < 2.0 ** (8 * dtype.itemsize - 1)).all()
    return value.astype(dtype) if fits else value


def require(holds: Array, value: Array, problem: Callable[[], str]) -> Array:
    """`value`, given a condition on several arguments, which broadcasts to its shape."""
    if holds is np.True_:
        return value
    if is_traced(holds):
        return jnp.where(jnp.broadcast_to(holds, value.shape), value, jnp.nan)
    if not np.asarray(holds).all():
        raise ValueError(problem())
    return value


def require_each(name: str, value: Array, holds: Array, advice: str) -> Array:
    """`require` for a condition on each entry of `value`. An error names the first to fail."""
    if not is_traced(holds):
        refuse(name, np.asarray(value), ~holds, advice)
    return require(holds, value, lambda: advice)


def known(value: Array) -> Array:
    """In NumPy unless it is traced. Inside `jit`, even arithmetic on a JAX constant is."""
    return value if isinstance(value, np.generic | jax.core.Tracer) else np.asarray(value)


def require_below(owner: str, low: Array, high: Array) -> Array:
    """`low`, if it is below `high` once both are rounded."""
    dtype = default_float()
    return require(
        known(low).astype(dtype) < known(high).astype(dtype),
        low,
        lambda: f"{owner} needs low < high in {dtype}, got {low} and {high}.",
    )


def common_shape(owner: str, shapes: dict[str, tuple[int, ...]]) -> tuple[int, ...]:
    distinct = set(shapes.values())
    try:
        return distinct.pop() if len(distinct) == 1 else np.broadcast_shapes(*distinct)
    except ValueError:
        raise ValueError(f"The shapes given to {owner} do not broadcast: {shapes}.") from None


def broadcast(value: Array, shape: tuple[int, ...]) -> Array:
    return value if value.shape == shape else namespace(value).broadcast_to(value, shape)


def vectors(name: str, value: Any, rule: Rule) -> Array:
    value = numbers(name, value, rule)
    if value.shape[-1:] in ((), (0,)):
        raise ValueError(f"{name} must be a vector with some entries, got shape {value.shape}.")
    return value


def cholesky(name: str, matrix: Any, size: int | None = None) -> Array:
    """The lower factor of a symmetric positive definite matrix, or of each of a batch."""
    matrix = numbers(name, matrix, FINITE)
    if matrix.ndim < 2 or matrix.shape[-2:] != (size or matrix.shape[-1] or 1,) * 2:
        wanted = f"{size} x {size}" if size else "square"
        raise ValueError(f"{name} must be a {wanted} matrix, got shape {matrix.shape}.")
    if is_traced(matrix):
        return small.cholesky(matrix)
    matrix = np.asarray(matrix, float)
    sd = np.sqrt(abs(np.diagonal(matrix, axis1=-2, axis2=-1)))
    lopsided = abs(matrix - matrix.mT) > TOLERANCE * sd[..., None] * sd[..., None, :]
    refuse(name, matrix, lopsided, "The matrix must be symmetric")
    try:
        return np.linalg.cholesky((matrix + matrix.mT) / 2)
    except np.linalg.LinAlgError:
        raise ValueError(
            f"{name} must be positive definite, but has the eigenvalue "
            f"{np.linalg.eigvalsh(matrix).min():.3g}."
        ) from None
