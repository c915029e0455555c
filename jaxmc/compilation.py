"""Where and how programs get compiled."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial, reduce, wraps
from pathlib import Path
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from jaxmc.parallel import start
from jaxmc.trees import PyTree, is_traced
from jaxmc.widening import in_64_bit_mode

Function = TypeVar("Function", bound=Callable[..., Any])

_SMALL_INPUT = 2**19
_TOP_ROWS = 16
_MOST_MAPPED = 0.75
_QUICKLY: dict[str, Any] = {"xla_backend_optimization_level": 0}
if jax.__version_info__ < (0, 11):  # Its older code generator, since removed, takes half the time.
    _QUICKLY["xla_cpu_use_fusion_emitters"] = False


def on_cpu() -> bool:
    chosen = jax.config.jax_default_device
    return bool(getattr(chosen, "platform", chosen or jax.default_backend()) == "cpu")


def is_staged(arguments: PyTree) -> bool:
    """Whether work on `arguments` is being traced, so that the host cannot look at its results."""
    # Inside `jit` even an operation on a constant gives a tracer.
    return is_traced(arguments) or is_traced(jax.device_put(0))


def make_room() -> None:
    """Drop JAX's compiled programs if they are close to Linux's limit on memory mappings.

    On a CPU each model takes about a thousand, for good, and at the limit XLA crashes the process.
    """
    with suppress(OSError):  # Other systems have neither these files nor the limit.
        used = Path("/proc/self/maps").read_bytes().count(b"\n")
        if used > _MOST_MAPPED * int(Path("/proc/sys/vm/max_map_count").read_bytes()):
            jax.clear_caches()


@contextmanager
def usual_promotion() -> Iterator[None]:
    """Of ranks and of types, whatever the user's code has chosen."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


@contextmanager
def array_settings() -> Iterator[None]:
    """`usual_promotion`, and products at full precision."""
    with usual_promotion(), jax.default_matmul_precision("highest"):
        yield


def stored(x: jax.Array) -> jax.Array:
    """`x`, computed once: XLA repeats fused work for each use, unless it ends in a division."""
    return x / jnp.minimum(abs(x) + 1, 1)


def apart(function: Callable[..., PyTree], *arguments: jax.Array) -> PyTree:
    """`function(*arguments)`, with the arguments and the results each computed once.

    On a CPU, XLA would repeat them inside every fusion that uses them, unless they are behind a
    branch that it cannot see is always taken.
    """
    if not on_cpu():
        return function(*arguments)

    def never(*arguments: jax.Array) -> PyTree:
        return jax.tree.map(jnp.zeros_like, jax.eval_shape(function, *arguments))

    always = arguments[0].ravel()[0].astype(jnp.uint32) | 1 > 0
    return jax.lax.cond(always, function, never, *arguments)


def through_numpy(
    function: Callable[..., np.ndarray], like: jax.ShapeDtypeStruct, *arrays: jax.Array
) -> jax.Array:
    """`function(*arrays)` from inside a program on a CPU; `vmap` puts its axes in front of each.

    `jax.pure_callback` would copy the arrays, which can take longer than the work.
    """

    def callback(context: Any, out: Any, *buffers: Any) -> None:
        np.asarray(out)[...] = function(*map(np.asarray, buffers))

    return buffer_callback(callback, like, vmap_method="broadcast_all")(*arrays)


def top_k(x: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """The largest entries of a vector in float32, from the largest down, and their indices."""
    x, columns = x.astype(jnp.float32), len(x) // _TOP_ROWS
    if columns > 4 * count:
        # They can only be in the columns with the largest maxima, or in what is left over.
        maxima = reduce(jnp.maximum, jnp.split(x[: _TOP_ROWS * columns], _TOP_ROWS))
        among = top_k(maxima, count)[1] + columns * jnp.arange(_TOP_ROWS)[:, None]
        among = jnp.append(among, jnp.arange(_TOP_ROWS * columns, len(x)))
        values, which = top_k(x[among], count)
        return values, among[which]
    # On a CPU, XLA sorts everything for other types, or if it can simplify a use of the result.
    # One barrier for both results would crash JAX 0.10 on several devices.
    values, indices = map(jax.lax.optimization_barrier, jax.lax.top_k(x, count))
    return values, indices


def loop_options() -> dict[str, Any]:
    """For the compiler, where nearly all the time goes. By default XLA leaves AVX-512 half used."""
    return {"xla_cpu_prefer_vector_width": 512} if on_cpu() else {}


def light_jit(*static_argnames: str) -> Callable[[Function], Function]:
    """`jit` for a program that runs only a few times.

    On a CPU, optimizing its machine code would take a second and, unless the inputs are large,
    save milliseconds.
    """

    def decorate(function: Function) -> Function:
        optimized = jax.jit(function, static_argnames=static_argnames)
        quick = jax.jit(function, static_argnames=static_argnames, compiler_options=_QUICKLY)

        def for_arguments(*arguments: Any) -> Any:
            leaves = jax.tree.leaves(arguments)
            small = on_cpu() and not is_staged(leaves) and sum(map(np.size, leaves)) < _SMALL_INPUT
            return quick if small else optimized

        @wraps(function)
        def call(*arguments: Any, **named: Any) -> Any:
            return for_arguments(*arguments)(*arguments, **named)

        vars(call)["for_arguments"] = for_arguments
        return cast(Function, call)

    return decorate


def lower_light(function: Any, *arguments: Any, **static: Any) -> jax.stages.Lowered:
    """The program that a `light_jit` would run."""
    return function.for_arguments(*arguments).lower(*arguments, **static)


def compile_aside(lowered: jax.stages.Lowered, options: Any = None) -> Future[jax.stages.Compiled]:
    """On another thread, so that the caller can trace its next program meanwhile."""
    return start(jax.enable_x64(in_64_bit_mode())(partial(lowered.compile, options)))
