"""Puts processes into a job: its command, further steps, SSH sessions, and those of an earlier agent."""

from __future__ import annotations

import binascii
import os
import signal
import socket
from contextlib import ExitStack, suppress
from functools import partial

from .. import procfs
from ..protocol import Command, Exec, Limits, Start
from ..runtime import Call, Refusal
from .job import Job
from .keepers import never_began
from .record import StepRecord
from .steps import ExecStep, Send, Step, spare_cpus
from .streams import Terminal
from .tasks import order_for

_NO_LIMITS = Limits(mem=None, vmem=None, time=None)
_SURVEY_SECONDS = 60.0
_MOST_TASKS = 1024  # each has a keeper, which is outside the job's limits


def start(job: Job, request: Start) -> None:
    record = job.record
    with job.starting:
        if not record.started:
            _start_once(job, request)
    if record.refusal:
        raise Refusal(*record.refusal)


def _start_once(job: Job, request: Start) -> None:
    record, output = job.record, request["output"]
    order = order_for(record, request["launch"], _step_variables(0, record.cpus, 1))
    order.update({"output": output, "terminal": output is None})
    with job.lock, ExitStack() as stack:
        job.require_live()
        # Recorded first, so that after a crash the command is never run twice.
        record.started, record.first, record.terminal = True, True, output is None
        record.ran, record.running_since = 0.0, None
        record.steps["0"] = _describe(request["launch"], [0], None, _NO_LIMITS, 0.0)
        job.run_clock()
        record.save()
        step = job.steps[0] = _main_step(job)
        task = step.tasks[0]
        try:
            if output is None:
                job.terminal = job.terminal or Terminal()
                held, stdio = [job.terminal.master], job.terminal.take_slave()
            else:
                held, stdio = [], os.open(os.devnull, os.O_RDWR)
            stack.callback(os.close, stdio)
            step.group.create()
            task.group.create()
            task.launch(order, held, [stdio] * 3)
        except OSError as error:
            event = None if isinstance(error, socket.timeout) else "CPUSET_ERROR"  # it may yet run
            _refuse(job, Refusal(f"cannot launch the job: {error}", event))
            return
    try:
        task.await_execution(partial(setattr, job, "output"))
    except Refusal as refusal:
        _refuse(job, refusal)
    finally:
        task.listen(job.counters.walks)


def _refuse(job: Job, refusal: Refusal) -> None:
    job.note(refusal.message)
    with job.lock:
        job.record.refusal = refusal.message, refusal.event
        job.record.save()
    if job.terminal:
        job.terminal.finish(None, refusal.message)


def _main_step(job: Job) -> Step:
    def on_exit() -> None:
        if job.ending is None:  # otherwise a thread would only get in the way of the one that ends it
            job.host.loop.in_thread(_command_exited, job)

    return Step(job.host, job.record, job.group, 0, on_exit)


def _command_exited(job: Job) -> None:
    main = job.steps.get(0)
    if main is None or job.record.refusal or job.ending is not None:
        return
    task = main.tasks[0]
    reason = job.explain_death()
    if job.terminal:
        job.terminal.finish(task.exit_status, reason)
    with job.lock:
        if job.is_doomed():
            return
        job.limiter.run(False)
        job.limiter.ignored.update(_NO_LIMITS)
        job.host.report(job.id, "exited", None, task.reason, task.exit_status, task.exited_at)
    # The server may be away for long, and what the command left behind must not run on meanwhile.
    if not (job.record.command_is_alone and task.keeper and task.keeper.state.empty):
        job.group.kill(job.host.settings["cleanup_timeout"])


def attach(job: Job, call: Call, size: tuple[int, int]) -> None:
    with job.lock:
        if job.terminal is None:
            job.require_live()
            if job.record.started:
                raise Refusal(f"job {job.id} has no terminal")
            job.terminal = Terminal()
        terminal = job.terminal
    terminal.resize(*size)
    terminal.attach(call)
    if call.cancelled and not call.abandoned and not job.is_doomed():
        job.group.signal(signal.SIGHUP)
        job.group.signal(signal.SIGCONT)
        loop = job.host.loop
        loop.call_later(job.host.settings["kill_grace"], loop.in_thread, _kill_unless_ending, job)


def _kill_unless_ending(job: Job) -> None:
    if job.ending is None:
        job.group.kill(job.host.settings["cleanup_timeout"])


def run_step(job: Job, call: Call, request: Exec) -> None:
    """The step goes on, unheard, if the link is lost."""
    record, number = job.record, request["step"]
    order = order_for(record, request["launch"], {})
    failure = None
    with job.lock:
        job.require_live()
        _check_step(job, request)
        taken = [step.saved["cpus"] or [] for step in job.steps.values()]
        cpus = spare_cpus(request["cpus"], record.cpus, taken) if request["cpus"] else None
        variables = _step_variables(number, cpus or record.cpus, request["total_tasks"])
        order["environment"].update({name.encode(): value.encode() for name, value in variables.items()})
        _count_command_apart(job)
        record.steps_run += 1
        job.steps_seen.add(number)
        saved = _describe(request["launch"], request["tasks"], cpus, request["limits"], record.elapsed())
        record.steps[str(number)] = saved
        record.save()
        step = job.steps[number] = _exec_step(job, number)
        try:
            step.launch(order)
        except OSError as error:
            failure = Refusal(f"cannot launch the step: {error}", "CPUSET_ERROR")
            step.kill(failure.message)

    def cancel() -> None:
        if not call.abandoned:
            job.host.loop.in_thread(step.kill, "cancelled")

    call.on_cancel(cancel)
    step.await_execution(job.counters.walks)
    with job.lock:  # only now is there anything that a limit could end
        saved["began"] = record.elapsed()
        if step.limiter and not job.is_doomed():
            step.limiter.run(not record.frozen)
    _see_out(job, step, _discard if failure else call.send)
    if failure:
        raise failure


def _check_step(job: Job, request: Exec) -> None:
    record, number, node = job.record, request["step"], job.host.node
    if record.frozen:
        raise Refusal(f"job {job.id} is suspended")
    if number < 1 or number in job.steps_seen:
        raise Refusal(f"step {number} of job {job.id} has already been run on {node}")
    most = min(_MOST_TASKS, job.host.settings["max_processes"])
    if len(request["tasks"]) + sum(len(step.tasks) for step in job.steps.values()) > most:
        raise Refusal(f"a job can have at most {most} tasks at once on a node")
    if (request["cpus"] or 0) > len(record.cpus):
        raise Refusal(f"job {job.id} has only {len(record.cpus)} CPUs on {node}")


def _exec_step(job: Job, number: int) -> ExecStep:
    def on_limit(reason: str) -> None:
        job.host.report(job.id, "notice", "STEP_LIMIT", reason)
        job.note(reason)

    return ExecStep(job.host, job.record, job.group, number, on_limit)


def _see_out(job: Job, step: ExecStep, send: Send) -> None:
    loop = job.host.loop
    step.next_survey = loop.call_later(0.5, loop.in_thread, _survey, job, step)
    try:
        step.follow(send, job.explain_death)
    finally:
        step.close_pipes()
    emptied = step.clear_out(job.host.settings["cleanup_timeout"])
    tallies = step.tallies()
    step.vouch_for_peak(job.counters)
    job.counters.read()  # while the keepers, which count for a process tree, are still there
    with job.lock:
        if job.ending is not None or not emptied:
            return  # it goes with the job
        for tally in tallies:
            job.record.add_tally(tally)
        del job.steps[step.number], job.record.steps[str(step.number)]
        job.record.save()
        step.close()
        with suppress(OSError):
            step.group.remove()


def _count_command_apart(job: Job) -> None:
    """For as long as the job's command is alone in it, the job's usage serves as the command's."""
    if job.record.command_is_alone and (step := job.steps.get(0)):
        step.tasks[0].usage = {"mem_peak": job.counters.mem_peak, "vmem_peak": job.counters.vmem_peak}
        job.host.loop.in_thread(_survey, job, step)


def _survey(job: Job, step: Step) -> None:
    """Keeps tasks' peaks up to date: at each tick where only /proc knows them, otherwise once a minute."""

    def goes_on() -> bool:
        return job.ending is None and job.steps.get(step.number) is step

    for task in step.tasks.values() if goes_on() else ():
        task.survey()
    with job.lock:
        if goes_on():
            loop, delay = job.host.loop, 1.0 if job.counters.walks else _SURVEY_SECONDS
            step.next_survey = loop.call_later(delay, loop.in_thread, _survey, job, step)


def join(job: Job, pid: int) -> dict[str, str]:
    with job.lock:
        job.require_live()
        process = procfs.read_process(pid)
        if job.record.frozen or process is None:
            raise Refusal(f"job {job.id} is suspended" if process else "the session has gone")
        step = job.group.child("step_ssh")
        try:
            step.create()
            step.child("task_0").create()
            step.child("task_0").admit(pid)
        except OSError as error:
            raise Refusal(f"cannot join job {job.id}: {error}") from error
        _count_command_apart(job)
        job.record.joined = [*_still_there(job.record.joined), process.identity]
        job.record.save()
        return {**job.record.variables, "CORRAL_CPUS": ",".join(map(str, job.record.cpus))}


def adopt(job: Job) -> None:
    """Takes over from an earlier agent, which may have died at any point."""
    record, loop = job.record, job.host.loop
    with job.lock:
        unsettled = record.started and record.refusal is None and record.ended is None
        if unsettled and never_began(record.keeper_address(0, 0)):
            record.started = False  # the server, which had no answer, asks again
            del record.steps["0"]
            record.save()
        for number in map(int, record.steps):
            job.steps[number] = _exec_step(job, number) if number else _main_step(job)
        job.steps_seen.update(job.steps, (task["step"] for task in record.tallies()))
        if record.joined:
            sessions = job.group.child("step_ssh").child("task_0")
            for pid, _ in _still_there(record.joined):
                with suppress(OSError):
                    sessions.admit(pid)
        with suppress(OSError):  # the cgroup has been removed; the check for drift says so
            job.watch(already=True)
        for step in job.steps.values():
            if isinstance(step, ExecStep):
                step.adopt(job.counters.walks)
                loop.in_thread(_see_out, job, step, _discard)
            else:
                _adopt_command(job, step)
        if record.ended is None:
            job.host.sampler.track(job.id, job.counters)
            job.run_clock()
    if record.ended is None:
        loop.in_thread(_catch_up, job)


def _adopt_command(job: Job, step: Step) -> None:
    task = step.tasks[0]
    for fd in task.adopt():
        if job.record.terminal:
            job.terminal = Terminal(fd)
        else:
            job.output = fd
    task.listen(job.counters.walks)


def _catch_up(job: Job) -> None:
    if job.record.verdict:
        job.execute_verdict(announce=False)
    elif breach := job.limiter.kernel_breach():
        job.over(breach)
    with job.lock, suppress(Refusal):
        if job.record.frozen:
            job.freeze()


def _still_there(identities: list[tuple[int, int]]) -> list[tuple[int, int]]:
    table = procfs.read_processes(pid for pid, _ in identities)
    return [(pid, started) for pid, started in identities if pid in table and table[pid].started == started]


def _describe(
    launch: Command, tasks: list[int], cpus: list[int] | None, limits: Limits, began: float
) -> StepRecord:
    name = os.path.basename(binascii.a2b_base64(launch["command"][0])).decode(errors="replace")[:64]
    return StepRecord(name=name, tasks=tasks, cpus=cpus, limits=limits, began=began)


def _step_variables(number: int, cpus: list[int], tasks: int) -> dict[str, str]:
    return {
        "CORRAL_STEP_ID": str(number),
        "CORRAL_TASK_ID": "0",
        "CORRAL_TASKS": str(tasks),
        "CORRAL_CPUS": ",".join(map(str, cpus)),
    }


def _discard(chunk: object) -> None:
    pass
