"""From the constraint of a NumPyro site to a support."""

import math
from typing import Any

import numpy as np
from numpyro.distributions import biject_to, constraints

from jaxmc.model import declare
from jaxmc.model.bijected import CONSTRAINTS, Bijected
from jaxmc.model.discrete import discrete
from jaxmc.model.supports import Shape, Support
from jaxmc.trees import is_traced

_OWN = {
    "simplex": declare.simplex,
    "ordered_vector": declare.ordered,
    "positive_definite": declare.covariance,
    "corr_matrix": declare.correlation,
}


def support_of(name: str, constraint: Any, shape: Shape) -> Support:
    if constraint.is_discrete:
        return _discrete(name, constraint, shape)
    if constraint is constraints.real:
        return declare.real(shape)
    if isinstance(
        constraint, constraints.greater_than | constraints.less_than | constraints.interval
    ):
        return _range(constraint, shape)
    kind = _kind(constraint)
    if kind is None:
        raise ValueError(
            f"Site {name!r} has the support {constraint}, which jaxmc cannot map from real "
            "numbers. Reparameterize it, as with numpyro.handlers.reparam."
        )
    if kind in _OWN and len(shape) == constraint.event_dim:
        return _OWN[kind](shape[-1])
    return Bijected(kind, constraint.event_dim, shape, free_shape(constraint, shape))


def free_shape(constraint: Any, shape: Shape) -> Shape:
    return tuple(biject_to(constraint).inverse_shape(shape))


def _kind(constraint: Any) -> str | None:
    if isinstance(constraint, constraints.zero_sum):
        return "zero_sum"
    if constraint is constraints.positive_semidefinite:
        return "positive_definite"
    return next((kind for kind in CONSTRAINTS if constraint is getattr(constraints, kind)), None)


def _range(constraint: Any, shape: Shape) -> Support:
    low = getattr(constraint, "lower_bound", -math.inf)
    high = getattr(constraint, "upper_bound", math.inf)
    if not is_traced((low, high)) and np.all(low == 0) and np.all(high == math.inf):
        return declare.positive(shape)
    return declare.interval(_within(low, shape), _within(high, shape), shape)


def _within(bound: Any, shape: Shape) -> Any:
    """NumPyro pads bounds with axes of length one."""
    return bound if np.ndim(bound) <= len(shape) else bound.reshape(shape)


def _discrete(name: str, constraint: Any, shape: Shape) -> Support:
    if constraint is constraints.boolean:
        return discrete([0, 1], shape)
    if not isinstance(constraint, constraints.integer_interval) or is_traced(constraint):
        raise ValueError(
            f"Site {name!r} is discrete and has no fixed, finite set of values, so it cannot be "
            "enumerated. If it is data, pass it as obs=; otherwise give it constant bounds."
        )
    low, high = int(np.min(constraint.lower_bound)), int(np.max(constraint.upper_bound))
    return discrete(range(low, high + 1), shape)
