"""A job's output, fetched a piece at a time from its first node, so a slow client holds nothing up."""

import asyncio
import os
from collections.abc import AsyncIterator
from typing import Any

from msgspec import Struct

from backend.api.jobs import Match, Output, ReadOutput, SearchOutput
from backend.clusters.base import Cluster
from backend.fleet.fleet import AgentRefusal, Fleet
from backend.model.callers import Caller
from backend.model.errors import CorralError, UsageError
from backend.model.jobs import ENDED, QUEUED, Job, JobState
from backend.model.text import printable
from backend.server.routes import Call, Routes
from backend.store.ledger import Ledger

PIECE = 256 << 10
MAX_SEARCH_TEXT = 1000
_POLL_SECONDS = (0.05, 0.4)  # just after new output, and at most
_AGENT_PATIENCE = 25


class _Answer(Struct):
    missing: bool = False
    size: int = 0
    inode: int = 0
    offset: int = 0
    data: bytes = b""
    line: int | None = None
    resume: int | None = None


class _Unreadable(CorralError):
    """Unlike a lost link, this will not pass by itself."""


class JobOutput:
    def __init__(self, ledger: Ledger, cluster: Cluster, fleet: Fleet) -> None:
        self._ledger = ledger
        self._cluster = cluster
        self._fleet = fleet

    def routes(self) -> Routes:
        return {ReadOutput: self._read, SearchOutput: self._search}

    async def _read(self, call: Call, request: ReadOutput) -> AsyncIterator[Output]:
        """A file that is cut short or replaced is followed from its start: the next item has offset 0."""
        if request.length is not None and request.length < 0:
            raise UsageError("a length cannot be negative")
        job = await self._started_job(call.caller, request.id, wait=request.follow)
        offset, left = request.offset, request.length
        inode: int | None = None
        pause = _POLL_SECONDS[0]
        while True:
            job = self._ledger.job(job.key) or job
            more_may_come = request.follow and job.key in self._ledger.jobs  # asked before the last read
            try:
                piece = await self._ask(
                    job, "read", offset=offset, length=PIECE if left is None else min(PIECE, left)
                )
            except CorralError as error:
                if isinstance(error, _Unreadable) or inode is None or not more_may_come:
                    raise
                await asyncio.sleep(1)
                continue
            if piece.missing:
                if not more_may_come and inode is None:
                    raise _missing(job)
            elif inode is not None and (piece.inode != inode or piece.size < offset):
                if not request.follow:
                    return
                offset, inode = 0, None
                continue
            else:
                if piece.data or inode is None:
                    yield Output(offset=piece.offset, data=piece.data, size=piece.size)
                    pause = _POLL_SECONDS[0]
                if not request.follow and left is None:
                    left = piece.size - piece.offset  # or a job that writes fast would never let it end
                inode, offset = piece.inode, piece.offset + len(piece.data)
                if left is not None and (left := left - len(piece.data)) <= 0:
                    return
                if piece.data and offset < piece.size:
                    continue
            if not more_may_come:
                return
            await asyncio.sleep(pause)
            pause = min(2 * pause, _POLL_SECONDS[1])

    async def _search(self, call: Call, request: SearchOutput) -> AsyncIterator[Match]:
        if not 0 < len(request.text) <= MAX_SEARCH_TEXT:
            raise UsageError(f"search for 1 to {MAX_SEARCH_TEXT:,} characters")
        job = await self._started_job(call.caller, request.id, wait=False)
        step, resumed = _Answer(resume=request.offset), False
        while step.resume is not None:
            step = await self._ask(
                job,
                "search",
                text=request.text,
                offset=step.resume,
                backwards=request.backwards,
                resumed=resumed,
            )
            resumed = True
        if step.missing:
            raise _missing(job)
        yield Match(offset=step.line)

    async def _started_job(self, caller: Caller, id: str, wait: bool) -> Job:
        job = await self._cluster.visible_job(caller, id)
        if not caller.owns(job.uid):
            raise CorralError(f"job {job.id} is {job.user}'s: only they or an admin may read its output")
        if job.ask.interactive or job.ask.type == "noop":
            raise CorralError(f"job {job.id} has no output file: it is {job.ask.type or 'interactive'}")
        passing = {JobState.LAUNCHING, *(QUEUED if wait else ())}
        if job.state in passing:
            job = await self._ledger.wait_for(job.key, lambda job: job.state not in passing)
        if job.state in QUEUED:
            raise CorralError(
                f"job {job.id} has not started yet: `corral logs -f {job.id}` waits for its output"
            )
        if not job.shares:
            raise _missing(job)
        return job

    async def _ask(self, job: Job, action: str, **args: Any) -> _Answer:
        path = _path(job)
        # Once the job has ended, its temporary uid may be another job's.
        uid = job.uid if job.control.temp_uid is None or job.state in ENDED else job.control.temp_uid
        gid = job.control.gid if self._cluster.kind == "native" else None
        request = {"action": action, "uid": uid, "gid": gid, "path": path, **args}
        try:
            answer: _Answer = await self._fleet.call(
                job.nodes[0], "output", request, timeout=_AGENT_PATIENCE, type=_Answer
            )
        except AgentRefusal as error:
            raise _Unreadable(
                f"cannot read {printable(path)} on {job.nodes[0]} as {job.user}: {error}"
            ) from None
        return answer


def _path(job: Job) -> str:
    if not job.output:
        raise _Unreadable(f"job {job.id} has no output file that corral knows of")
    return os.path.join(job.directory, job.output)


def _missing(job: Job) -> CorralError:
    if job.started is None or not job.shares:
        return CorralError(f"job {job.id} never started, so it has no output: {printable(job.reason)}")
    return CorralError(f"job {job.id}'s output, {printable(job.output or '')}, is not on {job.nodes[0]}")
