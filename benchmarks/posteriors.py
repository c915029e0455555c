"""Nine posteriors from posteriordb (Magnusson, Torgander, Bürkner, Zhang, Carpenter, Vehtari), and
three of simulated data.

Each is written once, the plain way, and every library samples that same function.
"""

import json
import zipfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import beta, cauchy, norm, t

import jaxmc as mc


def eight_schools(raw):
    def log_density(p, data):
        prior = (
            norm.logpdf(p["z"]).sum() + norm.logpdf(p["mu"], 0, 5) + cauchy.logpdf(p["tau"], 0, 5)
        )
        return prior + norm.logpdf(data["y"], p["mu"] + p["tau"] * p["z"], data["sigma"]).sum()

    params = {"z": mc.real(8), "mu": mc.real(), "tau": mc.positive()}
    return log_density, params, {"y": raw["y"], "sigma": raw["sigma"]}


def kidiq(raw):
    def log_density(p, data):
        likelihood = norm.logpdf(data["y"], data["X"] @ p["beta"], p["sigma"]).sum()
        return cauchy.logpdf(p["sigma"], 0, 2.5) + likelihood

    school, iq = raw["mom_hs"], raw["mom_iq"]
    X = np.column_stack([np.ones_like(iq), school, iq, school * iq])
    params = {"beta": mc.real(4), "sigma": mc.positive()}
    return log_density, params, {"X": X, "y": raw["kid_score"]}


def ar5(raw):
    def log_density(p, data):
        prior = (
            norm.logpdf(p["alpha"], 0, 10)
            + norm.logpdf(p["beta"], 0, 10).sum()
            + cauchy.logpdf(p["sigma"], 0, 2.5)
        )
        mean = p["alpha"] + data["lags"] @ p["beta"]
        return prior + norm.logpdf(data["y"], mean, p["sigma"]).sum()

    y = raw["y"]
    lags = np.column_stack([y[5 - k : -k] for k in range(1, 6)])
    params = {"alpha": mc.real(), "beta": mc.real(5), "sigma": mc.positive()}
    return log_density, params, {"lags": lags, "y": y[5:]}


def garch(raw):
    def log_density(p, data):
        def step(variance, y):
            return p["alpha0"] + p["w"][0] * (y - p["mu"]) ** 2 + p["w"][1] * variance, variance

        _, variances = jax.lax.scan(step, data["sigma1"] ** 2, data["y"])
        return norm.logpdf(data["y"], p["mu"], jnp.sqrt(variances)).sum()

    params = {"mu": mc.real(), "alpha0": mc.positive(), "w": mc.simplex(3)}
    return log_density, params, {"y": raw["y"], "sigma1": raw["sigma1"]}


def mixture(raw):
    def log_density(p, data):
        prior = (
            norm.logpdf(p["mu"], 0, 2).sum()
            + norm.logpdf(p["sigma"], 0, 2).sum()
            + beta.logpdf(p["theta"], 5, 5)
        )
        first = jnp.log(p["theta"]) + norm.logpdf(data["y"], p["mu"][0], p["sigma"][0])
        second = jnp.log1p(-p["theta"]) + norm.logpdf(data["y"], p["mu"][1], p["sigma"][1])
        return prior + jnp.logaddexp(first, second).sum()

    params = {"mu": mc.ordered(2), "sigma": mc.positive(2), "theta": mc.interval(0, 1)}
    return log_density, params, {"y": raw["y"]}


def rats(raw):
    def log_density(p, data):
        prior = (
            norm.logpdf(p["mu_alpha"], 0, 100)
            + norm.logpdf(p["mu_beta"], 0, 100)
            + norm.logpdf(p["alpha"], p["mu_alpha"], p["sigma_alpha"]).sum()
            + norm.logpdf(p["beta"], p["mu_beta"], p["sigma_beta"]).sum()
        )
        mean = p["alpha"][data["rat"]] + p["beta"][data["rat"]] * (data["x"] - 22)
        return prior + norm.logpdf(data["y"], mean, p["sigma_y"]).sum()

    params = {"alpha": mc.real(30), "beta": mc.real(30), "mu_alpha": mc.real()}
    params |= {"mu_beta": mc.real(), "sigma_y": mc.positive()}
    params |= {"sigma_alpha": mc.positive(), "sigma_beta": mc.positive()}
    return log_density, params, {"rat": raw["rat"].astype(int) - 1, "x": raw["x"], "y": raw["y"]}


def radon(raw):
    def log_density(p, data):
        prior = (
            norm.logpdf(p["z"]).sum()
            + norm.logpdf(p["mu_alpha"], 0, 10)
            + norm.logpdf(p["beta"], 0, 10).sum()
            + norm.logpdf(p["sigma_alpha"])
            + norm.logpdf(p["sigma_y"])
        )
        alpha = p["mu_alpha"] + p["sigma_alpha"] * p["z"]
        mean = alpha[data["county"]] + p["beta"][0] * data["uranium"] + p["beta"][1] * data["floor"]
        return prior + norm.logpdf(data["y"], mean, p["sigma_y"]).sum()

    params = {"z": mc.real(85), "mu_alpha": mc.real(), "beta": mc.real(2)}
    params |= {"sigma_alpha": mc.positive(), "sigma_y": mc.positive()}
    data = {"county": raw["county_idx"].astype(int) - 1, "y": raw["log_radon"]}
    return log_density, params, data | {"uranium": raw["log_uppm"], "floor": raw["floor_measure"]}


def irt(raw):
    def log_density(p, data):
        prior = (
            sum(cauchy.logpdf(p[name], 0, 2) for name in ("sigma_theta", "sigma_a", "sigma_b"))
            + norm.logpdf(p["mu_b"], 0, 5)
            + norm.logpdf(p["theta"], 0, p["sigma_theta"]).sum()
            + norm.logpdf(p["log_a"], 0, p["sigma_a"]).sum()
            + norm.logpdf(p["b"], p["mu_b"], p["sigma_b"]).sum()
        )
        logit = jnp.exp(p["log_a"])[:, None] * (p["theta"] - p["b"][:, None])
        return prior + (data["y"] * logit - jax.nn.softplus(logit)).sum()

    params = {"theta": mc.real(100), "log_a": mc.real(20), "b": mc.real(20), "mu_b": mc.real()}
    params |= {name: mc.positive() for name in ("sigma_theta", "sigma_a", "sigma_b")}
    return log_density, params, {"y": raw["y"]}


def diamonds(raw):
    def log_density(p, data):
        prior = (
            norm.logpdf(p["b"]).sum()
            + t.logpdf(p["intercept"], 3, 8, 10)
            + t.logpdf(p["sigma"], 3, 0, 10)
        )
        return prior + norm.logpdf(data["y"], p["intercept"] + data["X"] @ p["b"], p["sigma"]).sum()

    X = raw["X"][:, 1:]
    params = {"b": mc.real(24), "intercept": mc.real(), "sigma": mc.positive()}
    return log_density, params, {"X": X - X.mean(0), "y": raw["Y"]}


def logistic(rng):
    """10,000 rows of 100 predictors, with correlations of 0.9 to the power of their distance."""

    def log_density(p, data):
        logit = p["intercept"] + data["X"] @ p["beta"]
        prior = norm.logpdf(p["intercept"], 0, 5) + norm.logpdf(p["beta"]).sum()
        return prior + (data["y"] * logit - jax.nn.softplus(logit)).sum()

    factor = np.linalg.cholesky(0.9 ** abs(np.arange(100) - np.arange(100)[:, None]))
    X = rng.normal(size=(10_000, 100)) @ factor.T
    y = rng.logistic(size=10_000) < X @ rng.normal(0, 0.2, 100) - 0.5
    return log_density, {"intercept": mc.real(), "beta": mc.real(100)}, {"X": X, "y": 1.0 * y}


def volatility(rng):
    """Kim, Shephard and Chib's (1998) model, with 1,000 non-centred states."""

    def log_density(p, y):
        def step(h, shock):
            return (p["phi"] * h + shock,) * 2

        shocks = p["sigma"] * p["z"]
        h = p["mu"] + jax.lax.scan(step, 0.0, shocks.at[0].divide(jnp.sqrt(1 - p["phi"] ** 2)))[1]
        prior = norm.logpdf(p["z"]).sum() + norm.logpdf(p["mu"], 0, 5) + norm.logpdf(p["sigma"])
        prior += beta.logpdf((p["phi"] + 1) / 2, 20, 1.5)
        return prior - (h + y**2 * jnp.exp(-h)).sum() / 2

    h = np.convolve(rng.normal(size=1200), 0.25 * 0.95 ** np.arange(201), "valid") - 1
    params = {"z": mc.real(1000), "mu": mc.real()}
    params |= {"phi": mc.interval(-1, 1), "sigma": mc.positive()}
    return log_density, params, np.exp(h / 2) * rng.normal(size=1000)


def horseshoe(rng):
    """Piironen and Vehtari's (2017) regularized, non-centred form: 100 rows, 5 signals among 50.

    The scales are given as logarithms, since a half-Cauchy has no moments to judge by.
    """

    def half_cauchy(log_x, scale):
        return (cauchy.logpdf(jnp.exp(log_x), 0, scale) + log_x).sum()

    def log_density(p, data):
        scales = (jnp.exp(-2 * (p["log_tau"] + p["log_lambda"])) + 1 / 4) ** -0.5
        prior = half_cauchy(p["log_lambda"], 1) + half_cauchy(p["log_tau"], 0.02)
        prior += norm.logpdf(p["z"]).sum() + norm.logpdf(p["sigma"], 0, 2)
        return prior + norm.logpdf(data["y"], data["X"] @ (scales * p["z"]), p["sigma"]).sum()

    X = rng.normal(size=(100, 50))
    y = X[:, :5] @ [1, -0.8, 0.6, -0.4, 0.3] + rng.normal(size=100)
    params = {"z": mc.real(50), "log_lambda": mc.real(50), "log_tau": mc.real()}
    return log_density, params | {"sigma": mc.positive()}, {"X": X, "y": y}


SIMULATED = {"logistic": logistic, "volatility": volatility, "horseshoe": horseshoe}
POSTERIORS = {
    "eight_schools": (eight_schools, "eight_schools"),
    "kidiq": (kidiq, "kidiq"),
    "ar5": (ar5, "arK"),
    "garch": (garch, "garch"),
    "mixture": (mixture, "low_dim_gauss_mix"),
    "rats": (rats, "rats_data"),
    "radon": (radon, "radon_mn"),
    "irt": (irt, "irt_2pl"),
    "diamonds": (diamonds, "diamonds"),
}
NAMES = [*POSTERIORS, *SIMULATED]


def load(name, posteriordb):
    """The arguments of `mc.Target` for one posterior, given the path of a posteriordb clone."""
    if name in SIMULATED:
        return SIMULATED[name](np.random.RandomState(0))  # Its stream is the same in every NumPy.
    build, stem = POSTERIORS[name]
    archive = Path(posteriordb, "posterior_database", "data", "data", f"{stem}.json.zip")
    raw = json.loads(zipfile.Path(archive, f"{stem}.json").read_text())
    return build({key: np.asarray(value, float) for key, value in raw.items()})
