"""A job's samples, stored and live."""

import csv
import signal
import sys
from collections.abc import Iterable
from contextlib import suppress
from time import time

from backend import __version__
from backend.api.history import ListSamples, Monitor, Sample
from backend.api.jobs import ShowJob
from backend.api.wire import ServerAway
from backend.model.errors import CorralError, UsageError
from backend.model.jobs import ON_NODES
from backend.model.nodesets import fold
from backend.model.units import parse_duration
from console import words
from console.cli.asking import call, stream
from console.cli.command import JOB, JSON, Argument, Options, command, flag
from console.cli.machine import csv_cell, iso, show_json_line, show_json_pages
from console.cli.table import Column, gathered, show_pages
from console.cli.terminal import BOLD, complain, say
from console.cli.values import seconds

# The exit statuses of OAR's oarmonitor.
NO_NODES = 4
NODES_TIMED_OUT = 5


@command(
    JOB,
    Argument("--last", metavar="DURATION", read=parse_duration, help="only the end of its run, such as 10m"),
    flag("--per-minute", help="a row a minute, with every metric"),
    flag("--csv", help="print CSV"),
    JSON,
    examples=("corral history 41 --last 5m", "corral history 41 --per-minute --csv > job41.csv"),
)
def history(options: Options) -> None:
    """Print a job's stored samples: one a second on each node while those are kept, then one a minute."""
    if options.csv and options.json:
        raise UsageError("--csv and --json exclude each other")
    since = None
    if options.last is not None:
        since = (call(ShowJob(id=options.id)).row.ended or time()) - options.last
    pages = stream(ListSamples(id=options.id, since=since, per_minute=options.per_minute))
    if options.json:
        return show_json_pages(pages)
    batches: Iterable[list[Sample]] = gathered(pages)
    others: list[str] = []
    if options.per_minute:  # the columns are known only from all the rows
        batches = list(batches)
        others = list(dict.fromkeys(name for batch in batches for sample in batch for name in sample.others))
    if options.csv:
        _show_csv(batches, others)
    else:
        show_pages(_table(batch, others) for batch in batches)


def _show_csv(batches: Iterable[list[Sample]], others: list[str]) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    for place, batch in enumerate(batches):
        if place == 0:  # only now is it certain that there is such a job
            writer.writerow(map(csv_cell, ["time", "node", "cpu", "mem", *others]))
        writer.writerows(
            [iso(s.time), csv_cell(s.node), s.cpu, s.mem, *map(s.others.get, others)] for s in batch
        )


def _table(samples: list[Sample], others: list[str]) -> list[Column]:
    return [
        Column("TIME", [words.timestamp(sample.time) for sample in samples]),
        Column("NODE", [sample.node for sample in samples]),
        Column("CPU", [words.cores(sample.cpu) for sample in samples], right=True),
        Column("MEM", [words.size(sample.mem) for sample in samples], right=True),
        *(
            Column(
                name.upper(),
                [words.quantity(s.others.get(name), "") for s in samples],
                right=True,
                spare=True,
            )
            for name in others
        ),
    ]


@command(
    Argument("-j", "--job", "--job_id", metavar="ID", required=True, help="the job"),
    Argument(
        "-f", "--frequency", metavar="SECONDS", read=seconds, default=60, help="between samples (default 60)"
    ),
    flag("-v", "--verbose", help="every metric, and the sensors' values"),
    Argument("-V", "--version", action="version", version=f"corral {__version__}"),
    flag("--json", help="print a JSON object a line"),
    examples=("corral monitor -j 41 -f 1", "corral monitor -j 41 -f 10 --json"),
)
def monitor(options: Options) -> int:
    """Stream a job's samples until it ends.

    As with oarmonitor, the exit status is 4 if the job has no nodes now, and 5 if nodes time out.
    """
    try:
        job = call(ShowJob(id=options.job)).row
    except ServerAway, UsageError:
        raise
    except CorralError as error:
        complain(str(error))
        return NO_NODES
    if job.state not in ON_NODES or not job.nodes:
        complain(f"job {job.id} has no nodes now: it is {job.state}")
        return NO_NODES
    for number in (signal.SIGTERM, signal.SIGQUIT):
        signal.signal(number, signal.default_int_handler)
    width = max(map(len, ["NODE", *job.nodes]))
    if not options.json:
        say(f"{'TIME':<19}  {'NODE':<{width}}  {'CPU':>6}  {'MEM':>9}", BOLD)
    with suppress(KeyboardInterrupt):  # being told to stop is a normal end
        for tick in stream(Monitor(id=job.id, period=max(1, options.frequency))):
            _show_tick(tick.samples, width, options)
            if tick.silent:
                complain(f"{fold(tick.silent)} timed out; `corral nodes` says why")
                return NODES_TIMED_OUT
    return 0


def _show_tick(samples: Iterable[Sample], width: int, options: Options) -> None:
    for sample in samples:
        if options.json:
            show_json_line(sample)
            continue
        others = "".join(f"  {name}={value:.12g}" for name, value in sample.others.items() if options.verbose)
        use = f"{words.cores(sample.cpu):>6}  {words.size(sample.mem):>9}"
        say(f"{words.timestamp(sample.time)}  {sample.node:<{width}}  {use}{others}")
