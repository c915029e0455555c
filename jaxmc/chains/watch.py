"""Signs in a run's draws that the default kernel does not suit the posterior's shape."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxmc.adaptation.metrics import Diagonal
from jaxmc.adaptation.widths import widest
from jaxmc.chains.launch import Launch
from jaxmc.chains.rescue import narrowed, rescaled, retrying, taken_over
from jaxmc.chains.runner import Runner
from jaxmc.compilation import light_jit
from jaxmc.devices import spans_hosts
from jaxmc.diagnostics.tails import kurtosis
from jaxmc.draws.chains import Checkup
from jaxmc.kernels.hmc import HMC
from jaxmc.kernels.integrator import with_finite_gradient
from jaxmc.kernels.retrying import Retrying
from jaxmc.kernels.stretching import Stretching, find_tails
from jaxmc.model.space import Space
from jaxmc.model.supports import Real
from jaxmc.model.target import Target

Remedy = Callable[[Launch, Runner], Launch]  # From chains that have been warmed up.

_MANY_DIVERGE = 3e-3
_SOME_DIVERGE = 3
_LONG = 512  # Steps.
_DIVERGED = 256
_HEAVY = 8.0  # Kurtosis; a Laplace distribution's is 6.
_FEWEST_DRAWS, _MOST_DRAWS = 4000, 2**17
_SAMPLE = 2**13  # Draws, always as many, so that one program serves every look at them.
_MOST_NUMBERS = 2**24
_FEWEST_STEPS = 64
_FEWEST_ALONG = 16  # Chains, and draws of each.
_SLOW = 0.004  # Effective draws for each gradient.
_WIDER = 1.8


def has_remedies(start: Launch) -> bool:
    is_tuned_hmc = type(start.state.kernel) in (HMC, Retrying, Stretching) and start.plan.rounds > 0
    return is_tuned_hmc and not spans_hosts(start.plan.mesh)


class Watch:
    """Looks at each checkup of one run for signs that its kernel does not suit."""

    def __init__(self, warm: Launch) -> None:
        kernel = warm.state.kernel
        assert isinstance(kernel, HMC)
        self.kernel, is_small = kernel, kernel.target.space.size * _SAMPLE <= _MOST_NUMBERS
        self.may_stretch = type(kernel) is HMC and warm.keep is None and is_small
        is_turned = not (isinstance(kernel.metric, Diagonal) or warm.is_rescaled)
        self.may_rescale = self.may_stretch and is_turned and warm.plan.stops_early

    def remedy(self, checkup: Checkup, slowest: Sequence[int]) -> Remedy | None:
        """`slowest` are the entries that hold the run back."""
        if remedy := self._for_ridges(checkup):  # A ridge's ends can diverge too.
            return remedy
        is_time = checkup.steps >= _FEWEST_STEPS
        if checkup.diverges and (_is_over(checkup) or (is_time and _most_diverge(checkup))):
            return self._for_necks(checkup)
        return self._for_tails(checkup, slowest) or self._for_traps(checkup)

    def _for_traps(self, checkup: Checkup) -> Remedy | None:
        """Over a long run, rare divergences catch some chain for long enough to spoil the ESS."""
        report = checkup.report
        is_prone = type(self.kernel) is HMC and report.divergences >= _SOME_DIVERGE
        # The ESS of every entry is costly, so it is asked for last.
        if not is_prone or checkup.steps < _LONG or _is_over(checkup):
            return None
        is_far = checkup.smallest_ess < report.wanted_ess / 3
        return partial(retrying, checkup.steps) if is_far else None

    def _for_necks(self, checkup: Checkup) -> Remedy:
        """Few chains are in a neck at any time, so the draws that diverged must show it."""
        chain, draw = np.nonzero(checkup.stats["diverged"])
        if not (len(chain) and checkup.columns):
            return partial(narrowed, [])
        some = np.linspace(0, len(chain) - 1, _DIVERGED).astype(int)
        entries = [leaf[:, draw[some], chain[some]] for leaf in checkup.columns]
        return partial(narrowed, [np.asarray(_gradients(self.kernel.target, entries))])

    def _for_tails(self, checkup: Checkup, slowest: Sequence[int]) -> Remedy | None:
        if not self.may_stretch or _kept(checkup) * checkup.chains < _FEWEST_DRAWS:
            return None
        rows = [row for leaf in checkup.columns for row in leaf]
        is_real = self.kernel.target.space.entries(lambda support: isinstance(support, Real))
        if not any(kurtosis(_spaced(rows[i])) > _HEAVY for i in slowest if is_real[i]):
            return None
        self.may_stretch = False
        free, white = (x.reshape(len(x), -1) for x in self._coordinates(checkup))
        tails = find_tails(self.kernel, free, white)
        return tails and (lambda warm, _: taken_over(warm, Stretching, tails))

    def _for_ridges(self, checkup: Checkup) -> Remedy | None:
        """Only early in a very slow run, whose draws are then no loss."""
        steps, kernel = checkup.steps * checkup.chains, self.kernel
        if not self.may_rescale or checkup.steps < _FEWEST_STEPS:
            return None
        self.may_rescale = False
        slow = min(_SLOW * steps * int(kernel.num_steps), checkup.report.wanted_ess / 3)
        if not checkup.smallest_ess < slow or min(checkup.chains, _kept(checkup)) < _FEWEST_ALONG:
            return None
        free, white = self._coordinates(checkup)
        sd = free.std((1, 2), dtype=float).astype(free.dtype)
        if not (sd > 0).all():
            return None
        old, new = widest(white), widest(free / sd[:, None, None])
        return partial(rescaled, sd, old, new, checkup.steps) if old > _WIDER * new else None

    def _coordinates(self, checkup: Checkup) -> tuple[np.ndarray, np.ndarray]:
        """Unconstrained and whitened, as `(coordinate, draw, chain)`."""
        chains = min(checkup.chains, _SAMPLE // 32)
        draws = np.linspace(0, _kept(checkup) - 1, _SAMPLE // chains).astype(int)
        some = [leaf[:, draws, :chains] for leaf in checkup.columns]
        free, white = map(np.asarray, _coordinates(self.kernel, some))
        return free, white


def _kept(checkup: Checkup) -> int:
    return int(checkup.columns[0].shape[1])


def _is_over(checkup: Checkup) -> bool:
    report = checkup.report
    is_spent = checkup.steps + report.thin > report.max_steps
    return bool(not report.wanted_ess or is_spent or checkup.smallest_ess >= report.wanted_ess)


def _most_diverge(checkup: Checkup) -> bool:
    """A few chains that are caught for a while say little."""
    if not (diverged := checkup.stats["diverged"]).size:
        return True
    return bool(np.sort(diverged.mean(1))[: 1 + len(diverged) * 39 // 40].mean() > _MANY_DIVERGE)


def _spaced(x: np.ndarray) -> np.ndarray:
    return x[:: -(-x.size // _MOST_DRAWS)].ravel()


def _unconstrained(space: Space, entries: list[Any]) -> jax.Array:
    """`(coordinate, draw)`, from each parameter's `(entry, *draw)`."""
    count, pairs = entries[0].shape[1:], zip(space.supports, entries, strict=True)
    leaves = [x.reshape(*support.shape, math.prod(count)) for (_, support), x in pairs]
    return jax.vmap(space.unconstrain, -1, -1)(leaves)


@light_jit()
def _gradients(target: Target, entries: list[Any]) -> jax.Array:
    free = _unconstrained(target.space, entries)
    return with_finite_gradient(jax.lax.map(target.evaluate, free.T)).gradient.T


@light_jit()
def _coordinates(kernel: HMC, entries: list[Any]) -> tuple[jax.Array, jax.Array]:
    free, axes = _unconstrained(kernel.target.space, entries), entries[0].shape[1:]
    white = kernel.metric.whiten(free - free[:, :1])
    return free.reshape(-1, *axes), white.reshape(-1, *axes)
