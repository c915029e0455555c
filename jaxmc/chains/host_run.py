"""A run of `sample` that the host drives: it checks, saves, hears Ctrl-C, and can go on later."""

import copy
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxmc.chains import rounds, stopping, tracking
from jaxmc.chains.checkpoint import Checkpoint
from jaxmc.chains.collect import Collector
from jaxmc.chains.drivers import new_report
from jaxmc.chains.interrupt import deferred_interrupt
from jaxmc.chains.launch import Launch
from jaxmc.chains.progress import Progress
from jaxmc.chains.request import Request, fits_on_all, request_of, require_room
from jaxmc.chains.rounds import Warmup
from jaxmc.chains.runner import Runner
from jaxmc.chains.stopping import Outlook
from jaxmc.chains.store import Store
from jaxmc.chains.watch import Remedy, Watch, has_remedies
from jaxmc.devices import of_all_hosts, outside_users_mesh, spans_hosts
from jaxmc.draws.chains import Checkup
from jaxmc.draws.cloud import draws_last
from jaxmc.draws.draws import Draws
from jaxmc.draws.entries import with_noise
from jaxmc.kernels.base import visible
from jaxmc.model.lanes import one_point
from jaxmc.precision import StartAgain, staying

_CHEAP_COPY = 2**25  # Bytes.
_ROUNDS_AFTER_ARRIVAL = 3
_OVERDUE_ROUND = 64


def sample_on_host(
    start: Launch,
    request: Request,
    checkpoint: Checkpoint | None,
    progress: bool | None,
    may_give_way: bool = False,
) -> Draws:
    """`may_give_way` to a run with another kernel, if this one does not suit the posterior."""
    plan, keep = start.plan, start.keep
    state = checkpoint.warmup(start.state) if checkpoint else start.state
    saved = checkpoint.sampling if checkpoint else None
    runner = warming = Runner(state.kernel, state.chains, plan.round_length, plan.mesh)
    try:
        if saved is None:
            state = _warm_up(start._replace(state=state), runner, checkpoint, progress)
        with nullcontext() if saved is None else staying():  # Draws that were saved stay.
            noise = rounds.check_chains(
                start.kernel.target, state.chains, not state.drift.stationary and plan.stops_early
            )
    except StartAgain:
        if checkpoint is not None:
            checkpoint.discard_warmup()
        raise
    kernel, chains = state.kernel, state.chains
    if request.is_tracked(keep):
        kernel, states = tracking.track(kernel, keep, chains.states)
        if saved is not None:
            kernel = replace(kernel, frame=saved["account"].frame)
            states = states._replace(ledger=saved["account"].ledger)
        chains = chains._replace(states=states)
        runner = Runner(kernel, chains, 1, plan.mesh)
    report = new_report(
        state.kernel,
        num_warmup=rounds.steps_taken(int(state.rounds), plan),
        stationary=bool(state.drift.stationary),
        thin=max(request.thin, 1),
    )
    collector = Collector(runner, kernel, chains, report if saved is None else saved["report"])
    run = _HostRun(start._replace(state=state), collector, request, progress, noise)
    if checkpoint is not None and saved is not None:
        run.resume(saved["steps"], checkpoint.read_draws)
        if Request(*saved["request"]) == request:
            run.outlook = Outlook(*saved["outlook"])
    is_watched = may_give_way and checkpoint is None and has_remedies(start)
    try:
        return run.finish(checkpoint, Watch(start._replace(state=state)) if is_watched else None)
    except _GiveWay as unsuited:
        remedy, chains = unsuited.remedy, collector.chains
    state = state if request.is_tracked(keep) else state._replace(chains=chains)
    del run, collector  # Its draws would take memory from the next.
    second = remedy(start._replace(state=state), warming)
    return sample_on_host(second, request, None, progress, may_give_way)


class _GiveWay(Exception):
    def __init__(self, remedy: Remedy) -> None:
        self.remedy = remedy


def _warm_up(
    start: Launch, runner: Runner, checkpoint: Checkpoint | None, progress: bool | None
) -> Warmup:
    state, plan, target = start.state, start.plan, start.kernel.target

    def watch_rounding(state: Warmup) -> None:
        """Early, since warm-up can spend its whole budget on a density that is mostly noise."""
        is_late = int(state.rounds) == _OVERDUE_ROUND
        if int(state.drift.rounds) == _ROUNDS_AFTER_ARRIVAL or is_late:
            rounds.check_chains(target, state.chains, is_late)

    if checkpoint is None:
        return rounds.finish_on_host(state, plan, runner, progress, watch_rounding)
    with deferred_interrupt(not spans_hosts(plan.mesh)) as pressed:

        def after_round(state: Warmup) -> None:
            watch_rounding(state)
            if (stops := pressed()) or checkpoint.is_due():
                checkpoint.save(state)
            if stops:
                checkpoint.wait()
                raise KeyboardInterrupt

        state = rounds.finish_on_host(state, plan, runner, progress, after_round)
    if pressed():
        raise KeyboardInterrupt
    return state


class _HostRun:
    def __init__(
        self,
        start: Launch,
        collector: Collector,
        request: Request,
        progress: bool | None,
        noise: Any,
    ) -> None:
        self.warm, self.keep, self.target = start.state, start.keep, start.kernel.target
        self.collector, self.progress, self.noise = collector, progress, noise
        self.mesh, self.num_chains = collector.runner.mesh, collector.runner.num_chains
        self.ask(request)

    def ask(self, request: Request) -> None:
        self.request, report = request, self.collector.report
        self.collector.report = replace(
            report,
            wanted_ess=request.ess,
            max_steps=request.budget(self.num_chains),
            interrupted=False,
            out_of_memory=False,
        )
        self.outlook = stopping.first_outlook(request.ess, self.num_chains)
        if request.num_draws:
            self.outlook = Outlook(request.num_draws * report.thin)

    def resume(self, steps: int, fill: Callable[[Store], None]) -> None:
        collector = self.collector
        if self.request.num_draws and self.outlook.goal < steps:
            raise ValueError(
                f"The run has {steps // collector.report.thin:,} draws per chain already, more "
                f"than num_draws={self.request.num_draws:,}. mc.load(path) reads them all."
            )
        collector.go_on_from(steps, collector.store.emptied())
        collector.store.reserve(self._goal() // collector.stride, self._is_copy_costly)
        fill(collector.store)

    def finish(self, checkpoint: Checkpoint | None, watch: Watch | None = None) -> Draws:
        collector = self.collector

        def save(finished: bool) -> None:
            assert checkpoint is not None
            checkpoint.save(
                self.warm,
                collector,
                request=tuple(self.request),
                outlook=tuple(self.outlook),
                finished=finished,
                hides_parameters=self.keep is not None,
            )

        def halts() -> bool:
            if checkpoint is not None and checkpoint.is_due():
                save(False)
            return pressed()

        with (
            Progress("Sampling", None, self.progress, collector.steps) as bar,
            deferred_interrupt(not spans_hosts(self.mesh)) as pressed,
        ):
            while True:
                collector.draw_up_to(self._goal(), bar, self._is_copy_costly, halts)
                checkup = collector.checkup() if collector.steps >= self._goal() else None
                if checkpoint is not None:
                    checkpoint.wait()
                if watch is not None and checkup is not None:
                    self._give_way(watch, checkup)
                if checkup is None or not self._goes_on(checkup):
                    break
            if checkpoint is not None:
                save(finished=checkup is not None)
            return self._result(checkup, checkpoint)

    def _give_way(self, watch: Watch, checkup: Checkup) -> None:
        slowest = self.outlook.watched or (checkup.slowest(4) if checkup.is_measurable else ())
        if remedy := watch.remedy(checkup, slowest):
            raise _GiveWay(remedy)

    def _result(self, checkup: Checkup | None, checkpoint: Checkpoint | None) -> Draws:
        """With no last checkup, the run was interrupted."""
        collector = self.collector
        if checkup is None:
            if not (collector.store.length or self.request.is_tracked(self.keep)):
                raise KeyboardInterrupt
            collector.report = replace(collector.report, interrupted=True)
        if checkup is None or collector.report.out_of_memory:
            checkup = collector.checkup()
        problems = with_noise(checkup.problems(), self.noise)
        if checkpoint is not None:
            checkpoint.wait()
        draws = collector.result().replace(noise=self.noise)
        vars(draws)["problems"] = problems  # Fills the cache with checks already made.
        collector.store = collector.store.emptied()
        return draws.drawn_from(self.target, self.extend)

    def extend(self, draws: Draws, num_draws: Any, ess: Any) -> Draws:
        """This run stays as it is, so that the same draws can be extended again."""
        run, request, steps = copy.copy(self), self.request, self.collector.steps
        run.collector = copy.copy(self.collector)
        if num_draws is not None or ess is not None:
            request = request_of(num_draws, ess, None, request.thin or None)
        if num_draws is not None:
            request = request._replace(
                num_draws=request.num_draws + steps // self.collector.report.thin
            )
        with outside_users_mesh():
            position = one_point(visible(self.warm.chains.states)[0])
            require_room(request, self.num_chains, position, self.keep, self.mesh)
            run.ask(request)
            if request == self.request:
                run.outlook = self.outlook
            rows = draws_last(jax.tree.map(np.asarray, (draws.values, draws.stats)))
            run.resume(steps, lambda store: store.append(rows))
            return run.finish(None)

    @property
    def _is_copy_costly(self) -> bool:
        """A smaller run is laid out for its checks, and copied once they are done."""
        return self.request.num_draws * self.collector.store.bytes_per_draw > _CHEAP_COPY

    def _goal(self) -> int:
        """The outlook's, in whole draws, of which split chains want an even number."""
        collector, goal = self.collector, self.outlook.goal
        if not self.request.num_draws:
            thin = int(collector.report.thin)
            unit = thin if self.request.is_tracked(self.keep) else 2 * thin
            goal = min(goal + -goal % unit, collector.report.max_steps // thin * thin)
        return max(goal, collector.steps)

    def _goes_on(self, checkup: Checkup) -> bool:
        """If so, with a new outlook. All hosts follow the first, whatever their rounding."""
        collector, report = self.collector, self.collector.report
        if self.request.num_draws or collector.steps + report.thin > report.max_steps:
            return False
        may_thin = not self.request.thin
        verdict = stopping.next_outlook(self.outlook, checkup, may_thin and report.thin > 1)
        outlook, ess = verdict or (Outlook(0), np.inf)
        by = (
            stopping.spare_thinning(collector.store.length, self.num_chains, ess) if may_thin else 1
        )
        own = [min(outlook.goal, report.max_steps), by]
        goal, by = map(int, of_all_hosts(own, self.mesh)[:, 0])
        if not goal:
            return False
        more = goal // (collector.stride * by) - collector.store.length
        if not fits_on_all(more * collector.store.bytes_per_draw, self.mesh):
            collector.report = replace(report, out_of_memory=True)
            return False
        if by > 1:
            collector.thin(by)
        self.outlook = outlook._replace(goal=goal)
        return True
