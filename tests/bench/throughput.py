"""1,000 short jobs, one command each, on two nodes that each offer this machine's CPUs; beside Slurm."""

import subprocess

from tests.bench.control import COMMAND, in_lab
from tests.bench.figures import Figure
from tests.bench.stopwatch import timed
from tests.support.corral import Corral
from tests.support.driver import Driver
from tests.support.schedulers import SlurmLab
from tests.support.sshd import SshNodes

JOBS = 1000


def measure():
    submit = f"seq {JOBS} | xargs -P 2 -I@ {COMMAND} run --output /dev/null -- true >/dev/null"
    with SshNodes(2) as nodes, Corral(nodes.config()) as corral:
        site = Driver(corral.up())
        options = {"shell": True, "check": True, "env": corral.environment, "cwd": corral.work}
        ours = timed(lambda: subprocess.run(submit, **options), lambda: not site.jobs(), 0.05)
        assert [job.exit_status for job in site.jobs(finished=True)] == [0] * JOBS
    # Without this, Slurm starts batch jobs only every three seconds.
    with SlurmLab("SchedulerParameters=batch_sched_delay=0,sched_min_interval=0") as lab:
        theirs = in_lab(lab, "slurm-burst", JOBS)
    ours, theirs = (1000 * JOBS / milliseconds for milliseconds in (ours, theirs))
    label = f"{JOBS:,} short jobs, submitted → all ended"
    return [Figure(label, "jobs/s", ours, "Slurm", theirs, times_better=5, higher_is_better=True)]
