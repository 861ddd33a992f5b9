"""Containment without cgroups: affinity, signals and /proc.

A task's keeper adopts its orphans, so whatever double-forks or calls setsid stays beneath it.
"""

from __future__ import annotations

import errno
import os
import signal
import threading
import time
from contextlib import suppress
from typing import NamedTuple

from .. import procfs
from ..counters.base import Counters
from ..counters.processes import ProcessCounters
from ..syscalls import signal_handle
from .base import NO_AFFINITY, NO_DEVICES, NO_KERNEL_LIMIT, NO_PROCESS_CAP, Driver, Entry, Group

_SHARED_SCAN = 0.02  # seconds for which one look at /proc serves all the jobs that are being sampled


def signal_process(pid: int, started: int, number: int) -> None:
    """Signals the process that began at tick `started`, and never a later one with its pid."""
    try:
        handle = os.open(f"/proc/{pid}", os.O_RDONLY)  # names this process for good
    except OSError:
        return
    try:
        process = procfs.read_process(pid)
        if process and process.started == started:
            _send(handle, pid, number)
    except (ProcessLookupError, PermissionError):
        pass
    finally:
        os.close(handle)


def _send(handle: int, pid: int, number: int) -> None:
    try:
        signal_handle(handle, number)
    except OSError as error:
        if error.errno == errno.ESRCH:
            raise
        os.kill(pid, number)  # before Linux 5.1


def set_affinity(pid: int, cpus: list[int]) -> None:
    with suppress(FileNotFoundError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with suppress(ProcessLookupError, PermissionError):
                os.sched_setaffinity(int(thread), cpus)


class _Seen(NamedTuple):
    inode: int  # of /proc/PID, which changes when the pid is reused
    started: int
    owner: ProcessGroup | None


class Census:
    """Which task each process of the machine belongs to. Only newcomers are read."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._seen: dict[int, _Seen] = {}
        self._scanned = float("-inf")

    def claim(self, pid: int, owner: ProcessGroup) -> int | None:
        """Gives `owner` a process and its descendants. Returns its start tick."""
        process = procfs.read_process(pid)
        if process is None:
            return None
        with self.lock:
            self._forget(pid)
            self._seen[pid] = _Seen(0, process.started, owner)
            # A scan may have met its children before it was claimed, and taken them for strangers.
            for other, seen in list(self._seen.items()):
                if seen.owner is None and seen.started >= process.started:
                    del self._seen[other]
            self._scanned = float("-inf")
        return process.started

    def scan(self, max_age: float = 0.0) -> bool:
        """False if a process came or went during the scan, so that another may have been missed."""
        with self.lock:
            if time.monotonic() - self._scanned < max_age:
                return False
            with os.scandir("/proc") as entries:
                inodes = {int(entry.name): entry.inode() for entry in entries if entry.name.isdigit()}
            seen = self._seen
            changed = [pid for pid, inode in inodes.items() if pid not in seen or seen[pid].inode != inode]
            newcomers = procfs.read_processes(changed)
            settled = len(newcomers) == len(changed)
            for pid, process in list(newcomers.items()):
                if pid in seen and seen[pid].started == process.started:
                    seen[pid] = seen[pid]._replace(inode=inodes[pid])
                    del newcomers[pid]
                else:
                    self._forget(pid)
            for pid in list(newcomers):
                settled &= self._classify(pid, newcomers, inodes)
            for pid in seen.keys() - inodes.keys():
                self._forget(pid)
            self._scanned = time.monotonic()
            return settled

    def _classify(self, pid: int, newcomers: dict[int, procfs.Process], inodes: dict[int, int]) -> bool:
        line = []
        while pid in newcomers:
            line.append(newcomers.pop(pid))
            pid = line[-1].ppid
        if not line:
            return True
        parent = self._seen.get(pid)
        if parent is None and pid:
            again = procfs.read_process(line[-1].pid)
            if again is None or again.ppid != pid or procfs.read_process(pid):
                return False  # otherwise the parent is only hidden from us
        owner = parent.owner if parent else None
        for process in reversed(line):
            self._seen[process.pid] = _Seen(inodes[process.pid], process.started, owner)
            if owner:
                owner.members[process.pid] = process.started
        return True

    def _forget(self, pid: int) -> None:
        seen = self._seen.pop(pid, None)
        if seen and seen.owner:
            seen.owner.members.pop(pid, None)
            seen.owner.keepers.discard(pid)
            seen.owner.admitted.discard(pid)


class ProcessGroup(Group):
    def __init__(self, name: str, parent: ProcessGroup | None, census: Census) -> None:
        super().__init__(name, parent)
        self.members: dict[int, int] = {}  # start ticks by pid, parents first
        self.keepers: set[int] = set()
        self.admitted: set[int] = set()  # members that came from outside, and so have no keeper above them
        self._census = census

    def child(self, name: str) -> Group:
        return self.children.get(name) or ProcessGroup(name, self, self._census)

    def entry(self) -> Entry:
        return Entry([], self.cpus)

    def hold_beneath(self, keeper: int) -> None:
        with self._census.lock:
            if self._census.claim(keeper, self) is not None:
                self.keepers.add(keeper)

    def admit(self, pid: int) -> None:
        with self._census.lock:
            started = self._census.claim(pid, self)
            if started is None:
                raise ProcessLookupError(errno.ESRCH, os.strerror(errno.ESRCH))
            self.members[pid] = started
            self.admitted.add(pid)
        set_affinity(pid, self.cpus)

    def pids(self) -> list[int]:
        self._census.scan(_SHARED_SCAN)
        return list(self._members())

    def counters(self) -> Counters:
        return ProcessCounters(self.pids, lambda: [pid for task in self._groups() for pid in [*task.keepers]])

    def place(self, cpus: list[int], mems: list[int], narrower: dict[str, list[int]]) -> None:
        for group, its_cpus in self._placement(cpus, narrower):
            group.cpus, group.mems = its_cpus, mems
        for _ in range(2):  # the second finds what was forked during the first
            self._census.scan()
            for task in self._groups():
                for pid in list(task.members):
                    set_affinity(pid, task.cpus)

    def is_frozen(self) -> bool:
        self._census.scan()
        return not self._awake()

    def thaw(self) -> None:
        # Children first, so that a shell never sees that its child was stopped.
        self._census.scan()
        for pid, started in reversed(self._members().items()):
            signal_process(pid, started, signal.SIGCONT)

    def signal(self, number: int) -> None:
        self._census.scan()
        for pid, started in self._members().items():
            signal_process(pid, started, number)

    def _begin_freeze(self) -> None:
        self._stop(self._members())

    def _freeze_complete(self) -> bool:
        # What was seen stopped before the scan can have no child that the scan misses.
        stopped = self._members().keys() - self._awake()
        settled = self._census.scan()
        rest = {pid: started for pid, started in self._members().items() if pid not in stopped}
        self._stop(rest)
        return settled and not rest

    def _stop(self, members: dict[int, int]) -> None:
        """A shell that sees its job stop takes the terminal back, so its jobs wait for a later round."""
        table: dict[int, procfs.Process] = {}
        for pid, started in members.items():
            if process := procfs.read_process(pid):
                table[pid], parent = process, table.get(process.ppid)
                in_a_shell = parent and parent.session == process.session and parent.pgid != process.pgid
                if not (parent and in_a_shell and parent.state in "RS"):
                    signal_process(pid, started, signal.SIGSTOP)

    def _kill_pass(self) -> bool:
        """An admitted process is stopped, and dies last: without it, its descendants would pass to init."""
        with self._census.lock:
            admitted = {pid for group in self._groups() for pid in group.admitted}
        known = self._members()
        for pid, started in known.items():
            signal_process(pid, started, signal.SIGSTOP if pid in admitted else signal.SIGKILL)
        settled = self._census.scan()
        members = self._members()
        for pid in members.keys() - known.keys() - admitted:
            signal_process(pid, members[pid], signal.SIGKILL)
        alive = {pid for pid, process in procfs.read_processes(members).items() if not process.dead}
        settled &= members.keys() <= known.keys()  # a newcomer, even dead, may have forked since the scan
        if settled and alive <= admitted:
            for pid in alive:
                signal_process(pid, members[pid], signal.SIGKILL)
        return settled and not alive

    def _awake(self) -> set[int]:
        table = procfs.read_processes(self._members())
        stopped = {pid for pid, process in table.items() if process.state in "TtZX"}
        # A parent in vfork waits uninterruptibly for its child, and stops as soon as it returns.
        in_vfork = {
            process.ppid
            for pid, process in table.items()
            if pid in stopped and process.borrows_memory_of(table.get(process.ppid))
        }
        return {pid for pid in table.keys() - stopped if not (pid in in_vfork and table[pid].state == "D")}

    def _groups(self) -> list[ProcessGroup]:
        return [group for group in self.walk() if isinstance(group, ProcessGroup)]

    def _members(self) -> dict[int, int]:
        with self._census.lock:
            return {pid: started for group in self._groups() for pid, started in group.members.items()}


class ProcessDriver(Driver):
    name = "processes"
    lacks = (NO_AFFINITY, NO_KERNEL_LIMIT, NO_PROCESS_CAP, NO_DEVICES, "NUMA memory placement")

    def __init__(self) -> None:
        self._census = Census()

    def cpus(self) -> set[int]:
        return os.sched_getaffinity(0)

    def job(self, job: str, uid: int) -> Group:
        return ProcessGroup(f"job_{job}", None, self._census)
