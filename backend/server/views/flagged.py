"""Which jobs have which flags, for the header."""

from collections import defaultdict

from backend.model.jobs import Job
from backend.server.rows import Rows
from backend.server.views.pulse import Pulse
from backend.store.change import Change

FEWEST = 1000  # jobs looked at in one go
MOST_GOES = 30  # to look at them all


class Flagged:
    """Judging a job's last minute is costly, so a large cluster's jobs take turns over several seconds.

    A job that a commit has changed is looked at first.
    """

    def __init__(self, rows: Rows, pulse: Pulse) -> None:
        self._rows = rows
        self._pulse = pulse
        self._keys: defaultdict[str, set[int]] = defaultdict(set)
        self._waiting: list[int] = []
        self._changed: set[int] = set()
        self._tick: int | None = None
        self._catching_up = False

    def note(self, change: Change) -> None:
        if self._watched():
            self._changed.update(change.jobs)

    def update(self) -> None:
        if not self._watched():
            self._keys.clear()
            self._waiting, self._changed, self._catching_up = [], set(), True
        if self._catching_up or self._tick != self._pulse.tick:
            self._tick = self._pulse.tick
            self._waiting = self._waiting or list(self._rows.on_nodes)
            count = max(FEWEST, len(self._rows.on_nodes) // MOST_GOES)
            self._changed.update(self._waiting[-count:])
            del self._waiting[-count:]
            self._catching_up = self._catching_up and bool(self._waiting)
            if self._catching_up:
                self._pulse.wake()
        for keys in self._keys.values():
            keys.difference_update(self._changed)
        flags = self._rows.columns["flags"]
        for job in filter(None, map(self._rows.on_nodes.get, self._changed)):
            for flag in flags(job):
                self._keys[flag].add(job.key)
        self._changed.clear()

    def jobs(self, flag: str) -> list[Job]:
        return [self._rows.on_nodes[key] for key in self._keys[flag]]

    def _watched(self) -> bool:
        return self._tick is not None and self._pulse.tick - self._tick <= 2
