"""Samples the node and its jobs once a second. Each tick's push is also the agent's heartbeat.

Cgroup counters are read on the event loop. Whatever walks /proc, and so may wait for a process, runs in a
worker ahead of the tick, and leaves a gap if it is late.
"""

from __future__ import annotations

import threading
import time
import zlib
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from .counters.base import Counters, Usage
from .job_meter import JobMeter, Row, Values
from .minutes import Minutes, OpenMinute
from .node_counters import NodeCounters
from .procfs import read_file
from .runtime import Agent, Call
from .samples import METRICS, NODE, Minute, SamplingSettings
from .sensors import Sensors

_DETAILS_PER_TICK = 4  # jobs; more take turns, so that a tick stays cheap
_WALK_AHEAD = 0.3
_SURVEY_SECOND = 56
_REPORT_SPREAD = 30  # seconds over which a cluster's nodes report the past minute
_SETTLING = 30.0


class ServerClock:
    """The server's time, carried forward by the monotonic clock: steps of the node's clock do not show."""

    def __init__(self, file: str) -> None:
        self._file = file
        self.offset = time.time() - time.monotonic()
        self._guessed_at: float | None = time.monotonic()
        with suppress(ValueError):
            self.offset, self._guessed_at = float(read_file(file) or b""), None
        self._save()

    def now(self) -> float:
        return time.monotonic() + self.offset

    def set(self, offset: float) -> bool:
        """True if until now the clock was only a first guess, and a bad one."""
        fresh = self._guessed_at is not None and time.monotonic() - self._guessed_at < _SETTLING
        bad = abs(offset - self.offset) > 5
        self.offset, self._guessed_at = offset, None
        self._save()
        return fresh and bad

    def _save(self) -> None:
        with suppress(OSError), open(self._file, "w") as file:
            file.write(repr(self.offset))


class Sampler:
    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._clock = ServerClock(f"{agent.folder}/clock")
        self._minutes = Minutes(f"{agent.folder}/samples")
        self._inherited = self._minutes.known_usage()
        self._node = NodeCounters()
        self._sensors = Sensors(agent, self._note)
        self._tracking, self._reporting = threading.Lock(), threading.Lock()
        self._meters: dict[str, JobMeter] = {}  # replaced, never changed, so that a tick needs no lock
        self._noted: deque[tuple[str, Values]] = deque()
        self._unsurveyed: deque[JobMeter] = deque()
        self._last_report: list[Minute] = []
        self._paired = False
        self._held: list[object] = []
        self._turn = 0
        self._surveyed = self._reported = 0
        spread = zlib.crc32(agent.node.encode()) / 2**32
        self._phase = 0.05 + 0.75 * spread  # of the second, so that a cluster does not push all at once
        self._report_second = 2 + int(spread * 1000) % _REPORT_SPREAD
        self._ticked = time.monotonic()
        self._node.cpu(1)
        self._node.network(1)
        agent.on_hello("sampling", self._hello)
        agent.handle("sample_clock", self._read_clock, inline=True)
        agent.handle("recent", self._recent)
        agent.handle("latest", self._latest, inline=True)
        agent.handle("processes", self._processes)
        agent.on_shutdown(self._shut_down)
        self._schedule()

    def track(self, label: str, counters: Counters) -> None:
        if label in self._meters:
            return
        meter = JobMeter(label, counters, self._inherited.pop(label, {}))
        with self._tracking:
            self._minutes.rejoined(label)
            self._meters = {**self._meters, label: meter}
            self._unsurveyed.append(meter)
            self._sensors.add_job(label, counters.folder)

    def usage(self, label: str) -> Usage:
        """Read afresh; it walks /proc."""
        meter = self._meters.get(label)
        return meter.usage() if meter else self._inherited.get(label, {})

    def untrack(self, label: str) -> Usage:
        """Reports the job's last samples, closes its counters, and returns its final usage."""
        with self._tracking:
            meters = dict(self._meters)
            meter = meters.pop(label, None)
            self._meters = meters
            self._sensors.remove_job(label)
        usage = meter.usage() if meter else self._inherited.pop(label, {})
        if meter:
            meter.counters.close()
        with self._reporting:
            self._last_report = [minute for minute in self._last_report if minute["label"] != label]
            minutes = self._minutes.open()
            unsent = [entry for minute in minutes for entry in minute.summarise(label)]
            if unsent:
                unsent[-1].update({"usage": usage, "last": True})
                self._agent.report("samples", {"minutes": unsent})
                for minute in minutes:
                    self._minutes.reported(minute, label)
        return usage

    def _schedule(self) -> None:
        delay = 1 - (self._clock.now() - self._phase) % 1
        if delay < _WALK_AHEAD:
            delay += 1
        self._agent.loop.call_later(delay, self._tick)
        if any(meter.counters.walks for meter in self._meters.values()):
            self._agent.loop.call_later(delay - _WALK_AHEAD, self._walk_ahead)

    def _tick(self) -> None:
        self._schedule()
        now = time.monotonic()
        elapsed, self._ticked = now - self._ticked, now
        meters = self._meters
        rows: dict[str, Row] = {}
        jobs = []
        for label, meter in meters.items():
            if meter.counters.walks:
                row, meter.ready = meter.ready, None
            else:
                row = meter.sample(now)
            if row:
                rows[label] = row
                spent = round(meter.cpu_seconds * 1000)
                jobs.append((label, _milli(row[0]), row[1], spent, meter.counters.mem_peak))
        cores, loads, forks = self._node.cpu(elapsed)
        total, mem, cache, swap = self._node.memory()
        rows[NODE] = cores and round(cores, 3), mem, cache, swap, None
        stamp = now + self._clock.offset

        network = self._node.network(elapsed)
        further = [(NODE, network if forks is None else {"forks": forks, **network})]
        usage = {}
        for meter in self._next_in_turn(list(meters.values())):
            further.append((meter.label, meter.details(now)))
            if meter.usage_is_due(now):
                usage[meter.label] = meter.last_usage()
        while self._noted:
            further.append(self._noted.popleft())
        self._minutes.add((int(stamp), rows, further, loads), usage)
        # Last: it wakes the reader, which may take this CPU and leave its caches cold.
        self._push((round(stamp, 3), _milli(cores), mem, total, loads, jobs), int(stamp))
        self._start_chores(int(stamp))

    def _push(self, tick: object, second: int) -> None:
        """Of paired ticks, half of a cluster's nodes hold back the even seconds', and half the odd ones'."""
        ticks, self._held = [*self._held, tick], []
        if self._paired and len(ticks) == 1 and (second + self._report_second) % 2:
            ticks, self._held = [], ticks
        self._agent.push("tick", *ticks)

    def _next_in_turn(self, meters: list[JobMeter]) -> list[JobMeter]:
        if len(meters) <= _DETAILS_PER_TICK:
            return meters
        self._turn = (self._turn + _DETAILS_PER_TICK) % len(meters)
        return [meters[self._turn - back] for back in range(_DETAILS_PER_TICK)]

    def _start_chores(self, second: int) -> None:
        minute, into = divmod(second, 60)
        if into >= _SURVEY_SECOND and self._surveyed != minute:
            self._surveyed = minute
            self._unsurveyed.extend(self._meters.values())
        if self._unsurveyed:
            due = {self._unsurveyed.popleft() for _ in range(len(self._unsurveyed))}
            due.intersection_update(self._meters.values())
            if due:
                self._in_worker(list(due), lambda meter: self._note(meter.label, meter.survey()))
        if into >= self._report_second and self._reported != minute:
            self._reported = minute
            self._agent.loop.in_thread(lambda: self._report(lambda past: past.time != minute * 60))

    def _walk_ahead(self) -> None:
        def walk(meter: JobMeter) -> None:
            meter.ready = meter.sample(time.monotonic())

        self._in_worker([meter for meter in self._meters.values() if meter.counters.walks], walk)

    def _in_worker(self, meters: list[JobMeter], work: Callable[[JobMeter], None]) -> None:
        """A job whose /proc files hang holds one worker, and is passed over until it lets go."""

        def each() -> None:
            for meter in meters:
                if meter.walking.acquire(blocking=False):
                    try:
                        work(meter)
                    finally:
                        meter.walking.release()

        self._agent.loop.in_thread(each)

    def _note(self, label: str, values: Values) -> None:
        self._noted.append((label, values))

    def _report(self, due: Callable[[OpenMinute], bool]) -> None:
        with self._reporting:
            for minute in filter(due, self._minutes.open()):
                entries = minute.summarise()
                if entries:
                    self._agent.report("samples", {"minutes": entries})
                    self._last_report = entries
                self._minutes.remove(minute)

    def _shut_down(self) -> None:
        self._sensors.configure([])
        self._report(lambda minute: True)

    def _hello(self, settings: SamplingSettings) -> dict[str, Any]:
        self._sensors.configure(settings["sensors"])
        self._paired = settings.get("paired", False)
        return {"unsent": self._unsent(), "time": self._clock.now()}

    def _read_clock(self, call: Call, offset: float | None = None) -> dict[str, float]:
        if offset is not None and self._clock.set(offset):
            for minute in self._minutes.open():
                self._minutes.remove(minute)
        return {"time": self._clock.now(), "offset": self._clock.offset}

    def _unsent(self, label: str | None = None) -> list[Minute]:
        return [entry for minute in self._minutes.open() for entry in minute.summarise(label)]

    def _recent(self, call: Call, label: str) -> list[Minute]:
        """With the minute last reported: a job's other nodes may have yet to report theirs."""
        minutes = self._unsent(label)
        if minutes:
            first = minutes[0]["time"]
            return [m for m in self._last_report if m["label"] == label and m["time"] < first] + minutes
        return []

    def _latest(self, call: Call, label: str) -> Values:
        """The newest value of each of a job's metrics but CPU and memory."""
        latest: dict[str, Any] = {}
        for minute in self._minutes.open():
            for _, rows, further, _ in minute.records:
                latest.update(zip(METRICS[2:], rows.get(label, ())[2:]))
                for owner, values in further:
                    if owner == label:
                        latest.update(values)
        return {name: value for name, value in latest.items() if value is not None}

    def _processes(self, call: Call, label: str) -> list[list[object]]:
        meter = self._meters.get(label)
        return meter.processes() if meter else []


def _milli(cores: float | None) -> int | None:
    return None if cores is None else round(cores * 1000)
