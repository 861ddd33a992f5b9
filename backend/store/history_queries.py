"""Reads stored samples. Times are whole seconds, and a range includes its start but not its end."""

from typing import Any

from backend.agent.samples import METRICS
from backend.store.database import Connection
from backend.store.history import TOTAL
from backend.store.history_partitions import HOUR, PACKED_SECONDS, timestamp

_WHERE = "job_key = %(key)s AND node = ANY(%(nodes)s) AND time >= %(start)s AND time < %(end)s"
_EPOCH = "date_part('epoch', time)::bigint"


class HistoryReader:
    """Of one job, or with NODE_KEY of nodes."""

    def __init__(self, conn: Connection, key: int) -> None:
        self._conn, self._key = conn, key

    async def blocks(self, nodes: list[str], start: int, end: int) -> list[tuple[str, bytes]]:
        """They may overlap each other, and reach outside the range."""
        query = f"SELECT node, data FROM sample_blocks WHERE {_WHERE} ORDER BY time, seconds"
        return await self._rows(query, nodes, start - start % PACKED_SECONDS, end)

    async def means(
        self, nodes: list[str], start: int, end: int, metrics: tuple[str, ...] = METRICS
    ) -> list[tuple[Any, ...]]:
        """The minute, the node, and the mean and the maximum of each metric."""
        columns = ", ".join(f"{metric}_mean, {metric}_max" for metric in metrics)
        query = f"SELECT {_EPOCH}, node, {columns} FROM sample_minutes WHERE {_WHERE}"
        return await self._rows(query, nodes, start, end)

    async def named_means(
        self, nodes: list[str], start: int, end: int
    ) -> list[tuple[int, str, str, float, float]]:
        query = f"SELECT {_EPOCH}, node, metric, mean, max FROM sample_named WHERE {_WHERE}"
        return await self._rows(query, nodes, start, end)

    async def peaks(
        self, metric: str, nodes: list[str], start: int, end: int, width: int, at_least: int = 1
    ) -> list[tuple[str, int, float]]:
        """Each node's maximum in each interval of `width` seconds, a whole number of minutes.

        `nodes` may be [TOTAL]; sums over fewer than `at_least` nodes are then left out.
        """
        named = metric not in METRICS
        column, where = ("max", f"{_WHERE} AND metric = %(metric)s") if named else (f"{metric}_max", _WHERE)
        table = "sample_named" if named else "sample_minutes"
        if width % HOUR == 0 or nodes == [TOTAL]:
            table = "sample_named_peaks" if named else "sample_peaks"
            where += f" AND step = {60 if width % HOUR else HOUR} AND nodes >= {at_least:d}"
        query = f"""
            SELECT node, {_EPOCH} / {width:d} * {width:d}, max({column})
            FROM {table} WHERE {where} AND {column} IS NOT NULL GROUP BY 1, 2
        """
        return await self._rows(query, nodes, start - start % width, end, metric=metric)

    async def metrics(self, node: str, start: int, end: int) -> set[str]:
        """Those that have values in the range."""
        start -= start % HOUR
        counts = ", ".join(f"count({metric}_max)" for metric in METRICS)
        where = f"{_WHERE} AND step = {HOUR}"
        [counted] = await self._rows(f"SELECT {counts} FROM sample_peaks WHERE {where}", [node], start, end)
        named = await self._rows(
            f"SELECT DISTINCT metric FROM sample_named_peaks WHERE {where}", [node], start, end
        )
        return {metric for metric, count in zip(METRICS, counted, strict=True) if count} | {
            name for (name,) in named
        }

    async def _rows(self, query: str, nodes: list[str], start: int, end: int, **more: str) -> list[Any]:
        arguments = {
            "key": self._key,
            "nodes": nodes,
            "start": timestamp(start),
            "end": timestamp(end),
            **more,
        }
        # Unprepared, so that each plan leaves out the partitions outside its range.
        return await (await self._conn.execute(query, arguments, prepare=False, binary=True)).fetchall()
