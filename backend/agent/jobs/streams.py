"""Carries tasks' output to the server: from the pipes of a step, or from an interactive job's terminal."""

from __future__ import annotations

import binascii
import fcntl
import os
import select
import struct
import termios
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from ..runtime import Call

_CHUNK = 32 << 10
_MOST_BUFFERED = 1 << 20  # by a pipe
_MOST_TYPED = 4 << 20  # and not yet read by the job; more is dropped


class Bell:
    """Wakes a thread that waits for descriptors."""

    def __init__(self) -> None:
        self._reader, self._writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)

    def ring(self) -> None:
        with suppress(BlockingIOError):
            os.write(self._writer, b"\0")

    def wait(self, readable: Iterable[int], writable: Iterable[int] = ()) -> list[int]:
        """Returns the descriptors that are ready."""
        events = dict.fromkeys([self._reader, *readable], select.POLLIN)
        events.update({fd: events.get(fd, 0) | select.POLLOUT for fd in writable})
        waiting = select.poll()
        for fd, wanted in events.items():
            waiting.register(fd, wanted)
        ready = [fd for fd, _ in waiting.poll()]
        if self._reader in ready:
            os.read(self._reader, 4096)
            ready.remove(self._reader)
        return ready

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        close(self._reader)
        close(self._writer)


def relay(fd: int, send: Callable[[str], object], drain: bool = False) -> bool:
    """Sends what can be read now, as base64. False at the end of the stream."""
    for _ in range(_MOST_BUFFERED // 4096 if drain else 1):  # bounded: a child may go on writing
        try:
            data = os.read(fd, _CHUNK)
        except BlockingIOError:
            return True
        except OSError:  # a terminal that nobody has open
            return False
        if not data:
            return False
        send(binascii.b2a_base64(data, newline=False).decode())
    return True


class Terminal:
    """A pseudo-terminal. The job's keeper holds it too, so that it outlives the agent."""

    def __init__(self, master: int | None = None) -> None:
        self._slave: int | None = None
        if master is None:
            self.master, self._slave = os.openpty()
            self.resize(24, 80)
        else:
            self.master = master
        os.set_blocking(self.master, False)
        self._bell = Bell()
        self._last: dict[str, object] | None = None
        self._call: Call | None = None

    def take_slave(self) -> int:
        slave, self._slave = self._slave, None
        assert slave is not None
        return slave

    def resize(self, rows: int, columns: int) -> None:
        size = struct.pack("HHHH", min(max(rows, 0), 0xFFFF), min(max(columns, 0), 0xFFFF), 0, 0)
        fcntl.ioctl(self.master, termios.TIOCSWINSZ, size)

    def finish(self, exit_status: int | None, reason: str) -> None:
        if self._last is None:
            self._last = {"task": 0, "reason": reason}
            if exit_status is not None:
                self._last["exit_status"] = exit_status
        self._bell.ring()

    def attach(self, call: Call) -> None:
        """Returns when the command has ended, the call is cancelled, or another call has taken over."""
        typed = bytearray()
        earlier, bell = self._bell, Bell()
        self._call, self._bell = call, bell
        earlier.ring()

        def take(value: dict[str, Any]) -> None:
            if value.get("size"):
                self.resize(*value["size"])
            if value.get("data") and len(typed) < _MOST_TYPED:
                typed.extend(binascii.a2b_base64(value["data"]))
                bell.ring()

        def show(data: str) -> None:
            call.send({"task": 0, "stdout": data})

        call.on_input(take)
        call.on_cancel(bell.ring)
        call.send({})
        watched = [self.master]
        while self._last is None and self._call is call and not call.cancelled:
            if bell.wait(watched, watched if typed else ()):
                self._type(typed)
                if not relay(self.master, show):
                    watched = []
        if self._last is not None and self._call is call:
            relay(self.master, show, drain=True)
            call.send(self._last)

    def _type(self, typed: bytearray) -> None:
        with suppress(OSError):
            while typed:
                del typed[: os.write(self.master, typed[:4096])]

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        for fd in (getattr(self, "master", None), self._slave):
            if fd is not None:
                close(fd)
