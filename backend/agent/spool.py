"""Reports that wait for the server to store them: a file each, so that they outlive the agent.

A report's number is its time since boot, in microseconds. Numbers therefore keep rising from one agent to
the next with no counter to store, and each gives its report's age whatever the wall clock does.
"""

from __future__ import annotations

import json
import os
import threading
import time
from collections import deque
from contextlib import suppress

from .link import REPORT_WINDOW, REPORT_WINDOW_BYTES, Link, encode
from .log import log

SPOOL_LIMIT = 64 << 20
MEMORY_LIMIT = 4 << 20  # for reports that a full disk refused
BLOCK = 4096


def _since_boot() -> int:
    return time.clock_gettime_ns(time.CLOCK_BOOTTIME) // 1000


def _blocks(size: int) -> int:
    return (size // BLOCK + 1) * BLOCK


class Spool:
    """The reports of one kind. Each kind has its own limit, so samples never push out a job's result."""

    def __init__(self, folder: str, kind: str, limit: int = SPOOL_LIMIT) -> None:
        self._folder = os.path.join(folder, kind)
        self._kind = kind
        self._limit = limit
        self._lock = threading.Lock()
        self._link: Link | None = None
        self._sent: deque[tuple[int, int]] = deque()  # number and size
        self._unsent: deque[tuple[int, int]] = deque(self._stored())
        self._unwritten: dict[int, bytes] = {}
        self._size = sum(size for _, size in self._unsent)
        self._last = self._unsent[-1][0] if self._unsent else 0

    def add(self, body: object) -> None:
        data = encode(body)
        with self._lock:
            self._last = number = max(_since_boot(), self._last + 1)
            self._write(number, data)
            self._unsent.append((number, _blocks(len(data))))
            self._size += _blocks(len(data))
            while self._size > self._limit:
                self._discard(*(self._sent or self._unsent).popleft())
            self._send_more()

    def send_to(self, link: Link | None) -> None:
        with self._lock:
            if link is not self._link:
                self._link = link
                self._unsent.extendleft(reversed(self._sent))
                self._sent.clear()
                self._send_more()

    def acknowledge(self, number: int) -> None:
        with self._lock:
            while self._sent and self._sent[0][0] <= number:
                self._discard(*self._sent.popleft())
            self._send_more()

    def _path(self, number: int) -> str:
        return os.path.join(self._folder, str(number))

    def _stored(self) -> list[tuple[int, int]]:
        try:
            with os.scandir(self._folder) as entries:
                return sorted((int(e.name), _blocks(e.stat().st_size)) for e in entries if e.name.isdigit())
        except FileNotFoundError:
            return []

    def _write(self, number: int, data: bytes) -> None:
        try:
            if not self._size:
                os.makedirs(self._folder, exist_ok=True)
            with open(self._path(number), "wb") as file:
                file.write(data)
        except OSError as error:
            if not self._unwritten:
                log(f"keeping {self._kind} reports in memory: {error}")
            self._unwritten[number] = data
            while sum(map(len, self._unwritten.values())) > MEMORY_LIMIT:
                del self._unwritten[next(iter(self._unwritten))]

    def _read(self, number: int) -> object:
        if number in self._unwritten:
            return json.loads(self._unwritten[number])
        with open(self._path(number), "rb") as file:
            return json.load(file)

    def _discard(self, number: int, size: int) -> None:
        self._size -= size
        self._unwritten.pop(number, None)
        with suppress(OSError):
            os.unlink(self._path(number))

    def _has_room(self) -> bool:
        return len(self._sent) < REPORT_WINDOW and sum(size for _, size in self._sent) < REPORT_WINDOW_BYTES

    def _send_more(self) -> None:
        while self._link and self._unsent and self._has_room():
            number, size = self._unsent.popleft()
            try:
                body = self._read(number)
                if isinstance(body, dict):
                    body["age"] = (body.get("age") or 0) + max(_since_boot() - number, 0) / 1e6
                line = encode({"report": self._kind, "seq": number, "body": body})
            except (OSError, ValueError) as error:  # cut short by a crash or a full disk
                log(f"dropping a damaged {self._kind} report: {error}")
                self._discard(number, size)
                continue
            self._sent.append((number, size))
            self._link.send(line)
