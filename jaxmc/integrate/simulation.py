"""A prior and a simulator, traced, and run in blocks of bounded size."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from jaxmc.compilation import apart
from jaxmc.dist.proposal import as_proposal, holds_only_arrays, shapes_of
from jaxmc.failure import a_function
from jaxmc.model.batch import block_length, even_blocks, points_last
from jaxmc.model.data import as_arrays, is_list_of_numbers
from jaxmc.model.lanes import run_chains_last
from jaxmc.model.program import Program, trace
from jaxmc.randomness import fast_key, key_shape, split_words, standard_key
from jaxmc.trees import Key, PyTree, is_traced, pytree, static


@pytree
class Simulator:
    draw: Program  # A block from the prior.
    log_prior: Program
    summarize: Program  # From the words of a key and a position, to a flat summary.
    distance: Program | None
    observed: jax.Array
    length: int = static()

    def from_prior(self, key: Key) -> PyTree:
        return points_last(self.draw(standard_key(jax.random.key_data(key))))

    def run(self, key: Key, positions: PyTree) -> jax.Array:
        def summarize(words: jax.Array, positions: PyTree) -> jax.Array:
            return run_chains_last(self.summarize, (words, positions), ())

        return apart(summarize, split_words(key, self.length).T, positions)

    def distances(self, summaries: jax.Array, scales: jax.Array) -> jax.Array:
        """NaN for a simulation that has any."""
        if self.distance is None:
            return jnp.sqrt(
                jnp.ones(len(scales))
                @ ((summaries - self.observed[:, None]) / scales[:, None]) ** 2
            )
        found = run_chains_last(self.distance, (summaries,), ())
        return jnp.where(jnp.isnan(summaries).any(0), jnp.nan, found)


def simulator_of(
    prior: Any, simulate: Any, observed: Any, summary: Any, distance: Any, count: int
) -> Simulator:
    """For blocks that evenly cover about `count` simulations."""
    for name, function in {"simulate": simulate, "summary": summary, "distance": distance}.items():
        if function is not None or name == "simulate":
            a_function(name, function)

    def summarized(data: PyTree) -> PyTree:
        result = data if summary is None else summary(data)
        return jax.tree.map(jnp.asarray, result, is_leaf=is_list_of_numbers)

    wanted = summarized(as_arrays(observed))
    programs = _cached_programs if holds_only_arrays(prior) else _programs
    shapes = programs(prior, ())[0].operations.result
    flat, rebuild = flatten(wanted)
    if not (is_traced(flat) or np.isfinite(np.asarray(flat)).all()):
        raise ValueError(f"The summary of observed must be finite, got {wanted}.")

    def traced(as_key: Callable[[jax.Array], Key]) -> Program:
        def of_one(words: jax.Array, position: PyTree) -> jax.Array:
            found = summarized(simulate(as_key(words), position))
            if (got := jax.tree.map(jnp.shape, found)) != jax.tree.map(jnp.shape, wanted):
                raise ValueError(
                    f"A simulation's summary is shaped {got}, but that of observed is shaped "
                    f"{jax.tree.map(jnp.shape, wanted)}."
                )
            return flatten(found)[0]

        return trace(of_one, jax.ShapeDtypeStruct((2,), jnp.uint32), shapes, source=simulate)

    try:
        program = traced(fast_key)
    except NotImplementedError:  # jax.random.poisson takes only Threefry's keys.
        program = traced(standard_key)
    length = even_blocks(count, block_length(16 * program.operations.largest_array))[1]
    draw, log_prior = programs(prior, (length,))
    measure = None
    if distance is not None:
        measure = trace(
            lambda x: jnp.asarray(distance(rebuild(x), wanted), float), flat, source=distance
        )
        if shape := measure.operations.result.shape:
            raise ValueError(f"distance must return a scalar, but returned shape {shape}.")
    return Simulator(draw, log_prior, program, measure, flat, length)


def _programs(prior: Any, batch: tuple[int, ...]) -> tuple[Program, Program]:
    shapes = shapes_of(prior)
    draw, log_prior = as_proposal(prior, shapes, batch)
    return trace(draw, key_shape(), source=type(prior)), trace(log_prior, shapes)


_cached_programs = jax.jit(_programs, static_argnums=1)


def flatten(tree: PyTree) -> tuple[jax.Array, Callable[[jax.Array], PyTree]]:
    """As floats, with the inverse."""
    return ravel_pytree(jax.tree.map(lambda x: x.astype(float), tree))
