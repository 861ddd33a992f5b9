"""Keeps one node connected."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from backend.fleet.backoff import Backoff
from backend.fleet.errors import AgentRefusal, ConnectFailure, Unreachable
from backend.fleet.link import BadFrame, Frame, Link, decode
from backend.fleet.pipe import Pipe
from backend.fleet.reports import Inbox, ReportHandler
from backend.model.errors import CorralError
from backend.model.text import printable

log = logging.getLogger(__name__)

HELLO_SECONDS = 120
GRACE_SECONDS = 3.0  # for a killed agent to come back before anybody hears of it
CRASH_LOOP_SECONDS = 30.0
STEADY_SECONDS = 2.0  # a link that lasted this long is tried again at once
CLOCK_SECONDS = 60.0
LASTING_PAUSE = 30.0

Text = Annotated[str, Meta(max_length=1000)]
Timestamp = Annotated[float, Meta(ge=0, le=1e11)]


class AgentFacts(Struct, frozen=True):
    pid: Annotated[int, Meta(ge=1, le=1 << 31)]
    uid: Annotated[int, Meta(ge=0, le=1 << 32)]
    boot_id: Annotated[str, Meta(pattern=r"^[\w-]{1,64}\Z")]
    python: Text = ""
    delegated: Text | None = None
    warnings: Annotated[tuple[Text, ...], Meta(max_length=20)] = ()


@dataclass
class Listeners:
    parts: dict[str, Callable[[str], object]] = field(default_factory=dict)
    connect: list[Callable[[str, dict[str, Any]], Awaitable[object]]] = field(default_factory=list)
    disconnect: list[Callable[[str, str], object]] = field(default_factory=list)
    push: dict[str, tuple[Any, Callable[[str, Any], object]]] = field(default_factory=dict)
    report: dict[str, tuple[Any, ReportHandler]] = field(default_factory=dict)


class Member:
    def __init__(self, node: str, open_pipe: Callable[[str], Awaitable[Pipe]], listeners: Listeners) -> None:
        self.node = node
        self.link: Link | None = None
        self.connected = False  # the link has been greeted
        self.error: str | None = None
        self.facts: AgentFacts | None = None
        self.clock_offset = 0.0
        self._open_pipe = open_pipe
        self._listeners = listeners
        self._inboxes: dict[str, Inbox] = {}
        self._task: asyncio.Task[None] | None = None
        self._settled = asyncio.Event()  # it is known whether the node can be reached
        self._wake = asyncio.Event()
        self._greeting = asyncio.Lock()
        self._owes_greeting = True
        self._refuses_greeting = False  # so its agent is there, though not connected
        self._leaving = False
        self._grace: asyncio.TimerHandle | None = None
        self._hang_ups: deque[float] = deque(maxlen=3)
        self._last_complaint = -60.0

    def start(self) -> None:
        self._task = self._task or asyncio.create_task(self._keep_connected(), name=f"node {self.node}")

    def retry_now(self) -> None:
        self._wake.set()

    async def reconnect(self, patience: float) -> None:
        """Tries now, and returns once the listeners have heard the outcome."""
        if self.connected or self._leaving or not self._task:
            return
        self._settled.clear()
        self._wake.set()
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(patience):
                    await self._settled.wait()
                    async with self._greeting:
                        pass
        finally:
            self._settled.set()

    def stop(self) -> list[asyncio.Task[None]]:
        """Lets go of the node, whose agent stays. Returns the tasks that are ending."""
        self._leaving = True
        self.error = "the server has let go of it"
        self._settle()
        if self.link:
            self.link.close(self.error)
        tasks = [task for task in (self._task, *(inbox.task for inbox in self._inboxes.values())) if task]
        for task in tasks:
            task.cancel()
        return tasks

    async def reach(self) -> Link:
        """Waits out a first connection, or an agent's restart."""
        await self._settled.wait()
        if self.link and self.connected:
            return self.link
        raise Unreachable(self.node, self.error or "the connection closed")

    async def shut_down_agent(self) -> None:
        await self._settled.wait()
        if self._refuses_greeting:
            await asyncio.gather(*self.stop(), return_exceptions=True)
            link = self.link = Link(self.node, await self._open_pipe(self.node), self._hear, self._lose)
        else:
            link = await self.reach()
        self._leaving = True
        await link.call("shutdown")
        await link.closed.wait()

    async def greet_again(self) -> None:
        self._owes_greeting = True
        if self.link and self.connected:
            await self._greet(self.link)
        if self._owes_greeting:
            self._wake.set()

    async def _keep_connected(self) -> None:
        backoff = Backoff(0.05, 4)
        while not self._leaving:
            began, longest = time.monotonic(), None
            self._wake.clear()
            try:
                link = self.link = Link(self.node, await self._open_pipe(self.node), self._hear, self._lose)
                await self._serve(link)
                if time.monotonic() - began > STEADY_SECONDS:
                    backoff.reset()
            except ConnectFailure as failure:
                self._announce_loss(str(failure))
                longest = LASTING_PAUSE if failure.lasting else None
            except Exception as error:
                log.exception("%s: the connection failed", self.node)
                self._announce_loss(printable(f"{type(error).__name__}: {error}"[:300]))
                if self.link:
                    self.link.close(self.error or "")
            await self._rest(backoff.pause(longest))

    async def _rest(self, seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._wake.wait()

    async def _serve(self, link: Link) -> None:
        self._owes_greeting = True
        backoff = Backoff(0.1, 5)
        with suppress(Unreachable):
            while not link.reason:
                self._wake.clear()
                if self._owes_greeting:
                    await self._greet(link)
                else:
                    await self._read_clock(link)
                await self._rest(backoff.pause() if self._owes_greeting else CLOCK_SECONDS)
        self._wake.clear()

    async def _greet(self, link: Link) -> None:
        """Reports flow only once every listener has taken in the answer."""
        async with self._greeting:
            if not self._owes_greeting or link.reason:
                return
            self._owes_greeting = False
            try:
                answer = await self._say_hello(link)
                for listener in self._listeners.connect:
                    await listener(self.node, answer)
                await link.call("reports")
            except Exception as error:
                self._owes_greeting = True
                if not self.connected:
                    self._refuses_greeting = isinstance(error, AgentRefusal)
                    link.close(printable(str(error)) or "its agent does not answer the greeting")
                elif self._may_complain():
                    is_bug = not isinstance(error, CorralError | TimeoutError)
                    log.warning("%s: will be greeted again: %s", self.node, error, exc_info=is_bug)

    async def _say_hello(self, link: Link) -> dict[str, Any]:
        provided = ((part, provide(self.node)) for part, provide in self._listeners.parts.items())
        settings = {part: value for part, value in provided if value is not None}
        async with asyncio.timeout(HELLO_SECONDS):
            await self._read_clock(link)
            answer: dict[str, Any] = await link.call("hello", {"settings": settings}, dict[str, Any])
        try:
            self.facts = msgspec.convert(answer.get("agent"), AgentFacts)
        except msgspec.ValidationError as error:
            raise AgentRefusal(f"its agent broke the protocol: {error}") from None
        if link.reason:
            raise Unreachable(self.node, link.reason)
        if self.error:
            log.info("%s: connected", self.node)
        self.connected, self.error, self._refuses_greeting = True, None, False
        self._settle()
        return answer

    async def _read_clock(self, link: Link) -> None:
        """Takes the smallest offset that the round trip allows, so that delay is never taken for skew."""
        sent = time.time()
        theirs = await link.call("clock", type=Timestamp)
        self.clock_offset = min(max(0.0, theirs - time.time()), theirs - sent)

    def _hear(self, link: Link, frame: Frame, size: int) -> None:
        if not (self.connected and self.facts):
            return
        if frame.report in self._listeners.report:
            kind = frame.report
            if kind not in self._inboxes:
                self._inboxes[kind] = Inbox(self.node, kind, *self._listeners.report[kind])
            self._inboxes[kind].add(link, self.facts.boot_id, frame, size)
        elif frame.push == "clock":
            self._wake.set()
        elif frame.push in self._listeners.push:
            type, listener = self._listeners.push[frame.push]
            try:
                listener(self.node, decode(frame.body, type))
            except Exception as error:
                if self._may_complain():
                    is_bug = not isinstance(error, BadFrame)
                    log.warning("%s: dropped a %s push: %s", self.node, frame.push, error, exc_info=is_bug)

    def _may_complain(self) -> bool:
        if time.monotonic() - self._last_complaint < 60:
            return False
        self._last_complaint = time.monotonic()
        return True

    def _lose(self, link: Link) -> None:
        assert link.reason
        was_connected, self.connected, self.link = self.connected, False, None
        self._wake.set()
        for inbox in self._inboxes.values():
            inbox.clear()
        if self._leaving:
            return
        if was_connected and link.hung_up and not self._keeps_hanging_up():
            log.info("%s: %s; reconnecting", self.node, link.reason)
            self._settled.clear()
            self._grace = asyncio.get_running_loop().call_later(
                GRACE_SECONDS, self._announce_loss, link.reason
            )
        else:
            self._announce_loss(link.reason)

    def _keeps_hanging_up(self) -> bool:
        now = time.monotonic()
        is_often = (
            len(self._hang_ups) == self._hang_ups.maxlen and now - self._hang_ups[0] < CRASH_LOOP_SECONDS
        )
        self._hang_ups.append(now)
        return is_often

    def _settle(self) -> None:
        self._settled.set()
        if self._grace:
            self._grace.cancel()

    def _announce_loss(self, reason: str) -> None:
        self._settle()
        if reason == self.error:
            return
        self.error = reason
        log.warning("%s: %s", self.node, reason)
        for listener in self._listeners.disconnect:
            try:
                listener(self.node, reason)
            except Exception:
                log.exception("%s: a listener failed", self.node)
