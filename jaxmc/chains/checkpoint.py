"""Save a run between chunks, and take it up again.

A save adds the new draws as `draws-FIRST-LAST-STRIDE`, named by their steps, and then `state-N`,
which makes them count. Only then does the state before it go.
"""

import itertools
import time
import warnings
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxmc.chains import identity, tracking
from jaxmc.chains.archive import MARKER, Archive
from jaxmc.chains.collect import Collector, as_draws
from jaxmc.chains.rounds import Warmup, placed
from jaxmc.chains.store import Store
from jaxmc.devices import of_all_hosts, spans_hosts
from jaxmc.draws.cloud import draws_first, draws_last
from jaxmc.draws.draws import Draws
from jaxmc.model.program import Program
from jaxmc.model.target import Target
from jaxmc.precision import holds_float64, in_float64, start_again
from jaxmc.trees import PyTree
from jaxmc.widening import in_64_bit_mode

SECONDS_BETWEEN_SAVES = (2.0, 10.0)  # Before the first, and before the others.


class Checkpoint:
    def __init__(
        self, archive: Archive, own_identity: dict[str, Any], target: Target | None
    ) -> None:
        """Nothing in the directory changes before the first save."""
        self._archive, self._identity = archive, own_identity
        self._states, self._saved = _latest(archive)
        if self._saved and holds_float64(self._saved["identity"]["probes"]):
            start_again()
        found = self._saved and identity.differences(self._saved["identity"], own_identity, target)
        if found:
            raise ValueError(
                f"The checkpoint {archive.path} is of another run: it differs in "
                f"{'; '.join(found)}. It was left as it is. Give another path, or delete it."
            )
        self._steps = self.sampling["steps"] if self.sampling else 0
        self._interval, self._last_save = SECONDS_BETWEEN_SAVES[0], time.monotonic()
        self._numbers = itertools.count(self._states[0][0] + 1 if self._states else 1)
        self._writing: Future[None] | None = None
        self._has_warned = False

    @property
    def sampling(self) -> dict[str, Any] | None:
        """What `save` was given of the draws, when this was opened."""
        return self._saved and self._saved["sampling"]

    def warmup(self, fresh: Warmup) -> Warmup:
        if not self._saved:
            return fresh
        leaves = self._saved["warmup"]
        return placed(
            jax.tree.map_with_path(
                lambda path, x: x if _is_given(x) else leaves[jax.tree_util.keystr(path)],
                fresh,
                is_leaf=_is_given,
            ),
            self._archive.mesh,
        )

    def read_draws(self, store: Store) -> None:
        assert self.sampling is not None
        _read_draws(self._archive, self.sampling, store)

    def discard_warmup(self) -> None:
        self.wait()
        self._archive.keep_only("state", [])

    def is_due(self) -> bool:
        is_due = time.monotonic() - self._last_save >= self._interval
        return bool(of_all_hosts(is_due, self._archive.mesh).any())

    def save(self, state: Warmup, collector: Collector | None = None, **notes: Any) -> None:
        """Begin to. The store must not move its draws before `wait`."""
        self.wait()
        self._interval = SECONDS_BETWEEN_SAVES[1]
        self._last_save, sampling, pieces = time.monotonic(), None, []
        if collector is not None:
            collector.share()
            chains = collector.chains
            account = collector.account(chains)
            inner = chains if account is None else chains._replace(states=chains.states.inner)
            state = state._replace(chains=inner)
            sampling = notes | {
                "steps": collector.steps,
                "stride": collector.stride,
                "report": collector.report,
                "account": account,
                "no_rows": collector.store.rows(0, 0),
            }
            pieces = list(collector.store.pieces(self._steps // collector.stride))
        pairs = jax.tree.leaves_with_path(state, _is_given)
        leaves = {jax.tree_util.keystr(path): x for path, x in pairs if not _is_given(x)}
        tree = {"identity": self._identity, "warmup": leaves, "sampling": sampling}
        self._writing = self._archive.background.submit(self._write, tree, pieces)
        if spans_hosts(self._archive.mesh):  # Hosts could mix up the messages of two threads.
            self.wait()

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        try:
            if writing is not None:
                writing.result()
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
            with suppress(OSError):  # Other writes may be under way. The next save tidies too.
                self._tidy()
            if not self._has_warned:
                warnings.warn(
                    f"Could not save to {self._archive.path}, which still holds the last good "
                    f"checkpoint. Sampling goes on, and will try again. The cause: {error}",
                    stacklevel=2,
                )
            self._has_warned = True

    def _write(self, state: dict[str, Any], pieces: list[PyTree]) -> None:
        self._tidy()
        sampling = state["sampling"] or {"steps": 0, "stride": 1}
        stride = sampling["stride"]
        last = self._steps - self._steps % stride
        for rows in pieces:
            first, last = last + stride, last + stride * jax.tree.leaves(rows)[0].shape[-2]
            self._archive.write("draws", (first, last, stride), draws_first(rows))
        number = (next(self._numbers),)
        self._archive.write("state", number, state)
        self._states, self._steps = [number], sampling["steps"]
        self._archive.keep_only("state", self._states)

    def _tidy(self) -> None:
        """Remove all that a save which did not finish has left."""
        self._archive.keep_only("state", self._states)
        self._archive.keep_only("draws", _pieces(self._archive, self._steps))


def draws_so_far(path: Path) -> Draws:
    if not (path / MARKER).exists():
        raise ValueError(f"{path} is a directory, and not a checkpoint of mc.sample.")
    archive = Archive(path)
    saved = _latest(archive)[1]
    if not (sampling := saved and saved["sampling"]):
        raise ValueError(f"The run in {path} has no draws yet. Resume it with the same call.")
    if holds_float64((sampling["no_rows"], sampling["account"])) and not in_64_bit_mode():
        return in_float64(_as_result, archive, sampling)
    return _as_result(archive, sampling)


def _as_result(archive: Archive, sampling: dict[str, Any]) -> Draws:
    store = Store(sampling["no_rows"])
    store.reserve(sampling["steps"] // sampling["stride"], True)
    _read_draws(archive, sampling, store)
    report, overall = replace(sampling["report"], interrupted=not sampling["finished"]), None
    if sampling["account"] is not None:
        report, overall = tracking.summarize(sampling["account"], sampling["steps"], report, None)
    return as_draws(store, report, overall, sampling["hides_parameters"], None)


def saved_chain_count(archive: Archive) -> int | None:
    """The default number differs between machines and releases, and a run must keep its own."""
    saved = _latest(archive)[1]
    return saved and int(saved["identity"]["settings"]["num_chains"])


def _latest(archive: Archive) -> tuple[list[tuple[int, ...]], Any]:
    states = archive.numbers("state")[-1:]
    return states, archive.read("state", states[0]) if states else None


def _pieces(archive: Archive, steps: int) -> list[tuple[int, ...]]:
    return [piece for piece in archive.numbers("draws") if piece[1] <= steps]


def _read_draws(archive: Archive, sampling: dict[str, Any], store: Store) -> None:
    """Those that later thinning has left."""
    for piece in _pieces(archive, sampling["steps"]):
        first, last, stride = piece
        which = np.flatnonzero(np.arange(first, last + 1, stride) % sampling["stride"] == 0)
        if len(which):
            own = slice(which[0], None, sampling["stride"] // stride)
            rows = jax.tree.map(lambda x, own=own: x[:, own], archive.read("draws", piece))
            store.append(draws_last(rows))
    if store.length != sampling["steps"] // sampling["stride"]:
        raise ValueError(f"Some draws are missing from the checkpoint {archive.path}.")


def _is_given(node: PyTree) -> bool:
    """By the call that resumes, so that it need not be saved."""
    return isinstance(node, Target | Program)
