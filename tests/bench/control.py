"""Starting, suspending and killing a job on an sshd node, beside Slurm and OAR."""

import json
import sys
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

from backend.api.jobs import ActOnJobs, JobAction
from backend.api.server import Hello
from backend.api.wire import request_frame
from tests.bench import stopwatch
from tests.bench.figures import Figure
from tests.bench.stopwatch import announcing, is_stopped, job_cgroup, timed
from tests.support.corral import Corral
from tests.support.driver import Driver
from tests.support.schedulers import OarLab, SlurmLab
from tests.support.sshd import SshNodes

TURNS = 15
JOBS_A_TURN = 4
REST = 0.1  # before each request, so that nothing is warm from the one before
COMMAND = Path(sys.executable).with_name("corral")


def in_lab(lab, peer, rounds):
    return json.loads(lab.run(sys.executable, "-IS", stopwatch.__file__, peer, rounds, timeout=3000))


def _request(client, verb, id):
    time.sleep(REST)
    action = ActOnJobs(action=JobAction(verb=verb), ids=[id])
    return timed(lambda: None, lambda: client.call(action).ok)


def _kill(corral, id, cgroup):
    """Until the cgroup has gone, as for Slurm; and until the job's end is recorded and answered."""
    time.sleep(REST)
    line = request_frame(2, ActOnJobs(action=JobAction(verb="kill"), ids=[id]))
    with corral.client() as client:
        client.call(Hello())
        start = time.perf_counter()
        removed = timed(lambda: client.socket.sendall(line), lambda: not cgroup.exists())
        assert b'"ok":true' in client.socket.recv(4096)
        return removed, 1000 * (time.perf_counter() - start)


def _time_job(corral, client, node, number):
    """Yields each measure's name and milliseconds. Every other job is killed while it is suspended."""
    path, id = corral.work / str(number), str(number + 1)
    words = ["run", "--output", "/dev/null", "--", "sh", "-c", announcing(path, "trap '' TSTP; ")]
    yield "run", timed(lambda: corral.popen(*words), path.exists)
    Driver(corral).wait(id, "Running")
    (pid,) = stopwatch.until(lambda: list(filter(_is_sleep, node.pids("sleep 1000"))), 0.01)
    cgroup = job_cgroup(pid)
    yield "suspend", _request(client, "suspend", id)
    assert is_stopped(pid)
    _request(client, "resume", id)
    if number % 2:
        yield "command", timed(lambda: corral.popen("suspend", id).communicate(), lambda: True)
        assert is_stopped(pid)
    removed, answered = _kill(corral, id, cgroup)
    yield "kill-suspended" if number % 2 else "kill", removed
    yield "kill-answered", answered


def _is_sleep(pid):
    return Path(f"/proc/{pid}/comm").read_text() == "sleep\n"


def _beside_slurm():
    """The two take turns, so that both meet the same changes in the machine's speed."""
    ours, theirs = defaultdict(list), defaultdict(list)
    with (
        SlurmLab() as lab,
        SshNodes(2) as nodes,
        Corral(nodes.config(), program=[COMMAND]) as corral,
        corral.up().client() as client,
    ):
        for turn in range(TURNS):
            for number in range(turn * JOBS_A_TURN, (turn + 1) * JOBS_A_TURN):
                for name, spent in _time_job(corral, client, nodes["n1"], number):
                    ours[name].append(spent)
            for name, spent in in_lab(lab, "slurm", 1).items():
                theirs[name] += spent
    return ({name: median(values) for name, values in times.items()} for times in (ours, theirs))


def measure():
    ours, slurm = _beside_slurm()
    with OarLab() as lab:
        oar = median(in_lab(lab, "oar", 3))
    rows = [
        ("`corral run` → process runs", "run", "Slurm", slurm["run"], 15),
        ("Suspend request → frozen, recorded and answered", "suspend", "Slurm", slurm["suspend"], 2),
        ("The same, the job ignoring SIGTSTP", "suspend", "Slurm", slurm["suspend-stubborn"], 2),
        ("`corral suspend`, whole command", "command", "OAR", oar, 5),
        ("Kill request → cgroup removed, running", "kill", "Slurm", slurm["kill"], 2),
        ("The same, suspended", "kill-suspended", "Slurm", slurm["kill-suspended"], 2),
        ("Kill request → end recorded and answered", "kill-answered"),
    ]
    return [Figure(label, "ms", ours[name], *peer) for label, name, *peer in rows]
