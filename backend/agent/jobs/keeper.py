"""The spawner and the keepers: a program of its own, kept small because every task costs a fork of it.

The agent runs one spawner, which forks a keeper for each task. A keeper is the task's parent and adopts its
orphans. It outlives the agent, and holds the exit status in memory, where no full disk can lose it.

An agent of any later version must understand a running keeper, so what they say stays fixed. A keeper
sends its state whenever it changes, and with the descriptors that it holds to each agent that connects:

    KEEPER_PID TASK_PID EXIT_STATUS EXITED_AT EMPTY USER SYSTEM MAX_RSS_KIB FAULTS BLOCKS_IN BLOCKS_OUT

EXIT_STATUS is -1 while the task runs. The agent sends `keep` with a descriptor to hold, or `quit`.
"""

from __future__ import annotations

import _socket
import ctypes
import gc
import os
import resource
import select
import sys
import time

from .become import BEGUN_MODE, become, receive, send

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
else:
    import _signal as signal  # the public module brings in enum and all that it needs

_SET_NAME, _SET_CHILD_SUBREAPER = 15, 36
_ABANDONED_CHECK_MILLISECONDS = 5000
_KEYCTL_SYSCALL = {"x86_64": 250, "aarch64": 219, "riscv64": 219, "ppc64le": 271, "ppc64": 271, "s390x": 280}
_JOIN_SESSION_KEYRING = 1
_libc = ctypes.CDLL(None)
_prctl, _syscall, _keyctl = _libc.prctl, _libc.syscall, _KEYCTL_SYSCALL.get(os.uname().machine)


def main() -> None:
    """Serves the agent, which is on standard input, until it goes."""
    requests = _socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    _prctl(_SET_NAME, b"corral-keeper", 0, 0, 0)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)  # a job that signals its parent must not lose its keeper
    gc.collect()
    gc.disable()  # a collection would touch, and so copy, every page
    while True:
        request, fds = receive(requests)
        if not request:
            return
        try:
            if os.fork() == 0:
                try:
                    requests.close()
                    _keep(request, fds)
                except BaseException:
                    sys.excepthook(*sys.exc_info())
                finally:
                    os._exit(0)
        except OSError as error:
            os.write(fds[3], f"CPUSET_ERROR cannot fork: {error.strerror}".encode())
        for fd in fds:
            os.close(fd)


def leave_keyring() -> None:
    """For this thread and its children. A change of uid alone leaves the keys of root's login in reach."""
    if _keyctl and os.geteuid() == 0:
        _syscall(_keyctl, _JOIN_SESSION_KEYRING, None)


def _keep(request: bytes, fds: list[int]) -> None:
    """`request` is the number of descriptors to hold, and the path of the listening socket."""
    count, address = request.split(b" ", 1)
    link, listener, order, outcome, *rest = fds
    held, stdio = rest[: int(count)], rest[int(count) :]
    os.setsid()
    _prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    leave_keyring()
    deaths, ring = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(ring, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda number, frame: None)
    try:
        os.chmod(address, BEGUN_MODE)
        task = os.fork()
    except OSError as error:
        os.write(outcome, f"CPUSET_ERROR cannot fork: {error.strerror}".encode())
        return
    if task == 0:
        become(order, outcome, stdio)
    for fd in (order, outcome, *stdio):
        os.close(fd)
    _Keeper(task, link, listener, held).serve(deaths, address)


class _Keeper:
    def __init__(self, task: int, link: int, listener: int, held: list[int]) -> None:
        self.task = task
        self.link: _socket.socket | None = _socket.socket(fileno=link)
        self.listener = _socket.socket(fileno=listener)
        self.held = held
        self.exit_status = -1
        self.exited_at = 0.0
        self.empty = False

    def serve(self, deaths: int, address: bytes) -> None:
        self.tell([])
        while True:
            waiting = select.poll()
            for fd in (deaths, self.listener.fileno(), *([self.link.fileno()] if self.link else [])):
                waiting.register(fd, select.POLLIN)
            unwanted = self.empty and not self.link
            ready = dict(waiting.poll(_ABANDONED_CHECK_MILLISECONDS if unwanted else None))
            if unwanted and not os.path.exists(address):
                return
            if deaths in ready:
                os.read(deaths, 4096)
                self.reap()
            if self.link and self.link.fileno() in ready and not self.obey(self.link):
                return
            if self.listener.fileno() in ready:
                self.link = _socket.socket(fileno=self.listener._accept()[0])  # type: ignore[attr-defined]
                self.tell(self.held)

    def obey(self, link: _socket.socket) -> bool:
        command, fds = receive(link)
        self.held += fds
        if not command:
            self.link = None
        return command != b"quit"

    def reap(self) -> None:
        before = self.exit_status, self.empty
        try:
            while (death := os.waitpid(-1, os.WNOHANG))[0]:
                if death[0] == self.task and self.exit_status < 0:
                    code = os.waitstatus_to_exitcode(death[1])
                    self.exit_status = 128 - code if code < 0 else code
                    self.exited_at = time.monotonic()
        except ChildProcessError:
            self.empty = True
        if (self.exit_status, self.empty) != before:
            self.tell([])

    def tell(self, fds: list[int]) -> None:
        used = resource.getrusage(resource.RUSAGE_CHILDREN)
        state = (os.getpid(), self.task, self.exit_status, self.exited_at, int(self.empty))
        usage = (*used[:3], used.ru_majflt, used.ru_inblock, used.ru_oublock)
        if self.link and not send(self.link, " ".join(map(str, state + usage)).encode(), fds):
            self.link = None
