import asyncio
import re
import socket
import time
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
from msgspec.structs import replace

from backend.api.history import ListSamples, Monitor, ShowGraphs
from backend.config import history as config
from backend.model.errors import CorralError, UsageError
from backend.model.jobs import Ask
from backend.server.prometheus import Prometheus
from backend.store.database import DatabaseAway
from tests.sampling.scripted import scripted_site, summarise
from tests.support.waiting import eventually

MIB, HOUR, DAY = 1 << 20, 3600, 86400


@pytest.fixture
async def site(database, tmp_path):
    async with scripted_site(database, tmp_path) as site:
        yield site


def hours_ago(hours):
    return (int(time.time()) // HOUR - hours) * HOUR


def steady(start, seconds, cpu=1.0, mem=100 * MIB):
    return dict.fromkeys(range(start, start + seconds), (cpu, mem))


def near(value):
    return pytest.approx(value, rel=0.01)


async def samples(site, job, **options):
    return [sample for page in await site.ask(ListSamples(id=job.id, **options)) for sample in page]


async def line(site, metric="cpu", **request):
    [graphs] = await site.ask(ShowGraphs(metrics=(metric,), **request))
    return graphs.lines[0].values


def configure(site, **sections):
    site.settings.config = replace(site.settings.config, **sections)


async def test_a_repeated_report_counts_once_and_gaps_stay_gaps_also_after_packing(site):
    start = hours_ago(3)
    job = await site.add_job(["n1", "n2"], start, start + 1200)
    holed = {at: row for at, row in steady(start, 1200, 0.5).items() if not 70 <= at - start < 75}
    for _ in range(2):
        await site.report("n1", summarise(job.id, steady(start, 1200, 0.0)))
        await site.report("n2", summarise(job.id, holed))
    before = await samples(site, job)
    assert [(sample.time, sample.node) for sample in before] == sorted(
        [(at, "n1") for at in range(start, start + 1200)] + [(at, "n2") for at in holed]
    )
    assert all((s.cpu, s.mem) == (0 if s.node == "n1" else near(0.5), near(100 * MIB)) for s in before)
    assert (
        await line(site, job=job.id, span=10, end=start + 78)
        == [near(0.5)] * 2 + [None] * 5 + [near(0.5)] * 3
    )
    assert await line(site, "mem", job=job.id, span=1200, points=10) == [200 * MIB] * 10

    await site.telemetry.upkeep.tidy()
    assert await site.sql("SELECT count(*) FROM sample_blocks") == [(4,)]
    await site.report("n2", summarise(job.id, holed))
    assert await samples(site, job) == before
    assert (await samples(site, job, since=start + 1199))[0].time == start + 1199


@pytest.mark.parametrize("nodes", [1, 3])
async def test_a_one_second_peak_shows_at_every_zoom(site, nodes):
    start = hours_ago(5)
    job = await site.add_job([f"n{index}" for index in range(nodes)], start, start + 1800)
    for node in job.nodes:
        spike = {start + 777: (8.0, 100 * MIB)} if node == "n0" else {}
        sensor = {start + 777: {"gpu.temp": 90}, start + 10: {"gpu.temp": 40}}
        await site.report(node, summarise(job.id, steady(start, 1800) | spike, sensor))
    for span in (1200, HOUR, 3 * HOUR, DAY, 7 * DAY, 30 * DAY, 3650 * DAY):
        [graphs] = await site.ask(ShowGraphs(job=job.id, metrics=("cpu", "gpu.temp"), span=span))
        cpu, temperature = (each.values for each in graphs.lines)
        at = int(start + 777 - graphs.start) // int(graphs.step)
        assert len(cpu) <= 200 and cpu[at] == near(7 + nodes) and temperature[at] == 90 * nodes
        assert all(value in (None, near(nodes)) for value in cpu[:at] + cpu[at + 1 :])
    assert [metric.name for metric in graphs.available] == [
        "cpu",
        "mem",
        "cache",
        "swap",
        "major_faults",
        "gpu.temp",
    ]
    [graphs] = await site.ask(ShowGraphs(job=job.id, metrics=("cpu",), span=DAY, per_node=True))
    assert {each.node: max(filter(None, each.values)) for each in graphs.lines} == dict.fromkeys(
        job.nodes, 1
    ) | {"n0": 8}


async def test_a_total_lacks_the_minutes_that_a_node_lacks(site):
    start = hours_ago(2)
    job = await site.add_job(["n1", "n2"], start, start + 180)
    await site.report("n1", summarise(job.id, steady(start, 180)))
    await site.report("n2", summarise(job.id, steady(start, 60) | steady(start + 120, 60)))
    assert await line(site, job=job.id, span=180, points=3) == [2, None, 2]


async def test_minutes_take_over_from_expired_seconds_and_expire_in_turn(site):
    start = hours_ago(60)
    job = await site.add_job(["n1"], start, start + 120)
    configure(site, history=config.History(full_resolution=10 * DAY))
    await site.report("n1", summarise(job.id, steady(start, 90) | steady(start + 90, 30, cpu=3)))
    assert len(await samples(site, job)) == 120
    configure(site, history=config.History())
    await site.telemetry.upkeep.tidy()
    assert await site.sql("SELECT count(*) FROM sample_blocks") == [(0,)]
    assert [(sample.time, sample.cpu) for sample in await samples(site, job)] == [(start, 1), (start + 60, 2)]
    assert (await samples(site, job, per_minute=True))[1].others["cpu_max"] == 3
    assert await line(site, job=job.id, span=180, points=6) == [None, None, 1, 1, 3, 3]
    configure(site, history=config.History(per_minute=DAY))
    await site.telemetry.upkeep.tidy()
    assert await site.sql("SELECT count(*) FROM pg_tables WHERE tablename ~ '^sample_.*[0-9]$'") == [(0,)]


async def test_the_size_cap_drops_the_oldest_says_so_and_waits_for_no_reader(site, database):
    job = await site.add_job(["n1"], hours_ago(24 * 15))
    for day in range(15):
        await site.report("n1", summarise(job.id, steady(hours_ago(24 * day + 1), 60)))
    configure(site, history=config.History(max_size=MIB))
    async with database.connection() as reader, reader.transaction():
        await reader.execute("SELECT * FROM sample_minutes")
        await site.telemetry.upkeep.tidy()
    assert await site.sql("SELECT count(*) FROM sample_minutes") == [(15,)]
    await site.telemetry.upkeep.tidy()
    kept = [sample.time for sample in await samples(site, job, per_minute=True)]
    assert 0 < len(kept) < 15 and kept == [hours_ago(24 * day + 1) for day in reversed(range(len(kept)))]
    assert await site.sql("SELECT type FROM events") == [("HISTORY_TRIMMED",)]
    await site.report("n1", summarise(job.id, steady(hours_ago(24 * 14), 60)))


async def test_a_node_reports_on_its_own_jobs_only_and_nonsense_spoils_nothing(site):
    start = hours_ago(2)
    job = await site.add_job(["n1"], start)
    site.push("n2", {job.id: (9, MIB)})
    await site.report("n2", summarise(job.id, steady(start, 60)))
    [good] = summarise(job.id, steady(start, 60), {start: {"s.tiny": 1e-60, "s.huge": 1e200, "s.\0": 1}})
    wrong = [
        good | {"block": "AAAA"},
        good | {"time": start + 60},
        *summarise(job.id, steady(start - DAY, 60)),
        *summarise(job.id, steady(start + 400 * DAY, 60)),
    ]
    await site.report("n1", [*wrong, good])
    assert await site.sql("SELECT node, extract(epoch FROM time) FROM sample_minutes") == [("n1", start)]
    assert await site.sql("SELECT metric FROM sample_named ORDER BY 1") == [("s.huge",), ("s.tiny",)]
    assert list(site.telemetry.job(job.key).parts) == ["n1"]


async def test_live_totals_flags_and_staleness(site):
    now = int(time.time())
    job = await site.add_job(["n1", "n2"], now - 100, ask=Ask(nodes=2, mem=100 * MIB))
    for node, cpu, mem in (("n1", 0.7, 95 * MIB), ("n2", 0.1, 5 * MIB)):
        unsent = summarise(job.id, steady(now - 90, 90, cpu, mem))
        await site.greet(node, {"sampling": {"time": time.time(), "unsent": unsent}})
        site.push(node, {job.id: (cpu, mem)})
        assert site.telemetry.job(job.key).stale == (node == "n1")
    live = site.telemetry.job(job.key)
    assert (live.cpu, live.mem, live.mem_fullest_node, live.cpu_seconds) == (0.8, 100 * MIB, 95 * MIB, 10)
    assert live.flags == ("underused", "unbalanced", "near-limit")
    assert live.cpu_recent()[:20] == [0.8] * 20 and live.usage().cpu_seconds == 10
    assert site.telemetry.total() == (3, 2 << 30) and site.telemetry.node("n1").loads == {0: 0.5, 2: 1}
    assert len(await samples(site, job)) == 2 * 91
    live.parts["n2"].heard -= 5
    assert live.stale


async def test_the_last_pushes_of_a_node_that_crashed_are_stored(site):
    now = int(time.time())
    job = await site.add_job(["n1"], now - 100)
    for ago in range(4, -1, -1):
        site.push("n1", {job.id: (1, (10 - ago) * MIB)}, at=now - ago)
    await site.telemetry.store_silent()
    assert await site.sql("SELECT count(*) FROM sample_blocks") == [(0,)]
    site.telemetry.node("n1").heard -= 20
    await site.telemetry.store_silent()
    site.telemetry.job(job.key).parts.clear()
    assert [sample.mem for sample in await samples(site, job)] == [near(size * MIB) for size in range(6, 11)]


async def test_while_the_database_is_away_live_graphs_go_on_and_reports_wait(site, database, monkeypatch):
    @asynccontextmanager
    async def away():
        raise DatabaseAway("away")
        yield

    job = await site.add_job(["n1"], time.time() - HOUR)
    monkeypatch.setattr(database, "connection", away)
    with pytest.raises(DatabaseAway):
        await site.report("n1", summarise(job.id, steady(int(time.time()) - 600, 60)))
    with pytest.raises(DatabaseAway):
        await line(site, job=job.id, span=HOUR)
    async with site.stream(ShowGraphs(job=job.id, span=400, points=400, follow=True)) as frames:
        assert not any((await anext(frames)).lines[0].values)
        site.push("n1", {job.id: (2, MIB)})
        assert 2 in (await anext(frames)).lines[0].values + (await anext(frames)).lines[0].values
    assert 2 in await line(site, job=job.id)


async def test_a_monitor_names_silent_nodes(site):
    job = await site.add_job(["n1", "n2"], time.time() - 60)
    site.push("n1", {job.id: (2, MIB)})
    site.push("n2", {job.id: (2, MIB)})
    site.telemetry.node("n2").heard -= 20
    site.telemetry.job(job.key).parts["n2"].heard -= 20
    async with site.stream(Monitor(id=job.id, period=60)) as ticks:
        tick = await anext(ticks)
    assert [(sample.node, sample.cpu) for sample in tick.samples] == [("n1", 2)] and tick.silent == ["n2"]


async def test_bad_requests_and_hidden_jobs(site):
    job = await site.add_job(["n1"], time.time() - 60)
    for bad in (
        {"points": 0},
        {"points": 10**9},
        {"span": 0},
        {"span": 1e99},
        {"end": -1},
        {"metrics": ("x; --",)},
    ):
        with pytest.raises(UsageError):
            await site.ask(ShowGraphs(job=job.id, **bad))
    assert set(await line(site, "a.'; --%s", job=job.id, span=DAY)) == {None}
    assert set(await line(site, node="n1", end=1, span=600_000_000)) == {None}
    with pytest.raises(CorralError, match="has no node 'n9'"):
        await line(site, job=job.id, node="n9")
    site.hidden.add(job.id)
    for request in (ShowGraphs(job=job.id), ListSamples(id=job.id), Monitor(id=job.id, period=1)):
        with pytest.raises(CorralError, match="no job"):
            await site.ask(request)


async def test_the_documented_sql_runs(site):
    start = hours_ago(1)
    job = await site.add_job(["n1"], start)
    await site.report("n1", summarise(job.id, steady(start, 60), {start: {"gpu.temp": 70}}))
    await site.report("n1", summarise("", steady(start, 60)))
    queries = re.findall(
        r"```sql\n(.*?)```", (Path(__file__).parents[2] / "docs/monitoring.md").read_text(), re.S
    )
    assert queries
    for query in queries:
        assert await site.sql(re.sub(r"\$__timeFilter\([\w.]+\)", "true", query).replace("$job", job.id))


async def test_prometheus(site):
    async def get(request):
        try:
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
        except ConnectionRefusedError:
            return None
        writer.write(request + b" HTTP/1.1\r\nHost: x\r\n\r\n")
        answer = await reader.read()
        writer.close()
        return answer.decode()

    shown = await site.add_job(["n1"], time.time(), user='a"b\\\n')
    hidden = await site.add_job(["n1"], time.time())
    site.hidden.add(hidden.id)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    configure(site, prometheus=config.Prometheus(listen=f"127.0.0.1:{port}"))
    serving = asyncio.create_task(Prometheus(site.settings, site.ledger, site, site.telemetry).run())
    try:
        assert "404" in await eventually(lambda: get(b"GET /"))
        site.push("n1", {shown.id: (1.5, MIB), hidden.id: (1, MIB)})
        lines = (await get(b"GET /metrics")).splitlines()
        assert [line for line in lines if line.startswith("corral_job_cpu_cores")] == [
            r'corral_job_cpu_cores{job_id="1",user="a\"b\\\n",queue="default"} 1.5'
        ]
        assert {'corral_node_up{node="n1"} 1', 'corral_jobs{state="Running"} 2'} <= set(lines)
        configure(site, prometheus=config.Prometheus())

        async def closed():
            return await get(b"GET /") is None

        await eventually(closed, every=0.3)
    finally:
        serving.cancel()
