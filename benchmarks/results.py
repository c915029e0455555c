"""The methods of `Draws`, and the checks of a model, against NumPy, SciPy and ArviZ."""

import tempfile
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from integration import arviz_smooth
from jax.scipy.stats import norm
from measure import close, race
from scipy import special, stats

import jaxmc as mc

KEY = jax.random.key(0)
Y = np.random.default_rng(0).normal(1, 1, (10, 3)).astype(np.float32)
LEVELS = [0.05, 0.5, 0.95]


def model(centre):
    return mc.Target.bayes(
        lambda p, data: norm.logpdf(p["x"], data["centre"]).sum(),
        lambda p, data: norm.logpdf(data["y"], p["x"]).sum(1),
        {"x": mc.real(3)},
        {"centre": centre, "y": Y},
    )


def log_terms(x):
    return -((Y - x[:, None]) ** 2).sum(2) / 2 - np.float32(1.5 * np.log(2 * np.pi))


def numpy_reweight(x):
    log_weights = arviz_smooth((0.2 * x).sum(1))[0]
    return special.softmax(log_weights) @ x


def numpy_loo(x):
    terms = log_terms(x).T
    log_weights = special.log_softmax(arviz_smooth(-terms)[0], axis=1)
    return special.logsumexp(log_weights + terms, axis=1)


def numpy_bridge(x):
    """Meng and Wong's (1996) iteration, with a normal fitted to one half of the draws."""
    fitted, held = np.array_split(x, 2)
    normal = stats.multivariate_normal(fitted.mean(0), np.cov(fitted.T))
    old, new = (
        log_terms(z).sum(1) + stats.norm.logpdf(z).sum(1) - normal.logpdf(z)
        for z in (held, normal.rvs(len(held), np.random.default_rng(0)))
    )
    shift, ratio = np.median(old), 1
    old, new = np.exp(old - shift), np.exp(new - shift)
    for _ in range(10):
        ratio = (new / (new + ratio)).mean() / (1 / (old + ratio)).mean()
    return shift + np.log(ratio)


def numpy_resample(x, weights):
    rng = np.random.default_rng(0)
    below = np.cumsum(weights, dtype=float)
    chosen = below.searchsorted(below[-1] * (rng.random() + np.arange(len(x))) / len(x))
    return x[rng.permutation(chosen)]


def of_size(size, folder):
    target, other = model(0.0), model(0.2)
    exact = {"x": mc.dist.Normal(Y.sum(0) / 11, 11**-0.5)}
    draws = mc.direct(KEY, exact, size)
    weighted = mc.importance(KEY, target, {"x": mc.dist.Normal(Y.mean(0), 0.4)}, num_draws=size)
    x, proposed = (np.asarray(own["x"][0]) for own in (draws, weighted))
    log_weights = np.asarray(weighted.log_weights[0])
    weights, noisy = np.exp(log_weights), close(0, 3 / size**0.5)

    def case(name, ours, peer, theirs, check=close(2e-3, 1e-3)):  # noqa: B008
        return f"{name}, {size:,} draws", partial(race, ours, {peer: theirs}, check)

    def same_mean(ours, theirs):
        return close(0, 8 / size**0.5)(np.mean(ours["x"][0], 0), theirs.mean(0))

    def same_density(ours, theirs):
        return abs(np.interp(theirs[0], *ours) - theirs[1]).max() < 0.1

    def kernel_density():
        points = np.linspace(x[:, 0].min(), x[:, 0].max(), 64)
        return points, stats.gaussian_kde(x[:, 0])(points)

    def through_file():
        draws.save(folder / "ours")
        return mc.load(folder / "ours")["x"]

    def through_numpy_file():
        np.savez(folder / "theirs.npz", x=x)
        return np.load(folder / "theirs.npz")["x"]

    def weighted_sd():
        weights = np.exp(log_weights)
        return np.sqrt(weights @ (proposed - weights @ proposed) ** 2)

    def simulate(key, p):
        return {"x": p["x"] + jax.random.normal(key, (3,))}

    def square(p):
        return jnp.exp(p["x"]) ** 2

    def numpy_predictive():
        return x + np.random.default_rng(0).standard_normal(x.shape, x.dtype)

    by_weight = {"axis": 0, "method": "inverted_cdf", "weights": weights}
    yield case("mean", draws.mean, "NumPy", lambda: x.mean(0, dtype=float))
    yield case("sd", draws.sd, "NumPy", lambda: x.std(0, dtype=float))
    yield case(
        "quantile", lambda: draws.quantile(LEVELS), "NumPy", lambda: np.quantile(x, LEVELS, 0)
    )
    yield case("weighted sd", weighted.sd, "NumPy", weighted_sd)
    yield case(
        "weighted quantile",
        lambda: weighted.quantile(LEVELS),
        "NumPy",
        lambda: np.quantile(proposed, LEVELS, **by_weight),
        noisy,
    )
    yield case(
        "expect", lambda: draws.expect(square), "NumPy", lambda: (np.exp(x) ** 2).mean(0, float)
    )
    yield case("density", lambda: draws.density("x[0]"), "SciPy", kernel_density, same_density)
    theirs = partial(numpy_resample, proposed, weights)
    yield case("resample", lambda: weighted.resample(KEY, size), "NumPy", theirs, same_mean)
    ours = partial(draws.predictive, KEY, simulate)
    yield case("predictive", ours, "NumPy", numpy_predictive, same_mean)
    ours = partial(draws.reweight, other, source=target)
    yield case("reweight", lambda: ours().mean(), "NumPy, ArviZ", partial(numpy_reweight, x))
    yield case(
        "loo", lambda: mc.loo(target, draws).pointwise, "NumPy, ArviZ", partial(numpy_loo, x)
    )
    ours = partial(mc.evidence, KEY, target, draws)
    yield case("evidence", lambda: ours().log_evidence, "NumPy", partial(numpy_bridge, x), noisy)
    yield case("save and load", through_file, "NumPy", through_numpy_file)


def cases(mode):
    with tempfile.TemporaryDirectory() as folder:
        for size in (10**4, 10**6):
            yield from of_size(size, Path(folder))
