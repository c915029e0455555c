"""Derivatives across warm-up, which is not differentiated, and from one run to the next."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxmc.derivatives import (
    detached,
    differentiated_as,
    is_float,
    moving_as,
    refuse_derivatives,
    without_derivative,
)
from jaxmc.draws.cloud import in_a_row
from jaxmc.kernels.base import Kernel, State
from jaxmc.model import response
from jaxmc.model.target import Target
from jaxmc.trees import PyTree, is_traced

_NO_TARGET = (
    "This kernel has no target, so nothing says how its posterior changes. Build it on an "
    "mc.Target, or differentiate mc.run, or apply jax.lax.stop_gradient."
)
_LAST_STATES = (
    "The derivative of these states is partly in their chances, which they do not carry. Hand them "
    "straight to mc.run, differentiate a summary of the draws, or apply jax.lax.stop_gradient."
)


def without_slopes(kernel: Kernel, starts: PyTree) -> tuple[Kernel, PyTree]:
    """For warm-up, after which only the target has any say in where the chains are."""
    if kernel.target is None:
        return refuse_derivatives((kernel, starts), _NO_TARGET)
    return detached((kernel, starts))


@jax.jit
def posterior_scores(target: Target, values: PyTree, others: PyTree) -> tuple[PyTree, jax.Array]:
    """For draws from the target that have no derivative of their own: the draws and their scores.

    The scores also count as moving, by nothing, when `others` do.
    """
    axes = jax.tree.leaves(values)[0].shape[:2]

    def moving(target: Target, values: PyTree, others: PyTree) -> tuple[PyTree, jax.Array]:
        values, scores, _ = response.with_scores(target, in_a_row(values))
        scores = moving_as(
            scores, scores + sum(0 * x.sum() for x in jax.tree.leaves(others) if is_float(x))
        )
        return jax.tree.map(lambda x: x.reshape(*axes, *x.shape[1:]), (values, scores))

    return differentiated_as(lambda _, x, __: (x, jnp.zeros(axes)), moving)(target, values, others)


def with_given_derivatives(tuned: Kernel, given: Kernel) -> Kernel:
    """The tuned kernel, in which whatever warm-up left alone has its derivative back."""

    def restore(tuned: Kernel, given: Kernel) -> Kernel:
        of_leaf = partial(_if_unchanged, dict(jax.tree.leaves_with_path(given)))
        return jax.tree.map_with_path(of_leaf, tuned)

    if not is_traced(given):
        return tuned
    return jax.jit(differentiated_as(lambda tuned, _: tuned, restore))(tuned, given)


def _if_unchanged(given: dict[Any, Any], path: Any, new: jax.Array) -> jax.Array:
    old = given.get(path)
    if not is_float(old) or jnp.shape(old) != new.shape:
        return new
    return jnp.where(jnp.array_equal(old, new), old, new)


def hand_over(states: Any, score: jax.Array) -> Any:
    """States that pass their score on to `take_over`, and refuse any other derivative."""
    guarded = without_derivative(states, score, _LAST_STATES)
    if isinstance(guarded, State) and guarded is not states:
        vars(guarded)["_history"] = jax.tree.leaves(guarded), states, score
    return guarded


def take_over(states: Any) -> tuple[Any, Any]:
    if not hasattr(states, "_history"):
        return states, None
    leaves, plain, score = states._history
    untouched = list(map(id, leaves)) == list(map(id, jax.tree.leaves(states)))
    return (plain, score) if untouched else (states, None)
