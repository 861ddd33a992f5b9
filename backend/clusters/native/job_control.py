"""What a person can do to one job. Each action returns once the nodes have confirmed it."""

import signal

from backend.api.jobs import JobAction
from backend.api.request import Outcome
from backend.clusters.native.admission import must_have_room
from backend.clusters.native.consequences import kill, raise_event, resubmit
from backend.clusters.native.context import Context, places_of, wrong_state
from backend.clusters.native.links import describe, on_each
from backend.clusters.native.resize import Resizer
from backend.clusters.native.suspension import WAITS, Suspension
from backend.model.callers import Caller
from backend.model.errors import CorralError, UsageError
from backend.model.jobs import ENDED, FROZEN, ON_NODES, QUEUED, STARTED, Job, JobState
from backend.model.nodesets import fold
from backend.store.change import Change


class JobControl:
    def __init__(self, context: Context, suspension: Suspension, resizer: Resizer) -> None:
        self._context = context
        self._verbs = {
            "suspend": lambda caller, job, action: suspension.suspend(job, caller.name, action.duration),
            "resume": self._resume,
            "hold": self._hold,
            "kill": self._kill,
            "requeue": self._requeue,
            "signal": self._signal,
            "set": resizer.resize,
        }

    async def act(self, caller: Caller, job: Job, action: JobAction) -> Outcome:
        try:
            return Outcome(job.id, True, await self._verbs[action.verb](caller, job, action))
        except CorralError as error:
            return Outcome(job.id, False, str(error).removeprefix(f"job {job.id} "))

    async def _hold(self, caller: Caller, job: Job, action: JobAction) -> str:
        def decide(change: Change) -> str:
            latest = change.job(job.key) or job
            if latest.state not in QUEUED:
                hint = ": an admin can pause it with `corral suspend`" if latest.state in STARTED else ""
                raise CorralError(f"{wrong_state(latest, 'Waiting')}{hint}")
            if latest.control.held_by_admin and not caller.admin:
                return latest.reason
            reason = f"held by {caller.name}"
            raise_event(change, "HOLD_WAITING_JOB", reason, job=latest, actor=caller.name)
            latest = (change.job(job.key) or job).with_control(held_by_admin=caller.admin, resume_at=None)
            return change.put_job(latest, reason=reason).reason

        return await self._context.ledger.commit(decide)

    async def _resume(self, caller: Caller, job: Job, action: JobAction) -> str:
        context = self._context

        def decide(change: Change) -> JobState:
            latest = change.job(job.key) or job
            if latest.state in FROZEN or latest.control.held_by_admin:
                caller.must_be_admin("lift an admin's hold or a suspension")
            if latest.state in (JobState.SUSPENDED, JobState.HOLD):
                word = "released" if latest.state is JobState.HOLD else "resumed"
                raise_event(change, "RESUME_JOB", f"{word} by {caller.name}", job=latest, actor=caller.name)
            elif latest.state not in (JobState.RESUMING, JobState.RUNNING):
                raise wrong_state(latest, "Suspended or on Hold")
            return latest.state

        if job.state is JobState.RUNNING and job.control.at_limit:
            raise CorralError(f"is still being paused: {job.reason}")
        before = await context.ledger.commit(decide)
        if before not in FROZEN:
            return "released" if before is JobState.HOLD else "is already running"
        job = await context.ledger.wait_for(
            job.key, lambda job: job.state is not JobState.RESUMING or job.reason.startswith(WAITS)
        )
        if job.state is JobState.SUSPENDED and not job.control.at_limit:
            raise CorralError(job.reason)
        return f"is Resuming: {job.reason}" if job.state is JobState.RESUMING else "resumed"

    async def _end(self, caller: Caller, job: Job, word: str) -> Job:
        def decide(change: Change) -> None:
            latest = change.job(job.key) or job
            if latest.state in ENDED:
                raise CorralError(f"has already ended: {latest.reason}")
            if word == "requeued" and latest.state in FROZEN:
                caller.must_be_admin("requeue a suspended job")
            kill(change, latest, f"{word} by {caller.name}", caller.name, requeue=word == "requeued")

        await self._context.ledger.commit(decide)
        job = await self._context.ledger.wait_for(job.key, lambda _: False)
        if unclean := job.control.unclean:
            raise CorralError(
                f"has ended, but may have processes left on {fold(unclean)}: "
                f"see `corral events --job {job.id}`"
            )
        return job

    async def _kill(self, caller: Caller, job: Job, action: JobAction) -> str:
        await self._end(caller, job, "killed")
        return "killed"

    async def _requeue(self, caller: Caller, job: Job, action: JobAction) -> str:
        context = self._context
        if job.state in QUEUED:
            raise CorralError(f"is {job.state}, so it has not run yet")
        if job.ask.interactive:
            raise CorralError("is interactive, and a new run would have no terminal")
        if job.queue not in (queue.name for queue in context.config.queues):
            raise CorralError(f"was in queue {job.queue}, which no longer exists")
        if job.ask.borrow or job.ask.on_limit == "warn":
            caller.must_be_admin("requeue a job that has --borrow or --on-limit warn")
        if job.state in ON_NODES:
            await self._context.must_be_reachable(job)
            return f"requeued as job {(await self._end(caller, job, 'requeued')).resubmitted_as}"
        if await context.ledger.launch_of(job) is None:
            raise CorralError("ended so long ago that its command is no longer stored")
        doubtful = [name for name in job.control.unclean if not context.is_given_up(name)]
        try:
            await self._context.must_be_reachable(job, doubtful)
        except CorralError as error:
            raise CorralError(
                f"{error}; it may still run there, unless an admin sets the node Dead"
            ) from None

        def decide(change: Change) -> Job:
            latest = change.job(job.key) or job
            if latest.resubmitted_as:
                raise CorralError(f"was already resubmitted as job {latest.resubmitted_as}")
            must_have_room(context.ledger, caller)
            change.event("JOB_REQUEUED", f"requeued by {caller.name}", job=latest, actor=caller.name)
            return resubmit(change, latest)

        return f"requeued as job {(await context.ledger.commit(decide)).id}"

    async def _signal(self, caller: Caller, job: Job, action: JobAction) -> str:
        context, number = self._context, action.signal
        if number is None or number not in signal.valid_signals():
            raise UsageError(f"{number} is not a signal")
        job = await context.launched(job)
        if job.state is not JobState.RUNNING or not places_of(job):
            raise wrong_state(job, "Running") if places_of(job) else CorralError("has no processes")
        name = next((known.name for known in signal.Signals if known == number), f"signal {number}")
        await context.ledger.commit(
            lambda change: change.event("JOB_SIGNALLED", name, job=job, actor=caller.name)
        )
        # Never sent twice: a signal is the one request that is not idempotent.
        _, failures = await on_each(
            job.nodes,
            lambda node: context.links.fleet.call(node, "signal", {"job": job.id, "signal": number}),
        )
        if failures and context.latest(job).state in STARTED:
            raise CorralError(f"did not get {name} everywhere: {describe(failures)}")
        return f"sent {name}"
