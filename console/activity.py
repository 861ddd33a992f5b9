"""What the user has done, with the progress and the result of each action."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

KEPT_RUNS = 20
KEPT_NOTES = 2000


class Note(NamedTuple):
    target: str
    text: str
    roles: str = ""
    ok: bool | None = None  # set on a target's result


@dataclass(eq=False)
class Run:
    title: str
    expected: int | None
    started: float = field(default_factory=time.time)
    notes: deque[Note] = field(default_factory=lambda: deque(maxlen=KEPT_NOTES))
    failures: deque[Note] = field(default_factory=lambda: deque(maxlen=KEPT_NOTES))  # those that scrolled out
    told: int = 0  # notes so far
    done: int = 0
    failed: int = 0
    over: bool = False

    def add(self, note: Note) -> None:
        if len(self.notes) == KEPT_NOTES and self.notes[0].ok is False:
            self.failures.append(self.notes[0])
        self.notes.append(note)
        self.told += 1
        self.done += note.ok is True
        self.failed += note.ok is False

    @property
    def progress(self) -> str:
        if self.over:
            counts = {"done": self.done, "failed": self.failed}
            return ", ".join(f"{count:,} {word}" for word, count in counts.items() if count) or "done"
        if self.expected and self.expected > 1:
            return f"{self.done + self.failed:,} of {self.expected:,}…"
        return "working…"


class Activity:
    def __init__(self) -> None:
        self.runs: deque[Run] = deque(maxlen=KEPT_RUNS)
        self.open = False
        self.on_change: Callable[[], None] = lambda: None

    def begin(self, title: str, expected: int | None) -> Run:
        self.runs.append(Run(title, expected))
        return self.runs[-1]
