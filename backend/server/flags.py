"""What a job's last minute says about it."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

from backend.model.jobs import FROZEN, STARTED, Job, JobState
from backend.server.series import GAP, present

WINDOW = 60  # seconds looked at
SHORTEST = 30  # samples needed to judge a job's use of CPUs
IDLE_CORES = 0.05  # a node
NEAR = 0.9
HORIZON = 3600
_SHORTEST_TREND = 12
_BUSY = 0.25  # of its CPUs, which a node must use for the others to count as lagging


def running_since(job: Job) -> float | None:
    """When it last started or resumed: time spent suspended is not idleness."""
    if job.state is not JobState.RUNNING or job.started is None:
        return None
    return (job.pauses[-1][1] if job.pauses else None) or job.started


def cpu_flags(job: Job, cores: Mapping[str, Sequence[float]]) -> tuple[str, ...]:
    """`cores` has each second of the window, for each node on which the job has processes."""
    means = {}
    for node, values in cores.items():
        known = present(values)
        if len(known) < SHORTEST:
            return ()
        means[node] = sum(known) / len(known)
    if not means:
        return ()
    if max(means.values()) < IDLE_CORES:
        return "idle", "underused"
    flags = ["underused"] if sum(means.values()) < job.cpu_count / 2 else []
    if len(job.shares) > 1:
        loads = [means.get(share.node, 0) / (len(share.cpus) or job.ask.cpus) for share in job.shares]
        if max(loads) >= _BUSY and min(loads) < max(loads) / 2:
            flags.append("unbalanced")
    return tuple(flags)


def memory_flags(job: Job, fullest: int | None) -> tuple[str, ...]:
    limit = job.ask.mem
    if not limit or fullest is None or fullest < NEAR * limit or job.state not in STARTED:
        return ()
    paused = job.state in FROZEN and job.ask.on_limit == "suspend"
    return ("at-limit",) if paused or fullest >= limit else ("near-limit",)


def seconds_to_limit(mem: Sequence[float], limit: int) -> float | None:
    """Only for growth that goes on through the whole window: one step, or a ramp that has ended, is none."""
    begin = next((index for index, value in enumerate(mem) if value != GAP), len(mem))
    quarter = (len(mem) - begin) // 4
    if 4 * quarter < _SHORTEST_TREND:
        return None
    tops = [max(mem[len(mem) - back * quarter :][:quarter]) for back in (4, 3, 2, 1)]
    rises = [later - earlier for earlier, later in pairwise(tops)]
    if GAP in tops or min(rises) <= 0 or min(rises) < max(rises) / 4 or tops[-1] >= limit:
        return None
    lately = max(mem[-max(2, quarter // 2) :])
    if lately < tops[-1]:
        return None
    return (limit - lately) / (sum(rises) / (3 * quarter))


def forecast(job: Job, mem: Sequence[Sequence[float]], now: float) -> str | None:
    """`mem` has each second of the window, for each node."""
    limit = job.ask.mem
    if not limit:
        return None
    left = min(filter(None, (seconds_to_limit(values, limit) for values in mem)), default=HORIZON)
    if left >= HORIZON or (job.ask.time and left > job.ask.time - (job.run_seconds(now) or 0)):
        return None
    about = f"{max(5, 5 * round(left / 5))} s" if left < 55 else f"{round(left / 60)} min"
    return f"reaches its memory limit in about {about}"
