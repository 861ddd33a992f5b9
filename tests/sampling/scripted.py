"""Telemetry over a real ledger and database, fed by scripted nodes, so that a test can cover days."""

import asyncio
import time
from contextlib import aclosing, asynccontextmanager

import msgspec

from backend.agent.minutes import OpenMinute
from backend.clusters.base import Cluster
from backend.config.home import Home
from backend.config.schema import Config, Settings
from backend.fleet.reports import Report
from backend.model.callers import Caller
from backend.model.errors import CorralError
from backend.model.jobs import Ask, Job, JobState, Share
from backend.model.nodes import Node
from backend.server.history_requests import HistoryRequests
from backend.server.routes import Call
from backend.server.telemetry import Telemetry
from backend.store.ledger import Ledger

ADMIN = Caller(0, 0, "root", True)


def summarise(label, values, further=None):
    """The minutes that an agent would report, from {second: (cores, bytes)} and {second: {metric: value}}."""
    minutes = {}
    for second, (cpu, mem) in values.items():
        minute = minutes.setdefault(second // 60, OpenMinute(second - second % 60))
        more = [(label, further[second])] if further and second in further else []
        minute.records.append((second, {label: (cpu, mem, 0, 0, 0)}, more, ""))
    return [entry for minute in minutes.values() for entry in minute.summarise()]


class Site:
    """Stands in for the fleet and for the cluster."""

    kind = "native"
    find_job, visible_job = Cluster.find_job, Cluster.visible_job

    def __init__(self, ledger, folder):
        self.ledger, self.settings = ledger, Settings(Config())
        self.listeners, self.labels, self.hidden = {}, {}, set()
        self.telemetry = Telemetry(self.settings, Home(folder), ledger, self, self)
        self._routes = HistoryRequests(self.settings, ledger, self, self, self.telemetry).routes()

    def provide(self, part, settings_for):
        pass

    def on_connect(self, listener):
        self.greet = listener

    def on_push(self, kind, type, listener):
        self.listeners[kind] = msgspec.json.Decoder(type).decode, listener

    on_report = on_push

    def connected(self, node):
        return False

    async def call(self, node, *_, **__):
        raise CorralError(f"{node} is scripted, and answers nothing")

    def job_of(self, node, label):
        return self.ledger.job(self.labels.get((node, label), 0))

    async def find_job_of(self, node, label):
        return self.job_of(node, label)

    def refusals(self, caller):
        return {}

    def may_see(self, caller, job):
        return job.id not in self.hidden

    async def add_job(self, nodes, started, ended=None, **fields):
        def decide(change):
            change.last_job = key = change.last_job + 1
            job = Job(
                **{"user": "ana", "ask": Ask(nodes=len(nodes)), **fields},
                key=key,
                id=str(key),
                name="fit",
                uid=1,
                queue="default",
                state=JobState.TERMINATED if ended else JobState.RUNNING,
                reason="",
                submitted=started,
                started=started,
                ended=ended,
                shares=tuple(Share(node, (0,)) for node in nodes),
            )
            change.put_job(job)
            for node in nodes:
                change.put_node(Node(name=node))
                self.labels[node, job.id] = key
            return job

        return await self.ledger.commit(decide)

    def push(self, node, jobs, at=None):
        """`jobs` is {label: (cores, bytes)}."""
        rows = [(label, round(cpu * 1000), mem, 5000, mem) for label, (cpu, mem) in jobs.items()]
        decode, listener = self.listeners["tick"]
        listener(node, decode(msgspec.json.encode([at or time.time(), 1500, 1 << 30, 1 << 34, "P-o", rows])))

    async def report(self, node, minutes):
        decode, listener = self.listeners["samples"]
        await listener(
            node, Report("boot", 1, decode(msgspec.json.encode({"minutes": minutes})), time.time())
        )

    def stream(self, request):
        return aclosing(self._routes[type(request)](Call(ADMIN), request))

    async def ask(self, request):
        async with self.stream(request) as items:
            return [item async for item in items]

    async def sql(self, query):
        async with self.ledger.database.connection() as conn:
            return await (await conn.execute(query)).fetchall()


@asynccontextmanager
async def scripted_site(database, folder):
    ledger = await Ledger.open(database)
    site = Site(ledger, folder)
    tasks = [asyncio.create_task(work) for work in (ledger.run(), site.telemetry.store.run())]
    try:
        yield site
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        await ledger.close()
