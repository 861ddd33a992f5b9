"""The agent's end of one connection to the server: lines of JSON, written without ever blocking.

Beside the frames in `protocol`, the link itself uses these:

    server -> agent   {"id": 1, "taken": BYTES}    chunks were consumed, so that more may be sent
                      {"ack": KIND, "seq": N}      reports up to N are stored
    agent -> server   an empty line                a heartbeat, when there was nothing else to say
"""

from __future__ import annotations

import json
import os
import threading
from collections.abc import Callable
from typing import Any

from .log import log, log_exception
from .loop import WRITE, Loop

MAX_FRAME = 16 << 20
CHUNK_WINDOW = 256 << 10  # bytes of one call's chunks that the server has yet to consume
REPORT_WINDOW = 64  # reports of one kind that the server has yet to acknowledge
REPORT_WINDOW_BYTES = 256 << 10
HEARTBEAT_SECONDS = 1.25
CONGESTED = 512 << 10
HOPELESS = 2 * MAX_FRAME

_to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False, ensure_ascii=False).encode


def encode(frame: object) -> bytes:
    """Names that are not UTF-8 arrive here as lone surrogates, which the server would reject."""
    line = _to_json(frame).encode(errors="replace") + b"\n"
    if len(line) > MAX_FRAME:
        raise ValueError(f"a message of {len(line)} bytes is over the limit of {MAX_FRAME}")
    return line


class Link:
    """`holder` is the launcher's socket: the SSH session lasts until it is closed."""

    def __init__(
        self,
        loop: Loop,
        fds: tuple[int, int, int],
        on_frame: Callable[[Link, dict[str, Any]], None],
        on_close: Callable[[Link], None],
    ) -> None:
        self._loop = loop
        self._reader, self._writer, self._holder = fds
        self._on_frame = on_frame
        self._on_close = on_close
        self._incoming = bytearray()
        self._backlog = bytearray()
        self._lock = threading.Lock()
        self.closed = False
        for fd in fds:
            os.set_inheritable(fd, False)
            os.set_blocking(fd, False)
        loop.watch(self._reader, self._read)

    @property
    def congested(self) -> bool:
        return len(self._backlog) > CONGESTED

    @property
    def flushed(self) -> bool:
        return self.closed or not self._backlog

    def send(self, line: bytes) -> None:
        """Writes from the calling thread, which saves a worker's answer a trip through the loop."""
        with self._lock:
            if self.closed:
                return
            if not self._backlog:
                line = line[self._write(line) :]
                if not line:
                    return
                self._loop.watch(self._writer, self._flush, WRITE)
            self._backlog += line
            if len(self._backlog) > HOPELESS:
                self._loop.call_soon(self.close)

    def close(self) -> None:
        with self._lock:
            if self.closed:
                return
            self.closed = True
            self._backlog.clear()
            for fd in (self._reader, self._writer, self._holder):
                self._loop.unwatch(fd)
                os.close(fd)
        self._on_close(self)

    def _write(self, data: bytes | bytearray) -> int:
        try:
            return os.write(self._writer, data)
        except BlockingIOError:
            return 0
        except OSError:
            self._loop.call_soon(self.close)
            return len(data)

    def _flush(self) -> None:
        with self._lock:
            del self._backlog[: self._write(self._backlog)]
            if not self._backlog:
                self._loop.unwatch(self._writer)

    def _read(self) -> None:
        try:
            data = os.read(self._reader, 65536)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self.close()
            return
        self._incoming += data
        if b"\n" not in data:
            if len(self._incoming) > MAX_FRAME:
                log("the server sent a frame over the limit")
                self.close()
            return
        *lines, self._incoming = self._incoming.split(b"\n")
        try:
            for line in lines:
                if line and not self.closed:
                    self._on_frame(self, json.loads(line))
        except Exception:
            log_exception("unreadable frame")
            self.close()
