"""Lets the server bring the clocks of a job's nodes into agreement. See `Clock` in the protocol."""

from __future__ import annotations

from ..protocol import Clock
from .job import Job
from .limits import Breach


def read(job: Job) -> Clock:
    record = job.record
    if record.verdict and record.verdict[0] == "WALLTIME":
        return Clock(ran=record.elapsed(), state="expired")
    if job.is_doomed() or job.command_has_exited:
        return Clock(ran=record.elapsed(), state="over")
    return Clock(ran=record.elapsed(), state="paused" if record.paused else "running")


def correct(job: Job, ran: float, release: bool) -> None:
    with job.lock:
        job.require_live()
        record = job.record
        overdue, record.overdue = record.overdue, False
        record.set_clock(ran)
        if overdue:
            job.limiter.ignored.discard("time")
            if release:
                job.thaw()
        job.run_clock()
        record.save()


def expire(job: Job) -> None:
    with job.lock:
        record, limit = job.record, job.record.limits["time"]
        if job.is_doomed() or not record.overdue or limit is None:
            return
        breach = Breach("time", limit, record.elapsed())
        record.verdict = breach.event, breach.describe(job.host.node)
        record.save()
        job.thaw()
    job.host.loop.in_thread(job.execute_verdict, True)
