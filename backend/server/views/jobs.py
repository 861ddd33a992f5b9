"""Lists, windows, groups and details of jobs."""

import asyncio
from bisect import bisect_right
from collections.abc import AsyncIterator
from contextlib import suppress
from operator import attrgetter

from msgspec.structs import replace

from backend.api.jobs import (
    Efficiency,
    GroupRow,
    JobDetail,
    JobRow,
    JobWindow,
    ListJobs,
    ShowJob,
    WatchGroups,
    WatchJobs,
)
from backend.clusters.base import Cluster
from backend.model.callers import Caller
from backend.model.errors import CorralError
from backend.model.filters import Overlaps, asks_for_finished, must_be_exact
from backend.model.jobs import ON_NODES, QUEUED, Job, Task
from backend.server.allowance import callers_line
from backend.server.routes import Call, Routes
from backend.server.rows import Rows
from backend.server.telemetry import Telemetry
from backend.server.views.orderings import Orderings, Spec, read_filter
from backend.server.views.pulse import BRISK, CALM, Pulse, check_window, window_offset
from backend.server.views.shares import NodeShares
from backend.store import records
from backend.store.change import Change
from backend.store.finished import PAGE, Search
from backend.store.ledger import Ledger

_FIRST_WINDOW_PATIENCE = 0.08
_TASKS_PATIENCE = 2.0
_key = attrgetter("key")


class JobViews:
    def __init__(
        self,
        rows: Rows,
        ledger: Ledger,
        telemetry: Telemetry,
        cluster: Cluster,
        orderings: Orderings,
        pulse: Pulse,
    ) -> None:
        self._rows = rows
        self._ledger = ledger
        self._telemetry = telemetry
        self._cluster = cluster
        self._orderings = orderings
        self._pulse = pulse
        self._shown: dict[int, JobRow] = {}
        self._shown_at = pulse.tick
        ledger.listen(self._note)

    def routes(self) -> Routes:
        return {ListJobs: self._list, WatchJobs: self._watch, WatchGroups: self._groups, ShowJob: self._show}

    def select(self, caller: Caller, filter: str) -> list[Job]:
        """The unfinished jobs that `--where` names, by the latest samples."""
        terms = read_filter(filter)
        must_be_exact(terms)
        return sorted(self._orderings.selector(terms, caller)(list(self._ledger.jobs.values())), key=_key)

    def shown(self, job: Job) -> JobRow:
        """The same object until the job changes or the second passes, so windows compare at no cost."""
        if self._shown_at != self._pulse.tick:
            self._shown, self._shown_at = {}, self._pulse.tick
        row = self._shown.get(job.key)
        if row is None:
            row = self._shown[job.key] = self._rows.job(job, recent=True)
        return row

    def _note(self, change: Change) -> None:
        if change.queues:
            self._shown = {}
        for key in change.jobs:
            self._shown.pop(key, None)

    async def _list(self, call: Call, request: ListJobs) -> AsyncIterator[list[JobRow]]:
        """A job that ends meanwhile is listed once, as it was at the start."""
        terms = read_filter(request.filter)
        select = self._orderings.selector(terms, call.caller)
        unfinished = sorted(select(list(self._ledger.jobs.values())), key=_key)
        sent = 0
        if request.finished or asks_for_finished(terms):
            listed = set(map(_key, unfinished))
            search = Search(self._ledger.database, terms, callers_line())
            async for page in search.pages(self._ledger.last_job, newest_first=False):
                if jobs := [job for job in select(page) if job.key not in listed]:
                    older = bisect_right(unfinished, jobs[-1].key, key=_key)
                    async for rows in self._paged(sorted(jobs + unfinished[sent:older], key=_key)):
                        yield rows
                    sent = older
        async for rows in self._paged(unfinished[sent:]):
            yield rows
        if not unfinished:
            yield []

    async def _paged(self, jobs: list[Job]) -> AsyncIterator[list[JobRow]]:
        for start in range(0, len(jobs), PAGE):
            yield [self._rows.job(job) for job in jobs[start : start + PAGE]]
            await asyncio.sleep(0)  # a long list must not hold up the server

    async def _watch(self, call: Call, request: WatchJobs) -> AsyncIterator[JobWindow]:
        check_window(request.limit)
        terms, node = read_filter(request.filter), request.node
        if node:
            terms = (Overlaps("nodes", frozenset([node])), *terms)
        finished = request.finished or asks_for_finished(terms)
        spec = Spec(terms, request.sort, request.descending, finished, node)
        offset, shares = request.offset, NodeShares(self._telemetry, node) if node else None

        def row(job: Job) -> JobRow:
            return shares.row(job, self.shown(job)) if shares else self.shown(job)

        def look() -> JobWindow:
            nonlocal offset
            ordering = self._orderings.get(spec, call.caller)
            at = None if request.anchor is None else ordering.position(request.anchor)
            start = window_offset(offset, request.limit, len(ordering), at, request.anchor_row)
            if at is not None:
                offset = start  # where the window stays if the anchor leaves
            return JobWindow(
                total=len(ordering),
                offset=start,
                rows=list(map(row, ordering.window(start, request.limit))),
                anchor_at=at,
                finished_cut=ordering.finished_cut,
            )

        with self._orderings.watched(spec, call.caller):
            await self._orderings.first_finished(spec, call.caller, _FIRST_WINDOW_PATIENCE)
            async for window in self._pulse.changes(look):
                yield window

    async def _groups(self, call: Call, request: WatchGroups) -> AsyncIterator[list[GroupRow]]:
        spec = Spec(read_filter(request.filter))
        used: dict[str, tuple[int, float | None, int | None]] = {}
        used_at = -1

        def look() -> list[GroupRow]:
            nonlocal used, used_at
            ordering = self._orderings.get(spec, call.caller)
            if used_at != self._pulse.round():
                used, used_at = self._use_by(request.by, ordering.moving), self._pulse.round()
            groups: dict[str, GroupRow] = {}
            for (user, queue, state, size), count in ordering.kinds.items():
                name = user if request.by == "user" else queue
                if name not in groups:
                    cpus, cpu, mem = used.get(name, (0, None, None))
                    groups[name] = GroupRow(
                        name=name, jobs=0, running=0, waiting=0, cpus=cpus, cpu=cpu, mem=mem
                    )
                groups[name].jobs += count * size
                groups[name].running += count * size * (state in ON_NODES)
                groups[name].waiting += count * size * (state in QUEUED)
            return [groups[name] for name in sorted(groups)]

        with self._orderings.watched(spec, call.caller):
            async for groups in self._pulse.changes(look, CALM):
                yield groups

    def _use_by(self, field: str, jobs: list[Job]) -> dict[str, tuple[int, float | None, int | None]]:
        used: dict[str, tuple[int, float | None, int | None]] = {}
        for job in jobs:
            name = getattr(job, field)
            cpus, cpu, mem = used.get(name, (0, None, None))
            if live := self._telemetry.job(job.key):
                cpu = cpu if (its_cpu := live.cpu) is None else (cpu or 0) + its_cpu
                mem = mem if (its_mem := live.mem) is None else (mem or 0) + its_mem
            used[name] = (cpus + job.cpu_count, cpu, mem)
        return used

    async def _show(self, call: Call, request: ShowJob) -> AsyncIterator[JobDetail]:
        """Tasks come from the nodes, so a followed job is shown at once and its tasks when they arrive."""
        job = await self._find(call.caller, request)
        tasks = job.tasks

        async def ask_nodes() -> None:
            nonlocal tasks
            with suppress(CorralError, TimeoutError):
                async with asyncio.timeout(_TASKS_PATIENCE):
                    tasks = await self._cluster.tasks(job)
                self._pulse.wake()

        if not request.follow:
            await ask_nodes()
            job = self._ledger.job(job.key) or job
            yield self._detail(call.caller, job, self._rows.job(job), tasks)
            return
        asking: asyncio.Task[None] | None = None
        asked_at, last = -1, None
        try:
            async for _ in self._pulse.beats(BRISK):
                job = self._ledger.job(job.key) or job
                if job.state in ON_NODES and asked_at != self._pulse.tick and (not asking or asking.done()):
                    asking, asked_at = asyncio.create_task(ask_nodes()), self._pulse.tick
                detail = self._detail(call.caller, job, self.shown(job), tasks)
                if detail != last:
                    last = detail
                    yield detail
        finally:
            if asking:
                asking.cancel()

    async def _find(self, caller: Caller, request: ShowJob) -> Job:
        job = None if request.key is None else self._ledger.job(request.key)
        if job is None and request.key is not None:
            async with self._ledger.database.connection() as connection:
                job = next(iter(await records.read_jobs(connection, "key = %s", request.key)), None)
        if job and self._cluster.may_see(caller, job):
            return job
        return await self._cluster.visible_job(caller, request.id)

    def _detail(self, caller: Caller, job: Job, row: JobRow, tasks: tuple[Task, ...]) -> JobDetail:
        mine = caller.owns(job.uid)
        live = self._telemetry.job(job.key) if job.state in ON_NODES else None
        nodes = len(job.shares) or job.ask.nodes
        return JobDetail(
            row=row,
            ask=job.ask if mine else replace(job.ask, notify=None),
            shares=job.shares,
            pauses=job.pauses,
            usage=live.usage() if live else job.usage,
            efficiency=Efficiency(
                cpu=_fraction(row.cpu_seconds, (row.run_seconds or 0) * row.cpus),
                mem=_fraction(row.mem_peak, (job.ask.mem or 0) * nodes),
                time=_fraction(row.run_seconds, job.ask.time),
            ),
            tasks=tasks if job.state in ON_NODES else job.tasks,
            mine=mine,
            command=job.command if mine else None,
            directory=job.directory if mine else None,
            output=job.output if mine else None,
            resume_at=job.control.resume_at,
        )


def _fraction(used: float | None, asked: float | None) -> float | None:
    return used / asked if used is not None and asked else None
