import asyncio
import random
import time
from contextlib import AsyncExitStack
from unittest.mock import Mock

import pytest
from msgspec.structs import replace

from backend.api.jobs import JobRow, ListJobs, ShowJob, WatchGroups, WatchJobs
from backend.model.errors import CorralError, UsageError
from backend.model.filters import parse
from backend.model.jobs import ENDED, Ask, Control, JobState, Usage
from backend.server import views
from backend.server.series import GAP, MEM
from backend.server.views import ordering, orderings
from backend.server.views.orderings import Spec
from backend.store import finished
from backend.store.database import DatabaseAway
from tests.support.stage import ADMIN, ANA, G, make_job, until

WAITING, RUNNING, SUSPENDED = JobState.WAITING, JobState.RUNNING, JobState.SUSPENDED
TERMINATED, ERROR = JobState.TERMINATED, JobState.ERROR


def keys(rows):
    return [row.key for row in getattr(rows, "rows", rows)]


def random_job(chance, key, states=tuple(JobState)):
    state = chance.choice(states)
    job = make_job(
        key,
        state,
        on=chance.sample(["n1", "n2", "n10"], chance.randint(1, 2)),
        user=chance.choice(["ana", "bob", "Ana"]),
        name=chance.choice(["train", "Train_2", "50%", "a\\b", "Été", "it's", "trainx2"]),
        queue=chance.choice(["default", "GPU"]),
        reason=chance.choice(["", "over its memory limit"]),
        ask=Ask(mem=chance.choice([None, G, 4 * G]), time=chance.choice([None, 90, 3600])),
    )
    if state not in ENDED:
        return job
    return replace(
        job,
        exit_status=chance.choice([None, 0, 1, 137]),
        usage=chance.choice([None, Usage(cpu_user=1.0, mem_peak=chance.randrange(4 * G))]),
        pauses=chance.choice([(), ((job.started + 1, job.started + 61),)]),
    )


def sample_all(stage, chance):
    for node in stage.ledger.nodes:
        jobs = stage.ledger.jobs_on(node)
        stage.sample(node, {job.key: (chance.randrange(4), chance.randrange(4) * G // 2) for job in jobs[1:]})


async def test_kept_orderings_equal_sorting_afresh(stage):
    chance, jobs = random.Random(1), {}
    index = stage.views._orderings
    specs = [
        Spec(parse(text), sort, descending, with_finished)
        for text in ("", "user:ana node:n[1-2]", "mem>40%")
        for sort in ("key", "name", "state", "cpu", "mem_peak", "mem_limit", "nodes")
        for descending, with_finished in ((False, True), (True, False))
    ]
    for spec in specs:
        await index.first_finished(spec, ADMIN, 30)
    for step in range(25):
        for _ in range(2):
            numbers = chance.sample(range(1, 400), 200 if step == 12 else 8)
            changed = [random_job(chance, n) for n in numbers if n not in jobs or jobs[n].state not in ENDED]
            await stage.put(*changed)
            jobs |= {job.key: job for job in changed}
            for spec in chance.sample(specs, 10):
                index.get(spec, ADMIN)
        sample_all(stage, chance)
        stage.tick()
        for spec in chance.sample(specs, 20):
            value = index._sorts[spec.sort]
            pool = [job for job in jobs.values() if spec.finished or job.state not in ENDED]
            pool = sorted(index.selector(spec.terms, ADMIN)(pool), key=lambda job: job.key)
            pool = pool[::-1] if spec.descending else pool
            expected = sorted((j for j in pool if value(j) is not None), key=value, reverse=spec.descending)
            expected += [job for job in pool if value(job) is None]
            kept, offset = index.get(spec, ADMIN), chance.randrange(len(pool) + 1)
            assert kept.window(0, 1000) == expected
            assert kept.window(offset, 7) == expected[offset : offset + 7]
            assert [kept.position(job.key) for job in expected[::5]] == list(range(len(expected)))[::5]
            assert kept.kinds.total() == len(expected)


async def test_columns_agree_with_rows_and_every_field_sorts(stage):
    chance = random.Random(2)
    jobs = [random_job(chance, key) for key in range(1, 60)]
    await stage.put(*jobs)
    sample_all(stage, chance)
    for field in JobRow.__struct_fields__:
        assert (await stage.first(WatchJobs(sort=field))).total == len(stage.ledger.jobs)
        if column := stage.rows.columns.get(field):
            for job in jobs:
                shown = getattr(stage.rows.job(job), field)
                if field in ("run_seconds", "time_left") and shown is not None:
                    shown = pytest.approx(shown, abs=30)
                assert (list(column(job)) if field == "nodes" else column(job)) == shown


async def test_the_database_finds_the_same_finished_jobs_as_memory(stage, monkeypatch):
    monkeypatch.setattr(finished, "PAGE", 7)
    monkeypatch.setattr(finished, "STRIDE", 40)
    chance = random.Random(3)
    jobs = [random_job(chance, key, (TERMINATED, ERROR, ERROR, RUNNING, WAITING)) for key in range(1, 150)]
    await stage.put(*jobs)
    for text in [
        *["", "user:bob", "user:Ana", 'user:"x\';--",bob', "node:n[1,10]", "state:error", "id:5-20", "id:1*"],
        *[
            "name:train",
            "name:train_*",
            "name:*%",
            "name:a\\b",
            "name:éTÉ",
            'name:"it\'s",train',
            "queue:gpu",
        ],
        *["reason:*memory*", "exit:0,137", "exit>0", "peak>2G", "time<1m", "time>50%", "cpus>1", "nodes:2"],
        *["rain", "ÉT", "n10", "%", "_"],
    ]:
        for signed in {text, text and f"-{text}"}:
            expected = stage.views._orderings.selector(parse(signed), ADMIN)(jobs)
            assert expected, signed
            assert keys(await stage.listed(ListJobs(filter=signed, finished=True))) == keys(expected), signed
    window = await stage.first(WatchJobs(finished=True, limit=200), where=lambda w: not w.finished_cut)
    assert keys(window) == keys(jobs)


async def test_a_window_holds_the_latest_finished_jobs_only(stage, monkeypatch):
    for module in (ordering, orderings):
        monkeypatch.setattr(module, "FINISHED_LIMIT", 5)
    await stage.put(make_job(1), *(make_job(key, TERMINATED, ended=1e9 + key) for key in range(2, 20)))
    assert keys(await stage.first(WatchJobs())) == [1]
    async with stage.stream(WatchJobs(finished=True)) as windows:
        window = await until(windows, lambda window: window.total > 1)
        assert (keys(window), window.finished_cut) == ([1, 15, 16, 17, 18, 19], True)
        await stage.move(1, ERROR)
        assert keys(await until(windows, lambda window: window.total == 5)) == [1, 16, 17, 18, 19]
    assert keys(await stage.listed(ListJobs(filter="state:error"))) == [1]


async def test_the_anchor_follows_its_job_and_never_becomes_another(stage):
    await stage.put(*map(make_job, range(1, 31)))
    async with stage.stream(WatchJobs(limit=5, anchor=12, anchor_row=2)) as windows:
        window = await until(windows)
        assert (keys(window), window.anchor_at) == ([10, 11, 12, 13, 14], 11)
        await stage.move(11, TERMINATED)
        window = await until(windows)
        assert (keys(window), window.anchor_at) == ([9, 10, 12, 13, 14], 10)
        await stage.move(12, TERMINATED)
        window = await until(windows)
        assert (keys(window), window.anchor_at) == ([9, 10, 13, 14, 15], None)
    assert stage.views.select(ADMIN, "id:12") == []
    assert keys(await stage.first(WatchJobs(offset=500, limit=2))) == [29, 30]


async def test_a_slow_client_gets_the_latest_and_an_unchanged_window_is_not_sent(stage):
    await stage.put(make_job(1, WAITING), make_job(2, WAITING, user="bob"))
    async with stage.stream(WatchJobs(filter="user:ana")) as windows:
        await until(windows)
        for number in range(20):
            await stage.put(make_job(1, WAITING, name=f"name{number}"))
        assert (await until(windows)).rows[0].name == "name19"
        coming = asyncio.create_task(until(windows))
        await stage.move(2, JobState.HOLD)
        stage.tick()
        await asyncio.sleep(0.1)
        await stage.move(1, JobState.HOLD)
        assert (await coming).rows[0].state is JobState.HOLD


async def test_with_50_000_jobs_only_the_shown_rows_are_made(stage, monkeypatch):
    for key in range(1, 50_001):
        stage.ledger._index(make_job(key, WAITING))
    made, make = [], stage.rows.job
    monkeypatch.setattr(stage.rows, "job", lambda job, **more: made.append(job.key) or make(job, **more))
    request = WatchJobs(sort="id", descending=True, offset=25_000, limit=3)
    async with stage.stream(request) as one, stage.stream(request) as other:
        assert keys(await until(one)) == keys(await until(other)) == [25_000, 24_999, 24_998]
        monkeypatch.setattr(ordering.Ordering, "_sort", None)
        await stage.move(24_999, ERROR)
        assert keys(await until(one)) == keys(await until(other)) == [25_000, 24_998, 24_997]
    assert made == [25_000, 24_999, 24_998, 24_997]


async def test_samples_move_rows_and_choose_jobs(stage):
    await stage.put(*(make_job(key, ask=Ask(mem=G)) for key in (1, 2, 3)), make_job(4, WAITING))
    async with stage.stream(WatchJobs(sort="mem", descending=True)) as windows:
        await until(windows)
        stage.sample("n1", {1: (1, G // 2), 2: (0.5, G - 1)})
        stage.tick()
        window = await until(windows)
    assert keys(window) == [2, 1, 4, 3]
    assert (window.rows[1].mem_fraction, window.rows[1].cpu, window.rows[3].mem) == (0.5, 1, None)
    assert keys(stage.views.select(ADMIN, "user:ana state:running node:n[1-4] mem>80% near-limit")) == [2]
    assert keys(stage.views.select(ADMIN, "-mem>80%")) == [1]


async def test_on_a_large_cluster_shown_rows_follow_each_second_and_the_order_each_round(stage, monkeypatch):
    monkeypatch.setattr(views, "JOBS_A_SECOND", 1)
    await stage.put(*map(make_job, (1, 2, 3)))
    request, in_order = WatchJobs(sort="mem", descending=True), []
    for second in range(1, 7):
        stage.sample("n1", {1: (1, G), 2: (1, 100 * G - second), 3: (1, 0)})
        stage.tick()
        rows = (await stage.first(request)).rows
        assert next(row.mem for row in rows if row.key == 2) == 100 * G - second
        in_order.append(stage.views._orderings.get(Spec(sort="mem", descending=True), ADMIN).moving)
    assert 2 <= len({id(jobs) for jobs in in_order}) <= 3  # each sort makes a new list
    await stage.move(2, TERMINATED)
    assert 2 not in keys(await stage.first(request))


async def test_rows_say_what_the_record_alone_does_not(stage):
    paused = make_job(3, SUSPENDED, control=Control(at_limit=True))
    await stage.put(make_job(1, WAITING, reason="waiting for 2 CPUs"), make_job(2, on=["n1", "n2"]), paused)
    async with stage.stream(WatchJobs(filter="reason:*stopped*")) as windows:
        assert (await until(windows)).total == 0
        await stage.ledger.commit(lambda c: c.put_queue(c.queue("default"), started=False, reason="upgrade"))
        assert (await until(windows)).rows[0].reason == "queue default is stopped: upgrade"
    stage.fleet.cut.add("n2")
    assert keys(await stage.listed(ListJobs(filter="stale"))) == [2]
    assert keys(await stage.listed(ListJobs(filter="at-limit"))) == [3]


async def test_array_tasks_sort_after_their_job(stage):
    ids = ["10", "6_10", "7", "6", "6_2"]
    await stage.put(*(make_job(key, id=id) for key, id in enumerate(ids, 1)))
    assert [row.id for row in (await stage.first(WatchJobs(sort="id"))).rows] == [
        "6",
        "6_2",
        "6_10",
        "7",
        "10",
    ]


async def test_groups(stage):
    await stage.put(make_job(1), make_job(2), make_job(3, WAITING, user="bob", array_size=10))
    stage.sample("n1", {1: (1, G), 2: (0.5, G)})
    ana, bob = await stage.first(WatchGroups(by="user"))
    assert (ana.name, ana.running, ana.cpus, ana.cpu, ana.mem) == ("ana", 2, 2, 1.5, 2 * G)
    assert (bob.jobs, bob.waiting, bob.cpu) == (10, 10, None)
    assert [group.jobs for group in await stage.first(WatchGroups(by="queue", filter="running"))] == [2]


async def test_efficiency_leaves_out_suspended_time(stage):
    times = {"started": 1000.0, "ended": 1200.0, "pauses": ((1020.0, 1120.0),)}
    usage = Usage(cpu_user=80.0, cpu_system=20.0, mem_peak=G)
    await stage.put(
        make_job(1, TERMINATED, on=["n1", "n2"], ask=Ask(mem=2 * G, time=400), usage=usage, **times)
    )
    efficiency = (await stage.first(ShowJob(id="1"))).efficiency
    assert (efficiency.cpu, efficiency.mem, efficiency.time) == (0.5, 0.25, 0.25)


async def test_a_followed_job_is_shown_to_its_end(stage):
    await stage.put(make_job(1, WAITING))
    async with stage.stream(ShowJob(id="1", follow=True)) as details:
        assert (await until(details)).row.state is WAITING
        await stage.move(1, TERMINATED, exit_status=3)
        assert (await until(details)).row.exit_status == 3


async def test_others_see_no_command_directory_output_or_address(stage):
    private = {"command": "secret", "directory": "/secret", "output": "/secret", "ask": Ask(notify="secret")}
    await stage.put(make_job(1, user="bob", **private), make_job(2, **private))
    assert "secret" not in repr(await stage.first(ShowJob(id="1"), ANA))
    for id, caller in (("1", ADMIN), ("2", ANA)):
        assert repr(await stage.first(ShowJob(id=id), caller)).count("secret") == 4


async def test_hidden_jobs_are_in_no_list_window_group_or_selection(stage):
    await stage.put(make_job(1), make_job(2, user="bob"), make_job(3, ERROR, user="bob"))
    stage.cluster.private = True
    assert keys(await stage.first(WatchJobs())) == [1, 2]
    window = await stage.first(WatchJobs(finished=True, anchor=2), ANA, lambda w: not w.finished_cut)
    assert (keys(window), window.total, window.anchor_at) == ([1], 1, None)
    assert keys(await stage.listed(ListJobs(finished=True), ANA)) == [1]
    assert [group.name for group in await stage.first(WatchGroups(by="user"), ANA)] == ["ana"]
    assert keys(stage.views.select(ANA, "running")) == [1]
    with pytest.raises(CorralError, match="there is no job '2'"):
        await stage.first(ShowJob(id="2"), ANA)


async def test_bad_requests_are_refused(stage):
    for request in (WatchJobs(filter="mem>"), WatchJobs(sort="colour"), WatchJobs(limit=10**6)):
        with pytest.raises(UsageError):
            await stage.first(request)
    with pytest.raises(UsageError, match="empty"):
        stage.views.select(ADMIN, " ")


async def test_orderings_that_nobody_reads_are_dropped(stage):
    for number in range(30):
        await stage.first(WatchJobs(filter=f"id:{number}"))
    index = stage.views._orderings
    assert len(index._kept) == orderings.MAX_UNWATCHED
    await stage.put(make_job(1))
    async with stage.stream(WatchJobs()) as stalled:
        await until(stalled)
        for _ in range(orderings.KEPT_TICKS + 1):
            stage.tick()
            index.forget_unread()
        assert not index._kept
        await stage.put(make_job(2))
        assert keys(await until(stalled)) == [1, 2]


async def test_a_user_cannot_open_windows_without_end(stage):
    async with AsyncExitStack() as streams:
        for _ in range(orderings.MAX_WATCHES):
            await until(await streams.enter_async_context(stage.stream(WatchJobs(), ANA)))
        with pytest.raises(CorralError, match="at most"):
            await stage.first(WatchJobs(), ANA)
        await stage.first(WatchJobs(), ADMIN)
    await stage.first(WatchJobs(), ANA)


async def test_a_window_opens_while_the_database_is_away_and_fills_when_it_is_back(stage, database):
    await stage.put(make_job(1), make_job(2, ERROR))
    async with stage.stream(WatchJobs(finished=True)) as windows:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(database, "connection", Mock(side_effect=DatabaseAway("away")))
            window = await until(windows)
            assert (keys(window), window.finished_cut) == ([1], True)
        assert keys(await until(windows, lambda window: not window.finished_cut)) == [1, 2]


async def test_a_list_of_one_nodes_jobs_ranks_them_by_what_they_use_there(stage):
    await stage.put(make_job(1, on=("n1", "n2"), ask=Ask(mem=10 * G)), make_job(2))
    stage.sample("n1", {1: (0.5, G), 2: (1, 3 * G)})
    stage.sample("n2", {1: (1, 9 * G)})
    stage.tick()

    async def ranked(**request):
        window = await stage.first(WatchJobs(sort="mem", descending=True, **request))
        return [(row.key, row.mem, row.cpu, row.cpus, row.mem_fraction) for row in window.rows]

    assert await ranked(node="n1") == [(2, 3 * G, 1, 1, None), (1, G, 0.5, 1, 0.1)]
    assert await ranked(node="n2") == [(1, 9 * G, 1, 1, 0.9)]
    assert await ranked(filter="node:n1") == [(1, 10 * G, 1.5, 2, 0.9), (2, 3 * G, 1, 1, None)]


async def test_a_job_on_several_nodes_has_no_samples_from_before_it_started(stage):
    for node in ("n1", "n2"):
        stage.sample(node, {})
    now = int(time.time())
    await stage.put(make_job(1, on=("n1", "n2"), started=now - 5))
    for node in ("n1", "n2"):
        stage.sample(node, {1: (1, G)})
    values = stage.telemetry.job(1).read(MEM, now - 60, now)
    assert len(values) == 60
    assert set(values[:55]) == {GAP}
