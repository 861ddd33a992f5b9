"""The views on a real ledger, database and telemetry, with made-up jobs and samples in place of nodes."""

import asyncio
import time
from contextlib import aclosing, asynccontextmanager
from types import SimpleNamespace

from backend.clusters.base import Cluster
from backend.config import schema
from backend.config.home import Home
from backend.model.callers import Caller
from backend.model.errors import CorralError
from backend.model.jobs import ENDED, QUEUED, Job, JobState, Share
from backend.model.nodes import Cpu, Hardware, Node, Queue
from backend.server.routes import Call
from backend.server.rows import Rows
from backend.server.sample_messages import JobTick, Tick
from backend.server.telemetry import Telemetry
from backend.server.views import Views
from backend.store.ledger import Ledger
from tests.support.waiting import PATIENCE

G = 1 << 30
ADMIN = Caller(0, 0, "root", admin=True)
ANA = Caller(1001, 1001, "ana", admin=False)
UIDS = {"ana": 1001, "bob": 1002}


class StageCluster(Cluster):
    kind = "native"
    private = False  # as under Slurm's PrivateData
    start = run = act_on_jobs = act_on_nodes = set_queues = None

    def job_of(self, node, label):
        return self.ledger.job_with_id(label)

    def label(self, job, node):
        return job.id

    def hides_jobs_from(self, caller):
        return self.private and not caller.admin

    def may_see(self, caller, job):
        return not self.private or caller.owns(job.uid)


class StageFleet:
    def __init__(self):
        self.cut = set()
        self.pushes = {}
        self.provide = self.on_connect = self.on_report = lambda *args: None

    def on_push(self, kind, type, listener):
        self.pushes[kind] = listener

    def connected(self, node):
        return node not in self.cut

    async def call(self, node, *args, **options):
        raise CorralError(f"{node} is made up")

    def error(self, node):
        return "no route to host"


def make_job(key, state=JobState.RUNNING, on=("n1",), user="ana", **fields):
    now = time.time()
    defaults = {
        "id": str(key),
        "name": f"job{key}",
        "uid": UIDS.get(user, 2000),
        "queue": "default",
        "reason": "",
        "submitted": now - 1000,
        "started": None if state in QUEUED else now - 100,
        "ended": now if state in ENDED else None,
        "shares": () if state in QUEUED else tuple(Share(node, (key % 8,)) for node in on),
    }
    return Job(key=key, state=state, user=user, **defaults | fields)


class Stage:
    """The views' clock stands still until `tick`, unless `views.run()` is started."""

    def __init__(self, ledger):
        self.ledger = ledger
        self.cluster, self.fleet = StageCluster(ledger), StageFleet()
        settings = schema.Settings(schema.Config())
        self.telemetry = Telemetry(settings, Home("unused"), ledger, self.fleet, self.cluster)
        healer = SimpleNamespace(is_healing=lambda node: False)
        self.rows = Rows(ledger, self.telemetry, self.fleet, self.cluster, healer)
        self.views = Views(self.rows, ledger, self.telemetry, self.cluster)
        self.tick = self.views.pulse.advance

    async def add_nodes(self, names, cpus=8):
        hardware = Hardware(cpus=tuple(Cpu(n, n, 0, 0, (0,)) for n in range(cpus)), memory=64 * G)

        def add(change):
            change.put_queue(Queue(name="default"))
            for name in names:
                change.put_node(Node(name=name, hardware=hardware))

        await self.ledger.commit(add)

    async def put(self, *jobs):
        def add(change):
            for job in jobs:
                change.put_job(job)
                change.last_job = max(change.last_job, job.key)

        await self.ledger.commit(add)

    async def move(self, key, state, **fields):
        await self.ledger.commit(lambda change: change.move_job(change.job(key), state, "", **fields))

    def sample(self, node, jobs):
        """`jobs` maps a key to its cores and bytes."""
        ticks = [JobTick(str(key), int(cpu * 1000), mem, 50_000, mem) for key, (cpu, mem) in jobs.items()]
        cpu, mem = sum(tick.millicores for tick in ticks), sum(tick.mem for tick in ticks)
        self.fleet.pushes["tick"](node, Tick(time.time(), cpu, mem, 64 * G, "", ticks))

    def stream(self, request, caller=ADMIN):
        return aclosing(self.views.routes()[type(request)](Call(caller), request))

    async def first(self, request, caller=ADMIN, where=lambda item: True):
        async with self.stream(request, caller) as items:
            return await until(items, where)

    async def listed(self, request, caller=ADMIN):
        async with self.stream(request, caller) as pages:
            return [row async for page in pages for row in page]


async def until(items, wanted=lambda item: True):
    async with asyncio.timeout(PATIENCE):
        async for item in items:
            if wanted(item):
                return item
    raise AssertionError("the stream ended")


@asynccontextmanager
async def open_stage(database):
    ledger = await Ledger.open(database)
    writing = asyncio.create_task(ledger.run())
    stage = Stage(ledger)
    try:
        yield stage
    finally:
        stage.views._orderings.close()
        writing.cancel()
        await asyncio.wait([writing])
        await ledger.close()
