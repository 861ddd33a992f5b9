"""Jobs and nodes as they are shown: the record joined with the latest samples."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable
from operator import attrgetter
from typing import Any

from backend.api.jobs import JobRow
from backend.api.nodes import NodeRow
from backend.clusters.base import Cluster
from backend.fleet.fleet import Fleet
from backend.model.jobs import ENDED, ON_NODES, Job, JobState
from backend.model.nodes import Node
from backend.server.healing import Healer
from backend.server.telemetry import Telemetry
from backend.store.change import Change
from backend.store.ledger import Ledger

Column = Callable[[Job], Any]

# Columns whose values change between commits.
LIVE_COLUMNS = frozenset(
    {"cpu", "cpu_fraction", "cpu_seconds", "mem", "mem_peak", "mem_fraction", "flags", "forecast", "stale"}
    | {"run_seconds", "time_left", "time_fraction"}
)
_AS_RECORDED = (
    *("key", "id", "name", "user", "queue", "state", "submitted", "scheduler_state", "array_size"),
    *("exit_status", "started", "ended", "resubmitted_as"),
)


class Rows:
    def __init__(
        self, ledger: Ledger, telemetry: Telemetry, fleet: Fleet, cluster: Cluster, healer: Healer
    ) -> None:
        self._ledger = ledger
        self._telemetry = telemetry
        self._fleet = fleet
        self._cluster = cluster
        self._healer = healer
        self._jobs_on: Counter[str] = Counter()
        self._holders: defaultdict[str, Counter[int]] = defaultdict(Counter)  # of each CPU
        self._unnamed_cpus: Counter[str] = Counter()  # held where a scheduler does not say which
        self.on_nodes = {key: job for key, job in ledger.jobs.items() if job.state in ON_NODES}
        for job in self.on_nodes.values():
            self._count(job, 1)
        ledger.listen(self._recount)
        # One value of a row, for sorting and filtering many jobs without making their rows.
        self.columns: dict[str, Column] = {name: attrgetter(name) for name in _AS_RECORDED} | {
            "reason": self._reason,
            "nodes": lambda job: job.nodes if job.shares else (),
            "node_count": lambda job: len(job.shares) or job.ask.nodes,
            "cpus": lambda job: job.cpu_count if job.shares else job.ask.cpus * job.ask.nodes,
            "mem_limit": attrgetter("ask.mem"),
            "time_limit": attrgetter("ask.time"),
            "words": _words,
            "cpu": self._sampled("cpu"),
            "mem": self._sampled("mem"),
            "forecast": self._sampled("forecast"),
            "cpu_seconds": self._tallied("cpu_seconds"),
            "mem_peak": self._tallied("mem_peak"),
            "cpu_fraction": _ratio(self._sampled("cpu"), attrgetter("cpu_count")),
            "mem_fraction": _ratio(self._sampled("mem_fullest_node"), attrgetter("ask.mem")),
            "run_seconds": _run_seconds,
            "time_left": _time_left,
            "time_fraction": _ratio(_run_seconds, attrgetter("ask.time")),
            "flags": self._flags,
            "stale": self._stale,
        }

    def job(self, job: Job, recent: bool = False) -> JobRow:
        """`recent` adds the values for sparklines."""
        row = JobRow(
            key=job.key,
            id=job.id,
            name=job.name,
            user=job.user,
            queue=job.queue,
            state=job.state,
            reason=self._reason(job),
            submitted=job.submitted,
            scheduler_state=job.scheduler_state,
            array_size=job.array_size,
            nodes=job.nodes,
            cpus=job.cpu_count,
            exit_status=job.exit_status,
            mem_limit=job.ask.mem,
            run_seconds=_run_seconds(job),
            time_limit=job.ask.time,
            time_left=_time_left(job),
            started=job.started,
            ended=job.ended,
            resubmitted_as=job.resubmitted_as,
            flags=self._flags(job),
            stale=self._stale(job),
        )
        live = self._telemetry.job(job.key) if job.state in ON_NODES else None
        if usage := live or job.usage:
            row.cpu_seconds, row.mem_peak = usage.cpu_seconds, usage.mem_peak
        if live:
            row.cpu, row.mem, row.forecast = live.cpu, live.mem, live.forecast
            row.mem_fraction = self.columns["mem_fraction"](job)
            if recent:
                row.cpu_recent, row.mem_recent = live.cpu_recent(), live.mem_recent()
        return row

    def node(self, node: Node) -> NodeRow:
        name, hardware, cause = node.name, node.hardware, node.verdict or node.drain
        live = self._telemetry.node(name)
        connected = self._fleet.connected(name)
        stale = not connected or bool(live and live.mem is not None and live.stale)
        return NodeRow(
            name=name,
            state=node.state,
            drained=node.drain is not None,
            reason=node.reason if node.verdicts or node.drain else "",
            containment=hardware.containment if hardware else None,
            lacks=hardware.lacks if hardware else (),
            scheduler_state=node.scheduler_state,
            actor=cause.actor if cause else None,
            since=cause.since if cause else None,
            jobs=self._jobs_on[name],
            cpus=len(hardware.cpus) if hardware else node.offered_cpus,
            cpus_taken=len(self._holders.get(name, ())) + self._unnamed_cpus[name],
            cpu=live.cpu if live else None,
            mem=live.mem if live else None,
            mem_total=(live.mem_total if live else None)
            or (hardware.memory if hardware else node.offered_memory),
            stale=stale,
            link_error=None if connected else self._fleet.error(name),
            healing=self._healer.is_healing(name),
        )

    def _reason(self, job: Job) -> str:
        if job.state is JobState.WAITING:
            queue = self._ledger.queues.get(job.queue)
            if queue and not queue.started:
                return f"queue {queue.name} is stopped" + (f": {queue.reason}" if queue.reason else "")
        return job.reason

    def _flags(self, job: Job) -> tuple[str, ...]:
        if job.state not in ON_NODES:
            return ()
        live = self._telemetry.job(job.key)
        flags = live.flags if live else ()
        if job.control.at_limit and "at-limit" not in flags:
            return *(flag for flag in flags if flag != "near-limit"), "at-limit"
        return flags

    def _stale(self, job: Job) -> bool:
        if self._cluster.stale:
            return job.state not in ENDED
        if job.state not in ON_NODES:
            return False
        for share in job.shares:
            if not self._fleet.connected(share.node):
                return True
        live = self._telemetry.job(job.key)
        # Before its first sample, its figures are unknown rather than old.
        return bool(live and live.stale and live.mem is not None)

    def _sampled(self, field: str) -> Column:
        live_of = self._telemetry.job

        def value(job: Job) -> Any:
            live = live_of(job.key) if job.state in ON_NODES else None
            return getattr(live, field) if live else None

        return value

    def _tallied(self, field: str) -> Column:
        live_of = self._telemetry.job

        def value(job: Job) -> Any:
            usage = (live_of(job.key) if job.state in ON_NODES else None) or job.usage
            return getattr(usage, field) if usage else None

        return value

    def _recount(self, change: Change) -> None:
        for key, job in change.jobs.items():
            if job.state in ON_NODES:
                self.on_nodes[key] = job
            else:
                self.on_nodes.pop(key, None)
            before = change.jobs_before[key]
            if before and held_nodes_stay(before, job):
                continue
            if before:
                self._count(before, -1)
            self._count(job, 1)

    def _count(self, job: Job, step: int) -> None:
        if job.state not in ON_NODES:
            return
        cpus_each = job.cpu_count // (len(job.shares) or 1)
        for share in job.shares:
            self._jobs_on[share.node] += step
            if not share.cpus:
                self._unnamed_cpus[share.node] += step * max(1, cpus_each)
            holders = self._holders[share.node]
            for cpu in share.cpus:
                holders[cpu] += step
                if not holders[cpu]:
                    del holders[cpu]


def held_nodes_stay(before: Job, after: Job) -> bool:
    same = before.shares == after.shares and before.cpu_count == after.cpu_count
    return same and (before.state in ON_NODES) == (after.state in ON_NODES)


def _ratio(part: Column, whole: Column) -> Column:
    def value(job: Job) -> float | None:
        used = part(job)
        return used / total if used is not None and (total := whole(job)) else None

    return value


def _words(job: Job) -> str:
    words = f"{job.id}\n{job.name}\n{job.user}\n{job.queue}"
    return "\n".join((words, *job.nodes)) if job.shares else words


def _run_seconds(job: Job) -> float | None:
    if job.started is None:
        return None
    if not job.pauses and job.ended is None:  # most jobs, and a sort asks each of them every second
        return max(0, int(1000 * (time.time() - job.started))) / 1000
    # Rounding hides the float noise that would make a suspended job's row differ each time.
    return round(job.run_seconds(time.time()) or 0.0, 3)


def _time_left(job: Job) -> float | None:
    if job.started is None or job.ask.time is None or job.state in ENDED:
        return None
    return max(0.0, job.ask.time - (_run_seconds(job) or 0.0))
