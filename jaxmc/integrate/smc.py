"""Sequential Monte Carlo by adaptive tempering."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxmc.compilation import array_settings, is_staged, on_cpu
from jaxmc.derivatives import detached
from jaxmc.devices import device_count, mesh_of
from jaxmc.diagnostics import weighted
from jaxmc.diagnostics.columns import Array
from jaxmc.draws.cloud import Cloud, in_a_row
from jaxmc.draws.draws import Draws
from jaxmc.draws.entries import Entries, rounded_density
from jaxmc.draws.report import EvidenceReport
from jaxmc.failure import draw_count, whole_number
from jaxmc.integrate.blocks import map_blocks
from jaxmc.integrate.deliver import deliver
from jaxmc.integrate.proposals import source_of
from jaxmc.integrate.tempering import ISLANDS, Population, temper
from jaxmc.kernels.base import Kernel
from jaxmc.kernels.compose import Composite
from jaxmc.kernels.default import default_kernel
from jaxmc.kernels.gibbs import Gibbs
from jaxmc.model.batch import even_blocks
from jaxmc.model.response import with_derivatives
from jaxmc.model.target import Target, as_target
from jaxmc.precision import widening
from jaxmc.randomness import as_key, fast_key
from jaxmc.trees import Key, PyTree, flat_entries, is_traced, list_names, pytree, static

_DEFAULT_ESS = 10_000
_CPU_POPULATION = 2**12
_ACCELERATOR_POPULATION = 2**15
_FEWEST_PARTICLES = 256
_POPULATIONS_AT_ONCE = 4
_MOST_POPULATIONS = 64
_WIDEST_DISAGREEMENT = 1.5  # The sd of the islands' log evidence.
_MOST_FAILED = 0.01
_MOST_UNCOVERED = 1e-3


@pytree
class Tempering(EvidenceReport):
    """The draws' chains are the islands."""

    disagreement: Array
    beta: Array
    num_temperatures: Array
    num_steps: Array
    failed: Array
    uncovered: Array
    shortfall: Array = 0  # The ESS that was wanted, if the budget ended the run first.

    def failure(self) -> str | None:
        if not self.log_evidence > -np.inf:
            return (
                "The target's density is zero or NaN at every draw of the prior. Check the "
                "supports and the data, and that the prior overlaps the posterior."
            )
        if self.beta < 1:
            return (
                f"Tempering reached only β = {self.beta:.2g} in {self.num_temperatures:,} steps. "
                "The posterior may be improper or unbounded, or the prior very far from it."
            )
        return None

    def problems(self, values: PyTree, stats: PyTree) -> list[str]:
        if failure := self.failure():
            return [failure]
        entries, found = Entries(values), list(rounded_density(self.log_evidence))
        if not self.disagreement < _WIDEST_DISAGREEMENT:
            found.append(
                f"Independent groups of particles disagree about the log evidence (sd "
                f"{self.disagreement:.2g}), so it is likely too low and no error can be trusted. "
                "The kernel mixes poorly: reparameterize, or give a prior closer to the posterior."
            )
        elif self.shortfall:
            found.append(
                f"The particles fell short of {self.shortfall:,} effective draws within their "
                "budget; ess() has what they reached. Try another kernel, or give num_particles."
            )
        if self.failed > _MOST_FAILED:
            found.append(
                f"The log-density is NaN or +inf at {self.failed:.0%} of the prior's draws, which "
                "got no weight. Where it is zero, return -inf or declare the bound."
            )
        if self.uncovered > _MOST_UNCOVERED:
            found.append(
                "The posterior has mass where the prior given to mc.smc has none, and the evidence "
                "leaves that out. Widen the prior."
            )
        return [*found, *entries.rounded(entries.resolution())]

    def caption(self, num_chains: int, num_draws: int, stats: PyTree) -> str:
        return (
            f"{self.count(num_chains, num_draws)}; {np.max(self.num_temperatures):,} temperatures "
            f"and {np.max(self.num_steps):,} kernel steps."
        )

    def count(self, num_chains: int, num_draws: int) -> str:
        return f"{num_chains:,} islands x {num_draws:,} particles"

    def mcse(self, cloud: Cloud) -> PyTree:
        return cloud.each_run(_error)(cloud.values, cloud.log_weights)

    def ess(self, cloud: Cloud, method: str) -> PyTree:
        return self.ess_from_errors(cloud, method)


@widening
def smc(
    key: Key,
    target: Target,
    prior: Any,
    *,
    kernel: Any = None,
    ess: int | None = None,
    num_particles: int | None = None,
    mesh: Mesh | None = None,
) -> Draws:
    """Weighted draws and the log evidence, by tempering from `prior` to the target.

    Args:
        prior: Where the particles start: any proposal that covers the posterior, as for
            `mc.importance`. The model's own prior is usual, and must still be in the target.
        kernel: What moves them, such as `mc.random_walk(target)`. By default as in `mc.sample`.
        ess: Populations are added until every mean has this many effective draws; 10,000 by
            default.
        num_particles: Instead, about this many in all. With it the call works under `jit`.
        mesh: As for `mc.sample`. Each device takes whole populations.

    >>> import jax, jaxmc as mc
    >>> target = mc.Target(lambda p: -2 * p["x"], {"x": mc.positive()})
    >>> draws = mc.smc(jax.random.key(0), target, mc.dist.Gamma(1, 0.1))
    >>> round(float(draws.mean()["x"]), 1), round(float(draws.log_evidence), 1)
    (0.5, -0.7)
    """
    key, fixed = as_key(key), detached(as_target(target))
    kernel = _checked(default_kernel(fixed) if kernel is None else detached(kernel), fixed)
    mesh = mesh_of(mesh, (key, target, prior))
    size = _CPU_POPULATION if on_cpu() else _ACCELERATOR_POPULATION
    if num_particles is None:
        wanted = whole_number("ess", _DEFAULT_ESS if ess is None else ess)
        at_once = min(_POPULATIONS_AT_ONCE, 2 * math.ceil(wanted / size))
        at_once += -at_once % device_count(mesh)
    elif ess is not None:
        raise ValueError("num_particles fixes the size of the run, so ess cannot be given.")
    else:
        total = whole_number(
            "num_particles", draw_count("num_particles", num_particles), _FEWEST_PARTICLES
        )
        share = max(total // max(2, device_count(mesh)), size // 8) if total >= size else size
        at_once, size = even_blocks(total, min(size, share))
        size += -size % ISLANDS
    if prior is None:
        raise TypeError("prior must be a distribution to start from, or a pytree of them.")
    source = source_of(key, prior, fixed, size, "mc.smc", adapt=False)
    job = _Job(key, fixed, detached(source), kernel, 0, size, mesh)
    if num_particles is None and is_staged(job):
        raise ValueError("Under jit or vmap the size of a run must be fixed: pass num_particles=.")

    islands, shortfall = _populations(job, 0, at_once), 0
    while num_particles is None:
        draws = _finish(fixed, islands, 0, False)
        sizes = flat_entries(draws.ess())
        done = len(islands.beta) // ISLANDS
        if not (sizes < wanted).any() or draws.report.failure():
            break
        if done >= max(_MOST_POPULATIONS, 8 * wanted / size):
            shortfall = wanted
            break
        # Doubling keeps the number of shapes to compile for small.
        more = [_populations(job, first, at_once) for first in range(done, 2 * done, at_once)]
        islands = _joined([islands, *more])
    return deliver(_finish(target, islands, shortfall, is_traced(target)), target)


@pytree
class _Job:
    key: Key
    target: Target
    prior: Any
    kernel: Kernel
    first: Array
    size: int = static()
    mesh: Mesh | None = static()


def _checked(kernel: Any, target: Target) -> Kernel:
    if not isinstance(kernel, Kernel) and callable(kernel):
        kernel = kernel(target)
    if not isinstance(kernel, Kernel):
        raise TypeError(f"kernel must be like mc.random_walk(target), got {kernel!r}.")
    _require_temperable(kernel, target)
    if names := list_names(kernel.never_updated(target.space.shapes)):
        raise ValueError(f"The kernel never updates {names}. Add a kernel with on= for each.")
    return kernel


def _require_temperable(kernel: Kernel, target: Target) -> None:
    if isinstance(kernel, Composite):
        for part in kernel.kernels:
            _require_temperable(part, target)
    elif isinstance(kernel, Gibbs) or kernel.target is None:
        raise ValueError(
            "A draw or a move of your own keeps the posterior invariant, and not its tempered "
            "forms. Give it to mc.metropolis as a proposal."
        )
    elif kernel.target.space.shapes != target.space.shapes:
        raise ValueError("The kernel must be built on the same target.")


def _population(job: _Job, number: jax.Array) -> Population:
    key = jax.random.fold_in(fast_key(job.key), job.first + number)
    return temper(key, job.target, job.prior.ready(job.target, job.size), job.kernel, job.size)


def _populations(job: _Job, first: int, count: int) -> Population:
    job = replace(job, first=np.int32(first))
    parts = map_blocks(_population, job, count, job.mesh)
    return jax.tree.map(lambda x: in_a_row(x[:count]), _joined(parts))


def _joined(parts: list[Population]) -> Population:
    return jax.tree.map(lambda *xs: (jnp if is_traced(xs) else np).concatenate(xs), *parts)


@partial(jax.jit, static_argnums=3)
@array_settings()
def _finish(target: Target, islands: Population, shortfall: Array, differentiable: bool) -> Draws:
    values, count = islands.position, len(islands.beta)
    length = jax.tree.leaves(values)[0].shape[1]
    shares, log_total = weighted.normalize(islands.log_evidence)
    log_evidence = log_total - math.log(count)
    error = jnp.sqrt(((shares - 1 / count) ** 2).sum() * count / (count - 1))
    error += jnp.finfo(error.dtype).eps * (abs(log_evidence) + 10)
    log_weights = jnp.repeat(jnp.log(shares / length), length)
    if differentiable:
        values, log_weights, gain = with_derivatives(target, in_a_row(values), log_weights)
        values = jax.tree.map(lambda x: x.reshape(count, length, *x.shape[1:]), values)
        log_evidence += gain
    disagreement = islands.log_evidence.std(where=shares > 0)
    disagreement = jnp.maximum(disagreement, jnp.sqrt(jnp.log(count * (shares**2).sum() + 1e-6)))
    report = Tempering(
        log_evidence,
        error,
        disagreement,
        islands.beta.min(),
        islands.temperatures.max(),
        islands.steps.max(),
        islands.failed.mean(),
        islands.uncovered.mean(),
        shortfall,
    )
    return Draws(values, report=report, weighting=log_weights.reshape(count, length))


@jax.jit
@array_settings()
def _error(values: PyTree, log_weights: jax.Array) -> PyTree:
    """The islands' means are independent weighted draws."""

    def of_island(values: PyTree, log_weights: jax.Array) -> PyTree:
        return jax.tree.map(
            lambda x: weighted.moments(jnp.moveaxis(x, 0, -1), log_weights).mean, values
        )

    means = jax.tree.map(lambda x: x[None], jax.vmap(of_island)(values, log_weights))
    return Cloud(means, jax.nn.logsumexp(log_weights, 1)[None]).error()
