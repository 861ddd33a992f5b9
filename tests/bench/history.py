"""The server's share of sampling at 1,000 nodes and 10,000 jobs, and graphs over the whole retention.

The nodes are scripted, in this process, so the cost of SSH is left out. The database is real.
"""

import asyncio
import random
import statistics
import tempfile
import time
from pathlib import Path

import msgspec

from backend.agent.procfs import read_process
from backend.api.history import ShowGraphs
from backend.config import schema
from backend.config.home import Home
from backend.fleet.reports import Report
from backend.store import history_partitions as partitions
from backend.store.database import Database
from backend.store.migrate import migrate
from tests.bench.figures import Figure
from tests.sampling.scripted import scripted_site, summarise
from tests.support.postgres import empty_database

NODES = [f"n{index:04}" for index in range(1000)]
JOBS_A_NODE = 10
DAY = 86400


def measure():
    with empty_database() as dsn, tempfile.TemporaryDirectory() as folder:
        return asyncio.run(_measure(dsn, Path(folder)))


async def _measure(dsn, folder):
    database = await Database.open(schema.Database(dsn=dsn), Home(folder))
    try:
        async with database.connection() as conn:
            await migrate(conn)
        async with scripted_site(database, folder) as site:
            began = time.time() - 30 * DAY
            wide = await site.add_job(NODES, began)
            jobs = await asyncio.gather(*(site.add_job([node], began) for node in NODES * (JOBS_A_NODE - 1)))
            labels = {node: [wide.id] for node in NODES}
            for job in jobs:
                labels[job.nodes[0]].append(job.id)
            return [*await _ingest(site, labels), *await _graphs(site, wide)]
    finally:
        await database.close()


async def _ingest(site, labels):
    before = read_process("self").rss
    decode, listener = site.listeners["tick"]
    pushing = []
    for _ in range(6):
        frames = {
            node: msgspec.json.encode(
                [
                    time.time(),
                    9000,
                    1 << 35,
                    1 << 38,
                    "P" * 64,
                    [(label, 987, 1 << 30, 5000, 1 << 31) for label in ids],
                ]
            )
            for node, ids in labels.items()
        }
        began = time.process_time()
        for node, frame in frames.items():
            listener(node, decode(frame))
        pushing.append(time.process_time() - began)
        await asyncio.sleep(1 - time.time() % 1)

    minute = int(time.time()) // 60 * 60 - 600
    rows = {
        at: (random.uniform(0.8, 1), random.randrange(1 << 30, 1 << 31)) for at in range(minute, minute + 60)
    }
    [job] = summarise("job", rows)
    [own] = summarise(
        "", rows, {minute: {"net.eth0.rx": 1, "net.eth0.tx": 1, "net.ib0.rx": 1, "net.ib0.tx": 1}}
    )
    own["loads"] = [[50] * 64] * 2
    decode, listener = site.listeners["samples"]
    reporting = 0
    for first in range(0, len(NODES), 2):  # as many as arrive together
        frames = {
            node: msgspec.json.encode({"minutes": [own, *(job | {"label": label} for label in labels[node])]})
            for node in NODES[first : first + 2]
        }
        began = time.process_time()
        await asyncio.gather(
            *(listener(node, Report("", 1, decode(frame), 0)) for node, frame in frames.items())
        )
        reporting += time.process_time() - began
    assert await site.sql("SELECT count(*) FROM sample_minutes") == [(len(NODES) * (JOBS_A_NODE + 1),)]
    share = 100 * (statistics.median(pushing) + reporting / 60)
    return [
        Figure("Taking in the samples of 1,000 nodes and 10,000 jobs", "% of a core", share, at_most=25),
        Figure(
            "Memory for their live samples", "MiB", (read_process("self").rss - before) / 2**20, at_most=150
        ),
    ]


async def _graphs(site, job):
    """Each hour's rows of every node, and each minute's of their total and of one node, for 30 days."""
    start = int(job.started) // 3600 * 3600 + 3600
    async with site.ledger.database.connection() as conn:
        for day in range(start, start + 31 * DAY, DAY):
            for table in ("sample_minutes", "sample_peaks"):
                await partitions.create(conn, table, day)
        for nodes, step, count in ((NODES, 3600, 1), ([""], 3600, 1000), ([""], 60, 1000)):
            await conn.execute(
                "INSERT INTO sample_peaks (job_key, node, step, time, nodes, cpu_max, mem_max)"
                " SELECT %s, node, %s, to_timestamp(at), %s, random(), 1e9 * random()"
                " FROM generate_series(%s::bigint, %s, %s) AS at, unnest(%s::text[]) AS node"
                " ON CONFLICT DO NOTHING",
                [job.key, step, count, start, int(time.time()), step, nodes],
            )
        await conn.execute("ANALYZE sample_peaks")  # as autovacuum would have by now
    figures = []
    for name, options in (
        ("5 minutes", {"span": 300}),
        ("3 days", {"span": 3 * DAY}),
        ("30 days", {"span": 30 * DAY}),
        ("30 days, a line per node", {"span": 30 * DAY, "per_node": True}),
    ):
        waits = []
        for _ in range(5):
            began = time.perf_counter()
            [graphs] = await site.ask(ShowGraphs(job=job.id, **options))
            waits.append(time.perf_counter() - began)
        assert all(any(line.values) for line in graphs.lines)
        figures.append(
            Figure(f"Graphs of a 1,000-node job over {name}", "ms", 1000 * statistics.median(waits))
        )
    return figures
