"""Hear Ctrl-C between chunks, where nothing is half written."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def deferred_interrupt(wanted: bool) -> Iterator[Callable[[], bool]]:
    """Gives a test of whether Ctrl-C was pressed. A second press acts at once, as usual."""
    pressed, usual = threading.Event(), signal.default_int_handler

    def note(*_: Any) -> None:
        pressed.set()
        signal.signal(signal.SIGINT, usual)

    on_main_thread = threading.current_thread() is threading.main_thread()
    if not (wanted and on_main_thread and signal.getsignal(signal.SIGINT) is usual):
        yield pressed.is_set
        return
    signal.signal(signal.SIGINT, note)
    try:
        yield pressed.is_set
    finally:
        signal.signal(signal.SIGINT, usual)
