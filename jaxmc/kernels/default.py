"""The kernel that `mc.sample` builds for a target."""

from jaxmc.kernels.base import Kernel
from jaxmc.kernels.compose import cycle
from jaxmc.kernels.gibbs import gibbs
from jaxmc.kernels.hmc import hmc
from jaxmc.model.discrete import Discrete
from jaxmc.model.target import Target


def default_kernel(target: Target) -> Kernel:
    """HMC; after a draw of the discrete parameters by enumeration, if there are any."""
    supports = [(name, support) for name, support in target.space.supports if support.size]
    discrete = [name for name, support in supports if isinstance(support, Discrete)]
    continuous = [name for name, _ in supports if name not in discrete]
    if not discrete:
        return hmc(target)
    if not continuous:
        return gibbs(target, on=discrete)
    return cycle(gibbs(target, on=discrete), hmc(target, on=continuous))
