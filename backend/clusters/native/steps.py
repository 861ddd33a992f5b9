"""`corral exec`: further steps inside a running job."""

import asyncio
from collections.abc import AsyncIterator

from backend.api.jobs import Exec, TaskOutput
from backend.clusters.native.admission import check_launch, check_limits
from backend.clusters.native.context import Context, places_of, wrong_state
from backend.clusters.native.terminals import Chunk
from backend.clusters.targets import known_nodes
from backend.model.callers import Caller
from backend.model.errors import CorralError, UsageError
from backend.model.jobs import Job, JobState
from backend.model.nodesets import fold
from backend.model.units import count_of, format_size
from backend.store.change import Change

MAX_TASKS = 1024  # a node
COULD_NOT_RUN = 1


def _checked_nodes(context: Context, job: Job, request: Exec) -> list[str]:
    check_launch(request.launch)
    check_limits(request.mem, request.vmem, request.time)
    if not 1 <= request.tasks <= MAX_TASKS:
        raise UsageError(f"--tasks must be from 1 to {MAX_TASKS}")
    if job.state is not JobState.RUNNING:
        raise wrong_state(job, "Running")
    if not places_of(job):
        raise CorralError(f"job {job.id} is a noop job, which runs nothing")
    if request.cpus is not None and not 1 <= request.cpus <= job.ask.cpus:
        raise CorralError(
            f"job {job.id} has {count_of(job.ask.cpus, 'CPU')} a node: --cpus must be from 1 to that"
        )
    if request.mem and job.ask.mem and request.mem > job.ask.mem:
        raise CorralError(f"job {job.id} has only {format_size(job.ask.mem)} a node: give a smaller --mem")
    nodes = known_nodes(context.ledger, request.on) if request.on else job.nodes[:1]
    if outside := set(nodes) - set(job.nodes):
        raise CorralError(f"job {job.id} is on {fold(job.nodes)}, not on {fold(outside)}")
    return nodes


async def run_step(context: Context, caller: Caller, job: Job, request: Exec) -> AsyncIterator[TaskOutput]:
    job = await context.launched(job)
    nodes = _checked_nodes(context, job, request)

    def number_step(change: Change) -> int:
        latest = change.job(job.key) or job
        if latest.state is not JobState.RUNNING:
            raise wrong_state(latest, "Running")
        step = latest.control.steps + 1
        change.put_job(latest.with_control(steps=step))
        message = f"step {step}: {count_of(request.tasks * len(nodes), 'task')} on {fold(nodes)}"
        change.event("STEP_STARTED", message, job=latest, actor=caller.name)
        return step

    step = await context.ledger.commit(number_step)
    outputs: asyncio.Queue[TaskOutput | None] = asyncio.Queue(maxsize=16)

    async def run_on(index: int, node: str) -> None:
        running = set(range(index * request.tasks, (index + 1) * request.tasks))
        args = {
            "job": job.id,
            "step": step,
            "tasks": sorted(running),
            "total_tasks": request.tasks * len(nodes),
            "launch": request.launch,
            "cpus": request.cpus,
            "limits": {"mem": request.mem, "vmem": request.vmem, "time": request.time},
        }
        reason = "it ended without an exit status"
        try:
            async with context.links.fleet.stream(node, "exec", args, type=Chunk) as stream:
                async for chunk in stream:
                    if chunk.exit_status is not None:
                        running.discard(chunk.task)
                    await outputs.put(chunk.from_node(node))
        except CorralError as error:
            reason = str(error)
        for task in sorted(running):
            await outputs.put(TaskOutput(node=node, task=task, exit_status=COULD_NOT_RUN, reason=reason))
        await outputs.put(None)

    runs = [context.background.spawn(run_on(index, node)) for index, node in enumerate(nodes)]
    try:
        for _ in runs:
            while output := await outputs.get():
                yield output
    finally:
        for run in runs:
            run.cancel()
