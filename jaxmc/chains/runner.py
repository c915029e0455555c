"""Run chains from the host, in chunks: on all devices of a mesh, or on every core of a CPU."""

from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxmc.chains.stepping import Chains, Record, advance
from jaxmc.compilation import compile_aside, loop_options, on_cpu
from jaxmc.concurrency import most_copies
from jaxmc.devices import device_count, local_parts, padded, place, spread
from jaxmc.kernels.base import Kernel, visible
from jaxmc.model.batch import in_blocks
from jaxmc.model.sparing import LARGE_ARRAY
from jaxmc.parallel import core_count, thread_map
from jaxmc.trees import PyTree, is_typed_key
from jaxmc.widening import in_64_bit_mode

# Chains per block, times the root of the largest array's size; found by timing.
_BLOCK_BALANCE = 1400
_BLOCK_RANGE = (64, 512)
_BLOCK_OF_LARGE = 32
_CPU_CHAINS = (64, 256)
_ACCELERATOR_CHAINS = (64, 4096)
_ACCELERATOR_NUMBERS = 2**27
_CPU_CHUNK_NUMBERS = 2**18
_ACCELERATOR_CHUNK_NUMBERS = 2**24
_LONGEST_CHUNK = 65  # Rows a power of two apart would evict each other from the cache.


def default_num_chains(largest: int, mesh: Mesh | None = None) -> int:
    """Warm-up costs every chain the same, so: just enough to fill a device.

    `largest` is the size of the largest array that one chain needs.
    """
    if on_cpu():
        count = int(np.clip(2 * block_size(largest), *_CPU_CHAINS))
    else:
        count = _power_of_two(np.clip(_ACCELERATOR_NUMBERS / largest, *_ACCELERATOR_CHAINS))
    return count + -count % device_count(mesh)


@partial(jax.jit, static_argnames=("capacity", "round_length", "mesh"))
def advance_on(
    kernel: Kernel,
    chains: Chains,
    steps: Any,
    thin: Any = 1,
    phase: Any = 0,
    *,
    capacity: int,
    round_length: int,
    mesh: Mesh | None,
) -> tuple[Chains, Record]:
    """`advance`, where each device steps its own chains, in a loop of its own."""

    def on_device(shared: Any, chains: Chains) -> tuple[Chains, Record]:
        def of_block(block: Chains) -> tuple[Chains, Record]:
            return advance(shared[0], block, shared[1], capacity, round_length, *shared[2:])

        if mesh is not None and on_cpu():
            return in_blocks(of_block, chains, block_size(kernel.footprint))
        return of_block(chains)

    return place(spread(on_device, mesh)((kernel, steps, thin, phase), chains), mesh, -1)


class Runner:
    """Advances chains by any number of steps, with one compiled program.

    Between `split` and `join` they are in blocks: one for a mesh, and several for a CPU's threads.
    """

    def __init__(
        self, kernel: Kernel, chains: Chains, round_length: int, mesh: Mesh | None = None
    ) -> None:
        self.num_chains = count = chains.keys.shape[-1]
        # Blocks are cut in NumPy, which cannot hold the keys that a user's state may.
        has_keys = any(map(is_typed_key, jax.tree.leaves(chains)))
        blocked = mesh is None and on_cpu() and kernel.target is not None and not has_keys
        size = min(block_size(kernel.footprint), max(16, -(-count // core_count())))
        size = -(-count // -(-count // size)) if blocked else count
        # All blocks have one size; the last overlaps its neighbour, with identical results.
        self.blocks = [slice(min(i, count - size), i + size) for i in range(0, count, size)]
        numbers = size * sum(x.size for x in jax.tree.leaves(visible(chains.states))) // count
        room = _CPU_CHUNK_NUMBERS if on_cpu() and mesh is None else _ACCELERATOR_CHUNK_NUMBERS
        room = room * device_count(mesh) // max(numbers, 1)
        self.capacity = max(round_length, min(room, _LONGEST_CHUNK))
        self.round_length, self.mesh = round_length, mesh
        # JAX's settings are per thread, so the workers cannot trace, and need this one passed on.
        self._x64 = in_64_bit_mode()
        self._compiled: Any = None
        self._at_once: int | None = None

    def round(self, kernel: Kernel, chains: Chains, steps: int) -> tuple[Chains, Record]:
        """Up to `round_length` steps, with their signals. The draws may have spare rows."""

        def of_block(block: Chains) -> tuple[Chains, Record]:
            block, record = self._advance(kernel, block, steps, 1, 0)
            return block, self.of_round(record)

        blocks = self.split(chains)
        kernel = self._ready(kernel, blocks)
        return self.join(thread_map(of_block, blocks, self._at_once))

    def of_round(self, record: Record) -> Record:
        """On the host, spare rows would be copied; on a device, cutting them off takes calls."""
        if len(self.blocks) == 1:
            return record
        return jax.tree.map(np.asarray, record).first_rows(self.round_length)

    def fill(
        self, kernel: Kernel, blocks: list[Chains], out: PyTree, steps: int, thin: int, phase: int
    ) -> tuple[list[Chains], np.ndarray]:
        """Take `steps` steps, and write the draws that they complete into the NumPy arrays `out`.

        Also counts each chain's divergences. Both cover only this host's chains.
        """
        outputs, kernel = jax.tree.leaves(out), self._ready(kernel, blocks)
        divergences = np.zeros(self.num_chains, int)

        def of_block(job: tuple[slice, Chains]) -> Chains:
            (where, block), done = job, phase
            total = np.zeros_like(divergences)
            while done < phase + steps:
                first, end = done // thin, min((done // thin + self.capacity) * thin, phase + steps)
                block, record = self._advance(kernel, block, end - done, thin, done % thin)
                jax.copy_to_host_async((record[:2], record.divergences))  # So as to wait once.
                done, count = end, end // thin - first
                for output, x in zip(outputs, jax.tree.leaves(record[:2]), strict=True):
                    for own, part in self._parts(x, where) if count else ():
                        output[..., first : first + count, own] = part[..., :count, :]
                for own, part in self._parts(record.divergences, where):
                    total[own] += part
            divergences[where] = total[where]
            return block

        jobs = list(zip(self.blocks, blocks, strict=True))
        return thread_map(of_block, jobs, self._at_once), divergences

    def trace(self, kernel: Kernel, block: Chains) -> jax.stages.Traced:
        sizes = {"capacity": self.capacity, "round_length": self.round_length}
        return advance_on.trace(kernel, block, *[np.int32(1)] * 3, **sizes, mesh=self.mesh)

    def split(self, chains: Chains) -> list[Chains]:
        if self.mesh is not None:
            even = self.num_chains % self.mesh.size == 0
            chains = place(chains, self.mesh, -1)
            return [chains if even else _padded(chains, self.mesh)]
        if len(self.blocks) == 1:
            return [chains]
        chains = jax.tree.map(np.asarray, chains)
        return [jax.tree.map(lambda x, at=at: x[..., at], chains) for at in self.blocks]

    def join(self, parts: list[PyTree]) -> PyTree:
        if self.num_chains % device_count(self.mesh):
            return _trimmed(parts[0], self.num_chains, self.mesh)
        if len(parts) == 1:
            return parts[0]
        overlap = self.blocks[-2].stop - self.blocks[-1].start

        def join(*leaves: Any) -> np.ndarray:
            *others, last = map(np.asarray, leaves)
            return np.concatenate([*others, last[..., overlap:]], axis=-1)

        return jax.tree.map(join, *parts)

    def _parts(self, x: jax.Array, where: slice) -> Any:
        return [(where, np.asarray(x))] if self.mesh is None else local_parts(x, self.num_chains)

    def _advance(self, kernel: Kernel, block: Chains, *counts: int) -> Any:
        with jax.enable_x64(self._x64):
            return self._compiled(kernel, place(block, self.mesh, -1), *map(np.int32, counts))

    def _ready(self, kernel: Kernel, blocks: list[Chains]) -> Kernel:
        kernel = place(kernel, self.mesh)
        if self._compiled is None:
            traced = self.trace(kernel, blocks[0])
            self._compiled = compile_aside(traced.lower(), loop_options()).result()
            self._at_once = most_copies(traced.jaxpr.jaxpr)
        return kernel


@partial(jax.jit, static_argnums=1)
def _padded(chains: Chains, mesh: Mesh) -> Chains:
    return place(padded(chains, mesh.size), mesh, -1)


@partial(jax.jit, static_argnums=(1, 2))
def _trimmed(tree: PyTree, count: int, mesh: Mesh) -> PyTree:
    return place(jax.tree.map(lambda x: x[..., :count], tree), mesh)


def block_size(largest: int) -> int:
    """Enough chains to spread the cost of each operation, and few enough to stay in cache."""
    if largest >= LARGE_ARRAY:
        return _BLOCK_OF_LARGE
    return _power_of_two(np.clip(_BLOCK_BALANCE / largest**0.5, *_BLOCK_RANGE))


def _power_of_two(number: float) -> int:
    return 1 << (int(number).bit_length() - 1)
