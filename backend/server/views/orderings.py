"""Turns a request's filter and sort into an ordering, which every console that asks for the same shares."""

import asyncio
import pwd
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import compress, count
from typing import NamedTuple

from backend.clusters.base import Cluster
from backend.model import filters
from backend.model.callers import Caller
from backend.model.errors import CorralError, UsageError
from backend.model.filters import Filter
from backend.model.jobs import Job, JobState
from backend.model.nodesets import natural_key
from backend.server.rows import LIVE_COLUMNS, Column, Rows
from backend.server.telemetry import Telemetry
from backend.server.views.ordering import FINISHED_LIMIT, Ordering
from backend.server.views.pulse import Pulse
from backend.server.views.shares import NodeShares
from backend.store.change import Change
from backend.store.finished import Search
from backend.store.ledger import Ledger

MAX_WATCHES = 32  # at once, for a user who is not an admin
# An ordering outlives its last watcher, because scrolling asks for the same one again.
KEPT_TICKS = 10
MAX_UNWATCHED = 8  # typing a filter leaves one behind at each key

_STATE_ORDER = {state: rank for rank, state in enumerate(JobState)}
_node_order = lru_cache(maxsize=1 << 16)(natural_key)


class Spec(NamedTuple):
    terms: Filter = ()
    sort: str = "key"
    descending: bool = False
    finished: bool = False
    node: str | None = None  # sorted by what is used there


@dataclass
class _Kept:
    ordering: Ordering
    turn: int = field(default_factory=count(1).__next__)
    read_at: int = 0
    search: asyncio.Task[None] | None = None
    begun: asyncio.Event = field(default_factory=asyncio.Event)  # the search has its first results


def read_filter(text: str) -> Filter:
    return filters.parse(text, _is_user)


def _is_user(name: str) -> bool:
    try:
        return pwd.getpwnam(name).pw_name == name
    except KeyError, ValueError:
        return False


def _id_order(job: Job) -> float:
    """An array's tasks follow their job: 6, 6_2, 6_10, 7."""
    if job.id.isdecimal():
        return int(job.id)
    number, task = (*map(int, re.findall(r"\d{1,18}", job.id)), 0, 0)[:2]
    return number + (task + 1) / (task + 2)


class Orderings:
    def __init__(
        self, rows: Rows, ledger: Ledger, telemetry: Telemetry, cluster: Cluster, pulse: Pulse
    ) -> None:
        self._telemetry = telemetry
        self._ledger = ledger
        self._on_nodes = rows.on_nodes
        self._cluster = cluster
        self._pulse = pulse
        self._kept: dict[tuple[Spec, Caller | None], _Kept] = {}
        self._watches: Counter[Spec] = Counter()
        self._watches_of: Counter[int] = Counter()
        flags, stale = rows.columns["flags"], rows.columns["stale"]
        self._columns = rows.columns | {
            "flags_and_stale": lambda j: (*flags(j), "stale") if stale(j) else flags(j)
        }
        self._sorts: dict[str, Column] = rows.columns | {
            "id": _id_order,
            "name": lambda job: job.name.lower(),
            "state": lambda job: _STATE_ORDER[job.state],
            "nodes": lambda job: _node_order(job.shares[0].node) if job.shares else None,
            "flags": lambda job: ",".join(flags(job)) or None,
        }
        ledger.listen(self._note)

    def viewer(self, caller: Caller) -> Caller | None:
        """None stands for all those who see every job."""
        return caller if self._cluster.hides_jobs_from(caller) else None

    def selector(self, terms: Filter, caller: Caller) -> Callable[[list[Job]], list[Job]]:
        tests = [(self._column_of(term), term.test()) for term in sorted(terms, key=_cost)]
        viewer = self.viewer(caller)

        def select(jobs: list[Job]) -> list[Job]:
            for column, test in tests:
                jobs = list(compress(jobs, map(test, map(column, jobs))))
            return list(filter(partial(self._cluster.may_see, viewer), jobs)) if viewer else jobs

        return select

    def get(self, spec: Spec, caller: Caller) -> Ordering:
        """Up to date until the next `await`."""
        kept = self._keep(spec, caller)
        kept.ordering.refresh(self._pulse.round(kept.turn))
        return kept.ordering

    async def first_finished(self, spec: Spec, caller: Caller, patience: float) -> None:
        """Waits a moment for the database, so that a window does not open without its finished jobs."""
        kept = self._keep(spec, caller)
        if kept.search and not kept.begun.is_set():
            timer = asyncio.get_running_loop().call_later(patience, kept.begun.set)
            await kept.begun.wait()
            timer.cancel()

    @contextmanager
    def watched(self, spec: Spec, caller: Caller) -> Iterator[None]:
        if not caller.admin and self._watches_of[caller.uid] >= MAX_WATCHES:
            raise CorralError(
                f"a user may watch at most {MAX_WATCHES} job lists at once; close some consoles"
            )
        self._watches_of[caller.uid] += 1
        self._watches[spec] += 1
        try:
            yield
        finally:
            self._watches_of -= Counter([caller.uid])
            self._watches -= Counter([spec])
            left = [key for key in self._kept if key[0] not in self._watches and key[0] != Spec()]
            for key in left[:-MAX_UNWATCHED]:
                self._forget(key)

    def forget_unread(self) -> None:
        """A stalled console's too, or its ordering would gather changes without end."""
        for key, kept in list(self._kept.items()):
            if self._pulse.tick - kept.read_at > KEPT_TICKS:
                self._forget(key)

    def close(self) -> None:
        for key in list(self._kept):
            self._forget(key)

    def _forget(self, key: tuple[Spec, Caller | None]) -> None:
        if search := self._kept.pop(key).search:
            search.cancel()

    def _keep(self, spec: Spec, caller: Caller) -> _Kept:
        key = (spec, self.viewer(caller))
        kept = self._kept.pop(key, None) or self._make(spec, caller)
        self._kept[key] = kept  # the most recently read comes last
        kept.read_at = self._pulse.tick
        return kept

    def _make(self, spec: Spec, caller: Caller) -> _Kept:
        sort = spec.sort.removesuffix("_recent")
        if sort not in self._sorts:
            raise UsageError(f"jobs cannot be sorted by {sort[:40]!r}; they can by {', '.join(self._sorts)}")
        live = not LIVE_COLUMNS.isdisjoint([sort, *(term.column for term in spec.terms)])
        select = self.selector(spec.terms, caller)
        value = (self._sorts | (NodeShares(self._telemetry, spec.node).columns if spec.node else {}))[sort]
        kept = _Kept(
            Ordering(self._ledger, self._on_nodes, select, value, spec.descending, live, spec.finished)
        )
        if spec.finished:
            kept.search = asyncio.create_task(self._search(kept, spec, select))
        return kept

    def _column_of(self, term: filters.Term) -> Column:
        wants_stale = isinstance(term, filters.Overlaps) and term.column == "flags" and "stale" in term.values
        return self._columns["flags_and_stale" if wants_stale else term.column]

    async def _search(self, kept: _Kept, spec: Spec, select: Callable[[list[Job]], list[Job]]) -> None:
        """Newest first, showing what it finds as it goes, until the window is full."""
        # In no caller's line, since others share it. Each user's watches are limited instead.
        search, ordering = Search(self._ledger.database, spec.terms, nullcontext()), kept.ordering
        ordering.finished_cut = True
        found: set[int] = set()

        def take(jobs: list[Job]) -> None:
            jobs = select(jobs)
            found.update(job.key for job in jobs)
            ordering.add_finished(jobs)
            self._pulse.wake()

        while True:
            try:
                take(await search.latest())
                async for jobs in search.pages(self._ledger.last_job, newest_first=True):
                    take(jobs)
                    if len(found) > FINISHED_LIMIT:
                        break
                    if jobs and len(found) >= FINISHED_LIMIT // 2:
                        kept.begun.set()
                    while spec not in self._watches:
                        await asyncio.sleep(0.1)
                ordering.finished_cut = len(found) > FINISHED_LIMIT
                kept.begun.set()
                return self._pulse.wake()
            except CorralError:  # the banner tells of it
                kept.begun.set()
                await asyncio.sleep(1)

    def _note(self, change: Change) -> None:
        for (spec, _), kept in self._kept.items():
            kept.ordering.note(change)
            if change.queues and "reason" in (spec.sort, *(term.column for term in spec.terms)):
                kept.ordering.start_over()


def _cost(term: filters.Term) -> int:
    """Cheap terms go first, and leave fewer jobs for the others."""
    return 2 if term.column in LIVE_COLUMNS else 0 if isinstance(term, filters.OneOf) else 1
