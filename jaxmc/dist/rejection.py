"""Rejection sampling of a whole array, at little more than the cost of one proposal an entry.

Repeating a proposal for every entry until the last is accepted takes five to ten rounds. Here all
entries get one; then they share lanes, and each lane works through its few refused entries. An
entry's random numbers depend only on its key, index and attempt, so `vmap` can pool the entries of
all chains without changing a draw.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.compilation import on_cpu, stored
from jaxmc.dist.base import Shape
from jaxmc.randomness import fast_key, uniform_pair
from jaxmc.trees import Key

Propose = Callable[..., jax.Array]

REFUSED = math.inf

_WIDEST_LANE = 32  # The bits of one word mark its refused entries.
_FEWEST_LANES = 32
_MOST_ENTRIES = 2_000_000_000  # Indices are 32 bits wide.
_NEVER_REACHED = 2**30  # As a number of attempts.


def until_accepted(
    key: Key, propose: Propose, shape: Shape, *parameters: jax.Array, wanted: jax.Array
) -> jax.Array:
    """For each `wanted` entry, the first `propose(u, v, *parameters)` that is not `REFUSED`.

    `u` and `v` are uniforms. `propose` must close over no arrays, and must give NaN for NaN.
    The other entries are zero.
    """
    return _start(partial(_in_lanes, propose), key, shape, parameters, wanted)


def once(
    key: Key, transform: Propose, shape: Shape, *parameters: jax.Array, wanted: jax.Array
) -> jax.Array:
    """`transform(u, *parameters)`, at no cost if no entry is `wanted`.

    It may share its key with `until_accepted`, whose uniforms are others.
    """

    def run(size: int, wanted: jax.Array, *inputs: jax.Array) -> jax.Array:
        uniform = uniform_pair(*inputs[:3], jnp.uint32(_NEVER_REACHED))[0]
        return jnp.broadcast_to(jnp.where(wanted, transform(uniform, *inputs[3:]), 0), (size,))

    return _start(run, key, shape, parameters, wanted)


def _start(run: Propose, key: Key, shape: Shape, parameters: Any, wanted: jax.Array) -> jax.Array:
    words = jax.random.key_data(fast_key(key))

    def indexed(size: int, wanted: jax.Array, *inputs: jax.Array) -> jax.Array:
        index = jnp.arange(size, dtype=jnp.uint32)
        index = index if size == math.prod(shape) else index % math.prod(shape)
        return run(size, wanted, *inputs[:2], index, *inputs[2:])

    return _pooled(indexed, shape, *jax.lax.stop_gradient((wanted, *words, *parameters)))


def _pooled(run: Propose, shape: Shape, *inputs: jax.Array) -> jax.Array:
    """Of inputs that broadcast to `shape`. Under `vmap` it calls itself with one more axis."""
    size = math.prod(shape)
    if size > _MOST_ENTRIES:
        raise ValueError(f"One call makes up to {_MOST_ENTRIES:,} draws, not {size:,}.")

    @jax.custom_batching.custom_vmap
    def draw(*inputs: jax.Array) -> jax.Array:
        flat = [x.reshape(()) if x.size == 1 else jnp.broadcast_to(x, shape).ravel() for x in inputs]
        # The branch also keeps XLA from fusing this with a scan's indexing, which stops it from
        # vectorizing on a CPU.
        branches = partial(run, size), lambda *_: jnp.zeros(size)
        return jax.lax.cond(inputs[0].any(), *branches, *flat).reshape(shape)

    @draw.def_vmap
    def _(count: int, batched: list[bool], *inputs: jax.Array) -> tuple[jax.Array, bool]:
        aligned = [
            jnp.expand_dims(x, range(1, len(shape) + 2 - x.ndim)) if is_batched else x
            for x, is_batched in zip(inputs, batched, strict=True)
        ]
        return _pooled(run, (count, *shape), *aligned), True

    return draw(*inputs) if size else jnp.zeros(shape)


def _in_lanes(propose: Propose, size: int, wanted: jax.Array, *inputs: jax.Array) -> jax.Array:
    @jax.jit
    def attempt(count: jax.Array, *inputs: jax.Array) -> jax.Array:
        return propose(*uniform_pair(*inputs[:3], count), *inputs[3:])

    first = jnp.broadcast_to(stored(jnp.where(wanted, attempt(jnp.uint32(0), *inputs), 0)), (size,))
    # On an accelerator a round costs about the same at any size, so the fewest rounds win.
    width = int(np.clip(size // _FEWEST_LANES, 1, _WIDEST_LANE)) if on_cpu() else 1
    lanes = -(-size // width)
    refused = jnp.pad(first == REFUSED, (0, width * lanes - size)).reshape(width, lanes)
    marks = sum(refused[row].astype(jnp.uint32) << row for row in range(width))

    def retry(carry: Any) -> Any:
        values, marks, counts = carry
        others = marks & (marks - 1)
        row = jax.lax.population_count(marks - others - 1).astype(jnp.int32)
        at = row * lanes + jnp.arange(lanes, dtype=jnp.int32)  # Past the end if the lane is done.
        own = [x.at[at].get(mode="clip", wrap_negative_indices=False) if x.ndim else x for x in inputs]
        proposal = jnp.broadcast_to(stored(attempt(counts, *own)), at.shape)
        again = proposal == REFUSED
        values = values.at[at].set(proposal, mode="drop", wrap_negative_indices=False)
        return values, jnp.where(again, marks, others), jnp.where(again, counts + 1, 1)

    start: Any = (first, marks, jnp.ones(lanes, jnp.uint32))
    return jax.lax.while_loop(lambda carry: carry[1].any(), retry, start)[0]
