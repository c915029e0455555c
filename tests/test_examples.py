"""The examples give the published or exact answers, from default starts."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, STANDARD_ERRORS, assert_mean
from scipy import special

import jaxmc as mc
from jaxmc.examples import bioassay, change_point, rats, rats_correlated, rats_gibbs, tune_proposal

# Posterior means and sds for the model of Gelfand, Hills, Racine-Poon and Smith (1990), with half
# a unit of each figure's last digit.
GROWTH = {
    "birth_weight": (106.57, 3.63, 0.005),
    "mu_beta": (6.186, 0.108, 5e-4),
    "sigma": (6.091, 0.464, 5e-4),
}


# Means and sds of alpha and beta, and the log evidence, by whether the prior is flat.
BIOASSAY = {
    False: ([0.9502, 9.983], [0.8635, 4.287], -4.0400),
    True: ([1.3147, 11.636], [1.1021, 5.773], 1.1832),
}


@pytest.mark.parametrize("flat", [False, True], ids=["normal prior", "flat prior"])
def test_five_methods_solve_the_bioassay_within_their_own_errors(flat):
    means, sds, log_evidence = map(np.array, BIOASSAY[flat])
    rounding = np.array([5e-5, 5e-4])
    for method, draws in bioassay.solutions(KEY, bioassay.target(flat)).items():
        # A grid and an approximation state a likely error; the others, a standard error.
        errors = {"grid": 1, "Laplace": 2}.get(method, STANDARD_ERRORS)
        both = draws.map(lambda p: jnp.stack([p["alpha"], p["beta"]]))
        assert (abs(both.mean() - means) < errors * both.mcse() + rounding).all(), method
        squares = both.map(lambda x: (x - means) ** 2)
        allowed = errors * squares.mcse() + 2 * sds * rounding
        assert (abs(squares.mean() - sds**2) < allowed).all(), method
        if method != "MCMC":
            allowed = errors * draws.log_evidence_error + 5e-5
            assert abs(draws.log_evidence - log_evidence) < allowed, method


def test_laplace_of_the_bioassay():
    fit = mc.laplace(bioassay.target(flat=True))
    assert fit.mode == pytest.approx({"alpha": 0.8466, "beta": 7.7488}, abs=2e-4)
    np.testing.assert_allclose(np.diag(fit.covariance) ** 0.5, [1.0191, 4.8728], rtol=1e-3)


@pytest.mark.parametrize(
    ("name", "chains"),
    [("Gibbs", 4096), ("Metropolis within Gibbs", None), ("NUTS within Gibbs", None)],
)
def test_growth_curves(name, chains):
    kernel = rats_gibbs.samplers(rats.target())[name]
    draws = mc.sample(KEY, kernel, num_chains=chains).map(rats.population)
    assert draws["sigma"].max() < 10  # No chain is left in a trap.
    for entry, (mean, sd, rounding) in GROWTH.items():
        error = STANDARD_ERRORS * draws.mcse()[entry]
        assert abs(draws.mean()[entry] - mean) < error + rounding
        assert abs(draws.sd()[entry] - sd) < error + rounding


def test_correlated_growth_curves_agree_between_gibbs_and_hmc():
    target = rats_correlated.target()
    gibbs, hmc = (
        mc.sample(KEY, kernel, ess=3000).map(rats_correlated.population)
        for kernel in (rats_correlated.sampler(target), target)
    )
    gaps = jax.tree.map(
        lambda a, b, u, v: abs(a - b) / jnp.hypot(u, v),
        gibbs.mean(),
        hmc.mean(),
        gibbs.mcse(),
        hmc.mcse(),
    )
    assert max(gap.max() for gap in jax.tree.leaves(gaps)) < STANDARD_ERRORS


@pytest.mark.parametrize("objective", [tune_proposal.effective_draws, mc.expected_squared_jump])
def test_gradient_ascent_finds_the_best_proposal(objective):
    """Within 10% of the best scale, the exact ESS and squared jump are within 1% of their best."""
    assert tune_proposal.tune(KEY, objective) == pytest.approx(2.43, rel=0.1)


def test_the_change_point_matches_its_closed_form():
    counts, prior = change_point.COUNTS, change_point.RATE_PRIOR
    years = np.arange(1, len(counts))
    sides = [
        [mc.conjugate.gamma_poisson(prior, part) for part in np.split(counts, [year])]
        for year in years
    ]
    masses = special.softmax([early.log_evidence + late.log_evidence for early, late in sides])
    rate = masses @ [early.posterior.shape / early.posterior.rate for early, _ in sides]
    draws = mc.sample(KEY, change_point.target())
    assert_mean(draws, lambda p: jnp.stack([p["year"], p["early"]]), [masses @ years, rate])
    assert_mean(draws, lambda p: p["year"] == years[masses > 0.01], masses[masses > 0.01])
