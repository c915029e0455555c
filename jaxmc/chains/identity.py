"""What makes two calls of `sample` the same run, in a form that another process can compare."""

import hashlib
import re
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxmc.devices import of_all_hosts, to_host
from jaxmc.kernels.base import Kernel
from jaxmc.model.program import Program
from jaxmc.model.rounding import heights
from jaxmc.model.target import Point, Target
from jaxmc.trees import Key, PyTree, is_typed_key

_PROBED_CHAINS = 16
_ADDRESS = re.compile(r"0x[0-9a-f]+")


def identity_of(
    key: Key, kernel: Kernel, starts: PyTree, keep: PyTree, points: Point | None, **settings: Any
) -> dict[str, Any]:
    """`points` are where the chains start, if there is a target."""
    targets = [node for node in _nodes(kernel) if isinstance(node, Target)]
    programs = [node for node in _nodes((kernel, keep)) if isinstance(node, Program)]
    parts = {
        "the key": [jax.random.key_data(key) if is_typed_key(key) else key],
        "the parameters": _description([target.params for target in targets]),
        "the data": _description([target.data for target in targets]),
        "the kernel": _description(kernel),
        "init": _description(starts),
        "keep": _description(keep and (keep.derives, jax.tree.map(_shape_text, keep.shapes))),
    }
    code = [item for own in programs for item in (*own.operations.lasting_form(), *own.constants)]
    return {
        "settings": settings | {name: _digest(items) for name, items in parts.items()},
        "functions": _digest(code),
        "jax": jax.__version__,
        "probes": points and [np.array(x[:_PROBED_CHAINS]) for x in to_host(points[:2])],
    }


def differences(old: dict[str, Any], new: dict[str, Any], target: Target | None) -> list[str]:
    found = [
        name + ("" if isinstance(value, str) else f" ({value} there)")
        for name, value in old["settings"].items()
        if new["settings"].get(name) != value
    ]
    if found:
        return found
    is_same = old["functions"] == new["functions"]
    if target is not None:
        # Another JAX may trace the same functions differently, and no trace shows a callback.
        free, stored = old["probes"]
        is_same |= old["jax"] != new["jax"]
        is_same &= np.allclose(heights(target, free), stored, rtol=1e-4, atol=1e-5)
    if is_same:
        return []
    return ["the model's or the kernel's functions, or values that they close over"]


def require_same_on_all_hosts(identity: dict[str, Any], request: Any, mesh: Mesh | None) -> None:
    digest = _digest([str((identity["settings"], identity["functions"], request))])
    if np.ptp(of_all_hosts(int(digest[:7], 16), mesh)):
        raise ValueError(
            "The hosts of a mesh must all make the same call, with one key, model and data: "
            "jaxmc divides the chains among them."
        )


def _shape_text(x: Any) -> str:
    return f"{x.dtype}{x.shape}"


def _description(tree: PyTree) -> list[Any]:
    """Its structure and its leaves, with neither targets nor programs."""
    items = []
    for node in _nodes(tree, stop=(Target, Program)):
        if (data := _opened(node)[1].node_data()) is None:
            items.append(node)
        elif not isinstance(node, Target | Program):
            static = data[1] if isinstance(data[1], tuple | list) else [data[1]]
            ordered = [sorted(x) if isinstance(x, frozenset) else x for x in static]
            items.append(f"{data[0].__name__}{ordered}")
    return items


def _nodes(tree: PyTree, stop: tuple[type, ...] = ()) -> Iterator[Any]:
    yield tree
    children, structure = _opened(tree)
    if structure.node_data() is not None and not isinstance(tree, stop):
        for child in children:
            yield from _nodes(child, stop)


def _opened(node: PyTree) -> tuple[list[Any], Any]:
    return jax.tree.flatten(node, lambda child: child is not node)


def _digest(items: list[Any]) -> str:
    digest = hashlib.sha256()
    for item in items:
        if not isinstance(item, str | bytes):
            item = to_host(jax.random.key_data(item) if is_typed_key(item) else item)
            digest.update(_shape_text(item).encode())
            item = item.tobytes()
        digest.update(_ADDRESS.sub("", item).encode() if isinstance(item, str) else item)
    return digest.hexdigest()
