"""Self-normalized importance sampling."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxmc.compilation import array_settings
from jaxmc.devices import device_count
from jaxmc.diagnostics import pareto
from jaxmc.diagnostics.columns import Array
from jaxmc.draws.chains import FEWEST_EFFECTIVE_DRAWS
from jaxmc.draws.draws import Draws
from jaxmc.failure import draw_count
from jaxmc.integrate.blocks import join_blocks, map_blocks, sharing
from jaxmc.integrate.deliver import deliver
from jaxmc.integrate.proposals import Fitted, Frozen, Source, batch_length, source_of
from jaxmc.integrate.ratios import Ratios, Tally, coarseness
from jaxmc.memory import require_room_for_draws
from jaxmc.model.batch import even_blocks, points_first, points_last
from jaxmc.model.response import with_derivatives
from jaxmc.model.target import Target, as_target
from jaxmc.precision import widening
from jaxmc.randomness import as_key, fast_key
from jaxmc.trees import Key, PyTree, is_traced, pytree, static

_FEWEST_SQUARES = 20  # The sum of the squared weights, over the largest of them.


@pytree
class Importance(Ratios):
    pareto_k: Array

    def caption(self, num_chains: int, num_draws: int, stats: PyTree) -> str:
        return f"{num_draws:,} weighted draws; Pareto k {np.max(self.pareto_k):.2f}."

    def _doubts(self) -> Iterator[str]:
        count, ess = self.tally.count, self.tally.effective_size
        limit = pareto.largest_safe_k(count)
        # k̂ has no scale, so it can be high where the largest weight is harmless. The fitted
        # proposal has tails that bound the weights, and is doubted only once that one matters.
        matters = (
            self.tally.squares < _FEWEST_SQUARES if self.is_fitted else count > 2 * self.tally.total
        )
        if self.pareto_k > limit and matters:
            yield (
                f"A few draws have most of the weight (Pareto k {self.pareto_k:.2f}, above "
                f"{limit:.2f}), so estimates and their errors cannot be trusted. The proposal is "
                "too narrow or far off, or the posterior improper. Widen it, or use mc.sample."
            )
        elif not round(ess) >= FEWEST_EFFECTIVE_DRAWS:
            yield (
                f"The weights leave only {ess:,.0f} effective draws of {count:,.0f}, too few to "
                "trust. Draw more, or give a proposal closer to the posterior."
            )
        yield from super()._doubts()


@widening
def importance(
    key: Key, target: Target, proposal: Any = None, *, num_draws: int, mesh: Mesh | None = None
) -> Draws:
    """Draws of `proposal` with Pareto-smoothed weights, and the log evidence.

    `proposal` is any object with `sample(key, shape)` and `log_prob(x)`, or a pytree of them
    shaped like `params`. By default a heavy-tailed one is fitted; a fit from `mc.laplace` is where
    that begins. `mesh` is as for `mc.sample`.

    >>> import jax, jaxmc as mc
    >>> target = mc.Target(lambda p: -2 * p["x"], {"x": mc.positive()})
    >>> draws = mc.importance(jax.random.key(0), target, num_draws=100_000)
    >>> round(float(draws.mean()["x"]), 2), round(float(draws.log_evidence), 1)
    (0.5, -0.7)
    """
    key, count = as_key(key), draw_count("num_draws", num_draws)
    require_room_for_draws(count, as_target(target).space.shapes)
    mesh, is_shared = sharing(mesh, target, count, (key, proposal))
    length = even_blocks(count, min(batch_length(target), -(-count // device_count(mesh))))[1]
    source = source_of(key, proposal, target, length, "mc.importance")
    run = _importance if is_shared else _importance_at_once
    return deliver(run(_Job(key, target, source, count, length, is_traced(target), mesh)), target)


@pytree
class _Job:
    key: Key
    target: Target
    source: Source
    count: int = static()
    length: int = static()  # Of a block.
    differentiable: bool = static()
    mesh: Mesh | None = static()

    def fixed(self) -> tuple[Target, Fitted | Frozen, Key, Key]:
        """With no derivatives; and keys for the draws and for the probes."""
        target, source = jax.lax.stop_gradient((self.target, self.source))
        draw_key, probe_key = jax.random.split(fast_key(self.key))
        return target, source.ready(target, self.length), draw_key, probe_key


def _importance(job: _Job) -> Draws:
    return _finish(job, map_blocks(_draw_block, job, -(-job.count // job.length), job.mesh))


_importance_at_once = jax.jit(_importance)


def _draw_block(job: _Job, number: jax.Array) -> tuple[PyTree, Tally]:
    target, proposal, key, _ = job.fixed()
    weighed = proposal.propose(jax.random.fold_in(key, number), target, job.length)
    tally = Tally.of(weighed, jnp.arange(job.length) < job.count - number * job.length)
    return points_first((weighed.positions, weighed.log_ratio)), tally


@jax.jit
@array_settings()
def _finish(job: _Job, parts: list[PyTree]) -> Draws:
    fixed, proposal, _, probe_key = job.fixed()
    rows = [jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), drawn) for drawn, _ in parts]
    values, log_ratios = join_blocks(rows, job.count)
    tally = join_blocks([tally for _, tally in parts], -(-job.count // job.length)).merged()
    log_weights, pareto_k, _ = pareto.smooth(log_ratios)
    uncovered = proposal.uncovered(probe_key, fixed, points_last(values), log_ratios)
    gaps = coarseness(fixed, values, log_ratios)
    log_evidence, error = tally.evidence()
    if job.differentiable:
        values, log_weights, gain = with_derivatives(job.target, values, log_weights)
        log_evidence += gain
    values, log_weights = jax.tree.map(lambda x: x[None], (values, log_weights))
    report = Importance(
        log_evidence, error, tally, uncovered, gaps, isinstance(proposal, Fitted), pareto_k
    )
    return Draws(values, report=report, weighting=log_weights)
