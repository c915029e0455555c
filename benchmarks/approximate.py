"""VI against NumPyro's SVI, SMC against BlackJAX's, and ABC against NumPy."""

import itertools
import math
from functools import partial

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import posteriors
from jax.scipy.stats import norm
from measure import Row, close, race, seconds, timed
from numpyro.infer import SVI, Trace_ELBO, autoguide

import jaxmc as mc
from jaxmc.examples import bioassay

KEY = jax.random.key(0)
ELBO_GAP = 0.25  # The ELBO to reach is this far below the best that either library finds.
RATES = (0.003, 0.01, 0.03, 0.1, 0.3)
PARTICLES = (1, 8)
CHECKPOINTS = 25
EVIDENCE_ERROR = 0.01
SEEDS = 24
VI_POSTERIORS = ("kidiq", "ar5", "eight_schools", "rats")


def svi_paths(target, family, elbo_of):
    """For each configuration and seed, the seconds spent and the ELBO at growing step counts."""
    size = target.space.size

    def model():
        everywhere = numpyro.distributions.ImproperUniform(
            numpyro.distributions.constraints.real, (), (size,)
        )
        numpyro.factor("density", target.unconstrained_log_density(numpyro.sample("x", everywhere)))

    for particles in PARTICLES:
        kind = (
            autoguide.AutoMultivariateNormal
            if family == "full_rank"
            else autoguide.AutoDiagonalNormal
        )
        guide = kind(model)

        def fitter(rate, guide=guide, particles=particles):
            return SVI(model, guide, numpyro.optim.Adam(rate), Trace_ELBO(particles))

        @jax.jit
        def steps(state, rate, count, fitter=fitter):
            svi = fitter(rate)
            svi.constrain_fn = first.constrain_fn  # noqa: B023
            return jax.lax.fori_loop(0, count, lambda _, state: svi.update(state)[0], state)

        first = fitter(0.1)
        start = first.init(KEY)
        steps(start, 0.1, 1)
        for rate in RATES:
            state, spent, done, path = start, 0, 0, []
            for total in np.geomspace(50, 200_000 // particles, CHECKPOINTS).astype(int):
                state, elapsed = timed(steps, state, rate, int(total - done))
                fit, spent, done = (
                    guide.get_posterior(first.get_params(state)),
                    spent + elapsed,
                    total,
                )
                factor = fit.scale_tril if family == "full_rank" else jnp.diag(fit.scale)
                path.append((spent, elbo_of(fit.loc, factor)))
                if spent > 4:
                    break
            yield f"Adam({rate}), {particles} draws", path


def compare_vi(name, family, mode):
    numpyro.enable_validation(False)  # High rates diverge.
    target = mc.Target(*posteriors.load(name, mode.posteriordb))
    noise = jax.random.normal(KEY, (4000, target.space.size))
    noise = jnp.concatenate([noise, -noise])

    @jax.jit
    def elbo_of(loc, factor):
        heights = jax.vmap(target.unconstrained_log_density)(loc + noise @ factor.T)
        return jnp.nan_to_num(heights.mean() + jnp.log(factor.diagonal()).sum(), nan=-jnp.inf)

    fit, first = timed(mc.vi, KEY, target, family)
    ours = elbo_of(fit.unconstrained.loc, fit.unconstrained.factor)
    (own,) = seconds(partial(mc.vi, KEY, target, family))
    paths = dict(svi_paths(target, family, elbo_of))
    goal = max(ours, *(elbo for path in paths.values() for _, elbo in path)) - ELBO_GAP
    times = {c: next((t for t, e in path if e >= goal), math.inf) for c, path in paths.items()}
    best = min(times, key=times.get)
    peer = f"NumPyro SVI, {best if times[best] < math.inf else 'which never gets there'}"
    return Row(peer, (own, times[best]), bool(ours >= goal), (first,))


def smc_cases():
    """The log-likelihood of a vector, the normal prior's means and sds, and the log evidence."""
    data = jax.tree.map(jnp.array, bioassay.DATA, is_leaf=lambda x: isinstance(x, list))

    def deaths(x):
        return bioassay.log_likelihood({"alpha": x[0], "beta": x[1]}, data).sum()

    yield "Bioassay", deaths, np.array([0.0, 10]), np.array([2.0, 10]), -4.04

    centre = 10 * np.eye(10)[0]

    def modes(x):
        return jnp.logaddexp(
            *(np.log(w) + norm.logpdf(x, c).sum() for w, c in [(0.3, -centre), (0.7, centre)])
        )

    yield (
        "Two modes, 10",
        modes,
        np.zeros(10),
        np.full(10, 15.0),
        float(norm.logpdf(centre, 0, 226**0.5).sum()),
    )

    rng = np.random.default_rng(0)
    X = rng.normal(size=(100, 20)) + rng.normal(size=(100, 1))
    y = X @ rng.normal(size=20) + rng.normal(size=100)
    cov = np.eye(100) + 9 * X @ X.T
    exact = -(y @ np.linalg.solve(cov, y) + np.linalg.slogdet(2 * np.pi * cov)[1]) / 2
    yield (
        "Regression, 20",
        lambda x: norm.logpdf(y, X @ x).sum(),
        np.zeros(20),
        np.full(20, 3.0),
        exact,
    )


def blackjax_smc(log_likelihood, mean, sd, key, step_size, leaps, moves, count):
    """Adaptive tempering, with HMC whose metric is the particles' covariance."""

    def log_prior(x):
        return norm.logpdf(x, mean, sd).sum()

    def kernel(metric):
        settings = {"step_size": step_size, "inverse_mass_matrix": metric}
        return blackjax.adaptive_tempered_smc(
            log_prior,
            log_likelihood,
            partial(blackjax.hmc.build_kernel(), num_integration_steps=leaps),
            blackjax.hmc.init,
            blackjax.smc.extend_params(settings),
            blackjax.smc.resampling.systematic,
            0.6,
            num_mcmc_steps=moves,
        )

    def step(carry):
        state, key, total = carry
        key, own = jax.random.split(key)
        # Moves come before the next reweighting, so this is the covariance that they face.
        state, info = kernel(jnp.cov(state.particles.T, aweights=state.weights)).step(own, state)
        return state, key, total + info.log_likelihood_increment

    key, start_key = jax.random.split(key)
    state = kernel(np.eye(len(mean))).init(
        mean + sd * jax.random.normal(start_key, (count, len(mean)))
    )
    return jax.lax.while_loop(lambda c: c[0].tempering_param < 1, step, (state, key, 0.0))[2]


def cost_of_error(run, exact):
    """Seconds for the wanted root-mean-square error, if that falls as one over the root of time."""
    run(KEY)
    found, times = np.array([timed(run, key) for key in jax.random.split(KEY, SEEDS)]).T
    return np.nan_to_num(
        np.median(times) * ((found - exact) ** 2).mean() / EVIDENCE_ERROR**2, nan=np.inf
    )


def compare_smc(log_likelihood, mean, sd, exact):
    """The cost counts the error, so any answer is right at its price."""
    target = mc.Target.bayes(
        lambda x: norm.logpdf(x, mean, sd).sum(), log_likelihood, mc.real(len(mean))
    )
    prior = mc.dist.Normal(mean, sd)
    first = timed(mc.smc, KEY, target, prior)[1]
    ours = cost_of_error(lambda key: mc.smc(key, target, prior).log_evidence, exact)
    peers = {}
    for moves in (1, 3):
        run = partial(blackjax_smc, log_likelihood, mean, sd, leaps=3, moves=moves, count=4096)
        run = jax.jit(run)
        for step in (0.3, 0.5):
            peers[f"BlackJAX, {moves} x 3 steps of {step}"] = partial(run, step_size=step)
    best = min(peers, key=lambda label: cost_of_error(peers[label], exact))
    # The least of noisy figures is too low, so the winner runs again with other keys.
    theirs = cost_of_error(lambda key: peers[best](jax.random.fold_in(key, 7)), exact)
    return Row(best, (ours, theirs), ours < math.inf, (first,))


def normal_sample(xp, theta, noise):
    x = theta[..., :1] + xp.exp(theta[..., 1:]) * noise
    return xp.stack([x.mean(-1), xp.log(x.std(-1))], -1)


def moving_average(xp, theta, noise):
    x = noise[..., 2:] + theta[..., :1] * noise[..., 1:-1] + theta[..., 1:] * noise[..., :-2]
    return xp.stack([(x[..., lag:] * x[..., :-lag]).mean(-1) for lag in (1, 2)], -1)


def g_and_k(xp, theta, noise):
    x = (1 + 0.8 * xp.tanh(theta[..., :1] * noise / 2)) * (1 + noise**2) ** theta[..., 1:] * noise
    return xp.stack([x.mean(-1), abs(x).mean(-1)], -1)


def numpy_abc(model, length, observed, count, dtype):
    rng, batch = np.random.default_rng(0), 2**16 // length
    theta = rng.random((count, 2), dtype)
    parts = (theta[i : i + batch] for i in range(0, count, batch))
    found = np.concatenate(
        [model(np, part, rng.standard_normal((len(part), length), dtype)) for part in parts]
    )
    scales = np.subtract(*np.quantile(found[:2048], [0.75, 0.25], axis=0)).astype(dtype)
    distances = (((found - observed) / scales) ** 2).sum(1)
    return theta[np.argpartition(distances, count // 200)[: count // 200]].mean(0)


def compare_abc(model, length, count):
    observed = model(np, np.array([0.6, 0.2]), np.random.default_rng(1).normal(size=length))
    prior = mc.dist.Uniform(np.zeros(2), 1)

    def simulate(key, theta):
        return model(jnp, theta, jax.random.normal(key, (length,)))

    def ours():
        return mc.abc(KEY, prior, simulate, observed, num_simulations=count, keep=0.005).mean()

    peer = partial(numpy_abc, model, length, observed, count)
    peers = {f"NumPy, {t.__name__}": partial(peer, t) for t in (np.float32, np.float64)}
    return race(ours, peers, close(0, 0.07))


def cases(mode):
    for name, *case in smc_cases():
        yield f"smc, {name}", partial(compare_smc, *case)
    for name, family in itertools.product(VI_POSTERIORS, ("full_rank", "mean_field")):
        yield f"vi, {name}, {family}", partial(compare_vi, name, family, mode)
    simulators = [(normal_sample, 20), (moving_average, 102), (g_and_k, 50)]
    for (model, length), count in itertools.product(simulators, (10**5, 10**6)):
        yield f"abc, {model.__name__}, {count:,}", partial(compare_abc, model, length, count)
