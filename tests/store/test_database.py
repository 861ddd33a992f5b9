import asyncio
import os
import signal
import socket
from pathlib import Path

import psycopg
import pytest

from backend.config import schema
from backend.config.home import Home
from backend.model.errors import CorralError
from backend.store import database as database_module
from backend.store import migrate as migrate_module
from backend.store.database import POOL_SIZE, Database, DatabaseAway
from backend.store.migrate import applied, migrate, migrations
from tests.support.waiting import eventually


async def ask(database, query):
    async with database.connection() as conn:
        return (await (await conn.execute(query)).fetchone())[0]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return Home(tmp_path_factory.mktemp("home"))


@pytest.fixture
async def embedded(home):
    database = await Database.open(schema.Database(), home)
    yield database
    await database.close()


async def test_a_killed_server_is_started_again(embedded):
    assert await ask(embedded, "SELECT 1") == 1
    killed = embedded.embedded.pid
    os.kill(killed, signal.SIGKILL)
    await eventually(lambda: embedded.embedded.pid not in (None, killed) and embedded.trouble is None)
    assert await ask(embedded, "SELECT 2") == 2


async def test_a_hung_server_fails_requests_and_then_comes_back(embedded, monkeypatch):
    monkeypatch.setattr(database_module, "PATIENCE", 1)
    own = await embedded.connect()
    await ask(embedded, "SELECT 1")
    postmaster = embedded.embedded.pid
    os.kill(postmaster, signal.SIGSTOP)
    processes = list(map(int, Path(f"/proc/{postmaster}/task/{postmaster}/children").read_text().split()))
    try:
        for pid in processes:
            os.kill(pid, signal.SIGSTOP)
        with pytest.raises(DatabaseAway):
            await ask(embedded, "SELECT 1")
        with pytest.raises(psycopg.OperationalError):
            await own.execute("SELECT 1")
        with pytest.raises(DatabaseAway, match="has not answered"):
            await ask(embedded, "SELECT 1")
    finally:
        for pid in (*processes, postmaster):
            os.kill(pid, signal.SIGCONT)
    monkeypatch.undo()
    await eventually(lambda: embedded.trouble is None)
    assert await ask(embedded, "SELECT 3") == 3


async def test_connections_are_shared_and_bounded(database):
    pids = await asyncio.gather(
        *(ask(database, "SELECT pg_backend_pid(), pg_sleep(0.01)") for _ in range(40))
    )
    assert 1 < len(set(pids)) <= POOL_SIZE


async def test_a_connection_left_in_a_transaction_is_not_lent_again(database):
    async with database.connection() as conn:
        await conn.execute("BEGIN; CREATE TABLE unfinished ()")
    assert await ask(database, "SELECT to_regclass('unfinished')") is None


async def test_a_refusal_is_not_an_outage_and_quotes_no_row(database):
    with pytest.raises(CorralError, match="the database refused") as raised:
        await ask(database, "INSERT INTO marks VALUES ('hunter2', NULL)")
    assert not isinstance(raised.value, DatabaseAway)
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    "dsn",
    [
        "postgresql://ana:hunter2@127.0.0.1:{port}/corral",
        "host=127.0.0.1 port={port} password=hunter2",
        "host=127.0.0.1 port={port} password=my hunter2",
        "postgresql://ana:my@hunter2@127.0.0.1:{port}/corral",
        "postgresql://ana:hunter2/x@127.0.0.1:{port}/corral",
        "postgresql://ana:%hunter2@127.0.0.1:{port}/corral",
        "postgres:/ana:hunter2@127.0.0.1:{port}",
    ],
)
async def test_no_message_holds_the_password(dsn, tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        config = schema.Database(dsn=dsn.format(port=deaf.getsockname()[1]))
        with pytest.raises(CorralError, match=r"\[database\] dsn") as raised:
            await Database.open(config, Home(tmp_path))
    assert "hunter2" not in str(raised.value)
    assert len(str(raised.value).splitlines()) <= 2


async def test_migrating_twice_changes_nothing(database):
    cluster = await ask(database, "SELECT array_agg(id) FROM cluster")
    async with database.connection() as conn:
        await migrate(conn)
        assert await applied(conn) == migrations().keys()
    assert await ask(database, "SELECT array_agg(id) FROM cluster") == cluster


def test_no_two_migrations_share_a_number():
    assert len(migrations()) == len(list(migrate_module.FOLDER.glob("*.sql")))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(migrate_module, "FOLDER", tmp_path)
    (tmp_path / "0001_first.sql").write_text("CREATE TABLE first (share text DEFAULT '100%')")
    return tmp_path


async def tables(conn):
    found = await conn.execute("SELECT tablename FROM pg_tables WHERE schemaname = 'public'")
    return {name for (name,) in await found.fetchall()}


async def test_a_failing_migration_leaves_no_half(dsn, folder):
    (folder / "0002_second.sql").write_text("CREATE TABLE second (); SELECT 1 / 0")
    async with await psycopg.AsyncConnection.connect(dsn, autocommit=True) as conn:
        with pytest.raises(CorralError, match="division by zero"):
            await migrate(conn)
        assert (await applied(conn), await tables(conn)) == ({1}, {"migrations", "first"})


async def test_a_newer_database_is_refused_untouched(dsn, folder):
    async with await psycopg.AsyncConnection.connect(dsn, autocommit=True) as conn:
        await migrate(conn)
        await conn.execute("INSERT INTO migrations VALUES (900)")
        (folder / "0002_second.sql").write_text("CREATE TABLE second ()")
        with pytest.raises(CorralError, match="from a newer corral"):
            await migrate(conn)
        assert (await applied(conn), await tables(conn)) == ({1, 900}, {"migrations", "first"})
