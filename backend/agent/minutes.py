"""Samples that have not been reported yet, with a journal from which the next agent recovers them."""

from __future__ import annotations

import marshal
import os
import threading
from binascii import b2a_base64
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from .counters.base import Usage
from .job_meter import Row, Values
from .log import log_exception
from .samples import LOADS, METRICS, NODE, Minute, encode_block

_PERCENT = {character: 2 * index for index, character in enumerate(LOADS)}
Record = tuple[int, dict[str, Row], list[tuple[str, Values]], str]  # second, rows, further values, loads


class OpenMinute:
    def __init__(self, time: int) -> None:
        self.time = time
        self.records: list[Record] = []
        self.left: set[str] = set()  # labels that have been reported
        self.usage: dict[str, Usage] = {}
        self.unwritten = b""  # the end of its journal, while the disk has no room

    def summarise(self, only: str | None = None) -> list[Minute]:
        records = self.records[:]
        further: dict[str, list[Values]] = {}
        labels: set[str] = set()
        for _, rows, values, _ in records:
            labels.update(rows)
            for label, some in values:
                further.setdefault(label, []).append(some)
        labels = (labels if only is None else labels & {only}) - self.left
        return [self._summarise(label, records, further.get(label, [])) for label in sorted(labels)]

    def _summarise(self, label: str, records: list[Record], further: list[Values]) -> Minute:
        rows = {second: rows[label] for second, rows, _, _ in records if label in rows}
        start, gap = min(rows), (None,) * 5
        columns = list(zip(*(rows.get(second, gap) for second in range(start, max(rows) + 1))))
        series: dict[str, Any] = dict(zip(METRICS, columns))
        for name in {name for values in further for name in values}:
            series[name] = [values.get(name) for values in further]
        spans = {name: _mean_and_peak(values) for name, values in series.items()}
        return {
            "label": label,
            "time": self.time,
            "seconds": len(rows),
            "block": b2a_base64(encode_block(start, columns[0], columns[1]), newline=False).decode(),
            "metrics": [value for name in METRICS for value in spans.pop(name, None) or (None, None)],
            "named": {name: span for name, span in spans.items() if span},
            "loads": _loads([record[3] for record in records if record[3]]) if label == NODE else [],
            "usage": self.usage.get(label, {}),
            "last": False,
        }


def _mean_and_peak(values: Sequence[float | None]) -> list[float] | None:
    known: Any = [value for value in values if value is not None] if None in values else values
    if not known:
        return None
    return [_shorten(sum(known) / len(known)), _shorten(max(known))]


def _shorten(value: float) -> float:
    return float(f"{value:.7g}") if value else 0


def _loads(ticks: list[str]) -> list[list[int | None]]:
    width = max(map(len, ticks), default=0)
    cpus = [
        [_PERCENT[load] for load in loads if load in _PERCENT]
        for loads in zip(*(tick.ljust(width) for tick in ticks))
    ]
    return [
        [round(sum(cpu) / len(cpu)) if cpu else None for cpu in cpus],
        [max(cpu, default=None) for cpu in cpus],
    ]


class Minutes:
    """A journal that cannot be written costs only the recovery, and catches up once it can."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._lock = threading.Lock()
        self._open: dict[int, OpenMinute] = {}
        self._journal: tuple[int, int] | None = None  # the minute and its descriptor
        with suppress(OSError):
            os.makedirs(folder, mode=0o700, exist_ok=True)
            for name in os.listdir(folder):
                if name.isdigit():
                    self._recover(int(name))

    def add(self, record: Record, usage: dict[str, Usage]) -> None:
        time = record[0] - record[0] % 60
        with self._lock:
            minute = self._open.get(time)
            if minute is None:
                usage = {
                    label: known for label, known in self.known_usage().items() if label in record[1]
                } | usage
                minute = self._open[time] = OpenMinute(time)
            minute.records.append(record)
            minute.usage.update(usage)
            self._write(minute, (record, usage))

    def open(self) -> list[OpenMinute]:
        with self._lock:
            return [self._open[time] for time in sorted(self._open)]

    def known_usage(self) -> dict[str, Usage]:
        return {
            label: usage
            for _, minute in sorted(self._open.items())
            for label, usage in minute.usage.items()
            if label not in minute.left
        }

    def reported(self, minute: OpenMinute, label: str) -> None:
        with self._lock:
            minute.left.add(label)
            if minute.time in self._open:
                self._write(minute, label)

    def rejoined(self, label: str) -> None:
        """A label that comes back, as a requeued job's may, starts afresh."""
        with self._lock:
            for minute in self._open.values():
                if label in minute.left:
                    _forget(minute, label)
                    self._write(minute, [label])

    def remove(self, minute: OpenMinute) -> None:
        with self._lock, suppress(OSError):
            self._open.pop(minute.time, None)
            if self._journal and self._journal[0] == minute.time:
                self._close_journal()
            os.unlink(f"{self._folder}/{minute.time}")

    def _write(self, minute: OpenMinute, entry: Any) -> None:
        minute.unwritten += marshal.dumps(entry, 2)
        for each in self._open.values():
            if each.unwritten:
                with suppress(OSError):
                    self._append(each)

    def _append(self, minute: OpenMinute) -> None:
        if not self._journal or self._journal[0] != minute.time:
            self._close_journal()
            flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
            self._journal = minute.time, os.open(f"{self._folder}/{minute.time}", flags, 0o600)
        minute.unwritten = minute.unwritten[os.write(self._journal[1], minute.unwritten) :]

    def _close_journal(self) -> None:
        journal, self._journal = self._journal, None
        if journal:
            os.close(journal[1])

    def _recover(self, time: int) -> None:
        minute = self._open[time] = OpenMinute(time)
        with open(f"{self._folder}/{time}", "r+b") as journal:
            whole = 0
            with suppress(EOFError, ValueError, TypeError):
                while True:
                    entry = marshal.load(journal)
                    if isinstance(entry, str):
                        minute.left.add(entry)
                    elif isinstance(entry, list):
                        _forget(minute, entry[0])
                    else:
                        record, usage = entry
                        minute.records.append(record)
                        minute.usage.update(usage)
                    whole = journal.tell()
            journal.truncate(whole)
        try:
            minute.summarise()
        except Exception:  # of another version; left alone, it would fail every greeting
            log_exception("a journal of samples")
            self.remove(minute)


def _forget(minute: OpenMinute, label: str) -> None:
    minute.left.discard(label)
    minute.usage.pop(label, None)
    minute.records = [
        (
            second,
            {k: row for k, row in rows.items() if k != label},
            [v for v in values if v[0] != label],
            loads,
        )
        for second, rows, values, loads in minute.records
    ]
