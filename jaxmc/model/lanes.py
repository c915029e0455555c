"""Run a program for many chains, with the chains kept on the last axis throughout.

`vmap` moves them to the front at the first broadcast. On a CPU the inner loops are then as short
as the model's arrays, and each block pays for a transposition on the way in and out.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from jaxmc.compilation import apart, on_cpu
from jaxmc.derivatives import differentiated_as
from jaxmc.model.program import Program, equations_of
from jaxmc.products import column_sums
from jaxmc.trees import PyTree

# The operations that broadcast their inputs; `vmap` leaves the chains of the others in place.
_ELEMENTWISE = {"add", "sub", "mul", "div", "rem", "pow", "max", "min", "atan2", "select_n"}
_ELEMENTWISE |= {"and", "or", "xor", "eq", "ne", "lt", "le", "gt", "ge", "clamp"}

# XLA would repeat these steps of a random draw in every fusion that uses it.
_COSTLY = ("random_bits", "erf_inv")
_MANY = 8
_MOST_TURNS, _MOST_UNROLLED = 16, 512  # The second counts operations, which take time to compile.

Value = tuple[Any, bool]  # An array, and whether it has a chain axis.


def run_chains_last(program: Program, per_chain: PyTree, shared: PyTree) -> PyTree:
    """`program(*per_chain, shared)`. Leaves of `per_chain`, and of the result, end in chains."""
    operations = program.operations
    return _call(operations.jaxpr, operations.result, program.constants, per_chain, shared)


@partial(jax.jit, static_argnums=0)
def map_chains_last(method: Callable[..., PyTree], owner: PyTree, *per_chain: PyTree) -> PyTree:
    """`method(owner, *per_chain)`, in the same way. It may close over no array."""
    of_one = jax.make_jaxpr(lambda own, owner: method(owner, *own), return_shape=True)
    closed, result = of_one(one_point(per_chain), owner)
    return _call(closed.jaxpr, result, closed.consts, per_chain, owner)


@partial(jax.jit, static_argnums=0)
def call_for_one_chain(method: Callable[..., PyTree], owner: PyTree, *own: PyTree) -> PyTree:
    """`method(owner, *own)`, which a user's `vmap` turns into `map_chains_last`."""
    if not all(jax.typeof(x).sharding.mesh.empty for x in jax.tree.leaves(own)):
        return method(owner, *own)  # The trace of one chain knows nothing of the user's mesh.
    mapped = jax.custom_batching.custom_vmap(method)

    @mapped.def_vmap
    def _(count: int, batched: Any, owner: PyTree, *own: PyTree) -> tuple[PyTree, PyTree]:
        def with_chains_last(x: jax.Array, varies: bool) -> jax.Array:
            return jnp.moveaxis(x, 0, -1) if varies else _for_all(x, x.shape, count)

        if any(jax.tree.leaves(batched[0])):
            axes = [0 if varies else None for varies in jax.tree.leaves(batched)]
            leaves, structure = jax.tree.flatten((owner, *own))
            result = jax.vmap(lambda *xs: method(*jax.tree.unflatten(structure, xs)), axes)(*leaves)
        else:
            per_chain = jax.tree.map(with_chains_last, own, tuple(batched[1:]))
            result = map_chains_last(method, owner, *per_chain)
            result = jax.tree.map(lambda x: jnp.moveaxis(x, -1, 0), result)
        return result, jax.tree.map(lambda _: True, result)

    return differentiated_as(mapped, method)(owner, *own)  # `custom_vmap` has no reverse mode.


def one_point(points: PyTree) -> PyTree:
    """Its shapes and types."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[:-1], x.dtype), points)


def _call(
    jaxpr: Jaxpr, result: PyTree, constants: Sequence[Any], per_chain: PyTree, shared: PyTree
) -> PyTree:
    count = jax.tree.leaves(per_chain)[0].shape[-1]
    inputs = [(x, False) for x in constants] + [(x, True) for x in jax.tree.leaves(per_chain)]
    outputs = _run(jaxpr, inputs + [(x, False) for x in jax.tree.leaves(shared)], count)
    leaves = [x if varies else _for_all(x, jnp.shape(x), count) for x, varies in outputs]
    return jax.tree.unflatten(jax.tree.structure(result), leaves)


def _run(jaxpr: Jaxpr, inputs: list[Value], count: int) -> list[Value]:
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))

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


def _bind(equation: JaxprEqn, *arrays: Any, **changed: Any) -> list[Any]:
    primitive = equation.primitive
    with equation.ctx.manager:
        result = primitive.bind(*arrays, **primitive.get_bind_params(equation.params) | changed)
    return result if primitive.multiple_results else [result]


def _apply(equation: JaxprEqn, inputs: list[Value], count: int) -> list[Value]:
    bind = partial(_bind, equation)
    name, arrays = equation.primitive.name, [x for x, _ in inputs]
    if not any(varies for _, varies in inputs):
        return [(x, False) for x in bind(*arrays)]
    if name == "jit":
        inner = equation.params["jaxpr"]
        return _run(inner.jaxpr, [(x, False) for x in inner.consts] + inputs, count)
    if name == "scan" and not on_cpu():
        bind = partial(bind, unroll=_unrolling(equation))
    if name == "reduce_sum" and on_cpu() and _sums_all_floats(equation):
        return [(column_sums(arrays[0].reshape(-1, count)), True)]
    if (moved := _rearranged(equation, inputs, count)) is not None:
        return [(moved, True)]
    if name in _ELEMENTWISE:
        shape = equation.outvars[0].aval.shape  # type: ignore[attr-defined]
        spread = [
            jnp.broadcast_to(x, (*shape, count)) if varies else _for_all(x, shape, count)
            for x, varies in inputs
        ]
        return [(x, True) for x in bind(*spread)]
    axes = [-1 if varies else None for _, varies in inputs]
    return [(x, True) for x in jax.vmap(bind, axes, -1)(*arrays)]


def _rearranged(equation: JaxprEqn, inputs: list[Value], count: int) -> jax.Array | None:
    """The result of an operation that only moves entries, or None for any other.

    `vmap` would transpose their operands, to have the chains in front.
    """
    name, params, result = equation.primitive.name, equation.params, equation.outvars[0].aval
    shape = (*getattr(result, "shape", ()), count)

    def spread(x: Any, varies: bool) -> jax.Array:
        return x if varies else _for_all(x, jnp.shape(x), count)

    def bind(*arrays: Any, **changed: Any) -> jax.Array:
        return _bind(equation, *arrays, **changed)[0]

    if name == "concatenate":
        return bind(*(spread(*own) for own in inputs))
    if name == "reshape" and params["dimensions"] is None:
        return jax.lax.reshape(inputs[0][0], shape)
    if name == "broadcast_in_dim":
        axes = (*params["broadcast_dimensions"], len(shape) - 1)
        return jax.lax.broadcast_in_dim(inputs[0][0], shape, axes)
    if name == "gather" and not inputs[1][1]:
        numbers = params["dimension_numbers"]
        numbers = numbers._replace(offset_dims=(*numbers.offset_dims, len(shape) - 1))
        sizes = (*params["slice_sizes"], count)
        return bind(inputs[0][0], inputs[1][0], dimension_numbers=numbers, slice_sizes=sizes)
    if name.startswith("scatter") and not inputs[1][1]:
        numbers, updates = params["dimension_numbers"], spread(*inputs[2])
        numbers = numbers._replace(
            update_window_dims=(*numbers.update_window_dims, updates.ndim - 1)
        )
        return bind(spread(*inputs[0]), inputs[1][0], updates, dimension_numbers=numbers)
    return None


def _unrolling(scan: JaxprEqn) -> int:
    """On an accelerator each turn of a loop costs its launches, and turns side by side fuse."""
    body = list(equations_of(scan.params["jaxpr"].jaxpr))
    if scan.params["unroll"] != 1 or any(own.primitive.name in ("scan", "while") for own in body):
        return scan.params["unroll"]
    return max(1, min(_MOST_TURNS, _MOST_UNROLLED // (len(body) + 1)))


def _sums_all_floats(equation: JaxprEqn) -> bool:
    terms, total = equation.invars[0].aval, equation.outvars[0].aval
    return not total.shape and terms.dtype.kind == "f" and terms.size > 1  # type: ignore[attr-defined]


def _for_all(x: Any, shape: tuple[int, ...], count: int) -> jax.Array:
    return jnp.broadcast_to(jnp.expand_dims(x, -1), (*shape, count))
