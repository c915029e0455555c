"""Two entries at a time."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxmc.draws.draws import Draws
from jaxmc.draws.entries import picker
from jaxmc.draws.joint import cell_numbers, edges_for, table_of, weights_of
from jaxmc.extras import optional
from jaxmc.model.data import as_numbers
from jaxmc.plot import panels
from jaxmc.plot.marginals import draw_densities
from jaxmc.plot.panels import Axes
from jaxmc.plot.selection import Names, Shown, as_draws, choose, values_of
from jaxmc.precision import in_own_precision

_ENTRIES_BY_DEFAULT, _MOST_ENTRIES = 5, 12
_MOST_MARKS = 1000
_CELLS = (20, 80)
_SHOWN_MASS = 0.999


def pair(draws: Any, names: Names = None, *, ax: Axes = None) -> Axes:
    """The weighted histogram of each pair of entries, with divergences in red.

    Two entries make one panel. More make a square array of axes, with densities on its diagonal.
    """
    draws = as_draws(draws)
    shown = _two_or_more(draws, names, _ENTRIES_BY_DEFAULT, _MOST_ENTRIES)
    sample, count = draws.as_sample(), len(shown.names)
    weights = weights_of(sample.weighting, sample.cloud.size)
    cells = int(np.clip((weights @ weights) ** -0.35 * 1.5, *_CELLS))
    entries = [values_of(sample, name).ravel() for name in shown.names]
    edges = [edges_for(x, weights, cells) for x in entries]
    numbers = list(map(cell_numbers, entries, edges))
    diverged = np.flatnonzero(np.ravel(sample.stats.get("diverged", False)))
    marked = diverged[:: len(diverged) // _MOST_MARKS + 1]

    def draw(own: Axes, i: int, j: int) -> list[Any]:
        table = table_of([numbers[i], numbers[j]], [edges[i], edges[j]], weights)
        # The fourth root shows the thin parts, where a funnel's neck is.
        shade = np.ma.masked_equal(table.T, 0) ** 0.25
        own.pcolormesh(edges[i], edges[j], shade, cmap="Blues", vmin=0, rasterized=True)
        panels.label(own, shown.names[i], shown.names[j])
        look = {"markersize": 3, "alpha": 0.7, "label": _divergences(len(diverged), len(marked))}
        return own.plot(entries[i][marked], entries[j][marked], "oC3", markeredgewidth=0, **look)

    if count == 2:
        axes = first = panels.one_panel(ax, (5, 4), shown.note)
        marks = draw(first, 0, 1)
    else:
        axes = _square(ax, shown)
        for column, row in itertools.combinations(range(count), 2):
            marks = draw(axes[row, column], column, row)
        for i, name in enumerate(shown.names):
            draw_densities(axes[i, i], {"": draws}, name)
            axes[i, i].set(yticks=[], ylabel="")
        _share_labels(axes)
        first = axes[0, 0]
    if len(diverged):
        panels.legend(first, marks, above=True)
    return axes


@in_own_precision
def contours(
    draws: Any,
    names: Names = None,
    *,
    ax: Axes = None,
    masses: Sequence[float] = (0.5, 0.8, 0.95, 0.99),
    color: Any = None,
) -> Axes:
    """The smallest regions of two entries that hold each of `masses`.

    A grid's are at its own points, and other draws' come from a kernel estimate. With a `color`
    they are lines alone, to lay over another plot.
    """
    draws, wanted = as_draws(draws), np.unique(as_numbers("masses", masses))[::-1]
    if not (len(wanted) and wanted[-1] > 0 and wanted[0] < 1):
        raise ValueError(f"masses must be above 0 and below 1, got {masses}.")
    shown = _two_or_more(draws, names, 2, 2)
    picks = [picker(draws.cloud.values, name) for name in shown.names]
    joint = draws.report.joint_density(draws.cloud, picks)
    if min(joint.density.shape) < 2:
        raise ValueError(f"Contours need both of {shown.names} to vary.")
    levels, which = np.unique(joint.levels(wanted), return_index=True)
    ax, table = panels.one_panel(ax, (5, 4), shown.note), (joint.x, joint.y, joint.density.T)
    if is_first := color is None:
        shades = optional("matplotlib", "plot").colormaps["Blues"](
            np.linspace(0.1, 0.55, len(levels))
        )
        ax.contourf(*table, [*levels, 2 * joint.density.max()], colors=shades)
    limits = [ax.get_xlim(), ax.get_ylim()] if ax.has_data() and not is_first else None
    lines = ax.contour(*table, levels, colors=["C0" if is_first else color], linewidths=0.8)
    region = joint.density >= joint.levels([max(_SHOWN_MASS, wanted[0])])[0]
    ends = [
        (x[held].min(), x[held].max())
        for x, held in ((joint.x, region.any(1)), (joint.y, region.any(0)))
    ]
    for i, set_limits in enumerate((ax.set_xlim, ax.set_ylim)):
        both = [*ends[i], *(limits[i] if limits else ())]
        margin = 0 if limits else np.ptp(both) / 50
        set_limits(min(both) - margin, max(both) + margin)
    if is_first:
        texts = {level: f"{100 * wanted[i]:g}%" for level, i in zip(levels, which, strict=True)}
        ax.clabel(lines, fmt=texts, fontsize="small", colors="0.2")
    panels.label(ax, *shown.names)
    return ax


def _two_or_more(draws: Draws, names: Names, by_default: int, most: int) -> Shown:
    shown = choose([draws], names, by_default, most)
    if len(set(shown.names)) < max(2, len(shown.names)):
        raise ValueError(f"This plot needs two entries or more, all different; got {shown.names}.")
    return shown


def _divergences(count: int, marked: int) -> str:
    return f"divergences: {count:,}" + f" ({marked:,} shown)" * (marked < count)


def _square(ax: Axes, shown: Shown) -> np.ndarray:
    count = len(shown.names)
    if ax is None:
        ax = panels.new_axes(count, count, (1 + 1.8 * count, 0.8 + 1.7 * count), shown.note)
    axes = panels.given_axes(ax, count**2).reshape(count, count)
    for unused in axes[np.triu_indices(count, 1)]:
        unused.set_visible(False)
    return axes


def _share_labels(axes: np.ndarray) -> None:
    last = len(axes) - 1
    for row, column in zip(*np.tril_indices(len(axes)), strict=True):
        own = axes[row, column]
        if row < last:
            own.set(xlabel="", xlim=axes[last, column].get_xlim())
        if column:
            own.set_ylabel("")
        own.tick_params(labelbottom=row == last, labelleft=not column)
