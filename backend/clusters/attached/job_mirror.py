"""Keeps the ledger's jobs equal to the scheduler's."""

import asyncio
import time
from collections.abc import Callable, Iterable
from functools import partial

from msgspec.structs import replace

from backend.clusters.attached import ids, runs
from backend.clusters.attached.commands import chunks
from backend.clusters.attached.scheduler import Scheduler, Sighting, Sightings
from backend.model.errors import CorralError
from backend.model.jobs import ENDED, FROZEN, QUEUED, Job, JobState, Usage
from backend.store import records
from backend.store.change import Change
from backend.store.ledger import RECENT_JOBS, Ledger

_JOBS_A_COMMIT = 500
_EVENTS = {
    JobState.HOLD: "JOB_HELD",
    JobState.SUSPENDED: "JOB_SUSPENDED",
    JobState.TERMINATED: "JOB_ENDED",
    JobState.ERROR: "JOB_ENDED",
}


class JobMirror:
    """`amend` adds what the agents know to each record before it is stored."""

    def __init__(
        self,
        ledger: Ledger,
        scheduler: Scheduler,
        amend: Callable[[Job | None, Job], Job],
        final_usage: Callable[[int], Usage | None],
    ) -> None:
        self._ledger = ledger
        self._scheduler = scheduler
        self._amend = amend
        self._final_usage = final_usage
        self.sightings: Sightings = {}  # as last stored
        self.unfinished: set[str] = set()  # first labels
        self._keys: dict[str, int] = {}  # by every label
        self._families: dict[str, set[int]] = {}  # of unfinished arrays and heterogeneous jobs
        self._folds: dict[str, set[int]] = {}  # those of them that stand for several tasks
        self._storing = asyncio.Lock()
        self._all_read_at = 0.0
        self._read_at: dict[str, float] = {}  # by first label, of the jobs read alone since then
        for job in ledger.jobs.values():
            if not job.labels:
                raise CorralError(
                    f"corral's own job {job.id} is unfinished: run `corral up` and `corral down --all` "
                    "before you attach, or attach with another CORRAL_HOME"
                )
            self._index(None, job)
        ledger.listen(self._follow)

    def labelled(self, label: str) -> Job | None:
        return self._ledger.job(self._keys.get(label, 0))

    def rows_of(self, id: str) -> list[Job]:
        """The unfinished rows of an array or a heterogeneous job that the id may hit, perhaps with others."""
        family = ids.family(id)
        keys = self._families.get(family, set())
        if "_" in id and ids.task_count(id) < len(keys):  # or many ids of one array would be quadratic
            singles = filter(None, map(self._ledger.job_with_id, ids.single_tasks(id)))
            keys = keys.intersection(job.key for job in singles).union(self._folds.get(family, ()))
        return [self._ledger.jobs[key] for key in sorted(keys)]

    def _follow(self, change: Change) -> None:
        for key, job in change.jobs.items():
            self._index(change.jobs_before.get(key), job)

    def _index(self, before: Job | None, job: Job) -> None:
        family = ids.family(job.id)
        for index, belongs in ((self._families, family != job.id), (self._folds, job.id.endswith("]"))):
            if belongs and job.state not in ENDED:
                index.setdefault(family, set()).add(job.key)
            elif family in index:
                index[family].discard(job.key)
                if not index[family]:
                    del index[family]
        if job.labels and self._keys.get(job.labels[0], 0) <= job.key:
            self._keys |= dict.fromkeys(job.labels, job.key)
            (self.unfinished.discard if job.state in ENDED else self.unfinished.add)(job.labels[0])

    async def read_all(self) -> None:
        began = time.monotonic()
        listed = await self._scheduler.read_jobs(self.unfinished)
        async with self._storing:
            # What was read alone in the meantime is newer.
            self._read_at = newer = {label: at for label, at in self._read_at.items() if at > began}
            stored = self.sightings
            changed = [s for label, s in listed.items() if stored.get(label) is not s and label not in newer]
            await self._store(changed)
            gone = self.unfinished - listed.keys() - newer.keys()
            for some in chunks(list(gone), _JOBS_A_COMMIT):
                await self._ledger.commit(partial(self._lose, some))
            self.sightings = listed | {label: stored[label] for label in newer if label in stored}
            self._all_read_at = began
            if len(self._keys) > 2 * (len(self._ledger.jobs) + 2 * RECENT_JOBS):
                self._keys = {label: key for label, key in self._keys.items() if self._ledger.job(key)}

    async def read_one(self, number: str) -> None:
        began = time.monotonic()
        listed = await self._scheduler.read_job(number)
        async with self._storing:
            fresh = [label for label in listed if began > self._read_at.get(label, self._all_read_at)]
            await self._store([listed[label] for label in fresh])
            self._read_at |= dict.fromkeys(fresh, began)

    async def amend_again(self, labels: Iterable[str]) -> None:
        async with self._storing:
            jobs = filter(None, map(self.labelled, labels))
            listed = (self.sightings.get(job.labels[0]) for job in jobs if job.state not in ENDED)
            await self._store([sighting for sighting in listed if sighting])

    async def _store(self, sightings: list[Sighting]) -> None:
        sightings.sort(key=lambda sighting: int(sighting.job.labels[0]))
        for some in chunks(sightings, _JOBS_A_COMMIT):
            unknown = [s.job.id for s in some if self.labelled(s.job.labels[0]) is None]
            await self._ledger.commit(partial(self._record_all, some, await self._archived(unknown)))
            self.sightings |= {sighting.job.labels[0]: sighting for sighting in some}

    async def _archived(self, job_ids: list[str]) -> dict[str, Job]:
        if not job_ids:
            return {}
        async with self._ledger.database.connection() as connection:
            found = await records.read_jobs(
                connection, "id = ANY(%s) AND ended IS NOT NULL ORDER BY key", job_ids
            )
        return {job.id: job for job in found}

    def _record_all(self, sightings: Iterable[Sighting], archived: dict[str, Job], change: Change) -> None:
        for sighting in sightings:
            listed = sighting.job
            known = change.job(self._keys.get(listed.labels[0], 0)) or archived.get(listed.id)
            if known and "~" in known.id:
                known = None
            elif known and (not known.labels or runs.is_new_run(known, listed)):
                self._retire(change, known, listed)
                known = None
            if known is None or known.state not in ENDED:
                self._record(change, known, sighting)

    def _record(self, change: Change, known: Job | None, sighting: Sighting) -> None:
        job = runs.updated(known, sighting, known.key if known else change.new_job_key(), change.now)
        if known and known.state in FROZEN and job.state not in FROZEN:
            job = job.with_control(resume_at=None)
        if job.control.held_by_admin and job.state is not JobState.HOLD:
            job = job.with_control(held_by_admin=False)
        job = self._amend(known, job)
        if job.state in ENDED:
            job = replace(job, usage=self._final_usage(job.key), ended=job.ended or change.now)
        if job != known:
            change.put_job(job)
        if known and (type := _event_type(known.state, job.state)):
            self._log(change, type, job)

    def _retire(self, change: Change, job: Job, successor: Job) -> None:
        """Ends an earlier run, and renames it so that it can still be asked for."""
        number = job.run + 1
        while self._ledger.job_with_id(f"{job.id}~{number}"):
            number += 1
        requeued = bool(job.labels) and job.user == successor.user and successor.run > 0
        job = change.put_job(job, id=f"{job.id}~{number}", resubmitted_as=successor.id if requeued else None)
        if job.state in ENDED:
            return
        if requeued:
            self._end(change, job, f"requeued as {successor.id}", "JOB_REQUEUED", scheduler_state="REQUEUED")
        else:
            self._end(change, job, f"{self._scheduler.name} gave its id to another job", "JOB_LOST")

    def _lose(self, labels: Iterable[str], change: Change) -> None:
        for label in labels:
            job = change.job(self._keys[label])
            if job is None or job.state in ENDED:
                continue
            folds = sorted(self._folds.get(ids.family(job.id), set()) - {job.key})
            rows = map(self._ledger.jobs.__getitem__, folds)
            fold = next((row for row in rows if ids.parts([row], job.id)), None)
            if fold is None:
                reason = f"{self._scheduler.name} no longer lists it, and corral did not see it end"
                self._end(change, job, reason, "JOB_LOST")
            elif job.started is not None:  # squeue folds a requeued task back among the pending ones
                self._retire(change, job, replace(fold, id=job.id, run=job.run + 1))

    def _end(
        self, change: Change, job: Job, reason: str, type: str, scheduler_state: str | None = None
    ) -> None:
        usage = self._final_usage(job.key)
        job = change.move_job(job, JobState.ERROR, reason, usage=usage, scheduler_state=scheduler_state)
        self._log(change, type, job)

    def _log(self, change: Change, type: str, job: Job) -> None:
        message = job.reason if job.reason == job.state.lower() else f"{job.state}: {job.reason}"
        change.event(type, message, job=job, nodes=job.nodes, actor=self._scheduler.kind)


def _event_type(before: JobState, after: JobState) -> str | None:
    if before is after:
        return None
    if after is JobState.RUNNING:
        return "JOB_RESUMED" if before in FROZEN else "JOB_STARTED"
    return "JOB_RELEASED" if after is JobState.WAITING and before in QUEUED else _EVENTS.get(after)
