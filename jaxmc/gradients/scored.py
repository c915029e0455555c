"""Kernels that also add up, in their statistics, the log-probability of what each chain did.

The step itself is the kernel's own, without derivatives, so the draws are the same as ever.
"""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from jaxmc.derivatives import detached, moving_as, tangent_only
from jaxmc.dist import Categorical
from jaxmc.gradients.replay import Replay, can_replay, replay
from jaxmc.kernels.accept import is_accepted
from jaxmc.kernels.base import Kernel
from jaxmc.kernels.compose import Composite, Mixture
from jaxmc.kernels.frozen import Frozen
from jaxmc.kernels.gibbs import Gibbs
from jaxmc.kernels.hmc import MALA
from jaxmc.model.jumps import guard_jumps
from jaxmc.model.target import Target
from jaxmc.trees import Key, PyTree, pytree, select

_SCORE = "log-probability so far"  # Zero but for its derivative, or NaN if that cannot be had.
_ROUGH_STEP = (
    "A kernel's function compares or rounds something that is being differentiated, as a discrete "
    "draw or an accept step does, and autodiff would see no slope there. Write it with "
    "mc.metropolis, or use mc.sample for derivatives by the model."
)


@pytree
class Wrapped(Kernel):
    """Steps many chains, from states that the `inner` kernel made."""

    inner: Any

    def init(self, position: PyTree) -> Any:
        return self.inner.init(position)

    def step(self, key: Key, state: Any) -> Any:
        return self.step_chains(key, state)

    def refresh(self, state: Any) -> Any:
        return self.inner.refresh(state)

    def signals(self, state: Any) -> PyTree:
        return self.inner.signals(state)

    @property
    def target(self) -> Target | None:
        return self.inner.target


@pytree
class Scored(Wrapped):
    def refresh(self, state: Any) -> Any:
        fresh = detached(self.inner).refresh(detached(state))
        return fresh.replace(position=moving_as(fresh.position, state.position), stats=state.stats)

    def step_chains(self, key: Key, state: Any) -> Any:
        before = detached(state)
        after = detached(self.inner).step_chains(key, before)
        again = replay(self.inner, key, before, state.position)
        chance = after.stats["acceptance_rate"]
        accepted, refusals = is_accepted(again.uniform, chance), [again]
        if isinstance(self.inner, MALA):
            # Most of the noise in the score of a long, refused step is odd in its normal draw.
            refusals.append(replay(self.inner, key, before, state.position, sign=-1))
        score = jnp.where(
            accepted, again.log_chance + (chance < 1) * again.log_ratio, _refusal(refusals)
        )
        position = moving_as(after.position, select(accepted, again.position, state.position))
        return _add(
            score + jnp.where(again.met_wall, jnp.nan, 0), state, after.replace(position=position)
        )


def _refusal(proposals: list[Replay]) -> jax.Array:
    """The score of refusing one of these equally likely proposals, whichever it was."""
    total = change = jnp.zeros_like(proposals[0].acceptance)
    for own in proposals:
        total += 1 - own.acceptance
        change += (1 - own.acceptance) * own.log_chance
        change -= jnp.where(own.acceptance < 1, own.acceptance, 0) * own.log_ratio
    return change * jnp.where(total > 0, 1 / total, 0)


@pytree
class ScoredMixture(Wrapped):
    choice: Categorical

    def step_chains(self, key: Key, state: Any) -> Any:
        after = self.inner.step_chains(key, state)
        return _add(tangent_only(self.choice.log_prob(after.stats["chosen"])), state, after)


@pytree
class Smooth(Wrapped):
    """A user's function, whose own derivative is right unless it jumps."""

    def step_chains(self, key: Key, state: Any) -> Any:
        inner = self.inner
        if isinstance(inner, Gibbs):
            arguments = key, state.position, inner.target.data
            draw, (_, position, _) = guard_jumps(_ROUGH_STEP, inner.draw, *arguments)
            return replace(inner, draw=draw).step_chains(key, state.replace(position=position))
        program, (_, state, own) = guard_jumps(
            _ROUGH_STEP, inner.program, key, state, inner.tunable
        )
        return replace(inner, program=program, tunable=own).step_chains(key, state)


def with_scores(kernel: Kernel, stats: dict[str, Any], zeros: jax.Array) -> tuple[Kernel, Any]:
    """The kernel and its statistics. Kernels that are left as they are refuse derivatives."""
    if can_replay(kernel):
        return Scored(kernel), stats | {_SCORE: zeros}
    if isinstance(kernel, Gibbs | Frozen):
        return Smooth(kernel), stats
    if not isinstance(kernel, Composite):
        return kernel, stats
    pairs = zip(kernel.kernels, kernel.labels, strict=True)
    parts, own = zip(
        *(with_scores(part, stats[label], zeros) for part, label in pairs), strict=True
    )
    kernel, stats = (
        replace(kernel, kernels=parts),
        stats | dict(zip(kernel.labels, own, strict=True)),
    )
    if not isinstance(kernel, Mixture):
        return kernel, stats
    fixed = replace(kernel, choice=detached(kernel.choice))
    return ScoredMixture(fixed, kernel.choice), stats | {_SCORE: zeros}


def take_scores(stats: dict[str, Any]) -> tuple[dict[str, Any], Any]:
    """The statistics without their scores, and the sum of those."""
    plain, total = {}, stats.get(_SCORE, 0)
    for name, value in stats.items():
        if isinstance(value, dict):
            plain[name], own = take_scores(value)
            total += own
        elif name != _SCORE:
            plain[name] = value
    return plain, total


def _add(score: jax.Array, before: Any, after: Any) -> Any:
    total = before.stats[_SCORE]
    return after.replace(stats=after.stats | {_SCORE: total + score.astype(total.dtype)})
