"""A NumPyro model with its arguments, run at a position or forward."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpyro
from numpyro import handlers
from numpyro.distributions import MaskedDistribution, Unit, biject_to

from jaxmc.failure import as_shape
from jaxmc.model.sites import Densities
from jaxmc.randomness import as_key
from jaxmc.trees import Key, PyTree

Site: TypeAlias = dict[str, Any]
Trace: TypeAlias = dict[str, Site]

_SEEDLESS = ["sample", "plate", "control_flow"]


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    function: Callable[[], Any]
    moving: frozenset[str] = frozenset()  # Sites whose support depends on the position.

    def run(self, value_of: Callable[[Site], Any]) -> Trace:
        """Each sample site takes the value that `value_of` gives, unless that is None."""

        def substitute(site: Site) -> Any:
            return value_of(site) if site["type"] == "sample" else None

        # The key serves only to lay out neural networks, so a plate that subsamples raises.
        given = handlers.substitute(self.function, substitute_fn=substitute)
        return handlers.trace(handlers.seed(given, 0, hide_types=_SEEDLESS)).get_trace()

    def at(self, position: PyTree) -> Trace:
        return self.run(lambda site: self._value(site, position))

    def is_rebased(self, site: Site) -> bool:
        """If so the parameter is its unconstrained value, as no fixed support can hold it."""
        return is_latent(site) and site["name"] in self.moving and not is_discrete(site)

    def densities(self, position: PyTree) -> Densities:
        trace, zero = self.at(position), jnp.zeros(())
        observed = observed_sites(trace)
        terms = {site["name"]: self._log_prob(site) for site in sample_sites(trace)}
        log_prior = sum((x.sum() for name, x in terms.items() if name not in observed), zero)
        likelihood = {name: terms[name] for name in observed}
        return Densities(log_prior, self._log_jacobian(trace, position), likelihood)

    def deterministic(self, position: PyTree) -> dict[str, jax.Array]:
        return {
            name: jnp.asarray(site["value"])
            for name, site in self.at(position).items()
            if site["type"] == "deterministic" or self.is_rebased(site)
        }

    def simulate(self, key: Key, position: PyTree) -> dict[str, jax.Array]:
        def value_of(site: Site) -> Any:
            return _draw(as_key(key), site) if is_data(site) else self._value(site, position)

        return {name: site["value"] for name, site in self.run(value_of).items() if is_data(site)}

    def sample(self, key: Key, shape: Any = ()) -> PyTree:
        """From the prior. With `log_prob` this makes the model a proposal."""

        def one(key: Key) -> PyTree:
            trace = self.run(lambda site: _draw_latent(key, site) if is_latent(site) else None)
            return dict(self._parameter(site) for site in trace.values() if is_latent(site))

        shape, many = as_shape(shape), one
        for _ in shape:
            many = jax.vmap(many)
        return many(jax.random.split(as_key(key), shape))

    def log_prob(self, x: PyTree) -> jax.Array:
        """Of one position, as `sample` draws it: with no factors and no scales."""
        trace = self.at(x)
        with numpyro.validation_enabled():  # It may be asked about values outside its support.
            terms = [s["fn"].log_prob(s["value"]).sum() for s in trace.values() if is_latent(s)]
        return sum(terms, self._log_jacobian(trace, x))

    def __repr__(self) -> str:
        return "the prior of a NumPyro model"

    def _value(self, site: Site, position: PyTree) -> Any:
        if not self.is_rebased(site):
            return position[site["name"]] if is_latent(site) else None
        free, step = position[base_name(site)], _step_of_scan(site)
        return biject_to(site["fn"].support)(free if step is None else free[step])

    def _parameter(self, site: Site) -> tuple[str, jax.Array]:
        if self.is_rebased(site):
            return base_name(site), biject_to(site["fn"].support).inv(site["value"])
        return site["name"], site["value"]

    def _log_prob(self, site: Site) -> jax.Array:
        # Only validation makes a density vanish past a bound that moves. And a parameter needs
        # none, whose test of a simplex's sum would fail on rounding.
        checking: Any = nullcontext()
        if site["name"] in self.moving or (is_latent(site) and is_discrete(site)):
            checking = numpyro.validation_enabled()
        elif is_latent(site) and base_constraint(site).event_dim:
            checking = numpyro.validation_enabled(False)
        with checking:
            log_prob = jnp.asarray(site["fn"].log_prob(jnp.asarray(site["value"])))
        return log_prob if site["scale"] is None else site["scale"] * log_prob

    def _log_jacobian(self, trace: Trace, position: PyTree) -> jax.Array:
        total = jnp.zeros(())
        for site in filter(self.is_rebased, trace.values()):
            free = position[base_name(site)]
            total += biject_to(site["fn"].support).log_abs_det_jacobian(free, site["value"]).sum()
        return total


def sample_sites(trace: Trace) -> Iterator[Site]:
    return (site for site in trace.values() if site["type"] == "sample")


def is_latent(site: Site) -> bool:
    return site["type"] == "sample" and not site["is_observed"]


def is_data(site: Site) -> bool:
    """Observed, and not a factor."""
    is_observed = site["type"] == "sample" and site["is_observed"]
    return is_observed and not any(isinstance(own, Unit) for own in _layers(site["fn"]))


def is_discrete(site: Site) -> bool:
    return bool(site["fn"].support.is_discrete)


def observed_sites(trace: Trace) -> list[str]:
    """Those of the likelihood. Factors count as prior, unless nothing else is observed."""
    data = [name for name, site in trace.items() if is_data(site)]
    return data or [site["name"] for site in sample_sites(trace) if site["is_observed"]]


def base_name(site: Site) -> str:
    return f"{site['name']}_base"


def base_constraint(site: Site) -> Any:
    support = site["fn"].support
    return getattr(support, "base_constraint", support)


def _step_of_scan(site: Site) -> Any:
    return site["infer"].get("_scan_current_index")


def _layers(distribution: Any) -> Iterator[Any]:
    yield distribution
    if hasattr(distribution, "base_dist"):
        yield from _layers(distribution.base_dist)


def _draw_latent(key: Key, site: Site) -> jax.Array:
    improper = MaskedDistribution | numpyro.distributions.ImproperUniform
    if any(isinstance(own, improper) for own in _layers(site["fn"])):
        raise ValueError(
            f"The prior of {site['name']} is improper or masked, so it cannot be drawn from. "
            "Give a distribution for each parameter instead."
        )
    return _draw(key, site)


def _draw(key: Key, site: Site) -> jax.Array:
    """NumPyro's `seed` gives no key to an observed site, so each folds in its own name."""
    key, distribution = jax.random.fold_in(key, zlib.crc32(site["name"].encode())), site["fn"]
    if (step := _step_of_scan(site)) is not None:
        key = jax.random.fold_in(key, step)
    if not site["is_observed"]:
        return distribution.sample(key, site["kwargs"]["sample_shape"])
    shape = jnp.broadcast_shapes(jnp.shape(site["value"]), distribution.shape())
    drawn = distribution.expand(shape[: len(shape) - distribution.event_dim]).sample(key)
    # A scan may carry the observations on, in their own type.
    is_carried = step is not None and (is_discrete(site) or site["value"].dtype.kind == "f")
    return drawn.astype(site["value"].dtype) if is_carried else drawn
