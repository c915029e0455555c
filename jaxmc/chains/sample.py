"""From a target to checked draws."""

import math
import numbers
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxmc.chains import rounds
from jaxmc.chains.collect import Collector, default_budget
from jaxmc.chains.differentiate import posterior_scores, without_slopes
from jaxmc.chains.drivers import begin, draw_staged, enter, new_report
from jaxmc.chains.progress import Progress
from jaxmc.chains.rounds import Plan, Warmup
from jaxmc.chains.runner import Runner
from jaxmc.chains.starts import check_starts, evaluate_start, find_starts, given_starts, user_states
from jaxmc.chains.stepping import new_chains
from jaxmc.compilation import is_staged, light_jit
from jaxmc.derivatives import detached
from jaxmc.diagnostics.mixing import FEWEST_DRAWS
from jaxmc.diagnostics.scores import Scores
from jaxmc.draws.draws import Draws
from jaxmc.failure import warn_of, whole_number
from jaxmc.kernels.base import Kernel, visible
from jaxmc.kernels.default import default_kernel
from jaxmc.model.target import Point, Target
from jaxmc.randomness import as_key, split_words
from jaxmc.trees import Key, PyTree, is_traced, list_names

DEFAULT_ESS = 10_000


def sample(
    key: Key,
    target_or_kernel: Any,
    *,
    num_chains: int | None = None,
    num_warmup: int | None = None,
    num_draws: int | None = None,
    ess: float | None = None,
    init: PyTree = None,
    max_steps: int | None = None,
    progress: bool | None = None,
) -> Draws:
    """Start chains, warm them up, and draw until they have converged.

    Args:
        key: From `jax.random.key` or `jax.random.PRNGKey`.
        target_or_kernel: A `Target`, which is sampled by `hmc` and, where it is discrete, by
            `gibbs`; or any kernel.
        num_chains: By default 64 to 256 on a CPU, and up to 4,096 on an accelerator.
        num_warmup: Steps of warm-up. By default it ends once tuned and stationary.
        num_draws: Draws per chain. With it the call works under `jit` and `vmap`.
        ess: Otherwise, the effective draws wanted of every parameter and of its squared
            deviation; 10,000 by default.
        init: One position, one per chain, or a fit from `vi` or `laplace` to draw them from. By
            default uniform(-2, 2), unconstrained.
        max_steps: The budget per chain after warm-up, when drawing until converged. By default
            1,000 steps for each effective draw, shared among the chains, and at least 2,000.
        progress: Whether to show a bar. By default long runs do, on a terminal or in a notebook.

    Returns:
        Draws. If a check failed there is an `InferenceWarning`, and `problems` says why.

    >>> import jax, jaxmc as mc
    >>> target = mc.Target(lambda p: -p["x"], {"x": mc.positive()})
    >>> draws = mc.sample(jax.random.key(0), target)
    >>> round(float(draws.mean()["x"]), 1)
    1.0
    """
    key = as_key(key)
    if num_chains is not None:
        num_chains = whole_number("num_chains", num_chains)
    if num_draws is not None:
        num_draws = whole_number("num_draws", num_draws)
    if max_steps is not None:
        max_steps = whole_number("max_steps", max_steps, minimum=FEWEST_DRAWS)
    wanted = _wanted_ess(ess, num_draws, max_steps)
    if num_draws is None and is_staged(detached((key, target_or_kernel, init))):
        raise ValueError("Under jit or vmap the length of a run must be fixed: pass num_draws=.")
    state, plan, given = _start(key, target_or_kernel, init, num_chains, num_warmup)
    if num_draws is not None and is_staged(state):
        draws = _sample_staged(state, plan, num_draws)
    else:
        draws = _sample_on_host(state, plan, num_draws, wanted, max_steps, progress)
        warn_of(draws.problems)
    target = given[0].target
    if target is not None and is_traced((given, draws)):
        values, scores = posterior_scores(target, draws.cloud.values, given)
        draws = Draws(values, detached(draws.stats), draws.report, scores=Scores(scores))
    return draws.drawn_from(target)


def _sample_staged(state: Warmup, plan: Plan, num_draws: int) -> Draws:
    state = rounds.finish_staged(state, plan)
    warm = rounds.steps_taken(state.rounds, plan)
    report = new_report(state.kernel, num_warmup=warm, stationary=state.drift.stationary)
    before = np.zeros(state.chains.keys.shape[-1])
    return draw_staged(state.kernel, state.chains, report, before, num_draws)[1]


def _sample_on_host(
    state: Warmup,
    plan: Plan,
    num_draws: int | None,
    wanted: int,
    max_steps: int | None,
    progress: bool | None,
) -> Draws:
    runner = Runner(state.kernel, state.chains, plan.round_length)
    state = rounds.finish_on_host(state, plan, runner, progress)
    report = new_report(
        state.kernel,
        num_warmup=rounds.steps_taken(int(state.rounds), plan),
        stationary=bool(state.drift.stationary),
        wanted_ess=wanted,
        max_steps=max_steps or default_budget(wanted, runner.num_chains),
    )
    collector = Collector(runner, state.kernel, state.chains, report)
    with Progress("Sampling", None, progress) as bar:
        if num_draws is None:
            checkup = collector.draw_until_converged(bar)
        else:
            collector.draw_up_to(num_draws, bar)
            checkup = collector.checkup()
    draws = collector.result()
    vars(draws)["problems"] = checkup.problems()  # Fills the cache with checks already made.
    return draws


def _wanted_ess(ess: Any, num_draws: int | None, max_steps: int | None) -> int:
    if num_draws is not None:
        if ess is not None or max_steps is not None:
            raise ValueError("num_draws fixes the length, so ess and max_steps cannot be given.")
        return 0
    if ess is None:
        return DEFAULT_ESS
    if isinstance(ess, bool) or not isinstance(ess, numbers.Real):
        raise TypeError(f"ess must be a number, got {ess!r}.")
    if not 0 < float(ess) < math.inf:
        raise ValueError(f"ess must be positive and finite, got {ess}.")
    return math.ceil(float(ess))


def _start(
    key: Key, kernel: Any, init: PyTree, num_chains: int | None, num_warmup: int | None
) -> tuple[Warmup, Plan, tuple[Kernel, PyTree]]:
    """Also the kernel and the starts as given, with any derivatives; the run itself has none."""
    if isinstance(kernel, Target):
        kernel = default_kernel(kernel)
    if not isinstance(kernel, Kernel) or kernel.target is None:
        kernel, chains = enter(key, kernel, user_states(kernel, init, num_chains))
        _require_all_updated(kernel, visible(chains.states)[0])
        plan = rounds.make_plan(kernel, chains.keys.shape[-1], num_warmup)
        return begin(*without_slopes(kernel, chains), plan=plan), plan, (kernel, None)

    positions, num_chains = given_starts(key, kernel.target, init, num_chains)
    plan = rounds.make_plan(kernel, num_chains, num_warmup)
    shapes = kernel.target.space.shapes
    if kernel.updates is None:  # It holds users' functions.
        kernel = kernel.freeze(jax.eval_shape(lambda position: kernel.init(position), shapes))
    _require_all_updated(kernel, shapes)
    given = kernel, positions
    kernel, positions = without_slopes(*given)
    state, points = _begin_on_target(key, kernel, positions, num_chains=num_chains, plan=plan)
    if not is_traced(points):
        check_starts(kernel, points, given=init is not None)
    return state, plan, given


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
    evaluate = partial(evaluate_start, kernel)
    if positions is None:
        points = find_starts(start_key, kernel.target, evaluate, num_chains)
    else:
        free = jax.vmap(kernel.target.space.unconstrain)(positions)
        points = jax.vmap(evaluate)(free)
    states = jax.vmap(kernel.init_at, out_axes=-1)(points)
    return rounds.begin(kernel, new_chains(key, states), plan), points
