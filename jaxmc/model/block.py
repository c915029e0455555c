"""Some of a target's parameters, seen as a target of their own while the rest are held."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.failure import a_function
from jaxmc.model.discrete import Discrete
from jaxmc.model.lanes import call_for_one_chain, map_chains_last
from jaxmc.model.program import Program, trace
from jaxmc.model.space import Space
from jaxmc.model.sparing import LARGE_ARRAY, sparing
from jaxmc.model.supports import is_support
from jaxmc.model.target import Point, Target, as_target
from jaxmc.trees import PyTree, list_names, named_leaves, path_name, pytree, static


class Selection(NamedTuple):
    """Which leaves of a position make up a block, and the structure of its value."""

    indices: tuple[int, ...]
    names: tuple[str, ...]
    structure: Any
    label: str  # Empty for the whole position.

    def get(self, position: PyTree) -> PyTree:
        leaves = jax.tree.leaves(position, is_support)
        return jax.tree.unflatten(self.structure, [leaves[i] for i in self.indices])

    def put(self, position: PyTree, value: PyTree) -> PyTree:
        leaves, structure = jax.tree.flatten(position)
        for i, leaf in zip(self.indices, jax.tree.leaves(value), strict=True):
            leaves[i] = leaf
        return jax.tree.unflatten(structure, leaves)

    def conform(self, what: str, value: PyTree, position: PyTree) -> PyTree:
        """What a user's function returned, as arrays with the block's structure and shapes."""
        wanted = jax.tree.map(np.shape, self.get(position))
        try:
            leaves = [jnp.asarray(leaf) for leaf in self.structure.flatten_up_to(value)]
            value = jax.tree.unflatten(self.structure, leaves)
        except (ValueError, TypeError):
            leaves = []
        got = jax.tree.map(np.shape, value)
        if not leaves or got != wanted:
            block = f"the value of {self.label}" if self.label else "a whole position"
            raise ValueError(f"{what} must return {block}, shaped {wanted}; it returned {got}.")
        return value


def select_block(tree: PyTree, on: Any, option: str = "on") -> Selection:
    """`on` is None, a name such as "mu" or "group.mu", or several names."""
    names = [name for name, _ in named_leaves(tree, is_support)]
    numbered = jax.tree.unflatten(jax.tree.structure(tree, is_support), range(len(names)))

    def entry(name: Any) -> PyTree:
        def is_named(path: Any, _: Any) -> bool:
            return bool(path) and path_name(path) == str(name)

        for path, node in jax.tree.leaves_with_path(numbered, is_named, is_leaf_takes_path=True):
            if path_name(path) == str(name):
                return node
        raise ValueError(
            f"{option} names {name!r}, but the parameters are {list_names(names, 20)}."
        )

    if on is None:
        chosen, label = numbered, ""
    elif isinstance(on, tuple | list):
        chosen, label = {name: entry(name) for name in on}, ",".join(map(str, on))
    else:
        chosen, label = entry(on), str(on)
    indices, structure = jax.tree.flatten(chosen)
    if not indices or len(set(indices)) < len(indices):
        raise ValueError(f"{option} must name at least one parameter, and none twice; got {on!r}.")
    return Selection(tuple(indices), tuple(names[i] for i in indices), structure, label)


@pytree
class Block:
    target: Target
    selection: Selection = static()

    @property
    def space(self) -> Space:
        return Space(self.selection.get(self.target.params), self.target.space.dtype)

    @property
    def is_whole(self) -> bool:
        return not self.selection.label

    @property
    def discrete_names(self) -> list[str]:
        pairs = zip(self.selection.names, self.space.supports, strict=True)
        return [name for name, (_, support) in pairs if isinstance(support, Discrete)]

    def put(self, position: PyTree, value: PyTree) -> PyTree:
        value = jax.tree.map(lambda x, like: jnp.asarray(x, like.dtype), value, self.space.shapes)
        return self.selection.put(position, value)

    def at(self, free: jax.Array, position: PyTree) -> PyTree:
        """`position`, with the block at these unconstrained coordinates."""
        return self.put(position, self.space.constrain(free)[0])

    @jax.jit
    def log_density(self, free: jax.Array, position: PyTree) -> jax.Array:
        value, log_jacobian = self.space.constrain(free)
        return self.target.sparingly(Target.log_density, self.put(position, value)) + log_jacobian

    def at_each(self, method: Callable[..., PyTree], free: jax.Array, position: PyTree) -> Any:
        """`method(self, free, position)`, of one chain or of many along a last axis."""
        if self.target.largest_varying < LARGE_ARRAY:
            call = call_for_one_chain if free.ndim == 1 else map_chains_last
            return call(method, self, free, position)
        if free.ndim == 1:
            return method(self, free, position)
        return jax.vmap(partial(method, self), -1, -1)(free, position)

    def evaluate(self, free: jax.Array, position: PyTree) -> Point:
        if self.is_whole:
            return self.target.evaluate(free)
        return sparing(Block._evaluate, self.target.largest_varying)(self, free, position)

    def _evaluate(self, free: jax.Array, position: PyTree) -> Point:
        with jax.default_matmul_precision("highest"):
            return Point(free, *jax.value_and_grad(self.log_density)(free, position))

    def trace(
        self, name: str, function: Any, first: PyTree, finish: Callable[[Any], Any]
    ) -> Program:
        """Freeze `finish(function(first, position[, data]))`. The program always takes data."""
        a_function(name, function)
        data = self.target.data

        def call(first: PyTree, position: PyTree, data: PyTree) -> PyTree:
            try:
                result = function(first, position, *[data] * (data is not None))
            except TypeError as error:
                rest = "position" if data is None else "position, data"
                error.add_note(f"jaxmc calls {name}(..., {rest}), as it calls the target.")
                raise
            return finish(result)

        return trace(call, first, self.target.space.shapes, data, source=function)


def block_of(target: Any, on: Any) -> Block:
    return Block(as_target(target), select_block(target.params, on))


def continuous_block(kernel: str, target: Any, on: Any) -> Block:
    block = block_of(target, on)
    if names := list_names(block.discrete_names):
        raise ValueError(
            f"{kernel} cannot move the discrete {names}. Name the other parameters with on=, "
            "and put it in an mc.cycle with mc.gibbs(target, on=...)."
        )
    if not block.space.size:
        raise ValueError(f"{block.selection.label} holds nothing that can vary.")
    return block
