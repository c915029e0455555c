"""The peers' configurations, each as a jitted warm-up and a jitted sampler.

Every one takes a log-density over a flat unconstrained vector, with the data closed over, and
returns `(warm_up, draw)`: `warm_up(key) -> tuned` and `draw(key, tuned) -> (tuned, draws)`,
which takes the chains one chunk further and gives draws of shape `(draw, chain, dim)`.
"""

from functools import partial

import blackjax
import jax
import jax.numpy as jnp
import optax
from blackjax.adaptation.base import get_filter_adapt_info_fn
from numpyro.infer import NUTS

NO_HISTORY = {"adaptation_info_fn": get_filter_adapt_info_fn()}
LONG_CHAIN_CHUNK = 250
CHUNK = 32
LARGEST_DENSE = 500  # Warm-up has fewer draws than that.


def uniform_starts(key, *shape):
    return jax.random.uniform(key, shape, minval=-2, maxval=2)


def numpyro_nuts(log_density, dim, *, dense):
    # `MCMC.run` traces again on every call, so the kernel goes in a scan that compiles once.
    kernel = NUTS(potential_fn=lambda x: -log_density(x), dense_mass=dense)

    def advance(state, length):
        def step(state, _):
            state = kernel.sample(state, (), {})
            return state, state.z[None]

        return jax.lax.scan(step, state, length=length)

    def warm_up(key):
        start_key, key = jax.random.split(key)
        return advance(kernel.init(key, 500, uniform_starts(start_key, dim)), 500)[0]

    return warm_up, lambda key, state: advance(state, LONG_CHAIN_CHUNK)


def run_chains(key, step, states):
    def advance(states, keys):
        states, _ = jax.vmap(step)(keys, states)
        return states, states.position

    keys = jax.random.split(key, (CHUNK, len(states.position)))
    return jax.lax.scan(advance, states, keys)


def window_pilot(key, log_density, dim):
    start_key, key = jax.random.split(key)
    diagonal = dim > 30
    pilot = blackjax.window_adaptation(
        blackjax.nuts, log_density, is_mass_matrix_diagonal=diagonal, **NO_HISTORY
    )
    return pilot.run(key, uniform_starts(start_key, dim), 500 if diagonal else 300)[0]


def low_rank_pilot(key, log_density, dim):
    start_key, key = jax.random.split(key)
    pilot = blackjax.window_adaptation_low_rank(
        blackjax.nuts, log_density, gradient_based_init=True
    )
    return pilot.run(key, uniform_starts(start_key, dim), 500 if dim > 30 else 300)[0]


def blackjax_nuts(log_density, dim, *, chains):
    def warm_up(key):
        state, tuning = window_pilot(key, log_density, dim)
        return jax.tree.map(lambda x: jnp.broadcast_to(x, (chains, *x.shape)), state), tuning

    def draw(key, tuned):
        states, draws = run_chains(key, blackjax.nuts(log_density, **tuned[1]).step, tuned[0])
        return (states, tuned[1]), draws

    return warm_up, draw


class Chees:
    """ChEES adaptation and `dhmc`, with the tuning's functions kept outside `jit`."""

    def tune(self, key, log_density, positions, step_size, num_steps):
        adaptation = blackjax.chees_adaptation(
            log_density,
            len(positions),
            mass_matrix_estimation="diagonal",
            max_leapfrog_steps=128,
            **NO_HISTORY,
        )
        optimizer = optax.adam(0.025, b1=0, b2=0.95)
        (states, tuning), _ = adaptation.run(key, positions, step_size, optimizer, num_steps)
        self.functions = {name: value for name, value in tuning.items() if callable(value)}
        return states, {name: value for name, value in tuning.items() if not callable(value)}

    def draw(self, key, log_density, states, tuning):
        step = blackjax.dhmc(log_density, **tuning, **self.functions).step
        states, draws = run_chains(key, step, states)
        return (states, tuning), draws


def blackjax_chees(log_density, dim, *, chains):
    chees = Chees()

    def warm_up(key):
        start_key, key = jax.random.split(key)
        return chees.tune(key, log_density, uniform_starts(start_key, chains, dim), 0.01, 400)

    return warm_up, lambda key, tuned: chees.draw(key, log_density, *tuned)


def expert_recipe(log_density, dim, *, chains, pilot):
    chees = Chees()

    def unwhiten(frame, z):
        centre, metric = frame
        if isinstance(metric, tuple):
            z = z + metric.U @ ((jnp.sqrt(metric.lam) - 1) * (z @ metric.U))
            return centre + metric.sigma * z
        return centre + (metric * z if metric.ndim == 1 else metric @ z)

    def whitened(frame):
        return lambda z: log_density(unwhiten(frame, z))

    def warm_up(key):
        pilot_key, start_key, key = jax.random.split(key, 3)
        state, tuning = pilot(pilot_key, log_density, dim)
        metric = tuning["inverse_mass_matrix"]
        if not isinstance(metric, tuple):
            metric = jnp.sqrt(metric) if metric.ndim == 1 else jnp.linalg.cholesky(metric)
        frame = state.position, metric
        starts = 0.1 * jax.random.normal(start_key, (chains, dim))
        return frame, *chees.tune(key, whitened(frame), starts, tuning["step_size"], 100)

    def draw(key, tuned):
        frame, *rest = tuned
        rest, z = chees.draw(key, whitened(frame), *rest)
        return (frame, *rest), jax.vmap(jax.vmap(partial(unwhiten, frame)))(z)

    return warm_up, draw


# The usual winners on a CPU come first, so that hopeless ones can be cut short.
VMAPPED = {
    "expert recipe (window pilot)": partial(expert_recipe, pilot=window_pilot),
    "BlackJAX ChEES": blackjax_chees,
    "expert recipe (low-rank pilot)": partial(expert_recipe, pilot=low_rank_pilot),
    "BlackJAX NUTS": blackjax_nuts,
}


def with_chains(names, counts):
    return {
        f"{name}, {n:,} chains": partial(VMAPPED[name], chains=n) for n in counts for name in names
    }


def configurations(dim, is_brief):
    counts = (64, 256) if jax.default_backend() == "cpu" else (4096, 1024, 16384)
    if is_brief:
        return with_chains(list(VMAPPED)[:2], counts[:1])
    found = with_chains(VMAPPED, counts)
    if dim <= LARGEST_DENSE:
        found["NumPyro NUTS, dense"] = partial(numpyro_nuts, dense=True)
    return found | {"NumPyro NUTS, diagonal": partial(numpyro_nuts, dense=False)}
