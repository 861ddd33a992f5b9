"""Turns one job's counters into rates, and keeps its totals."""

from __future__ import annotations

import threading
import time

from . import procfs
from .counters.base import Counters, Details, Reading, Survey, Usage
from .node_counters import rate

Row = tuple["float | None", ...]  # the first five of METRICS
Values = dict[str, float]

_RATES = (  # of Details, in its order: the metric and its scale
    ("cpu_user", 1),
    ("cpu_system", 1),
    ("disk_read", 1),
    ("disk_write", 1),
    ("pressure_cpu", 100),
    ("pressure_mem", 100),
    ("pressure_io", 100),
)
_SHORTEST = 0.25  # seconds; /proc counts CPU time in hundredths, so a shorter interval gives noise
_USAGE_EVERY = 10.0
_PROCESS_VIEW_LIFE = 5.0


class JobMeter:
    def __init__(self, label: str, counters: Counters, earlier: Usage) -> None:
        """`earlier` is what an agent before this one knew of the job."""
        self.label = label
        self.counters = counters
        self.walking = threading.Lock()  # held by the worker that reads /proc for the sampler
        self.ready: Row | None = None  # what that worker left for the next tick
        self.cpu_seconds = 0.0
        self._totals = dict(earlier)
        counters.mem_peak = max(counters.mem_peak or 0, int(earlier.get("mem_peak") or 0)) or None
        now = time.monotonic()
        self._reading: tuple[float, Reading] = now, counters.read()
        self._details: tuple[float, Details] = now, counters.details()
        self._survey: tuple[float, Survey] | None = None
        self._noted: tuple[float, int | None] = now - _USAGE_EVERY, None
        self._view_lock = threading.Lock()
        self._view: tuple[float, dict[int, procfs.Process], list[list[object]]] = (0.0, {}, [])

    def sample(self, now: float) -> Row | None:
        then, was = self._reading
        elapsed = now - then
        if elapsed < _SHORTEST:
            return None
        reading = self.counters.read()
        self._reading = now, reading
        seconds, mem, cache, swap, faults = reading
        if seconds is None and mem is None:
            return None
        if seconds and seconds > self.cpu_seconds:
            self.cpu_seconds = seconds
        cpu = rate(was[0], seconds, elapsed)
        return cpu and round(cpu, 3), mem, cache, swap, rate(was[4], faults, elapsed)

    def details(self, now: float) -> Values:
        then, was = self._details
        if now - then < _SHORTEST:
            return {}
        details = self.counters.details()
        self._details = now, details
        values: Values = {
            metric: (count - before) * scale / (now - then)
            for (metric, scale), before, count in zip(_RATES, was, details)
            if before is not None and count is not None and count >= before
        }
        if details.threads is not None:
            values["threads"] = details.threads
        return values

    def survey(self) -> Values:
        now, survey = time.monotonic(), self.counters.survey()
        values: dict[str, float | None] = {"processes": survey.processes, "vmem": survey.vmem}
        if self._survey and now - self._survey[0] >= _SHORTEST:
            then, was = self._survey
            values["disk_read"] = rate(was.read_bytes, survey.read_bytes, now - then)
            values["disk_write"] = rate(was.written_bytes, survey.written_bytes, now - then)
        self._survey = now, survey
        self._raise_totals({"read_bytes": survey.read_bytes, "written_bytes": survey.written_bytes})
        return {metric: value for metric, value in values.items() if value is not None}

    def usage_is_due(self, now: float) -> bool:
        """Whether to note it again, for the next report or the next agent."""
        then, peak = self._noted
        due = now - then >= _USAGE_EVERY or peak != self.counters.mem_peak
        if due:
            self._noted = now, self.counters.mem_peak
        return due

    def last_usage(self) -> Usage:
        """From what has been read already."""
        details = self._details[1]
        return self._raise_totals(
            {
                "cpu_user": details.cpu_user,
                "cpu_system": details.cpu_system,
                "mem_peak": self.counters.mem_peak,
                "vmem_peak": self.counters.vmem_peak,
                "major_faults": self._reading[1].major_faults,
                "read_bytes": details.read_bytes,
                "written_bytes": details.written_bytes,
            }
        )

    def usage(self) -> Usage:
        self.last_usage()
        return self._raise_totals(self.counters.usage())

    def processes(self) -> list[list[object]]:
        """[pid, ppid, name, state, cores, resident bytes] of each. Viewers share one walk."""
        with self._view_lock:
            then, before, rows = self._view
            if time.monotonic() - then < 2 * _SHORTEST:
                return rows
            if time.monotonic() - then > _PROCESS_VIEW_LIFE:
                then, before = time.monotonic(), procfs.read_processes(self.counters.pids())
                time.sleep(_SHORTEST)
            now, table = time.monotonic(), procfs.read_processes(self.counters.pids())
            rows = [
                [p.pid, p.ppid, p.name, p.state, cores_used(before.get(p.pid), p, now - then), p.rss]
                for p in table.values()
            ]
            self._view = now, table, rows
            return rows

    def _raise_totals(self, fresh: Usage) -> Usage:
        """Totals never fall, as they would once the cgroup has gone."""
        totals = dict(self._totals)
        spent = (totals.get("cpu_user") or 0) + (totals.get("cpu_system") or 0)
        for name, value in fresh.items():
            if value is not None and not name.startswith("cpu_"):
                totals[name] = max(value, totals.get(name) or 0)
        # The split is an estimate that may move either way, so the two are taken together.
        user, system = fresh.get("cpu_user"), fresh.get("cpu_system")
        if user is not None and user + (system or 0) >= spent:
            totals.update(cpu_user=user, cpu_system=system)
            spent = user + (system or 0)
        if self.cpu_seconds > spent:
            totals["cpu_user"] = self.cpu_seconds - (totals.get("cpu_system") or 0)
        self._totals = totals
        return totals


def cores_used(before: procfs.Process | None, now: procfs.Process, elapsed: float) -> float | None:
    if before is None or before.identity != now.identity:
        return None
    ticks = rate(before.user + before.system, now.user + now.system, elapsed)
    return ticks and round(ticks / procfs.TICKS_PER_SECOND, 3)
