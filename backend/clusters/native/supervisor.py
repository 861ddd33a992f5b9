"""Carries out what the record says each job is owed, so that a crash loses no effect."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Hashable

from backend.clusters.native.consequences import begin_ending
from backend.clusters.native.context import Context
from backend.clusters.native.finish import Finisher
from backend.clusters.native.launch import Launcher
from backend.clusters.native.resize import Resizer
from backend.clusters.native.suspension import Suspension
from backend.clusters.native.terminals import Terminals
from backend.model.errors import CorralError
from backend.model.jobs import ENDED, ON_NODES, STARTED, Job, JobState
from backend.model.units import format_duration
from backend.store.change import Change

log = logging.getLogger(__name__)
RETRY_SECONDS = 1.0

Duty = Callable[[Job], Awaitable[None]]


class Supervisor:
    """A duty is cancelled as soon as the record stops asking for it, and repeated until then."""

    def __init__(
        self,
        context: Context,
        launcher: Launcher,
        suspension: Suspension,
        resizer: Resizer,
        finisher: Finisher,
        terminals: Terminals,
    ) -> None:
        self._context = context
        self._launcher = launcher
        self._suspension = suspension
        self._resizer = resizer
        self._finisher = finisher
        self._terminals = terminals
        self._running: dict[int, dict[tuple[Duty, Hashable], asyncio.Task[None]]] = {}

    def start(self) -> None:
        self._context.ledger.listen(self._follow)
        for job in self._context.ledger.jobs.values():
            self._review(job)

    def _duties(self, job: Job) -> list[tuple[Duty, Hashable]]:
        """Each with the values whose change restarts it."""
        state, control = job.state, job.control
        running = state is JobState.RUNNING
        owed: list[tuple[object, Duty, Hashable]] = [
            (state is JobState.LAUNCHING, self._launcher.launch, None),
            (state is JobState.RESUMING, self._suspension.resume, None),
            (state is JobState.FINISHING, self._finisher.finish, None),
            (running and control.at_limit, self._suspension.pause_at_limit, None),
            (running and job.ask.type == "noop" and job.ask.time, self._end_noop_on_time, job.ask.time),
            (
                state in (JobState.SUSPENDED, JobState.HOLD) and control.resume_at,
                self._suspension.resume_on_time,
                control.resume_at,
            ),
            (state in STARTED and job.ask.interactive, self._terminals.end_if_abandoned, None),
            (state in STARTED and control.resize, self._resizer.undo, None),
        ]
        return [(duty, values) for applies, duty, values in owed if applies]

    def _follow(self, change: Change) -> None:
        for key, job in change.jobs.items():
            self._review(job)
            before = change.jobs_before[key]
            if job.state in ENDED and before and before.state in ON_NODES:
                self._context.background.spawn(self._finisher.forget(job))

    def _review(self, job: Job) -> None:
        before = self._running.pop(job.key, {})
        now = {
            owed: before.pop(owed)
            if owed in before
            else self._context.background.spawn(self._carry_out(owed[0], job))
            for owed in self._duties(job)
        }
        for task in before.values():
            task.cancel()
        if now:
            self._running[job.key] = now

    async def _carry_out(self, duty: Duty, job: Job) -> None:
        while True:
            try:
                await duty(self._context.latest(job))
            except CorralError as error:
                log.warning("job %s: %s", job.id, error)
            except Exception:
                log.exception("job %s: %s failed", job.id, duty.__name__)
            await asyncio.sleep(RETRY_SECONDS)

    async def _end_noop_on_time(self, job: Job) -> None:
        """It has no agent to keep its clock."""
        limit = job.ask.time or 0
        while (left := limit - (job.run_seconds(time.time()) or 0)) > 0:
            await asyncio.sleep(min(left, 30))
        reason = f"held its resources for {format_duration(limit)}"
        await self._context.record(
            job, JobState.RUNNING, lambda change, job: begin_ending(change, job, JobState.TERMINATED, reason)
        )
