"""Targets, supports and kernels that were made for float32, made again for float64.

Each remembers its call. The call is first repeated in float32, and counts only if that gives the
same thing: a user's function may read something that has changed since.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any, TypeVar, cast

import jax
import numpy as np

from jaxmc.trees import PyTree, is_traced, is_typed_key

Function = TypeVar("Function", bound=Callable[..., Any])
T = TypeVar("T")

IS_WIDENED = ContextVar("whether jaxmc turned 64-bit mode on", default=False)


class CannotWiden(Exception):
    """It came out of `jit`, or its functions have changed or insist on float32."""


def in_64_bit_mode() -> bool:
    return bool(jax.config.jax_enable_x64)


@contextmanager
def going_wide() -> Iterator[None]:
    """64-bit mode, inside a program that otherwise runs without it."""
    token = IS_WIDENED.set(True)
    try:
        with jax.enable_x64(True):
            yield
    finally:
        IS_WIDENED.reset(token)


def remember(made: T, factory: Callable[..., Any], *args: Any, **kwargs: Any) -> T:
    if not in_64_bit_mode():
        vars(made).setdefault("_call", (factory, args, kwargs))
    return made


def remembered(factory: Function) -> Function:
    @wraps(factory)
    def make(*args: Any, **kwargs: Any) -> Any:
        return remember(factory(*args, **kwargs), make, *args, **kwargs)

    return cast(Function, make)


def widened(tree: PyTree) -> PyTree:
    """With float64 for float32. A node that needs more than that has its own `widened`."""
    if is_traced(tree):
        raise CannotWiden
    with going_wide():
        return jax.tree.map(_widened_node, tree, is_leaf=_is_whole)


def twin_of(made: T) -> T | None:
    """What `widened` has made of it, if anything."""
    return vars(made).get("_twin")


def forget_twin(made: Any) -> None:
    vars(made).pop("_twin", None)


def _is_whole(node: Any) -> bool:
    return _is_remembered(node) or hasattr(type(node), "widened")


def _is_remembered(node: Any) -> bool:
    return "_call" in getattr(node, "__dict__", ())


def _widened_node(node: Any) -> Any:
    if _is_remembered(node):
        if twin_of(node) is None:
            vars(node)["_twin"] = _remade(node, *vars(node)["_call"])
        return twin_of(node)
    if _is_whole(node):
        return node.widened()
    is_single = isinstance(node, jax.Array | np.ndarray | np.generic) and node.dtype == np.float32
    return node.astype(np.float64) if is_single else node


def _remade(made: Any, factory: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):  # The first call gave them.
            with jax.enable_x64(False):
                is_same = _equal(factory(*args, **kwargs), made)
            args, kwargs = widened((args, kwargs))
            twin = factory(*args, **kwargs)
    except Exception as error:  # Users' functions may fail in any way.
        raise CannotWiden from error
    if not is_same:
        raise CannotWiden
    return twin


def _equal(first: PyTree, second: PyTree) -> bool:
    def same(*pair: Any) -> bool:
        x, y = (np.asarray(jax.random.key_data(x) if is_typed_key(x) else x) for x in pair)
        return np.array_equal(x, y, equal_nan=x.dtype.kind == "f")

    (ours, structure), (theirs, other) = jax.tree.flatten(first), jax.tree.flatten(second)
    return structure == other and all(map(same, ours, theirs))  # type: ignore[operator]
