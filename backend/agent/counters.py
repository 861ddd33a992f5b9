"""What a job or a step uses, from cgroup v2, cgroup v1 or its processes, behind one interface.

Every method may be called from any thread. A value that cannot be read is None. `read` and `details` of
cgroups never wait for a process; whatever walks /proc may, and belongs in a worker thread.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable
from functools import cache
from operator import attrgetter, itemgetter
from typing import NamedTuple

from . import procfs
from .process_tally import DiskTally, MemoryTally, Table, WorkTally, virtual_size
from .procfs import PAGE, TICKS_PER_SECOND, KeptFile, number_after

Usage = dict[str, "float | None"]  # the fields of the model's Usage
Memory = tuple[int, int, "int | None", "int | None"]  # memory, cache, swap, major faults
_HUGE_PAGE = PAGE * (PAGE // 8)  # what one page of page table spans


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
    """Counts by walking /proc. Subclasses say which processes, and override what a cgroup counts."""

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

    def _walk(self) -> Table:
        table = procfs.read_processes(sorted(self.pids()))  # parents first, as a rule
        if table:
            self.vmem_peak = max(self.vmem_peak or 0, virtual_size(table))
        self._threads = sum(process.threads for process in table.values() if not process.dead)
        return table

    def _seen(self, mem: int) -> int:
        if self.mem_peak is None or mem > self.mem_peak:
            self.mem_peak = mem
        return mem


class ProcessCounters(Counters):
    """`reapers` adopt and reap the processes: their children's time counts, and nothing of their own."""

    def __init__(
        self, pids: Callable[[], Iterable[int]], reapers: Callable[[], Iterable[int]] = tuple
    ) -> None:
        super().__init__()
        self._list_pids, self._list_reapers = pids, reapers

    def pids(self) -> list[int]:
        return list(self._list_pids())

    def _reapers(self) -> Iterable[int]:
        return self._list_reapers()


class _CgroupCounters(Counters):
    """A controller that is missing when this is made is made up for from /proc."""

    _MEMORY_KEYS: tuple[bytes, ...]  # anonymous, file (which includes shared), shared, mapped, major faults
    _FAULTS_KEY: bytes

    def __init__(self, members: str, files: dict[str, str]) -> None:
        super().__init__()
        self.folder = members
        self._memory_folder = os.path.dirname(files.get("memory", ""))
        self._files = {name: KeptFile(path) for name, path in files.items() if os.path.exists(path)}
        self._counts_cpu, self._counts_memory = "cpu" in self._files, "memory" in self._files
        self._counts_disk = "io" in self._files
        self.walks = not (self._counts_cpu and self._counts_memory)
        self._pick: Callable[[list[bytes]], tuple[bytes, ...]] | None = None
        self._stat = b""
        self._high_water = self._number("peak") or 0  # what cache was in it is unknown
        self._cache = self._most_cache = self._faulted = 0
        self._huge_faulted = self._huge_at_first = self._huge_faults()
        self._most_mapped = 0

    def pids(self) -> list[int]:
        found: set[int] = set()
        for folder, _, _ in os.walk(self.folder or ""):
            found.update(map(int, (procfs.read_file(folder + "/cgroup.procs") or b"").split()))
        return list(found - {0})  # 0 stands for a process of another PID namespace

    def read(self) -> Reading:
        if not self.walks:
            return Reading(self._cpu_seconds(), *(self._read_memory() or (None, None, None, None)))
        walked = super().read() if not self._counts_memory else self._walk_for_cpu()
        return walked._replace(cpu_seconds=self._cpu_seconds()) if self._counts_cpu else walked

    def details(self) -> Details:
        self._catch_peak()
        counted = self._details()
        if self._counts_cpu:
            return counted
        walked = super().details()
        return counted._replace(cpu_user=walked.cpu_user, cpu_system=walked.cpu_system)

    def exceeds(self, limit: int) -> int | None:
        if not self._counts_memory:
            return super().exceeds(limit)
        mem = self.memory()
        if mem <= limit < (self._number("peak") or 0):
            mem = (self._read_memory(self._freshest_stat()) or (0,))[0]
        return mem if mem > limit else None

    def allow_for(self, resident: int) -> None:
        """Cache that is read or written hides a peak from the cgroup's mark, but is not resident.

        Mapped files are, so those that were seen are taken off; the rest bring in many pages at each fault.
        """
        if self._read_memory(self._freshest_stat()):
            faulted_in = self._faults() * PAGE + (self._huge_faults() - self._huge_at_first) * _HUGE_PAGE
            charged = (self._number("peak") or resident) - self._kernel_memory()
            self._seen(max(0, min(resident - self._most_mapped, faulted_in, charged)))

    def close(self) -> None:
        self._files = {}

    def _walk(self) -> Table:
        table = super()._walk()
        # The cgroup does not show mapped files whose cache is charged to another.
        if table and (resident := procfs.read_resident(max(table.values(), key=attrgetter("rss")))):
            self._most_mapped = max(self._most_mapped, resident.files)
        return table

    def _cpu_seconds(self) -> float | None:
        raise NotImplementedError

    def _details(self) -> Details:
        raise NotImplementedError

    def _swap(self) -> int | None:
        raise NotImplementedError

    def _kernel_memory(self) -> int:
        raise NotImplementedError

    def _text(self, name: str) -> bytes | None:
        file = self._files.get(name)
        return file.read() if file else None

    def _number(self, name: str) -> int | None:
        text = self._text(name)
        return int(text) if text else None

    def _walk_for_cpu(self) -> Reading:
        with self._walking:
            self._work.update(self._walk(), {})
            seconds = (self._work.user.total + self._work.system.total) / TICKS_PER_SECOND
        return Reading(seconds, *(self._read_memory() or (None, None, None, None)))

    def _freshest_stat(self) -> bytes | None:
        """The kernel can leave an inner cgroup's figures two seconds behind, but not its leaves'."""
        stat = self._text("memory")
        summed: dict[bytes, int] = {}
        for folder, children, _ in os.walk(self._memory_folder) if stat else ():
            words = [] if children else (procfs.read_file(folder + "/memory.stat") or b"").split()
            for key, value in zip(words[::2], words[1::2]):
                summed[key] = summed.get(key, 0) + int(value)
        faults = number_after(stat or b"", self._FAULTS_KEY) or 0
        if summed.get(self._FAULTS_KEY.strip(), 0) <= faults:
            return stat
        return b"".join(b"%s %d\n" % entry for entry in summed.items())

    def _read_memory(self, stat: bytes | None = None) -> Memory | None:
        stat = stat or self._text("memory")
        if not stat:
            return None
        self._stat = stat
        words = stat.split()
        words.append(b"0")  # for a key that an old kernel lacks
        if self._pick is None:  # a kernel keeps its order of lines
            self._pick = itemgetter(
                *(words.index(key) + 1 if key in words else -1 for key in self._MEMORY_KEYS)
            )
        anonymous, file, shared, mapped, faults = map(int, self._pick(words))
        if mapped - shared > self._most_mapped:
            self._most_mapped = mapped - shared
        self._cache = cached = max(0, file - shared)
        if cached > self._most_cache:
            self._most_cache = cached
        return self._seen(anonymous + shared), cached, self._swap(), faults

    def _catch_peak(self) -> None:
        """Finds a peak between two readings in the kernel's high-water mark.

        The mark includes cache, even of a file that came and went unseen; so no more of its rise is believed
        than page faults can have brought in.
        """
        faults = self._faults()  # from before the mark is read, as the job may grow meanwhile
        mark = self._number("peak")
        if mark and mark > self._high_water and self._read_memory():
            huge = self._huge_faults()
            self._high_water = mark
            faulted_in = (self._faults() - self._faulted) * PAGE + (huge - self._huge_faulted) * _HUGE_PAGE
            possible = (self.mem_peak or 0) + faulted_in
            self._seen(max(0, min(possible, mark - self._most_cache - self._kernel_memory())))
            if self._number("peak") == mark:
                self._huge_faulted = huge
        self._most_cache, self._faulted = self._cache, faults

    def _faults(self) -> int:
        return number_after(self._stat, self._FAULTS_KEY) or 0

    def _huge_faults(self) -> int:
        return number_after(self._stat, b"\nthp_fault_alloc ") or 0


class Cgroup2Counters(_CgroupCounters):
    _MEMORY_KEYS = (b"anon", b"file", b"shmem", b"file_mapped", b"pgmajfault")
    _FAULTS_KEY = b"\npgfault "

    def __init__(self, path: str) -> None:
        names = {
            "cpu": "cpu.stat",
            "memory": "memory.stat",
            "swap": "memory.swap.current",
            "peak": "memory.peak",
            "io": "io.stat",
            "threads": "pids.current",
            "pressure_cpu": "cpu.pressure",
            "pressure_mem": "memory.pressure",
            "pressure_io": "io.pressure",
        }
        super().__init__(path, {name: f"{path}/{file}" for name, file in names.items()})

    def _cpu_seconds(self) -> float | None:
        stat = self._text("cpu")
        return int(stat.split(None, 2)[1]) / 1e6 if stat else None

    def _swap(self) -> int | None:
        return self._number("swap")

    def _kernel_memory(self) -> int:
        whole = number_after(self._stat, b"\nkernel ")  # from Linux 5.18
        parts = (b"\nslab ", b"\nkernel_stack ", b"\npagetables ")
        return sum(number_after(self._stat, key) or 0 for key in parts) if whole is None else whole

    def _details(self) -> Details:
        cpu, io = self._text("cpu"), self._text("io")
        read, written = (None, None) if io is None else _disk_traffic(io)
        return Details(
            _seconds(cpu, b"user_usec "),
            _seconds(cpu, b"system_usec "),
            read,
            written,
            _seconds(self._text("pressure_cpu"), b"total="),
            _seconds(self._text("pressure_mem"), b"total="),
            _seconds(self._text("pressure_io"), b"total="),
            self._number("threads"),
        )


class Cgroup1Counters(_CgroupCounters):
    """Disk traffic comes from /proc: v1's blkio misses buffered writes."""

    _MEMORY_KEYS = (b"total_rss", b"total_cache", b"total_shmem", b"total_mapped_file", b"total_pgmajfault")
    _FAULTS_KEY = b"\ntotal_pgfault "

    def __init__(self, paths: dict[str, str]) -> None:
        names = {
            "cpu": ("cpuacct", "cpuacct.usage"),
            "split": ("cpuacct", "cpuacct.stat"),
            "memory": ("memory", "memory.stat"),
            "peak": ("memory", "memory.max_usage_in_bytes"),
            "kernel": ("memory", "memory.kmem.max_usage_in_bytes"),
            "threads": ("pids", "pids.current"),
        }
        files = {name: f"{paths[owner]}/{file}" for name, (owner, file) in names.items() if owner in paths}
        members = next(paths[name] for name in ("cpuset", "freezer", "cpuacct", *paths) if name in paths)
        super().__init__(members, files)

    def _cpu_seconds(self) -> float | None:
        usage = self._text("cpu")
        return int(usage) / 1e9 if usage else None

    def _swap(self) -> int | None:
        return number_after(self._stat, b"\ntotal_swap ")

    def _kernel_memory(self) -> int:
        return self._number("kernel") or 0

    def _huge_faults(self) -> int:
        """The whole node's, as v1 does not count them."""
        return number_after(procfs.read_file("/proc/vmstat") or b"", b"\nthp_fault_alloc ") or 0

    def _details(self) -> Details:
        threads = self._number("threads") if "threads" in self._files else self._threads
        total, split = self._cpu_seconds(), self._text("split")
        if total is None or not split:
            return Details(threads=threads)
        # The total is exact; the split is sampled at the timer's ticks.
        user, system = map(int, split.split()[1:4:2])
        in_kernel = total * system / (user + system) if system else 0.0
        return Details(total - in_kernel, in_kernel, threads=threads)


def _seconds(text: bytes | None, key: bytes) -> float | None:
    microseconds = number_after(text, key) if text else None
    return None if microseconds is None else microseconds / 1e6


def _disk_traffic(stat: bytes) -> tuple[int, int]:
    """Of the lowest devices only: LVM and RAID count again what they pass down."""
    read = written = 0
    for line in stat.splitlines():
        if not _is_stacked(line.split(None, 1)[0].decode()):
            read += number_after(line, b"rbytes=") or 0
            written += number_after(line, b"wbytes=") or 0
    return read, written


@cache
def _is_stacked(device: str) -> bool:
    try:
        return bool(os.listdir(f"/sys/dev/block/{device}/slaves"))
    except OSError:
        return False
