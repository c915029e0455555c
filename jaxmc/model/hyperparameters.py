"""Entries of a target's data, by name, as things to differentiate by."""

from collections.abc import Callable
from contextlib import suppress

import jax
import jax.numpy as jnp

from jaxmc.derivatives import is_float
from jaxmc.model.target import Target
from jaxmc.trees import PyTree, list_names, named_leaves

_MOST_BY_DEFAULT = 64


def default_hyperparameters(target: Target) -> list[str]:
    """What the prior reads, except large arrays, and integers that can only be indices."""
    names, read = [], target.prior_reads_data()
    for (name, leaf), is_read in zip(named_leaves(target.data), read, strict=True):
        if is_read and 0 < leaf.size <= _MOST_BY_DEFAULT and leaf.dtype != bool:
            with suppress(ValueError):
                as_continuous(target, name)
                names.append(name)
    return names


def as_continuous(target: Target, name: str) -> Target:
    """The same target, with that entry as floats."""
    leaf, put = _entry(target, name)
    if is_float(leaf):
        return target
    try:
        retraced = target.retraced(put(leaf.astype(float)))
    except (TypeError, ValueError, IndexError) as error:
        raise ValueError(
            f"{name} holds integers, and the target cannot take floats there. If it is a "
            "hyperparameter, write it as a float."
        ) from error
    return retraced


def slope_by(target: Target, name: str) -> tuple[Callable[[PyTree], jax.Array], tuple[int, ...]]:
    """The flat gradient of the log-density by that entry, as a function of the position; and the
    entry's shape."""
    leaf, put = _entry(target, name)

    def slope(position: PyTree) -> jax.Array:
        return jnp.ravel(jax.grad(lambda x: target.with_data(put(x)).log_density(position))(leaf))

    return slope, leaf.shape


def _entry(target: Target, name: str) -> tuple[jax.Array, Callable[[jax.Array], PyTree]]:
    """Its value, and the function that gives the data with another in its place."""
    leaves = dict(named_leaves(target.data))
    if name not in leaves:
        raise ValueError(
            f"by names {name!r}, but the data holds {list_names(list(leaves), 20) or 'nothing'}. "
            "For a value that the density closes over, use jax.grad through mc.sample."
        )
    structure = jax.tree.structure(target.data)
    return leaves[name], lambda x: jax.tree.unflatten(structure, (leaves | {name: x}).values())
