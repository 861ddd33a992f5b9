"""Acting on jobs through the scheduler, and making sure that it happened."""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from dataclasses import dataclass, field

from msgspec.structs import replace

from backend.api.jobs import JobAction
from backend.api.request import Outcome
from backend.clusters.attached import ids
from backend.clusters.attached.agents import Agents
from backend.clusters.attached.poller import Poller
from backend.clusters.attached.scheduler import Rights, Scheduler
from backend.clusters.targets import listed_jobs
from backend.model.errors import CorralError, UsageError
from backend.model.jobs import ENDED, FROZEN, ON_NODES, QUEUED, STARTED, Job, JobState
from backend.model.nodesets import fold
from backend.model.units import count_of, format_duration
from backend.store.change import Change
from backend.store.ledger import Ledger
from backend.tasks import Background

PATIENCE = 60.0
USERS_AT_ONCE = 16  # actions of one who is not an admin; each runs the scheduler's commands
_LOOKS = (0.2, 0.4, 0.8)  # seconds between an action's own reads; then the routine listing tells
_THAW_TRIES = 10
_UNFINISHED = frozenset(JobState) - ENDED

# The states in which each action makes sense.
_FROM = {
    "suspend": {JobState.RUNNING},
    "resume": FROZEN | {JobState.HOLD},
    "hold": {JobState.WAITING},
    "kill": _UNFINISHED,
    "requeue": ON_NODES | ENDED,
    "signal": {JobState.RUNNING},
    "set": STARTED | QUEUED,
}
_BY_TASK = ("hold", "resume", "set")  # a folded row does not show these of each task
_ALREADY = {"suspend": FROZEN, "hold": {JobState.HOLD}}
_DONE = {
    "suspend": "suspended",
    "resume": "resumed",
    "hold": "held",
    "kill": "killed",
    "requeue": "requeued",
    "signal": "signalled",
    "set": "changed",
}


@dataclass
class Order:
    actor: str
    rights: Rights
    action: JobAction
    why: str = ""
    tasks: dict[str, list[Job]] = field(default_factory=dict)  # by array: its waiting ones, alike together
    outcomes: asyncio.Queue[Outcome | None] = field(default_factory=asyncio.Queue)

    def tell(self, job: Job, ok: bool, message: str, *, needs_force: bool = False) -> None:
        self.outcomes.put_nowait(Outcome(job.id, ok, message, needs_force))


class JobActions:
    def __init__(self, ledger: Ledger, scheduler: Scheduler, agents: Agents, poller: Poller) -> None:
        self._ledger = ledger
        self._scheduler = scheduler
        self._agents = agents
        self._poller = poller
        self._turns: dict[int, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(USERS_AT_ONCE))
        self.background = Background()

    async def act(self, order: Order, jobs: list[Job]) -> AsyncIterator[Outcome]:
        action = order.action
        if action.verb == "signal" and not 0 < (action.signal or 0) <= 64:
            raise UsageError("give a signal from 1 to 64")
        if action.verb == "set" and not (action.time and action.time > 0):
            raise UsageError("give --time, more than zero")
        turns = self._turns[order.rights.uid] if order.rights else asyncio.Semaphore()
        await turns.acquire()
        task = self.background.spawn(self._carry_out(order, jobs))
        task.add_done_callback(lambda _: turns.release())  # not when the asker leaves: the work goes on
        task.add_done_callback(lambda _: order.outcomes.put_nowait(None))
        while outcome := await order.outcomes.get():
            yield outcome
        task.result()

    async def _carry_out(self, order: Order, asked: list[Job]) -> None:
        await self._read(order, asked, neighbours=order.action.verb == "resume" and not order.action.force)
        jobs = [job for each in asked for job in await self._eligible(order, each)]
        if order.action.verb == "kill":
            jobs = self._without_lone_parts(order, jobs)
        if order.action.verb == "resume" and not order.action.force:
            jobs = await self._without_clashes(order, jobs)
        if not jobs:
            return
        complaints = await self._scheduler.command_jobs(order.rights, jobs, order.action)
        accepted = [job for job in jobs if job.id not in complaints]
        logged = self.background.spawn(self._ledger.commit(lambda change: self._log(change, order, accepted)))
        if order.action.verb == "kill" and (
            put_off := await self._scheduler.hasten_kill(order.rights, accepted)
        ):
            for job in jobs:
                if job.id in put_off:
                    order.tell(job, True, put_off[job.id])
            jobs = [job for job in jobs if job.id not in put_off]
        await self._verify(order, jobs, complaints)
        await logged

    async def _read(self, order: Order, jobs: list[Job], *, neighbours: bool = False) -> None:
        everything = neighbours and any(job.state in FROZEN for job in jobs)
        await self._poller.read_jobs(None if everything else {ids.family(job.id) for job in jobs})
        await self._read_tasks(order, jobs)

    async def _read_tasks(self, order: Order, jobs: list[Job]) -> None:
        if order.action.verb in _BY_TASK:
            for array in {ids.family(job.id) for job in jobs if "_" in job.id and job.state in QUEUED}:
                self._poller.allowance.spend(1)
                order.tasks[array] = _folded(await self._scheduler.read_tasks(array))

    def _now(self, order: Order, job: Job) -> list[Job]:
        """The rows that stand for it now: a folded array's tasks come apart as they start."""
        record = self._ledger.job(job.key)
        if record is None:  # so many have ended since that it has left the memory
            return [job if job.state in ENDED else replace(job, state=JobState.ERROR, reason="ended")]
        rows = [record]
        if job.id.endswith("]") or (record.id != job.id and "~" not in record.id):
            relatives = {row.key: row for row in (record, *self._agents.mirror.rows_of(job.id))}
            rows = ids.parts(relatives.values(), job.id)
        tasks = order.tasks.get(ids.family(job.id))
        return [part for row in rows for part in (_unfold(row, tasks) if tasks else [row])]

    async def _eligible(self, order: Order, asked: Job) -> list[Job]:
        verb, eligible = order.action.verb, []
        rows = self._now(order, asked)
        if not rows:
            order.tell(asked, False, "has ended")
        for job in rows:
            if job.state in _ALREADY.get(verb, ()) and not order.action.duration:
                if job.control.resume_at:
                    await self._note(job, resume_at=None)
                await self._note_hold(order, job)
                timer = "; it will no longer resume by itself" if job.control.resume_at else ""
                order.tell(job, True, f"is {job.state} already{timer}")
            elif verb == "resume" and job.control.held_by_admin and order.rights is not None:
                order.tell(job, False, "was held by an admin, so only an admin may release it")
            elif job.state in _FROM[verb] and job.labels and "~" not in job.id:
                eligible.append(job)
            else:
                order.tell(job, False, f"is {job.state} ({job.reason}), so it cannot be {_DONE[verb]}")
        return eligible

    async def _note(self, job: Job, **fields: object) -> None:
        def note(change: Change) -> None:
            if (record := change.job(job.key)) and record.state in FROZEN | {JobState.HOLD}:
                change.put_job(record.with_control(**fields))

        await self._ledger.commit(note)

    async def _note_hold(self, order: Order, job: Job) -> None:
        if order.action.verb == "hold" and order.rights is None and not self._scheduler.guards_holds:
            await self._note(job, held_by_admin=True)

    def _without_lone_parts(self, order: Order, jobs: list[Job]) -> list[Job]:
        """Slurm kills a waiting heterogeneous job whole, or not at all."""
        named, kept = {job.id for job in jobs}, []
        for job in jobs:
            parts = self._agents.mirror.rows_of(job.id) if "+" in job.id and job.state in QUEUED else []
            if all(part.id in named for part in parts):
                kept.append(job)
            else:
                whole = f"`corral kill {ids.family(job.id)}` kills all its parts"
                order.tell(job, False, f"cannot be killed alone while it waits: {whole}")
        return kept

    async def _without_clashes(self, order: Order, jobs: list[Job]) -> list[Job]:
        resuming = [job for job in jobs if job.state in FROZEN]
        neighbours = {
            node: [job for job in self._ledger.jobs_on(node) if job.state not in FROZEN]
            for node in {node for job in resuming for node in job.nodes}
        }
        clashes = await self._scheduler.clashes(resuming, neighbours)
        for job in jobs:
            if others := clashes.get(job.id):
                named = listed_jobs(others) if order.rights is None else "another job"
                order.tell(job, False, f"would share its cores with {named}", needs_force=True)
        return [job for job in jobs if job.id not in clashes]

    def _log(self, change: Change, order: Order, jobs: list[Job]) -> None:
        action = order.action
        detail = {
            "signal": f" with signal {action.signal}",
            "set": f" to {format_duration(action.time or 0)}",
        }
        what = "set the walltime of" if action.verb == "set" else action.verb
        for job in jobs:
            tasks = f" ({count_of(job.array_size, 'task')})" if job.array_size > 1 else ""
            message = f"asked {self._scheduler.name} to {what} {job.id}{tasks}{detail.get(action.verb, '')}"
            message += f": {order.why}" if order.why else ""
            record = change.job(job.key)
            change.event(f"{action.verb.upper()}_REQUEST", message, job=record, actor=order.actor)
            if record and action.verb == "suspend":
                change.put_job(
                    record.with_control(resume_at=action.duration and change.now + action.duration)
                )

    def _reached(self, order: Order, job: Job) -> bool:
        action = order.action
        if action.verb == "requeue":
            successor = self._agents.mirror.labelled(job.labels[0])
            return successor is None or successor.key != job.key or "~" in successor.id
        granted = self._scheduler.granted_time(action.time or 0)
        wanted: dict[str, Callable[[Job], bool]] = {
            "suspend": lambda row: row.state is JobState.SUSPENDED,
            "resume": lambda row: row.state not in FROZEN and row.state is not JobState.HOLD,
            "hold": lambda row: row.state is JobState.HOLD,
            "kill": lambda row: row.state in ENDED,
            "signal": lambda row: True,  # the scheduler keeps no trace of one
            "set": lambda row: row.ask.time == granted,
        }
        return all(map(wanted[action.verb], self._now(order, job)))

    async def _verify(self, order: Order, waiting: list[Job], complaints: dict[str, str]) -> None:
        deadline, looks = time.monotonic() + PATIENCE, 0
        confirmations = []
        hurried, settled = time.monotonic(), False
        while waiting:
            trouble = ""
            try:
                if looks > len(_LOOKS):
                    self._poller.keep_listing()
                    if self._poller.allowance.left >= 1:
                        await self._read_tasks(order, waiting)
                elif not settled:
                    await self._read(
                        order, [job for job in waiting if not self._is_up_to_nodes(job, order.action)]
                    )
            except CorralError as error:
                trouble = str(error)
            late = time.monotonic() > deadline
            looked_at, waiting = waiting, []
            for job in looked_at:
                if job.id in complaints:
                    order.tell(job, False, f"{self._scheduler.name} refused: {complaints[job.id]}")
                elif self._reached(order, job):
                    confirmations.append(self.background.spawn(self._confirm(order, job)))
                elif late or self._is_hopeless(order, job):
                    order.tell(job, False, self._unconfirmed(order, job, trouble))
                else:
                    waiting.append(job)
            if any(job.state in FROZEN for job in waiting) and time.monotonic() > hurried + 1:
                hurried = time.monotonic()
                await self._scheduler.hurry(order.rights)
            if waiting:
                await self._pause(order, waiting, _LOOKS[looks] if looks < len(_LOOKS) else 1.0)
                looks += 1
                settled = all(self._reached(order, job) for job in waiting)
        await asyncio.gather(*confirmations)

    def _is_up_to_nodes(self, job: Job, action: JobAction) -> bool:
        sighting = self._agents.mirror.sightings.get(job.labels[0])
        return action.verb == "suspend" and sighting is not None and sighting.job.state in FROZEN

    def _is_hopeless(self, order: Order, job: Job) -> bool:
        rows = self._now(order, job)
        if order.action.verb == "hold":
            return all(row.state not in QUEUED for row in rows)
        return order.action.verb != "requeue" and all(row.state in ENDED for row in rows)

    def _unconfirmed(self, order: Order, job: Job, trouble: str) -> str:
        name = self._scheduler.name
        if trouble:
            return f"{name} took the request, but its outcome is unknown: {trouble}"
        now = next(iter(self._now(order, job)), job)
        why = self._scheduler.explain_delay(now, order.action) or f"the job is {now.state} ({now.reason})"
        return f"{name} took the request, but it has not taken effect: {why}"

    async def _pause(self, order: Order, jobs: list[Job], seconds: float) -> None:
        """Cut short when an agent's news or a routine read settles the matter."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                if self._ledger.job(jobs[0].key):
                    await self._ledger.wait_for(jobs[0].key, lambda _: self._reached(order, jobs[0]))
                if not all(self._reached(order, job) for job in jobs):
                    await asyncio.sleep(seconds)

    async def _confirm(self, order: Order, job: Job) -> None:
        verb = order.action.verb
        message = "released" if verb == "resume" and job.state is JobState.HOLD else _DONE[verb]
        await self._note_hold(order, job)
        if verb == "set":
            message = f"walltime is {format_duration(self._scheduler.granted_time(order.action.time or 0))}"
        if "_" in job.id:
            message += f" ({count_of(job.array_size, 'task')})"
        if verb == "resume" and job.state in FROZEN:
            for _ in range(_THAW_TRIES):
                if not (lagging := await self._agents.lagging(job, stopped=False)):
                    break
            else:
                stuck = f"{self._scheduler.name} resumed it, but it is still stopped on {fold(lagging)}"
                return order.tell(job, False, stuck)
        if verb in ("suspend", "resume") and (unwatched := self._agents.unwatched(job)):
            message += f", says {self._scheduler.name}; no agent on {fold(unwatched)} can confirm it"
        return order.tell(job, True, message)


def _folded(tasks: list[Job]) -> list[Job]:
    """One array's tasks, with those that are alike in one row."""
    groups = defaultdict(list)
    for task in tasks:
        groups[task.state, task.ask.time].append(task)
    folded = []
    for first, *rest in groups.values():
        id = ids.of_tasks(ids.family(first.id), [int(task.id.partition("_")[2]) for task in (first, *rest)])
        folded.append(replace(first, id=id))
    return folded


def _unfold(row: Job, tasks: list[Job]) -> list[Job]:
    """A waiting array's row, split where its tasks differ."""
    if row.state not in QUEUED:
        return [row]
    return [replace(part, key=row.key) for part in ids.parts(tasks, row.id)]
