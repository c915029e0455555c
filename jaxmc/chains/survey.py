"""The height and width of the target around each chain, for kernels that do not measure them."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxmc.chains.runner import block_size
from jaxmc.compilation import on_cpu
from jaxmc.devices import spread
from jaxmc.kernels.base import Kernel
from jaxmc.model.batch import points_first
from jaxmc.model.discrete import Discrete
from jaxmc.model.target import Target
from jaxmc.randomness import fast_key
from jaxmc.trees import PyTree

_FIRST_LOG_WIDTH = -2.0
_WIDEST_LOG_WIDTH = 25.0


class Survey(NamedTuple):
    log_density: jax.Array
    log_widths: jax.Array  # `(coordinate, chain)`; NaN if the target has no gradient.


def is_needed(kernel: Kernel) -> bool:
    return kernel.target is not None and not kernel.sees_volume


def first_survey(free: jax.Array) -> Survey:
    return Survey(jnp.zeros_like(free[0]), jnp.full_like(free, _FIRST_LOG_WIDTH))


@partial(jax.jit, static_argnames="mesh")
def survey(
    kernel: Kernel, position: PyTree, keys: jax.Array, last: Survey, mesh: Mesh | None
) -> Survey:
    return spread(_survey, mesh)(kernel.target, (position, keys, last.log_widths))


def _survey(target: Target, chains: tuple[PyTree, jax.Array, jax.Array]) -> Survey:
    """Step one width either way in every coordinate, and correct it by the change in gradient."""
    continuous = target.space.coordinates(lambda _, support: not isinstance(support, Discrete))
    has_gradient = target.has_gradient()

    def around(chain: tuple[PyTree, jax.Array, jax.Array]) -> Survey:
        position, key, log_widths = chain
        free = target.space.unconstrain(position)
        if not has_gradient:
            height = target.sparingly(Target.unconstrained_log_density, free)
            return Survey(height, jnp.full_like(free, jnp.nan))
        signs = jax.random.rademacher(
            jax.random.fold_in(fast_key(key), 0x5EED), free.shape, free.dtype
        )
        step = signs * jnp.exp(log_widths) * continuous
        points = jax.vmap(target.evaluate)(jnp.stack([free, free + step]))
        curvature = abs((points.gradient[1] - points.gradient[0]) * step)
        # A third of the log, where a half would be exact, averages the noise over rounds.
        change = jnp.clip(-jnp.log(jnp.nan_to_num(curvature, nan=np.inf)) / 3, -3, 3)
        log_widths = jnp.clip(log_widths + change, -_WIDEST_LOG_WIDTH, _WIDEST_LOG_WIDTH)
        return Survey(points.log_density[0], jnp.where(continuous, log_widths, 0))

    count, size = chains[1].shape[-1], block_size(target.largest_array)
    # One size of block, so that the target is compiled once.
    size = size if on_cpu() and count % size == 0 else count
    found = jax.lax.map(around, points_first(chains), batch_size=size)
    return Survey(found.log_density, found.log_widths.T)
