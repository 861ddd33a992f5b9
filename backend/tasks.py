"""Work that must finish whether or not anyone waits for it."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable
from concurrent.futures import Future
from threading import Thread
from typing import Any

from backend.model.errors import CorralError

log = logging.getLogger(__name__)

_STARTS_A_TURN = 500  # of the loop, which 200,000 first steps would hold for seconds


class Background:
    """Keeps tasks alive, and logs the failures that nobody expected."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    def spawn[Result](self, work: Coroutine[Any, Any, Result]) -> asyncio.Task[Result]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._finished)
        return task

    def _finished(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        error = None if task.cancelled() else task.exception()
        if error and not isinstance(error, CorralError):
            log.error("a task failed", exc_info=error)

    async def cancel(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)


_unattended = Background()


async def as_finished[Result](works: Iterable[Coroutine[Any, Any, Result]]) -> AsyncIterator[Result]:
    """Runs them all at once and yields each result as it comes. They go on if the reader leaves."""
    finished: asyncio.Queue[asyncio.Task[Result]] = asyncio.Queue()
    waiting = list(works)

    def start(first: int) -> None:
        for work in waiting[first : first + _STARTS_A_TURN]:
            _unattended.spawn(work).add_done_callback(finished.put_nowait)
        if first + _STARTS_A_TURN < len(waiting):
            asyncio.get_running_loop().call_soon(start, first + _STARTS_A_TURN)

    start(0)
    for _ in waiting:
        yield (await finished.get()).result()


async def in_own_thread[Result](work: Callable[[], Result]) -> Result:
    """For long blocking work, which would starve the shared pool and hold up the server's exit."""
    outcome: Future[Result] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(outcome)
