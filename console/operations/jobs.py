"""Actions on jobs."""

import os
import shlex
from collections.abc import Iterator, Sequence
from functools import partial
from typing import get_args

from msgspec.structs import replace

from backend.api.jobs import ActOnJobs, Exec, JobAction, JobRow, Submit, TaskOutput
from backend.api.server import PostEvent
from backend.model.errors import CorralError, UsageError
from backend.model.jobs import ENDED, Ask, JobType, Launch, OnLimit
from backend.model.units import count_of, parse_cpu_list, parse_duration, parse_size, parse_when
from console import words
from console.activity import Note
from console.cli.commands.running import device_names, own_launch
from console.cli.values import count, one_of, signal_number
from console.desk import Desk
from console.operations.targets import Operation, Selection, Target, act, confirm, proceed, result, send
from console.widgets.dialogs import Field, Form, Values
from console.widgets.log_text import LONGEST_LINE, shown_text

MOST_STEP_OUTPUT = 256 * 1024
REMOTE_ENVIRONMENT = [b"PATH=/usr/local/bin:/usr/bin:/bin"]


def job_target(job: JobRow) -> Target:
    tasks = f", {count_of(job.array_size, 'task')}" * (job.array_size > 1)
    where = f", on {words.node_set(job.nodes)}" * bool(job.nodes)
    label = f"{job.id[:60]}  {job.name[:60]}  ({job.user}{tasks}{where})"
    return Target(job.id, label, job.array_size, job.state in ENDED)


def _yes(values: Values, label: str) -> bool:
    return values.get_as(label, one_of(("yes", "y", "no", "n"))) in ("yes", "y")


def _apply(
    desk: Desk, selection: Selection, verb: str, action: JobAction, consequence: str, danger: bool
) -> None:
    title = f"{verb} {selection.named('job')}"

    def build(ids: Sequence[str], force: bool) -> list[ActOnJobs]:
        return [ActOnJobs(action=replace(action, force=force), ids=list(ids))]

    go = partial(act, desk, title, selection.ids, build)
    proceed(desk, selection, title, consequence if danger or selection.broad else "", selection.labels, go)


def _simple(verb: str, action: JobAction, consequence: str, danger: bool = False) -> Operation:
    return lambda desk, selection: _apply(desk, selection, verb, action, consequence, danger)


def suspend_for(desk: Desk, selection: Selection) -> None:
    def go(seconds: float) -> None:
        consequence = f"Frozen for {words.duration(seconds)}, then resumed:"
        _apply(desk, selection, "Suspend", JobAction(verb="suspend", duration=seconds), consequence, False)

    fields = [Field("For", "10m, 2h")]
    desk.show(
        Form(f"Suspend {selection.named('job')}", fields, lambda typed: typed.need("For", parse_duration)), go
    )


def send_signal(desk: Desk, selection: Selection) -> None:
    def go(number: int) -> None:
        consequence = f"{words.signal_name(number)} goes to the processes of:"
        _apply(desk, selection, "Signal", JobAction(verb="signal", signal=number), consequence, True)

    fields = [Field("Signal", "USR1, TERM, 10")]
    desk.show(
        Form(f"Signal {selection.named('job')}", fields, lambda typed: typed.need("Signal", signal_number)),
        go,
    )


def set_limits(desk: Desk, selection: Selection) -> None:
    needs = {
        Field("Memory", "unchanged; such as 8G, for each node"): "set-mem",
        Field("Time", "unchanged; such as 4h, in all"): "set-time",
        Field("CPUs", "unchanged; how many on each node"): "set-cpus",
        Field("Pin to", "unchanged; such as 0-3,8"): "set-cpus",
    }
    fields = [field for field, need in needs.items() if need not in desk.link.session.refusals]
    if not fields:
        desk.say(desk.link.session.refusals["set-mem"], "warn")
        return

    def build(typed: Values) -> JobAction:
        if not any(typed.values()):
            raise UsageError("Fill in what is to change.")
        return JobAction(
            verb="set",
            mem=typed.get_as("Memory", parse_size),
            time=typed.get_as("Time", parse_duration),
            cpus=typed.get_as("CPUs", count),
            pin=typed.get_as("Pin to", parse_cpu_list),
        )

    def go(action: JobAction) -> None:
        _apply(desk, selection, "Change", action, "The new limits apply at once to:", False)

    desk.show(Form(f"Change {selection.named('job')}", fields, build), go)


def _launch_fields(desk: Desk) -> tuple[Field, Field]:
    try:
        here = "" if desk.host else os.getcwd()
    except FileNotFoundError:
        here = ""
    return Field("Command", "as you would type it in a shell"), Field("Folder", "where it runs", here)


def _launch(desk: Desk, typed: Values) -> Launch:
    """Over `--host`, this machine's environment means nothing on the cluster."""
    command, folder = typed.need("Command", os.fsencode), typed.need("Folder", str)
    if not desk.host:
        folder = os.path.expanduser(folder)
    if not os.path.isabs(folder):
        raise UsageError("Folder: give the whole path, from /")
    launch = own_launch([b"/bin/sh", b"-c", command], folder)
    return replace(launch, environment=REMOTE_ENVIRONMENT) if desk.host else launch


class _TaskNotes:
    """Turns the chunks of a step's output into whole lines."""

    def __init__(self) -> None:
        self._unfinished: dict[tuple[str, str], bytes] = {}
        self._bytes = 0

    def __call__(self, item: TaskOutput) -> Iterator[Note]:
        self._bytes += len(item.stdout) + len(item.stderr)
        if self._bytes > MOST_STEP_OUTPUT:
            raise CorralError(
                f"stopped after {words.size(MOST_STEP_OUTPUT)} of output; use `corral exec` for more"
            )
        task = f"{item.node}.{item.task}"
        for roles, data in (("", item.stdout), ("warn", item.stderr)):
            *lines, rest = (self._unfinished.pop((task, roles), b"") + data).split(b"\n")
            if rest and (item.exit_status is not None or len(rest) > LONGEST_LINE):
                lines.append(rest)
            else:
                self._unfinished[task, roles] = rest
            yield from (Note(task, shown_text(line), roles) for line in lines)
        if item.exit_status is not None:
            yield result(
                task, not item.exit_status, f"exit {words.exit_status(item.exit_status)} {item.reason}"
            )


def exec_inside(desk: Desk, selection: Selection) -> None:
    fields = [
        *_launch_fields(desk),
        Field("On", "its first node; or a node set"),
        Field("Tasks", "1 on each node"),
        Field("CPUs", "all of the job's"),
        Field("Memory", "the job's limit"),
        Field("Virtual memory", "no limit"),
        Field("Time", "no limit"),
    ]
    title = f"Run inside {selection.named('job')}"

    def build(typed: Values) -> Exec:
        return Exec(
            id="",
            launch=_launch(desk, typed),
            on=typed["On"] or None,
            tasks=typed.get_as("Tasks", count) or 1,
            cpus=typed.get_as("CPUs", count),
            mem=typed.get_as("Memory", parse_size),
            vmem=typed.get_as("Virtual memory", parse_size),
            time=typed.get_as("Time", parse_duration),
        )

    def ask(request: Exec) -> None:
        consequence = f"{os.fsdecode(request.launch.command[-1])} runs in:" if selection.broad else ""
        go = partial(
            send, desk, title, [replace(request, id=job) for job in selection.ids], _TaskNotes(), None
        )
        proceed(desk, selection, title, consequence, selection.labels, go)

    desk.show(Form(title, fields, build), ask)


def _program(command: str) -> str:
    try:
        return os.path.basename(shlex.split(command)[0])
    except ValueError as error:
        raise UsageError(str(error).lower()) from None


def run_job(desk: Desk) -> None:
    command, folder = _launch_fields(desk)
    fields = [
        command,
        Field("Name", "the command's"),
        Field("CPUs", "1 on each node"),
        Field("Memory", "no limit; such as 4G"),
        Field("Time", "no limit; such as 2h"),
        Field("Nodes", "1"),
        Field("On", "any; or a node set to choose from"),
        folder,
        Field("Output", "corral-ID.out"),
        Field("Queue", "the default"),
        Field("On limit", "kill; or suspend, warn"),
        Field("Virtual memory", "no limit"),
        Field("Devices", "none; such as gpu:2"),
        Field("Start at", "now; such as +10m, 22:00"),
        Field("Hold", "no"),
        Field("Type", "ordinary; or idempotent, noop"),
        Field("Borrow", "no"),
        Field("Temporary user", "no"),
        Field("Notify", "nobody"),
    ]

    def build(typed: Values) -> Submit:
        ask = Ask(
            nodes=typed.get_as("Nodes", count) or 1,
            on=typed["On"] or None,
            cpus=typed.get_as("CPUs", count) or 1,
            mem=typed.get_as("Memory", parse_size),
            vmem=typed.get_as("Virtual memory", parse_size),
            time=typed.get_as("Time", parse_duration),
            on_limit=typed.get_as("On limit", one_of(get_args(OnLimit))) or "kill",
            at=typed.get_as("Start at", parse_when),
            type=typed.get_as("Type", one_of(get_args(JobType))),
            borrow=_yes(typed, "Borrow"),
            devices=device_names(typed["Devices"]),
            temp_user=_yes(typed, "Temporary user"),
            notify=typed["Notify"] or None,
        )
        return Submit(
            launch=_launch(desk, typed),
            ask=ask,
            name=typed["Name"] or typed.need("Command", _program),
            queue=typed["Queue"] or None,
            output=typed["Output"] or None,
            hold=_yes(typed, "Hold"),
        )

    def submitted(job: JobRow) -> list[Note]:
        return [result(job.id, True, f"submitted as job {job.id}")]

    desk.show(Form("Run a job", fields, build), lambda job: send(desk, f"Run {job.name}", [job], submitted))


def post_event(desk: Desk) -> None:
    fields = [
        Field("Type", "such as PROLOGUE_ERROR"),
        Field("Job", "none"),
        Field("Nodes", "none"),
        Field("Message"),
    ]

    def build(typed: Values) -> PostEvent:
        kind = typed.need("Type", str)
        return PostEvent(
            type=kind, job=typed["Job"] or None, nodes=typed["Nodes"] or None, message=typed["Message"]
        )

    def go(request: PostEvent) -> None:
        title = f"Post {request.type}"
        post = partial(send, desk, title, [request], lambda event: [result("", True, f"event {event.id}")])
        names = [f"job {request.job}"] * bool(request.job) + [request.nodes or ""] * bool(request.nodes)
        confirm(
            desk, title, "An event's rules may end its job and take its nodes out of service.", names, post
        )

    desk.show(Form("Post an event", fields, build), go)


def _unless_ended(operation: Operation) -> Operation:
    """A scheduler may have given the id of a finished row to a later run, which must not be hit."""

    def start(desk: Desk, selection: Selection) -> None:
        if unfinished := [target for target in selection.targets if not target.ended]:
            operation(desk, Selection(unfinished, selection.unmark))
        else:
            desk.say(f"Nothing was done: {selection.named('job')} ended already.", "warn")

    return start


_ON_UNFINISHED: dict[str, Operation] = {
    "job-suspend": _simple("Suspend", JobAction(verb="suspend"), "Frozen, with their memory, until resumed:"),
    "job-resume": _simple("Resume", JobAction(verb="resume"), "Resumed, or released from a hold:"),
    "job-hold": _simple("Hold", JobAction(verb="hold"), "Kept waiting until resumed:"),
    "job-kill": _simple("Kill", JobAction(verb="kill"), "Work that is not saved is lost.", danger=True),
    "job-suspend-for": suspend_for,
    "job-signal": send_signal,
    "job-set": set_limits,
    "job-exec": exec_inside,
}
JOB_OPERATIONS = {name: _unless_ended(operation) for name, operation in _ON_UNFINISHED.items()} | {
    "job-requeue": _simple(
        "Requeue", JobAction(verb="requeue"), "Killed, then run again from the start:", danger=True
    )
}
