"""The proposal of a later round of ABC: blurred draws of the round before (Beaumont, Cornuet,
Marin and Robert 2009), and some from the prior, which bound the weights."""

import math

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular

from jaxmc.approximate.modes import log_gaussian_volume
from jaxmc.diagnostics.weighted import normalize
from jaxmc.draws.resampling import systematic
from jaxmc.integrate.simulation import flatten
from jaxmc.model.batch import map_points
from jaxmc.normals import standard_normal, two_uniforms
from jaxmc.trees import Key, PyTree, pytree

_CENTRES = 512
_FROM_PRIOR = 0.05


@pytree
class Blurred:
    """Points lie along the last axis."""

    centres: jax.Array
    factor: jax.Array

    @classmethod
    def around(cls, key: Key, positions: PyTree, log_weights: jax.Array) -> "Blurred":
        points, weights = as_rows(positions), normalize(log_weights)[0]
        deviations = jnp.where(
            weights > 0, points - jnp.where(weights > 0, points, 0) @ weights[:, None], 0
        )
        factor = jnp.linalg.cholesky((deviations * weights) @ deviations.T)
        return cls(points[:, systematic(key, log_weights, _CENTRES)], factor)

    def draw(self, key: Key, from_prior: PyTree) -> PyTree:
        (size, count), keys = as_rows(from_prior).shape, jax.random.split(key)
        u, v = two_uniforms(keys[0], count)
        points = self.centres[:, (u * _CENTRES).astype(int)] + self.factor @ standard_normal(
            keys[1], (size, count)
        )
        rebuild = flatten(jax.tree.map(lambda x: x[..., 0], from_prior))[1]
        return jax.vmap(rebuild, -1, -1)(jnp.where(v < _FROM_PRIOR, as_rows(from_prior), points))

    def log_weights(self, positions: PyTree, log_prior: jax.Array) -> jax.Array:
        def whiten(points: jax.Array) -> jax.Array:
            return solve_triangular(self.factor, points - self.centres[:, :1], lower=True)

        centres = whiten(self.centres)
        near = map_points(
            lambda z: jax.nn.logsumexp(-((centres - z[:, None]) ** 2).sum(0) / 2),
            whiten(as_rows(positions)),
        )
        near += math.log((1 - _FROM_PRIOR) / _CENTRES) - log_gaussian_volume(self.factor)
        return -jnp.logaddexp(near - log_prior, math.log(_FROM_PRIOR))


def as_rows(positions: PyTree) -> jax.Array:
    return jax.vmap(lambda position: flatten(position)[0], -1, -1)(positions)
