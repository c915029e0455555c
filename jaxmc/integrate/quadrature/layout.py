"""From the user's `bounds`, `points` and `rule` to axes, or a refusal."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.dist.arguments import FINITE, broadcast, default_float, numbers
from jaxmc.failure import whole_number
from jaxmc.integrate.quadrature.axes import Axis, Bounded, Listed, Stretched
from jaxmc.integrate.quadrature.rules import Midpoint, Rule
from jaxmc.model.discrete import Discrete
from jaxmc.model.space import Space
from jaxmc.model.supports import Range, Real, Support, is_support
from jaxmc.model.target import Target
from jaxmc.trees import PyTree, is_traced

MOST_POINTS = 2 * 10**10
MOST_DEFAULT_POINTS = 3 * 10**8

_MOST_ON_AXIS = 2**24
_FEWEST_ON_AXIS = 4
_DEFAULT_POINTS = (2048, 256, 64, 32, 22, 16)  # On each of 1, 2, ... continuous axes.
_FEWEST_BY_DEFAULT = 32
_DEFAULT_WORK = 3 * 10**7
_MOST_SECONDS = 86_400
_SECONDS = {"years": 3.156e7, "days": 86_400, "hours": 3600, "minutes": 60, "seconds": 1}


class Layout(NamedTuple):
    """One item for each parameter."""

    bounds: list[Any]  # Low and high, stacked along a first axis; or None.
    rules: tuple[Rule, ...]

    def counts(self, space: Space) -> list[int]:
        pairs = zip(space.supports, self.rules, strict=True)
        return [rule.count for (_, support), rule in pairs for _ in range(support.size)]

    def is_open(self, space: Space) -> bool:
        """Whether some bounds are still to be found."""
        pairs = zip(space.supports, self.bounds, strict=True)
        return any(own is None and s.size and not isinstance(s, Discrete) for (_, s), own in pairs)


def lay_out(target: Target, bounds: PyTree, points: Any, rule: type[Rule]) -> Layout:
    space = target.space
    is_one_count = hasattr(points, "__index__") or isinstance(points, float)
    counts = (
        [points] * len(space.supports) if is_one_count else _per_parameter("points", points, space)
    )
    limits = _per_parameter("bounds", bounds, space)
    layout = Layout(
        [_checked_bounds(*named, own) for named, own in zip(space.supports, limits, strict=True)],
        tuple(
            _rule(target, *named, own, rule)
            for named, own in zip(space.supports, counts, strict=True)
        ),
    )
    _refuse_hopeless(target, layout, MOST_DEFAULT_POINTS if points is None else MOST_POINTS)
    return layout


def default_count(target: Target) -> int:
    """On each continuous axis: fewer where there are more axes, or where each point costs more."""
    supports = [support for _, support in target.space.supports]
    continuous = max(sum(s.size for s in supports if not isinstance(s, Discrete)), 1)
    sums = sum(s.size * math.log(len(s.values)) for s in supports if isinstance(s, Discrete))
    affordable = math.exp((math.log(_DEFAULT_WORK / target.cost) - sums) / continuous)
    usual = _DEFAULT_POINTS[min(continuous, len(_DEFAULT_POINTS)) - 1]
    return min(usual, max(int(affordable), _FEWEST_BY_DEFAULT))


def axes_of(space: Space, bounds: list[Any], rules: tuple[Rule, ...]) -> list[Axis]:
    """Those without bounds are left for `search` to place."""
    one = jnp.ones(())

    def axis(support: Support, i: int, limits: Any, rule: Rule) -> Axis:
        if isinstance(support, Discrete):
            return Listed(jnp.asarray(support.values), rule)
        entry = support.entry(i) if isinstance(support, Range) else Real(())
        if limits is None:
            return Stretched(-one, one, 0 * one, one, entry, rule)
        low, high = jnp.clip(limits.reshape(2, -1)[:, i], *entry.limits)
        return Bounded(low, high, entry.inner_limits(high - low), rule)

    jobs = zip(space.supports, bounds, rules, strict=True)
    return [axis(s, i, limits, rule) for (_, s), limits, rule in jobs for i in range(s.size)]


def _per_parameter(what: str, given: PyTree, space: Space) -> list[Any]:
    """The item for each support. A dict may leave parameters out."""

    def items(params: PyTree, given: PyTree) -> list[Any]:
        if is_support(params):
            return [given]
        structure: Any
        children, structure = jax.tree.flatten(params, lambda node: node is not params)
        if isinstance(params, dict) and isinstance(given, Mapping) and set(given) <= set(params):
            given = params | dict.fromkeys(params) | dict(given)
        own = [None] * len(children) if given is None else structure.flatten_up_to(given)
        return [item for pair in zip(children, own, strict=True) for item in items(*pair)]

    if given is None:
        return [None] * len(space.supports)
    try:
        return items(space.params, given)
    except (ValueError, TypeError):
        names = [name for name, _ in space.supports]
        raise ValueError(
            f"{what} needs the structure of params, with {names}; got {given!r}."
        ) from None


def _checked_bounds(name: str, support: Support, pair: Any) -> Any:
    if pair is None:
        return None
    if not isinstance(support, Range | Discrete):
        raise ValueError(f"The entries of {name} depend on each other, so it takes no bounds.")
    if isinstance(pair, str) or not hasattr(pair, "__len__") or len(pair) != 2:
        raise ValueError(f"The bounds of {name} must be (low, high), got {pair!r}.")
    ends = [numbers(f"The bounds of {name}", end, FINITE) for end in pair]
    is_known = not is_traced((ends, support))
    try:
        ends = (np if is_known else jnp).asarray([broadcast(end, support.shape) for end in ends])
    except ValueError:
        raise ValueError(f"The bounds of {name} do not fit its shape {support.shape}.") from None
    ends = ends.astype(default_float())
    if not is_known:
        return ends
    if isinstance(support, Discrete):
        if (ends[0] > support.values[0]).any() or (ends[1] < support.values[-1]).any():
            raise ValueError(f"{name} is summed over all its values: leave its bounds out.")
        return ends
    low, high = np.maximum(ends[0], support.limits[0]), np.minimum(ends[1], support.limits[1])
    if not (low < high).all():
        raise ValueError(
            f"The bounds of {name} need low < high in {ends.dtype}, and must overlap its support, "
            f"which is {support.describe()}; got {pair!r}."
        )
    return ends


def _rule(target: Target, name: str, support: Support, count: Any, rule: type[Rule]) -> Rule:
    if isinstance(support, Discrete):
        return Midpoint(len(support.values))
    count = (
        default_count(target) if count is None else whole_number("points", count, _FEWEST_ON_AXIS)
    )
    if count > _MOST_ON_AXIS:
        raise ValueError(f"An axis takes up to {_MOST_ON_AXIS:,} points; {name} has {count:,}.")
    return rule.of_at_least(count)


def _refuse_hopeless(target: Target, layout: Layout, most: int) -> None:
    pairs = zip(target.space.supports, layout.rules, strict=True)
    digits = sum(support.size * math.log10(rule.count) for (_, support), rule in pairs)
    seconds = digits + math.log10(1e-9 * target.cost)
    is_possible = digits <= math.log10(MOST_POINTS) and seconds <= math.log10(_MOST_SECONDS)
    if is_possible and digits <= math.log10(most):
        return
    unit = next(unit for unit, size in _SECONDS.items() if seconds > math.log10(size) or size == 1)
    raise ValueError(
        f"A grid over {target.space.size:,} coordinates would have {_power(digits)} points and "
        f"take about {_power(seconds - math.log10(_SECONDS[unit]))} {unit} on a CPU. Use "
        f"mc.sample, or mc.importance for the evidence.{' To insist, pass points=.' * is_possible}"
    )


def _power(digits: float) -> str:
    """Ten to a power that may be too large for a float."""
    return f"{10**digits:.3g}" if digits < 300 else f"1e+{digits:.0f}"
