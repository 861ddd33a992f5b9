"""Decides when the scheduler is read. One poller serves every console."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass
from functools import partial

from backend.clusters.attached.job_mirror import JobMirror
from backend.clusters.attached.node_mirror import NodeMirror
from backend.clusters.attached.scheduler import Scheduler
from backend.model.errors import CorralError
from backend.store.database import DatabaseAway
from backend.tasks import Background

log = logging.getLogger(__name__)

BURST = 20.0  # requests; the allowance refills at one a second
_MOST_DEBT = 3.0  # after a run of actions, so that the screen is not left behind for long
_RESERVE = 14.0  # routine reads leave this much for news from the agents, unless they are overdue
_OVERDUE = 2.5  # times a routine's interval
_REST = 10.0  # times as long as a read took
_LONGEST_REST = 60.0
_LONGEST_RETRY = 15.0
_SLOW = 8.0  # seconds without an answer, after which the data counts as stale
_FEW = 3  # more jobs than this are read in one listing
_FOLLOW_UPS = (0.08, 0.2, 0.5, 1.0)  # a node hears of a job's end just before the scheduler does


class Allowance:
    def __init__(self) -> None:
        self._left, self._at = BURST, time.monotonic()

    @property
    def left(self) -> float:
        return min(BURST, self._left + time.monotonic() - self._at)

    def spend(self, requests: int) -> None:
        self._left, self._at = max(-_MOST_DEBT, self.left - requests), time.monotonic()


@dataclass
class Routine:
    read: Callable[[], Awaitable[None]]
    interval: float
    requests: int
    began: float = float("-inf")  # of the latest read
    ended: float = float("-inf")
    took: float = 0.0
    failures: int = 0
    trouble: str | None = None
    reading: asyncio.Task[None] | None = None

    @property
    def rest(self) -> float:
        if self.failures:
            return min(_LONGEST_RETRY, 2.0**self.failures)
        return max(self.interval, min(_LONGEST_REST, _REST * self.took))


class Poller:
    def __init__(
        self,
        scheduler: Scheduler,
        jobs: JobMirror,
        nodes: NodeMirror,
        set_stale: Callable[[str | None], None],
    ) -> None:
        self._name = scheduler.name
        self._mirror = jobs
        self._set_stale = set_stale
        self.allowance = Allowance()
        self._settings = Routine(scheduler.read_settings, 120, 1)
        self._nodes = Routine(nodes.read, 6, 1 if scheduler.keeps_log else 2)
        self._jobs = Routine(jobs.read_all, 2, 1)
        self._routines = [self._settings, self._nodes, self._jobs]
        if scheduler.keeps_log:
            self._routines.append(Routine(nodes.copy_log, 5, 1))
        self._expected: dict[str, tuple[Callable[[], bool], int, float]] = {}  # done, reads so far, next read
        self._wake = asyncio.Event()
        self._background = Background()

    async def start(self) -> None:
        """A scheduler that is down does not keep the server from starting: the data is marked stale."""
        for routine in self._routines:
            task = self._begin(routine)
            await asyncio.wait([task], timeout=_SLOW)
            if routine.trouble or not task.done():
                return

    async def run(self) -> None:
        try:
            while True:
                self._wake.clear()
                pause = min(self._follow_news(), *map(self._keep_up, self._routines))
                timer = asyncio.get_running_loop().call_later(max(pause, 0.01), self._wake.set)
                await self._wake.wait()
                timer.cancel()
        finally:
            await self._background.cancel()

    def expect(self, number: str, done: Callable[[], bool]) -> None:
        """Reads a job early, and a few times more until it is `done`, as far as the allowance goes."""
        self._expected[number] = (done, 0, 0.0)
        self._wake.set()

    async def read_jobs(self, numbers: Collection[str] | None = None) -> None:
        """For an action, which does not wait its turn: later reads make up for it."""
        if numbers is None or len(numbers) > _FEW:
            await self._read_afresh(self._jobs, time.monotonic())
        else:
            self.allowance.spend(len(numbers))
            await asyncio.gather(*map(self._mirror.read_one, numbers))

    def keep_listing(self) -> None:
        """For actions that take long: however many wait, they share the routine listing, at its best pace."""
        jobs = self._jobs
        if not jobs.reading and time.monotonic() - jobs.ended >= jobs.rest:
            self._begin(jobs)
        if jobs.trouble:
            raise CorralError(jobs.trouble)

    async def look_up(self, number: str) -> None:
        """Reads a job that someone has named. With no allowance left, all who ask share the next listing."""
        if self.allowance.left >= 1:
            return await self.read_jobs([number])
        asked = time.monotonic()
        while self._jobs.began < asked and (self.allowance.left < 1 or self._jobs.reading):
            await asyncio.sleep(0.1)
        return await self._read_afresh(self._jobs, asked)

    async def read_nodes(self) -> None:
        await self._read_afresh(self._nodes, time.monotonic())

    async def _read_afresh(self, routine: Routine, asked: float) -> None:
        """Those who ask at the same time share one read, which began after they asked."""
        while routine.reading or routine.began < asked:
            task = routine.reading or self._begin(routine)
            fresh = routine.began >= asked
            await asyncio.wait([task])
            if fresh:
                break
        if routine.trouble:
            raise CorralError(routine.trouble)

    def _keep_up(self, routine: Routine) -> float:
        """Returns how long to wait before looking again."""
        if routine.reading:
            return 1.0
        waited = time.monotonic() - routine.ended
        if waited < routine.rest:
            return routine.rest - waited
        if self.allowance.left >= _RESERVE or waited >= _OVERDUE * routine.rest:
            self._begin(routine)
        return 0.25

    def _follow_news(self) -> float:
        now = time.monotonic()
        self._expected = {number: entry for number, entry in self._expected.items() if not entry[0]()}
        due = [number for number, (_, _, at) in self._expected.items() if at <= now]
        jobs = self._jobs
        rested = not jobs.reading and now - jobs.ended > jobs.took * _REST / 4
        if len(due) > _FEW or jobs.failures or self.allowance.left < len(due):
            if due and rested and not jobs.failures and self.allowance.left >= 1:
                self._begin(jobs)
            for number in due:  # the routine reads will tell
                del self._expected[number]
        else:
            for number in due:
                done, reads, _ = self._expected.pop(number)
                self.allowance.spend(1)
                task = self._background.spawn(self._mirror.read_one(number))
                if reads < len(_FOLLOW_UPS):
                    task.add_done_callback(partial(self._follow_up, number, done, reads))
        return min((at for _, _, at in self._expected.values()), default=now + 60) - now

    def _follow_up(self, number: str, done: Callable[[], bool], reads: int, _: object) -> None:
        self._expected.setdefault(number, (done, reads + 1, time.monotonic() + _FOLLOW_UPS[reads]))
        self._wake.set()

    def _begin(self, routine: Routine) -> asyncio.Task[None]:
        self.allowance.spend(routine.requests)
        routine.began = time.monotonic()
        routine.reading = self._background.spawn(self._read(routine))
        return routine.reading

    async def _read(self, routine: Routine) -> None:
        slow = asyncio.get_running_loop().call_later(_SLOW, self._report, routine, "it is slow to answer")
        cause = None
        try:
            await routine.read()
        except DatabaseAway as error:
            cause = f"it cannot be stored: {error}"
        except CorralError as error:
            cause = str(error)
        except Exception as error:
            log.exception("reading %s failed", self._name)
            cause = f"an internal error ({type(error).__name__}); see the server's log"
        finally:
            slow.cancel()
            routine.reading, routine.ended = None, time.monotonic()
        routine.took = routine.ended - routine.began
        routine.failures = min(routine.failures + 1, 8) if cause else 0
        self._report(routine, cause)
        self._wake.set()

    def _report(self, routine: Routine, cause: str | None) -> None:
        trouble = cause and f"{self._name}'s data is stale: {cause}"
        if trouble != routine.trouble:
            log.warning("%s", trouble or f"{self._name} answers again")
        if routine.failures and routine.reading:
            return  # the last failure says more than "slow"
        routine.trouble = trouble
        self._set_stale(next(filter(None, (each.trouble for each in reversed(self._routines))), None))
