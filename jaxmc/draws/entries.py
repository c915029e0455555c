"""The scalar entries of one run's draws, and their names in messages."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from jaxmc.diagnostics.columns import as_columns
from jaxmc.trees import PyTree, entry_name, list_names, named_leaves

_COARSEST_POSITION = 0.1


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
            for (name, shape), columns in zip(self.shapes, self.columns, strict=True)
            for i in range(len(columns))
        ]

    def named(self, failed: np.ndarray, severity: np.ndarray | None = None) -> str:
        """The entries that failed, the worst first."""
        which = np.flatnonzero(failed & self.varies)
        if severity is not None:
            which = which[np.argsort(-severity[which], kind="stable")]
        return list_names([self.names[i] for i in which])

    def rounded(self, resolution: np.ndarray) -> Iterator[str]:
        if names := self.named(resolution > _COARSEST_POSITION, resolution):
            yield (
                f"The spread of {names} is too small beside its size for the floats that hold it. "
                'Centre it, or call jax.config.update("jax_enable_x64", True) first.'
            )
