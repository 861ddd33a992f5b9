"""The interface of a containment driver. Methods block, and raise OSError when the kernel refuses."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from .. import procfs
from ..counters.base import Counters

NO_AFFINITY = "CPU confinement (a job can change its own affinity)"
NO_KERNEL_LIMIT = "kernel memory limits (memory is polled, and swap is not limited)"
NO_PROCESS_CAP = "a cap on a job's processes"
NO_DEVICES = "denying devices"


class DeviceNumber(NamedTuple):
    kind: str  # "c" or "b"
    major: int
    minor: int


class Entry(NamedTuple):
    """How a process with one thread puts itself into a group."""

    files: list[str]  # it writes 0 to each
    affinity: list[int] | None  # where no cpuset does the confining


class MemoryAlarm:
    """The kernel's word that a group is at its memory limit."""

    sources: Sequence[tuple[int, int]] = ()  # descriptors and the poll events to wait for

    def acknowledge(self) -> None:
        """Makes the sources quiet again. Never blocks."""
        raise NotImplementedError

    def reached(self) -> bool:
        """Whether the kernel has killed for, or is holding tasks at, this group's own limit."""
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError


class Group:
    """A job, a step of it, or a task of a step. Only tasks hold processes.

    The object is a handle: `create` makes the thing, which may also be there from an earlier agent.
    """

    def __init__(self, name: str, parent: Group | None) -> None:
        self.name = name
        self.parent = parent
        self.children: dict[str, Group] = {}
        self.cpus: list[int] = list(parent.cpus) if parent else []
        self.mems: list[int] = list(parent.mems) if parent else []
        if parent:
            parent.children[name] = self

    def child(self, name: str) -> Group:
        raise NotImplementedError

    def create(self) -> None:
        """Makes it on `cpus` and `mems`. A failure undoes itself."""

    def restrict(self, max_processes: int, denied: Sequence[DeviceNumber]) -> None:
        pass

    def entry(self) -> Entry:
        raise NotImplementedError

    def hold_beneath(self, keeper: int) -> None:
        """Names the process that adopts this task's orphans, and is not itself a member."""

    def admit(self, pid: int) -> None:
        """Takes in a process that is already running."""
        raise NotImplementedError

    def pids(self) -> list[int]:
        raise NotImplementedError

    def counters(self) -> Counters:
        raise NotImplementedError

    def place(self, cpus: list[int], mems: list[int], narrower: dict[str, list[int]]) -> None:
        """Moves it, with all beneath it. The children named in `narrower` get only those CPUs."""
        raise NotImplementedError

    def limit_memory(self, limit: int | None, pause: bool) -> None:
        """Has the kernel kill at `limit`, or hold the tasks. EBUSY if more is in use; nothing is killed."""

    def memory_alarm(self, limit: int, pause: bool) -> MemoryAlarm | None:
        """None where the kernel enforces no limit, which must then be polled."""
        return None

    def freeze(self, timeout: float, abandoned: Callable[[], bool] = bool) -> list[str] | None:
        """Returns None once all is frozen. Otherwise thaws it, and names the processes that would not."""
        self._begin_freeze()
        if wait_until(lambda: self._freeze_complete() or abandoned(), timeout) and not abandoned():
            return None
        stuck = describe(self.pids(), states="DR")
        self.thaw()
        return stuck

    def is_frozen(self) -> bool:
        raise NotImplementedError

    def thaw(self) -> None:
        raise NotImplementedError

    def signal(self, number: int) -> None:
        raise NotImplementedError

    def kill(self, timeout: float) -> bool:
        """Kills everything, even frozen or forking. False if something is left after `timeout`."""
        return wait_until(self._kill_pass, timeout)

    def remove_unmetered(self) -> None:
        """Once it is empty, starts its removal with the parts that hold none of its totals."""

    def remove(self) -> None:
        """Removes it once it is empty, leaves first."""
        if self.parent:
            self.parent.children.pop(self.name, None)
        for group in list(self.walk()):
            group.children.clear()

    def drift(self) -> list[str]:
        """What someone else has changed in it, in words."""
        return []

    def contains(self, pid: int) -> bool:
        return True

    def walk(self) -> Iterator[Group]:
        """Itself and all beneath it, parents first."""
        yield self
        for child in list(self.children.values()):
            yield from child.walk()

    def _placement(self, cpus: list[int], narrower: dict[str, list[int]]) -> list[tuple[Group, list[int]]]:
        """Each group's CPUs after a move, parents first."""
        return [(self, cpus)] + [
            (group, narrower.get(name, cpus))
            for name, child in list(self.children.items())
            for group in child.walk()
        ]

    def _begin_freeze(self) -> None:
        raise NotImplementedError

    def _freeze_complete(self) -> bool:
        return self.is_frozen()

    def _kill_pass(self) -> bool:
        """Kills what is there. True if nothing was."""
        raise NotImplementedError


class Driver:
    name: str
    lacks: Sequence[str]  # what it cannot enforce

    def cpus(self) -> set[int]:
        """Those that jobs may use."""
        raise NotImplementedError

    def usable_mems(self, wanted: list[int]) -> list[int]:
        """Those of the memory nodes that jobs may use; if none, the ones that they may."""
        return wanted

    def job(self, job: str, uid: int) -> Group:
        raise NotImplementedError

    def existing(self) -> dict[str, int]:
        """The jobs of which the kernel has a trace, each with its uid."""
        return {}

    def close(self) -> None:
        """Removes the subtree, unless jobs are left in it."""


def wait_until(condition: Callable[[], object], timeout: float) -> bool:
    """Polls, quickly at first: the kernel mostly needs well under a millisecond."""
    began = time.monotonic()
    while not condition():
        waited = time.monotonic() - began
        if waited >= timeout:
            return False
        time.sleep(min(0.05, max(0.0001, waited / 8)))
    return True


def describe(pids: Sequence[int], states: str = "") -> list[str]:
    """Names processes for a message: those in `states` if there are any, and a few at most."""
    processes = list(procfs.read_processes(sorted(pids)).values())
    chosen = [process for process in processes if process.state in states] or processes
    names = [f"{process.pid} ({process.name}, state {process.state})" for process in chosen[:8]]
    return names + ([f"{len(chosen) - 8} more"] if len(chosen) > 8 else [])
