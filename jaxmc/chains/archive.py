"""A directory of trees, each of which Orbax writes whole or not at all."""

import logging
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TextIO

import jax
import numpy as np
from jax.sharding import Mesh

from jaxmc.chains.tracking import Account, Ledger
from jaxmc.devices import is_local, of_all_hosts, spans_hosts
from jaxmc.diagnostics.batches import Frame
from jaxmc.draws.chains import ChainReport
from jaxmc.encoding import decode, encode
from jaxmc.extras import optional
from jaxmc.failure import local_path
from jaxmc.trees import PyTree

MARKER = "jaxmc-checkpoint"

_MAKERS = {kind.__name__: kind for kind in (ChainReport, Account, Ledger, Frame)}


class Archive:
    """Trees are named by a kind and some numbers. All hosts of the mesh make the same calls."""

    def __init__(self, path: Any, mesh: Mesh | None = None) -> None:
        self._orbax = optional("orbax.checkpoint", "checkpoint")
        self.path, self.mesh = local_path(path), mesh
        devices = mesh.devices.flat if mesh is not None else jax.local_devices()
        hosts = {device.process_index for device in devices}
        self._is_first = min(hosts) == jax.process_index()
        self._claim: TextIO | None = None
        self.background = ThreadPoolExecutor(1)  # The claim outlasts its work.
        options = self._orbax.options.MultiprocessingOptions(
            primary_host=min(hosts),
            active_processes=hosts if len(hosts) < jax.process_count() else None,
            barrier_sync_key_prefix=f"jaxmc{min(hosts)}",
        )
        types = self._orbax.type_handlers
        registry = types.create_type_handler_registry(
            (np.ndarray, types.NumpyHandler(deepcopy_host_arrays=False)),
            (jax.Array, types.ArrayHandler(primary_host=min(hosts))),
        )
        # Draws hardly compress, and trying takes seven times as long. The OCDBT layout reads
        # the path as a URL, and with a # or % in it would write somewhere else.
        handler = self._orbax.PyTreeCheckpointHandler(
            use_compression=False,
            use_ocdbt=False,
            multiprocessing_options=options,
            type_handler_registry=registry,
        )
        logging.getLogger("absl").addFilter(_is_news)
        self._checkpointer = self._orbax.Checkpointer(handler, multiprocessing_options=options)

    def __enter__(self) -> "Archive":
        """Claim the directory, until the exit or the end of the process."""
        claimed = False
        try:
            if self._is_first:
                self._lock()
            claimed = True
        finally:
            all_claimed = of_all_hosts(claimed, self.mesh).all()
        if not (all_claimed and of_all_hosts((self.path / MARKER).exists(), self.mesh).all()):
            self.__exit__()
            raise ValueError(f"All hosts must share {self.path}, and the first must write to it.")
        return self

    def __exit__(self, *_: object) -> None:
        self.background.shutdown()
        if self._claim is not None:
            self._claim.close()

    def numbers(self, kind: str) -> list[tuple[int, ...]]:
        """Of the whole trees, in order."""
        names = [own.name.split("-")[1:] for own in self.path.glob(f"{kind}-*")]
        return sorted(tuple(map(int, name)) for name in names if all(map(str.isdigit, name)))

    def write(self, kind: str, numbers: tuple[int, ...], tree: PyTree) -> None:
        arrays = {name: np.asarray(x) if is_local(x) else x for name, x in encode(tree).items()}
        self._checkpointer.save(path := self._path_of(kind, numbers), arrays)
        # Gigabytes that nothing will read would crowd the system's cache, and slow later writes.
        if self._is_first and hasattr(os, "posix_fadvise"):
            for name in filter(Path.is_file, path.rglob("*")):
                with name.open("rb") as file:
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def read(self, kind: str, numbers: tuple[int, ...]) -> PyTree:
        path, as_numpy = self._path_of(kind, numbers), self._orbax.RestoreArgs(np.ndarray)
        names = self._checkpointer.metadata(path).item_metadata.tree
        arrays = self._checkpointer.restore(path, restore_args=dict.fromkeys(names, as_numpy))
        return decode(arrays, _MAKERS, to_jax=False)

    def keep_only(self, kind: str, kept: list[tuple[int, ...]]) -> None:
        """Also removes whatever was left half written."""
        if self._is_first:
            for path in set(self.path.glob(f"{kind}-*")) - {self._path_of(kind, n) for n in kept}:
                shutil.rmtree(path)
        if spans_hosts(self.mesh):
            of_all_hosts(True, self.mesh)  # The others wait.

    def _path_of(self, kind: str, numbers: tuple[int, ...]) -> Path:
        return self.path / "-".join([kind, *map(str, numbers)])

    def _lock(self) -> None:
        import fcntl  # Windows has none, and must still import jaxmc.

        self.path.mkdir(parents=True, exist_ok=True)
        if any(self.path.iterdir()) and not (self.path / MARKER).exists():
            raise ValueError(f"{self.path} holds other files. Give checkpoint= a new directory.")
        if not os.access(self.path, os.W_OK):
            raise PermissionError(f"{self.path} cannot be written to.")
        self._claim = (self.path / MARKER).open("a")
        try:
            fcntl.flock(self._claim, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._claim.close()
            raise ValueError(f"Another run is using the checkpoint {self.path}.") from None


def _is_news(record: logging.LogRecord) -> bool:
    """Orbax warns at every save that there is no OCDBT to merge."""
    return "Skipping merge of OCDBT" not in str(record.msg)
