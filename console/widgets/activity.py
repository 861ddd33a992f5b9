"""The results of the user's actions, as they come."""

from console import words
from console.activity import Run
from console.desk import Desk
from console.spans import Line, hanging
from console.widgets.pane import FAR, TextPane

SIGNS = {True: ("✓ ", "good"), False: ("✗ ", "bad"), None: ("  ", "")}


def _progress(run: Run) -> Line:
    return ((run.progress, "bad" if run.failed else "good" if run.over else "accent"),)


def _notes(run: Run, width: int) -> list[Line]:
    notes = (*run.failures, *run.notes)
    left_out = run.told - len(notes)
    lines: list[Line] = [((f"  … {left_out:,} earlier lines are not kept", "dim"),)] * bool(left_out)
    for note in notes:
        head = (SIGNS[note.ok], (note.target and f"{note.target}  ", "dim" if note.ok is None else "bold"))
        lines += hanging(head, note.text, note.roles, width)
    return lines


class ActivityPane(TextPane):
    """Shows the latest action; earlier ones are above it."""

    def __init__(self, desk: Desk) -> None:
        super().__init__(desk, "Results")
        self._following = True
        self._wrapped: dict[tuple[Run, int, int], list[Line]] = {}

    def placed(self) -> None:
        self._following = True

    def text(self, width: int) -> list[Line]:
        if self._following:
            self.top = FAR
        before, self._wrapped = self._wrapped, {}
        lines: list[Line] = []
        for run in self.desk.activity.runs:
            key = (run, run.told, width)
            self._wrapped[key] = before.get(key) or _notes(run, width)
            lines.append(
                ((f"{words.moment(run.started)} ", "dim"), (f"{run.title}  ", "bold"), *_progress(run))
            )
            lines += self._wrapped[key]
        return lines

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
