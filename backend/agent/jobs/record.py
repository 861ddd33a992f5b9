"""What the next agent needs to know about a job."""

from __future__ import annotations

import json
import os
import time
import zlib
from contextlib import suppress
from typing import Any, TypedDict

from ..log import log
from ..procfs import read_file
from ..protocol import Limits

MOST_TALLIES = 2000  # of finished tasks, in one answer
_BLOCK = 4096


class StepRecord(TypedDict):
    name: str
    tasks: list[int]
    cpus: list[int] | None  # None: all of the job's
    limits: Limits
    began: float  # on the job's clock


class Record:
    """Saved in place and by turns in two files, so that neither a crash nor a full disk loses it."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self.version = 0
        self.uid = self.gid = 0
        self.user = ""
        self.temp_uid: int | None = None
        self.cpus: list[int] = []
        self.mems: list[int] = []
        self.limits = Limits(mem=None, vmem=None, time=None)
        self.on_limit = "kill"
        self.first = True  # this is the node of the job's command
        self.workspace = ""
        self.variables: dict[str, str] = {}
        self.prepared = self.started = self.terminal = False
        self.refusal: tuple[str, str | None] | None = None  # why `start` failed, and the event
        self.ran = 0.0
        self.running_since: float | None = None  # on the monotonic clock, which all agents of a boot share
        self.frozen = self.paused = self.overdue = False
        self.warned: list[str] = []
        self.verdict: tuple[str, str] | None = None  # the event and message of the limit that ends it
        self.steps: dict[str, StepRecord] = {}  # unfinished ones
        self.steps_run = 0
        self.joined: list[tuple[int, int]] = []  # pid and start tick
        self.ended: dict[str, Any] | None = None
        self.concluded = self.cleaned = self.forgotten = False

    @property
    def runs_as(self) -> int:
        return self.uid if self.temp_uid is None else self.temp_uid

    @property
    def command_is_alone(self) -> bool:
        return self.steps_run == 0 and not self.joined

    @classmethod
    def load(cls, folder: str) -> Record | None:
        saved = []
        for slot in range(2):
            checksum, _, text = (read_file(f"{folder}/record.{slot}") or b"").split(b"\n")[0].partition(b" ")
            if text and checksum == b"%d" % zlib.crc32(text):
                saved.append(json.loads(text))
        if not saved:
            return None
        record = cls(folder)
        vars(record).update(max(saved, key=lambda fields: fields["version"]), _folder=folder)
        return record

    def create(self) -> None:
        """Takes the room that later saves will need. Raises OSError."""
        os.makedirs(self._folder, 0o700, exist_ok=True)
        self._write()
        self._write()

    def save(self) -> None:
        try:
            self._write()
        except OSError as error:
            self.version -= 1  # the other file is the good one
            log(f"cannot save {self._folder}: {error}")

    def delete(self) -> None:
        with suppress(FileNotFoundError):
            for name in os.listdir(self._folder):
                os.unlink(f"{self._folder}/{name}")
            os.rmdir(self._folder)

    def keeper_address(self, step: int, task: int) -> str:
        return f"{self._folder}/{step}.{task}.sock"

    def final_tallies(self) -> list[dict[str, Any]]:
        """Of the job's command and its latest tasks, once it has ended."""
        assert self.ended
        return [*self.ended["tasks"], *self.tallies()[-MOST_TALLIES:]]

    def add_tally(self, tally: dict[str, Any]) -> None:
        with suppress(OSError), open(f"{self._folder}/tallies", "a") as file:
            file.write("\n" + json.dumps(tally))

    def tallies(self) -> list[dict[str, Any]]:
        """Of the tasks that have finished."""
        found = []
        for line in (read_file(f"{self._folder}/tallies") or b"").splitlines():
            with suppress(ValueError):
                found.append(json.loads(line))
        return found

    def elapsed(self) -> float:
        """The job's clock: seconds of running, without those spent frozen."""
        since = self.running_since
        return self.ran + (0 if since is None else time.monotonic() - since)

    def run_clock(self, running: bool) -> None:
        self.ran, self.running_since = self.elapsed(), time.monotonic() if running else None

    def set_clock(self, ran: float) -> None:
        """Each step keeps the time that it has run."""
        shift = ran - self.elapsed()
        self.ran += shift
        for step in self.steps.values():
            step["began"] += shift

    def _write(self) -> None:
        self.version += 1
        text = json.dumps(vars(self)).encode()
        line = b"%d %s\n" % (zlib.crc32(text), text)
        line += b" " * (-len(line) % _BLOCK)
        fd = os.open(f"{self._folder}/record.{self.version % 2}", os.O_WRONLY | os.O_CREAT, 0o600)
        try:
            while line:
                line = line[os.write(fd, line) :]
        finally:
            os.close(fd)
