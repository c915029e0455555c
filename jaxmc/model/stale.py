"""Trace in 64-bit mode inside a float32 program, without either seeing the other's arrays.

While any cached trace holds the copy that JAX made of a NumPy array, JAX answers with that copy for
the same array, in either mode. Only dropping its caches lets go of it.
"""

import gc
import weakref
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Literal, jaxprs_in_params  # type: ignore[attr-defined]

_TRULY_FLOAT32: set[int] = set()  # Checksums of arrays that stayed so when caches were dropped.


def trace_apart(make: Callable[[], tuple[Any, Any]]) -> tuple[Any, Any]:
    """`make` gives a closed jaxpr and the shapes of its result."""
    closed, result = _without_rounded_copies(make)
    copies = [weakref.ref(x) for x in _arrays(closed) if x.dtype.itemsize == 8]
    closed = with_own_arrays(closed)
    if any(copy() is not None for copy in copies):
        gc.collect()
    if any(copy() is not None for copy in copies):
        _drop_caches()
    return closed, result


def _without_rounded_copies(make: Callable[[], tuple[Any, Any]]) -> tuple[Any, Any]:
    def suspects(closed: Any) -> set[int]:
        return {zlib.crc32(x.tobytes()) for x in _arrays(closed) if x.dtype == np.float32}

    with suppress(TypeError):  # A rounded copy may meet float64 where JAX expects its own type.
        if suspects((traced := make())[0]) <= _TRULY_FLOAT32:
            return traced
        del traced
    _drop_caches()
    _TRULY_FLOAT32.update(suspects((traced := make())[0]))
    return traced


def _drop_caches() -> None:
    jax.clear_caches()
    gc.collect()


def _arrays(program: Any) -> Iterator[np.ndarray]:
    """Of a jaxpr, closed or not, and of those inside it."""
    yield from filter(_is_array, getattr(program, "consts", ()))
    for equation in program.eqns:
        yield from (v.val for v in equation.invars if isinstance(v, Literal) and _is_array(v.val))
        for parameter in equation.params.values():
            yield from filter(_is_array, getattr(parameter, "consts", ()))
        for inner in jaxprs_in_params(equation.params):
            yield from _arrays(inner)


def _is_array(x: Any) -> bool:
    return isinstance(x, np.ndarray) and x.ndim > 0


def with_own_arrays(closed: Any) -> Any:
    """With copies of the arrays that it and its inner jaxprs, such as jitted helpers, hold."""
    done: dict[int, Any] = {}  # What was shared stays shared, and so reads the same.

    def own(x: Any) -> Any:
        if type(x) is tuple:
            return tuple(map(own, x))
        if not (hasattr(x, "eqns") and any(True for _ in _arrays(x))):
            return x
        if id(x) not in done:
            done[id(x)] = copied(x)
        return done[id(x)]

    def copied(x: Any) -> Any:
        jaxpr = getattr(x, "jaxpr", x)  # In newer JAX a closed jaxpr is its own.
        if jaxpr is x:
            equations = [e.replace(params={k: own(v) for k, v in e.params.items()}) for e in x.eqns]
            jaxpr = x.replace(eqns=equations)
        else:
            jaxpr = own(jaxpr)
        if not hasattr(x, "consts"):
            return jaxpr
        return ClosedJaxpr(jaxpr, [np.array(c) if _is_array(c) else c for c in x.consts])

    return own(closed)
