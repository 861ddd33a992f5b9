"""History's partitions: made when first needed, packed once full, and dropped by age or for room."""

import shutil
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from psycopg.errors import LockNotAvailable

from backend.config.history import DEFAULT_MAX_SIZE, History
from backend.store.database import Connection

HOUR, DAY = 3600, 24 * 3600
PACKED_SECONDS = 900  # of a packed row, which then stays small enough to be stored in line
BLOCKS = "sample_blocks"
SPANS = {
    BLOCKS: HOUR,
    "sample_minutes": DAY,
    "sample_named": DAY,
    "sample_peaks": DAY,
    "sample_named_peaks": DAY,
}
_SETTLED = 120  # seconds after its end, by which every node in touch has reported into a partition
_NAMING = "%Y%m%d%H"

_LIST = """
    SELECT parent.relname, child.relname, pg_total_relation_size(child.oid), pg_relation_size(child.oid),
           obj_description(child.oid, 'pg_class')
    FROM pg_inherits
    JOIN pg_class parent ON parent.oid = inhparent
    JOIN pg_class child ON child.oid = inhrelid
    WHERE inhparent = ANY(%s::text[]::regclass[]) AND child.relname ~ '_[0-9]{10}$'
"""
# Readers go on until the last two steps.
_PACK = """
    LOCK {name} IN EXCLUSIVE MODE;
    CREATE TEMPORARY TABLE packed ON COMMIT DROP AS
        SELECT job_key, min(time) AS time,
               extract(epoch FROM max(time + seconds * interval '1 s') - min(time))::smallint AS seconds,
               node, string_agg(data, '' ORDER BY time, seconds) AS data
        FROM {name}
        GROUP BY job_key, node, floor(extract(epoch FROM time) / {seconds});
    TRUNCATE {name};
    INSERT INTO {name} SELECT * FROM packed ORDER BY job_key, node, time;
"""


class Partition(NamedTuple):
    end: int
    table: str
    name: str
    size: int
    packed: bool


def timestamp(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)


def partition_name(table: str, time: int) -> str:
    return f"{table}_{timestamp(time - time % SPANS[table]):{_NAMING}}"


async def create(conn: Connection, table: str, time: int) -> None:
    """Attaching, unlike PARTITION OF, does not wait for the table's readers."""
    name, start = partition_name(table, time), time - time % SPANS[table]
    if await (await conn.execute("SELECT to_regclass(%s)", [name])).fetchone() != (None,):
        return
    fill = 70 if table.endswith("peaks") else 100  # room to update rows in place
    await conn.execute(
        f"CREATE TABLE {name} (LIKE {table} INCLUDING ALL) WITH (fillfactor = {fill});"
        f"ALTER TABLE {table} ATTACH PARTITION {name}"
        f" FOR VALUES FROM ('{timestamp(start)}') TO ('{timestamp(start + SPANS[table])}')"
    )


async def listed(conn: Connection) -> list[Partition]:
    """Those that end first come first."""
    found = []
    for table, name, size, heap, note in await (await conn.execute(_LIST, [list(SPANS)])).fetchall():
        start = int(datetime.strptime(name[-10:], _NAMING).replace(tzinfo=UTC).timestamp())
        found.append(Partition(start + SPANS[table], table, name, size, note == _packed_note(heap)))
    return sorted(found)


def size_cap(config: History, folder: Path | None) -> int:
    """`folder` holds the embedded database."""
    if config.max_size:
        return config.max_size
    return min(DEFAULT_MAX_SIZE, shutil.disk_usage(folder).total // 5) if folder else DEFAULT_MAX_SIZE


def expired(partition: Partition, config: History, now: float) -> bool:
    return partition.end <= now - (config.full_resolution if partition.table == BLOCKS else config.per_minute)


def over_cap(partitions: list[Partition], cap: int) -> list[Partition]:
    excess = sum(partition.size for partition in partitions) - cap
    doomed = []
    for partition in partitions:
        if excess > 0:
            doomed.append(partition)
            excess -= partition.size
    return doomed


def due_for_packing(partition: Partition, now: float) -> bool:
    return partition.table == BLOCKS and not partition.packed and partition.end + _SETTLED <= now


async def pack(conn: Connection, partition: Partition) -> None:
    """A minute a row costs more in row and index than in samples."""
    name = partition.name
    if await _unless_busy(conn, _PACK.format(name=name, seconds=PACKED_SECONDS)):
        row = await (await conn.execute("SELECT pg_relation_size(%s::text::regclass)", [name])).fetchone()
        await conn.execute(f"COMMENT ON TABLE {name} IS '{_packed_note(row[0] if row else 0)}'")


async def drop(conn: Connection, partition: Partition) -> bool:
    return await _unless_busy(conn, f"DROP TABLE {partition.name}")


async def _unless_busy(conn: Connection, statements: str) -> bool:
    """Waiting for a backup or a long query would hold up everyone behind us; the next round tries again."""
    try:
        async with conn.transaction():
            await conn.execute("SET LOCAL lock_timeout = '300ms';" + statements)
    except LockNotAvailable:
        return False
    return True


def _packed_note(size: int) -> str:
    """Late samples make the partition grow, and so due again."""
    return f"packed to {size} bytes"
