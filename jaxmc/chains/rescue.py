"""A second run, with another kernel, for a posterior whose shape defeats the default one."""

from collections.abc import Callable, Sequence

import jax
import numpy as np

from jaxmc.chains.drivers import begin
from jaxmc.chains.launch import Launch
from jaxmc.chains.runner import Runner
from jaxmc.compilation import light_jit
from jaxmc.devices import place, spans_hosts
from jaxmc.diagnostics.tails import kurtosis
from jaxmc.draws.chains import Checkup
from jaxmc.kernels.hmc import HMC
from jaxmc.kernels.narrowing import Narrowing, find_neck
from jaxmc.kernels.stretching import Stretching, find_tails
from jaxmc.model.space import Space
from jaxmc.model.supports import Real
from jaxmc.trees import PyTree

Remedy = Callable[[Launch, Runner], Launch]  # From chains that have been warmed up.

_GRADIENTS = 5000
_FEWEST_ROUNDS, _MOST_ROUNDS = 4, 100
_HEAVY = 8.0  # Kurtosis; a Laplace distribution's is 6.
_FEWEST_DRAWS = 4000
_MOST_DRAWS, _MOST_NUMBERS = 2**17, 2**22


def has_remedies(start: Launch) -> bool:
    is_tuned_hmc = type(start.state.kernel) in (HMC, Stretching) and start.plan.rounds > 0
    return is_tuned_hmc and not spans_hosts(start.plan.mesh)


class Watch:
    """Looks at each checkup of one run for signs that its kernel does not suit."""

    def __init__(self, warm: Launch) -> None:
        self.kernel = warm.state.kernel
        self.may_stretch = type(self.kernel) is HMC and warm.keep is None

    def remedy(self, checkup: Checkup, slowest: Sequence[int]) -> Remedy | None:
        """`slowest` are the entries that hold the run back."""
        if checkup.diverges:
            return _narrowed
        if not self.may_stretch or checkup.draws * checkup.chains < _FEWEST_DRAWS:
            return None
        assert isinstance(self.kernel, HMC)
        space, rows = self.kernel.target.space, [row for leaf in checkup.columns for row in leaf]
        is_real = space.entries(lambda support: isinstance(support, Real))
        if not any(kurtosis(_spaced(rows[i], _MOST_DRAWS)) > _HEAVY for i in slowest if is_real[i]):
            return None
        self.may_stretch = False
        most = int(np.clip(_MOST_NUMBERS / len(rows), _FEWEST_DRAWS, _MOST_DRAWS))
        free = _unconstrained(space, [_spaced(leaf, most) for leaf in checkup.columns])
        tails = find_tails(self.kernel, np.asarray(free))
        return tails and (lambda warm, _: _taken_over(warm, Stretching, tails))


def _spaced(x: np.ndarray, most: int) -> np.ndarray:
    """About so many of `(..., draw, chain)`, in a row."""
    x = x[..., :: -(-x.shape[-2] * x.shape[-1] // most), :]
    return np.array(x).reshape(*x.shape[:-2], x.shape[-2] * x.shape[-1])


def _narrowed(warm: Launch, runner: Runner) -> Launch:
    kernel, chains, plan = warm.state.kernel, warm.state.chains, warm.plan
    rounds, gradients = np.clip(_GRADIENTS // runner.num_chains, _FEWEST_ROUNDS, _MOST_ROUNDS), []
    for _ in range(rounds):
        chains = runner.round(kernel, chains, plan.round_length)[0]
        gradients.append(np.array(np.asarray(chains.states.point.gradient)[:, :_GRADIENTS]))
    warm = warm._replace(state=warm.state._replace(chains=chains))
    return _taken_over(warm, Narrowing, find_neck(np.concatenate(gradients, axis=1)))


@light_jit()
def _unconstrained(space: Space, entries: list[np.ndarray]) -> jax.Array:
    leaves = [
        x.reshape(*s.shape, x.shape[-1]) for (_, s), x in zip(space.supports, entries, strict=True)
    ]
    return jax.vmap(space.unconstrain, -1, -1)(leaves)


def _taken_over(warm: Launch, kind: Callable[..., HMC], shape: PyTree) -> Launch:
    """The chains have yet to fill what they missed, so they warm up again."""
    old, plan = warm.state.kernel, warm.plan
    assert isinstance(old, HMC)
    kernel = kind(old.block, old.tuning, old.given, old.metric_kind, place(shape, plan.mesh))
    return warm._replace(state=begin(kernel, warm.state.chains, plan=plan))
