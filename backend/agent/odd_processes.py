"""Processes that are stuck in the kernel, and users' processes outside any job."""

from __future__ import annotations

import os
import pwd
import re
import time
from collections.abc import Iterable

from .procfs import Process, number_after, read_file, read_process

FIRST_USER = 1000
MOST_NAMED = 10
_SERVICE_UIDS = range(61184, 65536)  # systemd's dynamic users, and nobody
_KERNEL_THREAD = 0x200000  # PF_KTHREAD


class StuckWatch:
    def __init__(self) -> None:
        self._since: dict[tuple[int, int, int | None], float] = {}

    def stuck(self, table: dict[int, Process], seconds: float) -> list[str]:
        """In state D at every look for that long, without having run. Busy disks wake theirs up."""
        now = time.monotonic()
        sleeping = {
            (*process.identity, number_after(_status(process), b"\nvoluntary_ctxt_switches:")): process
            for process in table.values()
            if process.state == "D" and not process.flags & _KERNEL_THREAD and not _frozen(process)
        }
        self._since = {key: self._since.get(key, now) for key in sleeping}
        stuck = [sleeping[key] for key, since in self._since.items() if now > since + seconds]
        return _few(f"{process.name} (pid {process.pid})" for process in stuck)


def stray_processes(table: dict[int, Process], in_jobs: set[int], ignore_users: list[str]) -> list[str]:
    users: dict[int, str] = {}
    strays = []
    for pid, process in table.items():
        if pid in in_jobs or process.dead or process.flags & _KERNEL_THREAD:
            continue
        uid = number_after(_status(process), b"\nUid:") or 0
        if uid < FIRST_USER or uid in _SERVICE_UIDS or uid == os.getuid():
            continue
        if uid not in users:
            users[uid] = _user_name(uid)
        # A job's process that ended since the table was read is in no job any more.
        again = read_process(pid)
        if users[uid] not in ignore_users and again and again.identity == process.identity and not again.dead:
            strays.append(f"{process.name} (pid {pid}, {users[uid]})")
    return _few(strays)


def _status(process: Process) -> bytes:
    return read_file(f"/proc/{process.pid}/status") or b""


def _user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def _frozen(process: Process) -> bool:
    """Under cgroup v1 a suspended job's processes show as D."""
    line = re.search(rb"[:,]freezer[^:\n]*:(.*)", read_file(f"/proc/{process.pid}/cgroup") or b"")
    state = line and read_file(f"/sys/fs/cgroup/freezer{os.fsdecode(line[1])}/freezer.state")
    return state == b"FROZEN\n"


def _few(names: Iterable[str]) -> list[str]:
    found = list(names)
    more = len(found) - MOST_NAMED
    return [*found[:MOST_NAMED], f"{more} more"] if more > 0 else found
