"""The truncated normal, right however narrow the range is, and however far out.

Differences of the normal cdf cancel in both cases. So masses and moments come from a
Gauss-Legendre rule over the part of the range that counts, measured from its densest point.
"""

import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import erfc

from jaxmc.dist.arguments import FINITE, NUMBER, POSITIVE, Array, numbers, require_below
from jaxmc.dist.base import Scalar, Shape, within
from jaxmc.dist.inversion import at_fixed_probability, normal_quantile, shortfall
from jaxmc.dist.special import is_single, log
from jaxmc.dist.tails import Tails, weighted_sum, with_ends
from jaxmc.dist.rejection import REFUSED, once, until_accepted
from jaxmc.trees import Key

# Further out or narrower than this, in scales, the density is nearly exponential.
_FAR = 8.0
_NARROW = 0.1
_NEWTON_STEPS = 5


class TruncatedNormal(Scalar):
    """A Normal(loc, scale) kept between `low` and `high`, either of which may be infinite.

    >>> round(float(TruncatedNormal(0, 1, 20, 21).mean()), 4)
    20.0498
    """

    _parameters: ClassVar = {"loc": 0, "scale": 0, "low": 0, "high": 0}
    loc: Array
    scale: Array
    low: Array
    high: Array

    def __init__(self, loc: Any, scale: Any, low: Any = -math.inf, high: Any = math.inf) -> None:
        loc, scale = numbers("loc", loc, FINITE), numbers("scale", scale, POSITIVE)
        low, high = numbers("low", low, NUMBER), numbers("high", high, NUMBER)
        self._store(loc=loc, scale=scale, low=low, high=high)
        self.low = require_below("TruncatedNormal", self.low, self.high)

    def _sample(self, key: Key, shape: Shape) -> jax.Array:
        def rebuilt(parameters: Any) -> TruncatedNormal:
            return self._of(**dict(zip(self._parameters, parameters, strict=True)))

        def propose(u: jax.Array, v: jax.Array, *parameters: jax.Array) -> jax.Array:
            own = rebuilt(parameters)
            x = own._exponential_quantile(u, 1 - u)
            return jnp.where(jnp.log(v) > -(((x - own._peak) / own.scale) ** 2) / 2, REFUSED, x)

        def invert(u: jax.Array, *parameters: jax.Array) -> jax.Array:
            return rebuilt(parameters)._textbook_quantile(u, 1 - u)

        parameters, hard = (self.loc, self.scale, self.low, self.high), self._is_nearly_exponential
        x = until_accepted(key, propose, shape, *parameters, wanted=hard)
        x += once(key, invert, shape, *parameters, wanted=~hard)
        return at_fixed_probability(self, jax.lax.stop_gradient(self._inside(x)), 0.0)

    def _log_prob(self, x: jax.Array) -> jax.Array:
        inside = (x >= self.low) & (x <= self.high) & jnp.isfinite(x)
        density = self._log_height(jnp.where(inside, x, self._peak)) - self._integrals()[0]
        return within(inside, density, x, self._peak, self.scale)

    def _log_tails(self, x: jax.Array) -> Tails:
        under, over = x <= self.low, x >= self.high
        x = jnp.where(under | over, self._peak, x)
        parts = self._between(self.low, x), self._between(x, self.high)
        below, above = (part._integrals()[0] + self._log_height(part._peak) for part in parts)
        total = jnp.logaddexp(below, above)
        return with_ends((below - total, above - total), under, over)

    def _quantile(self, below: jax.Array, above: jax.Array) -> jax.Array:
        fixed, *tails = jax.lax.stop_gradient((self, below, above))

        def improve(_: int, x: jax.Array) -> jax.Array:
            short, log_unit = shortfall(fixed, x, *tails)
            step = short * jnp.exp(log_unit)
            return fixed._inside(x + jnp.where(jnp.isfinite(step), step, 0))

        guesses = fixed._exponential_quantile(*tails), fixed._textbook_quantile(*tails)
        x = fixed._inside(jnp.where(fixed._is_nearly_exponential, *guesses))
        x = at_fixed_probability(self, jax.lax.fori_loop(0, _NEWTON_STEPS, improve, x), below)
        return jnp.where(below == 0, self.low, jnp.where(above == 0, self.high, x))

    def _mean(self) -> jax.Array:
        return self._peak + self._integrals()[1]

    def _sd(self) -> jax.Array:
        return self._integrals()[2]

    @property
    def _peak(self) -> jax.Array:
        # It is only an origin to measure from, so nothing depends on how it moves.
        return jax.lax.stop_gradient(jnp.clip(self.loc, self.low, self.high))

    @property
    def _slope(self) -> jax.Array:
        """How fast the log-density falls at the peak, per scale."""
        return (self._peak - self.loc) / self.scale

    @property
    def _is_nearly_exponential(self) -> jax.Array:
        return (abs(self._slope) > _FAR) | (self.high - self.low < _NARROW * self.scale)

    def _log_height(self, x: jax.Array) -> jax.Array:
        """Relative to the peak."""
        offset = (x - self._peak) / self.scale
        return -offset * (self._slope + offset / 2)

    def _between(self, low: jax.Array, high: jax.Array) -> "TruncatedNormal":
        return self._of(loc=self.loc, scale=self.scale, low=low, high=high)

    def _inside(self, x: jax.Array) -> jax.Array:
        return jnp.clip(x, self.low, self.high)

    def _integrals(self) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The log area under a peak of height one, the mean's offset from the peak, and the sd."""
        slope = self._slope
        count, drop = (24, 20.0) if is_single(slope) else (48, 42.0)
        reach = 2 * drop / (abs(slope) + jnp.hypot(slope, math.sqrt(2 * drop)))
        reach = jax.lax.stop_gradient(reach * self.scale)
        first = jnp.maximum(self.low - self._peak, -reach)
        width = jnp.minimum(self.high - self._peak, reach) - first
        unit = jnp.where(width > 0, width, 1)

        def powers(node: jax.Array) -> tuple[jax.Array, ...]:
            offset = first + width * node
            height = jnp.exp(-offset / self.scale * (slope + offset / self.scale / 2))
            return height, height * offset / unit, height * (offset / unit) ** 2

        nodes, weights = np.polynomial.legendre.leggauss(count)
        area, mean, square = weighted_sum(powers, (nodes + 1) / 2, weights / 2)
        sd = jnp.sqrt(square / area - (mean / area) ** 2)
        return log(width) + jnp.log(area), width * mean / area, width * sd

    def _textbook_quantile(self, below: jax.Array, above: jax.Array) -> jax.Array:
        low, high = (self.low - self.loc) / self.scale, (self.high - self.loc) / self.scale
        beyond_low, beyond_high = (erfc(abs(z) / math.sqrt(2)) / 2 for z in (low, high))
        mass = jnp.where(
            (low < 0) & (high > 0), 1 - beyond_low - beyond_high, abs(beyond_low - beyond_high)
        )
        left = jnp.where(low < 0, beyond_low, 1 - beyond_low) + below * mass
        right = jnp.where(high > 0, beyond_high, 1 - beyond_high) + above * mass
        return self.loc + self.scale * normal_quantile(left, right)

    def _exponential_quantile(self, below: jax.Array, above: jax.Array) -> jax.Array:
        """Of the density's tangent, on the log scale, at the peak."""
        rising, width = self._slope < 0, (self.high - self.low) / self.scale
        near, far = jnp.where(rising, above, below), jnp.where(rising, below, above)
        fall = jnp.maximum(abs(self._slope) * width, 1e-10)
        lost = near * jnp.expm1(-fall)
        drop = -jnp.where(lost > -0.5, jnp.log1p(lost), jnp.log(far + near * jnp.exp(-fall)))
        distance = self.scale * drop * jnp.where(fall < 1, width / fall, 1 / abs(self._slope))
        return jnp.where(rising, self.high - distance, self.low + distance)
