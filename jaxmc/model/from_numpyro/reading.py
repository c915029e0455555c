"""Find a NumPyro model's parameters, and freeze its functions."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import constraints

from jaxmc.model.data import as_numbers, is_list_of_numbers
from jaxmc.model.declare import real
from jaxmc.model.from_numpyro.model import (
    Model,
    Site,
    Trace,
    base_constraint,
    base_name,
    is_data,
    is_discrete,
    is_latent,
    sample_sites,
)
from jaxmc.model.from_numpyro.supports import free_shape, support_of
from jaxmc.model.program import Program, trace
from jaxmc.model.sites import Sites
from jaxmc.model.space import Space, space_of
from jaxmc.trees import PyTree, entry_name, is_traced


def read(
    function: Any, args: PyTree, kwargs: PyTree
) -> tuple[PyTree, Callable[[Space], Sites], Model]:
    """Its parameters, the function that traces it for their space, and the model itself."""
    if not callable(function):
        raise TypeError(f"model must be a NumPyro model, which is a function; got {function!r}.")
    with _without_warnings_of_data():
        model, first = _runnable(function, args, kwargs)
        shapes = {name: _shape_of(site["value"]) for name, site in first.items() if is_latent(site)}
        if not shapes:
            raise ValueError("The model has no sample site without obs=, so nothing can vary.")
        model = Model(model.function, _moving_sites(model, shapes))
        params = dict(_parameters(model, first, shapes))
        _require_possible_data(model, space_of(params))
    dims = tuple((name, _axis_names(site)) for name, site in first.items() if _is_named(site))

    @_without_warnings_of_data()
    def freeze(space: Space) -> Sites:
        densities, deterministic = (
            trace(own, space.shapes, source=function, prune=True)
            for own in (model.densities, model.deterministic)
        )
        return Sites(densities, deterministic, dims)

    return params, freeze, model


@contextmanager
def _without_warnings_of_data() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Out-of-support values")  # An error says where.
        yield


def _runnable(function: Any, args: PyTree, kwargs: PyTree) -> tuple[Model, Trace]:
    """The model, and a trace of it that holds shapes but no values."""
    errors: list[Exception] = []
    traces: list[Trace] = []
    for own_args, own_kwargs in _forms((args, kwargs)):
        model = Model(partial(function, *own_args, **own_kwargs))
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings(
                    "error", ".* requires ndarray or scalar", DeprecationWarning
                )
                jax.eval_shape(lambda model=model: traces.append(model.run(_feasible)))
        except Exception as error:
            errors.append(error)
        else:
            return model, traces[0]
    # With arrays in place of lists, the error is the model's own.
    raise errors[min(1, len(errors) - 1)]


def _forms(arguments: PyTree) -> Iterator[PyTree]:
    """Copies of the arguments: as given, then with arrays for the lists and pandas objects that
    NumPyro cannot take, where a data frame is a dict of columns, or else a matrix."""

    def is_table(x: Any) -> bool:
        return hasattr(x, "to_numpy") or (is_list_of_numbers(x) and bool(x))

    def copied(x: Any) -> Any:
        return x.copy() if isinstance(x, np.ndarray) or is_table(x) else x

    def as_array(x: Any, by_columns: bool) -> Any:
        if by_columns and hasattr(x, "columns"):
            return {column: np.array(x[column]) for column in x.columns}
        return np.array(as_numbers("An argument", x, allow_nan=True)) if is_table(x) else copied(x)

    leaves = jax.tree.leaves(arguments, is_table)
    yield jax.tree.map(copied, arguments, is_leaf=is_table)
    if any(map(is_table, leaves)):
        yield jax.tree.map(partial(as_array, by_columns=True), arguments, is_leaf=is_table)
    if any(hasattr(x, "columns") and all(t.kind in "fiub" for t in x.dtypes) for x in leaves):
        yield jax.tree.map(partial(as_array, by_columns=False), arguments, is_leaf=is_table)


def _feasible(site: Site) -> jax.Array | None:
    if isinstance(site["value"], list) or hasattr(site["value"], "to_numpy"):
        raise TypeError(f"Site {site['name']!r} needs an array as obs=.")
    if not is_latent(site):
        return None
    zeros = jnp.zeros(site["fn"].shape(site["kwargs"]["sample_shape"]))
    return site["fn"].support.feasible_like(zeros).astype(int if is_discrete(site) else float)


def _shape_of(x: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


def _constraints(model: Model, position: PyTree) -> dict[str, Any]:
    return {site["name"]: base_constraint(site) for site in sample_sites(model.at(position))}


def _moving_sites(model: Model, shapes: PyTree) -> frozenset[str]:
    """Under `vmap`, exactly what depends on the position has the batch axis."""
    found: list[dict[str, Any]] = []

    @jax.custom_batching.custom_vmap
    def note(*trees: PyTree) -> PyTree:
        return trees

    @note.def_vmap
    def _(size: int, batched: Any, *trees: PyTree) -> Any:
        found.append(batched[1])
        return trees, tuple(batched)

    def bounds(position: PyTree) -> PyTree:
        own = _constraints(model, position)
        return note(position, {name: jax.tree.leaves(x) for name, x in own.items()})

    batch = jax.tree.map(lambda x: jax.ShapeDtypeStruct((1, *x.shape), x.dtype), shapes)
    jax.eval_shape(jax.vmap(bounds), batch)
    return frozenset(name for name, flags in found[0].items() if any(flags))


def _parameters(model: Model, first: Trace, shapes: PyTree) -> Iterator[tuple[str, Any]]:
    known = {name: base_constraint(first[name]) for name in shapes}
    if late := [name for name in shapes if name not in model.moving and is_traced(known[name])]:
        # Bounds that the model computes, even from constants, have values only once it has run.
        def computed(position: PyTree) -> list[Any]:
            every = _constraints(Model(model.function), position)
            return [every[name] for name in late]

        known |= zip(late, _evaluate(computed, shapes), strict=True)
    for name, like in shapes.items():
        if not model.is_rebased(first[name]):
            yield name, support_of(name, known[name], like.shape)
        elif (base := base_name(first[name])) in first:
            raise ValueError(
                f"The bounds of {name!r} move, so it needs the name {base!r}: rename that."
            )
        else:
            blank = jax.tree.map(lambda x: np.zeros(np.shape(x)), known[name])
            yield base, real(free_shape(blank, like.shape))


def _require_possible_data(model: Model, space: Space) -> None:
    def outside(position: PyTree, is_counted: Callable[[str], Any]) -> dict[str, Any]:
        sites = [site for site in model.at(position).values() if is_data(site)]
        return {
            site["name"]: ~_is_inside(site, site["name"] in model.moving) & is_counted(site["name"])
            for site in sites
        }

    def counted(_: PyTree) -> dict[str, Any]:
        """A mask, or validation that the user turned off, can excuse a value."""
        position = space.constrain(jnp.zeros(space.size))[0]
        terms = model.densities(position).observed
        return outside(position, lambda name: ~jnp.isfinite(terms[name]))

    for check in (partial(outside, is_counted=lambda _: True), counted):
        masks = _evaluate(check, space.shapes)
        if is_traced(masks) or not any(mask.any() for mask in masks.values()):
            return
    name, mask = next(item for item in masks.items() if item[1].any())
    raise ValueError(
        f"The observation {entry_name(name, mask.shape, int(mask.argmax()))} is NaN or outside its "
        f"distribution's support ({mask.sum():,} of {mask.size:,} values). Drop, mask or mend it."
    )


def _is_inside(site: Site, is_moving: bool) -> jax.Array:
    support = site["fn"].support
    if is_moving or isinstance(support, type(constraints.dependent)):
        support = constraints.independent(constraints.real, site["fn"].event_dim)
    return jnp.asarray(support(jnp.asarray(site["value"])))


def _evaluate(function: Callable[[PyTree], PyTree], shapes: PyTree) -> PyTree:
    """At a position of zeros, computing no more of the model than it needs."""
    program = trace(function, shapes, prune=True)
    result = jax.jit(Program.__call__)(program, jax.tree.map(_zeros, shapes))
    return result if is_traced(result) else jax.tree.map(np.asarray, result)


def _zeros(like: Any) -> np.ndarray:
    return np.zeros(like.shape, like.dtype)


def _is_named(site: Site) -> bool:
    return site["type"] in ("sample", "deterministic") and hasattr(site["value"], "shape")


def _axis_names(site: Site) -> tuple[str | None, ...]:
    """A plate names an axis of its own length, counted from the last that is not the event's."""
    shape = site["value"].shape
    names: list[str | None] = [None] * len(shape)
    batch_axes = len(shape) - (site["fn"].event_dim if site["type"] == "sample" else 0)
    for plate in site["cond_indep_stack"]:
        if (axis := batch_axes + plate.dim) >= 0 and shape[axis] == plate.size:
            names[axis] = plate.name
    return tuple(names)
