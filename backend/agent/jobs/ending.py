"""Ends a job: kills what is left, counts what it used, and removes all that it had."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import cast

from ..containment.base import Group, describe, wait_until
from ..protocol import Ended
from . import belongings
from .job import Job

_RETRY_SECONDS = 2.0


def nothing_ended() -> Ended:
    return Ended(usage={}, tasks=[], exit_status=None, failures=[])


def end(job: Job, note: str, on_clean: Callable[[Job], object]) -> Ended:
    """Each stage is recorded, so that a new agent can carry on. What will not die is tried again for ever."""
    job.ending = job.ending or note
    if job.interrupt_prologue:
        job.interrupt_prologue()
    record = job.record
    with job.phase:
        if not record.prepared:  # its preparation failed, and has undone itself
            return nothing_ended()
        if not record.concluded:
            _conclude(job, note)
            if not record.cleaned:
                retry_cleaning(job, on_clean)
        assert record.ended
        return cast(Ended, {**record.ended, "tasks": record.final_tallies()})


def _conclude(job: Job, note: str) -> None:
    host, record = job.host, job.record
    timeout = host.settings["cleanup_timeout"]
    deadline = time.monotonic() + timeout
    with job.lock:  # from here on nothing is added to it
        job.limiter.close()
    emptied = _kill(job, timeout)
    if record.ended is None:
        for step in list(job.steps.values()):
            step.vouch_for_peak(job.counters)
        usage, tasks = job.tally(host.sampler.untrack(job.id))
        tasks = [task for task in tasks if task["step"] in job.steps]
        record.ended = {"usage": usage, "tasks": tasks, "exit_status": job.exit_status, "failures": []}
        record.save()
    problems = remove_group(job.group, max(deadline - time.monotonic(), 1.0)) if emptied else _survivors(job)
    if note and not (record.verdict or record.refusal):
        job.note(note)
    if job.terminal:
        job.terminal.finish(job.exit_status, record.verdict[1] if record.verdict else note)
    failures = []
    if problem := belongings.run_epilogue(host, record, record.ended["exit_status"]):
        failures.append(("EPILOGUE_ERROR", problem))
    if problems := problems or _release(job):
        failures.insert(0, ("CPUSET_CLEAN_ERROR", "; ".join(problems)))
    record.ended["failures"] = failures
    record.concluded, record.cleaned = True, not problems
    record.save()


def clean_again(job: Job) -> bool:
    """Removes what outlived the job's end. True if nothing is left."""
    record = job.record
    with job.phase:
        if record.concluded and not record.cleaned:
            if not _kill(job, 0.5) or remove_group(job.group, 0.5) or _release(job):
                return False
            record.cleaned = True
            record.save()
        return record.cleaned


def retry_cleaning(job: Job, on_clean: Callable[[Job], object]) -> None:
    def attempt() -> None:
        with job.phase:
            if clean_again(job):
                on_clean(job)
            else:
                retry_cleaning(job, on_clean)

    job.host.loop.call_later(_RETRY_SECONDS, job.host.loop.in_thread, attempt)


def undo(job: Job) -> None:
    """For a job in which nothing has run."""
    if job.watched:
        job.limiter.close()
        job.counters.close()
    remove_group(job.group, 1.0)
    belongings.release(job.host, job.record, job.id)
    with suppress(OSError):
        job.record.delete()


def remove_group(group: Group, timeout: float) -> list[str]:
    """Kills whatever is in it. Returns what stood in the way."""
    problems: list[str] = []

    def attempt() -> bool:
        try:
            group.remove()
        except OSError as error:
            problems[:] = [f"cannot remove {error.filename}: {error.strerror}"]
            group.kill(0)
            return False
        return True

    if wait_until(attempt, timeout):
        return []
    return [_will_not_die(group.pids())] if group.pids() else problems


def _kill(job: Job, timeout: float) -> bool:
    deadline = time.monotonic() + timeout
    steps = list(job.steps.values())
    if not job.group.kill(timeout):
        return False
    job.group.remove_unmetered()  # while the keepers reap
    return all(step.reap(max(deadline - time.monotonic(), 0.5)) for step in steps)


def _survivors(job: Job) -> list[str]:
    tasks = [task for step in list(job.steps.values()) for task in step.tasks.values()]
    return [_will_not_die(job.group.pids() or [stray.pid for task in tasks for stray in task.strays()])]


def _will_not_die(pids: list[int]) -> str:
    return f"processes outlived SIGKILL: {', '.join(describe(pids)) or 'their keeper does not answer'}"


def _release(job: Job) -> list[str]:
    with job.lock:
        for step in job.steps.values():
            step.close()
        output, job.output = job.output, None
    if output is not None:
        job.host.loop.in_thread(os.close, output)  # closing flushes, and the mount may hang
    return belongings.release(job.host, job.record, job.id)
