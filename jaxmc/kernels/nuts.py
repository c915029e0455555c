"""The No-U-Turn sampler, with multinomial draws and Stan's checks (Betancourt 2017).

Every chain's tree grows on the same schedule, so all loop counters are shared and a chain that has
finished is only masked. Each end's momentum points outward, so time always runs forward.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxmc.adaptation.hamiltonian import Given
from jaxmc.failure import whole_number
from jaxmc.kernels.accept import accept_or_stay
from jaxmc.kernels.hamiltonian import Hamiltonian, Own, Transition, energy_error, is_divergent
from jaxmc.kernels.integrator import Evaluate, leapfrog
from jaxmc.kernels.noise import normal, uniforms
from jaxmc.model.block import continuous_block
from jaxmc.model.target import Point, Target
from jaxmc.products import column_sums
from jaxmc.trees import Key, pytree, select
from jaxmc.widening import remembered

_DEEPEST = 20


class Phase(NamedTuple):
    point: Point
    momentum: jax.Array


class Span(NamedTuple):
    """The momenta of a stretch of trajectory."""

    first: jax.Array
    last: jax.Array
    total: jax.Array


class Pick(NamedTuple):
    """One of some leaves, chosen by weight, and the log of their total weight."""

    phase: Phase
    log_weight: jax.Array


class Tally(NamedTuple):
    """Sums over the leaves that a chain has made, and whether it is still making them."""

    growing: jax.Array
    diverged: jax.Array
    leaves: jax.Array
    acceptance: jax.Array
    squared_error: jax.Array


class Tree(NamedTuple):
    depth: jax.Array  # Shared by all chains.
    near: Phase
    far: Phase
    total: jax.Array  # Of the momenta, from far to near.
    pick: Pick
    tally: Tally
    waiting: Span  # For each level, a finished subtree whose sibling is not.


class Subtree(NamedTuple):
    made: jax.Array  # Shared by all chains.
    end: Phase
    span: Span  # Of the subtree that the last leaf completed.
    pick: Pick
    tally: Tally
    waiting: Span


@pytree
class NUTS(Hamiltonian):
    def transition(
        self, key: Key, evaluate: Evaluate, start: Point, own: Own, step_size: jax.Array
    ) -> Transition:
        momentum = normal(key, len(start.free))
        stages = 2 if self.given.allows_two_stage(len(momentum)) else 1
        zero = jnp.zeros_like(start.log_density)

        def add_leaf(sub: Subtree, number: jax.Array) -> Subtree:
            end = Phase(
                *leapfrog(evaluate, self.metric, *sub.end, step_size[None], stages, stages > 1)
            )
            error = energy_error(start, momentum, *end)
            log_weight = jnp.logaddexp(sub.pick.log_weight, -error)
            phase, _ = accept_or_stay(
                uniforms(key, number)[0], -error - log_weight, end, sub.pick.phase
            )
            span, waiting, turned = _close_subtrees(sub.made, end.momentum, sub.waiting)
            tally = _count_leaf(sub.tally, error, turned)
            return Subtree(sub.made + 1, end, span, Pick(phase, log_weight), tally, waiting)

        def double(tree: Tree) -> Tree:
            for_direction, for_pick = uniforms(key, tree.depth, 1)
            near, far, total = select(
                for_direction < 0.5, (tree.far, tree.near, -tree.total), tree[1:4]
            )
            old, size = Span(-far.momentum, near.momentum, total), 1 << tree.depth
            empty = Pick(near, zero - jnp.inf)
            sub = jax.lax.while_loop(
                lambda sub: (sub.made < size) & sub.tally.growing.any(),
                lambda sub: add_leaf(sub, size + sub.made),
                Subtree(jnp.int32(0), near, old, empty, tree.tally, tree.waiting),
            )
            # A subtree that turned or diverged is dropped whole. A sound one is favoured.
            log_weight = jnp.where(sub.tally.growing, sub.pick.log_weight, -jnp.inf)
            ratio = log_weight - tree.pick.log_weight
            phase, _ = accept_or_stay(for_pick, ratio, sub.pick.phase, tree.pick.phase)
            pick = Pick(phase, jnp.logaddexp(tree.pick.log_weight, log_weight))
            whole, turned = _join(old, sub.span)
            tally = sub.tally._replace(growing=sub.tally.growing & ~turned)
            return Tree(tree.depth + 1, sub.end, far, whole.total, pick, tally, sub.waiting)

        here, yes = Phase(start, momentum), jnp.ones_like(zero, bool)
        waiting = Span(*[jnp.zeros((self.given.max_depth, *momentum.shape), momentum.dtype)] * 3)
        seed = (here, Phase(start, -momentum), momentum, Pick(here, zero))
        deepest = self._depth_limit(stages)
        tree = jax.lax.while_loop(
            lambda tree: (tree.depth < deepest) & tree.tally.growing.any(),
            double,
            Tree(jnp.int32(0), *seed, Tally(yes, ~yes, jnp.int32(zero), zero, zero), waiting),
        )
        tally = tree.tally
        leaves = tally.leaves.astype(tally.acceptance.dtype)
        stats = {
            "acceptance_rate": tally.acceptance / leaves,
            "diverged": tally.diverged,
            "num_steps": stages * tally.leaves,
            "tree_depth": _bit_length(tally.leaves),
        }
        return Transition(*tree.pick.phase, jnp.sqrt(tally.squared_error / leaves), stats)

    def blank(self, point: Point) -> tuple[dict[str, jax.Array], Own]:
        stats, own = super().blank(point)
        return stats | dict.fromkeys(["num_steps", "tree_depth"], jnp.int32(0)), own

    def tolerated_error(self) -> float:
        return 0.45

    def _depth_limit(self, stages: int) -> jax.Array:
        """On the approach, short trajectories shed potential energy fastest."""
        short = jnp.minimum(_bit_length(self.tuning.num_steps // stages), self.given.max_depth)
        return jnp.where(self.tuning.approaching, short, self.given.max_depth)


@remembered
def nuts(
    target: Target,
    step_size: float | jax.Array | None = None,
    *,
    on: Any = None,
    metric: str | None = None,
    max_depth: int = 10,
) -> NUTS:
    """Dynamic HMC: each trajectory doubles, up to `max_depth` times, until it turns back.

    A given `step_size` is in unconstrained units; otherwise it and the metric are learned.
    """
    block = continuous_block("nuts", target, on)
    if whole_number("max_depth", max_depth) > _DEEPEST:
        raise ValueError(f"max_depth must be at most {_DEEPEST}, got {max_depth}.")
    return NUTS.untuned(block, step_size, Given(step_size is not None, None, max_depth), metric)


def _join(left: Span, right: Span) -> tuple[Span, jax.Array]:
    """Two neighbours as one, and whether that, or either with the other's nearest leaf, turns."""

    def heading(total: jax.Array, first: jax.Array, last: jax.Array) -> jax.Array:
        return jnp.minimum(column_sums(total * first), column_sums(total * last))

    whole = Span(left.first, right.last, left.total + right.total)
    onward = heading(whole.total, whole.first, whole.last) > 0
    onward &= heading(left.total + right.first, left.first, right.first) > 0
    onward &= heading(left.last + right.total, left.last, right.last) > 0
    return whole, ~onward


def _close_subtrees(
    index: jax.Array, momentum: jax.Array, waiting: Span
) -> tuple[Span, Span, jax.Array]:
    """Leaf `index` completes one subtree for each trailing 1 of its binary digits."""

    def merge(level: jax.Array, carry: tuple[Span, jax.Array]) -> tuple[Span, jax.Array]:
        span, turned = _join(Span(*(x[level] for x in waiting)), carry[0])
        return span, carry[1] | turned

    levels = jax.lax.population_count(index & ~(index + 1))
    start = Span(momentum, momentum, momentum), jnp.zeros(momentum.shape[1:], bool)
    span, turned = jax.lax.fori_loop(jnp.int32(0), levels, merge, start)
    put = jax.lax.dynamic_update_index_in_dim
    return span, jax.tree.map(lambda stack, x: put(stack, x, levels, 0), waiting, span), turned


def _count_leaf(tally: Tally, error: jax.Array, turned: jax.Array) -> Tally:
    diverged = is_divergent(error)
    acceptance = jnp.where(diverged, 0, jnp.exp(jnp.minimum(-error, 0)))
    counted = Tally(
        ~(diverged | turned),
        diverged,
        tally.leaves + 1,
        tally.acceptance + acceptance,
        tally.squared_error + error**2,
    )
    return select(tally.growing, counted, tally)


def _bit_length(count: jax.Array) -> jax.Array:
    return 32 - jax.lax.clz(count)
