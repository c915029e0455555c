"""HMC whose steps lengthen with the distance from the centre, in directions with heavy tails.

There the gradient fades, so plain steps take long to go far out or to come back. A trajectory here
runs in u, where the whitened position is sinh(u), and a power law's tail is exponential.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.adaptation.metrics import Diagonal, Metric, scale_rows
from jaxmc.compilation import light_jit
from jaxmc.diagnostics.tails import kurtosis
from jaxmc.kernels.base import Kernel
from jaxmc.kernels.hamiltonian import Own, Transition
from jaxmc.kernels.hmc import HMC
from jaxmc.kernels.integrator import Evaluate
from jaxmc.model.target import Point
from jaxmc.products import column_sums
from jaxmc.trees import Key, pytree

_HEAVY = 4.5  # Kurtosis; a Gaussian's is 3.
_BULK = 2.0  # In sds. Within it the map is nearly linear.
_STRAIGHT = 1e-6
_FAR_DRAWS = 32
_STEEP = 3.0


class Tails(NamedTuple):
    centre: Any
    bend: Any  # One over the whitened distance at which the steps begin to lengthen.


class _Bent(NamedTuple):
    """A `Point` in u, with the one that it stands for."""

    free: jax.Array
    log_density: jax.Array
    gradient: jax.Array
    original: Point


@pytree
class Stretching(HMC):
    """It takes over a tuned `HMC`, and is tuned no further."""

    tails: Tails

    start_tuning, tune = Kernel.start_tuning, Kernel.tune

    def transition(
        self, key: Key, evaluate: Evaluate, start: Point, own: Own, step_size: jax.Array
    ) -> Transition:
        centre, bend = self.tails
        white = self.metric.whiten(start.free - jnp.expand_dims(centre, range(1, start.free.ndim)))

        def bent(u: jax.Array, point: Point, sinh: jax.Array) -> Any:
            height = point.log_density + column_sums(jnp.log1p(sinh**2)) / 2
            return _Bent(u, height, _force(self.metric, bend, sinh, point.gradient), point)

        def evaluate_bent(u: jax.Array) -> Any:
            sinh = jnp.sinh(scale_rows(bend, u))
            move = self.metric.velocity(scale_rows(1 / bend, sinh) - white)
            return bent(u, evaluate(start.free + move), sinh)

        sinh = scale_rows(bend, white)
        first = bent(scale_rows(1 / bend, jnp.arcsinh(sinh)), start, sinh)
        tuning = self.tuning._replace(metric=Diagonal(jnp.ones_like(bend)))
        plain = HMC(self.block, tuning, self.given, self.metric_kind)
        moved: Any = plain.transition(key, evaluate_bent, first, own, step_size)
        return moved._replace(point=moved.point.original)


def _force(metric: Metric, bend: jax.Array, sinh: jax.Array, gradient: jax.Array) -> jax.Array:
    cosh = jnp.sqrt(1 + sinh**2)
    return cosh * metric.force(gradient) + scale_rows(bend, sinh / cosh)


def find_tails(kernel: HMC, free: np.ndarray, white: np.ndarray) -> Tails | None:
    """From `(coordinate, draw)` draws, also whitened. None for narrow tails, stiff in u."""
    # A mean, unlike a median, stays the same point when whitened. The far draws are left out.
    distances = abs(white - np.median(white, axis=1, keepdims=True)).max(0)
    near = distances <= np.quantile(distances, 0.9)
    centre = free[:, near].mean(1, dtype=float).astype(free.dtype)
    white = white - white[:, near].mean(1, keepdims=True)
    sd = np.maximum(np.median(abs(white), axis=1) / 0.6745, 1e-3)
    is_heavy = kurtosis(white) > _HEAVY
    bend = np.where(is_heavy, 1 / (_BULK * sd), _STRAIGHT).astype(free.dtype)
    sinh = bend[:, None] * white
    far = abs(sinh).max(0).argsort()[-_FAR_DRAWS:]
    forces = np.asarray(_forces(kernel, bend, sinh[:, far], free[:, far]))[is_heavy]
    is_gentle = is_heavy.any() and (abs(forces * sd[is_heavy, None]).max(0).mean() < _STEEP)
    return Tails(centre, bend) if is_gentle else None


@light_jit()
def _forces(kernel: HMC, bend: Any, sinh: Any, free: Any) -> jax.Array:
    gradient = jax.lax.map(kernel.target.evaluate, free.T).gradient.T
    return _force(kernel.metric, bend, sinh, gradient)
