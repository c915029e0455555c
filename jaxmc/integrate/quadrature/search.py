"""Bounds for the axes that have none: around the modes, then wider or narrower by trial."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from jaxmc.approximate.modes import Modes
from jaxmc.diagnostics import weighted
from jaxmc.integrate.quadrature.axes import Axis, Stretched
from jaxmc.integrate.quadrature.sweep import Grid

_FIRST_REACH = 7  # In sds.
_SURE_REACH = 3
_EVEN_REACH = 2.7  # Points lie about evenly within this many sds.
_NEGLIGIBLE = 1e-7  # Of the mass, or of the variance.
_FARTHEST_U = 18
_FARTHEST_FREE = 1e17
_ROUNDS = 40


def search(grid: Grid, modes: Modes) -> list[Axis]:
    """`grid` is the one to try, with stretched axes whose bounds mean nothing yet."""
    sd = jnp.linalg.norm(modes.peaks.factor, axis=-1)
    sure_sd = jnp.where(modes.peaks.converged[:, None], sd, 0)

    def span(reach: jax.Array) -> jax.Array:
        return jnp.stack([(modes.peaks.free - reach).min(0), (modes.peaks.free + reach).max(0)], 1)

    first, sure = span(_FIRST_REACH * sd), span(_SURE_REACH * sure_sd)
    moving = [i for i, axis in enumerate(grid.axes) if isinstance(axis, Stretched)]

    def one_round(carry: Any) -> Any:
        count, _, axes = carry
        marginals, axes, settled = (
            replace(grid, axes=axes).sums().marginals,
            list(axes),
            jnp.array(True),
        )
        for i in moving:
            axes[i], own = _refit(axes[i], marginals[i], sure[i])
            settled &= own
        return count + 1, settled, axes

    axes: list[Any] = list(grid.axes)
    for i in moving:
        scale = jnp.diff(first[i])[0] / 2 * _EVEN_REACH / _FIRST_REACH
        axes[i] = _framed(axes[i], first[i], first[i].mean(), scale)
    return jax.lax.while_loop(lambda c: ~c[1] & (c[0] < _ROUNDS), one_round, (0, False, axes))[2]


def _refit(axis: Stretched, mass: jax.Array, sure: jax.Array) -> tuple[Stretched, jax.Array]:
    """An axis that fits the `mass` better, and whether that one is good enough."""
    index = jnp.arange(axis.count)
    values = axis.points(index)[0]
    mean, sd = weighted.spread(values, mass)
    influence = mass + jnp.where(sd > 0, (jnp.sqrt(mass) * (values - mean) / sd) ** 2, 0)
    spare = (jnp.cumsum(jnp.stack([influence, influence[::-1]]), axis=1) < _NEGLIGIBLE).sum(1)
    # One spare cell stays on each side; where there is none, the axis grows.
    cut = axis.rule.edge(jnp.stack([spare[0] - 1, axis.count + 1 - spare[1]]).clip(0, axis.count))
    growth = jnp.array([-1, 1]) * (0.2 + 1 / (axis.high - axis.low))
    places = jnp.where(spare > 0, cut, cut + growth)
    quartiles = axis.place_of(mass, jnp.array([0.25, 0.5, 0.75]))
    low, high, lower, centre, upper = axis.free_at(jnp.concatenate([places, quartiles]))
    ends = jnp.stack([jnp.minimum(low, sure[0]), jnp.maximum(high, sure[1])])
    scale = jnp.maximum((upper - lower) * _EVEN_REACH / 1.35, (sure[1] - sure[0]) / 4)

    # With no mass in sight, close in on the start, which had some.
    lost, middle = ~mass.any(), sure.mean()
    ends = jnp.where(lost, middle + (axis.free_at(jnp.array([0.0, 1.0])) - middle) / 8, ends)
    centre, scale = jnp.where(lost, middle, centre), jnp.where(lost, axis.scale / 8, scale)
    fitted = _framed(axis, ends, centre, scale)
    old = jnp.arcsinh((fitted.free_at(jnp.array([0.0, 1.0])) - axis.centre) / axis.scale)
    moved = (old - jnp.stack([axis.low, axis.high])) * jnp.array([-1, 1]) / (axis.high - axis.low)
    steady = ((moved > -0.2) & (moved < 0.02)).all() & (abs(jnp.log(scale / axis.scale)) < 0.7)
    return fitted, steady & ~lost


def _framed(axis: Stretched, ends: jax.Array, centre: jax.Array, scale: jax.Array) -> Stretched:
    """From `ends` in unconstrained space, kept to where values do not round onto a bound."""
    inner = jnp.stack(axis.support.inner_limits()).clip(-_FARTHEST_FREE, _FARTHEST_FREE)
    reach = jnp.sort(jax.vmap(axis.support.unconstrain)(inner)[:, 0])
    centre, ends = centre.clip(*reach), ends.clip(*reach)
    scale = jnp.maximum(scale, jnp.finfo(scale.dtype).eps * 16 * abs(centre) + 1 / _FARTHEST_FREE)
    u = jnp.arcsinh((ends - centre) / scale).clip(-_FARTHEST_U, _FARTHEST_U)
    return replace(axis, low=jnp.minimum(u[0], u[1] - 0.1), high=u[1], centre=centre, scale=scale)
