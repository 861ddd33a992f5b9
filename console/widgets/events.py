"""The event log, newest first."""

import re
from collections.abc import Callable
from functools import partial

from backend.api.server import ListEvents
from backend.model.events import Event
from console import words
from console.desk import Desk
from console.link import Feed
from console.spans import Line
from console.widgets.columns import Column, plain
from console.widgets.sources import ListTable

PAGE = 200
MOST = 10_000
_BAD = re.compile(
    "ERROR|FAIL|CANNOT|SUSPECT|DEAD|LIMIT|KILL|TIMEOUT|WALLTIME|OOM|EXTERMINATE|LOST", re.IGNORECASE
)


def _subject(event: Event, _: int) -> Line:
    return plain(f"job {event.job}" if event.job else words.node_set(event.nodes))


COLUMNS: tuple[Column[Event], ...] = (
    Column("TIME", lambda event, _: plain(words.moment(event.time), "dim"), 13, 2, most=13),
    Column("EVENT", lambda e, _: plain(e.type, "bad" if _BAD.search(e.type) else "accent"), 16, 3, most=32),
    Column("ABOUT", _subject, 10, 1, most=20),
    Column("BY", lambda event, _: plain(event.actor, "dim"), 8, 9, most=16),
    Column("MESSAGE", lambda event, _: plain(event.message), 24, 0, most=400),
)
COLUMNS_OF_ONE = tuple(column for column in COLUMNS if column.title != "ABOUT")


class EventsTable(ListTable[Event]):
    """All events, or those of one job or node. `jump` shows the graphs at a moment."""

    noun = "event"

    def __init__(
        self,
        desk: Desk,
        title: str = "Events",
        job: str | None = None,
        node: str | None = None,
        jump: Callable[[float], None] | None = None,
    ) -> None:
        super().__init__(desk, title, COLUMNS_OF_ONE if job or node else COLUMNS)
        self._job, self._node, self._jump = job, node, jump
        self._room = PAGE
        self._latest = Feed(desk.link, self._add, self.failed)
        self._older = Feed(desk.link, self._add, self.failed)

    def placed(self) -> None:
        self._latest.ask(
            ListEvents(job=self._job, node=self._node, limit=PAGE, follow=True) if self.area else None
        )

    def _add(self, events: list[Event]) -> None:
        known = {event.id: event for event in self.everything or ()}
        if self._latest.received == 1 and len(events) == PAGE and events[0].id > max(known, default=0):
            known = {}  # what is known ends before these begin, so there may be a hole
        known.update({event.id: event for event in events})
        if self.cursor == 0:
            self.selected = None  # stay on the newest
        elif self.everything:
            self._room = min(MOST, max(self._room, self.cursor + len(events) + PAGE))
        self.load([known[number] for number in sorted(known, reverse=True)[: self._room]])
        if self._node:
            self.moved()  # a busy node's changes of state lie far apart

    def belongs(self, row: Event) -> bool:
        """A node's timeline is about the node, not about the jobs that came and went."""
        return not (self._node and row.job) or "SUSPECTED" in row.type

    def moved(self) -> None:
        at_end = self.cursor + self.page() >= (self.total or 0)
        if at_end and self.everything and PAGE <= len(self.everything) < MOST:
            self._room = min(MOST, len(self.everything) + PAGE)
            self._older.ask(
                ListEvents(job=self._job, node=self._node, limit=PAGE, before=self.everything[-1].id)
            )

    def identity(self, row: Event) -> int:
        return row.id

    def opener(self, row: Event) -> Callable[[], None] | None:
        if self._jump:
            return partial(self._jump, row.time)
        if row.job:
            return partial(self.desk.navigator.open_job, row.job, row.time, key=row.job_key)
        return partial(self.desk.navigator.open_node, row.nodes[0], row.time) if row.nodes else None

    def caption(self) -> Line:
        return ((f"/{self.filter}", "warn"),) if self.filter else ()

    def about(self, row: Event) -> Line:
        return ((row.message, "dim"),) if self.active else ()

    def position(self) -> Line:
        opens = self.active and self.selected is not None and self.opener(self.selected)
        return ((self.desk.hint("open", "graphs at that time"), "dim"),) if opens else ()

    def nothing(self) -> list[str]:
        if self._node:
            return ["Its state has not changed lately."]
        return ["No events yet.", "Each change to a job or node appears here."]
