"""A variance with a mean or with regression coefficients. Values are dicts of the two."""

import abc
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jaxmc.compilation import array_settings
from jaxmc.dist.arguments import FINITE, POSITIVE, Array, cholesky, numbers, vectors
from jaxmc.dist.base import Distribution, Shape, as_array
from jaxmc.dist.gamma import InverseGamma
from jaxmc.dist.location_scale import Normal, StudentT
from jaxmc.dist.multivariate import Factored, MultivariateNormal, MultivariateT
from jaxmc.trees import Key, PyTree


class WithVariance(Distribution):
    """σ² is inverse gamma, and given it the part called `_name` is normal."""

    _name: ClassVar[str]
    loc: Array
    shape: Array
    scale: Array

    @property
    def sigma2(self) -> InverseGamma:
        """The marginal distribution of the variance."""
        return InverseGamma._of(shape=self.shape, scale=self.scale)

    def _as_value(self, x: Any) -> PyTree:
        if not isinstance(x, Mapping) or set(x) != {self._name, "sigma2"}:
            raise TypeError(f'x must be a dict of "{self._name}" and "sigma2", got {x!r}.')
        part = getattr(self, self._name)._as_value(x[self._name])
        return {self._name: part, "sigma2": as_array(x["sigma2"])}

    def _sample(self, key: Key, shape: Shape) -> PyTree:
        variance_key, normal_key = jax.random.split(key)
        sigma2 = self.sigma2._sample(variance_key, shape)
        unit = self._centred()._sample(normal_key, shape)
        return {self._name: self.loc + self._sigma(sigma2) * unit, "sigma2": sigma2}

    def _log_prob(self, x: PyTree) -> jax.Array:
        sigma2 = jnp.where((x["sigma2"] > 0) & (x["sigma2"] < jnp.inf), x["sigma2"], 1)
        unit = (x[self._name] - self.loc) / self._sigma(sigma2)
        count = self.loc.shape[-1] if self._parameters["loc"] else 1
        given = self._centred()._log_prob(unit) - count / 2 * jnp.log(sigma2)
        return given + self.sigma2._log_prob(x["sigma2"])

    def _mean(self) -> PyTree:
        return {name: getattr(self, name)._mean() for name in (self._name, "sigma2")}

    def _sd(self) -> PyTree:
        return {name: getattr(self, name)._sd() for name in (self._name, "sigma2")}

    def _finest_sd(self) -> PyTree:
        return {name: getattr(self, name)._finest_sd() for name in (self._name, "sigma2")}

    def _sigma(self, sigma2: jax.Array) -> jax.Array:
        return jnp.sqrt(sigma2).reshape(sigma2.shape + (1,) * self._parameters["loc"])

    @abc.abstractmethod
    def _centred(self) -> Distribution:
        """The normal part, less its mean, at σ = 1."""


class NormalInverseGamma(WithVariance):
    """σ² ~ InverseGamma(shape, scale) and μ | σ² ~ Normal(loc, σ / √count).

    `count` is how many observations `loc` is worth. Values are `{"mu": ..., "sigma2": ...}`.
    """

    _parameters: ClassVar = {"loc": 0, "count": 0, "shape": 0, "scale": 0}
    _name = "mu"
    count: Array

    def __init__(self, loc: Any, count: Any, shape: Any, scale: Any) -> None:
        loc, count = numbers("loc", loc, FINITE), numbers("count", count, POSITIVE)
        shape, scale = numbers("shape", shape, POSITIVE), numbers("scale", scale, POSITIVE)
        self._store(loc=loc, count=count, shape=shape, scale=scale)

    @property
    def mu(self) -> StudentT:
        """The marginal distribution of the mean."""
        return StudentT(2 * self.shape, self.loc, (self.scale / self.shape / self.count) ** 0.5)

    @array_settings()
    def mu_given(self, sigma2: Any) -> Normal:
        """The distribution of the mean at a known variance."""
        return Normal(self.loc, (numbers("sigma2", sigma2, POSITIVE) / self.count) ** 0.5)

    def _centred(self) -> Normal:
        return Normal._of(loc=jnp.zeros(()), scale=self.count**-0.5)


class MultivariateNormalInverseGamma(WithVariance, Factored):
    """σ² ~ InverseGamma(shape, scale) and β | σ² ~ MultivariateNormal(loc, σ² cov).

    Values are `{"beta": ..., "sigma2": ...}`.
    """

    _parameters: ClassVar = {"loc": 1, "cov": 2, "shape": 0, "scale": 0}
    _name = "beta"

    def __init__(self, loc: Any, cov: Any, shape: Any, scale: Any) -> None:
        loc = vectors("loc", loc, FINITE)
        shape, scale = numbers("shape", shape, POSITIVE), numbers("scale", scale, POSITIVE)
        self._store(factor=cholesky("cov", cov, loc.shape[-1]), loc=loc, shape=shape, scale=scale)

    @property
    def cov(self) -> Array:
        return self._matrix

    @property
    def beta(self) -> MultivariateT:
        """The marginal distribution of the coefficients."""
        factor = self._scaled(self.scale / self.shape)
        return MultivariateT._from(factor=factor, df=2 * self.shape, loc=self.loc)

    def beta_given(self, sigma2: Any) -> MultivariateNormal:
        """The distribution of the coefficients at a known variance."""
        factor = self._scaled(numbers("sigma2", sigma2, POSITIVE))
        return MultivariateNormal._from(factor=factor, loc=self.loc)

    @array_settings()
    def _scaled(self, sigma2: Array) -> Array:
        return self.factor * sigma2[..., None, None] ** 0.5

    def _centred(self) -> MultivariateNormal:
        return MultivariateNormal._of(loc=jnp.zeros(()), factor=self.factor)
