"""Past and present runs of the healing playbook."""

import msgspec

from backend.api.health import HealRun
from backend.store.database import Database

KEPT_A_NODE = 20


class HealRuns:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def add(self, run: HealRun) -> None:
        """Gives the run its id, and drops the node's oldest."""
        async with self._database.connection() as connection:
            cursor = await connection.execute(
                "INSERT INTO heal_runs (node, record) VALUES (%s, %s::jsonb) RETURNING id",
                (run.node, _encode(run)),
            )
            [(run.id,)] = await cursor.fetchall()
            await connection.execute(
                "DELETE FROM heal_runs WHERE id IN "
                "(SELECT id FROM heal_runs WHERE node = %s ORDER BY id DESC OFFSET %s)",
                (run.node, KEPT_A_NODE),
            )

    async def save(self, run: HealRun) -> None:
        async with self._database.connection() as connection:
            await connection.execute(
                "UPDATE heal_runs SET record = %s::jsonb, ended = %s WHERE id = %s AND NOT ended",
                (_encode(run), run.ended is not None, run.id),
            )

    async def of_node(self, node: str) -> list[HealRun]:
        """Newest first."""
        return await self._read("node = %s", node)

    async def unfinished(self) -> list[HealRun]:
        return await self._read("NOT ended")

    async def _read(self, where: str, *values: object) -> list[HealRun]:
        async with self._database.connection() as connection:
            query = f"SELECT id, record::text FROM heal_runs WHERE {where} ORDER BY id DESC"
            rows = await (await connection.execute(query.encode(), values)).fetchall()
        return [msgspec.structs.replace(msgspec.json.decode(text, type=HealRun), id=id) for id, text in rows]


def _encode(run: HealRun) -> str:
    return msgspec.json.encode(run).decode()
