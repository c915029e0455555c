"""Keep `vmap` from holding a large model's arrays for all chains at once."""

from collections.abc import Callable
from typing import Any

import jax

from jaxmc.compilation import on_cpu
from jaxmc.derivatives import differentiated_as
from jaxmc.trees import PyTree

LARGE_ARRAY = 2**14

_CPU_NUMBERS = 2**24
_ACCELERATOR_NUMBERS = 2**27


def most_at_once(largest: int) -> int:
    """How many chains to evaluate together, where one needs an array of `largest` numbers."""
    return max(1, (_CPU_NUMBERS if on_cpu() else _ACCELERATOR_NUMBERS) // largest)


def sparing(function: Callable[..., PyTree], largest: int) -> Callable[..., PyTree]:
    """`function`, which `vmap` applies block by block. It may not close over a tracer."""
    if largest < LARGE_ARRAY:
        return function
    blocked = jax.custom_batching.custom_vmap(function)

    @blocked.def_vmap
    def _(count: int, batched: Any, *arguments: PyTree) -> tuple[PyTree, PyTree]:
        flags, length = jax.tree.leaves(batched), min(count, most_at_once(largest))

        def of_batch(*arguments: PyTree) -> PyTree:
            leaves, structure = jax.tree.flatten(arguments)

            def of_one(own: dict[int, Any]) -> PyTree:
                return function(
                    *jax.tree.unflatten(structure, (dict(enumerate(leaves)) | own).values())
                )

            own = {i: x for i, x in enumerate(leaves) if flags[i]}
            return jax.lax.map(of_one, own, batch_size=length)

        result = sparing(of_batch, largest * length)(*arguments)  # There may be another `vmap`.
        return result, jax.tree.map(lambda _: True, result)

    return differentiated_as(blocked, function)  # `custom_vmap` has no reverse mode.
