"""Counters of cgroup v2."""

from __future__ import annotations

import os
from functools import cache

from ..procfs import number_after
from .base import Details
from .cgroups import CgroupCounters


class Cgroup2Counters(CgroupCounters):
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
