"""Joins a client to the terminal of its interactive job."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator
from contextlib import suppress
from weakref import WeakValueDictionary

from msgspec import Struct

from backend.api.jobs import TaskOutput
from backend.clusters.native.consequences import kill
from backend.clusters.native.context import Context
from backend.fleet.errors import Unreachable
from backend.model.callers import SYSTEM, Caller
from backend.model.errors import CorralError
from backend.model.jobs import ENDED, STARTED, Job, JobState
from backend.store.change import Change

RETRY_SECONDS = 0.3


class Chunk(Struct):
    """A piece of an agent's `exec` or `attach`."""

    task: int = 0
    stdout: bytes = b""
    stderr: bytes = b""
    exit_status: int | None = None
    reason: str = ""

    def from_node(self, node: str) -> TaskOutput:
        return TaskOutput(
            node=node,
            task=self.task,
            stdout=self.stdout,
            stderr=self.stderr,
            exit_status=self.exit_status,
            reason=self.reason,
        )


class _Meeting:
    def __init__(self) -> None:
        self.prepared = asyncio.Event()
        self.attached = asyncio.Event()


class Terminals:
    """The command starts only once a client listens, so that none of its output is lost."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._meetings: WeakValueDictionary[int, _Meeting] = WeakValueDictionary()

    async def opened(self, job: Job) -> None:
        meeting = self._meetings.setdefault(job.key, _Meeting())
        meeting.prepared.set()
        await meeting.attached.wait()

    async def end_if_abandoned(self, job: Job) -> None:
        """Its client may have left while the server was away."""
        await asyncio.sleep(self._context.config.jobs.launch_timeout)
        if job.key not in self._meetings:
            await self._context.ledger.insist(lambda change: _hang_up(change, SYSTEM, job))

    async def attach(
        self, caller: Caller, job: Job, size: tuple[int, int], inputs: AsyncIterable[object]
    ) -> AsyncIterator[TaskOutput]:
        context = self._context
        if not job.ask.interactive:
            raise CorralError(f"job {job.id} is not interactive: see its output with `corral logs {job.id}`")
        meeting = self._meetings.setdefault(job.key, _Meeting())
        status = None
        try:
            job = await self._ready(job, meeting)
            while job.state in STARTED or job.state is JobState.LAUNCHING:
                node, request = job.shares[0].node, {"job": job.id, "size": size}
                with suppress(Unreachable):  # the node keeps the terminal meanwhile
                    async with context.links.fleet.stream(
                        node, "attach", request, inputs, type=Chunk
                    ) as stream:
                        async for chunk in stream:
                            meeting.attached.set()
                            status = chunk.exit_status
                            if chunk.stdout or status is not None:
                                yield chunk.from_node(node)
                    break
                await asyncio.sleep(RETRY_SECONDS)
                job = context.latest(job)
        except asyncio.CancelledError, GeneratorExit:
            if status is None:
                context.background.spawn(
                    context.ledger.insist(lambda change: _hang_up(change, caller.name, job))
                )
            raise
        job = context.latest(job)
        if status is None and job.state not in STARTED:
            await context.ledger.wait_for(job.key, lambda _: False)
        elif status is None:
            raise CorralError(f"another client has taken over the terminal of job {job.id}")

    async def _ready(self, job: Job, meeting: _Meeting) -> Job:
        started = self._context.ledger.wait_for(job.key, lambda job: job.state in STARTED)
        waits = [asyncio.create_task(started), asyncio.create_task(meeting.prepared.wait())]
        try:
            await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for wait in waits:
                wait.cancel()
        return self._context.latest(job)


def _hang_up(change: Change, actor: str, job: Job) -> None:
    latest = change.job(job.key)
    if latest and latest.state not in ENDED | {JobState.FINISHING}:
        kill(change, latest, "its terminal was closed", actor)
