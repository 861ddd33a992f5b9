"""From going over a memory limit to being dead, beside Slurm, and to the reason reaching a client."""

import os
import random
import select
import shlex
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from backend.api.jobs import WatchJobs
from tests.bench.figures import Figure
from tests.support.corral import Corral
from tests.support.schedulers import SlurmLab
from tests.support.waiting import PATIENCE

ROUNDS = 7
LIMIT = "128M"
# It rests just under the limit, writes the time to a pipe, and goes over. The pipe closes when it dies.
JOB = """
import sys, time
pipe = open(sys.argv[1], 'w')
held = b'x' * (108 << 20)
time.sleep(float(sys.argv[2]))
print(time.monotonic(), file=pipe, flush=True)
more = b'x' * (32 << 20)
time.sleep(60)
"""
POLLING = "TaskPlugin=task/none\nJobAcctGatherParams=OverMemoryKill\nJobAcctGatherFrequency=task=1"


def measure():
    figures = []
    for containment, slurm_conf, name, peer_name, target in (
        ("auto", "", "cgroups", "Slurm's cgroup", 1),
        ("processes", POLLING, "a process tree", "Slurm polling at 1 s", 2),
    ):
        with ExitStack() as stack:
            corral = stack.enter_context(Corral(f'[cluster]\ncontainment = "{containment}"\n')).up()
            slurm = stack.enter_context(SlurmLab(slurm_conf))
            pipe = slurm.folder / "pipe"
            os.mkfifo(pipe)
            pipe.chmod(0o666)
            ours, theirs, reasons = [], [], []
            # Rests are spread over a second, so that neither side's polling is met at one phase.
            for rest in random.Random(1).sample([0.3 + step / ROUNDS for step in range(ROUNDS)], ROUNDS):
                command = [sys.executable, "-S", "-c", JOB, str(pipe), str(rest)]
                with ThreadPoolExecutor(1) as pool:
                    id = corral.run("--mem", LIMIT, "--", *command)
                    told = pool.submit(_reason_seen, corral, id)
                    over, dead = _death(pipe)
                    ours.append(dead - over)
                    reasons.append(told.result() - over)
                corral.wait(id)
                slurm.submit("exec " + shlex.join(command), f"--mem={LIMIT}")
                over, dead = _death(pipe)
                theirs.append(dead - over)
        ours, theirs, reasons = (1000 * statistics.median(times) for times in (ours, theirs, reasons))
        figures.append(Figure(f"Over the memory limit → dead, {name}", "ms", ours, peer_name, theirs, target))
        ceiling = 100 if containment == "auto" else None
        figures.append(Figure(f"Over the limit → reason at a client, {name}", "ms", reasons, at_most=ceiling))
    return figures


def _death(pipe):
    fd = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    try:
        said = b""
        while select.select([fd], [], [], PATIENCE)[0]:
            data = os.read(fd, 64)
            if not data:
                return float(said), time.monotonic()
            said += data
        raise TimeoutError("the job was not killed")
    finally:
        os.close(fd)


def _reason_seen(corral, id):
    with corral.client() as client:
        client.socket.settimeout(PATIENCE)
        for window in client.stream(WatchJobs(finished=True)):
            if any(row.id == id and "limit" in row.reason for row in window.rows):
                return time.monotonic()
    raise AssertionError("the watch ended")
