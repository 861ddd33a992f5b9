"""The jobs that match one filter in one order, kept up to date at the cost of the changes alone."""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from heapq import merge
from itertools import chain, compress, islice
from operator import attrgetter
from typing import Any

from backend.model.jobs import ENDED, ON_NODES, Job, JobState
from backend.server.rows import Column
from backend.store.change import Change
from backend.store.ledger import Ledger

FINISHED_LIMIT = 2000

Rank = tuple[bool, Any, int]
Kind = tuple[str, str, JobState, int]  # user, queue, state, array size
_key = attrgetter("key")
_kind = attrgetter("user", "queue", "state", "array_size")


class Ordering:
    """Two sorted lists, merged only for the rows that are shown.

    The values of a job that is not on nodes change by commits only, so the `still` list, which is the long
    one, is never sorted again. If the filter or the order depends on samples, `moving` is, once a round.
    Both ascend. A descending order reads them backwards; either way, unknown values come last.
    """

    def __init__(
        self,
        ledger: Ledger,
        on_nodes: Mapping[int, Job],
        select: Callable[[list[Job]], list[Job]],
        value: Column,
        descending: bool,
        live: bool,
        with_finished: bool,
    ) -> None:
        self.still: list[Job] = []
        self.moving: list[Job] = []
        self.finished_cut = False
        self._ledger = ledger
        self._on_nodes = on_nodes
        self._select = select
        self._value = value
        self._descending = descending
        self._live = live
        self._finished: dict[int, Job] | None = {} if with_finished else None
        self._sorted_by: dict[int, Any] = {}  # the values of `moving` when it was sorted
        self._kinds: Counter[Kind] | None = None
        self._pending: dict[int, tuple[Job | None, Job]] = {}
        self._round: int | None = None

    def __len__(self) -> int:
        return len(self.still) + len(self.moving)

    def note(self, change: Change) -> None:
        """Runs inside the commit, so the work waits for `refresh`."""
        for key, job in change.jobs.items():
            earlier = self._pending.get(key)
            self._pending[key] = (earlier[0] if earlier else change.jobs_before[key], job)

    def start_over(self) -> None:
        self._round = None

    def add_finished(self, jobs: Iterable[Job]) -> None:
        """From the database, which may be a commit ahead of memory or behind it."""
        assert self._finished is not None
        known = (self._finished, self._pending, self._ledger.jobs)
        self._pending |= {job.key: (None, job) for job in jobs if not any(job.key in keys for keys in known)}

    def refresh(self, round: int) -> None:
        if self._round is None or len(self._pending) > 100 + len(self._ledger.jobs) // 20:
            self._rebuild()
        else:
            if self._pending:
                self._apply_pending()
            if self._live and round != self._round:
                self._sort_moving()
        self._round = round

    @property
    def kinds(self) -> Counter[Kind]:
        if self._kinds is None:
            self._kinds = Counter(map(_kind, chain(self.still, self.moving)))
        return self._kinds

    def position(self, key: int) -> int | None:
        job = self._ledger.jobs.get(key) or (self._finished or {}).get(key)
        if job is None or self._index(job) is None:
            return None
        rank = self._rank(job)
        below = sum(bisect_left(jobs, rank, key=self._rank) for jobs in (self.still, self.moving))
        return len(self) - 1 - below if self._descending else below

    def window(self, offset: int, limit: int) -> list[Job]:
        count = max(0, min(limit, len(self) - offset))
        start = len(self) - offset - count if self._descending else offset
        still, moving, rank = self.still, self.moving, self._rank
        skipped = bisect_left(
            range(len(moving)), start, key=lambda i: i + bisect_left(still, rank(moving[i]), key=rank)
        )
        parts = still[start - skipped : start - skipped + count], moving[skipped : skipped + count]
        jobs = list(islice(merge(*parts, key=rank), count)) if all(parts) else parts[0] or parts[1]
        return jobs[::-1] if self._descending else jobs

    def _rank(self, job: Job) -> Rank:
        value = self._sorted_by[job.key] if job.state in ON_NODES else self._value(job)
        return (not self._descending, 0, job.key) if value is None else (self._descending, value, job.key)

    def _list_of(self, job: Job) -> list[Job]:
        return self.moving if job.state in ON_NODES else self.still

    def _index(self, job: Job) -> int | None:
        if job.state in ON_NODES and job.key not in self._sorted_by:
            return None
        jobs = self._list_of(job)
        index = bisect_left(jobs, self._rank(job), key=self._rank)
        return index if index < len(jobs) and jobs[index].key == job.key else None

    def _apply_pending(self) -> None:
        for before, _ in self._pending.values():
            if before:
                self._remove(before)
        for job in self._select(self._take_pending()):
            self._insert(job)
        for job in self._trim_finished():
            self._remove(job)

    def _take_pending(self) -> list[Job]:
        jobs = [job for _, job in self._pending.values()]
        self._pending = {}
        return jobs if self._finished is not None else [job for job in jobs if job.state not in ENDED]

    def _insert(self, job: Job) -> None:
        if job.state in ON_NODES:
            self._sorted_by[job.key] = self._value(job)
        elif self._finished is not None and job.state in ENDED:
            self._finished[job.key] = job
        insort(self._list_of(job), job, key=self._rank)
        if self._kinds is not None:
            self._kinds[_kind(job)] += 1

    def _remove(self, job: Job) -> None:
        if self._finished:
            job = self._finished.pop(job.key, job)
        index = self._index(job)
        if index is None:
            return
        kind = _kind(self._list_of(job).pop(index))
        self._sorted_by.pop(job.key, None)
        if self._kinds is not None:
            self._kinds[kind] -= 1
            if not self._kinds[kind]:
                del self._kinds[kind]

    def _trim_finished(self) -> list[Job]:
        """Forgets those that ended longest ago, and returns them."""
        if not self._finished or len(self._finished) <= FINISHED_LIMIT:
            return []
        self.finished_cut = True
        by_age = sorted(self._finished.values(), key=lambda job: job.ended or job.submitted)
        return [self._finished.pop(job.key) for job in by_age[:-FINISHED_LIMIT]]

    def _rebuild(self) -> None:
        changed = self._take_pending()
        if self._finished is not None:
            for job in changed:
                self._finished.pop(job.key, None)
            self._finished |= {job.key: job for job in self._select([j for j in changed if j.state in ENDED])}
            self._trim_finished()
        jobs = self._select([job for job in self._ledger.jobs.values() if job.state not in ON_NODES])
        jobs += (self._finished or {}).values()
        self.still, _ = self._sort(jobs)
        self._sort_moving()

    def _sort_moving(self) -> None:
        jobs = self._select(list(self._on_nodes.values()))
        self.moving, values = self._sort(jobs)
        self._sorted_by = dict(zip(map(_key, jobs), values, strict=True))
        self._kinds = None

    def _sort(self, jobs: list[Job]) -> tuple[list[Job], list[Any]]:
        """As by `_rank`, but several times faster: it compares no tuples. The values are in `jobs`' order."""
        jobs.sort(key=_key)
        values = list(map(self._value, jobs))
        known = [index for index, value in enumerate(values) if value is not None]
        if not known:
            return jobs, values
        known.sort(key=values.__getitem__)
        first = [jobs[index] for index in known]
        last = [] if len(first) == len(jobs) else list(compress(jobs, [value is None for value in values]))
        return last + first if self._descending else first + last, values
