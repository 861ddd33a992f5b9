"""`corral set`: changes a started job's CPUs and limits, on all of its nodes or none."""

import asyncio
import time

from msgspec.structs import replace

from backend.agent import protocol
from backend.api.jobs import JobAction
from backend.clusters.native.admission import check_limits
from backend.clusters.native.context import Context, limits_of, places_of, wrong_state
from backend.clusters.native.links import Failures, describe, on_each
from backend.clusters.targets import listed_jobs
from backend.model.callers import Caller
from backend.model.errors import CorralError, UsageError
from backend.model.jobs import ON_NODES, STARTED, Ask, Job, Resize, Share
from backend.model.units import count_of, format_cpu_list, format_duration, format_size
from backend.store.change import Change

RETRY_SECONDS = 2.0


def _new_ask(caller: Caller, job: Job, action: JobAction) -> Ask:
    check_limits(action.mem, None, action.time)
    cpus = action.cpus if action.pin is None else len(action.pin)
    if cpus is None and action.mem is None and action.time is None:
        raise UsageError("nothing to set: give --mem, --cpus, --pin or --time")
    if cpus is not None and (cpus < 1 or action.cpus not in (None, cpus)):
        raise UsageError("--cpus must be at least 1, and as many as --pin lists")
    old = job.ask
    for new, before in ((cpus, old.cpus), (action.mem, old.mem), (action.time, old.time)):
        if new and before and new > before:
            caller.must_be_admin("raise a job's limits")
    if action.pin and not all(set(action.pin) <= set(share.cpus) for share in job.shares):
        caller.must_be_admin("move a job to other CPUs")
    if action.time and action.time <= (ran := job.run_seconds(time.time()) or 0):
        raise CorralError(f"job {job.id} has already run for {format_duration(ran)}: give a longer --time")
    return replace(old, cpus=cpus or old.cpus, mem=action.mem or old.mem, time=action.time or old.time)


def _summary(resize: Resize, action: JobAction) -> str:
    lists = {format_cpu_list(share.cpus) for share in resize.shares}
    parts = [
        action.mem and f"memory limit {format_size(action.mem)}",
        (action.cpus or action.pin)
        and count_of(resize.ask.cpus, "CPU") + (f" ({min(lists)})" * (len(lists) == 1)),
        action.time and f"walltime {format_duration(action.time)}",
    ]
    return "now has " + ", ".join(part for part in parts if part)


class Resizer:
    def __init__(self, context: Context) -> None:
        self._context = context

    async def resize(self, caller: Caller, job: Job, action: JobAction) -> str:
        context = self._context
        job = await context.launched(job)

        def reserve(change: Change) -> Resize:
            latest = change.job(job.key) or job
            if latest.state not in STARTED:
                raise wrong_state(latest, "Running or Suspended")
            if latest.control.resize:
                raise CorralError(f"an earlier change to job {job.id} is still being undone")
            ask = _new_ask(caller, latest, action)
            shares = tuple(
                self._new_share(latest, share, ask, action.pin, change.now) for share in latest.shares
            )
            change.put_job(latest.with_control(resize=(resize := Resize(ask, shares))))
            return resize

        def conclude(change: Change) -> None:
            latest = (change.job(job.key) or job).with_control(resize=None)
            if latest.state not in STARTED:
                raise wrong_state(latest, "Running or Suspended")
            change.put_job(latest, ask=resize.ask, shares=resize.shares)
            change.event("JOB_CHANGED", _summary(resize, action), job=job, actor=caller.name)

        async with context.lock(job):
            await self._context.must_be_reachable(job)
            async with context.occupancy.lock:
                resize = await context.ledger.commit(reserve)
            if not (failures := await self._apply(job, resize.ask, resize.shares)):
                await context.ledger.commit(conclude)
                return _summary(resize, action)
            await self._undo_once(job)
        raise CorralError(f"job {job.id} is unchanged: {describe(failures)}")

    async def undo(self, job: Job) -> None:
        """For a change that a crash or a lost link left half made. One that is under way holds the lock."""
        while True:
            async with self._context.lock(job):
                await self._context.ledger.insist(lambda change: None)
                if await self._undo_once(job):
                    return
            await asyncio.sleep(RETRY_SECONDS)

    async def _undo_once(self, job: Job) -> bool:
        job = self._context.latest(job)
        if job.control.resize is None or job.state not in STARTED:
            return True
        if await self._apply(job, job.ask, job.shares):
            return False
        await self._context.record(
            job, job.state, lambda change, job: change.put_job(job.with_control(resize=None))
        )
        return self._context.latest(job).control.resize is None

    async def _apply(self, job: Job, ask: Ask, shares: tuple[Share, ...]) -> Failures:
        requests = {
            share.node: protocol.Change(
                job=job.id, cpus=list(share.cpus), mems=list(share.mems), limits=limits_of(ask)
            )
            for share in shares
        }
        links, timeout = self._context.links, self._context.config.jobs.launch_timeout
        _, failures = await on_each(
            places_of(job), lambda node: links.ask(node, "set", requests[node], timeout)
        )
        return failures

    def _new_share(self, job: Job, share: Share, ask: Ask, pin: tuple[int, ...] | None, now: float) -> Share:
        occupancy, node = self._context.occupancy, self._context.ledger.node(share.node)
        if node is None or node.hardware is None:
            raise CorralError(f"nothing is known of {share.node}")
        left = ask.time and ask.time - (job.run_seconds(now) or 0)
        others = [held for held in occupancy.in_the_way(node.name, now, left, now) if held[0].key != job.key]
        room, own = occupancy.room_beside(node, node.hardware, others), set(share.cpus)
        if ask.mem and ask.mem > max(room.memory, job.ask.mem or 0):
            raise CorralError(
                f"{node.name} has only {format_size(max(0, room.memory))} of memory for job {job.id}"
            )
        if pin is not None:
            cpus = pin
            if taken := set(cpus) - own - room.cpus:
                holders = [other.id for other, held in others if taken.intersection(held.cpus)]
                cause = f"held by {listed_jobs(holders)}" if holders else "not in service"
                raise CorralError(f"CPU {format_cpu_list(taken)} of {node.name} is {cause}")
        elif ask.cpus <= len(own):
            cpus = room.pick(own, ask.cpus)
        elif len(own | room.cpus) < ask.cpus:
            raise CorralError(
                f"{node.name} has only {count_of(len(own | room.cpus), 'CPU')} for job {job.id}"
            )
        else:
            cpus = room.grow(own, ask.cpus)
        if ask.time != job.ask.time and not room.cpus.issuperset(cpus):
            reserved = [o.id for o, held in others if o.state not in ON_NODES and set(held.cpus) & set(cpus)]
            if reserved and (ask.time or 0) > (job.ask.time or float("inf")):
                raise CorralError(f"job {job.id} would run into the reservation of {listed_jobs(reserved)}")
        # Memory nodes that it keeps save moving its pages.
        mems = room.mems(cpus, ask.mem or 0)
        if cpus == share.cpus:
            mems = tuple(sorted({*mems, *share.mems}))
        return replace(share, cpus=cpus, mems=mems)
