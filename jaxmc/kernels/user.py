"""Users' own functions and classes, in the form that drivers and compositions take."""

from collections.abc import Callable, Hashable
from dataclasses import KW_ONLY, replace
from typing import Any

import jax
import jax.numpy as jnp

from jaxmc.kernels.base import Kernel, OwnState, State, visible, with_position
from jaxmc.kernels.frozen import Frozen, changed_leaves, layout
from jaxmc.model.block import select_block
from jaxmc.model.data import is_list_of_numbers
from jaxmc.model.program import trace
from jaxmc.randomness import key_shape
from jaxmc.trees import Key, PyTree, is_typed_key, pytree, static


class Opaque:
    """Holds any object in a static field. Two are equal if they hold the very same one."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Opaque) and self.value is other.value

    def __hash__(self) -> int:
        return id(self.value)


@pytree
class UserKernel(Kernel):
    """Its states are the user's own: a bare `State`, or whatever their `init` returns."""

    tunable: Any  # The user's kernel, if it has `tune`.
    source: Opaque | None = static()  # Otherwise.

    @property
    def user(self) -> Any:
        return self.tunable if self.source is None else self.source.value

    def init(self, position: PyTree) -> Any:
        position = jax.tree.map(jnp.asarray, position, is_leaf=is_list_of_numbers)
        return self.settle(getattr(self.user, "init", State)(position))

    def enter(self, state: Any) -> Any:
        return self.settle(state)

    def settle(self, state: Any) -> Any:
        """In the types that a step returns, with room for its statistics."""
        state = jax.tree.map(jnp.asarray, state)
        returned = jax.eval_shape(lambda *xs: self.apply(*xs), key_shape(), state)
        if type(state) is State and isinstance(returned, State) and not state.stats:
            state = state.replace(stats=jax.tree.map(jnp.zeros_like, returned.stats))
        if layout(returned) != layout(state):
            raise TypeError(
                f"A kernel must return a state like the one it got. It got {layout(state)[1]} "
                f"in a {type(state).__name__} and returned {layout(returned)[1]} "
                f"in a {type(returned).__name__}."
            )
        return jax.tree.map(
            lambda x, like: x if is_typed_key(x) else x.astype(like.dtype), state, returned
        )

    def apply(self, key: Key, state: Any) -> Any:
        result = self.user(key, state)
        # A bare state stays bare, even if the function passed it through a kernel with caches.
        is_bare = type(state) is State and isinstance(result, State)
        return State(result.position, result.stats) if is_bare else result

    def step(self, key: Key, state: Any) -> Any:
        return self.apply(key, state)

    def freeze(self, state: Any) -> Frozen:
        def step(key: Key, state: Any, tunable: Any) -> Any:
            return replace(self, tunable=tunable).step(key, state)

        program = trace(step, key_shape(), state, self.tunable, source=self.user)
        return Frozen(self.tunable, None, program, changed_leaves(program, state))

    signals = Frozen.signals

    def with_tuning(self, tuned: Any) -> Any:
        """What the user gave, or in its place the kernel that their `tune` made."""
        return self.user if tuned.tunable is None else tuned.tunable


@pytree
class GuestState(OwnState):
    _: KW_ONLY
    kept: Any  # The user's state, if their kernel can refresh it.


@pytree
class Guest(UserKernel):
    """A user's kernel inside a composition. It sees no state older than the position."""

    name: str = static()

    def init(self, position: PyTree) -> GuestState:
        state = super().init(position)
        if not hasattr(state, "position"):
            raise TypeError(f"The states of {self.name} need a position, to be composed.")
        return self._wrap(state)

    enter = Kernel.enter

    def step(self, key: Key, state: GuestState) -> GuestState:
        if self._keeps_state:
            given = self.user.refresh(with_position(state.kept, state.position))
        elif hasattr(self.user, "init"):
            given = self.user.init(state.position)
        else:
            given = State(*visible(state))
        moved = self._wrap(self.apply(key, given))
        return jax.tree.map(lambda x, like: jnp.asarray(x, like.dtype), moved, state)

    def freeze(self, state: GuestState) -> Frozen:
        start = trace(self.init, state.position, source=self.user)
        return replace(super().freeze(state), start=start)

    def with_tuning(self, tuned: Any) -> "Guest":
        return replace(self, tunable=tuned.tunable)

    @property
    def owner(self) -> Hashable:
        return self.name, self._keeps_state

    @property
    def label(self) -> str:
        return self.name

    @property
    def _keeps_state(self) -> bool:
        return hasattr(self.user, "init") and hasattr(self.user, "refresh")

    def _wrap(self, state: Any) -> GuestState:
        kept = state if self._keeps_state else None
        return GuestState(*visible(state), owner=self.owner, kept=kept)


def adopt(kernel: Any) -> Kernel:
    if isinstance(kernel, Kernel):
        return kernel
    if not callable(kernel):
        raise TypeError(f"A kernel is a function (key, state) -> state, got {kernel!r}.")
    if not hasattr(kernel, "tune"):
        return UserKernel(None, Opaque(kernel))
    if jax.tree_util.all_leaves([kernel]):
        raise TypeError(
            f"{type(kernel).__name__} has tune, so it must be a pytree with its tuning as leaves: "
            "make it a NamedTuple, or use jax.tree_util.register_dataclass."
        )
    return UserKernel(jax.tree.map(lambda x: jnp.array(x, jnp.result_type(x)), kernel), None)


def as_part(kernel: Any) -> Kernel:
    adopted = adopt(kernel)
    if type(adopted) is not UserKernel:
        return adopted.as_part()
    name = getattr(kernel, "__name__", type(kernel).__name__).strip("<>")
    return Guest(adopted.tunable, adopted.source, name)


def move(fn: Callable[[Key, PyTree], PyTree], *, on: Any = None) -> Guest:
    """A kernel of `fn(key, position)`, which returns the block's new value.

    It is trusted to keep the target invariant; `mc.check_kernel` can test that.
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function (key, position) -> value, got {fn!r}.")

    def step(key: Key, state: State) -> State:
        block = select_block(state.position, on)
        value = block.conform("The move", fn(key, state.position), state.position)
        return State(block.put(state.position, value))

    names = on if isinstance(on, tuple | list) else ["move" if on is None else on]
    return Guest(None, Opaque(step), ",".join(map(str, names)))
