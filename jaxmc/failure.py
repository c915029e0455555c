"""How inference fails: an error when there is no answer, a warning when it is doubtful."""

import inspect
import itertools
import numbers
import operator
import traceback
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

_MOST_DRAWS = 2**30


class InferenceError(RuntimeError):
    """No right answer can be had. The message gives the cause and the next step."""


class InferenceWarning(UserWarning):
    """Draws exist but a check failed. The same sentences are in `draws.problems`."""


def warn_of(problems: list[str]) -> None:
    """At the line of the user's program that led here."""
    if problems:
        frame = inspect.currentframe()
        modules = (own.f_globals.get("__name__", "") for own, _ in traceback.walk_stack(frame))
        inside = itertools.takewhile(
            lambda name: name.startswith(("jaxmc.", "contextlib")), modules
        )
        warnings.warn("\n".join(problems), InferenceWarning, stacklevel=len(list(inside)) + 1)


def whole_number(name: str, value: Any, minimum: int = 1) -> int:
    """`value` as an int, or an error that names the argument."""
    if not _is_one(value, numbers.Integral, "iu"):
        raise TypeError(f"{name} must be an integer, got {value!r}.")
    number = operator.index(value)
    if number < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {number}.")
    return number


def real_number(name: str, value: Any) -> Any:
    """One number, which may be traced."""
    if not _is_one(value, numbers.Real, "fiu"):
        raise TypeError(f"{name} must be one number, got {value!r}.")
    return value


def a_function(name: str, value: Any) -> Any:
    if not callable(value):
        raise TypeError(f"{name} must be a function, got {value!r}.")
    return value


def as_names(name: str, value: Any) -> list[str]:
    """One name, or several."""
    is_several = isinstance(value, Iterable) and not isinstance(value, str)
    names = list(value) if is_several else [value]
    if not all(isinstance(own, str | int) for own in names):
        raise TypeError(f"{name} must be a name or a list of names, got {value!r}.")
    return list(map(str, names))


def _is_one(value: Any, kind: type, array_kinds: str) -> bool:
    if hasattr(value, "dtype"):
        return not value.shape and getattr(value.dtype, "kind", "?") in array_kinds
    return isinstance(value, kind) and not isinstance(value, bool)


def draw_count(name: str, value: Any) -> int:
    """`whole_number`, for draws that JAX's default integers must index."""
    if (number := whole_number(name, value)) > _MOST_DRAWS:
        raise ValueError(f"{name} can be at most {_MOST_DRAWS:,}, got {number:,}.")
    return number


def one_of(name: str, value: Any, choices: Iterable[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {list(choices)}, got {value!r}.")
    return value


def local_path(path: Any) -> Path:
    if "://" in str(path):
        raise ValueError(f"{path} is not on a file system. Mount it, and give its path there.")
    return Path(path).expanduser().resolve()


def as_shape(shape: Any) -> tuple[int, ...]:
    lengths = shape if isinstance(shape, tuple | list) else (shape,)
    return tuple(whole_number("each length in shape", n, minimum=0) for n in lengths)
