"""The scalar entries of one run's draws, and their names in messages."""

import math
from collections.abc import Callable, Iterator
from functools import cached_property

import jax
import numpy as np

from jaxmc.diagnostics import columns
from jaxmc.diagnostics.columns import Array, as_columns, map_columns
from jaxmc.model.rounding import SURELY_HARMFUL
from jaxmc.precision import ADVICE
from jaxmc.trees import PyTree, entry_name, list_names, named_leaves
from jaxmc.widening import in_64_bit_mode

COARSEST_POSITION = 0.1
_COARSEST_LOG_DENSITY = 0.2


class Entries:
    """From NumPy leaves with `(chain, draw)` axes. `fixed` entries are meant to be constant."""

    def __init__(self, values: PyTree, fixed: tuple[int, ...] = ()) -> None:
        leaves = named_leaves(values)
        self.shapes = [(name, leaf.shape[2:]) for name, leaf in leaves]
        self.columns = [as_columns(leaf) for _, leaf in leaves]
        self.varies = np.ones(sum(map(len, self.columns)), bool)
        self.varies[list(fixed)] = False

    @cached_property
    def names(self) -> list[str]:
        return [
            entry_name(name, shape, i)
            for name, shape in self.shapes
            for i in range(math.prod(shape))
        ]

    def named(self, failed: np.ndarray, severity: np.ndarray | None = None) -> str:
        """The entries that failed, the worst first."""
        which = np.flatnonzero(failed & self.varies)
        if severity is not None:
            which = which[np.argsort(-severity[which], kind="stable")]
        return list_names([self.names[i] for i in which])

    def resolution(self, sd: np.ndarray | None = None) -> np.ndarray:
        """The gap between neighbouring floats, in each entry's `sd`; by default its draws' sd."""
        sd = map_columns(columns.sd, *self.columns) if sd is None else sd
        with np.errstate(all="ignore"):
            gaps = np.concatenate([columns.resolution(x, np.ones(())) for x in self.columns])
            whole = np.concatenate([np.full(len(x), x.dtype.kind != "f") for x in self.columns])
            return np.where((sd > 0) & ~whole, gaps / sd, 0)

    def rounded(self, resolution: np.ndarray) -> Iterator[str]:
        yield from rounded_position(self.named(resolution > COARSEST_POSITION, resolution))


def rounded_position(names: str) -> Iterator[str]:
    if names:
        yield (
            f"The spread of {names} is too small beside its size for the floats that hold it. "
            f"Centre it{_or_64_bits()}"
        )


def rounded_density(typical: Array) -> Iterator[str]:
    """`typical` is a log-density, in NumPy, where the posterior's mass lies."""
    size = abs(typical)
    if np.isfinite(size) and np.spacing(size) > _COARSEST_LOG_DENSITY:
        yield (
            f"The log-density is about {size:.1e} in size, where {size.dtype} rounds it to "
            f"steps of {np.spacing(size):.2g} and biases every parameter. Drop its "
            f"constants{_or_64_bits()}"
        )


def _or_64_bits() -> str:
    return "." if in_64_bit_mode() else f", or {ADVICE}"


def with_noise(problems: list[str], noise: Array) -> list[str]:
    """With a sentence on the log-density's noise, if that is harmful and none says so yet."""
    if noise is None or not noise > SURELY_HARMFUL or any(ADVICE in own for own in problems):
        return problems
    return [
        *problems,
        f"Rounding to float32 disturbs the log-density by about {noise:.2g}, which biases every "
        f"parameter. Centre the data, avoid large terms that cancel, or {ADVICE}",
    ]


def entry_names(values: PyTree) -> dict[str, list[str]]:
    """For each leaf of one run's draws, the names of its scalar entries."""
    return {
        name: [entry_name(name, leaf.shape[2:], i) for i in range(math.prod(leaf.shape[2:]))]
        for name, leaf in named_leaves(values)
    }


def picker(values: PyTree, name: str, batch_axes: int = 0) -> Callable[[PyTree], Array]:
    """The function that takes `beta` or `beta[0]` from a position, or from draws."""
    leaves = named_leaves(values)
    for which, (own, leaf) in enumerate(leaves):
        if own == str(name):
            return lambda tree: jax.tree.leaves(tree)[which]
        shape = leaf.shape[batch_axes + 2 :]
        for i in range(math.prod(shape) if str(name).startswith(f"{own}[") else 0):
            if entry_name(own, shape, i) == str(name):
                index = np.unravel_index(i, shape)
                return lambda tree: jax.tree.leaves(tree)[which][..., *index]
    raise ValueError(f"Nothing is called {name!r}; there are {[own for own, _ in leaves]}.")
