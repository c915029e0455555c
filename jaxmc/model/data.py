"""Data as users hold it, copied into a pytree of arrays."""

from collections.abc import Mapping
from numbers import Number
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.trees import PyTree, entry_name, is_traced


def as_arrays(data: Any) -> PyTree:
    """A snapshot of `data` with an array at each leaf. A data frame becomes a dict of columns."""
    return as_stored_and_given(data)[0]


def as_stored_and_given(data: Any) -> tuple[PyTree, PyTree]:
    """`as_arrays`, and the same at the precision that it came in."""
    if hasattr(data, "columns"):
        data = {column: data[column] for column in data.columns}
    elif isinstance(data, Mapping) and jax.tree_util.all_leaves([data]):
        data = dict(data)
    leaves, structure = jax.tree.flatten_with_path(data, is_list_of_numbers)
    pairs = [_as_array("data" + jax.tree_util.keystr(path), leaf) for path, leaf in leaves]
    stored, given = (jax.tree.unflatten(structure, [own[i] for own in pairs]) for i in (0, 1))
    return stored, given


def is_list_of_numbers(node: Any) -> bool:
    """Nested lists of numbers mean one array, unless they are ragged."""
    if not isinstance(node, list):
        return False
    if all(isinstance(item, Number | np.bool_ | None) for item in node):
        return True
    return all(map(is_list_of_numbers, node)) and len(set(map(len, node))) == 1


def as_numbers(name: str, value: Any, allow_nan: bool = False) -> np.ndarray:
    """`value` on the host at its own precision. Text and missing values are errors."""
    if np.ma.is_masked(value):
        value = value.astype(float).filled(np.nan)
    try:
        array = np.asarray(value)
    except ValueError:
        raise ValueError(f"{name} must be an array, but its rows differ in length.") from None
    if not (array.dtype.kind in "fiub" or jnp.issubdtype(array.dtype, jnp.number)):
        array = _numbers_from_objects(name, array)
    if not allow_nan:
        refuse(name, array, np.isnan(array), "Drop or impute missing values")
    return array


def _as_array(name: str, leaf: Any) -> tuple[jax.Array, Any]:
    if is_traced(leaf):
        return jnp.asarray(leaf), leaf
    given = as_numbers(name, leaf)
    stored = jax.device_put(as_stored(name, given))
    return stored, given.copy() if given.dtype == np.float64 != stored.dtype else stored


def as_stored(name: str, array: np.ndarray) -> np.ndarray:
    """A copy in the type that JAX would hold it in, if it fits."""
    with np.errstate(over="ignore"):
        stored = array.astype(jax.dtypes.canonicalize_dtype(array.dtype))
    lost = stored != array if array.dtype.kind in "iu" else np.isinf(stored) & ~np.isinf(array)
    refuse(name, array, lost, f"That does not fit {stored.dtype}: rescale it or enable 64 bits")
    return stored


def _numbers_from_objects(name: str, array: np.ndarray) -> np.ndarray:
    for item in array.flat:
        if not isinstance(item, Number | np.bool_ | None):
            raise TypeError(
                f"{name} must hold numbers, but holds {item!r}. Code labels as integers, "
                "drop missing values, and leave out what the model does not use."
            )
    return array.astype(float)


def refuse(name: str, array: np.ndarray, bad: np.ndarray, advice: str) -> None:
    """If any entry is `bad`, raise an error that names the first."""
    if bad.any():
        first = int(np.argmax(bad))
        value = "NaN" if np.isnan(array.flat[first]) else array.flat[first]
        count = f" ({bad.sum():,} of {bad.size:,} values)" if bad.size > 1 else ""
        raise ValueError(f"{entry_name(name, array.shape, first)} is {value}{count}. {advice}.")
