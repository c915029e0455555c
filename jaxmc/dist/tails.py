"""The incomplete gamma and beta functions, as the logs of the mass below and above a point.

JAX's are wrong for large shapes in float32, and `betainc` has no derivative in its shapes. In log
or logit coordinates both densities are smooth and log-concave, so one fixed quadrature rule gives
the tail away from the mode, at any size, with no iteration and with every derivative.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.dist.special import Split, is_single, log, log_beta_density, power_series
from jaxmc.dist.special import log_gamma_density
from jaxmc.trees import PyTree, select

Tails = tuple[jax.Array, jax.Array]

# Beyond this exponent exp would soon overflow, and what it multiplies no longer matters.
_FAR = 40.0


def gamma_tails(shape: jax.Array, x: jax.Array, log_x: jax.Array) -> Tails:
    """Of Gamma(shape, 1), at a finite x above zero."""
    lower = x < shape + 1
    direction, slope = jnp.where(lower, -1, 1), shape - x

    def log_ratio(distance: jax.Array) -> jax.Array:
        u = jnp.minimum(direction * distance, _FAR)
        near = slope * u - x * _exp_remainder(jnp.clip(u, -2, 2))
        return jnp.where(distance < 1, near, shape * u - x * (jnp.exp(u) - 1))

    decay = _decay(-direction * slope, x, jnp.where(lower, shape, jnp.inf))
    height = log_gamma_density(shape, x, log_x) + log_x
    return with_complement(lower, height + _log_integral(log_ratio, decay))


def beta_tails(a: jax.Array, b: jax.Array, x: Split) -> Tails:
    """Of Beta(a, b), strictly between zero and one."""
    n = a + b
    lower = (b + 1) * x.left < (a + 1) * x.right
    # Measure from the nearer end, whose share has the more digits.
    mirrored = x.right < x.left
    near, far = select(mirrored, (x.right, x.left), (x.left, x.right))
    own, other = jnp.where(mirrored, b, a), jnp.where(mirrored, a, b)
    direction, slope = jnp.where(lower == mirrored, 1, -1), own * far - other * near

    def log_ratio(distance: jax.Array) -> jax.Array:
        u, close = direction * distance, distance < 1
        short = jnp.clip(u, -2, 2)
        curved = far * _exp_remainder(-near * short) + near * _exp_remainder(far * short)
        capped = jnp.minimum(u, _FAR)
        growth = jnp.where(close, curved, near * (jnp.exp(capped) - 1))
        linear = jnp.where(close, slope * u, own * capped - other * (u - capped))
        return linear - n * jnp.log1p(growth)

    decay = _decay(-direction * slope, n * near * far, jnp.where(lower, a, b))
    height = log_beta_density(a, b, x) + x.log_left + x.log_right
    return with_complement(lower, height + _log_integral(log_ratio, decay))


def beta_order_tails(a: jax.Array, b: jax.Array, c: jax.Array, d: jax.Array) -> Tails:
    """The log probabilities that a Beta(a, b) is below, and above, an independent Beta(c, d).

    It integrates the narrower one's density against the other's tail. That one's shapes must be
    above about a half.
    """
    a, b, c, d = jnp.broadcast_arrays(a, b, c, d)
    swapped = 1 / a + 1 / b < 1 / c + 1 / d
    a, b, c, d = select(swapped, (c, d, a, b), (a, b, c, d))
    lower = (b + 1) * c < (a + 1) * d
    # The integrand peaks near the mode of the two densities' product.
    centre = jax.lax.stop_gradient(Split.between(a + c, b + d))
    width = jax.lax.stop_gradient(jnp.sqrt(1 / (a + c) + 1 / (b + d)))

    def log_integrand(offset: jax.Array) -> jax.Array:
        shift = jnp.clip(width * offset, -2 * _FAR, 2 * _FAR) / 2
        x = Split.between(centre.left * jnp.exp(shift), centre.right * jnp.exp(-shift))
        tail = jnp.where(lower, *beta_tails(a, b, x))
        return tail + log_beta_density(c, d, x) + x.log_left + x.log_right

    spacing = 0.2 if is_single(a) else 0.08
    u = np.arange(-3.6, 3.61, spacing)
    peak = jax.lax.stop_gradient(log_integrand(jnp.zeros((), a.dtype)))
    total = weighted_sum(
        lambda s: jnp.exp(log_integrand(s) - peak), 2 * np.sinh(u), 2 * spacing * np.cosh(u)
    )
    return with_complement(lower != swapped, peak + jnp.log(width * total))


def with_complement(is_lower: jax.Array, log_tail: jax.Array) -> Tails:
    log_tail = jnp.minimum(log_tail, 0)
    rest = log(-jnp.expm1(log_tail))
    return jnp.where(is_lower, log_tail, rest), jnp.where(is_lower, rest, log_tail)


def with_ends(tails: Tails, under: jax.Array, over: jax.Array) -> Tails:
    """`tails`, except where the point is under all of the mass, or over it."""
    below, above = tails
    return (
        jnp.where(under, -jnp.inf, jnp.where(over, 0, below)),
        jnp.where(under, 0, jnp.where(over, -jnp.inf, above)),
    )


def weighted_sum(
    function: Callable[[jax.Array], PyTree], nodes: np.ndarray, weights: np.ndarray
) -> PyTree:
    """One node at a time, so that memory does not grow with their number."""

    def add(total: PyTree, pair: jax.Array) -> tuple[PyTree, None]:
        return jax.tree.map(lambda t, y: t + pair[1] * y, total, function(pair[0])), None

    rule = jnp.asarray(np.stack([nodes, weights], axis=1), float)
    function = jax.jit(function)  # Traced once, for its shapes and for the loop.
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, rule[0, 0]))
    return jax.lax.scan(add, zeros, rule)[0]


def _decay(slope: jax.Array, curvature: jax.Array, final_slope: jax.Array) -> jax.Array:
    """A rate at which the density falls, or faster, on the way out."""
    return jax.lax.stop_gradient(jnp.maximum(slope, jnp.minimum(jnp.sqrt(curvature), final_slope)))


def _log_integral(log_ratio: Callable[[jax.Array], jax.Array], decay: jax.Array) -> jax.Array:
    """Of exp(log_ratio) from zero to infinity, by a double-exponential rule."""
    spacing, first, last, bend = (0.3, -4.6, 3.2, -2) if is_single(decay) else (0.125, -7.4, 3.9, -4)
    u = np.arange(first, last, spacing)
    nodes = np.exp(u - np.exp(bend - u))
    weights = spacing * nodes * (1 + np.exp(bend - u))
    return jnp.log(weighted_sum(lambda s: jnp.exp(log_ratio(s / decay)), nodes, weights) / decay)


def _exp_remainder(x: jax.Array) -> jax.Array:
    """exp(x) - 1 - x, for |x| up to one."""
    terms = 9 if is_single(x) else 17
    return x * x * power_series([1 / math.factorial(j + 2) for j in range(terms)], x)
