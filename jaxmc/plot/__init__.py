"""Plots for thousands of chains, with matplotlib.

Each takes `Draws`, a fit, or arrays with leading `(chain, draw)` axes. `names` is a parameter such
as `"beta"`, an entry such as `"beta[0]"`, or a list of them. `ax` is an axes for each panel, and by
default a new figure's. One panel returns its axes, and several an array of them.
"""

from jaxmc.plot.chains import autocorrelation, rank, trace
from jaxmc.plot.checks import predictive, weights
from jaxmc.plot.joint import contours, pair
from jaxmc.plot.marginals import compare, density, forest

__all__ = [
    "autocorrelation",
    "compare",
    "contours",
    "density",
    "forest",
    "pair",
    "predictive",
    "rank",
    "trace",
    "weights",
]
