"""The axes of a grid: one for each entry, or each unconstrained coordinate, of a parameter.

A place along an axis is a number from 0 to 1.
"""

import abc
import itertools
from dataclasses import replace
from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxmc.integrate.quadrature.rules import Rule
from jaxmc.model.space import Space
from jaxmc.model.supports import Range, Support
from jaxmc.trees import PyTree, pytree, static


class Axis(abc.ABC):
    rule: Rule

    @property
    def count(self) -> int:
        return self.rule.count

    @abc.abstractmethod
    def at(self, place: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The value at each place, and the log of how fast it changes there."""

    def points(self, index: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Values and log-weights. An index past the end has no weight."""
        inside, index = index < self.count, jnp.minimum(index, self.count - 1)
        value, log_speed = self.at(self.rule.node(index))
        return value, jnp.where(inside, log_speed + jnp.log(self.rule.weight(index)), -jnp.inf)

    def within(self, index: jax.Array, share: jax.Array) -> jax.Array:
        """The place that lies `share` of the way through each cell."""
        return self.rule.edge(index) + share * self.rule.weight(index)

    def place_of(self, mass: jax.Array, q: jax.Array) -> jax.Array:
        """Where the share `q` of the cells' `mass` lies below."""
        below = jax.lax.cummax(jnp.where(mass > 0, jnp.cumsum(mass), 0))
        level = jnp.maximum(q * below[-1], jnp.finfo(mass.dtype).tiny)
        index = jnp.minimum(
            jnp.searchsorted(
                below, level, method="compare_all" if self.count * jnp.size(q) < 2**16 else "scan"
            ),
            self.count - 1,
        )
        return self.within(index, jnp.clip(1 - (below[index] - level) / mass[index], 0, 1))

    def quantile(self, mass: jax.Array, q: jax.Array) -> jax.Array:
        """Within a cell the mass is taken to lie evenly."""
        first, last = self.at(self.rule.node(jnp.array([0, self.count - 1])))[0]
        return self.at(self.place_of(mass, jnp.where(first > last, 1 - q, q)))[0].astype(float)

    def with_rule(self, rule: Rule) -> Self:
        return replace(self, rule=rule)  # type: ignore[type-var]


@pytree
class Listed(Axis):
    """The values of a discrete entry, each of weight one."""

    values: Any
    rule: Rule = static()

    def at(self, place: jax.Array) -> tuple[jax.Array, jax.Array]:
        return self.values[(place * self.count).astype(int)], jnp.full(
            place.shape, jnp.log(self.count)
        )

    def within(self, index: jax.Array, share: jax.Array) -> jax.Array:
        return self.rule.node(index)

    def with_rule(self, rule: Rule) -> Self:
        return self


@pytree
class Bounded(Axis):
    """Even on the user's scale. `inner` is the range of floats strictly inside the support."""

    low: jax.Array
    high: jax.Array
    inner: tuple[jax.Array, jax.Array]
    rule: Rule = static()

    def at(self, place: jax.Array) -> tuple[jax.Array, jax.Array]:
        width = self.high - self.low
        value = jnp.where(place < 0.5, self.low + width * place, self.high - width * (1 - place))
        return jnp.clip(value, *self.inner), jnp.full(place.shape, jnp.log(width))


@pytree
class Stretched(Axis):
    """Over `centre + scale * sinh(u)` in unconstrained space, so that far tails take few points."""

    low: jax.Array  # Of u.
    high: jax.Array
    centre: jax.Array
    scale: jax.Array
    support: Range
    rule: Rule = static()

    def free_at(self, place: jax.Array) -> jax.Array:
        return self.centre + self.scale * jnp.sinh(self.low + (self.high - self.low) * place)

    def at(self, place: jax.Array) -> tuple[jax.Array, jax.Array]:
        constrain = jnp.vectorize(lambda free: self.support.constrain(free[None]))
        value, log_jacobian = constrain(self.free_at(place))
        width = self.high - self.low
        return value, log_jacobian + jnp.log(
            self.scale * width * jnp.cosh(self.low + width * place)
        )


def by_parameter(space: Space, per_axis: list[Any]) -> list[tuple[Support, list[Any]]]:
    items = iter(per_axis)
    return [(s, list(itertools.islice(items, s.size))) for _, s in space.supports]


def position_of(space: Space, entries: list[jax.Array]) -> tuple[PyTree, Any]:
    """From one value of each axis; with the log Jacobian of supports that couple their entries."""
    leaves, terms = [], []
    for support, own in by_parameter(space, entries):
        vector = jnp.asarray(own, support.dtype(space.dtype))
        value, term = (
            (vector.reshape(support.shape), 0)
            if support.is_entrywise
            else support.constrain(vector)
        )
        leaves.append(value)
        terms.append(term)
    return jax.tree.unflatten(jax.tree.structure(space.shapes), leaves), sum(terms)
