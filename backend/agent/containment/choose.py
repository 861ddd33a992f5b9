"""Finds the best driver, and the one subtree in which it may work."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import NamedTuple, TypedDict

from ..cgroupfs import UNIFIED, mounts, read, write
from ..systemd import systemd_runs
from . import cgroup1, cgroup2
from .base import Driver
from .processes import ProcessDriver


class Site(TypedDict):
    """A choice, as it is kept for the next agent, which may be started in another cgroup."""

    driver: str
    roots: dict[str, str]


class _Hierarchy(NamedTuple):
    mount: str
    own: str  # the folder of this process's cgroup


def open_driver(site: Site) -> Driver:
    if site["driver"] == "cgroup2":
        return cgroup2.Cgroup2Driver(site["roots"][UNIFIED])
    if site["driver"] == "cgroup1":
        return cgroup1.Cgroup1Driver(site["roots"])
    return ProcessDriver()


def choose_site(name: str, containment: str, configured: str | None, unit: str | None) -> Site:
    """The subtree is called `name`, in the `configured` cgroup, the agent's delegated `unit`, or its own."""
    if containment == "processes":
        return Site(driver="processes", roots={})
    hierarchies = _hierarchies()
    if "freezer" in hierarchies:
        roots = {}
        for controller in cgroup1.CONTROLLERS:
            if controller in hierarchies:
                base = _base(hierarchies[controller], configured)
                if os.access(base, os.W_OK):
                    roots[controller] = f"{base}/{name}"
        if "freezer" in roots:
            return Site(driver="cgroup1", roots=roots)
    if UNIFIED in hierarchies and _kernel() >= (5, 2):  # which brought the freezer
        delegated = configured or unit
        base = _base(hierarchies[UNIFIED], delegated)
        # systemd takes back, at its next reload, whatever is made in a cgroup that it has not delegated.
        if os.access(f"{base}/cgroup.procs", os.W_OK) and (delegated or not systemd_runs()):
            if delegated:
                _hand_down_controllers(base)
            return Site(driver="cgroup2", roots={UNIFIED: f"{base}/{name}"})
    if configured:
        raise OSError(f"cluster.cgroup {configured} is not a cgroup that the agent can write to")
    return Site(driver="processes", roots={})


def _base(hierarchy: _Hierarchy, configured: str | None) -> str:
    if not configured:
        return hierarchy.own
    within = os.path.normpath("/" + configured.removeprefix("/sys/fs/cgroup")).lstrip("/")
    base = os.path.join(hierarchy.mount, within).rstrip("/")
    with suppress(OSError):
        os.mkdir(base)
        for name in ("cpus", "mems"):  # a new v1 cpuset is empty
            write(f"{base}/cpuset.{name}", read(f"{os.path.dirname(base)}/cpuset.effective_{name}"))
    return base


def _hand_down_controllers(base: str) -> None:
    """A cgroup that gives controllers to its children can hold no process itself, unless it is the root."""
    if os.path.exists(f"{base}/cgroup.type") and read(f"{base}/cgroup.procs"):
        with suppress(FileExistsError):
            os.mkdir(f"{base}/agent")
        for pid in read(f"{base}/cgroup.procs").split():
            with suppress(ProcessLookupError):
                write(f"{base}/agent/cgroup.procs", pid)
    offered = read(f"{base}/cgroup.controllers").split()
    cgroup2.enable(base, [controller for controller in cgroup2.CONTROLLERS if controller in offered])


def _kernel() -> tuple[int, ...]:
    return tuple(int(part) for part in os.uname().release.split("-")[0].split(".")[:2])


def _hierarchies() -> dict[str, _Hierarchy]:
    own = {}
    for line in read("/proc/self/cgroup").splitlines():
        _, names, path = line.split(":", 2)
        own.update(dict.fromkeys(names.split(","), path))
    found: dict[str, _Hierarchy] = {}
    for controllers, shown, point in mounts():
        for controller in own.keys() & controllers:
            inside = os.path.relpath(own[controller], shown)
            if not inside.startswith("..") and os.path.isdir(f"{point}/{inside}"):
                found.setdefault(controller, _Hierarchy(point, os.path.normpath(f"{point}/{inside}")))
    return found
