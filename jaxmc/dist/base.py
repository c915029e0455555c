"""What all distributions share: they are pytrees, and their public methods are compiled."""

import abc
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.compilation import array_settings
from jaxmc.dist.arguments import default_float, PROBABILITY, Array, Rule, broadcast, common_shape, known, numbers
from jaxmc.failure import as_shape
from jaxmc.model.data import as_numbers
from jaxmc.randomness import as_key, fast_key
from jaxmc.trees import Key, PyTree, is_traced

Shape = tuple[int, ...]

_MASS = Rule(lambda x: (x > 0) & (x <= 1), "above 0 and at most 1")


class Distribution(abc.ABC):
    """One distribution, or a batch of them where the parameters are arrays."""

    # Subclasses write the private methods, which see parameters and values as JAX arrays.

    # The parameters to show, each with its number of axes beyond the batch. The first is stored.
    _parameters: ClassVar[dict[str, int]]

    def __init_subclass__(cls) -> None:
        # Rebuilding skips `__init__`, whose checks do not suit what JAX may put in the leaves.
        jax.tree_util.register_pytree_node(
            cls,
            lambda self: (tuple(vars(self).values()), tuple(vars(self))),
            lambda names, leaves: cls._of(**dict(zip(names, leaves, strict=True))),
        )

    @property
    def batch_shape(self) -> Shape:
        name, axes = next(iter(self._parameters.items()))
        shape: Shape = getattr(self, name).shape
        return shape[: len(shape) - axes]

    def sample(self, key: Key, shape: int | Shape = ()) -> PyTree:
        """Independent draws, with the axes `(*shape, *batch_shape)` and then those of a value."""
        return _draw(self, as_key(key), as_shape(shape))

    def log_prob(self, x: Any) -> jax.Array:
        """The log-density or log-mass at `x`; -inf outside the support."""
        return _compiled(type(self)._log_prob)(self, self._as_value(x))

    def mean(self) -> PyTree:
        """Infinite where the integral diverges, and NaN where it is undefined."""
        return _compiled(type(self)._mean)(self)

    def sd(self) -> PyTree:
        """The standard deviation of each entry of a value."""
        return _compiled(type(self)._sd)(self)

    def finest_sd(self) -> PyTree:
        """The spread that floats must resolve: of each entry, given those it is tied to."""
        return _compiled(type(self)._finest_sd)(self)

    def __repr__(self) -> str:
        def text(value: Any) -> str:
            if is_traced(value):
                return repr(value)
            return np.array2string(np.asarray(value), separator=", ")

        with np.printoptions(threshold=16, formatter={"all": "{:.7g}".format}):
            listed = ", ".join(f"{name}={text(getattr(self, name))}" for name in self._parameters)
        return f"{type(self).__name__}({' '.join(listed.split())})"

    @classmethod
    def _of(cls, **stored: Any) -> Self:
        """From stored values, just as they are."""
        self = object.__new__(cls)
        vars(self).update(sorted(stored.items()))
        return self

    @classmethod
    def _from(cls, **stored: Array) -> Self:
        """From stored values that need broadcasting, but no checks."""
        self = cls._of()
        self._store(**stored)
        return self

    def _store(self, **stored: Array) -> None:
        """Give all the same batch axes, so that `vmap` can add or remove one.

        A matrix's `factor` that the batch shares gets axes of length one, not copies.
        """
        batches = {
            name: x.shape[: x.ndim - (2 if name == "factor" else self._parameters.get(name, 0))]
            for name, x in stored.items()
        }
        batch = common_shape(type(self).__name__, batches)
        for name in sorted(stored):
            x, own = stored[name], batches[name]
            if own != batch:
                full = (1,) * (len(batch) - len(own)) + own if name == "factor" else batch
                x = broadcast(x, full + x.shape[len(own) :])
            setattr(self, name, x)

    def _as_value(self, x: Any) -> PyTree:
        return as_array(x)

    @abc.abstractmethod
    def _sample(self, key: Key, shape: Shape) -> PyTree:
        """Here `shape` includes the batch."""

    @abc.abstractmethod
    def _log_prob(self, x: Any) -> jax.Array: ...

    @abc.abstractmethod
    def _mean(self) -> PyTree: ...

    @abc.abstractmethod
    def _sd(self) -> PyTree: ...

    def _finest_sd(self) -> PyTree:
        return self._sd()


class Scalar(Distribution):
    """A distribution of one number."""

    def cdf(self, x: Any) -> jax.Array:
        """The probability of a value at or below `x`."""
        return _compiled(type(self)._cdf)(self, self._as_value(x))

    def quantile(self, q: Any) -> jax.Array:
        """The smallest value whose `cdf` is at least `q`."""
        q = known(numbers("q", q, PROBABILITY))
        return self._compiled_quantile(q, 1 - q)

    def interval(self, mass: Any = 0.9) -> tuple[jax.Array, jax.Array]:
        """The `(low, high)` ends of the equal-tailed interval that holds `mass`."""
        tail = (1 - known(numbers("mass", mass, _MASS))) / 2
        return self._compiled_quantile(tail, 1 - tail), self._compiled_quantile(1 - tail, tail)

    def _compiled_quantile(self, below: Array, above: Array) -> jax.Array:
        return _compiled(type(self)._quantile)(self, below, above)

    def _cdf(self, x: jax.Array) -> jax.Array:
        below, above = self._log_tails(x)
        return jnp.where(below < above, jnp.exp(below), 1 - jnp.exp(above))

    def _log_tails(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The log probabilities at or below `x`, and above it. Needed unless `_cdf` is given."""
        raise NotImplementedError

    @abc.abstractmethod
    def _quantile(self, below: jax.Array, above: jax.Array) -> jax.Array:
        """`below + above` is one; the smaller of them has the more digits."""


def as_array(x: Any) -> Array:
    """A value to evaluate at, as floats. NaN is allowed, and gives NaN."""
    if isinstance(x, jax.Array) and x.dtype == default_float():
        return x
    if is_traced(x):
        return jnp.asarray(x, float)
    x = as_numbers("x", x, allow_nan=True)
    return x if x.dtype == default_float() else x.astype(float)


def within(inside: Array, log_prob: jax.Array, *inputs: Array) -> jax.Array:
    """`log_prob` inside the support and -inf outside it, unless an input is NaN."""
    unknown = jnp.isnan(sum(abs(x) for x in inputs))
    return jnp.where(unknown, jnp.nan, jnp.where(inside, log_prob, -math.inf))


@cache
def _compiled(method: Callable[..., Any]) -> Callable[..., Any]:
    return jax.jit(array_settings()(method))


@partial(jax.jit, static_argnums=2)
@array_settings()
def _draw(distribution: Distribution, key: Key, shape: Shape) -> PyTree:
    return distribution._sample(fast_key(key), shape + distribution.batch_shape)
