"""The derivative by HMC's step size, from chains that take slightly longer or shorter steps.

A trajectory cannot be held, since after half an orbit its noise has no say in where it ends. Nor
can it be followed where it is unstable, or over a kink. A difference between chains needs neither.
"""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from jaxmc.derivatives import detached, is_moving, tangent_only
from jaxmc.kernels.base import Kernel
from jaxmc.kernels.hmc import HMC
from jaxmc.randomness import fast_key
from jaxmc.trees import Key


def spread_for(num_draws: int) -> float:
    """The relative change of step, shrinking as balances a difference's bias against its noise."""
    return 0.08 * num_draws ** (-1 / 6)


def has_trajectories(kernel: Kernel) -> bool:
    return any(map(_is_trajectory, jax.tree.leaves(kernel, _is_trajectory)))


def straddled(key: Key, kernel: Kernel, num_chains: int, spread: float) -> tuple[Kernel, jax.Array]:
    """The kernel with each moving step size fixed and different by chain, and the chains' scores.

    As weights those give the central difference of any statistic.
    """
    scores: list[jax.Array] = []

    def of_part(part: Any) -> Any:
        if not _is_trajectory(part):
            return part
        own_key = jax.random.fold_in(fast_key(key), len(scores))
        sides = jax.random.permutation(own_key, num_chains) % 2 * 2.0 - 1
        offsets = spread * (sides - sides.mean())
        scores.append(offsets / (offsets**2).mean() * tangent_only(jnp.log(part.step_size)))
        step_size = (detached(part.step_size) * jnp.exp(offsets)).astype(part.step_size.dtype)
        return replace(part, tuning=part.tuning._replace(step_size=step_size))

    return jax.tree.map(of_part, kernel, is_leaf=_is_trajectory), jnp.stack(scores).sum(0)


def _is_trajectory(part: Any) -> bool:
    return isinstance(part, HMC) and (part.given.num_steps or 0) > 1 and is_moving(part.step_size)
