"""The last step of a method that may have no answer."""

from typing import Any

import jax
import numpy as np

from jaxmc.draws.draws import Draws
from jaxmc.failure import InferenceError, warn_of
from jaxmc.model.target import Target
from jaxmc.trees import is_traced


def deliver(draws: Draws, target: Target | None) -> Draws:
    """Raise or warn, if the values are known. Under `jax.grad` alone they are."""
    draws = draws.drawn_from(target)
    known: Any = draws
    if is_traced(draws) and is_traced(known := jax.lax.stop_gradient(draws)):
        return draws
    if known.problems and (failure := jax.tree.map(np.asarray, known.report).failure()):
        raise InferenceError(failure)
    warn_of(known.problems, stacklevel=4)
    return draws
