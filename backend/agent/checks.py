"""Looks at the node for the server, which judges what is seen."""

from __future__ import annotations

import os
import re
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from .bootstrap import boot_id
from .commands import run_command
from .odd_processes import StrayWatch, StuckWatch
from .procfs import read_file, read_meminfo
from .runtime import Agent, Call
from .topology import online_cpus

KEPT_OUTPUT = 2000
_NETWORK = {"nfs", "nfs4", "cifs", "smb3", "lustre", "gpfs", "beegfs", "ceph", "wekafs", "fuse.glusterfs"}
_MOST_NETWORK_MOUNTS = 32  # automounted homes may be thousands
# A process, because a thread stuck on a mount could be neither killed nor left behind by the agent.
_PROBE = 'stat -L -- "$1" >/dev/null && exec stat -f -c "%S %b %a %c %d" -- "$1"'
# Left to itself, LBNL NHC drains and resumes nodes in the scheduler.
_CHECK_ENVIRONMENT = {"MARK_OFFLINE": "0"}

Seen = dict[str, Any]


class Checks:
    def __init__(
        self, agent: Agent, job_pids: Sequence[Callable[[], set[int]]], leftovers: Callable[[], list[str]]
    ) -> None:
        self._node = agent.node
        self._leftovers = leftovers
        self._stuck = StuckWatch()
        self._stray = StrayWatch(lambda: set().union(*(pids() for pids in job_pids)))
        self._found_no_leftovers = float("-inf")
        self._round = threading.Lock()
        self._threads: dict[str, threading.Thread] = {}
        self._survivors: dict[str, subprocess.Popen[bytes]] = {}
        agent.handle("check", self._check)
        agent.handle("boot_id", lambda call: boot_id())

    def _check(
        self,
        call: Call,
        commands: list[dict[str, Any]],
        mounts: list[str],
        disks: list[str],
        network_mounts: bool,
        probe_timeout: float,
        stuck_after: float,
        ignore_users: list[str],
        routine: bool = False,
    ) -> Seen:
        with self._round:
            if call.cancelled:
                return {}
            if network_mounts:
                shared = [path for path, (kind, _) in _mount_table().items() if kind in _NETWORK]
                mounts = [*mounts, *shared[:_MOST_NETWORK_MOUNTS]]
            paths = list(dict.fromkeys([*mounts, *disks]))
            looks: dict[str, Callable[[], Seen]] = {
                "processes": partial(self._processes, stuck_after, ignore_users, routine),
                **{f"path {path}": partial(self._probe, path, probe_timeout) for path in paths},
                **{
                    f"command {command['name']}": partial(self._site_check, **command) for command in commands
                },
            }
            seen = self._look_at_once(looks, max([probe_timeout, *(c["timeout"] for c in commands)]) + 10)
        table = _mount_table()  # read again: a probe may have woken the automounter
        return {
            "boot_id": boot_id(),
            "cpus": len(online_cpus()) or os.cpu_count(),
            "memory": read_meminfo(b"MemTotal:"),
            "free_memory": read_meminfo(b"MemAvailable:"),
            "processes": seen["processes"],
            "mounts": {path: table.get(path, ("autofs",))[0] != "autofs" for path in mounts},
            "paths": {path: {**seen[f"path {path}"], "read_only": _read_only(path, table)} for path in paths},
            "commands": {command["name"]: seen[f"command {command['name']}"] for command in commands},
        }

    def _look_at_once(self, looks: dict[str, Callable[[], Seen]], patience: float) -> dict[str, Seen]:
        """A look that hangs is not started again until it has ended."""
        seen: dict[str, Seen] = {name: {"problem": "hung, and cannot be killed"} for name in looks}

        def look(name: str) -> None:
            try:
                seen[name] = looks[name]()
            except Exception as error:
                seen[name] = {"problem": f"could not be checked: {error}"}

        self._threads = {name: thread for name, thread in self._threads.items() if thread.is_alive()}
        self._survivors = {name: left for name, left in self._survivors.items() if left.poll() is None}
        free = [name for name in looks if name not in self._threads and name not in self._survivors]
        for name in free:
            self._threads[name] = threading.Thread(target=look, args=(name,), daemon=True)
            self._threads[name].start()
        deadline = time.monotonic() + patience
        for name in free:
            self._threads[name].join(max(0, deadline - time.monotonic()))
        return dict(seen)

    def _run(
        self, look: str, command: str | list[str], timeout: float, **environment: str
    ) -> tuple[str, str]:
        """What went wrong, if anything, and the output."""
        finished = run_command(command, timeout, environment=environment, cwd="/")
        if finished.survivor:
            self._survivors[look] = finished.survivor
        if finished.exit_status is None:
            return f"no answer in {timeout:g} s", finished.text
        return f"exit status {finished.exit_status}" if finished.exit_status else "", finished.text

    def _site_check(self, name: str, command: str, timeout: float) -> Seen:
        environment = {**_CHECK_ENVIRONMENT, "CORRAL_NODE": self._node}
        problem, output = self._run(f"command {name}", command, timeout, **environment)
        return {"problem": problem, "output": output[-KEPT_OUTPUT:]}

    def _probe(self, path: str, timeout: float) -> Seen:
        problem, output = self._run(f"path {path}", ["/bin/sh", "-c", _PROBE, "-", path], timeout, LC_ALL="C")
        if problem:
            return {"problem": output.rpartition(": ")[2] or problem}
        block, blocks, free, inodes, free_inodes = map(int, output.split())
        return {"size": block * blocks, "free": block * free, "out_of_inodes": inodes > 0 and not free_inodes}

    def _processes(self, stuck_after: float, ignore_users: list[str], routine: bool) -> Seen:
        """Going through every process costs more than a minute of sampling: routine rounds do it seldom."""
        now, max_age = time.monotonic(), stuck_after if routine else 0.0
        leftovers = []
        if now - self._found_no_leftovers >= max_age:
            leftovers = self._leftovers()[:20]
            self._found_no_leftovers = float("-inf") if leftovers else now
        stray = self._stray.strays(max_age, ignore_users)
        return {"stuck": self._stuck.stuck(stuck_after), "stray": stray, "leftovers": leftovers}


def _mount_table() -> dict[str, tuple[str, bool]]:
    """The type of the topmost mount at each path, and whether it is read-only."""
    table = {}
    for line in (read_file("/proc/self/mounts") or b"").splitlines():
        _, path, kind, options, *_ = line.split(b" ")
        path = re.sub(rb"\\([0-7]{3})", lambda escape: bytes([int(escape[1], 8)]), path)
        table[path.decode(errors="replace")] = kind.decode(errors="replace"), b"ro" in options.split(b",")
    return table


def _read_only(path: str, table: dict[str, tuple[str, bool]]) -> bool:
    while path not in table and path != os.path.dirname(path):
        path = os.path.dirname(path)
    return path in table and table[path][1]
