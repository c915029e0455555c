"""HMC that tries a failed trajectory again with shorter steps, so that no chain stays in a neck.

This is delayed rejection (Green and Mira 2001; Modi, Barnett and Carpenter 2024). The second try
counts only if the usual steps fail on the way back from its end too, which makes it reversible.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxmc.kernels.accept import accept_or_stay
from jaxmc.kernels.base import Kernel
from jaxmc.kernels.hamiltonian import Own, Transition, energy_error, is_divergent
from jaxmc.kernels.hmc import HMC
from jaxmc.kernels.integrator import Evaluate, leapfrog
from jaxmc.model.target import Point
from jaxmc.trees import Key, pytree

_FAILED = 10.0  # An energy error that is all but sure to be rejected.
_FINER = 4
_SHARE = 8  # Few chains fail, so at most one in so many is tried again at a time.


class _End(NamedTuple):
    point: Point
    momentum: jax.Array
    error: jax.Array
    log_ratio: jax.Array


@pytree
class Retrying(HMC):
    """It takes over a tuned `HMC` of all parameters, for many chains, and is tuned no further."""

    start_tuning, tune = Kernel.start_tuning, Kernel.tune

    def transition(
        self, key: Key, evaluate: Evaluate, start: Point, own: Own, step_size: jax.Array
    ) -> Transition:
        momentum, step_size, for_decision = self.launch(key, own, step_size)

        def retry_some(carry: tuple[jax.Array, _End]) -> tuple[jax.Array, _End]:
            waiting = carry[0]
            # Places past the last chain fill the group up, and their results are dropped.
            (some,) = jnp.nonzero(waiting, size=-(-len(waiting) // _SHARE), fill_value=len(waiting))
            launched = jax.tree.map(
                lambda x: x.take(some, -1, mode="clip"), (start, momentum, step_size)
            )
            retried = jnp.zeros(len(some), bool), self._second_try(*launched)
            return jax.tree.map(lambda x, new: x.at[..., some].set(new), carry, retried)

        end = self._follow(start, momentum, step_size)
        end = jax.lax.while_loop(lambda x: x[0].any(), retry_some, (_has_failed(end), end))[1]
        (point, momentum), acceptance = accept_or_stay(
            for_decision, end.log_ratio, end[:2], (start, -momentum)
        )
        stats = {"acceptance_rate": acceptance, "diverged": is_divergent(end.error)}
        return Transition(point, momentum, end.error, stats)

    def _second_try(self, start: Point, momentum: jax.Array, step_size: jax.Array) -> _End:
        end = self._follow(start, momentum, step_size, _FINER)
        is_reversible = _has_failed(self._follow(end.point, -end.momentum, step_size))
        return end._replace(log_ratio=jnp.where(is_reversible, end.log_ratio, -jnp.inf))

    def _follow(self, start: Point, momentum: jax.Array, size: jax.Array, finer: int = 1) -> _End:
        steps = size[None] / finer, finer * self.num_steps
        two_stage = self.given.allows_two_stage(len(momentum))
        evaluate = partial(self.evaluate, position=None)
        end = leapfrog(evaluate, self.metric, start, momentum, *steps, two_stage)
        error = energy_error(start, momentum, *end)
        return _End(*end, error, -error)


def _has_failed(end: _End) -> jax.Array:
    """Alike in both directions."""
    return ~(abs(end.error) < _FAILED)
