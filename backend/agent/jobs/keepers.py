"""The agent's side of the spawner and of each keeper."""

from __future__ import annotations

import marshal
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, NamedTuple

from ..bootstrap import short_path
from ..loop import Loop
from ..syscalls import memory_file
from .become import BEGUN_MODE, receive, send

if TYPE_CHECKING:
    from .become import Order

_ENTRY = f"import sys; sys.path.insert(0, sys.argv[1]); from {__package__}.keeper import main; main()"
_ANSWER_SECONDS = 30.0


class State(NamedTuple):
    """What a keeper last said. The usage is that of the processes it has reaped."""

    keeper: int
    task: int
    exit_status: int | None
    exited_at: float  # on the monotonic clock
    empty: bool
    cpu_user: float
    cpu_system: float
    max_rss: int
    major_faults: int
    read_bytes: int
    written_bytes: int

    @classmethod
    def parse(cls, message: bytes) -> State:
        keeper, task, status, at, empty, user, system, rss, faults, read, written = message.split()[:11]
        head = int(keeper), int(task), None if int(status) < 0 else int(status), float(at), empty == b"1"
        sizes = int(rss) * 1024, int(faults), int(read) * 512, int(written) * 512
        return cls(*head, float(user), float(system), *sizes)


class Keeper:
    def __init__(self, link: socket.socket, address: str) -> None:
        """Raises OSError if no keeper answers."""
        self._link = link
        self._address = address
        self._changed = threading.Condition()
        self._loop: Loop | None = None
        self.gone = False
        try:
            link.settimeout(_ANSWER_SECONDS)
            message, self.held = receive(link)
            if not message:
                raise ConnectionError("the task's keeper did not start")
        except OSError:
            link.close()
            raise
        self.state = State.parse(message)

    @classmethod
    def find(cls, address: str) -> Keeper | None:
        """The keeper that an earlier agent left."""
        link = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        try:
            with _shortened(address) as path:
                link.connect(path)
            return cls(link, address)
        except OSError:
            link.close()
            return None

    def listen(self, loop: Loop, on_change: Callable[[], object]) -> None:
        """`on_change` runs on the loop."""

        def hear() -> None:
            message, _ = receive(self._link)
            with self._changed:
                if message:
                    self.state = State.parse(message)
                else:
                    self.gone = True
                    loop.unwatch(self._link.fileno())
                self._changed.notify_all()
            on_change()

        self._loop = loop
        loop.watch(self._link.fileno(), hear)

    def wait_until_empty(self, timeout: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: self.state.empty or self.gone, timeout)

    def hold(self, fd: int) -> None:
        send(self._link, b"keep", [fd])

    def dismiss(self) -> None:
        send(self._link, b"quit", [])
        if os.path.exists(self._address):
            os.unlink(self._address)
        if self._loop:
            self._loop.unwatch(self._link.fileno())
            self._loop.call_soon(self._link.close)  # there, so that it is not closed while being read
        else:
            self._link.close()


def never_began(address: str) -> bool:
    """Whether an agent died before its request reached the spawner. If so, the address is freed."""
    with suppress(FileNotFoundError):
        if os.stat(address).st_mode & 0o777 == BEGUN_MODE:
            return False
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as probe, _shortened(address) as path:
            on_its_way = probe.connect_ex(path) == 0
        if on_its_way or os.stat(address).st_mode & 0o777 == BEGUN_MODE:
            return False
        os.unlink(address)
    return True


class Spawner:
    def __init__(self, name: str) -> None:
        self._name = name
        self._lock = threading.Lock()
        self._running: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    def ready(self) -> None:
        """Starts it ahead of the first job, or again after it was killed."""
        with self._lock:
            self._requests()

    def spawn(self, order: Order, address: str, held: list[int], stdio: list[int], outcome: int) -> Keeper:
        """The keeper listens at `address` and holds `held`. `outcome` is the far end of become's socket."""
        with ExitStack() as stack:
            link, far_end = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            stack.enter_context(far_end)
            listener = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
            with _shortened(address) as path:
                listener.bind(path)
            listener.listen()
            written = stack.enter_context(open(memory_file("order"), "wb"))
            written.write(marshal.dumps(dict(order)))
            written.flush()
            fds = [far_end.fileno(), listener.fileno(), written.fileno(), outcome, *held, *stdio]
            with self._lock:
                send(self._requests(), b"%d %s" % (len(held), os.fsencode(address)), fds)
        return Keeper(link, address)

    def close(self) -> None:
        with self._lock:
            if self._running:
                process, requests = self._running
                requests.close()
                process.wait()
                self._running = None

    def _requests(self) -> socket.socket:
        if self._running is None or self._running[0].poll() is not None:
            root = os.path.abspath(__file__).rsplit("/", __name__.count(".") + 1)[0]
            requests, far_end = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            with far_end:
                command = [sys.executable, "-IS", "-Xutf8", "-c", _ENTRY, root, "corral-keeper", self._name]
                process = subprocess.Popen(command, stdin=far_end.fileno(), start_new_session=True)
            self._running = process, requests
        return self._running[1]


@contextmanager
def _shortened(address: str) -> Iterator[str]:
    folder = os.open(os.path.dirname(address), os.O_PATH)
    try:
        yield short_path(folder, os.path.basename(address))
    finally:
        os.close(folder)
