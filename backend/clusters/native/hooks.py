"""The site's commands that run on the server around a job."""

from typing import NamedTuple

from backend.agent.commands import run_command
from backend.model.jobs import Job
from backend.model.nodesets import fold
from backend.model.units import format_duration
from backend.tasks import in_own_thread

_CANNOT_RUN = (126, 127)


class HookFailure(NamedTuple):
    timed_out: bool
    could_not_run: bool
    message: str


async def run_hook(name: str, command: str | None, timeout: float, job: Job) -> HookFailure | None:
    """The job's id is `$1`; what its user wrote is only ever in the environment."""
    if command is None:
        return None
    environment = {
        "CORRAL_JOB_ID": job.id,
        "CORRAL_JOB_NAME": job.name,
        "CORRAL_JOB_USER": job.user,
        "CORRAL_JOB_NODES": fold(job.nodes),
    }
    argv = ["/bin/sh", "-c", command, name, job.id]
    result = await in_own_thread(lambda: run_command(argv, timeout, environment=environment))
    if result.exit_status == 0:
        return None
    what = (
        f"timed out after {format_duration(timeout)}" if result.timed_out else f"exited {result.exit_status}"
    )
    said = f": {result.text[-300:]}" if result.text else ""
    return HookFailure(result.timed_out, result.exit_status in _CANNOT_RUN, f"the {name} {what}{said}")
