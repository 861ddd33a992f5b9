"""A real agent, driven as the server drives it, and the kernel's own view of its jobs."""

import base64
import glob
import itertools
import json
import os
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from backend.agent import procfs
from backend.agent.cgroupfs import subtree
from backend.agent.containment.cgroup1 import ALWAYS_FROZEN
from tests.support.agent import LocalAgent, Refused
from tests.support.waiting import wait_until

MIB = 1 << 20
STRANGER = 61234  # a uid without an account
NO_LIMITS = {"mem": None, "vmem": None, "time": None}
UNTIL_RELEASED = "until [ -e $CORRAL_JOB_ID.go ]; do sleep 0.02; done"
FORK_STORM = [
    "bash",
    "-c",
    "exec 2>/dev/null; storm() { storm | storm & }; storm; echo; while :; do storm; done",
]
SETTINGS = {
    "containment": "auto",
    "cgroup": None,
    "devices": [],
    "prologue": None,
    "epilogue": None,
    "hook_timeout": 30,
    "kill_grace": 30,
    "freeze_timeout": 30,
    "cleanup_timeout": 30,
    "max_processes": 4096,
}


def python(code):
    return [sys.executable, "-IS", "-uc", code]


def encoded(words):
    return [base64.b64encode(os.fsencode(word)).decode() for word in words]


def text_of(chunks, stream="stdout"):
    return b"".join(base64.b64decode(chunk.get(stream, "")) for chunk in chunks).decode()


def refusal(action, *args, **keywords):
    with pytest.raises(Refused) as refused:
        action(*args, **keywords)
    return refused.value


def holding(mib, then="time.sleep(600)"):
    """A command that touches this much memory and prints its pid."""
    return python(f"import os, time\nheld = b'x' * ({mib} << 20)\nprint(os.getpid())\n{then}")


def allowed_cpus(pid):
    return sorted(os.sched_getaffinity(pid))


class Node:
    """`folder` must be one that every user can reach."""

    def __init__(self, folder, driver="cgroup", popen=None, as_over_ssh=False, **settings):
        """`as_over_ssh` uses the machine's own folders and edits authorized_keys: for private namespaces."""
        self.folder = Path(folder)
        self.tmp = self.folder / "tmp"
        self.work = self.folder / "work"
        for shared in (self.tmp, self.work, self.folder / "agents"):
            shared.mkdir(exist_ok=True)
            shared.chmod(0o1777)
        containment = "processes" if driver == "processes" else "auto"
        self.settings = {**SETTINGS, "tmp_root": str(self.tmp), "containment": containment, **settings}
        home = None if as_over_ssh else self.folder / "agents"
        self.agent = LocalAgent(home, {"jobs": self.settings}, **(popen or {}))
        self.call = self.agent.call
        self.jobs = []
        self._ids = itertools.count(1)

    def __enter__(self):
        self.agent.__enter__()
        self.hardware = self.agent.answer["jobs"]["hardware"]
        self.driver = self.hardware["containment"]
        self.cpus = [cpu["cpu"] for cpu in self.hardware["cpus"]]
        return self

    def __exit__(self, *_):
        self.agent.stop()

    def configure(self, **settings):
        return self.agent.hello({"jobs": {**self.settings, **settings}})["jobs"]

    def inventory(self):
        return self.agent.hello()["jobs"]["jobs"]

    def job(self, **spec):
        self.jobs.append(Job(self, str(next(self._ids)), **spec))
        return self.jobs[-1]

    def run(self, command, **spec):
        return self.job(**spec).prepare().start(command)

    def need_cpus(self, count):
        if len(self.cpus) < count:
            pytest.skip(f"needs {count} CPUs")

    def mems_of(self, cpus):
        return sorted({mem for cpu in self.hardware["cpus"] if cpu["cpu"] in cpus for mem in cpu["mems"]})

    def roots(self):
        """The agent's subtree in each hierarchy."""
        return json.loads(Path(self.agent.folder, "containment.json").read_text())["roots"]

    def cgroups(self):
        found = [path for root in self.roots().values() for path in subtree(root)[1:]]
        return [path for path in found if os.path.basename(path) != ALWAYS_FROZEN]

    def keepers(self):
        """The spawner and the keepers."""
        name = os.path.basename(self.agent.folder).encode()
        lines = {pid: procfs.read_file(f"/proc/{pid}/cmdline") or b"" for pid in procfs.all_pids()}
        return [pid for pid, line in lines.items() if b"\0corral-keeper\0" + name in line]

    def tidy(self):
        while self.jobs:
            job = self.jobs.pop()
            job.end()
            job.forget()

    def assert_nothing_left(self):
        assert self.cgroups() == []
        assert os.listdir(self.tmp) == []
        assert glob.glob(f"{self.agent.folder}/jobs/*") == []
        wait_until(lambda: len(self.keepers()) <= 1, "the keepers to exit")
        assert "Traceback" not in self.agent.log(), self.agent.log()


class Job:
    def __init__(self, node, job_id, cpus=None, uid=None, mem=None, vmem=None, time=None, **spec):
        self.node, self.id = node, job_id
        self.output = node.work / f"{job_id}.out"
        cpus = cpus or node.cpus
        self.spec = {
            "job": job_id,
            "uid": os.geteuid() if uid is None else uid,
            "gid": os.getegid() if uid is None else uid,
            "user": "someone",
            "cpus": cpus,
            "mems": node.mems_of(cpus),
            "devices": [],
            "limits": {"mem": mem, "vmem": vmem, "time": time},
            "on_limit": "kill",
            "nodes": [[node.agent.node, len(cpus), 1]],
            "key": None,
            "temp_uid": None,
            **spec,
        }
        self.steps = itertools.count(1)

    def call(self, op, **args):
        return self.node.call(op, job=self.id, **args)

    def prepare(self):
        self.node.call("prepare", **self.spec)
        return self

    def launch(self, command, environment=(), directory=None, umask=0o022):
        return {
            "command": encoded(["sh", "-c", command] if isinstance(command, str) else command),
            "environment": encoded(["PATH=/usr/bin:/bin", *environment]),
            "directory": str(directory or self.node.work),
            "umask": umask,
        }

    def start(self, command, output="", **launch):
        output = str(output or self.output) if output is not None else None
        self.call("start", launch=self.launch(command, **launch), output=output)
        return self

    def exec(self, command, tasks=1, cpus=None, **limits):
        return self.node.agent.request(
            "exec",
            job=self.id,
            step=next(self.steps),
            tasks=list(range(tasks)),
            total_tasks=tasks,
            launch=self.launch(command),
            cpus=cpus,
            limits={**NO_LIMITS, **limits},
        )

    def set(self, cpus=None, **limits):
        cpus = cpus or self.spec["cpus"]
        limits = {**self.spec["limits"], **limits}
        self.call("set", cpus=cpus, mems=self.node.mems_of(cpus), limits=limits)
        self.spec.update(cpus=cpus, limits=limits)

    def report(self, timeout=90):
        return self.node.agent.next_report("job", lambda body: body["job"] == self.id, timeout)

    def finish(self):
        """Waits for the command to end by itself, and returns what it printed."""
        report = self.report()
        assert (report["what"], report["exit_status"]) == ("exited", 0), (report, self.text())
        return self.text()

    def end(self, note=""):
        return self.call("end", note=note)

    def forget(self):
        self.call("forget")

    def text(self):
        with suppress(FileNotFoundError):
            return self.output.read_text(errors="replace")
        return ""

    def lines(self, count):
        wait_until(lambda: self.text().count("\n") >= count, f"{count} lines of output")
        return self.text().splitlines()[:count]

    def printed_pids(self, count):
        return [int(line) for line in self.lines(count)]

    def release(self):
        """Lets the command past UNTIL_RELEASED."""
        (self.node.work / f"{self.id}.go").touch()

    def frozen_in_kernel(self, pids):
        if self.node.driver == "cgroup1":
            return (self.cgroup("freezer") / "freezer.state").read_text() == "FROZEN\n"
        if self.node.driver == "cgroup2":
            return "frozen 1" in (self.cgroup("freezer") / "cgroup.events").read_text()
        return all(process.state == "T" for process in procfs.read_processes(pids).values())

    def cgroup(self, controller):
        roots = self.node.roots()
        return Path(roots.get(controller) or roots[""], f"uid_{self.spec['uid']}", f"job_{self.id}")
