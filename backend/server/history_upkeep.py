"""Keeps the stored samples within their age and size, and says when the size cuts them short."""

import asyncio
import logging
import math
import time

from backend.config.home import Home
from backend.config.schema import Settings
from backend.model.errors import CorralError
from backend.model.units import format_size
from backend.store.history import HistoryStore
from backend.store.history_partitions import size_cap, timestamp
from backend.store.ledger import Ledger

log = logging.getLogger(__name__)

_TIDY_EVERY = 60.0


class HistoryUpkeep:
    def __init__(self, settings: Settings, home: Home, ledger: Ledger, store: HistoryStore) -> None:
        self._settings = settings
        self._home = home
        self._ledger = ledger
        self._store = store
        self._trimmed_at = -math.inf

    async def run(self) -> None:
        while True:
            try:
                await self.tidy()
            except (CorralError, OSError) as error:
                log.warning("the history could not be tidied: %s", error)
            await asyncio.sleep(_TIDY_EVERY)

    async def tidy(self) -> None:
        config, embedded = self._settings.config.history, self._ledger.database.embedded
        cap = size_cap(config, self._home.path if embedded else None)
        dropped = await self._store.tidy(config, cap, time.time())
        if dropped and time.monotonic() - self._trimmed_at > 24 * 3600:
            self._trimmed_at = time.monotonic()
            until = timestamp(min(dropped[-1].end, time.time()))
            message = (
                f"the history reached {format_size(cap)}, so samples from before {until:%Y-%m-%d %H:%M} UTC"
                " are dropped early; raise [history] max_size to keep more"
            )
            await self._ledger.commit(lambda change: change.event("HISTORY_TRIMMED", message))
