"""One entry at a time: densities and intervals, of one result or of several."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxmc.approximate.gaussian import Gaussian
from jaxmc.draws.density import Density
from jaxmc.draws.draws import Draws
from jaxmc.draws.entries import picker
from jaxmc.failure import real_number
from jaxmc.plot import panels
from jaxmc.plot.panels import Axes
from jaxmc.plot.selection import Names, as_draws, as_labelled, choose, some_draws, values_of

_ROWS_BY_DEFAULT, _MOST_ROWS = 40, 500
_TAIL = 1e-3
_ENOUGH_DRAWS = 2**18  # To place a 5% quantile within 0.005 sd, which is less than a pixel.
_LINE_STYLES = ("-", "--", "-.", ":")


def density(draws: Any, names: Names = None, *, ax: Axes = None) -> Axes:
    """`draws.density` of each entry, which honours weights; stems for a discrete one."""
    draws = as_draws(draws)
    shown = choose([draws], names, panels.PANELS_BY_DEFAULT, panels.MOST_PANELS)
    axes = panels.panels(ax, shown)
    for own, name in zip(axes, shown.names, strict=True):
        draw_densities(own, {"": draws}, name)
    return panels.returned(axes)


def compare(results: Mapping[str, Any], names: Names = None, *, ax: Axes = None) -> Axes:
    """The densities of several results in each panel, as from `{"grid": a, "MCMC": b}`."""
    labelled = as_labelled(results)
    shown = choose(list(labelled.values()), names, panels.PANELS_BY_DEFAULT, panels.MOST_PANELS)
    axes = panels.panels(ax, shown, most_columns=2)
    artists = [draw_densities(own, labelled, n) for own, n in zip(axes, shown.names, strict=True)]
    panels.legend(axes[0], artists[0])
    return panels.returned(axes)


def forest(draws: Any, names: Names = None, *, ax: Axes = None, mass: float = 0.9) -> Axes:
    """A row for each entry, with its median and the intervals that hold 50% and `mass`.

    `draws` may be a dict of several `Draws`, which then share each row.
    """
    if not 0.5 <= real_number("mass", mass) <= 1:
        raise ValueError(f"mass must be from 0.5 to 1, got {mass}.")
    is_several = isinstance(draws, Mapping) and any(
        isinstance(x, Draws | Gaussian) for x in draws.values()
    )
    labelled = as_labelled(draws if is_several else {"": draws})
    shown = choose(list(labelled.values()), names, _ROWS_BY_DEFAULT, _MOST_ROWS)
    rows, levels = np.arange(len(shown.names)), [(1 - mass) / 2, 0.25, 0.5, 0.75, (1 + mass) / 2]
    figures = [_quantiles(own, shown.names, levels) for own in labelled.values()]
    height = 1 + len(rows) * (0.12 + 0.09 * len(labelled))
    ax, artists = panels.one_panel(ax, (6, height + 0.3 * is_several), shown.note), []
    for i, (label, (far, low, median, high, top)) in enumerate(zip(labelled, figures, strict=True)):
        y = rows + 0.7 * ((i + 0.5) / len(labelled) - 0.5)
        ax.hlines(y, far, top, f"C{i}", linewidth=1)
        artists.append(ax.hlines(y, low, high, f"C{i}", linewidth=3, label=label))
        ax.plot(median, y, "o", color=f"C{i}", markerfacecolor="white", markersize=4)
    ax.set_yticks(rows, shown.names, **panels.PLAIN)
    ax.set_ylim(len(rows) - 0.4, -0.6)
    panels.label(ax, f"median, 50% and {100 * mass:g}% intervals")
    if is_several:
        panels.legend(ax, artists, above=True)
    return ax


def draw_densities(ax: Axes, results: dict[str, Draws], name: str) -> list[Any]:
    artists, ends = [], []
    for i, (label, draws) in enumerate(results.items()):
        found, look = draws.density(name), {"color": f"C{i}", "label": label}
        x, y = (np.asarray(side, float) for side in found)
        if is_discrete := _is_discrete(draws, name, found):
            gap = np.diff(x).min() if len(x) > 1 else 1
            x = x + 0.5 * gap * ((i + 0.5) / len(results) - 0.5)
            ax.locator_params("x", integer=gap >= 1)
            ax.vlines(x, 0, y, f"C{i}")
            artists += ax.plot(x, y, "o", markersize=4, **look)
            continue
        artists += ax.plot(x, y, linestyle=_LINE_STYLES[i % len(_LINE_STYLES)], **look)
        if len(results) == 1:
            ax.fill_between(x, y, color="C0", alpha=0.25, linewidth=0)
        below = np.append(0, np.cumsum(np.diff(x) * (y[1:] + y[:-1])))
        ends += np.interp([_TAIL, 1 - _TAIL], below / below[-1], x).tolist()
    if ends:  # A grid reaches far beyond the mass.
        margin = np.ptp(ends) / 20
        ax.set_xlim(min(ends) - margin, max(ends) + margin)
    ax.set_ylim(bottom=0)
    panels.label(ax, name, "probability" if is_discrete else "density")
    return artists


def _is_discrete(draws: Draws, name: str, found: Density) -> bool:
    """Then the density lists the very values of the draws, with masses that sum to one."""
    is_mass = abs(np.sum(found.density, dtype=float) - 1) < 1e-4
    return bool(is_mass and np.isin(found.x, values_of(draws, name)).any())


def _quantiles(draws: Draws, names: list[str], levels: list[float]) -> np.ndarray:
    """`(level, entry)`."""
    if draws.report.is_sample and draws.cloud.size > _ENOUGH_DRAWS:
        which = some_draws(draws, _ENOUGH_DRAWS)
        few = Draws([values_of(draws, name, which)[None] for name in names])
        return np.stack(few.quantile(levels), axis=1)
    if draws.report.is_sample:
        own = Draws([values_of(draws, name) for name in names], weighting=draws.weighting)
        return np.stack(own.quantile(levels), axis=1)
    # With two axes in front, the levels stand where draws would.
    found = jax.tree.map(lambda x: np.asarray(x)[None], draws.quantile(levels))
    return np.stack([picker(found, name)(found)[0] for name in names], axis=1)
