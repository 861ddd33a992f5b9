"""What corral does to jobs by itself: timed resumes, and memory limits where they are switched on."""

import asyncio
import time
from contextlib import suppress

from backend.api.jobs import JobAction
from backend.clusters.attached.agents import Agents
from backend.clusters.attached.job_actions import PATIENCE, JobActions, Order
from backend.config.schema import Settings
from backend.model.callers import SYSTEM
from backend.model.errors import CorralError
from backend.model.jobs import FROZEN, Job, JobState
from backend.model.nodesets import fold
from backend.model.units import format_size
from backend.store.change import Change
from backend.store.ledger import Ledger

_LIMITS_EVERY = 2.0
_OVER_LIMIT = "over-limit"  # the keys of the jobs dealt with, so that an admin's resume stands


class Duties:
    def __init__(self, settings: Settings, ledger: Ledger, agents: Agents, actions: JobActions) -> None:
        self._settings = settings
        self._ledger = ledger
        self._agents = agents
        self._actions = actions
        self._timed = {key for key, job in ledger.jobs.items() if job.control.resume_at}
        self._acting: set[int] = set()
        ledger.listen(self._follow)

    def _follow(self, change: Change) -> None:
        for key, job in change.jobs.items():
            (self._timed.add if job.control.resume_at and not job.ended else self._timed.discard)(key)

    async def resume_on_time(self) -> None:
        while True:
            await asyncio.sleep(0.5)
            for job in (self._ledger.jobs[key] for key in self._timed - self._acting):
                patience = 0 if job.state in FROZEN else PATIENCE  # for a suspension that never took effect
                if (job.control.resume_at or 0) + patience <= time.time():
                    self._acting.add(job.key)
                    self._actions.background.spawn(self._resume(job))

    async def _resume(self, job: Job) -> None:
        def clear_timer(change: Change) -> None:
            if record := change.job(job.key):
                change.put_job(record.with_control(resume_at=None))

        try:
            if job.state in FROZEN:
                await self._order(job, JobAction(verb="resume"), "its suspension is over")
            await self._ledger.commit(clear_timer)
        except CorralError:
            await asyncio.sleep(10)  # the scheduler or the database is away
        finally:
            self._acting.discard(job.key)

    async def _order(self, job: Job, action: JobAction, why: str) -> None:
        async for outcome in self._actions.act(Order(SYSTEM, None, action, why), [job]):
            if not outcome.ok:
                text = f"could not {action.verb} job {job.id} ({why}): {outcome.message}"
                await self._tell(job, f"{action.verb.upper()}_ERROR", text)

    async def _tell(self, job: Job, type: str, text: str) -> None:
        def tell(change: Change) -> None:
            change.event(type, text, job=job, nodes=job.nodes)
            change.notify("a job needs attention", text, job=job)

        await self._ledger.commit(tell)

    async def enforce_limits(self) -> None:
        while True:
            await asyncio.sleep(_LIMITS_EVERY)
            if self._settings.config.attach.on_memory_limit == "ignore":
                continue
            skipped = {*(self._ledger.marked(_OVER_LIMIT) or ()), *self._acting}
            jobs = {job.key: job for node in self._ledger.nodes for job in self._ledger.jobs_on(node)}
            for key, job in jobs.items():
                if job.state is JobState.RUNNING and key not in skipped and (limit := self._limit(job)):
                    self._acting.add(key)
                    self._actions.background.spawn(self._enforce(job, limit))

    def _limit(self, job: Job) -> int:
        """Over all its nodes: a scheduler may spread a job unevenly."""
        if job.ask.mem:
            return job.ask.mem * len(job.shares)
        return (self._settings.config.attach.memory_per_cpu or 0) * job.cpu_count

    async def _enforce(self, job: Job, limit: int) -> None:
        def remember(change: Change) -> None:
            keys = [key for key in change.marked(_OVER_LIMIT) or () if key in self._ledger.jobs]
            change.mark(_OVER_LIMIT, [*keys, job.key])

        with suppress(CorralError):  # it is tried again in the next round
            if await self._agents.memory_above(job, limit // len(job.shares)):
                used = await self._agents.memory_above(job, 0)
                verb = self._settings.config.attach.on_memory_limit
                if sum(used.values()) > limit and verb != "ignore":
                    usage = f"{format_size(sum(used.values()))} on {fold(used)}"
                    why = f"it uses {usage}, over its memory limit of {format_size(limit)}"
                    if verb != "warn":
                        await self._order(job, JobAction(verb=verb), why)
                    await self._ledger.commit(remember)
                    await self._tell(
                        job, "LIMIT_WARNING" if verb == "warn" else "MEMORY_LIMIT", f"job {job.id}: {why}"
                    )
        self._acting.discard(job.key)
