"""Numbered blocks of work, shared among devices, or among a CPU's cores, when there is enough."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxmc.compilation import array_settings, is_staged, loop_options, on_cpu
from jaxmc.concurrency import most_copies
from jaxmc.devices import mesh_of, outside_users_mesh, place, spread, to_default_device
from jaxmc.model.target import Target
from jaxmc.parallel import core_count, thread_map
from jaxmc.trees import PyTree
from jaxmc.widening import in_64_bit_mode

_WORTH_SHARING = 2 * 10**7


def sharing(mesh: Any, target: Target, points: int, arguments: PyTree) -> tuple[Mesh | None, bool]:
    """The mesh for a job, and whether there is any sharing, on that or on threads.

    A small job is quicker to compile and to call as one program, so only a given mesh shares it.
    """
    is_large = points * target.cost > _WORTH_SHARING
    mesh = mesh_of(mesh, (target, arguments)) if is_large or mesh is not None else None
    return mesh, mesh is not None or (is_large and on_cpu() and core_count() > 1)


def map_blocks(
    job: Callable[[PyTree, jax.Array], PyTree],
    arguments: PyTree,
    count: int,
    mesh: Mesh | None = None,
) -> list[PyTree]:
    """`job(arguments, number)` for each number below `count`, in parts for `join_blocks`."""
    if mesh is not None:
        with outside_users_mesh(arguments):
            results = _loop(job, place(arguments, mesh), np.arange(count), mesh)
            return [to_default_device(results, mesh)]
    if is_staged(arguments) or not on_cpu():
        return [_loop(job, arguments, np.arange(count), None)]
    length = -(-count // core_count())
    shares = np.arange(count + -count % length).clip(max=count - 1).reshape(-1, length)
    # JAX's settings are per thread, so the workers cannot compile, and need this one passed on.
    traced = _loop.trace(job, arguments, shares[0], None)
    compiled = traced.lower().compile(loop_options())
    x64 = in_64_bit_mode()

    def run(numbers: np.ndarray) -> PyTree:
        with jax.enable_x64(x64):
            return jax.block_until_ready(compiled(arguments, numbers))

    return thread_map(run, list(shares), most_copies(traced.jaxpr.jaxpr))


def join_blocks(parts: list[PyTree], count: int) -> PyTree:
    """The results along a first axis."""
    return jax.tree.map(lambda *own: jnp.concatenate(own)[:count], *parts)


@partial(jax.jit, static_argnums=(0, 3))
@array_settings()
def _loop(job: Any, arguments: PyTree, numbers: jax.Array, mesh: Mesh | None) -> PyTree:
    def on_device(arguments: PyTree, numbers: jax.Array) -> PyTree:
        return jax.lax.map(jax.checkpoint(partial(job, arguments)), numbers)

    return spread(on_device, mesh, 0)(arguments, numbers)
