"""A real PostgreSQL for tests: one server a test process, and an empty database for each test."""

import atexit
import functools
import itertools
import shutil
import tempfile
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from pathlib import Path

import psycopg
import pytest
from psycopg.conninfo import make_conninfo

from backend.config import schema
from backend.config.home import Home
from backend.store.database import Database
from backend.store.embedded import Embedded
from backend.store.migrate import migrate

_numbers = itertools.count()


@functools.cache
def shared_server() -> Embedded:
    folder = Path(tempfile.mkdtemp(prefix="corral-test-postgres-"))
    atexit.register(shutil.rmtree, folder)
    server = Embedded(Home(folder))
    atexit.register(server.stop)
    server.start()
    return server


@contextmanager
def empty_database() -> Iterator[str]:
    """Its DSN, which works in this process and in others of the same user and PID namespace."""
    server, name = shared_server().dsn, f"test_{next(_numbers)}"
    with psycopg.connect(server, autocommit=True) as admin:
        admin.execute(f"CREATE DATABASE {name}")
        try:
            yield make_conninfo(server, dbname=name)
        finally:
            admin.execute(f"DROP DATABASE {name} WITH (FORCE)")


@pytest.fixture
def dsn() -> Iterator[str]:
    with empty_database() as dsn:
        yield dsn


@pytest.fixture
async def database(dsn: str, tmp_path: Path) -> AsyncIterator[Database]:
    """Open, with every migration applied."""
    database = await Database.open(schema.Database(dsn=dsn), Home(tmp_path))
    try:
        async with database.connection() as conn:
            await migrate(conn)
        yield database
    finally:
        await database.close()
