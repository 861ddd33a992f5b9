"""Writes samples, once each however often they arrive, and keeps history within its age and size."""

import asyncio
from dataclasses import dataclass, field
from typing import Any

from msgspec import json

from backend.agent.samples import METRICS
from backend.config.history import History
from backend.model.errors import CorralError
from backend.store import history_partitions as partitions
from backend.store.database import Connection, Database
from backend.store.history_partitions import BLOCKS, HOUR, SPANS, Partition, timestamp

NODE_KEY = 0  # in place of a job's key
TOTAL = ""  # in place of a node's name
COLUMNS = tuple(f"{metric}_{kind}" for metric in METRICS for kind in ("mean", "max"))
_MOST_ROWS = 4000  # a statement


def _insert_with_peaks(table: str, peaks: str, keys: str, maxima: list[str]) -> str:
    """Only rows that are new reach the peaks, so a repeated report adds nothing to a sum."""

    def each(template: str) -> str:
        return ", ".join(template.format(c=column) for column in maxima)

    into = f"INSERT INTO {peaks} AS old ({keys}, node, step, time, nodes, {each('{c}')})"
    update = f"ON CONFLICT ({keys}, node, step, time) DO UPDATE SET"
    return f"""
        new_{table} AS (
            INSERT INTO {table} SELECT * FROM json_populate_recordset(NULL::{table}, %({table})s::json)
            ON CONFLICT DO NOTHING RETURNING *
        ), total_{table} AS (
            {into} SELECT {keys}, '', 60, time, count(*), {each("sum({c})")}
            FROM new_{table} WHERE job_key = ANY(%(wide)s::bigint[]) GROUP BY {keys}, time
            {update} nodes = old.nodes + excluded.nodes,
                {each("{c} = coalesce(old.{c} + excluded.{c}, old.{c}, excluded.{c})")}
            RETURNING *
        ), hourly_{table} AS (
            {into} SELECT {keys}, node, 3600, date_trunc('hour', time, 'UTC') AS hour,
                max(nodes), {each("max({c})")}
            FROM (SELECT {keys}, node, time, 1 AS nodes, {each("{c}")} FROM new_{table}
                  UNION ALL SELECT {keys}, node, time, nodes, {each("{c}")} FROM total_{table}) AS minutes
            GROUP BY {keys}, node, hour
            {update} nodes = greatest(old.nodes, excluded.nodes),
                {each("{c} = greatest(old.{c}, excluded.{c})")}
        )"""


_INSERT = f"""
    WITH {_insert_with_peaks("sample_minutes", "sample_peaks", "job_key", [f"{m}_max" for m in METRICS])},
         {_insert_with_peaks("sample_named", "sample_named_peaks", "job_key, metric", ["max"])}
    INSERT INTO sample_blocks
    SELECT * FROM json_populate_recordset(NULL::sample_blocks, %(sample_blocks)s::json)
    ON CONFLICT DO NOTHING
"""

Row = dict[str, Any]


@dataclass(slots=True)
class Batch:
    blocks: list[Row] = field(default_factory=list)
    minutes: list[Row] = field(default_factory=list)
    named: list[Row] = field(default_factory=list)
    wide: set[int] = field(default_factory=set)  # keys of jobs on several nodes
    needs: set[tuple[str, int]] = field(default_factory=set)  # tables, and hours in them

    def __len__(self) -> int:
        return len(self.blocks) + len(self.minutes) + len(self.named)

    def add_block(self, key: int, node: str, start: int, seconds: int, data: bytes) -> None:
        """The block must lie within one minute of the clock."""
        self.blocks.append(_row(key, node, start, seconds=seconds, data="\\x" + data.hex()))
        self.needs.add((BLOCKS, start - start % HOUR))

    def add_minute(
        self,
        key: int,
        node: str,
        time: int,
        seconds: int,
        metrics: list[float | None],
        named: dict[str, tuple[float, float]],
        loads: list[list[int | None]],
    ) -> None:
        row = _row(key, node, time, seconds=seconds)
        row.update(zip(COLUMNS, map(_as_real, metrics), strict=False))
        row.update(zip(("load_mean", "load_max"), loads, strict=False))
        self.minutes.append(row)
        self.named += [
            _row(key, node, time, metric=metric, mean=_as_real(mean), max=_as_real(peak))
            for metric, (mean, peak) in named.items()
        ]
        self.needs.update((table, time - time % HOUR) for table in SPANS if table != BLOCKS)

    def absorb(self, other: Batch) -> None:
        self.blocks += other.blocks
        self.minutes += other.minutes
        self.named += other.named
        self.wide |= other.wide
        self.needs |= other.needs


def _row(key: int, node: str, time: int, **values: object) -> Row:
    return {"job_key": key, "node": node, "time": timestamp(time), **values}


def _as_real(value: float | None) -> float | None:
    """PostgreSQL refuses a `real` that underflows or overflows, and with it every node's rows."""
    if not value or 1e-30 < abs(value) < 1e30:
        return value
    return 0 if abs(value) < 1 else 1e30 if value > 0 else -1e30


class HistoryStore:
    """`run` must be running for `add` to return."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._waiting: asyncio.Queue[tuple[Batch, asyncio.Future[None]]] = asyncio.Queue()
        self._newest: asyncio.Future[None] | None = None
        self._present: set[tuple[str, int]] = set()
        self._partitioning = asyncio.Lock()

    async def add(self, batch: Batch) -> None:
        """Returns once it is durable."""
        if batch:
            self._newest = asyncio.get_running_loop().create_future()
            self._waiting.put_nowait((batch, self._newest))
            await self._newest

    async def settled(self) -> None:
        """Waits for what has been added so far."""
        if self._newest:
            await asyncio.wait([self._newest])

    async def run(self) -> None:
        while True:
            whole, outcomes = Batch(), list[asyncio.Future[None]]()
            while not outcomes or (not self._waiting.empty() and len(whole) < _MOST_ROWS):
                batch, outcome = await self._waiting.get()
                whole.absorb(batch)
                outcomes.append(outcome)
            failure = None
            try:
                await self.write(whole)
            except CorralError as error:
                failure = error
            for outcome in outcomes:
                if not outcome.done():
                    outcome.set_exception(failure) if failure else outcome.set_result(None)

    async def write(self, batch: Batch) -> None:
        tables = {BLOCKS: batch.blocks, "sample_minutes": batch.minutes, "sample_named": batch.named}
        arguments = {table: json.encode(rows).decode() for table, rows in tables.items()}
        async with self._partitioning, self._database.connection() as conn:
            present, self._present = self._present, set()  # after a failure, look again
            for table, hour in sorted(batch.needs - present):
                await partitions.create(conn, table, hour)
            await conn.execute(_INSERT, {**arguments, "wide": list(batch.wide)})
            self._present = present | batch.needs

    async def tidy(self, config: History, cap: int, now: float) -> list[Partition]:
        """Expires and packs. Returns what it dropped early, for room."""
        async with self._database.connection() as conn:
            found = await partitions.listed(conn)
            await self._drop(conn, [each for each in found if partitions.expired(each, config, now)])
            for partition in await partitions.listed(conn):
                if partitions.due_for_packing(partition, now):
                    await partitions.pack(conn, partition)
            return await self._drop(conn, partitions.over_cap(await partitions.listed(conn), cap))

    async def _drop(self, conn: Connection, doomed: list[Partition]) -> list[Partition]:
        dropped = []
        for partition in doomed:
            async with self._partitioning:
                self._present.clear()
                if not await partitions.drop(conn, partition):
                    break
            dropped.append(partition)
        return dropped
