"""Whether weights can be trusted, and whether a model reproduces its data."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.draws.draws import Draws
from jaxmc.draws.entries import picker
from jaxmc.draws.joint import edges_for, weights_of
from jaxmc.model.data import as_numbers
from jaxmc.plot import panels
from jaxmc.plot.panels import Axes
from jaxmc.plot.selection import as_draws, some_draws, values_of
from jaxmc.precision import in_own_precision
from jaxmc.trees import named_leaves

_BINS = 50
_LIGHTEST = -4  # In powers of ten of the mean weight.
_REPLICAS = 1000
_MOST_NUMBERS = 2**23
_CDF_POINTS = 300


def weights(draws: Draws, *, ax: Axes = None) -> Axes:
    """Which sizes of weight the draws have, and which sizes hold the weight.

    If most of the weight is in a few draws at the far right, the estimates rest on those few.
    """
    draws = as_draws(draws)
    if draws.weighting is None:
        raise ValueError("These draws all have the same weight, so there is nothing to plot.")
    size = draws.cloud.size
    shares = weights_of(draws.weighting, size)
    powers = np.log10(np.fmax(shares * size, 10.0**_LIGHTEST))
    span = powers.min() - 0.01, powers.max() + 0.01
    ax, artists = panels.one_panel(ax), []
    for i, (label, each) in enumerate([("draws", None), ("weight", shares)]):
        heights, edges = np.histogram(powers, _BINS, span, weights=each)
        look = {"color": f"C{i}", "alpha": 0.5, "label": f"share of the {label}"}
        artists.append(ax.stairs(heights / heights.sum(), 10**edges, fill=True, **look))
    ax.set_xscale("log" if span[1] - span[0] > 1 else "linear")
    title = f"{1 / (shares @ shares):,.0f} effective of {size:,}; largest {shares.max():.2g} of all"
    if (k := getattr(draws.report, "pareto_k", None)) is not None:
        title += f"; Pareto k {k:.2f}"
    clipped = " (the first bar holds all lighter ones)" * bool(powers.min() <= _LIGHTEST)
    panels.label(ax, f"weight / mean weight{clipped}", title=title)
    panels.legend(ax, artists)
    return ax


@in_own_precision
def predictive(
    replicas: Draws,
    observed: Any,
    *,
    name: str | None = None,
    statistic: Callable[[jax.Array], jax.Array] | None = None,
    ax: Axes = None,
) -> Axes:
    """A posterior predictive check: the data's distribution function among its replicas'.

    Args:
        replicas: From `draws.predictive(key, simulate)`.
        observed: The data, shaped like one replica.
        name: Which part to check, if `simulate` returns several.
        statistic: Instead, show this function of one data set, such as `jnp.max`, with the
            chance that a replica's is at least the data's.
    """
    replicas = as_draws(replicas).as_sample()
    leaves = [own for own, _ in named_leaves(replicas.cloud.values)]
    if name is None and len(leaves) > 1:
        raise ValueError(f"The replicas hold {leaves}: choose one with name=.")
    name = leaves[0] if name is None else name
    new = picker(replicas.values, name)(replicas.values)
    data = as_numbers("observed", observed[name] if isinstance(observed, dict) else observed)
    if data.shape != new.shape[2:] or not data.size:
        raise ValueError(f"observed has shape {data.shape}, and one replica {new.shape[2:]}.")
    if statistic is None:
        count = int(np.clip(_MOST_NUMBERS // data.size, 20, _REPLICAS))
        rows = values_of(replicas, name, some_draws(replicas, count)).reshape(count, -1)
        return _distributions(panels.one_panel(ax), rows.astype(float), data.ravel(), name)
    shares = weights_of(replicas.weighting, replicas.cloud.size)
    own = np.asarray(statistic(jnp.asarray(data)))
    if own.shape:
        raise ValueError(f"statistic must give one number for a data set, got shape {own.shape}.")
    values = np.ravel(replicas.cloud._replace(values=new).map(statistic))
    title = getattr(statistic, "__name__", "statistic").replace("<lambda>", "statistic")
    return _histogram(panels.one_panel(ax), values, shares, own, title)


def _distributions(ax: Axes, rows: np.ndarray, data: np.ndarray, name: str) -> Axes:
    rows, data = np.sort(rows, axis=1), np.sort(data).astype(float)
    low = min(data[0], np.nanquantile(rows[:, 0], 0.05, method="lower"))
    high = max(data[-1], np.nanquantile(rows[:, -1], 0.95, method="higher"))
    at_data = np.quantile(data, np.linspace(0, 1, _CDF_POINTS), method="nearest")
    margin = (high - low) / 50 or 0.5
    x = np.union1d(np.linspace(low - margin, high + margin, _CDF_POINTS), at_data)
    below = np.stack([row.searchsorted(x, "right") for row in [data, *rows]]) / len(data)
    band = panels.bands(ax, x, below[1:], "replicas", step="post")
    line = ax.step(x, below[0], "k", where="post", linewidth=1.2, label="observed")
    panels.label(ax, "value" if name == "x" else name, "share at or below")
    panels.legend(ax, [*line, band])
    return ax


def _histogram(ax: Axes, values: np.ndarray, shares: np.ndarray, own: Any, title: str) -> Axes:
    edges = edges_for(values, shares, _BINS)
    heights = np.histogram(values.astype(float), edges, weights=shares)[0]
    bars = ax.stairs(heights, edges, fill=True, alpha=0.5, label="replicas")
    line = ax.axvline(float(own), color="k", label="observed")
    chance = shares[values >= own].sum()
    panels.label(ax, title, "probability", f"P(replica ≥ observed) = {chance:.3f}")
    panels.legend(ax, [line, bars])
    return ax
