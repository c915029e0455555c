"""Give a value the derivative of another expression, or refuse it one."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeGuard

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, zero_from_primal
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxmc.batching import batched_like
from jaxmc.compilation import array_settings
from jaxmc.failure import InferenceError
from jaxmc.trees import PyTree, is_traced


@jax.custom_jvp
def tangent_only(x: jax.Array) -> jax.Array:
    """Zero, with the derivative of `x`. Unless that is taken, `jit` never computes `x`."""
    return batched_like(jnp.zeros_like(x), x)


@tangent_only.defjvp
def _(primals: Any, tangents: Any) -> Any:
    return tangent_only(*primals), tangents[0]


def detached(tree: PyTree) -> PyTree:
    """`stop_gradient`, at no cost where nothing is traced."""
    return jax.lax.stop_gradient(tree) if is_traced(tree) else tree


def moving_as(value: PyTree, other: PyTree) -> PyTree:
    """`value`, with the derivative of `other` in place of its own."""

    def of_leaf(x: Any, like: Any) -> Any:
        return x + tangent_only(like).astype(x.dtype) if is_float(x) and is_traced(like) else x

    return jax.tree.map(of_leaf, detached(value), other)


def differentiated_as(
    plain: Callable[..., Any], other: Callable[..., Any], only_once: str | None = None
) -> Callable[..., Any]:
    """`plain`, except that `other` is traced and run in its place when a derivative is taken.

    Neither may close over a tracer. What does not move stays a constant, going in and coming out.
    `only_once` is the reason, if there is one, to refuse a second derivative.
    """

    def rule(primals: Any, tangents: Any) -> Any:
        primals = refuse_derivatives(primals, only_once) if only_once else primals
        (leaves, structure), dots = jax.tree.flatten(primals), jax.tree.leaves(tangents)
        moving = [i for i, dot in enumerate(dots) if _is_tangent(dot)]
        moved: list[bool] = []

        def of_moving(given: dict[int, Any]) -> Any:
            result = other(
                *jax.tree.unflatten(structure, (dict(enumerate(leaves)) | given).values())
            )
            moved.extend(map(is_moving, jax.tree.leaves(result)))
            return result

        at, along = ({i: xs[i] for i in moving} for xs in (leaves, dots))
        with array_settings():  # A rule is traced later, outside its caller's settings.
            result, changes = jax.jvp(of_moving, (at,), (along,))
        triples = zip(jax.tree.leaves(result), jax.tree.leaves(changes), moved, strict=True)
        changes = [dot if moves else zero_from_primal(x, True) for x, dot, moves in triples]
        changes = jax.tree.unflatten(jax.tree.structure(result), changes)
        return batched_like(result, primals), changes

    function = jax.custom_jvp(lambda *arguments: batched_like(plain(*arguments), arguments))
    function.defjvp(rule, symbolic_zeros=True)
    return function


def is_moving(tree: PyTree) -> bool:
    """Whether a derivative is being taken through it, with no `jit` or loop in between."""
    if not is_traced(tree):
        return False
    seen: list[bool] = []

    def rule(primals: Any, tangents: Any) -> Any:
        seen.extend(map(_is_tangent, tangents))
        return None, None

    probe = jax.custom_jvp(lambda *leaves: None)
    probe.defjvp(rule, symbolic_zeros=True)
    probe(*_traced_floats(tree))
    return any(seen)


def refuse_derivatives(tree: PyTree, why: str) -> PyTree:
    """`tree`, and an error as soon as a derivative reaches it."""
    return jax.tree.map(lambda x: _refuse(x, why) if _traced_floats(x) else x, tree)


def without_derivative(tree: PyTree, causes: PyTree, why: str) -> PyTree:
    """`tree`, whose derivative is unknown if `causes` move, and which may still be returned or
    stopped. To use that derivative is an error; in forward mode, which cannot tell, it is NaN."""
    if not (causes := _traced_floats(causes)):
        return tree
    cause = jnp.stack([_unknown(x, why) for x in causes]).sum()
    return jax.tree.map(lambda x: x + cause.astype(x.dtype) if is_float(x) else x, tree)


def is_float(x: Any) -> TypeGuard[Any]:
    return hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.floating)


def _traced_floats(tree: PyTree) -> list[Any]:
    return [x for x in jax.tree.leaves(tree) if is_traced(x) and is_float(x)]


def _is_tangent(dot: Any) -> bool:
    return not isinstance(dot, SymbolicZero) and dot.dtype != jax.dtypes.float0


def _raise(why: str, *_: Any) -> Any:
    raise InferenceError(why)


_refuse = jax.custom_jvp(lambda x, why: x, nondiff_argnums=(1,))
_refuse.defjvp(_raise)


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def _unknown(cause: jax.Array, why: str) -> jax.Array:
    return batched_like(jnp.zeros((), cause.dtype), cause)


@_unknown.defjvp
def _(why: str, primals: Any, tangents: Any) -> Any:
    return _unknown(primals[0], why), _unknown_p.bind(tangents[0].sum(), why=why)


def _not_a_number(x: Any, *, why: str) -> jax.Array:
    return jnp.full_like(x, jnp.nan)


_unknown_p = Primitive("unknown_derivative")
_unknown_p.def_impl(_not_a_number)
_unknown_p.def_abstract_eval(lambda x, why: x)
mlir.register_lowering(_unknown_p, mlir.lower_fun(_not_a_number, multiple_results=False))
ad.deflinear2(_unknown_p, lambda cotangent, x, why: _raise(why))
batching.defvectorized(_unknown_p)
