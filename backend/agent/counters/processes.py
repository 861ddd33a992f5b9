"""Counters for processes that are in no cgroup of their own."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from .base import Counters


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
