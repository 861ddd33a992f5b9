"""Real Slurm and OAR clusters, started by the scripts in tests/labs.

with SlurmLab() as lab:
    job = lab.submit("sleep 100", "--mem=100M")
    lab.wait_for_state(job, "RUNNING")
"""

import os
import re
import secrets
import shutil
import subprocess
from pathlib import Path

from tests.support.waiting import wait_until

LABS = Path(__file__).parent.parent / "labs"


class Lab:
    kind: str
    script: str
    programs: tuple[str, ...]
    nodes: tuple[str, ...]

    def __init__(self, conf=""):
        name = f"corral-lab-{secrets.token_hex(4)}"
        self.folder = Path("/var/tmp", name)  # the same inside the lab's head and outside
        self._settings = [f"LAB_NAME={name}", f"LAB_DIR={self.folder}", f"LAB_CONF={conf}"]

    @classmethod
    def missing(cls):
        """Why this lab cannot run here, or None."""
        if os.geteuid() != 0:
            return f"{cls.script} needs root"
        path = f"{os.environ['PATH']}:/usr/sbin"
        absent = [name for name in (*cls.programs, "sshd") if not shutil.which(name, path=path)]
        return f"{cls.script} needs {', '.join(absent)}" if absent else None

    def __enter__(self):
        self._control("up")
        return self

    def __exit__(self, *_):
        self._control("down")

    def _control(self, verb):
        command = ["env", *self._settings, str(LABS / self.script), verb]
        done = subprocess.run(command, capture_output=True, text=True, timeout=200)
        assert done.returncode == 0, done.stderr

    def command(self, *arguments, user=None):
        """A command line that runs `arguments` on the lab's head, as root or as alice or bob."""
        home = f"/home/{user}"
        become = ["runuser", "-u", user, "--", "env", "-C", home, f"PWD={home}"] if user else []
        return ["env", *self._settings, str(LABS / self.script), "exec", *become, *map(str, arguments)]

    def attempt(self, *arguments, user=None, timeout=120, **options):
        command = self.command(*arguments, user=user)
        options.setdefault("cwd", "/")
        return subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)

    def run(self, *arguments, **options):
        """The output of a command that must succeed."""
        done = self.attempt(*arguments, **options)
        assert done.returncode == 0, f"{arguments}: {done.stdout}{done.stderr}"
        return done.stdout

    def shell(self, script, **options):
        return self.run("bash", "-ec", script, **options)

    def state(self, job):
        """The scheduler's own word."""
        raise NotImplementedError

    def wait_for_state(self, job, *states, timeout=90):
        wait_until(lambda: self.state(job) in states, timeout=timeout)


class SlurmLab(Lab):
    kind = "slurm"
    script = "slurm-lab.sh"
    programs = ("slurmctld", "slurmd", "sbatch", "munged")
    nodes = ("n1", "n2")

    def submit(self, script, *options, user="alice"):
        return self.run("sbatch", "--parsable", *options, "--wrap", script, user=user).strip()

    def queue_held_jobs(self, count):
        """Distinct jobs, not an array."""
        submit = "sbatch -H -o /dev/null -J job{} --wrap true"
        self.shell(f"seq {count} | xargs -P 4 -I{{}} {submit} >/dev/null", timeout=60 + count / 10)

    def field(self, job, name):
        return self.run("squeue", "-h", "-t", "all", "-j", job, "-O", f"{name}:").strip()

    def state(self, job):
        return self.field(job, "State")


class OarLab(Lab):
    kind = "oar"
    script = "oar-lab.sh"
    programs = ("oar-server", "oar-database", "oarsub")
    nodes = ("node1", "node2")

    @classmethod
    def missing(cls):
        has_v1 = Path("/sys/fs/cgroup/cpuset/tasks").exists()
        return super().missing() or (None if has_v1 else "OAR 2.5 needs cgroup v1")

    def submit(self, script, *options, user="alice"):
        return re.search(r"OAR_JOB_ID=(\d+)", self.run("oarsub", *options, script, user=user))[1]

    def state(self, job):
        return self.run("oarstat", "-s", "-j", job).partition(":")[2].strip()
