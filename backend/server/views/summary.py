"""The cluster's totals, its queues, and what needs attention now."""

from collections import Counter
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Iterator
from typing import Literal

from msgspec.structs import replace

from backend.api.nodes import ListQueues, NodeRow, QueueRow
from backend.api.server import Alert, Summary, WatchSummary
from backend.clusters.base import Cluster
from backend.model.callers import Caller
from backend.model.jobs import FROZEN, ON_NODES, QUEUED, JobState
from backend.model.nodes import NodeState
from backend.model.nodesets import fold
from backend.model.units import count_of
from backend.server.routes import Call, Routes
from backend.server.rows import Rows
from backend.server.views.access import must_be_open
from backend.server.views.flagged import Flagged
from backend.server.views.orderings import Orderings, Spec
from backend.server.views.pulse import Pulse
from backend.store.change import Change
from backend.store.ledger import Ledger

Level = Literal["warning", "critical"]

_GAP = 0.1
_JOB_ALERTS: dict[str, tuple[Level, str]] = {
    "at-limit": ("critical", "at the memory limit"),
    "near-limit": ("warning", "near the memory limit"),
    "idle": ("warning", "idle"),
}


class Summaries:
    def __init__(
        self,
        rows: Rows,
        ledger: Ledger,
        cluster: Cluster,
        orderings: Orderings,
        pulse: Pulse,
        node_table: Callable[[], dict[str, NodeRow]],
    ) -> None:
        self._ledger = ledger
        self._cluster = cluster
        self._orderings = orderings
        self._pulse = pulse
        self._node_table = node_table
        self._of_nodes: tuple[dict[str, NodeRow], Summary] | None = None
        self._flagged = Flagged(rows, pulse)
        self._shared: dict[tuple[Caller | None, bool, bool], Summary] = {}
        self._shared_at = -1
        ledger.listen(self._note)

    def routes(self) -> Routes:
        return {WatchSummary: self._watch, ListQueues: self._queues}

    def _note(self, change: Change) -> None:
        self._shared.clear()
        self._flagged.note(change)

    async def _watch(self, call: Call, request: WatchSummary) -> AsyncIterator[Summary]:
        async for summary in self._pulse.changes(lambda: self._summary(call.caller), _GAP):
            yield summary

    def _summary(self, caller: Caller) -> Summary:
        if self._shared_at != self._pulse.beat:
            self._shared, self._shared_at = {}, self._pulse.beat
        refusals = self._cluster.refusals(caller)
        nodes, queues = "see-nodes" not in refusals, "see-queues" not in refusals
        audience = (self._orderings.viewer(caller), nodes, queues)
        if audience not in self._shared:
            self._shared[audience] = self._make_summary(caller, nodes, queues)
        return self._shared[audience]

    def _make_summary(self, caller: Caller, nodes: bool, queues: bool) -> Summary:
        jobs: Counter[JobState] = Counter()
        for (_, _, state, size), count in self._orderings.get(Spec(), caller).kinds.items():
            jobs[state] += count * size
        of_nodes = self._node_summary() if nodes else _summed([])
        alerts = [*of_nodes.alerts, *self._job_alerts(caller), *(self._queue_alerts() if queues else ())]
        return replace(
            of_nodes,
            jobs={str(state): jobs[state] for state in JobState if jobs[state]},
            alerts=sorted(alerts, key=lambda alert: alert.level != "critical"),
            banner=self._ledger.database.trouble or self._ledger.away or self._cluster.stale,
        )

    def _job_alerts(self, caller: Caller) -> Iterator[Alert]:
        self._flagged.update()
        select = self._orderings.selector((), caller)
        for flag, (level, what) in _JOB_ALERTS.items():
            if jobs := select(self._flagged.jobs(flag)):
                who = count_of(len(jobs), "job") if len(jobs) > 1 else f"job {jobs[0].id}"
                paused = "paused " if flag == "at-limit" and all(job.state in FROZEN for job in jobs) else ""
                yield Alert(level=level, text=f"{who} {paused}{what}", view="jobs", filter=flag)

    def _queue_alerts(self) -> Iterator[Alert]:
        stopped = sorted(queue.name for queue in self._ledger.queues.values() if not queue.started)
        if stopped:
            which = count_of(len(stopped), "queue") if stopped[1:] else f"queue {stopped[0]}"
            yield Alert(level="warning", text=f"{which} stopped", view="queues")

    def _node_summary(self) -> Summary:
        table = self._node_table()
        if self._of_nodes is None or self._of_nodes[0] is not table:
            self._of_nodes = (table, _summed(table.values()))
        return self._of_nodes[1]

    async def _queues(self, call: Call, request: ListQueues) -> AsyncIterator[list[QueueRow]]:
        must_be_open(self._cluster, call.caller, "see-queues")
        async for queues in self._pulse.changes(lambda: self._queue_rows(call.caller), _GAP):
            yield queues
            if not request.follow:
                return

    def _queue_rows(self, caller: Caller) -> list[QueueRow]:
        waiting: Counter[str] = Counter()
        running: Counter[str] = Counter()
        for (_, queues, state, size), count in self._orderings.get(Spec(), caller).kinds.items():
            for name in queues.split(","):  # a Slurm job may wait in several partitions
                waiting[name] += count * size * (state in QUEUED)
                running[name] += count * size * (state in ON_NODES)
        return [
            QueueRow(
                name=queue.name,
                started=queue.started,
                reason=queue.reason,
                priority=queue.priority,
                scheduler_state=queue.scheduler_state,
                waiting=waiting[queue.name],
                running=running[queue.name],
            )
            for queue in sorted(self._ledger.queues.values(), key=lambda q: (-q.priority, q.name))
        ]


def _summed(rows: Collection[NodeRow]) -> Summary:
    states = Counter(row.state for row in rows)
    cpu = [row.cpu for row in rows if row.cpu is not None and not row.stale]
    mem = [row.mem for row in rows if row.mem is not None and not row.stale]
    return Summary(
        jobs={},
        nodes={str(state): states[state] for state in NodeState if states[state]},
        drained=sum(row.drained for row in rows),
        cpus=sum(row.cpus or 0 for row in rows),
        cpus_taken=sum(row.cpus_taken for row in rows),
        cpu=round(sum(cpu), 2) if cpu else None,
        mem=sum(mem) if mem else None,
        mem_total=sum(row.mem_total or 0 for row in rows),
        alerts=list(_node_alerts(rows)),
        banner=None,
    )


def _node_alerts(rows: Iterable[NodeRow]) -> Iterator[Alert]:
    """Absent and drained nodes are out on purpose, so they need no attention."""
    names: dict[str, list[str]] = {"suspected": [], "dead": [], "unreachable": []}
    for row in rows:
        if row.state is NodeState.ALIVE:
            if row.link_error:
                names["unreachable"].append(row.name)
        elif row.state is not NodeState.ABSENT:
            names[row.state.lower()].append(row.name)
    for what, nodes in names.items():
        if nodes:
            folded = fold(nodes) if len(nodes) <= 8 else ""
            which = folded if 0 < len(folded) <= 24 else count_of(len(nodes), "node")
            level: Level = "critical" if what == "suspected" else "warning"
            yield Alert(level=level, text=f"{which} {what}", view="nodes", filter=what)
