"""Seconds for a fixed number of steps of each kernel, beside the same sampler elsewhere."""

from functools import partial

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import posteriors
from measure import close, race

import jaxmc as mc
from jaxmc.examples import rats, rats_gibbs

KEY = jax.random.key(0)
LEAPS = 4
# Steps that are accepted about half the time, or more.
STEP_SIZES = {"eight_schools": 0.3, "rats": 0.03, "radon": 0.02}


def steps_for(chains):
    return max(2**16 // chains, 100)


def scanned(step, chains):
    """What a user of either library writes. It returns every position and acceptance rate."""

    def run(states):
        keys = jax.random.split(KEY, (steps_for(chains), chains))
        return jax.lax.scan(lambda states, keys: jax.vmap(step)(keys, states), states, keys)[1]

    return jax.jit(run)


def settled(target, chains):
    draws = mc.sample(KEY, target, num_chains=64, num_draws=64)
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:: 4096 // chains], draws.values)


def kernel_and_peer(name, target, size):
    density = target.unconstrained_log_density
    match name:
        case "mala":
            return mc.mala(target, size), blackjax.mala(density, size**2 / 2)
        case "hmc":
            peer = blackjax.hmc(density, size, jnp.ones(target.space.size), LEAPS)
            return mc.hmc(target, size, LEAPS), peer
    return mc.random_walk(target, size), blackjax.normal_random_walk(density, size)


def race_metropolis(name, posterior, chains, in_scan, mode):
    """The answer is the acceptance rate."""
    target = mc.Target(*posteriors.load(posterior, mode.posteriordb))
    kernel, peer = kernel_and_peer(name, target, STEP_SIZES[posterior])
    positions, steps = settled(target, chains), steps_for(chains)

    def our_step(key, state):
        state = kernel(key, state)
        return state, (state.position, state.stats["acceptance_rate"])

    def their_step(key, state):
        state, info = peer.step(key, state)
        return state, (state.position, info.acceptance_rate)

    def by_run():
        draws = mc.run(KEY, kernel, states, steps)[1]
        return draws.values, draws.stats["acceptance_rate"]

    states = jax.vmap(kernel.init)(positions)
    their_states = jax.vmap(peer.init)(jax.vmap(target.space.unconstrain)(positions))
    return race(
        partial(scanned(our_step, chains), states) if in_scan else by_run,
        {"BlackJAX": partial(scanned(their_step, chains), their_states)},
        lambda ours, theirs: close(0, 0.02)(ours[1].mean(), theirs[1].mean()),
    )


def sweep_by_hand(xp, normal, gamma, p):
    """The Gibbs sampler of `rats_gibbs`, for one chain or with chains on the first axis."""
    p, y = dict(p), xp.asarray(rats.WEIGHTS, "float32")
    days = xp.asarray(rats.DAYS - rats.MIDDLE_DAY, "float32")
    for name, x in (("alpha", days**0), ("beta", days)):
        tau, tau_y = p[f"tau_{name}"][..., None], p["tau_y"][..., None]
        precision = tau + tau_y * (x @ x)
        mean = (tau * p[f"mu_{name}"][..., None] + tau_y * (y @ x)) / precision
        p[name] = mean + normal(mean.shape) / xp.sqrt(precision)
        precision = 1e-6 + len(y) * tau[..., 0]
        mean = tau[..., 0] * p[name].sum(-1) / precision
        p[f"mu_{name}"] = mean + normal(mean.shape) / xp.sqrt(precision)
        squares = ((p[name] - p[f"mu_{name}"][..., None]) ** 2).sum(-1)
        p[f"tau_{name}"] = gamma(0.001 + len(y) / 2, squares.shape) / (0.001 + squares / 2)
    # With days on the first axis, NumPy's inner loops are long.
    errors = [y[:, j] - p["alpha"] - p["beta"] * days[j] for j in range(len(days))]
    squares = sum(error**2 for error in errors).sum(-1)
    p["tau_y"] = gamma(0.001 + y.size / 2, squares.shape) / (0.001 + squares / 2)
    return p


def race_gibbs(chains, in_scan):
    target = rats.target()
    kernel, positions = rats_gibbs.samplers(target)["Gibbs"], settled(target, chains)
    states, steps = jax.vmap(kernel.init)(positions), steps_for(chains)

    def our_step(key, state):
        state = kernel(key, state)
        return state, state.position

    def in_jax(key, p):
        keys = iter(jax.random.split(key, 7))

        def gamma(a, shape):
            return jax.random.gamma(next(keys), a, shape)

        p = sweep_by_hand(jnp, lambda shape: jax.random.normal(next(keys), shape), gamma, p)
        return p, p

    def in_numpy():
        rng, p = np.random.default_rng(0), jax.tree.map(np.asarray, positions)
        normal = partial(rng.standard_normal, dtype=np.float32)
        gamma = partial(rng.standard_gamma, dtype=np.float32)
        kept = {name: np.empty((steps, *x.shape), x.dtype) for name, x in p.items()}
        for i in range(steps):
            p = sweep_by_hand(np, normal, gamma, p)
            for name, x in p.items():
                kept[name][i] = x
        return kept

    def by_run():
        return mc.run(KEY, kernel, states, steps)[1].values

    return race(
        partial(scanned(our_step, chains), states) if in_scan else by_run,
        {"JAX by hand": partial(scanned(in_jax, chains), positions), "NumPy by hand": in_numpy},
        lambda *answers: all(abs(np.mean(p["tau_y"] ** -0.5) - 6.091) < 0.02 for p in answers),
    )


def cases(mode):
    # A user's own scan gets one size: it has no threads or blocks that the size could change.
    for chains, in_scan in [(4096, False), (64, False), (512, True)]:
        way = f"{chains:,} chains, {'in a scan' if in_scan else 'mc.run'}"
        for posterior in STEP_SIZES:
            for name in ("random_walk", "mala", "hmc"):
                measure = partial(race_metropolis, name, posterior, chains, in_scan, mode)
                yield f"{name}, {posterior}, {way}", measure
        yield f"Gibbs cycle, rats, {way}", partial(race_gibbs, chains, in_scan)
