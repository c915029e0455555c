"""The stored form of a tree: numbered arrays, and a JSON index that says how they fit together.

Nothing is pickled, and reading imports and runs nothing that a file names.
"""

import dataclasses
import json
import sys
from collections import OrderedDict, namedtuple
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.trees import PyTree, is_typed_key, path_name

FORMAT_VERSION = 1
INDEX = "index"

_SEQUENCES = {"list": list, "tuple": tuple}
_MAPPINGS = {"dict": dict, "OrderedDict": OrderedDict}


def encode(tree: PyTree) -> dict[str, Any]:
    arrays: dict[str, Any] = {}

    def of_array(x: Any) -> list[Any]:
        name = str(len(arrays)) if x.size else None  # Orbax refuses empty arrays.
        if name is not None:
            arrays[name] = x
        return [name, x.shape, x.dtype.name]

    def of_fields(node: Any) -> dict[str, Any]:
        return {name: of_node(value) for name, value in _fields(node).items()}

    def of_node(node: Any) -> list[Any]:
        kind = type(node)
        if is_typed_key(node):
            return ["key", of_node(jax.random.key_data(node)), str(jax.random.key_impl(node))]
        if isinstance(node, np.generic) and isinstance(node, str):
            return ["value", str(node)]
        if isinstance(node, jax.Array | np.ndarray | np.generic):
            return ["jax" if isinstance(node, jax.Array) else "numpy", *of_array(node)]
        if node is None or isinstance(node, bool | int | float | str):
            return ["value", node]
        if isinstance(node, np.dtype):
            return ["dtype", node.name]
        if kind in _SEQUENCES.values():
            return [kind.__name__, list(map(of_node, node))]
        if kind.__module__.startswith("jaxmc."):
            return ["jaxmc", kind.__name__, of_fields(node)]
        if dataclasses.is_dataclass(node) or hasattr(node, "_asdict"):
            return ["user", kind.__module__, kind.__qualname__, of_fields(node)]
        pairs = node.items() if isinstance(node, Mapping) else _children(node)
        name = "OrderedDict" if kind is OrderedDict else "dict"
        return [name, [[of_node(key), of_node(value)] for key, value in pairs]]

    index = json.dumps({"format": "jaxmc", "version": FORMAT_VERSION, "tree": of_node(tree)})
    return {INDEX: np.frombuffer(index.encode(), np.uint8), **arrays}


def decode(
    arrays: Mapping[str, np.ndarray], makers: Mapping[str, Callable[..., Any]], to_jax: bool = True
) -> PyTree:
    """`makers` build jaxmc's own classes, by name, from their fields."""

    def array(name: str | None, shape: list[int], dtype: str) -> np.ndarray:
        found = np.empty(0, np.uint8) if name is None else np.asarray(arrays[name])
        return found.view(jnp.dtype(dtype)).reshape(shape)

    def fields(nodes: dict[str, Any]) -> dict[str, Any]:
        return {name: of_node(node) for name, node in nodes.items()}

    def of_node(node: list[Any]) -> Any:
        match node:
            case ["value", value]:
                return value
            case ["dtype", name]:
                return np.dtype(name)
            case ["key", words, generator]:
                return jax.random.wrap_key_data(of_node(words), impl=generator)
            case ["numpy" | "jax" as kind, *description]:
                x = array(*description)
                # Without 64-bit mode JAX would round float64, so that stays in NumPy.
                is_exact = jax.dtypes.canonicalize_dtype(x.dtype) == x.dtype
                return jax.device_put(x) if kind == "jax" and to_jax and is_exact else x
            case [kind, items] if kind in _SEQUENCES:
                return _SEQUENCES[kind](map(of_node, items))
            case [kind, pairs] if kind in _MAPPINGS:
                return _MAPPINGS[kind]((of_node(key), of_node(value)) for key, value in pairs)
            case ["jaxmc", name, nodes]:
                return makers[name](**fields(nodes))
            case ["user", module, name, nodes]:
                return _users_object(module, name, fields(nodes))
        raise ValueError(f"Unknown entry {node[0]!r}.")

    index = json.loads(bytes(arrays[INDEX]))
    if index["version"] > FORMAT_VERSION:
        raise ValueError(
            f"It has format version {index['version']}, and this jaxmc reads up to "
            f"{FORMAT_VERSION}. Upgrade jaxmc."
        )
    return of_node(index["tree"])


def _fields(node: Any) -> dict[str, Any]:
    if hasattr(type(node), "stored_fields"):
        return node.stored_fields()
    if hasattr(node, "_asdict"):
        return node._asdict()
    return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}


def _children(node: Any) -> list[tuple[str, Any]]:
    """Of any other pytree, which comes back as a dict."""
    if jax.tree_util.all_leaves([node]):
        raise TypeError(f"A {type(node).__name__} cannot be stored: hold arrays, numbers or text.")
    pairs = jax.tree.leaves_with_path(node, lambda child: child is not node)
    return [(path_name(path), child) for path, child in pairs]


def _users_object(module: str, name: str, fields: dict[str, Any]) -> Any:
    """In its own class if the program has defined that, and otherwise as a named tuple."""
    kind: Any = sys.modules.get(module)
    for part in name.split("."):
        kind = getattr(kind, "__dict__", {}).get(part)
    if isinstance(kind, type) and getattr(kind, "_fields", None) == tuple(fields):
        return tuple.__new__(kind, fields.values())
    if dataclasses.is_dataclass(kind) and [f.name for f in dataclasses.fields(kind)] == [*fields]:
        made = object.__new__(kind)  # type: ignore[arg-type]
        for field, value in fields.items():
            object.__setattr__(made, field, value)
        return made
    return _stand_in(name.rpartition(".")[2], tuple(fields))(*fields.values())


@cache
def _stand_in(name: str, fields: tuple[str, ...]) -> Any:
    return namedtuple(name, fields, rename=True)
