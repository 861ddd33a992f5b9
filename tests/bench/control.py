"""Starting, suspending and killing a job on an sshd node, beside Slurm and OAR."""

import json
import sys
import time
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

ROUNDS = 30
REST = 0.1  # before each request, so that nothing is warm from the one before
COMMAND = Path(sys.executable).with_name("corral")


def in_lab(lab, peer, rounds):
    return json.loads(lab.run(sys.executable, "-IS", stopwatch.__file__, peer, rounds, timeout=3000))


def _corral():
    times = {name: [] for name in ("run", "suspend", "command", "kill", "kill-suspended", "kill-answered")}
    with (
        SshNodes(2) as nodes,
        Corral(nodes.config(), program=[COMMAND]) as corral,
        corral.up().client() as client,
    ):

        def request(verb, id):
            time.sleep(REST)
            action = ActOnJobs(action=JobAction(verb=verb), ids=[id])
            return timed(lambda: None, lambda: client.call(action).ok)

        def kill(id, cgroup):
            """Until the cgroup has gone, as for Slurm; and until the job's end is recorded and answered."""
            time.sleep(REST)
            line = request_frame(2, ActOnJobs(action=JobAction(verb="kill"), ids=[id]))
            with corral.client() as other:
                other.call(Hello())
                start = time.perf_counter()
                removed = timed(lambda: other.socket.sendall(line), lambda: not cgroup.exists())
                assert b'"ok":true' in other.socket.recv(4096)
                times["kill-answered"].append(1000 * (time.perf_counter() - start))
            return removed

        for number in range(2 * ROUNDS):
            path, id = corral.work / str(number), str(number + 1)
            words = ["run", "--output", "/dev/null", "--", "sh", "-c", announcing(path, "trap '' TSTP; ")]
            times["run"].append(timed(lambda words=words: corral.popen(*words), path.exists))
            Driver(corral).wait(id, "Running")
            (pid,) = stopwatch.until(
                lambda: [p for p in nodes["n1"].pids("sleep 1000") if _is_sleep(p)], 0.01
            )
            cgroup = job_cgroup(pid)
            times["suspend"].append(request("suspend", id))
            assert is_stopped(pid)
            request("resume", id)
            if number % 2:
                times["command"].append(
                    timed(lambda id=id: corral.popen("suspend", id).communicate(), lambda: True)
                )
                assert is_stopped(pid)
            times["kill-suspended" if number % 2 else "kill"].append(kill(id, cgroup))
    return {name: median(values) for name, values in times.items()}


def _is_sleep(pid):
    return Path(f"/proc/{pid}/comm").read_text() == "sleep\n"


def measure():
    ours = _corral()
    with SlurmLab() as lab:
        slurm = {name: median(values) for name, values in in_lab(lab, "slurm", 7).items()}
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
