"""Sends what is in the outbox: each burst as one message, again and again until it is taken."""

import asyncio
import logging
import time
from contextlib import nullcontext, suppress
from functools import partial

from backend.config.schema import Settings
from backend.model.errors import CorralError
from backend.model.events import ADMINS
from backend.model.text import printable
from backend.server.channels import Send, channels, compose
from backend.store.change import Change
from backend.store.ledger import Ledger
from backend.store.outbox import Outbox, Waiting
from backend.tasks import Background, in_own_thread

log = logging.getLogger(__name__)

POLL_SECONDS = 60.0  # a wake-up only makes the table be read sooner
LONGEST_BURST = 10  # in units of `gather`
LONGEST_PAUSE = 600.0
OWNERS_AT_ONCE = 8

Recipient = tuple[str, int | None]


class Notifier:
    def __init__(self, settings: Settings, ledger: Ledger) -> None:
        self._settings = settings
        self._ledger = ledger
        self._outbox = Outbox(ledger.database)
        self._wake = asyncio.Event()
        self._serving: set[Recipient] = set()
        self._owners = asyncio.Semaphore(OWNERS_AT_ONCE)
        ledger.listen(lambda change: self._wake.set() if change.notices else None)

    async def run(self) -> None:
        couriers = Background()
        try:
            while True:
                self._wake.clear()
                try:
                    for recipient in set(await self._outbox.recipients()) - self._serving:
                        self._serving.add(recipient)
                        couriers.spawn(self._serve(recipient))
                except CorralError:
                    self._wake.set()
                await asyncio.sleep(min(1, max(0.05, self._settings.config.notify.gather / 4)))
                with suppress(TimeoutError):
                    async with asyncio.timeout(POLL_SECONDS):
                        await self._wake.wait()
        finally:
            await couriers.cancel()

    async def _serve(self, recipient: Recipient) -> None:
        """Each recipient and channel has its own pace, so one that is down delays no other."""
        pauses: dict[str, tuple[float, float]] = {}  # by channel: until when, and for how long
        try:
            while rows := await self._gather(recipient):
                config = self._settings.config.notify
                ways = channels(config, *recipient)
                now = time.monotonic()
                due = {name: send for name, send in ways.items() if pauses.get(name, (0, 0))[0] <= now}
                problems = await asyncio.gather(*(self._send(rows, name, send) for name, send in due.items()))
                for name, problem in zip(due, problems, strict=True):
                    _, last = pauses.pop(name, (0, 0))
                    if problem:
                        pause = min(LONGEST_PAUSE, 2 * last or max(0.1, config.retry))
                        pauses[name] = time.monotonic() + pause, pause
                        if not last:
                            await self._complain(rows, f"by {name} failed, and is tried again: {problem}")
                owed = [row for row in rows if not ways.keys() <= set(row.sent_by)]
                expired = [row for row in owed if time.time() - row.notice.time > config.give_up_after]
                if expired:
                    await self._complain(expired, f"was given up, with {len(expired):,} notices")
                kept = {row.id for row in owed} - {row.id for row in expired}
                await self._outbox.remove([row for row in rows if row.id not in kept])
                if kept:
                    await asyncio.sleep(min(max(0.1, config.retry), 10))
        except CorralError:
            await asyncio.sleep(1)  # the database is away
        finally:
            self._serving.discard(recipient)
        self._wake.set()

    async def _gather(self, recipient: Recipient) -> list[Waiting]:
        rows = await self._outbox.waiting(*recipient)
        for _ in range(LONGEST_BURST if rows else 0):
            await asyncio.sleep(self._settings.config.notify.gather)
            before, rows = rows, await self._outbox.waiting(*recipient)
            if len(rows) == len(before):
                break
        return rows

    async def _send(self, rows: list[Waiting], channel: str, send: Send) -> str | None:
        """What went wrong, if anything."""
        unsent = [row for row in rows if channel not in row.sent_by]
        if not unsent:
            return None
        notices = [row.notice for row in unsent]
        try:
            async with nullcontext() if notices[0].recipient == ADMINS else self._owners:
                await in_own_thread(partial(send, compose(notices)))
        except (OSError, ValueError, CorralError) as error:
            return printable(str(error))
        await self._outbox.mark_sent(unsent, channel)
        return None

    async def _complain(self, rows: list[Waiting], what: str) -> None:
        notice = rows[0].notice
        whom = "the admins" if notice.recipient == ADMINS else f"the owner of job {notice.job}"
        log.warning("notifying %s %s", whom, what)

        def decide(change: Change) -> None:
            job = self._ledger.job_with_id(notice.job or "") if notice.recipient != ADMINS else None
            change.event("NOTIFICATION_FAILED", f"notifying {whom} {what}", job=job)

        await self._ledger.commit(decide)
