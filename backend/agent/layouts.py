"""Where Slurm and OAR keep their jobs' cgroups. Nothing here writes."""

from __future__ import annotations

import os
import re
from typing import NamedTuple

from . import cgroupfs, procfs
from .cgroupfs import UNIFIED, read

_CONTROLLERS = (UNIFIED, "freezer", "cpuset", "cpuacct", "memory", "pids")
_NOT_JOBS = ("system",)  # where slurmstepd waits for its job


class Found(NamedTuple):
    jobs: dict[str, dict[str, str]]  # by label, its folder by controller
    strange: list[str]  # among the scheduler's folders, but of no known layout
    parents: list[str]  # where a job's folder may appear


class _Level(NamedTuple):
    pattern: str  # the last level's group is the label
    exclusive: bool = True  # the parent is the scheduler's, so whatever does not match is strange


def _levels(scheduler: str, node: str, unified: bool) -> list[_Level]:
    node = re.escape(node)
    if scheduler == "oar" and unified:
        return [_Level(r"oar\.slice", False), _Level(r"oar-u\d+\.slice"), _Level(r"oar-u\d+-j(\d+)\.slice")]
    if scheduler == "oar":
        return [_Level("oar", False), _Level(r".+_(\d+)")]
    if unified:
        return [
            _Level(r"(?!user\.)[^.]+\.slice", False),  # CgroupSlice may name another than system.slice
            _Level(rf"(?:{node}_)?slurmstepd\.scope", False),
            _Level(r"job_(\d+)|(s[0-9A-Z]{13})"),
        ]
    return [_Level(rf"slurm(?:_{node})?", False), _Level(r"uid_\d+"), _Level(r"job_(\d+)")]


def mounts(mountinfo: str = "/proc/self/mountinfo") -> dict[str, str]:
    """By controller. Of several mounts, the last that is still in view."""
    return {
        controller: mount.point
        for mount in cgroupfs.mounts(mountinfo)
        for controller in mount.controllers
        if controller in _CONTROLLERS and os.path.exists(f"{mount.point}/cgroup.procs")
    }


def _folders(parent: str) -> list[str]:
    try:
        with os.scandir(parent) as entries:
            return [entry.name for entry in entries if entry.is_dir(follow_symlinks=False)]
    except OSError:
        return []


def find_jobs(scheduler: str, node: str, roots: dict[str, str]) -> Found:
    found = Found({}, [], [])

    def descend(controller: str, parent: str, levels: list[_Level]) -> None:
        found.parents.append(parent)
        for name in _folders(parent):
            match, path = re.fullmatch(levels[0].pattern, name), f"{parent}/{name}"
            if match is None:
                if levels[0].exclusive and name not in _NOT_JOBS:
                    found.strange.append(path)
            elif levels[1:]:
                descend(controller, path, levels[1:])
            else:
                found.jobs.setdefault(match[match.lastindex or 0], {})[controller] = path

    for controller, root in roots.items():
        descend(controller, root, _levels(scheduler, node, controller == UNIFIED))
    return found


def confined_to(folders: dict[str, str]) -> str:
    """The CPU list that the scheduler set, if it set one."""
    folder = folders.get("cpuset") or folders.get(UNIFIED)
    return read(f"{folder}/cpuset.cpus") if folder else ""


def has_stopped(folders: dict[str, str]) -> bool | None:
    """Whether each process is frozen or stopped; None if there is none. Slurm's own helper stays awake."""
    top = folders.get("freezer") or folders.get(UNIFIED) or next(iter(folders.values()))
    stopped = None
    for folder, _, _ in os.walk(top):
        pids = map(int, read(f"{folder}/cgroup.procs").split())
        state = read(f"{folder}/freezer.state") or read(f"{folder}/cgroup.events")
        if "FROZEN" in state or "frozen 1" in state:
            stopped = True
            continue
        for process in filter(None, map(procfs.read_process, pids)):
            if not process.dead and process.name != "slurmstepd":
                if process.state not in ("T", "t"):
                    return False
                stopped = True
    return stopped
