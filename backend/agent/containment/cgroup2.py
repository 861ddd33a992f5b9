"""Containment on cgroup v2."""

from __future__ import annotations

import errno
import os
import select
import signal
from collections.abc import Sequence
from contextlib import suppress

from .. import procfs
from ..cgroupfs import read, read_keys, write
from ..counters.base import Counters
from ..counters.cgroup2 import Cgroup2Counters
from .base import NO_AFFINITY, NO_DEVICES, NO_KERNEL_LIMIT, NO_PROCESS_CAP, DeviceNumber, MemoryAlarm
from .cgroups import Cgroup, CgroupDriver
from .device_filter import deny_devices

CONTROLLERS = ("cpuset", "memory", "pids", "io")
_WITHOUT = {"cpuset": NO_AFFINITY, "memory": NO_KERNEL_LIMIT, "pids": NO_PROCESS_CAP}


class Cgroup2(Cgroup):
    _ENTRY_FILE = "cgroup.procs"

    def restrict(self, max_processes: int, denied: Sequence[DeviceNumber]) -> None:
        if "pids" in self.paths:
            self._set(f"{self.members}/pids.max", max_processes)
        if denied and NO_DEVICES not in self.driver.lacks:
            deny_devices(self.members, denied)

    def counters(self) -> Counters:
        return Cgroup2Counters(self.members)

    def limit_memory(self, limit: int | None, pause: bool) -> None:
        if "memory" not in self.paths:
            return
        high, swap = f"{self.members}/memory.high", f"{self.members}/memory.swap.max"
        if os.path.exists(swap):
            self._set(swap, 0 if limit else "max")
        # Writing memory.max below the use would kill. memory.high only reclaims, and shows whether it fits.
        before = read(high)
        write(high, limit or "max")
        if limit and int(read(f"{self.members}/memory.current") or 0) > limit:
            write(high, before)
            raise OSError(errno.EBUSY, os.strerror(errno.EBUSY))
        if not pause:
            self._set(f"{self.members}/memory.max", limit or "max")
            write(f"{self.members}/memory.oom.group", 1)
        self._set(high, limit if limit and pause else "max")

    def memory_alarm(self, limit: int, pause: bool) -> MemoryAlarm | None:
        return _Events(self.members, limit, pause) if "memory" in self.paths else None

    def is_frozen(self) -> bool:
        return bool(read_keys(f"{self.members}/cgroup.events").get("frozen")) or self._is_held_at_limit()

    def _is_held_at_limit(self) -> bool:
        """A task that is throttled inside a system call freezes only once the limit is raised."""
        high = read(f"{self.members}/memory.high")
        return (
            high.isdigit()
            and read(f"{self.members}/cgroup.freeze") == "1"
            and int(read(f"{self.members}/memory.current") or 0) > int(high)
            and all(process.state != "R" for process in procfs.read_processes(self.pids()).values())
        )

    def thaw(self) -> None:
        write(f"{self.members}/cgroup.freeze", 0)

    def _begin_freeze(self) -> None:
        write(f"{self.members}/cgroup.freeze", 1)

    def _kill_pass(self) -> bool:
        if not read_keys(f"{self.members}/cgroup.events").get("populated"):
            return True
        try:
            write(f"{self.members}/cgroup.kill", 1)
        except OSError:  # before Linux 5.14, or another thread is removing it
            with suppress(OSError):
                self._begin_freeze()
                self.signal(signal.SIGKILL)
        return False


class _Events(MemoryAlarm):
    """Rings for page cache that meets the limit too, so the counters decide."""

    def __init__(self, folder: str, limit: int, pause: bool) -> None:
        self._folder, self._limit, self._pause = folder, limit, pause
        self._fd = os.open(f"{folder}/memory.events.local", os.O_RDONLY)
        self.sources = [(self._fd, select.POLLPRI)]
        self.acknowledge()

    def acknowledge(self) -> None:
        with suppress(OSError):
            os.pread(self._fd, 512, 0)

    def reached(self) -> bool:
        if self._pause:  # so far above memory.high, the kernel has failed to reclaim and is throttling
            return int(read(f"{self._folder}/memory.current") or 0) > self._limit * 1.05 + (4 << 20)
        return bool(read_keys(f"{self._folder}/memory.events.local").get("oom"))

    def close(self) -> None:
        os.close(self._fd)


class Cgroup2Driver(CgroupDriver):
    name = "cgroup2"
    EFFECTIVE_CPUS = "cpuset.cpus.effective"
    EFFECTIVE_MEMS = "cpuset.mems.effective"
    _GROUP = Cgroup2

    def __init__(self, root: str) -> None:
        with suppress(FileExistsError):
            os.mkdir(root)
        if read(f"{root}/cgroup.type") != "domain":  # its parent has both processes and controllers
            os.rmdir(root)
            raise OSError(f"a cgroup made in {os.path.dirname(root)} cannot hold processes")
        offered = read(f"{root}/cgroup.controllers").split()
        self._controllers = [controller for controller in CONTROLLERS if controller in offered]
        super().__init__(dict.fromkeys(["freezer", *self._controllers], root))
        self.lacks = [words for controller, words in _WITHOUT.items() if controller not in offered]
        if os.geteuid() != 0:
            self.lacks.append(NO_DEVICES)
        self.open_to_children("")

    def open_to_children(self, path: str) -> None:
        enable(f"{self.roots['freezer']}/{path}", self._controllers)


def enable(cgroup: str, controllers: Sequence[str]) -> None:
    if controllers:
        write(f"{cgroup}/cgroup.subtree_control", " ".join(f"+{name}" for name in controllers))
