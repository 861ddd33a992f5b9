"""What all of a node's jobs share."""

from __future__ import annotations

import os
import stat
import time
from collections.abc import Callable

from ..bootstrap import agent_name
from ..commands import run_command
from ..containment.base import DeviceNumber, Driver
from ..keys.service import JobKeys
from ..protocol import DeviceSettings, JobSettings
from ..runtime import Agent, Refusal
from ..sampler import Sampler
from ..temp_users import TempUsers
from .keepers import Spawner
from .workspace import Workspaces

OnStart = Callable[[Callable[[], None]], object]


class Host:
    driver: Driver  # both come with the server's first greeting
    settings: JobSettings

    def __init__(self, agent: Agent, sampler: Sampler, keys: JobKeys) -> None:
        self.agent = agent
        self.node = agent.node
        self.loop = agent.loop
        self.sampler = sampler
        self.keys = keys
        self.name = agent_name(agent.cluster, agent.node)
        self.spawner = Spawner(self.name)
        self.workspaces = Workspaces(self.name)
        self.users = TempUsers(agent.cluster, agent.node)

    def report(
        self,
        job: str,
        what: str,
        event: str | None = None,
        message: str = "",
        exit_status: int | None = None,
        at: float | None = None,
    ) -> None:
        """Sends a JobReport. `at` is on the monotonic clock."""
        age = 0.0 if at is None else time.monotonic() - at
        body = {"job": job, "what": what, "event": event, "message": message, "exit_status": exit_status}
        self.agent.report("job", {**body, "age": age})

    def devices(self) -> list[tuple[DeviceSettings, set[DeviceNumber]]]:
        """The configured devices that this node has."""
        found = []
        for device in self.settings["devices"]:
            numbers = [_device_number(path) for path in device["paths"]]
            if all(numbers):
                found.append((device, {number for number in numbers if number}))
        return found

    def devices_denied_to(self, given: list[str]) -> list[DeviceNumber]:
        """Devices may share a file, such as a driver's control device."""
        present = {device["name"]: numbers for device, numbers in self.devices()}
        if missing := [name for name in given if name not in present]:
            raise Refusal(f"the device {missing[0]} is not there", "CPUSET_ERROR")
        allowed = {number for name in given for number in present[name]}
        return sorted({number for numbers in present.values() for number in numbers} - allowed)

    def run_hook(
        self, name: str, command: str | None, variables: dict[str, str], on_start: OnStart | None = None
    ) -> str | None:
        """Returns what went wrong, if anything did."""
        if not command:
            return None
        timeout = self.settings["hook_timeout"]
        try:
            finished = run_command(command, timeout, environment=variables, on_start=on_start)
        except OSError as error:
            return f"the node {name} could not be run: {error.strerror}"
        if finished.exit_status == 0:
            return None
        how = f"took over {timeout:g} s" if finished.timed_out else f"exited {finished.exit_status}"
        last_words = finished.text.rpartition("\n")[2][-300:]
        return f"the node {name} {how}" + (f": {last_words}" if last_words else "")


def _device_number(path: str) -> DeviceNumber | None:
    try:
        found = os.stat(path)
    except OSError:
        return None
    kind = {stat.S_IFCHR: "c", stat.S_IFBLK: "b"}.get(stat.S_IFMT(found.st_mode))
    return DeviceNumber(kind, os.major(found.st_rdev), os.minor(found.st_rdev)) if kind else None
