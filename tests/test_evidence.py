"""Tempering and bridge sampling against known evidences, and their errors against their spread."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, STANDARD_ERRORS, assert_mean, assert_moments, mixture, of_x
from jax.scipy.stats import binom, gamma, norm, poisson
from scipy import stats

import jaxmc as mc
from jaxmc.examples import bioassay

BIOASSAY_PRIOR = {"alpha": mc.dist.Normal(0, 2), "beta": mc.dist.Normal(10, 10)}
COUNTS = np.array([3, 7, 4, 0, 5])
TWO_MODES = mixture([0.3, 0.7], [-10, 10], [1, 1])


def rate_target(a=2.0):
    return of_x(lambda x: gamma.logpdf(x, a) + poisson.logpmf(COUNTS, x).sum(), mc.positive())


def mixed(p):
    return jnp.log(jnp.array([0.2, 0.5, 0.3]))[p["k"]] + norm.logpdf(p["x"], p["k"]) + 4


# The target, a prior, and the log evidence.
KNOWN = {
    "bioassay": (bioassay.target, BIOASSAY_PRIOR, -4.0400),
    "beta-binomial": (
        lambda: of_x(lambda x: binom.logpmf(437, 980, x), mc.interval(0, 1)),
        mc.dist.Beta(1, 1),
        -np.log(981),
    ),
    "gamma-poisson": (
        rate_target,
        mc.dist.Gamma(2, 1),
        float(mc.conjugate.gamma_poisson(mc.dist.Gamma(2, 1), COUNTS).log_evidence),
    ),
    "discrete": (
        lambda: mc.Target(mixed, {"k": mc.discrete(range(3)), "x": mc.real()}),
        {"k": mc.dist.Categorical([0.6, 0.2, 0.2]), "x": mc.dist.Normal(0, 30)},
        4,
    ),
}


def assert_evidence(found, expected, largest_error):
    assert abs(found.log_evidence - expected) < STANDARD_ERRORS * found.log_evidence_error
    assert found.log_evidence_error < largest_error


@pytest.mark.parametrize(
    "name", [pytest.param("bioassay", marks=pytest.mark.quick), *list(KNOWN)[1:]]
)
def test_known_evidences(name):
    make, prior, expected = KNOWN[name]
    target = make()
    draws = mc.smc(KEY, target, prior)
    assert_evidence(draws, expected, 0.05)
    assert min(np.min(ess) for ess in jax.tree.leaves(draws.ess())) >= 10_000
    assert_evidence(mc.evidence(KEY, target, draws), expected, 0.02)
    assert_evidence(mc.evidence(KEY, target, mc.sample(KEY, target)), expected, 0.02)


def assert_standard_normal(z):
    """The mean and the share within 1.96, each to 4 standard errors."""
    z = np.array(z)
    assert (abs(z.mean(0)) < 4 / len(z) ** 0.5).all()
    assert (abs((abs(z) < 1.96).mean(0) - 0.95) < 4 * (0.95 * 0.05 / len(z)) ** 0.5).all()
    assert (abs(np.log(z.std(0))) < 4 / (2 * len(z)) ** 0.5).all()


def test_the_errors_of_tempering_cover_the_truth_at_their_rate():
    target, z = bioassay.target(), []
    for key in jax.random.split(KEY, 200):
        draws = mc.smc(key, target, BIOASSAY_PRIOR)
        mean = (draws.mean()["beta"] - 9.983) / draws.mcse()["beta"]
        z.append([(draws.log_evidence + 4.04) / draws.log_evidence_error, mean])
    assert_standard_normal(z)


def test_the_errors_of_bridge_sampling_cover_the_truth_at_their_rate():
    target, z = bioassay.target(), []
    kernel = mc.random_walk(target)
    for key in jax.random.split(KEY, 200):
        found = mc.evidence(key, target, mc.sample(key, kernel, num_chains=16, num_draws=400))
        z.append((found.log_evidence + 4.04) / found.log_evidence_error)
    assert_standard_normal(z)


def test_the_masses_of_two_far_modes():
    draws = mc.smc(KEY, TWO_MODES, mc.dist.Normal(0, 15))
    assert abs(draws.probability(lambda p: p["x"][0] > 0) - 0.7) < 0.02
    assert_mean(draws, lambda p: p["x"][0] > 0, 0.7)
    assert_evidence(draws, 5 * np.log(2 * np.pi), 0.05)
    assert_evidence(mc.evidence(KEY, TWO_MODES, draws), 5 * np.log(2 * np.pi), 0.05)
    with pytest.warns(mc.InferenceWarning, match=r"mc\.smc"):
        mc.sample(KEY, TWO_MODES, num_draws=200)


@pytest.mark.parametrize(
    "kernel",
    [mc.nuts, lambda t: mc.cycle(mc.random_walk(t, on="alpha"), mc.slice_sampler(t, on="beta"))],
    ids=["nuts", "blocks"],
)
def test_other_kernels_move_the_particles(kernel):
    target = bioassay.target()
    draws = mc.smc(KEY, target, BIOASSAY_PRIOR, kernel=kernel(target))
    assert_evidence(draws, -4.04, 0.05)
    assert_moments(draws, "beta", 9.983, 4.287)


def test_a_prior_that_spills_over_the_support_under_jit_and_grad():
    def summaries(a):
        draws = mc.smc(KEY, rate_target(a), mc.dist.Normal(0, 20), num_particles=16_384)
        return jnp.array([draws.mean()["x"], draws.log_evidence]), draws

    slopes, draws = jax.jit(jax.jacobian(summaries, has_aux=True))(2.0)
    assert not draws.problems
    assert_evidence(draws, KNOWN["gamma-poisson"][2], 0.05)
    expected = [1 / 6, stats.loggamma(21).mean() - np.log(6) - stats.loggamma(2).mean()]
    np.testing.assert_allclose(slopes, expected, atol=STANDARD_ERRORS * 0.25 / 8000**0.5)
    bridged = jax.grad(lambda a: mc.evidence(KEY, rate_target(a), draws).log_evidence)(2.0)
    assert bridged == pytest.approx(float(slopes[1]), abs=1e-3)


def test_what_tempering_and_bridging_cannot_do():
    target = rate_target()
    with pytest.raises(mc.InferenceError, match="every draw of the prior"):
        mc.smc(KEY, target, mc.dist.Normal(-50, 1))
    with pytest.warns(mc.InferenceWarning, match="Widen the prior"):
        mc.smc(KEY, target, mc.dist.Uniform(0, 3.5))
    with pytest.raises(ValueError, match="tempered"):
        mc.smc(KEY, target, mc.dist.Gamma(2, 1), kernel=mc.gibbs(target, lambda key, p: p))
    with pytest.raises(ValueError, match="never updates beta"):
        mc.smc(KEY, bioassay.target(), BIOASSAY_PRIOR, kernel=mc.hmc(bioassay.target(), on="alpha"))
    with pytest.raises(mc.InferenceError, match="this target's"):
        mc.evidence(KEY, target, mc.Draws({"x": np.random.default_rng(0).normal(size=(4, 100))}))
