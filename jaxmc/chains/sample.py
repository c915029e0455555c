"""From a target to checked draws."""

import os
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxmc.chains import rounds, tracking
from jaxmc.chains.archive import Archive
from jaxmc.chains.checkpoint import Checkpoint, saved_chain_count
from jaxmc.chains.differentiate import posterior_scores
from jaxmc.chains.drivers import draw_staged, new_report
from jaxmc.chains.host_run import sample_on_host
from jaxmc.chains.identity import identity_of, require_same_on_all_hosts
from jaxmc.chains.launch import Launch, launch
from jaxmc.chains.request import Request, request_of
from jaxmc.chains.runner import advance_on
from jaxmc.chains.stepping import Chains
from jaxmc.chains.tracking import Keep
from jaxmc.compilation import is_staged
from jaxmc.derivatives import detached, without_derivative
from jaxmc.devices import mesh_of, outside_users_mesh, spans_hosts
from jaxmc.diagnostics.scores import Scores
from jaxmc.draws.chains import ChainReport
from jaxmc.draws.cloud import draws_first
from jaxmc.draws.draws import Draws
from jaxmc.failure import warn_of, whole_number
from jaxmc.kernels.base import Kernel
from jaxmc.model.target import Target
from jaxmc.precision import start_again_if_advised, widening
from jaxmc.randomness import as_key
from jaxmc.trees import Key, PyTree, is_traced

_NOT_KEPT = "A derivative needs whole draws. Leave keep unset, and bound memory with thin=."


@widening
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
    thin: int | None = None,
    keep: Any = None,
    mesh: Mesh | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
) -> Draws:
    """Start chains, warm them up, and draw until they have converged.

    Args:
        key: From `jax.random.key` or `jax.random.PRNGKey`.
        target_or_kernel: A `Target`, which is sampled by `hmc` and, where it is discrete, by
            `gibbs`; or any kernel.
        num_chains: By default 64 to 256 on a CPU, and up to 4,096 on an accelerator.
        num_warmup: Steps of warm-up. By default it ends once tuned and stationary.
        num_draws: Draws per chain, after thinning. With it the call works under `jit` and `vmap`.
        ess: Otherwise, the effective draws wanted of every parameter and of its squared
            deviation; 10,000 by default.
        init: One position, one per chain, or a fit from `vi` or `laplace` to draw them from. By
            default uniform(-2, 2), unconstrained.
        max_steps: The budget per chain after warm-up, when drawing until converged. By default
            1,000 steps for each effective draw, shared among the chains, and at least 2,000.
        thin: Keep one step in so many. The mean, sd, MCSE, ESS and R-hat still cover all.
        keep: What to keep of each draw: names, `()` for nothing, or a function of the position.
        mesh: The devices that share the chains, on any hosts. By default all local ones.
        checkpoint: A directory to save to every ten seconds, from which the same call resumes.
        progress: Whether to show a bar. By default long runs do, on a terminal or in a notebook.

    Returns:
        Draws. If a check failed there is an `InferenceWarning`, and `problems` says why.
        Ctrl-C gives those so far, marked as `interrupted`.

    >>> import jax, jaxmc as mc
    >>> target = mc.Target(lambda p: -p["x"], {"x": mc.positive()})
    >>> draws = mc.sample(jax.random.key(0), target)
    >>> round(float(draws.mean()["x"]), 1)
    1.0
    """
    key, request = as_key(key), request_of(num_draws, ess, max_steps, thin)
    if num_chains is not None:
        num_chains = whole_number("num_chains", num_chains)
    given = [x for x in jax.tree.leaves((key, target_or_kernel, init)) if is_traced(x)]
    if is_staged(detached(given)):
        if not request.num_draws:
            raise ValueError(
                "Under jit or vmap the length of a run must be fixed: pass num_draws=."
            )
        if checkpoint is not None:
            raise ValueError("A run under jit or vmap cannot stop to save: leave checkpoint unset.")
    mesh = mesh_of(mesh, given)
    with (
        outside_users_mesh(given),
        nullcontext() if checkpoint is None else Archive(checkpoint, mesh) as archive,
    ):
        if archive is not None and num_chains is None and init is None:
            num_chains = saved_chain_count(archive)
        start = launch(key, target_or_kernel, init, num_chains, num_warmup, request, keep, mesh)
        if request.num_draws and is_staged(start.state):
            draws = _sample_staged(start, request)
        else:
            saves = _checkpoint(key, start, request, num_warmup, archive)
            is_default = isinstance(target_or_kernel, Target)
            draws = sample_on_host(start, request, saves, progress, may_give_way=is_default)
            if checkpoint is None and not draws.interrupted:
                start_again_if_advised(draws.problems)
            warn_of(draws.problems)
    target, causes = start.kernel.target, (start.kernel, start.starts)
    if target is None or not is_traced((causes, draws)):
        return draws
    if start.keep is not None:
        return without_derivative(draws, causes, _NOT_KEPT)
    draws = draws.of_parameters()
    values, scores = posterior_scores(target, draws.cloud.values, causes)
    draws = draws.replace(values=values, stats=detached(draws.stats), scores=Scores(scores))
    return draws.drawn_from(target)


def _checkpoint(
    key: Key, start: Launch, request: Request, num_warmup: int | None, archive: Archive | None
) -> Checkpoint | None:
    if archive is None and not spans_hosts(start.plan.mesh):
        return None
    identity = identity_of(
        *detached((key, start.kernel, start.starts, start.keep, start.points)),
        num_chains=start.state.chains.keys.shape[-1],
        num_warmup=None if num_warmup is None else int(num_warmup),
        thin=request.thin or None,
    )
    require_same_on_all_hosts(identity, request, start.plan.mesh)
    return None if archive is None else Checkpoint(archive, identity, detached(start.kernel.target))


def _sample_staged(start: Launch, request: Request) -> Draws:
    state, mesh = rounds.finish_staged(start.state, start.plan), start.plan.mesh
    warm = rounds.steps_taken(state.rounds, start.plan)
    report = new_report(state.kernel, num_warmup=warm, stationary=state.drift.stationary)
    if request.is_tracked(start.keep):
        draws = _draw_tracked(state.kernel, start.keep, state.chains, report, request, mesh)
    else:
        before = np.zeros(state.chains.keys.shape[-1])
        draws = draw_staged(state.kernel, state.chains, report, before, request.num_draws, mesh)[1]
    return draws.replace(noise=rounds.check_chains(start.kernel.target, state.chains))


@partial(jax.jit, static_argnames=("request", "mesh"))
def _draw_tracked(
    kernel: Kernel,
    keep: Keep | None,
    chains: Chains,
    report: ChainReport,
    request: Request,
    mesh: Mesh | None,
) -> Draws:
    tracked, states = tracking.track(kernel, keep, chains.states)
    thin = max(request.thin, 1)
    steps, rows = (
        request.num_draws * thin,
        request.num_draws * bool(jax.tree.leaves(states.position)),
    )
    tracked = tracking.sized_for(tracked, states.ledger, steps)
    chains, record = advance_on(
        tracked,
        chains._replace(states=states),
        steps,
        thin,
        capacity=max(rows, 1),
        round_length=1,
        mesh=mesh,
    )
    values, stats = jax.tree.map(lambda x: x[:, :rows], draws_first(record[:2]))
    report = replace(report, thin=thin, divergences=record.divergences.sum())
    account = tracking.account_of(tracked, chains.states)
    report, overall = tracking.summarize(account, steps, report, mesh)
    return Draws(values, stats, report, None if keep is None else {}, overall=overall)
