"""A second run, with another kernel, for a posterior whose shape defeats the default one."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.adaptation.hamiltonian import Tuning, shared_tuning
from jaxmc.adaptation.metrics import Diagonal
from jaxmc.adaptation.trajectory import Spread, step_size_ratio
from jaxmc.chains.drivers import begin
from jaxmc.chains.launch import Launch
from jaxmc.chains.runner import Runner
from jaxmc.compilation import light_jit
from jaxmc.devices import place
from jaxmc.kernels.hmc import HMC
from jaxmc.kernels.narrowing import Narrowing, find_neck
from jaxmc.kernels.retrying import Retrying
from jaxmc.trees import PyTree

_GRADIENTS = 5000
_FEWEST_ROUNDS, _MOST_ROUNDS = 4, 100
_FIRST_STEP, _MOST_GROWTH, _TRIALS = 0.6, 1.3, 2
_SHORTER = 0.6  # Than a round posterior's trajectory; momentum carries on from there.


def rescaled(
    sd: np.ndarray, old_width: float, width: float, steps: int, warm: Launch, runner: Runner
) -> Launch:
    """With these sds for a metric, if fewer steps then cross its widest direction.

    The steps so far count as warm-up.
    """
    state, plan = warm.state, warm.plan
    old, chains = state.kernel, state.chains
    assert isinstance(old, HMC)
    step_size = sd.dtype.type(_FIRST_STEP * np.asarray(old.step_size))
    tuning = old.tuning._replace(metric=Diagonal(jax.device_put(sd)))
    tuning = tuning._replace(step_size=jax.device_put(step_size))
    kernel = replace(old, tuning=place(tuning, plan.mesh))
    runner = Runner(kernel, chains, plan.round_length, plan.mesh)
    for _ in range(_TRIALS):
        errors = []
        for _ in range(_FEWEST_ROUNDS):
            chains, record = runner.round(kernel, chains, plan.round_length)
            errors.append(np.asarray(record.signals.energy_error))
        tuning = _retuned(kernel, np.concatenate(errors), width)
        kernel = replace(kernel, tuning=place(tuning, plan.mesh))
    is_better = width / float(kernel.step_size) < old_width / float(old.step_size)
    state = state._replace(chains=chains, kernel=kernel if is_better else old)
    steps += _TRIALS * _FEWEST_ROUNDS * plan.round_length
    return _after(steps, warm._replace(state=state, is_rescaled=True))


@light_jit()
def _retuned(kernel: HMC, errors: Any, width: Any) -> Tuning:
    ratio = step_size_ratio(errors, 0, kernel.tolerated_error())
    step_size = kernel.step_size * jnp.minimum(ratio, _MOST_GROWTH)
    spread = Spread(jnp.full_like(step_size, _SHORTER), jnp.asarray(width, step_size.dtype))
    return shared_tuning(kernel.metric, step_size, spread, kernel.given, kernel.target.space.size)


def retrying(steps: int, warm: Launch, runner: Runner) -> Launch:
    """The steps so far count as warm-up."""
    state, old = warm.state, warm.state.kernel
    assert isinstance(old, HMC)
    kernel = Retrying(old.block, old.tuning, old.given, old.metric_kind)
    return _after(steps, warm._replace(state=state._replace(kernel=kernel)))


def _after(steps: int, warm: Launch) -> Launch:
    rounds = np.int32(int(warm.state.rounds) + steps // warm.plan.round_length)
    return warm._replace(state=warm.state._replace(rounds=jax.device_put(rounds)))


def narrowed(gradients: list[np.ndarray], warm: Launch, runner: Runner) -> Launch:
    kernel, chains, plan = warm.state.kernel, warm.state.chains, warm.plan
    for _ in range(np.clip(_GRADIENTS // runner.num_chains, _FEWEST_ROUNDS, _MOST_ROUNDS)):
        chains = runner.round(kernel, chains, plan.round_length)[0]
        gradients.append(np.array(np.asarray(chains.states.point.gradient)[:, :_GRADIENTS]))
    warm = warm._replace(state=warm.state._replace(chains=chains))
    return taken_over(warm, Narrowing, find_neck(np.concatenate(gradients, axis=1)))


def taken_over(warm: Launch, kind: Callable[..., HMC], shape: PyTree) -> Launch:
    """The chains have yet to fill what they missed, so they warm up again."""
    old, plan = warm.state.kernel, warm.plan
    assert isinstance(old, HMC)
    kernel = kind(old.block, old.tuning, old.given, old.metric_kind, place(shape, plan.mesh))
    return warm._replace(state=begin(kernel, warm.state.chains, plan=plan))
