"""A user's kernel as the drivers run it: traced, with its closures copied, and open to tuning."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from jaxmc.draws.cloud import draws_first
from jaxmc.draws.draws import Draws
from jaxmc.kernels.base import Kernel, Tuned, visible
from jaxmc.model.program import Program
from jaxmc.trees import Key, PyTree, named_leaves, pytree, static

_TUNING_ROUNDS = 20


@pytree
class Frozen(Kernel):
    tunable: Any  # The user's pytree, if it has `tune`.
    start: Program | None
    program: Program
    changed: frozenset[str] = static()

    def init(self, position: PyTree) -> Any:
        assert self.start is not None
        return self.start(position)

    def step(self, key: Key, state: Any) -> Any:
        return self.program(key, state, self.tunable)

    @property
    def updates(self) -> frozenset[str]:
        return self.changed

    @property
    def footprint(self) -> int:
        return self.program.operations.largest_array

    def signals(self, state: Any) -> PyTree:
        return None if self.tunable is None else visible(state)

    def start_tuning(self, states: Any, round_length: int) -> Tuned:
        return Tuned(self, states, jnp.int32(0), self.tunable is None)

    def tune(self, states: Any, memory: Any, signals: PyTree, arrived: jax.Array) -> Tuned:
        if self.tunable is None:
            return super().tune(states, memory, signals, arrived)
        tuned = self.tunable.tune(Draws(*draws_first(signals)))
        if layout(tuned) != layout(self.tunable):
            raise TypeError(f"tune must return a kernel like {self.tunable}, got {tuned}.")
        tuned = jax.tree.map(_in_type_of, self.tunable, tuned)
        rounds = jnp.where(arrived, memory + 1, 0)
        return Tuned(replace(self, tunable=tuned), states, rounds, rounds >= _TUNING_ROUNDS)


def _in_type_of(old: jax.Array, new: Any) -> jax.Array:
    if old.dtype.kind != "f" and jnp.result_type(new).kind == "f":
        raise TypeError("tune made a float of tuning that began as an integer: write 1.0 for 1.")
    return jnp.asarray(new, old.dtype)


def changed_leaves(program: Program, state: Any) -> frozenset[str]:
    """The leaves of the position that `program(key, state, ...)` does not just hand back."""
    operations, structure = program.operations, jax.tree.structure(state)
    pairs = zip(operations.inputs[1:], operations.jaxpr.outvars, strict=False)
    differs = jax.tree.unflatten(structure, [given is not returned for given, returned in pairs])
    return frozenset(name for name, changed in named_leaves(visible(differs)[0]) if changed)


def layout(tree: PyTree) -> tuple[Any, dict[str, tuple[int, ...]]]:
    return jax.tree.structure(tree), {name: jnp.shape(x) for name, x in named_leaves(tree)}
