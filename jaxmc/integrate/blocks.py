"""Numbered blocks of work, shared among the cores of a CPU when there is enough of it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.compilation import array_settings, is_staged, on_cpu
from jaxmc.model.target import Target
from jaxmc.parallel import core_count, thread_map
from jaxmc.trees import PyTree

_WORTH_THREADS = 2 * 10**7


def is_worth_threads(target: Target, points: int) -> bool:
    """If not, one program for the whole job is quicker to compile and to call."""
    return points * target.cost > _WORTH_THREADS and on_cpu() and core_count() > 1


def map_blocks(
    job: Callable[[PyTree, jax.Array], PyTree], arguments: PyTree, count: int
) -> list[PyTree]:
    """`job(arguments, number)` for each number below `count`, in parts for `join_blocks`."""
    if is_staged(arguments) or not on_cpu():
        return [_loop(job, arguments, np.arange(count))]
    length = -(-count // core_count())
    shares = np.arange(count + -count % length).clip(max=count - 1).reshape(-1, length)
    # JAX's settings are per thread, so the workers cannot compile, and need this one passed on.
    compiled = _loop.lower(job, arguments, shares[0]).compile()
    x64 = jax.config.jax_enable_x64  # type: ignore[attr-defined]

    def run(numbers: np.ndarray) -> PyTree:
        with jax.enable_x64(x64):
            return jax.block_until_ready(compiled(arguments, numbers))

    return thread_map(run, list(shares))


def join_blocks(parts: list[PyTree], count: int) -> PyTree:
    """The results along a first axis."""
    return jax.tree.map(lambda *own: jnp.concatenate(own)[:count], *parts)


@partial(jax.jit, static_argnums=0)
@array_settings()
def _loop(job: Any, arguments: PyTree, numbers: jax.Array) -> PyTree:
    return jax.lax.map(jax.checkpoint(partial(job, arguments)), numbers)
