"""Keeps a multi-node job's clocks in agreement. Its first node is the authority on its walltime."""

import asyncio
import time
from typing import Literal

from msgspec import Struct, ValidationError, convert

from backend.clusters.native.context import Context, places_of
from backend.clusters.native.links import on_each
from backend.fleet.errors import AgentTimeout, Unreachable
from backend.model.errors import CorralError
from backend.model.jobs import FROZEN, STARTED, Job, JobState

RETRY_SECONDS = 1.0


class Clock(Struct):
    ran: float
    state: Literal["running", "paused", "expired", "over"]


class Clocks:
    """Nothing here is stored: a node says again that it is overdue whenever it connects."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._overdue: dict[int, set[str]] = {}

    def overdue(self, job: Job, node: str) -> None:
        """The node has frozen its share at the walltime, and waits to hear whether the job is over."""
        if job.key not in self._overdue:
            self._overdue[job.key] = set()
            self._context.background.spawn(self._answer(job))
        self._overdue[job.key].add(node)

    async def put_right(self, job: Job) -> None:
        """For a frozen job, which has run only until the first of its nodes stopped."""
        if len(nodes := places_of(job)) < 2:
            return
        clocks, _ = await on_each(nodes, lambda node: self._read(job, node))
        if len(clocks) == len(nodes):
            ran = min(clock.ran for clock in clocks.values())
            await on_each(nodes, lambda node: self._ask(job, node, "set_clock", ran=ran, release=False))

    async def _answer(self, job: Job) -> None:
        context, waiting = self._context, self._overdue[job.key]
        try:
            while waiting and context.latest(job).state in STARTED | {JobState.LAUNCHING}:
                nodes = set(waiting)
                waiting.clear()
                if unanswered := await self._settle(job, nodes):
                    waiting |= unanswered
                    await asyncio.sleep(RETRY_SECONDS)
        finally:
            del self._overdue[job.key]

    async def _settle(self, job: Job, nodes: set[str]) -> set[str]:
        """Returns the nodes that still wait."""
        context, first = self._context, job.shares[0].node
        patience = 0 if context.is_given_up(first) else context.config.jobs.launch_timeout
        await on_each([first], lambda node: context.links.reach(node, patience))
        async with context.lock(job):
            try:
                clock = await self._read(job, first)
            except Unreachable, AgentTimeout:
                clock = self._on_record(context.latest(job))
            except CorralError:
                return nodes
            job = context.latest(job)
            if clock.state == "over":  # its report is on the way
                return nodes
            if clock.state == "expired":
                return set((await on_each(nodes, lambda node: self._ask(job, node, "expire")))[1])
            release = clock.state == "running" and job.state not in FROZEN and not job.control.at_limit
            _, failures = await on_each(
                nodes, lambda node: self._ask(job, node, "set_clock", ran=clock.ran, release=release)
            )
            return set(failures)

    def _on_record(self, job: Job) -> Clock:
        """Stands in for a first node that is silent."""
        ran = job.run_seconds(time.time()) or 0
        running = job.state is JobState.RUNNING and not job.control.at_limit
        return Clock(ran, "expired" if running and job.ask.time and ran >= job.ask.time else "running")

    async def _read(self, job: Job, node: str) -> Clock:
        try:
            return convert(await self._ask(job, node, "job_clock"), Clock)
        except ValidationError as error:
            raise CorralError(f"{node} gave an answer that cannot be read: {error}") from None

    async def _ask(self, job: Job, node: str, op: str, **args: object) -> object:
        timeout = self._context.config.jobs.freeze_timeout
        return await self._context.links.ask(node, op, {"job": job.id, **args}, timeout, 0)
