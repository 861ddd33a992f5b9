"""What one user may hold in the server, and take of its time, over all of their connections."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Generator, Iterable, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

from backend.model.errors import CorralError

MAX_CONNECTIONS = 256
MAX_HELD_BYTES = 64 << 20
LEAST_REQUEST = 64 << 10  # what any request counts for, since its task and its answer take room too
SHARE = 0.25  # of the server's time
BURST_SECONDS = 1.0  # of it, which a user who has been quiet gets at once
STRETCH_SECONDS = 0.01  # for which a long request keeps the loop

_callers: ContextVar[Allowance | None] = ContextVar("allowance", default=None)


def start_metered(work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    """A task whose time counts against the user whose request this is."""
    allowance = _callers.get()
    return asyncio.create_task(_Metered(work, allowance.spend) if allowance else work)


async def callers_turn() -> None:
    """Waits while the user whose request this is has had more than their share of the server's time."""
    allowance = _callers.get()
    while allowance and (wait := allowance.overdrawn_for()) > 0:
        await asyncio.sleep(wait)


async def paced[Item](items: Iterable[Item]) -> AsyncIterator[Item]:
    """For a loop as long as the caller likes: lets others run, and waits for the caller's turn."""
    began = time.monotonic()
    for item in items:
        if time.monotonic() - began > STRETCH_SECONDS:
            await asyncio.sleep(0)  # which also counts the stretch
            await callers_turn()
            began = time.monotonic()
        yield item


def callers_line() -> AbstractAsyncContextManager[None]:
    """To hold around a costly query, so that others wait behind one of a user's, and not all."""
    allowance = _callers.get()
    return allowance.querying if allowance else nullcontext()


class Allowance:
    def __init__(self, *, limited: bool) -> None:
        self.querying = asyncio.Lock()
        self._limited = limited
        self._connections = 0
        self._held = 0
        self._rested_at = 0.0  # when the time that they have taken is made up for

    @contextmanager
    def connection(self) -> Iterator[None]:
        if self._limited and self._connections >= MAX_CONNECTIONS:
            raise CorralError(f"you already have {MAX_CONNECTIONS} connections to the server")
        self._connections += 1
        _callers.set(self if self._limited else None)  # for the connection's task, and those that it starts
        try:
            yield
        finally:
            self._connections -= 1

    def take(self, size: int) -> None:
        if self._limited and self._held + size > MAX_HELD_BYTES:
            raise CorralError(
                f"a user has at most {MAX_HELD_BYTES // LEAST_REQUEST:,} requests under way, "
                f"of {MAX_HELD_BYTES >> 20} MiB in all"
            )
        self._held += size

    def give_back(self, size: int) -> None:
        self._held -= size

    def overdrawn_for(self) -> float:
        return self._rested_at - BURST_SECONDS / SHARE - time.monotonic()

    def spend(self, seconds: float) -> None:
        self._rested_at = max(self._rested_at, time.monotonic() - seconds) + seconds / SHARE


class _Metered(Coroutine[Any, Any, None]):
    """Tells `spend` the CPU time of each stretch for which `work` has the loop."""

    def __init__(self, work: Coroutine[Any, Any, None], spend: Callable[[float], None]) -> None:
        self._work, self._spend = work, spend

    def send(self, value: Any) -> Any:
        return self._step(self._work.send, value)

    def throw(self, *error: Any) -> Any:
        return self._step(self._work.throw, *error)

    def close(self) -> None:
        self._work.close()

    def __await__(self) -> Generator[Any, Any]:
        raise TypeError("metered work is run as a task")

    def _step(self, resume: Callable[..., Any], *arguments: Any) -> Any:
        began = time.thread_time()
        try:
            return resume(*arguments)
        finally:
            self._spend(time.thread_time() - began)
