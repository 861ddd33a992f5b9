"""Containment on cgroup v1: the same tree in each controller's hierarchy."""

from __future__ import annotations

import errno
import os
import select
import signal
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress

from .. import procfs
from ..cgroupfs import pids_beneath, pids_in, read, read_keys, subtree, write
from ..counters.base import Counters
from ..counters.cgroup1 import Cgroup1Counters
from ..syscalls import eventfd
from .base import NO_AFFINITY, NO_DEVICES, NO_KERNEL_LIMIT, NO_PROCESS_CAP, DeviceNumber, MemoryAlarm
from .cgroups import Cgroup, CgroupDriver, signal_each

CONTROLLERS = ("freezer", "cpuset", "memory", "cpuacct", "pids", "devices")
ALWAYS_FROZEN = "empty"
_WITHOUT = {"cpuset": NO_AFFINITY, "memory": NO_KERNEL_LIMIT, "pids": NO_PROCESS_CAP, "devices": NO_DEVICES}
_LEAST_HEADROOM = 16 << 20
_LARGEST_CALL = (2 << 30) + (256 << 20)  # the most that one `read` moves, and what a job adds between polls
_FIRST_WARNING = 2 << 20  # thresholds lie at a pausing limit, this far above, and at each doubling


def pause_headroom(limit: int, folder: str) -> int:
    """The kernel holds a task that faults at its limit, but fails a system call that allocates there.

    So its limit lies this far above the job's, and the job is normally frozen on the way. A system call
    is not frozen before it returns, so there is room for the largest, up to half of what the node has left.
    """
    node = procfs.read_meminfo(b"MemTotal:")
    above = read_keys(f"{os.path.dirname(folder)}/memory.stat").get("hierarchical_memory_limit", node)
    return max(_LEAST_HEADROOM, min(max(_LARGEST_CALL, limit // 16), (min(node, above) - limit) // 2))


class Cgroup1(Cgroup):
    _ENTRY_FILE = "tasks"  # moving only the calling thread spares the kernel a global lock

    def restrict(self, max_processes: int, denied: Sequence[DeviceNumber]) -> None:
        if "pids" in self.paths:
            self._set(f"{self.paths['pids']}/pids.max", max_processes)
        if "devices" in self.paths:
            for device in denied:
                write(f"{self.paths['devices']}/devices.deny", "{} {}:{} rwm".format(*device))

    def counters(self) -> Counters:
        return Cgroup1Counters(self.paths)

    def limit_memory(self, limit: int | None, pause: bool) -> None:
        if "memory" not in self.paths:
            return
        folder = self.paths["memory"]
        files = [f"{folder}/memory.limit_in_bytes", f"{folder}/memory.memsw.limit_in_bytes"]
        if limit and pause:
            stat = read_keys(f"{folder}/memory.stat")
            cache = stat.get("total_cache", 0) - stat.get("total_shmem", 0)
            if int(read(f"{folder}/memory.usage_in_bytes") or 0) - cache > limit:  # memory.stat may lag
                raise OSError(errno.EBUSY, os.strerror(errno.EBUSY))
            limit += pause_headroom(limit, folder)
        before = int(read(files[0]) or 0)
        if not os.path.exists(files[1]):
            del files[1]
            write(f"{folder}/memory.swappiness", 0)
        elif limit is None or limit > before:
            files.reverse()  # memory and swap together may never be less than memory
        write(f"{folder}/memory.oom_control", int(pause))
        self._set(files[0], limit or -1)
        try:
            self._set(files[-1], limit or -1)
        except OSError:
            self._set(files[0], before)
            raise

    def memory_alarm(self, limit: int, pause: bool) -> MemoryAlarm | None:
        if "memory" not in self.paths:
            return None
        return _Holding(self.paths["memory"], limit) if pause else _Killing(self.paths["memory"], limit)

    def is_frozen(self) -> bool:
        state = read(f"{self.members}/freezer.state")
        if state == "FREEZING" and "memory" in self.paths and _under_oom(self.paths["memory"]):
            # Tasks held at the memory limit freeze only once it is raised, and run nothing until then.
            return all(process.state != "R" for process in procfs.read_processes(self.pids()).values())
        return state == "FROZEN"

    def thaw(self) -> None:
        write(f"{self.members}/freezer.state", "THAWED")

    def remove_unmetered(self) -> None:
        needed = [self.paths.get(controller) for controller in ("freezer", "memory", "cpuacct")]
        with suppress(OSError):  # `remove` deals with it
            self._remove_from([folder for folder in self.folders if folder not in needed])

    def remove(self) -> None:
        try:
            super().remove()
        except OSError:
            # What was moved out of the freezer's hierarchy alone is still the job's.
            signal_each({pid for folder in self.folders for pid in pids_beneath(folder)}, signal.SIGKILL)
            raise

    def _begin_freeze(self) -> None:
        write(f"{self.members}/freezer.state", "FROZEN")

    def _freeze_complete(self) -> bool:
        if self.is_frozen():
            return True
        # The kernel asks each task once, and misses a parent that is just beginning to wait in vfork.
        self._begin_freeze()
        return False

    def _kill_pass(self) -> bool:
        cgroups = subtree(self.members)[::-1]  # the next pass finds one that is made meanwhile
        if not any(pids_in([folder]) for folder in cgroups):
            return True
        # While frozen nothing forks and no pid is reused; but a frozen task dies only once thawed.
        with suppress(OSError):  # another thread may be removing it
            self._begin_freeze()
            signal_each(pids_in(cgroups), signal.SIGKILL)
        for folder in cgroups:
            with suppress(OSError):
                write(f"{folder}/freezer.state", "THAWED")
        return False

    def _let_pages_follow(self) -> None:
        if "cpuset" in self.paths:
            write(f"{self.paths['cpuset']}/cpuset.memory_migrate", 1)


class _Bell:
    """An eventfd that the kernel rings for a memory cgroup."""

    def __init__(self) -> None:
        self.fd = eventfd()
        self.rings = 0

    def ring_for(self, folder: str, file: str, argument: object = "") -> None:
        subject = os.open(f"{folder}/{file}", os.O_RDONLY)
        try:
            write(f"{folder}/cgroup.event_control", f"{self.fd} {subject} {argument}")
        finally:
            os.close(subject)

    def count(self) -> int:
        with suppress(BlockingIOError):
            self.rings += int.from_bytes(os.read(self.fd, 8), sys.byteorder)
        return self.rings


class _Killing(MemoryAlarm):
    def __init__(self, folder: str, limit: int) -> None:
        self._lock = threading.Lock()
        self._parents, self._own = _Bell(), _Bell()
        self._parents.ring_for(os.path.dirname(folder), "memory.oom_control")
        self._own.ring_for(folder, "memory.oom_control")
        self.sources = [(self._own.fd, select.POLLIN)]
        self._killed_earlier = int(read(f"{folder}/memory.max_usage_in_bytes") or 0) >= limit * 0.99 and any(
            read_keys(f"{leaf}/memory.oom_control").get("oom_kill") for leaf in subtree(folder)
        )

    def acknowledge(self) -> None:
        with self._lock:
            self._own.count()

    def reached(self) -> bool:
        # When an ancestor runs out of memory, the kernel rings for each cgroup beneath it, from the top.
        with self._lock:
            return self._killed_earlier or self._own.count() > self._parents.count()

    def close(self) -> None:
        os.close(self._own.fd)
        os.close(self._parents.fd)


class _Holding(MemoryAlarm):
    def __init__(self, folder: str, limit: int) -> None:
        self._folder, self._limit = folder, limit
        self._bell = _Bell()
        self._bell.ring_for(folder, "memory.oom_control")
        excess, headroom = 0, pause_headroom(limit, folder)
        while excess < headroom:
            self._bell.ring_for(folder, "memory.usage_in_bytes", limit + excess)
            excess = 2 * excess or _FIRST_WARNING
        self.sources = [(self._bell.fd, select.POLLIN)]

    def acknowledge(self) -> None:
        self._bell.count()

    def reached(self) -> bool:
        folder = self._folder
        if not _under_oom(folder) or _under_oom(os.path.dirname(folder)):
            return False
        # After a limit is raised, the kernel's mark stays until the task that it held gets a CPU.
        used = read(f"{folder}/memory.memsw.usage_in_bytes") or read(f"{folder}/memory.usage_in_bytes")
        return int(used or 0) >= self._limit

    def close(self) -> None:
        os.close(self._bell.fd)


def _under_oom(folder: str) -> bool:
    return bool(read_keys(f"{folder}/memory.oom_control").get("under_oom"))


class Cgroup1Driver(CgroupDriver):
    name = "cgroup1"
    EFFECTIVE_CPUS = "cpuset.effective_cpus"
    EFFECTIVE_MEMS = "cpuset.effective_mems"
    _GROUP = Cgroup1

    def __init__(self, roots: dict[str, str]) -> None:
        super().__init__(roots)
        self.lacks = [words for controller, words in _WITHOUT.items() if controller not in roots]
        self._always_frozen = f"{roots['freezer']}/{ALWAYS_FROZEN}"
        for root in self._folders:
            with suppress(FileExistsError):
                os.mkdir(root)
        if "cpuset" in roots:
            root = roots["cpuset"]
            for name in ("cpus", "mems"):
                if not read(f"{root}/cpuset.{name}") or not self.existing():
                    write(f"{root}/cpuset.{name}", read(f"{os.path.dirname(root)}/cpuset.effective_{name}"))
            write(f"{root}/cgroup.clone_children", 1)  # a new cpuset is otherwise empty
        if "memory" in roots and read(f"{roots['memory']}/memory.use_hierarchy") == "0":
            write(f"{roots['memory']}/memory.use_hierarchy", 1)
        # Linux rewrites its own code, and interrupts every CPU, whenever the first cgroup is frozen or the
        # last one thawed. An empty one that stays frozen spares each suspension and kill that.
        with suppress(OSError):
            os.makedirs(self._always_frozen, exist_ok=True)
            write(f"{self._always_frozen}/freezer.state", "FROZEN")

    def close(self) -> None:
        with suppress(OSError):
            os.rmdir(self._always_frozen)
        super().close()
