"""Draws of a model's deterministic sites, which stand beside those of its parameters."""

from collections.abc import Callable
from typing import Any

from jaxmc import memory
from jaxmc.derivatives import detached
from jaxmc.draws.cloud import Cloud
from jaxmc.draws.report import Report
from jaxmc.draws.running import Overall
from jaxmc.failure import warn_of
from jaxmc.model.sites import Sites
from jaxmc.model.target import Target
from jaxmc.trees import PyTree, list_names, pytree, static

_COPIES = 3  # That mapping in blocks holds at its peak.


@pytree
class Sampled:
    """The origin of draws that hold deterministic sites too: which of their values were sampled."""

    names: tuple[str, ...] = static()

    def of(self, values: PyTree) -> PyTree:
        return {name: values[name] for name in self.names}


def completed(draws: Any, target: Target) -> Any:
    """`Draws` of the target's parameters, with its deterministic sites."""
    cloud = draws._cloud
    if target.sites is None or set(cloud.values) != set(target.params):
        return draws
    if (derive := _deriving(target.sites, draws.cloud.size)) is None:
        return draws
    derived = cloud._replace(values=cloud.map(derive))
    whole = draws.replace(
        values=cloud.values | derived.values,
        report=draws.report.mapped(cloud, lambda position: position | derive(position)),
        origin=Sampled(tuple(cloud.values)),
        overall=_with_derived(draws.overall, draws.report, derived),
    )
    if "problems" in vars(draws):
        vars(whole)["problems"] = draws.problems
    return whole


def _deriving(sites: Sites, count: int) -> Callable[[PyTree], PyTree] | None:
    """The function that gives the sites, or as many as fit in memory `count` times."""
    shapes = sites.derived_shapes
    names, left_out = sorted(shapes, key=lambda name: shapes[name].size), []
    while not memory.fits(_COPIES * count * memory.byte_count([shapes[name] for name in names])):
        left_out.append(names.pop())
    if left_out:
        warn_of(
            [
                f"{count:,} draws of the deterministic {list_names(left_out)} would not fit in "
                "memory, and are left out. For fewer, use "
                "draws.resample(key, n).map(target.deterministic)."
            ]
        )
    chosen = Sampled(tuple(names))
    return (lambda position: chosen.of(sites.deterministic(position))) if names else None


def _with_derived(overall: Any, report: Report, derived: Cloud) -> Overall | None:
    """No running sums were kept of them, so their summaries are of the kept draws."""
    if overall is None:
        return None
    cloud = Cloud(detached(derived.values), None, derived.batch)
    sizes = (report.ess(cloud, method) for method in ("mean", "sd"))
    more = cloud.mean(), cloud.sd(), report.mcse(cloud), *sizes, report.rhat(cloud, "split")
    return Overall(*(old | new for old, new in zip(overall, more, strict=True)))
