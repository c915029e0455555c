"""The functions with which users declare supports."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxmc.failure import as_shape, whole_number
from jaxmc.model.data import as_numbers
from jaxmc.model.supports import (
    Correlation,
    Covariance,
    HalfLine,
    Interval,
    Ordered,
    Real,
    Shape,
    Simplex,
    Support,
)
from jaxmc.trees import is_traced
from jaxmc.widening import remembered


def real(shape: int | Shape = ()) -> Support:
    """Any real numbers."""
    return Real(as_shape(shape))


def positive(shape: int | Shape = ()) -> Support:
    """Numbers above zero."""
    return HalfLine(None, 1, as_shape(shape))


@remembered
def interval(low: Any, high: Any, shape: int | Shape = ()) -> Support:
    """Numbers between two bounds. Either may be infinite, or an array that broadcasts."""
    low, high = _as_bound("low", low), _as_bound("high", high)
    shape = as_shape(shape)
    try:
        low_shape, high_shape = np.shape(low), np.shape(high)
        shape = shape or np.broadcast_shapes(low_shape, high_shape)
        np.broadcast_to(np.empty(np.broadcast_shapes(low_shape, high_shape)), shape)
    except ValueError:
        raise ValueError(
            f"interval bounds of shapes {low_shape} and {high_shape} do not fit shape {shape}."
        ) from None
    if not is_traced((low, high)) and not (low < high).all():
        raise ValueError(f"interval needs low < high in {low.dtype}, got {low} and {high}.")
    match _is_infinite("low", low), _is_infinite("high", high):
        case True, True:
            return Real(shape)
        case False, True:
            return HalfLine(low, 1, shape)
        case True, False:
            return HalfLine(high, -1, shape)
    return Interval(low, high, shape)


def simplex(k: int) -> Support:
    """`k` positive numbers that sum to one."""
    return Simplex((whole_number("k", k),))


def ordered(k: int) -> Support:
    """`k` increasing numbers."""
    return Ordered((whole_number("k", k),))


def covariance(k: int) -> Support:
    """A `k` x `k` positive definite matrix. Densities are over its lower triangle."""
    return Covariance((whole_number("k", k),) * 2)


def correlation(k: int) -> Support:
    """A `k` x `k` correlation matrix. Densities are over the entries below its diagonal."""
    return Correlation((whole_number("k", k),) * 2)


def _as_bound(name: str, bound: Any) -> Any:
    if bound is None:
        raise TypeError(f"interval's {name} must be a number; use math.inf for no bound.")
    dtype = jnp.result_type(float)
    return (
        jnp.asarray(bound, dtype)
        if is_traced(bound)
        else np.array(as_numbers(name, bound, allow_nan=True), dtype)
    )


def _is_infinite(name: str, bound: Any) -> bool:
    if is_traced(bound):
        return False
    infinite = np.isinf(bound)
    if infinite.any() and not infinite.all():
        raise ValueError(
            f"interval's {name} mixes finite and infinite bounds: {bound}. "
            "Declare those entries as two parameters."
        )
    return bool(infinite.any())
