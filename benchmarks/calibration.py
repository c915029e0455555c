"""Is `mc.sample` calibrated? python benchmarks/calibration.py [--size 1000]

Simulation-based calibration (Talts, Betancourt, Simpson, Vehtari and Gelman 2018) of a hierarchical
model under `vmap`; and, with automatic stopping, the coverage of the stated errors and the rate of
false alarms. The tests run both at a smaller size.
"""

import argparse
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm
from scipy import stats

import jaxmc as mc

GROUPS, CHAINS = 6, 19
PRIOR = {
    "mu": mc.dist.Normal(0, 1),
    "tau": mc.dist.Gamma(2, 3),
    "z": mc.dist.Normal(np.zeros(GROUPS), 1),
}
PARAMS = {"mu": mc.real(), "tau": mc.positive(), "z": mc.real(GROUPS)}


def log_likelihood(p, y):
    return norm.logpdf(y, p["mu"] + p["tau"] * p["z"]).sum()


def hierarchical(y):
    def log_prior(p, y):
        return sum(PRIOR[name].log_prob(p[name]).sum() for name in PRIOR)

    return mc.Target.bayes(log_prior, log_likelihood, PARAMS, y)


def calibration(key, count):
    """For each quantity, the p-value of uniform ranks; and the share of runs with a problem."""

    def one(key):
        prior_key, data_key, fit_key = jax.random.split(key, 3)
        truth = jax.tree.map(lambda x: x[0, 0], mc.direct(prior_key, PRIOR, 1).values)
        y = truth["mu"] + truth["tau"] * truth["z"] + jax.random.normal(data_key, (GROUPS,))
        draws = mc.sample(fit_key, hierarchical(y), num_chains=CHAINS, num_draws=100)

        def watched(p):
            return jnp.stack([p["mu"], p["tau"], p["z"][0], log_likelihood(p, y)])

        # The chains' last draws are independent, so the ranks are exactly uniform.
        return (draws.map(watched).values[:, -1] < watched(truth)).sum(0), draws

    ranks, draws = jax.jit(jax.vmap(one))(jax.random.split(key, count))
    counts = [np.bincount(own // 2, minlength=(CHAINS + 1) // 2) for own in np.asarray(ranks).T]
    p_values = [stats.chisquare(own).pvalue for own in counts]
    alarms = {problem.partition(":")[0] for problem in draws.problems}
    return dict(zip(["mu", "tau", "z[0]", "likelihood"], p_values, strict=True)), len(
        alarms
    ) / count


def known_posteriors():
    """Targets, each with the exact mean of some of its parameters."""
    y = jnp.array([-1.0, 0.3, 0.5, 1.2, 2.4, 3.0])

    def marginal(p):
        priors = PRIOR["mu"].log_prob(p["mu"]) + PRIOR["tau"].log_prob(p["tau"])
        return priors + norm.logpdf(y, p["mu"], jnp.hypot(1, p["tau"])).sum()

    skewed = mc.Target(lambda p: (2 * jnp.log(p["x"]) - p["x"]).sum(), {"x": mc.positive(3)})
    exact = mc.grid(mc.Target(marginal, {"mu": mc.real(), "tau": mc.positive()})).mean()
    return {"hierarchical": (hierarchical(y), exact), "gamma": (skewed, {"x": 3.0})}


def coverage(key, count, target, exact):
    """How often mean ± 1.96 mcse holds the truth, how many such intervals, and the alarm rate."""
    hits, alarms = [], 0
    for own in jax.random.split(key, count):
        with warnings.catch_warnings(action="ignore", category=mc.InferenceWarning):
            draws = mc.sample(own, target)
        mean, error = draws.mean(), draws.mcse()
        hits += [np.ravel(abs(mean[n] - truth) < 1.96 * error[n]) for n, truth in exact.items()]
        alarms += bool(draws.problems)
    return np.concatenate(hits).mean(), len(np.concatenate(hits)), alarms / count


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=1000, help="data sets, and seeds")
    size, key = parser.parse_args().size, jax.random.key(0)
    p_values, alarms = calibration(key, size)
    print("Uniform ranks:", ", ".join(f"{name} p = {p:.2f}" for name, p in p_values.items()))
    print(f"Runs with a problem: {alarms:.1%}", flush=True)
    for name, (target, exact) in known_posteriors().items():
        covered, count, alarms = coverage(key, size, target, exact)
        print(
            f"{name}: {covered:.1%} of {count:,} intervals cover; alarms {alarms:.1%}", flush=True
        )


if __name__ == "__main__":
    main()
