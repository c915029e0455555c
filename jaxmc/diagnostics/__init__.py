"""Diagnostics of arrays, pytrees or `Draws`, with leading `(chain, draw)` axes.

They work under `jit`, `vmap` and `grad`. What is undefined, as for constant draws, is NaN.
"""

from jaxmc.diagnostics.pareto import pareto_smooth
from jaxmc.diagnostics.public import (
    autocorrelation,
    ebfmi,
    ess,
    geweke,
    hdi,
    mcse,
    nested_rhat,
    pareto_k,
    rhat,
    suspect_chains,
)

__all__ = [
    "autocorrelation",
    "ebfmi",
    "ess",
    "geweke",
    "hdi",
    "mcse",
    "nested_rhat",
    "pareto_k",
    "pareto_smooth",
    "rhat",
    "suspect_chains",
]
