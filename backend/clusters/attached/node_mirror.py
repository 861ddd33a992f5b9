"""Keeps the ledger's nodes and queues equal to the scheduler's, and copies its event log."""

import asyncio
from collections import defaultdict
from functools import partial

from backend.clusters.attached.commands import chunks
from backend.clusters.attached.scheduler import HEALTH_DRAIN, LogEntry, NodeReport, Scheduler, itself
from backend.clusters.targets import job_if_known
from backend.model.jobs import Job
from backend.model.nodes import Drain, Node, NodeState, Queue, Source, Verdict
from backend.model.nodesets import fold
from backend.store.change import Change
from backend.store.ledger import Ledger

_NODES_A_COMMIT = 1000
_LOG_POSITION = "scheduler-log"
_PATIENCE = 15.0


class NodeMirror:
    def __init__(self, ledger: Ledger, scheduler: Scheduler) -> None:
        self._ledger = ledger
        self._scheduler = scheduler
        self.reports: dict[str, NodeReport] = {}
        self.requests: dict[str, tuple[str, str]] = {}  # actor and reason of a command under way, by node
        self._reading = asyncio.Lock()

    async def read(self) -> None:
        async with self._reading:
            reports, queues = await self._scheduler.read_nodes()
            changed = [report for report in reports if report != self.reports.get(report.name)]
            for some in chunks(changed, _NODES_A_COMMIT):
                await self._ledger.commit(partial(self._record_nodes, some))
            self.reports = {report.name: report for report in reports}
            await self._ledger.commit(partial(self._record_rest, queues))

    def _record_nodes(self, reports: list[NodeReport], change: Change) -> None:
        news = defaultdict(list)
        routine = set()  # power saving turns nodes off and on all day
        for report in reports:
            before = change.node(report.name)
            node = self._record_node(change, before or Node(name=report.name), report)
            for piece in _news(before, node, self._actor(report, by_hand=False)) if before else ():
                news[piece].append(node.name)
            if report.booting or self.reports.get(report.name, report).booting:
                routine.add(report.name)
        for (type, message, actor), names in news.items():
            change.event(type, message, nodes=names, actor=actor)
            if told := set(names) - routine:
                change.notify("nodes changed state", f"{fold(told)}: {message}", nodes=sorted(told))

    def _actor(self, report: NodeReport, *, by_hand: bool) -> str:
        if report.name in self.requests:
            return self.requests[report.name][0]
        kind = self._scheduler.kind
        return (report.actor or f"{kind} admin") if by_hand else kind

    def _record_node(self, change: Change, node: Node, report: NodeReport) -> Node:
        """OAR keeps no reasons, so those given through corral are kept here for as long as they apply."""
        actor = self._actor(report, by_hand=report.reason != "")
        if _is_found_faulty(report):
            actor = itself(self._scheduler.kind)
        asked = self.requests.get(node.name, ("", ""))[1]
        verdicts = [verdict for verdict in node.verdicts if verdict.source is not Source.SCHEDULER]
        earlier = {(v.state, v.cpus): v for v in node.verdicts if v.source is Source.SCHEDULER}
        whole = [] if report.state is NodeState.ALIVE else [(report.state, ())]
        for state, cpus in (*whole, *report.cpus_out):
            old = earlier.get((state, cpus))
            reason = report.reason or asked or f"{self._scheduler.name} says {report.word}"
            since = report.since or change.now
            new = Verdict(
                source=Source.SCHEDULER, state=state, reason=reason, actor=actor, since=since, cpus=cpus
            )
            verdicts.append(old if old and report.reason in (None, old.reason) else new)
        drain = node.drain if report.drained else None
        if report.drained and (drain is None or report.reason not in (None, drain.reason)):
            reason = report.reason or asked or f"drained in {self._scheduler.name}"
            actor = self._actor(report, by_hand=True)
            drain = Drain(reason=reason, actor=actor, since=report.drained_since or change.now)
        return change.put_node(
            node,
            verdicts=tuple(verdicts),
            drain=drain,
            scheduler_state=report.word,
            offered_cpus=report.cpus,
            offered_memory=report.memory,
        )

    def _record_rest(self, queues: list[Queue], change: Change) -> None:
        for name in self._ledger.nodes.keys() - self.reports.keys():
            change.nodes[name] = None
        for name in self._ledger.queues.keys() - {queue.name for queue in queues}:
            change.queues[name] = None
        for queue in queues:
            before = change.queue(queue.name)
            change.put_queue(queue)
            if before and before.started != queue.started:
                text = f"queue {queue.name} is {queue.scheduler_state}"
                type = "QUEUES_STARTED" if queue.started else "QUEUES_STOPPED"
                change.event(type, text, actor=self._scheduler.kind)
                if not queue.started:
                    change.notify("a queue was stopped", text)

    async def copy_log(self) -> None:
        async with self._reading:
            entries = await self._scheduler.read_log(self._ledger.marked(_LOG_POSITION))
            if entries:
                named = {entry.job for entry in entries if entry.job}
                jobs = {id: await job_if_known(self._ledger, id) for id in named}
                await self._ledger.commit(partial(self._record_log, entries, jobs))

    def _record_log(self, entries: list[LogEntry], jobs: dict[str, Job | None], change: Change) -> None:
        for entry in entries:
            job = jobs.get(entry.job or "")
            if entry.job and job is None and entry.time > change.now - _PATIENCE:
                return  # the next listing will bring its job
            actor = self._scheduler.kind
            change.event(entry.type, entry.message, job=job, nodes=entry.nodes, actor=actor, time=entry.time)
            change.mark(_LOG_POSITION, entry.number)


def _is_found_faulty(report: NodeReport) -> bool:
    """Slurm takes no state from an admin without a reason, which replaces that of corral's drain."""
    unexplained = report.reason == "" or (report.reason or "").startswith(HEALTH_DRAIN)
    return report.own_doing or (report.state is NodeState.SUSPECTED and unexplained)


def _news(before: Node, after: Node, lifter: str) -> list[tuple[str, str, str]]:
    """The type, message and actor of each event."""
    news = []
    old, new = before.verdict_of(Source.SCHEDULER), after.verdict_of(Source.SCHEDULER)
    if new and new.state is not (old and old.state):
        news.append(("NODE_STATE_CHANGED", f"{new.state}: {new.reason}", new.actor))
    elif old and not new:
        news.append(("NODE_STATE_CHANGED", "Alive", lifter))
    if after.drain and after.drain != before.drain:
        news.append(("NODE_DRAINED", f"drained: {after.drain.reason}", after.drain.actor))
    elif before.drain and not after.drain:
        news.append(("NODE_UNDRAINED", "undrained", lifter))
    return news
