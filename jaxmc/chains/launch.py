"""From the arguments of `sample` to chains at their starts."""

from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from jax.tree_util import Partial

from jaxmc.chains import rounds
from jaxmc.chains.differentiate import without_slopes
from jaxmc.chains.drivers import begin, enter
from jaxmc.chains.rehearsal import with_rehearsal
from jaxmc.chains.request import Request, require_room
from jaxmc.chains.rounds import Plan, Warmup
from jaxmc.chains.starts import (
    chain_count,
    check_starts,
    evaluate_start,
    find_starts,
    given_starts,
    one_chain,
    user_states,
)
from jaxmc.chains.stepping import new_chains
from jaxmc.chains.tracking import Keep, keep_of
from jaxmc.compilation import light_jit
from jaxmc.devices import place, vmap_on
from jaxmc.kernels.base import Kernel, visible
from jaxmc.kernels.default import default_kernel
from jaxmc.model.batch import points_last
from jaxmc.model.target import Point, Target
from jaxmc.randomness import split_words
from jaxmc.trees import Key, PyTree, is_traced, list_names


class Launch(NamedTuple):
    state: Warmup  # With no derivatives.
    plan: Plan
    keep: Keep | None
    kernel: Kernel  # This and the starts are as given, with any derivatives.
    starts: PyTree
    points: Point | None  # Of the starts, if there is a target.
    is_rescaled: bool = False  # Whether the draws' sds have had their trial as a metric.


def launch(
    key: Key,
    kernel: PyTree,
    init: PyTree,
    num_chains: int | None,
    num_warmup: int | None,
    request: Request,
    keep: PyTree,
    mesh: Mesh | None,
) -> Launch:
    if isinstance(kernel, Target):
        kernel = default_kernel(kernel)
    if not isinstance(kernel, Kernel) or kernel.target is None:
        states = user_states(kernel, init, num_chains, mesh)
        starts = visible(states)[0]
        count, shapes = np.shape(jax.tree.leaves(starts)[0])[0], one_chain(starts)
        keep = keep_of(keep, shapes)
        require_room(request, count, shapes, keep, mesh)
        kernel, chains = enter(key, kernel, states, mesh)
        _require_all_updated(kernel, shapes)
        plan = rounds.make_plan(kernel, count, num_warmup, mesh)
        state = begin(*without_slopes(kernel, chains), plan=plan)
        return Launch(state, plan, keep, kernel, starts, None)

    shapes, count = kernel.target.space.shapes, chain_count(kernel.target, init, num_chains, mesh)
    plan = rounds.make_plan(kernel, count, num_warmup, mesh)
    keep = keep_of(keep, shapes, kernel.target.sites)
    require_room(request, count, shapes, keep, mesh, plan.round_length)
    starts = given_starts(key, kernel.target, init, count)
    if kernel.updates is None:  # It holds users' functions.
        kernel = kernel.freeze(jax.eval_shape(lambda position: kernel.init(position), shapes))
    _require_all_updated(kernel, shapes)
    fixed, positions = without_slopes(kernel, starts)
    arguments = place(key, mesh), place(fixed, mesh), place(positions, mesh, 0)
    state, points = with_rehearsal(_begin_on_target, *arguments, num_chains=count, plan=plan)
    if not is_traced(points):
        check_starts(fixed, points, given=init is not None)
    return Launch(state, plan, keep, kernel, starts, points)


def _require_all_updated(kernel: Kernel, position: PyTree) -> None:
    if names := list_names(kernel.never_updated(position)):
        raise ValueError(
            f"The kernel never updates {names}, whose draws would be the starts. Add a kernel "
            "with on= for each, in an mc.cycle."
        )


@light_jit("num_chains", "plan")
def _begin_on_target(
    key: Key, kernel: Kernel, positions: PyTree, *, num_chains: int, plan: Plan
) -> tuple[Warmup, Point]:
    assert kernel.target is not None
    start_key, key = split_words(key, 2)
    evaluate = Partial(evaluate_start, kernel)
    if positions is None:
        points = find_starts(start_key, kernel.target, evaluate, num_chains, mesh=plan.mesh)
    else:
        free = jax.vmap(kernel.target.space.unconstrain)(positions)
        points = vmap_on(evaluate, free, plan.mesh)
    states = vmap_on(Partial(type(kernel).init_at, kernel), points, plan.mesh)
    return rounds.begin(kernel, new_chains(key, points_last(states)), plan), points
