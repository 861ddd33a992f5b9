"""Counters of cgroup v1."""

from __future__ import annotations

from .. import procfs
from ..procfs import number_after
from .base import Details
from .cgroups import CgroupCounters


class Cgroup1Counters(CgroupCounters):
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
