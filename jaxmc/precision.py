"""A call that float32 cannot serve starts again in float64, and its results stay in float64.

They are handed out as NumPy's arrays, since outside 64-bit mode JAX would round its own.
"""

import dataclasses
import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from functools import wraps
from typing import Any, cast

import jax
import numpy as np

from jaxmc.compilation import is_staged, usual_promotion
from jaxmc.failure import InferenceError
from jaxmc.trees import PyTree, is_traced, is_typed_key
from jaxmc.widening import CannotWiden, Function, T, going_wide, in_64_bit_mode, widened

ADVICE = 'call jax.config.update("jax_enable_x64", True) first.'

_ARGUMENTS: ContextVar[Any] = ContextVar("arguments of the call under way", default=None)


class StartAgain(Exception):
    """Carries the call's arguments in float64."""


def widening(method: Function) -> Function:
    """For a method of inference, which may call `start_again` or fail for want of precision."""

    def attempt(arguments: Any, may_widen: bool) -> Any:
        with _under_way(arguments if may_widen else None):
            try:
                return method(*arguments[0], **arguments[1])
            except InferenceError:
                start_again()
                raise

    @wraps(method)
    @usual_promotion()
    def call(*args: Any, **kwargs: Any) -> Any:
        if in_64_bit_mode() or _is_float64(args, kwargs):
            return in_own_precision(method)(*args, **kwargs)
        try:
            return attempt((args, kwargs), True)
        except StartAgain as again:
            wide = again.args[0]
        with suppress(TypeError):  # A kernel or a simulator of the user's may insist on float32.
            return in_float64(method, *wide[0], **wide[1])
        return attempt((args, kwargs), False)

    return cast(Function, call)


@contextmanager
def _under_way(arguments: Any) -> Iterator[None]:
    token = _ARGUMENTS.set(arguments)
    try:
        yield
    finally:
        _ARGUMENTS.reset(token)


def staying() -> AbstractContextManager[None]:
    """Where nothing may start the call again."""
    return _under_way(None)


def start_again() -> None:
    """Leave the call under way for one in float64. Returns only if that cannot be done."""
    if can_start_again():
        with suppress(CannotWiden):
            raise StartAgain(widened(_ARGUMENTS.get())) from None


def start_again_if_advised(problems: list[str]) -> None:
    if any(ADVICE in problem for problem in problems):
        start_again()


def can_start_again() -> bool:
    if (arguments := _ARGUMENTS.get()) is None or in_64_bit_mode() or is_staged(arguments):
        return False
    return jax.default_backend() in ("cpu", "gpu") and jax.process_count() == 1


def in_own_precision(function: Function) -> Function:
    """For a function of results, which runs in 64-bit mode if one of them is in float64."""

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if in_64_bit_mode() or not _is_float64(args, kwargs):
            return function(*args, **kwargs)
        args = tuple(map(_widened_if_possible, args))
        kwargs = {name: _widened_if_possible(value) for name, value in kwargs.items()}
        return in_float64(function, *args, **kwargs)

    return cast(Function, call)


def methods_in_own_precision(kind: type[T]) -> type[T]:
    for name, member in list(vars(kind).items()):
        if inspect.isfunction(member) and not name.startswith(("_", "tree_", "widened")):
            setattr(kind, name, in_own_precision(member))
    return kind


def in_float64(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with going_wide():
        return _handed_out(function(*args, **kwargs))


def holds_float64(tree: PyTree) -> bool:
    return any(getattr(leaf, "dtype", None) == np.float64 for leaf in jax.tree.leaves(tree))


def _is_float64(args: Any, kwargs: Any) -> bool:
    return any(getattr(x, "is_float64", False) is True for x in (*args, *kwargs.values()))


def _widened_if_possible(argument: Any) -> Any:
    with suppress(CannotWiden):
        return widened(argument)
    return argument


def _handed_out(result: Any) -> Any:
    def of_node(node: Any) -> Any:
        if isinstance(node, jax.Array) and not (is_traced(node) or is_typed_key(node)):
            return np.asarray(node)[()]
        if dataclasses.is_dataclass(node) and not isinstance(node, type):  # Not a pytree.
            return dataclasses.replace(node, **jax.tree.map(of_node, vars(node)))
        return node

    handed = jax.tree.map(of_node, result)
    if hasattr(type(result), "is_float64"):  # What a result holds beside its leaves.
        vars(handed).update(vars(result) | vars(handed) | getattr(result, "notes", {}))
    return handed
