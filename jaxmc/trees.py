"""Pytree classes, and the names that messages and tables give to leaves and their entries."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

PyTree: TypeAlias = Any
Key: TypeAlias = jax.Array
T = TypeVar("T")


def static(**options: Any) -> Any:
    """A field of a `pytree` class that is part of its structure, not a leaf."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(static,))
def pytree(cls: type[T]) -> type[T]:
    """Make `cls` a frozen dataclass that JAX can trace through."""
    made = dataclasses.dataclass(frozen=True, eq=False, repr=cls.__repr__ is object.__repr__)(cls)
    return jax.tree_util.register_dataclass(made)


def is_traced(tree: PyTree) -> bool:
    """Whether any leaf has no value yet, as under `jit`, `vmap` or `grad`."""
    return any(issubclass(kind, Tracer) for kind in set(map(type, jax.tree.leaves(tree))))


def namespace(*values: Any) -> Any:
    """`jax.numpy` if any value is a JAX array, traced or not; otherwise NumPy."""
    return jnp if any(isinstance(value, jax.Array) for value in values) else np


def is_typed_key(x: Any) -> bool:
    return isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def select(condition: Any, if_true: T, if_false: T) -> T:
    """`where` for each leaf. An array of conditions runs along the leaves' last axes."""

    def choose(a: jax.Array, b: jax.Array) -> jax.Array:
        return a if a is b else jnp.where(jnp.broadcast_to(condition, jnp.shape(a)), a, b)

    chosen: T = jax.tree.map(choose, if_true, if_false)
    return chosen


def flat_entries(tree: PyTree) -> np.ndarray:
    """Every entry of every leaf, in a row on the host."""
    return np.concatenate([np.asarray(leaf).ravel() for leaf in jax.tree.leaves(tree)])


def path_name(path: jax.tree_util.KeyPath[Any]) -> str:
    """`mu`, `group.mu` or `pair.0`; a tree that is one bare leaf is called `x`."""
    return jax.tree_util.keystr(path, simple=True, separator=".") or "x"


def named_leaves(
    tree: PyTree, is_leaf: Callable[[Any], bool] | None = None
) -> list[tuple[str, Any]]:
    return [(path_name(path), leaf) for path, leaf in jax.tree.leaves_with_path(tree, is_leaf)]


def entry_name(name: str, shape: tuple[int, ...], flat_index: int) -> str:
    """`beta[2]` or `cov[0, 1]`; the name itself for a scalar."""
    if not shape:
        return name
    return f"{name}[{', '.join(str(i) for i in np.unravel_index(flat_index, shape))}]"


def list_names(names: list[str], most: int = 4) -> str:
    """The first few names, and a count of the rest."""
    rest = len(names) - most
    return ", ".join(names[:most]) + (f" and {rest:,} more" if rest > 0 else "")
