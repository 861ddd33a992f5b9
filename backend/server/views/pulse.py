"""When views look again: just after a commit, and once a second for samples."""

import asyncio
import math
from collections.abc import AsyncIterator, Callable

from backend.model.errors import UsageError
from backend.server.allowance import callers_turn

MAX_WINDOW = 2000
TICK_SECONDS = 1.0
# The least time between two pushes of one view, which bounds its cost in a flood of commits.
BRISK, CALM = 0.025, 0.2
_HEAD_START = 0.003  # for the action that made the commit to reach its nodes


class Pulse:
    def __init__(self, load: Callable[[], float]) -> None:
        """`load` is the cluster's size, as a multiple of what may be gone through each second."""
        self._load = load
        self.tick = 0  # counts the seconds; what is derived from samples holds for one tick
        self.beat = 0  # counts the times that views were woken
        self._next = asyncio.Event()
        self._due = False

    async def ticks(self) -> AsyncIterator[None]:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            self.advance()
            yield

    def advance(self) -> None:
        self.tick += 1
        self._beat()

    def round(self, turn: int = 0) -> int:
        """Counts like `tick`, for work that goes through all jobs or nodes, but more slowly on a large
        cluster. Each `turn` then has its own second, so that they do not stall the server together."""
        return (self.tick + turn) // max(1, math.ceil(self._load()))

    def wake(self) -> None:
        if not self._due:
            self._due = True
            asyncio.get_running_loop().call_later(_HEAD_START, self._beat)

    async def beats(self, gap: float) -> AsyncIterator[None]:
        """At once, then after each beat. Beats that come while the reader is busy count as one."""
        while True:
            beat = self._next
            yield
            await asyncio.sleep(gap)
            await beat.wait()
            await callers_turn()

    async def changes[Value](self, look: Callable[[], Value], gap: float = BRISK) -> AsyncIterator[Value]:
        last: Value | None = None
        async for _ in self.beats(gap):
            value = look()
            if value != last:
                last = value
                yield value

    def _beat(self) -> None:
        self._due = False
        self.beat += 1
        self._next.set()
        self._next = asyncio.Event()


def window_offset(asked: int, limit: int, total: int, anchor_at: int | None, anchor_row: int) -> int:
    """A list that has shrunk from under a window shows its last rows."""
    if anchor_at is not None:
        return max(0, anchor_at - min(max(anchor_row, 0), max(limit - 1, 0)))
    return max(0, asked if asked < total else total - limit)


def check_window(limit: int) -> None:
    if not 0 <= limit <= MAX_WINDOW:
        raise UsageError(f"a window has at most {MAX_WINDOW:,} rows")
