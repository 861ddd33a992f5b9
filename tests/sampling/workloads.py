"""Real processes under each kind of counters. Standard library only."""

import os
import subprocess
import sys
from contextlib import suppress

from backend.agent import procfs
from backend.agent.counters.cgroup1 import Cgroup1Counters
from backend.agent.counters.cgroup2 import Cgroup2Counters
from backend.agent.counters.processes import ProcessCounters
from tests.support.waiting import wait_until

MIB = 1 << 20


class Unavailable(Exception):
    pass


def _make_cgroups(driver):
    """Beneath our own. Returns them by controller; "" is cgroup v2."""
    with open("/proc/self/cgroup") as file:
        own = {
            name: path
            for _, names, path in (line.strip().split(":", 2) for line in file)
            for name in names.split(",")
        }
    made, name = {}, f"corral-test-{os.urandom(4).hex()}"
    try:
        for controller in ("cpuacct", "memory", "pids") if driver == "cgroup1" else ("",):
            folder = os.path.normpath(f"/sys/fs/cgroup/{controller}/{own[controller]}/{name}")
            if not os.path.exists(os.path.dirname(folder) + "/cgroup.procs"):
                raise KeyError(controller)
            os.mkdir(folder)
            made[controller] = folder
    except (KeyError, OSError) as error:
        for folder in made.values():
            os.rmdir(folder)
        raise Unavailable(f"no {driver} cgroup can be made here: {error!r}") from None
    return made


class Workload:
    """Runs Python code that has `ready()`, which tells the test and waits for `proceed`."""

    PRELUDE = (
        "import mmap, os, sys, time\n"
        "MIB = 1 << 20\n"
        "def ready(*words): print(*words, flush=True); sys.stdin.readline()\n"
        "def burn(seconds):\n"
        "    end = time.process_time() + seconds\n"
        "    while time.process_time() < end: sum(range(2000))\n"
        "ready()\n"
    )

    def __init__(self, driver, code):
        self.cgroups = {} if driver == "processes" else _make_cgroups(driver)
        self.process = None
        self._driver, self._code = driver, code

    def __enter__(self):
        join = "".join(f"echo $$ > {folder}/cgroup.procs; " for folder in self.cgroups.values())
        self.process = subprocess.Popen(
            ["sh", "-ec", join + 'exec "$@"', "sh", sys.executable, "-S", "-c", self.PRELUDE + self._code],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        self.process.stdout.readline()
        self.counters = self.make_counters()
        return self

    def make_counters(self, without=()):
        if self._driver == "processes":
            return ProcessCounters(self.pids)
        if self._driver == "cgroup1":
            return Cgroup1Counters({name: path for name, path in self.cgroups.items() if name not in without})
        return Cgroup2Counters(self.cgroups[""])

    def pids(self):
        return [pid for pid, found in procfs.read_processes().items() if found.session == self.process.pid]

    def proceed(self):
        """Until its next `ready`, whose words it returns."""
        self.process.stdin.write("\n")
        self.process.stdin.flush()
        return self.process.stdout.readline().split()

    def __exit__(self, *_):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, 9)
        self.process.communicate()
        for folder in self.cgroups.values():
            wait_until(lambda folder=folder: _removed(folder))


def _removed(folder):
    with suppress(OSError):
        os.rmdir(folder)
    return not os.path.exists(folder)
