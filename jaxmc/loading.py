"""Read saved draws, or those of a checkpoint.

The names of these classes and of their fields are part of the format. A change to any of them needs
a new `encoding.FORMAT_VERSION`, and a maker here that takes the old fields. A new class, or a new
field with a default, needs neither.
"""

import zipfile
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxmc.approximate.gaussian import Approximate
from jaxmc.chains.checkpoint import draws_so_far
from jaxmc.diagnostics.batches import Figures
from jaxmc.diagnostics.scores import Scores
from jaxmc.draws.chains import ChainReport
from jaxmc.draws.cloud import Estimates
from jaxmc.draws.derived import Sampled
from jaxmc.draws.draws import Draws
from jaxmc.draws.independent import Independent
from jaxmc.draws.resampling import Resampled
from jaxmc.draws.reweighting import Reweighted
from jaxmc.draws.running import Overall, RunningReport
from jaxmc.encoding import decode
from jaxmc.failure import local_path
from jaxmc.integrate.abc import Simulation
from jaxmc.integrate.importance import Importance
from jaxmc.integrate.quadrature import accuracy, axes, report, rules, sweep
from jaxmc.integrate.ratios import Tally
from jaxmc.integrate.rejection import Rejection
from jaxmc.integrate.smc import Tempering
from jaxmc.model import supports
from jaxmc.model.bijected import Bijected
from jaxmc.model.discrete import Discrete
from jaxmc.model.space import Space
from jaxmc.model.target import Target

_CLASSES = [
    *(Draws, Scores, Overall, Figures, Estimates, Tally, Sampled),
    *(ChainReport, RunningReport, Independent, Resampled, Reweighted, Approximate),
    *(Importance, Rejection, Tempering, Simulation),
    *(report.Quadrature, report.Stored, sweep.Grid, accuracy.Accuracy, accuracy.Margin),
    *(axes.Listed, axes.Bounded, axes.Stretched),
    *(rules.Midpoint, rules.Trapezoid, rules.Simpson, rules.GaussLegendre),
    *(Space, Discrete, supports.Real, supports.HalfLine, supports.Interval, supports.Simplex),
    *(supports.Ordered, supports.Covariance, supports.Correlation, Bijected),
]
_MAKERS: dict[str, Callable[..., Any]] = {kind.__name__: kind for kind in _CLASSES}
_MAKERS["Target"] = Target.without_density


def load(path: Any) -> Draws:
    """The draws that `draws.save(path)` wrote, or those so far in a `checkpoint=` directory."""
    path = local_path(path)
    if path.is_dir():
        return draws_so_far(path)
    with path.open("rb") as file:
        try:
            with np.lib.npyio.NpzFile(file) as arrays:
                draws: Draws = decode(arrays, _MAKERS)
        except (zipfile.BadZipFile, EOFError, KeyError) as error:
            raise ValueError(
                f"{path} is damaged, or was not written by draws.save: {error}"
            ) from error
    return draws
