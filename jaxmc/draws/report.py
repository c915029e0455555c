"""What a method knows about its draws beyond their values, and so how they are summarized."""

import abc
from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.diagnostics.columns import Array
from jaxmc.draws.cloud import Cloud, in_a_row
from jaxmc.draws.density import Density, estimate_density
from jaxmc.draws.joint import Joint, estimate_joint
from jaxmc.trees import Key, PyTree, pytree


class Report(abc.ABC):
    """A pytree whose leaves all start with the batch axes. The defaults suit independent draws."""

    @property
    @abc.abstractmethod
    def batch_shape(self) -> tuple[int, ...]:
        """The axes that `vmap` added."""

    @abc.abstractmethod
    def problems(self, values: PyTree, stats: PyTree) -> list[str]:
        """Of one run, from NumPy arrays."""

    @abc.abstractmethod
    def caption(self, num_chains: int, num_draws: int, stats: PyTree) -> str: ...

    @property
    def is_sample(self) -> bool:
        """Whether the draws are random, so that they can be given new weights."""
        return True

    def count(self, num_chains: int, num_draws: int) -> str:
        return f"{num_draws:,} draws"

    def evidence(self) -> tuple[Array, Array]:
        """The log evidence and its error."""
        raise ValueError(
            "These draws carry no evidence. mc.evidence(key, target, draws) estimates it, and "
            "mc.grid, mc.importance, mc.rejection and mc.smc give it."
        )

    def mean(self, cloud: Cloud) -> PyTree:
        return cloud.mean()

    def sd(self, cloud: Cloud) -> PyTree:
        return cloud.sd()

    def quantile(self, cloud: Cloud, q: Array) -> PyTree:
        return cloud.quantile(q)

    def mcse(self, cloud: Cloud) -> PyTree:
        return cloud.error()

    def ess(self, cloud: Cloud, method: str) -> PyTree:
        return cloud.for_every_entry(cloud.effective_size())

    def ess_from_errors(self, cloud: Cloud, method: str) -> PyTree:
        """How many independent draws would have the same `mcse`."""
        if method not in ("mean", "sd"):
            raise ValueError(f'Weighted draws have the ESS of "mean" and "sd", not of "{method}".')
        if method == "sd":
            squares = jax.vmap(jax.vmap(lambda x, mean: (x - mean) ** 2, (0, None)), (0, None))
            values = jax.tree.map(cloud.each_run(squares), cloud.values, cloud.mean())
            cloud = cloud._replace(values=values)
        return jax.tree.map(lambda sd, error: (sd / error) ** 2, cloud.sd(), self.mcse(cloud))

    def rhat(self, cloud: Cloud, method: str) -> PyTree:
        raise ValueError("R-hat is about Markov chains, and these draws come from none.")

    def diagnostics(self, cloud: Cloud, sd: PyTree) -> dict[str, PyTree]:
        """The last columns of a summary."""
        return {"mcse": self.mcse(cloud), "ess": self.ess(cloud, "mean")}

    def worth(self, cloud: Cloud) -> Array:
        """How many independent draws would give every mean of one run as precisely."""
        sd, error = (
            jnp.concatenate([x.ravel() for x in jax.tree.leaves(tree)])
            for tree in (self.sd(cloud), self.mcse(cloud))
        )
        return jnp.where(sd > 0, (sd / error) ** 2, jnp.inf).min(initial=jnp.inf)

    def density(self, cloud: Cloud, pick: Callable[[PyTree], Array], points: int) -> Density:
        """Of the entries that `pick` takes from the values of one run."""
        entries = Cloud(pick(cloud.values), cloud.log_weights)
        return estimate_density(entries, self.ess(entries, "mean"), points)

    def joint_density(self, cloud: Cloud, picks: list[Callable[[PyTree], Array]]) -> Joint:
        """Of two scalar entries of one run."""
        x, y = (np.asarray(pick(cloud.values)) for pick in picks)
        return estimate_joint(x, y, cloud.log_weights)

    def mapped(self, cloud: Cloud, fn: Callable[[PyTree], PyTree]) -> Self:
        """The report of `draws.map(fn)`."""
        return self

    def storable(self, cloud: Cloud) -> Self:
        """With no user's function in it."""
        return self

    def take(self, cloud: Cloud, key: Key, indices: jax.Array) -> PyTree:
        """The draws of one run that resampling chose, along one leading axis."""
        return jax.tree.map(lambda x: jnp.asarray(x)[indices], in_a_row(cloud.values))


@pytree
class EvidenceReport(Report):
    """Of a method that estimates the evidence."""

    log_evidence: Array
    log_evidence_error: Array

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return np.shape(self.log_evidence)

    def evidence(self) -> tuple[Array, Array]:
        return self.log_evidence, self.log_evidence_error


def problems_of_runs(
    runs: PyTree, batch: tuple[int, ...], check: Callable[[PyTree], list[str]]
) -> list[str]:
    """`check` of each run in a tree of NumPy arrays."""
    if not batch:
        return check(runs)
    return [
        f"Run {', '.join(map(str, index))}: {problem}"
        for index in np.ndindex(batch)
        for problem in check(jax.tree.map(lambda leaf, index=index: leaf[index], runs))
    ]
