"""Distributions of counts: Poisson and binomial, and their gamma and beta mixtures."""

import abc
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.dist import special, variates
from jaxmc.dist.arguments import (
    NON_NEGATIVE,
    POSITIVE,
    PROBABILITY,
    Array,
    Rule,
    default_int,
    known,
    numbers,
    whole_numbers,
)
from jaxmc.dist.base import Scalar, Shape, as_array, within
from jaxmc.dist.gamma import Beta, Gamma, beta_split
from jaxmc.dist.inversion import whole_quantile
from jaxmc.dist.special import Split
from jaxmc.dist.tails import Tails, beta_order_tails, beta_tails, with_ends
from jaxmc.failure import InferenceError
from jaxmc.trees import Key, is_traced

_SUCCESS = Rule(lambda p: POSITIVE.holds(p) & (p <= 1), "above 0 and at most 1")


class Counts(Scalar):
    """On the whole numbers from zero to `_most`. Draws are integers; quantiles, floats."""

    def sample(self, key: Key, shape: int | Shape = ()) -> jax.Array:
        draws = super().sample(key, shape)
        if not is_traced(draws) and np.asarray(draws).min(initial=0) == variates.NO_COUNT:
            raise InferenceError(
                f"Draws of {self} do not fit {draws.dtype}. Rescale the counts, or call "
                'jax.config.update("jax_enable_x64", True) first.'
            )
        return draws

    def quantile(self, q: Any) -> jax.Array:
        # A cdf near one was rounded to the floats that hold it, and should still give its count.
        rounded = getattr(q, "dtype", None) == np.float32
        q = known(numbers("q", q, PROBABILITY))
        slack = np.finfo(np.float32 if rounded else q.dtype).epsneg / 2
        return self._compiled_quantile(q, 1 - q + slack * ((q > 0.5) & (q < 1)))

    def _as_value(self, x: Any) -> Array:
        """Integers stay integers, so that their distance from `_most` is exact."""
        if isinstance(x, jax.Array):
            if not jnp.issubdtype(x.dtype, jnp.signedinteger):
                return as_array(x)
            return x if x.dtype == default_int() else x.astype(int)
        x = as_array(x)
        if is_traced(x):
            return x
        whole = ((x == x.round()) & (abs(x) < np.iinfo(default_int()).max)).all()
        return x.astype(default_int()) if whole else x

    def _log_prob(self, x: jax.Array) -> jax.Array:
        inside = (x >= 0) & (x <= self._most) & (x == jnp.floor(x)) & jnp.isfinite(x)
        k = jnp.where(inside, x, 0)
        mass = self._log_mass(k.astype(float), (self._most - k).astype(float))
        return within(inside, mass, x, self._mean())

    def _log_tails(self, x: jax.Array) -> Tails:
        under, over = x < 0, x >= self._most
        k = jnp.floor(jnp.where(under | over, 0, x))
        rest = jnp.maximum(self._most - k, 1)
        return with_ends(self._count_tails(k.astype(float), rest.astype(float)), under, over)

    def _quantile(self, below: jax.Array, above: jax.Array) -> jax.Array:
        return whole_quantile(self, below, above, jnp.asarray(self._most, float))

    @property
    def _most(self) -> Array:
        return jnp.inf

    @abc.abstractmethod
    def _log_mass(self, k: jax.Array, rest: jax.Array) -> jax.Array:
        """At a count `k` that is `rest` short of the most."""

    @abc.abstractmethod
    def _count_tails(self, k: jax.Array, rest: jax.Array) -> Tails: ...


class Poisson(Counts):
    """Counts with mean and variance `rate`."""

    _parameters: ClassVar = {"rate": 0}
    rate: Array

    def __init__(self, rate: Any) -> None:
        self._store(rate=numbers("rate", rate, NON_NEGATIVE))

    def _sample(self, key: Key, shape: Shape) -> jax.Array:
        return variates.poisson(key, jax.lax.stop_gradient(self.rate), shape)

    def _log_mass(self, k: jax.Array, rest: jax.Array) -> jax.Array:
        return special.log_poisson_mass(k, self.rate)

    def _count_tails(self, k: jax.Array, rest: jax.Array) -> Tails:
        return Gamma._of(shape=k + 1, rate=jnp.ones(()))._log_tails(self.rate)[::-1]

    def _mean(self) -> jax.Array:
        return self.rate

    def _sd(self) -> jax.Array:
        return jnp.sqrt(self.rate)


class Binomial(Counts):
    """The successes in `n` trials, each with probability `p`."""

    _parameters: ClassVar = {"n": 0, "p": 0}
    n: Array
    p: Array

    def __init__(self, n: Any, p: Any) -> None:
        self._store(n=whole_numbers("n", n), p=numbers("p", p, PROBABILITY))

    @property
    def _most(self) -> Array:
        return self.n

    def _sample(self, key: Key, shape: Shape) -> jax.Array:
        return variates.binomial(key, *jax.lax.stop_gradient((self.n, Split.at(self.p))), shape)

    def _log_mass(self, k: jax.Array, rest: jax.Array) -> jax.Array:
        return special.log_binomial_mass(k, rest, Split.at(self.p))

    def _count_tails(self, k: jax.Array, rest: jax.Array) -> Tails:
        return Beta._of(a=k + 1, b=rest)._log_tails(self.p)[::-1]

    def _mean(self) -> jax.Array:
        return self.n * self.p

    def _sd(self) -> jax.Array:
        return jnp.sqrt(self.n * self.p * (1 - self.p))


class NegativeBinomial(Counts):
    """The failures before the `n`-th success, at probability `p`, as in SciPy; `n` may be real.

    Give `mean` in place of `p` where that is too near one to be held, as for nearly Poisson counts.
    """

    _parameters: ClassVar = {"n": 0, "p": 0}
    n: Array
    odds: Array  # Against a success.

    def __init__(self, n: Any, p: Any = None, *, mean: Any = None) -> None:
        if (p is None) == (mean is None):
            raise TypeError("NegativeBinomial needs exactly one of p and mean.")
        n = numbers("n", n, POSITIVE)
        if p is None:
            self._store(n=n, odds=numbers("mean", mean, NON_NEGATIVE))
            self.odds = self.odds / self.n
        else:
            p = numbers("p", p, _SUCCESS)
            self._store(n=n, odds=(1 - p) / p)

    @property
    def p(self) -> Array:
        return 1 / (1 + self.odds)

    def _sample(self, key: Key, shape: Shape) -> jax.Array:
        gamma_key, count_key = jax.random.split(key)
        rate = self.odds * Gamma._of(shape=self.n, rate=jnp.ones(()))._sample(gamma_key, shape)
        return variates.poisson(count_key, jax.lax.stop_gradient(rate), shape)

    def _log_mass(self, k: jax.Array, rest: jax.Array) -> jax.Array:
        mass = special.log_binomial_mass(self.n, k, Split.between(jnp.ones(()), self.odds))
        return mass + jnp.log(self.n) - jnp.log(self.n + k)

    def _count_tails(self, k: jax.Array, rest: jax.Array) -> Tails:
        certain = self.odds == 0
        p = Split.between(jnp.ones(()), jnp.where(certain, 1, self.odds))
        return with_ends(beta_tails(self.n, k + 1, p), jnp.array(False), certain)

    def _mean(self) -> jax.Array:
        return self.n * self.odds

    def _sd(self) -> jax.Array:
        return jnp.sqrt(self.n * self.odds) * jnp.sqrt(1 + self.odds)


class BetaBinomial(Counts):
    """The successes in `n` trials that share one probability, drawn from a Beta(a, b)."""

    _parameters: ClassVar = {"n": 0, "a": 0, "b": 0}
    n: Array
    a: Array
    b: Array

    def __init__(self, n: Any, a: Any, b: Any) -> None:
        a, b = numbers("a", a, POSITIVE), numbers("b", b, POSITIVE)
        self._store(n=whole_numbers("n", n), a=a, b=b)

    @property
    def _most(self) -> Array:
        return self.n

    def _sample(self, key: Key, shape: Shape) -> jax.Array:
        beta_key, count_key = jax.random.split(key)
        p = beta_split(beta_key, self.a, self.b, shape)
        return variates.binomial(count_key, *jax.lax.stop_gradient((self.n, p)), shape)

    def _log_mass(self, k: jax.Array, rest: jax.Array) -> jax.Array:
        # Bayes' rule holds at any p; at the posterior mean none of its three terms is huge.
        a, b = self.a + k, self.b + rest
        p = jax.lax.stop_gradient(Split.between(a, b))
        joint = special.log_binomial_mass(k, rest, p) + special.log_beta_density(self.a, self.b, p)
        return joint - special.log_beta_density(a, b, p)

    def _count_tails(self, k: jax.Array, rest: jax.Array) -> Tails:
        # At most k succeed if p is below the (k + 1)-th smallest of n uniforms.
        return beta_order_tails(self.a, self.b, k + 1, rest)

    def _mean(self) -> jax.Array:
        return self.n * (self.a / (self.a + self.b))

    def _sd(self) -> jax.Array:
        spread = Beta._of(a=self.a, b=self.b)._sd()
        return spread * jnp.sqrt(self.n.astype(float)) * jnp.sqrt(self.n + self.a + self.b)
