"""Answers requests for graphs, stored samples, a stream of samples, and a job's processes."""

import asyncio
import math
import time
from collections.abc import AsyncIterator
from contextlib import suppress

from backend.agent.samples import METRICS
from backend.api.history import Graphs, ListSamples, Monitor, MonitorTick, Sample, ShowGraphs
from backend.api.jobs import ListProcesses, Process, Processes
from backend.clusters.base import Cluster
from backend.config.schema import Settings
from backend.fleet.fleet import Fleet
from backend.model.errors import CorralError, UsageError
from backend.model.jobs import ENDED, ON_NODES, Job
from backend.server.allowance import callers_turn, start_metered
from backend.server.graphs import Graph
from backend.server.routes import Call, Routes
from backend.server.sample_pages import SamplePages
from backend.server.sample_source import Source
from backend.server.series import CPU, LIVE_SECONDS, present
from backend.server.telemetry import Telemetry
from backend.store.database import DatabaseAway
from backend.store.ledger import Ledger

MOST_POINTS = 4000
MOST_METRICS = 16
LONGEST_SPAN = 20 * 365 * 24 * 3600
MONITOR_TIMEOUT = 10.0  # seconds of silence after which a node has timed out
_MOST_NODES_ASKED = 64  # for further metrics, at each tick of a monitor
_FIRST_FRAME = 0.5  # seconds that a live graph waits for its past
_PROCESS_TIMEOUT = 5.0

ProcessRow = tuple[int, int, str, str, float | None, int]


class HistoryRequests:
    def __init__(
        self, settings: Settings, ledger: Ledger, fleet: Fleet, cluster: Cluster, telemetry: Telemetry
    ) -> None:
        self._settings, self._ledger, self._fleet = settings, ledger, fleet
        self._cluster, self._telemetry = cluster, telemetry

    def routes(self) -> Routes:
        return {
            ShowGraphs: self._show_graphs,
            ListSamples: self._list_samples,
            Monitor: self._monitor,
            ListProcesses: self._list_processes,
        }

    async def _show_graphs(self, call: Call, request: ShowGraphs) -> AsyncIterator[Graphs]:
        _check_graphs(request)
        job = None if request.job is None else await self._cluster.visible_job(call.caller, request.job)
        if request.node is not None and request.node not in (job.nodes if job else self._ledger.nodes):
            raise CorralError(f"{f'job {job.id} has' if job else 'there is'} no node {request.node[:80]!r}")
        graph = Graph(request, self._source(job), self._ledger.database, self._settings.config.history)
        if not request.follow or request.end is not None:
            try:
                await graph.load()
            except DatabaseAway:
                if not graph.is_all_live:
                    raise
            await callers_turn()
            yield graph.draw()
            return
        loaded = asyncio.Event()
        loading = start_metered(_keep_loading(graph, loaded))
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(_FIRST_FRAME):
                    await loaded.wait()
            sent = None
            while not loading.done():
                await callers_turn()
                if (graphs := graph.draw()) != sent:
                    yield (sent := graphs)
                await asyncio.sleep(1.02 - time.time() % 1)
            loading.result()
        finally:
            loading.cancel()

    async def _list_samples(self, call: Call, request: ListSamples) -> AsyncIterator[list[Sample]]:
        job = await self._cluster.visible_job(call.caller, request.id)
        _check_time("since", request.since)
        empty = True
        if job.shares and job.started:
            pages = SamplePages(
                self._source(job), job.nodes, self._ledger.database, self._settings.config.history
            )
            async for page in pages.read(request.since or 0, request.per_minute):
                empty = False
                yield page
                await asyncio.sleep(0)
        if empty:
            yield []

    async def _monitor(self, call: Call, request: Monitor) -> AsyncIterator[MonitorTick]:
        if not math.isfinite(request.period):
            raise UsageError("the period must be a number of seconds")
        period = max(1, round(min(request.period, LONGEST_SPAN)))
        job = await self._cluster.visible_job(call.caller, request.id)
        if job.state not in ON_NODES:
            raise CorralError(f"job {job.id} has no nodes now: it is {job.state}")
        source, began = self._source(job), time.monotonic()
        ended = asyncio.create_task(self._ledger.wait_for(job.key, lambda job: job.state not in ON_NODES))
        try:
            due = int(time.time())
            while not ended.done():
                tick = await self._monitor_tick(source, job.nodes, period, began)
                if tick.samples or tick.silent:
                    yield tick
                due = max(due + (period if tick.samples else 1), int(time.time()) + 1)
                await asyncio.wait([ended], timeout=min(period + 1, due + 0.02 - time.time()))
        finally:
            ended.cancel()

    async def _monitor_tick(self, source: Source, nodes: list[str], period: int, began: float) -> MonitorTick:
        end, now = int(time.time()), time.monotonic()
        feeds = {node: feed for node in nodes if (feed := source.feed(node)) and not feed.stale}
        asked = list(feeds) if len(nodes) <= _MOST_NODES_ASKED else []
        others = await source.ask(asked, "latest", dict[str, float], timeout=0.5)
        samples = []
        for node, feed in feeds.items():
            cores = present(feed.ring.read(CPU, end - min(period, LIVE_SECONDS), end))
            cpu = round(sum(cores) / len(cores), 3) if cores else feed.cpu
            if cpu is not None or feed.mem is not None:
                samples.append(
                    Sample(time=end, node=node, cpu=cpu, mem=feed.mem, others=others.get(node, {}))
                )
        heard = {node: live.heard for node in nodes if (live := self._telemetry.node(node))}
        silent = [node for node in nodes if now - heard.get(node, began) > MONITOR_TIMEOUT]
        return MonitorTick(samples=samples, silent=silent)

    async def _list_processes(self, call: Call, request: ListProcesses) -> AsyncIterator[Processes]:
        source = self._source(await self._cluster.visible_job(call.caller, request.id))
        while job := source.job:
            began = time.monotonic()
            nodes = job.nodes if job.state in ON_NODES else []
            answers: dict[str, list[ProcessRow]] = await source.ask(
                nodes, "processes", list[ProcessRow], _PROCESS_TIMEOUT
            )
            yield Processes(
                processes=[
                    Process(node=node, pid=pid, ppid=ppid, name=name, state=state, cpu=cpu, rss=rss)
                    for node in nodes
                    for pid, ppid, name, state, cpu, rss in answers.get(node, ())
                ],
                unreachable=[node for node in nodes if node not in answers and self._has_job(job, node)],
            )
            if not request.follow or job.state in ENDED:
                return
            # A job on many nodes is asked less often, so that one viewer cannot keep the server busy.
            await asyncio.sleep(max(1 + len(nodes) / 200 - (time.monotonic() - began), 0.2))

    def _has_job(self, job: Job, node: str) -> bool:
        return not self._fleet.connected(node) or self._cluster.label(job, node) is not None

    def _source(self, job: Job | None) -> Source:
        return Source(self._telemetry, self._fleet, self._cluster, job)


async def _keep_loading(graph: Graph, loaded: asyncio.Event) -> None:
    while True:
        await callers_turn()
        try:
            await graph.load()
            pause = graph.load_every
        except DatabaseAway:
            pause = 2
        loaded.set()
        await asyncio.sleep(pause)


def _check_graphs(request: ShowGraphs) -> None:
    if request.job is None and request.node is None:
        raise UsageError("a graph needs a job or a node")
    if not 1 <= request.points <= MOST_POINTS:
        raise UsageError(f"a graph has from 1 to {MOST_POINTS} points")
    if not 1 <= request.span <= LONGEST_SPAN:
        raise UsageError("a graph spans from one second to 20 years")
    if len(request.metrics) > MOST_METRICS:
        raise UsageError(f"ask for at most {MOST_METRICS} metrics at once")
    _check_time("end", request.end)
    for metric in request.metrics:
        if metric not in METRICS and not ("." in metric and len(metric) <= 128 and metric.isprintable()):
            raise UsageError(
                f"there is no metric {metric[:40]!r}; use SENSOR.NAME or one of {', '.join(METRICS)}"
            )


def _check_time(name: str, value: float | None) -> None:
    if value is not None and not 0 <= value < 1 << 32:
        raise UsageError(f"{name} must be a time between 1970 and 2106")
