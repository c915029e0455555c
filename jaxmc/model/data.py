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
    if hasattr(data, "columns"):
        data = {column: data[column] for column in data.columns}
    elif isinstance(data, Mapping) and jax.tree_util.all_leaves([data]):
        data = dict(data)
    return jax.tree.map_with_path(
        lambda path, leaf: _as_array("data" + jax.tree_util.keystr(path), leaf),
        data,
        is_leaf=is_list_of_numbers,
    )


def is_list_of_numbers(node: Any) -> bool:
    """Nested lists of numbers mean one array, unless they are ragged."""
    if not isinstance(node, list):
        return False
    if all(isinstance(item, Number | np.bool_ | None) for item in node):
        return True
    return all(map(is_list_of_numbers, node)) and len(set(map(len, node))) == 1


def _as_array(name: str, leaf: Any) -> jax.Array:
    if is_traced(leaf):
        return jnp.asarray(leaf)
    if np.ma.is_masked(leaf):
        leaf = leaf.astype(float).filled(np.nan)
    array = np.asarray(leaf)
    if not (jnp.issubdtype(array.dtype, jnp.number) or array.dtype == bool):
        array = _numbers_from_objects(name, array)
    _refuse(name, array, np.isnan(array), "Drop or impute missing values")
    with np.errstate(over="ignore"):
        stored = array.astype(jax.dtypes.canonicalize_dtype(array.dtype))
    lost = stored != array if array.dtype.kind in "iu" else np.isinf(stored) & ~np.isinf(array)
    _refuse(name, array, lost, f"That does not fit {stored.dtype}: rescale it or enable 64 bits")
    return jax.device_put(stored)


def _numbers_from_objects(name: str, array: np.ndarray) -> np.ndarray:
    for item in array.flat:
        if not isinstance(item, Number | np.bool_ | None):
            raise TypeError(
                f"{name} must hold numbers, but holds {item!r}. Code labels as integers, "
                "drop missing values, and leave out what the model does not use."
            )
    return array.astype(float)


def _refuse(name: str, array: np.ndarray, bad: np.ndarray, advice: str) -> None:
    if bad.any():
        first = int(np.argmax(bad))
        value = "NaN" if np.isnan(array.flat[first]) else array.flat[first]
        raise ValueError(
            f"{entry_name(name, array.shape, first)} is {value} "
            f"({bad.sum():,} of {bad.size:,} values). {advice}."
        )
