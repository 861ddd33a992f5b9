"""What a cluster has left on this machine."""

import os
from contextlib import suppress
from pathlib import Path

from backend.agent.jobs.workspace import Workspaces


def processes_of(folder):
    """The command lines, by pid, of processes that name `folder` or run in it."""
    found = {}
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            command = (process / "cmdline").read_bytes()
            traces = command + (process / "environ").read_bytes() + bytes((process / "cwd").readlink())
            if bytes(folder) in traces:
                found[int(process.name)] = command.replace(b"\0", b" ")
    return found


def cgroups_of(pid):
    """The folders of a process's cgroups."""
    lines = (line.split(":", 2) for line in Path(f"/proc/{pid}/cgroup").read_text().splitlines())
    return {Path("/sys/fs/cgroup", names.removeprefix("name="), path[1:]) for _, names, path in lines}


def job_folders_of(agent):
    """Those in /tmp, of the agent that has this name."""
    pattern = Workspaces(agent).path_for("", "*").rpartition("-")[0]
    return list(Path("/tmp").glob(pattern))


def left_by(agent):
    """The cgroups and job folders of a local agent that this process has started."""
    cgroups = (folder / f"corral-{agent}" for folder in cgroups_of(os.getpid()))
    return [*filter(Path.exists, cgroups), *job_folders_of(agent)]
