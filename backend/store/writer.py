"""The one connection that writes the record. It also holds the lock that keeps other servers out."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from backend.model.errors import CorralError
from backend.store import records
from backend.store.change import Change
from backend.store.database import Connection, Database, DatabaseAway, translated
from backend.store.migrate import WRITER_LOCK, migrate


class Writer:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._connection: Connection
        self._backend_pid = 0
        self._revision = 0

    @asynccontextmanager
    async def opening(self) -> AsyncIterator[Connection]:
        """Takes the lock and migrates, then lends the connection for the first reads."""
        self._connection = await self._database.connect()
        try:
            with translated():
                # The connection of a server that was just killed may take a moment to end.
                for _ in range(20):
                    if await self._lock():
                        break
                    await asyncio.sleep(0.1)
                else:
                    raise CorralError("another corral server is using this database: stop it first")
                await migrate(self._connection)
                self._revision = (await records.read_position(self._connection))[1]
                yield self._connection
        except BaseException:
            await self.close()
            raise

    async def close(self) -> None:
        await self._connection.close()

    async def write(self, change: Change) -> None:
        with translated():
            await records.write(self._connection, change, self._revision + 1)
        self._revision += 1

    async def probe(self) -> None:
        with translated():
            await self._connection.execute("SELECT 1")

    async def reconnect(self) -> bool:
        """Waits for the database. True if the write that was cut off had been committed."""
        while True:
            await self.close()
            with suppress(DatabaseAway):
                self._connection = await self._database.connect()
                with translated():
                    await self._end_own_backend()
                    if await self._lock():
                        revision = (await records.read_position(self._connection))[1]
                        break
            await asyncio.sleep(0.2)
        if revision not in (self._revision, self._revision + 1):
            raise CorralError(
                "the database was changed while this server was cut off from it: start it again"
            )
        landed, self._revision = revision > self._revision, revision
        return landed

    async def _lock(self) -> bool:
        cursor = await self._connection.execute("SELECT pg_try_advisory_lock(%s)", [WRITER_LOCK])
        ((locked,),) = await cursor.fetchall()
        if locked:
            self._backend_pid = self._connection.info.backend_pid
            await self._connection.execute("SET plan_cache_mode = force_generic_plan")
        return bool(locked)

    async def _end_own_backend(self) -> None:
        """After a cut link, the database may still hold the lock for our old connection."""
        await self._connection.execute(
            "SELECT pg_terminate_backend(pid) FROM pg_locks"
            " WHERE locktype = 'advisory' AND pid = %s AND pid <> pg_backend_pid()",
            [self._backend_pid],
        )
