"""A small event loop. Every method but `run` may be called from any thread."""

from __future__ import annotations

import heapq
import os
import queue
import select
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from .log import log_exception

READ = select.EPOLLIN
WRITE = select.EPOLLOUT

WORKER_IDLE_SECONDS = 90.0  # so that the chores of each minute find a thread waiting


def guarded(callback: Callable[..., object], *args: object) -> None:
    """A fault in one callback costs that callback, not the agent."""
    try:
        callback(*args)
    except Exception:
        log_exception(getattr(callback, "__qualname__", "callback"))


class Timer:
    __slots__ = ("args", "callback", "when")

    def __init__(self, when: float, callback: Callable[..., object], args: tuple[object, ...]) -> None:
        self.when = when
        self.callback: Callable[..., object] | None = callback
        self.args = args

    def cancel(self) -> None:
        self.callback = None
        self.args = ()

    def __lt__(self, other: Timer) -> bool:
        return self.when < other.when


class Workers:
    """Threads made on demand, so that work which is stuck never holds up other work."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._idle: list[queue.SimpleQueue[tuple[Callable[..., object], tuple[object, ...]]]] = []

    def submit(self, work: Callable[..., object], args: tuple[object, ...]) -> None:
        with self._lock:
            if self._idle:
                self._idle.pop().put((work, args))
                return
        inbox: queue.SimpleQueue[tuple[Callable[..., object], tuple[object, ...]]] = queue.SimpleQueue()
        inbox.put((work, args))
        threading.Thread(target=self._serve, args=(inbox,), daemon=True).start()

    def _serve(self, inbox: queue.SimpleQueue[tuple[Callable[..., object], tuple[object, ...]]]) -> None:
        while True:
            try:
                work, args = inbox.get(timeout=WORKER_IDLE_SECONDS)
            except queue.Empty:
                with self._lock:
                    if inbox in self._idle:
                        self._idle.remove(inbox)
                        return
                continue
            guarded(work, *args)
            del work, args
            with self._lock:
                self._idle.append(inbox)


class Loop:
    def __init__(self) -> None:
        self._epoll = select.epoll()
        self._watchers: dict[int, Callable[[], object]] = {}
        self._ready: deque[tuple[Callable[..., object], tuple[object, ...]]] = deque()
        self._timers: list[Timer] = []
        self._sweep_timers_at = 64
        self._lock = threading.Lock()
        self._workers = Workers()
        self._thread = threading.get_ident()
        self._stopped = False
        wake_reader, self._wake_writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self.watch(wake_reader, lambda: os.read(wake_reader, 4096))

    @property
    def is_current(self) -> bool:
        """Whether the caller is on the loop's thread, which must never block."""
        return threading.get_ident() == self._thread

    def call_soon(self, callback: Callable[..., object], *args: object) -> None:
        self._ready.append((callback, args))
        self._wake()

    def call_later(self, delay: float, callback: Callable[..., object], *args: object) -> Timer:
        timer = Timer(time.monotonic() + delay, callback, args)
        with self._lock:
            if len(self._timers) > self._sweep_timers_at:  # cancelled walltimes would stay for days
                self._timers = sorted(other for other in self._timers if other.callback)
                self._sweep_timers_at = 2 * len(self._timers) + 64
            heapq.heappush(self._timers, timer)
        self._wake()
        return timer

    def watch(self, fd: int, callback: Callable[[], object], events: int = READ) -> None:
        """Calls back while `fd` is ready, replacing any earlier watch. Unwatch before closing."""
        self._watchers[fd] = callback
        try:
            self._epoll.register(fd, events)
        except FileExistsError:
            self._epoll.modify(fd, events)

    def unwatch(self, fd: int) -> None:
        if self._watchers.pop(fd, None):
            with suppress(OSError):
                self._epoll.unregister(fd)

    def in_thread(self, work: Callable[..., object], *args: object) -> None:
        self._workers.submit(work, args)

    def stop(self) -> None:
        self._stopped = True
        self._wake()

    def run(self) -> None:
        self._thread = threading.get_ident()
        while not self._stopped:
            for fd, _ in self._epoll.poll(self._idle_seconds(), 64):
                watcher = self._watchers.get(fd)
                if watcher:
                    guarded(watcher)
            self._run_timers()
            for _ in range(len(self._ready)):
                callback, args = self._ready.popleft()
                guarded(callback, *args)

    def _idle_seconds(self) -> float:
        if self._ready:
            return 0
        with self._lock:
            while self._timers and not self._timers[0].callback:
                heapq.heappop(self._timers)
            return min(max(self._timers[0].when - time.monotonic(), 0), 3600) if self._timers else 3600

    def _run_timers(self) -> None:
        now = time.monotonic()
        while True:
            with self._lock:
                if not self._timers or self._timers[0].when > now:
                    return
                timer = heapq.heappop(self._timers)
                args, callback = timer.args, timer.callback
            if callback:
                guarded(callback, *args)

    def _wake(self) -> None:
        if not self.is_current:
            with suppress(BlockingIOError):
                os.write(self._wake_writer, b"\0")
