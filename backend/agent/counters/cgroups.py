"""What the counters of the two cgroup versions share: above all, how a peak of memory is found."""

from __future__ import annotations

import os
from collections.abc import Callable
from operator import attrgetter, itemgetter

from .. import procfs
from ..cgroupfs import leaves, pids_beneath
from ..procfs import PAGE, TICKS_PER_SECOND, KeptFile, number_after
from .base import Counters, Details, Reading
from .tallies import Table

Memory = tuple[int, int, "int | None", "int | None"]  # memory, cache, swap, major faults
_HUGE_PAGE = PAGE * (PAGE // 8)  # what one page of page table spans
_CHARGED_AHEAD = 1 << 20  # the kernel charges in batches, so its mark runs a little above what is used


class CgroupCounters(Counters):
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
        self._parsed: tuple[bytes, tuple[int, ...]] = b"", ()
        self._high_water = self._number("peak") or 0  # what cache was in it is unknown
        self._cache = self._most_cache = self._faulted = 0
        self._huge_faulted = self._huge_at_first = self._huge_faults()
        self._most_mapped = 0
        self._asleep: dict[int, tuple[int, procfs.Process]] = {}  # with its CPU time, by pid

    def pids(self) -> list[int]:
        return pids_beneath(self.folder or "")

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
            charged = (self._number("peak") or resident) - self._kernel_memory()
            claimed, faulted_in = min(resident - self._most_mapped, charged), self._faults() * PAGE
            if claimed > faulted_in:
                faulted_in += (self._huge_faults() - self._huge_at_first) * _HUGE_PAGE
            self._seen(max(0, min(claimed, faulted_in)))

    def close(self) -> None:
        self._files, self._asleep = {}, {}

    def _read_processes(self, pids: list[int]) -> Table:
        """Where the cgroup counts memory, a process that has slept since the last walk is not read again."""
        if self.walks:
            return super()._read_processes(pids)
        table, asleep = {}, {}
        for pid, ran in procfs.cpu_times(pids).items():
            known = self._asleep.get(pid)
            process = known[1] if known and known[0] == ran else procfs.read_process(pid)
            if process:
                table[pid] = process
                if process.state == "S":
                    asleep[pid] = ran, process
        self._asleep = asleep
        return table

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
        if not stat:
            return None
        parts = [procfs.read_file(f"{leaf}/memory.stat") or b"" for leaf in leaves(self._memory_folder)]
        if sum(map(self._faults_in, parts)) <= self._faults_in(stat):
            return stat
        summed: dict[bytes, int] = {}
        for words in map(bytes.split, parts):
            for key, value in zip(words[::2], words[1::2]):
                summed[key] = summed.get(key, 0) + int(value)
        return b"".join(b"%s %d\n" % entry for entry in summed.items())

    def _read_memory(self, stat: bytes | None = None) -> Memory | None:
        stat = stat or self._text("memory")
        if not stat:
            return None
        self._stat = stat
        anonymous, file, shared, mapped, faults = self._parse_memory(stat)
        if mapped - shared > self._most_mapped:
            self._most_mapped = mapped - shared
        self._cache = cached = max(0, file - shared)
        if cached > self._most_cache:
            self._most_cache = cached
        return self._seen(anonymous + shared), cached, self._swap(), faults

    def _parse_memory(self, stat: bytes) -> tuple[int, ...]:
        """The values of _MEMORY_KEYS. A job that only computes shows the same text tick after tick."""
        text, values = self._parsed
        if stat != text:
            words = stat.split()
            words.append(b"0")  # for a key that an old kernel lacks
            if self._pick is None:  # a kernel keeps its order of lines
                self._pick = itemgetter(
                    *(words.index(key) + 1 if key in words else -1 for key in self._MEMORY_KEYS)
                )
            values = tuple(map(int, self._pick(words)))
            self._parsed = stat, values
        return values

    def _catch_peak(self) -> None:
        """Finds a peak between two readings in the kernel's high-water mark.

        The mark includes cache, even of a file that came and went unseen; so no more of its rise is believed
        than page faults can have brought in.
        """
        faults = self._faults()  # from before the mark is read, as the job may grow meanwhile
        mark = self._number("peak")
        if mark and mark > self._high_water and self._read_memory():
            if self._memory_within(mark) > (self.mem_peak or 0) + _CHARGED_AHEAD:
                self._read_memory(self._freshest_stat())  # a rise is weighed once, so not by figures that lag
            huge = self._huge_faults()
            self._high_water = mark
            faulted_in = (self._faults() - self._faulted) * PAGE + (huge - self._huge_faulted) * _HUGE_PAGE
            possible = (self.mem_peak or 0) + faulted_in
            self._seen(max(0, min(possible, self._memory_within(mark))))
            if self._number("peak") == mark:
                self._huge_faulted = huge
        self._most_cache, self._faulted = self._cache, faults

    def _memory_within(self, mark: int) -> int:
        return mark - self._most_cache - self._kernel_memory()

    def _faults(self) -> int:
        return self._faults_in(self._stat)

    def _faults_in(self, stat: bytes) -> int:
        return number_after(stat, self._FAULTS_KEY) or 0

    def _huge_faults(self) -> int:
        return number_after(self._stat, b"\nthp_fault_alloc ") or 0
