"""Gaussian families for variational inference. Points lie along the last axis.

Each takes its steps in its own units, so that a step means the same whatever the posterior's scale.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular

from jaxmc.approximate.modes import log_gaussian_volume
from jaxmc.normals import standard_normal
from jaxmc.trees import Key, pytree

_STEEPEST = 1e12
_CURVATURES = (0.2, 1e4)  # What one step of the approach may correct for, squared.


class Step(NamedTuple):
    shift: jax.Array
    stretch: jax.Array  # The log of each scale's change.
    shear: jax.Array  # A row for each coordinate.


@pytree
class FullRank:
    loc: jax.Array
    factor: jax.Array

    @property
    def noise_size(self) -> int:
        return len(self.loc)

    def offsets(self, noise: jax.Array) -> jax.Array:
        return self.factor @ noise

    def sd(self) -> jax.Array:
        return jnp.linalg.norm(self.factor, axis=1)

    def whitened(self, offsets: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The log-density at `loc + offsets`, and its gradient."""
        white = solve_triangular(self.factor, offsets, lower=True)
        height = -(white**2).sum(0) / 2 - log_gaussian_volume(self.factor)
        return height, -solve_triangular(self.factor, white, lower=True, trans=1)

    def no_shear(self) -> jax.Array:
        return jnp.zeros_like(self.factor)

    def tamed(self, shear: jax.Array, excess: jax.Array) -> jax.Array:
        shear /= jnp.sqrt(excess[:, None] * excess)
        return shear / jnp.maximum(jnp.linalg.norm(shear) / len(shear) ** 0.5, 1)

    def reshaped(self, step: Step) -> "FullRank":
        change = jnp.tril(step.shear, -1) + jnp.diag(jnp.exp(step.stretch))
        return FullRank(self.loc, self.factor @ change)

    def approached(self, step: Step, noise: jax.Array, slopes: jax.Array) -> "FullRank":
        """Toward where the slopes vary as the noise does. Far from the posterior the ELBO's own
        gradient is too noisy to keep a dense factor stable; this is stable at any curvature."""
        slopes = jnp.clip(jnp.nan_to_num(self.factor.T @ slopes), -_STEEPEST, _STEEPEST)
        excess = (slopes @ slopes.T - noise @ noise.T) / noise.shape[1]
        values, vectors = jnp.linalg.eigh(excess)
        widths = jnp.clip(1 + values, *_CURVATURES) ** -0.2
        return FullRank(
            self.loc, self.factor @ jnp.linalg.cholesky((vectors * widths**2) @ vectors.T)
        )

    def nearest(self, rank: int) -> "LowRank":
        """The conditional sds, widened along the directions that they most understate."""
        inverse = solve_triangular(
            self.factor / self.sd()[:, None], jnp.eye(len(self.loc)), lower=True
        )
        scale = self.sd() / jnp.linalg.norm(inverse, axis=0)
        if not rank:
            return LowRank(self.loc, scale, self.factor[:, :0])
        directions, widths, _ = jnp.linalg.svd(self.factor / scale[:, None])
        lengths = jnp.sqrt(jnp.maximum(widths[:rank] ** 2 - 1, 0.01))
        return LowRank(self.loc, scale, directions[:, :rank] * lengths)


@pytree
class LowRank:
    """Its covariance is D (I + B Bᵀ) D, for scales D and a basis B; with no columns, mean-field."""

    loc: jax.Array
    scale: jax.Array
    basis: jax.Array

    @property
    def noise_size(self) -> int:
        return sum(self.basis.shape)

    def offsets(self, noise: jax.Array) -> jax.Array:
        own, shared = jnp.split(noise, [len(self.loc)])
        return self.scale[:, None] * (own + self.basis @ shared)

    def sd(self) -> jax.Array:
        return self.scale * jnp.sqrt(1 + (self.basis**2).sum(1))

    def whitened(self, offsets: jax.Array) -> tuple[jax.Array, jax.Array]:
        pull = z = offsets / self.scale[:, None]
        volume = jnp.log(self.scale).sum() + len(z) * math.log(2 * math.pi) / 2
        if self.basis.shape[1]:  # Woodbury's identity would lose a long basis's digits.
            axes, lengths, _ = jnp.linalg.svd(self.basis, full_matrices=False)
            along = axes.T @ z
            across = z - axes @ along
            pull = across + axes @ (along / (1 + lengths[:, None] ** 2) - axes.T @ across)
            volume += jnp.log1p(lengths**2).sum() / 2
        return -(z * pull).sum(0) / 2 - volume, -pull / self.scale[:, None]

    def no_shear(self) -> jax.Array:
        return jnp.zeros((self.noise_size, self.basis.shape[1]))

    def tamed(self, shear: jax.Array, excess: jax.Array) -> jax.Array:
        return shear / jnp.maximum(jnp.linalg.norm(shear) / 2, 1)

    def reshaped(self, step: Step) -> "LowRank":
        own, shared = jnp.split(step.shear, [len(self.loc)])
        # A scale stretches its own noise alone: the shared part would make that step too strong.
        basis = (self.basis + own + self.basis @ shared) * jnp.exp(-step.stretch)[:, None]
        return LowRank(self.loc, self.scale * jnp.exp(step.stretch), basis)

    def approached(self, step: Step, noise: jax.Array, slopes: jax.Array) -> "LowRank":
        return LowRank(self.loc, self.scale * jnp.exp(step.stretch), self.basis)

    # As a distribution, with points along the first axis.

    @property
    def factor(self) -> jax.Array:
        basis, identity = self.basis, jnp.eye(self.basis.shape[-2])
        return self.scale[..., None] * jnp.linalg.cholesky(identity + basis @ basis.mT)

    def sample(self, key: Key, count: int) -> jax.Array:
        return self.loc + self.offsets(standard_normal(key, (self.noise_size, count))).T

    def log_prob(self, free: jax.Array) -> jax.Array:
        return self.whitened((free - self.loc)[:, None])[0][0]


Family = FullRank | LowRank
