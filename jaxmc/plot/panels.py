"""Axes to draw on, and the text and bands that the plots share."""

import math
from typing import Any, TypeAlias

import numpy as np

from jaxmc.extras import optional
from jaxmc.plot.selection import Shown

Axes: TypeAlias = Any

# Users' names stay text, whatever dollar signs they hold.
PLAIN = {"parse_math": False, "usetex": False}
BAND_LEVELS = (0.05, 0.25, 0.5, 0.75, 0.95)
PANELS_BY_DEFAULT, MOST_PANELS = 12, 100


def new_axes(rows: int, columns: int, size: tuple[float, float], note: str = "") -> np.ndarray:
    figure, axes = optional("matplotlib.pyplot", "plot").subplots(
        rows, columns, figsize=size, squeeze=False, layout="constrained"
    )
    if note:
        figure.suptitle(note, fontsize="small", color="0.4")
    for own in axes.flat:
        own.spines[["top", "right"]].set_visible(False)
    return axes


def given_axes(ax: Axes, count: int) -> np.ndarray:
    axes = np.ravel(ax)
    if not all(hasattr(own, "plot") for own in axes):
        raise TypeError(f"ax must be matplotlib axes, got {ax!r}.")
    if len(axes) != count:
        raise ValueError(f"This plot has {count} panels, and ax holds {len(axes)} axes.")
    return axes


def panels(ax: Axes, shown: Shown, most_columns: int = 3) -> np.ndarray:
    """One axes for each name, in a flat array."""
    count = len(shown.names)
    if ax is not None:
        return given_axes(ax, count)
    rows = math.ceil(count / most_columns)
    columns = math.ceil(count / rows)
    size = (6, 3.2) if count == 1 else (11 / most_columns * columns, 2.4 * rows + 0.3)
    axes = new_axes(rows, columns, size, shown.note).ravel()
    for spare in axes[count:]:
        spare.remove()
    return axes[:count]


def one_panel(ax: Axes, size: tuple[float, float] = (6, 3.2), note: str = "") -> Axes:
    return (new_axes(1, 1, size, note).ravel() if ax is None else given_axes(ax, 1))[0]


def returned(axes: np.ndarray) -> Axes:
    return axes.item() if axes.size == 1 else axes


def label(ax: Axes, x: str | None = None, y: str | None = None, title: str | None = None) -> None:
    for write, text in ((ax.set_xlabel, x), (ax.set_ylabel, y)):
        if text is not None:
            write(text, **PLAIN)
    if title is not None:
        ax.set_title(title, fontsize="medium", **PLAIN)


def legend(ax: Axes, artists: list[Any], above: bool = False) -> None:
    """`above` the panel it cannot hide a curve."""
    place = {"loc": "lower left", "bbox_to_anchor": (0, 1), "ncols": 4, "borderaxespad": 0}
    # Matplotlib would drop a label that begins with an underscore.
    box = ax.legend(
        artists,
        ["-"] * len(artists),
        frameon=False,
        fontsize="small",
        handlelength=1.2,
        columnspacing=1,
        **(place if above else {}),
    )
    for text, artist in zip(box.get_texts(), artists, strict=True):
        text.set(text=artist.get_label(), **PLAIN)


def bands(ax: Axes, x: np.ndarray, rows: np.ndarray, name: str, step: str | None = None) -> Any:
    """The middle 50% and 90% of `rows` at each `x`, and their median. Returns the outer band."""
    ordered = np.sort(np.ascontiguousarray(rows.T), axis=1)
    far, low, median, high, top = (ordered[:, int(q * len(rows))] for q in BAND_LEVELS)
    style = {"color": "C0", "linewidth": 0, "step": step}
    outer = ax.fill_between(x, far, top, alpha=0.25, label=f"50%, 90% of {name}", **style)
    ax.fill_between(x, low, high, alpha=0.35, **style)
    ax.plot(x, median, color="C0", drawstyle=f"steps-{step}" if step else "default")
    return outer
