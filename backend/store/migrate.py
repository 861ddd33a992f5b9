"""Brings a database to this version's schema, one numbered file of `migrations/` at a time."""

from pathlib import Path

from backend.model.errors import CorralError
from backend.store.database import Connection, translated

FOLDER = Path(__file__).with_name("migrations")
# The advisory lock of whoever may write: the one server, or a restore.
WRITER_LOCK = int.from_bytes(b"corral")


def migrations() -> dict[int, Path]:
    return {int(file.name.partition("_")[0]): file for file in sorted(FOLDER.glob("[0-9]*_*.sql"))}


async def applied(conn: Connection) -> set[int]:
    if await (await conn.execute("SELECT to_regclass('migrations')")).fetchone() == (None,):
        return set()
    return {number for (number,) in await (await conn.execute("SELECT number FROM migrations")).fetchall()}


def refuse_newer(numbers: set[int], what: str) -> None:
    known = migrations().keys()
    if unknown := numbers - known:
        raise CorralError(
            f"{what} is from a newer corral (schema {max(unknown)}; this one knows up to {max(known)}); "
            "nothing was changed\nupgrade corral"
        )


async def migrate(conn: Connection, only: set[int] | None = None) -> None:
    """The caller holds `WRITER_LOCK`."""
    with translated():
        done = await applied(conn)
        refuse_newer(done, "the database")
        for number, file in migrations().items():
            if number in done or (only is not None and number not in only):
                continue
            async with conn.transaction():
                await conn.execute(
                    "CREATE TABLE IF NOT EXISTS migrations"
                    " (number integer PRIMARY KEY, applied timestamptz NOT NULL DEFAULT now())"
                )
                await conn.execute(file.read_bytes())
                await conn.execute("INSERT INTO migrations (number) VALUES (%s)", [number])
