"""The contract between a kernel and the drivers that run and tune it."""

import abc
import dataclasses
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Self

import jax

from jaxmc.model.block import Block
from jaxmc.model.target import Point, Target
from jaxmc.trees import Key, PyTree, named_leaves, pytree, static


@pytree
class State:
    """One chain: the user's pytree of parameters, and statistics of the last step."""

    position: PyTree
    stats: dict[str, Any] = dataclasses.field(default_factory=dict)

    def replace(self, **changes: Any) -> Self:
        """A copy with a new `position` or `stats`."""
        return dataclasses.replace(self, **changes)


@pytree
class OwnState(State):
    """A state that says which kind of kernel made it."""

    _: dataclasses.KW_ONLY
    owner: Hashable = static()


class Tuned(NamedTuple):
    """A kernel part-way through warm-up, with the states of all its chains."""

    kernel: Any
    states: Any
    memory: PyTree  # Whatever the kernel carries from one round to the next, of fixed size.
    settled: Any


class Kernel(abc.ABC):
    """A pure step `(key, state) -> state` for one chain. Subclasses are pytrees."""

    def __call__(self, key: Key, state: Any) -> Any:
        if self.owns(state):
            return self.resume(key, state)
        moved = self.step(key, self.enter(state))
        # Another kernel's state keeps its type, so that a scan can carry it through both.
        gains_stats = type(state) is State and moved.stats
        return moved if gains_stats else with_position(state, moved.position)

    @abc.abstractmethod
    def init(self, position: PyTree) -> Any: ...

    @abc.abstractmethod
    def step(self, key: Key, state: Any) -> Any:
        """One step from a state that came from this kernel's `init`, `refresh` or `step`."""

    def step_chains(self, key: Key, state: Any) -> Any:
        """`step` for many chains, one key each, which lie along the last axis of every leaf."""
        return each_chain(self.step, True)(key, state)

    def init_at(self, point: Point) -> Any:
        """`init`, where the whole target has been evaluated already."""
        assert self.target is not None
        return self.init(self.target.space.constrain(point.free)[0])

    def refresh(self, state: Any) -> Any:
        """Recompute what its own state caches, after anything else may have touched it."""
        return state

    def resume(self, key: Key, state: Any) -> Any:
        """One step from its own state, which anything may have touched."""
        return self.step(key, self.refresh(state))

    def enter(self, state: Any) -> Any:
        """A state fit for `step`, from that of any kernel."""
        if self.owns(state):
            return self.refresh(state)
        if not hasattr(state, "position"):
            raise TypeError(f"Expected a state from kernel.init, got a {type(state).__name__}.")
        return self.init(state.position)

    def owns(self, state: Any) -> bool:
        return isinstance(state, OwnState) and state.owner == self.owner

    # What drivers and compositions ask.

    @property
    def target(self) -> Target | None:
        return None

    @property
    def owner(self) -> Hashable:
        """Equal for kernels whose states have one layout."""
        return type(self).__name__

    @property
    def label(self) -> str:
        """The key of its statistics inside a composition."""
        return type(self).__name__.lower()

    @property
    def updates(self) -> frozenset[str] | None:
        """The names of the leaves that it can change; None if unknown."""
        return None

    def never_updated(self, position: PyTree) -> list[str]:
        if self.updates is None:
            return []
        if self.target is None:
            return [name for name, _ in named_leaves(position) if name not in self.updates]
        return [n for n, s in self.target.space.supports if s.size and n not in self.updates]

    @property
    def differentiates(self) -> frozenset[str]:
        """The names of the leaves in which it needs the gradient."""
        return frozenset()

    @property
    def footprint(self) -> int:
        """A measure of one chain's cache use: for a gradient, the size of its largest array."""
        return 1 if self.target is None else self.target.largest_array

    @property
    def shortest_round(self) -> int:
        """Kernels that move by small steps need more of them to learn anything."""
        return 1

    def as_part(self) -> "Kernel":
        """Itself, for use where other kernels move the position between its steps."""
        return self

    def freeze(self, state: Any) -> "Kernel":
        """With users' functions traced for states of these shapes, and their closures copied."""
        return self

    def with_tuning(self, tuned: Any) -> Any:
        """What `warmup` hands back for this kernel, given its frozen and tuned form."""
        return tuned

    # Warm-up, in the order of the calls. `states` hold all chains, along their last axes.

    def start_tuning(self, states: Any, round_length: int) -> Tuned:
        return Tuned(self, states, None, True)

    def signals(self, state: Any) -> PyTree:
        """What `tune` needs to know about the step that led to `state`."""
        return None

    @property
    def sees_volume(self) -> bool:
        """Whether it has `log_volume`. If not, warm-up surveys the target itself."""
        return False

    def log_volume(self, signals: PyTree) -> jax.Array:
        """The log size, up to a constant, of the region around each chain.

        With it and `stats["log_density"]`, warm-up can tell a straggler from a second mode.
        """
        raise NotImplementedError

    def tune(self, states: Any, memory: PyTree, signals: PyTree, arrived: jax.Array) -> Tuned:
        """Learn from one round's `signals`, whose last axes are `(step, chain)`.

        Until the chains have `arrived` in the bulk of the posterior, the returned kernel may do
        anything that gets them there. From then on it must be fit to be frozen.
        """
        return Tuned(self, states, memory, True)

    def stop_tuning(self, states: Any) -> Any:
        """Clear whatever served only warm-up."""
        return states


class BlockKernel(Kernel):
    """A kernel that moves one block of a target's parameters, or all of them."""

    block: Block

    @property
    def target(self) -> Target:
        return self.block.target

    @property
    def owner(self) -> Hashable:
        return type(self).__name__, self.block.selection.names

    @property
    def label(self) -> str:
        return self.block.selection.label or super().label

    @property
    def updates(self) -> frozenset[str]:
        return frozenset(self.block.selection.names)

    def start(self, position: PyTree) -> PyTree:
        """A user's position, cast and checked."""
        return jax.tree.map(jax.numpy.asarray, self.target.space.as_start(position))

    def __repr__(self) -> str:
        return f"{type(self).__name__}(on={', '.join(self.block.selection.names)})"


def each_chain(function: Callable[..., Any], many: bool) -> Callable[..., Any]:
    return jax.vmap(function, in_axes=-1, out_axes=-1) if many else function


def visible(states: Any) -> tuple[PyTree, PyTree]:
    """The position and statistics of a state; one with no `position` is its own."""
    return getattr(states, "position", states), dict(getattr(states, "stats", {}))


def with_position(state: Any, position: PyTree) -> Any:
    """For any state that is a named tuple or a dataclass."""
    if hasattr(state, "_replace"):
        return state._replace(position=position)
    return dataclasses.replace(state, position=position)
