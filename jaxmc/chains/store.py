"""Draws on the host, which grow and become a result without ever being held twice."""

import math
import mmap
from collections.abc import Iterator
from contextlib import suppress

import jax
import numpy as np

from jaxmc.diagnostics.batches import are_many
from jaxmc.memory import return_freed
from jaxmc.trees import PyTree

_ALIGNMENT = 64  # XLA shares a host buffer only if it starts at a multiple of this.
_SPARE = (32, 16, 8, 4, 2, 1)
_PIECE = 2**24  # Bytes.
_WORTH_TIDYING = 2**28
_COPY = 30 * 10**6  # Above 32 MB, malloc would fetch fresh pages for each.


class Store:
    """Positions and statistics, seen as `(*shape, draw, chain)`.

    Few lie in memory draw by draw, chains last, which the checks read fastest. Many, or any
    reserved `as_result`, lie as the user will get them.
    """

    def __init__(self, no_rows: PyTree) -> None:
        self.length, self._arrays = 0, no_rows
        self.bytes_per_draw = sum(
            math.prod(x.shape[:-2]) * x.shape[-1] * x.itemsize for x in jax.tree.leaves(no_rows)
        )
        self._entries = sum(math.prod(x.shape[:-2]) for x in jax.tree.leaves(no_rows[0]))
        self._pages: dict[int, mmap.mmap] = {}

    def emptied(self) -> "Store":
        return Store(jax.tree.map(np.copy, self.rows(0, 0)))

    def rows(self, start: int = 0, stop: int | None = None) -> PyTree:
        stop = self.length if stop is None else stop
        return jax.tree.map(lambda x: x[..., start:stop, :], self._arrays)

    def pieces(self, start: int) -> Iterator[PyTree]:
        """The rows from `start` on, few enough at a time to be copied."""
        count = max(1, _COPY // max(self.bytes_per_draw, 1))
        for first in range(start, self.length, count):
            yield self.rows(first, min(first + count, self.length))

    def append(self, rows: PyTree) -> None:
        """Into room that has been reserved."""
        leaves = jax.tree.leaves(rows)
        stop = self.length + next((x.shape[-2] for x in leaves), 0)
        for output, x in zip(jax.tree.leaves(self.rows(self.length, stop)), leaves, strict=True):
            output[...] = x
        self.length = stop

    def reserve(self, room: int, as_result: bool) -> None:
        if any(x.shape[-2] < room for x in jax.tree.leaves(self._arrays)):
            self._move(slice(self.length), room, as_result)

    def thin(self, by: int) -> None:
        self.length, rows = self.length // by, slice(by - 1, self.length, by)
        self._move(rows, self.length, False)

    def finished(self) -> PyTree:
        """The rows, which from now on may be shared, and so are never released."""
        if self._pages and jax.tree.leaves(self._arrays)[0].shape[-2] > self.length:
            self._move(slice(self.length), self.length, True)
        self._pages = {}
        return self.rows()

    def _move(self, rows: slice, room: int, as_result: bool) -> None:
        leaves, structure = jax.tree.flatten(self._arrays)
        pages, self._pages = self._pages, {}
        for i, old in enumerate(leaves):
            *shape, _, chains = old.shape
            if as_result or are_many(self._entries, room * chains):
                new = self._in_users_order(i, (chains, room, *shape), old.dtype)
            else:  # Spare room at the end saves a copy later, and takes no memory until then.
                spare = next(n for n in _SPARE if not are_many(self._entries, n * room * chains))
                new = np.moveaxis(np.empty((spare * room, *shape, chains), old.dtype), 0, -2)
            step = max(1, _PIECE * chains // max(old.nbytes, 1)) if i in pages else chains
            for start in range(0, chains, step):
                own = slice(start, start + step)
                new[..., : self.length, own] = old[..., rows, own]
                if i in pages:
                    _release(pages[i], min(own.stop, chains) * old.strides[-1])
            leaves[i] = new
        self._arrays = jax.tree.unflatten(structure, leaves)

    def _in_users_order(self, i: int, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        size = math.prod(shape) * dtype.itemsize
        if size > _PIECE:
            if size > _WORTH_TIDYING:
                return_freed()
            buffer = self._pages[i] = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
            _advise(buffer, "MADV_HUGEPAGE", size)
            memory = np.frombuffer(buffer, np.uint8)
        else:
            memory = np.empty(size + _ALIGNMENT, np.uint8)
            memory = memory[-memory.ctypes.data % _ALIGNMENT :][:size]
        return np.moveaxis(memory.view(dtype).reshape(shape), (0, 1), (-1, -2))


def _release(pages: mmap.mmap, size: int) -> None:
    _advise(pages, "MADV_DONTNEED", size - size % mmap.PAGESIZE)


def _advise(pages: mmap.mmap, advice: str, size: int) -> None:
    with suppress(AttributeError, OSError):  # Not every system takes it.
        pages.madvise(getattr(mmap, advice), 0, size)
