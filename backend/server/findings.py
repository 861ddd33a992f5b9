"""What to ask a node about its health, and what its answer means."""

import posixpath
from collections.abc import Iterable, Iterator
from typing import Any

from msgspec import Struct

from backend.api.health import CheckResult
from backend.config.health import BuiltIn, Check, Expect, Health
from backend.model.text import printable
from backend.model.units import count_of, format_duration, format_size

USUAL_DISKS = ("/", "/tmp")
LITTLE = 0.02  # of a disk or of memory, when it is all that is free
MAX_MESSAGE = 600


class PathSeen(Struct):
    problem: str = ""
    size: int = 0
    free: int = 0
    out_of_inodes: bool = False
    read_only: bool = False


class CommandSeen(Struct):
    problem: str = ""
    output: str = ""


class ProcessesSeen(Struct):
    problem: str = ""
    stuck: list[str] = []
    stray: list[str] = []
    leftovers: list[str] = []


class Seen(Struct):
    """The agent's answer to `check`."""

    boot_id: str
    cpus: int
    memory: int
    free_memory: int
    processes: ProcessesSeen
    mounts: dict[str, bool]  # is it mounted?
    paths: dict[str, PathSeen]
    commands: dict[str, CommandSeen]


Trouble = tuple[bool, str]  # whether the configuration forbids it, and what it is


class Examination:
    """One node's checks. Only what the configuration demands can fail; the rest are warnings."""

    def __init__(self, health: Health, node: str) -> None:
        self._health = health
        self._commands = [check for check in health.checks if check.applies_to(node)]
        self._expected: list[Expect] = [expect for expect in health.expect if expect.applies_to(node)]
        self._mounts = [posixpath.normpath(path) for expect in self._expected for path in expect.mounts]
        self._disks = [(path, expect.free_disk) for expect in self._expected for path in expect.disks]

    @property
    def seconds(self) -> float:
        """The longest that the agent can take, behind a round that an earlier connection asked for."""
        return 2 * (max([self._health.probe_timeout, *(check.timeout for check in self._commands)]) + 15)

    def request(self) -> dict[str, Any]:
        health = self._health
        return {
            "commands": [
                {"name": check.name, "command": check.command, "timeout": float(check.timeout)}
                for check in self._commands
            ],
            "mounts": [] if "mounts" in health.skip else self._mounts,
            "disks": [] if "disk" in health.skip else [*USUAL_DISKS, *(path for path, _ in self._disks)],
            "network_mounts": "mounts" not in health.skip,
            "probe_timeout": float(health.probe_timeout),
            "stuck_after": float(health.stuck_after),
            "ignore_users": health.ignore_users,
        }

    def judge(self, seen: Seen, clock_offset: float) -> list[CheckResult]:
        processes = seen.processes
        skew = (
            f"{format_duration(abs(clock_offset))} {'ahead of' if clock_offset > 0 else 'behind'} the server"
        )
        skewed = abs(clock_offset) > self._health.max_clock_skew
        memory = f"{format_size(seen.free_memory)} free of {format_size(seen.memory)}"

        def listed(what: str, names: list[str]) -> list[Trouble]:
            if processes.problem:
                return [(False, f"the search {processes.problem}")]
            return [(False, what + ", ".join(names))] if names else []

        built_in: dict[BuiltIn, tuple[Iterable[Trouble], str]] = {
            "mounts": (self._mount_troubles(seen), f"{count_of(len(seen.mounts), 'mount')} answering"),
            "disk": (self._disk_troubles(seen), "enough is free"),
            "memory": (self._memory_troubles(seen), memory),
            "cpus": (self._cpu_troubles(seen), f"{count_of(seen.cpus, 'CPU')} online"),
            "clock": ([(False, skew)] if skewed else [], "in step with the server"),
            "stuck": (listed("stuck in the kernel: ", processes.stuck), "no process is stuck"),
            "stray": (listed("outside any job: ", processes.stray), "no user's process is outside a job"),
            "cgroups": (listed("", processes.leftovers), "no job has left anything"),
        }
        return [
            *(
                _result(name, list(troubles), fine, strict=name in self._health.strict)
                for name, (troubles, fine) in built_in.items()
                if name not in self._health.skip
            ),
            *(_command_result(check, seen.commands[check.name]) for check in self._commands),
        ]

    def _mount_troubles(self, seen: Seen) -> Iterator[Trouble]:
        for path, mounted in seen.mounts.items():
            demanded = path in self._mounts
            if mounted and seen.paths[path].problem:
                yield demanded, f"{path}: {seen.paths[path].problem}"
            elif demanded and not mounted:
                yield True, f"{path} is not mounted"

    def _disk_troubles(self, seen: Seen) -> Iterator[Trouble]:
        named = {path for path, _ in self._disks}
        usual = [(path, None) for path in USUAL_DISKS if path not in named and not seen.paths[path].read_only]
        for path, least in (*self._disks, *usual):
            disk, demanded = seen.paths[path], least is not None
            if disk.problem:
                yield demanded, f"{path}: {disk.problem}"
            elif disk.read_only:
                yield demanded, f"{path} is read-only"
            elif disk.out_of_inodes:
                yield demanded, f"{path} has no free inode"
            elif disk.free < (disk.size * LITTLE if least is None else least):
                yield demanded, f"{path} has only {format_size(disk.free)} free of {format_size(disk.size)}"

    def _memory_troubles(self, seen: Seen) -> Iterator[Trouble]:
        least = max((expect.memory or 0 for expect in self._expected), default=0)
        least_free = max((expect.free_memory or 0 for expect in self._expected), default=0)
        if seen.memory < least:
            yield True, f"has {format_size(seen.memory)}, and {format_size(least)} is expected"
        if seen.free_memory < (least_free or seen.memory * LITTLE):
            yield bool(least_free), f"only {format_size(seen.free_memory)} is free"

    def _cpu_troubles(self, seen: Seen) -> Iterator[Trouble]:
        least = max((expect.cpus or 0 for expect in self._expected), default=0)
        if seen.cpus < least:
            yield True, f"{seen.cpus} online, and {least} are expected"


def _result(name: str, troubles: list[Trouble], fine: str, *, strict: bool = False) -> CheckResult:
    if not troubles:
        return CheckResult(name=name, status="ok", message=printable(fine)[:MAX_MESSAGE])
    failed = strict or any(forbidden for forbidden, _ in troubles)
    message = printable(
        "; ".join(dict.fromkeys(text for _, text in sorted(troubles, key=lambda t: not t[0])))
    )
    return CheckResult(name=name, status="failed" if failed else "warning", message=message[:MAX_MESSAGE])


def _command_result(check: Check, seen: CommandSeen) -> CheckResult:
    lines = [" ".join(line.split()) for line in seen.output.splitlines() if line.strip()]
    said = "; ".join(lines[-3:])[-(MAX_MESSAGE - 100) :]
    trouble = f"{said} ({seen.problem})" if said else seen.problem
    return _result(check.name, [(not check.warn_only, trouble)] if seen.problem else [], said or "passed")
