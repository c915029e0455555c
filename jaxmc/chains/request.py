"""How long a run is to be, and whether there is room for it."""

import math
import numbers
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh

from jaxmc import memory
from jaxmc.chains.tracking import Keep
from jaxmc.compilation import is_staged, on_cpu
from jaxmc.devices import device_count, of_all_hosts
from jaxmc.diagnostics.batches import batch_count
from jaxmc.diagnostics.mixing import FEWEST_DRAWS
from jaxmc.failure import whole_number
from jaxmc.trees import PyTree

DEFAULT_ESS = 10_000
FIRST_DRAWS = 32
MOST_STEPS = 2**30 - 1  # Per chain.

_STEPS_PER_EFFECTIVE_DRAW = 1000
_SMALLEST_BUDGET = 2000
_STATISTICS_BYTES = 13
# What a chain needs for itself, in copies of its position.
_WORKING_COPIES = 20
_COPIES_PER_STEP_OF_ROUND = 5
_COPIES_PER_BATCH = 8


class Request(NamedTuple):
    num_draws: int  # Zero, to go on until converged.
    ess: int
    max_steps: int  # Zero for the default.
    thin: int  # Zero lets a run to an ESS choose.

    def budget(self, num_chains: int) -> int:
        """The most steps per chain."""
        usual = math.ceil(_STEPS_PER_EFFECTIVE_DRAW * self.ess / num_chains)
        return min(self.max_steps or max(_SMALLEST_BUDGET, usual, self.thin), MOST_STEPS)

    def is_tracked(self, keep: Keep | None) -> bool:
        return self.thin > 1 or keep is not None


def request_of(num_draws: Any, ess: Any, max_steps: Any, thin: Any) -> Request:
    thin = 0 if thin is None else whole_number("thin", thin)
    if num_draws is not None:
        if ess is not None or max_steps is not None:
            raise ValueError("num_draws fixes the length, so ess and max_steps cannot be given.")
        return Request(whole_number("num_draws", num_draws), 0, 0, thin)
    if max_steps is not None:
        max_steps = whole_number("max_steps", max_steps, minimum=max(FEWEST_DRAWS, thin))
    ess = DEFAULT_ESS if ess is None else ess
    if isinstance(ess, bool) or not isinstance(ess, numbers.Real):
        raise TypeError(f"ess must be a number, got {ess!r}.")
    if not 0 < float(ess) < math.inf:
        raise ValueError(f"ess must be positive and finite, got {ess}.")
    return Request(0, math.ceil(float(ess)), max_steps or 0, thin)


def require_room(
    request: Request,
    num_chains: int,
    position: PyTree,
    keep: Keep | None,
    mesh: Mesh | None,
    round_length: int = 0,
) -> None:
    """Of a run to an ESS, only the least that it could take is known."""
    thin, kept = max(request.thin, 1), position if keep is None else keep.shapes
    fewest = min(max(FIRST_DRAWS, request.ess // num_chains), request.budget(num_chains))
    rows = (request.num_draws or -(-fewest // thin)) if jax.tree.leaves(kept) else 0
    size = float(num_chains * rows * (memory.byte_count(kept) + _STATISTICS_BYTES))
    if on_cpu():
        copies = _WORKING_COPIES + _COPIES_PER_STEP_OF_ROUND * round_length
        if request.is_tracked(keep):
            entries = max(1, sum(x.size for x in jax.tree.leaves((position, kept))))
            copies = max(copies, _COPIES_PER_BATCH * batch_count(entries, num_chains))
        share = 1 if mesh is None else len(mesh.local_devices) / device_count(mesh)
        size += share * num_chains * copies * memory.byte_count(position)
    if not fits_on_all(size, None if is_staged(()) else mesh):
        raise memory.no_room(
            f"{num_chains:,} chains x {rows:,} draws",
            size,
            "Store less with thin= (one step in so many) or keep= (some parameters, a function of "
            "them, or () for none): mean, sd, mcse, ess and rhat still cover every step. Or lower "
            "num_draws or num_chains; mc.sample has all of these options.",
        )
    if max(request.num_draws, 1) * thin > MOST_STEPS:
        raise ValueError(f"A chain can take at most {MOST_STEPS:,} steps: use more chains.")


def fits_on_all(size: float, mesh: Mesh | None) -> bool:
    return bool(of_all_hosts(memory.fits(size), mesh).all())
