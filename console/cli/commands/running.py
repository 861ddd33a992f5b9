"""Submitting jobs, and running steps inside them."""

import os
from typing import get_args

from backend.api.jobs import Exec, Submit
from backend.model.errors import CorralError, UsageError
from backend.model.jobs import Ask, JobType, Launch, OnLimit
from backend.model.units import parse_duration, parse_size, parse_when
from console.cli.asking import call, stream
from console.cli.command import JOB, JSON, Argument, Options, command, flag
from console.cli.terminal import complain
from console.cli.values import count, one_of
lazy from backend.model.nodesets import expand
lazy from console.cli.interactive import run_interactively
lazy from console.cli.machine import show_json
lazy from console.cli.relaying import TaskPrinter

_VMEM = Argument("--vmem", metavar="SIZE", read=parse_size, help="the virtual memory limit on each node")
_TIME = Argument(
    "--time", metavar="DURATION", read=parse_duration, help="the walltime, such as 2h or 1:30:00"
)


def device_names(text: str) -> tuple[str, ...]:
    return tuple(text.replace(",", " ").split())


def own_launch(command: list[bytes], directory: str) -> Launch:
    """With this process's environment and umask."""
    umask = os.umask(0o077)
    os.umask(umask)
    environment = [name + b"=" + value for name, value in os.environb.items()]
    return Launch(command=command, directory=directory, environment=environment, umask=umask)


def _launch(program: list[str]) -> Launch:
    try:
        directory = os.getcwd()
    except FileNotFoundError:
        raise CorralError("the current directory has been removed; change to another") from None
    return own_launch([os.fsencode(word) for word in program], directory)


def _node_count(options: Options) -> int:
    """`--on` alone asks for all the nodes that it names; with `--nodes`, for that many of them."""
    if options.nodes or not options.on:
        return options.nodes or 1
    return len(expand(options.on)) or 1  # the server says what is wrong with an empty set


@command(
    Argument("--name", metavar="NAME", help="by default, the command's name"),
    Argument("--nodes", metavar="N", read=count, help="how many nodes (default 1)"),
    Argument("--on", metavar="NODESET", help="run on these nodes, or with --nodes on N of them"),
    Argument("--cpus", metavar="N", read=count, default=1, help="logical CPUs on each node (default 1)"),
    Argument("--mem", metavar="SIZE", read=parse_size, help="memory on each node, reserved and enforced"),
    _VMEM,
    _TIME,
    Argument(
        "--on-limit",
        metavar="kill|suspend|warn",
        read=one_of(get_args(OnLimit)),
        default="kill",
        help="what happens at a limit (default kill)",
    ),
    Argument("--output", metavar="FILE", help="for stdout and stderr (default corral-ID.out)"),
    Argument("--queue", metavar="NAME", help="by default, the first configured queue"),
    flag("--hold", help="wait for `corral resume`"),
    Argument("--at", metavar="TIME", read=parse_when, help="reserve a start, such as +10m or 22:00"),
    Argument(
        "--type",
        metavar="idempotent|noop",
        read=one_of(get_args(JobType)),
        help="idempotent runs again after exit 99; noop only holds resources",
    ),
    flag("--interactive", help="connect this terminal to the job"),
    flag("--borrow", help="use the CPUs of suspended jobs (admins)"),
    Argument("--device", metavar="DEVICE", action="append", help="gpu, gpu:2 or a device's name; may repeat"),
    flag("--temp-user", help="run as a user made for this job"),
    Argument("--notify", metavar="ADDRESS", help="where to send news of the job"),
    JSON,
    program=True,
    examples=(
        "corral run -- ./simulate input.dat",
        "corral run --nodes 2 --cpus 8 --mem 16G --time 2h -- mpirun ./solver",
        "corral run --mem 4G --on-limit suspend -- python fit.py",
        "corral run --interactive -- bash",
    ),
)
def run(options: Options) -> int:
    """Submit a job and print its id.

    CMD runs once, on the job's first node, as you, in this directory and environment.
    """
    if options.interactive and options.json:
        raise UsageError("--interactive and --json exclude each other")
    ask = Ask(
        nodes=_node_count(options),
        on=options.on,
        cpus=options.cpus,
        mem=options.mem,
        vmem=options.vmem,
        time=options.time,
        on_limit=options.on_limit,
        at=options.at,
        type=options.type,
        interactive=options.interactive,
        borrow=options.borrow,
        devices=device_names(" ".join(options.device or ())),
        temp_user=options.temp_user,
        notify=options.notify,
    )
    submission = Submit(
        launch=_launch(options.program),
        ask=ask,
        name=options.name,
        queue=options.queue,
        output=options.output,
        hold=options.hold,
    )
    if options.interactive:
        return run_interactively(submission)
    job = call(submission)
    if options.json:
        show_json(job)
    else:
        print(job.id)
    return 0


@command(
    JOB,
    Argument("--on", metavar="NODESET", help="by default, the job's first node"),
    Argument("--tasks", metavar="N", read=count, default=1, help="tasks on each node (default 1)"),
    Argument("--cpus", metavar="N", read=count, help="how many of the job's CPUs on each node"),
    Argument("--mem", metavar="SIZE", read=parse_size, help="the step's memory limit on each node"),
    _VMEM,
    _TIME,
    flag("--label", help="start each line with its node and task"),
    program=True,
    examples=("corral exec 41 -- nvidia-smi", "corral exec 41 --on n[01-04] --tasks 2 --label -- hostname"),
)
def exec_step(options: Options) -> int:
    """Run a further step inside a job. The exit status is the highest of its tasks'."""
    step = Exec(
        id=options.id,
        launch=_launch(options.program),
        on=options.on,
        tasks=options.tasks,
        cpus=options.cpus,
        mem=options.mem,
        vmem=options.vmem,
        time=options.time,
    )
    printer = TaskPrinter(whole_lines=bool(options.on) or options.tasks > 1, label=options.label)
    worst = 0
    for output in stream(step):
        printer.write(output)
        if output.exit_status is not None:
            worst = max(worst, output.exit_status)
            if output.reason and output.exit_status:
                complain(f"task {output.task} on {output.node}: {output.reason}")
    return worst
