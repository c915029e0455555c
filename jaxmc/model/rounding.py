"""How much float32's rounding disturbs a log-density where the posterior's mass lies.

A cheap measure, in float32 alone, clears ordinary problems. Only doubtful ones are compared with
the same target in float64.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jaxmc import precision
from jaxmc.compilation import array_settings, light_jit, lower_light
from jaxmc.derivatives import detached, is_float
from jaxmc.model.discrete import Discrete
from jaxmc.model.supports import Real, is_support
from jaxmc.model.target import Target
from jaxmc.trees import PyTree, is_traced
from jaxmc.widening import CannotWiden, forget_twin, widened

POINTS = 16
# In log-density. An error whose sd is e over the posterior moves no mean by more than e sds.
HARMFUL = 0.02
# Without float64 to compare with, fine noise is all that shows, and most of that averages out.
SURELY_HARMFUL = 0.1

_DOUBTFUL = 0.002
_LARGE_NUMBER = 2.0**15
_LARGE_HEIGHT = 2.0**17  # From here on, floats lie about `HARMFUL` apart.
_HARMFUL_OFFSET = 0.25
_SEGMENTS, _SEGMENT_POINTS, _SEGMENT_SHARE = 3, 10, 1 / 16
_DATA_POINTS = 6
_EPSILON = float(np.finfo(np.float32).eps)


def may_be_coarse(target: Target) -> bool:
    return target.space.dtype == np.float32 and not vars(target).get("_is_resolved")


def prepare_check(target: Target, positions: PyTree) -> None:
    """Compile `check_rounding` for arguments of these shapes."""
    if may_be_coarse(target):
        lower_light(_inspect, target, positions).compile()


def check_rounding(
    target: Target, positions: PyTree, is_troubled: bool = False
) -> jax.Array | None:
    """Start the call again in float64 if it needs that. Otherwise, any noise there is to report.

    `positions` holds `POINTS` from the posterior along a first axis, or is a `Partial` that gives
    them. `is_troubled` says that something else went wrong, perhaps for this cause.
    """
    if not may_be_coarse(target):
        return None
    fixed = detached(target)
    noise, held, positions = _inspect(fixed, detached(positions))
    if is_traced(noise):
        return jnp.fmax(noise, _noise_of_data(fixed, positions))
    size, largest = float(noise), max(float(held), target.largest_literal)
    is_doubtful = not size < _DOUBTFUL or largest > _LARGE_NUMBER
    if is_doubtful or is_troubled:
        is_harmful = _is_harmful(target, positions) if precision.can_start_again() else None
        if is_harmful:
            precision.start_again()
        forget_twin(target)
        if is_harmful is False:
            size, is_doubtful = 0, False
        else:
            size = max(size, float(_noise_of_data(fixed, positions)))
    if size > SURELY_HARMFUL:
        return jax.device_put(np.float32(size))
    vars(target)["_is_resolved"] = not (is_doubtful or is_troubled)
    return None


@light_jit()
@array_settings()
def _inspect(target: Target, positions: PyTree) -> tuple[jax.Array, jax.Array, PyTree]:
    """The noise, the largest number that the target may involve, and the positions.

    The noise is what a cubic leaves over along a short way from one position toward another, or
    else the change as the coordinates move by their own rounding.
    """
    positions = positions() if isinstance(positions, Partial) else positions
    space, some = target.space, jax.tree.map(lambda x: x[: _SEGMENTS + 1], positions)
    free = jax.vmap(space.unconstrain)(some)
    moves = space.coordinates(lambda _, support: not isinstance(support, Discrete))
    is_transformed = space.coordinates(lambda _, support: not isinstance(support, Real))
    along = np.linspace(-1, 1, _SEGMENT_POINTS)
    shares = (_SEGMENT_SHARE * (along[:, None] + 1) / 2).astype(np.float32)
    signs = np.float32(np.random.default_rng(0).choice([-1, 1], space.size) * moves)
    start, way = free[:-1, None], jnp.diff(free, axis=0)[:, None] * moves
    nudged = start + _EPSILON * (abs(start) + is_transformed) * signs
    points = jnp.concatenate([start + shares * way, nudged], axis=1).reshape(-1, space.size)
    heights = _heights(target, points).reshape(_SEGMENTS, -1)
    changes = heights - heights[:, :1]
    cubic = np.vander(along, 4)
    left_over = np.float32(np.eye(len(along)) - cubic @ np.linalg.pinv(cubic))
    rough = jnp.sqrt(((changes[:, :-1] @ left_over) ** 2).sum(1) / (len(along) - 4))
    noise = jnp.nan_to_num(jnp.fmax(rough, abs(changes[:, -1]) / 4), posinf=0)
    held = [abs(x).max(initial=0) for x in jax.tree.leaves(target) if is_float(x) or x.dtype == int]
    # A plateau may be what is left of a slope beside large terms that cancel.
    is_level = ((changes == 0).all(1) & way.any((1, 2))).any()
    is_large = abs(heights).max() > _LARGE_HEIGHT
    largest = jnp.where(is_level | is_large, jnp.inf, jnp.array([0, *held], float).max())
    return noise.sum() - noise.min() - noise.max(), largest, positions  # The median of three.


def _heights(target: Target, free: jax.Array) -> jax.Array:
    return jax.lax.map(target.unconstrained_log_density, free)


heights: Callable[..., jax.Array] = light_jit()(_heights)


@light_jit()
@array_settings()
def _noise_of_data(target: Target, positions: PyTree) -> jax.Array:
    """How much the log-density's shape changes as the data move by their own rounding.

    They move from one float away to two, so that no test for equality can tell the moves apart.
    """

    def height(job: tuple[jax.Array, PyTree]) -> jax.Array:
        moved = jax.tree.map(lambda x: _moved(x, job[0]), target)
        return moved.log_density(job[1])

    floats = np.repeat([1, 2], _DATA_POINTS).astype(np.int32)
    twice = jax.tree.map(lambda x: jnp.concatenate([x[:_DATA_POINTS]] * 2), positions)
    near, far = jax.lax.map(height, (floats, twice)).reshape(2, -1)
    return jnp.nan_to_num((far - near).std() / 4, posinf=0)


def _moved(x: jax.Array, floats: jax.Array) -> jax.Array:
    """Up or down. Numbers with few digits, such as counts, were not rounded."""
    if x.dtype != np.float32:
        return x
    bits = jax.lax.bitcast_convert_type(x, np.int32)
    moved = jax.lax.bitcast_convert_type(bits + jnp.where(bits & 4, floats, -floats), x.dtype)
    return jnp.where((bits & 0xFF == 0) & (abs(x) < 2**24) | ~jnp.isfinite(x), x, moved)


def _is_harmful(target: Target, positions: PyTree) -> bool | None:
    """None if there is no float64 to compare with."""
    try:
        twin = widened(target)
    except CannotWiden:
        return None
    with jax.enable_x64(True):
        free, exact = map(np.asarray, _between_floats(twin, target.params, positions))
    with np.errstate(all="ignore"):
        errors = (np.asarray(heights(target, free.astype(np.float32))) - exact)[np.isfinite(exact)]
    if len(errors) < 2 or not np.isfinite(errors).all():
        return len(errors) > 1
    return bool(errors.std() > HARMFUL or abs(errors.mean()) > _HARMFUL_OFFSET)


@light_jit()
@array_settings()
def _between_floats(twin: Target, params: PyTree, positions: PyTree) -> tuple[jax.Array, jax.Array]:
    """Coordinates near the positions that float32 cannot hold, and their exact log-densities."""
    rng, parts = np.random.default_rng(0), []

    def shaken(x: jax.Array) -> jax.Array:
        return x.astype(float) * (1 + _EPSILON * rng.uniform(-0.5, 0.5, x.shape))

    olds = jax.tree.leaves(params, is_support)
    jobs = zip(olds, twin.space.supports, jax.tree.leaves(positions), strict=True)
    for old, (_, new), x in jobs:
        if isinstance(old, Discrete):
            parts.append(jax.vmap(old.unconstrain)(x).astype(float))
        else:
            parts.append(shaken(jax.vmap(new.unconstrain)(shaken(x))))
    free = jnp.concatenate(parts, axis=1)
    return free, _heights(twin, free)
