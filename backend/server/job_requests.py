"""Submitting, waiting for and acting on jobs."""

from collections.abc import AsyncIterator, Callable

from msgspec.structs import replace

from backend.api.jobs import ActOnJobs, Attach, Exec, JobAction, JobRow, Submit, TaskOutput, WaitForJob
from backend.api.request import Outcome
from backend.clusters.base import Cluster
from backend.model.callers import Caller
from backend.model.errors import CorralError, UsageError
from backend.model.jobs import ENDED, ON_NODES, QUEUED, STARTED, Job, JobState
from backend.model.units import MAX_CPU, MAX_DURATION
from backend.server.allowance import paced
from backend.server.routes import Call, Routes
from backend.server.rows import Rows
from backend.store.ledger import Ledger, no_such_job

MAX_IDS = 200_000
MAX_IDS_LENGTH = 4 << 20


def _names_of(action: JobAction) -> list[str]:
    """As `Session.refusals` knows it."""
    parts = {
        "suspend-for": action.duration,
        "set-mem": action.mem,
        "set-cpus": action.cpus or action.pin,
        "set-time": action.time,
    }
    return [action.verb, *(name for name, value in parts.items() if value)]


def _cannot_come(job: Job, state: JobState, *, may_return: bool) -> bool:
    if job.state in ENDED or job.state is JobState.FINISHING:
        return job.state in ENDED or state not in ENDED
    left_behind = (state in QUEUED and job.state in ON_NODES) or (
        state is JobState.LAUNCHING and job.state in STARTED
    )
    return left_behind and not may_return


class _Inputs:
    """Unlike a generator, it can be read again after a reader was cancelled."""

    def __init__(self, call: Call) -> None:
        self._queue = call.inputs

    def __aiter__(self) -> _Inputs:
        return self

    async def __anext__(self) -> object:
        return await self._queue.get()


class JobRequests:
    def __init__(
        self, ledger: Ledger, cluster: Cluster, rows: Rows, select: Callable[[Caller, str], list[Job]]
    ) -> None:
        self._ledger = ledger
        self._cluster = cluster
        self._rows = rows
        self._select = select

    def routes(self) -> Routes:
        return {
            Submit: self._submit,
            WaitForJob: self._wait,
            ActOnJobs: self._act,
            Exec: self._exec,
            Attach: self._attach,
        }

    async def _own_job(self, caller: Caller, id: str) -> Job:
        job = await self._cluster.visible_job(caller, id)
        _must_own(caller, job)
        return job

    async def _submit(self, call: Call, request: Submit) -> AsyncIterator[JobRow]:
        self._cluster.must_allow(call.caller, "run")
        yield self._rows.job(await self._cluster.submit(call.caller, request))

    async def _wait(self, call: Call, request: WaitForJob) -> AsyncIterator[JobRow]:
        job, state = await self._cluster.visible_job(call.caller, request.id), request.state
        may_return = self._cluster.kind != "native"  # a scheduler requeues under the same id

        def settled(job: Job) -> bool:
            return state is not None and (
                job.state is state or _cannot_come(job, state, may_return=may_return)
            )

        if job.state not in ENDED:
            job = await self._ledger.wait_for(job.key, settled)
        if state not in (None, job.state):
            raise CorralError(f"job {job.id} will never be {state}: it is {job.state} ({job.reason})")
        yield self._rows.job(job)

    async def _act(self, call: Call, request: ActOnJobs) -> AsyncIterator[Outcome]:
        caller, action, cluster = call.caller, request.action, self._cluster
        cluster.must_allow(caller, *_names_of(action))
        self._ledger.must_be_writable()
        if bool(request.ids) == (request.where is not None) or len(request.ids) > MAX_IDS:
            raise UsageError(f"give either job ids (at most {MAX_IDS:,}) or --where FILTER")
        if action.duration is not None and not 0 < action.duration <= MAX_DURATION:
            raise UsageError("--for must be more than zero, and at most 100 years")
        if action.pin:
            if len(action.pin) > MAX_CPU + 1:
                raise UsageError(f"--pin lists at most {MAX_CPU + 1:,} CPUs")
            action = replace(action, pin=tuple(sorted(set(action.pin))))
        jobs: dict[str, Job] = {}  # by id: the tasks of a folded array share a key
        if request.where is not None:
            jobs = {job.id: job for job in self._select(caller, request.where) if caller.owns(job.uid)}
            if not jobs:
                raise CorralError(
                    f"no unfinished job{'' if caller.admin else ' of yours'} matches that filter"
                )
        length = 0
        async for id in paced(dict.fromkeys(request.ids)):
            if length > MAX_IDS_LENGTH:
                raise UsageError(
                    f"with their tasks written out, the ids have at most {MAX_IDS_LENGTH:,} characters"
                )
            try:
                for job in await cluster.find_jobs(id):
                    if not cluster.may_see(caller, job):
                        raise no_such_job(id)
                    _must_own(caller, job)
                    jobs[job.id] = job
                    length += len(job.id)
            except CorralError as error:
                yield Outcome(id[:40], False, str(error).removeprefix(f"job {id} "))
        if jobs:
            async for outcome in cluster.act_on_jobs(caller, list(jobs.values()), action):
                yield outcome

    async def _exec(self, call: Call, request: Exec) -> AsyncIterator[TaskOutput]:
        self._cluster.must_allow(call.caller, "exec")
        job = await self._own_job(call.caller, request.id)
        async for output in self._cluster.run_step(call.caller, job, request):
            yield output

    async def _attach(self, call: Call, request: Attach) -> AsyncIterator[TaskOutput]:
        job = await self._own_job(call.caller, request.id)
        async for output in self._cluster.attach(call.caller, job, request.size, _Inputs(call)):
            yield output


def _must_own(caller: Caller, job: Job) -> None:
    if not caller.owns(job.uid):
        raise CorralError(f"job {job.id} belongs to {job.user}: only its owner or an admin may do that")
