"""Hands an agent's reports to the server in order, and acknowledges each once it is stored."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from backend.agent.link import MAX_FRAME, REPORT_WINDOW, REPORT_WINDOW_BYTES
from backend.fleet.backoff import Backoff
from backend.fleet.link import BadFrame, Frame, Link, decode
from backend.model.errors import CorralError

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Report[Body]:
    """Within a stream and a kind, `seq` rises, with gaps. After a server restart a report may come again."""

    stream: str
    seq: int
    body: Body
    received: float  # by the server's clock; a body's `age` is as of then


ReportHandler = Callable[[str, Report[Any]], Awaitable[object]]


class Inbox:
    """The reports of one kind from one node."""

    def __init__(self, node: str, kind: str, type: Any, handler: ReportHandler) -> None:
        self._node = node
        self._kind = kind
        self._type = type
        self._handler = handler
        self._waiting: deque[tuple[Link, str, Frame, int, float]] = deque()
        self._stored = ("", 0)
        self.task: asyncio.Task[None] | None = None

    def add(self, link: Link, stream: str, frame: Frame, size: int) -> None:
        held = sum(entry[3] for entry in self._waiting)
        if len(self._waiting) > 16 * REPORT_WINDOW or held > REPORT_WINDOW_BYTES + MAX_FRAME:
            raise BadFrame("more reports than were asked for")
        self._waiting.append((link, stream, frame, size, time.time()))
        if not self.task:
            self.task = asyncio.create_task(self._deliver_all())

    def clear(self) -> None:
        """The agent sends them again on its next link."""
        self._waiting.clear()

    async def _deliver_all(self) -> None:
        try:
            while self._waiting:
                link, stream, frame, _, received = self._waiting.popleft()
                is_repeat = stream == self._stored[0] and frame.seq <= self._stored[1]
                if is_repeat or await self._deliver(link, stream, frame, received):
                    link.send({"ack": self._kind, "seq": frame.seq})
        finally:
            self.task = None

    async def _deliver(self, link: Link, stream: str, frame: Frame, received: float) -> bool:
        backoff = Backoff(0.1, 2)
        while not link.reason:
            try:
                await self._handler(
                    self._node, Report(stream, frame.seq, decode(frame.body, self._type), received)
                )
            except CorralError:
                await asyncio.sleep(backoff.pause())
                continue
            except BadFrame as error:
                log.warning("%s: dropped an unreadable %s report: %s", self._node, self._kind, error)
            except Exception:  # trying again would hold up every later report for good
                log.exception("%s: dropped a %s report", self._node, self._kind)
            self._stored = (stream, frame.seq)
            return True
        return False
