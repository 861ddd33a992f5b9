"""The SQL of jobs, nodes, queues and events."""

import re
from typing import LiteralString

from msgspec import json

from backend.model.events import Event
from backend.model.jobs import Job, Launch
from backend.store.change import Change
from backend.store.database import Connection

_JOBS = """
jobs AS (
    INSERT INTO jobs
    SELECT (r->'key')::bigint, r->>'id', r->>'name', r->>'user', (r->'uid')::bigint, r->>'queue', r->>'state',
           ARRAY(SELECT share->>'node' FROM jsonb_array_elements(r->'shares') share),
           to_timestamp((r->>'submitted')::float8), to_timestamp((r->>'started')::float8),
           CASE WHEN r->>'state' IN ('Terminated', 'Error')
                THEN to_timestamp(coalesce(r->>'ended', r->>'submitted')::float8) END,
           (r->>'exit_status')::integer, r
    FROM jsonb_array_elements(%(jobs)s::jsonb) r
    ON CONFLICT (key) DO UPDATE SET
        (id, name, user_name, uid, queue, state, nodes, submitted, started, ended, exit_status, record) =
        (excluded.id, excluded.name, excluded.user_name, excluded.uid, excluded.queue, excluded.state,
         excluded.nodes, excluded.submitted, excluded.started, excluded.ended, excluded.exit_status,
         excluded.record))"""

_LAUNCHES = """
launches AS (
    INSERT INTO launches
    SELECT key::bigint, CASE json_typeof(value)
        WHEN 'number' THEN (SELECT record FROM launches WHERE job_key = value::text::bigint)
        ELSE value::text END
    FROM json_each(%(launches)s::json))"""

_EVENTS = """
events AS (
    INSERT INTO events
    SELECT id, to_timestamp(time), type, job, job_key, nodes, actor, message
    FROM json_to_recordset(%(events)s::json) AS e(
        id bigint, time float8, type text, job text, job_key bigint,
        nodes text[], actor text, message text))"""

_NOTICES = "notices AS (INSERT INTO outbox (record) SELECT * FROM jsonb_array_elements(%(notices)s::jsonb))"


def _by_name(table: LiteralString) -> LiteralString:
    return f"""
    put_{table} AS (
        INSERT INTO {table} SELECT * FROM jsonb_each(%({table})s::jsonb) WHERE value <> 'null'
        ON CONFLICT (name) DO UPDATE SET record = excluded.record),
    drop_{table} AS (
        DELETE FROM {table}
        WHERE name = ANY(ARRAY(SELECT key FROM jsonb_each(%({table})s::jsonb) WHERE value = 'null')))"""


_WRITES: dict[str, LiteralString] = {
    "jobs": _JOBS,
    "launches": _LAUNCHES,
    "nodes": _by_name("nodes"),
    "queues": _by_name("queues"),
    "marks": _by_name("marks"),
    "events": _EVENTS,
    "notices": _NOTICES,
}


def _storable(value: object) -> str:
    """JSON without NUL, which PostgreSQL refuses in text."""
    text = json.encode(value).decode()
    if "\\u0000" not in text:
        return text
    return re.sub(r"\\(?:u0000|.)", lambda match: "\ufffd" if match[0] == "\\u0000" else match[0], text)


async def write(connection: Connection, change: Change, revision: int) -> None:
    """One statement, so one round trip and one flush. It touches only the tables that changed."""
    values = {name: getattr(change, name) for name in _WRITES} | {"jobs": list(change.jobs.values())}
    parts = {name: _storable(value) for name, value in values.items() if value}
    query = "UPDATE cluster SET revision = %(revision)s::bigint, last_job = %(last_job)s::bigint"
    if parts:
        query = f"WITH {', '.join(_WRITES[name] for name in parts)} {query}"
    await connection.execute(
        query, {"revision": revision, "last_job": change.last_job, **parts}, prepare=True
    )


async def read_position(connection: Connection) -> tuple[str, int, int, int]:
    """The cluster's id, its revision, and the last job and event numbers given out."""
    query = "SELECT id, revision, last_job, (SELECT coalesce(max(id), 0) FROM events) FROM cluster"
    (row,) = await (await connection.execute(query)).fetchall()
    return tuple(row)


async def read_named[Record](
    connection: Connection, table: LiteralString, kind: type[Record]
) -> dict[str, Record]:
    rows = await (await connection.execute(f"SELECT name, record::text FROM {table}")).fetchall()
    return {name: json.decode(record, type=kind) for name, record in rows}


async def read_jobs(connection: Connection, where: LiteralString, *values: object) -> list[Job]:
    rows = await (await connection.execute(f"SELECT record::text FROM jobs WHERE {where}", values)).fetchall()
    return [json.decode(record, type=Job) for (record,) in rows]


async def read_launch(connection: Connection, job_key: int) -> Launch | None:
    row = await (
        await connection.execute("SELECT record FROM launches WHERE job_key = %s", [job_key])
    ).fetchone()
    return json.decode(row[0], type=Launch) if row else None


async def forget_launches(connection: Connection, ended_before: float) -> None:
    await connection.execute(
        "DELETE FROM launches USING jobs WHERE job_key = key AND ended < to_timestamp(%s)", [ended_before]
    )


async def read_events(
    connection: Connection,
    *,
    job_key: int | None,
    nodes: list[str] | None,
    after: int,
    before: int,
    limit: int,
    newest: bool,
) -> list[Event]:
    """The newest or oldest `limit` events between two ids, oldest first.

    Each names its job by today's id: a scheduler's requeue renames the earlier run.
    """
    query = f"""
        SELECT id, extract(epoch FROM time)::float8, type,
            coalesce((SELECT jobs.id FROM jobs WHERE key = job_key), job), job_key, nodes, actor, message
        FROM events
        WHERE id > %(after)s AND id < %(before)s
        {"" if job_key is None else "AND job_key = %(job_key)s"}
        {"" if nodes is None else "AND nodes <> '{}' AND nodes && %(nodes)s::text[]"}
        ORDER BY id {"DESC" if newest else ""} LIMIT %(limit)s"""
    values = {"job_key": job_key, "nodes": nodes, "after": after, "before": before, "limit": limit}
    # Never prepared: the best plan depends on how common the node is.
    rows = await (await connection.execute(query, values, prepare=False, binary=True)).fetchall()
    events = [
        Event(
            id=id, time=time, type=type, job=job, job_key=key, nodes=tuple(on), actor=actor, message=message
        )
        for id, time, type, job, key, on, actor, message in rows
    ]
    return events[::-1] if newest else events
