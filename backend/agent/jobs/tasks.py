"""A task: one command beneath its keeper, and what it has used."""

from __future__ import annotations

import binascii
import os
import signal
import socket
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from .. import procfs
from ..accounts import groups_of
from ..containment.base import Group
from ..containment.processes import signal_process
from ..counters.base import Counters, Usage
from ..protocol import Command
from ..runtime import Refusal
from .become import receive
from .host import Host
from .keepers import Keeper
from .record import Record

if TYPE_CHECKING:
    from .become import Order

_BRIEF = 2.0  # seconds; sampling may miss the peak of a task that is over sooner
_EARLY_LOOKS = (0.02, 0.06, 0.2, 0.6)


def order_for(record: Record, launch: Command, variables: dict[str, str]) -> Order:
    """All but where the task goes: `Task.launch` adds its cgroups, and the caller its output."""
    command = [binascii.a2b_base64(word) for word in launch["command"]]
    if not command or not command[0]:
        raise Refusal("the command is empty", "USER_ERROR")
    pairs = (binascii.a2b_base64(entry).partition(b"=") for entry in launch["environment"])
    environment = {name: value for name, equals, value in pairs if name and equals}
    own = {**record.variables, **variables, "PWD": launch["directory"]}
    environment.update({os.fsencode(name): os.fsencode(value) for name, value in own.items()})
    groups = groups_of(record.runs_as, record.gid)
    return {
        "cgroups": [],
        "affinity": None,
        "uid": record.runs_as,
        "gid": record.gid,
        "groups": groups,
        "submitter": (record.uid, groups if record.temp_uid is None else groups_of(record.uid, record.gid)),
        "command": command,
        "environment": environment,
        "directory": launch["directory"],
        "umask": launch["umask"],
        "output": None,
        "terminal": False,
    }


def greatest(*usages: Usage) -> Usage:
    """Several counts of the same thing, each of which may have missed some of it."""
    merged: Usage = {}
    for usage in usages:
        for key, value in usage.items():
            if merged.get(key) is None or (value or 0) > (merged[key] or 0):
                merged[key] = value
    if usages:  # the two halves of CPU time come from one count
        best = max(usages, key=lambda usage: (usage.get("cpu_user") or 0) + (usage.get("cpu_system") or 0))
        merged.update({key: best[key] for key in ("cpu_user", "cpu_system") if key in best})
    return merged


class Task:
    def __init__(self, host: Host, group: Group, address: str, on_exit: Callable[[], object]) -> None:
        """`on_exit` runs once, on the loop or in a worker, and must not block."""
        self.group = group
        self.keeper: Keeper | None = None
        self.exited = False
        self.exit_status: int | None = None  # stays None if its keeper was killed
        self.exited_at: float | None = None
        self.reason = ""
        self.usage: Usage = {}
        self._host, self._address, self._on_exit = host, address, on_exit
        self._outcome: socket.socket | None = None
        self._counters: Counters | None = None
        self._began: float | None = None
        self._mapped_files = 0
        self._polled = self._listening = False

    @property
    def running(self) -> bool:
        return self._listening and not self.exited

    def launch(self, order: Order, held: list[int], stdio: list[int]) -> None:
        """Never waits for anything of the user's; `await_execution` does."""
        entry = self.group.entry()
        order = {**order, "cgroups": entry.files, "affinity": entry.affinity}
        self._outcome, far_end = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with far_end:
            self.keeper = self._host.spawner.spawn(order, self._address, held, stdio, far_end.fileno())
        self._began = time.monotonic()
        self.group.hold_beneath(self.keeper.state.keeper)

    def await_execution(self, on_output: Callable[[int], object] = os.close) -> None:
        """Raises Refusal if the command could not be run. Follow it with `listen` in either case."""
        assert self._outcome and self.keeper
        with self._outcome as outcome:
            while True:
                message, fds = receive(outcome)
                if fds:
                    self.keeper.hold(fds[0])
                    on_output(fds[0])
                elif message:
                    event, _, self.reason = message.decode(errors="replace").partition(" ")
                    raise Refusal(self.reason, event)
                else:
                    return

    def adopt(self) -> list[int]:
        """Returns the descriptors that its keeper held. Follow it with `listen`."""
        self.keeper = Keeper.find(self._address)
        if self.keeper is None:
            return []
        self.group.hold_beneath(self.keeper.state.keeper)
        return self.keeper.held

    def listen(self, polled: bool) -> None:
        """`polled`: no cgroup counts its memory."""
        self._polled, self._listening = polled, True
        if self.keeper:
            self.keeper.listen(self._host.loop, self._heard)
        self._host.loop.call_soon(self._heard)
        for delay in _EARLY_LOOKS if polled and self._began else ():
            self._host.loop.call_later(delay, self._host.loop.in_thread, self._look_early)

    def survey(self) -> None:
        """Counters know of peaks only since the first call."""
        self._counters = self._counters or self.group.counters()
        self.vouch_for_peak(self._counters)
        self.usage = greatest(self.usage, self._counters.usage())

    def vouch_for_peak(self, counters: Counters) -> None:
        """Tells them of the largest process that has ended, less what it moved through mapped files."""
        if (keeper := self.keeper) and keeper.state.max_rss:
            counters.allow_for(keeper.state.max_rss - procfs.read_mapped_io(keeper.state.keeper))

    def reaped_usage(self) -> Usage:
        """The kernel's own account of the processes that have ended."""
        if self.keeper is None:
            return {}
        state = self.keeper.state
        keys = ("cpu_user", "cpu_system", "major_faults", "read_bytes", "written_bytes")
        usage: Usage = {key: getattr(state, key) for key in keys}
        if self._polled and self._began and self.exited_at and self.exited_at - self._began < _BRIEF:
            usage["mem_peak"] = max(0, state.max_rss - self._mapped_files)
        return usage

    def strays(self) -> list[procfs.Process]:
        """What still descends from its keeper. Once its group is empty, that was moved out of it."""
        if self.keeper is None or self.keeper.wait_until_empty(0.05):
            return []
        table = procfs.read_processes()
        return [table[pid] for pid in procfs.descendants([self.keeper.state.keeper], table)]

    def kill_strays(self) -> bool:
        """True once its keeper has reaped everything."""
        for process in self.strays():
            signal_process(process.pid, process.started, signal.SIGKILL)
        if self.keeper and not self.keeper.wait_until_empty(0):
            return False
        self._take_exit_status()
        return True

    def dismiss(self) -> None:
        keeper, self.keeper, self.exited = self.keeper, None, True
        if keeper:
            keeper.dismiss()
        if self._counters:
            self._counters.close()

    def _take_exit_status(self) -> None:
        keeper = self.keeper
        if keeper and keeper.state.exit_status is not None:
            self.exit_status, self.exited_at = keeper.state.exit_status, keeper.state.exited_at

    def _heard(self) -> None:
        self._take_exit_status()
        if self.exited:
            return
        keeper = self.keeper
        if self.exit_status is not None:
            self.exited = True
            self._on_exit()
        elif keeper is None or keeper.gone:
            self._host.loop.in_thread(self._outlast)

    def _outlast(self) -> None:
        """Without a keeper, a task has ended when nothing of it is left."""
        if self.exited:
            return
        if any(not process.dead for process in procfs.read_processes(self.group.pids()).values()):
            self._host.loop.call_later(0.5, self._heard)
        else:
            self.exited, self.reason = True, "its exit status is unknown: its keeper process was killed"
            self._on_exit()

    def _look_early(self) -> None:
        """The kernel's peak for a process includes the files that it maps, which are not its memory."""
        if not self.exited:
            self.survey()
            for process in procfs.read_processes(self.group.pids()).values():
                if resident := procfs.read_resident(process):
                    self._mapped_files = max(self._mapped_files, resident.files)
