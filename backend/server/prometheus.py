"""Serves the latest samples at /metrics, where the configuration asks for it."""

import asyncio
import logging
from collections import Counter, defaultdict
from contextlib import suppress

from backend.clusters.base import Cluster
from backend.config.schema import Settings
from backend.model.callers import Caller
from backend.model.errors import CorralError
from backend.model.jobs import ENDED, JobState
from backend.model.nodes import NodeState
from backend.server.telemetry import Telemetry
from backend.store.ledger import Ledger

log = logging.getLogger(__name__)

_ANYONE = Caller(uid=-1, gid=-1, name="", admin=False)
_MOST_CLIENTS = 16
_TIMEOUT = 10.0
_ROWS_A_TURN = 500  # before other tasks get the loop
_HELP = {
    "database_up": "Whether the database can be written.",
    "jobs": "Unfinished jobs.",
    "nodes": "Nodes.",
    "nodes_drained": "Drained nodes.",
    "node_up": "Whether the node's agent is answering.",
    "node_in_service": "Whether the node is Alive and not drained.",
    "node_cpu_cores": "Cores in use.",
    "node_memory_bytes": "Anonymous and shared memory in use.",
    "node_memory_size_bytes": "Memory installed.",
    "job_cpus": "CPUs held, over all the job's nodes.",
    "job_cpu_cores": "Cores in use, over all the job's nodes.",
    "job_cpu_seconds_total": "CPU time used.",
    "job_memory_bytes": "Anonymous and shared memory in use, over all the job's nodes.",
    "job_memory_limit_bytes": "The memory limit, over all the job's nodes.",
}
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n"})


def _labels(**values: str) -> str:
    return "{" + ",".join(f'{name}="{value.translate(_ESCAPES)}"' for name, value in values.items()) + "}"


class Prometheus:
    def __init__(self, settings: Settings, ledger: Ledger, cluster: Cluster, telemetry: Telemetry) -> None:
        self._settings, self._ledger, self._cluster, self._telemetry = settings, ledger, cluster, telemetry
        self._clients = 0

    async def run(self) -> None:
        """Follows the configuration, and keeps trying a port that is taken."""
        last_complaint = None
        while True:
            config = self._settings.config.prometheus
            server = None
            try:
                if address := config.address():
                    server = await asyncio.start_server(self._serve, *address, limit=8192)
            except (OSError, ValueError) as error:
                complaint = f"cannot listen on {config.listen} for Prometheus: {error}"
                if complaint != last_complaint:
                    await self._complain(complaint)
                last_complaint = complaint
                await asyncio.sleep(5)
                continue
            last_complaint = None
            try:
                while self._settings.config.prometheus == config:
                    await asyncio.sleep(1)
            finally:
                if server:
                    server.close()

    async def render(self) -> bytes:
        """What is unknown or stale is left out."""
        lines: dict[str, list[str]] = defaultdict(list)

        def add(labels: str, **values: float | None) -> None:
            for name, value in values.items():
                if value is not None:
                    number = int(value) if isinstance(value, bool) else value
                    lines[name].append(f"corral_{name}{labels} {number}\n")

        jobs, nodes = list(self._ledger.jobs.values()), list(self._ledger.nodes.values())
        add("", database_up=not self._ledger.away, nodes_drained=sum(bool(node.drain) for node in nodes))
        job_states: Counter[JobState] = Counter()
        node_states = Counter(node.state for node in nodes)
        for node in [] if "see-nodes" in self._cluster.refusals(_ANYONE) else nodes:
            labels, live = _labels(node=node.name), self._telemetry.node(node.name)
            add(labels, node_up=bool(live and not live.stale), node_in_service=node.in_service)
            if live and not live.stale:
                add(labels, node_cpu_cores=live.cpu, node_memory_bytes=live.mem)
                add(labels, node_memory_size_bytes=live.mem_total)
        for count, job in enumerate(jobs, 1):
            job_states[job.state] += job.array_size
            used = self._telemetry.job(job.key)
            if used and not used.stale and self._cluster.may_see(_ANYONE, job):
                add(
                    _labels(job_id=job.id, user=job.user, queue=job.queue),
                    job_cpus=job.cpu_count,
                    job_cpu_cores=used.cpu,
                    job_cpu_seconds_total=used.cpu_seconds,
                    job_memory_bytes=used.mem,
                    job_memory_limit_bytes=job.ask.mem and job.ask.mem * len(job.shares),
                )
            if count % _ROWS_A_TURN == 0:
                await asyncio.sleep(0)
        for job_state in JobState:
            if job_state not in ENDED:
                add(_labels(state=job_state), jobs=job_states[job_state])
        for node_state in NodeState:
            add(_labels(state=node_state), nodes=node_states[node_state])
        return "".join(
            f"# HELP corral_{name} {text}\n"
            f"# TYPE corral_{name} {'counter' if name.endswith('_total') else 'gauge'}\n"
            + "".join(lines[name])
            for name, text in _HELP.items()
        ).encode()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._clients += 1
        try:
            with suppress(OSError, EOFError, asyncio.LimitOverrunError):
                if self._clients <= _MOST_CLIENTS:
                    async with asyncio.timeout(_TIMEOUT):
                        writer.write(await self._answer(await reader.readuntil(b"\r\n\r\n")))
                        writer.close()
                        await writer.wait_closed()
        finally:
            self._clients -= 1
            writer.transport.abort()

    async def _answer(self, request: bytes) -> bytes:
        method, _, rest = request.partition(b" ")
        if rest.partition(b" ")[0].partition(b"?")[0] != b"/metrics":
            status, body = "404 Not Found", b"the metrics are at /metrics\n"
        elif method not in (b"GET", b"HEAD"):
            status, body = "405 Method Not Allowed\r\nAllow: GET, HEAD", b"use GET\n"
        else:
            status, body = "200 OK", await self.render()
        head = (
            f"HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n"
            f"Content-Length: {len(body)}\r\nConnection: close\r\n\r\n"
        )
        return head.encode() + (b"" if method == b"HEAD" else body)

    async def _complain(self, message: str) -> None:
        log.error("%s", message)
        with suppress(CorralError):
            await self._ledger.commit(lambda change: change.event("PROMETHEUS_FAILED", message))
