"""Run chains from the host, in chunks; on a CPU, in cache-sized blocks on every core."""

from typing import Any

import jax
import numpy as np

from jaxmc.chains.stepping import Chains, Record, advance
from jaxmc.compilation import on_cpu
from jaxmc.kernels.base import Kernel, visible
from jaxmc.parallel import core_count, thread_map
from jaxmc.trees import PyTree, is_typed_key

# Chains per block, times the root of the largest array's size; found by timing.
_BLOCK_BALANCE = 1400
_BLOCK_RANGE = (32, 512)
_CPU_CHAINS = (64, 256)
_ACCELERATOR_CHAINS = (64, 4096)
_ACCELERATOR_NUMBERS = 2**27
_CPU_CHUNK_NUMBERS = 2**18
_ACCELERATOR_CHUNK_NUMBERS = 2**24
_LONGEST_CHUNK = 65  # Rows a power of two apart would evict each other from the cache.

_advance = jax.jit(advance, static_argnames=("capacity", "round_length"))


def default_num_chains(largest: int) -> int:
    """Warm-up costs every chain the same, so: just enough to fill the device.

    `largest` is the size of the largest array that one chain needs.
    """
    if on_cpu():
        return int(np.clip(2 * block_size(largest), *_CPU_CHAINS))
    return _power_of_two(np.clip(_ACCELERATOR_NUMBERS / largest, *_ACCELERATOR_CHAINS))


class Runner:
    """Advances one batch of chains by any number of steps, with one compiled program."""

    def __init__(self, kernel: Kernel, chains: Chains, round_length: int) -> None:
        self.num_chains = count = chains.keys.shape[-1]
        # Blocks are cut in NumPy, which cannot hold the keys that a user's state may.
        has_keys = any(map(is_typed_key, jax.tree.leaves(chains)))
        blocked = on_cpu() and kernel.target is not None and not has_keys
        size = min(block_size(kernel.footprint), max(16, -(-count // core_count())))
        size = -(-count // -(-count // size)) if blocked else count
        # All blocks have one size; the last overlaps its neighbour, with identical results.
        self.blocks = [slice(min(i, count - size), i + size) for i in range(0, count, size)]
        numbers = size * sum(x.size for x in jax.tree.leaves(visible(chains.states))) // count
        room = (_CPU_CHUNK_NUMBERS if on_cpu() else _ACCELERATOR_CHUNK_NUMBERS) // numbers
        self.capacity = max(round_length, min(room, _LONGEST_CHUNK))
        self.round_length = round_length
        # JAX's settings are per thread, so the workers cannot compile, and need this one passed on.
        self._x64 = jax.config.jax_enable_x64  # type: ignore[attr-defined]
        self._compiled: Any = None

    def round(self, kernel: Kernel, chains: Chains, count: int) -> tuple[Chains, Record]:
        """Up to `round_length` steps, with their signals."""

        def of_block(block: Chains) -> tuple[Chains, Record]:
            block, record = self._advance(kernel, block, count, 1)
            if len(self.blocks) > 1:
                record = jax.tree.map(np.asarray, record)
            position, stats = jax.tree.map(lambda x: x[..., : self.round_length, :], record[:2])
            return block, record._replace(position=position, stats=stats)

        blocks, records = zip(*thread_map(of_block, self._split(kernel, chains)), strict=True)
        return self._join(blocks), self._join(records)

    def fill(self, kernel: Kernel, chains: Chains, out: PyTree, thin: int) -> tuple[Chains, int]:
        """Write positions and statistics into the NumPy arrays `out`; count the divergences."""
        outputs = jax.tree.leaves(out)
        length = outputs[0].shape[-2]

        def of_block(job: tuple[slice, Chains]) -> tuple[Chains, np.ndarray]:
            where, block = job
            divergences = np.zeros(block.keys.shape[-1], int)
            for start in range(0, length, self.capacity):
                count = min(self.capacity, length - start)
                block, record = self._advance(kernel, block, count, thin)
                for output, x in zip(outputs, jax.tree.leaves(record[:2]), strict=True):
                    output[..., start : start + count, where] = np.asarray(x)[..., :count, :]
                divergences += np.asarray(record.divergences)
            return block, divergences

        jobs = list(zip(self.blocks, self._split(kernel, chains), strict=True))
        chains, divergences = self._join(thread_map(of_block, jobs))
        return chains, int(divergences.sum())

    def _advance(self, kernel: Kernel, block: Chains, count: int, thin: int) -> Any:
        with jax.enable_x64(self._x64):
            return self._compiled(kernel, block, np.int32(count), np.int32(thin))

    def _split(self, kernel: Kernel, chains: Chains) -> list[Chains]:
        blocks = [chains]
        if len(self.blocks) > 1:
            chains = jax.tree.map(np.asarray, chains)
            blocks = [jax.tree.map(lambda x, at=at: x[..., at], chains) for at in self.blocks]
        if self._compiled is None:
            sizes = {"capacity": self.capacity, "round_length": self.round_length}
            one = np.int32(1)
            self._compiled = _advance.lower(kernel, blocks[0], one, one, **sizes).compile()
        return blocks

    def _join(self, parts: Any) -> Any:
        if len(parts) == 1:
            return parts[0]
        overlap = self.blocks[-2].stop - self.blocks[-1].start

        def join(*leaves: Any) -> np.ndarray:
            *others, last = map(np.asarray, leaves)
            return np.concatenate([*others, last[..., overlap:]], axis=-1)

        return jax.tree.map(join, *parts)


def block_size(largest: int) -> int:
    """Enough chains to spread the cost of each operation, and few enough to stay in cache."""
    return _power_of_two(np.clip(_BLOCK_BALANCE / largest**0.5, *_BLOCK_RANGE))


def _power_of_two(number: float) -> int:
    return 1 << (int(number).bit_length() - 1)
