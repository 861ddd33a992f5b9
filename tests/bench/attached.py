"""corral's console and turm side by side on one real Slurm with 10,000 jobs queued.

Both watch the same events at once. Starts and ends are timed from the job's own clock, and actions from
the key press in corral. corral's list is filtered to the probes and turm's is sorted by id, to bring them
into view; both still read every job.
"""

import json
import os
import re
import shutil
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.bench.figures import Figure
from tests.support.attached import Attached
from tests.support.corral import THIS_CHECKOUT
from tests.support.schedulers import SlurmLab
from tests.support.terminal import Terminal
from tests.support.waiting import wait_until

QUEUED = 10_000
PROBES = 4
SIZE = (250, 50)
TURM = os.environ.get("TURM") or shutil.which(
    "turm", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}"
)
TIMER = """
import json, subprocess, sys, time
times = [[], []]
for _ in range(9):
    for taken, command in zip(times, json.loads(sys.argv[1])):
        start = time.perf_counter()
        subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
        taken.append(1000 * (time.perf_counter() - start))
print(json.dumps(times))
"""


class Screens:
    def __init__(self, corral, turm):
        self.corral, self.turm = corral, turm

    def idle(self, seconds):
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda terminal: terminal.idle(seconds), (self.corral, self.turm)))

    def show(self, name, state, code, act, gone=False):
        """When each screen showed the job in that state, or no longer did, by the wall clock."""
        patterns = (rf"{name} .*{state}", rf"[│ ]{code} +\d+ .*{name}")

        def watch(terminal, pattern):
            terminal.wait_for(lambda screen: bool(re.search(pattern, screen)) != gone)
            return time.time()

        act()
        with ThreadPoolExecutor() as pool:
            return list(pool.map(watch, (self.corral, self.turm), patterns))


def follow_probe(lab, screens, number, id):
    """Seconds until each screen showed the probe's start, suspension, resumption and end."""
    name, folder, delays = f"probe{number}", lab.folder / f"probe{number}", {}
    screens.idle(3 + 0.47 * number)  # so that events fall anywhere in a peer's refresh period
    shown = screens.show(name, "Running", "R", lambda: lab.run("scontrol", "release", id))
    started = float(wait_until(lambda: (folder / "start").exists() and (folder / "start").read_text()))
    delays["start"] = [max(0.001, at - started) for at in shown]
    screens.corral.press("Home")
    for step, (key, state, code) in enumerate([("s", "Suspended", "S"), ("r", "Running", "R")]):
        screens.idle(2.6 + 0.53 * number)
        pressed = time.time()
        shown = screens.show(name, state, code, lambda key=key: screens.corral.press(key))
        delays[f"action{step}"] = [at - pressed for at in shown]
    screens.idle(3 + 0.41 * number)
    shown = screens.show(name, "Running", "R", (folder / "finish").touch, gone=True)
    delays["end"] = [at - float((folder / "end").read_text()) for at in shown]
    return delays


def submit_probe(lab, number):
    folder = lab.folder / f"probe{number}"
    folder.mkdir()
    script = "date +%s.%N >start; until [ -e finish ]; do sleep 0.05; done; date +%s.%N >end"
    return lab.submit(script, "-H", "-J", f"probe{number}", "-D", folder, user=None)


def measure():
    assert not SlurmLab.missing(), SlurmLab.missing()
    assert TURM, "turm is not installed: install corral's `bench` extra"
    with SlurmLab("SchedulerParameters=sched_interval=1") as lab, Attached(lab) as corral:
        probes = [submit_probe(lab, number) for number in range(PROBES)]
        lab.queue_held_jobs(QUEUED)
        corral.attach().await_agents()
        wait_until(lambda: len(corral.json("jobs")) == QUEUED + PROBES)
        commands = json.dumps([[*THIS_CHECKOUT, "jobs"], ["squeue"]])
        listings = json.loads(lab.run(THIS_CHECKOUT[0], "-c", TIMER, commands, env=corral.environment))
        turm = lab.command(shutil.copy(TURM, lab.folder), "--sort=i")
        with corral.console(SIZE) as ours, Terminal(turm, SIZE) as theirs:
            theirs.wait_for("probe0")
            ours.wait_for("job")
            ours.press("/")
            ours.type("probe")
            ours.press("Enter")
            ours.wait_for("probe0")
            rounds = [follow_probe(lab, Screens(ours, theirs), *each) for each in enumerate(probes)]

    def figure(measure, *names):
        ours, theirs = zip(*(delays[name] for delays in rounds for name in names), strict=True)
        return Figure(
            measure, "ms", 1000 * statistics.median(ours), "turm", 1000 * statistics.median(theirs), 4
        )

    ours, theirs = map(statistics.median, listings)
    return [
        figure("Action in corral to screen, 10,000 Slurm jobs", "action0", "action1"),
        figure("Job starts to screen", "start"),
        figure("Job ends to screen", "end"),
        Figure("`corral jobs`, 10,000 Slurm jobs", "ms", ours, "squeue", theirs, times_better=0.5),
    ]
