"""A distribution, or a pytree of them, as one proposal for a position."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.randomness import key_shape, split_keys
from jaxmc.trees import Key, PyTree


def can_sample(node: Any) -> bool:
    return callable(getattr(node, "sample", None))


def as_proposal(
    proposal: PyTree, shapes: PyTree, batch: tuple[int, ...] = ()
) -> tuple[Callable[[Key], PyTree], Callable[[PyTree], jax.Array]]:
    """Functions to draw a `batch` of values with these `shapes`, and to give the log-density of one.

    A distribution with fewer axes than its parameter is drawn again for each entry.
    """
    structure: Any
    parts, structure = jax.tree.flatten(proposal, can_sample)
    if not parts or not all(can_sample(part) and hasattr(part, "log_prob") for part in parts):
        raise TypeError(
            "proposal needs sample(key, shape) and log_prob(x), or must be a pytree of such "
            f"objects; got {proposal!r}."
        )
    if jax.tree_util.treedef_is_leaf(structure) and _draws_one_array(parts[0]):
        if len(jax.tree.leaves(shapes)) == 1:  # It can only be meant for that one parameter.
            structure = jax.tree.structure(shapes)
    try:
        wanted = structure.flatten_up_to(shapes)
    except ValueError:
        names = jax.tree.map(lambda leaf: leaf.shape, shapes)
        raise ValueError(f"proposal must be shaped like {names}, got {proposal!r}.") from None
    repeats = [batch + _repeats(part, like) for part, like in zip(parts, wanted, strict=True)]

    def draw(key: Key) -> PyTree:
        jobs = zip(parts, split_keys(key, len(parts)), repeats, strict=True)
        return jax.tree.unflatten(structure, [part.sample(key, n) for part, key, n in jobs])

    def log_prob(value: PyTree) -> jax.Array:
        pairs = zip(parts, structure.flatten_up_to(value), strict=True)
        return jnp.stack([jnp.sum(part.log_prob(x)) for part, x in pairs]).sum()

    return draw, log_prob


def holds_only_arrays(proposal: PyTree) -> bool:
    """If so `jit` can take it, and knows when it has changed."""
    return all(isinstance(x, jax.Array | np.ndarray | np.generic) for x in jax.tree.leaves(proposal))


def shapes_of(prior: PyTree) -> PyTree:
    """Of one draw."""
    parts = jax.tree.leaves(prior, can_sample)
    if not parts or not all(map(can_sample, parts)):
        raise TypeError(f"prior must be a distribution, or a pytree of them; got {prior!r}.")
    return jax.tree.map(_one_draw, prior, is_leaf=can_sample)


def _one_draw(part: Any) -> PyTree:
    return jax.eval_shape(lambda key: part.sample(key, ()), key_shape())


def _draws_one_array(part: Any) -> bool:
    return hasattr(_one_draw(part), "shape")


def _repeats(part: Any, like: PyTree) -> tuple[int, ...]:
    if not hasattr(like, "shape") or not _draws_one_array(part):
        return ()
    return tuple(like.shape[: max(like.ndim - _one_draw(part).ndim, 0)])
