"""Where chains begin, and errors that say why they cannot."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxmc.chains.runner import default_num_chains
from jaxmc.devices import to_host, vmap_on
from jaxmc.dist.proposal import can_sample
from jaxmc.failure import InferenceError
from jaxmc.kernels.base import Kernel
from jaxmc.kernels.user import adopt
from jaxmc.model.data import is_list_of_numbers
from jaxmc.model.target import Point, Target
from jaxmc.randomness import fast_key, split_keys
from jaxmc.trees import Key, PyTree, entry_name, list_names, named_leaves, select

TRIES = 100


def evaluate_start(kernel: Kernel, free: jax.Array) -> Point:
    """With the gradient only if the kernel needs one."""
    assert kernel.target is not None
    if kernel.differentiates:
        return kernel.target.evaluate(free)
    height = kernel.target.sparingly(Target.unconstrained_log_density, free)
    return Point(free, height, jnp.zeros_like(free))


def point_of(kernel: Kernel, state: Any) -> Point:
    """Of the whole target, at a state that has just been refreshed."""
    assert kernel.target is not None
    if kernel.sees_volume:
        return state.point
    return evaluate_start(kernel, kernel.target.space.unconstrain(state.position))


def one_chain(states: Any) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], jax.typeof(x).dtype), states)


def find_starts(
    key: Key,
    target: Target,
    evaluate: Callable[[jax.Array], Point],
    num_chains: int,
    stretch: Any = 1,
    mesh: Mesh | None = None,
) -> Point:
    """Points with a finite density, from `stretch` times uniform(-2, 2) in unconstrained space.

    Chains that fail try again, later in boxes from 100 times narrower to 10,000 times wider.
    Any that are still without a start share those of the others.
    """
    dtype = target.space.dtype

    def retry(carry: tuple[jax.Array, Point]) -> tuple[jax.Array, Point]:
        attempt, points = carry
        shape = (num_chains, target.space.size + 1)
        uniform = jax.random.uniform(jax.random.fold_in(fast_key(key), attempt), shape, dtype, -1)
        width = jnp.where(attempt < TRIES // 5, 2, 20 * 1000 ** uniform[:, :1])
        width *= jnp.where(attempt == 0, stretch, 1)
        fresh = vmap_on(evaluate, width * uniform[:, 1:], mesh)
        return attempt + 1, jax.vmap(select)(jnp.isfinite(points.log_density), points, fresh)

    def unfinished(carry: tuple[jax.Array, Point]) -> jax.Array:
        return (carry[0] < TRIES) & ~jnp.isfinite(carry[1].log_density).all()

    zeros = jnp.zeros((num_chains, target.space.size), dtype)
    nowhere = Point(zeros, jnp.full(num_chains, jnp.nan, dtype), zeros)
    _, points = jax.lax.while_loop(unfinished, retry, (jnp.int32(0), nowhere))
    found = jnp.isfinite(points.log_density)
    source = jnp.where(found, jnp.arange(num_chains), jnp.argmax(found))
    return jax.tree.map(lambda x: x.at[source].get(mode="promise_in_bounds"), points)


def chain_count(target: Target, init: PyTree, num_chains: int | None, mesh: Mesh | None) -> int:
    if num_chains is None and init is not None and not can_sample(init):
        num_chains = target.space.count_chains(init)
    return num_chains or default_num_chains(target.largest_array, mesh)


def given_starts(key: Key, target: Target, init: PyTree, num_chains: int) -> PyTree:
    """The checked positions of `init`, if any, with a leading chain axis."""
    if can_sample(init):
        init = init.sample(split_keys(key, 3)[2], (num_chains,))
    return None if init is None else target.space.as_start(init, num_chains)


def user_states(kernel: Any, init: PyTree, num_chains: int | None, mesh: Mesh | None) -> Any:
    """States, chains first, for a kernel whose supports are unknown."""
    if not callable(kernel):
        raise TypeError(f"Expected an mc.Target or a kernel (key, state) -> state, got {kernel!r}.")
    if init is None:
        raise ValueError(
            "To sample a log-density, wrap it: mc.Target(log_density, params). "
            "A kernel of your own has no supports to draw starts from, so it needs init=."
        )
    init = jax.tree.map(jnp.asarray, init, is_leaf=is_list_of_numbers)
    leading = {leaf.shape[:1] for leaf in jax.tree.leaves(init)}
    if num_chains is None and len(leading) == 1 and leading != {()}:
        raise ValueError(
            f"init may be one position or {leading.pop()[0]}: pass num_chains=. "
            "If that equals the leading axis, init holds one start per chain."
        )
    count = num_chains or default_num_chains(1, mesh)
    if leading != {(count,)}:
        init = jax.tree.map(lambda x: jnp.broadcast_to(x, (count, *x.shape)), init)
    return jax.vmap(adopt(kernel).init)(init)


def check_starts(kernel: Kernel, points: Point, given: bool) -> None:
    target = kernel.target
    assert target is not None
    free, log_density, gradient = to_host(points)
    listed = target.space.named
    failed = np.flatnonzero(~np.isfinite(log_density))
    if len(failed):
        chain = failed[0]
        position = target.space.constrain(jnp.asarray(free[chain]))[0]
        cause = f"the log-density is {log_density[chain]} at {describe(position)}"
        if suspects := listed(~np.isfinite(gradient[chain])):
            cause += f", where its gradient in {suspects} is not finite either"
        if given:
            raise ValueError(f"Chain {chain} cannot start: {cause}. Give another start.")
        raise InferenceError(
            f"No start with a finite log-density in {TRIES * len(free):,} tries; for example "
            f"{cause}. Check that each support matches the density (a scale needs mc.positive()) "
            "and that the data are finite and possible under the model, or pass init=."
        )
    needed = target.space.coordinates(lambda name, _: name in kernel.differentiates)
    if broken := listed(needed & ~np.isfinite(gradient).any(0)):
        raise (ValueError if given else InferenceError)(
            f"The gradient of the log-density in {broken} is not finite at any start. Look for "
            "sqrt or a norm at zero, or a jnp.where whose unused branch is NaN or infinite."
        )


def describe(position: PyTree) -> str:
    entries = [
        f"{entry_name(name, leaf.shape, i)} = {value:.4g}"
        for name, leaf in named_leaves(position)
        for i, value in enumerate(np.ravel(leaf)[:3])
    ]
    return list_names(entries, most=10)
