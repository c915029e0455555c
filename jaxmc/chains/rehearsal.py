"""Compile a run's programs side by side. Each needs only the shapes that the one before gives."""

from concurrent.futures import wait
from typing import Any

import jax
import numpy as np

from jaxmc.chains import rounds
from jaxmc.chains.rounds import Plan, Warmup
from jaxmc.chains.runner import Runner
from jaxmc.compilation import compile_aside, is_staged, loop_options, lower_light
from jaxmc.model.rounding import prepare_check
from jaxmc.parallel import core_count
from jaxmc.trees import PyTree, is_typed_key

_CACHED_WITHIN = 0.02  # Seconds.
_MOST_NUMBERS = 2**22


def with_rehearsal(begin: Any, *arguments: PyTree, plan: Plan, **static: Any) -> Any:
    """Call `begin`, a `light_jit` whose first result is a `Warmup`."""
    if plan.mesh is not None or core_count() == 1 or is_staged(arguments):
        return begin(*arguments, plan=plan, **static)
    lowered = lower_light(begin, *arguments, plan=plan, **static)
    program = compile_aside(lowered)
    if wait([program], _CACHED_WITHIN).not_done:
        _rehearse(lowered.out_info[0], plan)
    return program.result()(*arguments)


def _rehearse(shapes: Warmup, plan: Plan) -> None:
    leaves = jax.tree.leaves(shapes)
    if any(map(is_typed_key, leaves)) or sum(x.size for x in leaves) > _MOST_NUMBERS:
        return
    state = _zeros(shapes)
    runner = Runner(state.kernel, state.chains, plan.round_length)
    lowered = runner.trace(state.kernel, runner.split(state.chains)[0]).lower()
    programs: list[Any] = [compile_aside(lowered, loop_options())]
    if plan.rounds:
        record = runner.join([runner.of_round(_zeros(lowered.out_info[1]))] * len(runner.blocks))
        programs.append(compile_aside(lower_light(rounds.close_round, state, record, plan=plan)))
    prepare_check(state.kernel.target, rounds.some_positions(state.chains))
    wait(programs)


def _zeros(shapes: PyTree) -> PyTree:
    return jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
