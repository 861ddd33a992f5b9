"""Saves the database to a file and loads it again.

A backup is a zip archive: a manifest, and each table in COPY's text format. It holds no SQL and needs no
pg_dump, so it moves between PostgreSQL versions, and between the embedded server and a site's own.
"""

import asyncio
import os
import tempfile
import zlib
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated
from zipfile import ZIP_DEFLATED, BadZipFile, ZipFile

import msgspec
import psycopg
from msgspec import Meta, Struct
from psycopg.sql import SQL, Identifier

from backend.config.home import Home
from backend.config.schema import Config
from backend.model.errors import CorralError
from backend.store.catalogue import drop_ours, grants_on_ours, our_names, our_objects
from backend.store.database import Connection, Database, translated
from backend.store.migrate import WRITER_LOCK, applied, migrate, refuse_newer

_MANIFEST = "corral-backup.json"
_CHUNK = 1 << 20
# RuntimeError: a flipped bit made a member look encrypted, or compressed in an unknown way.
_DAMAGE = (BadZipFile, KeyError, EOFError, zlib.error, msgspec.MsgspecError, RuntimeError, ValueError)
_BOUND = r"\A(DEFAULT|FOR VALUES FROM \([\w' :.+-]+\) TO \([\w' :.+-]+\))\Z"

_LEAVES = """
    SELECT c.relname, p.relname, pg_get_expr(c.relpartbound, c.oid),
           ARRAY(SELECT attname::text FROM pg_attribute
                 WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped AND attgenerated = ''
                 ORDER BY attnum)
    FROM pg_class c
    LEFT JOIN pg_inherits i ON i.inhrelid = c.oid
    LEFT JOIN pg_class p ON p.oid = i.inhparent
    WHERE c.relkind = 'r' AND coalesce(p.oid, c.oid) = to_regclass(%s)
    ORDER BY 1
"""
_SEQUENCES = """
    SELECT c.relname, pg_sequence_last_value(c.oid)
    FROM pg_class c
    LEFT JOIN pg_depend d ON d.classid = 'pg_class'::regclass AND d.objid = c.oid AND d.deptype IN ('a', 'i')
    WHERE c.relkind = 'S' AND coalesce(d.refobjid, c.oid) IN (SELECT to_regclass(unnest(%s::text[])))
"""


class _Table(Struct):
    name: str
    parent: str | None  # of a partition
    bound: Annotated[str, Meta(pattern=_BOUND)] | None
    columns: list[str]

    def copy(self, direction: str) -> str:
        columns = SQL(", ").join(map(Identifier, self.columns))
        return f"COPY {Identifier(self.name).as_string()} ({columns.as_string()}) {direction}"


class _Manifest(Struct):
    migrations: set[int]
    tables: list[_Table]
    sequences: dict[str, int]


def backup(config: Config, home: Home, file: Path) -> str:
    """Saves one consistent moment, whether or not the server runs."""
    file = Path(file)
    try:
        if config.database.dsn is None and not home.database.exists():
            raise CorralError(f"there is no database in {home.path} yet, so nothing to back up")
        _must_be_replaceable(file)
        # mkstemp's mode is 0600, which matters: waiting jobs' environments are inside.
        descriptor, draft = tempfile.mkstemp(prefix=f".{file.name}.", dir=file.parent)
        try:
            with open(descriptor, "wb") as stream:
                with ZipFile(stream, "w", ZIP_DEFLATED, compresslevel=1) as archive:
                    asyncio.run(_save(config, home, archive))
                stream.flush()
                os.fsync(descriptor)
            os.replace(draft, file)
        except BaseException:
            os.unlink(draft)
            raise
    except OSError as error:
        raise CorralError(f"cannot back up to {file}: {error.strerror}") from error
    return f"Saved the database to {file}"


def restore(config: Config, home: Home, file: Path) -> str:
    """Replaces everything in one transaction, so a damaged file changes nothing."""
    try:
        with ZipFile(file) as archive:
            manifest = msgspec.json.decode(archive.read(_MANIFEST), type=_Manifest)
            refuse_newer(manifest.migrations, str(file))
            asyncio.run(_load(config, home, archive, manifest))
    except OSError as error:
        raise CorralError(f"cannot read {file}: {error.strerror or error}; nothing was changed") from error
    except _DAMAGE as error:
        raise CorralError(f"{file} is not a corral backup, or is damaged; nothing was changed") from error
    return f"Restored the database from {file}"


def _must_be_replaceable(file: Path) -> None:
    if not os.path.lexists(file):
        return
    if file.is_file() and not file.is_symlink():
        if file.stat().st_size == 0:
            return
        try:
            with ZipFile(file) as archive:
                archive.getinfo(_MANIFEST)
            return
        except _DAMAGE:
            pass
    raise CorralError(f"{file} exists and is not an earlier backup; name another file")


@asynccontextmanager
async def _connected(config: Config, home: Home) -> AsyncIterator[Connection]:
    database = await Database.open(config.database, home)
    try:
        with translated():
            conn = await database.connect()
            await conn.execute(
                "SET DateStyle = ISO; SET IntervalStyle = postgres; SET extra_float_digits = 3"
            )
            yield conn
    finally:
        await database.close()


async def _sequences(conn: Connection) -> dict[str, int]:
    rows = await (await conn.execute(_SEQUENCES, [our_names()])).fetchall()
    return {name: value for name, value in rows if value is not None}


async def _save(config: Config, home: Home, archive: ZipFile) -> None:
    async with _connected(config, home) as conn, conn.transaction():
        await conn.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY")
        numbers = await applied(conn)
        if not numbers:
            raise CorralError("the database is empty, so there is nothing to back up")
        refuse_newer(numbers, "the database")
        tables = [
            _Table(*row)
            for name in our_names()
            for row in await (await conn.execute(_LEAVES, [name])).fetchall()
        ]
        # Expiry must not drop a partition before its turn comes.
        await conn.execute(
            SQL("LOCK {} IN ACCESS SHARE MODE").format(SQL(", ").join(Identifier(t.name) for t in tables))
        )
        archive.writestr(_MANIFEST, msgspec.json.encode(_Manifest(numbers, tables, await _sequences(conn))))
        for table in tables:
            with archive.open(f"tables/{table.name}", "w", force_zip64=True) as member:
                async with conn.cursor().copy(table.copy("TO STDOUT")) as rows:
                    chunk = bytearray()
                    async for row in rows:
                        chunk += row
                        if len(chunk) >= _CHUNK:
                            member.write(chunk)
                            chunk.clear()
                    member.write(chunk)


async def _load(config: Config, home: Home, archive: ZipFile, manifest: _Manifest) -> None:
    async with _connected(config, home) as conn, conn.transaction():
        locked = await conn.execute("SELECT pg_try_advisory_xact_lock(%s)", [WRITER_LOCK])
        if await locked.fetchone() != (True,):
            raise CorralError("a corral server is using this database; stop it first with `corral down`")
        present = await applied(conn)
        refuse_newer(present, "the database")
        last_jobs, grants = [], []
        if present:
            last_jobs = await (await conn.execute("SELECT last_job, id FROM cluster")).fetchall()
            grants = await grants_on_ours(conn)
            await drop_ours(conn)
        await migrate(conn, only=manifest.migrations)
        try:
            await _fill(conn, archive, manifest.tables)
        except (psycopg.DataError, psycopg.IntegrityError) as error:
            raise ValueError("a row does not fit its table") from error
        for name, value in manifest.sequences.items():
            await conn.execute("SELECT setval(%s, %s)", [name, value])
        await migrate(conn)
        for grant in grants:
            await conn.execute(grant)
        # Ids given out since the backup name output files and jobs on nodes, so they are not used again.
        await conn.cursor().executemany(
            "UPDATE cluster SET last_job = greatest(last_job, %s) WHERE id = %s", last_jobs
        )


async def _fill(conn: Connection, archive: ZipFile, tables: list[_Table]) -> None:
    ours = [name for kind, name in our_objects() if kind == "TABLE"]
    for table in tables:
        if (table.parent or table.name) not in ours:
            raise ValueError(table.name)
        name = Identifier(table.name)
        if table.parent:
            create = SQL("CREATE TABLE IF NOT EXISTS {} PARTITION OF {} {}")
            await conn.execute(create.format(name, Identifier(table.parent), SQL(table.bound or "")))
        await conn.execute(SQL("DELETE FROM {}").format(name))  # rows that a migration put there
        with archive.open(f"tables/{table.name}") as member:
            async with conn.cursor().copy(table.copy("FROM STDIN")) as rows:
                while chunk := member.read(_CHUNK):
                    await rows.write(chunk)
        await conn.execute(SQL("ANALYZE {}").format(name))
