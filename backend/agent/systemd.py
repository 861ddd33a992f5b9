"""Where systemd runs, the agent lives in a delegated unit of its own.

That puts it and its jobs out of the reach of a logout, of `daemon-reload` and of the server's unit. The unit
is a scope, which lasts while any process is in it. An idle anchor process keeps it, and so the cgroups of
jobs, from one agent to the next; each agent joins the anchor.
"""

from __future__ import annotations

import os
import signal
import subprocess
import time
from contextlib import suppress

from .bootstrap import agent_name
from .cgroupfs import read, write
from .commands import run_command
from .runtime import Agent

CALL_SECONDS = 60
LEAF = "agent"
UNIT_PREFIX = "corral-agent-"


class SystemdFailure(Exception):
    pass


def systemd_runs() -> bool:
    return os.path.isdir("/run/systemd/system")


class Unit:
    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._name = f"{UNIT_PREFIX}{agent_name(agent.cluster, agent.node)}.scope"
        self._uid = os.geteuid()
        self._manager = "--user" if self._uid else "--system"
        self._environment = {"XDG_RUNTIME_DIR": f"/run/user/{self._uid}"}
        self._linger_mark = f"/run/user/{self._uid}/corral-enabled-linger"

    def enter(self) -> None:
        """Before the agent has children. If it fails, the agent stays where it is, with a warning."""
        if not systemd_runs():
            return
        try:
            if self._uid:
                self._outlive_logout()
            path = self._find() or self._create()
            self._move_in(os.getpid(), path)
        except (SystemdFailure, OSError) as error:
            self._agent.warnings.append(
                f"the agent has no systemd unit, so a logout may end its jobs: {error}"
            )
        else:
            self._agent.delegated = path

    def leave(self) -> None:
        """The unit goes by itself once the agent, too, has exited."""
        folders = _folders(self._agent.delegated) if self._agent.delegated else []
        for pid in {pid for folder in folders for pid in read(f"{folder}/{LEAF}/cgroup.procs").split()}:
            if read(f"/proc/{pid}/cmdline") == "sleep\0infinity\0":
                with suppress(ProcessLookupError):
                    os.kill(int(pid), signal.SIGKILL)
        if self._uid and os.path.exists(self._linger_mark):
            with suppress(SystemdFailure, OSError):
                units = self._run("systemctl", self._manager, "--no-legend", "list-units", f"{UNIT_PREFIX}*")
                if all(self._name in line for line in units.splitlines()):
                    os.unlink(self._linger_mark)
                    self._run("loginctl", "--no-ask-password", "disable-linger", str(self._uid))

    def _outlive_logout(self) -> None:
        """A user's manager stops at their last logout, with all its units, unless they linger."""
        with suppress(SystemdFailure):
            if self._run("loginctl", "show-user", str(self._uid), "--value", "-p", "Linger") == "yes":
                return
        try:
            self._run("loginctl", "--no-ask-password", "enable-linger", str(self._uid))
        except SystemdFailure:
            raise SystemdFailure(f"ask root to run `loginctl enable-linger {self._uid}`") from None
        deadline = time.monotonic() + CALL_SECONDS
        while not os.path.exists(f"/run/user/{self._uid}/systemd/private") and time.monotonic() < deadline:
            time.sleep(0.05)
        with open(self._linger_mark, "w"):
            pass

    def _find(self) -> str:
        shown = self._run("systemctl", self._manager, "show", "-p", "ControlGroup", "--value", self._name)
        return shown if shown and _folders(shown) else ""

    def _create(self) -> str:
        description = f"corral's agent and jobs on {self._agent.node}"
        options = ["--scope", "--quiet", "--collect", f"--unit={self._name}", f"--description={description}"]
        properties = ["-p", "Delegate=yes", "-p", "TasksMax=infinity"]
        anchor = subprocess.Popen(
            ["systemd-run", self._manager, *options, *properties, "sh", "-c", "echo; exec sleep infinity"],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={**os.environ, **self._environment},
            start_new_session=True,
        )
        assert anchor.stdout
        with anchor.stdout:
            complaint = anchor.stdout.readline().decode(errors="replace").strip()
        if complaint or not (path := self._find()):
            anchor.kill()
            anchor.wait()
            raise SystemdFailure(complaint or "systemd-run failed")
        self._move_in(anchor.pid, path)
        return path

    def _move_in(self, pid: int, path: str) -> None:
        """Into a leaf, since a cgroup that holds processes cannot hand controllers to its children."""
        leaves = [f"{folder}/{LEAF}" for folder in _folders(path) if os.access(folder, os.W_OK)]
        for leaf in leaves:
            os.makedirs(leaf, exist_ok=True)
        try:
            for leaf in leaves:
                write(f"{leaf}/cgroup.procs", pid)
        except PermissionError:  # out of a login session, a user's process is moved only by their manager
            manager = [
                "org.freedesktop.systemd1",
                "/org/freedesktop/systemd1",
                "org.freedesktop.systemd1.Manager",
            ]
            call = ["AttachProcessesToUnit", "ssau", self._name, f"/{LEAF}", "1", str(pid)]
            self._run("busctl", self._manager, "call", *manager, *call)

    def _run(self, *command: str) -> str:
        finished = run_command(command, CALL_SECONDS, environment=self._environment)
        if finished.exit_status != 0:
            raise SystemdFailure(finished.text.rpartition("\n")[2][:300] or f"{command[0]} failed")
        return finished.text


def _folders(path: str) -> list[str]:
    """The unit's cgroup: one on v2; on v1, one in each hierarchy that systemd has made it in."""
    is_unified = os.path.exists("/sys/fs/cgroup/cgroup.controllers")
    hierarchies = [""] if is_unified else sorted(os.listdir("/sys/fs/cgroup"))
    found = [os.path.realpath(f"/sys/fs/cgroup/{hierarchy}{path}") for hierarchy in hierarchies]
    return [folder for folder in dict.fromkeys(found) if os.path.exists(f"{folder}/cgroup.procs")]
