"""Finds finished jobs, in steps whose cost does not grow with the number stored.

SQL only narrows the search: it never drops a job that matches, and the caller tests what comes back.
"""

import re
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager
from typing import Any

from msgspec import json

from backend.model.filters import Compare, Filter, Like, OneOf, Overlaps, Term, Word
from backend.model.jobs import Job
from backend.store.database import Database

PAGE = 1000
STRIDE = 50_000  # the most keys that one query looks through

_CPUS = """coalesce(
    (SELECT sum(jsonb_array_length(share->'cpus')) FROM jsonb_array_elements(record->'shares') share),
    coalesce((record#>>'{ask,cpus}')::bigint, 1) * coalesce((record#>>'{ask,nodes}')::bigint, 1))"""
_RUN_SECONDS = """greatest(0, (record->>'ended')::float8 - (record->>'started')::float8 - (
    SELECT coalesce(sum(coalesce(pause->>1, record->>'ended')::float8 - (pause->>0)::float8), 0)
    FROM jsonb_array_elements(record->'pauses') pause))"""
_COLUMNS = {
    "id": "id",
    "name": "name",
    "user": "user_name",
    "queue": "queue",
    "state": "state",
    "reason": "record->>'reason'",
    "exit_status": "exit_status",
    "mem_peak": "(record#>>'{usage,mem_peak}')::float8",
    "run_seconds": _RUN_SECONDS,
    "time_fraction": f"{_RUN_SECONDS} / nullif((record#>>'{{ask,time}}')::float8, 0)",
    "cpus": _CPUS,
    "node_count": "coalesce(nullif(cardinality(nodes), 0), (record#>>'{ask,nodes}')::bigint, 1)",
    "words": "concat_ws(E'\\n', id, name, user_name, queue, array_to_string(nodes, E'\\n'))",
}
_read_job = json.Decoder(Job).decode


class Search:
    def __init__(self, database: Database, terms: Filter, line: AbstractAsyncContextManager[None]) -> None:
        """`line` is held during each step."""
        self._database, self._line = database, line
        self._values: list[Any] = []
        conditions = [self._condition(term) for term in terms]
        self._hopeless = "false" in conditions
        self._where = " AND ".join(["ended IS NOT NULL", *conditions])

    async def latest(self) -> list[Job]:
        """Among the last page of jobs to end, however long ago they were submitted."""
        last = f"SELECT * FROM jobs WHERE ended IS NOT NULL ORDER BY ended DESC LIMIT {PAGE}"
        return await self._read(f"({last}) jobs WHERE {self._where}")

    async def pages(self, last_key: int, newest_first: bool) -> AsyncIterator[list[Job]]:
        """By key. A page may be empty."""
        low, high = 1, last_key
        while low <= high:
            first, last = (max(low, high - STRIDE), high) if newest_first else (low, min(high, low + STRIDE))
            order = f"ORDER BY key {'DESC' if newest_first else ''} LIMIT {PAGE}"
            jobs = await self._read(f"jobs WHERE {self._where} AND key BETWEEN {first} AND {last} {order}")
            full = len(jobs) == PAGE
            if newest_first:
                high = (jobs[-1].key if full else first) - 1
            else:
                low = (jobs[-1].key if full else last) + 1
            yield jobs

    async def _read(self, source: str) -> list[Job]:
        if self._hopeless:
            return []
        async with self._line, self._database.searches, self._database.connection() as conn:
            # Never prepared: the best plan depends on how common the values are.
            found = await conn.execute(f"SELECT record::text FROM {source}", self._values, prepare=False)
            return [_read_job(record) for (record,) in await found.fetchall()]

    def _condition(self, term: Term) -> str:
        column = _COLUMNS.get(term.column)
        match term:
            case Overlaps("nodes", names, negated):
                return f"{'NOT ' * negated}nodes && {self._value(sorted(names))}::text[]"
            case Overlaps(negated=True):
                return "true"
            case _ if column is None:
                return "false"  # only a running job has it
            case OneOf(_, values, negated):
                listed = [value if isinstance(value, int) else str(value) for value in values]
                return f"{column} {'<> ALL' if negated else '= ANY'}({self._value(listed)})"
            case Compare(_, sign, number):
                return f"{column} {sign} {self._value(number)}"
            case Like(_, patterns, negated):
                return self._like(column, patterns, negated)
            case Word(text, negated):
                return self._like(column, (("", text, ""),), negated)
        raise AssertionError(term)

    def _like(self, column: str | None, patterns: tuple[tuple[str, ...], ...], negated: bool) -> str:
        """What is upper case beyond ASCII depends on the database's locale, so that is left to the caller."""
        escaped = ["%".join(re.sub(r"[\\%_]", r"\\\g<0>", piece) for piece in pieces) for pieces in patterns]
        if negated and not "".join(escaped).isascii():
            return "true"
        loose = (re.sub(r"[^\0-\x7f]+", "%", pattern) for pattern in escaped)
        likes = (f'lower(({column}) COLLATE "C") LIKE {self._value(pattern)}' for pattern in loose)
        return f"{'NOT ' * negated}({' OR '.join(likes)})"

    def _value(self, value: object) -> str:
        self._values.append(value)
        return "%s"
