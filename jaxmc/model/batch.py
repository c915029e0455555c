"""Functions of one point, applied to very many in blocks. Points lie along the last axis."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp

from jaxmc.compilation import on_cpu
from jaxmc.derivatives import tangent_only
from jaxmc.model.lanes import one_point, run_chains_last
from jaxmc.model.program import Program, trace
from jaxmc.model.sparing import most_at_once
from jaxmc.trees import PyTree, select

_CPU_NUMBERS = 2**18
_CPU_LENGTHS = (16, 2**16)
_ACCELERATOR_NUMBERS = 2**26
_ACCELERATOR_LENGTHS = (1, 2**22)
_NEGLIGIBLE = 200  # A point this far below the highest log-density has no weight in any precision.


def block_length(largest: int) -> int:
    """How many points to take at once, where the largest array of one holds `largest` numbers."""
    numbers, (fewest, most) = (
        (_CPU_NUMBERS, _CPU_LENGTHS) if on_cpu() else (_ACCELERATOR_NUMBERS, _ACCELERATOR_LENGTHS)
    )
    return max(fewest, min(numbers // largest, most))


def even_blocks(count: int, length: int) -> tuple[int, int]:
    """The number and the length of equal blocks, none over `length`, that cover `count`."""
    blocks = -(-count // length)
    return blocks, -(-count // blocks)


def map_points(function: Callable[[PyTree], PyTree], points: PyTree) -> PyTree:
    """`function` of each point, in bounded memory."""
    program = trace(function, one_point(points))
    length = block_length(program.operations.largest_array)
    return in_blocks(lambda block: run_chains_last(program, block, ()), points, length)


def run_sparingly(program: Program, per_chain: PyTree, shared: PyTree) -> PyTree:
    """`run_chains_last`, in blocks if the chains' arrays would be too large together."""
    largest = program.operations.largest_array_from(len(jax.tree.leaves(per_chain)))
    of_block = partial(run_chains_last, program, shared=shared)
    return in_blocks(of_block, per_chain, most_at_once(largest))


def in_blocks(function: Callable[[PyTree], PyTree], points: PyTree, most: int) -> PyTree:
    """A function of many points, applied to at `most` so many at a time."""
    count = jax.tree.leaves(points)[0].shape[-1]
    blocks, length = even_blocks(count, most)
    if blocks == 1:
        return function(points)

    def split(x: jax.Array) -> jax.Array:
        x = jnp.concatenate([x, x[..., : blocks * length - count]], axis=-1)
        return jnp.moveaxis(x.reshape(*x.shape[:-1], blocks, length), -2, 0)

    def join(x: jax.Array) -> jax.Array:
        return jnp.moveaxis(x, 0, -2).reshape(*x.shape[1:-1], blocks * length)[..., :count]

    return jax.tree.map(join, jax.lax.map(jax.checkpoint(function), jax.tree.map(split, points)))


def take_points(points: PyTree, indices: jax.Array) -> PyTree:
    return jax.tree.map(lambda x: x.at[..., indices].get(mode="promise_in_bounds"), points)


def points_first(points: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jnp.moveaxis(x, -1, 0), points)


def points_last(points: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jnp.moveaxis(x, 0, -1), points)


def tangents_where_weighty(
    function: Callable[[PyTree], PyTree], points: PyTree, log_weights: jax.Array
) -> PyTree:
    """Zeros with the derivatives of `map_points(function, points)`, at points that have weight.

    At the others a derivative may be NaN, which a weight of zero would not cancel.
    """
    log_weights = jax.lax.stop_gradient(log_weights)
    weighty, best = log_weights > log_weights.max() - _NEGLIGIBLE, log_weights.argmax()
    points = select(weighty, points, jax.tree.map(lambda x: x[..., best, None], points))
    evaluate = partial(map_points, function)
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(evaluate, points))
    results = jax.lax.cond(weighty.any(), evaluate, lambda _: zeros, points)
    return jax.tree.map(tangent_only, results)
