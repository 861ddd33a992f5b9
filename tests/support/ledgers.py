"""A running ledger on a test's database."""

import asyncio
from contextlib import asynccontextmanager

from backend.store.ledger import Ledger


@asynccontextmanager
async def running_ledger(database):
    ledger = await Ledger.open(database)
    writing = asyncio.create_task(ledger.run())
    try:
        yield ledger
    finally:
        writing.cancel()
        await asyncio.wait([writing])
        await ledger.close()
