"""HMC whose steps shorten where the posterior narrows, as in the neck of a funnel.

There the gradient is large in some coordinates, and only their steps shorten, so that the scale
itself can still leave the neck. By how much is drawn afresh for each trajectory, near what the
gradient at its start suggests. That draw is an auxiliary variable, whose density at both ends joins
the acceptance ratio.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.adaptation.metrics import Metric, scale_rows
from jaxmc.kernels.accept import accept_or_stay
from jaxmc.kernels.base import Kernel
from jaxmc.kernels.hamiltonian import Own, Transition, energy_error, is_divergent
from jaxmc.kernels.hmc import HMC
from jaxmc.kernels.integrator import Evaluate, leapfrog
from jaxmc.kernels.noise import normal, split
from jaxmc.model.target import Point
from jaxmc.products import matmul
from jaxmc.trees import Key, pytree

_DOUBT = 0.7  # The sd of the drawn log tightness.
_LOOSEST = -0.5
_TIGHTEST = 30
_FITS = 3


class Neck(NamedTuple):
    usual: Any  # The size of each coordinate's gradient.
    stiffness: Any  # From 0 to 1: the power of the tightness with which that grows.

    def log_tightness(self, gradient: jax.Array) -> jax.Array:
        """Near zero in the bulk."""
        shares = self.stiffness**2 / (self.stiffness**2).sum()
        squares = matmul(shares, scale_rows(1 / self.usual, gradient) ** 2)
        return jnp.clip(jnp.log(squares) / 2, _LOOSEST, _TIGHTEST)


class _Narrowed(NamedTuple):
    metric: Metric
    factors: jax.Array

    def velocity(self, momentum: jax.Array) -> jax.Array:
        return self.factors * self.metric.velocity(momentum)

    def force(self, gradient: jax.Array) -> jax.Array:
        return self.metric.force(self.factors * gradient)


@pytree
class Narrowing(HMC):
    """It takes over a tuned `HMC`, and is tuned no further."""

    neck: Neck

    start_tuning, tune = Kernel.start_tuning, Kernel.tune

    def transition(
        self, key: Key, evaluate: Evaluate, start: Point, own: Own, step_size: jax.Array
    ) -> Transition:
        key, own_key = split(key, 2)
        momentum, step_size, for_decision = self.launch(key, own, step_size)
        luck = normal(own_key, 1)[0]
        drawn = self.neck.log_tightness(start.gradient) + _DOUBT * luck
        factors = jnp.exp(-jnp.tensordot(self.neck.stiffness, jnp.maximum(drawn, _LOOSEST), 0))
        metric: Any = _Narrowed(self.metric, factors)
        two_stage = self.given.allows_two_stage(len(momentum))
        end, end_momentum = leapfrog(
            evaluate, metric, start, momentum, step_size[None], self.num_steps, two_stage
        )
        error = energy_error(start, momentum, end, end_momentum)
        luck_back = (drawn - self.neck.log_tightness(end.gradient)) / _DOUBT
        (point, momentum), acceptance = accept_or_stay(
            for_decision,
            (luck**2 - luck_back**2) / 2 - error,
            (end, end_momentum),
            (start, -momentum),
        )
        stats = {"acceptance_rate": acceptance, "diverged": is_divergent(error)}
        return Transition(point, momentum, error, stats)


def find_neck(gradients: np.ndarray) -> Neck:
    """From `(coordinate, draw)` gradients, by regression among the tighter half of the draws."""
    sizes = abs(gradients.astype(float))
    usual = np.maximum(np.median(sizes, axis=1) / 0.6745, 1e-30)
    sizes = np.maximum(sizes / usual[:, None], 1e-3)
    stiffness = np.ones(len(usual))
    for _ in range(_FITS):
        tightness = np.log(stiffness**2 @ sizes**2) / 2
        tight = tightness >= np.median(tightness)
        centred = tightness[tight] - tightness[tight].mean()
        slopes = np.log(sizes[:, tight]) @ centred
        if not slopes.max() > 0:  # The density is level.
            break
        # Noise in the slopes must neither slow the scale nor leave a stiff coordinate too fast.
        stiffness = np.clip(2 * slopes / slopes.max() - 0.4, 0, 1)
    return Neck(usual.astype(gradients.dtype), stiffness.astype(gradients.dtype))
