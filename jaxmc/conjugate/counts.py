"""Conjugate updates for counts.

Each evidence is likelihood times prior over posterior, which Bayes' rule makes the same at every
point. At the posterior mean none of the three is large, so nothing cancels.
"""

from typing import Any

from jaxmc.compilation import array_settings
from jaxmc.conjugate.update import Update, as_prior, beside, given, observed, total
from jaxmc.dist import (
    Beta,
    BetaBinomial,
    Categorical,
    Dirichlet,
    Gamma,
    NegativeBinomial,
    special,
)
from jaxmc.dist.arguments import COUNT, NON_NEGATIVE, Array, broadcast, require_each
from jaxmc.dist.special import Split, log


@array_settings()
def beta_binomial(prior: Beta, successes: Any, trials: Any) -> Update[Beta]:
    """The probability of success. `predict(trials)` gives the successes in new trials.

    >>> beta_binomial(Beta(1, 1), successes=437, trials=980).posterior
    Beta(a=438, b=544)
    """
    prior = as_prior(prior, Beta)
    shape = prior.batch_shape
    successes = observed("successes", successes, COUNT, shape)
    failures = beside(successes, "trials", trials, COUNT) - successes
    successes = require_each("successes", successes, failures >= 0, "It must not exceed trials")
    a, b = prior.a + total(successes, shape), prior.b + total(failures, shape)
    posterior = Beta(a, b)

    def log_evidence() -> Array:
        p = Split.between(a, b)
        likelihood = total(special.log_binomial_mass(successes, failures, p), shape)
        before = special.log_beta_density(prior.a, prior.b, p)
        return likelihood + before - special.log_beta_density(a, b, p)

    return Update(posterior, _successes, lambda: _successes(posterior), log_evidence)


@array_settings()
def gamma_poisson(prior: Gamma, counts: Any, exposure: Any = 1) -> Update[Gamma]:
    """The rate of counts ~ Poisson(rate * exposure). `predict(exposure)` gives a new count."""
    prior = as_prior(prior, Gamma)
    shape = prior.batch_shape
    counts = observed("counts", counts, COUNT, shape)
    exposure = broadcast(beside(counts, "exposure", exposure, NON_NEGATIVE), counts.shape)
    possible = (exposure > 0) | (counts == 0)
    counts = require_each("counts", counts, possible, "It must be 0 where exposure is 0")
    a, rate = prior.shape + total(counts, shape), prior.rate + total(exposure, shape)
    posterior = Gamma(a, rate)

    def log_evidence() -> Array:
        def log_density(a: Array, rate: Array) -> Array:
            return special.log_gamma_density(a, rate * mean, log(rate) + log(mean)) + log(rate)

        mean = a / rate
        likelihood = total(special.log_poisson_mass(counts, mean * exposure), shape)
        return likelihood + log_density(prior.shape, prior.rate) - log_density(a, rate)

    return Update(posterior, _count, lambda: _count(posterior), log_evidence)


@array_settings()
def dirichlet_multinomial(prior: Dirichlet, counts: Any) -> Update[Dirichlet]:
    """The probabilities of categories, from a count for each, or from rows of such counts."""
    prior = as_prior(prior, Dirichlet)
    shape, counts = prior.concentration.shape, given("counts", counts, COUNT)
    if counts.shape[-1:] != shape[-1:]:
        raise ValueError(
            f"counts has shape {counts.shape}, but needs a count for each of {shape[-1]} "
            "categories along its last axis. Tally labels with numpy.bincount."
        )
    counts = observed("counts", counts, COUNT, shape)
    concentration = prior.concentration + total(counts, shape)
    posterior = Dirichlet(concentration)

    def log_evidence() -> Array:
        p = _category(posterior).p
        likelihood = total(special.log_multinomial_mass(counts, p), shape[:-1])
        before = special.log_dirichlet_density(prior.concentration, p)
        return likelihood + before - special.log_dirichlet_density(concentration, p)

    return Update(posterior, _category, lambda: _category(posterior), log_evidence)


def _successes(posterior: Beta, trials: Any = 1) -> BetaBinomial:
    return BetaBinomial(given("trials", trials, COUNT), posterior.a, posterior.b)


def _count(posterior: Gamma, exposure: Any = 1) -> NegativeBinomial:
    mean = posterior.shape / posterior.rate * given("exposure", exposure, NON_NEGATIVE)
    return NegativeBinomial(posterior.shape, mean=mean)


def _category(posterior: Dirichlet) -> Categorical:
    return Categorical(logits=log(posterior.concentration))
