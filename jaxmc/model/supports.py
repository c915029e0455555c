"""Where parameters live, and the maps to there from unconstrained space."""

import abc
import math
from dataclasses import replace
from typing import Any, ClassVar, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxmc.trees import namespace, pytree, static

Shape: TypeAlias = tuple[int, ...]

# Slack for sums and symmetry in values that were typed in or rounded to float32.
TOLERANCE = 1e-4


class Support(abc.ABC):
    """A set of arrays of one shape, and a smooth bijection onto it from `size` real numbers."""

    shape: Shape
    is_entrywise: ClassVar = False  # Each entry has a coordinate of its own.

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def varies(self) -> np.ndarray:
        """False for entries that are the same everywhere in the set."""
        return np.full(self.shape, self.size > 0)

    def dtype(self, real: np.dtype) -> np.dtype:
        """Of its values, where real numbers have the type `real`."""
        return real

    @abc.abstractmethod
    def constrain(self, free: jax.Array) -> tuple[jax.Array, ArrayLike]:
        """The value at the vector `free`, and the log Jacobian determinant there."""

    @abc.abstractmethod
    def unconstrain(self, value: jax.Array) -> jax.Array:
        """The inverse of `constrain`."""

    @abc.abstractmethod
    def contains(self, value: Any) -> Any:
        """Whether a finite value, or each of a batch of them, is in the interior."""

    @abc.abstractmethod
    def describe(self) -> str:
        """Completes the sentence 'it must be ...'."""


class Range(Support):
    """Each entry lies between two limits."""

    is_entrywise: ClassVar = True

    @property
    @abc.abstractmethod
    def limits(self) -> tuple[Any, Any]: ...

    def entry(self, index: int) -> "Range":
        """The support of one entry alone."""
        own = jax.tree.map(lambda bound: jnp.broadcast_to(bound, self.shape).ravel()[index], self)
        return replace(own, shape=())

    def inner_limits(self, width: Any = 0) -> tuple[jax.Array, jax.Array]:
        """Just inside the limits, by a gap that is negligible beside `width`."""
        limits, precision = jnp.array(self.limits, float), jnp.finfo(jnp.result_type(float))
        gaps = precision.eps * (abs(limits) + width * precision.eps**0.5) + precision.tiny**0.9
        gaps = jnp.where(jnp.isfinite(limits), gaps, 0)
        return limits[0] + gaps[0], limits[1] - gaps[1]


@pytree
class Real(Range):
    shape: Shape = static()

    @property
    def limits(self) -> tuple[Any, Any]:
        return -math.inf, math.inf

    def constrain(self, free: jax.Array) -> tuple[jax.Array, ArrayLike]:
        return free.reshape(self.shape), 0.0

    def unconstrain(self, value: jax.Array) -> jax.Array:
        return value.ravel()

    def contains(self, value: Any) -> Any:
        return True

    def describe(self) -> str:
        return "finite"


@pytree
class HalfLine(Range):
    """Above the bound if `direction` is 1, below it if -1. No bound means zero."""

    bound: Any
    direction: int = static()
    shape: Shape = static()

    @property
    def limits(self) -> tuple[Any, Any]:
        bound = 0.0 if self.bound is None else self.bound
        return (bound, math.inf) if self.direction > 0 else (-math.inf, bound)

    def constrain(self, free: jax.Array) -> tuple[jax.Array, ArrayLike]:
        offset = self.direction * jnp.exp(free).reshape(self.shape)
        return offset if self.bound is None else self.bound + offset, free.sum()

    def unconstrain(self, value: jax.Array) -> jax.Array:
        return jnp.log(self._distance(value)).ravel()

    def contains(self, value: Any) -> Any:
        return (self._distance(value) > 0).all()

    def describe(self) -> str:
        side = "above" if self.direction > 0 else "below"
        return "positive" if self.bound is None else f"{side} {self.bound}"

    def _distance(self, value: Any) -> Any:
        return self.direction * (value if self.bound is None else value - self.bound)


@pytree
class Interval(Range):
    low: Any
    high: Any
    shape: Shape = static()

    @property
    def limits(self) -> tuple[Any, Any]:
        return self.low, self.high

    def constrain(self, free: jax.Array) -> tuple[jax.Array, ArrayLike]:
        free = free.reshape(self.shape)
        width = self.high - self.low
        # Measuring from the nearer bound keeps precision at both ends.
        negative = free < 0
        log_odds = jnp.where(negative, free, -free)
        odds = jnp.exp(log_odds)
        gap = width * odds / (1 + odds)
        value = jnp.where(negative, self.low + gap, self.high - gap)
        return value, jnp.sum(jnp.log(width) + log_odds - 2 * jnp.log1p(odds))

    def unconstrain(self, value: jax.Array) -> jax.Array:
        return (jnp.log(value - self.low) - jnp.log(self.high - value)).ravel()

    def contains(self, value: Any) -> Any:
        return ((value > self.low) & (value < self.high)).all()

    def describe(self) -> str:
        return f"strictly between {self.low} and {self.high}"


@pytree
class Simplex(Support):
    """Stick breaking, under which a Dirichlet's unconstrained coordinates are independent."""

    shape: Shape = static()

    @property
    def size(self) -> int:
        return self.shape[0] - 1

    def constrain(self, free: jax.Array) -> tuple[jax.Array, ArrayLike]:
        logits = free - self._centre(free.dtype)
        log_broken = jax.nn.log_sigmoid(logits)
        log_left = jnp.cumsum(log_broken - logits)
        log_value = jnp.pad(log_broken, (0, 1)) + jnp.pad(log_left, (1, 0))
        return jnp.exp(log_value), log_value.sum()

    def unconstrain(self, value: jax.Array) -> jax.Array:
        left = jax.lax.cumsum(value, reverse=True)[1:]
        return jnp.log(value[:-1]) - jnp.log(left) + self._centre(value.dtype)

    def contains(self, value: Any) -> Any:
        return (value > 0).all() & (abs(value.sum(-1) - 1) < TOLERANCE).all()

    def describe(self) -> str:
        return "positive and sum to 1"

    def _centre(self, dtype: np.dtype) -> np.ndarray:
        """The shift that maps zero to equal shares."""
        return np.log(np.arange(self.size, 0, -1)).astype(dtype)


@pytree
class Ordered(Support):
    shape: Shape = static()

    def constrain(self, free: jax.Array) -> tuple[jax.Array, ArrayLike]:
        return jnp.cumsum(jnp.concatenate([free[:1], jnp.exp(free[1:])])), free[1:].sum()

    def unconstrain(self, value: jax.Array) -> jax.Array:
        return jnp.concatenate([value[:1], jnp.log(jnp.diff(value))])

    def contains(self, value: Any) -> Any:
        return (value[..., 1:] > value[..., :-1]).all()

    def describe(self) -> str:
        return "strictly increasing"


@pytree
class Covariance(Support):
    """Log standard deviations, then the coordinates of the correlation matrix."""

    shape: Shape = static()

    @property
    def size(self) -> int:
        return math.comb(self.shape[0] + 1, 2)

    def constrain(self, free: jax.Array) -> tuple[jax.Array, ArrayLike]:
        k = self.shape[0]
        matrix, log_jacobian = Correlation(self.shape).constrain(free[k:])
        sd = jnp.exp(free[:k])
        return matrix * jnp.outer(sd, sd), log_jacobian + k * math.log(2) + (k + 1) * free[:k].sum()

    def unconstrain(self, value: jax.Array) -> jax.Array:
        sd = jnp.sqrt(jnp.diag(value))
        rest = Correlation(self.shape).unconstrain(value / jnp.outer(sd, sd))
        return jnp.concatenate([jnp.log(sd), rest])

    def contains(self, value: Any) -> Any:
        sd = abs(value.diagonal(0, -2, -1)) ** 0.5
        sd += sd == 0
        return Correlation(self.shape).contains(value / sd[..., None] / sd[..., None, :])

    def describe(self) -> str:
        return "symmetric and positive definite"


@pytree
class Correlation(Support):
    """Partial correlations through tanh (Lewandowski, Kurowicka and Joe 2009)."""

    shape: Shape = static()

    @property
    def size(self) -> int:
        return math.comb(self.shape[0], 2)

    @property
    def varies(self) -> np.ndarray:
        return ~np.eye(self.shape[0], dtype=bool)

    def constrain(self, free: jax.Array) -> tuple[jax.Array, ArrayLike]:
        k = self.shape[0]
        identity = np.eye(k, dtype=free.dtype)
        angle = jnp.zeros(self.shape, free.dtype).at[np.tril_indices(k, -1)].set(free)
        log_sech = math.log(2) - jnp.logaddexp(angle, -angle)
        row_left = jnp.exp(jnp.cumsum(log_sech, axis=1) - log_sech)
        factor = (jnp.tanh(angle) + identity) * row_left
        below = jnp.tril(jnp.matmul(factor, factor.T, precision="highest"), -1)
        powers = np.tril(np.tile(k - np.arange(k), (k, 1)), -1).astype(free.dtype)
        return below + below.T + identity, jnp.sum(powers * log_sech)

    def unconstrain(self, value: jax.Array) -> jax.Array:
        factor = jnp.linalg.cholesky(value)
        rows, columns = np.tril_indices(self.shape[0], -1)
        to_the_right = jax.lax.cumsum(factor**2, axis=1, reverse=True)[rows, columns + 1]
        return jnp.arcsinh(factor[rows, columns] / jnp.sqrt(to_the_right))

    def contains(self, value: Any) -> Any:
        return (
            (abs(value - value.mT) < TOLERANCE).all()
            & (abs(value.diagonal(0, -2, -1) - 1) < TOLERANCE).all()
            & (namespace(value).linalg.eigvalsh(value) > 0).all()
        )

    def describe(self) -> str:
        return "symmetric and positive definite, with ones on the diagonal"


def is_support(node: Any) -> bool:
    return isinstance(node, Support)
