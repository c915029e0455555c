"""Which draws and which of their entries a plot shows."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from jaxmc.approximate.gaussian import Gaussian
from jaxmc.diagnostics.columns import in_host_memory
from jaxmc.diagnostics.public import checked_arrays
from jaxmc.draws.draws import Draws
from jaxmc.draws.entries import entry_names, picker
from jaxmc.draws.joint import weights_of
from jaxmc.failure import as_names
from jaxmc.trees import list_names

Names: TypeAlias = str | Sequence[str] | None

_FROM_A_FIT = 50_000


class Shown(NamedTuple):
    names: list[str]
    note: str  # Says so if some entries are left out.


def as_draws(draws: Any) -> Draws:
    if isinstance(draws, Gaussian):
        draws = draws.draws(jax.random.key(0), _FROM_A_FIT)
    draws = draws if isinstance(draws, Draws) else Draws(checked_arrays(draws))
    draws.require_one_run("A plot")
    return draws


def as_labelled(results: Any) -> dict[str, Draws]:
    if not isinstance(results, Mapping) or not results:
        raise TypeError(f'Give a label to each result, as in {{"MCMC": draws}}; got {results!r}.')
    return {str(label): as_draws(draws) for label, draws in results.items()}


def choose(results: list[Draws], names: Names, by_default: int, most: int) -> Shown:
    """By default the first entries of each parameter that all the results have."""
    groups, *others = (entry_names(draws.cloud.values) for draws in results)
    if names is None:
        shared = [own for name, own in groups.items() if all(o.get(name) == own for o in others)]
        in_turn = filter(None, itertools.chain(*itertools.zip_longest(*shared)))
        first, every = set(itertools.islice(in_turn, by_default)), list(itertools.chain(*shared))
        if not every:
            raise ValueError("There is no parameter to plot that every result has.")
        note = f"{len(first)} of {len(every):,} entries; choose others with names="
        return Shown([name for name in every if name in first], note * (len(first) < len(every)))
    listed = as_names("names", names)
    chosen = [entry for name in listed for entry in _entries_of(name, groups)]
    if not 0 < len(chosen) <= most:
        raise ValueError(f"This plot takes 1 to {most:,} entries, and names gives {len(chosen):,}.")
    return Shown(chosen, "")


def some_draws(draws: Draws, count: int) -> tuple[np.ndarray, ...]:
    """The indices of `count` draws, picked at random by their weights."""
    below = weights_of(draws.weighting, draws.cloud.size).cumsum()
    shares = np.sort(np.random.default_rng(0).random(count))
    chosen = below.searchsorted(shares * below[-1], "right")
    return np.unravel_index(chosen, (draws.num_chains, draws.num_draws))


def values_of(draws: Draws, name: str, which: Any = ...) -> np.ndarray:
    """Of one entry, with `(chain, draw)` axes; or at the indices `which`."""
    on_host = jax.tree.map(_viewed, draws.cloud.values)
    return np.ascontiguousarray(picker(on_host, name)(on_host)[which])


def _viewed(leaf: Any) -> Any:
    """NumPy indexes a CPU's arrays in place; an accelerator's are fetched an entry at a time."""
    return np.asarray(leaf) if in_host_memory(leaf) else leaf


def _entries_of(name: str, groups: dict[str, list[str]]) -> list[str]:
    if inside := [own for key, own in groups.items() if f"{key}.".startswith(f"{name}.")]:
        return list(itertools.chain(*inside))
    if not any(name in own for own in groups.values()):
        raise ValueError(f"Nothing is called {name!r}; there are {list_names(list(groups), 20)}.")
    return [name]
