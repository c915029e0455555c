"""Distributions of vectors and of covariance matrices. Each holds a lower Cholesky `factor`."""

import math
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular
from jax.scipy.stats import norm

from jaxmc.dist import small
from jaxmc.dist.arguments import (
    FINITE,
    POSITIVE,
    TOLERANCE,
    Array,
    cholesky,
    known,
    numbers,
    require,
    vectors,
)
from jaxmc.dist.base import Distribution, Shape, as_array, within
from jaxmc.dist.gamma import Gamma, with_last_axes
from jaxmc.dist.location_scale import StudentT, log_t_density, t_stretch
from jaxmc.normals import standard_normal
from jaxmc.trees import Key, namespace


class Factored(Distribution):
    factor: Array
    _value_axes: ClassVar[int]

    def _as_value(self, x: Any) -> Any:
        return with_last_axes(as_array(x), self.factor.shape[-self._value_axes :])

    @property
    def _size(self) -> int:
        return int(self.factor.shape[-1])

    @property
    def _matrix(self) -> Array:
        return gram(self.factor)

    @property
    def _log_volume(self) -> jax.Array:
        return log_diagonal(self.factor).sum(-1)

    @property
    def _widths(self) -> jax.Array:
        return jnp.linalg.norm(self.factor, axis=-1)


class Vectors(Factored):
    _value_axes = 1
    loc: Array

    def _finest_sd(self) -> jax.Array:
        inverse = _solve(self.factor / self._widths[..., None], jnp.eye(self._size))
        return self._sd() / jnp.linalg.norm(inverse, axis=-2)


class MultivariateNormal(Vectors):
    """Vectors with mean `loc` and covariance matrix `cov`."""

    _parameters: ClassVar = {"loc": 1, "cov": 2}

    def __init__(self, loc: Any, cov: Any) -> None:
        loc = vectors("loc", loc, FINITE)
        self._store(factor=cholesky("cov", cov, loc.shape[-1]), loc=loc)

    @property
    def cov(self) -> Array:
        return self._matrix

    def _sample(self, key: Key, shape: Shape) -> jax.Array:
        return self.loc + _times(self.factor, standard_normal(key, (*shape, self._size)))

    def _log_prob(self, x: jax.Array) -> jax.Array:
        density = norm.logpdf(_whiten(self.factor, x - self.loc)).sum(-1) - self._log_volume
        return jnp.where(jnp.isinf(x).any(-1), -jnp.inf, density)

    def _mean(self) -> jax.Array:
        return self.loc

    def _sd(self) -> jax.Array:
        return jnp.broadcast_to(self._widths, self.loc.shape)


class MultivariateT(Vectors):
    """A Student t of vectors. The matrix `scale` is the covariance that it has as `df` grows."""

    _parameters: ClassVar = {"df": 0, "loc": 1, "scale": 2}
    df: Array

    def __init__(self, df: Any, loc: Any, scale: Any) -> None:
        df, loc = numbers("df", df, POSITIVE), vectors("loc", loc, FINITE)
        self._store(factor=cholesky("scale", scale, loc.shape[-1]), df=df, loc=loc)

    @property
    def scale(self) -> Array:
        return self._matrix

    @property
    def marginals(self) -> StudentT:
        """The distribution of each entry alone."""
        widths = namespace(self.factor).linalg.norm(self.factor, axis=-1)
        return StudentT(self.df[..., None], self.loc, widths)

    def _sample(self, key: Key, shape: Shape) -> jax.Array:
        normal_key, gamma_key = jax.random.split(key)
        normal = _times(self.factor, standard_normal(normal_key, (*shape, self._size)))
        return self.loc + normal * t_stretch(gamma_key, self.df, shape)[..., None]

    def _log_prob(self, x: jax.Array) -> jax.Array:
        white = _whiten(self.factor, x - self.loc)
        # Scaling keeps the squares in range, and the offset gives the centre a derivative.
        unit = jax.lax.stop_gradient(jnp.maximum(abs(white).max(-1), 1))
        radius = unit * jnp.sqrt(((white / unit[..., None]) ** 2).sum(-1) + 1e-30)
        density = log_t_density(self.df, radius, self._size) - self._log_volume
        return jnp.where(jnp.isinf(x).any(-1), -jnp.inf, density)

    def _mean(self) -> jax.Array:
        return self.marginals._mean()

    def _sd(self) -> jax.Array:
        return self.marginals._sd()


class Bartlett(Factored):
    """A random matrix made of a triangle with normals below its diagonal and χ's on it."""

    _parameters: ClassVar = {"df": 0, "scale": 2}
    _value_axes = 2
    df: Array

    def __init__(self, df: Any, scale: Any) -> None:
        df, factor = numbers("df", df, POSITIVE), cholesky("scale", scale)
        least = factor.shape[-1] - 1
        message = f"df must be above {least} for a {least + 1} x {least + 1} scale, got"
        self._store(factor=factor, df=require(known(df) > least, df, lambda: f"{message} {df}."))

    @property
    def scale(self) -> Array:
        return self._matrix

    def _squares(self, lost: jax.Array) -> Gamma:
        """The diagonal's squares, which have `lost` fewer degrees of freedom than `df`."""
        return Gamma._of(shape=(self.df[..., None] - lost) / 2, rate=jnp.array(0.5))

    def _triangle(self, key: Key, shape: Shape, lost: jax.Array) -> jax.Array:
        normal_key, gamma_key = jax.random.split(key)
        diagonal = jnp.sqrt(self._squares(lost)._sample(gamma_key, (*shape, self._size)))
        normals = standard_normal(normal_key, (*shape, self._size, self._size))
        return jnp.tril(normals, -1) + jnp.eye(self._size) * diagonal[..., None]

    def _log_triangle_density(self, triangle: jax.Array, lost: jax.Array) -> jax.Array:
        """Over the entries of the standard Wishart matrix that the triangle makes."""
        log_roots = log_diagonal(triangle)
        squares = self._squares(lost)._log_prob(triangle.diagonal(0, -2, -1) ** 2)
        on = (squares - (self._size - 1 - lost) * log_roots).sum(-1)
        below = (jnp.tril(triangle, -1) ** 2).sum((-2, -1))
        return on - (below + math.comb(self._size, 2) * math.log(2 * math.pi)) / 2

    def _from_root(self, root: jax.Array) -> jax.Array:
        # A few rounding errors more on the diagonal keep a nearly singular draw positive definite.
        matrix, eps = gram(root), jnp.finfo(root.dtype).eps
        return (matrix + matrix.mT) / 2 * (1 + (self._size + 2) * eps * jnp.eye(self._size))

    def _within_support(self, x: jax.Array, root: jax.Array, density: jax.Array) -> jax.Array:
        widths = jnp.linalg.norm(root, axis=-1)
        symmetric = abs(x - x.mT) <= TOLERANCE * widths[..., None] * widths[..., None, :]
        inputs = abs(x).sum((-2, -1)), self.df, self._log_volume
        return within(symmetric.all((-2, -1)), density, *inputs)


class Wishart(Bartlett):
    """Precision matrices with mean `df * scale`. The density is over the lower triangle."""

    def _sample(self, key: Key, shape: Shape) -> jax.Array:
        return self._from_root(self.factor @ self._triangle(key, shape, jnp.arange(self._size)))

    def _log_prob(self, x: jax.Array) -> jax.Array:
        root = small.cholesky(x)
        density = self._log_triangle_density(_solve(self.factor, root), jnp.arange(self._size))
        return self._within_support(x, root, density - (self._size + 1) * self._log_volume)

    def _mean(self) -> jax.Array:
        return self.df[..., None, None] * self.scale

    def _sd(self) -> jax.Array:
        products = self._widths[..., None] * self._widths[..., None, :]
        return jnp.sqrt(self.df[..., None, None]) * jnp.hypot(self.scale, products)


class InverseWishart(Bartlett):
    """Covariance matrices with mean `scale / (df - size - 1)`, the inverses of Wishart draws."""

    def _sample(self, key: Key, shape: Shape) -> jax.Array:
        triangle = self._triangle(key, shape, jnp.arange(self._size)[::-1])
        return self._from_root(self.factor @ _solve(triangle, jnp.eye(self._size)))

    def _log_prob(self, x: jax.Array) -> jax.Array:
        root = small.cholesky(x)
        density = self._log_triangle_density(
            _solve(root, self.factor), jnp.arange(self._size)[::-1]
        )
        density += (self._size + 1) * (self._log_volume - 2 * log_diagonal(root).sum(-1))
        return self._within_support(x, root, density)

    def _mean(self) -> jax.Array:
        spare = self.df[..., None, None] - self._size - 1
        return jnp.where(spare > 0, self.scale / spare, jnp.where(jnp.eye(self._size), jnp.inf, jnp.nan))

    def _sd(self) -> jax.Array:
        spare = self.df[..., None, None] - self._size
        products = self._widths[..., None] * self._widths[..., None, :]
        ratio = (spare + 1) / spare * (self.scale / products) ** 2 + (spare - 1) / spare
        return jnp.where(spare > 3, products / (spare - 1) * jnp.sqrt(ratio / (spare - 3)), jnp.inf)


def gram(factor: Array) -> Array:
    """`factor @ factor.mT`, at full precision."""
    if isinstance(factor, jax.Array):
        return jnp.matmul(factor, factor.mT, precision="highest")
    return factor @ factor.mT


def log_diagonal(matrix: Array) -> Array:
    return namespace(matrix).log(matrix.diagonal(0, -2, -1))


# Unlike broadcasting, `vectorize` makes one large product or solve of a shared matrix.
_times = jnp.vectorize(jnp.matmul, signature="(i,j),(j)->(i)")
_whiten = jnp.vectorize(partial(solve_triangular, lower=True), signature="(i,i),(i)->(i)")
_solve = jnp.vectorize(partial(solve_triangular, lower=True), signature="(i,i),(i,j)->(i,j)")
