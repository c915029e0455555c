"""A user's own `(key, state) -> state`, in the form that the drivers take."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxmc.kernels.base import Kernel, State
from jaxmc.model.program import Program, trace
from jaxmc.randomness import standard_key
from jaxmc.trees import Key, PyTree, named_leaves, pytree


@pytree
class UserKernel(Kernel):
    program: Program
    target: None = None

    def init(self, position: PyTree) -> State:
        return State(position)

    def step(self, key: Key, state: Any) -> Any:
        return self.program(key, state)


def adopt(kernel: Callable[[Key, Any], Any], states: Any) -> tuple[Kernel, Any]:
    """`kernel` as a `Kernel`, and `states` (chains first) in the types that it returns."""
    if isinstance(kernel, Kernel):
        return kernel, states
    if not callable(kernel):
        raise TypeError(f"A kernel is a function (key, state) -> state, got {kernel!r}.")
    states = jax.tree.map(jnp.asarray, states)
    num_chains = len(jax.tree.leaves(states)[0])
    key = jax.eval_shape(standard_key, jax.ShapeDtypeStruct((2,), jnp.uint32))

    def step(key: Key, state: Any) -> Any:
        result = kernel(key, state)
        # A bare state stays bare, even if the function passed it through a kernel with caches.
        is_bare = type(state) is State and isinstance(result, State)
        return State(result.position, result.stats) if is_bare else result

    returned = trace(step, key, _one_chain(states)).operations.result
    if type(states) is State and isinstance(returned, State) and not states.stats:
        blank = jax.tree.map(lambda x: jnp.zeros((num_chains, *x.shape), x.dtype), returned.stats)
        states = states.replace(stats=blank)
    given = _one_chain(states)
    if _layout(returned) != _layout(given):
        raise TypeError(
            f"A kernel must return a state like the one it got. It got {_layout(given)[1]} "
            f"in a {type(given).__name__} and returned {_layout(returned)[1]} "
            f"in a {type(returned).__name__}."
        )
    states = jax.tree.map(lambda x, like: x.astype(like.dtype), states, returned)
    return UserKernel(trace(step, key, _one_chain(states))), states


def _one_chain(states: Any) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), states)


def _layout(state: Any) -> tuple[Any, dict[str, tuple[int, ...]]]:
    return jax.tree.structure(state), {name: leaf.shape for name, leaf in named_leaves(state)}
