"""The interface of counters, which counts from /proc whatever a subclass has no better source for.

Every method may be called from any thread. A value that cannot be read is None. `read` and `details` of
cgroups never wait for a process; whatever walks /proc may, and belongs in a worker thread.
"""

from __future__ import annotations

import threading
from collections.abc import Iterable
from typing import NamedTuple

from .. import procfs
from ..procfs import TICKS_PER_SECOND
from .tallies import DiskTally, MemoryTally, Table, WorkTally, virtual_size

Usage = dict[str, "float | None"]  # the fields of the model's Usage


class Reading(NamedTuple):
    cpu_seconds: float | None
    mem: int | None  # anonymous and shared
    cache: int | None
    swap: int | None
    major_faults: int | None


class Details(NamedTuple):
    """Totals so far, but for `threads`. Pressures are seconds in which some task was stalled."""

    cpu_user: float | None = None
    cpu_system: float | None = None
    read_bytes: int | None = None
    written_bytes: int | None = None
    pressure_cpu: float | None = None
    pressure_mem: float | None = None
    pressure_io: float | None = None
    threads: int | None = None


class Survey(NamedTuple):
    """What only a walk tells. Disk traffic is None where the cgroup counts it."""

    processes: int
    vmem: int
    read_bytes: int | None
    written_bytes: int | None


class Counters:
    """Subclasses say which processes, and override what a cgroup counts."""

    walks = True  # whether `read` does
    folder: str | None = None  # the cgroup

    def __init__(self) -> None:
        self.mem_peak: int | None = None
        self.vmem_peak: int | None = None
        self._walking = threading.RLock()
        self._work, self._memory, self._disk = WorkTally(), MemoryTally(), DiskTally()
        self._counts_disk = False
        self._threads: int | None = None

    def pids(self) -> list[int]:
        raise NotImplementedError

    def read(self) -> Reading:
        with self._walking:
            table = self._walk()
            self._work.update(table, procfs.read_processes(self._reapers()))
            self._memory.update(table)
            mem = self._seen(self._memory.estimate())
            ticks = self._work.user.total + self._work.system.total
            return Reading(ticks / TICKS_PER_SECOND, mem, None, self._memory.swap, self._work.faults.total)

    def details(self) -> Details:
        user, system = self._work.user.total / TICKS_PER_SECOND, self._work.system.total / TICKS_PER_SECOND
        return Details(user, system, threads=self._threads)

    def survey(self) -> Survey:
        with self._walking:
            table = self._walk()
            alive = sum(not process.dead for process in table.values())
            if self._counts_disk:
                return Survey(alive, virtual_size(table), None, None)
            self._disk.update({**table, **procfs.read_processes(self._reapers())})
            return Survey(alive, virtual_size(table), self._disk.read, self._disk.written)

    def memory(self) -> int:
        """Anonymous and shared memory now. To judge a limit, use `exceeds`."""
        return self.read().mem or 0

    def exceeds(self, limit: int) -> int | None:
        """The memory in use if that is surely above `limit`. Cheap enough to poll."""
        with self._walking:
            self._memory.update(self._walk())
            if self._memory.ceiling() <= limit:
                return None
            mem = self._seen(self._memory.measure())
            return mem if mem > limit else None

    def allow_for(self, resident: int) -> None:
        """Raises the peak by what can be believed of the peak resident size of a process that has ended."""

    def virtual_size(self) -> int:
        return virtual_size(self._walk())

    def usage(self) -> Usage:
        """Totals and peaks, read now. Call it before the cgroup is removed."""
        survey, reading, details = self.survey(), self.read(), self.details()
        disk = details if self._counts_disk else survey
        return {
            "cpu_user": details.cpu_user,
            "cpu_system": details.cpu_system,
            "mem_peak": self.mem_peak,
            "vmem_peak": self.vmem_peak,
            "major_faults": reading.major_faults,
            "read_bytes": disk.read_bytes,
            "written_bytes": disk.written_bytes,
        }

    def close(self) -> None:
        pass

    def _reapers(self) -> Iterable[int]:
        return ()

    def _read_processes(self, pids: list[int]) -> Table:
        return procfs.read_processes(pids)

    def _walk(self) -> Table:
        table = self._read_processes(sorted(self.pids()))  # parents first, as a rule
        if table:
            self.vmem_peak = max(self.vmem_peak or 0, virtual_size(table))
        self._threads = sum(process.threads for process in table.values() if not process.dead)
        return table

    def _seen(self, mem: int) -> int:
        if self.mem_peak is None or mem > self.mem_peak:
            self.mem_peak = mem
        return mem
