"""What the agents see of the scheduler's jobs, and what that adds to their records."""

import asyncio
import time
from collections.abc import Callable, Iterable
from typing import Any

from msgspec import Struct, convert
from msgspec.structs import replace

from backend.clusters.attached.job_mirror import JobMirror
from backend.clusters.attached.scheduler import Scheduler
from backend.fleet.fleet import Fleet
from backend.model.errors import CorralError
from backend.model.jobs import FROZEN, QUEUED, STARTED, Job, JobState, Share, Usage
from backend.model.nodes import Hardware
from backend.model.nodesets import fold
from backend.model.text import printable
from backend.store.change import Change
from backend.store.ledger import Ledger
from backend.tasks import Background

CGROUP_PATIENCE = 15.0  # seconds for which a running job may lack a cgroup


class Presence(Struct):
    jobs: dict[str, tuple[int, ...]]  # by label, the CPUs that it is confined to, if it is
    strange: list[str]  # cgroups among the scheduler's that fit no known layout


class _Greeting(Presence):
    hardware: Hardware


class Agents:
    def __init__(
        self, ledger: Ledger, fleet: Fleet, scheduler: Scheduler, final_usage: Callable[[int], Usage | None]
    ) -> None:
        self._ledger = ledger
        self._fleet = fleet
        self._scheduler = scheduler
        self.mirror = JobMirror(ledger, scheduler, self._amend, final_usage)
        self.expect: Callable[[str, Callable[[], bool]], None] = lambda number, done: None
        self.unknown_layouts: dict[str, str] = {}  # by node
        self._presence: dict[str, Presence] = {}
        self._stopping: set[int] = set()  # keys
        self._stopped: set[int] = set()
        self._missing_since: dict[int, float] = {}
        self._unsampled: set[int] = set()
        self._background = Background()
        fleet.provide("foreign", lambda node: {"scheduler": scheduler.kind})
        fleet.on_connect(self._greeted)
        fleet.on_disconnect(lambda node, reason: self._presence.pop(node, None))
        fleet.on_push("foreign", Presence, self._hear)

    def label(self, job: Job, node: str) -> str | None:
        present = self._presence[node].jobs if node in self._presence else {}
        return next((label for label in job.labels if label in present), None)

    async def run(self) -> None:
        try:
            while True:
                await asyncio.sleep(CGROUP_PATIENCE / 5)
                await self._find_unsampled()
        finally:
            await self._background.cancel()

    async def _greeted(self, node: str, answer: dict[str, Any]) -> None:
        greeting = convert(answer["foreign"], _Greeting, str_keys=True)

        def record(change: Change) -> None:
            if known := change.node(node):
                change.put_node(known, hardware=greeting.hardware)

        self._hear(node, greeting)
        await self._ledger.commit(record)

    def _hear(self, node: str, presence: Presence) -> None:
        before = self._presence[node].jobs if node in self._presence else {}
        self._presence[node] = presence
        changed = [label for label, cpus in presence.jobs.items() if before.get(label) != cpus]
        for label in presence.jobs.keys() - before.keys():
            self._expect(label, lambda job: job is not None and job.state in STARTED)
        for label in before.keys() - presence.jobs.keys():
            self._expect(label, lambda job: job is None or job.ended is not None or job.state in QUEUED)
        if changed:
            self._background.spawn(self.mirror.amend_again(changed))

    def _expect(self, label: str, done: Callable[[Job | None], bool]) -> None:
        if label.isalnum():
            self.expect(label, lambda: done(self.mirror.labelled(label)))

    def _amend(self, known: Job | None, job: Job) -> Job:
        if job.state not in STARTED:
            return job
        job = replace(job, shares=tuple(self._with_cpus(job, share) for share in job.shares))
        if job.key in self._unsampled:
            job = replace(job, reason=f"{job.reason}; not sampled: no cgroup found on {job.shares[0].node}")
        confirmed = job.key in self._stopped or (known is not None and known.state in FROZEN)
        if job.state is not JobState.SUSPENDED or confirmed:
            return job
        if not any(self.label(job, node) for node in job.nodes):
            return job  # no agent can tell, so the scheduler's word stands
        if job.key not in self._stopping:
            self._stopping.add(job.key)
            self._background.spawn(self._confirm_stop(job))
        return replace(job, state=JobState.RUNNING, reason="being suspended: its processes still run")

    def _with_cpus(self, job: Job, share: Share) -> Share:
        label = None if share.cpus else self.label(job, share.node)
        return replace(share, cpus=self._presence[share.node].jobs[label]) if label else share

    async def _confirm_stop(self, job: Job) -> None:
        try:
            while await self.lagging(job, stopped=True):
                sighting = self.mirror.sightings.get(job.labels[0])
                if job.key not in self._ledger.jobs or (sighting and sighting.job.state not in FROZEN):
                    return
            self._stopped.add(job.key)
            await self.mirror.amend_again(job.labels[:1])
        finally:
            self._stopping.discard(job.key)
            self._stopped.discard(job.key)

    async def lagging(self, job: Job, *, stopped: bool) -> list[str]:
        """Waits a second at most for the processes to stop or to run; returns the nodes where they do not."""
        answers = await self._ask(job, "await_stopped", stopped=stopped)
        return [node for node, reached in answers.items() if reached is False]

    def unwatched(self, job: Job) -> list[str]:
        return [node for node in job.nodes if node not in self._presence]

    async def memory_above(self, job: Job, limit: int) -> dict[str, int]:
        """By node, where it uses more than that."""
        answers = await self._ask(job, "memory_above", limit=limit)
        return {node: used for node, used in answers.items() if isinstance(used, int)}

    async def _ask(self, job: Job, op: str, **args: object) -> dict[str, object]:
        async def ask(node: str, label: str) -> tuple[str, object]:
            try:
                return node, await self._fleet.call(node, op, {"label": label, **args})
            except CorralError:
                return node, None

        labelled = ((node, self.label(job, node)) for node in job.nodes)
        return dict(await asyncio.gather(*(ask(node, label) for node, label in labelled if label)))

    def _lacking_cgroups(self) -> Iterable[Job]:
        for node in self._presence:
            for job in self._ledger.jobs_on(node):
                sighting = self.mirror.sightings.get(job.labels[0])
                expected = sighting and sighting.contained and job.state in STARTED
                if expected and job.shares[0].node == node and not self.label(job, node):
                    yield job

    async def _find_unsampled(self) -> None:
        now = time.monotonic()
        self._missing_since = {
            job.key: self._missing_since.get(job.key, now) for job in self._lacking_cgroups()
        }
        overdue = {key for key, since in self._missing_since.items() if now - since >= CGROUP_PATIENCE}
        changed, self._unsampled = overdue ^ self._unsampled, overdue
        nodes = {self._ledger.jobs[key].shares[0].node for key in overdue}
        nodes |= {node for node, presence in self._presence.items() if presence.strange}
        fresh = nodes - self.unknown_layouts.keys()
        self.unknown_layouts = {node: self._explain(node) for node in nodes}
        if changed:
            labels = [job.labels[0] for job in filter(None, map(self._ledger.job, changed))]
            self._background.spawn(self.mirror.amend_again(labels))
        if fresh:
            message = f"{fold(fresh)}: {self.unknown_layouts[min(fresh)]}"
            self._background.spawn(
                self._ledger.commit(
                    lambda change: change.event("UNKNOWN_CGROUP_LAYOUT", message, nodes=fresh)
                )
            )

    def _explain(self, node: str) -> str:
        strange = self._presence[node].strange
        if strange:
            return printable(f"unknown cgroup layout, such as {strange[0][:200]}: jobs there are not sampled")
        advice = self._scheduler.cgroup_advice
        return f"running jobs have no cgroup that corral knows, so they are not sampled: {advice}"
