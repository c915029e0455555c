"""Kernels made of kernels. Each part is refreshed before it steps, so no cache can be stale."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import KW_ONLY, replace
from functools import reduce
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.derivatives import refuse_derivatives
from jaxmc.dist import Categorical
from jaxmc.dist.arguments import NON_NEGATIVE, known, numbers
from jaxmc.dist.special import log
from jaxmc.failure import whole_number
from jaxmc.kernels.accept import UNSEEN_DECISION
from jaxmc.kernels.base import Kernel, OwnState, Tuned, each_chain
from jaxmc.kernels.noise import is_batch, split
from jaxmc.kernels.user import as_part
from jaxmc.model.data import is_list_of_numbers
from jaxmc.model.target import Target
from jaxmc.trees import Key, PyTree, is_traced, pytree, select, static
from jaxmc.widening import remembered


@pytree
class CompositeState(OwnState):
    _: KW_ONLY
    parts: tuple[Any, ...]  # Their states, without positions and statistics.
    signals: tuple[PyTree, ...]


@pytree
class Composite(Kernel):
    """`step` takes one chain, or many along the last axis."""

    kernels: tuple[Kernel, ...]
    labels: tuple[str, ...] = static()
    layout: Hashable = static()

    def init(self, position: PyTree) -> CompositeState:
        if self.target is not None:
            position = self.target.space.as_start(position)
        position = jax.tree.map(jnp.asarray, position, is_leaf=is_list_of_numbers)
        if self.target is None:  # Then only the parts know whether an integer start is one.
            position = reduce(lambda p, part: part.init(p).position, self.kernels, position)
        states = [part.init(_visible_to(part, position)) for part in self.kernels]
        signals = [part.signals(s) for part, s in zip(self.kernels, states, strict=True)]
        return self.gather(position, states, signals, [False] * len(states))

    def refresh(self, state: CompositeState) -> CompositeState:
        if self.target is None:
            return state
        position = self.target.space.as_position(state.position)
        return state.replace(position=jax.tree.map(jnp.asarray, position))

    def step_chains(self, key: Key, state: CompositeState) -> CompositeState:
        return self.step(key, state)

    def part_state(self, state: CompositeState, i: int, position: PyTree = None) -> Any:
        position = _visible_to(self.kernels[i], state.position if position is None else position)
        return state.parts[i].replace(position=position, stats=state.stats[self.labels[i]])

    def step_part(self, i: int, key: Key, state: CompositeState, position: PyTree) -> Any:
        """The part's next state, with the whole position in it."""
        part, many = self.kernels[i], is_batch(key)
        entered = each_chain(part.refresh, many)(self.part_state(state, i, position))
        moved = (part.step_chains if many else part.step)(key, entered)
        if _sees_less(part, position):
            return moved.replace(position=position | moved.position)
        return moved

    def gather(
        self, position: PyTree, states: Sequence[Any], signals: Sequence[Any], ran: Sequence[Any]
    ) -> CompositeState:
        stats = {label: state.stats for label, state in zip(self.labels, states, strict=True)}
        pairs = zip(states, ran, strict=True)
        if flags := [s.stats["diverged"] & did for s, did in pairs if "diverged" in s.stats]:
            stats["diverged"] = reduce(jnp.logical_or, flags)
        parts = tuple(map(_bare, states))
        return CompositeState(position, stats, owner=self.owner, parts=parts, signals=(*signals,))

    @property
    def target(self) -> Target | None:
        """The one with the most parameters; the others are marginals, for collapsed steps."""
        targets = [part.target for part in self.kernels if part.target is not None]
        return max(reversed(targets), key=lambda target: target.space.size, default=None)

    @property
    def owner(self) -> Hashable:
        return self.layout

    @property
    def active(self) -> Sequence[Kernel]:
        return self.kernels

    @property
    def updates(self) -> frozenset[str] | None:
        each = [part.updates for part in self.active]
        return None if None in each else frozenset(name for names in each for name in names or ())

    @property
    def differentiates(self) -> frozenset[str]:
        return frozenset().union(*(part.differentiates for part in self.kernels))

    @property
    def footprint(self) -> int:
        return max(part.footprint for part in self.kernels)

    @property
    def shortest_round(self) -> int:
        return max(part.shortest_round for part in self.kernels)

    def freeze(self, state: CompositeState) -> Self:
        parts = (part.freeze(self.part_state(state, i)) for i, part in enumerate(self.kernels))
        return replace(self, kernels=tuple(parts))

    def with_tuning(self, tuned: Self) -> Self:
        pairs = zip(self.kernels, tuned.kernels, strict=True)
        return replace(self, kernels=tuple(part.with_tuning(new) for part, new in pairs))

    def signals(self, state: CompositeState) -> tuple[PyTree, ...]:
        return state.signals

    def start_tuning(self, states: CompositeState, round_length: int) -> Tuned:
        parts = enumerate(self.kernels)
        each = [part.start_tuning(self.part_state(states, i), round_length) for i, part in parts]
        return self._tuned(states, each)

    def tune(self, states: CompositeState, memory: Any, signals: Any, arrived: jax.Array) -> Tuned:
        each = [
            part.tune(self.part_state(states, i), memory[i], signals[i], arrived)
            for i, part in enumerate(self.kernels)
        ]
        return self._tuned(states, each)

    def stop_tuning(self, states: CompositeState) -> CompositeState:
        each = (part.stop_tuning(self.part_state(states, i)) for i, part in enumerate(self.kernels))
        return states.replace(parts=tuple(map(_bare, each)))

    def _tuned(self, states: CompositeState, each: list[Tuned]) -> Tuned:
        kernels, parts, memories, settled = zip(*each, strict=True)
        states = states.replace(parts=tuple(map(_bare, parts)))
        return Tuned(
            replace(self, kernels=kernels), states, memories, reduce(jnp.logical_and, settled)
        )

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(self.labels)})"


@pytree
class Cycle(Composite):
    def step(self, key: Key, state: CompositeState) -> CompositeState:
        position, states = state.position, []
        for i, part_key in enumerate(split(key, len(self.kernels))):
            states.append(self.step_part(i, part_key, state, position))
            position = states[-1].position
        signals = [part.signals(s) for part, s in zip(self.kernels, states, strict=True)]
        return self.gather(position, states, signals, [True] * len(states))


@pytree
class Mixture(Composite):
    """Across a batch every part must run anyway. So each learns from all chains, chosen or not."""

    choice: Categorical
    unused: tuple[int, ...] = static()

    def init(self, position: PyTree) -> CompositeState:
        state = super().init(position)
        return state.replace(stats=state.stats | {"chosen": jnp.zeros((), int)})

    def step(self, key: Key, state: CompositeState) -> CompositeState:
        choice_key, *keys = split(key, len(self.kernels) + 1)
        choice = refuse_derivatives(self.choice, UNSEEN_DECISION)
        chosen = each_chain(choice.sample, is_batch(key))(choice_key)
        position, states, signals = state.position, [], []
        for i, part in enumerate(self.kernels):
            moved = self.step_part(i, keys[i], state, state.position)
            signals.append(part.signals(moved))
            stayed = self.part_state(state, i).replace(position=position)
            states.append(select(chosen == i, moved, stayed))
            position = states[-1].position
        state = self.gather(position, states, signals, [chosen == i for i in range(len(states))])
        return state.replace(stats=state.stats | {"chosen": chosen})

    @property
    def active(self) -> Sequence[Kernel]:
        return [part for i, part in enumerate(self.kernels) if i not in self.unused]


@pytree
class Repeat(Composite):
    count: int = static()

    def step(self, key: Key, state: CompositeState) -> CompositeState:
        (part,), many = self.kernels, is_batch(key)

        def again(_: int, carry: tuple[Key, Any]) -> tuple[Key, Any]:
            key, step_key = split(carry[0], 2)
            moved = (part.step_chains if many else part.step)(step_key, carry[1])
            if "diverged" in moved.stats:
                diverged = moved.stats["diverged"] | carry[1].stats["diverged"]
                moved = moved.replace(stats=moved.stats | {"diverged": diverged})
            return key, moved

        start = each_chain(part.refresh, many)(self.part_state(state, 0))
        if "diverged" in start.stats:
            start = start.replace(stats=start.stats | {"diverged": start.stats["diverged"] & False})
        _, moved = jax.lax.fori_loop(0, self.count, again, (split(key, 1)[0], start))
        return self.gather(moved.position, [moved], [part.signals(moved)], [True])

    @property
    def label(self) -> str:
        return self.labels[0]


@remembered
def cycle(*kernels: Any) -> Cycle:
    """Apply each kernel in turn: a systematic scan."""
    return Cycle(*_as_parts("cycle", kernels))


@remembered
def mixture(kernels: Iterable[Any], weights: Any = None) -> Mixture:
    """Apply one kernel, which each chain picks at each step in proportion to `weights`."""
    if callable(kernels) or not isinstance(kernels, Iterable):
        raise TypeError("mixture takes a list of kernels, as in mc.mixture([first, second]).")
    parts = _as_parts("mixture", tuple(kernels))
    count = len(parts[0])
    weights = known(
        numbers("weights", np.ones(count) if weights is None else weights, NON_NEGATIVE)
    )
    if weights.shape != (count,) or not (is_traced(weights) or weights.any()):
        raise ValueError(f"weights needs {count} numbers, not all zero; got {weights}.")
    unused = () if is_traced(weights) else tuple(np.flatnonzero(weights == 0).tolist())
    return Mixture(*parts, jax.device_put(Categorical(logits=log(weights))), unused)


@remembered
def repeat(kernel: Any, n: int) -> Repeat:
    """Apply a kernel `n` times, as one step."""
    return Repeat(*_as_parts("repeat", (kernel,)), whole_number("n", n))


def _as_parts(name: str, kernels: tuple[Any, ...]) -> tuple[Any, tuple[str, ...], Hashable]:
    if not kernels:
        raise ValueError(f"{name} needs at least one kernel.")
    parts, taken = tuple(map(as_part, kernels)), ["diverged", "chosen", "log_density"]
    for part in parts:
        candidates = (part.label + (f"_{n}" if n > 1 else "") for n in range(1, len(taken) + 2))
        taken.append(next(label for label in candidates if label not in taken))
    _require_one_model([part.target for part in parts if part.target is not None])
    labels = tuple(taken[-len(parts) :])
    return parts, labels, (name, labels, tuple(part.owner for part in parts))


def _require_one_model(targets: list[Target]) -> None:
    shapes = [{name: s.shape for name, s in target.space.supports} for target in targets]
    for some in shapes:
        if not some.items() <= (most := max(shapes, key=len)).items():
            raise ValueError(f"The kernels' targets differ in their parameters: {some} and {most}.")


def _sees_less(part: Kernel, position: PyTree) -> bool:
    known_to_it = position if part.target is None else part.target.params
    return isinstance(position, dict) and len(known_to_it) < len(position)


def _visible_to(part: Kernel, position: PyTree) -> PyTree:
    if part.target is not None and _sees_less(part, position):
        return {name: position[name] for name in part.target.params}
    return position


def _bare(state: Any) -> Any:
    bare = state.replace(position=None, stats={})
    # A part is always refreshed, so it has no use for a copy of the position.
    return bare.replace(seen=None) if hasattr(bare, "seen") else bare
