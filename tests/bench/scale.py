"""A large cluster: simulated nodes over real SSH on loopback, ten running jobs a node, and ten consoles.

SCALE_NODES sets the node count, and SCALE_SECONDS how long the steady state is watched: at least a minute,
to take in every node's report of its samples.
"""

import asyncio
import os
import statistics
import time
from pathlib import Path

import psycopg

from backend.api.aclient import AsyncClient
from backend.api.history import ShowGraphs
from backend.api.jobs import ActOnJobs, JobAction, Submit, WaitForJob, WatchJobs
from backend.api.nodes import WatchNodeMap, WatchNodes
from backend.api.server import ListEvents, ShowStatus, WatchSummary
from backend.model.jobs import Ask, JobState, Launch
from tests.bench.figures import Figure
from tests.support.corral import Corral
from tests.support.postgres import empty_database
from tests.support.simulated import SimulatedNodes
from tests.support.waiting import eventually

NODES = 1000
JOBS_PER_NODE = 10
CONSOLES = 10
SUBMITTERS = 100
PATIENCE = 600
LAUNCH = Launch(command=[b"sleep", b"infinity"], directory="/", environment=[b"PATH=/usr/bin"])
SORTS = ("key", "cpu", "mem", "run_seconds", "name")


def _cpu_seconds(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def _peak_mebibytes(pid):
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


async def _console(home, number, stale):
    """Subscribes to what a console shows, each with a job and an order of its own."""
    client = await AsyncClient.connect(home)

    async def watch(request):
        async for item in client.stream(request):
            if isinstance(request, WatchJobs):
                stale.update(row.id for row in item.rows if row.stale)

    try:
        await asyncio.gather(
            watch(WatchJobs(sort=SORTS[number % len(SORTS)], descending=True, limit=60)),
            watch(WatchNodeMap() if number % 2 else WatchNodes(limit=30)),
            watch(WatchSummary()),
            watch(ListEvents(follow=True)),
            watch(ShowGraphs(job=str(number + 1), follow=True)),
        )
    finally:
        client.close()


async def _fill(client, jobs):
    async def submit(count):
        for _ in range(count):
            await client.call(Submit(launch=LAUNCH, ask=Ask(cpus=3)))

    async def running():
        async for summary in client.stream(WatchSummary()):
            return summary.jobs.get("Running") == jobs

    await asyncio.gather(*(submit(len(range(first, jobs, SUBMITTERS))) for first in range(SUBMITTERS)))
    await eventually(running, timeout=PATIENCE, every=0.3)


async def _suspend(client, nodes, width, times):
    """The seconds that each of several suspensions of a job on `width` nodes takes."""
    job = await client.call(Submit(launch=LAUNCH, ask=Ask(nodes=width)))
    await client.call(WaitForJob(id=job.id, state=JobState.RUNNING))
    spent = []
    for _ in range(times):
        began = time.perf_counter()
        await client.call(ActOnJobs(action=JobAction(verb="suspend"), ids=[job.id]))
        spent.append(time.perf_counter() - began)
        assert nodes.counts()["frozen"] == width
        await client.call(ActOnJobs(action=JobAction(verb="resume"), ids=[job.id]))
        await asyncio.sleep(0.3)
    return spent


async def _samples_lost(nodes, dsn):
    taken = nodes.counts("flush")["flushed"]
    await eventually(lambda: not nodes.counts()["unacknowledged"], timeout=PATIENCE, every=0.1)
    with psycopg.connect(dsn) as database:
        return taken - database.execute("SELECT sum(seconds) FROM sample_blocks").fetchone()[0]


async def _run(corral, nodes, dsn, seconds):
    count, jobs = nodes.count, nodes.count * JOBS_PER_NODE
    began = time.perf_counter()
    await asyncio.to_thread(corral.up)
    client = await AsyncClient.connect(corral.home)

    async def all_connected():
        return (await client.call(ShowStatus())).nodes_connected == count

    await eventually(all_connected, timeout=PATIENCE, every=0.1)
    connected = time.perf_counter()
    pid = (await client.call(ShowStatus())).server_pid
    await _fill(client, jobs)
    filled = time.perf_counter()

    stale = set()
    consoles = asyncio.gather(*(_console(corral.home, number, stale) for number in range(CONSOLES)))
    await asyncio.sleep(2)
    stale.clear()
    before = _cpu_seconds(pid)
    await asyncio.wait([consoles], timeout=seconds)
    cores = (_cpu_seconds(pid) - before) / seconds
    assert not consoles.done(), consoles.exception()
    seen_stale = len(stale)
    narrow = await _suspend(client, nodes, 1, 30)
    suspend = statistics.median(await _suspend(client, nodes, count, 5))
    lost = await _samples_lost(nodes, dsn)
    consoles.cancel()
    await asyncio.gather(consoles, return_exceptions=True)
    client.close()

    load = f"{count:,} nodes, {jobs:,} jobs, {CONSOLES} consoles"
    targets = {"connect": 15, "cpu": 0.5, "memory": 500, "suspend": 0.5} if count <= NODES else {}
    return [
        Figure(
            f"`corral up` → {count:,} nodes connected", "s", connected - began, at_most=targets.get("connect")
        ),
        Figure(f"{jobs:,} jobs submitted → all running", "s", filled - connected),
        Figure(f"Server CPU: {load}", "cores", cores, at_most=targets.get("cpu")),
        Figure("Server's peak memory", "MiB", _peak_mebibytes(pid), at_most=targets.get("memory")),
        Figure("Samples lost or stored twice", "", abs(lost), at_most=0),
        Figure("Jobs shown stale", "", seen_stale, at_most=0),
        Figure("Links dropped", "", nodes.counts()["connections"] - count, at_most=0),
        Figure("A one-node job suspended", "ms", 1000 * statistics.median(narrow)),
        Figure("The same, slowest of 30", "ms", 1000 * max(narrow)),
        Figure(f"A {count:,}-node job suspended", "s", suspend, at_most=targets.get("suspend")),
    ]


def measure():
    count, seconds = int(os.environ.get("SCALE_NODES", NODES)), float(os.environ.get("SCALE_SECONDS", 60))
    with (
        empty_database() as dsn,
        SimulatedNodes(count) as nodes,
        Corral(f'{nodes.config()}[database]\ndsn = "{dsn}"\n') as corral,
    ):
        return asyncio.run(_run(corral, nodes, dsn, seconds))
