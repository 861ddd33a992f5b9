"""What an action is aimed at, and the steps that all actions share: confirm, send, report."""

import asyncio
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from backend.api.request import Outcome, Request
from backend.api.wire import ServerAway
from backend.model.errors import CorralError
from backend.model.units import count_of
from console.actions import Handlers
from console.activity import Note, Run
from console.desk import Desk
from console.widgets.dialogs import Confirm


class Target(NamedTuple):
    id: str
    label: str
    size: int = 1  # a folded array stands for many jobs
    ended: bool = False


@dataclass(frozen=True)
class Selection:
    """Fixed when the key is pressed: what changes on the screen later does not change it."""

    targets: Sequence[Target]
    unmark: Callable[[], None] | None = None  # set if these are marked rows

    @property
    def ids(self) -> list[str]:
        return [target.id for target in self.targets]

    @property
    def labels(self) -> list[str]:
        return [target.label for target in self.targets]

    @property
    def count(self) -> int:
        return sum(target.size for target in self.targets)

    @property
    def broad(self) -> bool:
        """Not just the one thing under the cursor, so even a mild action asks first."""
        return self.unmark is not None or self.count > 1

    def named(self, noun: str) -> str:
        return f"{noun} {self.ids[0]}" if self.count == 1 else count_of(self.count, noun)


Operation = Callable[[Desk, Selection], None]


def bind(operations: Mapping[str, Operation], desk: Desk, select: Callable[[], Selection | None]) -> Handlers:
    def start(operation: Operation) -> None:
        if selection := select():
            operation(desk, selection)

    return {action_id: partial(start, operation) for action_id, operation in operations.items()}


def confirm(desk: Desk, title: str, consequence: str, names: Sequence[str], go: Callable[[], None]) -> None:
    desk.show(Confirm(f"{title}?", consequence, names), lambda _: go())


def proceed(
    desk: Desk,
    selection: Selection,
    title: str,
    consequence: str,
    names: Sequence[str],
    go: Callable[[], None],
) -> None:
    """Asks first if there is a consequence to tell. The marks are cleared only if the action goes ahead."""

    def go_ahead() -> None:
        if selection.unmark:
            selection.unmark()
        go()

    if consequence:
        confirm(desk, title, consequence, names, go_ahead)
    else:
        go_ahead()


def result(target: str, ok: bool, text: str) -> Note:
    return Note(target, text, "" if ok else "bad", ok)


def send[Item](
    desk: Desk,
    title: str,
    requests: Sequence[Request[Item]],
    notes: Callable[[Item], Iterable[Note]],
    expected: int | None = 1,
    wordy: bool = False,
    then: Callable[[], None] | None = None,
) -> None:
    """Carries out requests behind the screen. One short result goes to the status line, more to a pane."""
    run = desk.activity.begin(title, expected)
    brief = expected == 1 and not wordy
    if brief:
        desk.say(f"{title}…", seconds=3600)
    else:
        desk.activity.open = True
        desk.navigator.rearrange()

    async def work() -> None:
        await _collect(desk, run, requests, notes)
        run.over = True
        if brief or not desk.activity.open:
            told = "; ".join(note.text for note in run.notes) if brief else run.progress
            sign, roles, seconds = ("✗", "bad", 20) if run.failed else ("✓", "good", 4)
            desk.say(f"{sign} {title}: {told or 'done'}", roles, seconds)
        desk.navigator.rearrange()
        if then:
            then()

    desk.link.spawn(work())


async def _collect[Item](
    desk: Desk, run: Run, requests: Sequence[Request[Item]], notes: Callable[[Item], Iterable[Note]]
) -> None:
    if desk.link.trouble:
        run.add(result("", False, "not sent: the server is away"))
        return
    try:
        for request in requests:
            async with aclosing(desk.link.client.stream(request)) as items:
                async for item in items:
                    for note in notes(item):
                        run.add(note)
                    desk.activity.on_change()
                    await asyncio.sleep(0)  # keys get in between, however fast the answers come
    except ServerAway:
        run.add(
            result("", False, "the server went away before it answered; the action may have been carried out")
        )
    except CorralError as error:
        run.add(result("", False, str(error)))


def act(
    desk: Desk,
    title: str,
    ids: Sequence[str],
    build: Callable[[Sequence[str], bool], Sequence[Request[Outcome]]],
) -> None:
    """`build` makes the requests for some targets, forced or not. Those that need force are asked about."""
    stubborn: list[Outcome] = []

    def notes(outcome: Outcome) -> list[Note]:
        if outcome.needs_force:
            stubborn.append(outcome)
        return [result(outcome.target, outcome.ok, outcome.message)]

    def insist() -> None:
        if stubborn:
            again = list(dict.fromkeys(outcome.target for outcome in stubborn))
            reasons = [f"{outcome.target}: {outcome.message}" for outcome in stubborn]
            forced = partial(send, desk, f"{title}, forced", build(again, True), notes, len(again))
            confirm(desk, f"{title} by force", "It was refused, because it would do harm:", reasons, forced)

    send(desk, title, build(ids, False), notes, len(ids), then=insist)
