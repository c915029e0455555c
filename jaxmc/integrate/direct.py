"""Plain Monte Carlo."""

from typing import Any

import jax
import numpy as np

from jaxmc.conjugate import Update
from jaxmc.dist.arguments import known
from jaxmc.dist.base import Distribution
from jaxmc.dist.counts import Counts
from jaxmc.dist.proposal import can_sample
from jaxmc.dist.variates import NO_COUNT
from jaxmc.draws.draws import Draws
from jaxmc.draws.independent import Independent
from jaxmc.failure import warn_of, whole_number
from jaxmc.precision import start_again_if_advised, widening
from jaxmc.randomness import as_key, split_keys
from jaxmc.trees import Key, PyTree, is_traced, named_leaves, namespace


@widening
def direct(key: Key, distribution: PyTree, num_draws: int) -> Draws:
    """Independent draws, as one chain, with exact effective sample sizes.

    `distribution` is any object with `sample(key, shape)`, or a pytree of independent ones.

    >>> import jax, jaxmc as mc
    >>> draws = mc.direct(jax.random.key(0), {"rate": mc.dist.Gamma(6, 2)}, 100_000)
    >>> round(float(draws.mean()["rate"]), 1)
    3.0
    """
    key, shape = as_key(key), (1, whole_number("num_draws", num_draws))
    if isinstance(distribution, Update):
        raise TypeError("distribution is a conjugate update: pass its .posterior or .predictive.")
    parts, structure = jax.tree.flatten(distribution, can_sample)
    if not parts or not all(map(can_sample, parts)):
        raise TypeError(
            "distribution needs a sample(key, shape) method, or must be a pytree of such objects; "
            f"got a {type(distribution).__name__}."
        )
    keys = [key] if len(parts) == 1 else split_keys(key, len(parts))
    samples = [part.sample(key, shape) for part, key in zip(parts, keys, strict=True)]
    values = jax.tree.unflatten(structure, samples)
    for name, leaf in named_leaves(values):
        if np.shape(leaf)[:2] != shape:
            raise ValueError(f"sample(key, {shape}) gave {name} the shape {np.shape(leaf)}.")
    reports = [_report(*pair) for pair in zip(parts, samples, strict=True)]
    report = jax.tree.map(lambda *rows: namespace(*rows).concatenate(rows), *reports)
    draws = Draws(values, report=report)
    if not is_traced(draws):
        start_again_if_advised(draws.problems)
        warn_of(draws.problems)
    return draws


def _report(part: Any, sample: PyTree) -> Independent:
    if isinstance(part, Distribution):
        sds = [known(sd).ravel() for sd in jax.tree.leaves(part.finest_sd())]
    else:
        sds = [np.zeros(leaf.shape[2:]).ravel() for leaf in jax.tree.leaves(sample)]
    sd = namespace(*sds).concatenate(sds)
    if isinstance(part, Counts):
        return Independent(sd, (known(sample) == NO_COUNT).any((0, 1)).ravel())
    return Independent(sd, np.zeros(len(sd), bool))
