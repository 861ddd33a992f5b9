"""What the views cost the server, from inside: a real ledger and telemetry, made-up jobs and samples."""

import asyncio
import gc
import random
import statistics
import time

from msgspec import json

from backend.api.jobs import ListJobs, ShowJob, WatchGroups, WatchJobs
from backend.api.nodes import WatchNodeMap, WatchNodes
from backend.api.server import WatchSummary
from backend.config import schema
from backend.config.home import Home
from backend.model.jobs import Ask, JobState
from backend.store.database import Database
from tests.bench.figures import Figure
from tests.support.postgres import empty_database
from tests.support.stage import G, make_job, open_stage, until

NODES = [f"n{number:04}" for number in range(1000)]
RUNNING = 10_000
WARM_UP, SECONDS = 32, 10  # until sparklines are full and flags are judged
FILTERS = ["user:user7", "state:running node:n[0001-0040] mem>80%", "rain12", "name:train1*", "idle"]
SORTS = ["id", "name", "user", "state", "cpu", "mem", "time_left"]


async def add_jobs(stage, keys):
    chance = random.Random(keys.start)
    jobs = [
        make_job(
            key,
            JobState.RUNNING if key <= RUNNING else JobState.WAITING,
            on=[NODES[key % len(NODES)]],
            user=f"user{chance.randrange(200)}",
            name=f"train{chance.randrange(100_000)}",
            ask=Ask(mem=4 * G, time=3600),
        )
        for key in keys
    ]
    for start in range(0, len(jobs), 5000):
        await stage.put(*jobs[start : start + 5000])


def sample(stage):
    chance = random.Random(0)
    for node in NODES:
        jobs = stage.ledger.jobs_on(node)
        stage.sample(node, {job.key: (random.random(), chance.randrange(4 * G)) for job in jobs})


async def milliseconds(work):
    start = time.perf_counter()
    json.encode(await work)
    return 1000 * (time.perf_counter() - start)


async def console_cost(stage):
    """Ten consoles, each with its own sort or filter. Making up the samples is not counted."""

    async def watch(request):
        async with stage.stream(request) as items:
            async for item in items:
                json.encode(item)

    tables = [WatchJobs(sort=sort, descending=True, limit=60) for sort in SORTS]
    tables += [WatchJobs(filter=text, limit=60) for text in FILTERS[:3]]
    requests = [*tables, WatchGroups(by="user"), WatchNodeMap(), WatchNodeMap()]
    for number in range(1, 11):
        requests += [WatchSummary(), WatchNodes(limit=30), ShowJob(id=str(number), follow=True)]
    watchers = [asyncio.create_task(watch(request)) for request in requests]
    spent = []
    for _ in range(WARM_UP + SECONDS):
        began = time.monotonic()
        sample(stage)
        start = time.process_time()
        stage.tick()
        await asyncio.sleep(max(0.3, began + 1 - time.monotonic()))
        spent.append(time.process_time() - start)
    for watcher in watchers:
        assert watcher.cancel(), watcher.exception()
    return 100 * statistics.mean(spent[WARM_UP:])


async def change_delay(stage):
    delays, committed = [], []
    stage.ledger.listen(lambda change: committed.append(time.perf_counter()))
    async with stage.stream(WatchJobs(sort="state", limit=60)) as windows:
        window = await until(windows)
        for _ in range(15):
            coming = asyncio.create_task(until(windows))
            await asyncio.sleep(0.05)
            job = stage.ledger.jobs[window.rows[0].key]
            await stage.move(job.key, JobState.HOLD if job.state is JobState.WAITING else JobState.SUSPENDED)
            window = await coming
            delays.append(1000 * (time.perf_counter() - committed[-1]))
    return statistics.median(delays)


async def at_this_size(stage):
    size = f"{len(stage.ledger.jobs):,} jobs"
    gc.collect()
    filters, sorts = [], []
    for times, requests in (
        (filters, [WatchJobs(filter=text) for text in FILTERS]),
        (sorts, [WatchJobs(sort=sort) for sort in SORTS]),
    ):
        for request in requests:
            stage.views._orderings.close()
            sample(stage)
            times.append(await milliseconds(stage.first(request)))
    return [
        Figure(f"Commit → window, {size}", "ms", await change_delay(stage), at_most=10),
        Figure(f"New filter → window, slowest of {len(filters)}, {size}", "ms", max(filters), at_most=100),
        Figure(f"New sort → window, slowest of {len(sorts)}, {size}", "ms", max(sorts), at_most=100),
        Figure(f"List every job, {size}", "ms", await milliseconds(stage.listed(ListJobs()))),
    ]


async def run(dsn):
    database = await Database.open(schema.Database(dsn=dsn), Home("unused"))
    try:
        async with open_stage(database) as stage:
            await stage.add_nodes(NODES)
            await add_jobs(stage, range(1, RUNNING + 1))
            cost = await console_cost(stage)
            figures = [Figure("10 consoles, 1,000 nodes, 10,000 running jobs", "% CPU", cost, at_most=10)]
            figures += await at_this_size(stage)
            await add_jobs(stage, range(RUNNING + 1, 10 * RUNNING + 1))
            return figures + await at_this_size(stage)
    finally:
        await database.close()


def measure():
    with empty_database() as dsn:
        return asyncio.run(run(dsn))
