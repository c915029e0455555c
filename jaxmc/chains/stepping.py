"""Step many chains: one compiled program, which warm-up and sampling share."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxmc.kernels.base import Kernel, visible
from jaxmc.randomness import split_words, standard_key
from jaxmc.trees import Key, PyTree


class Chains(NamedTuple):
    """Chains lie along each leaf's last axis. With its own key, a chain can run in any block."""

    keys: jax.Array
    states: Any


class Record(NamedTuple):
    """Leaves are `(*shape, draw, chain)`, so that each scalar's draws lie together."""

    position: PyTree
    stats: PyTree
    signals: PyTree
    divergences: jax.Array  # One count per chain.

    def first_rows(self, count: int) -> "Record":
        position, stats = jax.tree.map(lambda x: x[..., :count, :], self[:2])
        return self._replace(position=position, stats=stats)


def new_chains(key: Key, states: Any) -> Chains:
    """From states with chains on the last axis."""
    return Chains(split_words(key, jax.tree.leaves(states)[0].shape[-1]).T, states)


def step_keys(chains: Chains) -> tuple[jax.Array, Key]:
    """The keys that the chains keep, and those of their next step."""
    words = jax.vmap(lambda key: split_words(key, 2), in_axes=-1, out_axes=-1)(chains.keys)
    return words[0], standard_key(words[1].T)


def step_all(kernel: Kernel, chains: Chains) -> Chains:
    kept, key = step_keys(chains)
    return Chains(kept, kernel.step_chains(key, chains.states))


def advance(
    kernel: Kernel,
    chains: Chains,
    steps: Any,
    capacity: int,
    round_length: int,
    thin: Any = 1,
    phase: Any = 0,
) -> tuple[Chains, Record]:
    """Take `steps` steps, and put every `thin`-th into the first of `capacity` places for draws.

    The first draw is `phase` steps under way. The signals of the first `round_length` come too.
    """

    def buffers(tree: PyTree, length: int) -> PyTree:
        return jax.tree.map(
            lambda x: jnp.zeros((*x.shape[:-1], length, x.shape[-1]), x.dtype), tree
        )

    def step(i: jax.Array, carry: tuple[Chains, Record]) -> tuple[Chains, Record]:
        (chains, record), i = carry, jnp.asarray(i)
        chains = step_all(kernel, chains)
        # Past a buffer's end the index is clamped, so the signals cost no more memory traffic.
        position, stats, signals = jax.tree.map(
            lambda buffer, x: jax.lax.dynamic_update_index_in_dim(
                buffer,
                x,
                jax.lax.div(i + phase, jnp.asarray(thin, i.dtype)),
                -2,
                allow_negative_indices=False,
            ),
            record[:3],
            (*visible(chains.states), kernel.signals(chains.states)),
        )
        diverged = jnp.int32(visible(chains.states)[1].get("diverged", 0))
        return chains, Record(position, stats, signals, record.divergences + diverged)

    position, stats = buffers(visible(chains.states), capacity)
    signals = buffers(kernel.signals(chains.states), round_length)
    record = Record(position, stats, signals, jnp.zeros(chains.keys.shape[-1], jnp.int32))
    chains, record = jax.lax.fori_loop(0, steps, step, (chains, record))
    return chains, record
