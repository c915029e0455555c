"""A kernel that keeps running sums of every step, and shows only what is to be kept."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxmc.chains.stepping import Chains
from jaxmc.compilation import array_settings, is_staged
from jaxmc.devices import device_count, is_local, spread, to_host
from jaxmc.diagnostics import batches
from jaxmc.diagnostics.batches import Figures, Frame, Sums
from jaxmc.diagnostics.columns import Array
from jaxmc.draws.chains import ChainReport, log_densities
from jaxmc.draws.running import Overall, RunningReport
from jaxmc.kernels.base import Kernel, visible
from jaxmc.model.batch import run_sparingly
from jaxmc.model.block import select_block
from jaxmc.model.data import is_list_of_numbers
from jaxmc.model.program import Program, trace
from jaxmc.model.sites import Sites
from jaxmc.model.target import Target
from jaxmc.trees import Key, PyTree, pytree, static

_ENOUGH_TO_COMPARE = 256


@pytree
class Keep:
    program: Program
    derives: bool = static()  # Whether it gives more than a choice of the parameters.

    @property
    def shapes(self) -> PyTree:
        return self.program.operations.result


def keep_of(keep: Any, position: PyTree, sites: Sites | None = None) -> Keep | None:
    """From the user's `keep`, for positions of these shapes."""

    def whole(position: PyTree) -> PyTree:
        return position if sites is None else sites.complete(position)

    def derive(position: PyTree) -> PyTree:
        return jax.tree.map(jnp.asarray, keep(whole(position)), is_leaf=is_list_of_numbers)

    if keep is None:
        return None
    if callable(keep):
        program = trace(derive, position, source=keep, prune=sites is not None)
        if jax.tree.leaves(program.operations.result):
            return Keep(program, True)
        keep = ()
    if not isinstance(keep, str | tuple | list):
        raise TypeError(f"keep must be names, () for none, or a function; got {keep!r}.")
    if keep in ((), []):
        return Keep(trace(lambda _: {}, position), False)
    derived = {} if sites is None else sites.derived_shapes
    names = [keep] if isinstance(keep, str) else keep
    selection = select_block(position | derived if derived else position, names, "keep")
    program = trace(lambda own: selection.get(whole(own)), position, prune=sites is not None)
    return Keep(program, not derived.keys().isdisjoint(selection.names))


class Ledger(NamedTuple):
    steps: jax.Array  # The same for all chains.
    lower: jax.Array  # As in `Sums`.
    higher: jax.Array  # Of the closed batches: float32 would lose single steps in so long a sum.
    current: jax.Array  # Of all four powers, in the open batch.


class Tracking(NamedTuple):
    position: PyTree  # What is kept.
    stats: PyTree
    inner: Any
    ledger: Ledger


@pytree
class Tracked(Kernel):
    """For all chains at once, along the last axis."""

    kernel: Kernel
    keep: Keep | None
    frame: Frame
    batch_size: Array

    def init(self, inner: Any) -> Tracking:
        kept, watched = observe(self.keep, inner)
        lower = jnp.zeros((batches.batch_count(*watched.shape), 2, *watched.shape), watched.dtype)
        powers = jnp.zeros((4, *watched.shape), watched.dtype)
        ledger = Ledger(jnp.zeros(watched.shape[1], jnp.int32), lower, powers[2:], powers)
        return Tracking(kept, visible(inner)[1], inner, ledger)

    def step(self, key: Key, state: Tracking) -> Tracking:
        inner, ledger = self.kernel.step_chains(key, state.inner), state.ledger
        kept, watched = observe(self.keep, inner)
        with array_settings():
            x = self.frame.measure(watched)
        batch, within = jnp.divmod(ledger.steps[0], self.batch_size)
        higher = jnp.where(within == 0, ledger.higher + ledger.current[2:], ledger.higher)
        powers = jnp.stack([x, x**2, x**3, x**4])
        current = jnp.where(within == 0, 0, ledger.current) + powers
        lower = jax.lax.dynamic_update_index_in_dim(ledger.lower, current[:2], batch, 0)
        ledger = Ledger(ledger.steps + 1, lower, higher, current)
        return Tracking(kept, visible(inner)[1], inner, ledger)

    step_chains = step

    @property
    def target(self) -> Target | None:
        return self.kernel.target

    @property
    def footprint(self) -> int:
        return self.kernel.footprint


@jax.jit
def track(kernel: Kernel, keep: Keep | None, states: Any) -> tuple[Tracked, Tracking]:
    with array_settings():
        frame = batches.frame_around(observe(keep, states)[1])
    tracked = Tracked(kernel, keep, frame, jnp.int32(1))
    return tracked, tracked.init(states)


def sized_for(tracked: Tracked, ledger: Ledger, steps: int) -> Tracked:
    return replace(tracked, batch_size=np.int32(batches.batch_size(steps, len(ledger.lower))))


def with_room(
    tracked: Tracked, blocks: list[Chains], steps: int
) -> tuple[Tracked, list[Chains], int]:
    """After so many steps: ready for the next, and how many more the ledgers can take."""
    ledger = blocks[0].states.ledger
    before, tracked = sized_for(tracked, ledger, steps), sized_for(tracked, ledger, steps + 1)
    if tracked.batch_size > before.batch_size:
        blocks = list(map(_paired, blocks))
    return tracked, blocks, int(tracked.batch_size) * len(ledger.lower) - steps


@jax.jit
def _paired(chains: Chains) -> Chains:
    """With batches twice as long."""
    lower = chains.states.ledger.lower
    pairs = lower[::2] + lower[1::2]
    ledger = chains.states.ledger._replace(lower=jnp.concatenate([pairs, jnp.zeros_like(pairs)]))
    return chains._replace(states=chains.states._replace(ledger=ledger))


def observe(keep: Keep | None, states: Any) -> tuple[PyTree, jax.Array]:
    """What is kept; and the `(entry, chain)` of the parameters and of anything derived."""
    position = visible(states)[0]
    kept = position if keep is None else run_sparingly(keep.program, position, ())
    leaves = jax.tree.leaves((position, kept if keep is not None and keep.derives else None))
    return kept, jnp.concatenate([x.astype(float).reshape(-1, x.shape[-1]) for x in leaves])


class Account(NamedTuple):
    """All that the summaries of a tracked run need."""

    frame: Frame
    ledger: Ledger
    log_densities: list[Array]
    shapes: tuple[PyTree, PyTree]  # Of the parameters and of what is derived, with no chains.


def account_of(tracked: Tracked, state: Tracking) -> Account:
    derived = state.position if tracked.keep is not None and tracked.keep.derives else None
    shapes = jax.tree.map(
        lambda x: np.empty((*x.shape[:-1], 0)), (visible(state.inner)[0], derived)
    )
    return Account(tracked.frame, state.ledger, log_densities(state.stats), shapes)


def summarize(
    account: Account, steps: int, report: ChainReport, mesh: Mesh | None
) -> tuple[RunningReport, Overall]:
    if is_staged(account):
        figures, odd, heights = _digest(account, steps, mesh)
    elif is_local(account):
        with np.errstate(all="ignore"):
            figures, odd, heights = _digest(to_host(account), steps, None)
    else:  # The sums of very many chains stay on their devices.
        figures, odd, heights = to_host(digest_on_devices(account, steps, mesh))
    count = sum(np.prod(x.shape[:-1], dtype=int) for x in jax.tree.leaves(account.shapes[0]))

    def as_trees(row: Array) -> tuple[PyTree, PyTree]:
        leaves, structure = jax.tree.flatten(account.shapes)
        ends = np.cumsum([np.prod(x.shape[:-1], dtype=int) for x in leaves])
        parts = zip(row.__array_namespace__().split(row, ends[:-1]), leaves, strict=True)
        return jax.tree.unflatten(structure, [part.reshape(x.shape[:-1]) for part, x in parts])

    def as_summary(row: Array) -> PyTree:
        own, derived = as_trees(row)
        if isinstance(own, dict) and isinstance(derived, dict):
            return own | derived
        return own if derived is None else derived

    running = RunningReport(
        **vars(report),
        steps=steps,
        batches=batches.whole_batches(len(account.ledger.lower), steps),
        centre=as_trees(figures.mean)[0],
        figures=Figures(*(row[:count] for row in figures)),
        odd_chains=odd[..., :count],
        log_densities=heights,
    )
    rows = figures.mean, figures.sd, figures.sd / figures.ess**0.5, *figures[2:5]
    return running, Overall(*map(as_summary, rows))


@array_settings()
def _digest(account: Account, steps: int, mesh: Mesh | None) -> tuple[Figures, Array, list[Array]]:
    sums = Sums(account.ledger.lower, account.ledger.higher + account.ledger.current[2:])
    figures = batches.figures(account.frame, sums, steps)
    # A device with so many chains can tell the odd ones without the others'.
    among = mesh if sums.lower.shape[-1] >= _ENOUGH_TO_COMPARE * device_count(mesh) else None
    odd = spread(lambda _, own: batches.odd_chains(own, steps).swapaxes(1, 2), among)((), sums)
    return figures, odd.swapaxes(1, 2), account.log_densities


digest_on_devices = jax.jit(_digest, static_argnums=(1, 2))
