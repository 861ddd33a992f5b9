"""What a test does to a running node, and sees of it, through /proc and the node's first process."""

import os
import shutil
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

from backend.agent.bootstrap import resident_pid
from tests.support.driver import is_frozen
from tests.support.waiting import wait_until

PATH = "/usr/sbin:/usr/bin:/sbin:/bin"
SSHD = shutil.which("sshd", path=PATH)
NAMESPACES = ["--net", "--mount", "--pid", "--ipc", "--uts"]


def sh(script, *prefix, check=True, **options):
    command = [*map(str, prefix), "sh", "-ec", script]
    options = {"stdin": subprocess.DEVNULL, "timeout": 120, "cwd": "/"} | options
    done = subprocess.run(command, capture_output=True, text=True, env={"PATH": PATH}, **options)
    assert done.returncode == 0 or not check, f"{script}\n{done.stdout}{done.stderr}"
    return done


class Machine:
    """`folder` has its host key, and lies beside sshd_config. A subclass sets `_init`, the first process."""

    def __init__(self, folder, cgroups):
        self.folder = folder
        self.cgroups = cgroups

    def run(self, script, check=True, user=None, **options):
        """Runs a shell script on the node, as root and without SSH."""
        become = ["setpriv", "--reuid", user, "--regid", user, "--clear-groups"] if user else []
        return sh(script, "nsenter", "-t", self._init, *NAMESPACES, *become, check=check, **options)

    def path(self, path):
        """One of the node's files, as seen from here."""
        return Path(f"/proc/{self._init}/root{path}")

    def pids(self, text):
        """Pids, valid on this machine, of the node's processes whose command line has that text."""
        namespace, found = os.readlink(f"/proc/{self._init}/ns/pid"), []
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                is_here = os.readlink(process / "ns/pid") == namespace
                if is_here and text.encode() in (process / "cmdline").read_bytes().replace(b"\0", b" "):
                    found.append(int(process.name))
        return found

    def frozen_processes(self, text):
        """For each process with that text, whether it is frozen."""
        return [is_frozen(pid) for pid in self.pids(text)]

    def frozen_jobs(self):
        """For the id of each job that has a cgroup, whether that is frozen."""
        v1 = "freezer" in self.cgroups
        root, frozen = self.cgroups.get("freezer" if v1 else ""), {}
        for job in root.glob("corral-*/uid_*/job_*") if root else ():
            with suppress(OSError):
                state = (job / ("freezer.state" if v1 else "cgroup.events")).read_text()
                frozen[job.name.removeprefix("job_")] = ("FROZEN" if v1 else "frozen 1") in state
        return frozen

    def find_cgroups(self, pattern):
        return [str(path) for root in set(self.cgroups.values()) for path in root.glob(pattern)]

    def stall(self):
        """TCP still answers, but sshd forwards nothing."""
        self.signal_sshd(signal.SIGSTOP)

    def kill_agent(self):
        for lock in self.path("/run/corral-agent").glob("*/agent.lock"):
            if pid := resident_pid(str(lock.parent)):
                os.kill(pid, signal.SIGKILL)

    def kill_sshd(self):
        """The listener and every session."""
        wait_until(lambda: not self.signal_sshd(signal.SIGKILL))

    def start_sshd(self):
        joins = "".join(f"echo $$ >{path}/cgroup.procs\n" for path in set(self.cgroups.values()))
        start = f"{SSHD} -f {self.folder.parent}/sshd_config -h {self.folder}/host_key -E {self.folder}/log"
        self.run(f"{joins}rm -f /run/listener.pid\n{start}")
        wait_until(self.path("/run/listener.pid").exists, f"sshd on {self.folder.name}", every=0.005)

    def signal_sshd(self, number):
        found = []
        for pid in self.pids("sshd"):
            with suppress(OSError):
                if Path(f"/proc/{pid}/comm").read_text().startswith("sshd"):
                    os.kill(pid, number)
                    found.append(pid)
        return found
