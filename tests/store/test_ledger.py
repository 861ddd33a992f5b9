import asyncio
from unittest.mock import Mock, patch

import psycopg
import pytest

from backend.config import schema
from backend.config.home import Home
from backend.model.errors import CorralError
from backend.model.jobs import Job, JobState, Launch, Share
from backend.model.nodes import Node
from backend.store import records
from backend.store.database import Database, DatabaseAway
from backend.store.ledger import Ledger
from backend.store.migrate import migrations
from tests.support.ledgers import running_ledger
from tests.support.waiting import eventually

LAUNCH = Launch(command=[b"\xff"], directory="/", environment=[b"A=\xfe"])


def add_job(change, name="job"):
    key = change.new_job_key()
    job = Job(
        key=key,
        id=str(key),
        name=name,
        user="ana",
        uid=1,
        queue="default",
        state=JobState.RUNNING,
        reason="",
        submitted=change.now,
        shares=(Share("n2"), Share("n1")),
    )
    change.launches[key] = LAUNCH
    change.event("JOB_SUBMITTED", name, job=job)
    return change.put_job(job)


async def test_what_was_committed_is_there_after_a_restart(database):
    async with running_ledger(database) as ledger:
        job = await ledger.commit(lambda change: add_job(change, "'; DROP TABLE jobs; \\u0000"))
        old = await ledger.commit(lambda change: change.move_job(add_job(change), JobState.ERROR, "killed"))
        await ledger.commit(lambda change: (change.put_node(Node(name="n1")), change.mark("seen", [1, 2])))
    async with running_ledger(database) as ledger:
        assert ledger.jobs == {job.key: job} and ledger.jobs_on("n1") == [job]
        assert await ledger.find_job(old.id) == old
        assert await ledger.launch_of(job) == LAUNCH
        assert (list(ledger.nodes), ledger.marks, ledger.last_event) == (["n1"], {"seen": [1, 2]}, 2)


async def test_a_decision_that_raises_changes_nothing_and_spares_its_batch(database):
    def refuse(change):
        add_job(change)
        raise CorralError("no")

    async with running_ledger(database) as ledger:
        first, refused, last = await asyncio.gather(
            *map(ledger.commit, (add_job, refuse, add_job)), return_exceptions=True
        )
        assert (first.id, str(refused), last.id, ledger.last_event) == ("1", "no", "2", 2)


async def test_nul_in_a_message_does_not_stop_the_record(database):
    async with running_ledger(database) as ledger:
        await ledger.commit(lambda change: add_job(change, "a\0b"))
    async with running_ledger(database) as ledger:
        assert ledger.jobs[1].name == "a\ufffdb"


async def test_a_record_of_the_fourth_schema_is_kept_and_takes_the_id_of_a_scattered_array(dsn, tmp_path):
    id = f"7_[{','.join(map(str, range(0, 50_000, 2)))}]"
    database = await Database.open(schema.Database(dsn=dsn), Home(tmp_path))
    try:
        with patch("backend.store.migrate.migrations", return_value=dict(list(migrations().items())[:4])):
            async with running_ledger(database) as ledger:
                old = await ledger.commit(lambda change: change.move_job(add_job(change), JobState.ERROR, ""))
                with pytest.raises(CorralError, match="nothing was changed: the database refused: index row"):
                    await ledger.commit(lambda change: change.put_job(add_job(change), id=id))
        async with running_ledger(database) as ledger:
            array = await ledger.commit(lambda change: change.put_job(old, key=change.new_job_key(), id=id))
        async with running_ledger(database) as ledger:
            assert [await ledger.find_job(job.id) for job in (old, array)] == [old, array]
    finally:
        await database.close()


async def test_a_second_server_is_refused(database):
    async with running_ledger(database):
        with pytest.raises(CorralError, match="another corral server"):
            await Ledger.open(database)


@pytest.mark.parametrize("lands", [True, False])
async def test_memory_agrees_with_a_commit_whose_answer_was_lost(database, monkeypatch, lands):
    write = records.write

    async def cut_off(connection, change, revision):
        monkeypatch.undo()
        if lands:
            await write(connection, change, revision)
        raise psycopg.OperationalError("the link dropped")

    async with running_ledger(database) as ledger:
        monkeypatch.setattr(records, "write", cut_off)
        with pytest.raises(DatabaseAway, match="may not have been recorded"):
            await ledger.commit(add_job)
        await eventually(lambda: not ledger.away)
        await ledger.commit(add_job)
        remembered = ledger.jobs
    async with running_ledger(database) as ledger:
        assert ledger.jobs == remembered and len(remembered) == 1 + lands


async def test_a_decision_that_insists_sleeps_until_the_database_is_back(database, monkeypatch):
    write = records.write

    async def cut_off(*_):
        monkeypatch.setattr(records, "write", write)
        raise psycopg.OperationalError("the link dropped")

    async with running_ledger(database) as ledger:
        monkeypatch.setattr(records, "write", cut_off)
        monkeypatch.setattr(ledger, "commit", Mock(wraps=ledger.commit))
        job = await ledger.insist(add_job)
        assert ledger.jobs == {job.key: job}
        assert ledger.commit.call_count == 2


async def test_each_waiter_gets_its_own_version_and_leaves_nothing(database):
    async with running_ledger(database) as ledger:
        job = await ledger.commit(add_job)
        suspended, ended, abandoned = (
            asyncio.create_task(ledger.wait_for(job.key, lambda job, state=state: job.state is state))
            for state in (JobState.SUSPENDED, JobState.HOLD, JobState.HOLD)
        )
        await ledger.commit(lambda change: change.move_job(job, JobState.SUSPENDED, ""))
        abandoned.cancel()
        await ledger.commit(lambda change: change.move_job(job, JobState.ERROR, ""))
        assert [(await suspended).state, (await ended).state] == [JobState.SUSPENDED, JobState.ERROR]
        assert not ledger._waiters


async def test_events_name_a_renamed_job_by_its_new_id(database):
    async with running_ledger(database) as ledger:
        job = await ledger.commit(add_job)
        await ledger.commit(lambda change: (change.put_job(job, id="1~1"), change.event("OTHER", "")))
    async with database.connection() as connection:
        events = await records.read_events(
            connection, job_key=None, nodes=None, after=0, before=9, limit=9, newest=False
        )
    assert [event.job for event in events] == ["1~1", None]
