"""Quadrature rules on [0, 1], as functions of a point's index, so that no axis is ever stored.

Each point owns a cell as wide as its weight.
"""

import abc
from dataclasses import dataclass
from functools import cache
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

_LONGEST_PANEL = 256


@dataclass(frozen=True)
class Rule(abc.ABC):
    count: int

    @classmethod
    def of_at_least(cls, count: int) -> Self:
        return cls(count)

    @abc.abstractmethod
    def node(self, index: jax.Array) -> jax.Array: ...

    @abc.abstractmethod
    def weight(self, index: jax.Array) -> jax.Array: ...

    @abc.abstractmethod
    def edge(self, index: jax.Array) -> jax.Array:
        """Where the cell of `index` begins; that of `count` is the end."""

    def coarser(self) -> Self:
        """Enough fewer points to have at least twice the error, for a rule of second order."""
        wanted = max(self.count // 3, min(2 * self.count // 3, 32))
        while (rule := self.of_at_least(wanted)).count >= self.count:
            wanted -= 1
        return rule


class Midpoint(Rule):
    def node(self, index: jax.Array) -> jax.Array:
        return (index + 0.5) / self.count

    def weight(self, index: jax.Array) -> jax.Array:
        return jnp.full(index.shape, 1 / self.count)

    def edge(self, index: jax.Array) -> jax.Array:
        return index / self.count


class Trapezoid(Rule):
    def node(self, index: jax.Array) -> jax.Array:
        return index / (self.count - 1)

    def weight(self, index: jax.Array) -> jax.Array:
        return jnp.where(index % (self.count - 1) == 0, 0.5, 1) / (self.count - 1)

    def edge(self, index: jax.Array) -> jax.Array:
        return jnp.clip((index - 0.5) / (self.count - 1), 0, 1)


class Simpson(Trapezoid):
    @classmethod
    def of_at_least(cls, count: int) -> Self:
        return cls(count | 1)

    def weight(self, index: jax.Array) -> jax.Array:
        return super().weight(index) * (2 + 2 * (index & 1)) / 3

    def edge(self, index: jax.Array) -> jax.Array:
        return jnp.clip((index - (1 + (index & 1)) / 3) / (self.count - 1), 0, 1)


class GaussLegendre(Rule):
    """A long axis is cut into equal panels."""

    @classmethod
    def of_at_least(cls, count: int) -> Self:
        return cls(count + -count % cls(count)._panels)

    def node(self, index: jax.Array) -> jax.Array:
        return self._across_panels(self._table[0], index)

    def weight(self, index: jax.Array) -> jax.Array:
        weights = jnp.asarray(self._table[1])
        return weights[index % len(weights)] / self._panels

    def edge(self, index: jax.Array) -> jax.Array:
        return self._across_panels(self._table[1].cumsum() - self._table[1], index)

    @property
    def _panels(self) -> int:
        return -(-self.count // _LONGEST_PANEL)

    @property
    def _table(self) -> tuple[np.ndarray, np.ndarray]:
        return _legendre(self.count // self._panels)

    def _across_panels(self, table: np.ndarray, index: jax.Array) -> jax.Array:
        return (index // len(table) + jnp.asarray(table)[index % len(table)]) / self._panels


RULES: dict[str, type[Rule]] = {
    "midpoint": Midpoint,
    "trapezoid": Trapezoid,
    "simpson": Simpson,
    "gauss-legendre": GaussLegendre,
}


@cache
def _legendre(count: int) -> tuple[np.ndarray, np.ndarray]:
    nodes, weights = np.polynomial.legendre.leggauss(count)
    return (nodes + 1) / 2, weights / 2
