"""Stochastic ascent of the evidence lower bound, until the gradient is only noise.

The gradient leaves out the score term, so its variance vanishes as the fit becomes exact (Roeder,
Wu and Duvenaud 2017), and its draws come in opposite pairs.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxmc.approximate.families import Family, FullRank, Step
from jaxmc.model.batch import map_points
from jaxmc.model.target import Target
from jaxmc.normals import standard_normal
from jaxmc.trees import Key, select

_APPROACH_RATE = 0.4
# A slightly flattened target keeps a hierarchical scale from collapsing before the means arrive.
_APPROACH_POWER = 0.8
_LONGEST_APPROACH = 500
_CALM = 0.3  # The mean square of the gradient in the scales.
_CALM_STEPS = 10
_MULTIPLES = [4.0**power for power in (1.5, 0, -0.5, -1.5, -3, -5, -8)]  # Of the natural step.
_FIRST_BLOCK = 20
_SLOWDOWNS = 4
_SLOWER = 0.4
_SWING = 0.5
_EXACT = 1e-5  # The mean square of each entry of the gradient.


class Sums(NamedTuple):
    """Over a block of steps."""

    steps: jax.Array
    gradients: Step
    squares: jax.Array
    products: jax.Array  # Of each gradient with the one before.


class Ascent(NamedTuple):
    family: Family
    memory: Any  # The optimizer's.
    steps: jax.Array
    calm: jax.Array  # Steps in a row in which the approach gained little.
    slowdowns: jax.Array
    rate: jax.Array
    last: Step
    block: Sums
    trace: jax.Array

    @property
    def converged(self) -> jax.Array:
        return self.slowdowns >= _SLOWDOWNS


def ascend(
    key: Key,
    target: Target,
    family: Family,
    guide: FullRank | None,
    optimizer: Any,
    pairs: int,
    max_steps: int,
    only_approach: bool = False,
) -> Ascent:
    """First by natural steps with a line search, then by the optimizer at falling rates.

    A `guide` has made the approach already. The mean then moves in its units, since the family's
    own cannot show the correlations.
    """
    size = len(family.loc)
    rest = Step(jnp.zeros((guide or family).noise_size), jnp.zeros(size), family.no_shear())

    def travel(family: Family, shift: jax.Array) -> jax.Array:
        return (guide or family).offsets(shift[:, None])

    def gradient(family: Family, key: Key, power: Any) -> tuple[Step, jax.Array, jax.Array, Any]:
        noise = standard_normal(key, (family.noise_size, pairs))
        noise = jnp.concatenate([noise, -noise], axis=1)
        offsets, pull_back = jax.vjp(
            lambda step: family.reshaped(step).offsets(noise) + travel(family, step.shift), rest
        )
        free, (height, slope) = family.loc[:, None] + offsets, family.whitened(offsets)
        point = jax.vmap(target.evaluate, -1, -1)(free)
        point = point._replace(gradient=power * point.gradient)
        usable = jnp.isfinite(point.log_density) & jnp.isfinite(point.gradient).all(0)
        (found,) = pull_back(jnp.where(usable, point.gradient - slope, 0) / len(height))
        # With draws beyond the support there may be no other sign that the scales are too wide.
        found = found._replace(stretch=jnp.where(usable.mean() < 0.5, -1, found.stretch))
        excess = jnp.maximum(abs(found.stretch), 1)
        shear = family.tamed(found.shear, excess)
        found = jax.tree.map(jnp.nan_to_num, Step(found.shift, found.stretch / excess, shear))
        odd = (
            noise[:, :pairs],
            jnp.subtract(*jnp.split(jnp.where(usable, point.gradient, jnp.inf), 2, 1)) / 2,
        )
        return found, free, (point.log_density - height).mean(), odd

    def search(family: Family, found: Step, free: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The best multiple of the shift for these draws, and what it gains."""
        multiples = jnp.array([*_MULTIPLES, 0])
        tried = free[:, None] + multiples[:, None] * travel(family, found.shift)[..., None]
        heights = map_points(target.unconstrained_log_density, tried.reshape(size, -1))
        heights = heights.reshape(len(multiples), -1)
        gains = jnp.where(jnp.isfinite(heights[-1]), heights - heights[-1], 0).mean(1)
        gains = jnp.where(jnp.isfinite(gains), gains, -jnp.inf)
        return multiples[gains.argmax()], gains.max()

    def one_step(state: Ascent) -> Ascent:
        family, approaching = state.family, is_approaching(state)
        found, free, elbo, odd = gradient(
            family, jax.random.fold_in(key, state.steps), jnp.where(approaching, _APPROACH_POWER, 1)
        )
        state = state._replace(steps=state.steps + 1, trace=state.trace.at[state.steps].set(elbo))

        def shifted(reshaped: Family, shift: jax.Array) -> Family:
            return replace(reshaped, loc=family.loc + travel(family, shift)[:, 0])

        def approach() -> Ascent:
            multiple, gain = search(family, found, free)
            calm = (gain < 0.1 + size / pairs) & (abs(found.stretch.mean()) < 0.2)
            calm &= (found.stretch**2).mean() < _CALM
            reshaped = family.approached(
                found._replace(stretch=_APPROACH_RATE * found.stretch), *odd
            )
            moved = shifted(reshaped, multiple * found.shift)
            return state._replace(family=moved, calm=jnp.where(calm, state.calm + 1, 0))

        def optimize() -> Ascent:
            bounded = found._replace(shift=found.shift.clip(-3, 3))
            step, memory = optimizer.update(jax.tree.map(jnp.negative, bounded), state.memory, rest)
            step = jax.tree.map(lambda x: x * state.rate, step)
            moved = shifted(family.reshaped(step), step.shift)
            # The approach may have paused on a plateau, beyond which these steps are not stable.
            calm = jnp.where((found.stretch**2).mean() < _CALM, state.calm, 0)
            return _watch(state._replace(family=moved, memory=memory, calm=calm), bounded)

        if guide is not None:
            return optimize()
        return approach() if only_approach else jax.lax.cond(approaching, approach, optimize)

    def is_approaching(state: Ascent) -> jax.Array:
        return (guide is None) & (state.calm < _CALM_STEPS) & (state.steps < _LONGEST_APPROACH)

    def goes_on(state: Ascent) -> jax.Array:
        return (state.steps < max_steps) & (
            is_approaching(state) if only_approach else ~state.converged
        )

    zero, trace = jnp.int32(0), jnp.full(max_steps, jnp.nan, float)
    empty = Sums(zero, rest, jnp.zeros(()), jnp.zeros(()))
    first = Ascent(family, optimizer.init(rest), zero, zero, zero, jnp.ones(()), rest, empty, trace)
    return jax.lax.while_loop(goes_on, one_step, first)


def _watch(state: Ascent, found: Step) -> Ascent:
    """Slow down after a block whose gradients cancel as noise would (Pflug 1990)."""

    def dot(a: Step, b: Step) -> jax.Array:
        return jnp.stack([(x * y).sum() for x, y in zip(a, b, strict=True)]).sum()

    now = Sums(jnp.int32(1), found, dot(found, found), dot(found, state.last))
    steps, total, squares, products = block = jax.tree.map(jnp.add, state.block, now)
    ends = steps >= _FIRST_BLOCK << state.slowdowns
    # Gradients that swing back and forth show a rate that is too high, not a fit that has settled.
    swings = ends & (products < -_SWING * squares)
    drift = 0.05 * steps + 2 * jnp.sqrt(squares / len(found.stretch))
    # The many entries of a shear could hide a drift of the mean.
    settled = ends & ~swings & (dot(total, total) < squares) & (abs(total.shift).max() < drift)
    exact = ends & (squares < _EXACT * len(found.stretch) * steps)
    return state._replace(
        slowdowns=jnp.where(exact, _SLOWDOWNS, state.slowdowns + settled),
        rate=state.rate * jnp.where(settled | swings, _SLOWER, 1),
        last=found,
        block=select(ends, jax.tree.map(jnp.zeros_like, block), block),
    )
