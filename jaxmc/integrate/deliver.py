"""The last step of a method that may have no answer."""

from typing import Any

import jax
import numpy as np

from jaxmc.draws.draws import Draws
from jaxmc.draws.entries import with_noise
from jaxmc.failure import InferenceError, warn_of
from jaxmc.model.rounding import POINTS, check_rounding, may_be_coarse
from jaxmc.model.target import Target
from jaxmc.precision import start_again_if_advised
from jaxmc.trees import is_traced


def deliver(draws: Draws, target: Target | None) -> Draws:
    """Raise, warn or start again, if the values are known. Under `jax.grad` alone they are."""
    known: Any = jax.lax.stop_gradient(draws) if is_traced(draws) else draws
    problems = [] if is_traced(known) else known.problems
    start_again_if_advised(problems)
    if problems and (failure := jax.tree.map(np.asarray, known.report).failure()):
        raise InferenceError(failure)
    if target is not None and may_be_coarse(target):
        noise = check_rounding(target, known.cloud.typical(POINTS), bool(problems))
        if noise is not None:
            draws = draws.replace(noise=noise)
            problems = problems if is_traced(noise) else with_noise(problems, noise)
    warn_of(problems)
    return draws.drawn_from(target)
