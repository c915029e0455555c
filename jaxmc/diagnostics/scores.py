"""Derivatives that act through the chance of the draws, rather than through their values."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxmc.diagnostics.columns import Array, spectrum, without_middle

NO_PATHS = (
    "These draws carry the derivative of the posterior, but not of the steps that made them, so "
    "only means, sds, quantiles and expectations can be differentiated. For the gradient of ESS, "
    "R-hat or MCSE by a kernel's tuning, use mc.run."
)


class Scores(NamedTuple):
    """Zeros, one for each draw, with the derivatives of log-probabilities.

    A statistic of a chain's draws s to t has the log-weight `late[t] - early[s]`: that of the
    steps which those draws can remember. Without `early`, `late` is for single draws alone.
    """

    late: Array
    early: Array = None

    @property
    def of_draws(self) -> Array:
        return self.late if self.early is None else self.late - self.early


def split_changes(scores: Scores, means: Array, centred: Array, mixed: Array) -> Any:
    """The changes of the variance between half chains, and of their mean autocovariances.

    `scores` are `(draw, chain)` and the rest as in `SplitChains`. Weighing each half as a whole
    is right. Where chains have `mixed`, it is less noisy to weigh each product by its own steps.
    """
    _, _, n, chains = centred.shape
    late, early = (without_middle(x[None]).reshape(2, n, chains) for x in scores)
    whole = late[:, -1:] - early[:, :1]
    offsets = means - means.mean((1, 2), keepdims=True)
    between = (whole[:, 0] * offsets**2).sum((1, 2)) / (2 * chains - 1)

    deviation = centred + offsets[:, :, None]
    plain = spectrum(deviation)
    after, before = (spectrum(deviation * x) for x in (late - late[:, -1:], early - early[:, :1]))
    own = (after * plain.conj() - plain * before.conj()).mean((1, 3))
    power = (whole * abs(jax.lax.stop_gradient(spectrum(centred))) ** 2).mean((1, 3))
    return between, jnp.fft.irfft(power + mixed[:, None] * own)[:, :n] / n
