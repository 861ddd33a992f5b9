"""The list of jobs."""

import gc
import sys
from collections.abc import Callable, Hashable, Iterable

from backend.api.jobs import JobRow, ListJobs
from backend.model.units import count_of
from console import words
from console.cli.asking import filter_text, stream
from console.cli.command import JSON, Argument, Options, command, flag
from console.cli.table import ID_WIDTH, Column, gathered, show_pages
from console.cli.terminal import note
lazy from console.cli.machine import show_json_pages


def _worded[Value: Hashable](word: Callable[[Value], str], values: Iterable[Value]) -> list[str]:
    """Words each distinct value once: a long queue has few."""
    values = list(values)
    known = {value: word(value) for value in set(values)}
    return [known[value] for value in values]


def _remark(job: JobRow) -> str:
    if not (job.flags or job.stale or job.forecast or job.array_size > 1):
        return words.reason(job)
    tasks = count_of(job.array_size, "task") if job.array_size > 1 else ""
    return "; ".join(filter(None, (tasks, words.reason(job), words.flags(job), job.forecast)))


def _table(jobs: list[JobRow], finished: bool) -> list[Column]:
    table = [
        Column("ID", [job.id for job in jobs], right=True, most=ID_WIDTH),
        Column("NAME", [job.name for job in jobs], least=12),
        Column("USER", [job.user for job in jobs], least=8),
        Column("QUEUE", [job.queue for job in jobs], spare=True),
        Column("STATE", [words.job_state(job) for job in jobs], coloured=True),
        Column("NODES", _worded(words.node_set, (tuple(job.nodes) for job in jobs)), least=10),
        Column("CPUS", _worded(str, (job.cpus for job in jobs)), right=True, spare=True),
        Column("CPU", _worded(words.cores, (job.cpu for job in jobs)), right=True),
        Column("MEM", _worded(words.size, (job.mem for job in jobs)), right=True),
        Column("LIMIT", _worded(words.size, (job.mem_limit for job in jobs)), right=True, spare=True),
        Column("TIME", _worded(words.duration, (job.run_seconds for job in jobs)), right=True),
        Column("REASON", [_remark(job) for job in jobs], least=30),
    ]
    if finished:
        statuses = [words.UNKNOWN if job.exit_status is None else str(job.exit_status) for job in jobs]
        table.insert(-1, Column("EXIT", statuses, right=True))
    return table


@command(
    Argument("filter", metavar="FILTER", nargs="*", help="terms that must all hold"),
    flag("-a", "--all", help="finished jobs too"),
    JSON,
    examples=(
        "corral jobs",
        "corral jobs user:ana state:running 'node:n[01-04]'",
        "corral jobs 'mem>80%' idle",
        "corral jobs --all state:error --json",
    ),
)
def jobs(options: Options) -> None:
    """List unfinished jobs, oldest first. CPU is the cores in use; LIMIT is memory on each node."""
    pages = stream(ListJobs(filter=filter_text(options.filter), finished=options.all))
    if options.json:
        show_json_pages(pages)
        return
    gc.disable()  # rows hold no cycles
    rows = show_pages(_table(batch, options.all) for batch in gathered(pages))
    if rows or not sys.stdout.isatty():
        return
    if options.filter:
        note("No job matches." + ("" if options.all else " Add --all for finished jobs."))
    else:
        note(
            "No jobs yet." if options.all else "No unfinished jobs. `corral jobs --all` lists finished ones."
        )
