"""Follows the jobs of an attached scheduler by their cgroups, which it only reads."""

from __future__ import annotations

import os
import threading
import time
from contextlib import suppress
from typing import Any, NamedTuple

from . import layouts
from .cgroupfs import UNIFIED
from .counters.base import Counters
from .counters.cgroup1 import Cgroup1Counters
from .counters.cgroup2 import Cgroup2Counters
from .log import log
from .loop import guarded
from .runtime import Agent, Call
from .sampler import Sampler
from .syscalls import c_library
from .topology import read_hardware
from .units import parse_cpu_list

RESCAN_SECONDS = 5.0  # makes up for a lost push or watch
SETTLE_SECONDS = 0.3  # a scheduler makes a cgroup first, and sets it up afterwards
_GATHER_SECONDS = 0.01
_STOP_PATIENCE = 1.0
_IN_CREATE_OR_DELETE = 0x100 | 0x200


class _Tracked(NamedTuple):
    identity: dict[str, int]  # changes when a controller is added, or the job is requeued to this node
    folders: dict[str, str]
    counters: Counters


class _FolderWatch:
    """inotify, which the standard library lacks."""

    def __init__(self) -> None:
        self._libc = c_library()
        self.fd: int = self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        self._watches: set[int] = set()

    def follow(self, folders: list[str]) -> bool:
        """True if one of them was not watched until now."""
        add = self._libc.inotify_add_watch
        before = self._watches
        self._watches = {add(self.fd, os.fsencode(path), _IN_CREATE_OR_DELETE) for path in folders} - {-1}
        for watch in before - self._watches:
            self._libc.inotify_rm_watch(self.fd, watch)
        return not self._watches <= before


class Foreign:
    def __init__(self, agent: Agent, sampler: Sampler) -> None:
        self._agent = agent
        self._sampler = sampler
        self._scheduler = ""
        self._jobs: dict[str, _Tracked] = {}
        self._presence: dict[str, Any] = {}
        self._watch: _FolderWatch | None = None
        self._changed = threading.Event()
        self._scanning = threading.Lock()
        agent.on_hello("foreign", self._hello)
        agent.handle("await_stopped", self._await_stopped)
        agent.handle("memory_above", self._memory_above)

    def pids(self) -> set[int]:
        return {pid for job in self._jobs.values() for pid in job.counters.pids()}

    def _hello(self, settings: dict[str, str]) -> dict[str, Any]:
        first, self._scheduler = not self._scheduler, settings["scheduler"]
        if first:
            watch = _FolderWatch()
            if watch.fd < 0:
                log("inotify is used up: jobs are noticed late")
            else:
                self._watch = watch
                self._agent.loop.watch(watch.fd, lambda: self._notice(watch.fd))
            self._agent.loop.in_thread(self._keep_scanning)
        self._scan()
        self._changed.set()  # what changes before the answer has arrived cannot be pushed
        return {**self._presence, "hardware": self._hardware()}

    def _hardware(self) -> dict[str, object]:
        roots = layouts.mounts()
        containment = "cgroup1" if roots.keys() - {UNIFIED} else "cgroup2" if roots else None
        return {**read_hardware(), "containment": containment}

    def _notice(self, fd: int) -> None:
        os.read(fd, 65536)
        self._changed.set()

    def _keep_scanning(self) -> None:
        stirred = False
        while True:
            stirred = self._changed.wait(SETTLE_SECONDS if stirred else RESCAN_SECONDS)
            time.sleep(_GATHER_SECONDS)
            self._changed.clear()
            before = self._presence
            guarded(self._scan)
            if self._presence != before or not stirred:
                self._agent.push("foreign", self._presence)

    def _scan(self) -> None:
        with self._scanning:
            found = layouts.find_jobs(self._scheduler, self._agent.node, layouts.mounts())
            if self._watch and self._watch.follow(found.parents):
                self._changed.set()  # something may have appeared there in between
            jobs = {}
            for label, folders in found.jobs.items():
                with suppress(OSError):  # it has just gone
                    jobs[label] = self._track(label, folders)
            gone, self._jobs = self._jobs.keys() - jobs.keys(), jobs
            for label in gone:
                self._sampler.untrack(label)
            cpus = {label: parse_cpu_list(layouts.confined_to(job.folders)) for label, job in jobs.items()}
            self._presence = {"jobs": cpus, "strange": sorted(found.strange)[:3]}

    def _track(self, label: str, folders: dict[str, str]) -> _Tracked:
        identity = {name: os.stat(path).st_ino for name, path in folders.items()}
        if UNIFIED in folders and os.path.exists(f"{folders[UNIFIED]}/memory.stat"):
            identity["memory.stat"] = 0
        known = self._jobs.get(label)
        if known and identity.items() <= known.identity.items():  # fewer: it is being taken down
            return known
        if known:
            self._sampler.untrack(label)
        counters = Cgroup2Counters(folders[UNIFIED]) if UNIFIED in folders else Cgroup1Counters(folders)
        self._sampler.track(label, counters)
        return _Tracked(identity, folders, counters)

    def _await_stopped(self, call: Call, label: str, stopped: bool) -> bool | None:
        """False if its processes have not all stopped (or one does not run) within a second."""
        deadline = time.monotonic() + _STOP_PATIENCE
        while True:
            job = self._jobs.get(label)
            state = layouts.has_stopped(job.folders) if job else None
            if state is None or state is stopped or time.monotonic() > deadline:
                return None if state is None else state is stopped
            time.sleep(0.02)

    def _memory_above(self, call: Call, label: str, limit: int) -> int | None:
        job = self._jobs.get(label)
        return job.counters.exceeds(limit) if job else None
