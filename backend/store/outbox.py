"""Notices that wait to be sent. The ledger adds them, with the change that they tell of."""

from collections.abc import Sequence

import msgspec

from backend.model.events import Notice
from backend.store.database import Database

MOST_AT_ONCE = 10_000


class Waiting(msgspec.Struct):
    id: int
    notice: Notice
    sent_by: list[str]


class Outbox:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def recipients(self) -> list[tuple[str, int | None]]:
        """Each address that is owed something, with the uid of the job that gave it."""
        query = "SELECT DISTINCT record->>'recipient', (record->>'uid')::bigint FROM outbox"
        async with self._database.connection() as connection:
            return [(address, uid) for address, uid in await (await connection.execute(query)).fetchall()]

    async def waiting(self, recipient: str, uid: int | None) -> list[Waiting]:
        """Oldest first."""
        async with self._database.connection() as connection:
            cursor = await connection.execute(
                "SELECT id, record::text, sent_by FROM outbox WHERE record->>'recipient' = %s "
                "AND (record->>'uid')::bigint IS NOT DISTINCT FROM %s ORDER BY id LIMIT %s",
                (recipient, uid, MOST_AT_ONCE),
            )
            rows = await cursor.fetchall()
        return [Waiting(id, msgspec.json.decode(text, type=Notice), sent_by) for id, text, sent_by in rows]

    async def mark_sent(self, rows: Sequence[Waiting], channel: str) -> None:
        async with self._database.connection() as connection:
            await connection.execute(
                "UPDATE outbox SET sent_by = array_append(sent_by, %s) WHERE id = ANY(%s)",
                (channel, [row.id for row in rows]),
            )
        for row in rows:
            row.sent_by.append(channel)

    async def remove(self, rows: Sequence[Waiting]) -> None:
        async with self._database.connection() as connection:
            await connection.execute("DELETE FROM outbox WHERE id = ANY(%s)", ([row.id for row in rows],))
