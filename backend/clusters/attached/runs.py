"""How a sighting changes a job's record. No I/O."""

from msgspec.structs import replace

from backend.clusters.attached.scheduler import Sighting
from backend.model.jobs import ENDED, FROZEN, QUEUED, Job, JobState, Pauses, pauses_until

_CLOCK_SLACK = 3.0  # schedulers count whole seconds, and a listing takes time


def is_new_run(known: Job, listed: Job) -> bool:
    """Whether the id now stands for another run: after a requeue, or used again."""
    if listed.user != known.user:
        return True
    if known.state not in ENDED and known.started is None:
        return False
    if listed.state is JobState.FINISHING and known.state not in ENDED:
        return False  # Slurm counts a requeue while the old run is still being cleaned up
    if listed.state in QUEUED and known.started is not None:
        return True
    return listed.submitted != known.submitted or listed.run > known.run


def updated(known: Job | None, sighting: Sighting, key: int, now: float) -> Job:
    """The sighting, with what only corral knows of that run."""
    job = replace(sighting.job, key=key)
    if known and known.started is not None and job.state is JobState.FINISHING:
        job = replace(job, started=known.started, run=known.run, submitted=known.submitted)
    if known:
        # A job that is ending lists only the nodes that have not finished.
        ending = job.state in ENDED or job.state is JobState.FINISHING
        kept = known.shares and (ending or (known.nodes == job.nodes and not job.shares[0].cpus))
        job = replace(
            job,
            shares=known.shares if kept else job.shares,
            started=job.started or (known.started if ending else None),
            control=known.control,
            usage=known.usage,
        )
    if sighting.ran is None or job.started is None:
        return job
    job = replace(job, pauses=_followed(known.pauses if known else (), job, now))
    if job.state is JobState.FINISHING:
        return job
    return replace(job, pauses=_corrected(job, sighting.ran, sighting.seen))


def _followed(pauses: Pauses, job: Job, now: float) -> Pauses:
    paused = bool(pauses) and pauses[-1][1] is None
    if job.state in FROZEN:
        return pauses if paused else (*pauses, (now, None))
    return pauses_until(pauses, job.ended or now) if paused or job.ended else pauses


def _corrected(job: Job, ran: float, seen: float) -> Pauses:
    """Makes up for pauses that began or ended unseen, so that the run time is the scheduler's."""
    pauses, end = job.pauses, job.ended or seen
    excess = (job.run_seconds(seen) or 0) - ran
    if abs(excess) <= _CLOCK_SLACK:
        return pauses
    if not pauses:
        return ((end - excess, end),) if excess > 0 else ()
    start, stop = pauses[-1]
    if stop is None:
        return (*pauses[:-1], (min(start - excess, end), None))
    if excess > 0:
        return (*pauses, (end - excess, end))
    return (*pauses[:-1], (start, max(start, stop + excess)))
