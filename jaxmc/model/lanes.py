"""Run a program for many chains, with the chains kept on the last axis throughout.

`vmap` moves them to the front at the first broadcast. On a CPU the inner loops are then as short
as the model's arrays, and each block pays for a transposition on the way in and out.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from jaxmc.compilation import apart, on_cpu
from jaxmc.model.program import Program
from jaxmc.trees import PyTree

# The operations that broadcast their inputs; `vmap` leaves the chains of the others in place.
_ELEMENTWISE = {"add", "sub", "mul", "div", "rem", "pow", "max", "min", "atan2", "select_n"}
_ELEMENTWISE |= {"and", "or", "xor", "eq", "ne", "lt", "le", "gt", "ge", "clamp"}

# XLA would repeat these steps of a random draw in every fusion that uses it.
_COSTLY = ("random_bits", "erf_inv")
_MANY = 8
_LONGEST_PRODUCT = 1024  # Longer sums need the accuracy of a pairwise reduction.

Value = tuple[Any, bool]  # An array, and whether it has a chain axis.


def run_chains_last(program: Program, per_chain: PyTree, shared: PyTree) -> PyTree:
    """`program(*per_chain, shared)`. Leaves of `per_chain`, and of the result, end in chains."""
    count = jax.tree.leaves(per_chain)[0].shape[-1]
    inputs = [(x, True) for x in jax.tree.leaves(per_chain)]
    inputs += [(x, False) for x in jax.tree.leaves(shared)]
    constants = [(x, False) for x in program.constants]
    outputs = _run(program.operations.jaxpr, (), constants + inputs, count)
    leaves = [x if varies else _for_all(x, jnp.shape(x), count) for x, varies in outputs]
    return jax.tree.unflatten(jax.tree.structure(program.operations.result), leaves)


def _run(jaxpr: Jaxpr, constants: Sequence[Any], inputs: list[Value], count: int) -> list[Value]:
    known = dict(zip(jaxpr.invars, inputs, strict=True))
    known |= {name: (x, False) for name, x in zip(jaxpr.constvars, constants, strict=True)}

    def read(name: Any) -> Value:
        return (name.val, False) if isinstance(name, Literal) else known[name]

    for equation in jaxpr.eqns:
        outputs = _apply(equation, list(map(read, equation.invars)), count)
        if (
            equation.primitive.name in _COSTLY
            and outputs[0][1]
            and outputs[0][0].size >= _MANY * count
        ):
            outputs = [(apart(lambda x: x, outputs[0][0]), True)]
        known.update(zip(equation.outvars, outputs, strict=True))
    return list(map(read, jaxpr.outvars))


def _apply(equation: JaxprEqn, inputs: list[Value], count: int) -> list[Value]:
    def bind(*arrays: Any) -> list[Any]:
        primitive = equation.primitive
        with equation.ctx.manager:
            result = primitive.bind(*arrays, **primitive.get_bind_params(equation.params))
        return result if primitive.multiple_results else [result]

    name, arrays = equation.primitive.name, [x for x, _ in inputs]
    if not any(varies for _, varies in inputs):
        return [(x, False) for x in bind(*arrays)]
    if name == "jit":
        return _run(equation.params["jaxpr"].jaxpr, equation.params["jaxpr"].consts, inputs, count)
    if name == "reduce_sum" and on_cpu() and _sums_all_floats(equation):
        # XLA vectorizes a product with ones, and not a sum down the columns.
        terms = arrays[0].reshape(-1, count)
        return [(jnp.ones(len(terms), terms.dtype) @ terms, True)]
    if name in _ELEMENTWISE:
        shape = equation.outvars[0].aval.shape  # type: ignore[attr-defined]
        spread = [
            jnp.broadcast_to(x, (*shape, count)) if varies else _for_all(x, shape, count)
            for x, varies in inputs
        ]
        return [(x, True) for x in bind(*spread)]
    axes = [-1 if varies else None for _, varies in inputs]
    return [(x, True) for x in jax.vmap(bind, axes, -1)(*arrays)]


def _sums_all_floats(equation: JaxprEqn) -> bool:
    terms, total = equation.invars[0].aval, equation.outvars[0].aval
    return not total.shape and terms.dtype.kind == "f" and 1 < terms.size <= _LONGEST_PRODUCT  # type: ignore[attr-defined]


def _for_all(x: Any, shape: tuple[int, ...], count: int) -> jax.Array:
    return jnp.broadcast_to(jnp.expand_dims(x, -1), (*shape, count))
