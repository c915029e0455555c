"""Steps a second of `random_walk`, `mala` and a Gibbs cycle, beside the same samplers elsewhere.

python benchmarks/kernels.py path/to/posteriordb
"""

import argparse
from functools import partial

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import posteriors
from distributions import seconds

import jaxmc as mc
from jaxmc.examples import rats, rats_gibbs

CHAINS = (64, 4096)
KEY = jax.random.key(0)
# Steps that are accepted about half the time, or more.
STEP_SIZES = {"eight_schools": 0.3, "ar5": 0.01, "rats": 0.03, "radon": 0.02}


def steps_for(chains):
    return 2000 if chains < 1000 else 200


def scanned(step, chains):
    """What a user of either library writes. It returns every position and acceptance rate."""

    def run(states):
        keys = jax.random.split(KEY, (steps_for(chains), chains))
        return jax.lax.scan(lambda states, keys: jax.vmap(step)(keys, states), states, keys)[1]

    return jax.jit(run)


def settled(target, chains):
    draws = mc.sample(KEY, target, num_chains=64, num_draws=64)
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:: 4096 // chains], draws.values)


def metropolis_calls(name, target, size, chains):
    """Ours through `mc.run`, ours in a scan, and BlackJAX's."""
    density, positions = target.unconstrained_log_density, settled(target, chains)
    if name == "mala":
        kernel, peer = mc.mala(target, size), blackjax.mala(density, size**2 / 2)
    else:
        kernel, peer = mc.random_walk(target, size), blackjax.normal_random_walk(density, size)

    def our_step(key, state):
        state = kernel(key, state)
        return state, (state.position, state.stats["acceptance_rate"])

    def their_step(key, state):
        state, info = peer.step(key, state)
        return state, (state.position, info.acceptance_rate)

    states = jax.vmap(kernel.init)(positions)
    their_states = jax.vmap(peer.init)(jax.vmap(target.space.unconstrain)(positions))
    calls = (
        lambda: (None, mc.run(KEY, kernel, states, steps_for(chains))[1].stats["acceptance_rate"]),
        partial(scanned(our_step, chains), states),
        partial(scanned(their_step, chains), their_states),
    )
    rates = [float(call()[1].mean()) for call in calls]
    assert max(rates) - min(rates) < 0.02, f"The acceptance rates differ: {rates}"
    return calls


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


def gibbs_calls(chains):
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

    calls = (
        lambda: mc.run(KEY, kernel, states, steps)[1].values,
        partial(scanned(our_step, chains), states),
        partial(scanned(in_jax, chains), positions),
        in_numpy,
    )
    for call in calls:
        assert abs(np.mean(call()["tau_y"] ** -0.5) - 6.091) < 0.02
    return calls


def rates(calls, chains):
    return [chains * steps_for(chains) / t / 1e6 for t in seconds(*calls)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("posteriordb")
    parser.add_argument("names", nargs="*", default=["gibbs", *STEP_SIZES])
    options = parser.parse_args()
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}; millions of steps a second\n")
    if "gibbs" in options.names:
        print("| Chains | `mc.run` | In a scan | By hand on `jax.random` | By hand in NumPy |")
        print("|---|---|---|---|---|")
        for chains in CHAINS:
            ours, in_scan, *peers = rates(gibbs_calls(chains), chains)
            cells = " | ".join(f"{rate:.2f} ({ours / rate:.1f}x)" for rate in peers)
            print(f"| {chains:,} | {ours:.2f} | {in_scan:.2f} | {cells} |", flush=True)
    print(
        "\n| Kernel | Posterior | Chains | BlackJAX | `mc.run` | In a scan |"
        "\n|---|---|---|---|---|---|"
    )
    for kernel in ("random_walk", "mala"):
        for name in [name for name in options.names if name != "gibbs"]:
            target = mc.Target(*posteriors.load(name, options.posteriordb))
            for chains in CHAINS:
                *ours, peer = rates(
                    metropolis_calls(kernel, target, STEP_SIZES[name], chains), chains
                )
                cells = " | ".join(f"{rate:.2f} ({rate / peer:.1f}x)" for rate in ours)
                print(f"| `{kernel}` | `{name}` | {chains:,} | {peer:.2f} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
