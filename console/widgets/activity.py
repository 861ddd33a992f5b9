"""The results of the user's actions, as they come."""

from console import words
from console.activity import Note, Run
from console.desk import Desk
from console.spans import Line, hanging
from console.widgets.pane import FAR, TextPane

SIGNS = {True: ("✓ ", "good"), False: ("✗ ", "bad"), None: ("  ", "")}


def _progress(run: Run) -> Line:
    return ((run.progress, "bad" if run.failed else "good" if run.over else "accent"),)


class ActivityPane(TextPane):
    """Shows the latest action; earlier ones are above it."""

    def __init__(self, desk: Desk) -> None:
        super().__init__(desk, "Results")
        self._following = True
        self._wrapped: dict[tuple[Note, int], list[Line]] = {}

    def placed(self) -> None:
        self._following = True

    def _lines_of(self, run: Run, width: int, before: dict[tuple[Note, int], list[Line]]) -> list[Line]:
        lines: list[Line] = [
            ((f"{words.moment(run.started)} ", "dim"), (f"{run.title}  ", "bold"), *_progress(run))
        ]
        for note in (*run.failures, *run.notes):
            head = (
                SIGNS[note.ok],
                (note.target and f"{note.target}  ", "bold" if note.ok is not None else "dim"),
            )
            wrapped = before.get((note, width)) or hanging(head, note.text, note.roles, width)
            lines += self._wrapped.setdefault((note, width), wrapped)
        return lines

    def text(self, width: int) -> list[Line]:
        before, self._wrapped = self._wrapped, {}
        if self._following:
            self.top = FAR
        return [line for run in self.desk.activity.runs for line in self._lines_of(run, width, before)]

    def wanted_height(self) -> int:
        runs = self.desk.activity.runs
        return 4 + (len(runs[-1].notes) if runs and runs[-1].over else FAR)

    def move(self, rows: int) -> None:
        self._following = self.top + rows >= self.line_count - self.inner.height
        super().move(rows)

    def caption(self) -> Line:
        runs = self.desk.activity.runs
        return ((f"{runs[-1].title}  ", ""), *_progress(runs[-1])) if runs else ()

    def position(self) -> Line:
        return ((self.desk.hint("back", "closes"), "dim"),)

    def nothing(self) -> list[str]:
        return ["The result of each action that you take appears here."]
