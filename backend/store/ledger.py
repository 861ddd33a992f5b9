"""The record in memory, and the one way to change it."""

import asyncio
import logging
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any

from backend.model.errors import CorralError
from backend.model.jobs import ENDED, Job, Launch
from backend.model.nodes import Node, Queue
from backend.store import records
from backend.store.change import Change
from backend.store.database import Database, DatabaseAway
from backend.store.writer import Writer

log = logging.getLogger(__name__)

RECENT_JOBS = 4096
BATCH = 500  # decisions a commit, so that a flood of them does not stall the loop
PROBE_SECONDS = 2.0
AWAY_SECONDS = 1.0  # at least, because a database with a full disk takes connections but no writes


class Ledger:
    """Memory shows only what the database has committed.

    Decisions are made one after another, each seeing those before it, and those that wait together
    share one flush. `run` must be running for any to be made.
    """

    def __init__(self, database: Database) -> None:
        self.database = database
        self.cluster_id = ""
        self.jobs: dict[int, Job] = {}  # unfinished, by key
        self.nodes: dict[str, Node] = {}
        self.queues: dict[str, Queue] = {}
        self.marks: dict[str, Any] = {}
        self.last_job = 0
        self.last_event = 0
        self.away: str | None = None  # why nothing can be committed now
        self._writer = Writer(database)
        self._recent: OrderedDict[int, Job] = OrderedDict()
        self._keys: dict[str, int] = {}
        self._keys_on: dict[str, set[int]] = {}
        self._listeners: list[Callable[[Change], None]] = [self._tell_waiters]
        self._waiters: dict[int, dict[asyncio.Future[Job], Callable[[Job], bool]]] = {}
        self._waiting: list[tuple[Callable[[Change], Any], asyncio.Future[Any]]] = []
        self._wake = asyncio.Event()
        self._back = asyncio.Event()  # from being away

    @classmethod
    async def open(cls, database: Database) -> Ledger:
        ledger = cls(database)
        async with ledger._writer.opening() as connection:
            ledger.cluster_id, _, ledger.last_job, ledger.last_event = await records.read_position(connection)
            ledger.nodes = await records.read_named(connection, "nodes", Node)
            ledger.queues = await records.read_named(connection, "queues", Queue)
            ledger.marks = await records.read_named(connection, "marks", object)
            for job in await records.read_jobs(connection, "ended IS NULL ORDER BY key"):
                ledger._index(job)
        return ledger

    async def close(self) -> None:
        await self._writer.close()

    # Reading

    def job(self, key: int) -> Job | None:
        """An unfinished or recently ended job."""
        return self.jobs.get(key) or self._recent.get(key)

    def job_with_id(self, id: str) -> Job | None:
        """An unfinished or recently ended job."""
        return self.job(self._keys.get(id, 0))

    def jobs_on(self, node: str) -> list[Job]:
        return [self.jobs[key] for key in self._keys_on.get(node, ())]

    def is_on(self, key: int, node: str) -> bool:
        return key in self._keys_on.get(node, ())

    def node(self, name: str) -> Node | None:
        return self.nodes.get(name)

    def queue(self, name: str) -> Queue | None:
        return self.queues.get(name)

    def queue_names(self) -> Iterable[str]:
        return self.queues

    def marked(self, name: str) -> Any:
        return self.marks.get(name)

    async def find_job(self, id: str) -> Job:
        """Any job, however old."""
        id = id.strip()
        job = self.job_with_id(id)
        if job is None and id.isprintable():
            async with self.database.connection() as connection:
                found = await records.read_jobs(connection, "id = %s", id)
            job = max(found, key=lambda job: job.key, default=None)
        if job is None:
            raise no_such_job(id)
        return job

    async def launch_of(self, job: Job) -> Launch | None:
        async with self.database.connection() as connection:
            return await records.read_launch(connection, job.key)

    def listen(self, listener: Callable[[Change], None]) -> None:
        """Calls `listener` after each commit."""
        self._listeners.append(listener)

    async def wait_for(self, key: int, wanted: Callable[[Job], bool]) -> Job:
        """The first version of an unfinished job that is wanted, or has ended."""
        job = self.job(key)
        if job is None:
            raise no_such_job(str(key))
        if job.state in ENDED or wanted(job):
            return job
        found: asyncio.Future[Job] = asyncio.get_running_loop().create_future()
        waiters = self._waiters.setdefault(key, {})
        waiters[found] = wanted
        try:
            return await found
        finally:
            del waiters[found]
            if not waiters:
                del self._waiters[key]

    # Writing

    def must_be_writable(self) -> None:
        if self.away:
            raise DatabaseAway(f"nothing was changed: {self.away}")

    async def commit[Result](self, decide: Callable[[Change], Result]) -> Result:
        """Returns what `decide` returned, once its change is durable. If it raises, nothing changes."""
        self.must_be_writable()
        outcome: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        self._waiting.append((decide, outcome))
        self._wake.set()
        return await outcome

    async def insist[Result](self, decide: Callable[[Change], Result]) -> Result:
        """Commits once the database is back. `decide` may run again after it has taken effect."""
        while True:
            try:
                return await self.commit(decide)
            except DatabaseAway:
                await self._back.wait()

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            if not self._waiting:
                probe = loop.call_later(PROBE_SECONDS, self._wake.set)
                self._wake.clear()
                await self._wake.wait()
                probe.cancel()
            idle = not self._waiting
            batch, results = self._decide()
            try:
                if batch:
                    await self._writer.write(batch)
                    self._apply(batch)
                elif idle:
                    await self._writer.probe()
            except DatabaseAway as error:
                await self._ride_out(error, batch, [outcome for outcome, _ in results])
            except Exception as error:
                log.exception("a commit was refused")
                _refuse([outcome for outcome, _ in results], CorralError(f"nothing was changed: {error}"))
            else:
                for outcome, result in results:
                    if not outcome.done():
                        outcome.set_result(result)

    def _decide(self) -> tuple[Change, list[tuple[asyncio.Future[Any], Any]]]:
        batch, results = Change(self), []
        turn, self._waiting = self._waiting[:BATCH], self._waiting[BATCH:]
        for decide, outcome in turn:
            if outcome.done():
                continue
            change = Change(batch)
            try:
                results.append((outcome, decide(change)))
            except Exception as error:
                outcome.set_exception(error)
            else:
                batch.absorb(change)
        return batch, results

    async def _ride_out(
        self, error: DatabaseAway, batch: Change, doubtful: list[asyncio.Future[Any]]
    ) -> None:
        log.error("%s", error)
        self.away = str(error)
        self._back.clear()
        _refuse(doubtful, DatabaseAway(f"this may not have been recorded: {error}"))
        _refuse([outcome for _, outcome in self._waiting], DatabaseAway(f"nothing was changed: {error}"))
        self._waiting = []
        await asyncio.sleep(AWAY_SECONDS)
        landed = await self._writer.reconnect()
        self.away = None
        self._back.set()
        log.info("the database is back")
        self._apply(batch if landed else Change(self))

    def _apply(self, change: Change) -> None:
        change.jobs_before = {key: self.job(key) for key in change.jobs}
        change.nodes_before = {name: self.nodes.get(name) for name in change.nodes}
        self.last_job, self.last_event = change.last_job, change.last_event
        for job in change.jobs.values():
            self._index(job)
        _update(self.nodes, change.nodes)
        _update(self.queues, change.queues)
        _update(self.marks, change.marks)
        for listener in self._listeners:
            try:
                listener(change)
            except Exception:
                log.exception("a listener failed")

    def _tell_waiters(self, change: Change) -> None:
        for key, job in change.jobs.items():
            for found, wanted in self._waiters.get(key, {}).items():
                if not found.done() and (job.state in ENDED or wanted(job)):
                    found.set_result(job)

    def _index(self, job: Job) -> None:
        old = self.jobs.get(job.key)
        ended = job.state in ENDED
        if (before := self.job(job.key)) and before.id != job.id:
            self._forget_id(before)
        if self._keys.get(job.id, 0) < job.key:
            self._keys[job.id] = job.key
        if ended or old is None or old.shares is not job.shares:
            for share in old.shares if old else ():
                self._keys_on[share.node].discard(job.key)
            for share in () if ended else job.shares:
                self._keys_on.setdefault(share.node, set()).add(job.key)
        if ended:
            self.jobs.pop(job.key, None)
            self._recent[job.key] = job
            if len(self._recent) > RECENT_JOBS:
                self._forget_id(self._recent.popitem(last=False)[1])
        else:
            self.jobs[job.key] = job

    def _forget_id(self, job: Job) -> None:
        if self._keys.get(job.id) == job.key:
            del self._keys[job.id]


def no_such_job(id: str) -> CorralError:
    return CorralError(f"there is no job {id[:40]!r}: `corral jobs --all` lists them")


def _refuse(outcomes: list[asyncio.Future[Any]], error: CorralError) -> None:
    for outcome in outcomes:
        if not outcome.done():
            outcome.set_exception(error)


def _update(table: dict[str, Any], changes: dict[str, Any]) -> None:
    for name, value in changes.items():
        if value is None:
            table.pop(name, None)
        else:
            table[name] = value
