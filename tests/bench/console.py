"""The console through a real terminal at 10,000 and 100,000 jobs, beside turm on a real Slurm with 10,000.

Of corral's jobs, 10,000 run on 1,000 simulated nodes, so every row in view is live; the rest are held.
turm (`pip install turm`) is looked for in $TURM, beside this Python and on the PATH.
"""

import asyncio
import os
import re
import shlex
import shutil
import statistics
import sys
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from backend.api.aclient import AsyncClient
from backend.api.jobs import ActOnJobs, JobAction, Submit
from backend.model.jobs import Ask, Launch
from tests.bench.figures import Figure
from tests.console.crowd import add_held_jobs
from tests.support.corral import Corral
from tests.support.schedulers import SlurmLab
from tests.support.simulated import SimulatedNodes
from tests.support.terminal import Terminal
from tests.support.waiting import wait_until

SIZE = (250, 70)
RUNNING = 10_000
MIB = 1 << 20
PEER = "turm"


@contextmanager
def launched(command, ready, wrap=list, env=None):
    """Yields the terminal and the seconds until `ready` showed. Entering a lab is not timed."""
    gate = ["sh", "-c", f"echo armed; read line; exec {shlex.join(map(str, command))}"]
    with Terminal(wrap(gate), SIZE, env) as terminal:
        terminal.wait_for("armed")
        while children := Path(f"/proc/{terminal.pid}/task/{terminal.pid}/children").read_text().split():
            terminal.pid = int(children[0])
        start = time.perf_counter()
        terminal.press("Enter")
        yield terminal, terminal.wait_for(ready) - start


def line_with(screen, text):
    """How a row looks, up to the end of `text`: the cursor's colours, and none of the live values."""
    return next((line[: line.index(text)] for line in screen.split("\n") if text in line), None)


def key_times(terminal, first, second, count=200):
    """Down and up between two rows, until the row that gets the cursor has changed its look."""
    times = []
    for index in range(count):
        key, row = ("k", first) if index % 2 else ("j", second)
        before = line_with(terminal.screen(styled=True), row)
        times.append(
            1000 * terminal.time_key(key, lambda s, row=row, before=before: line_with(s, row) != before)
        )
        terminal.idle(0.2 if index % 10 == 0 else 0.025)  # a pause lets the graphs follow the cursor
    return statistics.median(times), statistics.quantiles(times, n=100)[98]


def idle_cost(terminal, seconds=10):
    start = terminal.cpu_seconds()
    terminal.idle(seconds)
    return 100 * (terminal.cpu_seconds() - start) / seconds, terminal.rss() / MIB


def timed(terminal, act, wanted):
    start = time.perf_counter()
    act()
    return 1000 * (terminal.wait_for(wanted) - start)


def measure_turm():
    program = os.environ.get("TURM") or shutil.which(
        PEER, path=f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    )
    if missing := SlurmLab.missing() or (None if program else "it is not installed"):
        print(f"without turm: {missing}")
        return {}
    with SlurmLab("MaxJobCount=20000") as lab:
        lab.queue_held_jobs(10_000)
        command, ready = [shutil.copy(program, lab.folder), "--sort=i"], re.compile(r"job\d+ .*\n.*job\d+ ")

        def in_lab(gate):
            return lab.command(*gate)

        starts = []
        for _ in range(3):
            with launched(command, ready, in_lab) as (_, seconds):
                starts.append(seconds)
        with launched(command, ready, in_lab) as (terminal, _):
            first, second = re.findall(r"^.{0,60}?(job\d+ )", terminal.screen(), re.MULTILINE)[:2]
            cpu, rss = idle_cost(terminal)
            median, p99 = key_times(terminal, first, second)
            changes = []
            for index in range(5):
                terminal.idle(0.37 * index)
                lab.run("scontrol", "update", "job=3", f"name=changed{index}")
                changes.append(timed(terminal, lambda: None, f"changed{index}"))
    return {"start": statistics.median(starts), "cpu": cpu, "rss": rss, "median": median, "p99": p99} | {
        "change": statistics.median(changes)
    }


def change_times(corral, terminal):
    """From the request, so the time to freeze or thaw the job and to commit that is counted too."""
    times = []
    with corral.client() as client:
        for verb, state in [("suspend", "Suspended"), ("resume", "Running")] * 8:
            request = ActOnJobs(action=JobAction(verb=verb), ids=["3"])
            times.append(timed(terminal, lambda r=request: client.call(r), re.compile(f"live3 .*{state}")))
            terminal.idle(0.13)
    return times


def filter_and_sort_times(terminal, count):
    """From a filter's last character, or a sort key, until the right rows show."""
    filters, sorts = [], []
    for text, last, first_row in [
        ("live123", "4", "live1234 "),
        ("name:live99", "*", "live99 .*\n.*live990 "),
        ("state:running cpu>0 live7", "7", "live77 "),
    ]:
        terminal.type(f"/{text}")
        terminal.wait_for(f"/{text}")
        terminal.idle(0.5)
        filters.append(timed(terminal, partial(terminal.type, last), re.compile(rf"NAME.*\n.*{first_row}")))
        terminal.press("C-c")
        terminal.wait_for(f"Jobs  {count:,} ")
    for key, heading in [("i", "ID↓"), (">", "NAME↑"), (">", "USER↑"), ("P", "CPU↓"), ("M", "MEM↓")]:
        sorts.append(timed(terminal, partial(terminal.type, key), heading))  # it is drawn with the new rows
        terminal.idle(0.3)
    return filters, sorts


def measure_corral(corral, count, peer):
    command, env = [Path(sys.executable).with_name("corral")], {"CORRAL_HOME": corral.home.path}
    starts = []
    for _ in range(3):
        with launched(command, "live2 ", env=env) as (_, seconds):
            starts.append(seconds)
    with launched(command, re.compile("peak.*peak"), env=env) as (terminal, _):
        terminal.idle(1)
        cpu, early_rss = idle_cost(terminal)
        median, p99 = key_times(terminal, "live1 ", "live2 ")
        changes = change_times(corral, terminal)
        filters, sorts = filter_and_sort_times(terminal, count)
        rss = terminal.rss() / MIB

    def figure(name, unit, value, key=None, at_most=None):
        return Figure(f"{name}, {count:,} jobs", unit, value, PEER, peer.get(key), at_most=at_most)

    return [
        figure("State change → screen", "ms", statistics.median(changes), "change", 100),
        figure("Key → repaint, median", "ms", median, "median", 8),
        figure("Key → repaint, p99", "ms", p99, "p99", 30),
        figure("Filter → screen, slowest", "ms", max(filters), at_most=100),
        figure("Sort → screen, slowest", "ms", max(sorts), at_most=100),
        figure("First frame with jobs", "s", statistics.median(starts), "start", 0.5),
        figure("CPU with live graphs", "% of a core", cpu, "cpu", 5),
        figure("RSS after all that", "MiB", rss, "rss", 80),
        figure("RSS gained meanwhile", "MiB", rss - early_rss),
    ]


async def start_jobs(home):
    """Sent down one connection in order, so job N is named liveN."""
    client = await AsyncClient.connect(home)
    launch = Launch(command=[b"sleep", b"infinity"], directory="/", environment=[])
    for first in range(1, RUNNING + 1, 50):
        ask = Ask(cpus=3, mem=8 << 30, time=7200)
        requests = (Submit(launch=launch, ask=ask, name=f"live{n}") for n in range(first, first + 50))
        await asyncio.gather(*map(client.call, requests))
    client.close()


def wait_until_settled(corral):
    def settled():
        return corral.json("status")["nodes_connected"] == 1000 and not corral.json(
            "jobs", "state:launching,waiting"
        )

    wait_until(settled, timeout=300, every=1)


def measure():
    peer = measure_turm()
    with SimulatedNodes(1000) as nodes, Corral(nodes.config()) as corral:
        wait_until_settled(corral.up())
        asyncio.run(start_jobs(corral.home))
        wait_until_settled(corral)
        figures = measure_corral(corral, RUNNING, peer)
        add_held_jobs(corral, 100_000 - RUNNING)
        wait_until_settled(corral)
        return figures + measure_corral(corral, 100_000, {})
