"""Step a frozen kernel in chunks, and keep its draws on the host."""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxmc.chains import tracking
from jaxmc.chains.progress import Progress
from jaxmc.chains.request import MOST_STEPS
from jaxmc.chains.runner import Runner
from jaxmc.chains.stepping import Chains
from jaxmc.chains.store import Store
from jaxmc.chains.tracking import Account, Tracked
from jaxmc.compilation import on_cpu
from jaxmc.devices import caller_has_mesh, exchange, place, spans_hosts
from jaxmc.draws.chains import ChainReport, Checkup
from jaxmc.draws.cloud import draws_first
from jaxmc.draws.draws import Draws
from jaxmc.draws.running import Overall
from jaxmc.kernels.base import Kernel, visible
from jaxmc.memory import byte_count
from jaxmc.trees import PyTree

_SECONDS_PER_CHUNK = 0.3
# About that long, in steps times chains times their footprint.
_CPU_CHUNK_WORK = 3 * 10**7
_ACCELERATOR_CHUNK_WORK = 3 * 10**9


class Collector:
    """After `steps` steps, the store has the draw of every `stride`-th."""

    def __init__(self, runner: Runner, kernel: Kernel, chains: Chains, report: ChainReport) -> None:
        self.runner, self.kernel, self.report = runner, kernel, report
        self.blocks, self.store = (
            runner.split(chains),
            Store(jax.tree.map(_no_rows, visible(chains.states))),
        )
        self.steps = self._shared_steps = 0
        self._keeps_any = bool(jax.tree.leaves(visible(chains.states)[0]))
        self._divergences = np.zeros(runner.num_chains, int)
        self._summaries: tuple[int, ChainReport, Overall | None] | None = None
        work = _CPU_CHUNK_WORK if on_cpu() else _ACCELERATOR_CHUNK_WORK
        self._pace = int(np.clip(work / runner.num_chains / kernel.footprint, 1, runner.capacity))

    @property
    def chains(self) -> Chains:
        return self.runner.join(self.blocks)

    @property
    def stride(self) -> int:
        return int(self.report.thin) if self._keeps_any else MOST_STEPS + 1

    def go_on_from(self, steps: int, store: Store) -> None:
        self.steps, self._shared_steps, self.store, self._summaries = steps, steps, store, None

    def draw_up_to(
        self, steps: int, progress: Progress, as_result: bool, halts: Callable[[], bool] = bool
    ) -> None:
        """`halts` is asked after each chunk."""
        self.store.reserve(steps // self.stride, as_result)
        progress.total = steps
        while self.steps < steps:
            began = time.perf_counter()
            taken = self._draw(min(self._pace, steps - self.steps))
            # The clock sets only where chunks end, which changes no draw. Hosts' clocks differ.
            if not spans_hosts(self.runner.mesh):
                self._pace = math.ceil(taken * _SECONDS_PER_CHUNK / (time.perf_counter() - began))
            progress.update(taken)
            if halts():
                return

    def share(self) -> None:
        """Bring the report up to date, and give every host the new draws of the others."""
        if spans_hosts(self.runner.mesh):
            for rows in self.store.pieces(self._shared_steps // self.stride):
                jax.tree.map(lambda x: exchange(x, self.runner.mesh), rows)
        exchange(self._divergences, self.runner.mesh)
        total = self.report.divergences + int(self._divergences.sum())
        self.report, self._shared_steps = replace(self.report, divergences=total), self.steps
        self._divergences = np.zeros_like(self._divergences)

    def thin(self, by: int) -> None:
        self.store.thin(by)
        self.report = replace(self.report, thin=self.report.thin * by)

    def account(self, chains: Chains) -> Account | None:
        if isinstance(self.kernel, Tracked):
            return tracking.account_of(self.kernel, chains.states)
        return None

    def checkup(self) -> Checkup:
        report = self._summarize()[0]
        values, stats = draws_first(self.store.rows())
        return report.checkup({} if self._hides_parameters else values, stats)

    def result(self) -> Draws:
        summaries = self._summarize()
        return as_draws(self.store, *summaries, self._hides_parameters, self.runner.mesh)

    @property
    def _hides_parameters(self) -> bool:
        return isinstance(self.kernel, Tracked) and self.kernel.keep is not None

    def _summarize(self) -> tuple[ChainReport, Overall | None]:
        self.share()
        if not isinstance(self.kernel, Tracked):
            return self.report, None
        if self._summaries is None or self._summaries[0] != self.steps:
            account = tracking.account_of(self.kernel, self.chains.states)
            found = tracking.summarize(account, self.steps, self.report, self.runner.mesh)
            self._summaries = self.steps, *found
        return replace(self._summaries[1], **vars(self.report)), self._summaries[2]

    def _draw(self, steps: int) -> int:
        """At most so many; returns how many."""
        if isinstance(self.kernel, Tracked):
            self.kernel, self.blocks, room = tracking.with_room(
                self.kernel, self.blocks, self.steps
            )
            steps = min(steps, room)
        length = (self.steps + steps) // self.stride
        out, phase = self.store.rows(self.store.length, length), self.steps % self.stride
        self.blocks, divergences = self.runner.fill(
            self.kernel, self.blocks, out, steps, self.stride, phase
        )
        self._divergences += divergences
        self.steps, self.store.length = self.steps + steps, length
        return steps


def _no_rows(x: jax.Array) -> np.ndarray:
    return np.empty((*x.shape[:-1], 0, x.shape[-1]), x.dtype)


def as_draws(
    store: Store, report: ChainReport, overall: Any, hides_parameters: bool, mesh: Mesh | None
) -> Draws:
    values, stats = _on_devices(draws_first(store.finished()), mesh)
    origin: PyTree = {} if hides_parameters else None
    return Draws(values, stats, report, origin, overall=overall and jax.device_put(overall))


def _on_devices(draws: PyTree, mesh: Mesh | None) -> PyTree:
    """Where their chains ran, if every host can read them there and they leave room to work."""
    chains = next((len(x) for x in jax.tree.leaves(draws)), 1)
    if mesh is not None and (spans_hosts(mesh) or caller_has_mesh() or chains % mesh.size):
        mesh = None
    devices = jax.local_devices()[:1] if mesh is None else mesh.local_devices
    limit = (devices[0].memory_stats() or {}).get("bytes_limit", math.inf)
    if 2 * byte_count(draws) > limit * len(devices):
        return jax.device_put(draws, jax.local_devices(backend="cpu")[0])
    return jax.device_put(draws) if mesh is None else place(draws, mesh, 0)
