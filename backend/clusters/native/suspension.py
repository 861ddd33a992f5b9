"""Freezing and thawing a job on all of its nodes or none."""

import asyncio
import time
from collections.abc import Iterable

from msgspec.structs import replace

from backend.clusters.native.clocks import Clocks
from backend.clusters.native.consequences import facts_of, raise_event
from backend.clusters.native.context import Context, places_of, wrong_state
from backend.clusters.native.hooks import run_hook
from backend.clusters.native.links import Failures, describe, on_each
from backend.clusters.targets import listed_jobs
from backend.fleet.errors import AgentRefusal, Unreachable
from backend.model.errors import CorralError
from backend.model.jobs import FROZEN, QUEUED, STARTED, Job, JobState
from backend.model.nodesets import fold
from backend.model.rules import guarded
from backend.model.units import format_duration
from backend.store.change import Change

RETRY_SECONDS = 2.0
WAITS = "waits for"  # starts the reason of a Resuming job that something holds up
_NOT_YET = "; frozen there, but not yet everywhere: "


def _is_ending(error: CorralError) -> bool:
    """Such as between the SIGTERM and the SIGKILL of its walltime. That is no fault of the node's."""
    return isinstance(error, AgentRefusal) and error.event == "JOB_ENDING"


class Suspension:
    """A freeze is recorded after the kernel confirms it. One that a crash left unrecorded was never
    acknowledged, and `align` undoes it."""

    def __init__(self, context: Context, clocks: Clocks) -> None:
        self._context = context
        self._clocks = clocks

    async def _tell(self, job: Job, op: str, nodes: Iterable[str] | None = None) -> Failures:
        links, timeout = self._context.links, self._context.config.jobs.freeze_timeout
        nodes = places_of(job) if nodes is None else nodes
        return (await on_each(nodes, lambda node: links.ask(node, op, {"job": job.id}, timeout)))[1]

    async def suspend(self, job: Job, actor: str, duration: float | None) -> str:
        context = self._context
        job = await context.launched(job)
        reason = f"by {actor}" + (f" for {format_duration(duration)}" if duration else "")

        def decide(change: Change) -> Job:
            latest = change.job(job.key) or job
            if latest.state not in (QUEUED if job.state in QUEUED else STARTED):
                raise wrong_state(latest, job.state)
            unchanged = latest.control.held_by_admin and not (duration or latest.control.resume_at)
            if unchanged and latest.state in (JobState.SUSPENDED, JobState.HOLD):
                return latest
            word = "held" if job.state in QUEUED else "suspended"
            raise_event(change, "HOLD_RUNNING_JOB", f"{word} {reason}", job=latest, actor=actor)
            latest = change.job(job.key) or job
            resume_at = change.now + duration if duration else None
            keeps = latest.control.at_limit and job.state in FROZEN
            return change.put_job(
                latest.with_control(held_by_admin=True, resume_at=resume_at),
                reason=latest.reason if keeps else f"{word} {reason}",
            )

        async with context.lock(job):
            job = context.latest(job)
            if job.state not in QUEUED | STARTED:
                raise wrong_state(job, "Running")
            if job.state is JobState.RUNNING:
                await self._freeze(job)
            try:
                suspended = await context.ledger.commit(decide)
            except CorralError:
                if job.state is context.latest(job).state is JobState.RUNNING:
                    await self._tell(job, "thaw")
                    context.background.spawn(self.align(job, places_of(job)))
                raise
            if job.state is JobState.RUNNING:
                await self._after_suspending(suspended)
        return suspended.reason

    async def _freeze(self, job: Job) -> None:
        context = self._context
        context.ledger.must_be_writable()
        await context.must_be_reachable(job)
        if not (failures := await self._tell(job, "freeze")):
            return
        latest = context.latest(job)
        if latest.state is not JobState.RUNNING:
            raise wrong_state(latest, "Running")
        if all(map(_is_ending, failures.values())):
            await self._tell(job, "thaw", set(job.nodes) - failures.keys())
            raise CorralError(f"job {job.id} is already ending")
        ruling = guarded("HOLD_RUNNING_JOB", replace(facts_of(job, (), time.time()), suspend="node_fails"))
        if ruling.thaw:
            await self._tell(job, "thaw", [node for node in job.nodes if context.links.ready(node)])
        message = f"could not be frozen, and runs on: {describe(failures)}"

        def decide(change: Change, job: Job) -> None:
            for event in ruling.new_events:
                raise_event(change, event, message, job=job, nodes=failures)

        await context.record(job, JobState.RUNNING, decide)
        raise CorralError(f"job {job.id} {message}")

    async def _after_suspending(self, job: Job) -> None:
        hooks = self._context.config.hooks
        if places_of(job) and (
            failure := await run_hook("post-suspend hook", hooks.post_suspend, hooks.timeout, job)
        ):
            message = f"resumed because {failure.message}"

            def decide(change: Change, job: Job) -> None:
                change.event("SUSPEND_SCRIPT_ERROR", message, job=job)
                change.notify("Suspend hook failed", f"job {job.id} was {message}", job=job)
                raise_event(change, "RESUME_JOB", message, job=job)

            await self._context.record(job, JobState.SUSPENDED, decide)
            raise CorralError(f"job {job.id} is being {message}")

    async def pause_at_limit(self, job: Job) -> None:
        """One node froze the job at its memory limit; the others follow."""
        context, reason = self._context, job.reason.partition(_NOT_YET)[0]
        while True:
            async with context.lock(job):
                if not (failures := await self._tell(job, "freeze")):
                    return await context.record(
                        job,
                        JobState.RUNNING,
                        lambda change, job: change.move_job(job, JobState.SUSPENDED, reason),
                    )
            await self._explain(job, f"{reason}{_NOT_YET}{describe(failures)}")
            await asyncio.sleep(RETRY_SECONDS)

    async def resume_on_time(self, job: Job) -> None:
        while (left := (job.control.resume_at or 0) - time.time()) > 0:
            await asyncio.sleep(min(left, 30))
        await self._context.record(
            job,
            job.state,
            lambda change, job: raise_event(change, "RESUME_JOB", "its pause is over", job=job),
        )

    def borrowers(self, job: Job) -> list[Job]:
        holdings = (held for node in job.nodes for held in self._context.occupancy.holdings(node))
        found = {other.key: other for other, _ in holdings if job.key in other.control.borrowed_from}
        return [found[key] for key in sorted(found)]

    async def resume(self, job: Job) -> None:
        """Takes a Resuming job to Running, or back to Suspended."""
        context = self._context
        while borrowers := self.borrowers(job):
            await self._explain(
                job, f"{WAITS} {listed_jobs([b.id for b in borrowers])}, which borrowed its CPUs"
            )
            await context.ledger.wait_for(borrowers[0].key, lambda _: False)
        if silent := await context.links.silent(places_of(job)):
            await self._explain(job, f"{WAITS} {fold(silent)} to answer")
            await on_each(silent, lambda node: context.links.reach(node, None))
        async with context.lock(job):
            if context.latest(job).state is JobState.RESUMING:
                await self._thaw(job)

    async def _explain(self, job: Job, reason: str) -> None:
        await self._context.record(
            job, job.state, lambda change, job: job.reason == reason or change.put_job(job, reason=reason)
        )

    async def _thaw(self, job: Job) -> None:
        """If a node falls silent meanwhile, the job stays Resuming, and so the supervisor starts over."""
        context, hooks = self._context, self._context.config.hooks
        failures: Failures = {}
        hook = (
            await run_hook("pre-resume hook", hooks.pre_resume, hooks.timeout, job)
            if places_of(job)
            else None
        )
        if not hook:
            await self._clocks.put_right(job)
        if not hook and (failures := await self._tell(job, "thaw")):
            await self._tell(job, "freeze", [node for node in job.nodes if context.links.ready(node)])
            if all(isinstance(error, Unreachable) for error in failures.values()):
                return

        def decide(change: Change, job: Job) -> None:
            if not hook and not failures:
                change.event("JOB_RESUMED", "runs again", job=job, nodes=job.nodes)
                change.move_job(job, JobState.RUNNING, job.reason if job.control.at_limit else "running")
                return
            message = f"could not be resumed: {hook.message if hook else describe(failures)}"
            raise_event(
                change, "RESUME_SCRIPT_ERROR" if hook else "RESUME_ERROR", message, job=job, nodes=failures
            )
            change.notify("Resume failed", f"job {job.id} {message}", job=job)
            change.move_job(job.with_control(held_by_admin=True), JobState.SUSPENDED, message)

        await context.record(job, JobState.RESUMING, decide)

    async def align(self, job: Job, nodes: list[str]) -> None:
        """Makes these nodes agree with the record, once that is certain."""
        context = self._context
        await context.ledger.insist(lambda change: None)
        async with context.lock(job):
            job = context.latest(job)
            if job.state not in STARTED or (job.control.at_limit and job.state is JobState.RUNNING):
                return
            op, event = ("freeze", "SUSPEND_ERROR") if job.state in FROZEN else ("thaw", "RESUME_ERROR")
            failures = await self._tell(job, op, nodes)
            if refused := {
                node: error
                for node, error in failures.items()
                if context.links.ready(node) and not _is_ending(error)
            }:
                message = f"is {job.state} but does not {op}: {describe(refused)}"
                await context.record(
                    job,
                    job.state,
                    lambda change, job: raise_event(change, event, message, job=job, nodes=refused),
                )
