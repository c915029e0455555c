"""Grid, importance and rejection sampling, Laplace and Pareto smoothing, against NumPy."""

import math
from functools import partial
from typing import NamedTuple

import arviz
import jax
import jax.numpy as jnp
import numpy as np
from measure import close, race
from scipy import optimize, special

import jaxmc as mc
from jaxmc.examples import bioassay

SIZES = (10**4, 4 * 10**6)
PRECISIONS = ("float32", "float64")
KEY = jax.random.key(0)
BATCH = 2**15  # The peers work in cache-sized batches.


class Model(NamedTuple):
    target: mc.Target
    log_density: object  # In NumPy, of one array for each parameter.
    bounds: list
    loc: list  # Of a normal proposal.
    scale: list


def softplus(x):
    """Several times as fast as `np.logaddexp(0, x)`."""
    return np.maximum(x, 0) + np.log(1 + np.exp(-abs(x)))


def dose_response():
    rows = list(zip(*bioassay.DATA.values(), strict=True))

    def log_density(alpha, beta):
        total = -(alpha**2) / 8 - math.log(40 * math.pi) - (beta - 10) ** 2 / 200
        for dose, deaths, log_ways in rows:
            logit = alpha + beta * dose
            total += log_ways + deaths * logit - 5 * softplus(logit)
        return total

    return Model(bioassay.target(), log_density, [(-5, 8), (-5, 45)], [0, 10], [2, 10])


def robust_line():
    """Three parameters, and 30 observations with Student t errors."""
    rng = np.random.default_rng(0)
    x = np.linspace(-1, 1, 30)
    y = 1 + 2 * x + rng.standard_t(4, 30)

    def log_density(a, b, log_sigma, xp=np):
        """Written so that it suits both libraries."""
        z = (y.astype(a.dtype) - a[..., None] - b[..., None] * x.astype(a.dtype)) * xp.exp(
            -log_sigma[..., None]
        )
        prior = -(a**2 + b**2) / 50 - log_sigma**2 / 2
        return prior - 2.5 * (xp.log(1 + z * z / 4) @ np.ones(30, a.dtype)) - 30 * log_sigma

    target = mc.Target(lambda p: log_density(*p, xp=jnp), (mc.real(),) * 3)
    return Model(
        target,
        log_density,
        [(-0.7, 2.4), (-0.5, 4.5), (-1.3, 0.9)],
        [0.9, 2, -0.2],
        [0.5, 0.8, 0.45],
    )


def as_params(model, items):
    return jax.tree.unflatten(jax.tree.structure(model.target.space.shapes), items)


def proposal_of(model):
    return as_params(model, list(map(mc.dist.Normal, model.loc, model.scale)))


def answer(draws):
    return draws.log_evidence, *jax.tree.leaves(draws.mean())


def numpy_grid(model, count, dtype):
    sides = [
        (low + (high - low) * (np.arange(count) + 0.5) / count).astype(dtype)
        for low, high in model.bounds
    ]
    first, *others = np.meshgrid(*sides, indexing="ij", sparse=True)
    log_mass = np.empty((count,) * len(sides), dtype)
    rows = max(BATCH // log_mass[0].size, 1)
    for i in range(0, count, rows):
        log_mass[i : i + rows] = model.log_density(first[i : i + rows], *others)
    peak = log_mass.max()
    log_mass -= peak
    mass = np.exp(log_mass, out=log_mass)
    total, axes = mass.sum(), set(range(len(sides)))
    means = [side @ mass.sum(tuple(axes - {i})) / total for i, side in enumerate(sides)]
    cell = math.prod((high - low) / count for low, high in model.bounds)
    return peak + math.log(total * cell), *means


def normal_batch(model, rng, count, dtype):
    """Draws, and their log-ratios."""
    z = rng.standard_normal((len(model.loc), count), dtype)
    x = np.array(model.loc, dtype)[:, None] + np.array(model.scale, dtype)[:, None] * z
    constant = sum(math.log(scale * math.sqrt(2 * math.pi)) for scale in model.scale)
    return x, model.log_density(*x) + (z * z).sum(0) / 2 + constant


def scipy_laplace(model):
    def loss(x):
        return -model.log_density(*x[:, None])[0]

    fit = optimize.minimize(loss, np.zeros(len(model.loc)))
    steps = 1e-3 * np.eye(len(fit.x))
    corners = [(1, 1, 1), (1, -1, -1), (-1, 1, -1), (-1, -1, 1)]
    hessian = sum(
        -sign * model.log_density(*(fit.x + i * steps + j * steps[:, None]).T)
        for i, j, sign in corners
    )
    factor = np.linalg.cholesky(np.linalg.inv(hessian / 4e-6))
    return np.log(np.diag(factor) * math.sqrt(2 * math.pi)).sum() - fit.fun, *fit.x, factor


def fitted_batches(model):
    """A Student t with 4 degrees of freedom at the mode."""
    _, *loc, factor = scipy_laplace(model)
    size = len(loc)
    constant = special.gammaln(2 + size / 2) - size / 2 * math.log(4 * math.pi)
    constant = float(constant - np.log(np.diag(factor)).sum())

    def batch(model, rng, count, dtype):
        z = rng.standard_normal((size, count), dtype) / np.sqrt(
            rng.standard_gamma(2, count, dtype) / 2
        )
        x = np.array(loc, dtype)[:, None] + factor.astype(dtype) @ z
        log_proposal = constant - (2 + size / 2) * np.log(1 + (z * z).sum(0) / 4)
        return x, model.log_density(*x) - log_proposal

    return batch


def numpy_importance(model, count, dtype, fitted):
    """With no Pareto smoothing, and no checks."""
    rng, batch = np.random.default_rng(0), fitted_batches(model) if fitted else normal_batch
    x, weights = np.empty((len(model.loc), count), dtype), np.empty(count, dtype)
    for i in range(0, count, BATCH):
        x[:, i : i + BATCH], weights[i : i + BATCH] = batch(
            model, rng, min(BATCH, count - i), dtype
        )
    peak = weights.max()
    weights -= peak
    total = np.exp(weights, out=weights).sum()
    return peak + math.log(total / count), *(x @ weights / total)


def numpy_rejection(model, count, dtype, fitted):
    """The bound comes from the first batch, and is not checked again."""
    rng, batch = np.random.default_rng(0), fitted_batches(model) if fitted else normal_batch
    kept, accepted, proposed, bound = [], 0, 0, None
    while accepted < count:
        x, log_ratio = batch(model, rng, min(BATCH, count), dtype)
        bound = float(log_ratio.max()) + 0.1 if bound is None else bound
        kept.append(x.compress(rng.random(len(log_ratio), dtype) < np.exp(log_ratio - bound), 1))
        accepted, proposed = accepted + kept[-1].shape[1], proposed + len(log_ratio)
    return bound + math.log(accepted / proposed), *np.concatenate(kept, 1)[:, :count].mean(1)


def calls_of(model, size):
    """A name, our call, and the peer's as a function of its precision."""
    target, count = model.target, round(size ** (1 / len(model.bounds)))
    bounds = as_params(model, model.bounds)
    yield "grid", lambda: answer(mc.grid(target, bounds, count)), partial(numpy_grid, model, count)
    for ours, theirs in [(mc.importance, numpy_importance), (mc.rejection, numpy_rejection)]:
        for proposal in (proposal_of(model), None):
            name = ours.__name__ + (", fitted" if proposal is None else ", given")
            call = lambda f=ours, q=proposal: answer(f(KEY, target, q, num_draws=size))  # noqa: E731
            yield name, call, partial(theirs, model, size, fitted=proposal is None)


def arviz_smooth(log_weights):
    if hasattr(arviz, "psislw"):
        return arviz.psislw(log_weights)
    from arviz_stats.base import array_stats

    return array_stats.psislw(-log_weights)  # It takes a log-likelihood.


def laplace(model):
    fit = mc.laplace(model.target)
    return fit.log_evidence, *jax.tree.leaves(fit.mode)


def pareto_case(size):
    x = np.log(np.random.default_rng(0).pareto(2, size))
    peers = {"ArviZ": lambda: arviz_smooth(x)[1]}
    return race(lambda: mc.diagnostics.pareto_smooth(x)[1], peers, close(1e-3, 1e-3))


def cases(mode):
    models = [("bioassay", dose_response(), SIZES), ("robust line", robust_line(), (10**4, 10**6))]
    for title, model, sizes in models:
        for size in sizes:
            check = close(15 / size**0.5, 15 / size**0.5)  # Six standard errors of the worst peer.
            for name, ours, peer in calls_of(model, size):
                peers = {f"NumPy, {t}": partial(peer, np.dtype(t).type) for t in PRECISIONS}
                yield f"{name}, {title}, {size:,}", partial(race, ours, peers, check)
        peers = {"SciPy": partial(scipy_laplace, model)}
        yield f"laplace, {title}", partial(race, partial(laplace, model), peers, close(1e-3, 1e-3))
    for size in SIZES:
        yield f"pareto_smooth, {size:,}", partial(pareto_case, size)
