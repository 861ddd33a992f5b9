"""Connections to PostgreSQL that fail quickly and clearly when it is away or hangs."""

import asyncio
import logging
import os
import select
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any, Self
from weakref import WeakSet

import psycopg
from psycopg.conninfo import conninfo_to_dict, make_conninfo
from psycopg.pq import TransactionStatus

from backend.config import schema
from backend.config.home import Home
from backend.model.errors import CorralError
from backend.store.embedded import Embedded

log = logging.getLogger(__name__)

Connection = psycopg.AsyncConnection[tuple[Any, ...]]

POOL_SIZE = 8
PATIENCE = 5  # seconds without an answer to a ping, after which the database counts as hung
_PING_EVERY = 0.5
_DEFAULTS: dict[str, str | int | None] = {
    "connect_timeout": 10,
    "application_name": "corral",
    "client_encoding": "UTF8",
}


class DatabaseAway(CorralError):
    """It cannot be reached or cannot write just now; the same request may work later."""


@contextmanager
def translated() -> Iterator[None]:
    """Turns the driver's errors into ours. Only the first line is kept: the rest can quote a row."""
    try:
        yield
    except psycopg.Error as error:
        cause = error.diag.message_primary or str(error).strip().partition("\n")[0]
        too_large = (error.sqlstate or "").startswith("54")  # the driver counts that as operational
        if isinstance(error, psycopg.OperationalError | psycopg.InterfaceError) and not too_large:
            cause = cause.rpartition(" failed: ")[2]
            raise DatabaseAway(f"the database is away: {' '.join(cause.split())}") from error
        raise CorralError(f"the database refused: {cause}") from error


def checked_dsn(dsn: str) -> str:
    """Adds our defaults. libpq's own complaints would quote the password, or a piece that it misread."""
    try:
        parts = conninfo_to_dict(dsn.strip())
    except psycopg.Error:
        parts = None
    if (
        parts is None
        or "@" in str(parts.get("host", ""))[1:] + str(parts.get("dbname", ""))
        or str(parts.get("port", "")).strip("0123456789,")
    ):
        raise CorralError(
            "[database] dsn cannot be read; write it as postgresql://USER:PASSWORD@HOST/NAME, "
            "with @ as %40, / as %2F and % as %25 in the password"
        )
    return make_conninfo("", **(_DEFAULTS | parts))


class Database:
    def __init__(self, dsn: str, embedded: Embedded | None = None) -> None:
        self.embedded = embedded
        self.trouble: str | None = None  # why it is away, as of the last ping
        self.searches = asyncio.Semaphore(POOL_SIZE // 4)  # keeps most of the pool for the rest
        self._dsn = checked_dsn(dsn)
        self._hung = False
        self._open: WeakSet[Connection] = WeakSet()
        self._idle: list[Connection] = []
        self._slots = asyncio.Semaphore(POOL_SIZE)
        self._closing = asyncio.Event()
        self._watcher: asyncio.Task[None] | None = None

    @classmethod
    async def open(cls, config: schema.Database, home: Home) -> Self:
        embedded = Embedded(home, config.user) if config.dsn is None else None
        try:
            if embedded:
                await asyncio.to_thread(embedded.start)
            database = cls(embedded.dsn if embedded else config.dsn or "", embedded)
            probe = await database.connect()
        except BaseException as error:
            if embedded:
                embedded.stop()
            elif isinstance(error, DatabaseAway):
                raise DatabaseAway(f"{error}\ncheck that PostgreSQL runs, and [database] dsn") from None
            raise
        database._watcher = asyncio.create_task(database._watch(probe))
        return database

    async def connect(self) -> Connection:
        """A connection of one's own, in autocommit. It is cut if the database hangs."""
        if self._hung:
            raise DatabaseAway(self.trouble)
        return await self._connect()

    @asynccontextmanager
    async def connection(self) -> AsyncIterator[Connection]:
        """A pooled connection, in autocommit."""
        async with self._slots:
            with translated():
                conn = await self._take()
                try:
                    yield conn
                finally:
                    if conn.info.transaction_status == TransactionStatus.IDLE:
                        self._idle.append(conn)
                    else:
                        await conn.close()

    async def close(self) -> None:
        self._closing.set()
        self._cut_all()
        if self._watcher:
            await self._watcher
        for conn in list(self._open):
            await conn.close()
        if self.embedded:
            await asyncio.to_thread(self.embedded.stop)

    async def _connect(self) -> Connection:
        with translated():
            conn = await psycopg.AsyncConnection.connect(self._dsn, autocommit=True)
        self._open.add(conn)
        return conn

    async def _take(self) -> Connection:
        while self._idle:
            conn = self._idle.pop()
            if not _hung_up(conn):
                return conn
            await conn.close()
        conn = await self.connect()
        await conn.execute("SET lock_timeout = '10s'")
        return conn

    async def _watch(self, probe: Connection | None) -> None:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_PING_EVERY):
                    await self._closing.wait()
            if self._closing.is_set():
                return
            ping = asyncio.create_task(self._ping(probe))
            # Counted in steps, so that a stall of our own event loop is not blamed on the database.
            for _ in range(PATIENCE * 2):
                await asyncio.wait([ping], timeout=0.5)
            if not ping.done():
                self._hung = True
                self._note(f"the database is away: it has not answered for {PATIENCE} s")
                self._cut_all()
            try:
                probe = await ping
            except CorralError as error:
                probe = None
                if not self._hung and not self._closing.is_set():
                    self._note(str(error))
            else:
                self._hung = False
                self._note(None)

    async def _ping(self, probe: Connection | None) -> Connection:
        if self.embedded:
            self.embedded.trim_log()
        if probe is None or _hung_up(probe):
            if probe:
                await probe.close()
            if self.embedded and self.embedded.pid is None:
                self._note("the database is away: PostgreSQL died and is being started again")
                await asyncio.to_thread(self.embedded.start)
            probe = await self._connect()
        with translated():
            await probe.execute("")
        return probe

    def _note(self, trouble: str | None) -> None:
        if (trouble is None) != (self.trouble is None):
            log.warning("%s", trouble or "the database is back")
        self.trouble = trouble

    def _cut_all(self) -> None:
        """Wakes whoever waits for an answer. Cancelling them would not: psycopg then waits for the server."""
        for conn in self._open:
            with suppress(OSError, psycopg.Error), socket.socket(fileno=os.dup(conn.fileno())) as link:
                link.shutdown(socket.SHUT_RDWR)


def _hung_up(conn: Connection) -> bool:
    """A server has nothing to say on an idle connection but goodbye."""
    if conn.closed:
        return True
    poll = select.poll()
    poll.register(conn.fileno(), select.POLLIN)
    return bool(poll.poll(0))
