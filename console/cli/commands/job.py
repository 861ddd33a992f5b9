"""One job, and its processes."""

from collections import defaultdict
from collections.abc import Iterator

from backend.api.jobs import JobDetail, ListProcesses, ShowJob
from backend.model.jobs import Share, Task
from backend.model.nodesets import fold
from backend.model.units import count_of, format_cpu_list, format_duration
from console import words
from console.cli.asking import call
from console.cli.command import JOB, JSON, Options, command
from console.cli.machine import as_data, iso, show_json
from console.cli.table import Column, show_table
from console.cli.terminal import complain, show_fields
from console.processes import DEEPEST_INDENT, as_tree


@command(JOB, JSON, examples=("corral job 41", "corral job 41 --json | jq .exit_status"))
def job(options: Options) -> None:
    """Show one job: why it is in its state, what it holds and uses, and how efficient it is."""
    detail = call(ShowJob(id=options.id))
    if options.json:
        return show_json(_as_data(detail))
    show_fields([*_identity(detail), *_resources(detail), *_times(detail)])
    if len(detail.tasks) > 1:
        print()
        _show_tasks(detail.tasks)
    if detail.row.started is not None:
        print()
        show_fields(_efficiency(detail))


def _as_data(detail: JobDetail) -> dict[str, object]:
    data: dict[str, object] = as_data(detail.row) | as_data(detail)
    del data["row"]
    return data | {
        "ask": as_data(detail.ask, moments={"at"}),
        "efficiency": as_data(detail.efficiency, moments=set()),
        "pauses": [{"start": iso(start), "end": iso(end)} for start, end in detail.pauses],
    }


def _identity(detail: JobDetail) -> Iterator[tuple[str, str | None]]:
    row = detail.row
    yield "Job", row.id + (f" ({count_of(row.array_size, 'task')})" if row.array_size > 1 else "")
    yield "Name", row.name
    yield "User", row.user
    yield "Queue", row.queue
    yield "State", words.job_state(row)
    yield "Reason", row.reason
    yield "Exit status", None if row.exit_status is None else words.exit_status(row.exit_status)
    yield "Resubmitted as", row.resubmitted_as
    yield "Flags", words.flags(row)
    yield "Forecast", row.forecast
    yield "Type", detail.ask.type
    yield "Command", detail.command
    yield "Directory", detail.directory
    yield "Output", detail.output


def _resources(detail: JobDetail) -> Iterator[tuple[str, str | None]]:
    row, ask = detail.row, detail.ask
    asked = [count_of(ask.nodes, "node"), count_of(ask.cpus, "CPU")]
    asked += [
        f"{words.size(size)} {kind}" for kind, size in (("memory", ask.mem), ("virtual", ask.vmem)) if size
    ]
    asked += ask.devices
    yield "Asked for", ", ".join(asked) + (" on each" if ask.nodes > 1 else "")
    yield "At a limit", ask.on_limit if ask.mem or ask.vmem or ask.time else None
    yield "Nodes", _placement(detail.shares)
    if row.cpu is not None or row.mem is not None:
        yield "Using", f"{words.cores(row.cpu)} cores, {words.size(row.mem)}"


def _placement(shares: tuple[Share, ...]) -> str:
    alike = defaultdict(list)
    for share in shares:
        held = [f"CPU {format_cpu_list(share.cpus)}", *share.devices] if share.cpus else share.devices
        alike[f" ({', '.join(held)})" if held else ""].append(share.node)
    return ", ".join(fold(nodes) + held for held, nodes in alike.items())


def _times(detail: JobDetail) -> Iterator[tuple[str, str | None]]:
    row = detail.row
    moments = {
        "Submitted": row.submitted,
        "Reserved for": detail.ask.at,
        "Started": row.started,
        "Resumes": detail.resume_at,
        "Ended": row.ended,
    }
    yield from ((label, words.timestamp(when)) for label, when in moments.items() if when is not None)
    if row.time_limit is not None:
        left = "" if row.time_left is None or row.ended else f", {words.duration(row.time_left)} left"
        yield "Walltime", words.duration(row.time_limit) + left
    yield "Suspended", count_of(len(detail.pauses), "time") if detail.pauses else None


def _show_tasks(tasks: tuple[Task, ...]) -> None:
    show_table(
        Column("STEP", [str(task.step) for task in tasks], right=True),
        Column("TASK", [str(task.task) for task in tasks], right=True),
        Column("NODE", [task.node for task in tasks]),
        Column("NAME", [task.name for task in tasks], least=10),
        Column("CPU TIME", [_seconds(task.usage.cpu_seconds) for task in tasks], right=True),
        Column("PEAK", [words.size(task.usage.mem_peak) for task in tasks], right=True),
        Column("VIRTUAL", [words.size(task.usage.vmem_peak) for task in tasks], right=True, spare=True),
        Column(
            "FAULTS", [words.quantity(t.usage.major_faults, "count") for t in tasks], right=True, spare=True
        ),
        Column("EXIT", [words.exit_status(task.exit_status) for task in tasks]),
        Column("REASON", [task.reason for task in tasks], least=10),
    )


def _seconds(value: float | None) -> str:
    return words.UNKNOWN if value is None else format_duration(value)


def _efficiency(detail: JobDetail) -> Iterator[tuple[str, str | None]]:
    row, usage = detail.row, detail.usage
    yield "Ran for", _seconds(row.run_seconds) + (", not counting suspensions" if detail.pauses else "")
    yield "CPU time", f"{_seconds(row.cpu_seconds)} on {count_of(row.cpus, 'CPU')}"
    limit = (
        f" of {words.size(row.mem_limit * len(row.nodes))}" if row.mem_limit and row.nodes else ", no limit"
    )
    yield "Peak memory", words.size(row.mem_peak) + limit
    if usage and (usage.read_bytes or usage.written_bytes):
        yield "Disk", f"{words.size(usage.read_bytes)} read, {words.size(usage.written_bytes)} written"
    yield "Efficiency", words.efficiency(detail.efficiency)


@command(JOB, JSON, examples=("corral ps 41",))
def ps(options: Options) -> int:
    """List a job's processes on all its nodes, as a tree."""
    answer = call(ListProcesses(id=options.id))
    if options.json:
        show_json(answer.processes)
    else:
        tree = list(as_tree(answer.processes))
        found = [process for process, _, _ in tree]
        show_table(
            Column("NODE", [process.node for process in found]),
            Column("PID", [str(process.pid) for process in found], right=True),
            Column("PPID", [str(process.ppid) for process in found], right=True),
            Column("STATE", [process.state for process in found]),
            Column("CPU", [words.cores(process.cpu) for process in found], right=True),
            Column("RSS", [words.size(process.rss) for process in found], right=True),
            Column("NAME", ["  " * min(depth, DEEPEST_INDENT) + p.name for p, depth, _ in tree], least=16),
        )
    if answer.unreachable:
        complain(f"{fold(answer.unreachable)} did not answer, so processes there are missing")
    return 1 if answer.unreachable else 0
