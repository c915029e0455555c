"""One of finitely many categories."""

import itertools
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jaxmc.compilation import array_settings
from jaxmc.dist.arguments import NON_NEGATIVE, TOLERANCE, Array, Rule, known, require, vectors
from jaxmc.dist.base import Shape
from jaxmc.dist.counts import Counts
from jaxmc.dist.small import max_last, sum_last
from jaxmc.dist.special import log
from jaxmc.dist.tails import Tails
from jaxmc.dist.variates import NO_COUNT
from jaxmc.randomness import open_uniform
from jaxmc.trees import Key, namespace

_LOGIT = Rule(lambda x: x < jnp.inf, "finite or -inf")
_FEW_CATEGORIES = 16


class Categorical(Counts):
    """An index along the last axis of the probabilities `p`, or of unnormalized `logits`."""

    _parameters: ClassVar = {"p": 1}

    def __init__(self, p: Any = None, *, logits: Any = None) -> None:
        if (p is None) == (logits is None):
            raise TypeError("Categorical needs exactly one of p and logits.")
        if p is None:
            logits = known(vectors("logits", logits, _LOGIT))
            possible = max_last(logits)[..., None] > -jnp.inf
            self.logits = require(possible, logits, lambda: "logits must not all be -inf.")
        else:
            p = known(vectors("p", p, NON_NEGATIVE))
            total = sum_last(p)
            self.logits = require(
                abs(total[..., None] - 1) < TOLERANCE,
                log(p),
                lambda: f"p must sum to 1 along its last axis, got {total}.",
            )

    @property
    def p(self) -> Array:
        return namespace(self.logits).exp(self._log_p)

    @property
    @array_settings()
    def _log_p(self) -> Array:
        xp, shifted = namespace(self.logits), self._shifted
        return shifted - xp.log(sum_last(xp.exp(shifted)))[..., None]

    @property
    def _shifted(self) -> Array:
        return self.logits - max_last(self.logits)[..., None]

    @property
    def batch_shape(self) -> Shape:
        return self.logits.shape[:-1]

    @property
    def _most(self) -> int:
        return self.logits.shape[-1] - 1

    def _sample(self, key: Key, shape: Shape) -> jax.Array:
        weights, uniform = jnp.exp(self._shifted), open_uniform(key, shape)
        if self._most < _FEW_CATEGORIES:
            ends = list(itertools.accumulate(jnp.unstack(weights, axis=-1)))
            total = ends[-1]
            index = sum((end < uniform * total for end in ends[:-1]), jnp.zeros(shape, int))
        else:
            # A parallel sum may step by a rounding error where nothing was added.
            table = jax.lax.cummax(jnp.where(weights > 0, weights.cumsum(-1), 0), weights.ndim - 1)
            total = table[..., -1]
            index = _search(table, uniform * total).astype(int)
        return jnp.where(total > 0, index, NO_COUNT)

    def _log_mass(self, k: jax.Array, rest: jax.Array) -> jax.Array:
        return _take(self._log_p, k)

    def _count_tails(self, k: jax.Array, rest: jax.Array) -> Tails:
        above = jax.lax.cumsum(self.p, axis=self.logits.ndim - 1, reverse=True)
        return log(_take(self.p.cumsum(-1), k)), log(_take(above, k + 1))

    def _mean(self) -> jax.Array:
        return (self.p * jnp.arange(self._most + 1)).sum(-1)

    def _sd(self) -> jax.Array:
        deviations = jnp.arange(self._most + 1) - self._mean()[..., None]
        return jnp.sqrt((self.p * deviations**2).sum(-1))


@partial(jnp.vectorize, signature="(k),()->()")
def _search(table: jax.Array, value: jax.Array) -> jax.Array:
    return jnp.searchsorted(table, value, method="scan_unrolled")


@partial(jnp.vectorize, signature="(k),()->()")
def _take(table: jax.Array, index: jax.Array) -> jax.Array:
    return table[index.astype(int)]
