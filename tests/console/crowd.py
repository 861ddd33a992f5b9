"""Fills a real server with many held jobs, far quicker than submitting each."""

import asyncio

from backend.config import schema
from backend.store.database import Database

COPY = """
WITH numbered AS (UPDATE cluster SET last_job = last_job + %(count)s RETURNING last_job)
INSERT INTO jobs
SELECT k, k::text, 'held' || k, 'user' || mod(k, 50), uid, queue, state, nodes, submitted, started, ended,
       exit_status,
       record || jsonb_build_object('key', k, 'id', k::text, 'name', 'held' || k,
                                    'user', 'user' || mod(k, 50))
FROM jobs, numbered, generate_series(last_job - %(count)s + 1, last_job) k WHERE id = %(model)s"""


def add_held_jobs(corral, count):
    """Restarts the server. Job N is named heldN; the copies have no command, so they must stay held."""
    model = corral.run("--hold", "--", "true")
    corral.down()

    async def copy():
        database = await Database.open(schema.Config().database, corral.home)
        try:
            async with database.connection() as connection:
                await connection.execute(COPY, {"count": count - 1, "model": model})
        finally:
            await database.close()

    asyncio.run(copy())
    corral.up()
