"""Tune a random walk on N(0, 1) by gradient ascent: python -m jaxmc.examples.tune_proposal

The best scale is about 2.4, for the ESS and for the expected squared jump (Gelman, Roberts and
Gilks 1996).
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

import jaxmc as mc

Objective = Callable[[jax.Array, Any, Any], jax.Array]

TARGET = mc.Target(lambda p: -(p["x"] ** 2) / 2, {"x": mc.real()})


def effective_draws(key: jax.Array, kernel: Any, states: Any) -> jax.Array:
    return mc.run(key, kernel, states, 200)[1].ess()["x"]


def tune(key: jax.Array, objective: Objective, scale: float = 0.5, steps: int = 150) -> jax.Array:
    """The scale that maximizes `objective(key, kernel, states)`."""
    optimizer = optax.adam(optax.linear_schedule(0.1, 0, steps), b1=0.5)

    def loss(log_scale: jax.Array, key: jax.Array) -> jax.Array:
        start_key, run_key = jax.random.split(key)
        kernel = mc.random_walk(TARGET, jnp.exp(log_scale))
        states = jax.vmap(kernel.init)({"x": jax.random.normal(start_key, (1024,))})
        return -jnp.log(objective(run_key, kernel, states))

    def step(carry: Any, key: jax.Array) -> Any:
        log_scale, memory = carry
        change, memory = optimizer.update(jax.grad(loss)(log_scale, key), memory)
        return (optax.apply_updates(log_scale, change), memory), None

    start = jnp.log(jnp.array(scale, float))
    (log_scale, _), _ = jax.lax.scan(
        step, (start, optimizer.init(start)), jax.random.split(key, steps)
    )
    return jnp.exp(log_scale)


def main() -> None:
    for objective in (effective_draws, mc.expected_squared_jump):
        print(f"{objective.__name__}: scale {tune(jax.random.key(0), objective):.2f}")


if __name__ == "__main__":
    main()
