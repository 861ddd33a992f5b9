"""What agents report of their jobs: an exit, a limit, a notice. Each is applied exactly once."""

import signal
import time
from typing import Annotated, Literal

from msgspec import Meta, Struct

from backend.clusters.native.clocks import Clocks
from backend.clusters.native.consequences import begin_ending, mark_running
from backend.fleet.reports import Report
from backend.model.jobs import ENDED, ON_NODES, STARTED, Job, JobState, Pauses, pauses_until
from backend.store.change import Change
from backend.store.ledger import Ledger

_SIGNAL_NAMES = {128 + number: number.name for number in signal.Signals}


class JobReport(Struct):
    job: str
    what: Literal["exited", "killed", "paused", "overdue", "notice"]
    event: Annotated[str, Meta(pattern=r"^[A-Z_]{1,64}\Z")] | None = None
    message: str = ""
    exit_status: Annotated[int, Meta(ge=0, le=255)] | None = None
    age: float = 0


def _exit_reason(status: int | None) -> str:
    name = _SIGNAL_NAMES.get(status or 0)
    return f"exited with status {status}" + (f" ({name})" if name else "")


async def take_report(ledger: Ledger, clocks: Clocks, node: str, report: Report[JobReport]) -> None:
    if report.body.what == "overdue":
        if (late := ledger.job_with_id(report.body.job)) and node in late.nodes[1:]:
            clocks.overdue(late, node)
        return
    mark = f"reports/{node}"

    def decide(change: Change) -> None:
        stream, seq = change.marked(mark) or ("", 0)
        if stream == report.stream and report.seq <= seq:
            return
        known = ledger.job_with_id(report.body.job)
        job = known and change.job(known.key)
        if job and node in job.nodes and job.state in ON_NODES | ENDED:
            change.mark(mark, [report.stream, report.seq])
            happened = report.received - max(0, report.body.age)
            _apply(
                change, node, job, report.body, min(time.time(), max(happened, job.started or job.submitted))
            )

    await ledger.commit(decide)


def _paused_since(pauses: Pauses, moment: float) -> Pauses:
    """Several nodes may each pause a job, and be heard of in any order."""
    if pauses and pauses[-1][1] is None:
        pauses, moment = pauses[:-1], min(moment, pauses[-1][0])
    return (*pauses, (max([moment, *(stop or 0 for _, stop in pauses[-1:])]), None))


def _apply(change: Change, node: str, job: Job, report: JobReport, happened: float) -> None:
    first = node == job.shares[0].node
    if report.what == "exited" and not first:
        return
    if report.what != "exited":
        change.event(report.event or "NODE_NOTICE", report.message, job=job, nodes=[node], time=happened)
    if report.what == "notice":
        if report.event == "LIMIT_WARNING":
            change.notify_owner(job, "Jobs over a limit", f"job {job.id} ({job.name}): {report.message}")
        return
    if job.state is JobState.LAUNCHING:
        job = mark_running(change, job, change.now - happened)
    if job.state not in STARTED:
        return
    if report.what == "paused":
        advice = f"raise it with `corral set {job.id} --mem SIZE`, then `corral resume {job.id}`"
        change.put_job(
            job.with_control(at_limit=True, resume_at=None),
            reason=f"{report.message}; {advice}",
            pauses=_paused_since(job.pauses, happened),
        )
        text = f"job {job.id} ({job.name}) of {job.user}: {report.message}; {advice}"
        change.notify("Jobs paused at a limit", text, job=job)
        change.notify_owner(job, "Jobs paused at a limit", text)
        return
    killed = report.what == "killed"
    job = change.put_job(
        job.with_control(killed=killed),
        exit_status=report.exit_status if first else None,
        ended=happened,
        pauses=pauses_until(job.pauses, happened),
    )
    if killed:
        begin_ending(change, job, JobState.ERROR, report.message)
    elif report.exit_status is None:
        begin_ending(change, job, JobState.ERROR, report.message or "its exit status was lost")
    else:
        begin_ending(change, job, JobState.TERMINATED, _exit_reason(report.exit_status))
