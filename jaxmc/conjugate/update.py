"""The result of a conjugate update, and the inputs that all updates share.

Each formula is written once, for either array library. Known values go through NumPy in float64,
with nothing to compile and no digits lost to an offset; traced ones go through JAX.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any, Generic, TypeVar

import jax
import numpy as np

from jaxmc.compilation import array_settings
from jaxmc.dist.arguments import Array, Rule, broadcast, numbers
from jaxmc.dist.base import Distribution, Shape
from jaxmc.failure import InferenceError
from jaxmc.trees import PyTree, is_traced

Posterior = TypeVar("Posterior", bound=Distribution)


@jax.tree_util.register_pytree_node_class
class Update(Generic[Posterior]):
    """A posterior, with what follows from it. A Gibbs step pays for the posterior alone."""

    def __init__(
        self,
        posterior: Posterior,
        predict: Callable[..., Any],
        predictive: Callable[[], Any],
        log_evidence: Callable[[], Array],
    ) -> None:
        self.posterior, self._predict = posterior, predict
        self._find_predictive, self._find_log_evidence = predictive, log_evidence

    @cached_property
    def predictive(self) -> Any:
        """The distribution of one new observation."""
        with array_settings():
            return self._find_predictive()

    def predict(self, *arguments: Any, **named: Any) -> Any:
        """`predictive` for other trials, exposure, sd or rows of X."""
        with array_settings():
            return self._predict(self.posterior, *arguments, **named)

    @property
    def log_evidence(self) -> Array:
        """The log marginal likelihood of the data, with every constant included."""
        if self._log_evidence is None:
            raise InferenceError("An improper prior has no evidence. Pass a proper prior=.")
        return self._log_evidence

    @cached_property
    def _log_evidence(self) -> Array:
        with array_settings(), np.errstate(all="ignore"):
            return self._find_log_evidence()

    def __repr__(self) -> str:
        return f"Update(posterior={self.posterior})"

    def tree_flatten(self) -> tuple[PyTree, Any]:
        return (self.posterior, self.predictive, self._log_evidence), self._predict

    @classmethod
    def tree_unflatten(cls, predict: Any, children: PyTree) -> "Update[Any]":
        self = object.__new__(cls)
        self._predict, (self.posterior, self.predictive, self._log_evidence) = predict, children
        return self

    def __reduce__(self) -> Any:
        return self.tree_unflatten, self.tree_flatten()[::-1]


def as_prior(
    prior: Any, family: type[Posterior], single: bool = False, hint: str = ""
) -> Posterior:
    if not isinstance(prior, family):
        if isinstance(prior, Update):
            hint = " Pass its .posterior."
        raise TypeError(
            f"prior must be an mc.dist.{family.__name__}, got a {type(prior).__name__}.{hint}"
        )
    if single and prior.batch_shape:
        raise ValueError(f"prior must be one distribution, not {prior.batch_shape}: use jax.vmap.")
    return jax.tree.map(_precise, prior)


def given(name: str, value: Any, rule: Rule) -> Array:
    return _precise(numbers(name, value, rule))


def observed(name: str, value: Any, rule: Rule, shape: Shape) -> Array:
    """Data that ends in the prior's `shape`. All axes before those run over observations."""
    value = given(name, value, rule)
    try:
        return broadcast(value, value.shape[: max(value.ndim - len(shape), 0)] + shape)
    except ValueError:
        raise ValueError(
            f"{name} has shape {value.shape}, but must end in the prior's shape {shape}. "
            f"To give the same observations to every prior, pass {name}[:, None]."
        ) from None


def beside(data: Array, name: str, value: Any, rule: Rule) -> Array:
    """A setting of each observation, or one for all of them. It is not broadcast."""
    value = given(name, value, rule)
    ends = zip(value.shape[::-1], data.shape[::-1], strict=False)
    if value.ndim > data.ndim or any(length not in (1, full) for length, full in ends):
        raise ValueError(f"{name} has shape {value.shape}, but the observations {data.shape}.")
    return value


def total(x: Array, shape: Shape) -> Array:
    """The sum over observations, which leaves the prior's `shape`."""
    return x.sum(tuple(range(x.ndim - len(shape))))


def _precise(value: Any) -> Array:
    return value if is_traced(value) else np.asarray(value, float)
