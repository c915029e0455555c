"""A second run for a posterior on which the default kernel diverged."""

import numpy as np

from jaxmc.chains.drivers import begin
from jaxmc.chains.launch import Launch
from jaxmc.chains.runner import Runner
from jaxmc.devices import place, spans_hosts
from jaxmc.kernels.hmc import HMC
from jaxmc.kernels.narrowing import Narrowing, find_neck

_GRADIENTS = 5000
_FEWEST_ROUNDS, _MOST_ROUNDS = 4, 100


def can_narrow(start: Launch) -> bool:
    is_tuned_hmc = type(start.state.kernel) is HMC and start.plan.rounds > 0
    return is_tuned_hmc and not spans_hosts(start.plan.mesh)


def narrowed(warm: Launch, runner: Runner) -> Launch:
    """From chains that have been warmed up, with steps that shorten where their gradients grow."""
    kernel, chains, plan = warm.state.kernel, warm.state.chains, warm.plan
    assert isinstance(kernel, HMC)
    rounds, gradients = np.clip(_GRADIENTS // runner.num_chains, _FEWEST_ROUNDS, _MOST_ROUNDS), []
    for _ in range(rounds):
        chains = runner.round(kernel, chains, plan.round_length)[0]
        gradients.append(np.array(np.asarray(chains.states.point.gradient)[:, :_GRADIENTS]))
    neck = place(find_neck(np.concatenate(gradients, axis=1)), plan.mesh)
    kernel = Narrowing(kernel.block, kernel.tuning, kernel.given, kernel.metric_kind, neck)
    # The chains have yet to fill the neck, so they warm up again.
    return warm._replace(state=begin(kernel, chains, plan=plan))
