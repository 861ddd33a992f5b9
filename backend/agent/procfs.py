"""Processes, as /proc shows them. A process may vanish at any moment, so readers return None."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import ClassVar, NamedTuple

PAGE = os.sysconf("SC_PAGE_SIZE")
TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC
_CHUNK = 8192
_CPU_CLOCK = 2  # CPUCLOCK_SCHED, as clock_getcpuclockid(3) joins it to a pid


class Process(NamedTuple):
    """/proc/PID/stat. Times are clock ticks and sizes are bytes; `child_*` sum the children it has reaped."""

    pid: int
    name: str
    state: str
    ppid: int
    pgid: int
    session: int
    flags: int
    minor_faults: int
    major_faults: int
    child_major_faults: int
    user: int
    system: int
    child_user: int
    child_system: int
    threads: int
    started: int  # since boot, so no step of the clock changes it
    vsize: int
    rss: int
    stack: int  # where it starts, which a fork keeps and an exec draws anew; 0 if hidden from us

    @property
    def identity(self) -> tuple[int, int]:
        """Differs from that of any later process with the same pid."""
        return self.pid, self.started

    @property
    def dead(self) -> bool:
        """A process whose first thread has exited shows as a zombie while its other threads run."""
        return self.state in "ZX" and self.threads <= 1

    @property
    def is_fork(self) -> bool:
        """It has executed no program of its own."""
        return bool(self.flags & _FORKED_WITHOUT_EXEC)

    def borrows_memory_of(self, parent: Process | None) -> bool:
        """Between vfork and exec a child shows its parent's memory as its own."""
        return parent is not None and self.is_fork and (self.vsize, self.rss) == (parent.vsize, parent.rss)


class Resident(NamedTuple):
    """A process's pages in bytes, whoever else maps them."""

    memory: int  # anonymous and shared memory
    files: int
    swap: int


def read_file(path: str) -> bytes | None:
    """The whole of a file of /proc or of a cgroup, or None if it is gone or closed to us."""
    try:
        fd = os.open(path, os.O_RDONLY)
    except OSError:
        return None
    try:
        return b"".join(iter(lambda: os.read(fd, _CHUNK), b""))
    except OSError:
        return None
    finally:
        os.close(fd)


class KeptFile:
    """A file of counters that is read again and again. It closes when its last user lets go of it."""

    _SURELY_WHOLE = 3072  # one read of a table gives only the lines that fit in a page
    _kept: ClassVar[set[int]] = set()

    def __init__(self, path: str) -> None:
        self._path = path
        self._long = False
        self._fd = -1
        if len(self._kept) < os.sysconf("SC_OPEN_MAX") // 2:  # further files are opened at each read
            with suppress(OSError):
                self._fd = os.open(path, os.O_RDONLY)
                self._kept.add(self._fd)

    def read(self) -> bytes | None:
        if self._fd >= 0 and not self._long:
            try:
                text = os.pread(self._fd, 4096, 0)
            except OSError:
                return None
            if len(text) < self._SURELY_WHOLE:
                return text
            self._long = True
        return read_file(self._path)

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if self._fd >= 0:
            self._kept.discard(self._fd)
            close(self._fd)


def number_after(text: bytes, key: bytes) -> int | None:
    at = text.find(key)
    if at < 0:
        return None
    at += len(key)
    return int(text[at : at + 48].split(None, 1)[0])


def read_meminfo(key: bytes) -> int:
    """One of the machine's figures, in bytes."""
    return (number_after(read_file("/proc/meminfo") or b"", key) or 0) * 1024


def parse_stat(line: bytes) -> Process:
    # The name may hold spaces, parentheses and newlines; nothing after it can.
    head, _, tail = line.rpartition(b") ")
    pid, _, name = head.partition(b" (")
    field = tail.split(None, 26)
    return Process(
        int(pid),
        name.decode(errors="replace"),
        field[0].decode(),
        int(field[1]),
        int(field[2]),
        int(field[3]),
        int(field[6]),
        int(field[7]),
        int(field[9]),
        int(field[10]),
        int(field[11]),
        int(field[12]),
        int(field[13]),
        int(field[14]),
        int(field[17]),
        int(field[19]),
        int(field[20]),
        int(field[21]) * PAGE,
        int(field[25]),
    )


def read_process(pid: int) -> Process | None:
    try:
        fd = os.open(f"/proc/{pid}/stat", os.O_RDONLY)
    except OSError:
        return None
    try:
        process = parse_stat(os.read(fd, 2048))
    except (OSError, ValueError, IndexError):
        return None
    finally:
        os.close(fd)
    if process.state == "Z" and not process.dead:
        line = _read_of_live_thread(process, "stat")
        if line:
            thread = parse_stat(line)
            return process._replace(vsize=thread.vsize, rss=thread.rss, stack=thread.stack)
    return process


def is_running(pid: int) -> bool:
    process = read_process(pid)
    return process is not None and not process.dead


def read_processes(pids: Iterable[int] | None = None) -> dict[int, Process]:
    """Those of `pids` that exist; by default, every process of the machine."""
    found = map(read_process, all_pids() if pids is None else pids)
    return {process.pid: process for process in found if process}


def cpu_times(pids: Iterable[int]) -> dict[int, int]:
    """The nanoseconds that each has run, for a fraction of what its stat file costs.

    While that stands still, a sleeper changes in nothing but its parent and its resident size.
    """
    times = {}
    for pid in pids:
        try:
            times[pid] = time.clock_gettime_ns(~pid << 3 | _CPU_CLOCK)
        except OSError:
            continue
    return times


def all_pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def descendants(roots: Iterable[int], table: dict[int, Process]) -> list[int]:
    """Everything beneath `roots`, parents first, without the roots."""
    children: dict[int, list[int]] = {}
    for process in table.values():
        children.setdefault(process.ppid, []).append(process.pid)
    found = [child for root in roots for child in children.pop(root, ())]
    for pid in found:
        found += children.pop(pid, ())
    return found


def read_resident(process: Process) -> Resident | None:
    status = _read_of_live_thread(process, "status")
    if status is None:
        return None
    anonymous, shared, files, swap = (
        (number_after(status, key) or 0) * 1024
        for key in (b"\nRssAnon:", b"\nRssShmem:", b"\nRssFile:", b"\nVmSwap:")
    )
    return Resident(anonymous + shared, files, swap)


def read_share(process: Process, resident: Resident) -> int | None:
    """Its anonymous and shared memory, each page divided among those that map it.

    Slow: the kernel walks the page tables, and waits for the process's memory lock.
    """
    rollup = _read_of_live_thread(process, "smaps_rollup")
    if not rollup:
        return None
    anonymous = number_after(rollup, b"\nPss_Anon:")
    if anonymous is None:  # before Linux 5.3
        return max(0, (number_after(rollup, b"\nPss:") or 0) * 1024 - resident.files)
    return (anonymous + (number_after(rollup, b"\nPss_Shmem:") or 0)) * 1024


def read_io(pid: int) -> tuple[int, int] | None:
    """Bytes read from and written to storage, by it and the children it has reaped."""
    text = read_file(f"/proc/{pid}/io")
    if not text:
        return None
    return number_after(text, b"\nread_bytes:") or 0, number_after(text, b"\nwrite_bytes:") or 0


def read_mapped_io(pid: int) -> int:
    """What it and the children it has reaped moved to or from storage other than by reading and writing."""
    text = read_file(f"/proc/{pid}/io") or b""
    pairs = ((b"\nread_bytes:", b"rchar:"), (b"\nwrite_bytes:", b"\nwchar:"))
    return sum(
        max(0, (number_after(text, all) or 0) - (number_after(text, calls) or 0)) for all, calls in pairs
    )


def _read_of_live_thread(process: Process, name: str) -> bytes | None:
    folder = f"/proc/{process.pid}"
    if process.state == "Z" and not process.dead:
        try:
            folder += "/task/" + os.listdir(folder + "/task")[-1]
        except (OSError, IndexError):
            return None
    return read_file(f"{folder}/{name}")
