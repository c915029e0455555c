"""Draws as ArviZ holds them."""

import collections
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxmc import memory
from jaxmc.extras import optional
from jaxmc.failure import as_names
from jaxmc.model.target import Target
from jaxmc.trees import PyTree, list_names, named_leaves

_ARVIZ_NAMES = {"log_density": "lp", "diverged": "diverging", "num_steps": "n_steps"}
_SAMPLE_DIMS = ("chain", "draw")
_FEWEST_RESAMPLED = 20
_FROM_A_GRID = 20_000


def to_arviz(
    draws: Any,
    target: Target | None,
    dims: Any,
    coords: Any,
    log_likelihood: bool,
) -> Any:
    dims, coords = _as_mapping("dims", dims), _as_mapping("coords", coords)
    arviz, xarray = optional("arviz", "arviz"), optional("xarray", "arviz")
    attrs = {"inference_library": "jaxmc", "jaxmc_problems": "\n".join(draws.problems)}
    if draws.weighting is not None:
        attrs["jaxmc_resampled_from"] = repr(draws)
        draws = draws.resample(jax.random.key(0), _honest_count(draws))
    groups = {"posterior": dict(named_leaves(draws.cloud.values))}
    groups["sample_stats"] = _renamed(draws.stats)
    if log_likelihood and target is not None:
        groups["log_likelihood"] = _pointwise(target, draws)
    _require_known("dims", dims, [name for group in groups.values() for name in group])
    plates = dict(target.sites.dims) if target is not None and target.sites else {}
    datasets = {
        group: _dataset(xarray, arrays, plates, dims, coords).assign_attrs(attrs)
        for group, arrays in groups.items()
        if arrays
    }
    _require_known("coords", coords, [dim for own in datasets.values() for dim in own.dims])
    if arviz.__version__.startswith("0."):  # The last line of releases for Python 3.11.
        return arviz.InferenceData(**datasets)
    return xarray.DataTree.from_dict(datasets)


def _as_mapping(option: str, value: Any) -> Mapping[str, Any]:
    if not isinstance(value, Mapping | None):
        raise TypeError(f"{option} must be a dict by name, got {value!r}.")
    return value or {}


def _honest_count(draws: Any) -> int:
    """ArviZ will take them for independent, so there are no more than the weights are worth."""
    most = draws.cloud.effective_size() if draws.report.is_sample else _FROM_A_GRID
    return int(max(np.fmin(draws.report.worth(draws.cloud), most), _FEWEST_RESAMPLED))


def _renamed(stats: PyTree) -> dict[str, Any]:
    """A part's statistic keeps that part's name, unless no other part has one like it."""
    paths = [(name.rpartition("."), leaf) for name, leaf in named_leaves(stats)]
    counts = collections.Counter(own for (_, _, own), _ in paths)
    return {
        (part + dot) * (counts[own] > 1) + _ARVIZ_NAMES.get(own, own): leaf
        for (part, dot, own), leaf in paths
    }


def _pointwise(target: Target, draws: Any) -> dict[str, Any]:
    def terms(position: PyTree) -> dict[str, Any]:
        if target.sites is not None:
            return target.sites.densities(position).observed
        own = target.terms(position).get("log_likelihood")
        return {"y": own} if own is not None and own.ndim else {}

    shapes = jax.eval_shape(terms, target.space.shapes)
    if not shapes:
        return {}
    cloud = draws.cloud
    if not memory.fits(size := 3 * cloud.size * memory.byte_count(shapes)):
        advice = "Pass log_likelihood=False, or export fewer draws. mc.loo needs no such array."
        raise memory.no_room(f"The log-likelihoods of {cloud.size:,} draws", size, advice)
    return dict(draws.of_parameters().cloud.map(terms))


def _dataset(
    xarray: Any, arrays: dict[str, Any], plates: Any, dims: Any, coords: Mapping[str, Any]
) -> Any:
    variables = {}
    for name, x in arrays.items():
        if name in _SAMPLE_DIMS:
            raise ValueError(f"ArviZ has its own {name!r}. Rename the parameter with map().")
        count = x.ndim - len(_SAMPLE_DIMS)
        own: list[Any] = [dim if dim not in arrays else None for dim in plates.get(name, ())]
        own = (own + [None] * count)[:count]
        if name in dims:
            own = as_names("dims", dims[name])
        if len(own) != count:
            raise ValueError(f"dims gives {name} the axes {own}, but its shape is {x.shape[2:]}.")
        own = [dim or f"{name}_dim_{i}" for i, dim in enumerate(own)]
        variables[name] = ((*_SAMPLE_DIMS, *own), np.asarray(x))
    dataset = xarray.Dataset(variables)
    labels = {dim: np.asarray(coords.get(dim, range(n))) for dim, n in dataset.sizes.items()}
    return dataset.assign_coords(labels)


def _require_known(option: str, given: Mapping[str, Any], known: list[str]) -> None:
    if unknown := [name for name in given if name not in known]:
        raise ValueError(
            f"{option} names {unknown[0]!r}, but there are {list_names(sorted(set(known)), 20)}."
        )
