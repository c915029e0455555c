"""A pytree of supports, seen as one flat vector of unconstrained numbers."""

import itertools
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxmc.model.data import is_list_of_numbers
from jaxmc.model.supports import Support, is_support
from jaxmc.trees import PyTree, entry_name, is_traced, list_names, named_leaves, pytree, static
from jaxmc.widening import widened


@pytree
class Space:
    params: PyTree
    dtype: np.dtype = static()

    @cached_property
    def supports(self) -> list[tuple[str, Support]]:
        return named_leaves(self.params, is_support)

    @cached_property
    def size(self) -> int:
        return sum(support.size for _, support in self.supports)

    @property
    def shapes(self) -> PyTree:
        """The shape and dtype of each leaf of a position."""
        return self._tree(
            [jax.ShapeDtypeStruct(s.shape, s.dtype(self.dtype)) for _, s in self.supports]
        )

    def widened(self) -> "Space":
        return Space(widened(self.params), np.dtype(np.float64))

    def constrain(self, free: jax.Array) -> tuple[PyTree, ArrayLike]:
        """The position at `free`, and the log Jacobian determinant there."""
        supports = [support for _, support in self.supports]
        parts = jnp.split(free, list(itertools.accumulate(s.size for s in supports[:-1])))
        pairs = [support.constrain(part) for support, part in zip(supports, parts, strict=True)]
        return self._tree([value for value, _ in pairs]), sum(term for _, term in pairs)

    def unconstrain(self, position: PyTree) -> jax.Array:
        values = jax.tree.leaves(position)
        return jnp.concatenate(
            [s.unconstrain(value) for (_, s), value in zip(self.supports, values, strict=True)]
        )

    def contains(self, position: PyTree) -> jax.Array:
        pairs = zip(self.supports, jax.tree.leaves(position), strict=True)
        return jnp.stack([s.contains(x) & jnp.isfinite(x).all() for (_, s), x in pairs]).all()

    def coordinates(self, chosen: Callable[[str, Support], bool]) -> np.ndarray:
        """Which unconstrained coordinates belong to the `chosen(name, support)` parameters."""
        return np.concatenate([np.full(s.size, chosen(name, s)) for name, s in self.supports])

    def entries(self, chosen: Callable[[Support], Any]) -> np.ndarray:
        """Which scalar entries of a position are `chosen`, by one truth value or by a mask."""
        return np.concatenate([np.full(s.shape, chosen(s)).ravel() for _, s in self.supports])

    def coordinate_names(self) -> list[str]:
        """For each unconstrained coordinate its entry, or its parameter if entries are coupled."""
        return [
            entry_name(name, support.shape, i) if support.size == np.prod(support.shape) else name
            for name, support in self.supports
            for i in range(support.size)
        ]

    def named(self, coordinates: np.ndarray) -> str:
        """The names of the coordinates in a mask, for a message."""
        return list_names(list(dict.fromkeys(np.array(self.coordinate_names())[coordinates])))

    def as_position(self, position: PyTree, num_chains: int | None = None) -> PyTree:
        """Cast a user's position and check its shapes. With `num_chains`, give it a chain axis."""
        return self._tree([self._cast(*item, num_chains) for item in self._pair(position)])

    def as_start(self, position: PyTree, num_chains: int | None = None) -> PyTree:
        """`as_position`, for one that must also be inside the supports."""
        result = self.as_position(position, num_chains)
        for name, support, value in self._pair(position):
            if is_traced((value, support)):
                continue
            finite = np.isfinite(value).all()
            if not (finite and support.contains(value)):
                with np.printoptions(threshold=12):
                    raise ValueError(
                        f"The start of {name} is outside its support: it must be "
                        f"{support.describe() if finite else 'finite'}, got {value}."
                    )
        return result

    def count_chains(self, position: PyTree) -> int | None:
        """The length of the leading chain axis, if some leaf has one."""
        shapes = [(value.shape, support.shape) for _, support, value in self._pair(position)]
        return next((given[0] for given, own in shapes if given and given[1:] == own), None)

    def _pair(self, position: PyTree) -> Iterator[tuple[str, Support, Any]]:
        try:
            values = self._structure.flatten_up_to(position)
        except (ValueError, TypeError):
            given = [name for name, _ in named_leaves(position, is_list_of_numbers)]
            wanted = [name for name, _ in self.supports]
            raise ValueError(
                f"A position needs the structure of params, with {wanted}; "
                f"got a {type(position).__name__} with {given}."
            ) from None
        for (name, support), value in zip(self.supports, values, strict=True):
            try:
                array = (jnp if is_traced(value) else np).asarray(value)
                # Until it has been checked, 2.5 must not become the integer 2.
                exact = support.dtype(self.dtype).kind == array.dtype.kind == "i"
                array = array if exact else array.astype(self.dtype)
            except (ValueError, TypeError):
                raise TypeError(f"The start of {name} must be numbers, got {value!r}.") from None
            yield name, support, array

    def _cast(self, name: str, support: Support, value: Any, num_chains: int | None) -> Any:
        return _with_shape(name, support, value, num_chains).astype(support.dtype(self.dtype))

    def _tree(self, leaves: list[Any]) -> PyTree:
        return self._structure.unflatten(leaves)

    @property
    def _structure(self) -> Any:
        return jax.tree.structure(self.params, is_support)


def space_of(params: PyTree) -> Space:
    # Mapping copies the containers, so that later edits of `params` leave the target alone.
    space = Space(jax.tree.map(lambda s: s, params, is_leaf=is_support), jnp.result_type(float))
    for name, support in space.supports:
        if not is_support(support):
            hint = " Call it, as in mc.real()." if callable(support) else ""
            raise TypeError(
                f"params must hold supports such as mc.real() or mc.positive(3), "
                f"but {name} is {support!r}.{hint}"
            )
    if space.size == 0:
        raise ValueError("params holds nothing that can vary: declare at least one parameter.")
    return space


def _with_shape(name: str, support: Support, value: Any, num_chains: int | None) -> Any:
    full = support.shape if num_chains is None else (num_chains, *support.shape)
    if value.shape not in (support.shape, full):
        per_chain = "" if num_chains is None else f", or {full} for one start per chain"
        raise ValueError(
            f"The start of {name} has shape {value.shape}, not {support.shape}{per_chain}."
        )
    return value.__array_namespace__().broadcast_to(value, full)
