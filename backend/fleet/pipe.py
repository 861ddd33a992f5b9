"""A two-way stream of bytes to a node, whatever carries it."""

import asyncio
from collections.abc import Callable
from typing import Protocol

from backend.agent.bootstrap import Order
from backend.agent.package import TOO_OLD, Package
from backend.fleet.errors import ConnectFailure
from backend.model.text import printable

LAUNCH_SECONDS = 90
KEPT_NOISE = 8192
MAX_NOISE = 4 << 20


class Carrier(Protocol):
    def write(self, data: bytes) -> None: ...
    def pause_reading(self) -> None: ...
    def resume_reading(self) -> None: ...
    def abort(self) -> None: ...


class Pipe(asyncio.Protocol):
    """Listens to the launcher, until a link takes over `on_data` and `on_close`."""

    carrier: Carrier

    def __init__(self) -> None:
        self.closed = False
        self.writable = asyncio.Event()
        self.writable.set()
        self.on_data: Callable[[bytes], None] = self._hear_launcher
        self.on_close: Callable[[], None] = lambda: None
        self.complaints = b""  # the end of its standard error
        self._heard = b""
        self._heard_in_all = 0
        self._news = asyncio.Event()

    def data_received(self, data: bytes) -> None:
        self.on_data(data)

    def connection_lost(self, exc: Exception | None) -> None:
        if not self.closed:
            self.closed = True
            self.writable.set()
            self._news.set()
            self.on_close()

    def pause_writing(self) -> None:
        self.writable.clear()

    def resume_writing(self) -> None:
        self.writable.set()

    def write(self, data: bytes) -> None:
        if not self.closed:
            try:
                self.carrier.write(data)
            except OSError:
                self.close()

    def close(self) -> None:
        self.carrier.abort()
        self.connection_lost(None)

    async def launch(self, package: Package, order: Order, python: str) -> None:
        """Talks the launcher through to a running agent."""
        self.write(package.opening(order))
        try:
            async with asyncio.timeout(LAUNCH_SECONDS):
                while (word := await self._next_word(order["marker"], python)) != "ready":
                    if word not in ("again", "code"):
                        raise ConnectFailure(printable(word.removeprefix("failed ")[:500]))
                    self.write(package.archive if word == "code" else package.opening(order))
        except TimeoutError:
            raise ConnectFailure(f"its agent did not start in {LAUNCH_SECONDS} s") from None

    def _hear_launcher(self, data: bytes) -> None:
        self._heard = self._heard[-KEPT_NOISE:] + data
        self._heard_in_all += len(data)
        self._news.set()
        if self._heard_in_all > MAX_NOISE:
            self.complaints = b"the login shell's start-up files print without end"
            self.close()

    async def _next_word(self, marker: str, python: str) -> str:
        """Skips whatever the login shell's start-up files print."""
        while True:
            word, complete, rest = self._heard.partition(f"{marker} ".encode())[2].partition(b"\n")
            if complete:
                self._heard = rest
                return word.decode(errors="replace").strip()
            if self.closed:
                raise explain_exit(python, (self.complaints or self._heard).decode(errors="replace"))
            self._news.clear()
            await self._news.wait()


def explain_exit(python: str, output: str) -> ConnectFailure:
    said = output.strip().rpartition("\n")[2]
    if TOO_OLD in said:
        return ConnectFailure(f"its {python} is older than 3.9; set cluster.python", lasting=True)
    if python.lstrip("~") in said and ("not found" in said or "No such file" in said):
        return ConnectFailure(f"it has no {python}; install it, or set cluster.python", lasting=True)
    return ConnectFailure(f"its agent did not start: {printable(said[-300:]) or 'the session ended'}")
