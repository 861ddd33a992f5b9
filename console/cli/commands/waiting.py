"""Waiting for a job."""

from backend.api.client import Client
from backend.api.jobs import JobRow, ShowJob, WaitForJob
from backend.config.home import Home
from backend.model.errors import CorralError
from backend.model.jobs import ENDED, JobState
from backend.model.units import format_duration
from console import words
from console.cli.asking import call
from console.cli.command import JOB, JSON, Argument, Options, command
from console.cli.terminal import progress, say
from console.cli.values import one_of, seconds
lazy from console.cli.machine import show_json


def _described(job: JobRow) -> str:
    reason = words.reason(job)
    return f"job {job.id} is {words.job_state(job)}" + (f": {reason}" if reason else "")


def _wait(id: str, state: JobState | None, timeout: float | None) -> JobRow:
    with Client(Home.find()) as client:
        client.socket.settimeout(None if timeout is None else max(timeout, 0.01))
        try:
            return client.call(WaitForJob(id=id, state=state))
        except TimeoutError:
            job = call(ShowJob(id=id)).row
    if job.state in ({state} if state else ENDED):
        return job
    raise CorralError(f"timed out after {format_duration(timeout or 0)}; {_described(job)}")


@command(
    JOB,
    Argument("--state", metavar="STATE", read=one_of(JobState), help="such as running; by default, the end"),
    Argument("--timeout", metavar="SECONDS", read=seconds, help="give up after this long"),
    JSON,
    examples=("corral wait $(corral run -- make)", "corral wait 41 --state running --timeout 60"),
)
def wait(options: Options) -> None:
    """Wait for a job to end, or to reach a state.

    The exit status is 1 on a time-out or once the state cannot come. It is not the job's own.
    """
    with progress(f"waiting for job {options.id} to {f'be {options.state}' if options.state else 'end'}"):
        job = _wait(options.id, options.state, options.timeout)
    if options.json:
        show_json(job)
    else:
        say(_described(job))
