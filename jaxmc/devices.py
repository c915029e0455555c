"""Share an axis of independent work among devices, on one host or many.

A mesh of `None` stands for the default device alone, where nothing needs placing.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxmc.compilation import is_staged
from jaxmc.trees import PyTree, is_traced, is_typed_key

_left_users_mesh = ContextVar("left_users_mesh", default=False)


def mesh_of(mesh: Any, arguments: PyTree = ()) -> Mesh | None:
    """The user's mesh with automatic axes. By default all local devices, unless the caller has
    chosen one, or is tracing `arguments` for a program that may be anywhere."""
    if mesh is None:
        chosen = jax.config.jax_default_device is not None
        if jax.local_device_count() == 1 or chosen or is_staged(arguments):
            return None
        mesh = Mesh(jax.local_devices(), "chains")
    if not isinstance(mesh, Mesh) or mesh.empty:
        raise TypeError(f"mesh must be a jax.sharding.Mesh, as from jax.make_mesh; got {mesh!r}.")
    if mesh.size == jax.device_count() == 1 and mesh.local_devices == jax.devices():
        return None
    return Mesh(mesh.devices, mesh.axis_names, axis_types=(AxisType.Auto,) * mesh.devices.ndim)


def device_count(mesh: Mesh | None) -> int:
    return 1 if mesh is None else mesh.size


def spans_hosts(mesh: Mesh | None) -> bool:
    return mesh is not None and mesh.is_multi_process


@contextmanager
def outside_users_mesh(arguments: PyTree = ()) -> Iterator[None]:
    """Under `jax.set_mesh`, arrays and traced operations would be tied to that mesh for good."""
    if jax.sharding.get_abstract_mesh().empty or is_staged(arguments):
        yield
    else:
        token = _left_users_mesh.set(True)
        try:
            with jax.set_mesh(None):
                yield
        finally:
            _left_users_mesh.reset(token)


def caller_has_mesh() -> bool:
    """Then results left on jaxmc's own would not combine with the caller's arrays."""
    return _left_users_mesh.get()


def spread(
    function: Callable[[PyTree, PyTree], PyTree], mesh: Mesh | None, axis: int = -1
) -> Callable[[PyTree, PyTree], PyTree]:
    """`function(shared, own)`, where each device takes its share of `own` and of the result along
    `axis`. The devices do not communicate, if their number divides that axis."""
    if mesh is None:
        return function

    def moved(tree: PyTree, source: int, destination: int) -> PyTree:
        return jax.tree.map(lambda x: jnp.moveaxis(x, source, destination), tree)

    def on_device(shared: PyTree, own: PyTree) -> PyTree:
        return moved(function(shared, moved(own, 0, axis)), axis, 0)

    def on_all(shared: PyTree, own: PyTree) -> PyTree:
        rows, count = PartitionSpec(mesh.axis_names), jax.tree.leaves(own)[0].shape[axis]
        mapped = jax.shard_map(
            on_device, mesh=mesh, in_specs=(PartitionSpec(), rows), out_specs=rows, check_vma=False
        )
        result = mapped(shared, moved(padded(own, mesh.size, axis), axis, 0))
        return moved(jax.tree.map(lambda x: x[:count], result), 0, axis)

    return on_all


def vmap_on(function: Callable[[PyTree], PyTree], rows: PyTree, mesh: Mesh | None) -> PyTree:
    """With a mesh, `function` must be a pytree, such as a `jax.tree_util.Partial`."""
    return spread(lambda function, rows: jax.vmap(function)(rows), mesh, 0)(function, rows)


def padded(tree: PyTree, multiple: int, axis: int = -1) -> PyTree:
    """Lengthened along `axis` to a `multiple`, with copies of its first entry."""

    def pad(x: jax.Array) -> jax.Array:
        extra = -x.shape[axis] % multiple
        first = jax.lax.slice_in_dim(x, 0, 1, axis=axis % x.ndim)
        return jnp.concatenate([x, jnp.repeat(first, extra, axis)], axis) if extra else x

    return jax.tree.map(pad, tree)


def every_nth(tree: PyTree, n: int) -> PyTree:
    """Along the last axis. For a strided slice, XLA would gather all of it on every device."""
    return tree if n == 1 else jax.tree.map(lambda x: x[..., np.arange(0, x.shape[-1], n)], tree)


def place(tree: PyTree, mesh: Mesh | None, axis: int | None = None) -> PyTree:
    """Divided along `axis` if that comes out even, and otherwise whole on every device."""
    if mesh is None:
        return tree
    staged = is_staged(tree)

    def put(x: Any) -> jax.Array:
        spec: list[Any] = [None] * np.ndim(x)
        if axis is not None and x.shape[axis] % mesh.size == 0:
            spec[axis] = mesh.axis_names
        sharding = NamedSharding(mesh, PartitionSpec(*spec))
        if staged:
            return jax.lax.with_sharding_constraint(x, sharding)
        if sharding.is_fully_addressable or not is_local(x):
            return jax.device_put(x, sharding)
        # `device_put` would send the whole array between the hosts, to compare it.
        x = x if is_typed_key(x) else np.asarray(x)
        return jax.make_array_from_callback(x.shape, sharding, x.__getitem__)

    return jax.tree.map(put, tree)


def is_local(tree: PyTree) -> bool:
    """Whether this host holds all of it."""
    return all(getattr(x, "is_fully_addressable", True) for x in jax.tree.leaves(tree))


def to_host(tree: PyTree) -> PyTree:
    """As NumPy arrays. Every host that holds a part must call this too."""

    def fetch(x: Any) -> Any:
        if is_typed_key(x):
            words = fetch(jax.random.key_data(x))
            return jax.random.wrap_key_data(words, impl=jax.random.key_impl(x))
        if not (is_local(x) or x.is_fully_replicated):
            x = _whole(x, x.sharding.mesh)
        return np.asarray(x)

    return jax.tree.map(fetch, tree)


def to_default_device(tree: PyTree, mesh: Mesh | None) -> PyTree:
    """Off the mesh, so that any program may use it."""
    if mesh is None:
        return tree
    return place(tree, mesh) if is_traced(tree) else jax.device_put(to_host(tree))


def local_parts(x: jax.Array, count: int) -> Iterator[tuple[slice, np.ndarray]]:
    """This host's parts of the first `count` entries along the last axis, and where they lie."""
    for shard in x.addressable_shards:
        start, stop, _ = shard.index[-1].indices(count)
        yield slice(start, stop), np.asarray(shard.data)[..., : stop - start]


def exchange(x: np.ndarray, mesh: Mesh | None) -> None:
    """Fill in the parts along the last axis that belong to other hosts' devices."""
    if mesh is not None and spans_hosts(mesh) and x.size:
        room = [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % mesh.size)]
        x[...] = to_host(place(np.pad(x, room), mesh, -1))[..., : x.shape[-1]]


def of_all_hosts(numbers: Any, mesh: Mesh | None) -> np.ndarray:
    """Each device's host's 32-bit `numbers`, along a new last axis."""
    each = np.repeat(np.asarray(numbers)[..., None], device_count(mesh), -1)
    exchange(each, mesh)
    return each


@partial(jax.jit, static_argnums=1)
def _whole(x: jax.Array, mesh: Mesh) -> jax.Array:
    return place(x, mesh)
