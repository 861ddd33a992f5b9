"""The native cluster's parts, put together behind the cluster interface."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterable, AsyncIterator
from contextlib import suppress
from functools import partial

from backend.api.jobs import Exec, JobAction, Submit, TaskOutput
from backend.api.nodes import NodeAction
from backend.api.request import Outcome
from backend.clusters.base import Cluster
from backend.clusters.native.admission import Admission
from backend.clusters.native.clocks import Clocks
from backend.clusters.native.consequences import kill, raise_event
from backend.clusters.native.context import Context, places_of
from backend.clusters.native.finish import Finisher, Tally, read_tally, tasks_in
from backend.clusters.native.job_control import JobControl
from backend.clusters.native.job_keys import SECRET_MARK
from backend.clusters.native.launch import Launcher
from backend.clusters.native.links import Links, on_each
from backend.clusters.native.node_control import NodeControl, follow_configuration, set_queue
from backend.clusters.native.reconcile import Reconciler
from backend.clusters.native.reports import JobReport, take_report
from backend.clusters.native.resize import Resizer
from backend.clusters.native.scheduler import Scheduler
from backend.clusters.native.steps import run_step
from backend.clusters.native.supervisor import Supervisor
from backend.clusters.native.suspension import Suspension
from backend.clusters.native.terminals import Terminals
from backend.clusters.targets import job_if_known
from backend.config.schema import Settings
from backend.fleet.fleet import Fleet
from backend.model.callers import Caller
from backend.model.errors import CorralError
from backend.model.events import Event
from backend.model.jobs import ENDED, STARTED, Job, JobState, Task
from backend.store import records
from backend.store.change import Change
from backend.store.ledger import Ledger
from backend.tasks import as_finished

LAUNCHES_KEPT_SECONDS = 30 * 86400  # after a job's end, for `corral requeue`
TALLY_SECONDS = 2.0


class NativeCluster(Cluster):
    kind = "native"

    def __init__(self, settings: Settings, ledger: Ledger, fleet: Fleet) -> None:
        super().__init__(ledger)
        context = self._context = Context(settings, ledger, Links(fleet))
        self._terminals = Terminals(context)
        clocks = Clocks(context)
        suspension = self._suspension = Suspension(context, clocks)
        resizer = Resizer(context)
        finisher = Finisher(context, lambda key: self.final_usage(key))
        self._supervisor = Supervisor(
            context, Launcher(context, self._terminals), suspension, resizer, finisher, self._terminals
        )
        self._admission = Admission(settings, ledger, context.occupancy)
        self._scheduler = Scheduler(settings, ledger, context.occupancy, context.links)
        self._job_control = JobControl(context, suspension, resizer)
        self._node_control = NodeControl(context)
        self._closed = False
        Reconciler(context, suspension, finisher, clocks)
        fleet.on_report("job", JobReport, partial(take_report, ledger, clocks))

    async def start(self) -> None:
        if SECRET_MARK not in self.ledger.marks:
            await self.ledger.commit(lambda change: change.mark(SECRET_MARK, secrets.token_hex(32)))
        await self.reload()
        self._supervisor.start()

    async def reload(self) -> None:
        context = self._context
        async with context.occupancy.lock:
            await self.ledger.commit(lambda change: follow_configuration(change, self.ledger, context.config))
            context.occupancy.rebuild()
        self._scheduler.wake()

    async def run(self) -> None:
        """Started once the nodes have been tried, so that a reservation does not miss a slow one."""
        async with asyncio.TaskGroup() as loops:
            loops.create_task(self._scheduler.run())
            loops.create_task(self._forget_old_launches())

    async def _forget_old_launches(self) -> None:
        while True:
            await asyncio.sleep(3600)
            with suppress(CorralError):
                async with self.ledger.database.connection() as connection:
                    await records.forget_launches(connection, time.time() - LAUNCHES_KEPT_SECONDS)

    def job_of(self, node: str, label: str) -> Job | None:
        job = self.ledger.job_with_id(label)
        return job if job and (self.ledger.is_on(job.key, node) or node in job.nodes) else None

    async def find_job_of(self, node: str, label: str) -> Job | None:
        if self.ledger.job_with_id(label):
            return self.job_of(node, label)
        job = await job_if_known(self.ledger, label)
        return job if job and node in job.nodes else None

    def label(self, job: Job, node: str) -> str | None:
        return None if job.ask.type == "noop" else job.id

    async def tasks(self, job: Job) -> tuple[Task, ...]:
        links = self._context.links
        if job.state not in STARTED:
            return job.tasks

        async def tally(node: str) -> Tally:
            return read_tally(
                node, await links.fleet.call(node, "tally", {"job": job.id}, timeout=TALLY_SECONDS)
            )

        # Without further steps, only the first node has a task.
        nodes = places_of(job) if job.control.steps else places_of(job)[:1]
        return tasks_in((await on_each(filter(links.ready, nodes), tally))[0].values())

    async def submit(self, caller: Caller, request: Submit) -> Job:
        if self._closed:
            raise CorralError("the server is stopping")
        return await self._admission.submit(caller, request)

    def run_step(self, caller: Caller, job: Job, request: Exec) -> AsyncIterator[TaskOutput]:
        return run_step(self._context, caller, job, request)

    def attach(
        self, caller: Caller, job: Job, size: tuple[int, int], inputs: AsyncIterable[object]
    ) -> AsyncIterator[TaskOutput]:
        return self._terminals.attach(caller, job, size, inputs)

    def act_on_jobs(self, caller: Caller, jobs: list[Job], action: JobAction) -> AsyncIterator[Outcome]:
        return as_finished(self._job_control.act(caller, job, action) for job in jobs)

    async def act_on_nodes(
        self, caller: Caller, names: list[str], action: NodeAction
    ) -> AsyncIterator[Outcome]:
        work = self._context.background.spawn(self._node_control.act(caller, names, action))
        for outcome in await asyncio.shield(work):
            yield outcome

    async def set_queues(self, caller: Caller, names: list[str], started: bool) -> AsyncIterator[Outcome]:
        def decide(change: Change) -> list[Outcome]:
            return [
                set_queue(change, caller, queue, started) for queue in filter(None, map(change.queue, names))
            ]

        for outcome in await self.ledger.commit(decide):
            yield outcome

    async def post_event(
        self, caller: Caller, type: str, job: Job | None, nodes: list[str], message: str
    ) -> Event:
        def decide(change: Change) -> Event:
            latest = job and (change.job(job.key) or job)
            if latest and type == "HOLD_RUNNING_JOB" and latest.state is JobState.RUNNING:
                raise CorralError(f"job {latest.id} was resumed meanwhile")
            return raise_event(change, type, message, job=latest, nodes=nodes, actor=caller.name)

        if job and type.startswith("HOLD_"):
            job = await self._context.launched(job)
            if type == "HOLD_RUNNING_JOB" and job.state is JobState.RUNNING:  # only the kernel can grant this
                await asyncio.shield(self._suspension.suspend(job, caller.name, None))
            async with self._context.lock(job):
                return await self.ledger.commit(decide)
        return await self.ledger.commit(decide)

    async def end_all_jobs(self, caller: Caller) -> int:
        self._closed = True

        def decide(change: Change) -> list[int]:
            jobs = [job for key in self.ledger.jobs if (job := change.job(key)) and job.state not in ENDED]
            for job in jobs:
                kill(change, job, f"killed by {caller.name} with `corral down --all`", caller.name)
            return [job.key for job in jobs]

        ended = 0
        try:
            while keys := await self.ledger.commit(decide):
                ended += len(keys)
                for key in keys:
                    if key in self.ledger.jobs:
                        await self.ledger.wait_for(key, lambda _: False)
        except BaseException:
            self._closed = False
            raise
        return ended
