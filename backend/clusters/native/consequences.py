"""Applies the event rules to the record. Nothing here touches a node: the supervisor follows the record."""

from collections.abc import Iterable

from msgspec.structs import replace

from backend.clusters.native.admission import output_path, waiting_reason
from backend.model.callers import SYSTEM
from backend.model.events import Event
from backend.model.jobs import ENDED, ON_NODES, Control, Job, JobState
from backend.model.nodes import NodeState
from backend.model.nodesets import fold
from backend.model.rules import RESUBMITTED, Facts, Ruling, guarded
from backend.store.change import Change

ENDINGS = {JobState.TERMINATED: "SWITCH_INTO_TERMINATE_STATE", JobState.ERROR: "SWITCH_INTO_ERROR_STATE"}


def facts_of(job: Job | None, nodes: Iterable[str], now: float, *, cleaned_up: bool = False) -> Facts:
    if job is None:
        return Facts(event_nodes=tuple(nodes))
    return Facts(
        state=job.state,
        job_nodes=tuple(job.nodes) if job.state in ON_NODES or job.state in ENDED else (),
        event_nodes=tuple(nodes),
        reservation=job.ask.at is not None,
        interactive=job.ask.interactive,
        resubmitted=job.resubmitted_as is not None,
        job_type=job.ask.type,
        exit_status=job.exit_status,
        ran_seconds=job.run_seconds(now) or 0,
        killed=job.control.killed,
        command_started=job.control.start_sent,
        tries=job.control.tries,
        cleaned_up=cleaned_up,
    )


def raise_event(
    change: Change,
    type: str,
    message: str,
    *,
    job: Job | None = None,
    nodes: Iterable[str] = (),
    actor: str = SYSTEM,
    cleaned_up: bool = False,
) -> Event:
    """Logs an event and applies its ruling. `message` is also the reason of what it changes."""
    job = job and (change.job(job.key) or job)
    facts = facts_of(job, nodes, change.now, cleaned_up=cleaned_up)
    event = change.event(type, message, job=job, nodes=facts.event_nodes or facts.job_nodes, actor=actor)
    ruling = guarded(type, facts)
    if job:
        job = _move(change, job, ruling, message)
    about = f"job {job.id}: {message}" if job else message
    for name in ruling.suspected:
        change.give_verdict(name, ruling.source, NodeState.SUSPECTED, f"{type}: {about}", actor)
    if ruling.suspected:
        change.notify("Suspected nodes", f"{type}: {about}", nodes=ruling.suspected, job=job)
        if "LOG_SUSPECTED" in ruling.new_events:
            change.event("LOG_SUSPECTED", f"suspected after {type}", job=job, nodes=ruling.suspected)
    if ruling.stop_queues:
        _stop_queues(change, f"{type}: {about}")
    if job and ruling.resubmit:
        again = resubmit(change, job, tries=1 if type in ENDINGS.values() else job.control.tries + 1)
        change.event(RESUBMITTED, f"resubmitted as job {again.id} after {type}", job=job)
    if job and ruling.notify_user:
        change.notify_owner(job, "Jobs asked to stop", f"job {job.id} ({job.name}): {message}")
    return event


def _move(change: Change, job: Job, ruling: Ruling, reason: str) -> Job:
    state = ruling.new_state
    if state is None or state is job.state:
        return job
    if ruling.clean_up_first:
        return begin_ending(change, job, state, reason)
    if state in ENDED:
        change.notify_owner(job, "Jobs ended", f"job {job.id} ({job.name}) is {state}: {reason}")
        return change.move_job(job, state, reason, shares=job.shares if job.state in ON_NODES else ())
    if state in (JobState.WAITING, JobState.RESUMING):
        job = job.with_control(held_by_admin=False, resume_at=None, at_limit=False)
    return change.move_job(job, state, waiting_reason(job.ask) if state is JobState.WAITING else reason)


def begin_ending(change: Change, job: Job, state: JobState, reason: str) -> Job:
    """The job is Finishing, with its CPUs, until its nodes are clean. The first failure is its reason."""
    if job.control.ending in (ENDINGS[JobState.ERROR], ENDINGS[state]):
        return job
    return change.move_job(
        job.with_control(ending=ENDINGS[state], resume_at=None), JobState.FINISHING, reason
    )


def kill(change: Change, job: Job, reason: str, actor: str, *, requeue: bool = False) -> None:
    """A job that is already on its way out keeps its own ending, but is not run again."""
    job = change.put_job(job.with_control(killed=True, requeue=requeue))
    raise_event(change, "FRAG_JOB_REQUEST", reason, job=job, actor=actor)
    if job.state not in ON_NODES:
        raise_event(change, ENDINGS[JobState.ERROR], reason, job=job, actor=actor)
    elif job.state is not JobState.FINISHING:
        begin_ending(change, job, JobState.ERROR, reason)


def mark_running(change: Change, job: Job, age: float = 0) -> Job:
    if job.state is not JobState.LAUNCHING:
        return job
    change.event("JOB_STARTED", f"runs on {fold(job.nodes)}", job=job, nodes=job.nodes)
    return change.move_job(job, JobState.RUNNING, "running", started=change.now - age)


def resubmit(change: Change, job: Job, *, tries: int = 1) -> Job:
    """A copy of the job at the back of its queue."""
    key, control = change.new_job_key(), job.control
    ask = replace(job.ask, at=None)
    again = Job(
        key=key,
        id=str(key),
        name=job.name,
        user=job.user,
        uid=job.uid,
        queue=job.queue,
        state=JobState.WAITING,
        reason=waiting_reason(ask),
        submitted=change.now,
        ask=ask,
        command=job.command,
        directory=job.directory,
        output=output_path(str(key), job.directory, control.output_template, ask),
        control=Control(gid=control.gid, tries=tries, output_template=control.output_template),
    )
    change.launches[key] = change.launches.get(job.key, job.key)
    change.put_job(job, resubmitted_as=again.id)
    change.event("JOB_SUBMITTED", f"a new run of job {job.id}", job=again)
    return change.put_job(again)


def _stop_queues(change: Change, reason: str) -> None:
    for queue in change.all_queues():
        if queue.started:
            change.put_queue(queue, started=False, reason=reason)
    change.event("QUEUES_STOPPED", f"{reason}; start them with `corral queue start`")
    change.notify("Queues stopped", f"{reason}\nFix it, then run `corral queue start`.")
