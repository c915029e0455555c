"""The examples give the published or exact answers, from default starts."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, STANDARD_ERRORS, assert_mean
from scipy import special

import jaxmc as mc
from jaxmc.examples import change_point, rats, rats_correlated, rats_gibbs

# Posterior means and sds for the model of Gelfand, Hills, Racine-Poon and Smith (1990), with half
# a unit of each figure's last digit.
GROWTH = {
    "birth_weight": (106.57, 3.63, 0.005),
    "mu_beta": (6.186, 0.108, 5e-4),
    "sigma": (6.091, 0.464, 5e-4),
}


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
