"""The contract between a kernel and the drivers that run and tune it."""

import abc
import dataclasses
from typing import Any, NamedTuple, Self

import jax

from jaxmc.model.target import Point, Target
from jaxmc.trees import Key, PyTree, pytree


@pytree
class State:
    """One chain: the user's pytree of parameters, and statistics of the last step."""

    position: PyTree
    stats: dict[str, Any] = dataclasses.field(default_factory=dict)

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)


class Tuned(NamedTuple):
    """A kernel part-way through warm-up, with the states of all its chains."""

    kernel: Any
    states: Any
    memory: PyTree  # Whatever the kernel carries from one round to the next, of fixed size.
    settled: Any


class Kernel(abc.ABC):
    """A pure step `(key, state) -> state` for one chain. Subclasses are pytrees."""

    target: Target | None

    def __call__(self, key: Key, state: Any) -> Any:
        return self.step(key, self.refresh(state))

    @abc.abstractmethod
    def init(self, position: PyTree) -> Any: ...

    @abc.abstractmethod
    def step(self, key: Key, state: Any) -> Any:
        """One step from a state that came from this kernel's `init`, `refresh` or `step`."""

    def step_chains(self, key: Key, state: Any) -> Any:
        """`step` for many chains, one key each, which lie along the last axis of every leaf."""
        return jax.vmap(self.step, in_axes=-1, out_axes=-1)(key, state)

    def init_at(self, point: Point) -> Any:
        """`init`, where the target has been evaluated already."""
        assert self.target is not None
        return self.init(self.target.space.constrain(point.free)[0])

    def refresh(self, state: Any) -> Any:
        """Recompute what the state caches, after anything else may have touched it."""
        return state

    # Warm-up, in the order of the calls. `states` hold all chains, along their last axes.

    def start_tuning(self, states: Any, round_length: int) -> Tuned:
        return Tuned(self, states, None, True)

    def signals(self, state: Any) -> PyTree:
        """What `tune` needs to know about the step that led to `state`."""
        return None

    def log_volume(self, signals: PyTree) -> jax.Array | None:
        """The log size, up to a constant, of the region around each chain; None if unknown.

        With it and `stats["log_density"]`, warm-up can tell a straggler from a second mode.
        """
        return None

    def tune(self, states: Any, memory: PyTree, signals: PyTree, arrived: jax.Array) -> Tuned:
        """Learn from one round's `signals`, whose last axes are `(step, chain)`.

        Until the chains have `arrived` in the bulk of the posterior, the returned kernel may do
        anything that gets them there. From then on it must be fit to be frozen.
        """
        return Tuned(self, states, memory, True)

    def stop_tuning(self, states: Any) -> Any:
        """Clear whatever served only warm-up."""
        return states
