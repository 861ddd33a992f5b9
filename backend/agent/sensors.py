"""A site's own sensors: programs that speak oarmonitor's line protocol. Each runs under its own thread."""

from __future__ import annotations

import math
import os
import select
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from .job_meter import Values
from .samples import NODE, SensorSettings

if TYPE_CHECKING:
    from subprocess import Popen

    from .runtime import Agent

MOST_VALUES = 256
_MOST_BYTES = 1 << 18  # of one answer
_LONGEST_NAME = 80
_LONGEST_PAUSE = 600.0
_QUIET = 600.0  # seconds between two complaints about one sensor on this node
_NOT_VALUES = {"monitor_process_id", "window_start", "window_stop", "network_address"}
_NAME_MARKS = "_-.:/"


class SensorFault(Exception):
    pass


def parse_line(line: str) -> Values:
    """`TABLE field=value ...`. Fields that are not numbers are left out, as a table may have text columns."""
    table, *words = line.split()
    fields = {key: value for key, equals, value in (word.partition("=") for word in words) if equals and key}
    if not fields or not table.replace("_", "a").isalnum():
        raise SensorFault(f"printed {line[:80]!r}, which is not TABLE name=value ...")
    if table != "generic":
        named = {f"{table}.{key}": value for key, value in fields.items() if key not in _NOT_VALUES}
    elif "type" not in fields or "value" not in fields:
        named = {key: value for key, value in fields.items() if key not in _NOT_VALUES}
    else:
        named = _name_generic(fields)
    values = {}
    for name, text in named.items():
        if len(name) > _LONGEST_NAME or not all(char.isalnum() or char in _NAME_MARKS for char in name):
            raise SensorFault(f"printed the name {name[:80]!r}; use letters, digits and {_NAME_MARKS}")
        with suppress(ValueError):
            if math.isfinite(value := float(text)) and abs(value) < 1e30:
                values[name] = value
    return values


def _name_generic(fields: dict[str, str]) -> dict[str, str]:
    """With a subtype, `value` says which CPU, interface or job is meant, but for the global load."""
    kind, value, subtype, subvalue = (fields.get(key, "") for key in ("type", "value", "subtype", "subvalue"))
    if not subtype:
        return {kind: value}
    if kind == "global_cpu_percent":
        return {kind: value, subtype: subvalue}
    return {subtype if kind == "job_id" else f"{kind}.{value}.{subtype}": subvalue}


class _Runner:
    """One sensor of one job, or of the node. After a fault it starts again, ever more slowly."""

    def __init__(self, owner: Sensors, settings: SensorSettings, label: str, folder: str | None) -> None:
        self._owner, self._settings, self._label, self._folder = owner, settings, label, folder
        self.stopping = threading.Event()
        self._names: set[str] = set()
        self._unread = b""
        self._pause = settings["interval"]
        self.thread = threading.Thread(target=self._run, name=f"sensor {settings['name']}", daemon=True)
        self.thread.start()

    def _run(self) -> None:
        while not self.stopping.is_set():
            try:
                return self._converse()
            except (SensorFault, OSError) as fault:
                if not self.stopping.is_set():
                    self._owner.complain(self._settings["name"], self._label, str(fault))
            self.stopping.wait(self._pause)
            self._pause = min(2 * self._pause, _LONGEST_PAUSE)

    def _converse(self) -> None:
        from subprocess import DEVNULL, PIPE, Popen

        arguments = [] if self._label == NODE else [self._label, _below_mount(self._folder)]
        node = self._owner.node
        about = {"CORRAL_JOB_ID": self._label, "CORRAL_CGROUP": self._folder or "", "CORRAL_NODE": node}
        process = Popen(
            ["/bin/sh", "-c", self._settings["command"].strip() + ' "$@"', "sensor", *arguments],
            stdin=PIPE,
            stdout=PIPE,
            stderr=DEVNULL,
            bufsize=0,
            cwd="/",
            env={**os.environ, **about, "TAKTUK_HOSTNAME": node},
            start_new_session=True,
        )
        assert process.stdin and process.stdout
        questions, answers = process.stdin.fileno(), process.stdout.fileno()
        os.set_blocking(questions, False)
        self._unread = b""
        run, start = f"{self._label or 'node'}_{node}_{int(time.time())}_{process.pid}", 0
        try:
            while True:
                stop = max(start, int(time.time()))
                with suppress(BrokenPipeError):  # what it printed before leaving says why
                    os.write(
                        questions,
                        f"monitor_process_id={run} window_start={start} window_stop={stop}\n".encode(),
                    )
                values = self._answer(answers)
                if values is None:
                    return
                if start:  # the first window only sets the sensor's baselines
                    self._owner.note(self._label, values)
                    self._pause = self._settings["interval"]
                start = stop
                if self.stopping.wait(self._settings["interval"]):
                    return
        finally:
            _end(process)

    def _answer(self, fd: int) -> Values | None:
        """The values up to END, or None if the sensor or its job has stopped."""
        deadline, size = time.monotonic() + self._settings["timeout"], 0
        values: Values = {}
        poll = select.poll()
        poll.register(fd, select.POLLIN)
        while not self.stopping.is_set():
            while b"\n" in self._unread:
                raw, _, self._unread = self._unread.partition(b"\n")
                line = raw.decode(errors="replace").strip()
                word = line.split(None, 1)[0] if line else ""
                if word == "END":
                    return values
                if word in ("STOP", "STOP_REQUESTED"):
                    return None
                if word == "ERROR":
                    raise SensorFault(f"printed {line[:200]!r}")
                if line:
                    values.update(self._named(parse_line(line)))
            if time.monotonic() > deadline:
                raise SensorFault(f"did not print END within {self._settings['timeout']:g} s")
            if poll.poll(200):
                data = os.read(fd, 8192)
                size += len(data)
                if not data:
                    raise SensorFault("exited without printing END or STOP")
                if size > _MOST_BYTES:
                    raise SensorFault(f"printed over {_MOST_BYTES >> 10} KiB without END")
                self._unread += data
        return None

    def _named(self, values: Values) -> Values:
        self._names.update(values)
        if len(self._names) > MOST_VALUES:
            self._names.difference_update(values)
            raise SensorFault(f"printed more than {MOST_VALUES} different names")
        return {f"{self._settings['name']}.{name}": value for name, value in values.items()}


def _end(process: Popen[bytes]) -> None:
    assert process.stdin and process.stdout
    with suppress(OSError):
        os.write(process.stdin.fileno(), b"STOP\n")
    process.stdin.close()
    # Not reaped before the kill, so that its number cannot have passed to another group.
    for _ in range(20):
        if os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            break
        time.sleep(0.025)
    with suppress(OSError):
        os.killpg(process.pid, signal.SIGKILL)
    process.stdout.close()
    process.wait()


def _below_mount(folder: str | None) -> str:
    mount = folder or "/"
    while not os.path.ismount(mount):
        mount = os.path.dirname(mount)
    return (folder or "")[len(mount) :]


class Sensors:
    def __init__(self, agent: Agent, note: Callable[[str, Values], None]) -> None:
        self.node, self.note = agent.node, note
        self._agent = agent
        self._lock = threading.Lock()
        self._settings: list[SensorSettings] = []
        self._folders: dict[str, str | None] = {NODE: None}
        self._runners: dict[str, list[_Runner]] = {}
        self._complained: dict[str, float] = {}

    def configure(self, settings: list[SensorSettings]) -> None:
        """Returns once the sensors that it replaces have stopped, or have had a second to."""
        with self._lock:
            if settings == self._settings:
                return
            self._settings, self._complained = settings, {}
            stopped = [runner for label in self._folders for runner in self._stop(label)]
            for label in self._folders:
                self._start(label)
        deadline = time.monotonic() + 1
        for runner in stopped:
            runner.thread.join(max(0, deadline - time.monotonic()))

    def add_job(self, label: str, folder: str | None) -> None:
        with self._lock:
            self._stop(label)
            self._folders[label] = folder
            self._start(label)

    def remove_job(self, label: str) -> None:
        with self._lock:
            self._folders.pop(label, None)
            self._stop(label)

    def complain(self, sensor: str, label: str, message: str) -> None:
        with self._lock:
            if time.monotonic() - self._complained.get(sensor, -_QUIET) < _QUIET:
                return
            self._complained[sensor] = time.monotonic()
        self._agent.report("sensor", {"label": label, "sensor": sensor, "message": message})

    def _start(self, label: str) -> None:
        per = "node" if label == NODE else "job"
        self._runners[label] = [
            _Runner(self, sensor, label, self._folders[label])
            for sensor in self._settings
            if sensor["per"] == per
        ]

    def _stop(self, label: str) -> list[_Runner]:
        runners = self._runners.pop(label, [])
        for runner in runners:
            runner.stopping.set()
        return runners
