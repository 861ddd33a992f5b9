"""Reading and following the event log, and posting to it."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from difflib import get_close_matches
from itertools import islice

from backend.api.server import ListEvents, PostEvent
from backend.clusters.base import Cluster
from backend.clusters.targets import known_nodes, named_nodes
from backend.model.callers import Caller
from backend.model.errors import UsageError
from backend.model.events import Event
from backend.model.rules import EVENT_TYPES
from backend.server.allowance import callers_line
from backend.server.routes import Call, Routes
from backend.store import records
from backend.store.change import Change
from backend.store.database import Database, DatabaseAway
from backend.store.ledger import Ledger

PAGE = 2000
REMEMBERED = 2000
FOLLOW_PAUSE = 0.02  # gathers a burst into one page


class _Query:
    def __init__(self, database: Database, job_key: int | None, nodes: list[str] | None) -> None:
        self._database = database
        self._job_key = job_key
        self._nodes = nodes
        self._wanted = set(nodes or ())

    def matches(self, event: Event) -> bool:
        on_a_wanted_node = self._nodes is None or not self._wanted.isdisjoint(event.nodes)
        return on_a_wanted_node and self._job_key in (None, event.job_key)

    async def read(self, after: int, before: int, limit: int, *, newest: bool = False) -> list[Event]:
        async with callers_line(), self._database.connection() as connection:
            return await records.read_events(
                connection,
                job_key=self._job_key,
                nodes=self._nodes,
                after=after,
                before=before,
                limit=limit,
                newest=newest,
            )

    async def start_of_last(self, count: int, before: int) -> int:
        """The id after which the last `count` events lie."""
        while count > 0 and (page := await self.read(0, before, min(count, PAGE), newest=True)):
            count, before = count - len(page), page[0].id
        return before - 1


class EventRequests:
    """Followers keep only a position in the log, so a slow one costs nothing and misses nothing."""

    def __init__(self, ledger: Ledger, cluster: Cluster) -> None:
        self._ledger = ledger
        self._cluster = cluster
        self._latest: deque[Event] = deque(maxlen=REMEMBERED)
        self._news = asyncio.Event()
        ledger.listen(self._follow)

    def routes(self) -> Routes:
        return {ListEvents: self._list, PostEvent: self._post}

    def _follow(self, change: Change) -> None:
        if change.events:
            self._latest.extend(change.events)
            self._news.set()
            self._news = asyncio.Event()

    async def _list(self, call: Call, request: ListEvents) -> AsyncIterator[list[Event]]:
        job = None if request.job is None else await self._cluster.visible_job(call.caller, request.job)
        # Unknown names are allowed: a node that has left the cluster keeps its events.
        nodes = None if request.node is None else named_nodes(self._ledger, request.node)
        query = _Query(self._ledger.database, job.key if job else None, nodes)
        end = min(self._ledger.last_event + 1, request.before or 1 << 62)
        seen = end - 1
        try:
            if request.limit is not None and request.limit <= PAGE:
                yield await self._visible(
                    call.caller, await query.read(0, end, max(0, request.limit), newest=True)
                )
            else:
                after = 0 if request.limit is None else await query.start_of_last(request.limit, end)
                async for page in self._pages(call.caller, query, after, end):
                    yield page
        except DatabaseAway:
            if not request.follow:
                raise
            remembered = [event for event in self._latest if event.id < end and query.matches(event)]
            too_many = 0 if request.limit is None else max(0, len(remembered) - request.limit)
            yield await self._visible(call.caller, remembered[too_many:])
        while request.follow:
            if seen >= self._ledger.last_event:
                await self._news.wait()
            after, seen = seen, self._ledger.last_event
            if seen - after > len(self._latest):
                async for page in self._pages(call.caller, query, after, seen + 1):
                    yield page
            elif fresh := list(filter(query.matches, islice(reversed(self._latest), seen - after))):
                yield await self._visible(call.caller, fresh[::-1])
            await asyncio.sleep(FOLLOW_PAUSE)

    async def _pages(
        self, caller: Caller, query: _Query, after: int, before: int
    ) -> AsyncIterator[list[Event]]:
        while True:
            page = await query.read(after, before, PAGE)
            yield await self._visible(caller, page)
            if len(page) < PAGE:
                return
            after = page[-1].id

    async def _visible(self, caller: Caller, events: list[Event]) -> list[Event]:
        cluster = self._cluster
        if "see-nodes" in cluster.refusals(caller):
            events = [event for event in events if event.job_key is not None]
        if not cluster.hides_jobs_from(caller):
            return events
        async with self._ledger.database.connection() as connection:
            jobs = await records.read_jobs(connection, "key = ANY(%s::bigint[])", [e.job_key for e in events])
        seen = {job.key for job in jobs if cluster.may_see(caller, job)}
        return [event for event in events if event.job_key is None or event.job_key in seen]

    async def _post(self, call: Call, request: PostEvent) -> AsyncIterator[Event]:
        self._cluster.must_allow(call.caller, "post-event")
        type = "_".join(request.type[:80].upper().replace("-", " ").split())
        if type not in EVENT_TYPES:
            close = get_close_matches(type, EVENT_TYPES, n=1)
            hint = f"did you mean {close[0]}?" if close else f"the types are {', '.join(EVENT_TYPES)}"
            raise UsageError(f"{request.type[:80]!r} is not a type of event: {hint}")
        job = None if request.job is None else await self._cluster.visible_job(call.caller, request.job)
        nodes = [] if request.nodes is None else known_nodes(self._ledger, request.nodes)
        message = request.message or f"{type} posted by {call.caller.name}"
        yield await self._cluster.post_event(call.caller, type, job, nodes, message)
