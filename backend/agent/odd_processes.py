"""Processes that are stuck in the kernel, and users' processes outside any job."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import islice

from .accounts import name_of
from .procfs import Process, all_pids, cpu_times, number_after, read_file, read_process, read_processes

FIRST_USER = 1000
MOST_NAMED = 10
_SERVICE_UIDS = range(61184, 65536)  # systemd's dynamic users, and nobody
_KERNEL_THREAD = 0x200000  # PF_KTHREAD


class StuckWatch:
    def __init__(self) -> None:
        self._since: dict[tuple[int, int, int | None], float] = {}
        self._walked = float("-inf")
        self._asleep: dict[int, int] = {}  # CPU time by pid

    def stuck(self, seconds: float) -> list[str]:
        """In state D at every look for that long, without having run. Busy disks wake theirs up.

        Reading every process is dear, so new suspects are sought only once in that time.
        """
        now = time.monotonic()
        if now - self._walked >= seconds:
            self._walked, table = now, self._read_all_but_sleepers()
        else:
            table = read_processes(pid for pid, _, _ in self._since)
        sleeping = {
            (*process.identity, number_after(_status(process), b"\nvoluntary_ctxt_switches:")): process
            for process in table.values()
            if process.state == "D" and not process.flags & _KERNEL_THREAD and not _frozen(process)
        }
        self._since = {key: self._since.get(key, now) for key in sleeping}
        stuck = [sleeping[key] for key, since in self._since.items() if now > since + seconds]
        return _few([f"{process.name} (pid {process.pid})" for process in stuck], len(stuck))

    def _read_all_but_sleepers(self) -> dict[int, Process]:
        """A sleeper must run before it can get into state D."""
        times = cpu_times(all_pids())
        asleep = {pid: ran for pid, ran in times.items() if self._asleep.get(pid) == ran}
        table = read_processes(pid for pid in times if pid not in asleep)
        self._asleep = asleep | {pid: times[pid] for pid, process in table.items() if process.state in "SI"}
        return table


class StrayWatch:
    def __init__(self, in_jobs: Callable[[], set[int]]) -> None:
        self._in_jobs = in_jobs
        self._named: list[tuple[int, int]] = []  # the identities of those in `_found`
        self._found: list[str] = []
        self._ignored: list[str] = []
        self._searched = float("-inf")

    def strays(self, max_age: float, ignore_users: list[str]) -> list[str]:
        """An answer serves for `max_age` seconds, as long as each process that it names is still stray."""
        now = time.monotonic()
        if now - self._searched >= max_age or ignore_users != self._ignored or not self._still_stray():
            self._search(ignore_users)
            self._searched, self._ignored = now, ignore_users
        return self._found

    def _still_stray(self) -> bool:
        table = read_processes(pid for pid, _ in self._named)
        if [process.identity for process in table.values() if not process.dead] != self._named:
            return False
        return not table or self._in_jobs().isdisjoint(table)

    def _search(self, ignore_users: list[str]) -> None:
        owners = {}
        for pid in set(all_pids()) - self._in_jobs():
            with suppress(OSError):
                owners[pid] = os.stat(f"/proc/{pid}").st_uid
        uids = {uid for uid in owners.values() if uid >= FIRST_USER and uid not in _SERVICE_UIDS}
        users = {uid: name for uid in uids - {os.getuid()} if (name := name_of(uid)) not in ignore_users}
        candidates = iter(sorted(pid for pid, uid in owners.items() if uid in users))
        named = list(islice((p for p in map(read_process, candidates) if p and not p.dead), MOST_NAMED))
        self._named = [process.identity for process in named]
        names = [f"{p.name} (pid {p.pid}, {users[owners[p.pid]]})" for p in named]
        self._found = _few(names, len(names) + len(list(candidates)))  # the rest are only counted


def _status(process: Process) -> bytes:
    return read_file(f"/proc/{process.pid}/status") or b""


def _frozen(process: Process) -> bool:
    """Under cgroup v1 a suspended job's processes show as D."""
    line = re.search(rb"[:,]freezer[^:\n]*:(.*)", read_file(f"/proc/{process.pid}/cgroup") or b"")
    state = line and read_file(f"/sys/fs/cgroup/freezer{os.fsdecode(line[1])}/freezer.state")
    return state == b"FROZEN\n"


def _few(names: list[str], total: int) -> list[str]:
    return [*names[:MOST_NAMED], f"{total - MOST_NAMED} more"] if total > MOST_NAMED else names
