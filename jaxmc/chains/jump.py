"""The expected squared jump: a measure of mixing that takes one step, and has a quiet gradient."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxmc.chains.drivers import count_chains, enter
from jaxmc.chains.stepping import Chains, step_keys
from jaxmc.compilation import array_settings
from jaxmc.derivatives import detached, differentiated_as
from jaxmc.gradients.hazards import CLIFF, spoiled
from jaxmc.gradients.replay import Replayable, can_replay, replay
from jaxmc.randomness import as_key
from jaxmc.trees import Key


def expected_squared_jump(key: Key, kernel: Any, states: Any) -> jax.Array:
    """The mean over chains of one proposal's squared length times its chance of acceptance.

    Lengths are in unconstrained units, or for `metropolis` in the user's. `states` should be from
    the posterior, and are held fixed by `jax.grad`. Larger is better (Pasarica and Gelman 2010).

    >>> import jax, jaxmc as mc
    >>> kernel = mc.random_walk(mc.Target(lambda x: -(x**2) / 2, mc.real()), 2.4)
    >>> states = jax.vmap(kernel.init)(jax.random.normal(jax.random.key(0), (1_000_000,)))
    >>> round(float(mc.expected_squared_jump(jax.random.key(1), kernel, states)), 2)
    0.74
    """
    if not can_replay(kernel):
        raise TypeError(
            "expected_squared_jump takes one random_walk, mala, metropolis, independence, or hmc "
            f"with num_steps; got {kernel!r}. Of a composition, measure each part."
        )
    count_chains(states)
    return _compiled(*enter(as_key(key), kernel, detached(states)))


@jax.jit
@array_settings()
def _compiled(kernel: Replayable, chains: Chains) -> jax.Array:
    moving = differentiated_as(lambda *xs: _jump(*xs)[0], lambda *xs: spoiled(*_jump(*xs), CLIFF))
    return moving(kernel, detached(chains))


def _jump(kernel: Replayable, chains: Chains) -> tuple[jax.Array, jax.Array]:
    key, state = step_keys(chains)[1], chains.states
    again = replay(kernel, key, state, state.position, is_last=True)
    jumps = again.acceptance * (1 + (again.acceptance < 1) * again.log_ratio) * again.squared_jump
    jumps += detached(jumps - jumps.mean()) * again.log_chance
    return jnp.mean(jumps), again.met_wall.any()
