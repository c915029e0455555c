"""A user's function, traced once and frozen with the values it closed over.

`jit` knows a function by its identity, so it would reuse a compiled sampler after a global that
the function reads has changed. A `Program` is known by its operations instead, and the arrays
that it closed over are leaves, like data.
"""

import itertools
import math
import os
import zlib
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxprs_in_params, subjaxprs
from jax.interpreters.partial_eval import dce_jaxpr

from jaxmc.devices import outside_users_mesh
from jaxmc.model.stale import trace_apart, with_own_arrays
from jaxmc.trees import PyTree, is_traced, is_typed_key, pytree, static
from jaxmc.widening import IS_WIDENED, CannotWiden, in_64_bit_mode

_JAX_SOURCE = str(Path(jax.__file__).parent) + os.sep


class Operations:
    """A jaxpr that equals any other trace with the same operations."""

    def __init__(self, function: Callable[..., Any], jaxpr: Jaxpr, result: PyTree) -> None:
        self.inputs = list(jaxpr.invars)
        self.jaxpr = jaxpr = _detached(jaxpr)  # Its first inputs are the constants.
        self.result = result
        equations = list(equations_of(jaxpr))
        self._identity = (
            str(jaxpr),
            jax.tree.structure(result),
            function if any(map(_hides_python, equations)) else None,
            [_as_bytes(array) for equation in equations for array in _embedded_arrays(equation)],
        )
        self.checksum = zlib.crc32(b"".join([self._identity[0].encode(), *self._identity[3]]))
        self.largest_array = _largest_array(equations)

    @cached_property
    def largest_literal(self) -> float:
        """Among the finite numbers written into its own operations."""
        atoms = (v for equation in self.jaxpr.eqns for v in equation.invars)
        arrays = (np.asarray(v.val) for v in atoms if isinstance(v, Literal))
        return max(
            (float(abs(x[np.isfinite(x)].astype(float)).max(initial=0)) for x in arrays), default=0
        )

    @property
    def reads(self) -> list[bool]:
        """For each input, whether it is used."""
        atoms = [*self.jaxpr.outvars, *(v for e in self.jaxpr.eqns for v in e.invars)]
        used = {v for v in atoms if not isinstance(v, Literal)}
        return [v in used for v in self.inputs]

    def largest_array_from(self, count: int) -> int:
        """Among the arrays that depend on the first `count` inputs."""
        reached, equations = set(self.inputs[:count]), []
        for equation in self.jaxpr.eqns:
            if any(not isinstance(v, Literal) and v in reached for v in equation.invars):
                reached.update(equation.outvars)
                inner = (
                    e for jaxpr in jaxprs_in_params(equation.params) for e in equations_of(jaxpr)
                )
                equations += [equation, *inner]
        return _largest_array(equations)

    def lasting_form(self) -> list[Any]:
        """Its text and its embedded values, which another process traces alike."""
        return [self._identity[0], *self._identity[3]]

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
            self.operations.jaxpr, (), *self.constants, *jax.tree.leaves(arguments)
        )
        return jax.tree.unflatten(jax.tree.structure(self.operations.result), outputs)

    def widened(self) -> "Program":
        raise CannotWiden  # Only what made it can trace its function again.


def trace(
    function: Callable[..., Any], *arguments: PyTree, source: Any = None, prune: bool = False
) -> Program:
    """Freeze `function` for arguments of these shapes, with its matmuls at full precision.

    `source` is the user's function, if `function` only wraps it. `prune` drops the operations and
    the constants that the result does not need.
    """

    def once() -> Any:
        # The fresh lambda keeps JAX from answering with a trace that it cached earlier.
        return jax.make_jaxpr(lambda *xs: function(*xs), return_shape=True)(*arguments)

    with jax.default_matmul_precision("highest"), outside_users_mesh(arguments):
        closed, result = trace_apart(once) if IS_WIDENED.get() and in_64_bit_mode() else once()
        closed = with_own_arrays(closed)
        jaxpr, constants = _pruned(closed) if prune else (closed.jaxpr, closed.consts)
        constants = [_snapshot(constant) for constant in constants]
    return Program(constants, Operations(function if source is None else source, jaxpr, result))


def _pruned(closed: Any) -> tuple[Jaxpr, list[Any]]:
    jaxpr, arguments = _detached(closed.jaxpr), len(closed.jaxpr.invars)
    kept = [False] * len(closed.consts) + [True] * arguments
    jaxpr, used = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), kept)
    constants = list(itertools.compress(closed.consts, used))
    inputs = jaxpr.invars[len(constants) :]
    return jaxpr.replace(constvars=jaxpr.invars[: len(constants)], invars=inputs), constants


def _detached(jaxpr: Jaxpr) -> Jaxpr:
    """With no hold on the arrays that JAX made of the user's.

    Those may share the user's memory, and while one lives JAX answers with it for the same NumPy
    array, whatever has been written there since.
    """

    def copied(atom: Any) -> Any:
        is_array = isinstance(getattr(atom, "val", None), np.ndarray) and not atom.aval.weak_type
        return Literal(np.array(atom.val, atom.aval.dtype), atom.aval) if is_array else atom

    return jaxpr.replace(
        constvars=[],
        invars=[*jaxpr.constvars, *jaxpr.invars],
        outvars=list(map(copied, jaxpr.outvars)),
        eqns=[e.replace(invars=list(map(copied, e.invars))) for e in jaxpr.eqns],
    )


def _snapshot(constant: Any) -> jax.Array:
    if is_traced(constant) or isinstance(constant, jax.Array):
        return constant
    return jax.device_put(np.array(constant))


def equations_of(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    yield from jaxpr.eqns
    for inner in subjaxprs(jaxpr):
        yield from equations_of(inner)


def _largest_array(equations: list[JaxprEqn]) -> int:
    shapes = (getattr(v.aval, "shape", ()) for e in equations for v in e.outvars)
    return max(map(math.prod, shapes), default=1)


def _hides_python(equation: JaxprEqn) -> bool:
    """Whether it holds a callback or a user's derivative rule, which its text does not show."""
    name = equation.primitive.name
    if not name.startswith(("custom_jvp", "custom_vjp")):
        return "callback" in name
    source = equation.params["call_jaxpr"].jaxpr.debug_info.func_filename
    return not (source or "").startswith(_JAX_SOURCE)


def _embedded_arrays(equation: JaxprEqn) -> Iterator[Any]:
    """Values that stay inside the jaxpr, such as those of jitted helpers."""
    yield from (v.val for v in equation.invars if isinstance(v, Literal))
    for parameter in equation.params.values():
        yield from getattr(parameter, "consts", ())


def _as_bytes(array: Any) -> bytes:
    return np.asarray(jax.random.key_data(array) if is_typed_key(array) else array).tobytes()
