"""A user's function, traced once and frozen with the values it closed over.

`jit` knows a function by its identity, so it would reuse a compiled sampler after a global that
the function reads has changed. A `Program` is known by its operations instead, and the arrays
that it closed over are leaves, like data.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, subjaxprs

from jaxmc.trees import PyTree, is_traced, pytree, static

# Derivative rules and callbacks are Python functions, which a jaxpr's text does not show.
_OPAQUE = ("callback", "custom_vjp")


class Operations:
    """A jaxpr that equals any other trace with the same operations."""

    def __init__(self, function: Callable[..., Any], jaxpr: Jaxpr, result: PyTree) -> None:
        self.jaxpr = jaxpr
        self.result = result
        text = str(jaxpr)
        opaque = any(word in text for word in _OPAQUE)
        self._identity = (
            text,
            jax.tree.structure(result),
            function if opaque else None,
            [np.asarray(constant).tobytes() for constant in _inner_constants(jaxpr)],
        )
        self.largest_array = max(_array_sizes(jaxpr), default=1)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Operations) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity[0])


@pytree
class Program:
    constants: list[jax.Array]
    operations: Operations = static()

    def __call__(self, *arguments: PyTree) -> PyTree:
        outputs = jax.core.eval_jaxpr(
            self.operations.jaxpr, self.constants, *jax.tree.leaves(arguments)
        )
        return jax.tree.structure(self.operations.result).unflatten(outputs)


def trace(function: Callable[..., Any], *arguments: PyTree) -> Program:
    """Freeze `function` for arguments of these shapes, with its matmuls at full precision."""
    with jax.default_matmul_precision("highest"):
        # The fresh lambda keeps JAX from answering with a trace that it cached earlier.
        closed, result = jax.make_jaxpr(lambda *xs: function(*xs), return_shape=True)(*arguments)
    constants = [_snapshot(constant) for constant in closed.consts]
    return Program(constants, Operations(function, closed.jaxpr, result))


def _snapshot(constant: Any) -> jax.Array:
    if is_traced(constant) or isinstance(constant, jax.Array):
        return constant
    return jax.device_put(np.array(constant))


def _inner_constants(jaxpr: Jaxpr) -> Iterator[Any]:
    """Arrays held by jitted helpers of the function, which stay inside the jaxpr."""
    for equation in jaxpr.eqns:
        for parameter in equation.params.values():
            for constant in getattr(parameter, "consts", ()):
                is_key = jax.dtypes.issubdtype(constant.dtype, jax.dtypes.prng_key)
                yield jax.random.key_data(constant) if is_key else constant
    for inner in subjaxprs(jaxpr):
        yield from _inner_constants(inner)


def _array_sizes(jaxpr: Jaxpr) -> Iterator[int]:
    for equation in jaxpr.eqns:
        yield from (math.prod(getattr(v.aval, "shape", ())) for v in equation.outvars)
