"""How chains mix: bands over all of them, and the few that look worst."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxmc.diagnostics.columns import standardize
from jaxmc.diagnostics.mixing import FEWEST_DRAWS, autocovariance
from jaxmc.draws.chains import ChainReport
from jaxmc.failure import whole_number
from jaxmc.plot import panels
from jaxmc.plot.panels import Axes
from jaxmc.plot.selection import Names, as_draws, choose, values_of

_FEW_CHAINS = 8  # Up to so many are all drawn.
_MOST_BAND_POINTS = 2000
_WORST_COLOURS = ("C3", "C1", "C2", "C4", "C5", "C6", "C8", "C9")


class _Curves(NamedTuple):
    x: np.ndarray
    rows: np.ndarray  # One for each chain.
    badness: np.ndarray


def trace(draws: Any, names: Names = None, *, ax: Axes = None, worst: int = 3) -> Axes:
    """The middle 50% and 90% of the chains at each draw, and the `worst` few chains.

    Those are the ones whose mean or spread is furthest from the usual. Up to eight chains are all
    drawn instead.
    """

    def curves(x: np.ndarray) -> _Curves:
        return _Curves(np.arange(x.shape[1]), x, _oddness(x))

    axes, shown = _draw(draws, names, ax, worst, curves, linewidth=0.7)
    for own, name in zip(axes, shown, strict=True):
        panels.label(own, "draw", name)
    return panels.returned(axes)


def rank(
    draws: Any, names: Names = None, *, ax: Axes = None, worst: int = 3, bins: int = 10
) -> Axes:
    """Each chain's share of the draws in `bins` equal ranges of pooled rank, over the even share.

    Chains that mix lie about one. The bands and the `worst` chains are as in `trace`.
    """
    bins = whole_number("bins", bins, minimum=2)

    def curves(x: np.ndarray) -> _Curves:
        shares = rank_counts(x, bins) * (bins / x.shape[1])
        rows = np.column_stack([shares, shares[:, -1]])
        return _Curves(np.linspace(0, 1, bins + 1), rows, ((shares - 1) ** 2).sum(1))

    axes, shown = _draw(draws, names, ax, worst, curves, step="post")
    for own, name in zip(axes, shown, strict=True):
        own.axhline(1, color="0.3", linewidth=0.6, linestyle=":")
        own.set_ylim(bottom=0)
        panels.label(own, f"rank of {name}", "share / even share")
    return panels.returned(axes)


def autocorrelation(
    draws: Any, names: Names = None, *, ax: Axes = None, worst: int = 3, max_lag: int = 40
) -> Axes:
    """Bands over the chains' own autocorrelations, and the `worst` few, which are the slowest.

    A chain that never moves counts as fully correlated.
    """
    max_lag = whole_number("max_lag", max_lag)

    def curves(x: np.ndarray) -> _Curves:
        rows = _autocorrelations(x, min(max_lag, x.shape[1] // 2))
        return _Curves(np.arange(rows.shape[1]), rows, np.nan_to_num(rows.sum(1), nan=np.inf))

    axes, shown = _draw(draws, names, ax, worst, curves)
    for own, name in zip(axes, shown, strict=True):
        own.axhline(0, color="0.3", linewidth=0.6, linestyle=":")
        panels.label(own, "lag", f"autocorrelation of {name}")
    return panels.returned(axes)


def rank_counts(x: np.ndarray, bins: int) -> np.ndarray:
    """`(chain, bin)`. Ties are broken at random, so discrete chains that mix look even too."""
    flat = x.ravel()
    ordered = np.sort(flat)
    edges = ordered[-(-np.arange(1, bins) * flat.size // bins)]
    which = edges.searchsorted(flat, "right")
    for value in np.unique(edges):
        first, stop = (ordered.searchsorted(value, side) for side in ("left", "right"))
        if stop - first > 1:
            tied = np.isnan(flat) if np.isnan(value) else flat == value
            ranks = first + np.random.default_rng(0).permutation(stop - first)
            which[tied] = ranks * bins // flat.size
    cells = which.reshape(x.shape) + bins * np.arange(len(x))[:, None]
    return np.bincount(cells.ravel(), minlength=bins * len(x)).reshape(len(x), bins)


def _draw(
    draws: Any,
    names: Names,
    ax: Axes,
    worst: int,
    curves: Callable[[np.ndarray], _Curves],
    step: str | None = None,
    linewidth: float = 1,
) -> tuple[np.ndarray, list[str]]:
    draws, worst = as_draws(draws), whole_number("worst", worst, minimum=0)
    if not isinstance(draws.report, ChainReport) or draws.weighting is not None:
        raise ValueError(
            "This plot is about unweighted Markov chains, and these draws are not. Use "
            "mc.plot.density, or mc.plot.weights."
        )
    shown = choose([draws], names, panels.PANELS_BY_DEFAULT, panels.MOST_PANELS)
    if draws.num_draws < FEWEST_DRAWS:
        raise ValueError(f"This plot needs {FEWEST_DRAWS} draws a chain, got {draws.num_draws}.")
    axes = panels.panels(ax, shown, most_columns=2)
    style = {"linewidth": linewidth, "drawstyle": f"steps-{step}" if step else "default"}
    for own, name in zip(axes, shown.names, strict=True):
        values = values_of(draws, name)
        with np.errstate(all="ignore"):
            x, rows, badness = curves(values if values.dtype.kind == "f" else values.astype(float))
        if len(rows) <= _FEW_CHAINS:
            artists, chains = [], {i: f"C{i}" for i in range(len(rows))}
        else:
            some = slice(None, None, len(x) // _MOST_BAND_POINTS + 1)
            artists = [panels.bands(own, x[some], rows[:, some], f"{len(rows):,} chains", step)]
            order = np.argsort(-badness, kind="stable")[:worst]
            chains = {c: _WORST_COLOURS[i % len(_WORST_COLOURS)] for i, c in enumerate(order)}
        for i, (chain, colour) in enumerate(chains.items()):
            # Lines go behind the bands, which they would hide; the worst is in front of the rest.
            depth = 0.9 - i / (len(chains) + 1)
            look = {"color": colour, "label": f"chain {chain}", "zorder": depth}
            artists += own.plot(x, rows[chain], **style, **look)
        own.margins(x=0)
        panels.legend(own, artists[:_FEW_CHAINS], above=True)
    return axes, shown.names


def _oddness(x: np.ndarray) -> np.ndarray:
    """For each chain, the larger robust z-score of its mean and of its log sd."""
    scaled = (x - np.nanmedian(x[:, -1])) / (np.nanmedian(abs(x[:, -1] - x[:, 0])) or 1)
    figures = np.stack([scaled.mean(1), np.log((scaled - scaled[:, :1]).std(1))])
    distance = np.nan_to_num(abs(figures - np.nanmedian(figures, 1, keepdims=True)), nan=np.inf)
    usual = np.maximum(np.median(distance, 1, keepdims=True), 1e-6)
    return np.fmax(*(distance / usual))


def _autocorrelations(x: np.ndarray, max_lag: int) -> np.ndarray:
    covariance = autocovariance(standardize(x[:, :, None])[0][:, None])[:, : max_lag + 1]
    return np.where(covariance[:, :1] == 0, 1, covariance / covariance[:, :1])
