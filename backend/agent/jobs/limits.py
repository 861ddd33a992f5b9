"""Watches the memory, virtual memory and running time of a job or a step."""

from __future__ import annotations

import errno
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from ..containment.base import Group, MemoryAlarm
from ..counters.base import Counters
from ..loop import Loop, Timer
from ..protocol import Limits
from ..runtime import Refusal
from ..units import format_duration, format_size

_QUICKEST, _SLOWEST = 0.1, 1.0  # seconds between polls
_GROWTH = 2 << 30  # bytes that one CPU can touch in a second
_NAMES = {"mem": "memory limit", "vmem": "virtual memory limit", "time": "walltime"}
_EVENTS = {"mem": "MEMORY_LIMIT", "vmem": "VMEM_LIMIT", "time": "WALLTIME"}


class Breach(NamedTuple):
    kind: str  # a key of Limits
    limit: float
    used: float

    @property
    def event(self) -> str:
        return _EVENTS[self.kind]

    def describe(self, node: str) -> str:
        show, what = (format_duration, "ran") if self.kind == "time" else (format_size, "peak")
        return f"{_NAMES[self.kind]} of {show(self.limit)} reached on {node} ({what} {show(self.used)})"


class Limiter:
    """Calls `on_breach` in a worker, again and again for as long as the breach lasts and is not ignored."""

    def __init__(
        self,
        loop: Loop,
        group: Group,
        counters: Counters,
        on_limit: str,
        elapsed: Callable[[], float],
        on_breach: Callable[[Breach], object],
    ) -> None:
        self._loop, self._group, self._counters = loop, group, counters
        self._on_limit, self._elapsed, self._on_breach = on_limit, elapsed, on_breach
        self._limits = Limits(mem=None, vmem=None, time=None)
        self._lock = threading.Lock()
        self._alarm: MemoryAlarm | None = None
        self._poll_timer: Timer | None = None
        self._time_timer: Timer | None = None
        self._polling = self._poll_again = self._running = False
        self._vmem_due = 0.0
        self.ignored: set[str] = set()

    def impose(self, limits: Limits, already: bool = False) -> None:
        """`already`: an earlier agent has set the kernel's limit. Refuses one below what is in use."""
        mem, pause = limits["mem"], self._on_limit == "suspend"
        if mem != self._limits["mem"]:
            in_kernel = self._on_limit != "warn"
            if not already:
                self._limit_memory(mem, pause, in_kernel)
            self._replace_alarm(self._group.memory_alarm(mem, pause) if mem and in_kernel else None)
        self._limits = limits
        self.run(self._running)

    def run(self, running: bool) -> None:
        """To be told when the job's clock starts or stops."""
        with self._lock:
            self._running = running
            for timer in (self._poll_timer, self._time_timer):
                if timer:
                    timer.cancel()
            limit = self._limits["time"]
            if running and limit is not None:
                self._time_timer = self._later(limit - self._elapsed(), self._check_time)
            if running and self._needs_polling():
                self._poll_timer = self._loop.call_later(0, self._start_poll)

    def kernel_breach(self) -> Breach | None:
        """A task's death may be heard of before the alarm that explains it."""
        with self._lock:
            limit = self._limits["mem"]
            if not (limit and self._alarm and self._alarm.reached()):
                return None
        self._counters.details()  # catches the peak in the kernel's high-water mark
        self._counters.mem_peak = peak = max(self._counters.mem_peak or 0, limit)  # cache may have hidden it
        return Breach("mem", limit, peak)

    def close(self) -> None:
        """Also lets go of its owner, which holds it in turn."""
        self._limits = Limits(mem=None, vmem=None, time=None)
        self._elapsed, self._on_breach = float, lambda breach: None
        self.run(False)
        self._replace_alarm(None)

    def _limit_memory(self, limit: int | None, pause: bool, in_kernel: bool) -> None:
        try:
            if limit and self._group.children and self._counters.exceeds(limit):
                raise OSError(errno.EBUSY, "in use")
            if in_kernel:
                self._group.limit_memory(limit, pause)
        except OSError as error:
            if error.errno != errno.EBUSY:
                raise
            used = format_size(self._counters.memory())
            raise Refusal(f"it uses {used} now, which leaves no room in {format_size(limit or 0)}") from error

    def _replace_alarm(self, alarm: MemoryAlarm | None) -> None:
        with self._lock:
            old, self._alarm = self._alarm, alarm
        if old:
            for fd, _ in old.sources:
                self._loop.unwatch(fd)
            self._loop.call_soon(old.close)
        for fd, events in alarm.sources if alarm else ():
            self._loop.watch(fd, self._rung, events)

    def _rung(self) -> None:
        alarm = self._alarm
        if alarm:
            alarm.acknowledge()
            self._start_poll()

    def _polls_memory(self) -> bool:
        unwatched = self._alarm is None or self._on_limit == "suspend"
        return bool(self._limits["mem"]) and unwatched and "mem" not in self.ignored

    def _needs_polling(self) -> bool:
        return self._polls_memory() or (bool(self._limits["vmem"]) and "vmem" not in self.ignored)

    def _start_poll(self) -> None:
        with self._lock:
            if self._polling:
                self._poll_again = True
                return
            self._polling = True
        self._loop.in_thread(self._poll)

    def _poll(self) -> None:
        delay = _SLOWEST
        try:
            breach, delay = self._look()
            if breach:
                self._on_breach(breach)
        finally:
            with self._lock:
                again, self._polling, self._poll_again = self._poll_again, False, False
                if self._poll_timer:
                    self._poll_timer.cancel()
                if again or (self._running and self._needs_polling()):
                    # On a common beat, so that one look at /proc serves all jobs.
                    delay = 0 if again else delay - time.monotonic() % _QUICKEST
                    self._poll_timer = self._loop.call_later(delay, self._start_poll)

    def _look(self) -> tuple[Breach | None, float]:
        """A breach if there is one, and the seconds before the job could be over its memory limit."""
        mem, vmem, delay = self._limits["mem"], self._limits["vmem"], _SLOWEST
        if breach := self.kernel_breach():
            return breach, delay
        if mem and self._running and self._polls_memory():
            if used := self._counters.exceeds(mem):
                return Breach("mem", mem, used), _QUICKEST
            seconds = (mem - (self._counters.mem_peak or 0)) / _GROWTH / len(self._group.cpus)
            delay = min(_SLOWEST, max(_QUICKEST, round(seconds, 1)))
        if vmem and "vmem" not in self.ignored and time.monotonic() >= self._vmem_due:
            self._vmem_due = time.monotonic() + _SLOWEST - _QUICKEST
            if (size := self._counters.virtual_size()) > vmem:
                return Breach("vmem", vmem, size), delay
        return None, delay

    def _check_time(self) -> None:
        limit, ran = self._limits["time"], self._elapsed()
        if limit is None or "time" in self.ignored:
            return
        if ran >= limit:
            self._on_breach(Breach("time", limit, ran))
        else:
            self.run(self._running)

    def _later(self, delay: float, work: Callable[[], None]) -> Timer:
        return self._loop.call_later(max(0.0, delay), self._loop.in_thread, work)
