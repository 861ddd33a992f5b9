"""How values are worded, in the console and the CLI alike. An unknown value is a dash, never a zero."""

import signal
import time
from collections.abc import Sequence

from backend.api.jobs import Efficiency, JobRow
from backend.api.nodes import NodeRow
from backend.model.jobs import JobState
from backend.model.nodes import NodeState
from backend.model.nodesets import fold
from backend.model.units import format_duration, format_size

UNKNOWN = "-"

# Each state has a sign of its own, so that states can be told apart without colour.
JOB_SIGNS = {
    JobState.WAITING: "○",
    JobState.HOLD: "◇",
    JobState.LAUNCHING: "◔",
    JobState.RUNNING: "●",
    JobState.SUSPENDED: "‖",
    JobState.RESUMING: "◑",
    JobState.FINISHING: "◕",
    JobState.TERMINATED: "✓",
    JobState.ERROR: "✗",
}
NODE_SIGNS = {NodeState.ALIVE: "●", NodeState.SUSPECTED: "?", NodeState.ABSENT: "○", NodeState.DEAD: "✗"}
DRAINED_SIGN = "▽"

FLAG_MEANINGS = {
    "idle": "holds CPUs but uses almost none",
    "underused": "uses under half of its CPUs",
    "near-limit": "is close to its memory limit",
    "at-limit": "has reached its memory limit",
    "unbalanced": "works much harder on some nodes than on others",
}


def size(value: float | None) -> str:
    return UNKNOWN if value is None else format_size(value)


def cores(value: float | None) -> str:
    if value is None:
        return UNKNOWN
    return f"{value:.2f}" if value < 9.995 else f"{value:.1f}" if value < 99.95 else f"{value:.0f}"


def percent(fraction: float | None) -> str:
    return UNKNOWN if fraction is None else f"{fraction:.0%}"


def duration(seconds: float | None) -> str:
    return UNKNOWN if seconds is None else format_duration(max(0, round(seconds)))


def moment(when: float | None) -> str:
    """Local time: `14:05:09` today, `Mar 04 14:05` on another day."""
    if when is None:
        return UNKNOWN
    local = time.localtime(when)
    return time.strftime("%H:%M:%S" if local[:3] == time.localtime()[:3] else "%b %d %H:%M", local)


def timestamp(when: float | None) -> str:
    return UNKNOWN if when is None else time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(when))


def quantity(value: float | None, unit: str) -> str:
    """A value of a metric, in the metric's unit."""
    if value is None:
        return UNKNOWN
    per = "/s" if unit.endswith("/s") else ""
    if unit.startswith("bytes"):
        return size(value) + per
    if unit == "cores":
        return cores(value)
    number = f"{value:,.0f}" if 100 <= abs(value) < 1e9 else f"{value:.3g}"
    return number + ("%" if unit == "percent" else per)


def node_set(names: Sequence[str]) -> str:
    return fold(names) or UNKNOWN


def job_state(job: JobRow) -> str:
    """`Running`, or with an attached scheduler's own word where it says more: `Error (TIMEOUT)`."""
    return _with_own_word(job.state.value, job.scheduler_state)


def node_state(node: NodeRow) -> str:
    """`Alive`, `Suspected, healing`, `Alive, drained (idle+drain)`."""
    parts = [node.state.value, *["drained"] * node.drained, *["healing"] * node.healing]
    return _with_own_word(", ".join(parts), node.scheduler_state)


def _with_own_word(state: str, own: str | None) -> str:
    return f"{state} ({own})" if own and own.lower() != state.lower() else state


def reason(job: JobRow) -> str:
    """Nothing where it only repeats the state."""
    return "" if job.reason.lower() == job.state.lower() else job.reason


def telling_flags(job: JobRow) -> list[str]:
    """Without those that another implies. Nor is `underused` news of a job that could not ask for less."""
    implied = {"underused": "idle", "near-limit": "at-limit"}
    telling = [flag for flag in job.flags if implied.get(flag) not in job.flags]
    return [flag for flag in telling if flag != "underused" or job.cpus > 1]


def flags(job: JobRow) -> str:
    return " ".join((*telling_flags(job), *["stale"] * job.stale))


def exit_status(status: int | None) -> str:
    """`0`, `137 (SIGKILL)`."""
    if status is None:
        return UNKNOWN
    return f"{status} ({signal_name(status - 128)})" if 128 < status < 160 else str(status)


def signal_name(number: int) -> str:
    return next((known.name for known in signal.Signals if known == number), f"signal {number}")


def efficiency(used: Efficiency) -> str:
    """`CPU 93%, memory 12%, time 40% of what it asked for`."""
    fractions = {"CPU": used.cpu, "memory": used.mem, "time": used.time}
    known = [f"{name} {percent(value)}" for name, value in fractions.items() if value is not None]
    return f"{', '.join(known)} of what it asked for" if known else UNKNOWN
