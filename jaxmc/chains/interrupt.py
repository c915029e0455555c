"""Hear Ctrl-C between chunks, where nothing is half written."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_ONE_PRESS_SECONDS = 1.0  # Keys repeat, and launchers pass the signal on a second time.


@contextmanager
def deferred_interrupt(wanted: bool) -> Iterator[Callable[[], bool]]:
    """Gives a test of whether Ctrl-C was pressed. A later press acts at once, as usual."""
    presses: list[float] = []

    def note(*_: Any) -> None:
        presses.append(time.monotonic())
        if presses[-1] - presses[0] > _ONE_PRESS_SECONDS:
            raise KeyboardInterrupt

    wanted &= threading.current_thread() is threading.main_thread()
    wanted &= signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if wanted:
        signal.signal(signal.SIGINT, note)
    try:
        yield lambda: bool(presses)
    finally:
        if wanted:
            signal.signal(signal.SIGINT, signal.default_int_handler)
