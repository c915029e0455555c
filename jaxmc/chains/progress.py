"""A progress bar that appears only for long runs, on a terminal or in a notebook."""

import sys
import time
from typing import Any

DELAY_SECONDS = 2.0


class Progress:
    """Counts the steps of one phase. `show` is True, False, or None to decide by the output."""

    def __init__(self, label: str, total: int | None, show: bool | None, steps: int = 0) -> None:
        self.label, self.total, self.steps = label, total, steps
        if show is None:
            show = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
            self._due = time.monotonic() + DELAY_SECONDS if show else float("inf")
        else:
            self._due = 0.0 if show else float("inf")
        self._bar: Any = None

    def update(self, steps: int) -> None:
        self.steps += steps
        if self._bar is not None:
            self._bar.total = self.total
            self._bar.update(steps)
        elif time.monotonic() >= self._due:
            from tqdm import tqdm  # Short runs need not import it.

            self._bar = tqdm(
                desc=self.label, total=self.total, initial=self.steps, unit=" steps", leave=False
            )

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()
