"""Times job control by the kernel's own files, alike for corral and its peers.

For a peer it runs as a script inside the lab, so that entering the lab is not timed:
`stopwatch.py slurm|oar|slurm-burst ROUNDS` prints JSON. Standard library only.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

POLL = 0.0002
PATIENCE = 400


def until(condition, every=POLL):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(every)
    return value


def timed(begin, done, every=POLL):
    """Milliseconds from `begin()` until `done()`. A process that `begin` returns is waited for afterwards."""
    start = time.perf_counter()
    process = begin()
    until(done, every)
    elapsed = 1000 * (time.perf_counter() - start)
    if isinstance(process, subprocess.Popen):
        assert process.wait() == 0
    return elapsed


def spawn(*command, **options):
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, **options)


def output(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def freezer_of(pid):
    lines = (line.split(":", 2) for line in Path(f"/proc/{pid}/cgroup").read_text().splitlines())
    return next(Path("/sys/fs/cgroup/freezer", path[1:]) for _, names, path in lines if names == "freezer")


def job_cgroup(pid):
    """The job's own, above its steps and tasks."""
    leaf = freezer_of(pid)
    return next(folder for folder in (leaf, *leaf.parents) if re.match(r"job[_-]\d", folder.name))


def is_stopped(pid):
    if Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] == "T":
        return True
    with suppress(OSError):
        return (freezer_of(pid) / "freezer.state").read_text() == "FROZEN\n"
    return False


def announcing(path, before=""):
    """A job that writes its pid first."""
    return f"{before}echo $$ >{path}.new; mv {path}.new {path}; exec sleep 1000"


def _slurm(folder, rounds):
    times = {name: [] for name in ("run", "suspend", "suspend-stubborn", "kill", "kill-suspended")}
    for number in range(2 * rounds):
        path, stubborn = folder / str(number), number % 2
        script = announcing(path, "trap '' TSTP; " * stubborn)
        times["run"].append(
            timed(lambda s=script: spawn("sbatch", "-o", "/dev/null", "--wrap", s), path.exists)
        )
        pid = int(path.read_text())
        cgroup, job = job_cgroup(pid), output("squeue", "-ho", "%i", "-t", "running").strip()
        time.sleep(0.5)
        suspend = timed(lambda job=job: spawn("scontrol", "suspend", job), lambda pid=pid: is_stopped(pid))
        times["suspend-stubborn" if stubborn else "suspend"].append(suspend)
        time.sleep(2.2)  # it follows SIGTSTP with SIGSTOP after two seconds
        if not stubborn:
            output("scontrol", "resume", job)
            time.sleep(0.5)
        kill = timed(lambda job=job: spawn("scancel", job), lambda cgroup=cgroup: not cgroup.exists())
        times["kill-suspended" if stubborn else "kill"].append(kill)
        until(lambda: not output("squeue", "-h"), 0.1)
    return times


def _slurm_burst(_, count):
    submit = f"seq {count} | xargs -P 2 -I@ sbatch -o /dev/null --wrap true"
    return timed(lambda: output("sh", "-c", submit), lambda: not output("squeue", "-h"), 0.5)


def _oar(folder, rounds):
    path = folder / "pid"
    said = output("runuser", "-u", "alice", "--", "oarsub", "-d", str(folder), announcing(path))
    job = re.search(r"OAR_JOB_ID=(\d+)", said)[1]
    pid, times = int(until(lambda: path.exists() and path.read_text(), 0.05)), []
    for _ in range(rounds):
        time.sleep(11)  # it is at its quickest only after ten quiet seconds
        times.append(timed(lambda: spawn("oarhold", "-r", job), lambda: is_stopped(pid), 0.002))
        until(lambda: "Suspended" in output("oarstat", "-s", "-j", job), 0.2)
        output("oarresume", job)
        until(lambda: "Running" in output("oarstat", "-s", "-j", job), 0.2)
    return times


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir="/home") as name:
        os.chmod(name, 0o777)
        os.chdir(name)
        peer = {"slurm": _slurm, "slurm-burst": _slurm_burst, "oar": _oar}[sys.argv[1]]
        print(json.dumps(peer(Path(name), int(sys.argv[2]))))
