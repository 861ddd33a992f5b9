"""The `Cluster` of a site that Slurm or OAR schedules."""

import asyncio
import os
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import suppress

from backend.api.jobs import JobAction
from backend.api.nodes import NodeAction
from backend.api.request import Outcome
from backend.api.server import Finding
from backend.clusters.attached import ids
from backend.clusters.attached.agents import Agents
from backend.clusters.attached.duties import Duties
from backend.clusters.attached.job_actions import JobActions, Order
from backend.clusters.attached.node_actions import NodeActions
from backend.clusters.attached.node_mirror import NodeMirror
from backend.clusters.attached.poller import Poller
from backend.clusters.attached.scheduler import Scheduler
from backend.clusters.base import Cluster
from backend.config.schema import Settings
from backend.fleet.fleet import Fleet
from backend.model.callers import Caller
from backend.model.errors import CorralError
from backend.model.jobs import Job
from backend.model.nodesets import fold
from backend.store.ledger import Ledger
from backend.tasks import as_finished

_USERS_ACTIONS = ("resume", "hold", "kill", "requeue", "signal", "set", "set-time")
_PRIVATE = {"nodes": "see-nodes", "partitions": "see-queues"}


class AttachedCluster(Cluster):
    def __init__(self, settings: Settings, ledger: Ledger, fleet: Fleet, scheduler: Scheduler) -> None:
        super().__init__(ledger)
        self.kind = scheduler.kind
        self._settings = settings
        self._scheduler = scheduler
        self._agents = Agents(ledger, fleet, scheduler, lambda key: self.final_usage(key))
        self._jobs = self._agents.mirror
        nodes = NodeMirror(ledger, scheduler)
        self._poller = Poller(scheduler, self._jobs, nodes, self._set_stale)
        self._agents.expect = self._poller.expect
        self._job_actions = JobActions(ledger, scheduler, self._agents, self._poller)
        self._node_actions = NodeActions(ledger, scheduler, nodes, self._poller)
        self._duties = Duties(settings, ledger, self._agents, self._job_actions)

    def _set_stale(self, why: str | None) -> None:
        self.stale = why

    async def start(self) -> None:
        self._scheduler.check()
        await self._poller.start()

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._poller.run())
                tasks.create_task(self._agents.run())
                tasks.create_task(self._duties.resume_on_time())
                tasks.create_task(self._duties.enforce_limits())
        finally:
            await self._job_actions.background.cancel()
            await self._scheduler.close()

    def refusals(self, caller: Caller) -> dict[str, str]:
        refusals, name = super().refusals(caller), self._scheduler.name
        if not caller.admin:
            if os.geteuid() not in (0, caller.uid):
                why = f"corral's server is not root, so it cannot act with your rights: use {name}'s commands"
                refusals |= dict.fromkeys(_USERS_ACTIONS, why)
            for subject, action in _PRIVATE.items():
                if subject in self._scheduler.private:
                    refusals[action] = f"{name} hides its {subject} from users (PrivateData)"
        return refusals | self._scheduler.refusals()

    def hides_jobs_from(self, caller: Caller) -> bool:
        return not caller.admin and "jobs" in self._scheduler.private

    def may_see(self, caller: Caller, job: Job) -> bool:
        return job.uid == caller.uid or not self.hides_jobs_from(caller)

    async def findings(self) -> list[Finding]:
        named = f"{self._scheduler.name} {self._scheduler.version}".strip()
        if self.stale:
            findings = [Finding(subject="scheduler", status="failed", message=self.stale)]
        else:
            findings = [Finding(subject="scheduler", status="ok", message=f"{named} answers")]
        nodes = defaultdict(list)
        for node, message in self._agents.unknown_layouts.items():
            nodes[message].append(node)
        return findings + [
            Finding(subject=fold(names), status="warning", message=message)
            for message, names in nodes.items()
        ]

    def job_of(self, node: str, label: str) -> Job | None:
        job = self._jobs.labelled(label)
        if job is None or not (self.ledger.is_on(job.key, node) or (job.ended and node in job.nodes)):
            return None
        return job

    def label(self, job: Job, node: str) -> str | None:
        return None if job.ended else self._agents.label(job, node)

    async def find_job(self, id: str) -> Job:
        """For an array or a heterogeneous job, its first row."""
        first = (await self.find_jobs(id))[0]
        return self.ledger.job(first.key) or first

    async def find_jobs(self, id: str) -> list[Job]:
        id = id.strip()
        found = self._known(id)
        if not found and ids.is_id(id) and not self.stale:
            with suppress(CorralError):  # it may have been submitted a moment ago
                await self._poller.look_up(ids.family(id))
            found = self._known(id)
        return found or [await self.ledger.find_job(id)]

    def _known(self, id: str) -> list[Job]:
        exact = self.ledger.job_with_id(id)
        if exact and not exact.ended:
            return [exact]
        ids.must_be_small(id)
        if not ids.is_id(id):
            return [exact] if exact else []
        rows = ids.parts(self._jobs.rows_of(id), id)
        return rows or list(filter(None, [exact or self._jobs.labelled(id)]))

    def act_on_jobs(self, caller: Caller, jobs: list[Job], action: JobAction) -> AsyncIterator[Outcome]:
        order = Order(caller.name, None if caller.admin else caller, action)
        return self._job_actions.act(order, ids.without_overlaps(jobs))

    async def act_on_nodes(
        self, caller: Caller, names: list[str], action: NodeAction
    ) -> AsyncIterator[Outcome]:
        if action.verb == "state":
            await self._poller.read_jobs()  # to name every job that it would kill
        async for outcomes in as_finished([self._node_actions.act(caller.name, names, action)]):
            for outcome in outcomes:
                yield outcome

    def set_queues(self, caller: Caller, names: list[str], started: bool) -> AsyncIterator[Outcome]:
        return as_finished(self._node_actions.set_queue(caller.name, name, started) for name in names)

    async def drain_for_health(self, node: str, reason: str) -> None:
        if self._settings.config.attach.auto_drain:
            await self._node_actions.drain_for_health(node, reason)

    async def lift_health_drain(self, node: str) -> None:
        await self._node_actions.lift_health_drain(node)

    def resource_ids(self, node: str) -> list[int]:
        return self._scheduler.resource_ids(node) or super().resource_ids(node)

    async def revive(self, node: str) -> None:
        await self._node_actions.revive(node)
